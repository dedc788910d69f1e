"""Slices of what lies outside the true range, by the distance from it."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Boxes
from jaxunfold.detector.binning.edges import finite_edges, scaled, unscaled
from jaxunfold.detector.columns import Columns
from jaxunfold.detector.fine import LEAST_EVENTS, MAX_FINE_CELLS
from jaxunfold.detector.outside import Shells
from jaxunfold.detector.tally import Tally

# Each is twice as thick as the one before, so the last starts 127 fine bins away, where little smears in from.
SHELLS_PER_SIDE = 8


class Surroundings:
    """A chain of shells in front of each bin that borders a side. The first is 1 / `ways` as thick as that bin.

    Shell d of chain c has the number `c * SHELLS_PER_SIDE + d`. Distances are in ln x along logarithmic axes.
    """

    def __init__(self, bins: Boxes, ways: int):
        self.bins = bins
        self._side, self._border = np.nonzero(bins.depths == 0)
        self._keys = self._side * bins.size + self._border
        self._axis, upper = np.divmod(self._side, 2)
        self._logarithmic = np.asarray(bins.logarithmic)[self._border, self._axis]
        low = scaled(bins.along_axes(lambda e: finite_edges(e)[:-1])[self._border, self._axis], self._logarithmic)
        high = scaled(bins.along_axes(lambda e: finite_edges(e)[1:])[self._border, self._axis], self._logarithmic)
        self._edge = np.where(upper, high, low)
        self._step = np.where(upper, high - low, low - high) / ways

    @property
    def size(self) -> int:
        return len(self._side) * SHELLS_PER_SIDE

    @property
    def sides(self) -> Int[np.ndarray, " shell"]:
        return np.repeat(self._side, SHELLS_PER_SIDE)

    def fits(self, reco: int) -> bool:
        """Whether these shells take no more memory than fine bins may, with so many reco bins."""
        return self.size * reco <= MAX_FINE_CELLS

    @functools.cached_property
    def centres(self) -> Float[np.ndarray, "shell axis"]:
        centres = np.repeat(np.asarray(self.bins.midpoints)[self._border], SHELLS_PER_SIDE, axis=0)
        along = self._at(1.5 * 2.0 ** np.arange(SHELLS_PER_SIDE) - 1).ravel()
        centres[np.arange(self.size), np.repeat(self._axis, SHELLS_PER_SIDE)] = along
        return centres

    def cuts(self, side: int) -> Float[np.ndarray, " cut"]:
        """The coordinates at which the shells of a side's first chain meet."""
        return self._at(2.0 ** np.arange(1, SHELLS_PER_SIDE) - 1)[np.searchsorted(self._side, side)]

    def middle_of(self, sides: Int[np.ndarray, " side"]) -> Int[np.ndarray, " side"]:
        """The first shell of each side's middle chain."""
        return (np.searchsorted(self._side, sides) + np.searchsorted(self._side, sides + 1) - 1) // 2 * SHELLS_PER_SIDE

    def locate(self, columns: Columns) -> Int[np.ndarray, " event"]:
        """The shell of each event. All must lie outside the bins."""
        border, side = self.bins.nearest(columns)
        chain = np.searchsorted(self._keys, side * self.bins.size + border)
        x = np.stack(columns)[self._axis[chain], np.arange(len(chain))]
        with np.errstate(over="ignore"):
            steps = (scaled(x, self._logarithmic[chain]) - self._edge[chain]) / self._step[chain]
        return chain * SHELLS_PER_SIDE + np.log2(np.clip(steps + 1, 1, 2 ** (SHELLS_PER_SIDE - 1))).astype(np.intp)

    def _at(self, steps: np.ndarray) -> Float[np.ndarray, "chain step"]:
        with np.errstate(over="ignore"):
            places = self._edge[:, None] + self._step[:, None] * steps
        return np.nan_to_num(unscaled(places, self._logarithmic[:, None]))


def gather_shells(
    events: Tally,
    shell: Int[np.ndarray, " column"],
    row: Int[np.ndarray, " column"],
    positions: Float[Array, "column axis"],
) -> Shells | None:
    """The columns of `events`, joined by their `row` of `Outside` and their `shell` of some `Surroundings`.

    Empty ones are dropped, and thin ones join their neighbours. Each lies where its heaviest column does.
    """
    totals = events.totals()
    sums = np.asarray(totals.sums)
    squares = np.zeros(len(sums)) if totals.squares is None else np.asarray(totals.squares)
    order = np.lexsort((shell, row))
    order = order[(sums[order] != 0) | (squares[order] > 0)]
    if len(order) == 0:
        return None
    starts = np.flatnonzero(np.diff(row[order], prepend=-1) | np.diff(shell[order], prepend=-1))
    cells = (np.add.reduceat(part[order], starts) for part in (sums, squares))
    joined = _joined(row[order][starts], shell[order][starts] // SHELLS_PER_SIDE, *cells)
    groups = np.full(len(sums), -1)
    groups[order] = np.repeat(joined, np.diff(starts, append=len(order)))
    count = int(joined[-1]) + 1
    by_weight = order[np.lexsort((-sums[order], groups[order]))]
    heaviest = by_weight[np.searchsorted(groups[by_weight], np.arange(count))]
    merged = events.merged(groups, count)
    counts = np.maximum(dense(merged.sums).T, 0.0)
    variance = np.zeros_like(counts) if merged.squares is None else dense(merged.squares).T
    return Shells(counts, variance, positions[heaviest], row[heaviest], np.zeros(count, int))


def _joined(rows: np.ndarray, chains: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> Int[np.ndarray, " shell"]:
    """Rising group numbers, for shells in order. A group takes in shells until it has enough events.

    What is left at the end of a chain joins its last group. A chain too thin for any passes its events on to the next.
    """
    groups = np.zeros(len(rows), int)
    count = start = 0
    for k in range(len(rows)):
        total = sums[start : k + 1].sum()
        ends_row = k + 1 == len(rows) or rows[k + 1] != rows[k]
        ends_chain = ends_row or chains[k + 1] != chains[k]
        enough = total > 0 and total**2 >= LEAST_EVENTS * squares[start : k + 1].sum()
        follows = start > 0 and rows[start - 1] == rows[k] and (ends_row or chains[start - 1] == chains[k])
        if not enough and ends_chain and follows:
            groups[start : k + 1] = count - 1
        elif enough or ends_row:
            groups[start : k + 1] = count
            count += 1
        else:
            continue
        start = k + 1
    return groups
