"""Responses, effective areas and binnings."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from jaxunfold._core import ArrayLike, InputError, aligned, as_floats, ratio
from jaxunfold.detector import Binning, EffectiveArea, Events, MergedGrid, Response, TreeBinning, entries
from jaxunfold.plot.bins import BinAxis, Series, draw_points, index_image, plane, series, trim_log_axis
from jaxunfold.plot.common import GUIDE, colour_map, given_or_new, legend, literal, scale_for, with_unit

# Along one side of an image: about as many as a figure shows.
PIXELS = 500
SQUARE = (6.0, 4.8)


def response(response: Response, *, ax: Axes | None = None, scale: str = "log") -> Axes:
    """Draw the matrix of a response, with the truth along x.

    Of a very large matrix, each pixel shows its largest entry.

    Args:
        response: what to draw.
        ax: the axes to draw on.
        scale: of the colours, "log" or "linear". A logarithmic one shows five decades, and leaves the rest blank.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> ax = ju.plot.response(response, scale="linear")
    """
    cells = entries(response.matrix)
    y = BinAxis.of(response.reco_bins, response.shape[0], "reco")
    x = BinAxis.of(response.true_bins, response.shape[1])
    rows, columns = (-(-size // PIXELS) for size in response.shape)
    y_edges, x_edges = (np.append(a.edges[:-1:step], a.edges[-1]) for a, step in ((y, rows), (x, columns)))
    image = np.zeros((len(y_edges) - 1, len(x_edges) - 1))
    np.maximum.at(image, (cells.rows // rows, cells.columns // columns), cells.data)
    # Five decades are as many as colours can tell apart.
    least = max(image.max() * 1e-5, image[image > 0].min(initial=image.max())) if scale == "log" else 0.0
    label = "P(reco bin | true bin)" if response.probabilities else "response"
    shown = np.where((image > 0) & (image >= least), image, np.nan)
    ax = given_or_new(ax, SQUARE)
    colour_map(ax, x_edges, y_edges, shown, label, norm=scale if image.any() else "linear", vmin=least)
    x.apply(ax)
    y.apply(ax, "y")
    return ax


def effective_area(area: EffectiveArea, *, ax: Axes | None = None, label: str = "") -> Axes:
    """Draw an effective area with its errors.

    Slices of two dimensions are drawn as series.

    Args:
        area: what `jaxunfold.effective_area` returned.
        ax: the axes to draw on.
        label: for the legend.

    Examples:
        >>> area = ju.effective_area([0.2, 0.7, 1.2, 1.7], [0, 1, 2], 100, detected=[False, True, True, True])
        >>> ax = ju.plot.effective_area(area)
    """
    runs = series(area.bins) or [Series("", BinAxis.of(area.bins, len(area)), slice(None))]
    points = np.asarray(area.values + area.errors * np.array([[-1], [0], [1]]))
    ax = given_or_new(ax)
    ax.set(yscale=scale_for(area.values, 1.0), ylabel=with_unit("effective area", area.unit))
    for each in runs:
        draw_points(ax, each.axis, points[:, each.bins], label=f"{literal(label)} {each.name}".rstrip())
    BinAxis.joint(runs).apply(ax)
    if ax.get_yscale() == "log":
        trim_log_axis(ax, points)
    legend(ax)
    return ax


def binning(bins: Binning, events: Events | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the bins of a tree, grid, merged grid or slices over two features.

    Args:
        bins: a binning of exactly two features.
        events: their features. Each bin is then coloured by how many it holds.
        ax: the axes to draw on.

    Examples:
        >>> events = np.random.default_rng(0).uniform(0, 2, (100, 2))
        >>> ax = ju.plot.binning(ju.Grid([0, 1, 2], [0, 0.5, 2]), events)
    """
    grid = bins.grid if isinstance(bins, MergedGrid) else bins
    if isinstance(bins, TreeBinning) and len(bins.bounds) == 2:
        x, y = _pixels(bins)
    elif grid.ndim == 2 and grid.ends is not None and len(grid.species) == 1:
        x, y = plane(grid, "reco")
    else:
        raise InputError("only a binning of exactly two features can be drawn")
    index = index_image(bins, x, y)
    ax = given_or_new(ax, SQUARE)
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
    tree: TreeBinning,
    features: Events,
    target: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw a tree's estimate for each event against the true value.

    Each true column sums to one. The closer the events lie to the diagonal, the better the tree resolves the target.

    Args:
        tree: what `TreeBinning.fit` returned.
        features: those of the simulated events.
        target: their true values.
        weights: of the events.
        ax: the axes to draw on.

    Examples:
        >>> features = np.random.default_rng(0).uniform(0, 1, (1000, 2))
        >>> energy = features.sum(axis=1)
        >>> ax = ju.plot.tree_estimate(ju.TreeBinning.fit(features, energy, leaves=4), features, energy)
    """
    features, target, weights = aligned(features=features, target=target, weights=weights)
    estimate = np.asarray(tree.predict(features), float)
    true = as_floats("target", target, estimate.shape, unit=tree.target_unit, per_bin=False)
    factors = None if weights is None else as_floats("weights", weights, estimate.shape, per_bin=False)
    axis = _spanning(np.minimum(true, estimate).min(), np.maximum(true, estimate).max(), 40)
    cells = np.histogram2d(estimate, true, [axis.edges] * 2, weights=factors)[0]
    shares = np.where(cells > 0, ratio(cells, cells.sum(axis=0)), np.nan)
    ax = given_or_new(ax, SQUARE)
    colour_map(ax, axis.edges, axis.edges, shares, "share of the true column", vmin=0)
    ax.plot(axis.edges, axis.edges, **GUIDE)
    axis._replace(label=with_unit("true value", tree.target_unit)).apply(ax)
    axis._replace(label=with_unit("the tree's estimate", tree.target_unit)).apply(ax, "y")
    return ax


def _pixels(bins: TreeBinning) -> list[BinAxis]:
    """Two axes of pixels over the range of the events that the tree grew on."""
    axes = [_spanning(low, high, PIXELS) for low, high in bins.bounds]
    index = index_image(bins, *axes)
    for k, (low, high) in enumerate(bins.bounds):
        borders = axes[k].edges[1:-1][np.diff(index, axis=1 - k).any(axis=k)]
        if len(borders) and axes[k].scale == "log" and np.median(borders) > low + (high - low) / 5:
            # A feature such as an angle spans decades only because it comes close to zero.
            axes[k] = BinAxis(np.linspace(low, high, PIXELS + 1), "linear", "")
        axes[k] = axes[k]._replace(label=with_unit(bins.axis_labels[k] or f"feature {k}", bins.axis_units[k]))
    return axes


def _spanning(low: float, high: float, cells: int) -> BinAxis:
    if 0 < 50 * low < high:
        return BinAxis(np.geomspace(low, high, cells + 1), "log", "")
    return BinAxis(np.linspace(low, high if high > low else low + 1, cells + 1), "linear", "")
