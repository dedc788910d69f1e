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
    """The effective area in each true bin, as `effective_area` returns it. It converts to an array of its values.

    Attributes:
        values: the area in each bin.
        errors: its standard deviation, from the simulation's finite size.
        bins: the true bins.
        unit: the unit of the area if that was given as a quantity, or else None.

    Examples:
        >>> area = ju.effective_area([0.5, 1.5, 1.6], [0, 1, 2], 100.0, generated=[10, 4])
        >>> print(np.asarray(area), area.unit)
        [10. 50.] None
    """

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
    r"""Computes the effective area: that over which events were generated, times the share that is selected.

    Give all generated events with `detected`, or the selected ones with `generated`. The share ε of a bin has the
    binomial variance

    $$
    \frac{(1 - \varepsilon)^2 \sum_\mathrm{selected} w^2 + \varepsilon^2 \sum_\mathrm{lost} w^2}
    {\left(\sum_\mathrm{all} w\right)^2},
    $$

    where w are the events' weights. If `generated` has no variances, as for a power law or for plain sums of weights,
    the variance is that of the selected events alone.

    A response that was built with `detected` or `generated` holds the same losses already, so a flux must not correct
    for them again.

    Args:
        true: the true values of the events.
        bins: the true bins: edges, a list with the edges of each axis, or a `Binning`.
        area: the area over which events were generated, or one for each bin. A quantity keeps its unit, in `.unit`.
        weights: the events' weights.
        detected: a mask of the selected events.
        generated: the totals per bin, as an array, a histogram or a `GeneratedPowerLaw`.

    Examples:
        >>> area = ju.effective_area([0.2, 0.4, 0.6, 0.8], [0, 1], 100.0, detected=[True, False, True, False])
        >>> print(area.values, area.errors)
        [50.] [25.]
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
