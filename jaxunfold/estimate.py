"""A spectrum with its uncertainty."""

from statistics import NormalDist
from typing import Any

import equinox as eqx

from jaxunfold.arrays import Array, namespace
from jaxunfold.errors import InputError

ONE_SIGMA = 0.6827


def sigmas(level: float) -> float:
    """The half-width, in standard deviations, of a central normal interval."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.6827 or 0.95, but is {level}")
    return NormalDist().inv_cdf(0.5 + level / 2)


class Estimate(eqx.Module):
    """True events per bin, corrected for efficiency, with their covariance."""

    values: Array
    covariance: Array
    bins: Any
    covariance_kind: str = eqx.field(static=True)

    @property
    def errors(self) -> Array:
        xp = namespace(self.covariance)
        return xp.sqrt(xp.diagonal(self.covariance, axis1=-2, axis2=-1))

    def interval(self, level: float = ONE_SIGMA) -> tuple[Array, Array]:
        half = sigmas(level) * self.errors
        return self.values - half, self.values + half

    def summary(self) -> dict[str, str]:
        """What is printed above the table: label to text."""
        return {"covariance": self.covariance_kind}
