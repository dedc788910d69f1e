"""Unfolded spectra, in bins and as curves."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, Shaped, as_floats
from jaxunfold.detector import CountsLike
from jaxunfold.plot.bins import BinAxis, Series, draw_points, index_image, plane, series, trim_log_axis
from jaxunfold.plot.common import (
    GUIDE,
    caveats,
    colour_map,
    given_or_new,
    legend,
    literal,
    new_axes,
    panels,
    require_single,
    scale_for,
    with_unit,
)
from jaxunfold.results import LIMIT_LEVEL, ONE_SIGMA, Estimate, Fit, per_bin, sigmas, widths

# More slices on one pair of axes cannot be told apart, and more panels do not fit on a page.
MOST_SERIES = 6
MOST_PANELS = 30
LIMIT = f"{LIMIT_LEVEL:.0%} upper limit"


class _Marks(NamedTuple):
    """What is drawn in each bin. The upper end of one of the `limits` is that limit."""

    points: Float[np.ndarray, "3 bin"]
    limits: Bool[np.ndarray, " bin"]
    unmeasured: Bool[np.ndarray, " bin"]
    truth: Float[np.ndarray, " bin"] | None
    quantity: str

    @classmethod
    def of(
        cls,
        result: Estimate,
        truth: CountsLike | None,
        runs: Sequence[Series],
        power: float,
        density: bool | None,
        level: float,
    ) -> _Marks:
        values = np.asarray(result.values)
        low = high = values
        limits = np.zeros(len(values), bool)
        if result.covariance is not None:
            low, high = map(np.asarray, result.interval(level))
            limits = np.asarray(result.is_limit)
            high = np.where(limits, result.upper_limits, high)
        factors, quantity = _weighting(result, runs, power, density)
        points = np.array([np.where(limits, 0.0, low), values, high]) * factors
        expected = (
            None if truth is None else np.asarray(per_bin("truth", truth, result, unit=result.unit or None)) * factors
        )
        return cls(points, limits, ~np.isfinite(points[2]) | np.asarray(result.unmeasured), expected, quantity)

    @property
    def heights(self) -> Float[np.ndarray, " bin"]:
        """The value or the limit of each bin; NaN where nothing is drawn."""
        _, values, high = self.points
        return np.where(np.isfinite(high), np.where(self.limits, high, values), np.nan)


def spectrum(
    result: Estimate,
    truth: CountsLike | None = None,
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
    """The values with their intervals, arrows for 95% upper limits, and hatching over bins without a value.

    Species, and up to six slices of two dimensions, are series. More slices make a colour map; see also `slices`.

    Args:
        truth: an array or a histogram, in the units of the values. A new figure then gets a ratio panel.
        ratio_ax: for that panel, beside your own `ax`.
        power: weights the spectrum by `x**power`. Of two axes, x is the energy, told by its name, unit or edges.
        density: divides by the bin widths. By default it does with a `power`, and where the bins look unequal and
            none is open. An open bin is divided by the width with which it is drawn.
        level: of the intervals.
    """
    require_single(result)
    runs = series(result.bins)
    if result.bins is not None and len(runs) > max(MOST_SERIES, len(result.bins.species)):
        if truth is None and len(result.bins.species) == 1:
            return _map(result, given_or_new(ax), runs, power, density)
        runs = []
    runs = runs or [Series("", BinAxis.of(result.bins, len(result.values)), slice(None))]
    marks = _Marks.of(result, truth, runs, power, density, level)
    if ax is None and truth is not None:
        ax, ratio_ax = new_axes(2, 1, (6.4, 5.4), sharex=True, height_ratios=(3, 1)).flat
    ax = given_or_new(ax)
    own_label = "" if label == "unfolded" else label
    names = [" ".join(filter(None, [literal(own_label), each.name])) or label for each in runs]
    _draw(ax, ratio_ax, marks, runs, names, truth_label, yscale)

    axis = BinAxis.joint(runs)
    axis = axis if xlabel is None else axis._replace(label=literal(xlabel))
    axis.apply(ax)
    ax.set_ylabel(marks.quantity if ylabel is None else literal(ylabel))
    if truth is not None and ratio_ax is not None:
        axis.apply(ratio_ax)
        ax.set_xlabel("")
        ratio_ax.axhline(1, **GUIDE)
        reach = 1.15 * np.clip(abs(np.nan_to_num(ratio_ax.dataLim.intervaly) - 1).max(), 1e-6, 1.0)
        ratio_ax.set(ylim=(1 - reach, 1 + reach), ylabel=f"ratio to {literal(truth_label)}")
    caveats(ax, result, own_label)
    if len(ax.get_legend_handles_labels()[0]) > 1 or own_label:
        # matplotlib's own choice does not see error bars.
        shown = marks.heights[np.isfinite(marks.heights)]
        rising = len(runs) == 1 and len(shown) > 0 and shown.argmax() > len(shown) / 2
        legend(ax, "upper left" if rising else "best")
    return ax


def slices(
    result: Estimate,
    truth: CountsLike | None = None,
    *,
    ax: ArrayLike | None = None,
    power: float = 0,
    density: bool | None = None,
    level: float = ONE_SIGMA,
    label: str = "unfolded",
    truth_label: str = "truth",
    yscale: str | None = None,
) -> Shaped[np.ndarray, " panel"]:
    """`spectrum`, with a panel for each slice of two dimensions, or for each species. `ax` holds an axes for each."""
    require_single(result)
    runs = series(result.bins)
    if not 0 < len(runs) <= MOST_PANELS:
        raise InputError(f"slices draws 1 to {MOST_PANELS} runs of bins with edges, but this result has {len(runs)}")
    marks = _Marks.of(result, truth, runs, power, density, level)
    columns = len(runs) if len(runs) < 4 else math.ceil(math.sqrt(len(runs)))
    if ax is None:
        rows = math.ceil(len(runs) / columns)
        grid = new_axes(rows, columns, (0.6 + 3.4 * columns, 0.6 + 2.6 * rows)).ravel()
        for unused in grid[len(runs) :]:
            unused.remove()
        ax = grid[: len(runs)]
    axes = panels(ax, (len(runs),))
    for number, (panel, each) in enumerate(zip(axes, runs, strict=True)):
        _draw(panel, None, marks, [each], [literal(label)], truth_label, yscale)
        each.axis.apply(panel)
        panel.set_title(each.name, fontsize="medium")
        panel.set_ylabel("" if number % columns else marks.quantity)
        if number == 0 or marks.limits[each.bins].any():
            legend(panel)
    caveats(axes[columns - 1], result, "" if label == "unfolded" else label)
    return axes


def curve(
    fit: Fit,
    x: ArrayLike | None = None,
    truth: Callable[[Array], ArrayLike] | ArrayLike | None = None,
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
    runs = series(fit.bins)
    if not isinstance(fit, Fit) or fit.bins is None or fit.bins.ndim > 1 or not runs:
        raise InputError("a curve needs a fit with splines, on true bins with edges along one axis")
    axis = BinAxis.joint(runs)
    if x is None:
        x = axis.spaced(300)
    at = np.asarray(as_floats("x", x, (None,), unit=fit.bins.axis_units[0], per_bin=False))
    values, errors = (np.reshape(each, (-1, len(at))) * at**power for each in fit.curve(at))
    ax = given_or_new(ax)
    bands = []
    for each, density, error in zip(runs, values, errors, strict=True):
        inside = np.where((at >= each.axis.edges[0]) & (at <= each.axis.edges[-1]), 1.0, np.nan)
        bands.append(inside * (density + sigmas(level) * error * np.array([[-1], [0], [1]])))
        (line,) = ax.plot(at, bands[-1][1], label=each.name or literal(label))
        ax.fill_between(at, bands[-1][0], bands[-1][2], color=line.get_color(), alpha=0.25, linewidth=0)
    expected = None
    if truth is not None:
        shape = at.shape if len(runs) == 1 else values.shape
        expected = as_floats("truth", truth(at) if callable(truth) else truth, shape, per_bin=False) * at**power
        ax.plot(at, expected.T, "--", color="0.15", linewidth=1.1)[0].set_label("truth")
    points = np.hstack(bands)
    axis._replace(edges=np.sort(at), open_ends=(False, False)).apply(ax)
    ax.set(yscale=scale_for(points[1]), ylabel=_weighted("events per unit of x", power))
    if ax.get_yscale() == "log":
        trim_log_axis(ax, points, expected)
    caveats(ax, fit)
    legend(ax)
    return ax


def _draw(
    ax: Axes,
    ratio_ax: Axes | None,
    marks: _Marks,
    runs: Sequence[Series],
    names: Sequence[str],
    truth_label: str,
    yscale: str | None,
) -> None:
    """Consecutive `runs` of the marks, on one pair of axes."""
    bins = slice(runs[0].bins.start, runs[-1].bins.stop)
    shown = marks.heights[bins]
    yscale = yscale or scale_for(shown if (marks.points[2, bins] <= 0).any() else shown[shown > 0])
    ax.set_yscale(yscale)

    def once(label: str) -> str:
        return "" if label in ax.get_legend_handles_labels()[1] else label

    for each, name in zip(runs, names, strict=True):
        points = marks.points[:, each.bins]
        limits = marks.limits[each.bins]
        colour = draw_points(ax, each.axis, points, limits, name)
        for i in np.flatnonzero(marks.unmeasured[each.bins]):
            ax.axvspan(*each.axis.edges[i : i + 2], facecolor="none", edgecolor="0.8", hatch="//", linewidth=0)
        if marks.truth is None:
            continue
        expected = marks.truth[each.bins]
        ax.stairs(
            expected,
            each.axis.edges,
            baseline=None,
            linewidth=1.1,
            label=once(literal(truth_label)) if each is runs[-1] else "",
            color=colour if len(runs) > 1 else "0.15",
            alpha=0.6 if len(runs) > 1 else 1.0,
        )
        if ratio_ax is not None:
            draw_points(ratio_ax, each.axis, points / np.where(expected == 0, np.nan, expected), limits, "", colour)
    if has_limits := marks.limits[bins].any():
        ax.scatter([], [], marker="v", s=16, color="0.35", label=once(LIMIT))
    if yscale == "log":
        trim_log_axis(ax, marks.points[:, bins], None if marks.truth is None else marks.truth[bins])
    elif has_limits:
        ax.update_datalim([(runs[0].axis.edges[0], 0.0)])
        ax.autoscale_view()


def _weighting(
    result: Estimate, runs: Sequence[Series], power: float, density: bool | None
) -> tuple[Float[np.ndarray, " bin"], str]:
    """The factor by which each bin is drawn, and the outcome's name."""
    sizes = widths(result.bins)
    if (power and runs[0].axis.numbered) or (density and sizes is None):
        raise InputError("power and density need bins with edges, power along one axis or two")
    factors = np.ones(len(result.values))
    quantity = with_unit(result.quantity, result.unit)
    if result.bins is None or sizes is None:
        return factors, quantity
    is_open = np.isinf(np.asarray(result.bins.widths))
    if density is None:
        density = power != 0 or (not is_open.any() and any(each.axis.is_uneven for each in runs))
    if density and not result.per_width:
        factors = 1 / np.asarray(sizes)
        quantity = f"{quantity} / bin width"
    if not power:
        return factors, quantity
    assert result.bins is not None and result.bins.ends is not None
    centers = np.concatenate([each.axis.centers for each in runs])[: len(factors)]
    if result.bins.ndim == 1:
        return factors * centers**power, _weighted(quantity, power)
    outer, inner = plane(result.bins)
    if (energy := max(inner, outer, key=_like_energy)) is outer:
        centers = outer.centers[np.searchsorted(outer.edges[1:], result.bins.ends[0][:, 0], "right")]
    return factors * centers**power, _weighted(quantity, power, f"[{energy.label}]$")


def _like_energy(axis: BinAxis) -> tuple[bool, ...]:
    """The signs of an energy, strongest first: its name or unit, logarithmic bins, and values that no cosine has."""
    return bool(re.search(r"[Ee]nerg|eV|^E\b", axis.label)), axis.scale == "log", axis.edges[-1] > 1


def _weighted(quantity: str, power: float, base: str = "$x") -> str:
    """`base` ends in mathematics that the exponent continues."""
    return rf"{base}^{{{power:g}}}\,\times$ {quantity}" if power else quantity


def _map(result: Estimate, ax: Axes, runs: Sequence[Series], power: float, density: bool | None) -> Axes:
    assert result.bins is not None
    x, y = plane(result.bins)
    marks = _Marks.of(result, None, [*runs, Series("", x, slice(0))], power, density, ONE_SIGMA)
    index = index_image(result.bins, x, y)
    cells = np.where(index < 0, np.nan, marks.heights[index])
    colour_map(ax, x.edges, y.edges, cells, marks.quantity, norm=scale_for(cells))
    if marks.limits.any():
        places = np.repeat(x.centers, [len(each.axis.centers) for each in runs])[marks.limits]
        inner = np.concatenate([each.axis.centers for each in runs])[marks.limits]
        ax.scatter(places, inner, marker="v", s=16, color="white", edgecolor="0.1", linewidth=0.5, label=LIMIT)
        legend(ax, "upper left", bbox_to_anchor=(0, -0.1))
    x.apply(ax)
    y.apply(ax, "y")
    caveats(ax, result)
    return ax
