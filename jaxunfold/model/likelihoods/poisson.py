"""Poisson counts, which may be weighted or have a measured background."""

from __future__ import annotations

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy

from jaxunfold._core import TINY, Array, ArrayLike, Bool, Float, InputError, Scalar, jit_for_users, replace
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.likelihoods.base import Deviance, Likelihood, Misfit, Observed
from jaxunfold.model.pooling import Windows

# A mean weight that is taken from so many effective events biases a fit by under 1%, for log-normal weights.
ENOUGH_EVENTS = 100.0
# A bin's true mean weight is taken to exceed its own by no more than this over its effective number of events.
# Log-normal weights with a sigma of 1.5 then lose about 1% of their total.
HIDDEN_EVENTS = 400.0
# Counts with a cancelled bin are lifted by so many of their errors, which makes each Poisson term a normal one.
LIFT = 1000.0
# The most that NumPy's Poisson sampler takes.
LARGEST_MEAN = 1e18


def _half_deviance(expected: Array, counts: Array) -> Array:
    filled = counts > 0
    # Written in the ratio, the terms keep their digits at any number of counts.
    ratio = jnp.where(filled, expected, 1.0) / jnp.where(filled, counts, 1.0)
    return jnp.where(filled, counts * (ratio - 1 - jnp.log(ratio)), expected)


@jit_for_users
def poisson_nll(expected: ArrayLike, counts: ArrayLike) -> Float[Array, ""]:
    r"""Half the Poisson deviance, which is the misfit of `Poisson` for plain counts.

    $$
    \sum_i \left( \mu_i - n_i + n_i \ln \frac{n_i}{\mu_i} \right)
    $$

    Args:
        expected: the expected counts mu.
        counts: the measured counts n. An empty bin adds its mu.

    Examples:
        >>> print(ju.model.poisson_nll([150, 2], [150, 0]))
        2.0
    """
    return _half_deviance(jnp.asarray(expected, float), jnp.asarray(counts, float)).sum()


class Poisson(Likelihood):
    r"""The default likelihood, of independent Poisson counts.

    $$
    \mathrm{misfit} = \sum_i s_i \left( \mu_i - n_i + n_i \ln \frac{n_i}{\mu_i} \right)
    $$

    Here n are the measured counts and mu the expected ones. The scale s is 1 for plain counts and an exact response.
    Otherwise it gives each bin its right variance, as in Bohm and Zech's scaled Poisson distribution. See "The model of
    `fit`, `scan` and `sample`" in the manual.

    The counts need not be whole. They may be negative only if they come with variances, as `Counts` or a weighted
    histogram, and never beside an `OffRegion`. A data set with such a bin is taken as normal.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.fit(ju.Model(response, likelihood=ju.Poisson()), [150, 150]).errors.round(1))
        [15.5 18.5]
    """

    def __call__(self, expected: ArrayLike, counts: ArrayLike) -> Float[Array, ""]:
        return poisson_nll(expected, counts)

    def terms(self, expected: Float[Array, " reco"], counts: Float[Array, " reco"]) -> Float[Array, " reco"]:
        return _half_deviance(expected, counts)

    def log_probability(self, expected: Float[Array, " reco"], counts: Float[Array, " reco"]) -> Float[Array, ""]:
        # Half the deviance keeps its digits, and has a derivative where nothing is expected.
        return jnp.sum(xlogy(counts, counts) - counts - gammaln(counts + 1) - _half_deviance(expected, counts))

    def draw(
        self, random: np.random.Generator, expected: Float[Array, "... reco"], n: int
    ) -> Float[np.ndarray, "toy reco"]:
        if not (expected < LARGEST_MEAN).all():
            raise InputError(f"Poisson toys need expected counts from 0 to {LARGEST_MEAN:g}: check the truth")
        return random.poisson(np.maximum(expected, 0), (n, np.shape(expected)[-1])).astype(float)

    def given(self, observed: Observed) -> Misfit:
        off = observed.off
        weight, pooled_weight = mean_weights(observed.counts.counts, observed.counts.variance, observed.datasets)
        subtracted = None
        variance = observed.expected
        if off is not None:
            variance = variance + (1 + off.alpha) * off.mean
        if off is not None and off.grouped:
            sparse, mean = off.pooled(observed.expected, observed.counts.counts, observed.datasets)
            alpha = jnp.where(sparse, off.alpha, 0.0)
            subtracted = Subtracted(sparse, alpha * off.counts, alpha * (1 + alpha) * mean, alpha)
            variance = jnp.where(sparse, observed.expected + subtracted.variance, variance)
            off = replace(off, counts=jnp.where(sparse, 0.0, off.counts), alpha=off.alpha - alpha)
        weighted = observed.counts.variance is not None
        if weighted and off is None:
            lift, weight, pooled_weight = _lifted(observed, weight, pooled_weight)
            subtracted = Subtracted(jnp.zeros_like(lift, bool), 0 * lift, lift, 0 * lift)
            variance = variance + lift
        prediction = observed.prediction_variance
        padding = Padding(0.0, 0.0)
        if prediction is not None and (pooled := observed.pooled) is not None:
            padding = Padding(pooled.variance / pooled_weight + pooled.excess, pooled.variance)
            prediction = prediction - pooled.variance
        widening = 0.0 if prediction is None else _ratio(prediction, variance + padding.counts, 0.0)
        share = 1 / (pooled_weight + widening)
        return PoissonMisfit(observed.counts.counts, weight, pooled_weight, share, off, subtracted, padding, weighted)


def mean_weights(sums: Array, squares: Array | None, datasets: Windows) -> tuple[Array, Array]:
    """Each bin's sum of squared weights over its sum of weights; and the same from enough neighbours.

    A bin's own ratio is high when its sum is, so as the weight in a fit it would pull the total down.
    """
    if squares is None:
        return jnp.ones(()), jnp.ones(())
    own = _ratio(squares, sums, 1.0)
    known = 1.0 * ((sums > 0) & (squares > 0))
    effective = known * sums / own
    windows = datasets.holding(effective, ENOUGH_EVENTS)
    # A straight line in the logarithm follows weights that fall over decades.
    typical = jnp.exp(windows.line(jnp.log(own), known))
    # A typical bin lacks the rare heavy events that make most of the variance, but the whole data set has them.
    events = known * (effective < ENOUGH_EVENTS) * sums / typical
    pooled = typical * _ratio(datasets.sum(events * own / typical), datasets.sum(events), 1.0)
    # Where the weights jump from bin to bin, a bin's own events show that it is lighter than its neighbours.
    pooled = jnp.minimum(pooled, own * HIDDEN_EVENTS / jnp.maximum(effective, 1e-10))
    pooled = jnp.where(effective < ENOUGH_EVENTS, pooled, own)
    return jnp.where(known > 0, own, pooled), pooled


def _lifted(observed: Observed, weight: Array, pooled_weight: Array) -> tuple[Array, Array, Array]:
    """For data sets with a cancelled bin: c to add to counts g and their means, and the two weights v / (g + c).

    The variance v is the bin's own for its error. For its weight in a fit it is the geometric mean of its four
    neighbours', since a bin's own rises with its count, and would cost it one event. A total then comes out about
    0.15 of its error too high, or less.
    """
    counts, own = observed.counts.counts, observed.counts.variances()
    chosen = observed.datasets.sum(1.0 * observed.counts.cancelled()) > 0
    known = 1.0 * (own > 0)
    logs = jnp.log(jnp.where(own > 0, own, 1.0))
    windows = Windows(*(ends[2] for ends in observed.datasets.ladder()))
    others = windows.sum(known) - known
    # Far from any event, an empty bin takes the least variance there is.
    alone = jnp.where(own > 0, logs, jnp.where(own > 0, logs, logs.max()).min())
    pooled = jnp.where(others > 0, (windows.sum(logs) - logs) / jnp.maximum(others, 1.0), alone)
    # More than a factor of two is a peak or an edge, not noise.
    pooled = jnp.exp(jnp.where(own > 0, jnp.clip(pooled, logs - np.log(2), logs + np.log(2)), pooled))
    lifted = jnp.abs(counts) + LIFT * jnp.sqrt(pooled)
    return (
        chosen * (lifted - counts),
        jnp.where(chosen, jnp.where(own > 0, own, pooled) / lifted, weight),
        jnp.where(chosen, pooled / lifted, pooled_weight),
    )


def _ratio(above: Array, below: Array, otherwise: float) -> Array:
    defined = (above > 0) & (below > 0)
    return jnp.where(defined, above / jnp.where(defined, below, 1.0), otherwise)


class Subtracted(NamedTuple):
    """The `background` of the `sparse` channels of an off region, and the `variance` that it leaves without signal.

    Adding that variance to the excess and to its expectation gives a Poisson term with the right mean and variance.
    """

    sparse: Bool[Array, " reco"]
    background: Float[Array, " reco"]
    variance: Float[Array, " reco"]
    alpha: Float[Array, " reco"]


class Padding(NamedTuple):
    """`counts` to add to the data and their expectation, which gives a Poisson term a background's `variance`."""

    counts: Scalar
    variance: Scalar


class PoissonMisfit(Misfit):
    """Poisson counts of events with a mean `weight`, or `pooled_weight` with the neighbours'.

    Each bin informs as a `share` of its counts would.
    """

    weight: Array
    pooled_weight: Array
    share: Array
    profiled: OffRegion | None
    subtracted: Subtracted | None
    padding: Padding
    weighted: bool = eqx.field(static=True)

    def _profiled_off(self, expected: Array) -> Scalar:
        padding = self.padding.counts
        return 0.0 if self.profiled is None else self.profiled.expected_off(expected + padding, self.counts + padding)

    def _mean_and_counts(self, expected: Array) -> tuple[Array, Array]:
        """The two arguments of each bin's Poisson term."""
        if self.profiled is not None:
            expected = expected + self.profiled.alpha * self._profiled_off(expected)
        expected, counts = expected + self.padding.counts, self.counts + self.padding.counts
        if (subtracted := self.subtracted) is None:
            return expected, counts
        return expected + subtracted.variance, counts - subtracted.background + subtracted.variance

    def _terms(self, expected: Array) -> Array:
        mean, counts = self._mean_and_counts(expected)
        terms = _half_deviance(mean, counts)
        if self.profiled is not None:
            terms += _half_deviance(jnp.asarray(self._profiled_off(expected)), self.profiled.counts)
        return terms

    def __call__(self, expected: Float[Array, " reco"]) -> Float[Array, ""]:
        # Subtracting or padding can leave negative counts; the slope must still be 1 - counts / mean.
        mean, counts = self._mean_and_counts(expected)
        growth = jnp.where(counts < 0, mean, 1.0) / jnp.where(counts < 0, -counts, 1.0)
        return jnp.sum(self.share * (self._terms(expected) - jnp.minimum(counts, 0.0) * (1 + jnp.log(growth))))

    def slope(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        # Unlike autodiff of the value, this still depends on the counts of an empty bin.
        mean, counts = self._mean_and_counts(expected)
        return self.share * (1 - counts / (mean + TINY))

    def total(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        mean, counts = self._mean_and_counts(expected)
        return mean + (self.counts - counts)

    def _variance(self, expected: Array) -> Array:
        variance = self._mean_and_counts(expected)[0]
        if self.profiled is not None:
            variance = variance + self.profiled.alpha**2 * self._profiled_off(expected)
        return jnp.abs(variance) + TINY

    def information(self, expected: Float[Array, " reco"]) -> Array:
        return self.share / self._variance(expected)

    def covariance(self, expected: Float[Array, " reco"]) -> Array:
        variance = self.weight * jnp.abs(self._variance(expected) - self.padding.variance / self.pooled_weight)
        if not self.weighted:
            return variance
        # What a bin has too many or too few are events of the pooled weight, so a heavy one counts in full.
        missing = self.total(expected) - self.counts
        return variance + jnp.maximum((self.pooled_weight - self.weight) * missing, 0.0)

    @property
    def has_other_weights(self) -> bool:
        return self.weighted

    @property
    def dispersion(self) -> Scalar:
        return self.pooled_weight

    def deviance(self, expected: Float[Array, " reco"]) -> Deviance:
        mean, counts = self._mean_and_counts(expected)
        effective = self.share * mean
        values = 2 * self.share * self._terms(expected)
        means, variances = deviance_moments(effective)
        if (subtracted := self.subtracted) is not None:
            # A difference of two Poisson counts has Pearson's statistic, with its fourth cumulant.
            safe = jnp.where(subtracted.sparse, mean, 1.0)
            cumulant = mean + subtracted.variance * subtracted.alpha * (subtracted.alpha - 1)
            values = jnp.where(subtracted.sparse, self.share * (counts - mean) ** 2 / safe, values)
            means = jnp.where(subtracted.sparse, 1.0, means)
            variances = jnp.where(subtracted.sparse, 2 + cumulant / safe**2, variances)
        return Deviance(values.sum(), means.sum(), variances.sum(), jnp.sum(1.0 * (effective > 0)))


# Below these means a bin's deviance is nothing, and above them a chi2 to within 0.3%.
_LOG_MEANS = np.linspace(np.log(1e-6), np.log(60.0), 150)


@functools.cache
def _moment_table() -> Float[np.ndarray, "2 mean"]:
    means = np.exp(_LOG_MEANS)[:, None]
    counts = np.arange(160.0)
    chances = np.exp(counts * np.log(means) - means - np.cumsum(np.log(np.maximum(counts, 1))))
    deviance = 2 * (means - counts + counts * np.log(np.maximum(counts, 1) / means))
    first = (chances * deviance).sum(axis=1)
    table = np.stack([first, (chances * deviance**2).sum(axis=1) - first**2])
    table[:, 0] = 0
    table[:, -1] = (1, 2)
    return table


def deviance_moments(means: Float[Array, " reco"]) -> Float[Array, "2 reco"]:
    """The mean and variance of a Poisson bin's deviance, which with few counts is far from a chi2."""
    logs = jnp.log(jnp.maximum(means, TINY))
    place = jnp.clip((logs - _LOG_MEANS[0]) / (_LOG_MEANS[1] - _LOG_MEANS[0]), 0, len(_LOG_MEANS) - 1)
    below = jnp.minimum(place.astype(int), len(_LOG_MEANS) - 2)
    table = jnp.asarray(_moment_table())
    return table[:, below] + (place - below) * (table[:, below + 1] - table[:, below])
