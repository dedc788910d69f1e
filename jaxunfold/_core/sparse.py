"""A sparse matrix that JAX can trace and differentiate."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxunfold._core.arrays import TINY, Array, is_traced, xp
from jaxunfold._core.linalg import add_diagonal, diagonal, finite_part, in_any_lane, sandwich
from jaxunfold._core.pytree import Pytree

if TYPE_CHECKING:
    import scipy.sparse

# A matrix is banded if each of so many blocks of rows fills at most a quarter of the columns.
BLOCKS = 16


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

    def __rmatmul__(self, vector: Float[Array, " row"]) -> Float[Array, " column"]:
        return self.T @ vector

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


def folded(matrix: Matrix, vector: Array) -> Array:
    """`matrix @ vector`, in the form whose gradient XLA computes fastest, alone and under `vmap`."""
    return matrix @ vector if isinstance(matrix, Sparse) else xp.inner(vector, matrix)


def _blocks(array: Array) -> Array:
    padded = jnp.pad(array, [(0, -len(array) % BLOCKS)] + [(0, 0)] * (array.ndim - 1))
    return padded.reshape(BLOCKS, -1, *array.shape[1:])


def band_of(matrix: Float[Array, "row column"]) -> Int[Array, " block"]:
    """The first column that each block of rows fills, or -1 if it fills more than a quarter from there."""
    filled = _blocks(jnp.abs(matrix) > TINY).any(axis=1)
    firsts = filled.argmax(axis=1)
    beyond = np.arange(matrix.shape[1]) >= firsts[:, None] + matrix.shape[1] // 4
    return jnp.where((filled & beyond).any(axis=1), -1, firsts)


def banded_gram(matrix: Array, weights: Float[Array, " row"], band: Int[Array, " block"] | None) -> Array:
    """A'WA, with a sixteenth of the products if A is banded. Its derivatives by the zeros of A are then missing."""
    size = matrix.shape[1]

    def whole() -> Array:
        return sandwich(matrix.T, weights)

    def add(total: jax.Array, block: tuple) -> tuple[jax.Array, None]:
        rows, own, first = block
        tile = sandwich(lax.dynamic_slice_in_dim(rows, first, size // 4, 1).T, own)
        corner = (first, first)
        return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, tile.shape) + tile, corner), None

    def by_blocks() -> Array:
        return lax.scan(add, jnp.zeros((size, size)), (_blocks(matrix), _blocks(weights), band))[0]

    return whole() if band is None else lax.cond(in_any_lane(band.min() < 0), whole, by_blocks)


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
