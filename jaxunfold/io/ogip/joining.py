"""Responses on other true bins: common ones for several runs, or those of another energy scale."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csc_array

from jaxunfold._core import Float

# Edges closer than this share of the narrowest bin there count as one. However many grids are joined, the
# common one then has at most four times as many bins as the finest.
_CLOSEST = 0.25


def common_edges(grids: Sequence[Float[np.ndarray, " _"]]) -> Float[np.ndarray, " edge"]:
    """The edges of the finest grid, and those of the others that make no sliver."""
    edges, *others = sorted(grids, key=lambda grid: float(np.median(np.diff(grid) / grid[1:])))
    for grid in others:
        above = np.searchsorted(edges, grid).clip(1, len(edges) - 1)
        distance = np.minimum(np.abs(grid - edges[above - 1]), np.abs(grid - edges[above]))
        narrowest = np.min([_width_at(other, grid) for other in grids], axis=0)
        edges = np.union1d(edges, grid[distance > _CLOSEST * narrowest])
    # The outermost edges move out to any that were dropped beside them.
    return np.concatenate([[min(grid[0] for grid in grids)], edges[1:-1], [max(grid[-1] for grid in grids)]])


def _width_at(grid: Float[np.ndarray, " edge"], points: Float[np.ndarray, " point"]) -> Float[np.ndarray, " point"]:
    """The width of the bin that holds each point, or of the narrower neighbour on an edge; infinite outside."""
    widths = np.pad(np.diff(grid), 1, constant_values=np.inf)
    return np.minimum(*(widths[np.searchsorted(grid, points, side)] for side in ("left", "right")))


def shares(own: Float[np.ndarray, " own_edge"], common: Float[np.ndarray, " edge"]) -> csc_array:
    """The share [own, common] of each common bin's photons that lies in each own bin.

    It is 0 or 1 unless an own edge was dropped. There the photons are taken to follow E^-2, as the typical source's.
    """
    cuts = np.union1d(own, common)
    photons = np.diff(cuts) / (cuts[1:] + cuts[:-1]) ** 2
    rows = np.searchsorted(own, cuts[:-1], "right") - 1
    columns = np.searchsorted(common, cuts[:-1], "right") - 1
    share = photons / np.bincount(columns, photons)[columns]
    inside = (rows >= 0) & (rows < len(own) - 1)
    shape = len(own) - 1, len(common) - 1
    return csc_array((share[inside], (rows[inside], columns[inside])), shape=shape)


def rescaled(matrix: csc_array, edges: Float[np.ndarray, " edge"], factor: float) -> csc_array:
    """The response of an instrument that takes each photon for one of `factor` times its energy."""
    seen = factor * edges
    # Photons from beyond the true range now reach it. They follow the outermost bin, as they would for E^-2.
    cuts = np.concatenate([edges[:1][edges[:1] < seen[0]], seen, edges[-1:][edges[-1:] > seen[-1]]])
    photons = np.diff(cuts) / (cuts[1:] + cuts[:-1]) ** 2
    own = np.searchsorted(seen, cuts[:-1], "right").clip(1, len(seen) - 1) - 1
    growth = photons / photons[np.searchsorted(cuts, seen[own])]
    return matrix @ (shares(edges, cuts) @ csc_array((growth, (np.arange(len(own)), own))))
