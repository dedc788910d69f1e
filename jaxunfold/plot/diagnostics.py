"""Correlations, residuals, nuisances, sources of uncertainty and coverage."""

from typing import Any

import numpy as np

from jaxunfold.errors import InputError
from jaxunfold.plot.common import (
    GUIDE,
    Axes,
    BinAxis,
    colour_map,
    given_or_new,
    legend,
    literal,
    require_single,
    scale_for,
)
from jaxunfold.results.estimate import ONE_SIGMA, Estimate, variances
from jaxunfold.results.refolding import count_covariance

_DOTS: dict[str, Any] = {"marker": "o", "markersize": 3.5, "linewidth": 0.8}


def correlations(result: Estimate, *, ax: Axes | None = None) -> Axes:
    """The correlation matrix."""
    require_single(result)
    cells, axis = result.correlation, BinAxis.of(result.bins, len(result.values))
    ax = given_or_new(ax, (5.8, 4.8))
    colour_map(ax, axis.edges, axis.edges, cells, "correlation", cmap="RdBu_r", vmin=-1, vmax=1)
    axis.apply(ax)
    axis.apply(ax, "y")
    return ax


def residuals(result: Any, *, ax: Axes | None = None) -> Axes:
    """The counts minus the refolded result, in standard deviations of each reco bin."""
    require_single(result)
    if not hasattr(result, "expected"):
        raise InputError("residuals need a result that holds its counts: plot it before scaling or rebinning")
    counts, expected = np.asarray(result.counts), np.asarray(result.expected)
    covariance = count_covariance(result)
    spread = np.sqrt(covariance if covariance.ndim == 1 else variances(covariance))
    deviations = (counts - expected) / np.where(spread > 0, spread, np.inf)
    response = result.response if hasattr(result, "response") else result.model.response
    ax, axis = given_or_new(ax, (6.4, 3.2)), BinAxis.of(response.reco_bins, len(counts), "reco")
    _sigma_bands(ax.axhspan)
    ax.stairs(deviations, axis.edges, fill=True, zorder=2)
    ax.axhline(0, **GUIDE)
    axis.apply(ax)
    reach = max(3.0, 1.1 * np.nan_to_num(abs(deviations)).max())
    ax.set(ylim=(-reach, reach), ylabel="(counts - refolded) / error")
    return ax


def pulls(fit: Any, *, ax: Axes | None = None) -> Axes:
    """How far each nuisance moved and how well it is constrained, in units of its prior's width."""
    require_single(fit)
    names = list(getattr(fit, "pulls", ()))
    if not names:
        raise InputError("this result has no nuisance parameters")
    ax, rows = given_or_new(ax, (6.0, 1.2 + 0.35 * len(names))), np.arange(len(names))
    shifts, widths = (np.array([each[name] for name in names]) for each in (fit.pulls, fit.constraints))
    _sigma_bands(ax.axvspan)
    ax.axvline(0, **GUIDE)
    ax.errorbar(shifts, rows, xerr=widths, fmt="o", color="0.1", markersize=4, capsize=3)
    ax.set_yticks(rows, [literal(name) for name in names])
    reach = max(2.5, 1.1 * np.nan_to_num(abs(shifts) + widths, posinf=0).max())
    ax.set(xlim=(-reach, reach), ylim=(len(names) - 0.4, -0.6), xlabel="(fitted - nominal) / prior width")
    return ax


def breakdown(result: Estimate, *, ax: Axes | None = None) -> Axes:
    """The relative error of each bin, in total and by source."""
    require_single(result)
    ax, axis = given_or_new(ax, (7.4, 4.4)), BinAxis.of(result.bins, len(result.values))
    size = np.where((result.values != 0) & np.isfinite(result.errors), abs(result.values), np.nan)
    total = 100 * result.errors / size
    ax.stairs(total, axis.edges, baseline=None, color="0.1", linewidth=2, label="total")
    sources = {name: part for name, part in result.breakdown().items() if name != "total"}
    for k, (name, covariance) in enumerate(sources.items()):
        share = 100 * np.sqrt(np.maximum(variances(covariance), 0)) / size
        line = ("-", "--", ":")[k // 10 % 3]
        ax.stairs(share, axis.edges, baseline=None, color=f"C{k}", linestyle=line, lw=1.3, label=literal(name))
    axis.apply(ax)
    ax.set(yscale=scale_for(total, 1.0), ylabel="relative error (%)")
    if ax.get_yscale() == "log":
        ax.set_ylim(np.nanmin(total[total > 0]) / 20, min(np.nanmax(total) * 1.5, max(1e3, np.nanmin(total) * 30)))
    legend(ax, loc="upper left", bbox_to_anchor=(1.01, 1))
    return ax


def coverage(study: Any, level: float = ONE_SIGMA, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """How often each bin's interval held the truth. The band is the scatter of exact intervals."""
    ax, axis = given_or_new(ax, (6.4, 3.6)), BinAxis.of(study.bins, len(study.truth))
    if not ax.has_data():
        scatter = np.sqrt(level * (1 - level) / max(len(study.converged) - study.failures, 1))
        ax.axhspan(level - 2 * scatter, level + 2 * scatter, color="0.9", zorder=0)
        ax.axhline(level, **GUIDE)
    failed = f"({study.failures} toys failed)" if study.failures else ""
    name = " ".join(filter(None, [label, failed]))
    ax.plot(axis.centers, study.coverage_at(level), label=literal(name), **_DOTS)
    axis.apply(ax)
    ax.set(ylim=(-0.02, 1.02), ylabel=f"coverage of the {level:.0%} interval")
    legend(ax, ncols=3)
    return ax


def bias(study: Any, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Each bin's bias over the toys, in units of its mean error."""
    ax, axis = given_or_new(ax, (6.4, 3.6)), BinAxis.of(study.bins, len(study.truth))
    if not ax.has_data():
        _sigma_bands(ax.axhspan)
        ax.axhline(0, **GUIDE)
    ax.plot(axis.centers, study.bias_in_errors, label=literal(label or ""), **_DOTS)
    axis.apply(ax)
    ax.set_ylabel("bias / error")
    legend(ax, ncols=3)
    return ax


def purity(quality: Any, bins: Any, *, ax: Axes | None = None) -> Axes:
    """The purity and stability in a validation's `quality`, over the true `bins`."""
    ax, axis = given_or_new(ax, (6.4, 3.6)), BinAxis.of(bins, len(quality.purity))
    for name, line in (("purity", "-"), ("stability", "--")):
        ax.stairs(getattr(quality, name), axis.edges, baseline=None, linestyle=line, linewidth=1.5, label=name)
    axis.apply(ax)
    ax.set(ylim=(-0.02, 1.02), ylabel="share of events")
    legend(ax)
    return ax


def _sigma_bands(span: Any) -> None:
    for width, shade in ((2, "0.94"), (1, "0.86")):
        span(-width, width, color=shade, linewidth=0, zorder=0)
