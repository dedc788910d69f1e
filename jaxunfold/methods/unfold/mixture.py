"""Quantiles of a mixture of skewed, non-negative distributions."""

import math
from statistics import NormalDist

import numpy as np

from jaxunfold._core.arrays import Array
from jaxunfold._core.pytree import Pytree

# A quantile this far below the lowest mode, in its logarithm, is zero.
DEPTH = 40.0
MOST_ITERATIONS = 80

_SCORES = np.linspace(-8.5, 8.5, 1701)
_LOG_CDF = np.log([math.erfc(-score / math.sqrt(2)) / 2 for score in _SCORES.tolist()])


def _normal_cdf(score: Array) -> Array:
    """To five digits in either tail; importing SciPy's would take longer than all of `unfold`."""
    tail = np.exp(np.interp(-abs(score), _SCORES, _LOG_CDF))
    return np.where(score < 0, tail, 1 - tail)


class Mixture(Pytree):
    """In component k, ((f / mode)^power - 1) / power is normal about zero, with the deviation `width`.

    A power near 0 makes f log-normal, 1/3 follows a Poisson likelihood, and 1 is normal. What would lie
    below zero lies at zero. `weights` is [..., component]; the others are [..., component, bin].
    """

    weights: Array
    log_modes: Array
    widths: Array
    powers: Array

    def quantiles(self, *chances: float) -> Array:
        """[chance, ..., bin], by Newton steps in ln f that fall back on bisection."""
        weights, spread = self.weights[..., None], self.powers * self.widths
        wanted = np.reshape(chances, (-1,) + (1,) * (self.widths.ndim - 1))
        scores = np.reshape([NormalDist().inv_cdf(chance) for chance in chances], wanted.shape)[..., None]
        zero = self.log_modes.min(axis=-2) - DEPTH
        own = self.log_modes + np.log(np.maximum(1 + spread * scores, 1e-300)) / self.powers
        own = np.maximum(own, zero[..., None, :])

        def excess_and_density(at: Array) -> tuple[Array, Array]:
            grown = np.exp(np.minimum(self.powers * (at[..., None, :] - self.log_modes), 50))
            score = (grown - 1) / spread
            density = weights * np.exp(-0.5 * np.minimum(score**2, 500)) * grown / self.widths
            excess = (weights * _normal_cdf(score)).sum(axis=-2) - wanted
            return excess, density.sum(axis=-2) / math.sqrt(2 * math.pi) + 1e-250

        vanishes = excess_and_density(zero)[0] >= 0
        low, high, at = own.min(axis=-2), own.max(axis=-2), (weights * own).sum(axis=-2)
        tolerance = 1e-4 * np.minimum(wanted, 1 - wanted)
        for _ in range(MOST_ITERATIONS):
            excess, density = excess_and_density(at)
            open_ = (abs(excess) > tolerance) & ~vanishes & (low < high)
            if not open_.any():
                break
            low, high = np.where(excess < 0, at, low), np.where(excess < 0, high, at)
            newton = at - excess / density
            at = np.where(open_, np.where((low < newton) & (newton < high), newton, (low + high) / 2), at)
        return np.where(vanishes, 0.0, np.exp(np.minimum(at, 700)))
