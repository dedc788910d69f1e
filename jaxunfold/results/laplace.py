"""What the Hessian at a minimum says: the covariance of the parameters, and what reaches the spectrum."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxunfold._core.arrays import Array, ratio
from jaxunfold._core.linalg import inverse_and_logdet, outer, weigh
from jaxunfold._core.objective import Operator, add_diagonal, damped, formed, hessian_diagonal
from jaxunfold.model.problem import Problem
from jaxunfold.results.covariances import square_root, symmetric_power
from jaxunfold.results.linearisation import BIN_WIDTH, SIMULATION, Linearisation, shared_out
from jaxunfold.solver import barrier
from jaxunfold.solver.implicit import differentiable_solve, exact_hessian
from jaxunfold.solver.steps import ROUGH_TOLERANCE, restrict, solve_free

# A variance this many times that with all else fixed has no correct digit left.
SINGULAR_INFLATION = 1e13


class Laplace(NamedTuple):
    """The normal approximation at a minimum, in the model's parameters.

    `free` are those inside their bounds, `blind` those on which nothing depends.
    """

    covariance: Float[Array, "parameter parameter"]
    logdet: Float[Array, ""]
    free: Bool[Array, " parameter"]
    blind: Bool[Array, " parameter"]
    singular: Bool[Array, ""]


def posterior_hessian(problem: Problem, x: Float[Array, " parameter"]) -> Array | Operator:
    """The exact Hessian, made to give a width also to parameters that a bound holds."""
    domain = problem.domain
    if domain.is_unbounded:
        return problem.expand(x, True).hessian
    held = domain.at_bound(x)
    exact = ~held if domain.walls is None else ~held & ~barrier.touches(domain.walls, x)
    _, gradient, hessian = problem.expand(x, exact)
    # Off a bound the likelihood falls as exp(-gradient * distance), which has the variance 1 / gradient^2.
    return damped(hessian, jnp.where(held, gradient**2, 0.0))


def laplace(problem: Problem, x: Float[Array, " parameter"]) -> Laplace:
    spectrum = problem.model.spectrum
    sources = problem.model.sources
    hessian = formed(posterior_hessian(problem, x))
    curvature = hessian_diagonal(hessian)
    blind = (curvature == 0) & (np.arange(len(x)) < spectrum.size) & spectrum.is_binned
    flat = np.append(np.zeros(spectrum.size), (~sources.is_measurement / sources.spread**2)[sources.free])
    covariance, logdet = inverse_with_flat_priors(add_diagonal(hessian, 1.0 * blind), flat)
    singular = ~jnp.all(hessian_diagonal(covariance) * curvature < SINGULAR_INFLATION)
    return Laplace(covariance, logdet, ~problem.domain.at_bound(x) & ~blind, blind, singular)


def inverse_with_flat_priors(hessian: Array, precision: np.ndarray) -> tuple[Array, Array]:
    """`inverse_and_logdet`, with just enough added that no parameter is less certain than its flat prior."""
    if precision.any():
        known = 1 / hessian_diagonal(inverse_and_logdet(add_diagonal(hessian, precision))[0]) - precision
        hessian = add_diagonal(hessian, jnp.where(precision > 0, jnp.maximum(precision - known, 0.0), 0.0))
    return inverse_and_logdet(hessian)


def to_reported(problem: Problem, x: Array, rows: Float[Array, "parameter k"]) -> Float[Array, "bin k"]:
    """(d reported values / dx) @ rows."""
    model = problem.model
    return model.spectrum.to_reported(x[: model.spectrum.size], model.penalizer, rows[: model.spectrum.size])


class Propagation(NamedTuple):
    """The covariance of the reported values, and the parts of it that no Hessian holds.

    Attributes:
        gain: d values / d counts, if anything needed it.
        unfitted: the shifts of the counts that are propagated but not fitted: held nuisances first.
        turns: see `Linearisation`.
    """

    covariance: Float[Array, "bin bin"]
    gain: Float[Array, "bin reco"] | None
    unfitted: Float[Array, "source reco"] | None
    turns: Float[Array, "nuisance bin"] | None


def propagate(problem: Problem, x: Float[Array, " parameter"], normal: Laplace) -> Propagation:
    model = problem.model
    misfit = problem.misfit
    expected = model.expected(x)
    cross = to_reported(problem, x, normal.covariance)
    covariance = to_reported(problem, x, cross.T)
    unfitted = unfitted_counts(problem, x, expected)
    reweighted = model.response.generated_variance is not None or misfit.has_other_weights
    gain = turns = None
    if reweighted or unfitted is not None or model.sources.can_turn:
        jacobian = problem.jacobian(x)
        spread = jacobian @ cross.T
        # Counts that only a bin at zero could fill would have an endless weight, so it is raised by its error.
        raised = square_root(hessian_diagonal(normal.covariance) * ~normal.free) * model.spectrum.is_binned
        weights = misfit.information(expected + jnp.abs(jacobian) @ raised)
        gain = weigh(weights, spread).T
        if reweighted:
            # The fit's weights are not the whole truth about the noise, which this puts in their place.
            noise = weigh(misfit.covariance(expected), gain.T)
            if (prediction := model.prediction_variance(model.values(x))) is not None:
                noise += weigh(prediction, gain.T)
            covariance += (weigh(weights, noise) - weigh(misfit.curvature(expected), spread)).T @ spread
            covariance += model.shared_events_covariance(model.values(x), gain)
        if unfitted is not None:
            covariance += (gain @ unfitted.T) @ (unfitted @ gain.T)
        if model.sources.can_turn:
            turns = _turns(problem, x, normal, cross, gain)
            covariance += turns.T @ turns
    if model.spectrum.is_binned:
        covariance = add_diagonal(covariance, jnp.where(normal.blind[: len(covariance)], jnp.inf, 0.0))
    elif model.spectrum.profiles_limits:
        # A logarithm's error vanishes with its bin. One that may be empty is known to one event, as a free bin is.
        values = model.reported(x)
        variance = hessian_diagonal(covariance)
        missing = jnp.maximum(ratio(1.0, model.efficiency) ** 2 - variance, 0.0)
        covariance = add_diagonal(covariance, jnp.where(variance > values**2, missing, 0.0))
    return Propagation(covariance, gain, unfitted, turns)


def unfitted_counts(problem: Problem, x: Array, expected: Array) -> Float[Array, "source reco"] | None:
    """The shifts of the counts that are propagated but not fitted, or None."""
    sources = problem.model.sources
    reporting = problem.model.spectrum.reporting
    blocks = [
        sources.root.T @ problem.nuisance_jacobian(x)[sources.fixed] if len(sources.fixed) else None,
        problem.misfit.unfitted(expected),
        None if reporting is None else reporting.bin_width_shift[None],
    ]
    rows = [block for block in blocks if block is not None]
    return jnp.concatenate(rows) if rows else None


def nuisance_errors(problem: Problem, normal: Laplace) -> Float[Array, " nuisance"]:
    """Of each z, whether it is profiled or held."""
    sources = problem.model.sources
    variance = (
        jnp.zeros(sources.size).at[sources.free].set(hessian_diagonal(normal.covariance)[problem.model.spectrum.size :])
    )
    return jnp.sqrt(variance.at[sources.fixed].set((sources.root**2).sum(axis=1)))


def _turns(problem: Problem, x: Array, normal: Laplace, cross: Array, gain: Array) -> Float[Array, "nuisance bin"]:
    """Where one standard deviation up and down moves a bin the same way, what that adds to the linear shift."""
    model = problem.model
    free = model.sources.free
    errors = nuisance_errors(problem, normal)
    up = problem.nuisance_steps(x, errors)
    down = problem.nuisance_steps(x, -errors)
    odd = (down - up) / 2 @ gain.T
    odd = odd.at[free].set(cross[:, model.spectrum.size :].T / errors[free, None])
    even = (model.expected(x) - (up + down) / 2) @ gain.T
    # An efficiency that is 20% lower makes a spectrum 25% higher.
    values = model.reported(x)
    even /= 1 - jnp.clip(even / jnp.where(values > 0, values, jnp.inf), 0.0, 0.5)
    return jnp.sign(even) * square_root(even**2 - odd**2)


def unfitted_relief(problem: Problem, x: Array, normal: Laplace, unfitted: Array) -> Float[Array, ""]:
    """By how much the deviance would fall if the `unfitted` shifts of the counts were fitted too."""
    expected = problem.model.expected(x)
    weighted = weigh(problem.misfit.information(expected), unfitted.T)
    shared = problem.jacobian(x).T @ weighted
    hessian = unfitted @ weighted - shared.T @ normal.covariance @ shared
    pull = unfitted @ problem.misfit.slope(expected)
    # The difference keeps only about ten digits of its terms.
    rounding = 1 + 1e-9 * (unfitted * weighted.T).sum(axis=1)
    return jnp.nan_to_num(pull @ inverse_and_logdet(add_diagonal(hessian, rounding))[0] @ pull)


def linearise(problem: Problem, x: Float[Array, " parameter"], values: Float[Array, " bin"]) -> Linearisation:
    """For a fit whose minimum is x, and which reports these values."""
    model = problem.model
    misfit = problem.misfit
    sources = model.sources
    size = model.spectrum.size
    expected = model.expected(x)
    normal = laplace(problem, x)
    propagation = propagate(problem, x, normal)
    weighted = weigh(misfit.information(expected), problem.jacobian(x) * normal.free).T

    hessian, free = exact_hessian(problem, x)
    pulled = to_reported(problem, x, inverse_and_logdet(restrict(formed(hessian), free))[0] * outer(free, free))
    gain = pulled @ weighted
    nominal = jnp.asarray(x).at[size:].set(0.0)
    xi = model.nuisances(nominal)
    reporting = model.spectrum.reporting
    folding = (model.matrix_at(xi).T * model.signal_weights(xi)).T if reporting is None else reporting.folding
    refolded = model.expected(nominal) + folding @ (values - model.reported(x))
    residual = misfit.counts - refolded - (0.0 if model.off is None else model.off.mean)
    # Each normal prior stands for a measurement, which would come out differently in another experiment.
    moves = [(pulled[:, size:] * sources.is_measurement[sources.free]).T]
    moves += [rows for rows in (propagation.turns,) if rows is not None]
    moves += [rows @ gain.T for rows in (propagation.unfitted,) if rows is not None]
    others = model.simulation_covariance(model.values(x), gain) + sum(rows.T @ rows for rows in moves)
    linear = Linearisation.of(values, gain, folding, residual, misfit.covariance(expected), {"": others})

    own_shifts = shared_out(normal.covariance[:, size:], normal.covariance[size:, size:])
    shifts = jnp.zeros((sources.size, len(values))).at[sources.free].set(to_reported(problem, x, own_shifts).T)
    parts: dict[str, Array] = {}
    if propagation.unfitted is not None and propagation.gain is not None:
        if len(sources.fixed):
            root = sources.root if sources.held_root is None else symmetric_power(sources.root @ sources.root.T, 0.5)
            held_shifts = -root @ problem.nuisance_jacobian(x)[sources.fixed] @ propagation.gain.T
            shifts = shifts.at[sources.fixed].set(held_shifts)
        if reporting is not None:
            width_shift = propagation.gain @ reporting.bin_width_shift
            parts[BIN_WIDTH] = outer(width_shift, width_shift)
    if model.has_prediction_variance:
        fixed_gain = to_reported(problem, x, normal.covariance - own_shifts @ own_shifts.T) @ weighted
        parts[SIMULATION] = model.simulation_covariance(model.values(x), fixed_gain)
    return linear._replace(shifts=shifts, turns=propagation.turns, sources=parts)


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
    held += (hessian_diagonal(normal.covariance) * _logarithm_curvature(problem, x))[:size]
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
    held = solve_free(hessian, signs, free, ROUGH_TOLERANCE) @ penalised
    return jnp.clip(free[:size].sum() - held, 0, size) + _unconstrained(problem, free)


def covariance_times(problem: Problem, x: Float[Array, " parameter"], weights: Array) -> Float[Array, " bin"]:
    """(the covariance of the spectrum) @ weights, without a Hessian."""
    model = problem.model
    hessian = posterior_hessian(problem, x)
    frozen = posterior_hessian(*jax.lax.stop_gradient((problem, x)))
    assert isinstance(hessian, Operator)
    _, push = jax.linearize(model.reported, x)
    expected, fold = jax.linearize(model.expected, x)

    def solved(direction: Array) -> Array:
        return differentiable_solve(hessian.product, frozen, direction, hessian.diagonal != 0)

    moved = solved(jax.linear_transpose(push, x)(weights)[0])
    unfitted = unfitted_counts(problem, x, expected)
    if unfitted is None and not problem.misfit.has_other_weights:
        return push(moved)
    information = problem.misfit.information(expected)
    free = ~problem.domain.at_bound(x)
    spread = fold(free * moved)
    gain = weigh(information, spread)
    noise = 0 * gain if unfitted is None else (unfitted @ gain) @ unfitted
    if problem.misfit.has_other_weights:
        prediction = model.prediction_variance(model.values(x))
        noise += weigh(problem.misfit.covariance(expected), gain) - spread
        noise += 0.0 if prediction is None else prediction * gain
    return push(moved + solved(free * jax.linear_transpose(fold, x)(weigh(information, noise))[0]))
