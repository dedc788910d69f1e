"""From a `Simulation` to checked columns of numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, Int, as_numbers, xp
from jaxunfold.detector import NO_TRUTH, Binning, Events, Simulation
from jaxunfold.detector.columns import Columns, Units, as_columns, column_names, column_units
from jaxunfold.detector.sample import EventSample, is_fake
from jaxunfold.detector.variations import MOST_WEIGHTS

# With more, the products of pairs alone are too many.
MOST_VARIABLES = 40

Feature: TypeAlias = Callable[[dict[str, Array]], Events]
Features: TypeAlias = Feature | tuple[Feature | None, Feature | None] | None


class Variables(Binning):
    """The columns of one level, as a single bin that holds every event."""

    labels: tuple[str, ...] = eqx.field(static=True)
    units: Units = eqx.field(static=True)
    size = 1

    @classmethod
    def of(cls, level: str, table: Events | None) -> Variables:
        if table is None:
            raise InputError(f"the simulation needs {level} columns")
        units = column_units(level, table)
        return cls(column_names(table) or ("",) * len(units), units)

    @property
    def ndim(self) -> int:
        return len(self.units)

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        return np.zeros(len(columns[0]), int)

    def table(self, columns: Columns, feature: Feature | None) -> dict[str, Array]:
        """The `columns` by name, and what `feature` makes of them."""
        table = {label or f"x{k}": each for k, (label, each) in enumerate(zip(self.labels, columns, strict=True))}
        if feature is not None:
            made = feature(dict(table))
            units = column_units("features", made)
            names = column_names(made) or [f"feature{k}" for k in range(len(units))]
            if twice := table.keys() & set(names):
                raise InputError(f"features must have names of their own, but {min(twice)!r} is a variable")
            table |= zip(
                names, (xp.asarray(each) for each in as_columns("features", made, units, nan=True)), strict=True
            )
        if len(table) > MOST_VARIABLES:
            raise InputError(f"reweight takes up to {MOST_VARIABLES} variables and features, not {len(table)}")
        return table


class Rows(NamedTuple):
    """Events. Only a simulated signal has `true` columns, which are NaN for a fake.

    Attributes:
        weights, reco_weights: with a column for each universe. They count only where the event is at that level.
        counted: whether the event is part of the true spectrum.
        signs: random ones, by which the simulation's noise is summed into a few modes.
    """

    true: tuple[Array, ...]
    reco: tuple[Array, ...]
    weights: Float[Array, "event universe"]
    reco_weights: Float[Array, "event universe"]
    counted: Bool[Array, " event"]
    detected: Bool[Array, " event"]
    signs: Int[Array, " event"]

    @property
    def size(self) -> int:
        return len(self.signs)

    @property
    def at_true(self) -> Float[Array, "event universe"]:
        return xp.where(self.counted[:, None], self.weights, 0.0)

    @property
    def at_reco(self) -> Float[Array, "event universe"]:
        return xp.where(self.detected[:, None], self.reco_weights, 0.0)

    def take(self, index: slice | Array) -> Rows:
        return jax.tree.map(lambda column: column[index], self)

    def thinned(self, most: int) -> Rows:
        """Evenly spaced events, no more than `most`, whose weights stand for all."""
        stride = -(-self.size // most) or 1
        some = self.take(slice(None, None, stride))
        return some._replace(weights=stride * some.weights, reco_weights=stride * some.reco_weights)


def joined(parts: list[Rows]) -> Rows:
    return jax.tree.map(lambda *columns: xp.concatenate(columns), *parts) if parts[1:] else parts[0]


class Reader:
    """Reads any sample with the variables of the nominal simulation, and adds the user's features."""

    def __init__(self, simulation: Simulation, features: Features):
        if not isinstance(simulation, Simulation):
            raise InputError("reweight needs a Simulation, such as ju.Simulation(true, reco)")
        first = simulation.at(next(simulation.chunks(2**16)))
        self.true, self.reco = Variables.of("true", first.true), Variables.of("reco", first.reco)
        self.features = features if isinstance(features, tuple) else (features, features)
        if len(self.features) != 2 or not all(each is None or callable(each) for each in self.features):
            raise InputError("features must be a function of the columns, or a pair: one for true and one for reco")
        self.names: tuple[str, ...] = ()
        # How many events the nominal simulation has apart, as `generated`.
        self.generated = max(chunk.rows.stop for chunk in simulation.truth.chunks()) if simulation.truth else 0

    def whole(self, name: str, sample: Simulation, is_signal: bool) -> Rows:
        """All events of a sample with one weight each. Columns in memory are not copied."""
        found = joined(list(self.parts(name, sample, is_signal, 2**62)))
        if found.weights.shape[1] > 1:
            raise InputError(f"{name} must have one weight for each event: universes go into a Variation")
        return found

    def parts(self, name: str, sample: Simulation, is_signal: bool, rows: int = MOST_WEIGHTS) -> Iterator[Rows]:
        """Where all generated events are given apart, they come first, and only they are `counted`."""
        if is_signal and sample.generated is not None and not sample.truth:
            raise InputError(f"{name}: without bins, generated must be events, as Simulation(true, None, weights)")
        if sample.softness:
            raise InputError(f"{name}: reweight has no edges to soften, and its gradients pass without soft")
        random = np.random.default_rng(0)
        for each in filter(None, [sample.truth if is_signal else None, sample]):
            for chunk in each.chunks(rows // each.universes):
                try:
                    yield self._rows(each.at(chunk), is_signal, is_signal and not each.truth, random)
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None

    def _rows(self, events: EventSample, is_signal: bool, counts: bool, random: np.random.Generator) -> Rows:
        true, reco, detected = events.columns(self.true if is_signal else NO_TRUTH, self.reco)
        size = len(detected)
        is_true = ~is_fake(true)
        levels = [
            self.true.table(true, self.features[0]) if is_signal else {},
            self.reco.table(reco or [np.zeros(size)] * self.reco.ndim, self.features[1]),
        ]
        self.names = self.names or tuple(levels[0])
        for table, given, used in zip(levels, (self.true, self.reco), (is_true, detected), strict=True):
            for label in list(table)[given.ndim :]:
                as_columns(f"feature {label!r}", table[label], (None,), detected=used)
        given_weights: tuple[Events | None, ...] = (events.weights, events.reco_weights)
        if all(getattr(each, "ndim", 1) < 2 for each in given_weights):
            given_weights = events.checked_weights(true, detected)
        weights, reco_weights = (
            None if each is None else as_numbers("weights", each).reshape(size, -1) for each in given_weights
        )
        weights = np.broadcast_to(1.0, (size, 1)) if weights is None else weights
        weights, reco_weights = xp.broadcast_arrays(weights, weights if reco_weights is None else reco_weights)
        signs = 1 - 2 * random.integers(2, size=size, dtype=np.int8)
        true, reco = (tuple(table.values()) for table in levels)
        return Rows(true, reco, weights, reco_weights, is_true & counts, detected, signs)
