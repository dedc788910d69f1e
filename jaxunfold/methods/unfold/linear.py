"""The result of `unfold`: the values of its linear fit, their gain, and what each source of error does to them."""

from __future__ import annotations

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp

from jaxunfold._core import (
    Array,
    Bool,
    Float,
    diagonal,
    diagonal_of,
    is_traced,
    name_bins,
    outer,
    replace,
    sandwich,
    warn,
    weigh,
)
from jaxunfold.methods.unfold.least_squares import LeastSquares, goodness_of
from jaxunfold.methods.unfold.model import Design, LinearModel
from jaxunfold.methods.unfold.nonnegative import nonnegative
from jaxunfold.model import Experiment, Misfit, Model
from jaxunfold.results import (
    BIN_WIDTH,
    ONE_SIGMA,
    REGULARISATION,
    STATISTICAL,
    CountIntervals,
    Ends,
    Fitted,
    Labels,
    Linearisation,
    Record,
    Refolding,
    noise_of,
    propagated,
    same_sign_shifts_of,
    with_unseen_flagged,
)
from jaxunfold.solver.newton import Status


class Unfolding(Fitted):
    """The result of `unfold`.

    Attributes:
        offset_covariance: what the scatter of `smearing_offset` adds to that of the values less a smeared theory.
    """

    model: LinearModel = eqx.field(kw_only=True, default=None)
    offset_covariance: Float[Array, "... bin bin"] | float = eqx.field(kw_only=True, default=0.0)

    def comparison_covariance(self) -> Float[Array, "bin bin"]:
        return self.propagated() + self.offset_covariance

    def labelled(self, model: Model, experiment: Experiment) -> Self:
        intervals = self.record.intervals
        assert isinstance(model, LinearModel) and isinstance(intervals, CountIntervals)
        unmeasured = model.design.unmeasured
        record = self.record._replace(
            unmeasured=unmeasured,
            at_zero=((self.values <= 0) | (intervals.centre <= intervals.slope / 3)) & ~unmeasured,
            efficiency=model.design.folding.sum(axis=0) if model.design.efficiency is None else model.design.efficiency,
            simulated=None if model.response.simulated is None else model.design.simulated,
            reco_bins=model.response.reco_bins,
            modes=model.modes,
        )
        labels = self.labels._replace(assume=model.assume, nuisances=model.sources.labels, resolution=model.resolution)
        named = replace(self, bins=model.bins, labels=labels, record=record, model=model, experiment=experiment)
        return with_unseen_flagged(named, has_limits=True)

    def checked(self) -> Self:
        if not is_traced(self.status, self.record.unmeasured, self.refolding.goodness):
            if self.model.design.unmeasured.any():
                bins = name_bins(self.model.design.unmeasured)
                warn(f"true {bins} unmeasured: the response's column is zero, so nothing is known of it")
            self.refolding.goodness.warn_unless_good(self.status)
        return self

    def _linearised(self) -> tuple[Linearisation, Linearisation]:
        whole = super(Fitted, self).linearisation
        return whole, whole._replace(sources={k: part for k, part in whole.sources.items() if k != REGULARISATION})

    def profile_interval(self, level: float = ONE_SIGMA) -> Ends:
        """`interval`, whose skew is that of the counts' likelihood. The objective, a parabola, has none."""
        return self.interval(level)


class Unconstrained(NamedTuple):
    """A result whose values may be negative, with the rest of what `nonnegative` takes."""

    result: Unfolding
    folding: Float[Array, "reco bin"]
    normalisation: Float[Array, "source reco"] | None
    classes: Bool[Array, ""] | bool

    def constrained(self) -> Unfolding:
        """With a fixed prior the values stay linear in the counts."""
        may_be_negative = is_traced(self.result.values) or (self.result.values < 0).any()
        return nonnegative(*self) if may_be_negative and not self.result.labels.fixed_prior else self.result


def linear_fit(
    model: LinearModel, design: Design, misfit: Misfit, status: Array | int = Status.CONVERGED
) -> Unconstrained:
    """The values R x + mean, with the gain G = R C J' W.

    The prior allows the bias R C C R'. Every other source is G times its change of the counts. `status` is that of the
    searches which led to the design.
    """
    fit = LeastSquares.of(model, design, misfit)
    sources = model.sources
    nuisances = design.held if design.moved is None else design.held + design.moved
    values = design.in_bins(fit.x)
    cross = design.in_bins.modes @ fit.covariance
    gain = weigh(fit.weights, fit.jacobian @ cross.T).T
    # The variances are those at the fitted spectrum, so the pilot need only be roughly right.
    noise = noise_of(model, misfit, fit.spectrum[0], jnp.maximum(fit.expected, 0.0))
    width_shift = design.bin_width_shift(fit.x)
    by_width = outer(gain @ width_shift, gain @ width_shift)
    if design.bin_width_spread is not None and design.bin_width_variance is not None:
        spread = gain @ design.bin_width_spread.T
        by_width += spread @ spread.T + gain * design.bin_width_variance @ gain.T
    errors = Linearisation(
        propagated(model, fit.spectrum[0], gain, noise) | {REGULARISATION: cross @ cross.T, BIN_WIDTH: by_width}
    )
    unfitted = [width_shift[None]]
    if (normalisation := misfit.unfitted(fit.expected)) is not None:
        unfitted.append(normalisation)
        errors = errors.adding(STATISTICAL, gain @ normalisation.T @ (normalisation @ gain.T))
    nuisance_errors = jnp.linalg.norm(design.held_root, axis=1)
    if sources.size:
        changes = model.nuisance_jacobian(*fit.spectrum)
        unfitted.append(design.held_root.T @ changes)
        errors = errors._replace(slopes=-changes @ gain.T, nuisance_covariance=design.held_root @ design.held_root.T)
    unresolved = model.unresolved_shifts(fit.spectrum[0], fit.spectrum[2])
    unfitted += [] if unresolved is None else [unresolved]
    errors = errors.with_sample_noise(model, fit.spectrum[0], unresolved, gain)
    if sources.has_even_part:
        up, down = (model.nuisance_steps(side * nuisance_errors, *fit.spectrum) - fit.expected for side in (1, -1))
        errors = errors._replace(same_sign_shifts=same_sign_shifts_of(values, gain, up, down))

    scatter = diagonal_of(noise[STATISTICAL])
    intervals = CountIntervals.of(model, values, gain, design.folding, misfit.dispersion, scatter, design.one_count)
    # No bin is known to better than one event.
    least = jnp.maximum(intervals.slope**2 - diagonal(errors.covariance()), 0.0)
    errors = errors.adding(REGULARISATION, jnp.diag(jnp.where(design.unmeasured, jnp.inf, least)))
    errors = errors.with_gain(gain, values, design.folding, misfit.counts - fit.expected - model.off_mean)

    constraint = sources.precision @ nuisances**2
    goodness = goodness_of(fit, model, design, misfit, jnp.concatenate(unfitted), constraint)
    # The offset holds the shape that was fitted inside the bins, so a comparison follows the counts by another gain.
    compared = gain @ design.folding @ gain
    compared += weigh(fit.weights, fit.jacobian @ (cross @ fit.covariance).T).T
    offset_covariance = sum(sandwich(compared, part) - sandwich(gain, part) for part in noise.values())
    variance = sum(map(diagonal_of, noise.values()), jnp.zeros(()))
    status = jnp.where((status == Status.CONVERGED) & ~fit.regular, Status.SINGULAR, status)
    record = Record(
        converged=status == Status.CONVERGED,
        refolding=Refolding(misfit.counts, fit.expected + misfit.counts - fit.excess, variance, goodness),
        nuisances=sources.fitted(sources.centres + sources.widths * nuisances, nuisance_errors),
        linearisation=errors,
        intervals=intervals,
    )
    objective = (fit.slope(model) @ (fit.expected - fit.excess) + fit.x @ fit.x + constraint) / 2
    kind = "scatter, and the bias that the assumption allows"
    labels = Labels(fixed_prior=design.weights is not None)
    fields = (values, errors.covariance(), None, kind, status, objective)
    result = Unfolding(*fields, labels=labels, record=record, offset_covariance=offset_covariance)
    return Unconstrained(result, design.folding, normalisation, design.classes)
