"""Whether a fit describes its counts."""

import functools
from typing import NamedTuple

import numpy as np

from jaxunfold._core.arrays import Array
from jaxunfold.errors import warn

POOR_FIT = 1e-4
_LARGEST_TABULATED = 60.0


@functools.cache
def _deviance_moments() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """ln(mean count), and the mean and variance of one Poisson bin's deviance there."""
    means, counts = np.geomspace(1e-6, _LARGEST_TABULATED, 150)[:, None], np.arange(160.0)
    chances = np.exp(counts * np.log(means) - means - np.cumsum(np.log(np.maximum(counts, 1))))
    deviance = 2 * (means - counts + counts * np.log(np.maximum(counts, 1) / means))
    mean = (chances * deviance).sum(axis=1)
    return np.log(means[:, 0]), mean, (chances * deviance**2).sum(axis=1) - mean**2


class Goodness(NamedTuple):
    """`effective_counts` are the reco bins' means; they are infinite for normal bins."""

    deviance: Array
    fitted_dof: Array
    effective_counts: Array

    @property
    def ndof(self) -> Array:
        return (self.effective_counts > 0).sum(axis=-1) - self.fitted_dof

    @property
    def p_value(self) -> Array:
        from scipy.special import gammaincc

        return gammaincc(*self._as_gamma())

    def _as_gamma(self) -> tuple[Array, Array]:
        """The shape of the deviance's distribution, and the deviance in units of its scale.

        In a bin with few counts the deviance is far from a chi2, so a scaled chi2 with its moments is used.
        """
        logs, means, variances = _deviance_moments()
        at = np.log(np.maximum(self.effective_counts, 1e-300))
        mean = np.interp(at, logs, means, left=0, right=1).sum(axis=-1)
        variance = np.interp(at, logs, variances, left=0, right=2).sum(axis=-1)
        # With nothing left free, only a deviance of several units shows a fault.
        left = np.maximum(mean - self.fitted_dof, 0.5)
        scale = np.maximum(variance / np.maximum(mean, 1e-300) / 2, 0.5)
        return left / scale / 2, np.maximum(self.deviance, 0) / scale / 2

    def warn_if_poor(self) -> None:
        shape, found = self._as_gamma()
        # Within three standard deviations no fit is poor, and SciPy's import is spared.
        if found > shape + 3 * shape**0.5 and self.p_value < POOR_FIT:
            warn(
                f"poor goodness of fit ({self}). The model does not describe these counts: "
                "check the response, the background and the systematics, or regularise less"
            )

    def __str__(self) -> str:
        return f"deviance {self.deviance:.4g} for {self.ndof:.1f} dof, p = {self.p_value:.2g}"
