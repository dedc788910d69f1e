"""How far counts lie from their expectation: half a deviance, or half a chi2."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins
from jaxunfold._core.linalg import inverse_and_logdet
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.measured import Measured
from jaxunfold.errors import InputError
from jaxunfold.model.backgrounds import OffRegion

# Keeps counts / expected and three of its derivatives finite in bins that nothing fills.
NEXT_TO_NOTHING = 1e-70


def _deviance_terms(expected: Array, counts: Array) -> Array:
    filled = counts > 0
    # Written in the ratio, the terms keep their digits at any number of counts.
    ratio = jnp.where(filled, expected, 1.0) / jnp.where(filled, counts, 1.0)
    return jnp.where(filled, counts * (ratio - 1 - jnp.log(ratio)), expected)


@jax.jit
def poisson_nll(expected: ArrayLike, counts: ArrayLike) -> Array:
    """Half the Poisson deviance: the sum of mu - g + g ln(g / mu)."""
    return _deviance_terms(jnp.asarray(expected, float), jnp.asarray(counts, float)).sum()


@jax.jit
def gaussian_nll(expected: ArrayLike, counts: ArrayLike, covariance: ArrayLike) -> Array:
    """Half the chi2, for a covariance matrix or a vector of variances."""
    residuals = jnp.asarray(expected, float) - jnp.asarray(counts, float)
    return residuals @ weigh(_inverted(jnp.asarray(covariance, float)), residuals) / 2


def weigh(weights: Array, x: Array) -> Array:
    """`weights @ x`, where a vector of weights stands for a diagonal matrix."""
    return weights @ x if weights.ndim == 2 else (weights * x.T).T


def _inverted(covariance: Array) -> Array:
    return 1 / covariance if covariance.ndim == 1 else inverse_and_logdet(covariance)[0]


class Misfit(Pytree):
    """A likelihood that has its data: a function of the expected counts."""

    counts: eqx.AbstractVar[Array]

    @abc.abstractmethod
    def __call__(self, expected: Array) -> Array:
        """Minus the log likelihood, zero for a perfect match."""

    @abc.abstractmethod
    def slope(self, expected: Array) -> Array:
        """The gradient. Unlike autodiff of the value, it still depends on the counts of an empty bin."""

    @abc.abstractmethod
    def curvature(self, expected: Array) -> Array:
        """The Hessian, as weights for `weigh`."""

    @abc.abstractmethod
    def information(self, expected: Array) -> Array:
        """The Hessian averaged over experiments: the inverse covariance of counts and prediction."""

    @abc.abstractmethod
    def covariance(self, expected: Array) -> Array:
        """The covariance of the data alone, as weights for `weigh`."""

    def total(self, expected: Array) -> Array:
        """The expected counts, with any background that is profiled here."""
        return expected


class PoissonMisfit(Misfit):
    """Poisson counts of events with a mean `weight`. Each bin informs as a `share` of its counts would."""

    counts: Array
    weight: Array
    share: Array
    off: OffRegion | None

    def __call__(self, expected: Array) -> Array:
        terms = _deviance_terms(self.total(expected), self.counts)
        if self.off is not None:
            terms += _deviance_terms(self.off.expected_off(expected, self.counts), self.off.counts)
        return jnp.sum(self.share * terms)

    def total(self, expected: Array) -> Array:
        if self.off is None:
            return expected
        return expected + self.off.alpha * self.off.expected_off(expected, self.counts)

    def slope(self, expected: Array) -> Array:
        return self.share * (1 - self.counts / (self.total(expected) + NEXT_TO_NOTHING))

    def curvature(self, expected: Array) -> Array:
        return jax.jvp(self.slope, (expected,), (jnp.ones_like(expected),))[1]

    def information(self, expected: Array) -> Array:
        return self.share * self.weight / self.covariance(expected)

    def covariance(self, expected: Array) -> Array:
        variance = self.total(expected)
        if self.off is not None:
            variance += self.off.alpha * (variance - expected)
        return self.weight * (jnp.abs(variance) + NEXT_TO_NOTHING)


class GaussianMisfit(Misfit):
    """Normal counts; `offset` is a measured background."""

    counts: Array
    spread: Array
    precision: Array
    offset: Array

    def __call__(self, expected: Array) -> Array:
        return (self.total(expected) - self.counts) @ self.slope(expected) / 2

    def total(self, expected: Array) -> Array:
        return expected + self.offset

    def slope(self, expected: Array) -> Array:
        return weigh(self.precision, self.total(expected) - self.counts)

    def curvature(self, expected: Array) -> Array:
        return self.precision

    def information(self, expected: Array) -> Array:
        return self.precision

    def covariance(self, expected: Array) -> Array:
        return self.spread


class Likelihood(Pytree):
    """The distribution of the counts about their expectation."""

    @abc.abstractmethod
    def given(self, measured: Measured, off: OffRegion | None, rough: Array, doubt: Array | None) -> Misfit:
        """The misfit of these data. `rough` estimates the expected counts; `doubt` is their variance."""

    @abc.abstractmethod
    def draw(self, random: np.random.Generator, expected: Array, n: int) -> np.ndarray:
        """Pseudo-data, [toy, reco bin], from NumPy: JAX's Poisson sampler is wrong at large means."""


class Poisson(Likelihood):
    """Independent Poisson counts. Weighted events count as their effective number."""

    def __call__(self, expected: ArrayLike, counts: ArrayLike) -> Array:
        return poisson_nll(expected, counts)

    def draw(self, random: np.random.Generator, expected: Array, n: int) -> np.ndarray:
        return random.poisson(np.maximum(expected, 0), (n, np.shape(expected)[-1])).astype(float)

    def given(self, measured: Measured, off: OffRegion | None, rough: Array, doubt: Array | None) -> Misfit:
        counts, weight, widening = measured.counts, jnp.ones(()), 0.0
        if measured.variance is not None:
            weight = _ratio(measured.variance, counts, _ratio(measured.variance.sum(), counts.sum(), 1.0))
        if doubt is not None:
            widening = _ratio(doubt, rough if off is None else rough + (1 + off.alpha) * off.mean, 0.0)
        return PoissonMisfit(counts, weight, 1 / (weight + widening), off)


def _ratio(above: Array, below: Array, otherwise: ArrayLike) -> Array:
    defined = (above > 0) & (below > 0)
    return jnp.where(defined, above / jnp.where(defined, below, 1.0), otherwise)


class Gaussian(Likelihood):
    """Normal counts, with a covariance matrix or a vector of variances. Counts may be negative."""

    covariance: Array
    precision: Array

    def __init__(self, covariance: ArrayLike):
        covariance = as_floats("covariance", covariance)
        if covariance.ndim not in (1, 2) or covariance.shape[0] != covariance.shape[-1]:
            raise InputError(
                f"covariance must be a square matrix or a vector of variances, not of shape {covariance.shape}"
            )
        self.covariance = covariance
        self.precision = _inverted(covariance) if is_traced(covariance) else _checked_inverse(covariance)

    def __call__(self, expected: ArrayLike, counts: ArrayLike) -> Array:
        return gaussian_nll(expected, counts, self.covariance)

    def draw(self, random: np.random.Generator, expected: Array, n: int) -> np.ndarray:
        normal = random.standard_normal((n, len(self.covariance)))
        if self.precision.ndim == 1:
            return expected + normal / np.sqrt(self.precision)
        return expected + normal @ np.linalg.cholesky(self.covariance).T

    def given(self, measured: Measured, off: OffRegion | None, rough: Array, doubt: Array | None) -> Misfit:
        spread, precision = (
            1 / self.precision if self.precision.ndim == 1 else self.covariance,
            self.precision,
        )
        if off is not None:
            spread = _plus_variance(spread, off.alpha * off.mean)
        if off is not None or doubt is not None:
            precision = _inverted(spread if doubt is None else _plus_variance(spread, doubt))
        return GaussianMisfit(measured.counts, spread, precision, jnp.zeros(()) if off is None else off.mean)


def _plus_variance(covariance: Array, variance: Array) -> Array:
    return covariance + (variance if covariance.ndim == 1 else jnp.diag(variance))


def _checked_inverse(covariance: np.ndarray) -> np.ndarray:
    """The inverse, as a vector if the covariance is diagonal."""
    variances = covariance if covariance.ndim == 1 else np.diagonal(covariance)
    if (variances <= 0).any():
        raise InputError(
            f"covariance must have positive variances, but has {variances.min():g} in "
            f"{name_bins(variances <= 0)}. For counts with empty bins use the Poisson likelihood"
        )
    if np.count_nonzero(covariance) == len(variances):
        return 1 / variances
    scales = np.sqrt(np.outer(variances, variances))
    correlation = covariance / scales
    if (asymmetric := np.abs(correlation - correlation.T) > 1e-6).any():
        raise InputError(
            f"covariance is not symmetric: {asymmetric.sum()} entries differ from their mirror image, "
            f"first in {name_bins(asymmetric, 1)}. If that is rounding, pass (C + C.T) / 2"
        )
    strengths, directions = np.linalg.eigh(correlation)
    if strengths[0] <= 1e-14 * strengths[-1]:
        raise InputError(
            f"covariance is not positive definite: its correlation matrix has the eigenvalue "
            f"{strengths[0]:.3g}. Add the statistical variances, or drop a bin of normalised data"
        )
    return (directions / strengths) @ directions.T / scales
