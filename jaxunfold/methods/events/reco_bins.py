"""Reco bins that suit the true ones and the simulation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from jaxunfold._core import Array, Float, InputError
from jaxunfold.detector import Binning, Boxes, Grid, Simulation, subdivide

# So many events show where a part of a true bin is measured, to a twentieth of the resolution.
ENOUGH_EVENTS = 500
# The share of the events in an outermost part that are measured beyond the reco bins.
LOST_SHARE = 0.02


def chosen_reco_bins(simulation: Simulation, observables: Mapping[str, Binning]) -> dict[str, Binning]:
    """A grid for each: the true bins in three (in two along several axes), moved to where their events are measured.

    It reads the simulation only until each of those parts has enough events.
    """
    axes = {}
    for name, bins in observables.items():
        if not isinstance(bins, Boxes):
            raise InputError(f"observable {name!r} has no edges to choose reco bins from: give them as reco_bins")
        edges = (np.unique([end[:, k] for end in bins.ends]) for k in range(bins.ndim))
        axes[name] = [_Axis(subdivide(each, 3 if bins.ndim == 1 else 2, 2)) for each in edges]
    for chunk in simulation.chunks() if axes else ():
        events = simulation.at(chunk)
        for name, own in axes.items():
            true, reco, detected = events.columns(observables[name], observables[name])
            for axis, *columns in zip(own, true, reco, strict=True):
                axis.add(np.stack(columns)[:, detected])
        if all(axis.counts.min() >= ENOUGH_EVENTS for own in axes.values() for axis in own):
            break
    return {
        name: Grid(*(axis.reco_edges(name) for axis in axes[name]), labels=bins.labels, units=bins.axis_units)  # type: ignore[attr-defined]
        for name, bins in observables.items()
    }


class _Axis:
    """The first events between each two true `edges`."""

    def __init__(self, edges: Float[Array, " edge"]):
        self.edges = edges
        self.parts = [np.zeros((2, 0))] * (len(edges) - 1)

    @property
    def counts(self) -> np.ndarray:
        return np.array([part.shape[1] for part in self.parts])

    def add(self, events: Float[np.ndarray, "2 event"]) -> None:
        for k in np.flatnonzero(self.counts < ENOUGH_EVENTS):
            inside = (events[0] >= self.edges[k]) & (events[0] <= self.edges[k + 1])
            self.parts[k] = np.hstack([self.parts[k], events[:, inside]])[:, :ENOUGH_EVENTS]

    def reco_edges(self, name: str) -> Float[np.ndarray, " reco_edge"]:
        parts = [part for part in self.parts if part.size]
        if not parts:
            raise InputError(f"no detected event lies inside the bins of {name!r}: are they in the events' units?")
        places, offsets = np.transpose([(np.median(true), np.median(reco - true)) for true, reco in parts])
        ends = np.quantile(parts[0][1], LOST_SHARE), np.quantile(parts[-1][1], 1 - LOST_SHARE)
        edges = self.edges + np.interp(self.edges, places, offsets)
        edges = np.sort([*edges, *np.compress(np.isfinite(edges[[0, -1]]), ends)])
        # A bin that is all but empty beside its neighbours joins the one before it, or is dropped at an end.
        counts = np.histogram(np.hstack(parts)[1], edges)[0]
        (filled,) = np.nonzero(counts > LOST_SHARE * np.convolve(counts, np.ones(3))[1:-1])
        return np.unique(edges[np.append(filled, filled[-1] + 1)])
