"""What the Hessian at a minimum says: the covariance of the parameters, and the degrees of freedom that were fitted."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    Bool,
    Float,
    Operator,
    add_diagonal,
    damped,
    diagonal,
    for_flat_priors,
    formed,
    inverse_and_logdet,
)
from jaxunfold.model import Problem
from jaxunfold.solver import barrier
from jaxunfold.solver.implicit import differentiable_solve, exact_hessian
from jaxunfold.solver.steps import ROUGH_TOLERANCE

# A variance this many times that with all else fixed has no correct digit left.
SINGULAR_INFLATION = 1e13


class Laplace(NamedTuple):
    """The normal approximation at a minimum, in the model's parameters.

    `free` are those inside their bounds, and `blind` those on which nothing depends. `added` is what the Hessian's
    diagonal got for these, and for flat priors.
    """

    covariance: Float[Array, "parameter parameter"]
    logdet: Float[Array, ""]
    free: Bool[Array, " parameter"]
    blind: Bool[Array, " parameter"]
    added: Float[Array, " parameter"]
    singular: Bool[Array, ""]


def posterior_hessian(problem: Problem, x: Float[Array, " parameter"]) -> Array | Operator:
    """The exact Hessian, made to give a width also to parameters that a bound holds."""
    domain = problem.domain
    if domain.is_unbounded:
        return problem.expand(x, True).hessian
    held = domain.at_bound(x)
    exact = ~held if domain.inequalities is None else ~held & ~barrier.touches(domain.inequalities, x)
    _, gradient, hessian = problem.expand(x, exact)
    # Off a bound the likelihood falls as exp(-gradient * distance), which has the variance 1 / gradient^2.
    return damped(hessian, jnp.where(held, gradient**2, 0.0))


def laplace(problem: Problem, x: Float[Array, " parameter"]) -> Laplace:
    spectrum = problem.model.spectrum
    sources = problem.model.sources
    hessian = formed(posterior_hessian(problem, x))
    curvature = diagonal(hessian)
    blind = (curvature == 0) & (np.arange(len(x)) < spectrum.size) & spectrum.is_binned
    flat = np.append(np.zeros(spectrum.size), sources.flat_precision[sources.free])
    added = blind + for_flat_priors(add_diagonal(hessian, 1.0 * blind), flat)
    covariance, logdet = inverse_and_logdet(add_diagonal(hessian, added))
    singular = ~jnp.all(diagonal(covariance) * curvature < SINGULAR_INFLATION)
    return Laplace(covariance, logdet, ~problem.domain.at_bound(x) & ~blind, blind, added, singular)


def held_by_penalty(problem: Problem, x: Float[Array, " parameter"], normal: Laplace) -> Float[Array, " own"]:
    """For each of the spectrum's parameters, the share of a degree of freedom that the penalty takes."""
    model = problem.model
    size = model.spectrum.size
    return (normal.covariance[:size, :size] * model.spectrum.penalty_hessian(x[:size], model.penalizer)).sum(1)


def _unconstrained(problem: Problem, free: Array) -> Array:
    """The number of free nuisances that no normal prior pays for."""
    sources = problem.model.sources
    return jnp.sum(free[problem.model.spectrum.size :] & ~sources.is_measurement[sources.free])


def fitted_dof(problem: Problem, x: Float[Array, " parameter"], normal: Laplace) -> Float[Array, ""]:
    """How many degrees of freedom the fit has taken from the data and the normal priors."""
    size = problem.model.spectrum.size
    held = held_by_penalty(problem, x, normal)
    held += (diagonal(normal.covariance) * _logarithm_curvature(problem, x))[:size]
    return jnp.clip(jnp.sum(normal.free[:size] * (1 - held)), 0, size) + _unconstrained(problem, normal.free)


def _logarithm_curvature(problem: Problem, x: Array) -> Array:
    """The part of the misfit's curvature that comes from taking logarithms, and so says nothing of the data."""
    logarithms = problem.domain.logarithms
    if not logarithms.any():
        return jnp.zeros_like(x)
    expected, from_counts = jax.vjp(problem.model.expected, x)
    return jnp.where(logarithms, from_counts(problem.misfit.slope(expected))[0], 0.0)


def probed_dof(problem: Problem, x: Float[Array, " parameter"]) -> Float[Array, ""]:
    """`fitted_dof` without a Hessian: the trace is estimated with one vector of random signs."""
    hessian, free = exact_hessian(problem, x)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(x)) * free
    penalised = jax.jvp(jax.grad(problem.model.penalty), (x,), (signs,))[1] + _logarithm_curvature(problem, x) * signs
    size = problem.model.spectrum.size
    frozen = exact_hessian(*jax.lax.stop_gradient((problem, x)))[0]
    assert isinstance(hessian, Operator)
    held = differentiable_solve(hessian.product, frozen, signs, free, ROUGH_TOLERANCE) @ penalised
    return jnp.clip(free[:size].sum() - held, 0, size) + _unconstrained(problem, free)
