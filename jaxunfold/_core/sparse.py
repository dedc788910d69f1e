"""A sparse matrix that JAX can trace and differentiate."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core.arrays import Array, namespace
from jaxunfold._core.pytree import Pytree


class Sparse(Pytree):
    """Entries `data` at (`rows`, `columns`), with the parts of an array's interface that models use."""

    data: Array
    rows: Array
    columns: Array
    shape: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def from_scipy(cls, matrix: Any) -> "Sparse":
        entries = matrix.tocsr().tocoo()
        return cls(
            entries.data.astype(np.float64),
            entries.row.astype(np.int32),
            entries.col.astype(np.int32),
            (int(entries.shape[0]), int(entries.shape[1])),
        )

    def to_scipy(self) -> Any:
        import scipy.sparse

        return scipy.sparse.csr_array((self.data, (self.rows, self.columns)), shape=self.shape)

    @property
    def T(self) -> "Sparse":
        return Sparse(self.data, self.columns, self.rows, (self.shape[1], self.shape[0]))

    def __pow__(self, exponent: int) -> "Sparse":
        return Sparse(self.data**exponent, self.rows, self.columns, self.shape)

    def __matmul__(self, vector: Array) -> Array:
        xp = namespace(self, vector)
        return _add_at(self.rows, self.data * xp.asarray(vector)[self.columns], self.shape[0])

    def sum(self, axis: int) -> Array:
        return _add_at((self.columns, self.rows)[axis], self.data, self.shape[1 - axis])


def _add_at(index: Array, values: Array, size: int) -> Array:
    if namespace(index, values) is np:
        return np.bincount(index, values, size).astype(np.float64)
    return jax.ops.segment_sum(values, index, size, mode="promise_in_bounds")


def dense(matrix: Array | Sparse) -> Array:
    """`matrix` as an ordinary array."""
    if not isinstance(matrix, Sparse):
        return matrix
    n, m = matrix.shape
    return _add_at(matrix.rows.astype(np.int64) * m + matrix.columns, matrix.data, n * m).reshape(n, m)


def diagonal(matrix: Array | Sparse) -> Array:
    if not isinstance(matrix, Sparse):
        return matrix.diagonal()
    return _add_at(matrix.rows, matrix.data * (matrix.rows == matrix.columns), matrix.shape[0])
