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
    along_last_axis,
    finite_part,
    is_traced,
    ratio,
    times,
    xp,
)
from jaxunfold.results.steps import Step

Ends: TypeAlias = tuple[Float[Array, "... bin"], Float[Array, "... bin"]]

ONE_SIGMA = 0.6827
# The level at which a bin without evidence of a signal is quoted as an upper limit.
LIMIT_LEVEL = 0.95
# No detector rules out that a tenth of a count came from elsewhere, so one count alone is never a detection.
LEAST_BACKGROUND = 0.1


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


class CountIntervals(Intervals):
    """For a weighted sum of counts, `centre`, whose variance grows with the bin's own content.

    Each bin is taken as a Poisson count n = (error / slope)^2 in units of slope = d variance / d content. Its ends
    are Garwood's, in the cube-root form of Wilson and Hilferty (PNAS 17 (1931) 684). With no slope they are normal.

    Attributes:
        gain: d centre / d counts.
        growth: d (variance of the counts) / d content.
        one_count: the content that gives one count. No upper end lies below the limit for none seen.
    """

    centre: Float[Array, "... bin"]
    gain: Float[Array, "... bin reco"]
    growth: Float[Array, "... bin reco"]
    one_count: Float[Array, "... bin"]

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

        def quantile(z: float, skew: Array) -> Array:
            """Of a gamma distribution, in standard deviations from its mean."""
            root = z / 3 - skew / 9
            return root * (3 + 3 * skew * root + (skew * root) ** 2)

        low = self.centre + error * quantile(-z, skew)
        low = xp.where(self.significance(values, errors) > z, xp.maximum(low, 0.0), 0.0)
        # The upper end is that of one more count. A deficit does not lower it, so that no limit is ever empty.
        wider = xp.sqrt(1 + skew**2)
        high = xp.maximum(self.centre, 0.0) + error * (skew + wider * quantile(z, skew / wider))
        high = xp.maximum(high, -np.log1p(-level) * self.one_count)
        return xp.minimum(low, values), xp.where(xp.isinf(errors), np.inf, xp.maximum(high, values))

    def significance(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"]) -> Float[Array, "... bin"]:
        """The z at which the lower end reaches zero."""
        error, skew = self._scales(errors)
        pull = xp.maximum(self.centre, 0.0) / error
        # The share of n that is not this bin's signal.
        rest = xp.maximum(1 - pull * skew, LEAST_BACKGROUND * skew**2)
        pull = xp.minimum(pull, (1 - LEAST_BACKGROUND * skew**2) / xp.maximum(skew, TINY))
        root = xp.cbrt(rest + TINY)
        return xp.where(xp.isinf(errors), 0.0, xp.maximum(3 * pull / (1 + root + root**2) - skew / 3, 0.0))

    def mapped(self, step: Step, values: Float[Array, "... bin"]) -> Intervals | None:
        if step.shift is not None:
            return None
        if not is_traced(self, step, values) and not step.keeps_sign(0 * values).all():
            return None
        centre = step(values) + step.push(values, (self.centre - values)[..., None, :])[..., 0, :]
        gain = step.push(values, self.gain.mT).mT
        spread = step.lift(values).mT
        return CountIntervals(centre, gain, spread @ self.growth, ratio(1.0, times(spread, ratio(1.0, self.one_count))))


class EmptyBinIntervals(Intervals):
    """Normal, but for the bins `at_zero`: their error is one event, and they get the limit for none seen."""

    at_zero: Bool[Array, "... bin"]

    def ends(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"], level: float) -> Ends:
        half = sigmas(level) * errors
        limit = -np.log1p(-level) * errors
        return xp.where(self.at_zero, 0.0, values - half), xp.where(self.at_zero, limit, values + half)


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
