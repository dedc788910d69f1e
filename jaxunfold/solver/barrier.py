"""A vanishing logarithmic barrier that keeps a spline positive."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxunfold._core import Array, Inequalities, Scalar

# The least moves no minimum that an inequality does not hold; the most stays below the data's own scale of 1.
LEAST_WEIGHT = 1e-9
MOST_WEIGHT = 1e-1
# A step may use this much of the way to an inequality.
REACH = 0.995


def barrier_gradient(inequalities: Inequalities, x: Array, weight: Scalar = LEAST_WEIGHT) -> Array:
    return -(weight / inequalities.clearance(x)) @ inequalities.matrix


def barrier_hessian(inequalities: Inequalities, x: Array, forces: Array | None = None) -> Array:
    clearance = inequalities.clearance(x)
    forces = LEAST_WEIGHT / clearance if forces is None else forces
    return inequalities.matrix.T * (forces / clearance) @ inequalities.matrix


def touches(inequalities: Inequalities, x: Array) -> Array:
    """Whether an inequality holds the spectrum."""
    clearance = inequalities.clearance(x)
    return clearance.min() < 1e-7 * clearance.max()


def reach(inequalities: Inequalities, x: Array, step: Array) -> Array:
    """The share of a step that stays clear of the inequalities."""
    approach = jnp.max(-(inequalities.matrix @ step) / inequalities.clearance(x))
    return REACH / jnp.maximum(approach, REACH)


class Barrier(NamedTuple):
    """The state of a primal-dual interior point method.

    The barrier stays at its least weight until an inequality blocks a step. It then rises, and is lowered again
    as the fit settles. `weight` is that of the step being tried, `next_weight` that of the one after it.
    """

    weight: Array
    next_weight: Array
    forces: Array

    @classmethod
    def at(cls, inequalities: Inequalities, x: Array) -> "Barrier":
        least = jnp.asarray(LEAST_WEIGHT)
        return cls(least, least, least / inequalities.clearance(x))

    def rise(self, inequalities: Inequalities, x: Array, trial: Array) -> Array:
        """How much higher the barrier is at `trial` than at x."""
        return -self.weight * jnp.log(inequalities.clearance(trial) / inequalities.clearance(x)).sum()

    def moved(self, inequalities: Inequalities, x: Array, step: Array, trial: Array) -> "Barrier":
        """With the forces that the Newton step predicts."""
        predicted = (self.weight - self.forces * (inequalities.matrix @ step)) / inequalities.clearance(x)
        central = self.weight / inequalities.clearance(trial)
        return Barrier(self.next_weight, self.next_weight, jnp.clip(predicted, central / 30, central * 1e8))

    def planned(self, inequalities: Inequalities, decrement: Array, room: Array) -> "Barrier":
        """With the weight for the step after one that has this decrement and this share of room."""
        count = len(inequalities.offset)
        raised = jnp.clip(0.1 * decrement / count, self.weight, MOST_WEIGHT)
        lowered = jnp.where(decrement < 10 * count * self.weight, self.weight / 30, self.weight)
        return self._replace(next_weight=jnp.where(room < 1, raised, jnp.maximum(lowered, LEAST_WEIGHT)))
