"""A response on fewer of its true edges."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, add_at, is_traced, replace, xp
from jaxunfold.detector.binning import BinsLike, Boxes, Grid, Slices, as_binning
from jaxunfold.detector.binning.edges import snapped
from jaxunfold.detector.measured import CountsLike, as_values
from jaxunfold.detector.migrations import normalise
from jaxunfold.detector.origins import fine_ways, open_reach
from jaxunfold.detector.outside import FAKES, OUTSIDE_UNCERTAINTY, FeedIn, Outside, Surroundings, gather_shells
from jaxunfold.detector.parts import ResponseParts
from jaxunfold.detector.tally import MAX_FINE_BINS, Tally, Totals


class _Sources(NamedTuple):
    """Columns of events that lie outside the new bins, and where.

    `names` are those of their rows in the old `Outside`. Of a side's, only the data set's name before it is left.
    """

    events: Tally
    positions: Float[np.ndarray, "column axis"]
    has_side: Bool[np.ndarray, " column"]
    names: list[str]


def rebin(response: ResponseParts, true_bins: BinsLike, spectrum: CountsLike | None) -> ResponseParts:
    source = response.fine if response.fine is not None and spectrum is None else response
    old = source.true_bins
    bins = as_binning("true_bins", true_bins)
    if not (isinstance(old, Boxes) and isinstance(bins, Boxes) and old.ndim == bins.ndim):
        raise InputError("rebin needs a response with true edges, and new edges for each of its axes")
    known = [np.unique([end[:, axis] for end in old.ends]) for axis in range(old.ndim)]
    bins = bins.in_units_of(old).with_edges(lambda edges, axis: snapped(edges, known[axis]))
    bins = replace(bins, labels=bins.labels or old.labels)
    try:
        inside = bins.groups_of(old) >= 0
    except InputError as error:
        raise InputError(f"true_bins must use edges that the response has: {error}") from None
    generated = source.simulated if spectrum is None else as_values("spectrum", spectrum, old, nonnegative=True)
    if generated is None:
        raise InputError(f"rebin needs a `spectrum` in the {old.size} present true bins, to weight them with")

    migrations = Tally(source.matrix, source.variance).scaled(generated)
    totals = Totals(generated, None if source.generated_variance is None else source.generated_variance * generated**2)
    count = int(np.count_nonzero(~inside))
    cut_off = migrations.merged(np.where(inside, -1, np.cumsum(~inside) - 1), count)
    sources = _Sources(cut_off, np.asarray(old.midpoints)[~inside], np.ones(count, bool), [""] * count)
    if source.outside is not None:
        sources = _with_outside(sources, source.outside, old, generated)
    ways = fine_ways(bins, source.reco_bins.size)
    beyond, feed_in = _feed_in(sources, Surroundings(bins, ways), source)

    def merged(new: Boxes) -> ResponseParts:
        groups = new.parents(old)
        kept = totals.mapped(lambda part: add_at(groups + 1, part, new.size + 1)[1:])
        parts = normalise(migrations.merged(groups, new.size).beside(beyond), kept, new, source.reco_bins, feed_in)
        return replace(parts, exposures=source.exposures, probabilities=parts.probabilities and source.probabilities)

    fine = _fine_bins(old, bins, inside, ways, source.reco_bins.size)
    return replace(merged(bins), fine=merged(fine) if fine.size > bins.size else None)


def _with_outside(cut_off: _Sources, outside: Outside, old: Boxes, generated: Float[Array, " old"]) -> _Sources:
    """The bins that are `cut_off`, then as one column each the rows that have no shells, then the shells."""
    sides = np.array(
        [next((k for k, side in enumerate(old.sides) if name.endswith(side)), -1) for name in outside.names]
    )
    names = [name.removesuffix(old.sides[k]) if k >= 0 else name for name, k in zip(outside.names, sides, strict=True)]
    shells = None if is_traced(outside, generated) else outside.on_scale_of(generated).shells
    rows = np.setdiff1d(np.arange(len(names)), [] if shells is None else shells.row)
    events = Tally(outside.columns[rows].T, outside.variance[rows].T).scaled(outside.anchors[rows] @ generated)
    # Such a row is taken to lie just beyond the middle of its side.
    surroundings = Surroundings(old, 1)
    positions = surroundings.centres[surroundings.middle_of(np.maximum(sides[rows], 0))]
    if shells is not None:
        events = events.beside(Tally(shells.counts.T, shells.variance.T))
        positions = np.vstack([positions, shells.positions])
        rows = np.append(rows, shells.row)
    return _Sources(
        cut_off.events.beside(events),
        np.vstack([cut_off.positions, positions]),
        np.append(cut_off.has_side, sides[rows] >= 0),
        cut_off.names + [names[row] for row in rows],
    )


def _feed_in(sources: _Sources, surroundings: Surroundings, source: ResponseParts) -> tuple[Tally, FeedIn]:
    """The sources added up by their side of the new bins."""
    events, positions, has_side, prefixes = sources
    shell = np.zeros(len(has_side), int)
    shell[has_side] = surroundings.locate(list(positions[has_side].T))
    sides = np.where(has_side, surroundings.sides[shell], -1).tolist()
    keys = list(zip(prefixes, sides, strict=True))
    distinct = sorted(set(keys))
    row = np.array([distinct.index(key) for key in keys], int)
    names = tuple(name + surroundings.bins.sides[side] if side >= 0 else name for name, side in distinct)
    shells = None
    if has_side.any() and not is_traced(events) and surroundings.fits(source.reco_bins.size):
        beyond = events.scaled(1.0 * has_side)
        shells = gather_shells(beyond, beyond, shell, row, positions)
    feed_in = FeedIn(
        names, np.array([side for _, side in distinct], int), _uncertainties(names, source.outside), shells
    )
    return events.merged(row, len(distinct)), feed_in


def _uncertainties(names: tuple[str, ...], old: Outside | None) -> Float[Array, " row"]:
    """Those of the rows of the same names. A new side gets the largest of the other sides'."""
    known = {} if old is None else dict(zip(old.names, old.uncertainty, strict=True))
    usual = xp.max(
        xp.array([value for name, value in known.items() if not name.endswith(FAKES)] or [OUTSIDE_UNCERTAINTY])
    )
    return xp.array([known.get(name, usual) for name in names])


def _fine_bins(old: Boxes, bins: Boxes, inside: Bool[np.ndarray, " old"], ways: int, reco: int) -> Boxes:
    """The old bins that lie `inside` the new ones or, where they are too many, about `ways` to a bin and axis."""
    if inside.sum() > MAX_FINE_BINS:
        if not (isinstance(old, Grid) and isinstance(bins, Grid)):
            return bins
        axes = old.axes

        def some_old(edges: Array, axis: int) -> Array:
            return np.unique(axes[axis][np.searchsorted(axes[axis], snapped(edges, axes[axis]))])

        return bins.subdivided(ways, open_reach(bins, ways, reco)).with_edges(some_old)
    if isinstance(old, Grid) and isinstance(bins, Grid):
        return old.with_edges(lambda edges, axis: edges[(edges >= bins.axes[axis][0]) & (edges <= bins.axes[axis][-1])])
    (outer,), inner = old.runs
    kept = np.split(inside, np.cumsum([len(edges) - 1 for edges in inner])[:-1])
    used = np.array([each.any() for each in kept])
    cropped = [_between(edges, each) for edges, each in zip(inner, kept, strict=True) if each.any()]
    return Slices(_between(outer, used), cropped, bins.labels, units=old.units)


def _between(edges: Float[Array, " edge"], kept: Bool[np.ndarray, " bin"]) -> Float[Array, " kept_edge"]:
    return edges[np.append(kept, False) | np.append(False, kept)]
