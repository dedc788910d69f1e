"""Whether a result describes its counts."""

from __future__ import annotations

import math
from typing import NamedTuple

from jaxunfold._core import Array, Float, Scalar, is_traced, ratio, warn, xp
from jaxunfold.model import Deviance
from jaxunfold.solver.newton import ADVICE, Status

# A right model gives a warning once in so many fits.
POOR_FIT = 1e-4


def chi2_survival(chi2: Scalar, ndof: Scalar) -> Array:
    """The chance of a larger chi2."""
    if is_traced(chi2, ndof):
        import jax.scipy.special

        return jax.scipy.special.gammaincc(ndof / 2, chi2 / 2)
    import scipy.special

    return scipy.special.gammaincc(ndof / 2, chi2 / 2)


class Goodness(NamedTuple):
    """The fields of a `Deviance`, and the degrees of freedom that were fitted, along the last axis of one array."""

    numbers: Float[Array, "... 5"]

    @classmethod
    def of(cls, deviance: Deviance, fitted_dof: Scalar) -> Goodness:
        return cls(xp.array([*deviance, fitted_dof], float))

    @property
    def deviance(self) -> Float[Array, ...]:
        return self.numbers[..., 0][()]

    @property
    def ndof(self) -> Float[Array, ...]:
        return self.numbers[..., 3] - self.fitted_dof

    @property
    def fitted_dof(self) -> Float[Array, ...]:
        return self.numbers[..., 4][()]

    @property
    def p_value(self) -> Float[Array, ...]:
        """From a scaled chi2 with the deviance's mean and variance, which at few counts are far from a chi2's."""
        deviance, mean, variance, _, fitted_dof = xp.moveaxis(self.numbers, -1, 0)
        # With nothing left free, only a deviance of several units shows a fault.
        left = xp.maximum(mean - fitted_dof, 0.5)
        scale = xp.maximum(ratio(variance, 2 * mean), 0.5)
        return chi2_survival(xp.maximum(deviance, 0) / scale, left / scale)

    def warn_if_poor(self) -> None:
        deviance, mean, _, _, fitted_dof = self.numbers.tolist()
        left = max(mean - fitted_dof, 0.5)
        # Within three of the least standard deviations no fit is poor, and SciPy's import is spared.
        if deviance > left + 3 * left**0.5 and self.p_value < POOR_FIT:
            warn(
                f"poor goodness of fit ({self}). The model does not describe these counts: "
                "check the response, the background and the systematics, or regularise less"
            )

    def warn_unless_good(self, status: Array) -> None:
        """Of a search that ended with this `Status`."""
        if status == Status.CONVERGED:
            self.warn_if_poor()
        else:
            warn(f"the fit failed: {ADVICE[Status(int(status))]}")

    def __str__(self) -> str:
        if math.isnan(self.deviance):
            return "not known"
        return f"deviance {round(float(self.deviance), 6) + 0.0:.4g} for {self.ndof:.1f} dof, p = {self.p_value:.2g}"
