"""Another likelihood with its weights held fixed, which makes a fit linear in the counts."""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import TINY, Array, Scalar
from jaxunfold._core.linalg import weigh
from jaxunfold.model.likelihoods.base import Deviance, Likelihood, Misfit, Observed


class Linearised(Likelihood):
    """One step of Fisher scoring of `likelihood`, from the expected counts `pilot`.

    The errors still take the variance of the counts at the fitted spectrum, so the pilot need only be roughly right.

    Args:
        least_variance: is added to each bin's, so that no empty bin looks exact.
    """

    likelihood: Likelihood
    pilot: Float[Array, " reco"]
    least_variance: Float[Array, " reco"]

    @property
    def signed(self) -> bool:  # type: ignore[override]
        return self.likelihood.signed

    def draw(
        self, random: np.random.Generator, expected: Float[Array, "... reco"], n: int
    ) -> Float[np.ndarray, "toy reco"]:
        return self.likelihood.draw(random, expected, n)

    def given(self, observed: Observed) -> Misfit:
        return self.about(self.likelihood.given(observed))

    def about(self, misfit: Misfit) -> Misfit:
        """`given`, for the misfit that `likelihood` makes of the data."""
        if misfit.is_quadratic:
            return misfit
        variance = 1 / misfit.information(self.pilot)
        # Where nothing is expected, the slope would be 0 / 0.
        start = self.pilot + TINY
        excess = start - misfit.slope(start) / misfit.information(start)
        return LinearisedMisfit(misfit.counts, misfit, excess, 1 / (variance + self.least_variance), variance)


class LinearisedMisfit(Misfit):
    """A chi2 with fixed `weights` about the `excess`, which is the counts less any measured background."""

    misfit: Misfit
    excess: Float[Array, " reco"]
    weights: Float[Array, " reco"]
    pilot_variance: Float[Array, " reco"]

    is_quadratic: ClassVar[bool] = True

    def __call__(self, expected: Float[Array, " reco"]) -> Float[Array, ""]:
        return (expected - self.excess) @ self.slope(expected) / 2

    def slope(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        return weigh(self.weights, expected - self.excess)

    def curvature(self, expected: Float[Array, " reco"]) -> Array:
        return self.weights

    def information(self, expected: Float[Array, " reco"]) -> Array:
        return self.weights

    def covariance(self, expected: Float[Array, " reco"]) -> Array:
        return self.misfit.covariance(jnp.maximum(expected, 0.0))

    @property
    def has_other_weights(self) -> bool:
        return True

    @property
    def dispersion(self) -> Scalar:
        return self.misfit.dispersion

    def total(self, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
        return expected + (self.counts - self.excess)

    def deviance(self, expected: Float[Array, " reco"]) -> Deviance:
        """Pearson's statistic, with the pilot's variance or the fit's, whichever is larger."""
        information = self.misfit.information(jnp.maximum(expected, 0.0))
        weights = jnp.minimum(self.weights, information)
        # A bin with far less than one count expected adds next to nothing, and is that share of a degree of freedom.
        shares = weights * jnp.maximum(1 / information, self.pilot_variance)
        kurtosis = jnp.minimum(self.dispersion**2 * weights, 10.0)
        value = weights @ (expected - self.excess) ** 2
        return Deviance(value, shares.sum(), shares @ (2 * shares + kurtosis), shares.sum())
