"""Posterior draws."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxunfold._core.display import bin_label
from jaxunfold.errors import InputError
from jaxunfold.plot.common import literal, new_axes

_MOST_PANELS = 20


def trace(posterior: Any, which: Sequence[int | str] | None = None, *, ax: Any = None) -> np.ndarray:
    """Each chain's draws in order, a panel for each of `which`: bin numbers and names of nuisances.

    The default is a few bins across the range, and the first nuisances. `ax` holds an axes for each.
    """
    chosen = _chosen(posterior, which)
    if ax is None:
        ax = new_axes(len(chosen), size=(7.0, 0.6 + 1.15 * len(chosen)), sharex=True)
    axes = _shaped(ax, (len(chosen),))
    for panel, (name, draws) in zip(axes, chosen, strict=True):
        panel.plot(draws.T, linewidth=0.4, alpha=0.7, rasterized=True)
        panel.set_title(name, loc="left", fontsize="small", pad=3)
        panel.margins(x=0)
    axes[-1].set_xlabel("draw")
    return axes


def corner(posterior: Any, which: Sequence[int | str] | None = None, *, ax: Any = None) -> np.ndarray:
    """Histograms of `which` (as for `trace`), and for each pair the regions of 68% and 95% of the draws."""
    chosen = [(textwrap.fill(name, 20), draws) for name, draws in _chosen(posterior, which)]
    n = len(chosen)
    if ax is None:
        ax = new_axes(n, n, size=(1.0 + 1.45 * n,) * 2)
    axes = _shaped(ax, (n, n))
    edges = [np.histogram_bin_edges(draws, 30, tuple(np.quantile(draws, [5e-4, 1 - 5e-4]))) for _, draws in chosen]
    for (row, column), panel in np.ndenumerate(axes):
        (x_name, x), (y_name, y) = chosen[column], chosen[row]
        if column > row:
            panel.set_axis_off()
            continue
        if column == row:
            panel.stairs(*np.histogram(x, edges[row]), color="C0", fill=True, alpha=0.6)
            panel.set_yticks([])
        else:
            _regions(panel, x.ravel(), y.ravel(), edges[column], edges[row])
        panel.set_xlim(edges[column][[0, -1]])
        panel.locator_params(axis="x" if column == row else "both", nbins=3)
        panel.tick_params(labelbottom=row == n - 1, labelleft=column == 0, labelsize="x-small")
        panel.set_xlabel(x_name if row == n - 1 else "", fontsize="small")
        panel.set_ylabel(y_name if column == 0 < row else "", fontsize="small")
    return axes


def _regions(ax: Any, x: np.ndarray, y: np.ndarray, x_edges: np.ndarray, y_edges: np.ndarray) -> None:
    from scipy.ndimage import gaussian_filter

    cells = gaussian_filter(np.histogram2d(y, x, [y_edges, x_edges])[0], 0.8)
    ordered = np.sort(cells, axis=None)
    levels = ordered[np.searchsorted(np.cumsum(ordered), np.array([0.05, 0.3173]) * ordered.sum())]
    centers = [(edges[1:] + edges[:-1]) / 2 for edges in (x_edges, y_edges)]
    ax.contourf(*centers, cells, np.unique([*levels, 2 * ordered[-1]]), colors=["#b5d3ea", "#3f88bf"])
    ax.set_ylim(y_edges[[0, -1]])


def _chosen(posterior: Any, which: Sequence[int | str] | None) -> list[tuple[str, np.ndarray]]:
    if getattr(posterior, "draws", None) is None:
        raise InputError("this result has no draws: pass what jaxunfold.sample returns")
    draws, nuisances = np.asarray(posterior.draws), getattr(posterior, "nuisance_draws", {})
    size = draws.shape[-1]
    if which is None:
        which = [*np.unique(np.linspace(0, size - 1, 4).astype(int)).tolist(), *list(nuisances)[:3]]
    if not 0 < len(which) <= _MOST_PANELS:
        raise InputError(f"which must name 1 to {_MOST_PANELS} bins or nuisances, but names {len(which)}")
    chosen = []
    for each in which:
        if each in nuisances:
            # A sampled strength spans decades.
            strength = each not in getattr(posterior, "nuisances", nuisances)
            name, values = (f"log10 {each}", np.log10(nuisances[each])) if strength else (each, nuisances[each])
            chosen.append((literal(name), np.asarray(values)))
        elif not isinstance(each, str) and each in range(-size, size):
            chosen.append((literal(f"bin {bin_label(posterior.bins, each % size)}"), draws[..., each]))
        else:
            raise InputError(f"{each!r} is neither one of the {size} bins nor a nuisance in {list(nuisances)}")
    return chosen


def _shaped(ax: Any, shape: tuple[int, ...]) -> np.ndarray:
    if np.size(ax) != np.prod(shape):
        raise InputError(f"ax must be an array of axes of shape {shape}, but holds {np.size(ax)}")
    return np.reshape(ax, shape)
