"""Simulated events, tallied into the parts of a response."""

from __future__ import annotations

import operator

import jax
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    Int,
    Sparse,
    add_at,
    aligned,
    is_traced,
    replace,
    xp,
)
from jaxunfold.detector.binning import BinsLike, as_binning
from jaxunfold.detector.binning.holdout import ROLES, role_factors
from jaxunfold.detector.binning.lookup import CHUNK
from jaxunfold.detector.binning.tree import TreeBinning
from jaxunfold.detector.columns import Columns
from jaxunfold.detector.generated import Generated, GeneratedLike, as_generated, check_enough
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, assemble
from jaxunfold.detector.migrations import normalise
from jaxunfold.detector.origins import origins_of
from jaxunfold.detector.outside import OUTSIDE_UNCERTAINTY, FeedIn
from jaxunfold.detector.parts import ResponseParts
from jaxunfold.detector.sample import EventSample, is_fake
from jaxunfold.detector.tally import MAX_FINE_CELLS, DenseSums, SparseSums, Tally, Totals


class EventCollector:
    """Tallies simulated events by their reco bin and their origin, in memory that the bins alone set."""

    _may_be_outside = True

    def __init__(self, true_bins: BinsLike, reco_bins: BinsLike, *, fine: bool = True):
        self.true_bins = as_binning("true_bins", true_bins)
        self.reco_bins = as_binning("reco_bins", reco_bins)
        self._holdout = self.reco_bins.holdout if isinstance(self.reco_bins, TreeBinning) else None
        # With so many reco bins, no true bin is split. A tree's events are reweighted by fine bin, so they must be.
        self._origins = origins_of(self.true_bins, self.reco_bins.size if fine or self._holdout else MAX_FINE_CELLS + 1)
        # Row 0 takes the events that are lost; the columns repeat for each role in a tree's growth.
        roles = 1 if self._holdout is None else ROLES
        self.shape = shape = (self.reco_bins.size + 1, self._origins.size * roles)
        self._cells = DenseSums(shape) if shape[0] * shape[1] <= MAX_DENSE_CELLS else SparseSums(shape)
        # The true bin of each column; past those, the sides and the fakes.
        self.parents = np.tile(np.append(self._origins.parents, self.true_bins.size + self._origins.rows), roles)
        # Of the events without reco columns, which stand for all that were generated.
        self._all: DenseSums | None = None
        self._weighted = False
        self._may_have_fakes = False

    def fill(self, sample: EventSample) -> None:
        """Adds events that are in memory."""
        if len(self.true_bins.species) == len(self.reco_bins.species) == 1:
            sample = EventSample(*aligned(**sample._asdict()))
        true, reco, detected = sample.columns(self.true_bins, self.reco_bins)
        events = (true, reco, detected, *sample.checked_weights(true, detected))
        if not reco:
            self._all_cells().add(self._origin_of(true), events[3])
            return
        step = max(len(detected), 1) if is_traced(events, self.true_bins, self.reco_bins) else CHUNK
        for start in range(0, len(detected), step):
            self._add_chunk(*jax.tree.map(operator.itemgetter(slice(start, start + step)), events))

    def _all_cells(self) -> DenseSums:
        self._all = self._all or DenseSums((1, self.shape[1]))
        return self._all

    def cells(self, true: Columns, reco: Columns, detected: Bool[Array, " event"]) -> Int[Array, " event"]:
        """The cell of each event in a tally of `shape`, row by row."""
        origin = self._origin_of(true)
        if not reco:
            return origin
        if self._holdout is not None:
            origin = origin + self._origins.size * self._holdout.roles(reco, true[0]) * detected
        offsets = self.reco_bins.locate(reco)
        offsets += 1
        offsets *= self.shape[1]
        return origin + (offsets if not is_traced(detected) and detected.all() else offsets * detected)

    def _add_chunk(
        self,
        true: Columns,
        reco: Columns,
        detected: Bool[Array, " event"],
        weights: Float[Array, " event"] | None,
        reco_weights: Float[Array, " event"] | None,
    ) -> None:
        if weights is not None and not self._weighted:
            self._weighted = is_traced(weights) or bool((weights != 1).any())
        cells = self.cells(true, reco, detected)
        if reco_weights is None:
            self._cells.add(cells, weights)
            return
        # An event is measured with its reco weight, and lost with the rest of its true weight.
        measured = xp.where(cells >= self.shape[1], reco_weights, 0.0)
        lost = xp.where(is_fake(true), 0.0, (1.0 if weights is None else weights) - measured)
        self._cells.add(cells, measured)
        self._cells.add(cells % self.shape[1], lost)

    def _origin_of(self, true: Columns) -> Int[Array, " event"]:
        fake = is_fake(true)
        if not is_traced(fake) and not fake.any():
            return self._origins.locate(true)
        self._may_have_fakes = True
        return xp.where(fake, self._origins.size - 1, self._origins.locate([xp.where(fake, 0.0, x) for x in true]))

    def parts(
        self,
        generated: GeneratedLike | None = None,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        fakes_uncertainty: ArrayLike = 0.0,
        varied: Tally | None = None,
    ) -> ResponseParts:
        """Of the response of the events so far, or of a `varied` tally of its `cells`; see `Response.from_events`."""
        origins = self._origins
        size = self.true_bins.size
        events, unthinned = self._events(varied or self._tally())
        # Traced weights cannot say which fine bins and shells have enough events, so there the events are counted.
        census = self._events(self._tally(census=True))[0] if is_traced(events) else events
        feed_in = FeedIn.around(self.true_bins, outside_uncertainty, fakes_uncertainty)
        feed_in = feed_in._replace(shells=origins.shells(_measured(events), _measured(census)))
        # Under a trace empty rows cannot be dropped, so they are there only if they may be filled.
        rows = len(self.true_bins.sides) * self._may_be_outside + self._may_have_fakes
        coarse = events.merged(
            np.append(origins.parents, np.where(origins.rows < rows, size + origins.rows, -1)), size + rows
        )
        coarse = coarse.mapped(lambda part: assemble(part) if isinstance(part, Sparse) else part)
        totals = coarse.totals().first(size)
        if self._all:
            check_enough(totals.sums, _measured(coarse).totals().first(size))
        given = None if generated is None else self._generated(generated, totals, unthinned)
        parts = normalise(
            _measured(coarse),
            totals if given is None else given.totals,
            self.true_bins,
            self.reco_bins,
            feed_in,
            quiet=bool(varied),
        )
        if origins.subdivision is None or is_traced(census):
            return parts
        events, census = (each.columns(0, origins.fine.size) for each in (events, census))
        found = origins.subdivision.refined(events, census, given)
        if found is None:
            return parts
        fine_events, fine_totals, fine_bins = found
        fine_events = _measured(fine_events.beside(coarse.columns(size, coarse.width)))
        return replace(parts, fine=normalise(fine_events, fine_totals, fine_bins, self.reco_bins, feed_in, quiet=True))

    def _tally(self, census: bool = False) -> Tally:
        """If all generated events are known, those that were not measured are the lost ones."""
        events = self._cells.tally(census)
        if self._all is None:
            return events
        measured = _measured(events)
        totals = measured.merged(np.arange(events.width) % self._origins.size, events.width).totals()
        sums, squares = map(operator.sub, self._all.tally(census), totals)
        return Tally(sums, xp.maximum(squares, 0)).transposed().beside(measured.transposed()).transposed()

    def _events(self, events: Tally) -> tuple[Tally, Totals | None]:
        """The tally without the events that grew a tree; if there is one, also the totals per fine bin with them."""
        origins = np.arange(events.width) % self._origins.size
        squares = _measured(events).totals().squares
        if squares is not None and not is_traced(events) and not squares[origins < self._origins.fine.size].any():
            raise InputError(
                "no detected event lies inside both true_bins and reco_bins: are they in the events' units?"
            )
        if self._holdout is None:
            return events, None
        unthinned = events.merged(origins, self._origins.size).totals().first(self._origins.fine.size)
        return events.scaled(role_factors(events.sums.sum(axis=0))).merged(origins, self._origins.size), unthinned

    def _generated(self, given: GeneratedLike, selected: Totals, unthinned: Totals | None) -> Generated:
        if unthinned is None:
            return as_generated(given, selected, self.true_bins, weighted=self._weighted)
        unthinned = unthinned.mapped(lambda part: add_at(self._origins.parents, part, self.true_bins.size))
        generated = as_generated(given, unthinned, self.true_bins, weighted=self._weighted)
        sums, squares = generated.totals
        if squares is None or selected.squares is None or unthinned.squares is None:
            return generated
        return generated._replace(totals=Totals(sums, squares + selected.squares - unthinned.squares))


def _measured(events: Tally) -> Tally:
    """Without the row of the lost events."""
    return events.transposed().columns(1, events.sums.shape[0]).transposed()
