"""The residuals, correlations and sources of uncertainty of a result.

Of many nuisances, each figure picks those that matter most.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from jaxunfold._core import InputError, bin_label, diagonal, rounded
from jaxunfold.model import Systematic
from jaxunfold.plot.bins import MOST_DIVIDERS, BinAxis
from jaxunfold.plot.common import (
    GUIDE,
    caveats,
    colour_map,
    given_or_new,
    legend,
    literal,
    require_single,
    scale_for,
    short,
    sigma_bands,
)
from jaxunfold.results import Estimate, FittedNuisances

# Inches for a line of small text.
ROW_HEIGHT = 0.22
# Of the weights of more reco bins, evenly spaced ones are drawn.
MOST_CURVES = 200
# In prior widths: less would not show.
LEAST_PULL = 0.01


def correlations(result: Estimate, *, ax: Axes | None = None) -> Axes:
    """Draw the correlation matrix of a result.

    Strict bounds have no covariance, and are refused.

    Args:
        result: what to draw.
        ax: the axes to draw on.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> ax = ju.plot.correlations(result)
    """
    require_single(result)
    if result.is_strict:
        raise InputError("strict bounds have no covariance, so no correlations")
    cells = result.correlation
    axis = BinAxis.of(result.bins, len(cells))
    if axis.is_uneven and len(cells) <= MOST_DIVIDERS:
        axis = BinAxis.cells(result.bins, len(cells))
    ax = given_or_new(ax, (7.2, 6.2) if axis.ticks else (5.8, 4.8))
    colour_map(ax, axis.edges, axis.edges, cells, "correlation", cmap="RdBu_r", vmin=-1, vmax=1)
    axis.apply(ax)
    axis.apply(ax, "y")
    caveats(ax, result)
    return ax


def residuals(result: Estimate, *, ax: Axes | None = None) -> Axes:
    """Draw the counts minus the refolded result, in standard deviations of each reco bin.

    The bands mark one and two standard deviations. A pattern shows where the result fails to describe the data.

    Args:
        result: what a method returned.
        ax: the axes to draw on.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> ax = ju.plot.residuals(result)
    """
    require_single(result)
    counts, expected, variance, _ = result.refolding
    deviations = np.asarray(counts - expected) / np.sqrt(np.where(variance > 0, variance, np.inf))
    axis = BinAxis.of(result.record.reco_bins, len(counts), "reco")
    ax = given_or_new(ax, (6.4, 3.2))
    sigma_bands(ax, "y")
    ax.stairs(deviations, axis.edges, fill=True, zorder=2)
    axis.apply(ax)
    reach = max(3.0, 1.1 * np.nan_to_num(abs(deviations)).max())
    ax.set(ylim=(-reach, reach), ylabel="(counts - refolded) / error")
    caveats(ax, result)
    return ax


def breakdown(result: Estimate, *, by: str = "group", most: int = 8, ax: Axes | None = None) -> Axes:
    """Draw the relative error of each bin: the total, and its largest parts.

    A bin that is an upper limit has no relative error, and stays empty.

    Args:
        result: what to draw.
        by: "group" or "source", as for `Estimate.breakdown`.
        most: how many parts to draw, chosen by their largest share in any bin. The others are added in quadrature,
            unless only one is left.
        ax: the axes to draw on.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.unfold(response, [150, 150], systematics=[ju.Systematic.rate("luminosity", 0.03)])
        >>> ax = ju.plot.breakdown(result, by="source")
    """
    _check(result, most)
    errors = np.asarray(result.errors)
    usable = (result.values != 0) & (errors > 0) & np.isfinite(errors) & ~result.is_limit
    percent = 100 / np.where(usable, np.abs(result.values), np.nan)
    parts = {name: np.maximum(diagonal(part), 0) for name, part in result.breakdown(by).items()}
    shares = {name: (part[usable] / errors[usable] ** 2).max(initial=0) for name, part in parts.items()}
    # What is no more than rounding, or is the total itself, needs no line.
    parts = {name: part for name, part in parts.items() if shares[name] > 1e-12 and len(shares) > 1}
    ranked = sorted(parts, key=lambda name: -shares[name])
    rest = ranked[most:] if len(ranked) > most + 1 else []

    axis = BinAxis.of(result.bins, len(errors))
    ax = given_or_new(ax, (7.8, 5.6 if axis.ticks else 4.4))
    total = errors * percent
    draw = functools.partial(ax.stairs, edges=axis.edges, baseline=None)
    draw(total, color="0.1", linewidth=2, label="total")
    for number, name in enumerate(name for name in parts if name not in rest):
        line = ("-", "--", ":")[number // 10 % 3]
        draw(np.sqrt(parts[name]) * percent, color=f"C{number}", linestyle=line, linewidth=1.3, label=short(name))
    if rest:
        others = np.sqrt(sum(parts[name] for name in rest))
        draw(others * percent, color="0.3", linestyle=":", linewidth=1.5, label=f"{len(rest)} others")
    axis.apply(ax)
    ax.set(yscale=scale_for(total, 1.0), ylabel="relative error (%)")
    if ax.get_yscale() == "log":
        ax.set_ylim(np.nanmin(total) / 20, min(np.nanmax(total) * 1.5, max(1e3, np.nanmin(total) * 30)))
    legend(ax, "upper left", bbox_to_anchor=(1.01, 1))
    caveats(ax, result)
    return ax


def pulls(fit: Estimate, *, most: int = 35, ax: Axes | None = None) -> Axes:
    """Draw how far each nuisance moved and how well it is constrained, in units of its prior's width.

    A nuisance is left out if the counts changed neither its value nor its error by 1% of that width. One without a
    prior is given as a number.

    Args:
        fit: a result with nuisance parameters.
        most: how many to draw, of those that were moved or constrained furthest.
        ax: the axes to draw on.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.unfold(response, [150, 150], systematics=[ju.Systematic.rate("luminosity", 0.03)])
        >>> ju.plot.pulls(result).get_title()  # the counts cannot tell the luminosity from the spectrum
        'no nuisance was pulled or constrained'
    """
    fitted = _fitted(fit, most)
    names = np.array(list(fit.pulls), object)
    moved = np.array(list(fit.pulls.values()))
    widths = np.array(list(fit.constraints.values()))
    free = np.isinf(fitted.sigmas)
    # Twice the Kullback-Leibler divergence from the prior, plus 1, which is infinite where there is none.
    with np.errstate(divide="ignore"):
        divergence = moved**2 + widths**2 - 2 * np.log(widths)
    changed = np.flatnonzero(np.maximum(abs(moved), abs(widths - 1)) >= LEAST_PULL)
    chosen = np.sort(changed[np.argsort(-divergence[changed], kind="stable")[:most]])

    ax = _rows(ax, names[chosen], len(names), "most pulled or constrained")
    if not len(chosen):
        ax.set_title("no nuisance was pulled or constrained", fontsize="medium")
    sigma_bands(ax, "x")
    x = np.where(free, np.nan, moved)[chosen]
    ax.errorbar(x, np.arange(len(chosen)), xerr=widths[chosen], fmt="o", color="0.1", markersize=4, capsize=2)
    for row in np.flatnonzero(free[chosen]).tolist():
        text = _state(fit, names[chosen[row]])
        ax.text(0, row, text, ha="center", va="center", fontsize="small", bbox={"color": "white", "pad": 1})
    reach = max(2.5, 1.1 * np.nan_to_num(abs(moved) + widths, posinf=0).max())
    ax.set(xlim=(-reach, reach), xlabel="(fitted - nominal) / prior width")
    caveats(ax, fit)
    return ax


def impacts(result: Estimate, bin: int | None = None, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Draw the nuisances in the order of their impact on a bin, with their pulls.

    A bar is the signed shift of the bin, in units of its total error, if the nuisance is one standard deviation higher.

    Args:
        result: a result with nuisance parameters.
        bin: the number of the bin. By default each nuisance is shown in the bin that it moves most.
        most: how many nuisances to draw.
        ax: the axes to draw on.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.unfold(response, [150, 150], systematics=[ju.Systematic.rate("luminosity", 0.03)])
        >>> ax = ju.plot.impacts(result, bin=1)
    """
    _fitted(result, most)
    ranked = result.impacts(bin)
    names = list(ranked)[:most]
    sizes = np.array([ranked[name] for name in names])
    rows = np.arange(len(names))
    ax = _rows(ax, names, len(ranked), "of greatest impact")
    ax.barh(rows, sizes, height=0.7, color=np.where(sizes < 0, "C1", "C0"), zorder=2)
    ax.axvline(0, **GUIDE)
    states = ax.secondary_yaxis("right")
    states.set_yticks(rows, [_state(result, name) for name in names], fontsize="small", color="0.35")
    states.tick_params(length=0)
    where = "the bin moved most" if bin is None else f"bin {bin_label(result.bins, bin % len(result.values))}"
    reach = 1.1 * np.nan_to_num(abs(sizes)).max() or 1.0
    ax.set(xlim=(-reach, reach), xlabel=literal(f"shift / total error, in {where}"))
    caveats(ax, result)
    return ax


def systematic_weights(systematic: Systematic, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each reco bin's weight as a function of one parameter of a systematic.

    The parameter runs over a flat prior's range, or two widths each way of any other. The other parameters stay at
    their centres. A systematic that does not weight the signal is refused: `impacts` shows what it does.

    Args:
        systematic: what to draw.
        parameter: its name; by default the first.
        ax: the axes to draw on.

    Examples:
        >>> ax = ju.plot.systematic_weights(ju.Systematic.rate("trigger", [0.1, 0.02]))
    """
    name = systematic.names[0] if parameter is None else parameter
    if name not in systematic.names:
        raise InputError(f"systematic {systematic.name!r} has no parameter {name!r}, only {systematic.names}")
    number = systematic.names.index(name)
    prior = systematic.priors[number]
    points = np.tile([each.centre for each in systematic.priors], (41, 1))
    points[:, number] += prior.width * np.linspace(max(prior.bounds[0], -2), min(prior.bounds[1], 2), len(points))
    weights = np.array([np.atleast_1d(systematic.weights(point)) for point in points])
    if (weights == 1).all():
        raise InputError(f"{name!r} does not weight the signal: for what it does to a result, see plot.impacts")

    size = weights.shape[1]
    bins = np.unique(np.linspace(0, size - 1, MOST_CURVES).round().astype(int))
    curves = LineCollection([np.column_stack([points[:, number], weights[:, i]]) for i in bins], array=bins, lw=1.1)
    ax = given_or_new(ax)
    ax.add_collection(curves)
    ax.axhline(1, **GUIDE)
    ax.autoscale_view()
    if size > 1:
        ax.figure.colorbar(curves, ax=ax, label="reco bin", pad=0.02, ticks=MaxNLocator(integer=True))
    ax.set(xlim=points[[0, -1], number], xlabel=literal(name), ylabel="weight")
    return ax


def _check(result: Estimate, most: int) -> None:
    require_single(result)
    if not most >= 1 or most != int(most):
        raise InputError(f"most must be a whole number, 1 or more, not {most!r}")


def _fitted(result: Estimate, most: int) -> FittedNuisances:
    _check(result, most)
    if result.record.nuisances is None:
        raise InputError("this result has no nuisance parameters")
    return result.record.nuisances


def _state(result: Estimate, name: str) -> str:
    """A nuisance's pull and constraint; without a prior, its value and error."""
    if constraint := result.constraints[name]:
        return f"pull {result.pulls[name]:+z.2f} ± {constraint:.2f}"
    error = float(result.nuisance_errors[name])
    return f"free: {rounded(float(result.nuisances[name]), error)} ± {rounded(error, error)}"


def _rows(ax: Axes | None, names: Sequence[str] | np.ndarray, count: int, chosen: str) -> Axes:
    """Axes with a row for each of `names`, which were `chosen` out of `count`."""
    ax = given_or_new(ax, (7.4, 1.4 + ROW_HEIGHT * len(names)))
    ax.set_yticks(np.arange(len(names)), [short(name) for name in names], fontsize="small")
    ax.set_ylim(len(names) - 0.4, -0.6)
    if len(names) < count:
        ax.set_title(f"the {len(names)} of {count} nuisances {chosen}", fontsize="medium")
    return ax
