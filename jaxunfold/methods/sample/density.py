"""The posterior as a smooth density on unbounded coordinates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, softplus
from jax.scipy.special import ndtr, ndtri

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, require_x64, to_host
from jaxunfold._core.compiling import compiled
from jaxunfold._core.linalg import inverse_and_logdet
from jaxunfold._core.pytree import Pytree
from jaxunfold.errors import InputError, warn
from jaxunfold.model.likelihoods import PoissonMisfit
from jaxunfold.model.model import Model
from jaxunfold.model.problem import Problem
from jaxunfold.model.spectra.base import Bins
from jaxunfold.model.trial import Trial
from jaxunfold.results.fit import Fit
from jaxunfold.results.outcome import Outcome, outcome
from jaxunfold.results.uncertainty import Laplace, held_by_penalty, laplace
from jaxunfold.solver.newton import ADVICE, Status
from jaxunfold.solver.optimum import optimum
from jaxunfold.solver.steps import add_diagonal, hessian_diagonal


def _unsoftplus(x: Array) -> Array:
    return x + jnp.log(-jnp.expm1(-x))


class BinMap(NamedTuple):
    """From the real line onto 0 < f < `upper`, shaped so that the posterior comes out nearly normal.

    The map is logarithmic within `softness` of the bound. Under a penalty on ln(f + offset) it follows
    that logarithm up to f = `knee`, where the likelihood takes over, and is linear beyond.
    """

    softness: Array
    knee: Array | None
    shift: Array
    upper: Array | None

    def __call__(self, y: Array) -> tuple[Array, Array]:
        """f, and ln(df / dy) up to a constant."""
        scaled = y / self.softness
        f, log_slope = self.softness * softplus(scaled), log_sigmoid(scaled)
        if self.knee is not None:
            log_slope += log_sigmoid(f + self.shift)
            f = self.knee * jnp.maximum(softplus(f + self.shift) - softplus(self.shift), 0.0)
        if self.upper is not None:
            log_slope += 2 * (log_sigmoid(2 * f / self.upper) - f / self.upper)
            f = self.upper * jnp.tanh(f / self.upper)
        return f, log_slope

    def inverse(self, f: Array) -> Array:
        if self.upper is not None:
            f = self.upper * jnp.arctanh(jnp.minimum(f / self.upper, 0.99))
        if self.knee is not None:
            f = _unsoftplus(f / self.knee + softplus(self.shift)) - self.shift
        return self.softness * _unsoftplus(f / self.softness)


class LogDensity(Pytree):
    """The log posterior, up to a constant, as a function of an unbounded vector y.

    The prior is exp(-penalty), flat in the bins' contents or the splines' parameters. `start` lies near
    the mode, and `covariance` approximates the posterior's in y: use it as a sampler's metric.
    """

    problem: Problem
    bin_map: BinMap | None
    volume_powers: Array | None
    start: Array
    covariance: Array

    def _mapped(self, y: Array) -> tuple[Array, Array, Array]:
        """The model's parameters, its spectrum, and the log Jacobian."""
        model, size = self.problem.model, self.problem.model.spectrum.size
        own, z, log_jacobian = y[:size], y[size:], jnp.zeros(())
        if self.bin_map is None:
            values = model.spectrum.values(own, model.penalizer)
        else:
            values, log_slope = self.bin_map(own)
            offset, log_jacobian = model.penalizer.offset, log_slope.sum()
            own = values if offset is None else jnp.log(1 + values / offset)
        if model.flat.any():
            log_jacobian -= jnp.sum(model.flat * z**2) / 2
            z = jnp.where(model.flat, 2 * ndtr(z) - 1, z)
        return jnp.append(own, z), values, log_jacobian

    def parts(self, y: Array) -> tuple[Array, Array]:
        """The log density without the penalty, and the penalty."""
        problem, (x, values, log_jacobian) = self.problem, self._mapped(y)
        xi = problem.model.nuisances(x)
        expected = problem.model.smear(values, xi)
        rest = log_jacobian - problem.misfit(expected) - problem.constraint(x)
        if self.volume_powers is not None:
            # A lower efficiency leaves more room for f, which would otherwise pull every nuisance that way.
            efficiency = jax.grad(lambda f: problem.model.smear(f, xi).sum())(values)
            rest += self.volume_powers @ jnp.log(jnp.where(efficiency > 0, efficiency, 1.0))
        if problem.walls is None:
            return rest, problem.model.penalty(x)
        inside = problem.walls.clearance(x).min() > 0
        return jnp.where(inside, rest, -jnp.inf), jnp.where(inside, problem.model.penalty(x), 0.0)

    def __call__(self, y: Array) -> Array:
        rest, penalty = self.parts(y)
        return rest - penalty

    def params(self, y: Array) -> Array:
        """The model's parameters."""
        return self._mapped(y)[0]

    def values(self, y: Array) -> Array:
        """True events per bin."""
        return self._mapped(y)[1]

    def nuisances(self, y: Array) -> Array:
        """In the order of the model's `nuisance_names`."""
        return self.problem.model.nuisances(self.params(y))


def log_density(model: Model, counts: Any, *, upper: ArrayLike | None = None) -> LogDensity:
    """The model's posterior for other samplers; see `LogDensity`. `upper` bounds every bin from above."""
    require_x64()
    trial, binned = Trial.single(model, counts), isinstance(model.spectrum, Bins)
    if model.hessian_free:
        raise InputError("this model is too large to sample: use fit, or fewer bins")
    if upper is not None:
        upper = as_floats("upper", upper, positive=True).ravel()
        if not binned or not model.spectrum.nonnegative_values or upper.size not in (1, model.spectrum.size):
            raise InputError("upper must be one number, or one for each bin of a nonnegative binned spectrum")
    elif binned and model.regularizer is None and not is_traced(model) and not model.response.efficiency.all():
        unmeasured = name_bins(model.response.efficiency == 0)
        raise InputError(f"true {unmeasured} unmeasured, so a posterior needs upper= or a regularizer")
    density, found = to_host(_build(model.bare(), trial, upper))
    if is_traced(density):
        return density
    mode = Fit.of(model, trial, found)
    if not np.isfinite(density.covariance).all():
        advice = ADVICE[Status(int(mode.status) or Status.SINGULAR)]
        raise InputError(f"the posterior cannot be sampled, since its fit failed: {advice}")
    if mode.status == Status.SINGULAR:
        warn(f"the posterior rests on the flat prior, since {ADVICE[Status.SINGULAR]}")
    elif mode.converged:
        mode.goodness.warn_if_poor()
    return density


@compiled
def _build(model: Model, trial: Trial, upper: Array | None) -> tuple[LogDensity, Outcome]:
    problem, size = trial.problem(model), model.spectrum.size
    # The coordinates are a matter of convenience, and take no part in derivatives.
    frozen = jax.lax.stop_gradient(problem)
    x, status, _ = optimum(frozen)
    normal, bin_map, powers, own = laplace(frozen, x), None, None, x[:size]
    if model.priors:
        powers = frozen.model.spectrum.volume_powers(own, frozen.model.penalizer, held_by_penalty(frozen, x, normal))
        powers = jnp.where(jnp.isfinite(powers), powers, 1.0)
    if model.spectrum.lower == 0:
        bin_map, values = _bin_map(frozen, x, normal, upper)
        own = bin_map.inverse(values)
    z = jnp.where(model.flat, ndtri((0.9 * x[size:] + 1) / 2), x[size:])
    start = jnp.append(own, z)
    density = LogDensity(frozen, bin_map, powers, start, jnp.zeros(()))

    # Each parameter depends on its own coordinate alone.
    ones = jnp.ones_like(start)
    moved, slope = jax.jvp(density.params, (start,), (ones,))
    bend = -jax.jvp(jax.grad(lambda y: density._mapped(y)[2] + 0.0 * y.sum()), (start,), (ones,))[1]
    hessian = add_diagonal(frozen.expand(moved, False).hessian * jnp.outer(slope, slope), bend)
    if bin_map is not None:
        # Where the data say nothing, the Jacobian alone sets a width.
        hessian = add_diagonal(hessian, jnp.pad(0.01 / (bin_map.softness**2 + own**2), (0, len(z))))
    covariance = jnp.where(status == Status.NOT_FINITE, jnp.nan, inverse_and_logdet(hessian)[0])
    return LogDensity(problem, bin_map, powers, start, covariance), outcome(frozen, x, status, normal)


def _bin_map(problem: Problem, x: Array, normal: Laplace, upper: Array | None) -> tuple[BinMap, Array]:
    """The map for this posterior, and a spectrum near its mode that is clear of the bound."""
    model, spectrum = problem.model, problem.model.spectrum
    assert isinstance(spectrum, Bins)
    own, regularizer, efficiency = x[: spectrum.size], model.penalizer, model.response.efficiency
    weights = problem.misfit.information(model.expected(x))
    information = (weights if weights.ndim == 1 else hessian_diagonal(weights)) @ model.response.matrix**2
    variance = 1 / information + (1 / efficiency**2 if isinstance(problem.misfit, PoissonMisfit) else 0.0)
    # The error of each bin from the data, were all others known.
    alone = jnp.sqrt(jnp.minimum(variance, 1e12 * variance.min()))
    sigma = jnp.sqrt(hessian_diagonal(normal.covariance))[: spectrum.size]
    values, stretch = model.values(x), spectrum.stretch(own, regularizer)
    error = jnp.where(sigma > 0, sigma * stretch, alone)
    if upper is not None:
        error = jnp.where(efficiency > 0, jnp.minimum(error, upper), upper)
    if regularizer.offset is None:
        return BinMap(error / 2, None, None, upper), jnp.maximum(values, 0.3 * error)
    values = jnp.maximum(values, 0.3 * jnp.where(sigma < 2, error, alone))
    stretch = values + regularizer.offset
    smoothing = regularizer.diagonal_at(jnp.log1p(values / regularizer.offset)) * alone**2 / stretch
    knee = jnp.minimum(jnp.maximum(error, alone) / 2 + smoothing, 1e4 * (stretch + alone))
    shift = _unsoftplus(regularizer.offset / knee)
    softness = jnp.minimum(error / 2 * (1 / stretch + 1 / knee), 1.0)
    return BinMap(softness, knee, shift, upper), values
