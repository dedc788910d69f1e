"""Measured events that come from no true bin: from outside the true range, or fakes."""

from __future__ import annotations

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array, ArrayLike, Scalar, as_floats, is_traced, namespace, ratio, replace
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Binning
from jaxunfold.detector.tally import Tally

# A simulation is rarely off by more than a factor of e, two such widths, just beyond the bins that it is scaled to.
OUTSIDE_UNCERTAINTY = 0.5
FAKES = "fakes"


class Shells(Pytree):
    """The rows of `Outside`, split by where the events came from, so that a fit can free their shape.

    Attributes:
        counts: the summed weights of a shell's events in each reco bin, on the scale of `response.simulated`.
            Those of row k add up to `columns[k] * (anchors[k] @ simulated)`. A row may have no shells.
        variance: the sums of their squares.
        positions: the true coordinates of a shell's centre, followed by zeros if other species have more axes.
        row: the row of `Outside` that it is part of.
        part: the number of its species in `true_bins.species`.
    """

    counts: Float[Array, "shell reco"]
    variance: Float[Array, "shell reco"]
    positions: Float[Array, "shell axis"]
    row: Int[Array, " shell"]
    part: Int[Array, " shell"]


class Outside(Pytree):
    """Events that land in the reco range but come from no true bin: a row for each side, and one for fakes.

    Row k adds `exp(uncertainty[k] * xi_k) * columns[k] * (anchors[k] @ f)` to the expected counts, with xi_k standard
    normal. A side is anchored to its outermost true bins, and fakes to all. `variance` is that of `columns`.
    """

    columns: Float[Array, "row reco"]
    anchors: Float[Array, "row true"]
    variance: Float[Array, "row reco"]
    uncertainty: Float[Array, " row"]
    names: tuple[str, ...] = eqx.field(static=True)
    shells: Shells | None

    def __init__(
        self,
        columns: Float[Array, "row reco"],
        anchors: Float[Array, "row true"],
        variance: Float[Array, "row reco"],
        uncertainty: Scalar,
        names: tuple[str, ...],
        shells: Shells | None = None,
    ):
        self.columns = columns
        self.anchors = anchors
        self.variance = variance
        self.uncertainty = uncertainty * np.ones(len(names))
        self.names = names
        self.shells = shells

    def on_scale_of(self, simulated: Float[Array, " true"]) -> Outside:
        """With shells that add up to what their rows give for this spectrum."""
        if (shells := self.shells) is None:
            return self
        scale = (self.anchors @ simulated)[:, None]
        members = 1.0 * (shells.row == np.arange(len(self.names))[:, None])

        def matched(parts: Array, whole: Array) -> Array:
            return parts * (members.T @ ratio(whole, members @ parts))

        counts = matched(shells.counts, self.columns * scale)
        variance = matched(shells.variance, self.variance * scale**2)
        return replace(self, shells=replace(shells, counts=counts, variance=variance))


class FeedIn(NamedTuple):
    """What the last columns of a tally stand for. Each becomes a row of `Outside`, unless it is empty.

    `sides` holds the number of each one's side in `true_bins.sides`, or -1 for one that follows all bins.
    """

    names: tuple[str, ...]
    sides: Int[np.ndarray, " row"]
    uncertainty: Float[Array, " row"]
    shells: Shells | None = None

    @classmethod
    def around(cls, bins: Binning, uncertainty: ArrayLike, fakes_uncertainty: ArrayLike = 0.0) -> FeedIn:
        """A row for each side of `bins`, and then one for fakes."""
        count = len(bins.sides)
        sides = np.append(np.arange(count), -1)
        widths = as_floats("outside_uncertainty", uncertainty, (), nonnegative=True) * (sides >= 0)
        widths = widths + as_floats("fakes_uncertainty", fakes_uncertainty, (), nonnegative=True) * (sides < 0)
        return cls((*bins.sides, FAKES), sides, widths)

    def outside(
        self, events: Tally, bins: Binning, filled: Bool[Array, " true"], simulated: Float[Array, " true"]
    ) -> Outside | None:
        """From the `events` of the first rows, for a response whose `filled` true bins are measured."""
        sums = dense(events.sums).T
        rows = np.arange(len(sums)) if is_traced(sums) else np.flatnonzero(sums.any(axis=1))
        if len(rows) == 0:
            return None
        xp = namespace(events, filled, simulated)
        depths = np.vstack([bins.depths, np.zeros(bins.size, int)])[self.sides[rows]]
        anchors = 1.0 * (filled & (depths == xp.where(filled, depths, bins.size).min(axis=1, keepdims=True)))
        scale = ratio(1.0, anchors @ simulated)[:, None]
        squares = 0 * sums if events.squares is None else dense(events.squares).T
        shells = None
        if self.shells is not None and (kept := np.isin(self.shells.row, rows)).any():
            own = (self.shells.counts, self.shells.variance, self.shells.positions)
            row = np.searchsorted(rows, self.shells.row[kept])
            shells = Shells(own[0][kept], own[1][kept], own[2][kept], row, self.shells.part[kept])
        names = tuple(self.names[row] for row in rows)
        outside = Outside(sums[rows] * scale, anchors, squares[rows] * scale**2, self.uncertainty[rows], names, shells)
        return outside.on_scale_of(simulated)
