"""The parts of a response from efficiency and resolution functions."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    as_floats,
    is_traced,
    name_bins,
    ratio,
    split_unit,
    xp,
)
from jaxunfold.detector.binning import BinsLike, Grid, as_binning, finite_edges
from jaxunfold.detector.binning.edges import is_logarithmic, scaled, unscaled
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, above_one, without_far_tails
from jaxunfold.detector.origins import fine_ways
from jaxunfold.detector.outside import SHELLS_PER_SIDE, FeedIn, Shells
from jaxunfold.detector.parts import ResponseParts
from jaxunfold.detector.tally import Tally

# Quadrature points in a bin: at least enough for a smooth spectrum and efficiency, and at most what a resolution of
# 1% of the bin needs. The middle figure serves a resolution whose width is not known.
_FEWEST_POINTS = 6
_USUAL_POINTS = 32
MAX_POINTS = 256
# A shell that gives less than this share of the counts is left out.
_LEAST_SHARE = 1e-9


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
    spectrum_ends: bool | tuple[bool, bool],
    outside_uncertainty: ArrayLike,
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
    nodes, weights = np.polynomial.legendre.leggauss(points or _enough_points(resolution, grid))
    detector = _Detector(efficiency, resolution, 1.0 if spectrum is None else spectrum, reco_edges, unit)
    halves = grid.widths / 2
    migrations: Array = np.zeros((1, 1))
    generated: Array = np.zeros(1)
    for node, weight in zip(nodes, weights, strict=True):
        measured, density = detector.at(grid.centers + node * halves)
        migrations = migrations + measured * density * weight * halves
        generated = generated + density * weight * halves

    ended = np.array(spectrum_ends if np.ndim(spectrum_ends) else [spectrum_ends] * 2)
    if ended.dtype != bool or ended.shape != (2,):
        raise InputError(f"spectrum_ends must be True or False, or one for each end, but is {spectrum_ends!r}")
    found = {
        side: _shells(detector, grid.edges, side, len(nodes), migrations.sum()) for side in (0, 1) if not ended[side]
    }
    sides = [(side, *each) for side, each in found.items() if each is not None]
    feed_in = FeedIn.around(true, outside_uncertainty)
    beyond: Array = np.zeros((2, reco.size))
    if sides:
        counts, positions = (xp.concatenate([each[k] for each in sides]) for k in (1, 2))
        rows = np.concatenate([np.full(len(places), side) for side, _, places in sides])
        feed_in = feed_in._replace(shells=Shells(counts, 0 * counts, positions[:, None], rows, 0 * rows))
        beyond = np.eye(2)[:, rows] @ counts

    def parts(bins: Grid, fine: ResponseParts | None) -> ResponseParts:
        totals = generated.reshape(bins.size, -1).sum(axis=-1)
        matrix = ratio(migrations.reshape(reco.size, bins.size, -1).sum(axis=-1), totals)
        if not is_traced(matrix) and above_one(matrix).any():
            raise InputError("the CDF of resolution must rise from 0 to no more than 1")
        outside = feed_in.outside(Tally(beyond.T, None), bins, matrix.sum(axis=0) > 0, totals)
        return ResponseParts(matrix, bins, reco, None if spectrum is None else totals, outside=outside, fine=fine)

    return parts(true, parts(grid, None) if ways > 1 else None)


class _Detector(NamedTuple):
    efficiency: Function
    resolution: Resolution
    spectrum: Function
    reco_edges: Float[Array, " edge"]
    unit: str | None

    def at(self, x: Float[Array, " point"]) -> tuple[Float[Array, "reco point"], Float[Array, " point"]]:
        """The chance of being measured in each reco bin, and the spectrum."""
        density = _evaluate("spectrum", self.spectrum, x)
        accepted = _evaluate("efficiency", self.efficiency, x)
        if not is_traced(accepted) and (accepted > 1 + 1e-9).any():
            raise InputError(f"efficiency must be at most 1, but is {accepted.max():g} at {x[accepted.argmax()]:g}")
        return _smear(self.resolution, x, self.reco_edges, self.unit) * accepted, density

    def is_defined(self, x: Float[Array, " point"]) -> Bool[Array, " point"]:
        """Where all functions give numbers that `at` takes."""
        accepted, spread, density = (each(x) if callable(each) else each for each in self[:3])
        cdf = _cdf_of(spread)
        spread = split_unit(spread, "resolution")[0] if cdf is None else 1 + xp.asarray(cdf(x[None]))[0]
        accepted, spread, density, _ = xp.broadcast_arrays(*map(xp.asarray, (accepted, spread, density, x)))
        return (accepted >= 0) & (accepted <= 1) & (spread > 0) & (density > 0) & xp.isfinite(spread + density)


def _shells(detector: _Detector, edges: Array, upper: int, points: int, whole: Array) -> tuple[Array, Array] | None:
    """The counts [shell, reco] from beyond one end, as far as the functions are defined; and the shells' positions."""
    logarithmic = is_logarithmic(edges)
    u = scaled(edges[::-1] if upper else edges, logarithmic)
    step = xp.sign(u[0] - u[1]) * xp.maximum(abs(u[0] - u[1]), abs(u[0] - u[-1]) / 2 ** (SHELLS_PER_SIDE - 1))
    nodes, weights = np.polynomial.legendre.leggauss(max(points, _USUAL_POINTS))
    thickness = 2.0 ** np.arange(SHELLS_PER_SIDE)[:, None]
    for count in range(SHELLS_PER_SIDE, 0, -1):
        distances = step * (thickness[:count] * (nodes + 3) / 2 - 1).ravel()
        x = unscaled(u[0] + distances, logarithmic)
        # A table may refuse what lies beyond it, in any way.
        with contextlib.suppress(Exception), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            defined = xp.cumprod(detector.is_defined(x)) * (edges[-upper] != 0)
            inside = unscaled(u[0] / 2 + u[1] / 2, logarithmic)
            measured, density = detector.at(xp.where(defined, x, inside))
            break
    else:
        return None
    measured = measured * defined * abs(step) * (thickness[:count] * weights / 2).ravel()

    def summed(density: Array) -> Array:
        return (measured * density).reshape(-1, count, len(nodes)).sum(axis=2).T

    # A spectrum that is not known, or whose counts would grow without end, fades over a quarter of the range.
    per_step = xp.where(logarithmic, x, 1.0)
    counts = summed(density * per_step)
    fading = summed(density[0] * per_step[0] * xp.exp(-4 * abs(distances / (u[0] - u[-1]))))
    endless = (count == SHELLS_PER_SIDE) & (counts[-1].sum() > counts[count - 2].sum())
    counts = xp.where(endless | (not callable(detector.spectrum)), fading, counts)
    positions = x[len(nodes) // 2 :: len(nodes)]
    seen = counts.sum(axis=1) > _LEAST_SHARE * whole
    # A trace cannot drop a shell, so it empties it: however faint, it would count as a cell in the prior of `unfold`.
    return (counts * seen[:, None], positions) if is_traced(seen) else (counts[seen], positions[seen])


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
    return without_far_tails(shares)


def _normal_cdf(z: Array) -> Array:
    import jax.scipy.special
    import scipy.special

    return jax.scipy.special.ndtr(z) if is_traced(z) else scipy.special.ndtr(z)
