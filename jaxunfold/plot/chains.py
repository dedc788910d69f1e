"""Posterior draws."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from jaxunfold._core import ArrayLike, Float, InputError, Shaped, bin_label
from jaxunfold.plot.common import literal, new_axes, panels
from jaxunfold.results import ONE_SIGMA, Estimate

# More do not fit on a page.
MOST_PANELS = 20


def trace(
    posterior: Estimate, which: Sequence[int | str] | None = None, *, ax: ArrayLike | None = None
) -> Shaped[np.ndarray, " panel"]:
    """Draw each chain's draws in order, with a panel for each chosen bin or nuisance.

    Chains that have mixed lie on top of each other, and do not drift.

    Args:
        posterior: what `sample` returned.
        which: up to 20 numbers of bins and names of nuisances. By default there are four bins across the range, and
            the first three nuisances.
        ax: an array with the axes of each panel.

    Returns:
        An array of the panels' axes.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> ju.plot.trace(ju.sample(ju.Model(response), [150, 150])).shape
        (2,)
    """
    chosen = _chosen(posterior, which)
    n = len(chosen)
    axes = panels(new_axes(n, 1, (7.0, 0.6 + 1.15 * n), sharex=True) if ax is None else ax, (n,))
    for panel, (name, draws) in zip(axes, chosen, strict=True):
        panel.plot(draws.T, linewidth=0.4, alpha=0.7, rasterized=True)
        panel.set_title(name, loc="left", fontsize="small", pad=3)
        panel.margins(x=0)
    axes[-1].set_xlabel("draw")
    return axes


def corner(
    posterior: Estimate, which: Sequence[int | str] | None = None, *, ax: ArrayLike | None = None
) -> Shaped[np.ndarray, "panel panel"]:
    """Draw histograms of a posterior's bins or nuisances, and for each pair the regions of 68% and 95% of the draws.

    Args:
        posterior: what `sample` returned.
        which: as for `trace`.
        ax: a square array of axes, with a row and a column for each of `which`.

    Returns:
        That array of axes.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> ju.plot.corner(ju.sample(ju.Model(response), [150, 150])).shape
        (2, 2)
    """
    chosen = [(textwrap.fill(name, 20), draws) for name, draws in _chosen(posterior, which)]
    n = len(chosen)
    side = 1.0 + 1.45 * n
    axes = panels(new_axes(n, n, (side, side)) if ax is None else ax, (n, n))
    edges = [np.histogram_bin_edges(draws, 30, tuple(np.quantile(draws, [5e-4, 1 - 5e-4]))) for _, draws in chosen]
    for (row, column), panel in np.ndenumerate(axes):
        x_name, x = chosen[column]
        y_name, y = chosen[row]
        if column > row:
            panel.set_axis_off()
            continue
        if column == row:
            panel.stairs(*np.histogram(x, edges[row]), color="C0", fill=True, alpha=0.6)
            panel.set_yticks([])
        else:
            _regions(panel, *np.histogram2d(y.ravel(), x.ravel(), [edges[row], edges[column]]))
        panel.set_xlim(edges[column][[0, -1]])
        panel.locator_params(axis="x" if column == row else "both", nbins=3)
        panel.tick_params(labelbottom=row == n - 1, labelleft=column == 0, labelsize="x-small")
        panel.set_xlabel(x_name if row == n - 1 else "", fontsize="small")
        panel.set_ylabel(y_name if column == 0 < row else "", fontsize="small")
    return axes


def _regions(
    ax: Axes, counts: Float[np.ndarray, "y x"], y_edges: Float[np.ndarray, " edge"], x_edges: Float[np.ndarray, " edge"]
) -> None:
    """Shade the fullest cells of a smoothed histogram that hold 68% and 95% of its counts."""
    from scipy.ndimage import gaussian_filter

    cells = gaussian_filter(counts, 0.8)
    ordered = np.sort(cells, axis=None)
    levels = ordered[np.searchsorted(np.cumsum(ordered), np.array([0.05, 1 - ONE_SIGMA]) * ordered.sum())]
    centers = [(edges[1:] + edges[:-1]) / 2 for edges in (x_edges, y_edges)]
    ax.contourf(*centers, cells, np.unique([*levels, 2 * ordered[-1]]), colors=["#b5d3ea", "#3f88bf"])
    ax.set_ylim(y_edges[0], y_edges[-1])


def _chosen(
    posterior: Estimate, which: Sequence[int | str] | None
) -> list[tuple[str, Float[np.ndarray, "chain draw"]]]:
    if posterior.draws is None:
        raise InputError("this result has no draws: pass what jaxunfold.sample returns")
    others = posterior.nuisance_draws
    size = posterior.draws.shape[-1]
    if which is None:
        which = [*np.unique(np.linspace(0, size - 1, 4).astype(int)).tolist(), *list(others)[:3]]
    if not 0 < len(which) <= MOST_PANELS:
        raise InputError(f"which must name 1 to {MOST_PANELS} bins or nuisances, but names {len(which)}")
    chosen = []
    for each in which:
        if each in others:
            name, draws = str(each), others[str(each)]
            if name not in posterior.nuisances:  # a sampled strength, which spans decades
                name, draws = f"log10 {name}", np.log10(draws)
        elif each in range(-size, size):
            name, draws = f"bin {bin_label(posterior.bins, int(each) % size)}", posterior.draws[..., int(each)]
        else:
            raise InputError(f"{each!r} is neither one of the {size} bins nor a nuisance in {list(others)}")
        chosen.append((literal(name), np.asarray(draws)))
    return chosen
