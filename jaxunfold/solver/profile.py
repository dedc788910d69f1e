"""Profile-likelihood limits on a bin or a nuisance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core.arrays import Array
from jaxunfold.model.model import Model
from jaxunfold.model.problem import Expansion, Problem
from jaxunfold.model.spectra.base import Bins, Walls
from jaxunfold.model.trial import Trial, lanes_of
from jaxunfold.solver.batching import map_batched
from jaxunfold.solver.newton import Status, minimize

# The tether's slack, in standard deviations of the quantity.
SLACK = 0.03
MOST_STEPS = 60


def _quantities(model: Model, x: Array) -> Array:
    """Per true bin and nuisance, something that grows with it and is as linear in x as can be had."""
    return x if isinstance(model.spectrum, Bins) else jnp.append(model.values(x), x[model.spectrum.size :])


class Tethered(NamedTuple):
    """A problem with one quantity tied to a target. However it yields, its minimum lies on the profile."""

    problem: Problem
    which: Array
    target: Array
    slack: Array

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.problem.bounds

    @property
    def walls(self) -> Walls | None:
        return self.problem.walls

    @property
    def logarithms(self) -> np.ndarray:
        return self.problem.logarithms

    @property
    def longest_step(self) -> np.ndarray:
        return self.problem.longest_step

    def quantity(self, x: Array) -> Array:
        return _quantities(self.problem.model, x)[self.which]

    def expand(self, x: Array, exact: Array) -> Expansion:
        value, gradient, hessian = self.problem.expand(x, exact)
        quantity, direction = jax.value_and_grad(self.quantity)(x)
        force = (quantity - self.target) / self.slack**2
        hessian += jnp.outer(direction, direction) / self.slack**2
        if not isinstance(self.problem.model.spectrum, Bins):
            hessian += jnp.where(exact, force, 0.0) * jax.hessian(self.quantity)(x)
        return Expansion(value + force * (quantity - self.target) / 2, gradient + force * direction, hessian)


class _Search(NamedTuple):
    """The last minimum x, the distance of its target, and the next distance with its bracket."""

    x: Array
    reached: Array
    distance: Array
    inside: Array
    outside: Array
    done: Array
    failed: Array
    steps: Array


def limit(problem: Problem, best: Array, covariance: Array, which: Array, side: Array, rise: Array) -> Array:
    """Where, below (`side` -1) or above (+1) its best value, the profiled objective has risen by `rise`.

    `which` counts the true bins, then the nuisances. A bound that comes first is the limit; no limit
    at all is infinite, and a search that fails gives NaN.
    """
    model, lowest, goal = problem.model, problem.value(best), jnp.sqrt(2 * rise)
    centre, direction = jax.value_and_grad(lambda x: _quantities(model, x)[which])(best)
    sigma = jnp.sqrt(direction @ covariance @ direction)
    sigma = jnp.where(sigma > 0, jnp.minimum(sigma, 1.0 if problem.logarithmic else jnp.inf), 1.0)

    def refine(search: _Search) -> _Search:
        tethered = Tethered(problem, which, centre + side * search.distance, SLACK * sigma)
        x, status, _ = minimize(tethered, search.x, tolerance=1e-8)
        pull = side * (tethered.target - tethered.quantity(x))
        height = jnp.sqrt(2 * jnp.maximum(problem.value(x) - lowest, 0.0))
        good = status == Status.CONVERGED
        short = good & (height < goal)
        inside = jnp.where(short, search.distance, search.inside)
        outside = jnp.where(short, search.outside, search.distance)
        guess = search.distance + (goal - height) * height * tethered.slack**2 / pull
        distance = jnp.where((guess > inside) & (guess < outside), guess, (inside + outside) / 2)
        moved = jnp.abs(tethered.quantity(x) - tethered.quantity(search.x))
        at_bound = short & (moved < 0.01 * jnp.abs(search.distance - search.reached))
        done = (good & (jnp.abs(height - goal) < 1e-5)) | at_bound
        distance = jnp.minimum(distance, 4 * search.distance)
        x, reached = jnp.where(good, x, search.x), jnp.where(good, search.distance, search.reached)
        return _Search(x, reached, distance, inside, outside, done, ~good, search.steps + 1)

    no = jnp.asarray(False)
    first = _Search(
        best,
        jnp.zeros(()),
        goal * sigma,
        jnp.zeros(()),
        jnp.asarray(jnp.inf, float),
        no,
        no,
        jnp.asarray(0, int),
    )
    last = lax.while_loop(lambda s: ~s.done & (s.steps < MOST_STEPS), refine, first)
    found = jnp.append(model.values(last.x), model.nuisances(last.x))[which]
    unfinished = jnp.where(last.failed, jnp.nan, jnp.where(jnp.isinf(last.outside), side * jnp.inf, found))
    return jnp.where(last.done, found, unfinished)


def limits(
    model: Model,
    trial: Trial,
    best: Array,
    covariance: Array,
    toys: Array | None,
    which: Array,
    sides: Array,
    rise: float,
) -> Array:
    """`limit` for each entry of `which` and `sides` and, for a stack of fits, of `toys`."""
    shared = (model.bare(), trial, best, covariance, rise)
    # A fixed number of lanes, so that another number of bins near zero compiles nothing new.
    lanes = lanes_of(model) if toys is not None else 1
    return map_batched(_one_limit, shared, (toys, which, sides), lanes=lanes, progress="limits")


def _one_limit(shared: tuple, row: tuple) -> Array:
    (model, trial, best, covariance, rise), (toy, which, side) = lax.stop_gradient(shared), row
    if toy is not None:
        best, covariance = best[toy], covariance[toy]
    return limit(trial.pick(toy).problem(model), best, covariance, which, side, rise)
