"""Several binnings as one: those of joined species or data sets."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Self, TypeVar

import equinox as eqx
import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, Int, Sparse, replace, xp
from jaxunfold.detector.binning.base import Binning, Lines, Numbered
from jaxunfold.detector.binning.grid import BinsLike, as_binning
from jaxunfold.detector.columns import Columns, Events, Units, as_columns
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.matrices import blocks, concatenated, entries

Value = TypeVar("Value")


class Stacked(Binning):
    """Named binnings, one after another. Events are given as a dict with the same names."""

    binnings: tuple[Binning, ...]
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, parts: Mapping[str, BinsLike | int]):
        if not parts:
            raise InputError("Stacked needs at least one part")
        self.names = tuple(map(str, parts))
        self.binnings = tuple(
            Numbered(part) if isinstance(part, int) else as_binning(name, part) for name, part in parts.items()
        )

    @property
    def parts(self) -> dict[str, Binning]:
        """The binnings by name."""
        return dict(zip(self.names, self.binnings, strict=True))

    @property
    def slices(self) -> dict[str, slice]:
        """The bins of each part, by name."""
        bounds = itertools.accumulate((part.size for part in self.binnings), initial=0)
        return {name: slice(*ends) for name, ends in zip(self.names, itertools.pairwise(bounds), strict=True)}

    @property
    def size(self) -> int:
        return sum(part.size for part in self.binnings)

    @property
    def ndim(self) -> int:
        return max(part.ndim for part in self.binnings)

    @property
    def axis_labels(self) -> tuple[str, ...]:
        """Those of the parts, if they agree."""
        return _shared((part.axis_labels for part in self.binnings), super().axis_labels)

    @property
    def axis_units(self) -> Units:
        """Those of the parts, if they agree."""
        return _shared((part.axis_units for part in self.binnings), super().axis_units)

    @property
    def species(self) -> tuple[Binning, ...]:
        return self.binnings

    @property
    def ends(self) -> tuple[Float[Array, "bin axis"], Float[Array, "bin axis"]] | None:
        """None unless all parts have edges, on equally many axes."""
        found = [ends for part in self.binnings if part.ndim == self.ndim and (ends := part.ends) is not None]
        if len(found) < len(self.binnings):
            return None
        return xp.concatenate([low for low, _ in found]), xp.concatenate([high for _, high in found])

    @property
    def widths(self) -> Float[Array, " bin"] | None:
        return concatenated([part.widths for part in self.binnings])

    def label(self, index: int) -> str:
        name, span = next((name, span) for name, span in self.slices.items() if index < span.stop)
        return f"{name} {self.parts[name].label(index - span.start)}"

    def lines(self) -> list[Lines]:
        spans = zip(self.binnings, self.slices.values(), strict=True)
        return [(numbers + span.start, edges) for part, span in spans for numbers, edges in part.lines()]

    def subdivided(self, ways: int) -> Self:
        return replace(self, binnings=tuple(part.subdivided(ways) for part in self.binnings))

    def overlap(self, other: Binning) -> Float[Sparse, "bin other_bin"]:
        """Part by part. `other` must have a part of each name, and may have more."""
        if not isinstance(other, Stacked):
            raise self._no_overlap(other)
        if missing := [name for name in self.names if name not in other.names]:
            raise InputError(f"the bins have the part {missing[0]!r}, but are made from the parts {other.names}")
        pattern = entries(1.0 * np.equal.outer(self.names, other.names))
        overlaps = [part.overlap(other.parts[name]) for name, part in self.parts.items()]
        return blocks(pattern, overlaps, *([part.size for part in each.binnings] for each in (self, other)))

    def shares_in(self, other: Binning, totals: Array, like: Array | None = None) -> Float[Sparse, "other_bin bin"]:
        if not isinstance(other, Stacked) or other.names != self.names:
            return other.overlap(self)
        shares = [
            part.shares_in(other.parts[name], totals[self.slices[name]], like if like is None else like[span])
            for part, (name, span) in zip(self.binnings, other.slices.items(), strict=True)
        ]
        sizes = ([part.size for part in each.binnings] for each in (other, self))
        return blocks(entries(np.eye(len(shares))), shares, *sizes)

    def in_units_of(self, other: Binning) -> Stacked:
        if len(other.species) != len(self.binnings):
            return self
        pairs = zip(self.binnings, other.species, strict=True)
        return replace(self, binnings=tuple(part.in_units_of(like) for part, like in pairs))

    def in_order(self, name: str, by_part: Mapping[str, Value] | object) -> list[Value]:
        """The values of a dict that has an entry for each part, in the order of the parts."""
        if not isinstance(by_part, Mapping) or set(map(str, by_part)) != set(self.names):
            found = f"has {list(by_part)}" if isinstance(by_part, Mapping) else "is no dict"
            raise InputError(f"{name} must be a dict with the entries {list(self.names)}, but {found}")
        named = {str(key): value for key, value in by_part.items()}
        return [named[part] for part in self.names]

    def columns(
        self, name: str, x: Events, detected: Bool[Array, " event"] | None = None, *, nan: bool = False
    ) -> list[Float[Array, " event"]]:
        """The bin numbers of the parts' events, one part after another."""
        by_part: list[Events] = self.in_order(name, x)
        indices = []
        for part, events, span in zip(self.binnings, by_part, self.slices.values(), strict=True):
            index = part.index(events)
            indices.append(np.where(index < 0, -1, index + span.start))
        return as_columns(name, np.concatenate(indices), (None,), None, detected)

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        return columns[0].astype(np.intp)

    def count(self, x: Events, weights: Events | None = None) -> Counts:
        events: list[Events] = self.in_order("events", x)
        given: list[Events | None] = [None] * len(events) if weights is None else self.in_order("weights", weights)
        return Counts.join([part.count(own, w) for part, own, w in zip(self.binnings, events, given, strict=True)])


def as_reported(name: str, bins: BinsLike | Mapping[str, BinsLike], own: Binning) -> Binning:
    """New bins for a spectrum in its `own`, with their units and, unless the new ones have any, their labels.

    For joined species, edges serve them all, and a dict gives those of some; the others keep their own.
    """
    if isinstance(own, Stacked):
        given = bins.parts if isinstance(bins, Stacked) else bins
        if isinstance(bins, Mapping):
            given = own.parts | dict(bins)
        elif not isinstance(given, Mapping):
            given = dict.fromkeys(own.names, given)
        for species in given.keys() - set(own.names):
            raise InputError(f"{name} names the species {species!r}, but there are only {list(own.names)}")
        return Stacked({key: as_reported(f"{name}[{key!r}]", part, own.parts[key]) for key, part in given.items()})
    if isinstance(bins, Mapping):
        raise InputError(f"{name} can be a dict only for joined species")
    found = as_binning(name, bins).in_units_of(own)
    unnamed = not any(found.axis_labels) and all(own.axis_labels) and found.ndim == own.ndim
    return replace(found, labels=own.axis_labels) if unnamed and found.ends is not None else found


def _shared(values: Iterable[Value], otherwise: Value) -> Value:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else otherwise
