"""Covariances and smearing matrices: what the Hessian at a minimum says."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array
from jaxunfold._core.linalg import inverse_and_logdet
from jaxunfold.model.likelihoods import weigh
from jaxunfold.model.problem import Operator, Problem
from jaxunfold.model.spectra.base import Bins
from jaxunfold.solver import barrier
from jaxunfold.solver.optimum import at_bound, differentiable_solve, exact_hessian
from jaxunfold.solver.steps import add_diagonal, hessian_diagonal, restrict, solve_free

# A variance this many times that with all else fixed has no correct digit left.
SINGULAR_INFLATION = 1e13
# One over the variance of a flat distribution on [-1, 1].
FLAT_PRIOR_PRECISION = 3.0


class Laplace(NamedTuple):
    """The normal approximation at a minimum, in the model's parameters.

    `free` are those inside their bounds, `blind` those on which nothing depends.
    """

    covariance: Array
    logdet: Array
    free: Array
    blind: Array
    singular: Array


class Linearization(NamedTuple):
    """To first order, values = smearing @ truth + offset, and they scatter with `propagated`."""

    smearing: Array
    offset: Array
    propagated: Array


def posterior_hessian(problem: Problem, x: Array) -> Array | Operator:
    """The exact Hessian, made to give a width also to parameters that a bound holds."""
    held = at_bound(problem, x)
    exact = ~held if problem.walls is None else ~held & ~barrier.touches(problem.walls, x)
    _, gradient, hessian = problem.expand(x, exact)
    # Off a bound the likelihood falls as exp(-gradient * distance), which has the variance 1 / gradient^2.
    return add_diagonal(hessian, jnp.where(held, gradient**2, 0.0))


def laplace(problem: Problem, x: Array) -> Laplace:
    hessian, size = posterior_hessian(problem, x), problem.model.spectrum.size
    curvature = hessian_diagonal(hessian)
    blind = (curvature == 0) & (np.arange(len(x)) < size) & isinstance(problem.model.spectrum, Bins)
    hessian = add_diagonal(hessian, 1.0 * blind)
    if problem.model.flat.any():
        # Add only as much as keeps a nuisance from being less certain than its flat prior.
        prior = FLAT_PRIOR_PRECISION * np.append(np.zeros(size), problem.model.flat)
        known = 1 / hessian_diagonal(inverse_and_logdet(add_diagonal(hessian, prior))[0]) - prior
        hessian = add_diagonal(hessian, jnp.where(prior > 0, jnp.maximum(prior - known, 0.0), 0.0))
    covariance, logdet = inverse_and_logdet(hessian)
    singular = ~jnp.all(hessian_diagonal(covariance) * curvature < SINGULAR_INFLATION)
    return Laplace(covariance, logdet, ~at_bound(problem, x) & ~blind, blind, singular)


def to_values(problem: Problem, x: Array, rows: Array) -> Array:
    """(d values / dx) @ rows."""
    model, size = problem.model, problem.model.spectrum.size
    if isinstance(model.spectrum, Bins):
        return model.spectrum.stretch(x[:size], model.penalizer)[:, None] * rows[:size]
    return jax.jacfwd(model.values)(x) @ rows


def values_covariance(problem: Problem, x: Array, normal: Laplace) -> Array:
    """The covariance of the spectrum; a bin that nothing measures has an infinite variance."""
    covariance = normal.covariance
    if problem.model.response.generated_variance is not None:
        # The likelihood takes the simulation's errors as independent between reco bins, and they are not.
        expected, change = jax.linearize(problem.model.expected, x)
        spread = jax.vmap(change, 1, 1)(covariance)
        gain = weigh(problem.misfit.information(expected), spread).T
        assumed = weigh(problem.misfit.curvature(expected), spread).T @ spread
        covariance += _scatter(problem, x, gain) - assumed
    covariance = to_values(problem, x, to_values(problem, x, covariance).T)
    if isinstance(problem.model.spectrum, Bins):
        covariance = add_diagonal(covariance, jnp.where(normal.blind[: len(covariance)], jnp.inf, 0.0))
    return covariance


def held_by_penalty(problem: Problem, x: Array, normal: Laplace) -> Array:
    """For each of the spectrum's parameters, the share of a degree of freedom that the penalty takes."""
    model, size = problem.model, problem.model.spectrum.size
    return (normal.covariance[:size, :size] * model.spectrum.penalty_hessian(x[:size], model.penalizer)).sum(1)


def fitted_dof(problem: Problem, x: Array, normal: Laplace) -> Array:
    """How many degrees of freedom the fit has taken from the data and the normal priors."""
    model, size = problem.model, problem.model.spectrum.size
    held = held_by_penalty(problem, x, normal) + (hessian_diagonal(normal.covariance) * _bend(problem, x))[:size]
    own = jnp.clip(jnp.sum(normal.free[:size] * (1 - held)), 0, size)
    return own + jnp.sum(normal.free[size:] & model.flat)


def _bend(problem: Problem, x: Array) -> Array:
    """The part of the misfit's curvature that comes from taking logarithms, and so says nothing of the data."""
    return jnp.where(problem.logarithms, jax.grad(lambda x: problem.misfit(problem.model.expected(x)))(x), 0.0)


def probed_dof(problem: Problem, x: Array) -> Array:
    """`fitted_dof` without a Hessian: the trace is estimated with one vector of random signs."""
    hessian, free = exact_hessian(problem, x)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(x)) * free
    penalised = jax.jvp(jax.grad(problem.model.penalty), (x,), (signs,))[1] + _bend(problem, x) * signs
    size = problem.model.spectrum.size
    held = solve_free(hessian, signs, free, 1e-3) @ penalised
    return jnp.clip(free[:size].sum() - held, 0, size) + jnp.sum(free[size:] & problem.model.flat)


def covariance_times(problem: Problem, x: Array, weights: Array) -> Array:
    """(the covariance of the spectrum) @ weights, without a Hessian."""
    hessian = posterior_hessian(problem, x)
    assert isinstance(hessian, Operator)
    _, push = jax.linearize(problem.model.values, x)
    (direction,) = jax.linear_transpose(push, x)(weights)
    frozen = posterior_hessian(*jax.lax.stop_gradient((problem, x)))
    return push(differentiable_solve(hessian.product, frozen, direction, hessian.diagonal != 0))


def gain_of(problem: Problem, x: Array, covariance: Array) -> Array:
    """d values / d counts, for parameters that respond with this covariance."""
    jacobian = jax.jacfwd(problem.model.expected)(x)
    weighted = weigh(problem.misfit.information(problem.model.expected(x)), jacobian)
    return to_values(problem, x, covariance @ weighted.T)


def _scatter(problem: Problem, x: Array, gain: Array) -> Array:
    """The covariance that the data and the simulation give to `gain @ counts`."""
    model = problem.model
    from_data = gain @ weigh(problem.misfit.covariance(model.expected(x)), gain.T)
    return from_data + model.simulation_covariance(model.values(x), gain)


def linearize(problem: Problem, x: Array) -> Linearization:
    model = problem.model
    hessian, free = exact_hessian(problem, x)
    inverse = inverse_and_logdet(restrict(hessian, free))[0] * jnp.outer(free, free)
    gain, values, centres = gain_of(problem, x, inverse), model.values(x), model.nuisances(jnp.zeros_like(x))
    smearing = (gain * model.signal_weights(centres)) @ model.matrix_at(centres)
    background = model.fold(jnp.zeros_like(values))
    # Each normal prior stands for a measurement, which would come out differently in another experiment.
    pulled = to_values(problem, x, inverse)
    prior_variance = np.append(np.zeros(model.spectrum.size), np.where(model.flat, 0.0, 1.0))
    propagated = _scatter(problem, x, gain) + pulled * prior_variance @ pulled.T
    return Linearization(smearing, values - gain @ (problem.misfit.counts - background), propagated)


def sources(problem: Problem, x: Array, covariance: Array) -> tuple[Array, Array]:
    """Shifts [nuisance, bin] whose squares add up to what fixing all nuisances would take from the
    covariance, shared out symmetrically; and the simulation's part of what is then left."""
    size = problem.model.spectrum.size
    strengths, directions = jnp.linalg.eigh(covariance[size:, size:])
    shifts = covariance[:, size:] @ (directions / jnp.sqrt(strengths)) @ directions.T
    gain = gain_of(problem, x, covariance - shifts @ shifts.T)
    return to_values(problem, x, shifts).T, problem.model.simulation_covariance(problem.model.values(x), gain)
