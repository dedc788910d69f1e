"""Parametric densities for `ShapedSplines`. Any JAX function `shape(x, params)` will also do."""

import jax.numpy as jnp

from jaxunfold._core.arrays import Array, ArrayLike, as_floats
from jaxunfold._core.pytree import Pytree


class Exponential(Pytree):
    """N exp(-slope (x - pivot)), with the parameters (N, slope)."""

    pivot: Array

    def __init__(self, pivot: ArrayLike = 0.0):
        self.pivot = as_floats("pivot", pivot, ())

    def __call__(self, x: Array, params: Array) -> Array:
        norm, slope = params
        return norm * jnp.exp(-slope * (x - self.pivot))


class PowerLaw(Pytree):
    """N (x / pivot)^-index, with the parameters (N, index)."""

    pivot: Array

    def __init__(self, pivot: ArrayLike = 1.0):
        self.pivot = as_floats("pivot", pivot, (), positive=True)

    def __call__(self, x: Array, params: Array) -> Array:
        norm, index = params
        return norm * jnp.exp(-index * jnp.log(x / self.pivot))


class LogParabola(Pytree):
    """N (x / pivot)^(-a - b log10(x / pivot)), with the parameters (N, a, b)."""

    pivot: Array

    def __init__(self, pivot: ArrayLike = 1.0):
        self.pivot = as_floats("pivot", pivot, (), positive=True)

    def __call__(self, x: Array, params: Array) -> Array:
        norm, a, b = params
        logarithm = jnp.log(x / self.pivot)
        return norm * jnp.exp(-(a + b * logarithm / jnp.log(10.0)) * logarithm)
