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
    r"""The spectrum that fits the counts best under a model that you state, with its uncertainty.

    It minimises

    $$
    \mathrm{misfit}(\mu, n) + \mathrm{penalty}(f) + \mathrm{constraint}(\xi)
    $$

    where n are the counts, and μ those expected of the spectrum f and the nuisances ξ, whose priors give the last term.
    The errors allow for the bias of this penalty and for no other, so a feature that it forbids is smoothed away. See
    "The model of `fit`, `scan` and `sample`" in the manual.

    It warns if the fit fails, if the detector does not see a bin, or if the p-value is below 0.0001. It works under
    `jit`, `vmap` and `grad`, where nothing can warn, so read `converged` there.

    Args:
        model: the response, with the penalty, the likelihood, the backgrounds and the systematics.
        counts: the data in each reco bin, as an array, a histogram, or what `response.count` returns.
        covariance: "hessian" for the inverse of the exact Hessian, which allows for the penalty's bias. "propagated"
            gives only the scatter of the values between experiments, as TUnfold reports. That covers too seldom
            unless you add a `non_closure`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> print(result.values.round(), result.errors.round(1))
        [100. 200.] [15.5 18.5]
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
    """`fit` for each row of counts, on all cores or devices.

    Nothing warns, so read `converged` and `p_value`.

    Args:
        model: as for `fit`. It is the same for all rows.
        counts: an array [row, reco], or `Counts` of that shape.
        off_counts: an array [row, reco], which replaces the counts of the model's `OffRegion` in each row.

    Returns:
        A batch of fits, whose arrays have a leading axis. `result[k]` is the fit of row k.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.fit_each(ju.Model(response), [[150, 150], [120, 80]]).values.round())
        [[100. 200.]
         [100. 100.]]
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
