"""The effective area of a detector and a selection."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Binning, Numbered, as_binning
from jaxunfold.detector.events import ResponseBuilder
from jaxunfold.errors import InputError


class EffectiveArea(Pytree):
    """The area per true bin, with its uncertainty from the simulation's finite size."""

    values: Array
    errors: Array
    bins: Binning

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)


def effective_area(
    true: ArrayLike,
    bins: Binning | ArrayLike,
    area: ArrayLike,
    weights: ArrayLike | None = None,
    detected: ArrayLike | None = None,
    *,
    generated: ArrayLike | None = None,
) -> EffectiveArea:
    """The `area` over which events were generated, times the share of them that is selected.

    Give all generated events with the mask `detected`, or the selected ones with the `generated`
    totals per bin. `area` is a number, or one for each bin.
    """
    if detected is None and generated is None:
        raise InputError("effective_area needs `detected` or `generated`, to know how many events were lost")
    bins, area = as_binning("bins", bins), as_floats("area", area, positive=True)
    if area.shape not in ((), (bins.size,)):
        raise InputError(f"area must be a number, or one for each of {bins.size} bins, not of shape {area.shape}")
    builder = ResponseBuilder(bins, Numbered(1))
    builder.add(true, np.zeros(len(bins.columns("true", true)[0])), weights, detected)
    response: Any = builder.response(generated)
    share, variance = response.efficiency, response.variance.sum(axis=0)
    if response.generated_variance is not None:
        variance = variance * (1 - 2 * share) + share**2 * response.generated_variance
    xp = namespace(variance)
    return EffectiveArea(area * share, area * xp.sqrt(xp.maximum(variance, 0.0)), bins)
