"""The parts of a response from efficiency and resolution functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, as_floats, is_traced, name_bins, ratio, xp
from jaxunfold.detector.binning import BinsLike, Grid, as_binning, finite_edges
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, above_one
from jaxunfold.detector.origins import fine_ways
from jaxunfold.detector.parts import ResponseParts

# Quadrature points in a bin: at least enough for a smooth spectrum and efficiency, and at most what a resolution of
# 1% of the bin needs. The middle figure serves a resolution whose width is not known.
_FEWEST_POINTS = 6
_USUAL_POINTS = 32
MAX_POINTS = 256


class Distribution(Protocol):
    """The distribution of the reco value, as SciPy's are. An `sf` is used too, if it has one."""

    def cdf(self, y: Array, /) -> ArrayLike: ...


Function: TypeAlias = Callable[[Array], ArrayLike] | ArrayLike
Resolution: TypeAlias = Callable[[Array], ArrayLike | Distribution | Callable[[Array], ArrayLike]] | ArrayLike


def from_functions(
    efficiency: Function,
    resolution: Resolution,
    true_bins: BinsLike,
    reco_bins: BinsLike,
    spectrum: Function | None,
    points: int | None,
) -> ResponseParts:
    true = _axis("true_bins", true_bins)
    reco = _axis("reco_bins", reco_bins)
    if not is_traced(true) and np.isinf(true.edges).any():
        raise InputError("functions cannot be averaged over an open true bin: end true_bins where the spectrum does")
    if true.size * reco.size > MAX_DENSE_CELLS:
        raise InputError(
            f"a response from functions is limited to {MAX_DENSE_CELLS:,} cells, not "
            f"{reco.size} x {true.size}: build a scipy.sparse matrix instead"
        )
    if points is not None and not (isinstance(points, int) and 1 <= points <= MAX_POINTS):
        raise InputError(f"points must be a whole number from 1 to {MAX_POINTS}, but is {points}")
    ways = fine_ways(true, reco.size) if points is None else 1
    grid = true if ways == 1 else true.subdivided(ways)
    (unit,) = true.units
    reco_edges = reco.in_units_of(true).edges
    centers = grid.centers
    halves = grid.widths / 2
    nodes, weights = np.polynomial.legendre.leggauss(points or _enough_points(resolution, grid))

    migrations: Array = np.zeros((1, 1))
    generated: Array = np.zeros(1)
    for node, weight in zip(nodes, weights, strict=True):
        x = centers + node * halves
        events = weight * halves * _evaluate("spectrum", 1.0 if spectrum is None else spectrum, x)
        accepted = _evaluate("efficiency", efficiency, x)
        if not is_traced(accepted) and (accepted > 1 + 1e-9).any():
            raise InputError(f"efficiency must be at most 1, but is {accepted.max():g} at {x[accepted.argmax()]:g}")
        migrations = migrations + _smear(resolution, x, reco_edges, unit) * accepted * events
        generated = generated + events

    def parts(bins: Grid, fine: ResponseParts | None) -> ResponseParts:
        totals = generated.reshape(bins.size, -1).sum(axis=-1)
        matrix = ratio(migrations.reshape(reco.size, bins.size, -1).sum(axis=-1), totals)
        if not is_traced(matrix) and above_one(matrix).any():
            raise InputError("the CDF of resolution must rise from 0 to no more than 1")
        return ResponseParts(matrix, bins, reco, None if spectrum is None else totals, fine=fine)

    return parts(true, parts(grid, None) if ways > 1 else None)


def _axis(name: str, bins: BinsLike) -> Grid:
    grid = as_binning(name, bins)
    if not isinstance(grid, Grid) or grid.ndim != 1:
        raise InputError(f"{name} must be edges along one axis")
    return grid


def _evaluate(
    name: str, function: object, x: Float[Array, " point"], unit: str | None = None
) -> Float[Array, " point"]:
    values = as_floats(name, function(x) if callable(function) else function, nonnegative=True, unit=unit)
    if values.shape not in ((), x.shape):
        raise InputError(f"{name} must be a number or a function of the true value, but has shape {values.shape}")
    return xp.broadcast_to(values, x.shape)


def _cdf_of(spread: object) -> Callable[[Array], ArrayLike] | None:
    """None for the sigma of a Gaussian."""
    cdf = getattr(spread, "cdf", spread)
    return cdf if callable(cdf) else None


def _enough_points(resolution: Resolution, grid: Grid) -> int:
    """Quadrature points per bin, no farther apart than the resolution where that is known."""
    spread = resolution(grid.centers) if callable(resolution) else resolution
    if _cdf_of(spread) is not None or is_traced(spread, grid):
        return _USUAL_POINTS
    sigmas = _evaluate("resolution", spread, grid.centers, grid.units[0])
    per_bin = np.max(grid.widths / np.maximum(sigmas, grid.widths / MAX_POINTS))
    return int(np.clip(np.ceil(2 * per_bin), _FEWEST_POINTS, MAX_POINTS))


def _smear(
    resolution: Resolution, x: Float[Array, " point"], reco_edges: Float[Array, " edge"], unit: str | None
) -> Float[Array, "reco point"]:
    """The probability of each reco bin. It is a difference within the nearer tail, which keeps its digits."""
    spread = resolution(x) if callable(resolution) else resolution
    y = finite_edges(reco_edges)[:, None]
    if (cdf := _cdf_of(spread)) is not None:
        below = as_floats("the CDF of resolution", cdf(y), (len(y), len(x)))
        above = spread.sf(y) if hasattr(spread, "sf") else 1 - below
    else:
        z = (y - x) / as_floats("resolution", _evaluate("resolution", spread, x, unit), positive=True)
        below = _normal_cdf(z)
        above = _normal_cdf(-z)
    is_open = xp.isinf(reco_edges)[:, None]
    below = xp.where(is_open, reco_edges[:, None] > 0, below)
    above = xp.where(is_open, reco_edges[:, None] < 0, above)
    shares = xp.where(below[:-1] > 0.5, above[:-1] - above[1:], below[1:] - below[:-1])
    if not is_traced(shares) and (falling := shares < -1e-12).any():
        raise InputError(f"the CDF of resolution must rise, but falls in reco {name_bins(falling.any(axis=1))}")
    return xp.maximum(shares, 0.0)


def _normal_cdf(z: Array) -> Array:
    import jax.scipy.special
    import scipy.special

    return jax.scipy.special.ndtr(z) if is_traced(z) else scipy.special.ndtr(z)
