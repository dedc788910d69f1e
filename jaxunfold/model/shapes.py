"""Parametric densities for `ShapedSplines`. Any JAX function `shape(x, params)` will also do."""

from __future__ import annotations

import abc
from typing import ClassVar

import jax.numpy as jnp

from jaxunfold._core import Array, ArrayLike, Float, Pytree, as_floats


class Shape(Pytree):
    """A density with named parameters. A new one needs `names` and `__call__`."""

    names: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        """The density at x, for parameters in the order of `names`."""


class Exponential(Shape):
    """norm exp(-slope (x - pivot))."""

    pivot: Float[Array, ""]

    names: ClassVar[tuple[str, ...]] = ("norm", "slope")

    def __init__(self, pivot: ArrayLike = 0.0):
        self.pivot = as_floats("pivot", pivot, ())

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, slope = params
        return norm * jnp.exp(-slope * (x - self.pivot))


class _AboutPivot(Shape):
    """A function of x / pivot."""

    pivot: Float[Array, ""]

    def __init__(self, pivot: ArrayLike = 1.0):
        self.pivot = as_floats("pivot", pivot, (), positive=True)


class PowerLaw(_AboutPivot):
    """norm (x / pivot)^-index."""

    names: ClassVar[tuple[str, ...]] = ("norm", "index")

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, index = params
        return norm * jnp.exp(-index * jnp.log(x / self.pivot))


class LogParabola(_AboutPivot):
    """norm (x / pivot)^(-a - b log10(x / pivot))."""

    names: ClassVar[tuple[str, ...]] = ("norm", "a", "b")

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, a, b = params
        logarithm = jnp.log(x / self.pivot)
        return norm * jnp.exp(-(a + b * logarithm / jnp.log(10.0)) * logarithm)


class CutoffPowerLaw(_AboutPivot):
    """norm (x / pivot)^-index exp(-inverse_cutoff x).

    The inverse is fitted because counts that show no cutoff then give a value near zero, and not one at infinity.
    """

    names: ClassVar[tuple[str, ...]] = ("norm", "index", "inverse_cutoff")

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, index, inverse_cutoff = params
        return norm * jnp.exp(-index * jnp.log(x / self.pivot) - inverse_cutoff * x)


class BrokenPowerLaw(_AboutPivot):
    """norm (x / pivot)^-index1 (1 + (x / break)^(1 / width))^(-width (index2 - index1)).

    That is a power law with `index1` below the break and `index2` above it, as in XSPEC's bknpower.

    Args:
        width: of the bend, in ln x. The default is far below any detector's resolution, and spares the likelihood
            the kinks that a sharp break would give it wherever it crosses a true bin.
    """

    width: Float[Array, ""]

    names: ClassVar[tuple[str, ...]] = ("norm", "index1", "index2", "break")

    def __init__(self, pivot: ArrayLike = 1.0, width: ArrayLike = 0.01):
        super().__init__(pivot)
        self.width = as_floats("width", width, (), positive=True)

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, below, above, position = params
        beyond = self.width * jnp.logaddexp(0.0, jnp.log(x / position) / self.width)
        return norm * jnp.exp(-below * jnp.log(x / self.pivot) - (above - below) * beyond)
