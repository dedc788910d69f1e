"""What toys and validations find."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from jaxunfold.detector import Binning
from jaxunfold.plot.bins import BinAxis
from jaxunfold.plot.common import GUIDE, Style, given_or_new, legend, literal, sigma_bands
from jaxunfold.results import ONE_SIGMA

if TYPE_CHECKING:
    from jaxunfold.validation.quality import Quality
    from jaxunfold.validation.study import Study

DOTS = Style(marker="o", markersize=3.5, linewidth=0.8)
WIDE = (6.4, 3.6)


def coverage(study: Study, level: float = ONE_SIGMA, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Draw how often each bin's interval held the truth in a toy study.

    The band shows how far the coverage of exact intervals scatters in so many toys: two standard deviations each way.

    Args:
        study: what `toys` returned.
        level: of the intervals; by default 68%. Any other must be among the `levels` that `toys` was given.
        ax: the axes to draw on. Give the same to compare several studies.
        label: for the legend, which also says how many toys failed.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> ax = ju.plot.coverage(ju.toys(ju.Model(response), [100, 200], n=100))
    """
    axis = BinAxis.of(study.bins, len(study.truth))
    ax = given_or_new(ax, WIDE)
    if not ax.has_data():
        scatter = np.sqrt(level * (1 - level) / max(len(study.converged) - study.failures, 1))
        ax.axhspan(level - 2 * scatter, level + 2 * scatter, color="0.9", zorder=0)
        ax.axhline(level, **GUIDE)
    axis.apply(ax)
    failed = f"({study.failures} toys failed)" if study.failures else ""
    ax.plot(axis.centers, study.coverage_at(level), label=literal(" ".join(filter(None, [label, failed]))), **DOTS)
    ax.set(ylim=(-0.02, 1.02), ylabel=f"coverage of the {level:.0%} interval")
    legend(ax, ncols=3)
    return ax


def bias(study: Study, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Draw each bin's bias in a toy study, in units of its mean error.

    Args:
        study: what `toys` returned.
        ax: the axes to draw on. Give the same to compare several studies.
        label: for the legend.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> ax = ju.plot.bias(ju.toys(ju.Model(response), [100, 200], n=100))
    """
    axis = BinAxis.of(study.bins, len(study.truth))
    ax = given_or_new(ax, WIDE)
    if not ax.has_data():
        sigma_bands(ax, "y")
    axis.apply(ax)
    ax.plot(axis.centers, study.bias_in_errors, label=literal(label or ""), **DOTS)
    ax.set_ylabel("bias / error")
    legend(ax, ncols=3)
    return ax


def purity(quality: Quality, bins: Binning | None, *, ax: Axes | None = None) -> Axes:
    """Draw the purity and the stability of each true bin.

    The stability is the share of a true bin's detected events that land in the reco bins which stand for it. The purity
    is the share of the events in those reco bins that come from it.

    Args:
        quality: the `quality` of what `validate` returned.
        bins: the true bins, or None to number them.
        ax: the axes to draw on.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> validation = ju.validate(ju.Model(response), [150, 150], n=100)
        >>> ax = ju.plot.purity(validation.quality, response.true_bins)
    """
    axis = BinAxis.of(bins, len(quality.purity))
    ax = given_or_new(ax, WIDE)
    for name, shares, line in (("purity", quality.purity, "-"), ("stability", quality.stability, "--")):
        ax.stairs(shares, axis.edges, baseline=None, linestyle=line, linewidth=1.5, label=name)
    axis.apply(ax)
    ax.set(ylim=(-0.02, 1.02), ylabel="share of events")
    legend(ax)
    return ax
