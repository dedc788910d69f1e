"""Fitting a model to counts."""

import contextlib
from typing import Any

from jaxunfold._core.arrays import ArrayLike, is_traced, name_bins, replace, require_x64, to_host
from jaxunfold._core.compiling import compiled
from jaxunfold.errors import InputError, warn
from jaxunfold.model.model import Model
from jaxunfold.model.spectra.base import Bins
from jaxunfold.model.trial import Trial, lanes_of
from jaxunfold.results.fit import Fit
from jaxunfold.results.outcome import Outcome, outcome
from jaxunfold.solver.batching import map_batched, one_blas_thread
from jaxunfold.solver.newton import ADVICE, Status
from jaxunfold.solver.optimum import optimum

# From this many parameters on, a Cholesky factorisation gains from several threads.
SHARED_FACTORISATION = 1000


def fit(model: Model, counts: Any, *, covariance: str = "hessian") -> Fit:
    """The spectrum that minimises the model's objective, with its uncertainty.

    Works under `jit`, `vmap` and `grad`, where it reports through `.converged` instead of warning.

    Args:
        counts: per reco bin: an array, a histogram, or what `response.count` returns.
        covariance: "hessian" for the inverse Hessian, which allows for the penalty's bias, or
            "propagated" for the scatter of the values over experiments alone, as TUnfold reports.
    """
    require_x64()
    if covariance not in ("hessian", "propagated"):
        raise InputError(f'covariance must be "hessian" or "propagated", not {covariance!r}')
    trial = Trial.single(model, counts)
    with one_blas_thread() if model.spectrum.size < SHARED_FACTORISATION else contextlib.nullcontext():
        result = Fit.of(model, trial, to_host(_fit(model.bare(), trial)))
    if covariance == "propagated":
        result = replace(result, covariance=result.propagated(), covariance_kind="propagated (no bias term)")
    return checked(result)


def fit_each(model: Model, counts: ArrayLike, *, off_counts: ArrayLike | None = None) -> Fit:
    """Fit each row of `counts[toy, reco]`, on all cores or devices. The result has a leading axis.

    Nothing warns: read `.converged`. `off_counts[toy, reco]` replace those of an `OffRegion`.
    """
    require_x64()
    trials = Trial.stacked(model, counts, off_counts)
    found = map_batched(_fit, model.bare(), trials, lanes=lanes_of(model), rounds=16, progress="fits")
    return Fit.of(model, trials, found)


@compiled
def _fit(model: Model, trial: Trial) -> Outcome:
    problem = trial.problem(model)
    x, status, _ = optimum(problem)
    return outcome(problem, x, status)


def checked(result: Fit) -> Fit:
    """Warns of all that is wrong with a concrete fit."""
    if is_traced(result):
        return result
    if isinstance(result.model.spectrum, Bins) and result.unmeasured.any():
        how = "nothing is known of it" if result.model.regularizer is None else "only the regularizer fills it"
        warn(f"true {name_bins(result.unmeasured)} unmeasured: the response's column is zero, so {how}")
    if not result.converged:
        warn(f"the fit failed: {ADVICE[Status(int(result.status))]}")
    else:
        result.goodness.warn_if_poor()
    return result
