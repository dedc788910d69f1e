"""The linear fit of `unfold`: least squares about a pilot, under a normal prior; and how well it fits."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp

from jaxunfold._core import (
    TINY,
    Array,
    Bool,
    Float,
    add_diagonal,
    diagonal,
    inverse_and_logdet,
    sandwich,
    weigh,
)
from jaxunfold.methods.unfold.model import Design, LinearModel
from jaxunfold.model import Deviance, Misfit
from jaxunfold.results import (
    SINGULAR_INFLATION,
    Goodness,
    unfitted_step,
)


def normal_counts(
    model: LinearModel, misfit: Misfit, pilot: Float[Array, " reco"], least_variance: Array, more: Array | None
) -> tuple[Array, Array]:
    """The counts less any measured background, and their weights W: one step of Fisher scoring from the `pilot`.

    `more` is added to their variances, and so is `least_variance` unless the likelihood fixes them.
    """
    more = 0 * pilot if more is None else more
    weights = misfit.information(pilot)
    if not misfit.is_quadratic:
        # Where nothing is expected, the slope would be 0 / 0.
        start = pilot + TINY
        return start - misfit.slope(start) / misfit.information(start), 1 / model.merged(
            1 / weights + least_variance + more
        )
    excess = misfit.counts - misfit.total(0 * pilot)
    if weights.ndim == 1:
        return excess, weights / (1 + weights * more)
    errors = (more > 0) * jnp.sqrt(jnp.where(more > 0, more, 1.0))
    scaled = weights * errors
    return excess, weights - sandwich(
        scaled, inverse_and_logdet(add_diagonal(scaled.T * errors, jnp.ones_like(errors)))[0]
    )


class LeastSquares(NamedTuple):
    """The minimum x of (n - mu - J x)' W (n - mu - J x) + x' x, and its covariance C = (J' W J + 1)^-1.

    Attributes:
        spectrum: the arguments of `Model.smear` at the minimum, which give `expected`.
    """

    excess: Float[Array, " reco"]
    weights: Array
    jacobian: Float[Array, "reco mode"]
    covariance: Float[Array, "mode mode"]
    x: Float[Array, " mode"]
    spectrum: tuple[Array, Array, Array]
    expected: Float[Array, " reco"]
    regular: Bool[Array, ""]

    @classmethod
    def of(cls, model: LinearModel, design: Design, misfit: Misfit) -> LeastSquares:
        excess, weights = normal_counts(model, misfit, design.pilot, design.least_variance, design.bin_width_variance)
        weights = weights if design.weights is None else design.weights
        xi = model.sources.centres + model.sources.widths * design.held
        signal = model.matrix_at(xi) @ design.in_true_bins.modes + design.in_counts.modes
        by_bin = (signal.T * model.signal_weights(xi)).T
        jacobian = model.merged(by_bin)
        weighted = weigh(weights, jacobian).T
        hessian = add_diagonal(weighted @ jacobian, jnp.ones(len(weighted)))
        covariance = inverse_and_logdet(hessian)[0]
        at_pilot = model.smear(design.in_true_bins.mean, xi, design.in_counts.mean)
        x = covariance @ (weighted @ (excess - at_pilot))
        # A second step mends the rounding of the first.
        x += covariance @ (weighted @ (excess - at_pilot - jacobian @ x) - x)
        regular = jnp.all(diagonal(covariance) * diagonal(hessian) < SINGULAR_INFLATION)
        spectrum = (design.in_true_bins(x), xi, design.in_counts(x))
        return cls(excess, weights, jacobian, covariance, x, spectrum, at_pilot + by_bin @ x, regular)

    def slope(self, model: LinearModel) -> Float[Array, " reco"]:
        """Of half the first term, by the expected counts."""
        return weigh(self.weights, model.merged(self.expected - self.excess))


def goodness_of(
    fit: LeastSquares,
    model: LinearModel,
    design: Design,
    misfit: Misfit,
    unfitted: Float[Array, "source reco"],
    constraint: Array,
) -> Goodness:
    """As if the `unfitted` shifts of the counts had been fitted too. `constraint` is the chi2 of the nuisances."""
    shifts = model.merged(unfitted.T).T
    step, cost = unfitted_step(shifts, fit.slope(model), fit.weights, fit.jacobian, fit.covariance)
    moved = fit.expected + step
    # The residuals are (1 - H) times the counts, where 1 - H has the eigenvalues c of the covariance, and else ones.
    squared = fit.covariance @ fit.covariance
    if misfit.is_quadratic:
        residual = moved - fit.excess
        _, mean, width, bins = misfit.deviance(moved)
        blank = jnp.sum(model.datasets.stop == 0)
        deviance = Deviance(weigh(fit.weights, residual) @ residual, mean - blank, width - 2 * blank, bins - blank)
        dof: Array = jnp.maximum(len(fit.x) - jnp.trace(squared), 0.0)
    else:
        deviance, dof = _pearson(model, misfit, design, fit._replace(expected=moved))
    # Counts that only a spectrum far beyond the prior can give, such as one of huge negative cells, fit poorly too.
    cost += jnp.maximum(fit.x @ fit.x - dof, 0.0)
    statistic = jnp.maximum(deviance.value + constraint + cost, 0.0)
    # Their squares have the mean sum(c^2), but only the variance 2 sum(c^4).
    narrowing = 1 - (jnp.trace(squared) - jnp.sum(squared**2)) / jnp.maximum(deviance.mean - dof, 1.0)
    return Goodness.of(deviance._replace(value=statistic, variance=narrowing * deviance.variance), dof)


def _pearson(model: LinearModel, misfit: Misfit, design: Design, fit: LeastSquares) -> tuple[Deviance, Array]:
    """Pearson's statistic, with the pilot's variance or the fit's, whichever is larger; and the fitted dof."""
    fitted, pilot = (model.merged(1 / misfit.information(at)) for at in (jnp.maximum(fit.expected, 0.0), design.pilot))
    weights = jnp.minimum(fit.weights, 1 / fitted)
    # A bin with far less than one count expected adds next to nothing, and is that share of a degree of freedom.
    more = 0.0 if design.bin_width_variance is None else model.merged(design.bin_width_variance)
    # The fit may empty a bin by chance, so up to one count of the pilot's stays.
    shares = weights * (fitted + jnp.clip(pilot - fitted, 0.0, model.merged(design.least_variance)) + more)
    each = 1.0 if model.groups is None else 1 / jnp.bincount(model.groups, length=len(weights))[model.groups]
    kurtosis = jnp.minimum(misfit.dispersion**2 * weights * each, 10.0)
    value = weights @ model.merged(fit.expected - fit.excess) ** 2
    bins = jnp.sum(each * shares)
    spread = fit.jacobian @ fit.covariance
    # The diagonal of 2 H - H^2, for H = J C J' W.
    leverage = fit.weights * (spread * (fit.jacobian + spread)).sum(axis=1)
    return Deviance(value, bins, each * shares @ (2 * shares + kurtosis), bins), shares @ leverage
