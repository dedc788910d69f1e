"""Where a simulated event comes from: a fine true bin, a shell around them, or nowhere."""

from __future__ import annotations

import functools
import math

import jax
import numpy as np
from jaxtyping import Int

from jaxunfold._core.arrays import Array, is_traced, namespace
from jaxunfold.detector.binning import Binning, Boxes, Grid
from jaxunfold.detector.binning.lookup import CHUNK, position
from jaxunfold.detector.columns import Columns
from jaxunfold.detector.fine import MAX_FINE_BINS, MAX_FINE_CELLS, Subdivision, fine_ways
from jaxunfold.detector.outside import Shells
from jaxunfold.detector.shells import SHELLS_PER_SIDE, Surroundings, gather_shells
from jaxunfold.detector.tally import Tally


class Origins:
    """The columns in which events are tallied: the `fine` bins, the shells (or else the sides), and last the fakes."""

    def __init__(self, bins: Binning, reco: int):
        self.bins = bins
        self.subdivision = None
        self._surroundings = None
        if isinstance(bins, Boxes) and _is_subdivided(bins, reco):
            self.subdivision = Subdivision(bins, fine_ways(bins, reco))
            surroundings = Surroundings(bins, self.subdivision.ways)
            self._surroundings = surroundings if surroundings.fits(reco) else None
        self.fine = bins if self.subdivision is None else self.subdivision.finest
        self.parents = np.arange(bins.size) if self.subdivision is None else self.subdivision.parents
        sides = np.arange(len(bins.sides)) if self._surroundings is None else self._surroundings.sides
        # The row of `FeedIn.around` for each column past the fine bins.
        self.rows = np.append(sides, len(bins.sides))
        self.size = self.fine.size + len(self.rows)
        self._table = self._make_table()

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        """The column of each event, whose coordinates must not be NaN."""
        if self._table is None:
            return self._search(columns)
        cuts, table = self._table
        index = position(cuts[0], columns[0])
        for along, x in zip(cuts[1:], columns[1:], strict=True):
            index = index * (len(along) + 1) + position(along, x)
        return namespace(index).take(table, index)

    def shells(self, events: Tally) -> Shells | None:
        """From the measured events in all columns."""
        if self._surroundings is None or is_traced(events):
            return None
        beyond = events.columns(self.fine.size, self.size - 1)
        return gather_shells(beyond, np.arange(beyond.width), self.rows[:-1], self._surroundings.centres)

    def _search(self, columns: Columns) -> Int[Array, " event"]:
        index = self.fine.locate_or_side(columns)
        if self._surroundings is None:
            return index
        if not isinstance(index, np.ndarray):
            # Traced events make no shells, so any of their side's will do.
            firsts = self.fine.size + np.searchsorted(self.rows, np.arange(len(self.bins.sides)))
            return namespace(index).take(np.append(np.arange(self.fine.size), firsts), index)
        outside = np.flatnonzero(index >= self.fine.size)
        index[outside] = self.fine.size + self._surroundings.locate([x[outside] for x in columns])
        return index

    def _make_table(self) -> tuple[list[np.ndarray], np.ndarray] | None:
        """For a small grid, the cuts along each axis and the column of each cell between them: one look-up an event."""
        if self._surroundings is None or not isinstance(self.fine, Grid):
            return None
        if math.prod(length + 2 * SHELLS_PER_SIDE for length in self.fine.shape) > CHUNK:
            return None
        cuts = []
        for axis, edges in enumerate(self.fine.axes):
            # The last bin holds its upper edge.
            own = np.append(edges[:-1], np.nextafter(edges[-1], np.inf))
            beyond = np.append(self._surroundings.cuts(2 * axis), self._surroundings.cuts(2 * axis + 1))
            every = np.union1d(own, beyond[(beyond < own[0]) | (beyond > own[-1])])
            cuts.append(np.append(every[np.isfinite(every)], np.inf))
        # The middle of the cell at each `position`, of which no finite event has the last.
        far = np.finfo(float).max
        points = [np.r_[-far, along[1:-1] / 2 + along[:-2] / 2, far, far] for along in cuts]
        return cuts, np.asarray(self._search([x.ravel() for x in np.meshgrid(*points, indexing="ij")]))


def origins_of(bins: Binning, reco: int) -> Origins:
    """For `reco` reco bins. Varied simulations come in the same bins again and again, so small ones are remembered."""
    if not (isinstance(bins, Boxes) and _is_subdivided(bins, reco) and bins.size <= MAX_FINE_BINS):
        return Origins(bins, reco)
    edges, structure = jax.tree.flatten(bins)
    return _remembered(structure, tuple(np.asarray(each, float).tobytes() for each in edges), reco)


@functools.lru_cache(maxsize=8)
def _remembered(structure: jax.tree_util.PyTreeDef, edges: tuple[bytes, ...], reco: int) -> Origins:
    return Origins(jax.tree.unflatten(structure, map(np.frombuffer, edges)), reco)


def _is_subdivided(bins: Boxes, reco: int) -> bool:
    return not is_traced(bins) and bins.size * reco <= MAX_FINE_CELLS
