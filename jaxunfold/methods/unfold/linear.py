"""The linear fit of `unfold`: least squares about a pilot, under a normal prior."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    Bool,
    Extra,
    Float,
    Int,
    add_diagonal,
    diagonal,
    diagonal_of,
    inverse_and_logdet,
    is_traced,
    memoized,
    name_bins,
    outer,
    ratio,
    replace,
    sandwich,
    warn,
    weigh,
)
from jaxunfold.detector import Binning, Response
from jaxunfold.methods.unfold.cells import cells_of
from jaxunfold.methods.unfold.nonnegative import nonnegative
from jaxunfold.model import BINS, BackgroundLike, Deviance, Experiment, Likelihood, Misfit, Model, SystematicsLike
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
    noise_of,
    propagated,
    same_sign_shifts_of,
    unfitted_step,
    with_unseen_flagged,
)
from jaxunfold.solver.newton import Status

# Reco bins are merged until they hold so many effective simulated events. With n, a fit that the background weights
# comes out low by 1 / n; with none, it loses the bin's counts.
LEAST_SIMULATED = 20.0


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
        bin_width_variance: what that width adds to each reco bin's variance on its own.
        bin_width_spread: more shifts like `bin_width_shift`, an independent one for each of the response's bins.
        efficiency, simulated, classes: those of the `Cells`, in the reported bins. Older files lack them.
        weights: those of the counts, where `prior_counts` have fixed them too.
        moved: how far the counts then move the nuisances from `held`. `in_counts` holds what that does to the signal.
    """

    in_true_bins: Annotated[Affine, "true"]
    in_counts: Annotated[Affine, "reco"]
    in_bins: Annotated[Affine, "bin"]
    folding: Float[Array, "reco bin"]
    bin_width_shift: Annotated[Affine, "reco"]
    unmeasured: Bool[Array, " bin"]
    one_count: Float[Array, " bin"]
    pilot: Float[Array, " reco"]
    least_variance: Float[Array, " reco"]
    held: Float[Array, " nuisance"]
    held_root: Float[Array, "nuisance nuisance"]
    bin_width_variance: Float[Array, " reco"] | None = None
    bin_width_spread: Float[Array, "source reco"] | None = None
    efficiency: Float[Array, " bin"] | None = None
    simulated: Float[Array, " bin"] | None = None
    classes: Bool[Array, ""] | bool = False
    weights: Float[Array, "reco reco"] | Float[Array, " reco"] | None = None
    moved: Float[Array, " nuisance"] | None = None


class LinearModel(Model):
    """The model of `unfold`. Once it has a `design`, `fit` unfolds any counts with that same prior.

    `groups` numbers the runs of reco bins that it merges, since the simulation has few events in each; or is None.
    """

    reported_bins: Binning
    assume: str = eqx.field(static=True)
    resolution: float = eqx.field(static=True)
    design: Design
    groups: Int[Array, " reco"] | None

    is_linear: ClassVar[bool] = True

    def __init__(
        self,
        response: Response,
        likelihood: Likelihood,
        background: BackgroundLike | None,
        systematics: SystematicsLike,
        assume: str,
        reported_bins: Binning | None = None,
        design: Design | None = None,
        resolution: float = 0.0,
    ):
        def columns() -> Float[Array, "reco cell"]:
            cells, _ = cells_of(
                response, None if reported_bins is None or reported_bins.size == response.shape[1] else reported_bins
            )
            return cells.matrix * cells.reference

        self._set_folding(response, likelihood, background, systematics, columns)
        self.groups = None if likelihood.signed else _groups(response, self.dataset_sizes, super()._unfed)
        self.regularizer = None
        self.spectrum = BINS
        self.hessian_free = False
        self.assume = assume
        self.resolution = resolution
        self.reported_bins = reported_bins or response.true_bins
        self.design = design  # type: ignore[assignment]

    def _constructor(self) -> Callable[..., Model]:
        return functools.partial(LinearModel, assume=self.assume, reported_bins=self.reported_bins)

    @memoized
    def bare(self) -> LinearModel:
        return replace(super().bare, reported_bins=None, assume="", resolution=0.0)

    @memoized
    def _unfed(self) -> Array | None:
        unfed = super()._unfed
        return unfed if unfed is None or self.groups is None else np.bincount(self.groups, ~unfed)[self.groups] == 0

    def padded(self, extra: Extra) -> Self:
        """Each new reco bin is a group of its own."""
        if self.groups is not None:
            first = sum(self.dataset_sizes)
            self = replace(self, groups=np.append(self.groups[:first], np.arange(first, len(self.groups))))
        return Model.padded(self, extra)

    def merged(self, rows: Float[Array, "reco ..."]) -> Float[Array, "reco ..."]:
        """With each group's mean in all of its bins. A gain made of such rows sees only the group's sum."""
        if self.groups is None:
            return rows
        sums, sizes = (jax.ops.segment_sum(each, self.groups, len(rows)) for each in (rows, jnp.ones_like(rows)))
        return ratio(sums, sizes)[self.groups]

    @property
    def bins(self) -> Binning:
        return self.reported_bins

    @property
    def size(self) -> int:
        return 0 if self.design is None else self.design.in_bins.modes.shape[-1]

    def summary(self) -> dict[str, str]:
        return super().summary() | {"spectrum": f"linear, in {self.size} modes", "regularizer": "the prior of unfold"}


def _groups(response: Response, sizes: tuple[int, ...], unfed: Array | None) -> Int[np.ndarray, " reco"] | None:
    """No group is longer than a true bin's share of its data set, but for bins that nothing else would fill."""
    if response.variance is None or response.simulated is None or is_traced(response):
        return None
    signal, variance = response.signal(response.simulated), response.signal_variance(response.simulated)
    assert variance is not None
    is_unfed = np.zeros(len(signal), bool) if unfed is None else unfed
    rows = zip(signal.tolist(), variance.tolist(), is_unfed.tolist(), strict=True)
    groups: list[int] = []
    for size in sizes:
        # Of the group that is being filled. A data set starts with none.
        length, total, squares, all_unfed = 0, 0.0, 0.0, False
        longest = size // response.shape[1] * variance[len(groups) : len(groups) + size].any()
        for own, own_squares, own_unfed in itertools.islice(rows, size):
            events = total**2 / squares if squares else 0.0
            # Beside a bin of very many events, an empty one is taken to be empty in nature too.
            adopts = all_unfed or (own_unfed and 0 < events < LEAST_SIMULATED**2)
            if not (adopts or (0 < length < longest and events < LEAST_SIMULATED)):
                length, total, squares, all_unfed = 0, 0.0, 0.0, True
            groups.append(len(groups) - length)
            length, total, squares, all_unfed = length + 1, total + own, squares + own_squares, all_unfed and own_unfed
    return np.array(groups) if len(set(groups)) < len(groups) else None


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

    slope = weigh(fit.weights, model.merged(fit.expected - fit.excess))
    shifts = model.merged(jnp.concatenate(unfitted).T).T
    step, cost = unfitted_step(shifts, slope, fit.weights, fit.jacobian, fit.covariance)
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
    statistic = jnp.maximum(deviance.value + sources.precision @ nuisances**2 + cost, 0.0)
    # Their squares have the mean sum(c^2), but only the variance 2 sum(c^4).
    narrowing = 1 - (jnp.trace(squared) - jnp.sum(squared**2)) / jnp.maximum(deviance.mean - dof, 1.0)
    goodness = Goodness.of(deviance._replace(value=statistic, variance=narrowing * deviance.variance), dof)
    # The offset holds the shape that was fitted inside the bins, so a comparison follows the counts by another gain.
    compared = gain @ design.folding @ gain
    compared += weigh(fit.weights, fit.jacobian @ (design.in_bins.modes @ squared).T).T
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
    objective = (slope @ (fit.expected - fit.excess) + fit.x @ fit.x + sources.precision @ nuisances**2) / 2
    kind = "scatter, and the bias that the assumption allows"
    labels = Labels(fixed_prior=design.weights is not None)
    fields = (values, errors.covariance(), None, kind, status, objective)
    result = Unfolding(*fields, labels=labels, record=record, offset_covariance=offset_covariance)
    return Unconstrained(result, design.folding, normalisation, design.classes)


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
