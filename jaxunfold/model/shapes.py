"""Formulas for the density of `ShapedSplines`, found as `ju.shapes`.

Each is called as `shape(x, params)`, and any JAX function of that form will also do. The arguments of a class are
fixed, while its parameters are fitted.
"""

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
    r"""An exponential, with the parameters `norm` and `slope`.

    $$
    \mathrm{norm} \cdot e^{-\mathrm{slope} \cdot (x - x_0)}
    $$

    Args:
        pivot: the point x0 at which the density is `norm`.

    Examples:
        >>> print(ju.shapes.Exponential()(np.array([0.0, 1.0]), [100, np.log(2)]).round(1))
        [100.  50.]
    """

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
    r"""A power law, with the parameters `norm` and `index`.

    $$
    \mathrm{norm} \cdot \left( \frac{x}{x_0} \right)^{-\mathrm{index}}
    $$

    Args:
        pivot: the point x0 at which the density is `norm`. Amid the data, it makes `norm` depend least on `index`.

    Examples:
        >>> print(ju.shapes.PowerLaw()(np.array([1.0, 2.0]), [100, 2]).round(1))
        [100.  25.]
    """

    names: ClassVar[tuple[str, ...]] = ("norm", "index")

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, index = params
        return norm * jnp.exp(-index * jnp.log(x / self.pivot))


class LogParabola(_AboutPivot):
    r"""A power law whose index changes steadily, with the parameters `norm`, `a` and `b`.

    $$
    \mathrm{norm} \cdot \left( \frac{x}{x_0} \right)^{-a - b \log_{10} (x / x_0)}
    $$

    The logarithm is to base 10. Divide `b` by ln 10 to compare it with that of a natural logarithm.

    Args:
        pivot: the point x0 at which the density is `norm`, and the index is `a`.

    Examples:
        >>> print(ju.shapes.LogParabola()(np.array([1.0, 10.0]), [1000, 2, 1]).round(1))
        [1000.    1.]
    """

    names: ClassVar[tuple[str, ...]] = ("norm", "a", "b")

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, a, b = params
        logarithm = jnp.log(x / self.pivot)
        return norm * jnp.exp(-(a + b * logarithm / jnp.log(10.0)) * logarithm)


class CutoffPowerLaw(_AboutPivot):
    r"""A power law with an exponential cutoff, and the parameters `norm`, `index` and `inverse_cutoff`.

    $$
    \mathrm{norm} \cdot \left( \frac{x}{x_0} \right)^{-\mathrm{index}} e^{-\lambda x}
    $$

    Here lambda is `inverse_cutoff`. The inverse is fitted because counts that show no cutoff then give a value near
    zero, and not one at infinity.

    Args:
        pivot: the point x0 at which the power law, without its cutoff, is `norm`.

    Examples:
        >>> print(ju.shapes.CutoffPowerLaw()(np.array([1.0, 10.0]), [1000, 1, 0.1]).round(1))
        [904.8  36.8]
    """

    names: ClassVar[tuple[str, ...]] = ("norm", "index", "inverse_cutoff")

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        norm, index, inverse_cutoff = params
        return norm * jnp.exp(-index * jnp.log(x / self.pivot) - inverse_cutoff * x)


class BrokenPowerLaw(_AboutPivot):
    r"""A power law with a break, and the parameters `norm`, `index1`, `index2` and `break`.

    $$
    \mathrm{norm} \cdot \left( \frac{x}{x_0} \right)^{-\gamma_1}
    \left( 1 + \left( \frac{x}{x_b} \right)^{1 / w} \right)^{-w (\gamma_2 - \gamma_1)}
    $$

    The index is gamma1 = `index1` below xb = `break`, and gamma2 = `index2` above it, as in XSPEC's bknpower.

    Args:
        pivot: the point x0 at which the first power law is `norm`.
        width: the width w of the bend, in ln x. The default is far below any detector's resolution, and spares the
            likelihood the kinks that a sharp break would give it wherever it crosses a true bin.

    Examples:
        >>> print(ju.shapes.BrokenPowerLaw()(np.array([2.0, 100.0]), [1000, 1, 2, 10]).round(1))
        [500.   1.]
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
