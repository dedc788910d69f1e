"""Cuts and histograms with soft edges, through which gradients pass.

Each edge is a logistic step of scale `width`. As the width shrinks, the results become the hard ones.
"""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, namespace
from jaxunfold.detector.binning import Binning, Grid, as_binning
from jaxunfold.detector.columns import as_column
from jaxunfold.detector.migrations import Tally, normalise
from jaxunfold.detector.response import Response
from jaxunfold.detector.sides import bin_or_side, side_names
from jaxunfold.errors import InputError

# Every event has a share in every bin, so events times bins is what takes memory.
MAX_SOFT_SHARES = 200_000_000


def soft_cut(x: ArrayLike, threshold: ArrayLike, width: ArrayLike) -> Array:
    """A smooth `x > threshold`, between 0 and 1. For the opposite cut, take 1 minus this."""
    distance = as_floats("x", x) - as_floats("threshold", threshold)
    return _logistic(distance / as_floats("width", width, positive=True))


def soft_histogram(x: ArrayLike, bins: Grid | ArrayLike, width: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Counts per bin. On several axes, `width` may hold one number for each."""
    grid = _grid("bins", bins)
    shares = _shares(grid, grid.columns("x", x), width)
    return shares.sum(axis=0) if weights is None else as_column("weights", weights, len(shares)) @ shares


def from_soft_events(
    true: Any,
    reco: Any,
    true_bins: Any,
    reco_bins: Any,
    width: Any,
    weights: Any,
    detected: Any,
    true_width: Any,
) -> Response:
    true_bins, reco_bins = as_binning("true_bins", true_bins), _grid("reco_bins", reco_bins)
    true = true_bins.columns("true", true)
    length = len(true[0])
    weights = np.ones(length) if weights is None else as_column("weights", weights, length)
    passing = np.ones(length) if detected is None else as_column("detected", detected, length)
    if not is_traced(passing) and np.any((passing < 0) | (passing > 1)):
        raise InputError("detected must be a mask, or probabilities between 0 and 1")
    reco = reco_bins.columns("reco", reco, passing > 0)
    xp = namespace(reco, passing)
    measured = _shares(reco_bins, [xp.where(xp.isfinite(y), y, 0.0) for y in reco], width) * passing[:, None]
    generated = _true_shares(true_bins, true, true_width) * weights[:, None]
    # An event is taken to fall into one cell, with its shares as probabilities, as it will once binned hard.
    migrations = Tally(measured.T @ generated, measured.T @ (generated * weights[:, None]))
    totals = Tally(generated.sum(axis=0), weights @ generated).columns(0, true_bins.size)
    return normalise(migrations, totals, true_bins, reco_bins)


def _true_shares(bins: Binning, true: list[Array], width: Any) -> Array:
    """[event, true bin or side]; the sides are left off when no event lies there."""
    _check_size(len(true[0]), bins.size)
    if width is None:
        index = bin_or_side(bins, true)
        outside = is_traced(index) or np.any(index >= bins.size)
        return index[:, None] == np.arange(bins.size + len(side_names(bins)) * outside)
    grid = _grid("true_bins", bins)
    sides = [soft_cut(grid.edges[0], true[0], width), soft_cut(true[0], grid.edges[-1], width)]
    return namespace(sides).column_stack([_shares(grid, true, width), *sides])


def _shares(grid: Grid, columns: list[Array], width: ArrayLike) -> Array:
    """[event, bin]: the share of each event in each bin."""
    _check_size(len(columns[0]), grid.size)
    width = as_floats("width", width, positive=True)
    if width.shape not in ((), (grid.ndim,)):
        raise InputError(f"width must be a number, or one for each axis, but has shape {width.shape}")
    xp = namespace(grid, columns, width)
    shares = xp.ones((len(columns[0]), 1))
    for edges, x, scale in zip(grid.axes, columns, xp.broadcast_to(width, (grid.ndim,)), strict=True):
        z = (x[:, None] - edges) / scale
        # The difference of two logistic steps as a product, which stays positive far from the bin.
        along = _logistic(z[:, :-1]) * _logistic(-z[:, 1:]) * -xp.expm1(-xp.diff(edges) / scale)
        shares = (shares[:, :, None] * along[:, None, :]).reshape(len(x), shares.shape[1] * along.shape[1])
    return shares


def _logistic(z: Array) -> Array:
    import jax.nn
    import scipy.special

    return jax.nn.sigmoid(z) if is_traced(z) else scipy.special.expit(z)


def _grid(name: str, bins: Any) -> Grid:
    grid = as_binning(name, bins)
    if not isinstance(grid, Grid):
        raise InputError(f"{name} must have edges to be soft, but is a {type(grid).__name__}")
    return grid


def _check_size(events: int, bins: int) -> None:
    if events * bins > MAX_SOFT_SHARES:
        raise InputError(
            f"soft binning is limited to {MAX_SOFT_SHARES:,} events times bins, not {events:,} x {bins:,}: "
            "use a batch of the events"
        )
