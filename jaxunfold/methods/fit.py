"""Fitting a model to counts."""

from __future__ import annotations

from typing import cast

from jaxunfold._core import ArrayLike, InputError, compiled, replace
from jaxunfold.detector import CountsLike
from jaxunfold.methods.minimum import solved
from jaxunfold.methods.unfold.linear import linear_fit
from jaxunfold.methods.unfold.model import LinearModel
from jaxunfold.model import Experiment, Model
from jaxunfold.results import PROPAGATED, Fit
from jaxunfold.solver.batching import lanes_for, map_batched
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
    experiment = Experiment.single(model, counts)
    with blas_threads_for(model.size):
        result = _fit_experiment(model.bare, experiment).labelled(model, experiment)
    if covariance == "propagated":
        result = replace(result, covariance_kind=PROPAGATED, covariance=result.propagated())
    return result.checked()


def fit_each(model: Model, counts: ArrayLike, *, off_counts: ArrayLike | None = None) -> Fit:
    """Fit each row of `counts[toy, reco]`, on all cores or devices. The result has a leading axis.

    Nothing warns: read `.converged`. `off_counts[toy, reco]` replace those of an `OffRegion`.
    """
    experiments = Experiment.stacked(model, counts, off_counts)
    lanes = lanes_for(model.floats_per_fit)
    return map_batched(fit_experiment, model.bare, experiments, lanes=lanes, rounds=ROUNDS, progress="fits").labelled(
        model, experiments
    )


def fit_experiment(model: Model, experiment: Experiment) -> Fit:
    """One whole fit, for use inside compiled code."""
    if isinstance(model, LinearModel):
        # The result of that one model is an `Unfolding`, which has no parameters or shape.
        model, misfit, _ = experiment.prepared(model)
        return cast(Fit, linear_fit(model, model.design, misfit).constrained())
    return solved(experiment.problem(model))


_fit_experiment = compiled(fit_experiment)
