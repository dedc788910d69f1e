"""Figures and labels, as all plots use them."""

from __future__ import annotations

import contextlib
import re
import textwrap
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes

from jaxunfold._core import Array, ArrayLike, Float, InputError, Shaped, is_traced
from jaxunfold.results import Estimate

# Inches: a column of a page.
SIZE = (6.4, 4.4)
# A longer name would leave a figure no room for its data.
LONGEST_NAME = 36


# Keywords for a line or its markers.
Style = dict[str, Any]

GUIDE = Style(color="0.45", linewidth=0.8, zorder=1)


STAMP = ContextVar("stamp", default=True)
ARROWS = ContextVar("arrows", default=True)
MATH = ContextVar("math", default=False)


@contextlib.contextmanager
def style(stamp: bool = True, arrows: bool = True, math: bool = False) -> Iterator[None]:
    """Change the settings of the figures that are drawn inside a `with` block.

    It can be combined with a style of Matplotlib, as in `with plt.style.context(mplhep.style.CMS), ju.plot.style():`.

    Args:
        stamp: False leaves out the line that says what the result assumes, so your caption must say it. A failed fit
            is still marked.
        arrows: False draws a bin that shows no signal as its value and interval, not as an upper limit.
        math: True reads what stands between dollar signs, in names and labels, as mathematics. By default they are
            plain text.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> with ju.plot.style(stamp=False, math=True):
        ...     ax = result.plot(xlabel="$p_T$ (GeV)")
    """
    with contextlib.ExitStack() as stack:
        for setting, value in ((STAMP, stamp), (ARROWS, arrows), (MATH, math)):
            stack.callback(setting.reset, setting.set(value))
        yield


def zoom() -> float:
    """Sizes are for Matplotlib's font of 10 points, and grow with that of a collaboration's style."""
    return rcParams["font.size"] / 10


def new_axes(rows: int, columns: int, size: tuple[float, float], **layout: Any) -> Shaped[np.ndarray, "row column"]:
    """The panels of a new figure; `layout` goes to `Figure.subplots`."""
    import matplotlib.pyplot as plt

    figure = plt.figure(figsize=np.multiply(size, zoom()), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **layout)
    for each in axes.flat:
        each.tick_params(which="both", direction="in", top=True, right=True)
    return axes


def given_or_new(ax: Axes | None, size: tuple[float, float] = SIZE) -> Axes:
    return new_axes(1, 1, size).item() if ax is None else ax


def panels(ax: Axes | ArrayLike, shape: tuple[int, ...]) -> Shaped[np.ndarray, "*panel"]:
    """The caller's axes, as an array of this shape."""
    if (axes := np.asarray(ax)).size != np.prod(shape):
        raise InputError(f"ax must be an array of axes of shape {shape}, but holds {axes.size}")
    return axes.reshape(shape)


def literal(text: object) -> str:
    """Text that matplotlib neither parses as mathematics nor leaves out of a legend."""
    escaped = str(text) if MATH.get() else str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def short(name: str) -> str:
    """`literal`, on one line. A long name loses its middle, since names often differ only at their end."""
    line = " ".join(name.splitlines())
    half = LONGEST_NAME // 2
    stays_whole = len(line) <= LONGEST_NAME or (MATH.get() and "$" in line)
    return literal(line if stays_whole else f"{line[: half - 1]}…{line[-half:]}")


def with_unit(name: str, unit: str | None) -> str:
    """A power in the unit, as in cm-2, is raised."""
    return literal(name) + f" ({raised(unit)})" * bool(unit)


def raised(unit: str | None) -> str:
    return re.sub(r"(?<=[a-zA-Z])\(?(-?\d[\d.]*)\)?(?= |/|$)", r"$^{\1}$", literal(unit or ""))


def legend(ax: Axes, loc: Literal["best", "upper left", "lower left"] = "best", **placement: Any) -> None:
    """A legend, if anything has a label."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small", loc=loc, **placement)


def colour_map(
    ax: Axes,
    x: Float[Array, " x_edge"],
    y: Float[Array, " y_edge"],
    cells: Float[Array, "y x"],
    label: str,
    **colours: Any,
) -> None:
    """Draw the finite cells between the edges `x` and `y`, with a colour bar. `colours` go to `pcolormesh`."""
    mesh = ax.pcolormesh(x, y, cells, rasterized=True, **colours)
    ax.figure.colorbar(mesh, ax=ax, label=label, pad=0.02)


def scale_for(values: ArrayLike, decades: float = 2.0) -> Literal["log", "linear"]:
    """'log' for values that are never negative and span more than `decades`, else 'linear'."""
    finite = np.asarray(values)[np.isfinite(values)]
    positive = finite[finite > 0]
    wide = len(positive) > 0 and finite.min() >= 0 and positive.max() > 10**decades * positive.min()
    return "log" if wide else "linear"


def sigma_bands(ax: Axes, side: Literal["x", "y"]) -> None:
    """Shade one and two standard deviations around zero."""
    span, line = (ax.axvspan, ax.axvline) if side == "x" else (ax.axhspan, ax.axhline)
    for width, shade in ((2, "0.94"), (1, "0.86")):
        span(-width, width, color=shade, linewidth=0, zorder=0)
    line(0, **GUIDE)


def require_single(result: Estimate) -> None:
    if is_traced(result) or np.ndim(result.values) != 1:
        raise InputError("this figure needs a single, concrete result, not a traced one or a batch: plot result[k]")


def caveats(ax: Axes, result: Estimate, label: str = "", has_panels: bool = False) -> None:
    """Say what the result assumes, and whether it failed. `label` names it among several."""
    if result.values.ndim == 1 and not result.converged:
        ax.set_title("NOT CONVERGED: do not use these values", color="tab:red")
    if not result.assume or not STAMP.get():
        return
    if has_panels:
        stamp = ax.figure.supxlabel(ax.figure.get_supxlabel(), x=0.99)
    else:
        # As the label of an axis without ticks, it stays when the caller sets a title, which moves up for it.
        known = [child for child in ax.child_axes if child.get_gid() == "assumptions"]
        top = known[0] if known else ax.secondary_xaxis("top", gid="assumptions")
        top.tick_params(which="both", top=False, labeltop=False)
        stamp = top.set_xlabel(top.get_xlabel(), loc="right")
    lines = textwrap.wrap(literal(f"{label} assumes {result.labels.assumption}".strip()), 90)
    text = "\n".join(dict.fromkeys([*stamp.get_text().splitlines(), *lines]))
    is_strong = result.assume == "smooth" or stamp.get_color() == "tab:red"
    stamp.set(text=text, ha="right", fontsize="small", color="tab:red" if is_strong else "0.35")
