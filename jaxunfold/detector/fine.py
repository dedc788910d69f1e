"""True bins split into parts, on which a response hardly depends on the simulated spectrum."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array, is_traced, ratio
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Boxes
from jaxunfold.detector.generated import Generated
from jaxunfold.detector.matrices import add_at, shares_of
from jaxunfold.detector.tally import Tally, Totals

# Past these sizes a fit takes seconds: it factors a matrix of bins squared, and multiplies one of cells.
MAX_FINE_BINS = 1024
MAX_FINE_CELLS = 4_000_000
# On several axes, four parts on each are so many that only small grids get them.
_MOST_QUARTERED = 256
# The effective number of measured events that a part or a shell needs: with fewer its error is over 30%.
LEAST_EVENTS = 10
# Negative cells are set to zero, which may shift no more than this share of a part's events.
_MOST_NEGATIVE = 0.02


def fine_ways(bins: Boxes, reco: int) -> int:
    """Into how many parts each true bin is split along each axis for a response's `.fine`: 4, 2 or 1."""
    if is_traced(bins):
        return 1
    room = min(MAX_FINE_BINS, MAX_FINE_CELLS // reco)
    if bins.size * 4**bins.ndim <= (room if bins.ndim == 1 else min(room, _MOST_QUARTERED)):
        return 4
    return 2 if bins.size * 2**bins.ndim <= room else 1


class Subdivision:
    """The `finest` parts of some `bins`, and the way from events tallied in those to a fine response."""

    def __init__(self, bins: Boxes, ways: int):
        self.bins = bins
        self.ways = ways
        self.finest = bins.subdivided(ways)
        self.parents = bins.parents(self.finest)
        # The part that each of the finest belongs to, from the coarsest split to the finest.
        self._levels = [bins.subdivided(level).parents(self.finest) for level in (2, 4) if level <= ways]

    def refined(self, events: Tally, generated: Generated | None) -> tuple[Tally, Totals, Boxes] | None:
        """The events and their totals on bins that are split as far as the events allow; None if none is.

        `events` has a column for each of the finest parts, and the lost ones in row 0. Where an edge has to run
        through a bin with too few events, its parts pool them, and share them out as a smooth spectrum would.
        """
        pools = self.parents
        for groups in self._levels:
            thin = ~_well_filled(events.merged(groups, int(groups.max()) + 1))[groups]
            pools = np.where(np.bincount(self.parents, thin)[self.parents] > 0, pools, groups + pools.max() + 1)
        _, firsts, pools = np.unique(pools, return_index=True, return_inverse=True)
        if len(firsts) == self.bins.size:
            return None
        fine = self.finest.separating(pools)
        pool_of = np.zeros(fine.size, int)
        pool_of[fine.parents(self.finest)] = pools
        pooled = events.merged(pools, len(firsts))
        totals = pooled.totals()
        parents = self.parents[firsts]
        shares: Array = np.ones(fine.size)
        if generated is not None or fine.size > len(firsts):
            coarse = totals.mapped(lambda part: add_at(parents, part, self.bins.size))
            amounts = (generated or Generated.smooth(self.bins, coarse)).in_parts(fine)
            shares = shares_of(pool_of, amounts)
            if generated is not None:
                totals = _with_lost_events(totals, add_at(pool_of, amounts, len(firsts)), parents, generated.totals)
        split = pooled.mapped(lambda part: dense(part)[:, pool_of] * shares)
        return split, totals.mapped(lambda part: part[pool_of] * shares), fine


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
    room = np.maximum(smooth - selected.sums, 0.0)
    room = np.where((lost > 0) & (of_parent(room) > 0), room, selected.sums)
    shares = shares_of(parents, room)
    squares = None
    if generated.squares is not None and selected.squares is not None:
        squares = selected.squares + (generated.squares[parents] - of_parent(selected.squares)) * shares
    return Totals(selected.sums + lost * shares, squares)
