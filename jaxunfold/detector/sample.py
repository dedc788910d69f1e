"""Events in memory, and the one way in which they are checked."""

from __future__ import annotations

import functools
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
    reco: Events | None
    weights: Events | None = None
    detected: Events | None = None
    fiducial: Events | None = None
    reco_weights: Events | None = None

    def columns(self, true_bins: Binning, reco_bins: Binning) -> tuple[Columns, Columns, Bool[Array, " event"]]:
        """The checked true and reco columns of events in memory, and which were detected.

        A fake has a NaN among its true columns. Without `reco`, no event is detected.
        """
        detected, fiducial = (
            None if flags is None or flags is True else as_mask(name, flags, np.size(flags))  # type: ignore[arg-type]
            for name, flags in (("detected", self.detected), ("fiducial", self.fiducial))
        )
        reco = [] if self.reco is None else reco_bins.columns("reco", self.reco, detected, nan=self.detected is None)
        length = len((reco or true_bins.columns("true", self.true, fiducial, nan=True))[0])  # type: ignore[arg-type]
        detected = np.full(length, bool(reco)) if detected is None else detected
        for column in reco:
            detected = _with_values("reco", column, detected & ~xp.isnan(column) if self.detected is None else detected)
        if true_bins is NO_TRUTH:
            return [np.zeros(length)], reco, detected
        if self.true is None:
            raise InputError("these events have no truth, so they make no response. To vary a background, say of=")
        true = true_bins.columns("true", self.true, fiducial, nan=True)
        if len(true[0]) != length:
            raise InputError(f"true and reco must hold the same events, but hold {len(true[0])} and {length}")
        fiducial = np.ones(length, bool) if fiducial is None else fiducial
        for column in true:
            fiducial = _with_values("true", column, fiducial)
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


def is_fake(true: Columns) -> Bool[Array, " event"]:
    return functools.reduce(xp.logical_or, map(xp.isnan, true))


def placeholder(column: Array, used: Array | None = None) -> int | None:
    """Any of `PLACEHOLDERS` that more of the `used` events have than have another value within 5% of it."""
    if is_traced(column, used):
        return None
    low, high = (extreme.reduce(column, None, initial=0) for extreme in (np.fmin, np.fmax))
    for value in PLACEHOLDERS:
        if low <= value <= high and (column == value).any():
            own = np.asarray(column if used is None else column[used], float)
            if 2 * (own == value).sum() > (abs(own / value - 1) < 0.05).sum():
                return value
    return None


def refuse_placeholders(name: str, weights: Array, used: Array | None) -> None:
    """A weight of 999 may be meant."""
    if (value := placeholder(weights, used)) and value < 0:
        raise InputError(f"{name} holds {value}, a placeholder: give those events a weight, or deselect them")


def _with_values(name: str, column: Array, used: Bool[Array, " event"]) -> Bool[Array, " event"]:
    """The `used` events that hold no placeholder."""
    while value := placeholder(column, used):
        flag = "fiducial" if name == "true" else "detected"
        warn(f"{name} holds {value}, which is taken for a placeholder: those events count as not {flag}. Flag them so")
        used = used & (column != value)
    return used
