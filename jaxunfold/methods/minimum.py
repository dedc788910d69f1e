"""The way to a problem's minimum: alone, or along a path of regularisation strengths."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxunfold._core.arrays import Array
from jaxunfold.model.problem import Problem
from jaxunfold.results.laplace import laplace
from jaxunfold.results.outcome import Outcome, outcome
from jaxunfold.solver.implicit import implicit, minimum
from jaxunfold.solver.newton import TOLERANCE, Minimum, Status, minimize

# A spline fit first visits these multiples of its penalty, which keep it from a false minimum.
LADDER = np.array([1e5, 1e3, 30.0])
# A minimum is extrapolated from the last two only over strides of less than this in the logarithm,
# and by less than so many of the last stride.
LONGEST_STRIDE = 2.5
FURTHEST_AHEAD = 3.0


def solved(problem: Problem) -> Outcome:
    """The numbers of a fit, with exact derivatives with respect to every array in the problem."""
    if not problem.is_quadratic or problem.model.hessian_free:
        x, status, _ = optimum(problem)
        return outcome(problem, x, status)
    # The Hessian is the same everywhere, so one inverse serves the step and the covariance. A second step
    # mends the rounding of the first.
    x = jnp.zeros(problem.model.size)
    normal = laplace(problem, x)
    for _ in range(2):
        x -= normal.covariance @ problem.gradient(x)
    return outcome(problem, x, jnp.asarray(Status.CONVERGED.value), normal)


def optimum(problem: Problem) -> Minimum:
    regularizer = problem.model.penalizer
    if not problem.model.spectrum.needs_continuation or regularizer.strength is None:
        return minimum(problem, problem.start())
    path = {regularizer.strength: jnp.reshape(regularizer.numbers()[regularizer.strength], 1)}
    found = jax.tree.map(lambda leaf: leaf[0], follow(problem, path))
    return found._replace(x=implicit(problem, found.x))


def follow(
    problem: Problem, path: dict[str, Float[Array, " point"]], tolerance: float = TOLERANCE, keep_hessian: bool = False
) -> Minimum:
    """The minima for a sequence of values of the regularizer's numbers, each extrapolated from the last two.

    Not differentiable: pass each minimum through `implicit`.
    """
    problem, path = lax.stop_gradient((problem, path))
    regularizer = problem.model.penalizer
    rungs = 0
    if problem.model.spectrum.needs_continuation and (name := regularizer.strength) is not None:
        rungs = len(LADDER)
        points = len(next(iter(path.values())))
        path = {name: jnp.broadcast_to(regularizer.numbers()[name], points), **path}
        path = {key: jnp.pad(values, (rungs, 0), mode="edge") for key, values in path.items()}
        path[name] *= np.append(LADDER**regularizer.power, np.ones(points))

    # How far each point lies beyond the last, in units of the last stride.
    logarithms = jnp.log(jnp.abs(jnp.stack(list(path.values()))) + 1e-300)
    strides = jnp.abs(jnp.diff(logarithms, prepend=jnp.nan)).sum(axis=0)
    ahead = jnp.nan_to_num(strides / jnp.roll(strides, 1), posinf=0.0)
    ahead = jnp.where((strides < LONGEST_STRIDE) & (ahead < FURTHEST_AHEAD), ahead, 0.0)

    def visit(
        carry: tuple[Array, Array, Array], point: tuple[dict[str, Array], Array]
    ) -> tuple[tuple[Array, Array, Array], Minimum]:
        last, stride, warm = carry
        numbers, ahead = point
        here = problem.with_numbers(numbers)
        found = minimize(here, jnp.where(warm, last, here.start()), ahead * stride, warm, tolerance, keep_hessian)
        good = found.status == Status.CONVERGED
        return (jnp.where(good, found.x, last), jnp.where(good & warm, found.x - last, 0.0), good | warm), found

    nothing = jnp.zeros(problem.model.size)
    _, minima = lax.scan(visit, (nothing, nothing, jnp.asarray(False)), (path, ahead))
    return jax.tree.map(lambda leaf: leaf[rungs:], minima)
