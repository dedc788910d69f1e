"""Covariances, in which an unmeasured bin has an infinite variance; and their solves, safe and fast under `vmap`.

On a CPU, LAPACK calls that JAX batches wait on XLA's own thread pool, and deadlock when there is one for
each thread. Batches of small matrices are therefore eliminated here, all lanes at once, and larger ones
go to LAPACK one at a time. Every solution is NaN unless the matrix is positive definite.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from jaxunfold._core.arrays import TINY, Array, is_traced, ratio, xp

Result = TypeVar("Result")

# Up to this size, eliminating all lanes at once beats a LAPACK call for each.
LARGEST_IN_LANES = 26
# The entries from which a matrix's arithmetic outweighs the cost of more kernels.
LARGE = 2**13
# This share of its diagonal keeps a matrix positive definite despite the rounding of its entries.
ROUNDING = 1e-12


def solve(matrix: Array, vector: Array) -> Array:
    """The solution of `matrix @ x = vector`. Not differentiable: wrap it in `lax.custom_linear_solve`."""
    return _solve_stack(matrix[None], vector[None])[0]


@jax.custom_jvp
def inverse_and_logdet(matrix: Array) -> tuple[Array, Array]:
    inverse, logdet = _invert_stack(matrix[None])
    return inverse[0], logdet[0]


@inverse_and_logdet.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (change,) = tangents
    inverse, logdet = inverse_and_logdet(*primals)
    return (inverse, logdet), (-inverse @ change @ inverse, jnp.sum(inverse * change))


@jax.custom_jvp
def inverse_forms(matrix: Array, columns: Array, vector: Array) -> tuple[Array, Array]:
    """b' M^-1 v and b' M^-1 b for each of the `columns` b. It takes a third of the work of an inverse and a product."""
    return jax.tree.map(lambda x: x[0], _forms_stack(matrix[None], columns[None], vector[None]))


def _forms_by_inverse(matrix: Array, columns: Array, vector: Array) -> tuple[Array, Array]:
    """For derivatives and small batches, which need the inverse anyway."""
    solved = inverse_and_logdet(matrix)[0] @ columns
    return vector @ solved, (columns * solved).sum(axis=0)


inverse_forms.defjvp(functools.partial(jax.jvp, _forms_by_inverse))


def for_flat_priors(hessian: Array, precision: np.ndarray) -> Array:
    """Just enough for the Hessian's diagonal that no parameter is less certain than its flat prior's `precision`."""
    if not precision.any():
        return precision
    known = 1 / diagonal(inverse_and_logdet(hessian + np.diag(precision))[0]) - precision
    return jnp.where(precision > 0, jnp.maximum(precision - known, 0.0), 0.0)


def _on_stacks(lapack: Callable[..., Result], in_lanes: Callable[..., Result] | None) -> Callable[..., Result]:
    """A function of stacked matrices, whose stack absorbs the axes that `vmap` adds."""

    @custom_vmap
    def function(*stacks: Array) -> Result:
        count, size = stacks[0].shape[:2]
        if in_lanes is not None and count > 1 and size <= LARGEST_IN_LANES:
            return in_lanes(*stacks)
        if count > 1 and jax.default_backend() == "cpu":
            return lax.map(lambda one: lapack(*one), stacks)
        return jax.vmap(lapack)(*stacks)

    @function.def_vmap
    def flatten(size: int, batched: list[bool], *stacks: Array) -> tuple[Result, Result]:
        full = [x if b else jnp.broadcast_to(x, (size, *x.shape)) for x, b in zip(stacks, batched, strict=True)]
        flat = function(*(x.reshape(-1, *x.shape[2:]) for x in full))
        return jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), flat), jax.tree.map(lambda _: True, flat)

    return function


def _eliminate(table: Array, k: Array) -> tuple[jax.Array, jax.Array]:
    """One Gauss-Jordan step on [row, column, lane], leaving the inverse's column in place of column k."""
    pivot = jnp.where(table[k, k] > 0, table[k, k], jnp.nan)
    in_row, in_column = (jnp.arange(size) == k for size in table.shape[:2])
    row = jnp.where(in_column[:, None], 1.0, table[k]) / pivot
    others = jnp.where(in_column[:, None], 0.0, table) - table[:, k, None] * row
    return jnp.where(in_row[:, None, None], row, others), pivot


def _solve_in_lanes(matrices: Array, vectors: Array) -> Array:
    table = jnp.concatenate([matrices, vectors[:, :, None]], axis=2).transpose(1, 2, 0)
    table, _ = lax.scan(_eliminate, table, jnp.arange(len(table), dtype="uint32"))
    return table[:, -1].T


def _invert_in_lanes(matrices: Array) -> tuple[Array, Array]:
    steps = jnp.arange(matrices.shape[1], dtype="uint32")
    table, pivots = lax.scan(_eliminate, matrices.transpose(1, 2, 0), steps)
    return table.transpose(2, 0, 1), jnp.log(pivots).sum(axis=0)


def _solve_one(matrix: jax.Array, vector: Array) -> Array:
    # LAPACK goes by columns, so the transpose needs no copy.
    return cho_solve((lax.linalg.cholesky(matrix.T, symmetrize_input=False), True), vector)


def _invert_one(matrix: jax.Array) -> tuple[Array, Array]:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    root = _invert_lower(factor).T
    return row_products(root, root), 2 * jnp.log(jnp.diagonal(factor)).sum()


def _invert_lower(factor: Array) -> Array:
    """By halves, since a solve would spend most of its time on zeros."""
    half = len(factor) // 2
    if half**2 < LARGE:
        return solve_triangular(factor, jnp.eye(len(factor)), lower=True)
    first, last = _invert_lower(factor[:half, :half]), _invert_lower(factor[half:, half:])
    return jnp.block([[first, jnp.zeros((half, len(last)))], [-last @ (factor[half:, :half] @ first), last]])


def _forms_one(matrix: jax.Array, columns: Array, vector: Array) -> tuple[Array, Array]:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    columns, vector = (solve_triangular(factor, each, lower=True) for each in (columns, vector))
    return vector @ columns, (columns**2).sum(axis=0)


_forms_stack = _on_stacks(_forms_one, jax.vmap(_forms_by_inverse))
_solve_stack = _on_stacks(_solve_one, _solve_in_lanes)
_invert_stack = _on_stacks(_invert_one, _invert_in_lanes)


@custom_vmap
def in_any_lane(flag: Array) -> Array:
    """One answer for all lanes of a `vmap`, so that a branch on it stays a branch."""
    return flag


@in_any_lane.def_vmap
def _over_lanes(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_lane(flags.any()), False


@jax.custom_jvp
def greatest(x: Array) -> Array:
    """The maximum along the first axis.

    JAX's own derivative divides by the number of entries that equal it. That is zero if the compiler computes
    them twice and rounds differently.
    """
    return jnp.max(x, axis=0)


@greatest.defjvp
def _greatest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return greatest(*primals), jnp.take_along_axis(tangents[0], jnp.argmax(primals[0], axis=0)[None], axis=0)[0]


def outer(left: Array, right: Array) -> Array:
    """For vectors of either kind of array."""
    return left[:, None] * right


def weigh(weights: Array, x: Array) -> Array:
    """`weights @ x`, where a vector of weights stands for a diagonal matrix."""
    return weights @ x if weights.ndim == 2 else (weights * x.T).T


def diagonal_of(weights: Array) -> Array:
    """The diagonal of what `weigh` takes."""
    return weights.diagonal() if weights.ndim == 2 else weights


def times(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`, where either may have leading batch axes."""
    return (matrix @ vector[..., None])[..., 0]


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """The lower triangular root."""
    return _factor_stack(matrix[None])[0]


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dL = L Phi(L^-1 dA L^-T), where Phi keeps the lower triangle and half the diagonal."""
    factor = cholesky(*primals)
    change = solve_triangular(factor, solve_triangular(factor, tangents[0], lower=True).T, lower=True)
    return factor, factor @ (change * (np.tri(len(factor)) - np.eye(len(factor)) / 2))


_factor_stack = _on_stacks(functools.partial(lax.linalg.cholesky, symmetrize_input=False), None)


def sandwich(matrix: Array, weights: Array) -> Array:
    """`matrix @ weights @ matrix.T`, where a vector of weights stands for a diagonal matrix."""
    return row_products(matrix @ weights if weights.ndim == 2 else matrix * weights, matrix)


def row_products(left: Array, right: Array) -> Array:
    """`left @ right.T`."""
    # XLA would fold a transpose of `left` into the product, which on a CPU then takes twice as long.
    return (lax.optimization_barrier(left) if is_traced(left) and left.size > LARGE else left) @ right.T


def diagonal(matrix: Float[Array, "... n n"]) -> Float[Array, "... n"]:
    if not is_traced(matrix) or matrix.shape[-1] > LARGEST_IN_LANES:
        return xp.diagonal(matrix, axis1=-2, axis2=-1)
    # Under vmap a masked sum fuses with its neighbours, and a gather does not.
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0.0).sum(axis=-2)


def add_diagonal(matrix: Float[Array, "... n n"], extra: Float[Array, "... n"]) -> Float[Array, "... n n"]:
    return xp.where(np.eye(extra.shape[-1], dtype=bool), matrix + extra[..., None, :], matrix)


def finite_part(covariance: Array) -> Array:
    """`covariance` with the infinite variances of unmeasured bins set to zero."""
    return xp.where(xp.isinf(covariance), 0.0, covariance)


def square_root(variance: Array) -> Array:
    """The root, with zero for what is negative and a finite derivative there."""
    return xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1.0)), 0.0 * xp.minimum(variance, 0.0))


def symmetric_power(matrix: Float[Array, "n n"], exponent: float, least: float = 1e-16) -> Float[Array, "n n"]:
    """Of a positive definite matrix, none of whose eigenvalues is taken to be below `least` times the largest."""
    strengths, directions = xp.linalg.eigh(matrix)
    # Rounding can push the least of them below zero.
    floor = least * abs(strengths).max(axis=-1, keepdims=True) + TINY
    return directions * xp.maximum(strengths, floor)[..., None, :] ** exponent @ directions.mT


@jax.custom_jvp
def symmetric_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The `symmetric_power` of 1/2, with a derivative also where eigenvalues are equal."""
    return symmetric_power(matrix, 0.5)


@symmetric_root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Solves root @ change + change @ root = tangent."""
    root = symmetric_root(*primals)
    sizes, axes = jnp.linalg.eigh(root)
    return root, axes @ ratio(axes.mT @ tangents[0] @ axes, sizes[..., None] + sizes[..., None, :]) @ axes.mT
