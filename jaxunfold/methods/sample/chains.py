"""Running blackjax's NUTS or HMC in whitened coordinates, in compiled chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import Array, Inequalities, Progress, compiled, symmetric_power
from jaxunfold.methods.sample.hierarchical import Density
from jaxunfold.solver.batching import map_batched

if TYPE_CHECKING:
    from blackjax.mcmc.hmc import HMCState
    from blackjax.mcmc.integrators import IntegratorState

# The density, the centre and scale of its coordinates, the step size, the target acceptance, and the number of steps.
_Shared: TypeAlias = tuple[Density, Array, Array, float, float, int]

# Steps in one compiled call, between which the bar moves and a divergence is noticed.
CHUNK = 500
# Warm-up goes on in windows. The metric starts from the fit's Hessian, so the first is often the last.
FIRST_WINDOW = 60
WINDOW = 150
MOST_WINDOWS = 8
# Stan's default.
TARGET_ACCEPTANCE = 0.8
# A metric is good enough when the draws would rescale no direction by more than this factor.
SETTLED = 1.35
# Three such steps take a unit normal just past its U-turn, which NUTS then cannot miss.
LONGEST_STEP = 1.3
# As many as NUTS takes at most.
MOST_HMC_STEPS = 1000
# Their widths span three decades, a factor of 1.26 apart.
START_CANDIDATES = 32
MOST_BOUNCES = 100


class Stretch(NamedTuple):
    """Steps of all chains, as [chain, step, ...]. `position` and `gradient` are in the whitened coordinates."""

    position: Array
    gradient: Array
    values: Array
    nuisances: Array
    diverged: Array


class Chains:
    """Chains at `position` p, where the density's own coordinates are `centre + p @ scale`."""

    def __init__(self, density: Density, method: str, count: int, seed: int, progress: Progress):
        self.density = density
        self.method = method
        self.progress = progress
        self.random = np.random.default_rng(seed)
        self.centre = np.asarray(density.start)
        self.scale = np.linalg.cholesky(density.covariance).T
        self.step_size = min(len(self.centre) ** -0.25 * (1.4 if density.has_inequalities else 2.8), LONGEST_STEP)
        self.position = self._scattered(count)

    def _scattered(self, count: int) -> np.ndarray:
        """For each chain, the widest of some shrinking random starts at which the density is reasonable."""
        size = len(self.centre)
        widths = np.append(np.geomspace(1, 1e-3, START_CANDIDATES - 1), 0)
        candidates = self.random.standard_normal((count, START_CANDIDATES, size)) * widths[:, None]
        heights = np.asarray(_heights(self.density, self.centre + candidates @ self.scale))
        return candidates[np.arange(count), np.argmax(heights >= heights[:, -1:] - 10 - 2 * size, axis=1)]

    def advance(self, steps: int, target: float = 0.0, give_up: bool = False) -> Stretch:
        """Take steps. With a `target` acceptance, tune their size; with `give_up`, stop at a divergence."""
        parts = []
        count = len(self.position)
        lanes = 1 if jax.default_backend() == "cpu" else count
        for done in range(0, steps, CHUNK):
            now = min(CHUNK, steps - done)
            shared = (self.density, self.centre, self.scale, float(self.step_size), float(target), now)
            rows = (self.position, self.random.integers(2**62, size=count))
            stretch, tuned = map_batched(_chunk(self.method), shared, rows, lanes=lanes)
            parts.append(jax.tree.map(lambda leaf, now=now: leaf[:, :now], stretch))
            self.position = parts[-1].position[:, -1]
            self.step_size = min(np.exp(np.log(tuned).mean()), LONGEST_STEP)
            self.progress.at(0 if target else done + now)
            if give_up and parts[-1].diverged.any():
                break
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *parts)

    def warm_up(self, least: int) -> int:
        """Tune the step size and, until it fits, the metric. Returns the number of steps taken."""
        taken = 0
        steps = FIRST_WINDOW
        while True:
            rescaling = _rescaling(self.advance(steps, TARGET_ACCEPTANCE))
            taken += steps
            steps = WINDOW
            settled = np.abs(np.log(np.linalg.eigvalsh(rescaling))).max() < np.log(SETTLED)
            if taken >= least and (settled or taken > MOST_WINDOWS * WINDOW):
                return taken
            self.position = np.linalg.solve(rescaling, self.position.T).T
            self.scale = rescaling @ self.scale


def _rescaling(stretch: Stretch) -> np.ndarray:
    """The symmetric map after which positions and gradients have the same covariance.

    For a normal density that is exact with few draws, since their noise is common to both.
    """
    size = stretch.position.shape[-1]

    def spread(x: Array) -> Array:
        x = x[:, x.shape[1] // 5 :].reshape(-1, size)
        x = x - x.mean(axis=0)
        return (x.T @ x + 5 * np.eye(size)) / (len(x) + 5)

    power = functools.partial(symmetric_power, least=1e-12)

    root, inverse_root = (power(spread(stretch.gradient), exponent) for exponent in (0.5, -0.5))
    return np.asarray(power(inverse_root @ power(root @ spread(stretch.position) @ root, 0.5) @ inverse_root, 0.5))


@compiled
def _heights(density: Density, points: Array) -> Array:
    return jax.vmap(jax.vmap(density))(points)


@functools.cache
def _chunk(method: str) -> Callable:
    import blackjax
    from blackjax.adaptation.step_size import dual_averaging_adaptation

    def transition(key: Array, state: HMCState, height: Callable, step_size: Array, integrator: Callable) -> tuple:
        metric = jnp.ones_like(state.position)
        if method == "nuts":
            state, info = blackjax.nuts.build_kernel(integrator)(key, state, height, step_size, metric)
            ends = [info.trajectory_leftmost_state, info.trajectory_rightmost_state]
        else:
            # About half an oscillation of a unit normal, varied so that no chain falls into step with one.
            key, jitter = jax.random.split(key)
            duration = jax.random.uniform(jitter, minval=1.0, maxval=3.0)
            steps = jnp.minimum(jnp.ceil(duration / step_size), MOST_HMC_STEPS).astype(int)
            state, info = blackjax.hmc.build_kernel(integrator)(
                key, state, height, jnp.minimum(step_size, duration / steps), metric, steps
            )
            ends = [info.proposal]
        # To run into a spline's inequality is an ordinary rejection.
        at_wall = jnp.stack([end.logdensity == -jnp.inf for end in ends]).any()
        return state, info.acceptance_rate, (info.is_divergent, at_wall)

    def chunk(shared: _Shared, row: tuple[Array, Array]) -> tuple[Stretch, Array]:
        density, centre, scale, step_size, target, steps = shared
        position, seed = row
        begin, tune, tuned = dual_averaging_adaptation(target, gamma=0.2)
        keys = jax.random.split(jax.random.key(seed), CHUNK)
        inequalities = density.linear_inequalities
        # Two gradients a step, but steps twice as long: that halves the cost of building the tree.
        integrator = blackjax.mcmc.integrators.mclachlan
        if inequalities is not None:
            integrator = _bouncing_leapfrog(Inequalities(inequalities.matrix @ scale.T, inequalities.clearance(centre)))

        def height(p: Array) -> Array:
            return density(centre + p @ scale)

        def step(k: Array, carry: tuple) -> tuple:
            state, tuning, records = carry
            size = jnp.minimum(jnp.where(target > 0, jnp.exp(tuning.log_step_size), step_size), LONGEST_STEP)
            state, acceptance, (diverged, at_wall) = transition(keys[k], state, height, size, integrator)
            record = (state.position, state.logdensity_grad, diverged & ~(at_wall & density.has_inequalities))
            records = jax.tree.map(lambda column, entry: column.at[k].set(entry), records, record)
            return state, tune(tuning, acceptance), records

        # Whitening makes the first step size a good guess, so the tuning is drawn to it, not past it.
        tuning = begin(step_size)._replace(mu=jnp.log(step_size))
        empty = jnp.zeros((CHUNK, len(position)))
        first = (blackjax.hmc.init(position, height), tuning, (empty, empty, jnp.zeros(CHUNK, bool)))
        _, tuning, (positions, gradients, diverged) = lax.fori_loop(0, steps, step, first)
        points = centre + positions @ scale
        values = jax.vmap(density.values)(points)
        stretch = Stretch(positions, gradients, values, jax.vmap(density.nuisances)(points), diverged)
        return stretch, jnp.where(target > 0, tuned(tuning), step_size)

    return chunk


def _bouncing_leapfrog(inequalities: Inequalities) -> Callable:
    """An integrator for blackjax, with a unit mass, that reflects at inequalities, which keeps energy and volume."""

    def glide(state: tuple) -> tuple:
        position, momentum, time, bounces = state
        approach = -(inequalities.matrix @ momentum) * jnp.sign(time)
        until = jnp.where(approach > 0, jnp.maximum(inequalities.clearance(position), 0.0) / approach, jnp.inf)
        normal = inequalities.matrix[until.argmin()]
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
