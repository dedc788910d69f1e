"""Grids whose sparse cells are merged with their neighbours."""

import heapq
from collections.abc import Iterable, Sequence

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, namespace
from jaxunfold.detector.binning import Binning, Grid, as_binning
from jaxunfold.errors import InputError

MAX_MERGED_CELLS = 1_000_000


class MergedGrid(Binning):
    """A `grid` whose cell k belongs to bin `groups[k]`. Build one with `MergedGrid.fit`."""

    grid: Grid
    groups: Array
    first_cells: Array

    def __init__(self, grid: Grid | ArrayLike, groups: ArrayLike):
        self.grid = _as_grid(grid)
        numbers = as_floats("groups", np.ravel(groups), (self.grid.size,), nonnegative=True)
        _, self.first_cells, self.groups = np.unique(numbers, return_index=True, return_inverse=True)

    @classmethod
    def fit(
        cls,
        features: ArrayLike,
        bins: Grid | ArrayLike,
        weights: ArrayLike | None = None,
        min_events: float = 20,
    ) -> "MergedGrid":
        """Merges touching cells of `bins` until each bin holds `min_events` effective events."""
        from scipy.ndimage import distance_transform_edt

        grid = _as_grid(bins)
        if grid.size > MAX_MERGED_CELLS:
            raise InputError(f"a grid of {grid.shape} cells is past the limit of {MAX_MERGED_CELLS:,} for merging")
        sums = grid.count(features, weights)
        squares = sums if weights is None else sums.variance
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

    def columns(self, name: str, x: ArrayLike, detected: Array | None = None) -> list[Array]:
        return self.grid.columns(name, x, detected)

    def locate(self, columns: Sequence[Array]) -> Array:
        cell = self.grid.locate(columns)
        xp = namespace(cell, self.groups)
        return xp.where(cell < 0, -1, xp.take(self.groups, cell))


def _as_grid(bins: Grid | ArrayLike) -> Grid:
    grid = as_binning("bins", bins)
    if not isinstance(grid, Grid):
        raise InputError(f"bins must be a Grid, or the edges of each axis, not a {type(grid).__name__}")
    return grid


def merge_sparse(
    sums: np.ndarray, squares: np.ndarray, pairs: Iterable[tuple[int, int]], min_events: float
) -> np.ndarray:
    """A bin number for each cell, joining the neighbours in `pairs` until every bin is full enough.

    `sums` and `squares` of the weights are [sample, cell]; a bin must be full in every sample.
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
        events[into], events[cell] = effective(moments[into]), -1.0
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
