"""Correlations and residuals of a result."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxunfold.errors import InputError
from jaxunfold.plot.bins import BinAxis
from jaxunfold.plot.common import caveats, colour_map, given_or_new, require_single, sigma_bands
from jaxunfold.results.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def correlations(result: Estimate, *, ax: Axes | None = None) -> Axes:
    """The correlation matrix."""
    require_single(result)
    if result.is_strict:
        raise InputError("strict bounds have no covariance, so no correlations")
    cells = result.correlation
    axis = BinAxis.of(result.bins, len(result.values))
    ax = given_or_new(ax, (5.8, 4.8))
    colour_map(ax, axis.edges, axis.edges, cells, "correlation", cmap="RdBu_r", limits=(-1, 1))
    axis.apply(ax)
    axis.apply(ax, "y")
    caveats(ax, result)
    return ax


def residuals(result: Estimate, *, ax: Axes | None = None) -> Axes:
    """The counts minus the refolded result, in standard deviations of each reco bin."""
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
