"""From counts to the design of the linear fit: a pilot, and a prior about it."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    Bool,
    Domain,
    Expansion,
    Float,
    Int,
    Objective,
    add_diagonal,
    diagonal,
    diagonal_of,
    greatest,
    inverse_and_logdet,
    ratio,
    weigh,
)
from jaxunfold.methods.unfold.cells import Cells
from jaxunfold.methods.unfold.least_squares import normal_counts
from jaxunfold.methods.unfold.model import Affine, Design, LinearModel
from jaxunfold.methods.unfold.prior import Prior, Sensitivity
from jaxunfold.model import Experiment, Misfit, Model
from jaxunfold.solver.implicit import minimum

# More events weigh no more against the pilot's prior: with few reco bins the fit would creep along a curved valley.
MOST_EVENTS = 1e8
# The pilot's modes reach 10, so a step of this length is a few e-folds.
LONGEST_STEP = 0.5
# The least variance, in counts, of a reco bin that no cell fills.
UNFILLED_VARIANCE = 1e-9


class Plan(NamedTuple):
    """All that an unfolding needs but its counts. `model` holds the response, backgrounds and nuisances.

    `expected` holds the counts on which the prior is fixed, if it is.
    """

    model: LinearModel
    cells: Cells
    prior: Prior
    expected: Experiment | None = None


class Pilot(Objective):
    """The misfit of the cells `reference * exp(modes @ x)`, plus `precision` x' x / 2: a stiff and positive fit."""

    misfit: Misfit
    matrix: Float[Array, "reco cell"]
    background: Float[Array, " reco"]
    reference: Float[Array, " cell"]
    modes: Float[Array, "cell mode"]
    precision: Float[Array, ""]

    @classmethod
    def of(cls, misfit: Misfit, plan: Plan, matrix: Float[Array, "reco cell"], background: Array) -> Pilot:
        cells, is_real = plan.cells, plan.model.datasets.stop > 0
        excess = jnp.sum(misfit.counts - misfit.total(background))
        # Where no signal shows, the fit starts from the least that could have been seen.
        one_count = jnp.sum(misfit.dispersion * is_real) / is_real.sum()
        least = jnp.sqrt(jnp.sum(diagonal_of(misfit.covariance(background))) + one_count**2)
        reference = cells.reference * jnp.maximum(excess, least) / (matrix @ cells.reference).sum()
        signal = matrix @ reference
        events = signal @ weigh(misfit.information(signal + background), signal)
        return cls(misfit, matrix, background, reference, cells.trends, jnp.maximum(events / MOST_EVENTS, 1.0))

    @property
    def has_valleys(self) -> bool:
        return False

    @property
    def domain(self) -> Domain:
        return Domain.between(-np.inf, np.inf, self.modes.shape[1], LONGEST_STEP)

    def spectrum(self, x: Float[Array, " mode"]) -> Float[Array, " cell"]:
        return self.reference * jnp.exp(self.modes @ x)

    def expand(self, x: Float[Array, " mode"], exact: Bool[Array, ...] | bool) -> Expansion:
        spectrum = self.spectrum(x)
        expected = self.matrix @ spectrum + self.background
        pull = self.misfit.slope(expected) @ self.matrix * spectrum
        weights = self.misfit.curvature(expected)
        if weights.ndim == 1:
            # Where far too much is expected, the observed curvature is nearly zero.
            weights = jnp.where(exact, weights, jnp.maximum(weights, self.misfit.information(expected)))
        jacobian = self.matrix @ (spectrum[:, None] * self.modes)
        hessian = weigh(weights, jacobian).T @ jacobian
        hessian += self.modes.T * jnp.where(exact, pull, jnp.maximum(pull, 0.0)) @ self.modes
        return Expansion(
            self.misfit(expected) + self.precision * x @ x / 2,
            pull @ self.modes + self.precision * x,
            add_diagonal(hessian, jnp.full_like(x, self.precision)),
        )


class Designed(NamedTuple):
    """A design, with the response and the prior of its cells, and the `Status` of its pilot's fit."""

    design: Design
    matrix: Float[Array, "reco cell"]
    prior: Affine
    status: Int[Array, ""]


def designed(plan: Plan, misfit: Misfit, held: Float[Array, " nuisance"], held_root: Array) -> Designed:
    """For nuisances that are taken to be `held`."""
    model, cells = plan.model, plan.cells
    xi = model.sources.centres + model.sources.widths * held
    matrix = cell_matrix(model, cells, xi)
    background = model.smear(jnp.zeros(len(cells.to_true)), xi)
    objective = Pilot.of(misfit, plan, model.merged(matrix), background)
    amplitudes, status, _ = minimum(objective, jnp.zeros(objective.modes.shape[1]))
    pilot = objective.spectrum(amplitudes)
    pilot_counts = jnp.maximum(matrix @ pilot + background, 0.0)

    inside, width_variance, spread = _inside_bins(cells, pilot, amplitudes)
    width_variance *= model.signal_weights(xi) ** 2
    weighted_inside = model.signal_weights(xi) * inside
    least_variance = misfit.dispersion**2 * _one_count(model, cells)
    excess, weights = normal_counts(model, misfit, pilot_counts, least_variance, width_variance)
    residual = excess - (matrix @ pilot + background + cells.inside_share[0] * weighted_inside)
    sensitivity = Sensitivity.of(model.merged(matrix), model.merged(residual), _variance_bound(weights))
    prior = Affine(pilot, plan.prior.modes(cells, pilot, sensitivity))

    in_counts = prior.through(cells.detail)
    shares = jnp.maximum(cells.report, 0.0) * (pilot + TINY * cells.reference / cells.reference.max())
    folding = ratio(matrix @ shares.T, shares.sum(axis=1))
    efficiency = folding.sum(axis=0)
    per_count = ratio((misfit.dispersion * folding.T).sum(axis=1), efficiency) * plan.prior.allows_lone_counts
    # What the fit adds to the pilot also has slopes inside the bins, and all that the cells make of these is in doubt.
    interpolated = cells.interpolated @ prior.modes
    design = Design(
        in_true_bins=prior.through(cells.to_true),
        in_counts=in_counts._replace(mean=in_counts.mean + cells.inside_share[0] * inside),
        in_bins=prior.through(cells.report),
        folding=folding,
        bin_width_shift=Affine(cells.inside_share[1] * weighted_inside, (interpolated.T * model.signal_weights(xi)).T),
        unmeasured=cells.unmeasured,
        one_count=ratio(per_count, efficiency),
        pilot=pilot_counts,
        least_variance=least_variance,
        held=held,
        held_root=held_root,
        bin_width_variance=width_variance,
        bin_width_spread=spread * model.signal_weights(xi),
        efficiency=cells.efficiency,
        simulated=cells.report @ cells.reference,
        classes=cells.classes,
    )
    return Designed(design, matrix, prior, status)


def cell_matrix(model: Model, cells: Cells, xi: Float[Array, " nuisance"]) -> Float[Array, "reco cell"]:
    """The response of the cells at these values of the nuisances."""
    change = model.sources.matrix_change(xi, len(cells.to_true))
    matrix = cells.matrix if change is None else cells.matrix + change @ cells.to_true
    return (matrix.T * model.signal_weights(xi)).T


def _one_count(model: Model, cells: Cells) -> Float[Array, " reco"]:
    """The most that each reco bin gets of one count from any cell or background.

    Without it an empty control region would fix its background at zero exactly.
    """
    one_count = greatest(ratio(cells.matrix, cells.matrix.sum(axis=0)).T) + UNFILLED_VARIANCE
    if model.backgrounds is None:
        return one_count
    known = jnp.abs(model.backgrounds.known.T)
    return jnp.maximum(one_count, greatest(ratio(known, known.sum(axis=0)).T))


def _inside_bins(
    cells: Cells, pilot: Float[Array, " cell"], amplitudes: Float[Array, " mode"]
) -> tuple[Float[Array, " reco"], Float[Array, " reco"], Float[Array, "source reco"]]:
    """What the pilot's slope inside the response's finest bins, beyond the simulated one, adds to the signal.

    Then what is in doubt about that: a variance for each reco bin, and a shift for each of those bins.
    """
    contents = jax.ops.segment_sum(pilot, cells.parents, cells.moments.shape[1])
    slopes = jnp.tensordot(amplitudes, cells.slopes, 1)
    # Beyond two e-folds in a bin, the first order says nothing.
    inside = jnp.tensordot(cells.moments, contents[:, None] * jnp.clip(slopes, -2.0, 2.0), 2)
    variance = cells.doubts @ (contents**2 * ((slopes**2).sum(axis=1) + cells.least_slopes**2))
    return inside, variance, (cells.displacements * contents * jnp.abs(slopes).sum(axis=1)).T


def _variance_bound(weights: Array) -> Float[Array, " reco"]:
    """Variances of independent counts that are in no direction more certain than counts with these weights."""
    if weights.ndim == 1:
        return 1 / weights
    covariance = inverse_and_logdet(weights)[0]
    errors = jnp.sqrt(diagonal(covariance))
    return errors * (jnp.abs(covariance) @ (1 / errors))
