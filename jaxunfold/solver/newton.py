"""The one minimiser: damped Newton steps, within bounds and inequalities."""

from __future__ import annotations

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import (
    Array,
    Bool,
    Domain,
    Float,
    Int,
    Memory,
    Objective,
    Operator,
    damped,
    formed,
    hessian_diagonal,
)
from jaxunfold.solver import barrier
from jaxunfold.solver.barrier import Barrier
from jaxunfold.solver.steps import LEAST_CURVATURE, bounded_step

# Most fits take under 20, and a barely regularised one a few hundred.
MOST_ITERATIONS = 500
# Of the Newton decrement: the minimum is then within 1e-5 standard deviations, before a last step.
TOLERANCE = 1e-10
# A search also ends if that step is predicted to leave less than a goal. The first keeps finite differences of a fit
# smooth. The second, 1e-4 standard deviations, spares each fit of a scan or toy study a step.
EXACT_GOAL = 0.0
ROUGH_GOAL = 3e-9
# The data make valleys that are straight in f, and in ln f a fit would creep along them. After this many
# iterations its steps are therefore straight in f, and take at most this share of a bin.
PATIENCE = 3
DEEPEST_FALL = 0.95
# Nuisances that the spectrum can absorb make valleys that are curved. A whole step ends high on the wall, and the next
# comes down far along the floor, so a search may go on from this many points that lie above its best one.
MOST_RISES = 4

# What is added to the diagonal of the Hessian's stand-in, relative to it, at each level of caution.
RIDGES = np.array([0, 1e-12, 1e-8, 1e-4, 1e-2, 1, 1e2, 1e5])
LARGEST_RIDGE_TO_CONVERGE = 1e-12


class Status(enum.IntEnum):
    """How a fit ended."""

    CONVERGED = 0
    OUT_OF_ITERATIONS = 1
    STALLED = 2
    NOT_FINITE = 3
    SINGULAR = 4


ADVICE = {
    Status.OUT_OF_ITERATIONS: f"no minimum within {MOST_ITERATIONS} iterations; regularise more, or use fewer bins",
    Status.STALLED: "no step lowers the objective; regularise more, or start a shape nearer to the data",
    Status.NOT_FINITE: "the objective is not finite; check for counts in reco bins that the spectrum cannot fill",
    Status.SINGULAR: "the data cannot tell some bins or parameters apart; merge bins, or add a regularizer",
}
_RUNNING = -1


class Minimum(NamedTuple):
    """Where a search ended, and its `Status`."""

    x: Float[Array, " parameter"]
    status: Int[Array, ""]
    iterations: Int[Array, ""]


class _State(NamedTuple):
    """The best point so far, and the share `length` of `step` to try from it.

    The next point is a `move` from `origin`, which is x, or else the last of the `rises` that were made since.
    """

    x: Array
    value: Array
    step: Array
    length: Array
    exact: Array
    caution: Array
    barrier: Barrier | None
    memory: Memory | None
    status: Array
    iterations: Array
    origin: Array
    move: Array
    rises: Array


def minimize(
    objective: Objective,
    start: Float[Array, " parameter"],
    hint: Float[Array, " parameter"] | None = None,
    warm: Bool[Array, ""] | bool = False,
    goal: float = EXACT_GOAL,
    memory: Memory | None = None,
) -> tuple[Minimum, Memory | None]:
    """The nearest minimum. Not differentiable: see `implicit`.

    The search begins at `start + hint`, or as near to it as the objective is finite. A `warm` start is
    close enough for the exact Hessian. Each pass of the one loop evaluates one point, so that lanes of
    a `vmap` that backtrack do not hold up the others. The `memory` that is returned can serve
    the search for a nearby minimum.
    """
    domain = objective.domain
    lower, upper, longest, logarithms, inequalities = domain

    most_rises = MOST_RISES * objective.has_valleys

    def iterate(state: _State) -> _State:
        move = state.move
        if logarithms.any():
            straight = logarithms & (state.iterations > PATIENCE)
            move = jnp.where(straight, jnp.log1p(jnp.maximum(move, -DEEPEST_FALL)), move)
        trial = jnp.clip(state.origin + move, lower, upper)
        running = state.status == _RUNNING
        (value, gradient, hessian), memory = objective.expand_recalling(trial, state.exact, state.memory, running)
        ceiling = state.value + 1e-10 * (10 + jnp.abs(state.value))
        moved = None
        if inequalities is not None and state.barrier is not None:
            ceiling -= state.barrier.rise(inequalities, state.x, trial)
            moved = state.barrier.moved(inequalities, state.x, state.step, trial)
            gradient += barrier.barrier_gradient(inequalities, trial, moved.weight)
            hessian = formed(hessian) + barrier.barrier_hessian(inequalities, trial, moved.forces)
        accepted = (value <= ceiling) & jnp.isfinite(value)
        # An early step that empties a bin may rise on a pole of the likelihood, which takes many steps to leave.
        emptied = (domain.at_bound(trial) & ~domain.at_bound(state.origin)).any() & (state.iterations <= PATIENCE)
        may_rise = jnp.isfinite(value) & (state.rises < most_rises) & ~emptied

        ridge = jnp.where(state.exact, 0.0, jnp.take(RIDGES, state.caution, mode="clip"))
        hessian = damped(hessian, ridge * jnp.abs(hessian_diagonal(hessian)) + LEAST_CURVATURE)
        step = bounded_step(hessian, gradient, trial, domain, accepted | may_rise)
        decrement = -gradient @ step
        usable = jnp.isfinite(decrement) & (decrement > -TOLERANCE)
        step = jnp.where(usable, step, 0.0)
        # A hint has no value to beat, but it went too far if the objective is not convex there.
        misled = accepted & state.exact & ~usable & (state.iterations == 0)
        accepted &= ~misled
        length = 1 / jnp.maximum(jnp.max(jnp.abs(step) / longest), 1.0)
        near = decrement < TOLERANCE
        if goal and not isinstance(hessian, Operator):
            error = _step_error(domain, trial, step) + (0.0 if memory is None else memory.drift)
            near |= state.exact & (decrement * (decrement + error**2) < goal)
        converged = usable & near & (ridge <= LARGEST_RIDGE_TO_CONVERGE)
        if inequalities is not None and moved is not None:
            room = barrier.reach(inequalities, trial, step)
            length = jnp.minimum(length, room)
            converged &= moved.weight <= barrier.LEAST_WEIGHT
            moved = moved.planned(inequalities, jnp.where(usable, decrement, 0.0), room)

        # Near a minimum the exact Hessian is tried first. A stand-in that fails gets a larger ridge.
        exact = usable & (state.exact | (decrement < 1))
        caution = jnp.where(state.exact, state.caution, jnp.maximum(state.caution + 1 - 2 * usable, 0))
        status = jnp.where(caution >= len(RIDGES), Status.STALLED, _RUNNING)
        status = jnp.where(converged, Status.CONVERGED, status)
        move, zero = length * step, jnp.zeros((), int)
        forward = _State(trial, value, step, length, exact, caution, moved, None, status, zero, trial, move, zero)

        # The decrement is twice the fall that the step promises, so this asks it to undo half of the rise.
        promising = may_rise & usable & (value - length * decrement < ceiling)
        onward = state._replace(origin=trial, move=move, exact=decrement < 1, rises=state.rises + 1, memory=None)

        # A step that fails even when short came from a poor Hessian: stay, and take a more cautious one.
        hopeless = state.length < 1e-6
        stuck = jnp.where(jnp.isfinite(state.value), Status.STALLED, Status.NOT_FINITE)
        shorter = jnp.where(hopeless, 0.0, 0.3 * state.length)
        back = state._replace(
            length=shorter,
            origin=state.x,
            move=shorter * state.step,
            exact=state.exact & ~hopeless & ~misled,
            memory=None,
            caution=jnp.where(hopeless, jnp.minimum(state.caution + 3, len(RIDGES) - 1), state.caution),
            status=jnp.where(state.length == 0, stuck, _RUNNING),
        )
        chosen = jax.tree.map(lambda a, b, c: jnp.where(accepted, a, jnp.where(promising, b, c)), forward, onward, back)
        return chosen._replace(memory=memory, iterations=state.iterations + 1)

    hint = jnp.zeros_like(start) if hint is None else hint
    length = jnp.ones(()) if inequalities is None else barrier.reach(inequalities, start, 2 * hint)
    first = _State(
        start,
        jnp.asarray(jnp.inf, float),
        hint,
        length,
        jnp.asarray(warm, bool),
        jnp.asarray(0, int),
        None if inequalities is None else Barrier.at(inequalities, start),
        objective.empty_memory() if memory is None else memory,
        jnp.asarray(_RUNNING, int),
        jnp.asarray(0, int),
        start,
        length * hint,
        jnp.asarray(0, int),
    )
    last = lax.while_loop(lambda s: (s.status == _RUNNING) & (s.iterations < MOST_ITERATIONS), iterate, first)
    polish = jnp.where(last.status == Status.CONVERGED, last.length, 0.0)
    status = jnp.where(last.status == _RUNNING, Status.OUT_OF_ITERATIONS, last.status)
    return Minimum(jnp.clip(last.x + polish * last.step, lower, upper), status, last.iterations), last.memory


def _step_error(domain: Domain, x: Array, step: Array) -> Float[Array, ""]:
    """By what share logarithms and inequalities change the Hessian along a step; 1 where a bound may yet let go."""
    changes = [jnp.abs(step) * domain.logarithms + domain.at_bound(x)]
    if domain.inequalities is not None:
        changes.append(jnp.abs(domain.inequalities.matrix @ step) / domain.inequalities.clearance(x))
    return jnp.concatenate(changes).max()
