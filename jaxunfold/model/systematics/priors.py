"""What is known of a nuisance parameter before the fit.

Solvers work in the standard coordinate z, where the parameter is `centre + width * z`.
"""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced
from jaxunfold._core.pytree import Pytree
from jaxunfold.errors import InputError


class Normal(Pytree):
    """A normal prior."""

    mean: Array
    sigma: Array

    def __init__(self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0):
        self.mean = as_floats("mean", mean, ())
        self.sigma = as_floats("sigma", sigma, (), positive=True)

    @property
    def centre(self) -> Array:
        return self.mean

    @property
    def width(self) -> Array:
        return self.sigma

    def draw(self, random: np.random.Generator, size: Any = None) -> Array:
        return random.normal(self.mean, self.sigma, size)

    def standard_nodes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points in z and weights that average polynomials over the prior."""
        points, weights = np.polynomial.hermite_e.hermegauss(count)
        return points, weights / weights.sum()


class Uniform(Pytree):
    """A flat prior between `low` and `high`."""

    low: Array
    high: Array

    def __init__(self, low: ArrayLike, high: ArrayLike):
        self.low, self.high = as_floats("low", low, ()), as_floats("high", high, ())
        if not is_traced(self.low, self.high) and self.low >= self.high:
            raise InputError(f"low must lie below high, but the range is [{self.low:g}, {self.high:g}]")

    @property
    def centre(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def width(self) -> Array:
        return (self.high - self.low) / 2

    @property
    def sigma(self) -> Array:
        """The standard deviation."""
        return self.width / np.sqrt(3)

    def draw(self, random: np.random.Generator, size: Any = None) -> Array:
        return random.uniform(self.low, self.high, size)

    def standard_nodes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points in z and weights that average polynomials over the prior."""
        points, weights = np.polynomial.legendre.leggauss(count)
        return points, weights / 2


Prior = Normal | Uniform
