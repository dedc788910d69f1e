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
    r"""A normal prior for a nuisance parameter xi, as from a calibration. It adds this term to what a fit minimises:

    $$
    \frac{(\xi - m)^2}{2 \sigma^2}
    $$

    Args:
        mean: the centre m, in the parameter's own units.
        sigma: the standard deviation.

    Examples:
        >>> light = ju.Systematic.from_slopes("light yield", [1.2, 1.8], nominal=1.0, prior=ju.Normal(1.0, 0.03))
        >>> print(light.weights(1.03).round(3))
        [1.036 1.054]
    """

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
    """A flat prior, which bounds a nuisance parameter and adds no term to what a fit minimises.

    Its centre is the middle of the range. `unfold` counts it as a normal prior of the same standard deviation, which is
    the range over sqrt(12).

    Args:
        low: the least value, in the parameter's own units.
        high: the greatest value.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> fakes = ju.Systematic.normalisation("fakes", ju.Uniform(0, 4))
        >>> print(ju.Model(response, background=[10, 5], systematics=fakes).fold([0, 0]))
        [20. 10.]
    """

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
    """No prior at all, so that only the counts fix the nuisance parameter.

    Such a parameter must be profiled. Unless the counts can tell its effect from a change of the spectrum, as a control
    region can, it leaves the spectrum nearly unmeasured.

    Args:
        nominal: the value at which a fit starts, and which toys keep.

    Examples:
        The third reco bin holds only background, which is 20% higher than expected.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7], [0, 0]])
        >>> level = ju.Systematic.background("level", 1.0, ju.Free())
        >>> model = ju.Model(response, background=[25, 25, 100], systematics=level)
        >>> print(ju.fit(model, [180, 180, 120]).nuisances["level"].round(2))
        0.2
    """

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
