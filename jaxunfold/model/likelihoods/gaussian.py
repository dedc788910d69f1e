"""Normal counts with a known covariance."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    ArrayLike,
    Extra,
    Float,
    InputError,
    as_floats,
    inverse_and_logdet,
    is_traced,
    jit_for_users,
    name_bins,
    replace,
    weigh,
    xp,
)
from jaxunfold.model.likelihoods.base import Likelihood, Misfit, Observed

# A covariance counts as multiplicative if so much of the variance of a factor on all counts comes from one relative
# error that all bins share, or from correlations of any form. Neighbours that correlate by 0.6 stay below both.
COMMON_SHARE = 0.25
CORRELATED_SHARE = 0.9
# The fit may move the normalisation by this share of the variance that it would have from independent errors alone.
KEPT_VARIANCE = 1e-3


@jit_for_users
def gaussian_nll(expected: ArrayLike, counts: ArrayLike, covariance: ArrayLike) -> Float[Array, ""]:
    r"""Half the chi2, which is the misfit of `Gaussian`.

    $$
    \frac{1}{2} (\mu - n)^\top V^{-1} (\mu - n)
    $$

    Args:
        expected: the expected counts mu.
        counts: the measured counts n.
        covariance: V, as a matrix or a vector of variances.

    Examples:
        >>> print(ju.model.gaussian_nll([150, 170], [150, 150], [100, 100]))
        2.0
    """
    residuals = jnp.asarray(expected, float) - jnp.asarray(counts, float)
    return residuals @ weigh(_inverted(jnp.asarray(covariance, float)), residuals) / 2


class Gaussian(Likelihood):
    r"""The likelihood of normal counts with a known covariance. The counts may be negative.

    $$
    \mathrm{misfit} = \frac{1}{2} (\mu - n)^\top V^{-1} (\mu - n)
    $$

    Here n are the measured counts and mu the expected ones. The variances from a finite simulation and from an
    `OffRegion` are added to V.

    Where V holds multiplicative errors that were scaled with the counts, a fit could lower the whole spectrum at little
    cost (Peelle's puzzle; D'Agostini, NIM A 346 (1994) 306). The fit then keeps the normalisation of the counts, and
    propagates its error. See "How systematics enter" in the manual.

    Args:
        covariance: V, as a positive definite matrix or a vector of variances. A variance of zero is refused, so take
            `Poisson` for counts with empty bins.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> model = ju.Model(response, likelihood=ju.Gaussian([[150, 30], [30, 150]]))
        >>> print(ju.fit(model, [150, 150]).errors.round(1))
        [14.4 18.1]
    """

    covariance: Float[Array, "reco reco"] | Float[Array, " reco"]
    precision: Float[Array, "reco reco"] | Float[Array, " reco"]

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

    @property
    def is_correlated(self) -> bool:
        return self.precision.ndim == 2

    def padded(self, extra: Extra) -> Gaussian:
        """The new bins are known to hold nothing."""
        new = np.arange(len(self.precision))[::-1] < extra["reco"]
        covariance, precision = _plus_variance(self.covariance, new * TINY), _plus_variance(self.precision, new / TINY)
        return replace(self, covariance=covariance, precision=precision)

    def check(self, reco: int) -> None:
        if len(self.covariance) != reco:
            raise InputError(f"covariance has {len(self.covariance)} rows, but is for {reco} reco bins")

    def log_probability(self, expected: Float[Array, " reco"], counts: Float[Array, " reco"]) -> Float[Array, ""]:
        scaled = self.precision / (2 * np.pi)
        logdet = inverse_and_logdet(scaled)[1] if self.is_correlated else jnp.log(scaled).sum()
        return logdet / 2 - self(expected, counts)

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
            weights = _normalisation_weights(spread, precision, counts)
            # Less than the lower bound would be lost to rounding.
            kept = jnp.clip(KEPT_VARIANCE * weights**2 @ (1 / jnp.diagonal(precision)), 1e-13, KEPT_VARIANCE)
            normalisation = jnp.sqrt(1 - kept) * spread @ weights
            spread = spread - jnp.outer(normalisation, normalisation)
            precision = precision + (1 / kept - 1) * weights[:, None] * weights
        if off is not None:
            spread = _plus_variance(spread, off.alpha * off.mean)
            precision = _inverted(spread)
        if observed.prediction_variance is not None:
            precision = _inverted(_plus_variance(spread, observed.prediction_variance))
        return GaussianMisfit(counts, spread, precision, jnp.zeros(()) if off is None else off.mean, normalisation)


def _normalisation_weights(
    covariance: Float[Array, "reco reco"], precision: Float[Array, "reco reco"], counts: Float[Array, " reco"]
) -> Float[Array, " reco"]:
    """The weights of the sum of the counts that a fit must keep, scaled to unit variance; zeros if it need keep none.

    They are those that best measure a factor on all counts, if that is a mean of the bins. If some weights are
    negative it extrapolates, and the plain total is kept.
    """
    best = precision @ counts
    information = counts @ best
    products = counts[:, None] * counts
    pairs = (products != 0) & ~np.eye(len(counts), dtype=bool)
    common = jnp.where(pairs, covariance / jnp.where(pairs, products, 1.0), jnp.inf).min()
    has_common_error = pairs.any() & (common > COMMON_SHARE / information)
    is_correlated = information < (1 - CORRELATED_SHARE) * counts**2 @ jnp.diagonal(precision)
    weights = jnp.where((best * counts >= 0).all() & (information > 0), best, 1.0)
    return (has_common_error | is_correlated) * weights / jnp.sqrt(weights @ covariance @ weights)


class GaussianMisfit(Misfit):
    """Normal counts. `offset` is a measured background, and `normalisation` the error that is not fitted."""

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
        return None if self.normalisation is None else self.normalisation[None]


def _inverted(covariance: Array) -> Array:
    return 1 / covariance if covariance.ndim == 1 else inverse_and_logdet(covariance)[0]


def _plus_variance(covariance: Array, variance: Array) -> Array:
    return covariance + (variance if covariance.ndim == 1 else xp.diag(variance))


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
