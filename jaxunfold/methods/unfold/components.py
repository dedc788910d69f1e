"""Fits one set of counts under each prior of a family: all that `unfold` compiles."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core.arrays import Array, replace
from jaxunfold._core.compiling import compiled
from jaxunfold._core.linalg import LARGEST_IN_LANES, inverse_and_logdet
from jaxunfold.methods.unfold.smoothness import Family, LogGaussian
from jaxunfold.model.likelihoods import PoissonMisfit, weigh
from jaxunfold.model.model import Model
from jaxunfold.model.problem import Problem
from jaxunfold.model.trial import Trial
from jaxunfold.results.uncertainty import FLAT_PRIOR_PRECISION
from jaxunfold.solver.newton import Status, minimize

# Leaves each fit within a few thousandths of a standard deviation, after its last step.
TOLERANCE = 1e-3
LANES = 16


class Components(NamedTuple):
    """The normal approximation under each prior, in x = (ln f + a constant, standard nuisances).

    `log_evidence` is -inf for a failed fit. `jacobian` is d expected / dx, and `weighted` is that times
    the information of the counts. `pull` is the misfit's gradient in x. Of Poisson counts, `variance` is
    their own, and `stiffness` the misfit's curvature for a relative change of each expected count.
    """

    x: Array
    values: Array
    log_evidence: Array
    deviance: Array
    expected: Array
    covariance: Array
    information: Array
    jacobian: Array
    weighted: Array
    pull: Array
    variance: Array | None
    stiffness: Array | None


class Common(NamedTuple):
    """What the priors share. `matrix` and `background` are those at the nominal nuisances.

    `events` is the signal that the priors were scaled to. Poisson counts have a `share`, and normal ones
    a `covariance`.
    """

    events: Array
    matrix: Array
    background: Array
    deviance_without_signal: Array
    share: Array | None
    covariance: Array | None


@compiled
def fit_components(shared: tuple[Model, Family], trial: Trial) -> tuple[Components, Common]:
    model, family = shared
    # A logarithm needs no bound, and a step without bounds is quicker.
    problem = trial.problem(replace(model, spectrum=replace(model.spectrum, bounded=False)))
    common, size = _common(problem), len(problem.bounds[0])
    lanes = math.gcd(len(family.log_weights), LANES) if size <= LARGEST_IN_LANES else 1
    priors = jax.vmap(lambda prior: prior.for_events(common.events))(family.priors)

    def under(prior: LogGaussian) -> Problem:
        return replace(problem, model=replace(problem.model, regularizer=prior))

    def fit_group(start: Array, group: LogGaussian) -> tuple[Array, tuple[Array, Array]]:
        """Each group starts where the last one ended, on average."""
        x, status, _ = jax.vmap(lambda prior: minimize(under(prior), start, tolerance=TOLERANCE))(group)
        converged = status == Status.CONVERGED
        return jnp.where(converged[:, None], x, start).mean(axis=0), (x, converged)

    start = under(jax.tree.map(lambda leaf: leaf[0], priors)).start()
    groups = jax.tree.map(lambda leaf: leaf.reshape(-1, lanes, *leaf.shape[1:]), priors)
    _, (x, converged) = lax.scan(fit_group, start, groups)
    log_normalisations = jnp.where(converged.ravel(), family.log_normalisations, -np.inf)
    expand = jax.vmap(lambda prior, x, constant: _component(under(prior), x, constant))
    return expand(priors, x.reshape(-1, size), log_normalisations), common


def _common(problem: Problem) -> Common:
    model, misfit = problem.model, problem.misfit
    centres = model.nuisances(jnp.zeros(len(problem.bounds[0])))
    matrix = (model.matrix_at(centres).T * model.signal_weights(centres)).T
    background, signal = model.smear(0 * problem.rough, centres), matrix @ problem.rough
    noise = misfit.covariance(background + signal)
    # Where no signal shows, the priors are centred on the least that could have been seen.
    events = jnp.maximum(signal.sum(), jnp.sqrt(noise.sum() if noise.ndim == 1 else noise.trace()))
    if not isinstance(misfit, PoissonMisfit):
        return Common(events, matrix, misfit.total(background), 2 * misfit(background), None, noise)
    events = jnp.maximum(events, misfit.weight.min())
    measured = 0.0 if misfit.off is None else misfit.off.mean
    return Common(events, matrix, background + measured, 2 * misfit(background), misfit.share, None)


def _component(problem: Problem, x: Array, log_normalisation: Array) -> Components:
    model, misfit = problem.model, problem.misfit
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
    covariance, logdet = inverse_and_logdet(information + precision)
    unpenalised = misfit(expected) + problem.constraint(x)
    evidence = log_normalisation - unpenalised - model.penalty(x) - logdet / 2
    total, poisson = misfit.total(expected), isinstance(misfit, PoissonMisfit)
    return Components(
        x=x,
        values=values,
        log_evidence=jnp.where(jnp.isfinite(evidence), evidence, -np.inf),
        deviance=2 * unpenalised,
        expected=total,
        covariance=covariance,
        information=information,
        jacobian=jacobian,
        weighted=weighted,
        pull=misfit.slope(expected) @ jacobian,
        variance=misfit.covariance(expected) if poisson else None,
        stiffness=misfit.curvature(expected) * total**2 if poisson else None,
    )
