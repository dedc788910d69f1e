"""Sums of weights in the cells of a matrix, filled chunk by chunk."""

from __future__ import annotations

import abc

import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, is_traced
from jaxunfold._core.sparse import Sparse
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, add_at, assemble
from jaxunfold.detector.tally import Tally
from jaxunfold.errors import InputError

# Sparse cells are sorted once so many events wait, which take 100 MB.
_MOST_WAITING = 4_000_000


class Cells(abc.ABC):
    """A matrix of `shape`, whose cells are numbered row by row."""

    def __init__(self, shape: tuple[int, int]):
        self.shape = shape

    @staticmethod
    def of_shape(shape: tuple[int, int]) -> Cells:
        return _DenseCells(shape) if shape[0] * shape[1] <= MAX_DENSE_CELLS else _SparseCells(shape)

    @abc.abstractmethod
    def add(self, cells: Int[Array, " event"], weights: Float[Array, " event"] | None) -> None:
        """Adds each event's weight, or 1, to its cell."""

    @abc.abstractmethod
    def tally(self) -> Tally:
        """The sums so far."""


class _DenseCells(Cells):
    def __init__(self, shape: tuple[int, int]):
        super().__init__(shape)
        self.sums = np.zeros(shape[0] * shape[1])
        self.squares = np.zeros(len(self.sums))
        # Unweighted events add the same to both, so they are added once.
        self.unweighted = np.zeros(len(self.sums))

    def add(self, cells: Int[Array, " event"], weights: Float[Array, " event"] | None) -> None:
        if is_traced(cells, weights, self.sums):
            self.sums = self.sums + add_at(cells, weights, len(self.sums))
            self.squares = self.squares + add_at(cells, None if weights is None else weights**2, len(self.sums))
        elif weights is None:
            np.add.at(self.unweighted, cells, 1.0)
        else:
            np.add.at(self.sums, cells, weights)
            np.add.at(self.squares, cells, weights * weights)

    def tally(self) -> Tally:
        return Tally(*((part + self.unweighted).reshape(self.shape) for part in (self.sums, self.squares)))


class _SparseCells(Cells):
    """Keeps only the cells that events have reached."""

    def __init__(self, shape: tuple[int, int]):
        super().__init__(shape)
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

    def tally(self) -> Tally:
        self._compact()
        cells, sums, squares = self.parts[0]
        rows, columns = np.divmod(cells, self.shape[1])
        return Tally(*(assemble(Sparse(part, rows, columns, self.shape)) for part in (sums, squares)))
