"""True bins split into parts, on which a response hardly depends on the simulated spectrum."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array, is_traced
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Binning, Boxes
from jaxunfold.detector.generated import Generated
from jaxunfold.detector.matrices import add_at, ratio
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


def fine_ways(bins: Boxes, reco_bins: Binning) -> int:
    """Into how many parts each true bin is split along each axis for a response's `.fine`: 4, 2 or 1."""
    if is_traced(bins):
        return 1
    room = min(MAX_FINE_BINS, MAX_FINE_CELLS // reco_bins.size)
    if bins.size * 4**bins.ndim <= (room if bins.ndim == 1 else min(room, _MOST_QUARTERED)):
        return 4
    return 2 if bins.size * 2**bins.ndim <= room else 1


def refined(
    events: Tally, bins: Boxes, finest: Boxes, ways: int, generated: Generated | None
) -> tuple[Tally, Totals, Boxes] | None:
    """The events and their totals on bins that are split as far as the events allow; None if none is.

    `events` has a column for each of the `finest = bins.subdivided(ways)`, and the lost ones in row 0. Where an edge
    has to run through a bin with too few events, its parts pool them, and share them out as a smooth spectrum would.
    """
    events = events.mapped(dense)
    parents = bins.parents(finest)
    pools = parents
    for level in sorted({2, ways}):
        groups = np.arange(finest.size) if level == ways else bins.subdivided(level).parents(finest)
        thin = ~_well_filled(events.merged(groups, int(groups.max()) + 1))[groups]
        pools = np.where(np.bincount(parents, thin)[parents] > 0, pools, groups + level * finest.size)
    _, firsts, pools = np.unique(pools, return_index=True, return_inverse=True)
    if len(firsts) == bins.size:
        return None
    fine = finest.separating(pools)
    pool_of = np.zeros(fine.size, int)
    pool_of[fine.parents(finest)] = pools
    pooled = events.merged(pools, len(firsts))
    totals = pooled.totals()
    shares = np.ones(fine.size)
    if generated is not None or fine.size > len(firsts):
        smooth = generated or Generated.smooth(bins, Totals(add_at(parents[firsts], totals.sums, bins.size), None))
        amounts = smooth.in_parts(fine)
        in_pools = add_at(pool_of, amounts, len(firsts))
        shares = np.where(in_pools[pool_of] > 0, ratio(amounts, in_pools[pool_of]), 1 / np.bincount(pool_of)[pool_of])
        if generated is not None:
            totals = _with_lost_events(totals, in_pools, parents[firsts], generated.totals)
    return (
        pooled.mapped(lambda part: dense(part)[:, pool_of] * shares),
        totals.mapped(lambda part: part[pool_of] * shares),
        fine,
    )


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
    shares = ratio(room, of_parent(room))
    squares = None
    if generated.squares is not None and selected.squares is not None:
        squares = selected.squares + (generated.squares[parents] - of_parent(selected.squares)) * shares
    return Totals(selected.sums + lost * shares, squares)
