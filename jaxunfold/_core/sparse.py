"""A sparse matrix that JAX can trace and differentiate."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, is_traced, xp
from jaxunfold._core.pytree import Pytree

if TYPE_CHECKING:
    import scipy.sparse


class Sparse(Pytree):
    """Entries `data` at (`rows`, `columns`), with the parts of an array's interface that models use."""

    data: Float[Array, " entry"]
    rows: Int[Array, " entry"]
    columns: Int[Array, " entry"]
    shape: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def from_scipy(cls, matrix: scipy.sparse.sparray) -> Sparse:
        entries = matrix.tocsr().tocoo()
        return cls(
            entries.data.astype(np.float64),
            entries.row.astype(np.int32),
            entries.col.astype(np.int32),
            (int(entries.shape[0]), int(entries.shape[1])),
        )

    @classmethod
    def identity(cls, size: int) -> Sparse:
        return cls(np.ones(size), np.arange(size), np.arange(size), (size, size))

    def to_scipy(self) -> scipy.sparse.csr_array:
        import scipy.sparse

        return scipy.sparse.csr_array((self.data, (self.rows, self.columns)), shape=self.shape)

    @property
    def T(self) -> Sparse:
        return Sparse(self.data, self.columns, self.rows, (self.shape[1], self.shape[0]))

    def __pow__(self, exponent: int) -> Sparse:
        return Sparse(self.data**exponent, self.rows, self.columns, self.shape)

    def __matmul__(self, vector: Float[Array, " column"]) -> Float[Array, " row"]:
        return _add_at(self.rows, self.data * xp.take(vector, self.columns, mode="clip"), self.shape[0])

    def sum(self, axis: int) -> Array:
        return _add_at((self.columns, self.rows)[axis], self.data, self.shape[1 - axis])


Matrix: TypeAlias = Array | Sparse


def _add_at(index: Int[Array, " entry"], values: Float[Array, " entry"], size: int) -> Float[Array, " size"]:
    if not is_traced(index, values):
        return np.bincount(index, values, size).astype(np.float64)
    return jax.ops.segment_sum(values, index, size, mode="promise_in_bounds")


def dense(matrix: Float[Matrix, "row column"]) -> Float[Array, "row column"]:
    """`matrix` as an ordinary array."""
    if not isinstance(matrix, Sparse):
        return matrix
    n, m = matrix.shape
    return _add_at(matrix.rows.astype(np.int64) * m + matrix.columns, matrix.data, n * m).reshape(n, m)


def diagonal(matrix: Float[Matrix, "row row"]) -> Float[Array, " row"]:
    if not isinstance(matrix, Sparse):
        return matrix.diagonal()
    return _add_at(matrix.rows, matrix.data * (matrix.rows == matrix.columns), matrix.shape[0])
