"""Whether the simulation has events wherever the data have them."""

from __future__ import annotations

import numpy as np

from jaxunfold._core import Array, Float, ratio
from jaxunfold.methods.reweight.basis import Basis
from jaxunfold.methods.reweight.events import Rows

# A few events of each sample are looked at, and many if those show a gap.
PROBES = (2**13, 2**20)
# A gap between two simulated values is empty if the data put so many times their weight into it, and so many more.
GAP_FACTOR = 25
GAP_EVENTS = 5
# A smaller share of the data does not count.
LEAST_STRAY = 1e-3


def effective_events(weights: Float[Array, " event"]) -> Float[Array, ""]:
    """Kish's number of equal events that would be worth as much."""
    return ratio(weights.sum() ** 2, weights @ weights)


def stray_share(reco: Basis, scale: Array, simulated: list[Rows], measured: Rows) -> float:
    """The share of measured events in the gaps of the simulated ones, along a variable or a decorrelated score.

    Args:
        simulated: the signal, which `scale` scales to the data, and any backgrounds.
    """
    for probe in PROBES:
        own, weights = zip(*(_coordinates(reco, each, probe) for each in simulated), strict=True)
        expected = np.concatenate([scale * weights[0], *weights[1:]])
        share = _in_gaps(np.hstack(own), expected, *_coordinates(reco, measured, probe))
        if share < LEAST_STRAY:
            return 0.0
    return share


def _in_gaps(own: Array, weights: Array, other: Array, counts: Array) -> float:
    # Light events that bound a gap do not rule out a heavy one.
    weights = np.maximum(weights, weights @ weights / weights.sum())
    stray = np.zeros(len(counts), bool)
    for column, values in zip(own, other, strict=True):
        order, ranks = np.argsort(column), np.argsort(values)
        column, values = np.append(column[order], np.inf), values[ranks]
        gaps = np.searchsorted(column, values)
        inside = column[gaps] != values
        beside = np.pad(weights[order], 1, "edge") * GAP_FACTOR
        room = np.maximum(beside[:-1], beside[1:]) + GAP_EVENTS * counts.max()
        stray[ranks] |= inside & (np.bincount(gaps, counts[ranks] * inside, len(room)) > room)[gaps]
    return float(counts @ stray / counts.sum())


def _coordinates(reco: Basis, rows: Rows, most: int) -> tuple[Float[Array, "axis event"], Float[Array, " event"]]:
    """Of some detected events, with weights that stand for all."""
    rows = rows.thinned(most)
    rows = rows.take(np.flatnonzero(rows.detected))
    # Rounded, since whole numbers must still tie.
    decorrelated = reco.decorrelated(reco.normal_scores(rows.reco)).round(9)
    return np.concatenate([rows.reco, decorrelated]), np.abs(rows.reco_weights[:, 0])
