"""Values with their intervals and upper limits, as marks on a figure."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from jaxunfold.plot.bins import BinAxis
from jaxunfold.plot.common import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

# More markers would overlap, so a line with a band takes their place.
MOST_MARKERS = 80


def draw_points(
    ax: Axes,
    axis: BinAxis,
    points: Float[np.ndarray, "3 bin"],
    limits: Bool[np.ndarray, " bin"],
    label: str = "",
    colour: ColorType | None = None,
) -> ColorType:
    """Draw (low, value, high) in each bin, or an arrow down from `high` in the `limits`. Returns the colour."""
    from matplotlib.markers import CARETLEFT, CARETRIGHT
    from matplotlib.transforms import offset_copy

    x = axis.centers
    missing = ~np.isfinite(points[2])
    arrows = limits & ~missing
    low, values, high = np.where(missing | arrows, np.nan, points)
    many = len(x) > MOST_MARKERS
    style = Style(linewidth=1, zorder=3) if many else Style(marker="o", markersize=3.5, linestyle="", zorder=3)
    (line,) = ax.plot(x, values, drawstyle="steps-mid" if many else "default", label=label, color=colour, **style)
    colour = line.get_color()
    if many:
        ax.stairs(high, axis.edges, baseline=low, fill=True, color=colour, alpha=0.3, linewidth=0)
    else:
        ax.vlines(x, low, high, color=colour, linewidth=1.2, zorder=3)
    tops = np.where(arrows, points[2], np.nan if many else values)
    ax.hlines(tops, axis.edges[:-1], axis.edges[1:], color=colour, linewidth=1.2, zorder=3)
    for end, is_open, marker in zip((0, -1), axis.open_ends, (CARETLEFT, CARETRIGHT), strict=True):
        if is_open:
            ax.plot(axis.edges[end], tops[end], marker=marker, markersize=6, color=colour)
    if arrows.any():
        length = 4 if many else 12
        below = offset_copy(ax.transData, ax.figure.figure, y=-length, units="points")
        stem = [(0, 0), (0, -1)]
        ax.plot(x[arrows], tops[arrows], linestyle="", marker=stem, markersize=2 * length - 2, color=colour)
        ax.plot(x[arrows], tops[arrows], "v", markersize=2 if many else 4, color=colour, transform=below)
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
