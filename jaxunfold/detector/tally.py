"""Sums of the weights of simulated events, and of their squares."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Float, InputError, Int, Matrix, Sparse, add_at, is_traced
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, assemble, merge_columns, scale_columns, stack

# Past these sizes a fit takes seconds: it factors a matrix of bins squared, and multiplies one of cells.
MAX_FINE_BINS = 1024
MAX_FINE_CELLS = 4_000_000
# The effective number of measured events that a part or a shell needs: with fewer its error is over 30%.
# It is just under 10, so that ten events of equal weight stay enough after rounding or a finite-difference step.
LEAST_EVENTS = 9.99
# Sparse cells are sorted once so many events wait, which take 100 MB.
_MOST_WAITING = 4_000_000


class Totals(NamedTuple):
    """One sum for each true bin. `squares` is None where it is unknown."""

    sums: Float[Array, " true"]
    squares: Float[Array, " true"] | None

    def mapped(self, function: Callable[[Array], Array]) -> Totals:
        return Totals(function(self.sums), None if self.squares is None else function(self.squares))

    def first(self, count: int) -> Totals:
        return self.mapped(lambda part: part[:count])


class Tally(NamedTuple):
    """One sum for each cell. Columns are true bins, then whatever lies outside them. `squares` may be unknown."""

    sums: Float[Matrix, "reco column"]
    squares: Float[Matrix, "reco column"] | None

    @property
    def width(self) -> int:
        return self.sums.shape[1]

    def mapped(self, function: Callable[[Matrix], Matrix]) -> Tally:
        return Tally(function(self.sums), None if self.squares is None else function(self.squares))

    def merged(self, groups: Int[np.ndarray, " column"], size: int) -> Tally:
        """Adds column j into column `groups[j]` of `size`; a group of -1 drops it."""
        return self.mapped(lambda part: merge_columns(part, groups, size))

    def scaled(self, factors: Float[Array, " column"]) -> Tally:
        """With the weights of each column multiplied by its factor."""
        squares = None if self.squares is None else scale_columns(self.squares, factors**2)
        return Tally(scale_columns(self.sums, factors), squares)

    def columns(self, start: int, stop: int) -> Tally:
        def cut(part: Matrix) -> Matrix:
            if not isinstance(part, Sparse):
                return part[:, start:stop]
            groups = np.arange(self.width) - start
            return merge_columns(part, np.where((groups >= 0) & (groups < stop - start), groups, -1), stop - start)

        return self.mapped(cut)

    def beside(self, other: Tally) -> Tally:
        """These columns, then the other's."""
        squares = None if self.squares is None or other.squares is None else stack([self.squares, other.squares], 1)
        return Tally(stack([self.sums, other.sums], 1), squares)

    def transposed(self) -> Tally:
        return self.mapped(lambda part: part.T)

    def totals(self) -> Totals:
        return Totals(self.sums.sum(axis=0), None if self.squares is None else self.squares.sum(axis=0))


class DenseSums:
    """A tally that is filled chunk by chunk. The cells of its matrix of `shape` are numbered row by row."""

    def __init__(self, shape: tuple[int, int]):
        self.shape = shape
        self.sums = np.zeros(shape[0] * shape[1])
        self.squares = np.zeros(len(self.sums))
        # Unweighted events add the same to both, so they are added once.
        self.unweighted = np.zeros(len(self.sums))
        self.traced: list[tuple[Array, Array]] = []

    def add(self, cells: Int[Array, " event"], weights: Float[Array, " event"] | None) -> None:
        """Adds each event's weight, or 1, to its cell."""
        if is_traced(cells, weights):
            self.traced.append((cells, np.ones(len(cells)) if weights is None else weights))
        elif weights is None:
            np.add.at(self.unweighted, cells, 1.0)
        else:
            np.add.at(self.sums, cells, weights)
            np.add.at(self.squares, cells, weights * weights)

    def tally(self, census: bool = False) -> Tally:
        """A `census` takes traced weights as 1, so that it can be read wherever the events' cells are not traced."""
        parts = [self.sums + self.unweighted, self.squares + self.unweighted]
        for cells, weights in self.traced:
            parts = [part + add_at(cells, None if census else weights**k, len(part)) for k, part in enumerate(parts, 1)]
        return Tally(*(part.reshape(self.shape) for part in parts))


class SparseSums:
    """`DenseSums` for a huge matrix. It keeps only the cells that events have reached."""

    def __init__(self, shape: tuple[int, int]):
        self.shape = shape
        self.parts: list[tuple[Array, Array, Array]] = [(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))]
        self.waiting = 0

    def add(self, cells: Int[Array, " event"], weights: Float[Array, " event"] | None) -> None:
        if is_traced(cells, weights):
            raise InputError(f"a response from traced events is limited to {MAX_DENSE_CELLS:,} cells")
        weights = np.ones(len(cells)) if weights is None else weights.copy()
        self.parts.append((cells, weights, weights**2))
        self.waiting += len(cells)
        if self.waiting > max(_MOST_WAITING, len(self.parts[0][0])):
            self._compact()

    def _compact(self) -> None:
        cells, sums, squares = map(np.concatenate, zip(*self.parts, strict=True))
        cells, index = np.unique(cells, return_inverse=True)
        self.parts = [(cells, add_at(index, sums, len(cells)), add_at(index, squares, len(cells)))]
        self.waiting = 0

    def tally(self, census: bool = False) -> Tally:
        self._compact()
        cells, sums, squares = self.parts[0]
        rows, columns = np.divmod(cells, self.shape[1])
        return Tally(*(assemble(Sparse(part, rows, columns, self.shape)) for part in (sums, squares)))
