"""What every likelihood provides, and the defaults that make a new one short."""

from __future__ import annotations

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import TINY, Array, Float, InputError, Pytree, Scalar
from jaxunfold.detector import Counts
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.pooling import Windows


class PooledBackground(NamedTuple):
    """What a simulated background's neighbouring bins, and the counts, say of it: its `variance`, and its mean less
    the sample's own sum, the `excess`. Neither follows that sum's fluctuations."""

    variance: Float[Array, " reco"]
    excess: Float[Array, " reco"]


class Observed(NamedTuple):
    """What a likelihood is given before a fit.

    Attributes:
        expected: a first estimate of the expected counts, without the background that `off` measures.
        prediction_variance: its variance from the simulation's finite size, if that is known.
        pooled: of the simulated backgrounds, if there are any; their variance is part of `prediction_variance`.
        datasets: for each reco bin, the range of those in its data set.
    """

    counts: Counts
    off: OffRegion | None
    expected: Float[Array, " reco"]
    prediction_variance: Float[Array, " reco"] | None
    datasets: Windows
    pooled: PooledBackground | None = None


class Deviance(NamedTuple):
    """The statistic that tests a fit, with its mean and variance if the model is right, over so many `bins`."""

    value: Float[Array, ""]
    mean: Scalar
    variance: Scalar
    bins: Scalar


class Misfit(Pytree):
    """A likelihood that has its data: a function of the expected counts.

    Matrices over reco bins may be given as their diagonals; see `linalg.weigh`.
    """

    # Whether the misfit is a quadratic form.
    is_quadratic: ClassVar[bool] = False

    counts: Float[Array, " reco"]

    @abc.abstractmethod
    def __call__(self, expected: Float[Array, " reco"]) -> Float[Array, ""]:
        """Minus the log likelihood, zero for a perfect match."""

    def slope(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        """The gradient."""
        return jax.grad(self)(expected)

    def curvature(self, expected: Float[Array, " reco"]) -> Array:
        """The Hessian. The default holds for independent bins."""
        return jax.jvp(self.slope, (expected,), (jnp.ones_like(expected),))[1]

    @abc.abstractmethod
    def information(self, expected: Float[Array, " reco"]) -> Array:
        """The Hessian averaged over experiments: the weights that the fit gives to the counts."""

    @abc.abstractmethod
    def covariance(self, expected: Float[Array, " reco"]) -> Array:
        """The covariance of the data alone."""

    @property
    def has_other_weights(self) -> bool:
        """Whether the weights differ from the inverse of `covariance` by more than the simulation's errors."""
        return False

    @property
    def dispersion(self) -> Scalar:
        """How much a bin's variance grows with each expected count."""
        return 0.0

    def total(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        """The expected counts, with any background that is measured."""
        return expected

    def unfitted(self, expected: Float[Array, " reco"]) -> Float[Array, "source reco"] | None:
        """Shifts of the counts that are not in `covariance`, since they are propagated and not fitted."""
        return None

    def deviance(self, expected: Float[Array, " reco"]) -> Deviance:
        """By default twice the misfit, distributed as a chi2."""
        bins = len(expected)
        return Deviance(2 * self(expected), 1.0 * bins, 2.0 * bins, 1.0 * bins)


class Likelihood(Pytree):
    """The base of all likelihoods, which say how the counts scatter about their expectation.

    A subclass lists its numbers as annotated fields, and goes to `Model` or `unfold` as `likelihood=`. It must define
    `terms`, and the others only where they are used:

    - `terms(expected, counts)` gives minus the log likelihood of each bin, up to a constant, in pure JAX. It must be
      least where `expected` equals `counts`.
    - `draw(random, expected, n)` gives pseudo-data as [toy, reco bin] from a NumPy generator, for toys and `validate`.
    - `log_probability(expected, counts)` gives the normalised logarithm over all bins, for `Model.log_likelihood`.
    - `signed = True` allows negative counts.

    The p-value of a fit is that of a chi2 for the deviance, 2 sum [terms(expected, counts) - terms(counts, counts)].

    Examples:
        These counts have the variance mu + mu^2 / size. That is twice Poisson's, whose errors are 15.5 and 18.5.

        >>> import jax.numpy as jnp
        >>> class NegativeBinomial(ju.model.Likelihood):
        ...     size: float
        ...     def terms(self, expected, counts):
        ...         return (counts + self.size) * jnp.log(expected + self.size) - counts * jnp.log(expected)
        ...     def draw(self, random, expected, n):
        ...         chance = self.size / (self.size + expected)
        ...         return random.negative_binomial(self.size, chance, (n, expected.shape[-1]))
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.fit(ju.Model(response, likelihood=NegativeBinomial(150.0)), [150, 150]).errors.round(1))
        [22.  26.1]
    """

    # Whether counts, and so a spectrum without a logarithmic penalty, may be negative.
    signed: ClassVar[bool] = False

    @property
    def is_correlated(self) -> bool:
        """Whether it holds a covariance matrix of the counts."""
        return False

    def terms(self, expected: Float[Array, " reco"], counts: Float[Array, " reco"]) -> Float[Array, " reco"]:
        """Minus the log likelihood of each bin, up to a constant. It must be least where `expected` is `counts`."""
        raise InputError(f"{type(self).__name__} must define terms(expected, counts)")

    def log_probability(self, expected: Float[Array, " reco"], counts: Float[Array, " reco"]) -> Float[Array, ""]:
        """The normalised logarithm, for `Model.log_likelihood`."""
        raise InputError(f"log_likelihood needs {type(self).__name__} to define log_probability(expected, counts)")

    def draw(
        self, random: np.random.Generator, expected: Float[Array, "... reco"], n: int
    ) -> Float[np.ndarray, "toy reco"]:
        """Pseudo-data, from `random`: JAX's own Poisson sampler is wrong at large means."""
        raise InputError(f"toys need {type(self).__name__} to define draw(random, expected, n)")

    def check(self, reco: int) -> None:
        """Refuse a number of reco bins that does not fit."""

    def given(self, observed: Observed) -> Misfit:
        """The misfit of these data. Override it where bins are not independent, or for speed."""
        off = observed.off
        offset = jnp.zeros(()) if off is None else off.mean
        extra = 0.0 if off is None else off.alpha * off.mean
        plain = IndependentMisfit(observed.counts.counts, self, offset, jnp.ones(()), extra)
        variance = plain.variance(observed.expected)
        prediction = 0.0 if observed.prediction_variance is None else observed.prediction_variance
        return IndependentMisfit(plain.counts, self, offset, variance / (variance + extra + prediction), extra)


class IndependentMisfit(Misfit):
    """A likelihood's own terms, each scaled by the `share` that the counts have in their bin's variance."""

    likelihood: Likelihood
    offset: Array
    share: Array
    off_variance: Scalar

    def _positive(self, means: Array) -> Array:
        return means if self.likelihood.signed else means + TINY

    def __call__(self, expected: Float[Array, " reco"]) -> Float[Array, ""]:
        terms = self.likelihood.terms(self._positive(self.total(expected)), self.counts)
        return jnp.sum(self.share * (terms - self.likelihood.terms(self._positive(self.counts), self.counts)))

    def variance(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        """One over the curvature for counts that equal their mean."""
        means = self._positive(self.total(expected))
        slope = jax.grad(lambda at: self.likelihood.terms(at, means).sum())
        return 1 / jax.jvp(slope, (means,), (jnp.ones_like(means),))[1]

    def total(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        return expected + self.offset

    def information(self, expected: Float[Array, " reco"]) -> Array:
        return self.share / self.variance(expected)

    def covariance(self, expected: Float[Array, " reco"]) -> Array:
        return self.variance(expected) + self.off_variance

    @property
    def dispersion(self) -> Scalar:
        return 0.0 if self.likelihood.signed else 1.0
