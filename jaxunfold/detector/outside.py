"""Measured events that come from no true bin: fakes, and those from shells around the true range."""

from __future__ import annotations

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Float,
    Int,
    Matrix,
    Pytree,
    Sparse,
    along_last_axis,
    as_floats,
    dense,
    is_traced,
    ratio,
    replace,
    xp,
)
from jaxunfold.detector.binning import Binning, Boxes
from jaxunfold.detector.binning.edges import scaled, unscaled
from jaxunfold.detector.columns import Columns
from jaxunfold.detector.tally import LEAST_EVENTS, MAX_FINE_CELLS, Tally

# A simulation is rarely off by more than a factor of e, two such widths, just beyond the bins that it is scaled to.
OUTSIDE_UNCERTAINTY = 0.5
FAKES = "fakes"

# Each shell is twice as thick as the one before, so the last starts 127 fine bins away, where little smears in from.
SHELLS_PER_SIDE = 8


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
    r"""Events that land in the reco bins but come from no true bin: what `response.outside` holds.

    It has a row for each side of the true range that events come from, and one named "fakes". For the spectrum f,
    row k adds these counts to reco bin i:

    $$
    b_{ki} = e^{u_k \xi_k}\, C_{ki} \sum_j A_{kj} f_j
    $$

    Here C is `columns`, A is `anchors`, u is `uncertainty`, and ξ is a standard normal nuisance parameter. For fakes
    this holds only at the simulated spectrum. Otherwise they follow the signal in their own reco bin, wherever the
    simulation has any. See "What a response holds" in the manual.

    Attributes:
        names: the name of each row, such as "underflow", "overflow" or "fakes".
        columns: the counts as [row, reco], for one event in the row's anchors.
        anchors: 1 at the true bins that each row scales with, as [row, true]. Those are the outermost measured bins
            for a side, and all measured bins for fakes.
        variance: the variance of `columns`, from the simulation's finite size.
        uncertainty: for each row, the `outside_uncertainty` or `fakes_uncertainty` that the response was made with.
        shells: each side split by its events' distance from the range, so that `unfold` can leave their shape free;
            or None. On several axes, each bordering bin has its own shells.

    Examples:
        >>> true, reco = [0.5, 1.5, 2.1, np.nan], [0.5, 1.5, 1.9, 0.2]
        >>> outside = ju.Response.from_events(true, reco, [0, 1, 2], [0, 1, 2]).outside
        >>> print(outside.names, outside.uncertainty)
        ('overflow', 'fakes') [0.5 0. ]
    """

    columns: Float[Array, "row reco"]
    anchors: Float[Array, "row true"]
    variance: Float[Array, "row reco"]
    uncertainty: Float[Array, " row"]
    names: tuple[str, ...] = eqx.field(static=True)
    shells: Shells | None = None

    def __post_init__(self) -> None:
        self.uncertainty = self.uncertainty * np.ones(len(self.names))

    @property
    def is_fake(self) -> Bool[np.ndarray, " row"]:
        return np.array([name.endswith(FAKES) for name in self.names], bool)

    def fake_ratios(self, matrix: Matrix, simulated: Float[Array, " true"]) -> Float[Array, "row reco"]:
        """Each row's fakes over the simulated signal of their species in each reco bin, feed-in included."""
        counts = self.columns * (self.anchors @ simulated)[:, None]
        signal = along_last_axis(matrix, self.anchors * simulated) + self.sides_of_rows @ counts
        return ratio(counts, signal) * self.is_fake[:, None]

    @property
    def sides_of_rows(self) -> Float[Array, "row row"]:
        """For each row, 1 at the sides that share true bins with it."""
        return 1.0 * ((self.anchors @ self.anchors.T > 0) & ~self.is_fake)

    def with_fakes(self, matrix: Matrix, ratios: Float[Array, "row reco"]) -> tuple[Matrix, Outside]:
        """The matrix and the sides times 1 + these `fake_ratios`. The rows of fakes keep only the others."""
        columns = xp.where(ratios > 0, 0.0, self.columns * (1 + self.sides_of_rows.T @ ratios))
        if isinstance(matrix, Sparse):
            shares = xp.take(ratios, matrix.rows, axis=1) * xp.take(self.anchors, matrix.columns, axis=1)
            return replace(matrix, data=matrix.data * (1 + shares.sum(axis=0))), replace(self, columns=columns)
        return matrix * (1 + ratios.T @ self.anchors), replace(self, columns=columns)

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
        depths = np.vstack([bins.depths, np.zeros(bins.size, int)])[self.sides[rows]]
        anchors = 1.0 * (filled & (depths == xp.where(filled, depths, bins.size).min(axis=1, keepdims=True)))
        scale = ratio(1.0, anchors @ simulated)[:, None]
        squares = 0 * sums if events.squares is None else dense(events.squares).T
        shells = None
        if self.shells is not None and (kept := np.isin(self.shells.row, rows)).any():
            shells = jax.tree.map(lambda leaf: leaf[kept], self.shells)
            shells = replace(shells, row=np.searchsorted(rows, shells.row))
        names = tuple(self.names[row] for row in rows)
        outside = Outside(sums[rows] * scale, anchors, squares[rows] * scale**2, self.uncertainty[rows], names, shells)
        return outside.on_scale_of(simulated)


class Surroundings:
    """A chain of shells in front of each bin that borders a side. The first is 1 / `ways` as thick as that bin.

    Shell d of chain c has the number `c * SHELLS_PER_SIDE + d`. Distances are in ln x along logarithmic axes.
    """

    def __init__(self, bins: Boxes, ways: int):
        self.bins = bins
        self._side, self._border = np.nonzero(bins.depths == 0)
        self._keys = self._side * bins.size + self._border
        self._axis, upper = np.divmod(self._side, 2)
        self._logarithmic = np.asarray(bins.logarithmic)[self._border, self._axis]
        low, high = (scaled(end[self._border, self._axis], self._logarithmic) for end in bins.finite_ends)
        self._edge = np.where(upper, high, low)
        self._step = np.where(upper, high - low, low - high) / ways

    @property
    def size(self) -> int:
        return len(self._side) * SHELLS_PER_SIDE

    @property
    def sides(self) -> Int[np.ndarray, " shell"]:
        return np.repeat(self._side, SHELLS_PER_SIDE)

    def fits(self, reco: int) -> bool:
        """Whether these shells take no more memory than fine bins may, with so many reco bins."""
        return self.size * reco <= MAX_FINE_CELLS

    @functools.cached_property
    def centres(self) -> Float[np.ndarray, "shell axis"]:
        centres = np.repeat(np.asarray(self.bins.midpoints)[self._border], SHELLS_PER_SIDE, axis=0)
        along = self._at(1.5 * 2.0 ** np.arange(SHELLS_PER_SIDE) - 1).ravel()
        centres[np.arange(self.size), np.repeat(self._axis, SHELLS_PER_SIDE)] = along
        return centres

    def cuts(self, side: int) -> Float[np.ndarray, " cut"]:
        """The coordinates at which the shells of a side's first chain meet."""
        return self._at(2.0 ** np.arange(1, SHELLS_PER_SIDE) - 1)[np.searchsorted(self._side, side)]

    def middle_of(self, sides: Int[np.ndarray, " side"]) -> Int[np.ndarray, " side"]:
        """The first shell of each side's middle chain."""
        return (np.searchsorted(self._side, sides) + np.searchsorted(self._side, sides + 1) - 1) // 2 * SHELLS_PER_SIDE

    def locate(self, columns: Columns) -> Int[np.ndarray, " event"]:
        """The shell of each event. All must lie outside the bins."""
        border, side = self.bins.nearest(columns)
        chain = np.searchsorted(self._keys, side * self.bins.size + border)
        x = np.stack(columns)[self._axis[chain], np.arange(len(chain))]
        with np.errstate(over="ignore"):
            steps = (scaled(x, self._logarithmic[chain]) - self._edge[chain]) / self._step[chain]
        return chain * SHELLS_PER_SIDE + np.log2(np.clip(steps + 1, 1, 2 ** (SHELLS_PER_SIDE - 1))).astype(np.intp)

    def _at(self, steps: np.ndarray) -> Float[np.ndarray, "chain step"]:
        with np.errstate(over="ignore"):
            places = self._edge[:, None] + self._step[:, None] * steps
        return np.nan_to_num(unscaled(places, self._logarithmic[:, None]))


def gather_shells(
    events: Tally,
    census: Tally,
    shell: Int[np.ndarray, " column"],
    row: Int[np.ndarray, " column"],
    positions: Float[Array, "column axis"],
) -> Shells | None:
    """The columns of `events`, joined by their `row` of `Outside` and their `shell` of some `Surroundings`.

    Those that are empty in the `census` are dropped, and thin ones join their neighbours. Each lies where its heaviest
    column does.
    """
    totals = census.totals()
    sums = np.asarray(totals.sums)
    squares = np.zeros(len(sums)) if totals.squares is None else np.asarray(totals.squares)
    order = np.lexsort((shell, row))
    order = order[(sums[order] != 0) | (squares[order] > 0)]
    if len(order) == 0:
        return None
    starts = np.flatnonzero(np.diff(row[order], prepend=-1) | np.diff(shell[order], prepend=-1))
    cells = (np.add.reduceat(part[order], starts) for part in (sums, squares))
    joined = _joined(row[order][starts], shell[order][starts] // SHELLS_PER_SIDE, *cells)
    groups = np.full(len(sums), -1)
    groups[order] = np.repeat(joined, np.diff(starts, append=len(order)))
    count = int(joined[-1]) + 1
    by_weight = order[np.lexsort((-sums[order], groups[order]))]
    heaviest = by_weight[np.searchsorted(groups[by_weight], np.arange(count))]
    merged = events.merged(groups, count)
    counts = xp.maximum(dense(merged.sums).T, 0.0)
    variance = np.zeros(counts.shape) if merged.squares is None else dense(merged.squares).T
    return Shells(counts, variance, positions[heaviest], row[heaviest], np.zeros(count, int))


def _joined(rows: np.ndarray, chains: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> Int[np.ndarray, " shell"]:
    """Rising group numbers, for shells in order. A group takes in shells until it has enough events.

    What is left at the end of a chain joins its last group. A chain too thin for any passes its events on to the next.
    """
    groups = np.zeros(len(rows), int)
    count = start = 0
    for k in range(len(rows)):
        total = sums[start : k + 1].sum()
        ends_row = k + 1 == len(rows) or rows[k + 1] != rows[k]
        ends_chain = ends_row or chains[k + 1] != chains[k]
        enough = total > 0 and total**2 >= LEAST_EVENTS * squares[start : k + 1].sum()
        follows = start > 0 and rows[start - 1] == rows[k] and (ends_row or chains[start - 1] == chains[k])
        if not enough and ends_chain and follows:
            groups[start : k + 1] = count - 1
        elif enough or ends_row:
            groups[start : k + 1] = count
            count += 1
        else:
            continue
        start = k + 1
    return groups
