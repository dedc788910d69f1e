"""Grids whose sparse cells are merged with their neighbours."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Int, as_floats, xp
from jaxunfold.detector.binning.base import Binning
from jaxunfold.detector.binning.grid import BinsLike, Grid, as_grid
from jaxunfold.detector.columns import Columns, Events, Units

# Merging visits each cell in Python, and so many take seconds.
MAX_MERGED_CELLS = 1_000_000


class MergedGrid(Binning):
    """A grid whose cells are merged into fewer bins.

    `MergedGrid.fit` finds the groups from events; call the class itself to choose them yourself. It is a `Binning`
    without edges.

    Args:
        grid: a `Grid`, or the edges of each axis.
        groups: a number for each cell. Cells of the same number make one bin, and the bins are numbered from 0 in the
            order of those numbers.

    Examples:
        >>> merged = ju.MergedGrid([0, 1, 2, 3], groups=[0, 1, 1])
        >>> print(merged.count([0.5, 1.5, 2.5]).counts)
        [1. 2.]
    """

    grid: Grid
    groups: Int[Array, " cell"]
    first_cells: Int[Array, " bin"]

    def __init__(self, grid: BinsLike, groups: ArrayLike):
        self.grid = as_grid("grid", grid)
        numbers = as_floats("groups", as_floats("groups", groups).ravel(), (self.grid.size,), nonnegative=True)
        _, self.first_cells, self.groups = np.unique(numbers, return_index=True, return_inverse=True)

    @classmethod
    def fit(
        cls,
        features: Events,
        bins: BinsLike,
        weights: ArrayLike | None = None,
        min_events: float = 20,
    ) -> MergedGrid:
        r"""Merges the sparse cells of a grid with their neighbours, until each bin holds enough events.

        An empty cell joins the nearest filled one. Events with weights w count by their effective number:

        $$
        \frac{\left(\sum w\right)^2}{\sum w^2}
        $$

        Args:
            features: the simulated events that were detected, with a column for each axis of `bins`.
            bins: a `Grid`, or the edges of each axis.
            weights: the events' weights.
            min_events: the least effective number of events in a bin.

        Examples:
            >>> merged = ju.MergedGrid.fit([0.2, 0.5, 0.8, 1.5, 1.6, 2.5], [0, 1, 2, 3], min_events=3)
            >>> print(merged.size, merged.groups)
            2 [0 1 1]
        """
        from scipy.ndimage import distance_transform_edt

        grid = as_grid("bins", bins)
        if grid.size > MAX_MERGED_CELLS:
            raise InputError(f"a grid of {grid.shape} cells is past the limit of {MAX_MERGED_CELLS:,} for merging")
        cells = grid.count(features, weights)
        sums = cells.values()
        squares = cells.variances()
        filled = squares > 0
        if not filled.any():
            raise InputError("no event lies inside the bins: are they in the events' units?")
        # An empty cell joins the nearest filled one; chains of empty cells would join distant ones.
        nearest = distance_transform_edt(~filled.reshape(grid.shape), return_distances=False, return_indices=True)
        owner = (np.cumsum(filled) - 1)[np.ravel_multi_index(tuple(nearest), grid.shape)]
        pairs = set()
        for axis in range(grid.ndim):
            along = np.moveaxis(owner, axis, 0)
            border = along[:-1] != along[1:]
            pairs |= set(zip(along[:-1][border].tolist(), along[1:][border].tolist(), strict=True))
        groups = merge_sparse(np.array([sums[filled]]), np.array([squares[filled]]), pairs, min_events)
        return cls(grid, groups[owner])

    @property
    def size(self) -> int:
        return self.first_cells.shape[-1]

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.grid.labels

    @property
    def ndim(self) -> int:
        return self.grid.ndim

    @property
    def axis_units(self) -> Units:
        return self.grid.units

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        cell = self.grid.locate(columns)
        return xp.where(cell < 0, -1, xp.take(self.groups, cell))


def merge_sparse(
    sums: Float[np.ndarray, "sample cell"],
    squares: Float[np.ndarray, "sample cell"],
    pairs: Iterable[tuple[int, int]],
    min_events: float,
) -> Int[np.ndarray, " cell"]:
    """A bin number for each cell, joining the neighbours in `pairs` until every bin is full enough.

    `sums` and `squares` are those of the weights. A bin must be full in every sample.
    """
    least = float(as_floats("min_events", min_events, (), positive=True)) * (1 - 1e-12)
    moments = np.stack([sums.T, squares.T], axis=-1).tolist()
    neighbours: list[set[int]] = [set() for _ in moments]
    for a, b in pairs:
        neighbours[a].add(b)
        neighbours[b].add(a)

    def joined(a: int, b: int) -> list[list[float]]:
        return [[x[0] + y[0], x[1] + y[1]] for x, y in zip(moments[a], moments[b], strict=True)]

    def effective(samples: list[list[float]]) -> float:
        return min(total**2 / square if total > 0 else 0.0 for total, square in samples)

    def preference(cell: int, other: int) -> tuple[bool, float, int]:
        # The emptiest neighbour, unless one heavy event outweighs it so that it would not help.
        together = effective(joined(cell, other))
        helps = together >= events[cell] + 0.5
        return (not helps, events[other] if helps else -together, other)

    events = list(map(effective, moments))
    queue = sorted((count, cell) for cell, count in enumerate(events) if count < least)
    merges = []
    while queue:
        count, cell = heapq.heappop(queue)
        if count != events[cell]:
            continue
        if not neighbours[cell]:
            raise InputError(f"there are {count:.3g} effective events in all, fewer than min_events={min_events}")
        into = min(preference(cell, other) for other in neighbours[cell])[-1]
        moments[into] = joined(cell, into)
        events[into] = effective(moments[into])
        events[cell] = -1.0
        for other in neighbours[cell]:
            neighbours[other].discard(cell)
            if other != into:
                neighbours[other].add(into)
                neighbours[into].add(other)
        merges.append((cell, into))
        if events[into] < least:
            heapq.heappush(queue, (events[into], into))
    groups = np.arange(len(events))
    for cell, into in reversed(merges):
        groups[cell] = groups[into]
    return np.unique(groups, return_inverse=True)[1]
