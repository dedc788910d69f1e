"""Random numbers for toys. `jax.random.poisson` works in float32, and loses the variance at large means."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import Array, ArrayLike, Float
from jaxunfold.solver.batching import lanes_for, map_batched

# Below this mean a count is found by inversion, and passes MOST_INVERTED once in 1e19 times.
LEAST_REJECTED = 10.0
MOST_INVERTED = 50
# From this mean on, the terms of a log probability would cancel, and Stirling's series takes their place.
LEAST_STIRLING = 1e5


def generator(seed: int) -> np.random.Generator:
    """`default_rng(seed)`. On a CPU nothing that must be compiled draws faster."""
    return (np.random.Generator if jax.default_backend() == "cpu" else OnDevice)(np.random.PCG64(seed))


class OnDevice(np.random.Generator):
    """Draws rows of Poisson counts on the device. Each has its own key, so that batches may be of any size."""

    def poisson(self, lam: ArrayLike = 1.0, size: int | tuple[int, ...] | None = None) -> Array:  # type: ignore[override]
        means = np.asarray(lam, float)
        valid = ((means >= 0) & (means < 2.0**63)).all()
        if not (valid and isinstance(size, tuple) and len(size) == 2 and means.shape in (size, size[1:])):
            return super().poisson(means, size)
        shared, own = (None, means) if means.ndim > 1 else (means, None)
        rows = self.integers(2**63, size=size[0]), own
        return map_batched(_poisson, shared, rows, lanes=lanes_for(MOST_INVERTED * size[1]))


def _poisson(shared: Array | None, row: tuple[Array, Array | None]) -> Float[Array, " reco"]:
    """Hörmann's transformed rejection, Insurance Math. Econom. 12 (1993) 39."""
    means = jnp.asarray(row[1] if shared is None else shared)
    mean = jnp.maximum(means, LEAST_REJECTED)
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = 0.02483 * b - 0.059

    def attempt(state: tuple[Array, jax.Array]) -> tuple[Array, jax.Array]:
        key, own = jax.random.split(state[0])
        u, v = jax.random.uniform(own, (2, len(mean)))
        edge = jnp.minimum(u, 1 - u)
        k = jnp.floor((2 * a / edge + b) * (u - 0.5) + mean + 0.43)
        stirling = k - mean - k * jnp.log1p((k - mean) / mean) - jnp.log(2 * np.pi * k) / 2 - 1 / (12 * k)
        log_chance = jnp.where(mean < LEAST_STIRLING, k * jnp.log(mean) - mean - lax.lgamma(k + 1), stirling)
        accepted = jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)) <= log_chance
        return key, jnp.where((state[1] < 0) & accepted, k, state[1])

    key, own = jax.random.split(jax.random.key(row[0]))
    k = np.arange(MOST_INVERTED)
    chances = jnp.exp(jax.scipy.stats.poisson.logpmf(k, means[:, None]))
    inverted = (chances.cumsum(axis=1) < jax.random.uniform(own, (len(mean), 1))).sum(axis=1)
    start = key, jnp.where(means >= LEAST_REJECTED, -1.0, inverted)
    return lax.while_loop(lambda state: state[1].min() < 0, attempt, start)[1]
