"""Simulated events, in memory or in files, and their responses."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from jaxunfold._core import Array, ArrayLike, InputError, aligned, as_floats, is_traced, replace, xp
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
        if isinstance(field, int | float | np.number):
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
    """Simulated events: what was true of each, and what was measured.

    It holds the columns without copying them. Pass it to `unfold_events`, or take its `response` for any other method.

    For events in files, give a `source`. Each of the first six arguments is then the name of a column of its tables, or
    a function of a table. `true` and `reco` may also be dicts of those. Memory is that of one table, however many there
    are. In `unfold_events`, one pass fills the responses and variations of all observables, for all samples that have
    the same `source`. To choose reco bins, it reads the start of the signal before that.

    Args:
        true: named columns (a dict, a DataFrame, or any table that `ju.io` reads), or one array for a single quantity.
            An observable takes the columns of its name from both `true` and `reco`. An event whose truth is NaN is a
            fake. For backgrounds and measured events, give None.
        reco: the same events as they were measured. It may be NaN where they were not `detected`.
        weights: the events' weights, or one number for all. They hold at the true level and, without `reco_weights`,
            at the reco level too.
        detected: which events pass the selection. Without it, an event is lost for each observable whose `reco` is NaN.
        fiducial: which events are signal; by default all. The others are fakes if they are detected.
        reco_weights: the whole weight of each detected event at the reco level.
        generated: if these are only the selected events, all generated ones, as `Simulation(true, None, weights)`.
            Or their totals per true bin, as for `Response.from_events`; for `unfold_events`, in a dict by observable.
            Without it, you get the spectrum of the events that you gave.
        source: a function that starts a new pass over the events, and gives one table after another, from any number
            of files. An example is `lambda: ju.io.iter_table("signal.root:events")`.
        softness: is set by `soft`.

    Examples:
        The same events, in memory and from a file:

        >>> in_memory = ju.Simulation({"pt": np.array([0.5, 1.5, 1.6])}, {"pt": np.array([0.4, 1.4, np.nan])})
        >>> np.savez("signal.npz", gen_pt=[0.5, 1.5, 1.6], pt=[0.4, 1.4, np.nan])
        >>> in_file = ju.Simulation({"pt": "gen_pt"}, {"pt": "pt"}, source=lambda: ju.io.iter_table("signal.npz"))
        >>> print(*(each.response({"pt": [0, 1, 2]}, [0, 1, 2]).efficiency for each in (in_memory, in_file)))
        [1.  0.5] [1.  0.5]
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
        """Gives the same events with other weights, flags or columns, as a `Variation` needs them.

        Named columns that are not given stay as they are. If `generated` holds events, a change of `true`, `weights` or
        `fiducial` changes those too, so it is refused unless you also give `generated`.

        Args:
            **fields: new values of `true`, `reco`, `weights`, `detected`, `fiducial`, `reco_weights` or `generated`.

        Examples:
            >>> simulation = ju.Simulation(np.array([0.5, 1.5]), np.array([0.4, 1.4]))
            >>> print(simulation.replace(reco_weights=0.9).response([0, 1, 2], [0, 1, 2]).efficiency)
            [0.9 0.9]
        """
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
        """Gives these events with soft bin edges, so that gradients pass through their `response`.

        A hard bin has no gradient with respect to where an event lies. So each reco edge becomes a logistic step, and
        each event is shared among the bins, as in `soft_histogram`. Gradients then reach the reco values, both weights,
        the edges, and `detected`, which may now hold probabilities such as those of `soft_cut`.

        What `replace` makes of soft events is soft too, and serves a `Variation`. `Systematic.from_events` takes them
        as `reco`. A soft response has no fine bins or shells. It is for optimising: make the final one with hard bins
        and independent events.

        Args:
            width: the scale of the step at each reco edge; on several axes, it may be one number for each.
            true_width: softens the true edges too, if they lie along one axis.
            fraction: for a minibatch, its share of all events. The response then has the totals and the variance of
                the whole sample, which is also what `generated` must describe. The matrix keeps the batch's noise.

        Examples:
            How the share of the first true bin's events that stay in it changes with a shift of the reco values:

            >>> import jax
            >>> def staying(shift):
            ...     events = ju.Simulation(np.array([0.9, 1.5]), np.array([1.0, 1.5]) + shift)
            ...     return events.soft(0.05).response([0, 1, 2], [0, 1, 2]).matrix[0, 0]
            >>> print(jax.jit(jax.grad(staying))(0.0).round(1))
            -5.0
        """
        fraction = as_floats("fraction", fraction, (), positive=True)
        if not is_traced(fraction) and fraction > 1:
            raise InputError(f"fraction is a minibatch's share of all events, so it is at most 1, not {fraction:g}")
        return dataclasses.replace(self, softness=Softness(width, true_width, fraction))

    def soft_sums(self, reco_bins: Binning) -> list[Array]:
        """What each soft event adds to each reco bin's sum of weights, and to that of their squares: [reco, event]."""
        if not self.softness:
            raise InputError("these events must be soft: call simulation.soft(width)")
        parts = (self.softness.measured(self.at(chunk), NO_TRUTH, reco_bins)[2:] for chunk in self.chunks(sys.maxsize))
        return list(map(xp.hstack, zip(*parts, strict=True)))

    def chunks(self, rows: int = CHUNK) -> Iterator[Chunk]:
        """Starts one pass over the events, for a loop of your own.

        Args:
            rows: the most events in one chunk. A longer table of the `source` is cut up.

        Yields:
            Chunks to pass to `at`. Each serves every simulation with the same `source`, such as those from `replace`.

        Examples:
            >>> simulation = ju.Simulation(np.arange(5.0), np.arange(5.0))
            >>> [len(simulation.at(chunk).true) for chunk in simulation.chunks(rows=2)]
            [2, 2, 1]
        """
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
        """Reads the columns, weights and flags of one chunk of the events.

        Args:
            chunk: one of those that `chunks` gives.

        Returns:
            A named tuple of `true`, `reco`, `weights`, `detected`, `fiducial` and `reco_weights`. What the simulation
                was not given is None.

        Examples:
            >>> tables = [{"x": np.array([1.0, 2.0]), "w": np.array([3.0, 4.0])}]
            >>> simulation = ju.Simulation(None, "x", lambda table: 2 * table["w"], source=lambda: tables)
            >>> print(simulation.at(next(simulation.chunks())).weights)
            [6. 8.]
        """
        return EventSample(*(chunk.read(getattr(self, name)) for name in FIELDS))

    def response(
        self,
        true_bins: NamedBins,
        reco_bins: NamedBins,
        *,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        fakes_uncertainty: ArrayLike = 0.0,
    ) -> Response:
        """Makes the response of these events in one pass, by the rules of `Response.from_events`.

        Args:
            true_bins: the edges of each axis by the name of its column, such as `{"pt": edges}`; or any other bins.
            reco_bins: the same for the reco bins. Without names, they take the reco columns that are named like the
                true ones.
            outside_uncertainty: as in `Response.from_events`.
            fakes_uncertainty: as in `Response.from_events`.

        Examples:
            >>> true = {"pt": np.array([0.5, 0.9, 1.5]), "y": np.array([0.1, 2.0, 1.2])}
            >>> simulation = ju.Simulation(true, {"pt": np.array([0.4, 1.1, 1.6])})
            >>> print(simulation.response({"pt": [0, 1, 2]}, [0, 1, 2]).matrix)
            [[0.5 0. ]
             [0.5 1. ]]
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
    """`Response.from_events` in steps, for events that do not fit in memory.

    `add` the events chunk after chunk, then ask for the `response`. Only their sums per bin are kept. A `Simulation`
    with a `source` runs this loop for you.

    Args:
        true_bins: edges, a list with the edges of each axis, or a `Binning`.
        reco_bins: the same for the reco bins.
        fine: False makes no fine bins or shells, unless the reco bins are a tree.

    Examples:
        >>> builder = ju.detector.events.ResponseBuilder([0, 1, 2], [0, 1, 2])
        >>> for true, reco in [([0.5, 1.5], [0.4, 1.6]), ([0.9], [1.1])]:
        ...     builder.add(true, reco)
        >>> print(builder.response().matrix)
        [[0.5 0. ]
         [0.5 1. ]]
    """

    def add(
        self,
        true: Events,
        reco: Events,
        weights: ArrayLike | None = None,
        detected: ArrayLike | None = None,
        *,
        reco_weights: ArrayLike | None = None,
    ) -> None:
        """Adds a chunk of events, given as for `Response.from_events`.

        Args:
            true: the true values.
            reco: what was measured of the same events.
            weights: the events' weights.
            detected: a mask of the events that pass the selection; by default all.
            reco_weights: the whole weight of each detected event at the reco level.

        Examples:
            >>> builder = ju.detector.events.ResponseBuilder([0, 1, 2], [0, 1, 2])
            >>> builder.add([0.5, 1.5], [0.4, 1.6], weights=[2, 3])
            >>> print(builder.response().simulated)
            [2. 3.]
        """
        self.fill(EventSample(true, reco, weights, True if detected is None else detected, reco_weights=reco_weights))

    def response(
        self,
        generated: GeneratedLike | None = None,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        *,
        fakes_uncertainty: ArrayLike = 0.0,
    ) -> Response:
        """Makes the response of the events so far. More may be added afterwards.

        Args:
            generated: if only selected events were added, the totals of all, as in `Response.from_events`.
            outside_uncertainty: as in `Response.from_events`.
            fakes_uncertainty: as in `Response.from_events`.

        Examples:
            >>> builder = ju.detector.events.ResponseBuilder([0, 1, 2], [0, 1, 2])
            >>> builder.add([0.5, 1.5], [0.4, 1.6])
            >>> print(builder.response(generated=[4, 2]).efficiency)
            [0.25 0.5 ]
        """
        return Response.from_parts(self.parts(generated, outside_uncertainty, fakes_uncertainty))
