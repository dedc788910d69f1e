"""Events in memory, and the one way in which they are checked."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, is_traced, warn, xp
from jaxunfold.detector.binning import Binning, Numbered
from jaxunfold.detector.columns import Columns, Events, as_column, as_mask

# The true bins of events that are only counted.
NO_TRUTH = Numbered(1)
PLACEHOLDERS = (-99, -999, -9999, -99999, -999999, 999, 9999, 99999, 999999)


class EventSample(NamedTuple):
    """Some events of a `Simulation`, where the fields are described. `detected` may be True for all events."""

    true: Events | None
    reco: Events
    weights: Events | None = None
    detected: Events | None = None
    fiducial: Events | None = None
    reco_weights: Events | None = None

    def columns(self, true_bins: Binning, reco_bins: Binning) -> tuple[Columns, Columns, Bool[Array, " event"]]:
        """The checked true and reco columns of events in memory, and which were detected.

        A fake has a NaN among its true columns.
        """
        length = sum(lengths(self.reco)) if len(reco_bins.species) > 1 else max(lengths(self.reco), default=0)
        detected, fiducial = (
            np.ones(length, bool) if flags is None or flags is True else as_mask(name, flags, length)
            for name, flags in (("detected", self.detected), ("fiducial", self.fiducial))
        )
        reco = reco_bins.columns("reco", self.reco, detected, nan=self.detected is None)
        for column in reco:
            detected = detected & ~xp.isnan(column) & ~_missing("reco", column, detected, "not detected")
        if true_bins is NO_TRUTH:
            return [np.zeros(length)], reco, detected
        if self.true is None:
            raise InputError("these events have no truth, so they make no response. To vary a background, say of=")
        true = true_bins.columns("true", self.true, None if self.fiducial is None else fiducial, nan=True)
        if len(true[0]) != length:
            raise InputError(f"true and reco must hold the same events, but hold {len(true[0])} and {length}")
        for column in true:
            fiducial = fiducial & ~_missing("true", column, fiducial, "not fiducial")
        if is_traced(fiducial) or not fiducial.all():
            true = [xp.where(fiducial, column, np.nan) for column in true]
        return true, reco, detected

    def checked_weights(self, true: Columns, detected: Array) -> tuple[Array | None, Array | None]:
        """`weights` and `reco_weights`, for the events of `columns`."""

        def checked(name: str, needed: Array | None) -> Float[Array, " event"] | None:
            if (given := getattr(self, name)) is None:
                return None
            column = as_column(name, given, len(detected), needed)
            refuse_placeholders(name, column, needed)
            return column

        needed = None if self.reco_weights is None else ~is_fake(true)
        return checked("weights", needed), checked("reco_weights", detected)


def lengths(field: object) -> list[int]:
    """The number of events in each column of a field that is in memory."""
    if isinstance(field, Mapping) or (isinstance(field, tuple) and field and np.iterable(field[0])):
        return [n for column in (field.values() if isinstance(field, Mapping) else field) for n in lengths(column)]
    return [len(field)] if np.iterable(field) and not isinstance(field, str) else []  # type: ignore[arg-type]


def is_fake(true: Columns) -> Bool[Array, " event"]:
    return functools.reduce(xp.logical_or, map(xp.isnan, true))


def placeholder(column: Array, used: Array | None = None) -> int | None:
    """Any of `PLACEHOLDERS` that more of the `used` events have than have another value within 5% of it."""
    if is_traced(column, used) or (column.min(initial=0) > -99 and column.max(initial=0) < 999):
        return None
    for value in PLACEHOLDERS:
        if (column == value).any():
            own = np.asarray(column if used is None else column[used], float)
            if 2 * (own == value).sum() > (abs(own / value - 1) < 0.05).sum():
                return value
    return None


def refuse_placeholders(name: str, weights: Array, used: Array | None) -> None:
    """A weight of 999 may be meant."""
    if (value := placeholder(weights, used)) and value < 0:
        raise InputError(f"{name} holds {value}, a placeholder: give those events a weight, or deselect them")


def _missing(name: str, column: Array, used: Array, meaning: str) -> Bool[Array, " event"] | np.bool_:
    if (value := placeholder(column, used)) is None:
        return np.False_
    warn(f"{name} holds {value}, which is taken for a placeholder: those events count as {meaning}. Flag them so")
    return (found := column == value) | _missing(name, column, used & ~found, meaning)
