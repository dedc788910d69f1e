"""Sums of the weights of simulated events, and of their squares."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array
from jaxunfold._core.sparse import Matrix, Sparse
from jaxunfold.detector.matrices import merge_columns, scale_columns, stack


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
