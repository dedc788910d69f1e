"""The significance of a fit's bins, and limits on them and its nuisances, from the profile likelihood."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import (
    TINY,
    Array,
    Bool,
    Domain,
    Expansion,
    Float,
    Int,
    Objective,
    damped,
    finite_part,
    is_traced,
    ratio,
    square_root,
    xp,
)
from jaxunfold.model import Experiment, Model, Problem
from jaxunfold.results.intervals import LEAST_BACKGROUND, Ends, normal_significance, sigmas, upper_end, zero_decided
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.implicit import minimum
from jaxunfold.solver.newton import Status
from jaxunfold.solver.profile import limit


class Minima(NamedTuple):
    """One fit, or a stack of them, with no more than limits need. `parameter_errors` are those of `params`."""

    experiment: Experiment
    params: Float[Array, "... parameter"]
    parameter_errors: Float[Array, "... parameter"]
    values: Float[Array, "... bin"]
    errors: Float[Array, "... bin"]
    converged: Bool[Array, ...]
    efficiency: Float[Array, "... bin"] | None

    @property
    def has_models(self) -> bool:
        """Whether each fit has its own model, as in what `vmap` returns."""
        return self.efficiency is not None and self.efficiency.ndim > 1

    def pick(self, model: Model, toy: Array | None) -> tuple[Problem, Array, Array, Array]:
        """One fit's problem, parameters, their errors, and those of the values."""
        numbers = (each if toy is None else each[toy] for each in (self.params, self.parameter_errors, self.errors))
        if self.has_models:
            model = jax.tree.map(lambda leaf: leaf[toy], model)
        return self.experiment.pick(toy).problem(model), *numbers  # type: ignore[return-value]

    def searched(self, search: Callable[..., Array], wanted: Array, otherwise: Array) -> Float[Array, "... bin"]:
        """`search(toys, bins)` where it is `wanted` and succeeds. Under a trace it runs everywhere."""
        wanted = wanted & xp.isfinite(self.errors) & xp.asarray(self.converged)[..., None]
        concrete = not is_traced(self.values, self.errors)
        places = np.nonzero(wanted if concrete else np.ones(wanted.shape))
        if not len(places[0]):
            return otherwise
        found = search(places[0] if self.experiment.is_stacked else None, places[-1])
        found = found[np.cumsum(wanted) - 1] if concrete else found
        found = found.reshape(wanted.shape)
        return xp.where(wanted & ~xp.isnan(found), found, otherwise)


def bounded_interval(model: Model, minima: Minima, level: float) -> Ends:
    """values -+ z errors, made fit for few counts where the spectrum cannot be negative.

    A bin within its error of zero gets its upper end from the profile likelihood, at a rise of at least
    -ln(1 - level): with no counts that is the classical Poisson limit. Its say fades out at two errors.
    """
    z = sigmas(level)
    values, errors = minima.values, minima.errors
    low = values - z * errors
    one_event = ratio(1.0, model.efficiency if minima.efficiency is None else minima.efficiency)
    # A weighted event may stand for any content.
    one_count = one_event if minima.experiment.measured.variance is None else errors
    high = upper_end(values, errors, 0.0 if model.likelihood.signed else finite_part(one_count), level)
    if model.spectrum.profiles_limits:
        rise = max(z**2 / 2, -math.log1p(-level))
        say = xp.clip(2 - normal_significance(values, errors), 0.0, 1.0)
        found = minima.searched(
            lambda toys, bins: limits(model, minima, toys, bins, np.ones(len(bins)), rise), say > 0, high
        )
        if not model.spectrum.is_binned:
            # Stiff splines cannot raise one bin alone, but nature can.
            found = xp.maximum(found, (values < errors) * rise * one_event)
        blended = high + say * finite_part(xp.maximum(found - finite_part(high), 0.0))
        high = xp.where((say == 1) | xp.isinf(found), found, blended)
    return (zero_decided(low, values, detected(model, minima, z)) if model.spectrum.nonnegative_values else low), high


def detected(model: Model, minima: Minima, z: float) -> Bool[Array, "... bin"]:
    """Whether the significance exceeds z. It is below values / errors only as far as off counts skew a bin."""
    return significance(model, minima, z * (1 if model.off is None else 1 + model.off.alpha.max() ** 0.5)) > z


def significance(model: Model, minima: Minima, below: Array | float = np.inf) -> Float[Array, "... bin"]:
    """sqrt(2 rise) of the objective with each bin empty, for the bins less than `below` errors above zero.

    The others get values / errors. So do those of a quadratic objective, where that is the same, and those of splines
    and shapes, which cannot empty one bin alone.
    """
    pulls = normal_significance(minima.values, minima.errors)
    wanted = (pulls > 0) & (pulls <= below)
    if not (model.spectrum.is_binned and model.spectrum.nonnegative_values):
        return pulls
    return minima.searched(lambda *rows: _each(_significance, model, (minima,), *rows), wanted, pulls)


def _each(function: Callable[..., Array], model: Model, shared: tuple, toys: Array | None, *rows: Array) -> Array:
    # A fixed number of lanes, so that another number of bins near zero compiles nothing new.
    lanes = lanes_for(model.floats_per_fit) if toys is not None and not shared[0].has_models else 1
    return map_batched(function, (model.bare, *shared), (toys, *rows), lanes=lanes, progress="profiles")


class _Pressed(Objective):
    """A binned problem, plus `forces @ values`."""

    problem: Problem
    forces: Float[Array, " bin"]

    @property
    def domain(self) -> Domain:
        return self.problem.domain

    def expand(self, x: Float[Array, " parameter"], exact: Bool[Array, ...] | bool) -> Expansion:
        value, gradient, hessian = self.problem.expand(x, exact)
        work, slope = jax.value_and_grad(lambda x: self.forces @ self.problem.model.values(x))(x)
        return Expansion(value + work, gradient + slope, damped(hessian, slope * self.domain.logarithms))


def _significance(shared: tuple[Model, Minima], row: tuple[Array | None, Array]) -> Float[Array, ""]:
    model, minima = shared
    problem, best, parameter_errors, errors = minima.pick(model, row[0])
    which = row[1]
    values = problem.model.values(best)
    value, variance = values[which], finite_part(errors[which]) ** 2
    # This force empties the bin, unless no background can explain its counts: then it leaves the least one.
    counts = jnp.maximum(ratio(value**2, variance), 1.0) / LEAST_BACKGROUND
    forces = jnp.zeros_like(values).at[which].set(counts * ratio(value, variance))
    x, status, _ = minimum(_Pressed(problem, forces), jnp.asarray(best).at[which].divide(counts))
    square = 2 * (problem.terms(x).total - problem.terms(best).total)
    # What the objective does not hold, such as sources that are not profiled, is added in quadrature.
    held = jax.jvp(problem.model.values, (best,), (parameter_errors,))[1][which] ** 2
    square /= 1 + square * ratio(jnp.maximum(variance - held, 0.0), value**2)
    return jnp.where(status == Status.CONVERGED, square_root(square), jnp.nan)


def limits(
    model: Model,
    minima: Minima,
    toys: Int[np.ndarray, " limit"] | None,
    which: Int[np.ndarray, " limit"],
    sides: Float[np.ndarray, " limit"],
    rise: float,
) -> Float[Array, " limit"]:
    """Where, below (side -1) or above (+1) its best value, the profiled objective has risen by `rise`.

    `which` counts the bins, the profiled nuisances, then a shape's parameters. No limit at all is infinite, and a
    failed search NaN.
    """
    return _each(_limit, model, (minima, rise), toys, which, sides)


def _limit(shared: tuple[Model, Minima, float], row: tuple[Array | None, Array, Array]) -> Float[Array, ""]:
    toy, which, side = row
    problem, best, parameter_errors, errors = shared[1].pick(shared[0], toy)
    model = lax.stop_gradient(problem.model)
    size = model.spectrum.size
    binned = model.spectrum.is_binned
    # Splines of the logarithm may lie so many decades below their upper limit that a pull on the value does nothing.
    climbs = (side > 0) & (model.spectrum.profiles_limits and not binned)

    def shape(x: Array, model: Model = model) -> Array:
        return model.spectrum.shape_params(x[:size])

    def quantity(x: Array) -> Array:
        """Something that grows with what is profiled, and is as linear in x as can be had."""
        if binned:
            return x[which]
        values = model.values(x)
        return jnp.concatenate([jnp.where(climbs, jnp.log(jnp.abs(values) + TINY), values), x[size:], shape(x)])[which]

    errors = jnp.where(climbs, jnp.minimum(errors / (model.values(best) + TINY), 1.0), errors)
    shape_errors = jnp.abs(jax.jacfwd(shape)(best)) @ parameter_errors
    sigma = (parameter_errors if binned else jnp.concatenate([errors, parameter_errors[size:], shape_errors]))[which]
    if model.spectrum.is_logarithmic(model.penalizer):
        sigma = jnp.minimum(sigma, 1.0)
    found = limit(problem, best, quantity, binned, jnp.where(sigma > 0, sigma, 1.0), side, shared[2])
    model = problem.model
    nuisances = model.nuisances(found.x)[model.sources.free]
    value = jnp.concatenate([model.values(found.x), nuisances, shape(found.x, model)])[which]
    return jnp.where(found.failed, jnp.nan, jnp.where(found.endless, side * jnp.inf, value))
