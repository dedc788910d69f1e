"""The posterior with the regularisation's strength as one more parameter."""

from __future__ import annotations

from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri

from jaxunfold._core import Array, Pytree, compiled
from jaxunfold.methods.sample.density import LogDensity


class Hierarchical(Pytree):
    """A log density whose last coordinate sets the strength, with a prior flat in its logarithm.

    The posterior narrows as the penalty grows, which makes a funnel that samplers cannot enter. The other
    coordinates are therefore scaled, at each strength, by the normal approximation there. Along each of
    `axes`, the penalty has the share `stiffness` of the curvature and the gradient `push`.
    """

    density: LogDensity
    log_range: Array
    axes: Array
    stiffness: Array
    push: Array

    # With the strength as a parameter any inequalities are curved, and a chain turns back from them.
    linear_inequalities: ClassVar[None] = None

    @staticmethod
    @compiled
    def of(density: LogDensity, strengths: Array) -> Hierarchical:
        model = density.problem.model
        size = model.spectrum.size
        x, slope = jax.jvp(density.params, (density.start,), (jnp.ones_like(density.start),))
        root = jnp.linalg.cholesky(density.covariance)
        rows = (slope[:, None] * root)[:size]
        stiffness, turn = jnp.linalg.eigh(rows.T @ model.spectrum.penalty_hessian(x[:size], model.penalizer) @ rows)
        axes = root @ turn
        push = slope * jax.grad(model.penalty)(x)
        return Hierarchical(density, jnp.log(strengths), axes, jnp.clip(stiffness, 0.0, 1.0), push @ axes)

    @property
    def has_inequalities(self) -> bool:
        return self.density.has_inequalities

    @property
    def start(self) -> Array:
        share = (self._log_reference - self.log_range[0]) / (self.log_range[1] - self.log_range[0])
        return jnp.append(jnp.zeros(len(self.axes)), ndtri(jnp.clip(share, 0.02, 0.98)))

    @property
    def covariance(self) -> Array:
        return np.diag(np.append(np.ones(len(self.axes)), 0.05))

    @property
    def _log_reference(self) -> Array:
        regularizer = self.density.problem.model.penalizer
        return jnp.log(regularizer.multiplier) / regularizer.power

    def log_strength(self, y: Array) -> Array:
        return self.log_range[0] + (self.log_range[1] - self.log_range[0]) * ndtr(y[-1])

    def _inner(self, y: Array) -> tuple[Array, Array, Array]:
        """The density's own coordinates, the log of the factor on its penalty, and the log Jacobian."""
        log_factor = self.density.problem.model.penalizer.power * (self.log_strength(y) - self._log_reference)
        precision = 1 + jnp.expm1(log_factor) * self.stiffness
        shift = y[:-1] / jnp.sqrt(precision) - jnp.expm1(log_factor) * self.push / precision
        return (self.density.start + self.axes @ shift, log_factor, -(jnp.log(precision).sum() + y[-1] ** 2) / 2)

    def __call__(self, y: Array) -> Array:
        model = self.density.problem.model
        inner, log_factor, log_jacobian = self._inner(y)
        rest, penalty = self.density.parts(inner)
        normalisation = model.spectrum.penalty_rank(model.penalizer) * log_factor / 2
        return rest - jnp.exp(log_factor) * penalty + normalisation + log_jacobian

    def values(self, y: Array) -> Array:
        return self.density.values(self._inner(y)[0])

    def nuisances(self, y: Array) -> Array:
        """The model's nuisances, then the strength."""
        return jnp.append(self.density.nuisances(self._inner(y)[0]), jnp.exp(self.log_strength(y)))


# What a chain samples.
Density: TypeAlias = LogDensity | Hierarchical
