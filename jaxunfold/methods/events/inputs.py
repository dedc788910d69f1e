"""From events to the arguments of any method, for each observable, in one pass."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxunfold._core import InputError, replace
from jaxunfold.detector import (
    NO_TRUTH,
    Binning,
    CellSums,
    Counts,
    EventCollector,
    Events,
    NamedBins,
    Response,
    ResponseBuilder,
    Simulation,
    Task,
    in_one_pass,
    named_bins,
)
from jaxunfold.detector.columns import column_names
from jaxunfold.errors import UnfoldingWarning
from jaxunfold.methods.events.pairs import Pairs
from jaxunfold.methods.events.reco_bins import chosen_reco_bins
from jaxunfold.model import UNNAMED, BackgroundLike, Model, Systematic, Variation

Backgrounds: TypeAlias = Simulation | Mapping[str, Simulation | Mapping[str, BackgroundLike]] | None
Source: TypeAlias = Systematic | Variation | Mapping[str, Systematic]


class Inputs(NamedTuple):
    """The first arguments of `unfold`."""

    response: Response
    counts: Counts
    background: dict[str, BackgroundLike] | None
    systematics: list[Systematic]


class BinnedEvents:
    """What `unfold_events` makes of its arguments, which are described there.

    Attributes:
        inputs: for each observable.
        measured, simulated: the events that observables share, of the data, and of the signal and each background.
    """

    def __init__(
        self,
        simulation: Simulation,
        measured: Events | Simulation | None,
        observables: Mapping[str, NamedBins],
        background: Backgrounds = None,
        systematics: Source | Iterable[Source] = (),
        reco_bins: Mapping[str, NamedBins] | None = None,
    ):
        if not isinstance(simulation, Simulation) or not isinstance(observables, Mapping) or not observables:
            raise InputError('give a Simulation, the measured events, and bins by observable, such as {"pt": edges}')
        given = reco_bins or {}
        if not isinstance(given, Mapping) or given.keys() - observables.keys():
            raise InputError(f"reco_bins must be a dict for some of the observables {list(observables)}")
        true = {name: named_bins(f"observable {name!r}", bins, (name,)) for name, bins in observables.items()}
        reco = chosen_reco_bins(simulation, {name: bins for name, bins in true.items() if name not in given})
        reco |= {name: named_bins(f"reco_bins[{name!r}]", given[name], true[name].axis_labels) for name in given}
        if not isinstance(background, Mapping) or background.keys() == true.keys():
            background = {} if background is None else {UNNAMED: background}  # type: ignore[dict-item]
        if not isinstance(measured, Simulation | None):
            measured = Simulation(None, measured, detected=True)
        samples = {None: simulation} | {key: each for key, each in background.items() if isinstance(each, Simulation)}
        listed = [systematics] if isinstance(systematics, Systematic | Variation | Mapping) else systematics
        sources = [assigned(each, samples) if isinstance(each, Variation) else each for each in listed]
        if len({bins.axis_labels for bins in true.values()}) > 1 and column_names(simulation.reco):  # type: ignore[arg-type]
            varied = (sample for each in sources if isinstance(each, Variation) for sample in each.samples)
            for sample in filter(None, [measured, *samples.values(), *varied]):
                is_named = callable(sample.reco) or column_names(sample.reco)  # type: ignore[arg-type]
                if not (is_named and isinstance(sample.generated, Simulation | Mapping | None)):
                    raise InputError("one array cannot serve several observables: give columns or totals by name")

        sums = [_Observable(name, true[name], reco[name], samples, measured, sources) for name in true]
        self.simulated = [Pairs([each.samples[key] for each in sums]) for key in samples]
        self.measured = [Pairs(each.sums, expected=True) for each in self.simulated]
        if measured:
            self.measured = [Pairs([each.measured for each in sums if each.measured])]
        # The tasks of one sample follow each other, so that its weights are computed once.
        tasks = [task for own in zip(*(each.tasks for each in sums), strict=True) for task in own]
        if len(sums) > 1:
            pairs = filter(None, [*self.simulated, *self.measured, self.simulated[0].truth])
            tasks += [("events", each.sums[0].sample, each.add) for each in pairs]
        in_one_pass(tasks)
        self.inputs = {}
        for each in sums:
            with about(each.name):
                self.inputs[each.name] = each.inputs(background, sources)


def expected_counts(response: Response, background: BackgroundLike | None) -> Counts:
    return Counts(Model(response, background=background).fold(np.asarray(response.simulated)))


@contextlib.contextmanager
def about(observable: str) -> Iterator[None]:
    """Puts its name on errors and warnings."""
    try:
        with warnings.catch_warnings(record=True, action="always", category=UnfoldingWarning) as caught:
            yield
    except InputError as error:
        raise InputError(f"observable {observable!r}: {error}") from None
    for each in caught:
        warnings.warn(f"observable {observable!r}: {each.message}", each.category, 4)


def assigned(variation: Variation, samples: Mapping[str | None, Simulation]) -> Variation:
    """With the name of the sample whose events it shares."""
    first = variation.samples[0]
    shared = [
        key
        for key, each in samples.items()
        if each.source == first.source and (each.true is None) == (first.true is None)
    ]
    if variation.of or not shared:
        return variation
    if shared[1:]:
        raise InputError(f"variation {variation.name!r} fits several samples: give backgrounds no truth, and say of=")
    return dataclasses.replace(variation, of=shared[0])


class _Observable:
    """The sums of all samples in the bins of one observable. Among the `samples`, the signal has the name None."""

    def __init__(
        self,
        name: str,
        true: Binning,
        reco: Binning,
        samples: Mapping[str | None, Simulation],
        measured: Simulation | None,
        sources: Sequence[Source],
    ):
        self.name = name
        self.signal = samples[None]
        self.builder = ResponseBuilder(true, reco)
        counter = EventCollector(NO_TRUTH, reco)
        self.measured = CellSums(measured, counter) if measured else None
        self.samples = {
            key: CellSums(each, counter if key else EventCollector(true, reco, fine=False))
            for key, each in samples.items()
        }
        self.tasks: list[Task] = [
            (label, each, lambda chunk, each=each: self.builder.fill(each.at(chunk)))  # type: ignore[misc]
            for label, each in (("simulation", self.signal), ("generated", self.signal.truth))
            if each
        ]
        for key, sums in [*self.samples.items(), ("measured", self.measured)]:
            self.tasks += sums.tasks(key or "simulation") if sums else []
        self.varied = {}
        for each in sources:
            if isinstance(each, Variation):
                self.varied[each] = each.sums(true, reco, self.samples.get(each.of))
                self.tasks += each.tasks(self.varied[each])

    def inputs(self, backgrounds: Mapping[str, object], sources: Sequence[Source]) -> Inputs:
        def own(label: str, given: object) -> Any:
            if not isinstance(given, Mapping) or self.name not in given:
                raise InputError(f"{label} must be a dict by observable, and have {self.name!r}")
            return given[self.name]

        def counted(sums: CellSums) -> Counts:
            counts, *more = sums.counts()
            if more:
                raise InputError("measured events and backgrounds have one weight each: universes go into a Variation")
            return counts

        def systematic(source: Source) -> Systematic:
            if isinstance(source, Variation):
                return source.systematic(self.varied[source], response, self.name)
            return source if isinstance(source, Systematic) else own("what is no Systematic or Variation", source)

        response = self.builder.response(self.signal.totals(self.name))
        background = {
            key: counted(self.samples[key]) if key in self.samples else own(f"{key!r}, being no Simulation,", each)
            for key, each in backgrounds.items()
        } or None
        if self.measured is None:
            counts = expected_counts(response, background)
        else:
            counts = counted(self.measured)
            if np.array_equal(counts, counts.variances()):
                counts = replace(counts, variance=None)
        return Inputs(response, counts, background, list(map(systematic, sources)))
