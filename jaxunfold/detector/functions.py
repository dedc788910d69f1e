"""A response from efficiency and resolution functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, as_floats, is_traced, name_bins, namespace
from jaxunfold.detector.binning import Grid, as_binning, fine_ways, subdivide
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, ratio
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError

MAX_POINTS = 256


def from_functions(
    efficiency: Any, resolution: Any, true_bins: Any, reco_bins: Any, spectrum: Any, points: int | None
) -> Response:
    true_bins, reco_bins = _axis("true_bins", true_bins), _axis("reco_bins", reco_bins)
    if true_bins.size * reco_bins.size > MAX_DENSE_CELLS:
        raise InputError(
            f"a response from functions is limited to {MAX_DENSE_CELLS:,} cells, not "
            f"{reco_bins.size} x {true_bins.size}: build a scipy.sparse matrix instead"
        )
    if points is not None and not (isinstance(points, int) and 1 <= points <= MAX_POINTS):
        raise InputError(f"points must be a whole number from 1 to {MAX_POINTS}, but is {points}")
    ways = fine_ways(true_bins, reco_bins) if points is None else 1
    grid = true_bins if ways == 1 else Grid(subdivide(true_bins.edges, ways), labels=true_bins.labels)
    nodes, weights = np.polynomial.legendre.leggauss(points or _enough_points(resolution, grid))

    migrations, generated = 0.0, 0.0
    for node, weight in zip(nodes, weights, strict=True):
        x = grid.centers + node * grid.widths / 2
        events = weight * grid.widths / 2 * _evaluate("spectrum", 1.0 if spectrum is None else spectrum, x)
        accepted = _evaluate("efficiency", efficiency, x)
        if not is_traced(accepted) and (accepted > 1 + 1e-9).any():
            raise InputError(f"efficiency must be at most 1, but is {accepted.max():g} at {x[accepted.argmax()]:g}")
        migrations = migrations + _smear(resolution, x, reco_bins.edges) * accepted * events
        generated = generated + events

    def response(bins: Grid, fine: Response | None) -> Response:
        counts = migrations.reshape(reco_bins.size, bins.size, -1).sum(axis=-1)  # type: ignore[attr-defined]
        totals = generated.reshape(bins.size, -1).sum(axis=-1)  # type: ignore[attr-defined]
        return Response(ratio(counts, totals), bins, reco_bins, None if spectrum is None else totals, fine=fine)

    return response(true_bins, response(grid, None) if ways > 1 else None)


def _axis(name: str, bins: Any) -> Grid:
    grid = as_binning(name, bins)
    if not isinstance(grid, Grid) or grid.ndim != 1:
        raise InputError(f"{name} must be edges along one axis")
    return grid


def _evaluate(name: str, function: Any, x: Array) -> Array:
    values = as_floats(name, function(x) if callable(function) else function, nonnegative=True)
    if values.shape not in ((), x.shape):
        raise InputError(f"{name} must be a number or a function of the true value, but has shape {values.shape}")
    return namespace(values).broadcast_to(values, x.shape)


def _is_distribution(spread: Any) -> bool:
    return hasattr(spread, "cdf") or callable(spread)


def _enough_points(resolution: Any, grid: Grid) -> int:
    """Quadrature points per bin, no farther apart than the resolution where that is known."""
    spread = resolution(grid.centers) if callable(resolution) else resolution
    if _is_distribution(spread) or is_traced(spread, grid):
        return 32
    per_bin = np.max(grid.widths / np.maximum(_evaluate("resolution", spread, grid.centers), 1e-300))
    return int(np.clip(np.ceil(2 * per_bin), 6, MAX_POINTS))


def _smear(resolution: Any, x: Array, reco_edges: Array) -> Array:
    """[reco, x] probabilities. Each is a difference within the nearer tail, which keeps its digits."""
    spread = resolution(x) if callable(resolution) else resolution
    y = reco_edges[:, None]
    if _is_distribution(spread):
        below = as_floats("the CDF of resolution", getattr(spread, "cdf", spread)(y), (len(y), len(x)))
        above = spread.sf(y) if hasattr(spread, "sf") else 1 - below
    else:
        z = (y - x) / as_floats("resolution", _evaluate("resolution", spread, x), positive=True)
        below, above = _normal_cdf(z)(z), _normal_cdf(z)(-z)
    xp = namespace(below, above)
    shares = xp.where(below[:-1] > 0.5, above[:-1] - above[1:], below[1:] - below[:-1])
    if xp is np and (falling := shares < -1e-12).any():
        raise InputError(f"the CDF of resolution must rise, but falls in reco {name_bins(falling.any(axis=1))}")
    return xp.maximum(shares, 0.0)


def _normal_cdf(z: Array) -> Callable[[Array], Array]:
    import jax.scipy.special
    import scipy.special

    return jax.scipy.special.ndtr if is_traced(z) else scipy.special.ndtr
