"""A response from simulated events, at once or in chunks."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, is_traced, namespace
from jaxunfold._core.sparse import Sparse
from jaxunfold.detector.binning import Binning, Grid, as_binning, fine_ways, subdivide
from jaxunfold.detector.columns import as_column, as_mask
from jaxunfold.detector.holdout import GROWN, ROLES, STAND_IN
from jaxunfold.detector.lookup import CHUNK
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, add_at, assemble, entries, ratio
from jaxunfold.detector.migrations import Tally, generated_totals, normalise
from jaxunfold.detector.response import OUTSIDE_UNCERTAINTY, Response
from jaxunfold.detector.sides import bin_or_side, side_names
from jaxunfold.errors import InputError

# A true bin is subdivided only as far as every part keeps so many effective measured events.
LEAST_FINE_EVENTS = 10


class ResponseBuilder:
    """Collects simulated events with `add`, chunk after chunk, in memory that the bins alone set."""

    def __init__(self, true_bins: Binning | ArrayLike, reco_bins: Binning | ArrayLike):
        self.true_bins = as_binning("true_bins", true_bins)
        self.reco_bins = as_binning("reco_bins", reco_bins)
        self._ways = fine_ways(self.true_bins, self.reco_bins)
        self._fine_bins = self.true_bins
        if isinstance(self.true_bins, Grid) and self._ways > 1:
            self._fine_bins = Grid(subdivide(self.true_bins.edges, self._ways), labels=self.true_bins.labels)
        self._sides = len(side_names(self.true_bins))
        self._width = self._fine_bins.size + self._sides
        self._locate_reco = self.reco_bins.locate
        self._holdout = getattr(self.reco_bins, "holdout", None)
        # Row 0 takes the events that are lost; the columns repeat for each role in a tree's growth.
        shape = (self.reco_bins.size + 1, self._width * (1 if self._holdout is None else ROLES))
        self._cells = _DenseCells(shape) if shape[0] * shape[1] <= MAX_DENSE_CELLS else _SparseCells(shape)

    def add(
        self,
        true: ArrayLike,
        reco: ArrayLike,
        weights: ArrayLike | None = None,
        detected: ArrayLike | None = None,
    ) -> None:
        """Adds events; the arguments are those of `Response.from_events`."""
        true = self.true_bins.columns("true", true)
        length = len(true[0])
        detected = None if detected is None else as_mask("detected", detected, length)
        reco = self.reco_bins.columns("reco", reco, detected)
        if len(reco[0]) != length:
            raise InputError(f"true and reco must hold the same events, but hold {length} and {len(reco[0])}")
        weights = None if weights is None else as_column("weights", weights, length)
        traced = is_traced(true, reco, weights, detected, self.true_bins, self.reco_bins)
        step = max(length, 1) if traced else CHUNK
        for start in range(0, length, step):
            part = slice(start, start + step)
            cells = self._cells_of(
                [x[part] for x in true], [y[part] for y in reco], None if detected is None else detected[part]
            )
            self._cells.add(cells, None if weights is None else weights[part])

    def _cells_of(self, true: list[Array], reco: list[Array], detected: Array | None) -> Array:
        offsets = (self._locate_reco(reco) + 1) * self._cells.shape[1]
        if self._holdout is not None:
            offsets += self._width * self._holdout.roles(reco, true[0])
        return bin_or_side(self._fine_bins, true) + (offsets if detected is None else offsets * detected)

    def response(
        self, generated: ArrayLike | None = None, outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY
    ) -> Response:
        """The response of the events so far; the arguments are those of `Response.from_events`."""
        events = self._cells.tally()
        if not is_traced(events):
            self._refuse_empty(entries(events.squares))
        unthinned = events
        if self._holdout is not None:
            by_role = np.arange(ROLES * self._width) % self._width
            unthinned = events.merged(by_role, self._width)
            events = events.scaled(_role_factors(events.sums.sum(axis=0))).merged(by_role, self._width)

        totals, fine = None, None
        if generated is not None:
            selected = self._coarsened(unthinned, self._ways).totals().columns(0, self.true_bins.size)
            totals = generated_totals(generated, selected, self.true_bins)
            if totals.squares is not None:
                thinned = self._coarsened(events, self._ways).totals().columns(0, self.true_bins.size)
                totals = Tally(totals.sums, totals.squares + thinned.squares - selected.squares)
        elif isinstance(self._fine_bins, Grid) and self._ways > 1 and not is_traced(events):
            starts = self._filled_parts(events)
            if starts.sum() > self.true_bins.size:
                bins = Grid(self._fine_bins.edges[np.append(starts, True)], labels=self._fine_bins.labels)
                fine = self._normalised(self._merged(events, starts), None, bins, outside_uncertainty, quiet=True)
        coarse = self._coarsened(events, self._ways)
        return self._normalised(coarse, totals, self.true_bins, outside_uncertainty, fine=fine)

    def _refuse_empty(self, cells: Sparse) -> None:
        if not np.any((cells.rows > 0) & (cells.columns % self._width < self._fine_bins.size)):
            raise InputError(
                "no detected event lies inside both true_bins and reco_bins: are they in the events' units?"
            )

    def _coarsened(self, events: Tally, ways: int) -> Tally:
        return events if ways == 1 else self._merged(events, np.arange(self._fine_bins.size) % ways == 0)

    def _merged(self, events: Tally, starts: np.ndarray) -> Tally:
        """Joins each fine bin that `starts` no new one to the one before."""
        groups = np.cumsum(np.append(starts, np.ones(self._sides, bool))) - 1
        return events.merged(groups, int(groups[-1]) + 1)

    def _filled_parts(self, events: Tally) -> np.ndarray:
        """Marks the fine bins that start a part, splitting each true bin as far as its events allow."""
        place = np.arange(self._fine_bins.size)
        starts = place % self._ways == 0
        for step in {1, self._ways // 2}:
            parts = self._coarsened(events, step).columns(0, self._fine_bins.size // step)
            sums, squares = (part[1:] for part in parts)
            measured = sums.sum(axis=0)
            good = (measured > 0) & (ratio(measured**2, squares.sum(axis=0)) >= LEAST_FINE_EVENTS)
            good &= (np.minimum(sums, 0).sum(axis=0) >= -0.02 * measured) & (parts.totals().sums > 0)
            starts |= np.repeat(good.reshape(self.true_bins.size, -1).all(axis=1), self._ways) & (place % step == 0)
        return starts

    def _normalised(
        self, events: Tally, totals: Tally | None, bins: Binning, uncertainty: Any, **options: Any
    ) -> Response:
        totals = events.totals().columns(0, bins.size) if totals is None else totals
        measured = events.transposed().columns(1, self.reco_bins.size + 1).transposed()
        return normalise(measured, totals, bins, self.reco_bins, outside_uncertainty=uncertainty, **options)


def _role_factors(sums: Array) -> Array:
    """Hands the weight of the events that grew a tree to their stand-ins, true bin by true bin."""
    xp, sums = namespace(sums), sums.reshape(ROLES, -1)
    replaced = (sums[STAND_IN] > 0) & (sums[STAND_IN] + sums[GROWN] > 0)
    factors = {GROWN: 1.0 - replaced, STAND_IN: 1 + replaced * ratio(sums[GROWN], sums[STAND_IN])}
    return xp.concatenate([factors.get(role, xp.ones(sums.shape[1])) for role in range(ROLES)])


class _DenseCells:
    def __init__(self, shape: tuple[int, int]):
        self.shape = shape
        self.sums, self.squares, self.unweighted = np.zeros((3, shape[0] * shape[1]))

    def add(self, cells: Array, weights: Array | None) -> None:
        if is_traced(cells, weights, self.sums):
            self.sums = self.sums + add_at(cells, weights, len(self.sums))
            self.squares = self.squares + add_at(cells, None if weights is None else weights**2, len(self.sums))
        elif weights is None:
            np.add.at(self.unweighted, cells, 1.0)
        else:
            np.add.at(self.sums, cells, weights)
            np.add.at(self.squares, cells, weights * weights)

    def tally(self) -> Tally:
        return Tally(*((part + self.unweighted).reshape(self.shape) for part in (self.sums, self.squares)))


class _SparseCells:
    """Keeps only the cells that events have reached."""

    def __init__(self, shape: tuple[int, int]):
        self.shape = shape
        self.parts = [(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))]
        self.waiting = 0

    def add(self, cells: Array, weights: Array | None) -> None:
        if is_traced(cells, weights):
            raise InputError(f"a response from traced events is limited to {MAX_DENSE_CELLS:,} cells")
        weights = np.ones(len(cells)) if weights is None else weights.copy()
        self.parts.append((cells, weights, weights**2))
        self.waiting += len(cells)
        if self.waiting > max(4_000_000, len(self.parts[0][0])):
            self._compact()

    def _compact(self) -> None:
        cells, sums, squares = map(np.concatenate, zip(*self.parts, strict=True))
        cells, index = np.unique(cells, return_inverse=True)
        self.parts = [(cells, add_at(index, sums, len(cells)), add_at(index, squares, len(cells)))]
        self.waiting = 0

    def tally(self) -> Tally:
        self._compact()
        cells, sums, squares = self.parts[0]
        rows, columns = np.divmod(cells, self.shape[1])
        return Tally(*(assemble(Sparse(part, rows, columns, self.shape)) for part in (sums, squares)))
