"""Figures, labels and bin axes, as all plots use them."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from jaxunfold._core.arrays import is_traced
from jaxunfold.detector.binning import Grid, Stacked, is_logarithmic
from jaxunfold.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes: TypeAlias = Any

GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 0.8, "zorder": 1}


def new_axes(rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 4.4), **options: Any) -> Any:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", **options)
    for each in figure.axes:
        each.tick_params(which="both", direction="in", top=True, right=True)
    return axes


def given_or_new(ax: Axes | None, size: tuple[float, float] = (6.4, 4.4)) -> Axes:
    return new_axes(size=size) if ax is None else ax


def literal(text: object) -> str:
    """Text that matplotlib neither parses as mathematics nor leaves out of a legend."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def legend(ax: Axes, **options: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(**{"frameon": False, "fontsize": "small"} | options)


def colour_map(ax: Axes, x: Any, y: Any, cells: Any, label: str, **options: Any) -> None:
    """Draw `cells[y, x]` between the edges `x` and `y`, with a colour bar."""
    mesh = ax.pcolormesh(x, y, np.ma.masked_invalid(cells), rasterized=True, **options)
    ax.figure.colorbar(mesh, ax=ax, label=label, pad=0.02)


def scale_for(values: Any, decades: float = 2.0) -> str:
    """'log' for values that are never negative and span more than `decades`, else 'linear'."""
    values = np.asarray(values)[np.isfinite(values)]
    positive = values[values > 0]
    wide = len(positive) > 0 and values.min() >= 0 and positive.max() > 10**decades * positive.min()
    return "log" if wide else "linear"


def require_single(result: Any) -> None:
    if is_traced(result) or np.ndim(result.values) != 1:
        raise InputError("only a single, concrete result can be plotted, not a batch or a traced one")


class BinAxis(NamedTuple):
    """Bins laid out along one axis of a figure: by their edges if they have one axis, else by number."""

    edges: np.ndarray
    scale: str
    label: str
    numbered: bool = False
    parts: tuple[tuple[str, slice], ...] = ()

    @classmethod
    def of(cls, bins: Any, size: int, kind: str = "true") -> "BinAxis":
        if isinstance(bins, Grid) and bins.ndim == 1:
            return cls.along(bins, 0, kind)
        parts = tuple(bins.slices.items()) if isinstance(bins, Stacked) else ()
        return cls(np.arange(size + 1) - 0.5, "linear", f"{kind} bin", True, parts)

    @classmethod
    def along(cls, grid: Any, axis: int, kind: str = "true") -> "BinAxis":
        edges = np.asarray(grid.axes[axis])
        scale = "log" if is_logarithmic(edges) and edges[-1] > 5 * edges[0] else "linear"
        unnamed = f"{kind} value" if grid.ndim == 1 else f"{kind} axis {axis}"
        return cls(edges, scale, literal(grid.labels[axis]) if grid.labels else unnamed)

    @property
    def centers(self) -> np.ndarray:
        low, high = self.edges[:-1], self.edges[1:]
        return np.sqrt(low) * np.sqrt(high) if self.scale == "log" else (low + high) / 2

    def apply(self, ax: Axes, side: str = "x") -> None:
        from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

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
        if self.parts:
            middles = [(span.start + span.stop - 1) / 2 for _, span in self.parts]
            axis.set_ticks(middles, [literal(name) for name, _ in self.parts])
            for _, span in self.parts[1:]:
                divide(span.start - 0.5, **GUIDE)
