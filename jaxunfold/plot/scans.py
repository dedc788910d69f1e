"""Scans of the regularisation strength."""

from typing import Any

import numpy as np

from jaxunfold.errors import InputError
from jaxunfold.model.regularizers.maxent import MaxEnt
from jaxunfold.plot.common import Axes, colour_map, given_or_new, legend, literal, scale_for

_BEST: dict[str, Any] = {"marker": "*", "markersize": 14, "color": "tab:red", "markeredgecolor": "white"}
_FAILED: dict[str, Any] = {"marker": "x", "markersize": 5, "color": "0.1", "clip_on": False}


def scan(scan: Any, criterion: str | None = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """A criterion over the grid: a line for one field, a heat map for two, with the best and failed points.

    `options`, such as `truth`, go to `scan.criterion`.
    """
    fields = list(scan.grid)
    if len(fields) > 2:
        raise InputError(f"only a scan of one or two fields can be drawn, but this one has {fields}")
    if scan.trial.is_stacked:
        raise InputError("only a single scan can be drawn, not a stack of them")
    criterion = criterion or scan.default_criterion
    orders = [np.argsort(scan.grid[field]) for field in fields]
    points = [np.asarray(scan.grid[field])[order] for field, order in zip(fields, orders, strict=True)]
    failed = ~np.asarray(scan.converged)[np.ix_(*orders)]
    scores = np.where(failed, np.nan, np.asarray(scan.criterion(criterion, **options))[np.ix_(*orders)])
    scores[np.isinf(scores)] = np.nan
    scales = [scale_for(each, 1.0) if each.min() > 0 else "linear" for each in points]
    ax, name = given_or_new(ax), literal(f"{criterion.replace('_', ' ')} score")
    best = None if np.isnan(scores).all() else np.unravel_index(np.nanargmin(scores), scores.shape)
    scale = "linear"
    if best is not None and np.nanmax(scores) - scores[best] > 100:
        # A steep wall would hide the minimum.
        scores, name, scale = scores - scores[best], f"{name}, above its least", "symlog"

    if len(fields) == 1:
        ax.plot(points[0], scores, ".-", markersize=4, linewidth=1)
        ax.set(xscale=scales[0], yscale=scale, xlabel=literal(fields[0]), ylabel=name)
        where, heights, place = points[0][failed], np.zeros(failed.sum()), ax.get_xaxis_transform()
    else:
        from matplotlib.colors import SymLogNorm

        edges = [_edges(each, kind) for each, kind in zip(points, scales, strict=True)]
        norm = SymLogNorm(1.0, linscale=0.5) if scale == "symlog" else None
        colour_map(ax, edges[0], edges[1], scores.T, name, cmap="viridis_r", norm=norm)
        ax.set(xscale=scales[0], yscale=scales[1], xlabel=literal(fields[0]), ylabel=literal(fields[1]))
        where, heights = (each[index] for each, index in zip(points, np.nonzero(failed), strict=True))
        place = ax.transData
    if failed.any():
        ax.plot(where, heights, linestyle="", transform=place, label=f"{failed.sum()} failed", **_FAILED)
    if best is not None:
        at = [each[i] for each, i in zip(points, best, strict=True)]
        on_edge = any(n > 1 and i in (0, n - 1) for i, n in zip(best, scores.shape, strict=True))
        values = ", ".join(f"{field} = {value:.3g}" for field, value in zip(fields, at, strict=True))
        label = f"least, but on the edge: {values}" if on_edge else f"best: {values}"
        ax.plot(*[*at, scores[best]][:2], linestyle="", label=literal(label), clip_on=False, **_BEST)
    legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0.3)
    return ax


def l_curve(scan: Any, *, ax: Axes | None = None) -> Axes:
    """The L-curve of a scan, with its corner and some strengths marked."""
    curve = scan.l_curve()
    x, y, strengths = (np.asarray(each) for each in (curve.x, curve.y, curve.strengths))
    ax = given_or_new(ax, (5.6, 4.6))
    ax.plot(x, y, ".-", markersize=3, linewidth=1)
    usable = np.flatnonzero(np.isfinite(x + y))
    if len(usable) > 1:
        # Spaced along the curve as drawn, since the points crowd at its ends.
        steps = np.hypot(*(np.diff(each[usable]) / (np.ptp(each[usable]) or 1) for each in (x, y)))
        along = np.append(0, np.cumsum(steps))
        for i in np.unique(usable[np.searchsorted(along, np.linspace(0, 1, 6) * along[-1])]):
            ax.annotate(f"{strengths[i]:.2g}", (x[i], y[i]), (5, 4), textcoords="offset points", size="x-small")
    if np.isfinite(curve.corner):
        i = np.argmin(abs(np.log(strengths / curve.corner)))
        ax.plot(x[i], y[i], linestyle="", label=f"corner: {float(curve.corner):.3g}", **_BEST)
    else:
        ax.set_title("no corner inside the scan", fontsize="medium")
    ax.margins(0.1)
    entropy = isinstance(scan.model.regularizer, MaxEnt)
    ax.set(xlabel="ln(misfit)", ylabel="-ln(entropy)" if entropy else "ln(roughness)")
    legend(ax)
    return ax


def _edges(points: np.ndarray, scale: str) -> np.ndarray:
    """Cell edges halfway between the points, as the axis draws them."""
    drawn = np.log(points) if scale == "log" else points
    gaps = np.diff(drawn) if len(drawn) > 1 else np.array([abs(drawn[0]) or 1.0])
    edges = np.concatenate([drawn[:1] - gaps[0] / 2, (drawn[1:] + drawn[:-1]) / 2, drawn[-1:] + gaps[-1] / 2])
    return np.exp(edges) if scale == "log" else edges
