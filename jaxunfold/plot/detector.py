"""Responses and binnings."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import ArrayLike, as_floats
from jaxunfold.detector.binning import Grid
from jaxunfold.detector.matrices import entries
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.plot.common import GUIDE, Axes, BinAxis, colour_map, given_or_new, literal, scale_for

_PIXELS = 500


def response(response: Response, *, ax: Axes | None = None, scale: str = "log") -> Axes:
    """The matrix, with the truth along x. Of a very large one each pixel shows its largest entry."""
    ax, cells = given_or_new(ax, (6.0, 4.8)), entries(response.matrix)
    y = BinAxis.of(response.reco_bins, response.shape[0], "reco")
    x = BinAxis.of(response.true_bins, response.shape[1])
    rows, columns = (-(-size // _PIXELS) for size in response.shape)
    y_edges, x_edges = (np.append(a.edges[:-1:step], a.edges[-1]) for a, step in ((y, rows), (x, columns)))
    image = np.zeros((len(y_edges) - 1, len(x_edges) - 1))
    np.maximum.at(image, (cells.rows // rows, cells.columns // columns), cells.data)
    least = max(image.max() * 1e-5, image[image > 0].min(initial=image.max())) if scale == "log" else 0.0
    label = "P(reco bin | true bin)" if response.probabilities else "response"
    shown = np.where((image > 0) & (image >= least), image, np.nan)
    colour_map(ax, x_edges, y_edges, shown, label, norm=scale if image.any() else "linear", vmin=least)
    x.apply(ax)
    y.apply(ax, "y")
    return ax


def binning(bins: Any, events: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """The bins of a tree, grid or merged grid over two features, coloured by their count of `events`."""
    x, y = _plane(bins)
    index = _index_image(bins, x, y)
    ax = given_or_new(ax, (6.0, 4.8))
    if events is None:
        # Shuffled shades, so that neighbouring bins differ.
        shades = np.random.default_rng(0).random(bins.size)
        image = np.where(index < 0, np.nan, shades[index])
        ax.pcolormesh(x.edges, y.edges, image, cmap="Blues", vmin=-0.2, vmax=1.8, rasterized=True)
    else:
        counts = np.asarray(bins.count(events))
        image = np.where((index < 0) | (counts[index] <= 0), np.nan, counts[index])
        colour_map(ax, x.edges, y.edges, image, "events in the bin", norm=scale_for(counts))
    row, column = np.nonzero(np.diff(index, axis=1))
    ax.vlines(x.edges[column + 1], y.edges[row], y.edges[row + 1], color="0.1", linewidth=0.5)
    row, column = np.nonzero(np.diff(index, axis=0))
    ax.hlines(y.edges[row + 1], x.edges[column], x.edges[column + 1], color="0.1", linewidth=0.5)
    x.apply(ax)
    y.apply(ax, "y")
    return ax


def tree_estimate(
    tree: Any,
    features: ArrayLike,
    target: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """The tree's estimate for each event against its true `target`, each true column summing to one."""
    estimate = np.asarray(tree.predict(features), float)
    target = as_floats("target", target, estimate.shape)
    weights = None if weights is None else as_floats("weights", weights, estimate.shape)
    edges = _spanning(min(target.min(), estimate.min()), max(target.max(), estimate.max()), 40)
    cells = np.histogram2d(estimate, target, [edges.edges] * 2, weights=weights)[0]
    shares = np.where(cells > 0, cells, np.nan) / np.where(cells.sum(axis=0) > 0, cells.sum(axis=0), np.nan)
    ax = given_or_new(ax, (5.8, 4.8))
    colour_map(ax, edges.edges, edges.edges, shares, "share of the true column", vmin=0)
    ax.plot(edges.edges, edges.edges, **GUIDE)
    edges._replace(label="true value").apply(ax)
    edges._replace(label="the tree's estimate").apply(ax, "y")
    return ax


def _plane(bins: Any) -> list[BinAxis]:
    """Two axes of cells that each lie in one bin: a grid's own, or fine ones over a tree's range."""
    grid = getattr(bins, "grid", bins)
    if isinstance(grid, Grid) and grid.ndim == 2:
        return [BinAxis.along(grid, axis, "reco") for axis in (0, 1)]
    if len(getattr(bins, "bounds", ())) != 2:
        raise InputError("only a binning of exactly two features can be drawn")
    axes = [_spanning(low, high, _PIXELS) for low, high in bins.bounds]
    index = _index_image(bins, axes[0], axes[1])
    for k, label in enumerate(bins.labels or ("feature 0", "feature 1")):
        low, high = bins.bounds[k]
        borders = axes[k].edges[1:-1][np.diff(index, axis=1 - k).any(axis=k)]
        if len(borders) and axes[k].scale == "log" and np.median(borders) > low + (high - low) / 5:
            # A feature such as an angle spans decades only because it comes close to zero.
            axes[k] = BinAxis(np.linspace(low, high, _PIXELS + 1), "linear", "")
        axes[k] = axes[k]._replace(label=literal(label))
    return axes


def _index_image(bins: Any, x: BinAxis, y: BinAxis) -> np.ndarray:
    points = np.stack(np.meshgrid(x.centers, y.centers), axis=-1)
    return np.asarray(bins.index(points.reshape(-1, 2))).reshape(points.shape[:2])


def _spanning(low: float, high: float, cells: int) -> BinAxis:
    if 0 < 50 * low < high:
        return BinAxis(np.geomspace(low, high, cells + 1), "log", "")
    return BinAxis(np.linspace(low, high if high > low else low + 1, cells + 1), "linear", "")
