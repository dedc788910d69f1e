"""The way to a problem's minimum: alone, or along a path of regularisation strengths."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import TINY, Array, Float, Int, Memory
from jaxunfold.model import Problem
from jaxunfold.results import Fit
from jaxunfold.results.laplace import laplace
from jaxunfold.solver.implicit import implicit, minimum
from jaxunfold.solver.newton import EXACT_GOAL, Minimum, Status, minimize

# A spline fit first visits these multiples of its penalty, which keep it from a false minimum.
LADDER = np.array([1e5, 1e3, 30.0])
# A minimum is extrapolated only over strides of less than this in the logarithm,
# and by less than so many of the last stride.
LONGEST_STRIDE = 2.5
FURTHEST_AHEAD = 3.0
# Along strides that are equal to within this, a polynomial of this order predicts a minimum so well that one step ends
# the search.
EVEN = 1e-3
ORDER = 4


def solved(problem: Problem, goal: float = EXACT_GOAL) -> Fit:
    """The numbers of a fit, with exact derivatives with respect to every array in the problem."""
    if not problem.is_quadratic or problem.model.hessian_free:
        x, status, _ = optimum(problem, goal)
        return Fit.at(problem, x, status)
    # The Hessian is the same everywhere, so one inverse serves the step and the covariance. A second step
    # mends the rounding of the first.
    x = jnp.zeros(problem.model.size)
    normal = laplace(problem, x)
    for _ in range(2):
        x -= normal.covariance @ problem.gradient(x)
    return Fit.at(problem, x, jnp.asarray(Status.CONVERGED.value), normal)


def optimum(problem: Problem, goal: float = EXACT_GOAL) -> Minimum:
    regularizer = problem.model.penalizer
    if not problem.model.spectrum.needs_continuation or regularizer.strength is None:
        return minimum(problem, problem.start(), goal)
    path: dict[str, Array] = {regularizer.strength: jnp.reshape(regularizer.numbers()[regularizer.strength], 1)}
    found = jax.tree.map(lambda leaf: leaf[0], follow(problem, path, goal))
    return found._replace(x=implicit(problem, found.x))


class _Trail(NamedTuple):
    """The last minimum and its backward differences, of which the first `length` are known."""

    differences: Float[Array, "order parameter"]
    length: Int[Array, ""]
    memory: Memory | None

    def stride(self, ahead: Array) -> Float[Array, " parameter"]:
        """To the next minimum, by Newton's backward formula for as long as its terms shrink."""
        orders = np.arange(1, ORDER + 1)
        sizes = jnp.abs(self.differences[1:]).max(axis=1)
        stride = ahead * (self.length > 1) * self.differences[1]
        trusted = jnp.abs(ahead - 1) < EVEN
        for order in orders[1:]:
            trusted &= (self.length > order) & (sizes[order - 1] < sizes[order - 2])
            stride += trusted * self.differences[order]
        return stride

    def extended(self, found: Minimum, ahead: Array) -> _Trail:
        rows = [found.x]
        for row in self.differences[:-1]:
            rows.append(rows[-1] - row)
        good = found.status == Status.CONVERGED
        length = jnp.minimum(self.length + 1, jnp.where(jnp.abs(ahead - 1) < EVEN, ORDER + 1, 2))
        differences = jnp.where(good, jnp.stack(rows), self.differences)
        return _Trail(differences, jnp.where(good, length, jnp.minimum(self.length, 1)), None)


def follow(problem: Problem, path: dict[str, Float[Array, " point"]], goal: float) -> Minimum:
    """The minima for a sequence of values of the regularizer's numbers, each extrapolated from the last few.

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
    logarithms = jnp.log(jnp.abs(jnp.stack(list(path.values()))) + TINY)
    strides = jnp.abs(jnp.diff(logarithms, prepend=jnp.nan)).sum(axis=0)
    ahead = jnp.nan_to_num(strides / jnp.roll(strides, 1), posinf=0.0)
    ahead = jnp.where((strides < LONGEST_STRIDE) & (ahead < FURTHEST_AHEAD), ahead, 0.0)

    def visit(trail: _Trail, point: tuple[dict[str, Array], Array]) -> tuple[_Trail, Minimum]:
        numbers, ahead = point
        here = problem.with_numbers(numbers)
        warm = trail.length > 0
        start = jnp.where(warm, trail.differences[0], here.start())
        found, memory = minimize(here, start, trail.stride(ahead), warm, goal, trail.memory)
        return trail.extended(found, ahead)._replace(memory=memory), found

    first = _Trail(jnp.zeros((ORDER + 1, problem.model.size)), jnp.asarray(0, int), problem.empty_memory())
    _, minima = lax.scan(visit, first, (path, ahead))
    return jax.tree.map(lambda leaf: leaf[rungs:], minima)
