"""What is known of a nuisance parameter before the fit.

Solvers work in the standard coordinate z, where the parameter is `centre + width * z`.
"""

from __future__ import annotations

import abc
import math
from typing import ClassVar

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Pytree, as_floats, is_traced


class Prior(Pytree):
    """The distribution of a nuisance parameter."""

    # Whether it stands for a measurement of z = 0 +- 1; otherwise it is flat.
    is_measurement: ClassVar[bool] = False
    # The bounds on z, and its standard deviation.
    bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    spread: ClassVar[float] = math.inf

    @property
    @abc.abstractmethod
    def centre(self) -> Float[Array, ""]:
        """The nominal value."""

    @property
    @abc.abstractmethod
    def width(self) -> Float[Array, ""]:
        """The unit of z."""

    @abc.abstractmethod
    def draw(self, random: np.random.Generator, size: int | None = None) -> Float[np.ndarray, " toy"]:
        """Values for toys."""


class Normal(Prior):
    """A normal prior, which adds (xi - mean)^2 / (2 sigma^2) to the objective."""

    mean: Float[Array, ""]
    sigma: Float[Array, ""]

    is_measurement: ClassVar[bool] = True
    spread: ClassVar[float] = 1.0

    def __init__(self, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0):
        self.mean = as_floats("mean", mean, ())
        self.sigma = as_floats("sigma", sigma, (), positive=True)

    @property
    def centre(self) -> Float[Array, ""]:
        return self.mean

    @property
    def width(self) -> Float[Array, ""]:
        return self.sigma

    def draw(self, random: np.random.Generator, size: int | None = None) -> Float[np.ndarray, " toy"]:
        return random.normal(self.mean, self.sigma, size)

    def standard_nodes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points in z and weights that average polynomials over the prior."""
        points, weights = np.polynomial.hermite_e.hermegauss(count)
        return points, weights / weights.sum()


class Uniform(Prior):
    """A flat prior, which bounds a parameter between `low` and `high`."""

    low: Float[Array, ""]
    high: Float[Array, ""]

    bounds: ClassVar[tuple[float, float]] = (-1.0, 1.0)
    spread: ClassVar[float] = 1 / math.sqrt(3)

    def __init__(self, low: ArrayLike, high: ArrayLike):
        self.low = as_floats("low", low, ())
        self.high = as_floats("high", high, ())
        if not is_traced(self.low, self.high) and self.low >= self.high:
            raise InputError(f"low must lie below high, but the range is [{self.low:g}, {self.high:g}]")

    @property
    def centre(self) -> Float[Array, ""]:
        return (self.low + self.high) / 2

    @property
    def width(self) -> Float[Array, ""]:
        return (self.high - self.low) / 2

    @property
    def sigma(self) -> Float[Array, ""]:
        """The standard deviation."""
        return self.width * self.spread

    def draw(self, random: np.random.Generator, size: int | None = None) -> Float[np.ndarray, " toy"]:
        return random.uniform(self.low, self.high, size)

    def standard_nodes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points in z and weights that average polynomials over the prior."""
        points, weights = np.polynomial.legendre.leggauss(count)
        return points, weights / 2


class Free(Prior):
    """No prior at all: only the counts fix the parameter. A fit starts at `nominal`, and toys keep that value."""

    nominal: Float[Array, ""]

    def __init__(self, nominal: ArrayLike = 0.0):
        self.nominal = as_floats("nominal", nominal, ())

    @property
    def centre(self) -> Float[Array, ""]:
        return self.nominal

    @property
    def width(self) -> Float[Array, ""]:
        return np.ones(())

    def draw(self, random: np.random.Generator, size: int | None = None) -> Float[np.ndarray, " toy"]:
        return np.full(size or (), self.nominal)


class FreeFactor(Free):
    """`Free` for a factor, which starts at one and cannot be negative."""

    bounds: ClassVar[tuple[float, float]] = (-1.0, math.inf)

    def __init__(self) -> None:
        super().__init__(1.0)


STANDARD = Normal(0.0, 1.0)
