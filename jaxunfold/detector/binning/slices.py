"""Bins on two axes, with other edges along the second in each slice of the first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Int, replace, split_unit, xp
from jaxunfold.detector.binning.base import Lines
from jaxunfold.detector.binning.edges import as_edges, finite_edges, parts_per_bin, range_label, subdivide
from jaxunfold.detector.binning.grid import Boxes, Names, per_axis, side_of
from jaxunfold.detector.binning.interpolation import split_totals
from jaxunfold.detector.binning.lookup import position
from jaxunfold.detector.columns import Columns

# `split_totals` looks no farther than this for a bin's shape.
_REACH = 3


class Slices(Boxes):
    """Slices along one axis, each with its own edges along a second, as double-differential results are binned.

    Bins are numbered slice by slice. An event is its outer and then its inner coordinate. Edges follow the rules
    of `Grid`, and slices have all members of `Binning`.

    Args:
        outer_edges: the edges of the slices.
        inner_edges: a list with the edges inside each slice. Their ranges may differ.
        labels: names for the two axes, which also pick the columns of a DataFrame or dict.
        units: the units of the two axes; by default, those of the edges.

    Examples:
        >>> slices = ju.Slices([0, 1, 2], [[10, 20, 50, 100], [10, 30, 60]], labels=["y", "pt"])
        >>> print(slices.size, slices.index({"y": [0.5, 1.5, 1.5], "pt": [80, 40, 80]}))
        5 [ 2  4 -1]
    """

    outer: Float[Array, " edge"]
    inner: tuple[Float[Array, " edge"], ...]

    def __init__(
        self, outer_edges: ArrayLike, inner_edges: Sequence[ArrayLike], labels: Names = None, *, units: Names = None
    ):
        outer_unit, inner_unit = per_axis("units", units, 2)
        self.outer, outer_unit = as_edges("outer_edges", outer_edges, outer_unit)
        slices = len(self.outer) - 1
        if not np.iterable(inner_edges) or len(inner_edges) != slices or not all(map(np.iterable, inner_edges)):
            raise InputError(f"inner_edges must be a list with the edges inside each of the {slices} slices")
        names = [f"inner_edges[{number}]" for number in range(slices)]
        inner_unit = inner_unit or split_unit(inner_edges[0], names[0])[1]
        checked = list(map(as_edges, names, inner_edges, itertools.repeat(inner_unit)))
        if any(unit != inner_unit for _, unit in checked):
            raise InputError("inner_edges have a unit in some slices, but none in the first")
        self.inner = tuple(edges for edges, _ in checked)
        self._finish(labels, [outer_unit, inner_unit])

    @property
    def starts(self) -> Int[np.ndarray, " slice+1"]:
        """The number of each slice's first bin, and then `size`."""
        return np.cumsum([0, *(edges.shape[-1] - 1 for edges in self.inner)])

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    @property
    def runs(self) -> tuple[tuple[Array, ...], Sequence[Array]]:
        return (self.outer,), self.inner

    def label(self, index: int) -> str:
        starts = self.starts
        number = int(np.searchsorted(starts, index, side="right")) - 1
        place = index - starts[number]
        ranges = (self.outer[number : number + 2], self.inner[number][place : place + 2])
        return " x ".join(range_label(*ends) for ends in ranges)

    def lines(self) -> list[Lines]:
        spans = itertools.pairwise(self.starts)
        return [(np.arange(*span)[None], edges) for span, edges in zip(spans, self.inner, strict=True)]

    def along_axes(self, function: Callable[[Array], Array]) -> Float[Array, "bin axis"]:
        outer = function(self.outer)[np.repeat(np.arange(len(self.inner)), np.diff(self.starts))]
        inner = list(map(function, self.inner))
        return xp.stack([outer, xp.concatenate(inner)], axis=1)

    def with_edges(self, function: Callable[[Array, int], Array]) -> Self:
        return replace(self, outer=function(self.outer, 0), inner=tuple(function(edges, 1) for edges in self.inner))

    def subdivided(self, ways: int, reach: int = 0) -> Slices:
        copies = parts_per_bin(self.outer, ways, reach)
        inner = [[subdivide(edges, ways, reach)] * count for edges, count in zip(self.inner, copies, strict=True)]
        return Slices(subdivide(self.outer, ways, reach), list(itertools.chain(*inner)), self.labels, units=self.units)

    def split(self, totals: Float[Array, " bin"], ways: int) -> Float[Array, " part"]:
        edges = [finite_edges(subdivide(inner, ways)) for inner in self.inner]
        amounts = [split_totals(inner, totals[numbers[0]], ways) for numbers, inner in self.lines()]
        firsts = np.append(0, np.cumsum(parts_per_bin(self.outer, ways)))
        parts = []
        for number, own in enumerate(edges):
            # What the slices nearby hold between this one's inner edges; unknown where they do not reach.
            across: list[Array] = [np.zeros(len(own) - 1)] * len(edges)
            for other in range(max(number - _REACH, 0), min(number + _REACH + 1, len(edges))):
                below = xp.interp(own, edges[other], xp.append(0, xp.cumsum(amounts[other])), np.nan, np.nan)
                across[other] = amounts[other] if other == number else xp.nan_to_num(xp.diff(below))
            split = split_totals(self.outer, xp.stack(across, axis=1), ways)
            parts.append(split[:, firsts[number] : firsts[number + 1]].T.ravel())
        return xp.concatenate(parts)

    def separating(self, groups: Int[np.ndarray, " bin"]) -> Slices:
        rows = np.split(groups, self.starts[1:-1])
        kept = [0, *(k for k in range(1, len(rows)) if not np.array_equal(rows[k - 1], rows[k]))]
        inner = tuple(self.inner[k][np.r_[True, np.diff(rows[k]) != 0, True]] for k in kept)
        return replace(self, outer=self.outer[np.array([*kept, len(rows)])], inner=inner)

    def nearest(self, columns: Columns) -> tuple[Int[Array, " event"], Int[Array, " event"]]:
        x, y = columns
        outer = position(self.outer, x)
        number = xp.clip(outer - 1, 0, len(self.inner) - 1)
        # With ranks in place of values, the edges of all slices make one rising sequence of whole numbers.
        edges = xp.concatenate(self.inner)
        ranked = xp.sort(edges)
        lengths = np.diff(self.starts)
        offsets = np.arange(len(lengths)) * (len(edges) + 1)
        keys = np.repeat(offsets, lengths + 1) + xp.searchsorted(ranked, edges, side="right")
        found = xp.searchsorted(keys, xp.take(offsets, number) + xp.searchsorted(ranked, y, side="right"), side="right")
        start = xp.take(self.starts, number)
        length = xp.take(lengths, number)
        inner = found - start - number - (y == xp.take(edges, start + number + length))
        return start + xp.clip(inner - 1, 0, length - 1), side_of([outer, inner], [len(lengths), length])
