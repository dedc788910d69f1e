"""Simulated events, in memory or in files, and their responses."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from jaxunfold._core import Array, ArrayLike, InputError, aligned, as_floats, replace, xp
from jaxunfold.detector.binning import Binning, BinsLike, Boxes, as_binning
from jaxunfold.detector.binning.lookup import CHUNK
from jaxunfold.detector.collector import EventCollector
from jaxunfold.detector.columns import Events, column_names
from jaxunfold.detector.generated import GeneratedLike
from jaxunfold.detector.outside import OUTSIDE_UNCERTAINTY
from jaxunfold.detector.response import Response
from jaxunfold.detector.sample import NO_TRUTH, EventSample
from jaxunfold.detector.soft import SoftCollector, Softness

# Bins, or the edges of each axis by the name of its column.
NamedBins: TypeAlias = BinsLike | Mapping[str, ArrayLike]
Table: TypeAlias = Mapping[str, Events]
# Events, or how to get them from a table: by the name of a column, or by a function.
Field: TypeAlias = Events | Callable[[Table], Events] | Mapping[str, "Field"]
FIELDS = EventSample._fields


@dataclasses.dataclass(eq=False)
class Chunk:
    """Some events: their part of a source's `table`, and their `rows` among all."""

    table: Table
    rows: slice

    def read(self, field: Any) -> Any:
        """The values of a `Field` for these events."""
        if field is None or field is True:
            return field
        if isinstance(field, int | float):
            return np.full(self.rows.stop - self.rows.start, field)
        if isinstance(field, str):
            if field not in (names := column_names(self.table) or ()):
                raise InputError(f"the source has no column {field!r}, only {list(names)[:20]}")
            return self.table[field]
        if isinstance(field, Mapping):
            return {name: self.read(column) for name, column in field.items()}
        if isinstance(field, tuple) and np.iterable(field[0]):
            return tuple(map(self.read, field))
        return field(self.table) if callable(field) else getattr(field, "iloc", field)[self.rows]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """Simulated events: what was true of each, and what was measured. Nothing is copied.

    Args:
        true: named columns (a dict, a DataFrame, or what `ju.io` reads), or one array. An event whose truth is NaN is
            a fake. Backgrounds and measured events have None.
        reco: the same events as they were measured. It may be NaN where they were not `detected`.
        weights: at the true level and, without `reco_weights`, at the reco level too. One number serves all events.
        detected: which events pass the selection; by default those whose `reco` is not NaN.
        fiducial: which events belong to the signal; by default all. The others are fakes if they are detected.
        reco_weights: the whole weight of each detected event at the reco level.
        generated: where these are only the selected events, all generated ones, as `Simulation(true, None, weights)`.
            Or the totals per true bin, as for `Response.from_events`; for `unfold_events` a dict by observable.
        source: for events in files, a function that starts a pass over them, and gives one table after another.
            Any column above may then be the name of a column of those tables, or a function of a table.
        softness: is set by `soft`.

    Example:
        ```py
        simulation = ju.Simulation({"pt": true_pt}, {"pt": reco_pt}, weights, passed)
        from_files = ju.Simulation(
            {"pt": "true_pt"},
            {"pt": "reco_pt"},
            lambda table: table["w_mc"] * table["w_sf"],
            "passed",
            source=lambda: ju.io.iter_table("signal.root:events"),
        )
        ```
    """

    true: Field | None
    reco: Field | None
    weights: Field | None = None
    detected: Field | None = None
    _: dataclasses.KW_ONLY
    fiducial: Field | None = None
    reco_weights: Field | None = None
    generated: Simulation | GeneratedLike | None = None
    # Events in memory have a source of their own, which gives one table without columns.
    source: Callable[[], Iterable[Table]] = dataclasses.field(default_factory=lambda: functools.partial(list, [{}]))
    softness: Softness | None = None

    def __post_init__(self) -> None:
        vars(self).update(zip(FIELDS, aligned(**{name: getattr(self, name) for name in FIELDS}), strict=True))
        if not callable(self.source):
            raise InputError("source must be a function that starts a new pass, such as lambda: iter_table(file)")
        if self.truth and self.truth.reco is not None:
            vars(self)["generated"] = dataclasses.replace(self.truth, reco=None, detected=None, reco_weights=None)
        found = {name: set(own) for name in FIELDS if (own := _lengths(getattr(self, name)))}
        if len(set().union(*found.values())) > 1:
            raise InputError(f"all columns must hold the same events, but their lengths are {found}")

    @property
    def truth(self) -> Simulation | None:
        """`generated`, if that is given as events."""
        return self.generated if isinstance(self.generated, Simulation) else None

    @property
    def universes(self) -> int:
        """How many weights each event has, as far as that shows before any is read."""
        return max(math.prod(getattr(each, "shape", ())[1:]) for each in (self.weights, self.reco_weights))

    def totals(self, observable: str) -> GeneratedLike | None:
        """`generated`, if that is given as totals."""
        given: Any = None if self.truth else self.generated
        if not isinstance(given, Mapping):
            return given
        if observable not in given:
            raise InputError(f"generated has the totals of {list(given)} only")
        return given[observable]

    def replace(self, **fields: Any) -> Self:
        """The same events with other weights, flags or columns. Named columns that are not given stay as they are."""
        if unknown := fields.keys() - {*FIELDS, "generated"}:
            raise InputError(f"replace takes {', '.join(FIELDS)} and generated, not {sorted(unknown)}")
        if self.truth and "generated" not in fields and (changed := fields.keys() & {"true", "weights", "fiducial"}):
            raise InputError(f"{min(changed)} changes the generated events too: give generated=generated.replace(...)")
        for name in fields.keys() & {"true", "reco"}:
            old, new = getattr(self, name), fields[name]
            if isinstance(new, Mapping) and (names := column_names(old)):
                if unknown := new.keys() - set(names):
                    raise InputError(f"{name} has no columns {sorted(unknown)} to replace, only {list(names)}")
                fields[name] = {key: old[key] for key in names} | dict(new)
        return dataclasses.replace(self, **fields)

    def soft(self, width: ArrayLike, true_width: ArrayLike | None = None, *, fraction: ArrayLike = 1.0) -> Self:
        """These events for training: gradients pass through their `response`, and through any `Variation` of them.

        `detected` may then hold probabilities, as from `soft_cut`.

        Args:
            width: each reco edge becomes a logistic step of this scale; on several axes, one number for each.
            true_width: softens the true edges too.
            fraction: for a minibatch, its share of all events. The response then has the totals and the variance of
                the whole sample, which is what `generated` must describe.

        Example:
            ```py
            batch = ju.Simulation(true[rows], network(features[rows])).soft(0.05, fraction=len(rows) / len(true))
            response = batch.response(true_edges, reco_edges)
            ```
        """
        fraction = as_floats("fraction", fraction, (), positive=True)
        return dataclasses.replace(self, softness=Softness(width, true_width, fraction))

    def soft_sums(self, reco_bins: Binning) -> list[Array]:
        """What each soft event adds to each reco bin's sum of weights, and to that of their squares: [reco, event]."""
        if not self.softness:
            raise InputError("these events must be soft: call simulation.soft(width)")
        parts = (self.softness.measured(self.at(chunk), NO_TRUTH, reco_bins)[2:] for chunk in self.chunks(sys.maxsize))
        return list(map(xp.hstack, zip(*parts, strict=True)))

    def chunks(self, rows: int = CHUNK) -> Iterator[Chunk]:
        """One pass over the events. A chunk serves every simulation with the same `source`, and so the same events."""
        start = 0
        for table in self.source():
            length = max(_lengths(table) or _lengths(self.reco) or _lengths(self.true), default=0)
            for first in range(0, length, rows):
                last = min(first + rows, length)
                yield Chunk(Chunk({}, slice(first, last)).read(table), slice(start + first, start + last))
            start += length
        if not start:
            raise InputError("there are no events. Names and functions of columns need a source, which starts anew")

    def at(self, chunk: Chunk) -> EventSample:
        """The columns, weights and flags of one of the `chunks`."""
        return EventSample(*(chunk.read(getattr(self, name)) for name in FIELDS))

    def response(
        self,
        true_bins: NamedBins,
        reco_bins: NamedBins,
        *,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        fakes_uncertainty: ArrayLike = 0.0,
    ) -> Response:
        """What `Response.from_events` gives for these events, in one pass.

        Args:
            true_bins: the edges of each axis by the name of its column, such as `{"pt": edges}`; or any bins.
            reco_bins: likewise. Without names, they take the reco columns that are named like the true ones.
        """
        true = named_bins("true_bins", true_bins)
        shared = set(true.axis_labels) <= set(column_names(self.reco) or ())  # type: ignore[arg-type]
        bins = true, named_bins("reco_bins", reco_bins, true.axis_labels * shared)
        collector = SoftCollector(*bins, self.softness) if self.softness else EventCollector(*bins)
        for sample in filter(None, [self, self.truth]):
            # A trace would hold a copy of its program for each chunk.
            for chunk in sample.chunks(sys.maxsize if self.softness else CHUNK):
                collector.fill(sample.at(chunk))
        totals = self.totals(" ".join(true.axis_labels))
        return Response.from_parts(collector.parts(totals, outside_uncertainty, fakes_uncertainty))


def _lengths(field: object) -> list[int]:
    """The number of events in each column of a field that is in memory."""
    if isinstance(field, Mapping) or (isinstance(field, tuple) and field and np.iterable(field[0])):
        return [n for column in (field.values() if isinstance(field, Mapping) else field) for n in _lengths(column)]
    return [len(field)] if np.iterable(field) and not isinstance(field, str) else []  # type: ignore[arg-type]


def named_bins(name: str, bins: NamedBins, labels: tuple[str, ...] = ()) -> Binning:
    """A binning whose axes have their own names, or else these `labels` if there is one for each."""
    if isinstance(bins, Mapping):
        labels, bins = tuple(bins), list(bins.values())
    found = as_binning(name, bins)
    unnamed = isinstance(found, Boxes) and not found.labels and len(labels) == found.ndim and all(labels)
    return replace(found, labels=labels) if unnamed else found


class ResponseBuilder(EventCollector):
    """`Response.from_events` in steps: `add` the events chunk after chunk, then ask for the `response`."""

    def add(
        self,
        true: Events,
        reco: Events,
        weights: ArrayLike | None = None,
        detected: ArrayLike | None = None,
        *,
        reco_weights: ArrayLike | None = None,
    ) -> None:
        """Adds events; the arguments are those of `Response.from_events`."""
        self.fill(EventSample(true, reco, weights, True if detected is None else detected, reco_weights=reco_weights))

    def response(
        self,
        generated: GeneratedLike | None = None,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        *,
        fakes_uncertainty: ArrayLike = 0.0,
    ) -> Response:
        """The response of the events so far; the arguments are those of `Response.from_events`."""
        return Response.from_parts(self.parts(generated, outside_uncertainty, fakes_uncertainty))
