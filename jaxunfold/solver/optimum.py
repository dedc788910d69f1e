"""The minimum of a problem, alone or along a path of strengths, as a differentiable function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core.arrays import Array
from jaxunfold.model.problem import Operator, Problem
from jaxunfold.solver.barrier import barrier_gradient, barrier_hessian
from jaxunfold.solver.newton import TOLERANCE, Minimum, Status, minimize
from jaxunfold.solver.steps import hessian_diagonal, solve_free

# A spline fit first visits these multiples of its penalty.
LADDER = np.array([1e5, 1e3, 30.0])


def optimum(problem: Problem) -> Minimum:
    """The minimum, with exact derivatives with respect to every array in the problem."""
    strength = problem.model.penalizer.strength
    if problem.model.spectrum.needs_continuation and strength is not None:
        path = {strength: jnp.reshape(getattr(problem.model.regularizer, strength), 1)}
        found = jax.tree.map(lambda leaf: leaf[0], follow(problem, path))
    else:
        frozen = lax.stop_gradient(problem)
        found = minimize(frozen, frozen.start())
    return found._replace(x=implicit(problem, found.x))


def follow(
    problem: Problem, path: dict[str, Array], tolerance: float = TOLERANCE, keep_hessian: bool = False
) -> Minimum:
    """The minima for a sequence of values of regularizer fields, each extrapolated from the last two.

    Not differentiable: pass each minimum through `implicit`.
    """
    problem, path = lax.stop_gradient((problem, path))
    regularizer, rungs = problem.model.penalizer, 0
    if problem.model.spectrum.needs_continuation and regularizer.strength is not None:
        rungs, name = len(LADDER), regularizer.strength
        path = {name: jnp.broadcast_to(getattr(regularizer, name), len(next(iter(path.values())))), **path}
        path = {key: jnp.pad(values, (rungs, 0), mode="edge") for key, values in path.items()}
        path[name] *= np.append(LADDER**regularizer.power, np.ones(len(path[name]) - rungs))
    # How far each point lies beyond the last, in units of the last stride.
    strides = sum(jnp.abs(jnp.diff(jnp.log(jnp.abs(v) + 1e-300), prepend=jnp.nan)) for v in path.values())
    ahead = jnp.nan_to_num(strides / jnp.roll(strides, 1), posinf=0.0)
    ahead = jnp.where((strides < 2.5) & (ahead < 3), ahead, 0.0)

    def visit(carry: tuple, point: tuple) -> tuple[tuple, Minimum]:
        (last, stride, warm), (fields, ahead) = carry, point
        here = problem.with_regularizer(**fields)
        found = minimize(here, jnp.where(warm, last, here.start()), ahead * stride, warm, tolerance, keep_hessian)
        good = found.status == Status.CONVERGED
        return (
            jnp.where(good, found.x, last),
            jnp.where(good & warm, found.x - last, 0.0),
            good | warm,
        ), found

    nothing = jnp.zeros(len(problem.bounds[0]))
    _, minima = lax.scan(visit, (nothing, nothing, jnp.asarray(False)), (path, ahead))
    return jax.tree.map(lambda leaf: leaf[rungs:], minima)


def at_bound(problem: Problem, x: Array) -> Array:
    lower, upper = problem.bounds
    return (x <= lower) | (x >= upper)


def exact_hessian(problem: Problem, x: Array) -> tuple[Array | Operator, Array]:
    """The Hessian that moves the minimum, and which parameters are free to move."""
    hessian = problem.expand(x, True).hessian
    if problem.walls is not None:
        hessian += barrier_hessian(problem.walls, x)
    return hessian, ~at_bound(problem, x) & (hessian_diagonal(hessian) != 0)


def differentiable_solve(product: Any, hessian: Array | Operator, vector: Array, free: Array) -> Array:
    """`solve_free`, with the derivatives of the matrix that `product` multiplies by."""
    return lax.custom_linear_solve(
        lambda v: jnp.where(free, product(jnp.where(free, v, 0.0)), v),
        jnp.where(free, vector, 0.0),
        lambda _, b: jnp.where(free, solve_free(hessian, b, free), b),
        symmetric=True,
    )


def _stationarity(problem: Problem, x: Array) -> Array:
    gradient = problem.gradient(x)
    return gradient if problem.walls is None else gradient + barrier_gradient(problem.walls, x)


@jax.custom_jvp
def implicit(problem: Problem, minimum: Array) -> Array:
    """`minimum` itself, with the derivatives, of any order, that keep it the problem's minimum."""
    return minimum


@implicit.defjvp
def _implicit_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, x = primals[0], implicit(*primals)
    _, push = jax.jvp(lambda problem: _stationarity(problem, x), (problem,), (tangents[0],))
    _, product = jax.linearize(lambda x: _stationarity(problem, x), x)
    hessian, free = exact_hessian(*lax.stop_gradient((problem, x)))
    return x, -differentiable_solve(product, hessian, push, free)
