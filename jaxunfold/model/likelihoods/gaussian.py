"""Normal counts with a known covariance."""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins
from jaxunfold._core.linalg import inverse_and_logdet, weigh
from jaxunfold.errors import InputError
from jaxunfold.model.likelihoods.base import Likelihood, Misfit, Observed


@jax.jit
def gaussian_nll(expected: ArrayLike, counts: ArrayLike, covariance: ArrayLike) -> Float[Array, ""]:
    """Half the chi2, (mu - g)' V^-1 (mu - g) / 2, where the `covariance` V is a matrix or a vector of variances."""
    residuals = jnp.asarray(expected, float) - jnp.asarray(counts, float)
    return residuals @ weigh(_inverted(jnp.asarray(covariance, float)), residuals) / 2


class Gaussian(Likelihood):
    """Normal counts: (mu - g)' V^-1 (mu - g) / 2. They may be negative.

    Where V holds a normalisation error c g g', a fit would lower the spectrum at no cost (D'Agostini, NIM A 346
    (1994) 306). The largest such part that all bins share is therefore left out of the fit, and added to its
    covariance as c mu mu'.

    Args:
        covariance: V, as a matrix or a vector of variances.
    """

    covariance: Array
    precision: Array

    signed: ClassVar[bool] = True

    def __init__(self, covariance: ArrayLike):
        matrix = as_floats("covariance", covariance)
        if matrix.ndim not in (1, 2) or matrix.shape[0] != matrix.shape[-1]:
            raise InputError(
                f"covariance must be a square matrix or a vector of variances, not of shape {matrix.shape}"
            )
        self.covariance = matrix
        self.precision = _inverted(matrix) if is_traced(matrix) else _checked_inverse(np.asarray(matrix))

    def __call__(self, expected: ArrayLike, counts: ArrayLike) -> Float[Array, ""]:
        return gaussian_nll(expected, counts, self.covariance)

    def check(self, reco: int) -> None:
        if len(self.covariance) != reco:
            raise InputError(f"covariance has {len(self.covariance)} rows, but is for {reco} reco bins")

    def draw(
        self, random: np.random.Generator, expected: Float[Array, "... reco"], n: int
    ) -> Float[np.ndarray, "toy reco"]:
        normal = random.standard_normal((n, len(self.covariance)))
        if self.precision.ndim == 1:
            return np.asarray(expected + normal / np.sqrt(self.precision))
        return np.asarray(expected + normal @ np.linalg.cholesky(self.covariance).T)

    def given(self, observed: Observed) -> Misfit:
        counts = observed.counts.counts
        off = observed.off
        spread = 1 / self.precision if self.precision.ndim == 1 else self.covariance
        precision = self.precision
        normalisation = None
        if precision.ndim == 2:
            normalisation = _normalisation_error(spread, precision, counts)
            pull = normalisation * (precision @ counts)
            spread = spread - normalisation**2 * jnp.outer(counts, counts)
            precision = precision + jnp.outer(pull, pull) / (1 - normalisation * pull @ counts)
        if off is not None:
            spread = _plus_variance(spread, off.alpha * off.mean)
            precision = _inverted(spread)
        if observed.prediction_variance is not None:
            precision = _inverted(_plus_variance(spread, observed.prediction_variance))
        return GaussianMisfit(counts, spread, precision, jnp.zeros(()) if off is None else off.mean, normalisation)


def _normalisation_error(covariance: Array, precision: Array, counts: Array) -> Float[Array, ""]:
    """The root of the least relative covariance of any two bins, if the rest of the covariance stays positive."""
    products = jnp.outer(counts, counts)
    pairs = (products != 0) & ~np.eye(len(counts), dtype=bool)
    shared = jnp.where(pairs, covariance / jnp.where(pairs, products, 1.0), jnp.inf).min()
    # Past this the rest would be singular to within rounding.
    usable = (shared > 0) & (shared * (counts @ precision @ counts) < 1 - 1e-12)
    return jnp.where(usable, jnp.sqrt(jnp.where(usable, shared, 1.0)), 0.0)


class GaussianMisfit(Misfit):
    """Normal counts. `offset` is a measured background, and `normalisation` a relative error common to all bins."""

    spread: Array
    precision: Array
    offset: Array
    normalisation: Array | None

    is_quadratic: ClassVar[bool] = True

    def __call__(self, expected: Float[Array, " reco"]) -> Float[Array, ""]:
        return (self.total(expected) - self.counts) @ self.slope(expected) / 2

    def total(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        return expected + self.offset

    def slope(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        return weigh(self.precision, self.total(expected) - self.counts)

    def curvature(self, expected: Float[Array, " reco"]) -> Array:
        return self.precision

    def information(self, expected: Float[Array, " reco"]) -> Array:
        return self.precision

    def covariance(self, expected: Float[Array, " reco"]) -> Array:
        return self.spread

    def unfitted(self, expected: Float[Array, " reco"]) -> Float[Array, "source reco"] | None:
        return None if self.normalisation is None else self.normalisation * self.total(expected)[None]


def _inverted(covariance: Array) -> Array:
    return 1 / covariance if covariance.ndim == 1 else inverse_and_logdet(covariance)[0]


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
