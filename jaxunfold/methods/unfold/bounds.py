"""`assume="falling"` and `"nothing"`: strict bounds as a result."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    Float,
    InputError,
    compiled,
    dense,
    diagonal_of,
    is_traced,
    ratio,
    replace,
    warn,
)
from jaxunfold.detector import Binning, Boxes, finite_edges
from jaxunfold.methods.unfold.cells import Cells
from jaxunfold.methods.unfold.design import cell_matrix
from jaxunfold.methods.unfold.linear import Unfolding
from jaxunfold.methods.unfold.model import LinearModel
from jaxunfold.methods.unfold.strict import StrictBounds
from jaxunfold.model import Experiment
from jaxunfold.results import ONE_SIGMA, POOR_FIT, Ends, Estimate, Intervals, Labels, Record, Step, with_unseen_flagged

# `significance` is read off the bounds at these numbers of standard deviations.
SIGNIFICANCES = np.linspace(0.02, 8.0, 58)
# The nuisances' effects are taken anew at each best fit, until it changes the chi2 of the counts by less than this.
SETTLED = 0.01
MOST_ROUNDS = 12


class StrictIntervals(Intervals):
    """The bounds on `factors` times the bins of `bounds`."""

    bounds: StrictBounds
    factors: Float[Array, " bin"]

    def ends(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"], level: float) -> Ends:
        low, high = self.bounds.interval(level)
        return self.factors * low, np.where(self.factors > 0, self.factors, np.inf) * np.maximum(high, TINY)

    def significance(self, values: Float[Array, "... bin"], errors: Float[Array, "... bin"]) -> Float[Array, "... bin"]:
        """The most standard deviations, up to 8, at which the lower bound is still above zero."""
        from scipy.special import erf

        above = np.array([self.bounds.interval(level)[0] > 0 for level in erf(SIGNIFICANCES / np.sqrt(2))])
        return (above * SIGNIFICANCES[:, None]).max(axis=0)

    def covariance(self) -> Float[Array, "bin bin"]:
        low, high = self.ends(self.factors, self.factors, ONE_SIGMA)
        return np.diag(((high - low) / 2) ** 2)

    def mapped(self, step: Step, values: Float[Array, "... bin"]) -> Intervals:
        matrix = dense(step.matrix)
        if step.total_weights is not None or not step.keeps_sign(0 * values).all():
            raise InputError("strict bounds can be merged and scaled by positive factors, but not transformed")
        if step.merges or matrix.shape[0] != matrix.shape[1]:
            return StrictIntervals(
                replace(self.bounds, report=matrix * self.factors @ self.bounds.report), np.ones(len(matrix))
            )
        return StrictIntervals(self.bounds, matrix @ self.factors)


def strict_bounds(start: Unfolding, cells: Cells, inner: Binning) -> Estimate:
    """The bounds for the counts of the default unfolding `start`, whose cells inside the true range are `inner`."""
    if is_traced(start):
        raise InputError(f'assume="{start.assume}" cannot run under jit, vmap or grad: use "resolved" there')
    model = start.model
    shares = np.maximum(cells.report, 0.0)
    contents = start.values @ ratio(shares, shares.sum(axis=1, keepdims=True))
    without_signal = _inputs(model.bare, cells, start.experiment, 0 * contents).shifts
    runs, widths = _falling(inner, len(contents)) if start.assume == "falling" else ([], None)
    # A spectrum rises from an open first bin, so the cells of open bins are not held to fall.
    if (sizes := model.response.true_bins.widths) is not None:
        runs = [run[np.isfinite(sizes) @ cells.to_true[:, run] > 0.5] for run in runs]
    report = np.pad(dense(model.bins.overlap(inner)), ((0, 0), (0, len(contents) - inner.size)))
    signed = model.likelihood.signed or (model.off is None and start.experiment.measured.cancelled().any())
    for _ in range(MOST_ROUNDS):
        inputs = _inputs(model.bare, cells, start.experiment, contents)
        bounds = StrictBounds(
            np.maximum(inputs.matrix, 0.0),
            start.counts,
            report,
            background=inputs.background if signed else np.maximum(inputs.background, 0.0),
            dispersion=None if signed else inputs.dispersion,
            extra_variance=np.maximum(inputs.extra_variance, 0.0),
            covariance=inputs.covariance if signed else None,
            shifts=inputs.shifts,
            proportional=(inputs.shifts != without_signal).any(axis=1),
            runs=runs,
            widths=widths,
        )
        moved = ratio((inputs.matrix @ (bounds.best() - contents)) ** 2, start.refolding.variance)
        contents = bounds.best()
        if not model.sources.size or moved.sum() < SETTLED:
            break
    goodness = bounds.goodness()
    described = bool(goodness.p_value >= POOR_FIT)
    if not described:
        warn(f"no spectrum that obeys the assumption describes the counts ({goodness}), so the bounds do not hold")
    intervals = StrictIntervals(bounds, np.ones(model.bins.size))
    values = bounds.report @ contents
    total = intervals.covariance()
    record = Record(
        converged=described,
        unmeasured=np.isinf(np.diagonal(total)),
        at_zero=values <= 0,
        efficiency=start.record.efficiency,
        simulated=start.record.simulated,
        refolding=start.refolding._replace(expected=bounds.matrix @ contents + bounds.background, goodness=goodness),
        reco_bins=model.response.reco_bins,
        intervals=intervals,
    )
    status = "converged" if described else "FAILED: the counts contradict the assumption"
    labels = Labels("Strict bounds", assume=start.assume, facts=(("status", status),))
    result = Estimate(values, total, model.bins, "none: errors are half the 68% bounds", labels=labels, record=record)
    return with_unseen_flagged(result, has_limits=True)


def _falling(bins: Binning, cells: int) -> tuple[list[np.ndarray], Array | None]:
    """The runs along which the density never rises, and the cells' widths. An open bin has no density."""
    if any(isinstance(part, Boxes) and part.ndim > 1 for part in bins.species):
        raise InputError('assume="falling" needs true bins along one axis: use "nothing"')
    widths = np.ones(cells)
    runs = []
    for (numbers,), edges in bins.lines():
        widths[numbers] = np.diff(finite_edges(edges))
        runs.append(numbers[np.isfinite(np.diff(edges))])
    return runs, widths


class _Inputs(NamedTuple):
    """The arguments of `StrictBounds` that come from the model."""

    matrix: Float[Array, "reco cell"]
    background: Float[Array, " reco"]
    dispersion: Float[Array, " reco"]
    covariance: Array
    extra_variance: Float[Array, " reco"]
    shifts: Float[Array, "source reco"]


@compiled
def _inputs(model: LinearModel, cells: Cells, experiment: Experiment, contents: Float[Array, " cell"]) -> _Inputs:
    """Linear about these `contents`, and about the centres of the nuisances' priors."""
    sources = model.sources
    model, misfit, _ = experiment.prepared(model)
    values = cells.to_true @ contents
    spectrum = (values, sources.centres, cells.detail @ contents)
    expected = model.smear(*spectrum)
    background = model.smear(0 * values, sources.centres) + model.off_mean
    prediction = model.prediction_variance(values)
    extra = 0 * expected if prediction is None else prediction
    if model.off is not None and not model.likelihood.signed:
        # A channel without off counts may still have a background, as its neighbours show.
        pooled = diagonal_of(misfit.covariance(0 * expected)) / (1 + model.off.alpha)
        extra += model.off.alpha * jnp.maximum(model.off.mean, pooled)
    shifts = [
        model.design.bin_width_shift.mean[None],
        misfit.unfitted(expected),
        model.unresolved_shifts(values, spectrum[2]),
    ]
    shifts.append(model.nuisance_jacobian(*spectrum) * sources.spread[:, None] if sources.size else None)
    return _Inputs(
        matrix=cell_matrix(model, cells, sources.centres),
        background=background,
        dispersion=misfit.dispersion + 0 * expected,
        covariance=misfit.covariance(expected),
        extra_variance=extra,
        shifts=jnp.concatenate([rows for rows in shifts if rows is not None]),
    )
