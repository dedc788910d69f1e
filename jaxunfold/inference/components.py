"""Fits one set of counts under each prior of a family: all that `unfold` compiles."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold.arrays import Array, replace
from jaxunfold.inference.newton import Status, minimize
from jaxunfold.inference.problem import Problem
from jaxunfold.inference.smoothness import Family, LogGaussian
from jaxunfold.inference.trials import Trial
from jaxunfold.inference.uncertainty import FLAT_PRIOR_PRECISION
from jaxunfold.linalg import LARGEST_IN_LANES, inverse_and_logdet
from jaxunfold.model.likelihoods import PoissonMisfit, weigh
from jaxunfold.model.model import Model

# Leaves each fit within a few thousandths of a standard deviation, after its last step.
TOLERANCE = 1e-3
LANES = 16


class Components(NamedTuple):
    """The normal approximation under each prior, in x = (ln f + a constant, standard nuisances).

    `log_evidence` is -inf for a failed fit. `jacobian` is d expected / dx, and `weighted` is that times
    the information of the counts. `scatter` is the part of `information` that the data's own noise
    explains; it is None where that is all of it. `pull` is the misfit's gradient in x, and `stiffness`
    its curvature for a relative change of each expected count, or None for normal counts.
    """

    x: Array
    values: Array
    log_evidence: Array
    deviance: Array
    expected: Array
    covariance: Array
    information: Array
    scatter: Array | None
    jacobian: Array
    weighted: Array
    pull: Array
    stiffness: Array | None


class Common(NamedTuple):
    """What the priors share. `matrix` and `background` are those at the nominal nuisances.

    `events` is the signal that the priors were scaled to; `share` is None for normal counts.
    """

    events: Array
    matrix: Array
    background: Array
    deviance_without_signal: Array
    share: Array | None


@jax.jit
def fit_components(shared: tuple[Model, Family], trial: Trial) -> tuple[Components, Common]:
    model, family = shared
    # A logarithm needs no bound, and a step without bounds is quicker.
    problem = trial.problem(replace(model, spectrum=replace(model.spectrum, bounded=False)))
    common, size = _common(problem), len(problem.bounds[0])
    lanes = math.gcd(len(family.log_weights), LANES) if size <= LARGEST_IN_LANES else 1
    groups = jax.tree.map(lambda leaf: leaf.reshape(-1, lanes, *leaf.shape[1:]), family)

    def under(prior: LogGaussian) -> Problem:
        return replace(problem, model=replace(problem.model, regularizer=prior.for_events(common.events)))

    def fit_group(best: tuple[Array, Array], group: Family) -> tuple[tuple[Array, Array], Components]:
        start, record = best
        fitted = jax.vmap(lambda one: _component(under(one.priors), start, one.log_normalisations))(group)
        top = jnp.argmax(fitted.log_evidence)
        evidence = fitted.log_evidence.max()
        return (jnp.where(evidence > record, fitted.x[top], start), jnp.maximum(evidence, record)), fitted

    start = under(jax.tree.map(lambda leaf: leaf[0], family.priors)).start()
    _, fitted = lax.scan(fit_group, (start, jnp.asarray(-np.inf, float)), groups)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), fitted), common


def _common(problem: Problem) -> Common:
    model, misfit = problem.model, problem.misfit
    centres = model.nuisances(jnp.zeros(len(problem.bounds[0])))
    matrix = (model.matrix_at(centres).T * model.signal_weights(centres)).T
    background, signal = model.smear(0 * problem.rough, centres), matrix @ problem.rough
    noise = misfit.covariance(background + signal)
    # Where no signal shows, the priors are centred on the least that could have been seen.
    events = jnp.maximum(signal.sum(), jnp.sqrt(noise.sum() if noise.ndim == 1 else noise.trace()))
    if not isinstance(misfit, PoissonMisfit):
        return Common(events, matrix, misfit.total(background), 2 * misfit(background), None)
    events = jnp.maximum(events, misfit.weight.min())
    measured = 0.0 if misfit.off is None else misfit.off.mean
    return Common(events, matrix, background + measured, 2 * misfit(background), misfit.share)


def _component(problem: Problem, start: Array, log_normalisation: Array) -> Components:
    model, misfit = problem.model, problem.misfit
    x, status, _ = minimize(problem, start, tolerance=TOLERANCE)
    values, xi, size = model.values(x), model.nuisances(x), model.spectrum.size
    expected = model.smear(values, xi)
    jacobian = (model.matrix_at(xi).T * model.signal_weights(xi)).T * values
    precision = model.penalizer.hessian_at(x[:size])
    if model.priors:
        by_nuisance = jax.jacfwd(lambda z: model.expected(jnp.append(x[:size], z)))(x[size:])
        jacobian = jnp.concatenate([jacobian, by_nuisance], axis=1)
        constraints = np.append(np.zeros(size), np.where(model.flat, FLAT_PRIOR_PRECISION, 1.0))
        precision = jnp.pad(precision, (0, len(model.priors))) + np.diag(constraints)
    # The expected information, unlike the observed one, keeps the width of a bin that happens to be empty.
    weighted = weigh(misfit.information(expected), jacobian)
    information = jacobian.T @ weighted
    scatter = (
        weighted.T @ weigh(misfit.covariance(expected), weighted) if model.has_prediction_variance else None
    )
    covariance, logdet = inverse_and_logdet(information + precision)
    unpenalised = misfit(expected) + problem.constraint(x)
    evidence = log_normalisation - unpenalised - model.penalty(x) - logdet / 2
    evidence = jnp.where((status == Status.CONVERGED) & jnp.isfinite(evidence), evidence, -np.inf)
    total = misfit.total(expected)
    return Components(
        x=x,
        values=values,
        log_evidence=evidence,
        deviance=2 * unpenalised,
        expected=total,
        covariance=covariance,
        information=information,
        scatter=scatter,
        jacobian=jacobian,
        weighted=weighted,
        pull=misfit.slope(expected) @ jacobian,
        stiffness=misfit.curvature(expected) * total**2 if isinstance(misfit, PoissonMisfit) else None,
    )
