"""The numbers of a finished fit, as compiled code returns them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxunfold._core.arrays import Array
from jaxunfold.model.likelihoods import PoissonMisfit
from jaxunfold.model.problem import Problem
from jaxunfold.results.uncertainty import Laplace, fitted_dof, laplace, probed_dof, values_covariance
from jaxunfold.solver.newton import Status


class Outcome(NamedTuple):
    """Both covariances are None without a Hessian. `effective_counts` are infinite for normal bins."""

    params: Array
    status: Array
    values: Array
    covariance: Array | None
    parameter_covariance: Array | None
    objective: Array
    deviance: Array
    fitted_dof: Array
    expected: Array
    effective_counts: Array


def outcome(problem: Problem, x: Array, status: Array, normal: Laplace | None = None) -> Outcome:
    model, misfit = problem.model, problem.misfit
    if model.hessian_free:
        covariance, parameter_covariance, dof = None, None, probed_dof(*lax.stop_gradient((problem, x)))
    else:
        normal = normal or laplace(problem, x)
        covariance, parameter_covariance = values_covariance(problem, x, normal), normal.covariance
        dof = fitted_dof(problem, x, normal)
        status = jnp.where((status == Status.CONVERGED) & normal.singular, Status.SINGULAR, status)
    expected = model.expected(x)
    unpenalised, total = misfit(expected) + problem.constraint(x), misfit.total(expected)
    return Outcome(
        params=x,
        status=status,
        values=model.values(x),
        covariance=covariance,
        parameter_covariance=parameter_covariance,
        objective=unpenalised + model.penalty(x),
        deviance=2 * unpenalised,
        fitted_dof=dof,
        expected=total,
        effective_counts=misfit.share * total if isinstance(misfit, PoissonMisfit) else jnp.full(len(total), jnp.inf),
    )
