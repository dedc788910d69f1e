"""Newton steps that respect bounds, and linear solves on the free parameters."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import linalg
from jaxunfold._core.arrays import Array
from jaxunfold.model.problem import Operator

# Gives a direction without any curvature a long step, not an infinite one.
LEAST_CURVATURE = 1e-140
MOST_CG_ITERATIONS = 20_000


def hessian_diagonal(hessian: Array | Operator) -> Array:
    if isinstance(hessian, Operator):
        return hessian.diagonal
    return jnp.where(np.eye(len(hessian), dtype=bool), hessian, 0.0).sum(axis=0)


def add_diagonal(hessian: Array | Operator, extra: Array) -> Array | Operator:
    if isinstance(hessian, Operator):
        return Operator(lambda v: hessian.product(v) + extra * v, hessian.diagonal + extra)
    return hessian + jnp.where(np.eye(len(extra), dtype=bool), extra, 0.0)


def restrict(hessian: Array, free: Array) -> Array:
    """`hessian` with the identity in the rows and columns of the parameters that are not free."""
    return jnp.where(free & free[:, None], hessian, np.eye(len(free)))


def solve_free(hessian: Array | Operator, vector: Array, free: Array, tolerance: Array = 1e-9) -> Array:
    """Solves for the free parameters; the others get zero. NaN if the Hessian is not positive there."""
    vector = jnp.where(free, vector, 0.0)
    if not isinstance(hessian, Operator):
        return linalg.solve(restrict(hessian, free), vector)
    scale = jnp.where(free, lax.rsqrt(jnp.abs(hessian.diagonal) + LEAST_CURVATURE), 0.0)
    return scale * _conjugate_gradients(lambda v: scale * hessian.product(scale * v), scale * vector, tolerance)


def _conjugate_gradients(product: Array, vector: Array, tolerance: Array) -> Array:
    """Unlike JAX's own, it says so, with NaN, when it meets negative curvature or does not converge."""
    goal = tolerance**2 * (vector @ vector)

    def iterate(state: tuple) -> tuple:
        x, residual, direction, square, count = state
        image = product(direction)
        curvature = direction @ image
        length = jnp.where(curvature > 0, square / curvature, jnp.nan)
        residual = residual - length * image
        new_square = residual @ residual
        return (
            x + length * direction,
            residual,
            residual + new_square / square * direction,
            new_square,
            count + 1,
        )

    start = (jnp.zeros_like(vector), vector, vector, vector @ vector, 0)
    x, _, _, square, _ = lax.while_loop(lambda s: (s[3] > goal) & (s[4] < MOST_CG_ITERATIONS), iterate, start)
    return jnp.where(square <= goal, x, jnp.nan)


def bounded_step(
    hessian: Array | Operator, gradient: Array, x: Array, bounds: tuple[np.ndarray, np.ndarray], wanted: Array
) -> Array:
    """A step that lowers the quadratic model. Iterative solvers do no work unless it is `wanted`."""
    lower, upper = bounds
    free = ~(((x <= lower) & (gradient >= 0)) | ((x >= upper) & (gradient <= 0)))
    if isinstance(hessian, Operator):
        # With thousands of bins at zero, finding them one by one would take too long: the caller clips.
        return -solve_free(hessian, jnp.where(wanted, gradient, 0.0), free, 1e-3)
    if np.isinf(lower).all() and np.isinf(upper).all():
        return -linalg.solve(hessian, gradient)

    def advance(state: tuple) -> tuple:
        """Go towards the model's minimum on this face, and hold whichever parameter meets its bound first."""
        step, free, _ = state
        move = -solve_free(hessian, gradient + (hessian * step).sum(axis=1), free)
        limit = jnp.where(move < 0, lower, upper) - x
        room = jnp.where(free & (move != 0), jnp.maximum((limit - step) / move, 0.0), jnp.inf)
        length = jnp.minimum(room.min(), 1.0)
        blocked = room <= length
        return jnp.where(blocked, limit, step + length * move), free & ~blocked, length < 1

    return lax.while_loop(lambda state: state[2], advance, (jnp.zeros_like(x), free, wanted))[0]
