"""Unfolded spectra, in bins and as curves."""

from typing import Any, NamedTuple

import numpy as np

from jaxunfold._core.arrays import ArrayLike, as_floats
from jaxunfold._core.display import bin_label
from jaxunfold.detector.binning import Grid, Stacked
from jaxunfold.errors import InputError
from jaxunfold.plot.common import (
    GUIDE,
    Axes,
    BinAxis,
    colour_map,
    given_or_new,
    legend,
    literal,
    new_axes,
    require_single,
    scale_for,
)
from jaxunfold.results.estimate import ONE_SIGMA, Estimate, sigmas
from jaxunfold.results.operations import per_bin, widths

_MOST_SERIES = 6
_MOST_MARKERS = 80


class _Series(NamedTuple):
    name: str
    axis: BinAxis
    bins: slice


def spectrum(
    result: Estimate,
    truth: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    ratio_ax: Axes | None = None,
    power: float = 0,
    density: bool | None = None,
    level: float = ONE_SIGMA,
    label: str = "unfolded",
    truth_label: str = "truth",
    xlabel: str | None = None,
    ylabel: str | None = None,
    yscale: str | None = None,
) -> Axes:
    """The values with their intervals; arrows for upper limits; hatching over unmeasured bins.

    `truth` is in the units of the values. A new figure then gets a ratio panel; on your own axes, pass
    `ratio_ax` for one. `density` divides by the bin widths: by default where the bins are unequal on the
    axis as drawn, or where `power` weights the spectrum by x**power. Species, and up to six slices of a
    two-dimensional result, are drawn as series; more slices as a colour map.
    """
    require_single(result)
    truth = None if truth is None else per_bin("truth", truth, result)
    grid = result.bins if isinstance(result.bins, Grid) else None
    if grid is not None and grid.ndim == 2 and grid.shape[0] > _MOST_SERIES and truth is None and not power:
        return _map(result, given_or_new(ax), density)
    series = _series(result)
    factors, quantity = _weighting(result, series, power, density)
    if ax is None and truth is not None:
        ax, ratio_ax = new_axes(2, size=(6.4, 5.4), sharex=True, height_ratios=(3, 1))
    ax = given_or_new(ax)

    values = np.asarray(result.values)
    low, high = (values, values) if result.covariance is None else result.interval(level)
    points = np.array([low, values, high]) * factors
    limits = np.broadcast_to(getattr(result, "at_zero", False), values.shape)
    unmeasured = np.isinf(points[2]) | getattr(result, "unmeasured", False)
    shown = np.where(limits, points[2], points[1])[np.isfinite(points[2])]
    yscale = yscale or scale_for(shown if (points[2] <= 0).any() else shown[shown > 0])
    ax.set_yscale(yscale)
    for each in series:
        name = " ".join(filter(None, [label if len(series) == 1 or label != "unfolded" else "", each.name]))
        arrows = limits | (points[1] <= 0) if yscale == "log" else limits
        colour = _points(ax, each.axis, points[:, each.bins], arrows[each.bins], label=literal(name))
        for i in np.flatnonzero(unmeasured[each.bins]):
            ax.axvspan(*each.axis.edges[i : i + 2], facecolor="none", edgecolor="0.8", hatch="//", linewidth=0)
        if truth is None:
            continue
        expected = (truth * factors)[each.bins]
        style = {"color": colour, "alpha": 0.6} if len(series) > 1 else {"color": "0.15"}
        known = literal(truth_label) in ax.get_legend_handles_labels()[1]
        name = "" if known else literal(truth_label)
        ax.stairs(expected, each.axis.edges, baseline=None, linewidth=1.1, label=name, **style)
        if ratio_ax is not None:
            ratios = points[:, each.bins] / np.where(expected == 0, np.nan, expected)
            _points(ratio_ax, each.axis, ratios, limits[each.bins], color=colour)

    axis = _joint_axis(series)
    axis = axis if xlabel is None else axis._replace(label=literal(xlabel))
    axis.apply(ax)
    ax.set_ylabel(quantity if ylabel is None else literal(ylabel))
    if yscale == "log":
        _trim_log_axis(ax, points, None if truth is None else truth * factors)
    elif limits.any():
        ax.set_ylim(bottom=min(ax.get_ylim()[0], 0))
    if truth is not None and ratio_ax is not None:
        axis.apply(ratio_ax)
        ax.set_xlabel("")
        _finish_ratio(ratio_ax, truth_label)
    if not np.all(getattr(result, "converged", True)):
        ax.set_title("NOT CONVERGED: do not use these values", color="tab:red")
    if len(ax.get_legend_handles_labels()[0]) > 1 or label != "unfolded":
        # matplotlib's own choice does not see error bars.
        rising = len(series) == 1 and len(shown) > 0 and shown.argmax() > len(shown) / 2
        legend(ax, loc="upper left" if rising else "best")
    return ax


def curve(
    fit: Any,
    x: ArrayLike | None = None,
    truth: Any = None,
    *,
    ax: Axes | None = None,
    power: float = 0,
    level: float = ONE_SIGMA,
    label: str = "unfolded",
) -> Axes:
    """A fit's density with its band, for each species if there are several.

    `truth` is a density too: a function of x, or its values at `x` ([species, x] for several).
    """
    require_single(fit)
    series = _series(fit)
    if not hasattr(fit, "curve") or series[0].axis.numbered:
        raise InputError("a curve needs a fit with splines, on true bins with edges along one axis")
    axis = _joint_axis(series)
    space: Any = np.geomspace if axis.scale == "log" else np.linspace
    x = space(axis.edges[0], axis.edges[-1], 300) if x is None else as_floats("x", x, (None,))
    values, errors = (np.reshape(each, (-1, len(x))) * x**power for each in fit.curve(x))
    ax, bands = given_or_new(ax), []
    for each, density, error in zip(series, values, errors, strict=True):
        inside = np.where((x >= each.axis.edges[0]) & (x <= each.axis.edges[-1]), 1.0, np.nan)
        bands.append(inside * (density + sigmas(level) * error * np.array([[-1], [0], [1]])))
        (line,) = ax.plot(x, bands[-1][1], label=literal(each.name or label))
        ax.fill_between(x, bands[-1][0], bands[-1][2], color=line.get_color(), alpha=0.25, linewidth=0)
    if truth is not None:
        shape = x.shape if len(series) == 1 else values.shape
        truth = as_floats("truth", truth(x) if callable(truth) else truth, shape) * x**power
        ax.plot(x, truth.T, "--", color="0.15", linewidth=1.1)[0].set_label("truth")
    points = np.hstack(bands)
    axis._replace(edges=np.sort(x)).apply(ax)
    ax.set(yscale=scale_for(points[1]), ylabel=_weighted("events per unit of x", power))
    if ax.get_yscale() == "log":
        _trim_log_axis(ax, points, truth)
    legend(ax)
    return ax


def _joint_axis(series: list[_Series]) -> BinAxis:
    return series[0].axis._replace(edges=np.sort(np.concatenate([each.axis.edges for each in series])))


def _series(result: Estimate) -> list[_Series]:
    bins, size = result.bins, len(result.values)
    if isinstance(bins, Stacked) and all(isinstance(b, Grid) and b.ndim == 1 for b in bins.binnings):
        return [_Series(name, BinAxis.along(bins.parts[name], 0), span) for name, span in bins.slices.items()]
    if isinstance(bins, Grid) and bins.ndim == 2 and bins.shape[0] <= _MOST_SERIES:
        first, n = Grid(bins.axes[0]), bins.shape[1]
        name = bins.labels[0] if bins.labels else "axis 0"
        return [
            _Series(f"{name} in {bin_label(first, i)}", BinAxis.along(bins, 1), slice(i * n, (i + 1) * n))
            for i in range(first.size)
        ]
    return [_Series("", BinAxis.of(bins, size), slice(None))]


def _weighting(result: Estimate, series: list[_Series], power: float, density: bool | None) -> tuple[np.ndarray, str]:
    """The factor by which each bin is drawn, and the name of what that gives."""
    numbered, factors, quantity = (
        series[0].axis.numbered,
        np.ones(len(result.values)),
        literal(result.quantity),
    )
    if (power and numbered) or (density and widths(result.bins) is None):
        raise InputError("power and density need bins with edges, power along one axis or two")
    if density is None:
        density = not numbered and (power != 0 or any(_unequal(each.axis) for each in series))
    if density and not result.per_width:
        factors, quantity = factors / widths(result.bins), f"{quantity} / bin width"
    if power:
        factors = factors * np.concatenate([each.axis.centers for each in series]) ** power
    return factors, _weighted(quantity, power)


def _weighted(quantity: str, power: float) -> str:
    return rf"$x^{{{power:g}}}\,\times$ {quantity}" if power else quantity


def _unequal(axis: BinAxis) -> bool:
    drawn = np.diff(np.log(axis.edges) if axis.scale == "log" else axis.edges)
    return bool(drawn.max() > 1.05 * drawn.min())


def _points(ax: Axes, axis: BinAxis, points: np.ndarray, arrows: np.ndarray, **style: Any) -> Any:
    """Draw (low, value, high) per bin, and return the colour."""
    from matplotlib.transforms import offset_copy

    unmeasured, x = np.isinf(points[2]), axis.centers
    arrows = arrows & ~unmeasured
    low, values, high = np.where(unmeasured | arrows, np.nan, points)
    many = len(x) > _MOST_MARKERS
    marker: dict[str, Any] = {"drawstyle": "steps-mid"} if many else {"marker": "o", "linestyle": ""}
    colour = ax.plot(x, values, markersize=3.5, linewidth=1, zorder=3, **marker, **style)[0].get_color()
    if many:
        ax.stairs(high, axis.edges, baseline=low, fill=True, color=colour, alpha=0.3, linewidth=0)
    else:
        ax.vlines(x, low, high, color=colour, linewidth=1.2, zorder=3)
    tops = np.where(arrows, points[2], np.nan if many else values)
    ax.hlines(tops, axis.edges[:-1], axis.edges[1:], color=colour, linewidth=1.2, zorder=3)
    if arrows.any() and not many:
        below = offset_copy(ax.transData, ax.figure, y=-12, units="points")  # type: ignore[arg-type]
        ax.plot(x[arrows], tops[arrows], linestyle="", marker=[(0, 0), (0, -1)], markersize=22, color=colour)
        ax.plot(x[arrows], tops[arrows], "v", markersize=4, color=colour, transform=below)
    return colour


def _trim_log_axis(ax: Axes, points: np.ndarray, truth: np.ndarray | None) -> None:
    """Keep lower ends near zero, and values far below their upper ends, from stretching the axis."""
    usable = np.isfinite(points[2]) & (points[2] > 0)
    if usable.any():
        low, values, high = points[:, usable]
        bottom = np.maximum(np.maximum(low, values / 5), high / 20).min()
        if truth is not None and (truth > 0).any():
            bottom = np.clip(truth[truth > 0].min(), bottom / 100, bottom)
        earlier = getattr(ax, "_lowest_drawn", np.inf)
        ax._lowest_drawn = min(bottom, earlier)  # type: ignore[attr-defined]
        ax.set_ylim(min(bottom, earlier) / 2, ax.dataLim.ymax * 2.5)


def _finish_ratio(ax: Axes, truth_label: str) -> None:
    ax.axhline(1, **GUIDE)
    reach = 1.15 * np.clip(abs(np.nan_to_num(ax.dataLim.intervaly) - 1).max(), 1e-6, 1.0)
    ax.set(ylim=(1 - reach, 1 + reach), ylabel=f"ratio to {literal(truth_label)}")


def _map(result: Estimate, ax: Axes, density: bool | None) -> Axes:
    x, y = (BinAxis.along(result.bins, axis) for axis in (0, 1))
    if not result.per_width and (_unequal(x) or _unequal(y) if density is None else density):
        result = result.density()
    unmeasured = False if result.covariance is None else np.isinf(result.errors)
    cells = np.where(unmeasured, np.nan, result.values).reshape(result.bins.shape).T
    colour_map(ax, x.edges, y.edges, cells, literal(result.quantity), norm=scale_for(cells))
    x.apply(ax)
    y.apply(ax, "y")
    return ax
