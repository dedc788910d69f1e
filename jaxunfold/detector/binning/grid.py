"""Bins that have edges on every axis: `Grid`, and what it shares with `Slices`."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import equinox as eqx
import numpy as np

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, Int, Sparse, convert, is_traced, replace, xp
from jaxunfold.detector.binning.base import MAX_BINS, Binning, Lines
from jaxunfold.detector.binning.edges import (
    ROUNDING,
    as_edges,
    finite_edges,
    is_logarithmic,
    midpoints,
    overlap,
    range_label,
    scaled,
    subdivide,
)
from jaxunfold.detector.binning.interpolation import split_totals
from jaxunfold.detector.binning.lookup import look_up, numbers_with_flow, position
from jaxunfold.detector.columns import Columns, Units
from jaxunfold.detector.matrices import blocks, entries, kronecker, shares_of

# Bins so many that their parts would pass this are narrow enough to be taken as flat.
_MOST_PARTS = 2**18

Names: TypeAlias = Sequence[str | None] | str | None

# A binning, edges, or a list with the edges of each axis.
BinsLike: TypeAlias = Binning | ArrayLike | Sequence[ArrayLike]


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
    def subdivided(self, ways: int, reach: int = 0) -> Boxes:
        """With a `reach`, open bins are split too: see `subdivide`."""

    @abc.abstractmethod
    def split(self, totals: Float[Array, " bin"], ways: int) -> Float[Array, " part"]:
        """The totals of the bins of `subdivided(ways)`, for a smooth spectrum with these `totals`."""

    @abc.abstractmethod
    def separating(self, groups: Int[np.ndarray, " bin"]) -> Boxes:
        """Without the inner edges that only run between bins of the same group."""

    @property
    def ndim(self) -> int:
        return len(self.units)

    @property
    def ends(self) -> tuple[Float[Array, "bin axis"], Float[Array, "bin axis"]]:
        return self.along_axes(lambda edges: edges[:-1]), self.along_axes(lambda edges: edges[1:])

    @property
    def widths(self) -> Float[Array, " bin"]:
        return self.along_axes(lambda edges: edges[1:] - edges[:-1]).prod(axis=1)

    @property
    def finite_ends(self) -> tuple[Float[Array, "bin axis"], Float[Array, "bin axis"]]:
        """`ends`, with each open bin as wide as its neighbour."""
        return self.with_edges(lambda edges, _: finite_edges(edges)).ends

    @property
    def midpoints(self) -> Float[Array, "bin axis"]:
        """The middle of each bin, in ln x along logarithmic axes. An open bin is as wide as its neighbour."""
        return self.along_axes(midpoints)

    @property
    def logarithmic(self) -> Bool[Array, "bin axis"]:
        """Whether the edges that each bin lies between are logarithmic."""
        return self.along_axes(lambda edges: is_logarithmic(edges) & np.ones(len(edges) - 1, bool))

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
        return xp.where(side < 0, index, -1)

    def locate_or_side(self, columns: Columns) -> Int[Array, " event"]:
        index, side = self.nearest(columns)
        return xp.where(side < 0, index, self.size + side)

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
            return xp.asarray(convert("an axis of the bins", edges, self.units[number], other.axis_units[number]))

        return replace(self.with_edges(converted), units=other.axis_units)

    def overlap(self, other: Binning, cut_open: bool = False) -> Float[Sparse, "bin other_bin"]:
        if not isinstance(other, Boxes) or other.ndim != self.ndim:
            raise self._no_overlap(other)
        own = self.in_units_of(other)
        if is_traced(own, other):
            return _traced_overlap(own, other)
        on_axis = functools.partial(overlap, cut_open=cut_open)
        if isinstance(own, Grid) and isinstance(other, Grid):
            return functools.reduce(kronecker, map(on_axis, own.axes, other.axes))
        (own_outer,), own_inner = own.runs
        (outer,), inner = other.runs
        across = on_axis(own_outer, outer)
        along = [on_axis(own_inner[i], inner[j]) for i, j in zip(across.rows, across.columns, strict=True)]
        return blocks(across, along, *([len(edges) - 1 for edges in run] for run in (own_inner, inner)))

    def shares_in(self, other: Binning, totals: Array, like: Array | None = None) -> Float[Sparse, "other_bin bin"]:
        ways = 4 if self.size * 4**self.ndim <= _MOST_PARTS else 1
        parts = self.subdivided(ways)
        parents = self.parents(parts)
        shares = shares_of(parents, self.split(xp.asarray(totals), ways))
        inside = other.overlap(parts, True) if isinstance(other, Boxes) else other.overlap(parts)
        # Only the pieces of an open bin add up to more than the whole.
        pieces = shares_of(np.asarray(inside.columns), inside.data * (1.0 if like is None else like[inside.rows]))
        data = xp.where(inside.sum(axis=0)[inside.columns] > 1 + ROUNDING, pieces, inside.data)
        return Sparse(data * shares[inside.columns], inside.rows, parents[inside.columns], (other.size, self.size))

    def _finish(self, labels: Names, units: Sequence[str | None]) -> None:
        """The end of a constructor, once the edges are set."""
        self.units = tuple(units)
        self.labels = None if labels is None else tuple(map(str, per_axis("labels", labels, len(units))))
        if self.size > MAX_BINS:
            raise InputError(f"{' x '.join(map(str, self.shape))} bins are past the limit of {MAX_BINS:,} bins")


class Grid(Boxes):
    """Bins between edges on any number of axes, numbered with the last axis running fastest.

    A bin holds its lower edge, and the last bin also its upper edge, as in `numpy.histogram`. A first edge of `-np.inf`
    or a last one of `np.inf` makes an open bin. It is counted like any other, and in a density it is as wide as its
    neighbour. A grid has all members of `Binning`.

    Args:
        *edges: for each axis, rising numbers or quantities.
        labels: names for the axes, which also pick the columns of a DataFrame or dict.
        units: the units of the axes; by default, those of the edges. Events and other edges are converted to them.

    Examples:
        >>> grid = ju.Grid([0, 10, np.inf], [0, 1, 2, 3], labels=["pt", "y"])
        >>> print(grid.size, grid.index({"y": [2.5, 0.5], "pt": [5, 700]}))
        6 [2 3]
    """

    axes: tuple[Float[Array, " edge"], ...]

    def __init__(self, *edges: ArrayLike, labels: Names = None, units: Names = None):
        if not edges:
            raise InputError("a Grid needs the edges of at least one axis")
        names = ["edges"] if len(edges) == 1 else [f"edges of axis {number}" for number in range(len(edges))]
        checked = list(map(as_edges, names, edges, per_axis("units", units, len(edges))))
        self.axes = tuple(numbers for numbers, _ in checked)
        self._finish(labels, [unit for _, unit in checked])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges.shape[-1] - 1 for edges in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def edges(self) -> Float[Array, " edge"]:
        """The edges of a grid with one axis."""
        if self.ndim != 1:
            raise InputError(f"this needs bins along one axis, but the grid has {self.ndim}: see its .axes")
        return self.axes[0]

    @property
    def centers(self) -> Float[Array, " bin"]:
        """The mean of each bin's two edges, on one axis. An open bin is taken to be as wide as its neighbour."""
        edges = finite_edges(self.edges)
        return (edges[1:] + edges[:-1]) / 2

    @property
    def runs(self) -> tuple[tuple[Array, ...], Sequence[Array]]:
        return self.axes[:-1], self.axes[-1:] * math.prod(self.shape[:-1])

    def label(self, index: int) -> str:
        cell = np.unravel_index(index, self.shape)
        return " x ".join(range_label(*edges[i : i + 2]) for edges, i in zip(self.axes, cell, strict=True))

    def lines(self) -> list[Lines]:
        numbers = np.arange(self.size).reshape(self.shape)
        return [(np.moveaxis(numbers, k, -1).reshape(-1, self.shape[k]), edges) for k, edges in enumerate(self.axes)]

    def along_axes(self, function: Callable[[Array], Array]) -> Float[Array, "bin axis"]:
        values = list(map(function, self.axes))
        return xp.stack(xp.meshgrid(*values, indexing="ij"), axis=-1).reshape(self.size, self.ndim)

    def with_edges(self, function: Callable[[Array, int], Array]) -> Self:
        return replace(self, axes=tuple(map(function, self.axes, range(self.ndim))))

    def subdivided(self, ways: int, reach: int = 0) -> Grid:
        return Grid(*(subdivide(edges, ways, reach) for edges in self.axes), labels=self.labels, units=self.units)

    def split(self, totals: Float[Array, " bin"], ways: int) -> Float[Array, " part"]:
        totals = totals.reshape(self.shape)
        for edges in self.axes:
            totals = split_totals(edges, xp.moveaxis(totals, 0, -1), ways)
        return totals.ravel()

    def separating(self, groups: Int[np.ndarray, " bin"]) -> Grid:
        needed = [np.diff(groups[numbers]).any(axis=0) for numbers, _ in self.lines()]
        return self.with_edges(lambda edges, number: edges[np.r_[True, needed[number], True]])

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        # A table is twice as fast, once there are enough events to pay for it.
        if math.prod(length + 2 for length in self.shape) > len(columns[0]):
            return super().locate(columns)
        return look_up(numbers_with_flow(self.shape), self.axes, columns)

    def nearest(self, columns: Columns) -> tuple[Int[Array, " event"], Int[Array, " event"]]:
        positions = list(map(position, self.axes, columns))
        index = xp.ravel_multi_index([place - 1 for place in positions], self.shape, mode="clip")
        return index, side_of(positions, self.shape)


def as_binning(name: str, bins: BinsLike | None) -> Binning:
    """A binning from itself, from edges, or from a sequence with the edges of each axis."""
    if isinstance(bins, Binning):
        return bins
    if bins is None or np.isscalar(bins):
        raise InputError(f"{name} must be bin edges or a binning, but is {bins!r}")
    if isinstance(bins, list | tuple) and len(bins) > 0 and np.iterable(bins[0]):
        checked = [as_edges(f"{name}[{number}]", edges) for number, edges in enumerate(bins)]
    else:
        checked = [as_edges(name, bins)]
    return Grid(*(edges for edges, _ in checked), units=[unit for _, unit in checked])


def as_grid(name: str, bins: BinsLike) -> Grid:
    """`as_binning`, where nothing but a grid will do."""
    grid = as_binning(name, bins)
    if not isinstance(grid, Grid):
        raise InputError(f"{name} must be a Grid, or the edges of each axis, not a {type(grid).__name__}")
    return grid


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
    side = xp.full(len(positions[0]), -1)
    for number in reversed(range(len(positions))):
        side = xp.where(positions[number] == 0, 2 * number, side)
        side = xp.where(positions[number] > lengths[number], 2 * number + 1, side)
    return side


def _traced_overlap(own: Boxes, other: Boxes) -> Sparse:
    """Which bins meet is unknown under a trace, so every pair has an entry."""
    logarithmic = other.logarithmic
    low, high = other.finite_ends
    start, stop = (scaled(xp.clip(end[:, None], low, high), logarithmic) for end in own.ends)
    shares = (stop - start) / (scaled(high, logarithmic) - scaled(low, logarithmic))
    shares = xp.where(abs(shares - xp.round(shares)) < ROUNDING, xp.round(shares), shares)
    return entries(shares.prod(axis=-1))
