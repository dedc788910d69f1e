"""A leapfrog integrator that bounces off a spline's walls."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxunfold._core.arrays import Array
from jaxunfold._core.objective import Walls

if TYPE_CHECKING:
    from blackjax.mcmc.integrators import IntegratorState

MOST_BOUNCES = 100


def bouncing_leapfrog(walls: Walls) -> Callable:
    """An integrator for blackjax's kernels, with a unit mass. Reflections keep energy and volume."""

    def glide(state: tuple) -> tuple:
        position, momentum, time, bounces = state
        approach = -(walls.matrix @ momentum) * jnp.sign(time)
        until = jnp.where(approach > 0, jnp.maximum(walls.clearance(position), 0.0) / approach, jnp.inf)
        normal = walls.matrix[until.argmin()]
        hits = until.min() < jnp.abs(time)
        flown = jnp.where(hits, jnp.sign(time) * until.min(), time)
        reflected = momentum - 2 * (normal @ momentum) / (normal @ normal) * normal
        return position + flown * momentum, jnp.where(hits, reflected, momentum), time - flown, bounces + 1

    def integrator(log_density: Callable, kinetic_energy: Callable) -> Callable:
        def step(state: IntegratorState, size: Array) -> IntegratorState:
            start = (state.position, state.momentum + size / 2 * state.logdensity_grad, size, 0)
            position, momentum, left, _ = lax.while_loop(lambda s: (s[2] != 0) & (s[3] < MOST_BOUNCES), glide, start)
            height, gradient = jax.value_and_grad(log_density)(position)
            return type(state)(
                position, momentum + size / 2 * gradient, jnp.where(left == 0, height, -jnp.inf), gradient
            )

        return step

    return integrator
