"""Bins that have edges on every axis: what `Grid` and `Slices` share."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array, is_traced, namespace, replace
from jaxunfold._core.sparse import Sparse
from jaxunfold._core.units import convert
from jaxunfold.detector.binning import edges as axis
from jaxunfold.detector.binning.base import MAX_BINS, Binning
from jaxunfold.detector.columns import Columns, Units
from jaxunfold.detector.matrices import blocks, entries, kronecker, shares_of
from jaxunfold.errors import InputError

# Bins so many that their parts would pass this are narrow enough to be taken as flat.
_MOST_PARTS = 2**18

Names: TypeAlias = Sequence[str | None] | str | None


class Boxes(Binning):
    """Bins with a lower and an upper edge on every axis, numbered with the last axis running fastest."""

    labels: tuple[str, ...] | None = eqx.field(static=True)
    units: Units = eqx.field(static=True)

    @property
    @abc.abstractmethod
    def runs(self) -> tuple[tuple[Array, ...], Sequence[Array]]:
        """The edges of all axes but the last, and for each of their cells the edges of the last."""

    @abc.abstractmethod
    def along_axes(self, function: Callable[[Array], Array]) -> Float[Array, "bin axis"]:
        """For each bin and axis, its entry in what `function` makes of that axis' edges."""

    @abc.abstractmethod
    def with_edges(self, function: Callable[[Array, int], Array]) -> Self:
        """With `function(edges, axis)` in place of all edges."""

    @abc.abstractmethod
    def nearest(self, columns: Columns) -> tuple[Int[Array, " event"], Int[Array, " event"]]:
        """The nearest bin of each event, and the first side that it lies beyond or else -1."""

    @abc.abstractmethod
    def subdivided(self, ways: int) -> Boxes: ...

    @abc.abstractmethod
    def split(self, totals: Float[np.ndarray, " bin"], ways: int) -> Float[np.ndarray, " part"]:
        """The totals of the bins of `subdivided(ways)`, for a smooth spectrum with these `totals`."""

    @abc.abstractmethod
    def separating(self, groups: Int[np.ndarray, " bin"]) -> Boxes:
        """Without the inner edges that only run between bins of the same group."""

    @property
    def ndim(self) -> int:
        return len(self.units)

    @property
    def axis_labels(self) -> tuple[str, ...]:
        return self.labels or ("",) * self.ndim

    @property
    def axis_units(self) -> Units:
        return self.units

    @property
    def ends(self) -> tuple[Float[Array, "bin axis"], Float[Array, "bin axis"]]:
        return self.along_axes(lambda edges: edges[:-1]), self.along_axes(lambda edges: edges[1:])

    @property
    def widths(self) -> Float[Array, " bin"]:
        return self.along_axes(lambda edges: edges[1:] - edges[:-1]).prod(axis=1)

    @property
    def midpoints(self) -> Float[Array, "bin axis"]:
        """The middle of each bin, in ln x along logarithmic axes. An open bin is as wide as its neighbour."""
        return self.along_axes(axis.midpoints)

    @property
    def logarithmic(self) -> Bool[Array, "bin axis"]:
        """Whether the edges that each bin lies between are logarithmic."""
        return self.along_axes(lambda edges: axis.is_logarithmic(edges) & np.ones(len(edges) - 1, bool))

    @property
    def sides(self) -> tuple[str, ...]:
        if self.ndim == 1:
            return ("underflow", "overflow")
        labels = self.labels or [f"axis {number}" for number in range(self.ndim)]
        return tuple(f"{label} {side}" for label in labels for side in ("underflow", "overflow"))

    @property
    def depths(self) -> Int[np.ndarray, "side bin"]:
        from_below = self.along_axes(lambda edges: np.arange(len(edges) - 1))
        from_above = self.along_axes(lambda edges: np.arange(len(edges) - 1)[::-1])
        return np.stack([from_below.T, from_above.T], axis=1).reshape(-1, self.size)

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        index, side = self.nearest(columns)
        return namespace(index).where(side < 0, index, -1)

    def locate_or_side(self, columns: Columns) -> Int[Array, " event"]:
        index, side = self.nearest(columns)
        return namespace(index).where(side < 0, index, self.size + side)

    def parents(self, fine: Boxes) -> Int[np.ndarray, " fine_bin"]:
        """The bin that holds each bin of `fine`, or -1. No edge of these bins may cut one of those."""
        middles = fine.along_axes(lambda edges: np.nan_to_num(np.asarray(edges[1:] / 2 + edges[:-1] / 2)))
        return np.asarray(self.locate(list(middles.T)))

    def groups_of(self, fine: Boxes) -> Int[np.ndarray, " fine_bin"]:
        """`parents`, after checking that every edge of these bins is one of `fine`."""
        shares = self.overlap(fine)
        if (cut := shares.data < 1).any():
            ends = np.stack(self.in_units_of(fine).ends)[:, shares.rows[cut][0]]
            low, high = (end[shares.columns[cut][0]] for end in fine.ends)
            depths = np.minimum(ends - low, high - ends) / (high - low)
            edge = ends.flat[np.nanargmax(depths)]
            raise InputError(f"{edge:g} is not one of its edges, and is no edge that merging can give")
        groups = np.full(fine.size, -1)
        groups[shares.columns] = shares.rows
        return groups

    def in_units_of(self, other: Binning) -> Self:
        if other.ndim != self.ndim or other.axis_units == self.units:
            return self

        def converted(edges: Array, number: int) -> Array:
            numbers = convert("an axis of the bins", edges, self.units[number], other.axis_units[number])
            return namespace(numbers).asarray(numbers)

        return replace(self.with_edges(converted), units=other.axis_units)

    def overlap(self, other: Binning) -> Float[Sparse, "bin other_bin"]:
        if not isinstance(other, Boxes) or other.ndim != self.ndim:
            raise self._no_overlap(other)
        own = self.in_units_of(other)
        if is_traced(own, other):
            return _traced_overlap(own, other)
        own_leading, own_last = own.runs
        leading, last = other.runs
        across = functools.reduce(kronecker, map(axis.overlap, own_leading, leading), Sparse.identity(1))
        # The runs of a grid share their edges, and so their overlap.
        pairs = [(own_last[row], last[column]) for row, column in zip(across.rows, across.columns, strict=True)]
        distinct = {(id(a), id(b)): (a, b) for a, b in pairs}
        along = {key: axis.overlap(*pair) for key, pair in distinct.items()}
        heights, widths = ([len(edges) - 1 for edges in run] for run in (own_last, last))
        return blocks(across, [along[id(a), id(b)] for a, b in pairs], heights, widths)

    def shares_in(self, other: Binning, totals: Float[Array, " bin"]) -> Float[Sparse, "other_bin bin"]:
        ways = 4 if self.size * 4**self.ndim <= _MOST_PARTS else 1
        parts = self.subdivided(ways)
        parents = self.parents(parts)
        shares = shares_of(parents, self.split(np.asarray(totals), ways))
        inside = other.overlap(parts)
        shape = (other.size, self.size)
        return Sparse(inside.data * shares[inside.columns], inside.rows, parents[inside.columns], shape)

    def _finish(self, labels: Names, units: Sequence[str | None]) -> None:
        """The end of a constructor, once the edges are set."""
        self.units = tuple(units)
        self.labels = None if labels is None else tuple(map(str, per_axis("labels", labels, len(units))))
        if self.size > MAX_BINS:
            raise InputError(f"{' x '.join(map(str, self.shape))} bins are past the limit of {MAX_BINS:,} bins")


def per_axis(name: str, names: Names, count: int) -> Sequence[str | None]:
    """One label or unit for each of `count` axes."""
    if names is None:
        return (None,) * count
    listed = (names,) if isinstance(names, str) else tuple(names)
    if len(listed) != count:
        raise InputError(f"{name} must name each of the {count} axes, but are {listed}")
    return listed


def side_of(positions: Sequence[Array], lengths: Sequence[Array | int]) -> Int[Array, " event"]:
    """The first side beyond which each event lies, or -1, from its `position` among each axis' `lengths` bins."""
    xp = namespace(positions)
    side = xp.full(len(positions[0]), -1)
    for number in reversed(range(len(positions))):
        side = xp.where(positions[number] == 0, 2 * number, side)
        side = xp.where(positions[number] > lengths[number], 2 * number + 1, side)
    return side


def _traced_overlap(own: Boxes, other: Boxes) -> Sparse:
    """Which bins meet is unknown under a trace, so every pair has an entry."""
    xp = namespace(own, other)
    logarithmic = other.logarithmic
    low = other.along_axes(lambda edges: axis.finite_edges(edges)[:-1])
    high = other.along_axes(lambda edges: axis.finite_edges(edges)[1:])
    start, stop = (axis.scaled(xp.clip(end[:, None], low, high), logarithmic) for end in own.ends)
    shares = (stop - start) / (axis.scaled(high, logarithmic) - axis.scaled(low, logarithmic))
    shares = xp.where(abs(shares - xp.round(shares)) < axis.ROUNDING, xp.round(shares), shares)
    return entries(shares.prod(axis=-1))
