"""Arithmetic on covariances, in which an unmeasured bin has an infinite variance."""

from __future__ import annotations

from collections.abc import Callable
from statistics import NormalDist

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import TINY, Array, is_traced, xp
from jaxunfold._core.sparse import Sparse
from jaxunfold.errors import InputError

ONE_SIGMA = 0.6827
# The level at which a bin without evidence of a signal is quoted as an upper limit.
LIMIT_LEVEL = 0.95


def sigmas(level: float) -> float:
    """The half-width, in standard deviations, of a central normal interval."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.6827 or 0.95, but is {level}")
    return NormalDist().inv_cdf(0.5 + level / 2)


def variances(covariance: Float[Array, "... bin bin"]) -> Float[Array, "... bin"]:
    return xp.diagonal(covariance, axis1=-2, axis2=-1)


def finite_part(covariance: Array) -> Array:
    """`covariance` with the infinite variances of unmeasured bins set to zero."""
    return xp.where(xp.isinf(covariance), 0.0, covariance)


def add_variance(
    covariance: Float[Array, "... bin bin"], variance: Float[Array, "... bin"]
) -> Float[Array, "... bin bin"]:
    return covariance + xp.where(np.eye(covariance.shape[-1], dtype=bool), variance[..., None], 0.0)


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
    unmeasured = along_last_axis(entrywise(xp.abs, matrix), 1.0 * xp.isinf(variances(covariance))) > 0
    return add_variance(along_last_axis(matrix, half.swapaxes(-1, -2)), xp.where(unmeasured, np.inf, 0.0))


def square_root(variance: Array) -> Array:
    """The root, with zero for what is negative and a finite derivative there."""
    return xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1.0)), 0.0 * xp.minimum(variance, 0.0))


def symmetric_power(matrix: Float[Array, "n n"], exponent: float, least: float = 1e-16) -> Float[Array, "n n"]:
    """Of a positive definite matrix, none of whose eigenvalues is taken to be below `least` times the largest."""
    strengths, directions = xp.linalg.eigh(matrix)
    # Rounding can push the least of them below zero.
    floor = least * strengths.max(axis=-1, keepdims=True) + TINY
    return directions * xp.maximum(strengths, floor)[..., None, :] ** exponent @ directions.mT
