"""The linear fit of `unfold`: least squares about a pilot, under a normal prior."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp

from jaxunfold._core import (
    TINY,
    Array,
    Bool,
    Float,
    add_diagonal,
    diagonal,
    diagonal_of,
    inverse_and_logdet,
    is_traced,
    memoized,
    name_bins,
    outer,
    replace,
    warn,
    weigh,
)
from jaxunfold.detector import Binning, Response
from jaxunfold.methods.unfold.nonnegative import nonnegative
from jaxunfold.model import BINS, BackgroundLike, Deviance, Experiment, Likelihood, Misfit, Model, Systematic
from jaxunfold.results import (
    BIN_WIDTH,
    ONE_SIGMA,
    REGULARISATION,
    SINGULAR_INFLATION,
    STATISTICAL,
    CountIntervals,
    Ends,
    Fitted,
    Goodness,
    Labels,
    Linearisation,
    Record,
    Refolding,
    deviance_relief,
    noise_of,
    propagated,
    same_sign_shifts_of,
)
from jaxunfold.solver.newton import Status


class Affine(NamedTuple):
    """x -> mean + modes @ x."""

    mean: Float[Array, " row"]
    modes: Float[Array, "row mode"]

    def __call__(self, x: Float[Array, " mode"]) -> Float[Array, " row"]:
        return self.mean + self.modes @ x

    def through(self, matrix: Float[Array, "other row"]) -> Affine:
        return Affine(matrix @ self.mean, matrix @ self.modes)


class Design(NamedTuple):
    """All that is fixed before the linear fit. The prior makes the amplitudes x of its modes standard normal.

    Attributes:
        in_true_bins, in_bins: the events in the response's true bins, and in the reported ones.
        in_counts: what the shape inside the true bins, and the feed-in's own shape, add to the signal.
        folding: the signal that one more event in a reported bin gives.
        bin_width_shift: one standard deviation of what the response's bin width may do to the signal.
        unmeasured: the reported bins that the response does not see.
        one_count: the events in a reported bin that give one count, below which no limit is scaled; or zero.
        pilot: the expected counts that set the weights.
        least_variance: is added to each reco bin's, so that no empty one looks exact.
        held, held_root: the nuisances z, and a root of their covariance, `held_root @ held_root.T`.
    """

    in_true_bins: Affine
    in_counts: Affine
    in_bins: Affine
    folding: Float[Array, "reco bin"]
    bin_width_shift: Affine
    unmeasured: Bool[Array, " bin"]
    one_count: Float[Array, " bin"]
    pilot: Float[Array, " reco"]
    least_variance: Float[Array, " reco"]
    held: Float[Array, " nuisance"]
    held_root: Float[Array, "nuisance nuisance"]


class LinearModel(Model):
    """The model of `unfold`. Once it has a `design`, `fit` unfolds any counts with that same prior."""

    reported_bins: Binning
    assume: str = eqx.field(static=True)
    design: Design

    is_linear: ClassVar[bool] = True

    def __init__(
        self,
        response: Response,
        likelihood: Likelihood,
        background: BackgroundLike | None,
        systematics: Systematic | Sequence[Systematic],
        assume: str,
        reported_bins: Binning | None = None,
        design: Design | None = None,
    ):
        # The cells hold the events from outside the true range, which therefore need no nuisances.
        self._set_folding(response, likelihood, background, systematics, feed_in=False)
        self.regularizer = None
        self.spectrum = BINS
        self.hessian_free = False
        self.assume = assume
        self.reported_bins = reported_bins or response.true_bins
        self.design = design  # type: ignore[assignment]

    @memoized
    def bare(self) -> LinearModel:
        return replace(super().bare, reported_bins=None, assume="")

    @property
    def bins(self) -> Binning:
        return self.reported_bins

    @property
    def size(self) -> int:
        return 0 if self.design is None else self.design.in_bins.modes.shape[-1]

    def summary(self) -> dict[str, str]:
        return super().summary() | {"spectrum": f"linear, in {self.size} modes", "regularizer": "the prior of unfold"}


class Unfolding(Fitted):
    """The result of `unfold`."""

    model: LinearModel = eqx.field(kw_only=True, default=None)

    def labelled(self, model: Model, experiment: Experiment) -> Self:
        intervals = self.record.intervals
        assert isinstance(model, LinearModel) and isinstance(intervals, CountIntervals)
        unmeasured = model.design.unmeasured
        record = self.record._replace(
            unmeasured=unmeasured,
            at_zero=((self.values <= 0) | (intervals.centre <= intervals.slope / 3)) & ~unmeasured,
            efficiency=model.design.folding.sum(axis=0),
            reco_bins=model.response.reco_bins,
        )
        labels = Labels(assume=model.assume, nuisances=model.sources.labels)
        return replace(self, bins=model.bins, labels=labels, record=record, model=model, experiment=experiment)

    def checked(self) -> Self:
        if not is_traced(self.status, self.record.unmeasured, self.refolding.goodness):
            if self.unmeasured.any():
                bins = name_bins(self.unmeasured)
                warn(f"true {bins} unmeasured: the response's column is zero, so nothing is known of it")
            self.refolding.goodness.warn_unless_good(self.status)
        return self

    def _linearised(self) -> tuple[Linearisation, Linearisation]:
        whole = super(Fitted, self).linearisation
        return whole, whole._replace(sources={k: part for k, part in whole.sources.items() if k != REGULARISATION})

    def profile_interval(self, level: float = ONE_SIGMA) -> Ends:
        """`interval`, whose skew is that of the counts' likelihood. The objective, a parabola, has none."""
        return self.interval(level)


def normal_counts(misfit: Misfit, pilot: Float[Array, " reco"], least_variance: Array) -> tuple[Array, Array]:
    """The counts less any measured background, and their weights W: one step of Fisher scoring from the `pilot`."""
    if misfit.is_quadratic:
        return misfit.counts - misfit.total(0 * pilot), misfit.information(pilot)
    # Where nothing is expected, the slope would be 0 / 0.
    start = pilot + TINY
    return start - misfit.slope(start) / misfit.information(start), 1 / (1 / misfit.information(pilot) + least_variance)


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
    def of(cls, model: Model, design: Design, misfit: Misfit) -> LeastSquares:
        excess, weights = normal_counts(misfit, design.pilot, design.least_variance)
        xi = model.sources.centres + model.sources.widths * design.held
        signal = model.matrix_at(xi) @ design.in_true_bins.modes + design.in_counts.modes
        jacobian = (signal.T * model.signal_weights(xi)).T
        weighted = weigh(weights, jacobian).T
        hessian = add_diagonal(weighted @ jacobian, jnp.ones(len(weighted)))
        covariance = inverse_and_logdet(hessian)[0]
        at_pilot = model.smear(design.in_true_bins.mean, xi, design.in_counts.mean)
        x = covariance @ (weighted @ (excess - at_pilot))
        # A second step mends the rounding of the first.
        x += covariance @ (weighted @ (excess - at_pilot - jacobian @ x) - x)
        regular = jnp.all(diagonal(covariance) * diagonal(hessian) < SINGULAR_INFLATION)
        spectrum = (design.in_true_bins(x), xi, design.in_counts(x))
        return cls(excess, weights, jacobian, covariance, x, spectrum, at_pilot + jacobian @ x, regular)


class Unconstrained(NamedTuple):
    """A result whose values may be negative, with the rest of what `nonnegative` takes."""

    result: Unfolding
    folding: Float[Array, "reco bin"]
    normalisation: Float[Array, "source reco"] | None

    def constrained(self) -> Unfolding:
        return nonnegative(*self) if is_traced(self) or (self.result.values < 0).any() else self.result


def linear_fit(model: Model, design: Design, misfit: Misfit, status: Array | int = Status.CONVERGED) -> Unconstrained:
    """The values R x + mean, with the gain G = R C J' W.

    The prior allows the bias R C C R'. Every other source is G times its change of the counts. `status` is that of the
    searches which led to the design.
    """
    fit = LeastSquares.of(model, design, misfit)
    sources = model.sources
    values = design.in_bins(fit.x)
    cross = design.in_bins.modes @ fit.covariance
    gain = weigh(fit.weights, fit.jacobian @ cross.T).T
    # The variances are those at the fitted spectrum, so the pilot need only be roughly right.
    noise = noise_of(model, misfit, fit.spectrum[0], jnp.maximum(fit.expected, 0.0))
    width_shift = design.bin_width_shift(fit.x)
    errors = Linearisation(
        propagated(model, fit.spectrum[0], gain, noise)
        | {REGULARISATION: cross @ cross.T, BIN_WIDTH: outer(gain @ width_shift, gain @ width_shift)}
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
    if sources.has_even_part:
        up, down = (model.nuisance_steps(side * nuisance_errors, *fit.spectrum) - fit.expected for side in (1, -1))
        errors = errors._replace(same_sign_shifts=same_sign_shifts_of(values, gain, up, down))

    scatter = diagonal_of(noise[STATISTICAL])
    intervals = CountIntervals.of(model, values, gain, design.folding, misfit.dispersion, scatter, design.one_count)
    # No bin is known to better than one event.
    least = jnp.maximum(intervals.slope**2 - diagonal(errors.covariance()), 0.0)
    errors = errors.adding(REGULARISATION, jnp.diag(jnp.where(design.unmeasured, jnp.inf, least)))
    errors = errors.with_gain(gain, values, design.folding, misfit.counts - fit.expected - model.off_mean)

    slope = weigh(fit.weights, fit.expected - fit.excess)
    deviance = misfit.deviance(fit.expected) if misfit.is_quadratic else _pearson(misfit, design, fit)
    relief = deviance_relief(jnp.concatenate(unfitted), slope, fit.weights, fit.jacobian, fit.covariance)
    statistic = jnp.maximum(deviance.value + sources.precision @ design.held**2 - relief, 0.0)
    goodness = Goodness.of(deviance._replace(value=statistic), jnp.maximum(len(fit.x) - jnp.trace(fit.covariance), 0.0))
    variance = sum(map(diagonal_of, noise.values()), jnp.zeros(()))
    status = jnp.where((status == Status.CONVERGED) & ~fit.regular, Status.SINGULAR, status)
    record = Record(
        converged=status == Status.CONVERGED,
        refolding=Refolding(misfit.counts, fit.expected + misfit.counts - fit.excess, variance, goodness),
        nuisances=sources.fitted(fit.spectrum[1], nuisance_errors),
        linearisation=errors,
        intervals=intervals,
    )
    objective = (slope @ (fit.expected - fit.excess) + fit.x @ fit.x + sources.precision @ design.held**2) / 2
    kind = "scatter, and the bias that the assumption allows"
    result = Unfolding(values, errors.covariance(), None, kind, status, objective, record=record)
    return Unconstrained(result, design.folding, normalisation)


def _pearson(misfit: Misfit, design: Design, fit: LeastSquares) -> Deviance:
    """Pearson's statistic, with the pilot's variance or the fit's, whichever is larger."""
    information = misfit.information(jnp.maximum(fit.expected, 0.0))
    weights = jnp.minimum(fit.weights, information)
    # A bin with far less than one count expected adds next to nothing, and is that share of a degree of freedom.
    shares = weights / jnp.minimum(information, misfit.information(design.pilot))
    kurtosis = jnp.minimum(misfit.dispersion**2 * weights, 10.0)
    return Deviance(
        weights @ (fit.expected - fit.excess) ** 2, shares.sum(), shares @ (2 * shares + kurtosis), shares.sum()
    )
