"""Operations that treat dense and sparse matrices alike, concrete or traced."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    Int,
    Matrix,
    Scalar,
    Sparse,
    add_at,
    as_floats,
    dense,
    is_traced,
    ratio,
    replace,
    xp,
)

# A matrix that the library builds is sparse when it has more cells than this, which take 80 MB.
MAX_DENSE_CELLS = 10_000_000


def shares_of(groups: Int[np.ndarray, " entry"], amounts: Float[Array, " entry"]) -> Float[Array, " entry"]:
    """Each amount's share of its group's sum; equal shares where that is zero."""
    sizes = np.bincount(groups)
    sums = add_at(groups, amounts, len(sizes))[groups]
    return xp.where(sums > 0, ratio(amounts, sums), 1 / sizes[groups])


def as_matrix(name: str, matrix: ArrayLike | Sparse, *, nonnegative: bool = True) -> Float[Matrix, "row column"]:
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


def above_one(matrix: Float[Matrix, "reco true"]) -> Bool[Array, " true"]:
    """The columns that sum to more than 1, by more than rounding each entry to three digits can explain."""
    sums = matrix.sum(axis=0)
    if sums.max() <= 1.005:
        return np.zeros(len(sums), bool)
    filled = np.bincount(entries(matrix).columns, minlength=len(sums))
    return sums > 1 + np.clip(5e-4 * filled, 0.005, 0.02)


def entries(matrix: Float[Matrix, "row column"]) -> Float[Sparse, "row column"]:
    """The cells of a matrix as a list; those known to be zero are left out."""
    if isinstance(matrix, Sparse):
        return matrix
    rows, columns = np.nonzero(np.ones(matrix.shape, bool) if is_traced(matrix) else matrix)
    return Sparse(matrix[rows, columns], rows, columns, (matrix.shape[0], matrix.shape[1]))


def assemble(cells: Float[Sparse, "row column"], *, sparse: bool = False) -> Float[Matrix, "row column"]:
    """The matrix with these cells, repeated ones added: sparse when asked, or when it is huge."""
    if not sparse and cells.shape[0] * cells.shape[1] <= MAX_DENSE_CELLS:
        return dense(cells)
    return cells if is_traced(cells) else Sparse.from_scipy(cells.to_scipy())


def scale_columns(matrix: Float[Matrix, "row column"], factors: Float[Array, " column"]) -> Float[Matrix, "row column"]:
    if not isinstance(matrix, Sparse):
        return matrix * factors
    return replace(matrix, data=matrix.data * factors[matrix.columns])


def without_far_tails(shares: Array) -> Array:
    """Zero where negative, and under a trace where the derivative of a ratio, which squares them, would overflow."""
    return xp.where(shares < TINY * is_traced(shares), 0.0, shares)


def merge_columns(
    matrix: Float[Matrix, "row column"], groups: Int[np.ndarray, " column"], size: int
) -> Float[Matrix, "row size"]:
    """Adds column j into column `groups[j]` of `size`; a group of -1 drops it."""
    steps = np.diff(groups, prepend=-1, append=size)
    if isinstance(matrix, np.ndarray) and size and steps[0] == steps[-1] == 1 and ((steps == 0) | (steps == 1)).all():
        # The usual case, runs of neighbours, needs no list of the cells.
        return np.add.reduceat(matrix, np.searchsorted(groups, np.arange(size)), axis=1)
    cells = entries(matrix)
    columns = groups[cells.columns]
    kept = np.flatnonzero(columns >= 0)
    merged = Sparse(cells.data[kept], cells.rows[kept], columns[kept], (cells.shape[0], size))
    return assemble(merged, sparse=isinstance(matrix, Sparse))


def share_columns(matrix: Float[Matrix, "row column"], shares: Float[Sparse, "new column"]) -> Float[Matrix, "row new"]:
    """`matrix @ shares.T`."""
    if isinstance(matrix, Sparse):
        return Sparse.from_scipy(matrix.to_scipy() @ shares.to_scipy().T)
    return matrix @ dense(shares).T


def concatenated(vectors: Sequence[Array | None]) -> Array | None:
    """None if any is unknown."""
    return None if any(vector is None for vector in vectors) else xp.concatenate(vectors)


def stack(matrices: Sequence[Matrix], axis: int) -> Matrix:
    """The matrices below each other (axis 0) or side by side (axis 1)."""
    if not any(isinstance(matrix, Sparse) for matrix in matrices):
        return xp.concatenate(matrices, axis)
    pattern = entries(np.ones((1, len(matrices))))
    lengths = [matrix.shape[axis] for matrix in matrices]
    across = [matrices[0].shape[1 - axis]]
    parts = list(map(entries, matrices))
    return blocks(pattern, parts, across, lengths) if axis else blocks(pattern.T, parts, lengths, across)


def blocks(pattern: Sparse, parts: Sequence[Sparse], heights: Sequence[int], widths: Sequence[int]) -> Sparse:
    """A block matrix, in which entry k of `pattern` stands for itself times `parts[k]`."""
    sizes = [len(part.data) for part in parts]
    tops = np.cumsum([0, *heights])
    lefts = np.cumsum([0, *widths])
    return Sparse(
        xp.concatenate([part.data for part in parts]) * np.repeat(pattern.data, sizes),
        xp.concatenate([part.rows for part in parts]) + np.repeat(tops[pattern.rows], sizes),
        xp.concatenate([part.columns for part in parts]) + np.repeat(lefts[pattern.columns], sizes),
        (int(tops[-1]), int(lefts[-1])),
    )


def kronecker(a: Sparse, b: Sparse) -> Sparse:
    return blocks(a, [b] * len(a.data), [b.shape[0]] * a.shape[0], [b.shape[1]] * a.shape[1])


def combined(*terms: tuple[Scalar, Matrix]) -> Matrix:
    """The sum of these factors times these matrices. It is sparse only if it is too large to be dense."""
    shape = terms[0][1].shape
    if np.prod(shape) <= MAX_DENSE_CELLS:
        scaled = [factor * dense(matrix) for factor, matrix in terms]
        return sum(scaled[1:], scaled[0])
    cells = [entries(matrix) for _, matrix in terms]
    return Sparse(
        xp.concatenate([factor * each.data for (factor, _), each in zip(terms, cells, strict=True)]),
        xp.concatenate([each.rows for each in cells]),
        xp.concatenate([each.columns for each in cells]),
        (shape[0], shape[1]),
    )
