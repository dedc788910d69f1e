"""The one minimiser: damped Newton steps, within bounds and walls."""

from __future__ import annotations

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array
from jaxunfold._core.objective import Expansion, Objective, damped, formed, hessian_diagonal
from jaxunfold.solver import barrier
from jaxunfold.solver.barrier import Barrier
from jaxunfold.solver.steps import LEAST_CURVATURE, bounded_step

# Most fits take under 20, and a barely regularised one a few hundred.
MOST_ITERATIONS = 500
# Of the Newton decrement: the minimum is then within 1e-5 standard deviations, before a last step.
TOLERANCE = 1e-10
# The data make valleys that are straight in f, and in ln f a fit would creep along them. After this many
# iterations its steps are therefore straight in f, and take at most this share of a bin.
PATIENCE = 3
DEEPEST_FALL = 0.95

# What is added to the diagonal of the Hessian's stand-in, relative to it, at each level of caution.
RIDGES = np.array([0, 1e-12, 1e-8, 1e-4, 1e-2, 1, 1e2, 1e5])
LARGEST_RIDGE_TO_CONVERGE = 1e-12
# A kept Hessian serves from this decrement down, for as long as each step shrinks the decrement this much.
KEEP_BELOW = 1.0
KEPT_SHRINKAGE = 1e-3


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


class _Kept(NamedTuple):
    """The last Hessian, the decrement that it gave, and whether it will do for the next step."""

    hessian: Array
    decrement: Array
    serves: Array


class _State(NamedTuple):
    """The best point so far, and the share `length` of `step` to try from it."""

    x: Array
    value: Array
    step: Array
    length: Array
    exact: Array
    caution: Array
    barrier: Barrier | None
    kept: _Kept | None
    status: Array
    iterations: Array


def minimize(
    objective: Objective,
    start: Float[Array, " parameter"],
    hint: Float[Array, " parameter"] | None = None,
    warm: Bool[Array, ""] | bool = False,
    tolerance: float = TOLERANCE,
    keep_hessian: bool = False,
) -> Minimum:
    """The nearest minimum, to a Newton decrement below `tolerance`. Not differentiable: see `implicit`.

    The search begins at `start + hint`, or as near to it as the objective is finite. A `warm` start is
    close enough for the exact Hessian. Each pass of the one loop evaluates one point, so that lanes of
    a `vmap` that backtrack do not hold up the others. With `keep_hessian`, the last steps share a Hessian.
    """
    domain = objective.domain
    lower, upper, longest, logarithms, walls = domain

    def iterate(state: _State) -> _State:
        move = state.length * state.step
        if logarithms.any():
            straight = logarithms & (state.iterations > PATIENCE)
            move = jnp.where(straight, jnp.log1p(jnp.maximum(move, -DEEPEST_FALL)), move)
        trial = jnp.clip(state.x + move, lower, upper)
        value, gradient, hessian = expansion = _expand(objective, trial, state)
        ceiling = state.value + 1e-10 * (10 + jnp.abs(state.value))
        moved = None
        if walls is not None and state.barrier is not None:
            ceiling -= state.barrier.rise(walls, state.x, trial)
            moved = state.barrier.moved(walls, state.x, state.step, trial)
            gradient += barrier.barrier_gradient(walls, trial, moved.weight)
            hessian = formed(hessian) + barrier.barrier_hessian(walls, trial, moved.forces)
        accepted = (value <= ceiling) & jnp.isfinite(value)

        ridge = jnp.where(state.exact, 0.0, jnp.take(RIDGES, state.caution, mode="clip"))
        hessian = damped(hessian, ridge * jnp.abs(hessian_diagonal(hessian)) + LEAST_CURVATURE)
        step = bounded_step(hessian, gradient, trial, domain, accepted)
        decrement = -gradient @ step
        usable = jnp.isfinite(decrement) & (decrement > -tolerance)
        step = jnp.where(usable, step, 0.0)
        length = 1 / jnp.maximum(jnp.max(jnp.abs(step) / longest), 1.0)
        converged = usable & (decrement < tolerance) & (ridge <= LARGEST_RIDGE_TO_CONVERGE)
        if walls is not None and moved is not None:
            room = barrier.reach(walls, trial, step)
            length = jnp.minimum(length, room)
            converged &= moved.weight <= barrier.LEAST_WEIGHT
            moved = moved.planned(walls, jnp.where(usable, decrement, 0.0), room)

        # Near a minimum the exact Hessian is tried first. A stand-in that fails gets a larger ridge.
        exact = usable & (state.exact | (decrement < 1))
        caution = jnp.where(state.exact, state.caution, jnp.maximum(state.caution + 1 - 2 * usable, 0))
        status = jnp.where(caution >= len(RIDGES), Status.STALLED, _RUNNING)
        status = jnp.where(converged, Status.CONVERGED, status)
        kept = state.kept
        if kept is not None:
            near = decrement < jnp.where(kept.serves, KEPT_SHRINKAGE * kept.decrement, KEEP_BELOW)
            kept = _Kept(formed(expansion.hessian), decrement, accepted & usable & state.exact & near)
        forward = _State(trial, value, step, length, exact, caution, moved, None, status, state.iterations + 1)

        # A step that fails even when short came from a poor Hessian: stay, and take a more cautious one.
        hopeless = state.length < 1e-6
        stuck = jnp.where(jnp.isfinite(state.value), Status.STALLED, Status.NOT_FINITE)
        back = state._replace(
            length=jnp.where(hopeless, 0.0, 0.3 * state.length),
            exact=state.exact & ~hopeless,
            kept=None,
            caution=jnp.where(hopeless, jnp.minimum(state.caution + 3, len(RIDGES) - 1), state.caution),
            status=jnp.where(state.length == 0, stuck, _RUNNING),
            iterations=state.iterations + 1,
        )
        return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), forward, back)._replace(kept=kept)

    hint = jnp.zeros_like(start) if hint is None else hint
    first = _State(
        start,
        jnp.asarray(jnp.inf, float),
        hint,
        jnp.ones(()) if walls is None else barrier.reach(walls, start, 2 * hint),
        jnp.asarray(warm, bool),
        jnp.asarray(0, int),
        None if walls is None else Barrier.at(walls, start),
        _Kept(jnp.zeros((len(start),) * 2), jnp.zeros(()), jnp.asarray(False)) if keep_hessian else None,
        jnp.asarray(_RUNNING, int),
        jnp.asarray(0, int),
    )
    last = lax.while_loop(lambda s: (s.status == _RUNNING) & (s.iterations < MOST_ITERATIONS), iterate, first)
    # The step that proved convergence squares the remaining error.
    polish = jnp.where(last.status == Status.CONVERGED, last.length, 0.0)
    status = jnp.where(last.status == _RUNNING, Status.OUT_OF_ITERATIONS, last.status)
    return Minimum(jnp.clip(last.x + polish * last.step, lower, upper), status, last.iterations)


def _expand(objective: Objective, trial: Array, state: _State) -> Expansion:
    if (kept := state.kept) is None:
        return objective.expand(trial, state.exact)
    # Jitted so that it is traced once; the compiler drops the Hessian from the branch that ignores it.
    expand = jax.jit(lambda: objective.expand(trial, state.exact))

    def anew() -> Expansion:
        value, gradient, hessian = expand()
        return Expansion(value, gradient, jnp.where(kept.serves, kept.hessian, formed(hessian)))

    needed = _in_any_lane(~kept.serves & (state.status == _RUNNING))
    return lax.cond(needed, anew, lambda: expand()._replace(hessian=kept.hessian))


@custom_vmap
def _in_any_lane(flag: Array) -> Array:
    """One answer for all lanes of a `vmap`, so that a branch on it stays a branch."""
    return flag


@_in_any_lane.def_vmap
def _over_lanes(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _in_any_lane(flags.any()), False
