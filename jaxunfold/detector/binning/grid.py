"""Bins between edges along any number of axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, ArrayLike, namespace, replace
from jaxunfold.detector.binning.base import Binning, Lines
from jaxunfold.detector.binning.boxes import Boxes, Names, per_axis, side_of
from jaxunfold.detector.binning.edges import as_edges, finite_edges, range_label, subdivide
from jaxunfold.detector.binning.interpolation import split_totals
from jaxunfold.detector.binning.lookup import position
from jaxunfold.detector.columns import Columns
from jaxunfold.errors import InputError

# A binning, edges, or a list with the edges of each axis.
BinsLike: TypeAlias = Binning | ArrayLike | Sequence[ArrayLike]


class Grid(Boxes):
    """Bins between `edges`, given for each axis, and numbered with the last axis running fastest.

    A bin holds its lower edge; the last one also holds its upper edge, as in `numpy.histogram`.

    Args:
        edges: rising numbers or quantities. A first edge of -inf or a last one of inf makes an open bin.
        labels: names for the axes, which also pick the columns of a DataFrame or dict.
        units: of the axes; by default, those of the edges. Events and other edges are converted to them.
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
        xp = namespace(values)
        return xp.stack(xp.meshgrid(*values, indexing="ij"), axis=-1).reshape(self.size, self.ndim)

    def with_edges(self, function: Callable[[Array, int], Array]) -> Self:
        return replace(self, axes=tuple(map(function, self.axes, range(self.ndim))))

    def subdivided(self, ways: int) -> Grid:
        return Grid(*(subdivide(edges, ways) for edges in self.axes), labels=self.labels, units=self.units)

    def split(self, totals: Float[np.ndarray, " bin"], ways: int) -> Float[np.ndarray, " part"]:
        totals = totals.reshape(self.shape)
        for edges in self.axes:
            totals = split_totals(edges, np.moveaxis(totals, 0, -1), ways)
        return totals.ravel()

    def separating(self, groups: Int[np.ndarray, " bin"]) -> Grid:
        needed = [np.diff(groups[numbers]).any(axis=0) for numbers, _ in self.lines()]
        return self.with_edges(lambda edges, number: edges[np.r_[True, needed[number], True]])

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        xp = namespace(self.axes, columns)
        if self.ndim == 1 and self.size < len(columns[0]):
            return xp.take(np.append(np.arange(-1, self.size), -1), position(self.edges, columns[0]))
        index: Array | int = 0
        inside: Array | bool = True
        for edges, length, column in zip(self.axes, self.shape, columns, strict=True):
            place = position(edges, column) - 1
            inside = inside & (place >= 0) & (place < length)
            index = index * length + place
        return xp.where(inside, index, -1)

    def nearest(self, columns: Columns) -> tuple[Int[Array, " event"], Int[Array, " event"]]:
        positions = list(map(position, self.axes, columns))
        xp = namespace(positions)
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
