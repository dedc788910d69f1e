"""The steps behind `Estimate.scale`, `.rebin`, `.flux` and their like, where they are documented."""

import math
from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace
from jaxunfold._core.sparse import Sparse
from jaxunfold.detector.binning import Grid, Stacked
from jaxunfold.errors import InputError
from jaxunfold.results.derived import Derived, Step, derive
from jaxunfold.results.estimate import Estimate, variances

# Above this efficiency, correcting for it once or twice makes no difference that matters.
_LOSSLESS = 0.999


def scale(result: Estimate, factor: ArrayLike, quantity: str | None) -> Derived:
    factors = per_bin("factor", factor, result)
    return derive(result, Step(_diagonal(factors)), quantity=quantity or f"scaled {result.quantity}")


def density(result: Estimate) -> Derived:
    step = Step(_diagonal(1 / _widths_to_divide_by(result)))
    return derive(result, step, quantity=f"{result.quantity} / bin width", per_width=True)


def normalise(result: Estimate) -> Derived:
    size = result.values.shape[-1]
    weights = widths(result.bins) if result.per_width else np.ones(size)
    if result.covariance is not None:
        weights = weights * (variances(result.covariance) != np.inf)
        weights = weights.reshape(-1, size).min(axis=0)
    step = Step(_diagonal(np.ones(size)), weights)
    total = step.total(result.values)
    if not is_traced(total) and np.any(total <= 0):
        raise InputError(f"only a positive total can be normalised, but it is {total.min():g}")
    return derive(result, step, quantity="fraction / bin width" if result.per_width else "fraction")


def rebin(result: Estimate, edges: tuple[ArrayLike, ...]) -> Derived:
    grid = _grid(result, "rebin")
    if len(edges) == 1 and isinstance(edges[0], Grid):
        edges = tuple(edges[0].axes)
    if len(edges) != grid.ndim:
        raise InputError(f"rebin needs one array of edges for each of the {grid.ndim} axes, not {len(edges)}")
    coarse = Grid(*edges, labels=grid.labels)
    places = [_places(old, new) for old, new in zip(grid.axes, coarse.axes, strict=True)]
    cells = np.indices(grid.shape).reshape(grid.ndim, -1)
    return _merge(result, coarse, [place[cell] for place, cell in zip(places, cells, strict=True)])


def project(result: Estimate, axes: tuple[int | str, ...]) -> Derived:
    grid = _grid(result, "project")
    labels = list(grid.labels or ())
    kept = [labels.index(axis) if axis in labels else axis for axis in axes]
    if not kept or len(set(kept)) < len(kept) or not set(kept) <= set(range(grid.ndim)):
        choices = f"0 to {grid.ndim - 1}" + (f" or {labels}" if labels else "")
        raise InputError(f"project needs the axes to keep, each once, from {choices}, but got {list(axes)}")
    positions = [int(axis) for axis in kept]
    smaller = Grid(*(grid.axes[i] for i in positions), labels=[labels[i] for i in positions] if labels else None)
    return _merge(result, smaller, list(np.indices(grid.shape).reshape(grid.ndim, -1)[positions]))


def select(result: Estimate, species: str) -> Derived:
    names = result.bins.names if isinstance(result.bins, Stacked) else ()
    if species not in names:
        raise InputError(f"there is no species {species!r}: this result has {list(names) or 'only one'}")
    columns = np.arange(result.bins.size)[result.bins.slices[species]]
    matrix = Sparse(np.ones(len(columns)), columns - columns[0], columns, (len(columns), result.bins.size))
    return derive(result, Step(matrix), bins=result.bins.parts[species])


def flux(
    result: Estimate,
    area: ArrayLike,
    live_time: ArrayLike,
    solid_angle: ArrayLike,
    per_width: bool,
    same_losses: bool | None,
) -> Derived:
    if "flux" in result.quantity:
        raise InputError("this result is a flux already")
    area_errors = getattr(area, "errors", None)
    if area_errors is not None:
        _require_same_edges(area.bins, result.bins)
        area = area.values
    areas = per_bin("area", area, result, nonnegative=True)
    exposure = per_bin("live_time", live_time, result, positive=True)
    exposure = exposure * per_bin("solid_angle", solid_angle, result, positive=True)
    if per_width and not result.per_width:
        exposure = exposure * _widths_to_divide_by(result)
    xp = namespace(result.values, areas, exposure)
    blind, areas = areas == 0, xp.where(areas == 0, 1.0, areas)
    factors = xp.where(blind, 0.0, _shared_efficiency(result, area, same_losses) / (areas * exposure))
    variance = None
    if area_errors is not None or is_traced(blind) or blind.any():
        relative = 0.0 if area_errors is None else xp.ravel(area_errors) / areas
        variance = xp.where(blind, np.inf, (result.values * factors * relative) ** 2)
    name = "differential flux" if per_width or result.per_width else "flux"
    return derive(result, Step(_diagonal(factors)), quantity=name, per_width=per_width, area_variance=variance)


def widths(bins: Any) -> Array:
    """Each bin's width or volume, or None if some bins have no edges."""
    if not isinstance(bins, Stacked):
        return getattr(bins, "widths", None)
    parts = [widths(part) for part in bins.binnings]
    return None if any(each is None for each in parts) else namespace(parts).concatenate(parts)


def _shared_efficiency(result: Estimate, area: ArrayLike, same_losses: bool | None) -> Array:
    """The efficiency that both the values and the area hold, or 1."""
    if same_losses is False or (same_losses is None and np.ndim(area) == 0):
        return 1.0
    efficiency = _efficiency(result)
    if same_losses:
        if efficiency is None:
            raise InputError("same_losses=True needs the response's efficiency, and this result holds none")
        return efficiency
    if efficiency is None:
        return 1.0
    if not is_traced(efficiency) and np.all((efficiency > _LOSSLESS) | (efficiency == 0)):
        return 1.0
    raise InputError(
        "the values are already corrected for the response's efficiency, and an effective area may hold the "
        "same losses. Pass same_losses=True if the response was built from all generated events, or "
        "same_losses=False if it was built from the selected events alone"
    )


def _efficiency(result: Estimate) -> Array | None:
    if isinstance(result, Derived):
        efficiency, values = _efficiency(result.parent), abs(result.parent.values) + 1e-100
        if efficiency is None:
            return None
        return result.step.reach(efficiency * values) / (result.step.reach(values) + 1e-300)
    response = getattr(result, "response", None) or getattr(getattr(result, "model", None), "response", None)
    return None if response is None or response.shape[1] != result.values.shape[-1] else response.efficiency


def _require_same_edges(area_bins: Any, bins: Any) -> None:
    if isinstance(area_bins, Grid) and isinstance(bins, Grid) and not is_traced(area_bins, bins):
        pairs = zip(area_bins.axes, bins.axes, strict=False)
        if area_bins.shape != bins.shape or not all(np.allclose(a, b, rtol=1e-9, atol=0) for a, b in pairs):
            raise InputError("the effective area has other bin edges than the result")


def per_bin(name: str, value: ArrayLike, result: Estimate, **checks: Any) -> Array:
    array, size = as_floats(name, value, **checks), result.values.shape[-1]
    if array.shape not in ((), (size,), getattr(result.bins, "shape", ())):
        raise InputError(f"{name} must be one number or one for each of {size} bins, but has shape {array.shape}")
    return array.ravel() * np.ones(size)


def _diagonal(factors: Array) -> Sparse:
    index = np.arange(len(factors))
    return Sparse(factors, index, index, (len(index), len(index)))


def _widths_to_divide_by(result: Estimate) -> Array:
    if result.per_width:
        raise InputError("this result is divided by its bin widths already")
    sizes = widths(result.bins)
    if sizes is None:
        raise InputError("this result has no bin widths: give the response its true_bins")
    return sizes


def _grid(result: Estimate, action: str) -> Grid:
    if not isinstance(result.bins, Grid):
        cure = "select a species first" if isinstance(result.bins, Stacked) else "give the response its true_bins"
        raise InputError(f"{action} needs a result with bin edges: {cure}")
    return result.bins


def _places(old: Array, new: Array) -> Array:
    """For each old bin on an axis, the new bin that holds it, or -1."""
    xp = namespace(old, new)
    if xp is np:
        nearest = np.rint(np.interp(new, old, np.arange(len(old)))).astype(int)
        stray = abs(old[nearest] - new) > 1e-3 * np.diff(old)[np.minimum(nearest, len(old) - 2)]
        if stray.any():
            position = name_bins(stray).replace("bin", "position")
            raise InputError(f"rebin can only merge whole bins, but {new[stray][0]:g} ({position}) is no edge")
    place = xp.searchsorted(new, (old[1:] + old[:-1]) / 2) - 1
    return xp.where(place < len(new) - 1, place, -1)


def _merge(result: Estimate, bins: Grid, cells: list[Array]) -> Derived:
    """Sum bins into the `cells` (an index for each axis, -1 to drop) of `bins`; average a density."""
    xp = namespace(cells)
    inside = xp.stack(cells).min(axis=0) >= 0
    rows = inside * sum(cell * math.prod(bins.shape[axis + 1 :]) for axis, cell in enumerate(cells))
    weights = inside * (result.bins.widths / xp.asarray(bins.widths)[rows] if result.per_width else 1.0)
    matrix = Sparse(weights, rows, np.arange(result.bins.size), (bins.size, result.bins.size))
    return derive(result, Step(matrix, merges=True), bins=bins)
