"""The ways in which nuisance parameters change the expected counts."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jaxunfold._core.arrays import Array
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Sparse
from jaxunfold.model.systematics.weights import keep_positive, polynomial_weights


class Effect(Pytree):
    """Acts through the vector `xi` of its own parameters. Each method's default is no effect."""

    def signal_weights(self, xi: Array) -> Array:
        return jnp.ones(())

    def background_weights(self, xi: Array) -> Array:
        return jnp.ones(())

    def mixture(self, xi: Array) -> list[tuple[Array, Array | Sparse]]:
        """Pairs (share, matrix): the response moves by that share of the way to that matrix."""
        return []


class Polynomial(Effect):
    """Weights on the signal that are polynomials in the distance from `nominal`."""

    coefficients: Array
    nominal: Array
    offset: Array

    def signal_weights(self, xi: Array) -> Array:
        return polynomial_weights(xi - self.nominal, self.coefficients, self.offset)


class WeightFunction(Effect):
    """Weights on the signal from a user's function."""

    function: Callable = eqx.field(static=True)
    arguments: tuple[Any, ...]
    scalar: bool = eqx.field(static=True)

    def unclipped(self, xi: Array) -> Array:
        return jnp.asarray(self.function(xi[0] if self.scalar else xi, *self.arguments), float)

    def signal_weights(self, xi: Array) -> Array:
        return keep_positive(self.unclipped(xi))


class BackgroundScale(Effect):
    uncertainty: Array

    def background_weights(self, xi: Array) -> Array:
        return keep_positive(1 + self.uncertainty * xi[0])


class Morph(Effect):
    """The line through the response and `up` at xi = 1, or the parabola that also meets `down` at -1."""

    up: Array | Sparse
    down: Array | Sparse | None

    def mixture(self, xi: Array) -> list[tuple[Array, Array | Sparse]]:
        x = xi[0]
        if self.down is None:
            return [(x, self.up)]
        return [(x * (x + 1) / 2, self.up), (x * (x - 1) / 2, self.down)]
