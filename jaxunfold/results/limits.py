"""Limits on a fit's bins and nuisances from the profile likelihood."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import TINY, Array, Bool, Float, Int, is_traced, ratio, xp
from jaxunfold.model import Experiment, Model
from jaxunfold.results.intervals import Ends, sigmas
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.profile import limit


class Minima(NamedTuple):
    """One fit, or a stack of them, with no more than limits need. `parameter_errors` are those of `params`."""

    experiment: Experiment
    params: Float[Array, "... parameter"]
    parameter_errors: Float[Array, "... parameter"]
    values: Float[Array, "... bin"]
    errors: Float[Array, "... bin"]
    converged: Bool[Array, ...]


def bounded_interval(model: Model, minima: Minima, level: float) -> Ends:
    """values -+ z errors, cut at zero where the spectrum is.

    A bin within its error of zero gets its upper end from the profile likelihood, at a rise of at least
    -ln(1 - level): with no counts that is the classical Poisson limit.
    """
    z = sigmas(level)
    low = minima.values - z * minima.errors
    high = minima.values + z * minima.errors
    concrete = not is_traced(low)
    if model.spectrum.profiles_limits:
        near = (minima.values < minima.errors) & xp.isfinite(minima.errors) & xp.asarray(minima.converged)[..., None]
        places = np.nonzero(near if concrete else np.ones(near.shape))
        if len(places[0]):
            rise = max(z**2 / 2, -math.log1p(-level))
            toys = places[0] if minima.experiment.is_stacked else None
            found = limits(model, minima, toys, places[-1], np.ones(len(places[0])), rise)
            spread = np.full(near.shape, np.nan)
            if concrete:
                spread[places] = found
            everywhere = spread if concrete else found.reshape(near.shape)
            high = xp.where(near & ~xp.isnan(everywhere), everywhere, high)
            if not model.spectrum.is_binned:
                # Stiff splines cannot raise one bin alone, but nature can.
                high = xp.maximum(high, near * ratio(rise, model.efficiency))
    return (xp.maximum(low, 0.0) if model.spectrum.nonnegative_values else low), high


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
    # A fixed number of lanes, so that another number of bins near zero compiles nothing new.
    lanes = lanes_for(model.floats_per_fit) if toys is not None else 1
    return map_batched(_limit, (model.bare, minima, rise), (toys, which, sides), lanes=lanes, progress="limits")


def _limit(shared: tuple[Model, Minima, float], row: tuple[Array | None, Array, Array]) -> Float[Array, ""]:
    model, minima, rise = lax.stop_gradient(shared)
    toy, which, side = row
    problem = minima.experiment.pick(toy).problem(model)
    best, parameter_errors, errors = (
        each if toy is None else each[toy] for each in (minima.params, minima.parameter_errors, minima.errors)
    )
    size = model.spectrum.size
    binned = model.spectrum.is_binned
    # Splines of the logarithm may lie so many decades below their upper limit that a pull on the value does nothing.
    climbs = (side > 0) & (model.spectrum.profiles_limits and not binned)

    def shape(x: Array) -> Array:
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
    found = limit(problem, best, quantity, binned, jnp.where(sigma > 0, sigma, 1.0), side, rise)
    nuisances = model.nuisances(found.x)[model.sources.free]
    value = jnp.concatenate([model.values(found.x), nuisances, shape(found.x)])[which]
    return jnp.where(found.failed, jnp.nan, jnp.where(found.endless, side * jnp.inf, value))
