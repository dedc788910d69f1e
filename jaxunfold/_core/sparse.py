"""A sparse matrix that JAX can trace and differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, is_traced, xp
from jaxunfold._core.linalg import add_diagonal, diagonal, finite_part
from jaxunfold._core.pytree import Pytree

if TYPE_CHECKING:
    import scipy.sparse


class Sparse(Pytree):
    """Entries `data` at (`rows`, `columns`), with the parts of an array's interface that models use."""

    data: Float[Array, " entry"]
    rows: Int[Array, " entry"]
    columns: Int[Array, " entry"]
    shape: tuple[int, int] = eqx.field(static=True)

    is_rigid = True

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
        return add_at(self.rows, self.data * xp.take(vector, self.columns, mode="clip"), self.shape[0])

    def sum(self, axis: int) -> Array:
        return add_at((self.columns, self.rows)[axis], self.data, self.shape[1 - axis])


Matrix: TypeAlias = Array | Sparse


def add_at(index: Int[Array, " entry"], values: Float[Array, " entry"] | None, size: int) -> Float[Array, " size"]:
    """The sum of `values`, or the number of entries, at each index."""
    if not is_traced(index, values):
        return np.bincount(index, values, size).astype(np.float64, copy=False)
    return (
        jnp.zeros(size)
        .at[index]
        .add(1.0 if values is None else values, mode="promise_in_bounds", wrap_negative_indices=False)
    )


def dense(matrix: Float[Matrix, "row column"]) -> Float[Array, "row column"]:
    """`matrix` as an ordinary array."""
    if not isinstance(matrix, Sparse):
        return matrix
    n, m = matrix.shape
    return add_at(matrix.rows.astype(np.int64) * m + matrix.columns, matrix.data, n * m).reshape(n, m)


def sparse_diagonal(matrix: Float[Matrix, "row row"]) -> Float[Array, " row"]:
    if not isinstance(matrix, Sparse):
        return matrix.diagonal()
    return add_at(matrix.rows, matrix.data * (matrix.rows == matrix.columns), matrix.shape[0])


def entrywise(function: Callable[[Array], Array], matrix: Array | Sparse) -> Array | Sparse:
    """Apply a function that keeps zero at zero to the entries of a dense or sparse matrix."""
    if isinstance(matrix, Sparse):
        return Sparse(function(matrix.data), matrix.rows, matrix.columns, matrix.shape)
    return function(matrix)


def along_last_axis(matrix: Array | Sparse, x: Array) -> Array:
    """`matrix @ v` for each vector `v` along the last axis of `x`."""
    if not isinstance(matrix, Sparse):
        return x @ matrix.T
    shape = (*x.shape[:-1], matrix.shape[0])
    if not is_traced(matrix, x):
        return (matrix.to_scipy() @ np.asarray(x).reshape(-1, x.shape[-1]).T).T.reshape(shape)
    return jnp.zeros(shape).at[..., matrix.rows].add(matrix.data * jnp.asarray(x)[..., matrix.columns])


def transform_covariance(matrix: Array | Sparse, covariance: Array) -> Array:
    """M C M', in which only the rows that draw on an unmeasured bin have an infinite variance."""
    half = along_last_axis(matrix, finite_part(covariance))
    unmeasured = along_last_axis(entrywise(xp.abs, matrix), 1.0 * xp.isinf(diagonal(covariance))) > 0
    return add_diagonal(along_last_axis(matrix, half.swapaxes(-1, -2)), xp.where(unmeasured, np.inf, 0.0))
