"""Scans of the regularisation strength."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from jaxunfold._core import Float, InputError
from jaxunfold.plot.common import Style, colour_map, given_or_new, legend, literal, scale_for

if TYPE_CHECKING:
    from jaxunfold.methods.scan.result import Scan

BEST = Style(marker="*", markersize=14, color="tab:red", markeredgecolor="white", linestyle="", clip_on=False)
FAILED = Style(marker="x", markersize=5, color="0.1", linestyle="", clip_on=False)
# Scores that rise by more than this would hide the minimum on a linear axis.
STEEP = 100


def scan(scan: Scan, criterion: str | None = None, *, ax: Axes | None = None, **options: object) -> Axes:
    """Draw a criterion over the grid of a scan: a line for one field, or a heat map for two.

    The best point and any failed ones are marked. The legend says if the least score lies on the edge of the grid,
    which should then be widened.

    Args:
        scan: a single scan of one or two fields.
        criterion: its name; by default the one that `scan.best()` uses.
        ax: the axes to draw on.
        **options: those of `scan.criterion`, such as `truth`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
        >>> ax = ju.plot.scan(scan)
    """
    fields = list(scan.grid)
    if len(fields) > 2:
        raise InputError(f"only a scan of one or two fields can be drawn, but this one has {fields}")
    if scan.experiment.is_stacked:
        raise InputError("only a single scan can be drawn, not a stack of them")
    criterion = criterion or scan.default_criterion
    points = [np.sort(each) for each in scan.grid.values()]
    ascending = np.ix_(*map(np.argsort, scan.grid.values()))
    failed = ~np.asarray(scan.converged)[ascending]
    choices = np.asarray(scan.choices(criterion, **options))[ascending]
    eligible = np.isfinite(choices) & ~failed
    # Scores can take toys, so they are computed again only if `choices` has passed some over.
    scores = choices if (eligible | failed).all() else np.asarray(scan.criterion(criterion, **options))[ascending]
    scores = np.where(np.isfinite(scores) & ~failed, scores, np.nan)
    scales = [scale_for(each, 1.0) if each.min() > 0 else "linear" for each in points]
    name = literal(f"{criterion.replace('_', ' ')} score")
    steep = not np.isnan(scores).all() and np.nanmax(scores) - np.nanmin(scores) > STEEP
    if steep:
        scores = scores - np.nanmin(scores)
        name = f"{name}, above its least"

    ax = given_or_new(ax)
    if len(fields) == 1:
        ax.plot(points[0], scores, ".-", markersize=4, linewidth=1)
        ax.set(yscale="symlog" if steep else "linear", ylabel=name)
        failures = [points[0][failed], np.zeros(failed.sum())]
        transform = ax.get_xaxis_transform()
    else:
        x, y = map(_edges, points, scales)
        colour_map(ax, x, y, scores.T, name, cmap="viridis_r", norm=SymLogNorm(1.0, linscale=0.5) if steep else None)
        ax.set(yscale=scales[1], ylabel=literal(fields[1]))
        failures = [each[index] for each, index in zip(points, np.nonzero(failed), strict=True)]
        transform = ax.transData
    ax.set(xscale=scales[0], xlabel=literal(fields[0]))
    if failed.any():
        ax.plot(*failures, transform=transform, label=f"{failed.sum()} failed", **FAILED)
    if eligible.any():
        best = np.unravel_index(np.where(eligible, choices, np.inf).argmin(), choices.shape)
        _mark_best(ax, fields, points, best, scores[best])
    else:
        ax.set_title("no best point inside the scan", fontsize="medium", loc="right")
    legend(ax, "lower left", bbox_to_anchor=(0, 1), ncols=2)
    return ax


def l_curve(scan: Scan, *, ax: Axes | None = None) -> Axes:
    """Draw the L-curve of a scan, with its corner and some strengths marked.

    If the scan holds no corner, the title says so.

    Args:
        scan: a scan of the regularisation strength.
        ax: the axes to draw on.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
        >>> ax = ju.plot.l_curve(scan)
    """
    curve = scan.l_curve()
    x, y, strengths = map(np.asarray, (curve.x, curve.y, curve.strengths))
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
        ax.plot(x[i], y[i], label=f"corner: {float(curve.corner):.3g}", **BEST)
    else:
        ax.set_title("no corner inside the scan", fontsize="medium")
    ax.margins(0.1)
    ax.set(xlabel="ln(misfit)", ylabel=literal(scan.model.penalizer.l_curve_label))
    legend(ax)
    return ax


def _mark_best(
    ax: Axes, fields: Sequence[str], points: Sequence[np.ndarray], best: Sequence[np.intp], score: float
) -> None:
    at = [each[i] for each, i in zip(points, best, strict=True)]
    on_edge = any(len(each) > 1 and i in (0, len(each) - 1) for each, i in zip(points, best, strict=True))
    values = ", ".join(f"{field} = {value:.3g}" for field, value in zip(fields, at, strict=True))
    label = f"least, but on the edge: {values}" if on_edge else f"best: {values}"
    ax.plot(at[0], at[1] if len(at) > 1 else score, label=literal(label), **BEST)


def _edges(points: Float[np.ndarray, " point"], scale: str) -> Float[np.ndarray, " edge"]:
    """Cell edges halfway between the points, as the axis draws them."""
    drawn = np.log(points) if scale == "log" else points
    gaps = np.diff(drawn) if len(drawn) > 1 else np.array([abs(drawn[0]) or 1.0])
    edges = np.concatenate([drawn[:1] - gaps[0] / 2, (drawn[1:] + drawn[:-1]) / 2, drawn[-1:] + gaps[-1] / 2])
    return np.exp(edges) if scale == "log" else edges
