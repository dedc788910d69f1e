"""Unfolded spectra, in bins and as curves."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, Shaped, as_floats, diagonal, is_traced, ratio
from jaxunfold.detector import CountsLike
from jaxunfold.plot.bins import BinAxis, Series, draw_points, index_image, plane, series, trim_log_axis
from jaxunfold.plot.common import (
    ARROWS,
    GUIDE,
    caveats,
    colour_map,
    given_or_new,
    legend,
    literal,
    new_axes,
    panels,
    raised,
    require_single,
    scale_for,
    with_unit,
    zoom,
)
from jaxunfold.results import (
    INPUT_COVARIANCE,
    LIMIT_LEVEL,
    ONE_SIGMA,
    STATISTICAL,
    Estimate,
    Fit,
    per_bin,
    sigmas,
    widths,
)

# More slices on one pair of axes cannot be told apart, and more panels do not fit on a page.
MOST_SERIES = 6
MOST_PANELS = 30
LIMIT = f"{LIMIT_LEVEL:.0%} upper limit"
DATA = "data"

Theories: TypeAlias = CountsLike | Mapping[str, CountsLike]


class _Marks(NamedTuple):
    """What is drawn in each bin, as (low, value, high). The upper end of one of the `limits` is that limit.

    Attributes:
        inner: the share of each bar that is statistical.
    """

    points: Float[np.ndarray, "3 bin"]
    limits: Bool[np.ndarray, " bin"]
    unmeasured: Bool[np.ndarray, " bin"]
    theories: dict[str, Float[np.ndarray, "3 bin"]]
    inner: Float[np.ndarray, " bin"] | None = None

    @classmethod
    def of(cls, result: Estimate, factors: Float[np.ndarray, " bin"], level: float) -> _Marks:
        values = np.asarray(result.values)
        low = high = values
        limits = np.zeros(len(values), bool)
        if result.covariance is not None:
            low, high = map(np.asarray, result.interval(level))
            if ARROWS.get():
                limits = np.asarray(result.is_limit)
                high = np.where(limits, result.upper_limits, high)
        points = np.array([np.where(limits, 0.0, low), values, high]) * factors
        return cls(points, limits, ~np.isfinite(points[2]) | np.asarray(result.unmeasured), {})

    @property
    def heights(self) -> Float[np.ndarray, " bin"]:
        """The value or the limit of each bin; NaN where nothing is drawn."""
        _, values, high = self.points
        return np.where(np.isfinite(high), np.where(self.limits, high, values), np.nan)

    def over(self, name: str) -> _Marks:
        """The ratios to one of the theories, or to the data."""
        if name not in (choices := {DATA: self.points} | self.theories):
            raise InputError(f"ratio_to must be one of {list(choices)}, not {name!r}")
        divisor = np.where(choices[name][1] == 0, np.nan, choices[name][1])
        theories = {key: each / divisor for key, each in self.theories.items()}
        return self._replace(points=self.points / divisor, theories=theories)


def spectrum(
    result: Estimate,
    truth: Theories | None = None,
    *,
    bands: Mapping[str, tuple[CountsLike, CountsLike]] | None = None,
    ax: Axes | np.ndarray | None = None,
    ratio_ax: Axes | np.ndarray | None = None,
    ratio_to: str | None = None,
    statistical: bool = False,
    power: float = 0,
    density: bool | None = None,
    level: float = ONE_SIGMA,
    label: str = "unfolded",
    truth_label: str = "truth",
    color: ColorType | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    yscale: str | None = None,
) -> Axes:
    """Draw the values with their intervals, and their ratio to a truth or to theories.

    `result.plot` is the same. Arrows mark 95% upper limits, and unmeasured bins are hatched. The layout follows from
    the bins.

    | The result has | What is drawn |
    |---|---|
    | Species on the same axis, or up to six slices of two dimensions | A series for each |
    | Those with a dict of theories, or observables on different axes | A panel for each |
    | More slices | A colour map; with a theory, a panel for each |
    | More than 30 panels, three axes, or bins without edges | All bins in a row |
    | The rows of a batch | A colour map of rows and bins, blank for limits and failed rows |

    Args:
        result: what to draw. A batch takes no `truth`.
        truth: an array or a histogram in the units of the values, or a dict of such theories by name. A new figure
            then gets a ratio panel.
        bands: the lower and upper ends of any of the theories, by name, as in `{"NLO": (low, high)}`.
        ax: the axes for all series, or an array with one for each. Give the same to draw several results together.
        ratio_ax: likewise, for the ratios.
        ratio_to: "data", or the name of a theory; by default the first.
        statistical: whether to mark the statistical part of each error bar with caps.
        power: weights the spectrum by `x**power`. Of two axes, x is the energy, which is told by its name or unit, or
            else by its edges.
        density: whether to divide by the bin widths. By default it does with a `power`, and where the bins look
            unequal on the axis and none is open. An open bin is divided by the width with which it is drawn.
        level: of the intervals; by default 68%.
        label: of the result in the legend.
        truth_label: of a single `truth` in the legend.
        color: of the result's points.
        xlabel: replaces the label that the bins give.
        ylabel: replaces the result's quantity and unit.
        yscale: "linear" or "log". By default it is logarithmic for positive values that span over two decades.

    Returns:
        The axes of the spectrum; of several panels, the first.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> theories = {"LO": [80, 170], "NLO": [105, 190]}
        >>> ax = ju.plot.spectrum(result, theories, bands={"NLO": ([100, 180], [110, 200])}, ratio_to="data")
    """
    if result.values.ndim == 2 and truth is None and not (is_traced(result) or isinstance(ax, np.ndarray)):
        return _rows(result, given_or_new(ax), power, density)
    require_single(result)
    runs = series(result.bins)
    species = 1 if result.bins is None else len(result.bins.species)
    is_many = len(runs) > max(MOST_SERIES, species)
    if is_many and truth is None and species == 1 and not isinstance(ax, np.ndarray):
        return _map(result, given_or_new(ax), runs, power, density)
    # Lines of several theories for several series could not be told apart.
    is_many |= isinstance(truth, Mapping) and len(runs) > 1 and ax is None
    if is_many or len({each.axis.label for each in runs}) > 1:
        if ax is None and len(runs) <= MOST_PANELS:
            ax, ratio_ax = _grid(len(runs), truth is not None)
        runs = runs if isinstance(ax, np.ndarray) else []
    runs = runs or [Series("", BinAxis.of(result.bins, len(result.values)), slice(0, len(result.values)))]

    factors, quantity = _weighting(result, runs, power, density)
    marks = _Marks.of(result, factors, level)
    theories = truth if isinstance(truth, Mapping) else {} if truth is None else {truth_label: truth}
    if unknown := set(bands or {}) - set(theories):
        raise InputError(f"bands names {unknown.pop()!r}, but the theories are {list(theories)}")
    for name, values in theories.items():
        low, high = (bands or {}).get(name, (values, values))
        rows = [per_bin(name, each, result, unit=result.unit or None) for each in (low, values, high)]
        marks.theories[name] = np.array(rows) * factors
    if statistical:
        if STATISTICAL not in (sources := result.breakdown()) or INPUT_COVARIANCE in sources:
            raise InputError("this result does not tell its statistical error apart")
        variance = np.nan_to_num([diagonal(sources[STATISTICAL]), result.errors**2])
        marks = marks._replace(inner=np.sqrt(ratio(*variance)))
    reference = ratio_to or next(iter(theories), DATA)
    ratios = marks.over(reference)

    if ax is None and theories:
        ax, ratio_ax = new_axes(2, 1, (6.4, 5.4), sharex=True, height_ratios=(3, 1)).flat
    groups = [[each] for each in runs] if isinstance(ax, np.ndarray) else [runs]
    axes = panels(given_or_new(None) if ax is None else ax, (len(groups),))
    lower = [None] * len(axes) if ratio_ax is None or not theories else panels(ratio_ax, axes.shape)
    own_label = "" if label == "unfolded" else label
    for panel, below, group in zip(axes, lower, groups, strict=True):
        bins = slice(group[0].bins.start, group[-1].bins.stop)
        shown = marks.heights[bins]
        panel.set_yscale(yscale or scale_for(shown if (marks.points[2, bins] <= 0).any() else shown[shown > 0]))
        for each in group:
            name = " ".join(filter(None, [literal(own_label), each.name * (len(axes) == 1)])) or label
            colour = _draw(panel, marks, each, name, color, group)
            if below is not None:
                _draw(below, ratios, each, "", colour, group)
        _finish(panel, marks, bins)

        axis = BinAxis.joint(group)
        axis = axis if xlabel is None else axis._replace(label=literal(xlabel))
        axis.apply(panel)
        panel.set_ylabel(quantity if ylabel is None else literal(ylabel))
        if below is not None:
            axis.apply(below)
            panel.set_xlabel("")
            below.axhline(1, **GUIDE)
            gap = " " if len(reference) < 7 else "\n"
            reach = 1.15 * np.clip(abs(np.nan_to_num(below.dataLim.intervaly) - 1).max(), 1e-6, 1.0)
            below.set(ylim=(1 - reach, 1 + reach), ylabel=f"ratio to{gap}{literal(reference)}")
        if len(axes) > 1:
            panel.set_title(group[0].name, fontsize="medium")
        has_names = len(panel.get_legend_handles_labels()[0]) > 1 or own_label
        if has_names and (panel is axes[0] or marks.limits[bins].any()):
            # matplotlib's own choice does not see error bars.
            rising = len(group) == 1 and np.nan_to_num(shown, nan=-np.inf).argmax() > len(shown) / 2
            legend(panel, "upper left" if rising else "best")
    caveats(axes[0], result, own_label, len(axes) > 1)
    return axes[0]


def slices(
    result: Estimate, truth: Theories | None = None, *, ax: ArrayLike | None = None, **options: Any
) -> Shaped[np.ndarray, " panel"]:
    """Draw a `spectrum` with a panel for each slice of two dimensions, or for each species.

    The bins must have edges, and make at most 30 panels.

    Args:
        result: what to draw.
        truth: as for `spectrum`, with a value for each bin of the whole result.
        ax: an array with the axes of each panel.
        **options: those of `spectrum`.

    Returns:
        An array of the panels' axes.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=ju.Grid([0, 1, 2], [0, 1]))
        >>> ju.plot.slices(ju.fit(ju.Model(response), [150, 150])).shape
        (2,)
    """
    require_single(result)
    count = len(series(result.bins))
    if not 0 < count <= MOST_PANELS:
        raise InputError(f"slices draws 1 to {MOST_PANELS} runs of bins with edges, but this result has {count}")
    if ax is None:
        ax, options["ratio_ax"] = _grid(count, truth is not None)
    axes = panels(ax, (count,))
    spectrum(result, truth, ax=axes, **options)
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
    """Draw the density of a fit of splines or of a shape, with its band.

    Each species gets its own curve. The true bins must have edges along one axis.

    Args:
        fit: what to draw.
        x: where to evaluate it; by default at 300 points across the true bins.
        truth: a density too: a function of x, or its values at `x`. For several species these are [species, x].
        ax: the axes to draw on.
        power: weights the density by `x**power`.
        level: of the band; by default 68%.
        label: of the curve in the legend.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> fit = ju.fit(ju.Model(response, spectrum=ju.Splines([0, 2], degree=1)), [150, 150])
        >>> ax = ju.plot.curve(fit, truth=lambda x: 50 + 100 * x)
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


def _grid(count: int, has_ratios: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The panels of a new figure, and those below them for the ratios."""
    columns = count if count < 4 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    heights = (3, 1.2)[: 1 + has_ratios]
    grid = new_axes(rows * len(heights), columns, (4 * columns, sum(heights) * rows), height_ratios=heights * rows)
    upper, *lower = layers = [grid[k :: len(heights)].ravel() for k in range(len(heights))]
    for unused in np.array(layers)[:, count:].flat:
        unused.remove()
    for panel in upper:
        panel.tick_params(labelbottom=not has_ratios)
    return upper[:count], lower[0][:count] if lower else None


def _draw(ax: Axes, marks: _Marks, run: Series, label: str, colour: ColorType | None, group: list[Series]) -> ColorType:
    """Draw one run, and return its colour. Where a `group` of several shares `ax`, theories take it too."""
    bins, edges = run.bins, run.axis.edges
    inner = None if marks.inner is None else marks.inner[bins]
    colour = draw_points(ax, run.axis, marks.points[:, bins], marks.limits[bins], label, colour, inner)
    for i in np.flatnonzero(marks.unmeasured[bins]):
        ax.axvspan(*edges[i : i + 2], facecolor="none", edgecolor="0.8", hatch="//", linewidth=0)
    for number, (name, theory) in enumerate(marks.theories.items()):
        low, values, high = theory[:, bins]
        shade = colour if len(group) > 1 else f"C{number + 1}" if len(marks.theories) > 1 else "0.15"
        line = ("-", "--", "-.", ":")[number % 4]
        label = _once(ax, name) * (run is group[-1])
        ax.stairs(values, edges, baseline=None, linewidth=1.1 * zoom(), linestyle=line, color=shade, label=label)
        if (low != high).any():
            ax.stairs(high, edges, baseline=low, fill=True, color=shade, alpha=0.2).sticky_edges.y.clear()
    return colour


def _once(ax: Axes, name: str) -> str:
    return "" if literal(name) in ax.get_legend_handles_labels()[1] else literal(name)


def _finish(ax: Axes, marks: _Marks, bins: slice) -> None:
    """Name the arrows, and set the range that these bins need."""
    if has_limits := marks.limits[bins].any():
        ax.scatter([], [], marker="v", s=16 * zoom() ** 2, color="0.35", label=_once(ax, LIMIT))
    if ax.get_yscale() == "log":
        trim_log_axis(ax, marks.points[:, bins], np.array([each[1, bins] for each in marks.theories.values()]))
    if ax.get_yscale() == "linear":
        ax.ticklabel_format(axis="y", useMathText=True)
    if has_limits and ax.get_yscale() != "log":
        ax.update_datalim([(ax.dataLim.x0, 0.0)])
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
        units = result.bins.axis_units
        quantity = f"{quantity} / {raised(units[0]) if len(units) == 1 and units[0] else 'bin width'}"
    if not power:
        return factors, quantity
    if result.bins.ends is None:
        raise InputError("power needs species with equally many axes: select one first")
    centers = np.concatenate([each.axis.centers for each in runs])[: len(factors)]
    if result.bins.ndim == 1:
        base = f"[{runs[0].axis.label}]$" if result.bins.axis_labels[0] else "$x"
        return factors * centers**power, _weighted(quantity, power, base)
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


def _rows(batch: Estimate, ax: Axes, power: float, density: bool | None) -> Axes:
    first = batch[0]
    axis = BinAxis.of(first.bins, len(first.values))
    factors, quantity = _weighting(first, series(first.bins) or [Series("", axis, slice(0))], power, density)
    hidden = batch.is_limit | batch.unmeasured | ~np.reshape(batch.converged, (-1, 1))
    cells = np.where(hidden, np.nan, batch.values * factors).T
    rows = BinAxis.cells(None, len(batch))._replace(label="row (blank: a limit, or failed)")
    colour_map(ax, rows.edges, axis.edges, cells, quantity, norm=scale_for(cells))
    rows.apply(ax)
    axis.apply(ax, "y")
    caveats(ax, batch)
    return ax


def _map(result: Estimate, ax: Axes, runs: Sequence[Series], power: float, density: bool | None) -> Axes:
    assert result.bins is not None
    x, y = plane(result.bins)
    factors, quantity = _weighting(result, [*runs, Series("", x, slice(0))], power, density)
    marks = _Marks.of(result, factors, ONE_SIGMA)
    index = index_image(result.bins, x, y)
    cells = np.where(index < 0, np.nan, marks.heights[index])
    colour_map(ax, x.edges, y.edges, cells, quantity, norm=scale_for(cells))
    if marks.limits.any():
        places = np.repeat(x.centers, [len(each.axis.centers) for each in runs])[marks.limits]
        inner = np.concatenate([each.axis.centers for each in runs])[marks.limits]
        ax.scatter(places, inner, marker="v", s=16, color="white", edgecolor="0.1", linewidth=0.5, label=LIMIT)
        legend(ax, "upper left", bbox_to_anchor=(0, -0.1))
    x.apply(ax)
    y.apply(ax, "y")
    caveats(ax, result)
    return ax
