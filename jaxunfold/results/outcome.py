"""The numbers of a finished fit, as compiled code returns them."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array
from jaxunfold._core.linalg import diagonal_of
from jaxunfold._core.objective import add_diagonal, hessian_diagonal
from jaxunfold.model.problem import Problem
from jaxunfold.results import laplace
from jaxunfold.results.goodness import Goodness
from jaxunfold.results.intervals import CountIntervals
from jaxunfold.solver.newton import Status


class Outcome(NamedTuple):
    """The covariances and errors are None without a Hessian. `nuisance_errors` are in standard coordinates.

    `normalisation` holds the shifts of the values by the errors that the likelihood keeps out of the fit.
    """

    params: Float[Array, " parameter"]
    status: Int[Array, ""]
    values: Float[Array, " bin"]
    covariance: Float[Array, "bin bin"] | None
    parameter_covariance: Float[Array, "parameter parameter"] | None
    objective: Float[Array, ""]
    expected: Float[Array, " reco"]
    variance: Float[Array, " reco"]
    goodness: Goodness
    nuisance_errors: Float[Array, " nuisance"] | None
    intervals: CountIntervals | None
    normalisation: Float[Array, "source bin"] | None


def outcome(problem: Problem, x: Array, status: Array, normal: laplace.Laplace | None = None) -> Outcome:
    """Of the minimum x. Pass its `normal` approximation if that is at hand."""
    model = problem.model
    misfit = problem.misfit
    expected = model.expected(x)
    values = model.reported(x)
    terms = problem.terms(x, expected)
    deviance = misfit.deviance(expected)
    statistic = deviance.value + 2 * terms.constraint
    covariance = errors = intervals = normalisation = None
    if model.hessian_free:
        dof = laplace.probed_dof(*lax.stop_gradient((problem, x)))
    else:
        normal = normal or laplace.laplace(problem, x)
        covariance, gain, unfitted, _ = laplace.propagate(problem, x, normal)
        dof = laplace.fitted_dof(problem, x, normal)
        status = jnp.where((status == Status.CONVERGED) & normal.singular, Status.SINGULAR, status)
        errors = laplace.nuisance_errors(problem, normal) if model.sources.size else None
        if unfitted is not None:
            statistic = jnp.maximum(statistic - laplace.unfitted_relief(problem, x, normal, unfitted), 0.0)
        if (reporting := model.spectrum.reporting) is not None and gain is not None:
            intervals = CountIntervals(values, gain, misfit.dispersion * reporting.folding.T, reporting.one_count)
            normalisation = None if (shifts := misfit.unfitted(expected)) is None else shifts @ gain.T
            # No bin is known to better than one event.
            least = jnp.maximum(intervals.slope**2 - hessian_diagonal(covariance), 0.0)
            covariance = add_diagonal(covariance, jnp.where(reporting.unmeasured, jnp.inf, least))
    prediction = model.prediction_variance(model.values(x))
    return Outcome(
        params=x,
        status=status,
        values=values,
        covariance=covariance,
        parameter_covariance=None if normal is None else normal.covariance,
        objective=terms.total,
        expected=misfit.total(expected),
        variance=diagonal_of(misfit.covariance(expected)) + (0.0 if prediction is None else prediction),
        goodness=Goodness.of(deviance._replace(value=statistic), dof),
        nuisance_errors=errors,
        intervals=intervals,
        normalisation=normalisation,
    )
