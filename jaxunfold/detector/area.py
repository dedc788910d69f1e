"""The effective area of a detector and a selection."""

from __future__ import annotations

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxunfold._core import Array, ArrayLike, Float, InputError, Pytree, aligned, as_floats, split_unit, xp
from jaxunfold.detector.binning import Binning, BinsLike, Numbered, as_binning
from jaxunfold.detector.collector import EventCollector
from jaxunfold.detector.columns import Events
from jaxunfold.detector.generated import GeneratedLike
from jaxunfold.detector.sample import EventSample


class EffectiveArea(Pytree):
    """The area per true bin, with its uncertainty from the simulation's finite size, in `unit` if it has one."""

    values: Float[Array, " bin"]
    errors: Float[Array, " bin"]
    bins: Binning
    unit: str | None = eqx.field(static=True, default=None)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.values)

    def __len__(self) -> int:
        return len(self.values)


def effective_area(
    true: Events,
    bins: BinsLike,
    area: ArrayLike,
    weights: ArrayLike | None = None,
    detected: ArrayLike | None = None,
    *,
    generated: GeneratedLike | None = None,
) -> EffectiveArea:
    """The `area` over which events were generated, times the share e of them that is selected.

    The variance of e is binomial: (sum of w^2 (1 - e)^2 over the selected events + sum of w^2 e^2 over the others) /
    (sum of all w)^2. Where `generated` has no variances, it is that of the selected events alone.

    Args:
        true: all generated events with the mask `detected`, or the selected ones with `generated`.
        area: a number or a quantity, or one for each bin. The result keeps its unit.
        generated: the totals per bin, as an array, a histogram or a `GeneratedPowerLaw`.
    """
    if detected is None and generated is None:
        raise InputError("effective_area needs `detected` or `generated`, to know how many events were lost")
    binning = as_binning("bins", bins)
    unit = split_unit(area, "area")[1]
    areas = as_floats("area", area, positive=True, unit=unit)
    if areas.shape not in ((), (binning.size,)):
        raise InputError(f"area must be a number, or one for each of {binning.size} bins, not of shape {areas.shape}")
    true, weights, detected = aligned(true=true, weights=weights, detected=detected)
    collector = EventCollector(binning, Numbered(1))
    collector.fill(EventSample(true, np.zeros(len(binning.columns("true", true)[0])), weights, detected))
    parts = collector.parts(generated)
    assert parts.variance is not None
    share = parts.matrix.sum(axis=0)
    variance = parts.variance.sum(axis=0)
    if parts.generated_variance is not None:
        variance = variance * (1 - 2 * share) + share**2 * parts.generated_variance
    return EffectiveArea(areas * share, areas * xp.sqrt(xp.maximum(variance, 0.0)), binning, unit)
