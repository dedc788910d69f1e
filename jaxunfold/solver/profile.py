"""How far a quantity can move before the objective, minimised over all else, has risen by a given amount."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxunfold._core import Array, Bool, Domain, Expansion, Float, InputError, Objective, Scalar, formed, ratio
from jaxunfold.solver.newton import Status, minimize

# The tether's slack, in standard deviations of the quantity: stiff enough to reach its target, and no more.
SLACK = 0.03
# The most that it may be, in standard deviations with all else fixed.
STEEPEST_SLACK = 0.3
# Enough to quadruple the distance over 18 decades, and then to bisect it.
MOST_STEPS = 60


class Tethered(Objective):
    """An objective with one quantity tied to a target. However it yields, its minimum lies on the profile."""

    objective: Objective
    quantity: Callable[[Array], Array] = eqx.field(static=True)
    is_linear: bool = eqx.field(static=True)
    target: Array
    slack: Array

    @property
    def domain(self) -> Domain:
        return self.objective.domain

    def expand(self, x: Float[Array, " parameter"], exact: Bool[Array, ...] | bool) -> Expansion:
        value, gradient, hessian = self.objective.expand(x, exact)
        quantity, direction = jax.value_and_grad(self.quantity)(x)
        force = (quantity - self.target) / self.slack**2
        hessian = formed(hessian) + jnp.outer(direction, direction) / self.slack**2
        if not self.is_linear:
            hessian += jnp.where(exact, force, 0.0) * jax.hessian(self.quantity)(x)
        return Expansion(value + force * (quantity - self.target) / 2, gradient + force * direction, hessian)


class Limit(NamedTuple):
    """The parameters at the limit. It is `endless` if the objective never rises so far."""

    x: Float[Array, " parameter"]
    endless: Bool[Array, ""]
    failed: Bool[Array, ""]


class _Search(NamedTuple):
    """The last minimum x, the distance of its target, the profile's slope, and the next distance with its bracket."""

    x: Array
    reached: Array
    slope: Array
    distance: Array
    inside: Array
    outside: Array
    done: Array
    failed: Array
    steps: Array


def limit(
    objective: Objective,
    best: Float[Array, " parameter"],
    quantity: Callable[[Array], Array],
    is_linear: bool,
    sigma: Float[Array, ""],
    side: Scalar,
    rise: Scalar,
) -> Limit:
    """The point below (`side` -1) or above (+1) the `best` one where the profile has risen by `rise`.

    `sigma` is roughly the quantity's error. A bound that comes first is the limit. The point has the first
    derivatives that give any function of the quantity its own; `quantity` itself must carry none.
    """
    traced = objective
    objective, best, sigma = lax.stop_gradient((objective, best, sigma))
    lowest, _, hessian = objective.expand(best, False)
    centre, direction = jax.value_and_grad(quantity)(best)
    # Where another parameter meets its bound, a flat profile can turn as steep as with all else fixed.
    steepest = jnp.sqrt(direction @ formed(hessian) @ direction) / (direction @ direction)
    slack = jnp.fmin(SLACK * sigma, STEEPEST_SLACK / steepest)
    goal = jnp.sqrt(2 * rise)

    def refine(search: _Search) -> _Search:
        tethered = Tethered(objective, quantity, is_linear, centre + side * search.distance, slack)
        (x, status, _), _ = minimize(tethered, search.x, goal=1e-14)
        pull = side * (tethered.target - quantity(x))
        height = jnp.sqrt(2 * jnp.maximum(objective.expand(x, False).value - lowest, 0.0))
        good = status == Status.CONVERGED
        short = good & (height < goal)
        inside = jnp.where(short, search.distance, search.inside)
        outside = jnp.where(short, search.outside, search.distance)
        guess = search.distance + (goal - height) * height * tethered.slack**2 / pull
        distance = jnp.where((guess > inside) & (guess < outside), guess, (inside + outside) / 2)
        moved = jnp.abs(quantity(x) - quantity(search.x))
        at_bound = short & (moved < 0.01 * jnp.abs(search.distance - search.reached))
        return _Search(
            x=jnp.where(good, x, search.x),
            reached=jnp.where(good, search.distance, search.reached),
            slope=jnp.where(at_bound, 0.0, side * pull / slack**2),
            distance=jnp.minimum(distance, 4 * search.distance),
            inside=inside,
            outside=outside,
            done=(good & (jnp.abs(height - goal) < 1e-5)) | at_bound,
            failed=~good,
            steps=search.steps + 1,
        )

    no = jnp.asarray(False)
    zero = jnp.zeros(())
    first = _Search(best, zero, zero, goal * sigma, zero, zero + jnp.inf, no, no, jnp.asarray(0, int))
    last = lax.while_loop(lambda search: ~search.done & (search.steps < MOST_STEPS), refine, first)
    # By the envelope theorem the rise changes as it does at fixed parameters, and the limit moves to undo that.
    x = _held(False, traced, last.x)
    risen = traced.expand(x, False).value - traced.expand(best, False).value
    direction = jax.grad(quantity)(last.x)
    x += ratio(lax.stop_gradient(risen) - risen, last.slope * direction @ direction) * direction
    return Limit(x, ~last.done & ~last.failed & jnp.isinf(last.outside), ~last.done & last.failed)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _held(differentiated: bool, objective: Objective, x: Array) -> Array:
    """x, for a first derivative by the objective. A second one would need to know how x moves."""
    return x


@_held.defjvp
def _held_jvp(
    differentiated: bool, primals: tuple[Objective, Array], tangents: tuple[Objective, Array]
) -> tuple[Array, Array]:
    if differentiated:
        raise InputError("a limit from the profile likelihood has only first derivatives")
    return _held(True, *primals), tangents[1]
