"""Bins laid out along the axes of a figure, and the marks in them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.markers import CARETLEFT, CARETRIGHT
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import offset_copy
from matplotlib.typing import ColorType

from jaxunfold._core import Array, Bool, Float, Int
from jaxunfold.detector import Binning, finite_edges, is_logarithmic, range_label
from jaxunfold.plot.common import GUIDE, Style, literal, raised, short, with_unit, zoom

# More lines between slices than this would hide the data, and more labels on an axis would collide.
MOST_DIVIDERS = 30
# More markers would overlap, so a line with a band takes their place.
MOST_MARKERS = 80
# An axis is about so many labels long.
SIGN_WIDTHS = 16
TIMES = " \N{MULTIPLICATION SIGN} "


class BinAxis(NamedTuple):
    """Bins along one axis of a figure: by their edges, or else by number.

    Attributes:
        edges: as drawn. An open bin is as wide as its neighbour, and `open_ends` marks it.
        parts: the runs of numbered bins to draw lines between.
        ticks: the places of the texts that stand for their numbers.
    """

    edges: Float[np.ndarray, " edge"]
    scale: str
    label: str
    numbered: bool = False
    parts: Sequence[slice] = ()
    ticks: Sequence[tuple[float, str]] = ()
    open_ends: tuple[bool, bool] = (False, False)

    @classmethod
    def of(cls, bins: Binning | None, size: int, kind: str = "true") -> BinAxis:
        """For all bins in their order. `kind` names an axis that has no label."""
        found = series(bins, kind)
        if len(found) == 1 and bins is not None and bins.ndim == 1:
            return found[0].axis
        return cls.cells(bins, size, kind)

    @classmethod
    def cells(cls, bins: Binning | None, size: int, kind: str = "true") -> BinAxis:
        """All equally wide. They are named by their ranges if they are few, and else by their slice or species."""
        axis = cls(np.arange(size + 1) - 0.5, "linear", f"{kind} bin", True)
        if bins is None:
            return axis
        runs = {each.name: each.bins for each in series(bins, kind)}
        if not 0 < len(runs) <= MOST_DIVIDERS:
            runs = {short(name): span for name, span in bins.slices.items()}
        ticks = [((span.start + span.stop - 1) / 2, name) for name, span in runs.items() if name]
        if size <= MOST_DIVIDERS and all(part.ends is not None for part in bins.species):
            ticks = [(i, _plain(bins.label(i))) for i in range(size)]
            titles = (TIMES.join(map(with_unit, part.axis_labels, part.axis_units)) for part in bins.species)
            axis = axis._replace(label=";  ".join(dict.fromkeys(titles)).strip(f"{TIMES};") or axis.label)
        return axis._replace(parts=list(runs.values()), ticks=ticks)

    @classmethod
    def along(cls, bins: Binning, axis: int, edges: Float[Array, " edge"], kind: str = "true") -> BinAxis:
        """For these `edges` on one axis of `bins`."""
        drawn = np.asarray(finite_edges(edges))
        # Over less than a factor of five a logarithmic axis looks linear, and has too few ticks.
        scale = "log" if is_logarithmic(edges) and drawn[-1] > 5 * drawn[0] else "linear"
        name = bins.axis_labels[axis] or (f"{kind} value" if bins.ndim == 1 else f"{kind} axis {axis}")
        open_ends = (bool(np.isinf(edges[0])), bool(np.isinf(edges[-1])))
        return cls(drawn, scale, with_unit(name, bins.axis_units[axis]), open_ends=open_ends)

    @classmethod
    def joint(cls, runs: Sequence[Series]) -> BinAxis:
        """One that holds all of these."""
        axes = [each.axis for each in runs]
        lowest = min(axes, key=lambda axis: axis.edges[0])
        highest = max(axes, key=lambda axis: axis.edges[-1])
        return axes[0]._replace(
            edges=np.unique(np.concatenate([axis.edges for axis in axes])),
            scale=axes[0].scale if lowest.edges[0] > 0 else "linear",
            open_ends=(lowest.open_ends[0], highest.open_ends[1]),
        )

    @property
    def centers(self) -> Float[np.ndarray, " bin"]:
        low, high = self.edges[:-1], self.edges[1:]
        return np.sqrt(low) * np.sqrt(high) if self.scale == "log" else (low + high) / 2

    def spaced(self, count: int) -> Float[np.ndarray, " point"]:
        """So many points from end to end, evenly spaced as drawn."""
        return (np.geomspace if self.scale == "log" else np.linspace)(self.edges[0], self.edges[-1], count)

    @property
    def is_uneven(self) -> bool:
        """Whether the bins visibly differ in width."""
        drawn = np.diff(np.log(self.edges) if self.scale == "log" else self.edges)
        return bool(drawn.max() > 1.05 * drawn.min())

    def apply(self, ax: Axes, side: Literal["x", "y"] = "x") -> None:
        """Give one side of `ax` this range, scale, label and ticks."""

        limits = (self.edges[0], self.edges[-1])
        ax.set(**{f"{side}scale": self.scale, f"{side}lim": limits, f"{side}label": self.label})
        axis, divide = (ax.xaxis, ax.axvline) if side == "x" else (ax.yaxis, ax.axhline)
        if self.scale == "log" and limits[1] < 40 * limits[0]:
            # Within about a decade matplotlib labels the minor ticks too, and they collide.
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        if self.numbered:
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if self.ticks:
            places, texts = zip(*self.ticks, strict=True)
            is_crowded = len("".join(texts)) > 50
            axis.set_ticks(places, texts, rotation=90 * (is_crowded and side == "x"), fontsize="small")
            axis.set_ticks([], minor=True)
        for span in self.parts[1:]:
            divide(span.start - 0.5, **GUIDE)
        if any(self.open_ends):
            # No number on the axis may suggest where an open bin ends.
            # Where series share the axis, another's edge may lie just inside that end, and its tick would hit the sign.
            room = self.spaced(SIGN_WIDTHS + 1)
            low = max(self.edges[1], room[1]) if self.open_ends[0] else limits[0]
            high = min(self.edges[-2], room[-2]) if self.open_ends[1] else limits[1]
            ticks = {tick: f"{tick:g}" for tick in axis.get_majorticklocs() if low <= tick <= high}
            ends = zip(limits, ("\N{MINUS SIGN}∞", "∞"), self.open_ends, strict=True)
            ticks |= {limit: text for limit, text, is_open in ends if is_open}
            axis.set_ticks(list(ticks), list(ticks.values()))
            axis.set_ticks([tick for tick in axis.get_minorticklocs() if low < tick < high], minor=True)


class Series(NamedTuple):
    """A run of `bins` along one axis: a species, or a slice of two dimensions."""

    name: str
    axis: BinAxis
    bins: slice


def series(bins: Binning | None, kind: str = "true") -> list[Series]:
    """All bins, run by run along their last axis; none unless they have edges, on one axis or two."""
    if bins is None:
        return []
    found = []
    for (species, span), part in zip(bins.slices.items(), bins.species, strict=True):
        if part.ends is None or part.ndim > 2:
            return []
        low, high = map(np.asarray, part.ends)
        cuts = 1 + np.flatnonzero((low[1:, :-1] != low[:-1, :-1]).any(axis=1))
        for start, stop in zip([0, *cuts], [*cuts, part.size], strict=True):
            outer = _plain(range_label(low[start, 0], high[start, 0]))
            outer = f"{literal(part.axis_labels[0] or 'axis 0')} in {outer} {raised(part.axis_units[0])}".rstrip()
            name = ", ".join(filter(None, [literal(species), outer * (part.ndim == 2)]))
            axis = BinAxis.along(part, part.ndim - 1, np.append(low[start:stop, -1], high[stop - 1, -1]), kind)
            found.append(Series(name, axis, slice(span.start + start, span.start + stop)))
    return found


def _plain(ranges: str) -> str:
    """[1e+04, inf) as [10000, ∞)."""
    ranges = re.sub(r"[\d.]+e\+0[45](?=[,)])", lambda number: f"{float(number[0]):.9g}", ranges)
    return literal(re.sub(r"\binf(?=[,)])", "∞", ranges).replace(") x [", f"){TIMES}["))


def plane(bins: Binning, kind: str = "true") -> list[BinAxis]:
    """Two axes whose cells each lie in one bin, for bins with edges on two axes."""
    assert bins.ends is not None
    ends = np.concatenate(bins.ends)
    return [BinAxis.along(bins, axis, np.unique(ends[:, axis]), kind) for axis in (0, 1)]


def index_image(bins: Binning, x: BinAxis, y: BinAxis) -> Int[np.ndarray, "y x"]:
    """The bin of each cell, or -1."""
    points = np.stack(np.meshgrid(x.centers, y.centers), axis=-1)
    return np.reshape(bins.index(points.reshape(-1, 2)), points.shape[:2])


def draw_points(
    ax: Axes,
    axis: BinAxis,
    points: Float[np.ndarray, "3 bin"],
    limits: Bool[np.ndarray, " bin"] | bool = False,
    label: str = "",
    colour: ColorType | None = None,
    inner: Float[np.ndarray, " bin"] | None = None,
) -> ColorType:
    """Draw (low, value, high) in each bin, or an arrow down from `high` in the `limits`. Returns the colour.

    Caps mark the `inner` share of each bar.
    """
    size = zoom()
    x = axis.centers
    missing = ~np.isfinite(points[2])
    arrows = limits & ~missing
    low, values, high = np.where(missing | arrows, np.nan, points)
    many = len(x) > MOST_MARKERS
    style = Style(linewidth=1, drawstyle="steps-mid") if many else Style(marker="o", markersize=3.5 * size, ls="")
    (line,) = ax.plot(x, values, label=label, color=colour, zorder=3, **style)
    colour = line.get_color()
    if many:
        ax.stairs(high, axis.edges, baseline=low, fill=True, color=colour, alpha=0.3, linewidth=0)
    else:
        ax.vlines(x, low, high, color=colour, linewidth=1.2 * size, zorder=3)
    if inner is not None:
        caps = values + inner * (np.array([low, high]) - values)
        ax.scatter([x, x], caps, marker="_", s=40 * size**2, linewidth=size, color=colour, zorder=3)
    tops = np.where(arrows, points[2], np.nan if many else values)
    ax.hlines(tops, axis.edges[:-1], axis.edges[1:], color=colour, linewidth=1.2 * size, zorder=3)
    for end, is_open, marker in zip((0, -1), axis.open_ends, (CARETLEFT, CARETRIGHT), strict=True):
        if is_open:
            ax.plot(axis.edges[end], tops[end], marker=marker, markersize=6 * size, color=colour)
    if arrows.any():
        length = size * (4 if many else 12)
        below = offset_copy(ax.transData, ax.figure.figure, y=-length, units="points")
        stem = [(0, 0), (0, -1)]
        ax.plot(x[arrows], tops[arrows], linestyle="", marker=stem, markersize=2 * length - 2, color=colour)
        ax.plot(x[arrows], tops[arrows], "v", markersize=size * (2 if many else 4), color=colour, transform=below)
    return colour


def trim_log_axis(ax: Axes, points: Float[np.ndarray, "3 point"], truth: Float[np.ndarray, ...] | None = None) -> None:
    """Keep lower ends near zero, and values far below their upper ends, from stretching the axis."""
    usable = np.isfinite(points[2]) & (points[2] > 0)
    if not usable.any():
        return
    low, values, high = points[:, usable]
    bottom = np.maximum(np.maximum(low, values / 5), high / 20).min()
    if truth is not None and (truth > 0).any():
        bottom = np.clip(truth[truth > 0].min(), bottom / 100, bottom)
    # What was drawn before stays in view.
    earlier = np.inf if ax.get_autoscaley_on() or ax.get_ylim()[0] <= 0 else ax.get_ylim()[0]
    ax.set_ylim(min(bottom / 2, earlier), ax.dataLim.ymax * 2.5)
