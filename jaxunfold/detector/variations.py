"""Sums for many samples in one pass over their events, with what the samples have in common."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxunfold._core import Array, Float, InputError, Int, as_numbers, ratio
from jaxunfold.detector.binning.lookup import CHUNK
from jaxunfold.detector.collector import EventCollector
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.events import Chunk, Simulation
from jaxunfold.detector.response import Response
from jaxunfold.detector.sample import EventSample, refuse_placeholders
from jaxunfold.detector.tally import Tally

if TYPE_CHECKING:
    from scipy.sparse import csc_array

# Its name in an error, a sample, and what to do with each of its chunks.
Task: TypeAlias = tuple[str, Simulation, Callable[[Chunk], None]]

# The fields that say in which cell an event lies.
PLACES = ("true", "reco", "detected", "fiducial")
# Chunks of universes hold no more weights than this, which take 32 MB.
MOST_WEIGHTS = 2**22
# In all universes of a sample. Filling them takes about 100 bytes each.
MOST_CELLS = 25_000_000


def in_one_pass(tasks: Sequence[Task]) -> None:
    """Reads each source once, for all of its samples."""
    for source in dict.fromkeys(sample.source for _, sample, _ in tasks):
        own = [task for task in tasks if task[1].source == source]
        name = own[0][0]
        try:
            for chunk in own[0][1].chunks(min(CHUNK, MOST_WEIGHTS // max(task[1].universes for task in own))):
                for label, _, add in own:
                    name = f"{label}, from event {chunk.rows.start} on"
                    add(chunk)
                placed.cache_clear()
                weights_of.cache_clear()
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def one_hot(rows: Int[Array, " event"], size: int, values: Array) -> csc_array:
    """[row, event], with each event's value in its row."""
    from scipy.sparse import csc_array

    return csc_array((values, rows, np.arange(len(rows) + 1)), (size, len(rows)))


@functools.lru_cache(32)
def placed(chunk: Chunk, sample: Simulation, collector: EventCollector) -> csc_array:
    """[cell, event], with a 1 in each event's cell. Its `indices` are those cells."""
    events = EventSample(**{name: chunk.read(getattr(sample, name)) for name in PLACES})
    cells = collector.cells(*events.columns(collector.true_bins, collector.reco_bins))
    return one_hot(cells, math.prod(collector.shape), np.ones(len(cells)))


@functools.lru_cache(4)
def weights_of(chunk: Chunk, sample: Simulation) -> tuple[Float[Array, "event universe"], ...]:
    """At the true and at the reco level."""
    length = chunk.rows.stop - chunk.rows.start

    def read(name: str) -> Array:
        found = as_numbers(name, chunk.read(getattr(sample, name)))
        if found.shape[:1] != (length,):
            raise InputError(f"{name} must have a row for each of {length} events, but has shape {found.shape}")
        return found.reshape(length, -1)

    true = np.ones((length, 1)) if sample.weights is None else read("weights")
    return true, true if sample.reco_weights is None else read("reco_weights")


class CellSums:
    """A sample's sums in the cells of a `collector`, for each of its universes.

    Its `partners` have the same events. `sums` are those of the weights, the reco weights, their squares, and their
    products with each partner's, over the events that lie in the same cell for both.
    """

    def __init__(self, sample: Simulation, collector: EventCollector, partners: Sequence[CellSums] = ()):
        if sample.softness:
            raise InputError("soft events are for training, and do not mix with hard ones: leave out soft(...)")
        self.sample = sample
        self.collector = collector
        self.partners = partners
        self.sums: Float[np.ndarray, "moment row column universe"] = np.zeros(())
        # Samples that differ only in their weights are sorted into the cells once.
        alike = (each.placing for each in partners if all(vars(each.sample)[k] is vars(sample)[k] for k in PLACES))
        self.placing: Simulation = next(alike, sample)
        # Those of all generated events, where they are given apart.
        known = (each.truth for each in partners if each.sample.truth is sample.truth)
        self.truth: CellSums | None = next(known, CellSums(sample.truth, collector)) if sample.truth else None

    def tasks(self, name: str) -> list[Task]:
        own: list[Task] = [(name, self.sample, self.add)]
        is_shared = any(each.truth is self.truth for each in self.partners)
        return own + (self.truth.tasks(f"{name}, generated") if self.truth and not is_shared else [])

    @property
    def totals(self) -> Float[Array, "column universe"]:
        """The weights at the true level."""
        own = self.sums[0].sum(axis=0)
        return np.where(self.truth.totals != 0, self.truth.totals, own) if self.truth else own

    def add(self, chunk: Chunk) -> None:
        collector = self.collector
        cells = placed(chunk, self.placing, collector)
        true, reco = weights_of(chunk, self.sample)
        universes = {1, true.shape[1], reco.shape[1]}
        if len(universes) > 2 or cells.shape[0] * max(universes) > MOST_CELLS:
            raise InputError(
                f"weights and reco_weights must have equally many universes, and at most {MOST_CELLS:,} cells in "
                f"all, but have {true.shape[1]} and {reco.shape[1]} of {cells.shape[0]:,} cells"
            )
        if not reco.min() > -99:
            refuse_placeholders("a weight", reco, cells.indices >= collector.shape[1])
        measured = cells @ reco
        sums = [measured if true is reco else cells @ true, measured, cells @ reco**2]
        for partner in self.partners:
            other = weights_of(chunk, partner.sample)[1]
            if partner.placing is not self.placing:
                other = np.where(
                    (placed(chunk, partner.placing, collector).indices == cells.indices)[:, None], other, 0
                )
            sums.append(cells @ (reco * other))
        found = np.reshape(np.broadcast_arrays(*sums), (len(sums), *collector.shape, -1))
        # A lost event has no reco weight, and a fake no other.
        found[1:, 0] = 0
        fakes = collector.parents == collector.parents.max()
        found[0][:, fakes] = found[1][:, fakes]
        if not np.isfinite(found).all():
            raise InputError("weights must be finite, as must the reco_weights of detected events")
        found += self.sums
        self.sums = found

    def responses(self, observable: str) -> list[Response]:
        """One for each universe."""
        sums, squares = np.moveaxis(self.sums[1:3], -1, 1).copy()
        sums[:, 0] = self.totals.T - sums.sum(axis=1)
        generated = self.sample.totals(observable)
        return [Response.from_parts(self.collector.parts(generated, varied=each)) for each in map(Tally, sums, squares)]

    def counts(self) -> list[Counts]:
        """Of the detected events, for each universe."""
        true, sums, squares = self.sums[:3].sum(axis=2).mT
        return list(map(Counts, sums[:, 1:], squares[:, 1:], true[:, 0]))

    def variance(self, factors: Iterable[float], normalised: bool) -> Float[Array, "universe reco"]:
        """That of the partners' counts and these, added up with some factors.

        Args:
            normalised: with each column scaled to the total that it has in the first partner, as in a response.
        """
        members = [*self.partners, self]
        totals = [each.totals for each in members]
        scales = [k * ratio(totals[0], own) ** normalised for k, own in zip(factors, totals, strict=True)]
        variance = [
            scale * (scale * each.sums[2] + 2 * sum(map(np.multiply, scales, each.sums[3:])))
            for scale, each in zip(scales, members, strict=True)
        ]
        return functools.reduce(np.add, variance).sum(axis=1)[1:].T.clip(0)
