"""Newton steps that respect bounds, and linear solves on the free parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import Array, Bool, Domain, Float, Operator, linalg

# Gives a direction without any curvature a long step, not an infinite one.
LEAST_CURVATURE = 1e-140
# Ten times what the largest benchmark needs.
MOST_CG_ITERATIONS = 20_000
# A Newton step needs only its leading digits; errors and derivatives need all.
ROUGH_TOLERANCE = 1e-3
FULL_TOLERANCE = 1e-9


def restrict(
    hessian: Float[Array, "parameter parameter"], free: Bool[Array, " parameter"]
) -> Float[Array, "parameter parameter"]:
    """`hessian` with the identity in the rows and columns of the parameters that are not free."""
    return jnp.where(free & free[:, None], hessian, np.eye(len(free)))


def solve_free(
    hessian: Array | Operator,
    vector: Float[Array, " parameter"],
    free: Bool[Array, " parameter"],
    tolerance: float = FULL_TOLERANCE,
) -> Float[Array, " parameter"]:
    """Solves for the free parameters; the others get zero. NaN if the Hessian is not positive there."""
    vector = jnp.where(free, vector, 0.0)
    if not isinstance(hessian, Operator):
        return linalg.solve(restrict(hessian, free), vector)
    scale = jnp.where(free, lax.rsqrt(jnp.abs(hessian.diagonal) + LEAST_CURVATURE), 0.0)
    return scale * _conjugate_gradients(lambda v: scale * hessian.product(scale * v), scale * vector, tolerance)


class _Iterate(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    square: Array
    steps: Array | int


def _conjugate_gradients(product: Callable[[Array], Array], vector: Array, tolerance: float) -> Array:
    """Unlike JAX's own, it says so, with NaN, when it meets negative curvature or does not converge."""
    goal = tolerance**2 * (vector @ vector)

    def iterate(last: _Iterate) -> _Iterate:
        image = product(last.direction)
        curvature = last.direction @ image
        length = jnp.where(curvature > 0, last.square / curvature, jnp.nan)
        residual = last.residual - length * image
        square = residual @ residual
        direction = residual + square / last.square * last.direction
        return _Iterate(last.x + length * last.direction, residual, direction, square, last.steps + 1)

    start = _Iterate(jnp.zeros_like(vector), vector, vector, vector @ vector, 0)
    end = lax.while_loop(lambda last: (last.square > goal) & (last.steps < MOST_CG_ITERATIONS), iterate, start)
    return jnp.where(end.square <= goal, end.x, jnp.nan)


def bounded_step(
    hessian: Array | Operator,
    gradient: Float[Array, " parameter"],
    x: Float[Array, " parameter"],
    domain: Domain,
    wanted: Bool[Array, ""],
) -> Float[Array, " parameter"]:
    """A step that lowers the quadratic model. Iterative solvers do no work unless it is `wanted`."""
    free = ~(((x <= domain.lower) & (gradient >= 0)) | ((x >= domain.upper) & (gradient <= 0)))
    if isinstance(hessian, Operator):
        # With thousands of bins at zero, finding them one by one would take too long: the caller clips.
        return -solve_free(hessian, jnp.where(wanted, gradient, 0.0), free, ROUGH_TOLERANCE)
    if domain._replace(inequalities=None).is_unbounded:
        return -linalg.solve(hessian, gradient)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Go towards the model's minimum on this face, and hold whichever parameter meets its bound first."""
        step, slope, free, _ = state
        move = -solve_free(hessian, slope, free)
        limit = jnp.where(move < 0, domain.lower, domain.upper) - x
        room = jnp.where(free & (move != 0), jnp.maximum((limit - step) / move, 0.0), jnp.inf)
        length = jnp.minimum(room.min(), 1.0)
        blocked = room <= length
        # On the face, the model's slope falls in proportion to the way that is left.
        return jnp.where(blocked, limit, step + length * move), (1 - length) * slope, free & ~blocked, length < 1

    start: tuple[Array, ...] = (jnp.zeros_like(x), gradient, free, wanted)
    return lax.while_loop(lambda state: state[3], advance, start)[0]
