"""Operations that treat dense and sparse matrices alike, concrete or traced."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, as_floats, is_traced, namespace
from jaxunfold._core.sparse import Sparse, dense
from jaxunfold.errors import InputError

# A matrix that the library builds is sparse when it has more cells than this.
MAX_DENSE_CELLS = 10_000_000


def add_at(index: Array, values: Array | None, size: int) -> Array:
    """The sum of `values`, or the number of entries, at each index."""
    if not is_traced(index, values):
        return np.bincount(index, values, size).astype(np.float64, copy=False)
    return namespace(index, values).zeros(size).at[index].add(1.0 if values is None else values)


def ratio(above: Array, below: Array) -> Array:
    """`above / below`, and 0 where `below` is 0, with finite gradients."""
    xp = namespace(above, below)
    return xp.where(below == 0, 0.0, above / xp.where(below == 0, 1.0, below))


def as_matrix(name: str, matrix: Any, *, nonnegative: bool = True) -> Array | Sparse:
    """A checked float64 array, or a `Sparse` for sparse input."""
    if hasattr(matrix, "tocsr"):
        matrix = Sparse.from_scipy(matrix)
    if not isinstance(matrix, Sparse):
        return as_floats(name, matrix, (None, None), nonnegative=nonnegative)
    if not is_traced(matrix):
        bad = ~np.isfinite(matrix.data) | (nonnegative & (matrix.data < 0))
        if bad.any():
            k = np.argmax(bad)
            raise InputError(
                f"{name} must be finite and zero or more, but is {matrix.data[k]:g} "
                f"in bin ({matrix.rows[k]}, {matrix.columns[k]})"
            )
    return matrix


def entries(matrix: Array | Sparse) -> Sparse:
    """The cells of a matrix as a list; those known to be zero are left out."""
    if isinstance(matrix, Sparse):
        return matrix
    rows, columns = np.nonzero(np.ones(matrix.shape, bool) if is_traced(matrix) else matrix)
    return Sparse(matrix[rows, columns], rows, columns, matrix.shape)


def assemble(cells: Sparse, *, sparse: bool = False) -> Array | Sparse:
    """The matrix with these cells, repeated ones added: sparse when asked, or when it is huge."""
    if not sparse and cells.shape[0] * cells.shape[1] <= MAX_DENSE_CELLS:
        return dense(cells)
    return cells if is_traced(cells) else Sparse.from_scipy(cells.to_scipy())


def scale_columns(matrix: Array | Sparse, factors: Array) -> Array | Sparse:
    if not isinstance(matrix, Sparse):
        return matrix * factors
    return Sparse(matrix.data * factors[matrix.columns], matrix.rows, matrix.columns, matrix.shape)


def merge_columns(matrix: Array | Sparse, groups: np.ndarray, size: int) -> Array | Sparse:
    """Adds column j into column `groups[j]` of `size`; a group of -1 drops it."""
    cells = entries(matrix)
    columns = groups[cells.columns]
    kept = np.flatnonzero(columns >= 0)
    merged = Sparse(cells.data[kept], cells.rows[kept], columns[kept], (cells.shape[0], size))
    return assemble(merged, sparse=isinstance(matrix, Sparse))


def stack(matrices: list[Array | Sparse], axis: int) -> Array | Sparse:
    xp = namespace(matrices)
    if not any(isinstance(matrix, Sparse) for matrix in matrices):
        return xp.concatenate(matrices, axis)
    parts = list(map(entries, matrices))
    starts = np.cumsum([0] + [part.shape[axis] for part in parts]).tolist()
    rows = xp.concatenate([part.rows + starts[k] * (axis == 0) for k, part in enumerate(parts)])
    columns = xp.concatenate([part.columns + starts[k] * (axis == 1) for k, part in enumerate(parts)])
    shape = (parts[0].shape[0], starts[-1]) if axis else (starts[-1], parts[0].shape[1])
    return Sparse(xp.concatenate([part.data for part in parts]), rows, columns, shape)
