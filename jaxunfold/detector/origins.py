"""Where a simulated event comes from: a part of a true bin, a shell around them, or nowhere.

On such parts a response hardly depends on the simulated spectrum.
"""

from __future__ import annotations

import functools
import math

import jax
import numpy as np

from jaxunfold._core import Array, Bool, Float, Int, add_at, dense, is_traced, ratio, xp
from jaxunfold.detector.binning import Binning, Boxes, Grid
from jaxunfold.detector.binning.lookup import CHUNK, look_up
from jaxunfold.detector.columns import Columns
from jaxunfold.detector.generated import Generated
from jaxunfold.detector.matrices import shares_of
from jaxunfold.detector.outside import SHELLS_PER_SIDE, Shells, Surroundings, gather_shells
from jaxunfold.detector.tally import LEAST_EVENTS, MAX_FINE_BINS, MAX_FINE_CELLS, Tally, Totals

# On several axes, four parts on each are so many that only small grids get them.
_MOST_QUARTERED = 256
# Negative cells are set to zero, which may shift no more than this share of a part's events.
_MOST_NEGATIVE = 0.02
# So many cuts reach six widths of its neighbour into an open bin.
_MOST_CUTS = 7
# Each of its parts has at least this share of its efficiency.
_LEAST_SEEN = 0.25


class Origins:
    """The columns in which events are tallied: the `fine` bins, the shells (or else the sides), and last the fakes."""

    def __init__(self, bins: Binning, reco: int):
        self.bins = bins
        self.subdivision = None
        self._surroundings = None
        if isinstance(bins, Boxes) and _is_subdivided(bins, reco):
            self.subdivision = Subdivision(bins, reco)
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
        return self._search(columns) if self._table is None else look_up(*self._table, columns)

    def shells(self, events: Tally, census: Tally) -> Shells | None:
        """From the measured events in all columns, joined where their `census` is thin."""
        if self._surroundings is None or is_traced(census):
            return None
        events, census = (each.columns(self.fine.size, self.size - 1) for each in (events, census))
        return gather_shells(events, census, np.arange(events.width), self.rows[:-1], self._surroundings.centres)

    def _search(self, columns: Columns) -> Int[Array, " event"]:
        index = self.fine.locate_or_side(columns)
        if self._surroundings is None:
            return index
        if not isinstance(index, np.ndarray):
            # Traced events make no shells, so any of their side's will do.
            firsts = self.fine.size + np.searchsorted(self.rows, np.arange(len(self.bins.sides)))
            return xp.take(np.append(np.arange(self.fine.size), firsts), index)
        outside = np.flatnonzero(index >= self.fine.size)
        index[outside] = self.fine.size + self._surroundings.locate([x[outside] for x in columns])
        return index

    def _make_table(self) -> tuple[np.ndarray, list[np.ndarray]] | None:
        """For a small grid, the column of each cell between cuts on its axes, and the cuts: one look-up an event."""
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
        return np.asarray(self._search([x.ravel() for x in np.meshgrid(*points, indexing="ij")])), cuts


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


def fine_ways(bins: Boxes, reco: int) -> int:
    """Into how many parts each true bin is split along each axis for a response's `.fine`: 4, 2 or 1."""
    if is_traced(bins):
        return 1
    room = _room(reco)
    if bins.size * 4**bins.ndim <= (room if bins.ndim == 1 else min(room, _MOST_QUARTERED)):
        return 4
    return 2 if bins.size * 2**bins.ndim <= room else 1


def open_reach(bins: Boxes, ways: int, reco: int) -> int:
    """How far open bins are split for a response's `.fine`: see `subdivide`."""
    cuts = range(_MOST_CUTS * np.isinf(bins.ends).any(), 0, -1)
    return next((reach for reach in cuts if bins.subdivided(ways, reach).size <= _room(reco)), 0)


def _room(reco: int) -> int:
    return min(MAX_FINE_BINS, MAX_FINE_CELLS // reco)


class Subdivision:
    """The `finest` parts of some `bins`, and the way from events tallied in those to a fine response."""

    def __init__(self, bins: Boxes, reco: int):
        self.bins = bins
        self.ways = ways = fine_ways(bins, reco)
        reach = open_reach(bins, ways, reco)
        self.finest = bins.subdivided(ways, reach)
        self.parents = bins.parents(self.finest)
        # The part that each of the finest belongs to, from the coarsest split to the finest.
        self._levels = [
            bins.subdivided(level, cuts).parents(self.finest)
            for cuts in range(reach + 1)
            for level in (2, 4)
            if level <= ways
        ]

    def refined(self, events: Tally, census: Tally, generated: Generated | None) -> tuple[Tally, Totals, Boxes] | None:
        """The events and their totals on bins that are split as far as their `census` allows; None if none is.

        Both have a column for each of the finest parts, and the lost ones in row 0. Where an edge has to run
        through a bin with too few events, its parts pool them, and share them out as a smooth spectrum would.
        """
        pools = self.parents
        for groups in self._levels:
            thin = ~_well_filled(census.merged(groups, int(groups.max()) + 1))[groups]
            thin |= self._hardly_seen(census, groups)
            pools = np.where(np.bincount(self.parents, thin)[self.parents] > 0, pools, groups + pools.max() + 1)
        _, firsts, pools = np.unique(pools, return_index=True, return_inverse=True)
        if len(firsts) == self.bins.size:
            return None
        fine = self.finest.separating(pools)
        pool_of = np.zeros(fine.size, int)
        homes = fine.parents(self.finest)
        pool_of[homes] = pools
        pooled = events.merged(pools, len(firsts))
        totals = pooled.totals()
        parents = self.parents[firsts]
        shares: Array = np.ones(fine.size)
        if generated is not None or fine.size > len(firsts):
            coarse = totals.mapped(lambda part: add_at(parents, part, self.bins.size))
            # Inside an open bin nothing is smooth enough to guess: its parts follow their events, or one each.
            assert totals.squares is not None
            one = ratio(totals.squares, totals.sums)[pool_of]
            like = xp.maximum(add_at(homes, events.totals().sums, fine.size), one)
            amounts = (generated or Generated.smooth(self.bins, coarse)).in_parts(fine, like)
            shares = shares_of(pool_of, amounts)
            if generated is not None:
                totals = _with_lost_events(totals, add_at(pool_of, amounts, len(firsts)), parents, generated.totals)
        split = pooled.mapped(lambda part: dense(part)[:, pool_of] * shares)
        return split, totals.mapped(lambda part: part[pool_of] * shares), fine

    def _hardly_seen(self, events: Tally, groups: Int[np.ndarray, " part"]) -> Bool[Array, " part"]:
        """The groups of an open bin that lie beyond the reco range. A cell there would be free without bound."""
        sums = dense(events.sums)
        own, whole = (
            ratio(np.bincount(k, sums[1:].sum(axis=0)), np.bincount(k, sums.sum(axis=0)))[k]
            for k in (groups, self.parents)
        )
        return np.isinf(self.bins.widths)[self.parents] & (own < _LEAST_SEEN * whole)


def _well_filled(events: Tally) -> Bool[Array, " part"]:
    assert events.squares is not None
    sums = dense(events.sums)
    measured = sums[1:].sum(axis=0)
    enough = (measured > 0) & (ratio(measured**2, dense(events.squares)[1:].sum(axis=0)) >= LEAST_EVENTS)
    return enough & (np.minimum(sums[1:], 0).sum(axis=0) >= -_MOST_NEGATIVE * measured) & (measured + sums[0] > 0)


def _with_lost_events(
    selected: Totals, smooth: Float[Array, " part"], parents: Int[np.ndarray, " part"], generated: Totals
) -> Totals:
    """The generated totals of the parts: as near to `smooth` as they can be without falling below the `selected`."""

    def of_parent(values: Array) -> Array:
        return add_at(parents, values, len(generated.sums))[parents]

    lost = generated.sums[parents] - of_parent(selected.sums)
    room = xp.maximum(smooth - selected.sums, 0.0)
    room = xp.where((lost > 0) & (of_parent(room) > 0), room, selected.sums)
    shares = shares_of(parents, room)
    squares = None
    if generated.squares is not None and selected.squares is not None:
        squares = selected.squares + (generated.squares[parents] - of_parent(selected.squares)) * shares
    return Totals(selected.sums + lost * shares, squares)
