"""Fitting a model to counts."""

from __future__ import annotations

from jaxunfold._core.arrays import ArrayLike, is_traced, name_bins, replace
from jaxunfold._core.compiling import compiled
from jaxunfold.detector.measured import CountsLike
from jaxunfold.errors import InputError, warn
from jaxunfold.methods.minimum import solved
from jaxunfold.model.model import Model
from jaxunfold.model.trial import Trial
from jaxunfold.results.fit import Fit
from jaxunfold.results.nonnegative import nonnegative
from jaxunfold.results.outcome import Outcome
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.newton import ADVICE, Status
from jaxunfold.solver.threads import blas_threads_for

# Small fits take less time than the call of a compiled function, so each call runs this many sets of lanes.
ROUNDS = 16


def fit(model: Model, counts: CountsLike, *, covariance: str = "hessian") -> Fit:
    """The spectrum that minimises misfit + penalty + the nuisances' constraints, with its uncertainty.

    Works under `jit`, `vmap` and `grad`, where it reports through `.converged` instead of warning.

    Args:
        counts: per reco bin: an array, a histogram, or what `response.count` returns.
        covariance: "hessian" for the inverse Hessian, which allows for the penalty's bias, or
            "propagated" for the scatter of the values over experiments alone, as TUnfold reports.
    """
    if covariance not in ("hessian", "propagated"):
        raise InputError(f'covariance must be "hessian" or "propagated", not {covariance!r}')
    trial = Trial.single(model, counts)
    with blas_threads_for(model.size):
        result = Fit.of(model, trial, finished(model, _solved(model.bare, trial)))
    if covariance == "propagated":
        result = replace(result, covariance=result.propagated(), covariance_kind="propagated (no bias term)")
    return checked(result)


def fit_each(model: Model, counts: ArrayLike, *, off_counts: ArrayLike | None = None) -> Fit:
    """Fit each row of `counts[toy, reco]`, on all cores or devices. The result has a leading axis.

    Nothing warns: read `.converged`. `off_counts[toy, reco]` replace those of an `OffRegion`.
    """
    trials = Trial.stacked(model, counts, off_counts)
    lanes = lanes_for(model.floats_per_fit)
    return Fit.of(
        model, trials, map_batched(fit_trial, model.bare, trials, lanes=lanes, rounds=ROUNDS, progress="fits")
    )


def fit_trial(model: Model, trial: Trial) -> Outcome:
    """One whole fit, for use inside compiled code."""
    return finished(model, _solved(model, trial))


@compiled
def _solved(model: Model, trial: Trial) -> Outcome:
    return solved(trial.problem(model))


def finished(model: Model, found: Outcome) -> Outcome:
    """With no negative values, if the model's fit can give them and its spectrum cannot have them."""
    reporting = model.spectrum.reporting
    return found if reporting is None else nonnegative(found, reporting.folding)


def checked(result: Fit) -> Fit:
    """Warns of all that is wrong with a concrete fit."""
    if is_traced(result.status, result.record.unmeasured):
        return result
    model = result.model
    if (model.spectrum.is_binned or result.assume) and result.unmeasured.any():
        filled = model.regularizer is not None and not result.assume
        how = "only the regularizer fills it" if filled else "nothing is known of it"
        warn(f"true {name_bins(result.unmeasured)} unmeasured: the response's column is zero, so {how}")
    if result.converged:
        result.refolding.goodness.warn_if_poor()
    else:
        warn(f"the fit failed: {ADVICE[Status(int(result.status))]}")
    return result
