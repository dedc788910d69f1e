"""What reaches the values of a fit from its counts, its simulation, its penalty and its nuisances."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    Float,
    Operator,
    add_diagonal,
    diagonal,
    formed,
    inverse_and_logdet,
    outer,
    ratio,
    sandwich,
    square_root,
    weigh,
)
from jaxunfold.model import Problem
from jaxunfold.results.laplace import Laplace, posterior_hessian
from jaxunfold.results.linearisation import (
    REGULARISATION,
    STATISTICAL,
    Linearisation,
    noise_of,
    propagated,
    same_sign_shifts_of,
    with_nuisances_apart,
)
from jaxunfold.solver.implicit import differentiable_solve, exact_hessian
from jaxunfold.solver.steps import restrict


def to_values(problem: Problem, x: Array, rows: Float[Array, "parameter k"]) -> Float[Array, "bin k"]:
    """(d values / dx) @ rows."""
    model = problem.model
    return model.spectrum.to_values(x[: model.spectrum.size], model.penalizer, rows[: model.spectrum.size])


def unfitted_counts(problem: Problem, x: Array, expected: Array) -> Float[Array, "source reco"] | None:
    """What one standard deviation of each source that is not fitted does to the counts.

    The nuisances that are not profiled come first, and any `unresolved_shifts` last.
    """
    sources = problem.model.sources
    blocks = [
        problem.nuisance_jacobian(x)[sources.fixed] * sources.spread[sources.fixed, None]
        if len(sources.fixed)
        else None,
        problem.misfit.unfitted(expected),
        problem.model.unresolved_shifts(problem.model.values(x)),
    ]
    rows = [block for block in blocks if block is not None]
    return jnp.concatenate(rows) if rows else None


def nuisance_errors(problem: Problem, normal: Laplace) -> Float[Array, " nuisance"]:
    """Of each z, whether it is profiled or not."""
    model = problem.model
    errors = jnp.sqrt(diagonal(normal.covariance)[model.spectrum.size :])
    return jnp.asarray(model.sources.spread).at[model.sources.free].set(errors)


class Propagation:
    """From the counts to the values of a fit whose minimum is x, through the inverse Hessian C.

    With the Jacobian J of the expected counts and their weights W, the gain is (d values / dx) C J' W.
    """

    def __init__(self, problem: Problem, x: Float[Array, " parameter"], normal: Laplace):
        model = self.model = problem.model
        self.problem = problem
        self.x = x
        self.normal = normal
        self.values = model.values(x)
        self.expected = model.expected(x)
        self.noise = noise_of(model, problem.misfit, self.values, self.expected)
        self.unfitted = unfitted_counts(problem, x, self.expected)
        self.cross = to_values(problem, x, normal.covariance)
        # Whether the fit's weights are not the whole truth about the noise.
        self.reweighted = model.response.generated_variance is not None or problem.misfit.has_other_weights

    @functools.cached_property
    def jacobian(self) -> Float[Array, "reco parameter"]:
        return self.problem.jacobian(self.x)

    @functools.cached_property
    def weights(self) -> Array:
        # Counts that only a bin at zero could fill would have an endless weight, so it is raised by its error.
        raised = square_root(diagonal(self.normal.covariance) * ~self.normal.free) * self.model.spectrum.is_binned
        return self.problem.misfit.information(self.expected + jnp.abs(self.jacobian) @ raised)

    @functools.cached_property
    def gain(self) -> Float[Array, "bin reco"]:
        return weigh(self.weights, self.jacobian @ self.cross.T).T

    def covariance(self) -> Float[Array, "bin bin"]:
        """That of `by_source`, without the products that split the inverse Hessian up: they would slow toys."""
        covariance = to_values(self.problem, self.x, self.cross.T)
        if self.reweighted:
            spread = self.jacobian @ self.cross.T
            actual = weigh(self.weights, sum((weigh(part, self.gain.T) for part in self.noise.values()), np.zeros(())))
            covariance += (actual - weigh(self.problem.misfit.curvature(self.expected), spread)).T @ spread
            covariance += self.model.shared_events_covariance(self.values, self.gain)
        return self._floored(self._with_unfitted(Linearisation({STATISTICAL: covariance}), None)).covariance()

    def by_source(self) -> Linearisation:
        """C = C (J' W J + P) C: the counts' noise, and the share of P, which the penalty, priors and bounds add."""
        misfit = self.problem.misfit
        rows = self._with_nuisances(self.normal.covariance)
        spread = self.jacobian @ rows.T
        curvature = misfit.curvature(self.expected)
        if self.reweighted or curvature.ndim == 2:
            sources = propagated(self.model, self.values, weigh(self.weights, spread).T, self.noise)
        else:
            # The Hessian holds the curvature that was observed, which the sources share as they do the variance.
            each = ratio(curvature, sum(self.noise.values()))
            sources = {name: sandwich(spread.T, each * part) for name, part in self.noise.items()}
        hessian = formed(posterior_hessian(self.problem, self.x)) - sandwich(self.jacobian.T, curvature)
        hessian = add_diagonal(hessian, self.normal.added)
        name = STATISTICAL if self.model.regularizer is None else REGULARISATION
        joint = Linearisation(sources).adding(name, sandwich(rows, hessian))
        return self._floored(self._with_unfitted(self._apart(joint), None))

    def scatter(self) -> Linearisation:
        """Over experiments: the exact derivatives of the minimum, with the variances that are expected there."""
        model = self.model
        size = model.spectrum.size
        hessian, free = exact_hessian(self.problem, self.x)
        rows = self._with_nuisances(inverse_and_logdet(restrict(formed(hessian), free))[0] * outer(free, free))
        gain = rows @ weigh(self.problem.misfit.information(self.expected), self.jacobian * self.normal.free).T
        joint = Linearisation(propagated(model, self.values, gain, self.noise))
        # Each normal prior stands for a measurement, which would come out differently in another experiment.
        joint = joint.adding(
            STATISTICAL, sandwich(rows[:, size:], 1.0 * model.sources.is_measurement[model.sources.free])
        )
        gain = gain[: len(self.values)]
        xi = model.sources.centres
        folding = (model.matrix_at(xi).T * model.signal_weights(xi)).T
        residual = self.problem.misfit.counts - model.smear(self.values, xi) - model.off_mean
        return self._with_unfitted(self._apart(joint), gain).with_gain(gain, self.values, folding, residual)

    def _with_nuisances(self, inverse: Float[Array, "parameter parameter"]) -> Float[Array, "row parameter"]:
        """How the values, and then the profiled nuisances, follow the gradient of the objective."""
        return jnp.concatenate([to_values(self.problem, self.x, inverse), inverse[self.model.spectrum.size :]])

    def _apart(self, joint: Linearisation) -> Linearisation:
        """With the profiled nuisances in their places among all."""
        found = with_nuisances_apart(joint.sources, len(self.values))
        if found.slopes is None or found.nuisance_covariance is None:
            return found
        place = np.eye(self.model.sources.size)[:, self.model.sources.free]
        return found._replace(
            slopes=place @ found.slopes, nuisance_covariance=sandwich(place, found.nuisance_covariance)
        )

    def _with_unfitted(self, found: Linearisation, gain: Float[Array, "bin reco"] | None) -> Linearisation:
        """With what no Hessian holds: same-sign shifts, and the unfitted sources through this gain or its own."""
        model = self.model
        sources = model.sources
        gain = self.gain if gain is None else gain
        unresolved = None
        if self.unfitted is not None:
            place = np.eye(sources.size)[:, sources.fixed]
            end = len(self.unfitted) - sources.size * bool(sources.noise and sources.noise.unresolved)
            held, others = jnp.split(-self.unfitted[:end] @ gain.T, [len(sources.fixed)])
            unresolved = self.unfitted[end:] if end < len(self.unfitted) else None
            found = found.adding(STATISTICAL, others.T @ others)
            if len(held):
                found = found._replace(
                    slopes=place @ held + (0.0 if found.slopes is None else found.slopes),
                    nuisance_covariance=place @ place.T
                    + (0.0 if found.nuisance_covariance is None else found.nuisance_covariance),
                )
        found = found.with_sample_noise(model, self.values, unresolved, gain)
        if not sources.has_even_part:
            return found
        errors = nuisance_errors(self.problem, self.normal)
        fitted = self.cross[:, model.spectrum.size :].T / errors[sources.free, None]
        xi = model.nuisances(self.x)
        up, down = (model.nuisance_steps(side * errors, self.values, xi) - self.expected for side in (1, -1))
        same_sign_shifts = same_sign_shifts_of(
            self.values, self.gain, up, down, lambda odd: jnp.asarray(odd).at[sources.free].set(fitted)
        )
        return found._replace(same_sign_shifts=same_sign_shifts)

    def _floored(self, found: Linearisation) -> Linearisation:
        spectrum = self.model.spectrum
        if spectrum.is_binned:
            return found.adding(STATISTICAL, jnp.diag(jnp.where(self.normal.blind[: spectrum.size], jnp.inf, 0.0)))
        if not spectrum.profiles_limits:
            return found
        # A logarithm's error vanishes with its bin. One that may be empty is known to one event, as a free bin is.
        variance = diagonal(found.covariance())
        missing = jnp.maximum(ratio(1.0, self.model.efficiency) ** 2 - variance, 0.0)
        return found.adding(STATISTICAL, jnp.diag(jnp.where(variance > self.values**2, missing, 0.0)))


def covariance_times(problem: Problem, x: Float[Array, " parameter"], weights: Array) -> Float[Array, " bin"]:
    """(the covariance of the spectrum) @ weights, without a Hessian."""
    model = problem.model
    hessian = posterior_hessian(problem, x)
    frozen = posterior_hessian(*jax.lax.stop_gradient((problem, x)))
    assert isinstance(hessian, Operator)
    _, push = jax.linearize(model.values, x)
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
