"""The ways in which an interval can differ from values +- z errors."""

from __future__ import annotations

import abc
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    Bool,
    Float,
    InputError,
    Pytree,
    Scalar,
    along_last_axis,
    finite_part,
    is_traced,
    ratio,
    times,
    xp,
)
from jaxunfold.model import Model
from jaxunfold.results.steps import Step

Ends: TypeAlias = tuple[Float[Array, "... bin"], Float[Array, "... bin"]]

ONE_SIGMA = 0.6827
# The level at which a bin without evidence of a signal is quoted as an upper limit.
LIMIT_LEVEL = 0.95
# No detector rules out that a tenth of a count came from elsewhere, so one count alone is never a detection.
LEAST_BACKGROUND = 0.1
# From so many errors above zero on, a bin of a fit or a classic method has a normal upper end.
NORMAL_PULL = 7.0


def sigmas(level: float) -> float:
    """The half-width, in standard deviations, of a central normal interval."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.6827 or 0.95, but is {level}")
    return NormalDist().inv_cdf(0.5 + level / 2)


class Intervals(Pytree):
    """Gives each bin's interval at any level."""

    @abc.abstractmethod
    def ends(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"], level: float) -> Ends:
        """The lower and upper ends, for a result with these values and errors."""

    def significance(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"]) -> Float[Array, "... bin"]:
        """By how many standard deviations each bin lies above zero."""
        return normal_significance(values, errors)

    def covariance(self) -> Float[Array, "bin bin"] | None:
        """What stands in for a covariance, if the result has nothing but these intervals."""
        return None

    def mapped(self, step: Step, values: Float[Array, "... bin"]) -> Intervals | None:
        """Those of `step(values)`; or None, if they can only be carried over from the present ones."""
        return None


def normal_significance(values: Array, errors: Array) -> Array:
    return xp.maximum(values, 0.0) / xp.maximum(errors, np.finfo(float).tiny)


def zero_decided(low: Array, values: Array, detected: Array) -> Array:
    """The lower end: zero unless the likelihood ratio has `detected` a signal, and then above it, if only just."""
    return xp.where(detected, xp.maximum(low, 1e-9 * values), 0.0)


def _gamma_quantile(z: float, skew: Array) -> Array:
    """In standard deviations from the mean, for a shape of 1 / skew^2 (Wilson and Hilferty, PNAS 17 (1931) 684)."""
    root = z / 3 - skew / 9
    return root * (3 + 3 * skew * root + (skew * root) ** 2)


def _poisson_reach(z: float, skew: Array) -> Array:
    """By how many errors the classical limit at z lies above a count of 1 / skew^2: that of one more count."""
    wider = xp.sqrt(1 + skew**2)
    return skew + wider * _gamma_quantile(z, skew / wider)


def upper_end(values: Array, errors: Array, one_count: Scalar, level: float) -> Array:
    """values + z errors; with few counts, each worth `one_count`, at least their classical one-sided limit."""
    z = sigmas(level)
    error = finite_part(errors)
    pull = ratio(values, error)
    skew = xp.minimum(ratio(one_count, error), 1 / xp.maximum(pull, 1.0))
    # The cube-root form falls short of the limit by up to a fiftieth of a count.
    more = _poisson_reach(NormalDist().inv_cdf(level), skew) + 0.02 * skew - z
    return values + z * errors + error * xp.maximum(more, 0.0) * xp.clip(NORMAL_PULL - pull, 0.0, 1.0)


def _deviance_share(x: Array) -> Array:
    """The Poisson deviance of a count that is 1 + x times its mean, over Pearson's chi2."""
    small = xp.abs(x) < 1e-4
    safe = xp.where(small, 1.0, xp.maximum(x, 1e-15 - 1))
    return xp.where(small, 1 - x / 3, 2 * ((1 + 1 / safe) * xp.log1p(safe) - 1) / safe)


class CountIntervals(Intervals):
    """For a weighted sum of counts, `centre`, whose variance grows with the bin's own content.

    Each bin is taken as a Poisson count n = (error / slope)^2 in units of slope = d variance / d content. Its ends
    are Garwood's. With no slope they are normal.

    Attributes:
        gain: d centre / d counts.
        growth: d (variance of the counts) / d content.
        one_count: the content that gives one count. No upper end lies below the limit for none seen.
        alpha: the ratio of on to off exposure of the on/off bin that each bin is most like.
    """

    centre: Float[Array, "... bin"]
    gain: Float[Array, "... bin reco"]
    growth: Float[Array, "... bin reco"]
    one_count: Float[Array, "... bin"]
    alpha: Float[Array, "... bin"] | float = 0.0

    @classmethod
    def of(
        cls,
        model: Model,
        centre: Array,
        gain: Array,
        folding: Array,
        dispersion: Scalar,
        noise: Array,
        one_count: Array,
    ) -> CountIntervals:
        """An on/off bin's background is 1 - alpha times as skewed as its signal. A negative gain acts as off counts do.

        Args:
            folding: d counts / d content.
            dispersion, noise: the variance for each count, and that of the counts less any measured background.
        """
        growth = dispersion * folding.T
        signal = gain**2 * growth
        # A trace of the signal says where a background would be if none was seen.
        rest = xp.maximum(gain**2 * noise - signal * centre[:, None], 0.0) + 1e-3 * signal * signal.sum(1)[:, None]
        skew = ratio((rest * gain * (1 if model.off is None else 1 - model.off.alpha)).sum(1), rest.sum(1))
        alpha = 1 - ratio(skew * signal.sum(1), (signal * gain).sum(1))
        # A prior that shrinks the excess does not shrink the background which could explain it.
        return cls(centre, gain, growth, one_count, xp.abs(ratio(xp.maximum(alpha, 0.0), (gain * folding.T).sum(1))))

    @property
    def slope(self) -> Float[Array, "... bin"]:
        return abs((self.gain**2 * self.growth).sum(axis=-1))

    def _scales(self, errors: Array) -> tuple[Array, Array]:
        """Finite errors, and 1 / sqrt(n)."""
        errors = xp.where(xp.isinf(errors), 1.0, xp.maximum(errors, TINY))
        return errors, xp.minimum(self.slope / errors, 1.0)

    def ends(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"], level: float) -> Ends:
        z = sigmas(level)
        error, skew = self._scales(errors)
        low = self.centre + error * _gamma_quantile(-z, skew)
        low = zero_decided(low, self.centre, self.significance(values, errors) > z)
        # A deficit does not lower the upper end, so that no limit is ever empty.
        high = xp.maximum(self.centre, 0.0) + error * _poisson_reach(z, skew)
        high = xp.maximum(high, -np.log1p(-level) * self.one_count)
        low = xp.minimum(low, xp.maximum(values, 0.0))
        return low, xp.where(xp.isinf(errors), np.inf, xp.maximum(high, values))

    def significance(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"]) -> Float[Array, "... bin"]:
        """Li and Ma's (ApJ 272 (1983) 317, eq. 17) for the on/off bin with this excess, variance and skew."""
        error, skew = self._scales(errors)
        alpha = self.alpha
        pull = xp.maximum(self.centre, 0.0) / error
        # The excess, and the variance that it would have with no signal, as shares of the variance.
        excess = pull * skew
        null = xp.maximum(xp.maximum(1 - excess, 0.0) + alpha * excess, LEAST_BACKGROUND * skew**2)
        on, off = (_deviance_share(side * excess / null) for side in (1, -alpha))
        return xp.where(xp.isinf(errors), 0.0, pull * xp.sqrt((on + alpha * off) / (1 + alpha) / null))

    def mapped(self, step: Step, values: Float[Array, "... bin"]) -> Intervals | None:
        if step.shift is not None:
            return None
        if not is_traced(self, step, values) and not step.keeps_sign(0 * values).all():
            return None
        centre = step(values) + step.push(values, (self.centre - values)[..., None, :])[..., 0, :]
        gain = step.push(values, self.gain.mT).mT
        spread = step.lift(values).mT
        one_count = ratio(1.0, times(spread, ratio(1.0, self.one_count)))
        alpha = ratio(times(spread, self.alpha + 0 * values), spread.sum(-1))
        return CountIntervals(centre, gain, spread @ self.growth, one_count, alpha)


class EmptyBinIntervals(Intervals):
    """Normal, but for the bins `at_zero`: their error is one event, and they get the limit for none seen.

    Attributes:
        excess: for Poisson counts, the part of the values that these give beyond the background. Unlike what the
            method's prior adds, it is evidence of a signal.
    """

    at_zero: Bool[Array, "... bin"]
    excess: CountIntervals | None = None

    def ends(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"], level: float) -> Ends:
        z = sigmas(level)
        low, high = values - z * errors, values + z * errors
        if self.excess is not None:
            low = zero_decided(low, values, self.significance(values, errors) > z)
            high = upper_end(values, errors, self.excess.slope, level)
        return xp.where(self.at_zero, 0.0, low), xp.where(self.at_zero, -np.log1p(-level) * errors, high)

    def significance(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"]) -> Float[Array, "... bin"]:
        return (self.excess.significance if self.excess else normal_significance)(values, errors)


class DrawIntervals(Intervals):
    """Central quantiles of a posterior's draws."""

    draws: Float[Array, "chain draw bin"]

    def ends(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"], level: float) -> Ends:
        sigmas(level)
        low, high = xp.quantile(self.draws, xp.array([0.5 - level / 2, 0.5 + level / 2]), axis=(0, 1))
        return low, high

    def mapped(self, step: Step, values: Float[Array, "... bin"]) -> Intervals:
        return DrawIntervals(step(self.draws))


class MixtureIntervals(Intervals):
    """Central quantiles of a mixture. In each component ((f / mode)^power - 1) / power is normal about zero.

    A power near 0 makes f log-normal, and 1 normal (Box and Cox, JRSS B 26 (1964) 211). What would lie below zero
    lies at zero.

    Attributes:
        widths: the standard deviations of those normal distributions.
        detection: the significance of the whole signal. At any higher level all intervals start at zero.
        one_event: where no count was seen, what one would stand for: no upper end is below the limit for none.
    """

    weights: Float[Array, "... component"]
    log_modes: Float[Array, "... component bin"]
    widths: Float[Array, "... component bin"]
    powers: Float[Array, "... component bin"]
    detection: Float[Array, ...]
    one_event: Float[Array, "... bin"]

    @property
    def _log_range(self) -> Ends:
        # So many e-folds below the lowest mode are zero, and above the highest no float is left.
        return self.log_modes.min(axis=-2) - 40, np.full_like(self.one_event, 700.0)

    def _chance_below(self, logarithm: Float[Array, "... bin"]) -> Float[Array, "... bin"]:
        from scipy.special import ndtr

        grown = np.expm1(np.minimum(self.powers * (logarithm[..., None, :] - self.log_modes), 50))
        return (self.weights[..., None] * ndtr(grown / (self.powers * self.widths))).sum(axis=-2)

    def _quantile(self, chance: float) -> Float[Array, "... bin"]:
        zero, high = self._log_range
        low = zero
        for _ in range(np.finfo(float).nmant):
            middle = (low + high) / 2
            is_below = self._chance_below(middle) < chance
            low = np.where(is_below, middle, low)
            high = np.where(is_below, high, middle)
        return np.where(low == zero, 0.0, np.exp(low))

    def ends(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"], level: float) -> Ends:
        low = np.where((self.detection < sigmas(level))[..., None], 0.0, self._quantile(0.5 - level / 2))
        return low, np.maximum(self._quantile(0.5 + level / 2), -np.log1p(-level) * self.one_event)

    def significance(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"]) -> Float[Array, "... bin"]:
        """The z at which the lower end reaches zero."""
        from scipy.special import ndtri

        return np.clip(-ndtri(self._chance_below(self._log_range[0])), 0.0, self.detection[..., None])


def carried(step: Step, values: Array, errors: Array | None, ends: Ends, new_errors: Array, z: float) -> Ends:
    """How far below and above `step(values)` its interval reaches, given the present one and the new errors."""
    down = finite_part(values - ends[0])
    up = finite_part(ends[1] - values)
    total = xp.abs(step.total(values))
    mean = step.reach(up + down) / (2 * total)
    lean = along_last_axis(step.matrix, up - down) / (2 * total)
    if errors is not None:
        # A sum is more nearly normal than its terms: its departure from a normal interval fades as
        # its error falls below that of fully correlated terms (as 1/sqrt(n) for n independent ones).
        correlated = step.reach(finite_part(errors)) / total
        kept = xp.minimum(finite_part(new_errors) / xp.where(correlated > 0, correlated, 1.0), 1.0) ** 2
        mean = z * finite_part(new_errors) + kept * (mean - z * correlated)
        lean = kept * lean
    return mean - lean, mean + lean
