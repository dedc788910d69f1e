"""The posterior as a smooth density on unbounded coordinates."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, softplus
from jax.scipy.special import ndtr, ndtri

from jaxunfold._core import (
    Array,
    ArrayLike,
    Float,
    Inequalities,
    InputError,
    Pytree,
    add_diagonal,
    as_floats,
    compiled,
    dense,
    diagonal,
    diagonal_of,
    formed,
    inverse_and_logdet,
    is_traced,
    name_bins,
    warn,
)
from jaxunfold.detector import CountsLike
from jaxunfold.methods.minimum import optimum
from jaxunfold.model import Experiment, Model, Problem
from jaxunfold.results import Fit
from jaxunfold.results.laplace import Laplace, held_by_penalty, laplace
from jaxunfold.solver.newton import ADVICE, Status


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
        f = self.softness * softplus(scaled)
        log_slope = log_sigmoid(scaled)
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
    """What `log_density` returns: the log posterior as a function of a vector y without bounds.

    `density(y)` is the log posterior up to a constant, with the Jacobian of y included. It is minus infinity where a
    spline would be negative. The prior is exp(-penalty), and otherwise flat in the bins' contents or the splines'
    parameters. y is not the spectrum, so turn each draw into one with `values`.

    Attributes:
        start: a point y near the mode, from which to start a chain.
        covariance: roughly that of the posterior in y. Use it as a sampler's inverse mass matrix.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> density = ju.log_density(ju.Model(response), [150, 150])
        >>> print(density(density.start) > density(2 * density.start))
        True
    """

    problem: Problem
    bin_map: BinMap | None
    volume_powers: Float[Array, " true"] | None
    start: Float[Array, " coordinate"]
    covariance: Float[Array, "coordinate coordinate"]

    def _mapped(self, y: Array) -> tuple[Array, Array, Array]:
        """The model's parameters, its spectrum, and the log Jacobian."""
        model = self.problem.model
        own = y[: model.spectrum.size]
        if self.bin_map is None:
            values = model.spectrum.values(own, model.penalizer)
            log_jacobian = jnp.zeros(())
        else:
            values, log_slope = self.bin_map(own)
            log_jacobian = log_slope.sum()
            offset = model.penalizer.offset
            own = values if offset is None else jnp.log(1 + values / offset)
        x: Array = jnp.append(own, y[model.spectrum.size :])
        if (ranges := _Ranges.of(self.problem)) is not None:
            x, log_slope = ranges(x)
            log_jacobian += log_slope
            values = values if self.bin_map is not None else model.values(x)
        return x, values, log_jacobian

    def parts(self, y: Float[Array, " coordinate"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The log density without the penalty, and the penalty."""
        model = self.problem.model
        x, values, log_jacobian = self._mapped(y)
        xi = model.nuisances(x)
        terms = self.problem.terms(x, model.smear(values, xi))
        rest = log_jacobian - terms.unpenalised
        if self.volume_powers is not None:
            # A lower efficiency leaves more room for f, which would otherwise pull every nuisance that way.
            efficiency = jax.grad(lambda f: model.smear(f, xi).sum())(values)
            rest += self.volume_powers @ jnp.log(jnp.where(efficiency > 0, efficiency, 1.0))
        inside = True if self.linear_inequalities is None else self.linear_inequalities.clearance(x).min() > 0
        return jnp.where(inside, rest, -jnp.inf), jnp.where(inside, terms.penalty, 0.0)

    def __call__(self, y: Float[Array, " coordinate"]) -> Float[Array, ""]:
        """The log posterior, Jacobian included, up to a constant."""
        rest, penalty = self.parts(y)
        return rest - penalty

    def params(self, y: Float[Array, " coordinate"]) -> Float[Array, " parameter"]:
        """The model's parameters."""
        return self._mapped(y)[0]

    def values(self, y: Float[Array, " coordinate"]) -> Float[Array, " bin"]:
        """The true events in each bin at one point.

        Args:
            y: a point, such as a sampler's draw. For many, use `jax.vmap(density.values)`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> density = ju.log_density(ju.Model(response), [150, 150])
            >>> print(density.values(density.start).round())
            [100. 200.]
        """
        return self._mapped(y)[1]

    def nuisances(self, y: Float[Array, " coordinate"]) -> Float[Array, " nuisance"]:
        """The nuisance parameters at one point, in the order of the model's `nuisance_names`.

        Args:
            y: a point, such as a sampler's draw.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, background=[10, 10], systematics=ju.Systematic.background("rate", 0.1))
            >>> density = ju.log_density(model, [160, 160])
            >>> model.nuisance_names, density.nuisances(density.start).shape
            (('rate',), (1,))
        """
        return self.problem.model.nuisances(self.params(y))

    @property
    def has_inequalities(self) -> bool:
        """Whether the density is zero in places, where a spline would be negative."""
        return self.linear_inequalities is not None

    @property
    def linear_inequalities(self) -> Inequalities | None:
        """Those inequalities, which are planes in y."""
        return self.problem.domain.inequalities


class _Ranges(NamedTuple):
    """Maps the real line onto the ranges of the bounded parameters, other than bins.

    A `slope` of zero marks those that have two bounds, and one of +-1 those that have only a lower or an upper one.
    """

    bounded: np.ndarray
    slope: np.ndarray
    origin: np.ndarray
    length: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> _Ranges | None:
        lower, upper, *_ = problem.domain
        spectrum = problem.model.spectrum
        bins = (np.arange(len(lower)) < spectrum.size) & spectrum.is_binned
        bounded = (np.isfinite(lower) | np.isfinite(upper)) & ~bins
        slope = 1.0 * np.isfinite(lower) - np.isfinite(upper)
        origin = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, 0.0))
        length = np.where(np.isfinite(upper - lower), upper - lower, 1.0)
        return cls(bounded, slope, origin, length) if bounded.any() else None

    def __call__(self, y: Array) -> tuple[Array, Array]:
        """The parameters, and the log Jacobian up to a constant."""
        between = self.slope == 0
        x = self.origin + jnp.where(between, self.length * ndtr(y), self.slope * softplus(y))
        return jnp.where(self.bounded, x, y), jnp.sum(self.bounded * jnp.where(between, -(y**2) / 2, log_sigmoid(y)))

    def inverse(self, x: Array) -> jax.Array:
        """Of a point that is moved clear of the bounds."""
        between = ndtri(0.05 + 0.9 * jnp.clip((x - self.origin) / self.length, 0.0, 1.0))
        beyond = _unsoftplus(jnp.maximum(self.slope * (x - self.origin), 0.01))
        return jnp.where(self.bounded, jnp.where(self.slope == 0, between, beyond), x)


def log_density(model: Model, counts: CountsLike, *, upper: ArrayLike | None = None) -> LogDensity:
    """The log posterior that `sample` draws from, as a function for other samplers.

    Its argument is a vector without bounds, which suits Hamiltonian samplers. Nuisances that are not profiled stay at
    their centres. Unlike `sample`, it works under `jit`, `vmap` and `grad`.

    Args:
        model: as for `sample`.
        counts: as for `fit`.
        upper: a bound from above, for all bins or for each, as for `sample`.

    Returns:
        A `LogDensity`, which also holds a starting point and a metric, and turns a draw into a spectrum.

    Examples:
        >>> import blackjax, jax
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> density = ju.log_density(ju.Model(response), [150, 150])
        >>> nuts = blackjax.nuts(density, step_size=0.5, inverse_mass_matrix=density.covariance)
        >>> state, info = jax.jit(nuts.step)(jax.random.key(0), nuts.init(density.start))
        >>> density.values(state.position).shape
        (2,)
    """
    return density_and_mode(model, Experiment.single(model, counts), upper)[0]


def density_and_mode(model: Model, experiment: Experiment, upper: ArrayLike | None) -> tuple[LogDensity, Fit]:
    spectrum = model.spectrum
    if model.hessian_free:
        raise InputError("this model is too large to sample: use fit, or fewer bins")
    ceiling = None if upper is None else as_floats("upper", upper, positive=True).ravel()
    if ceiling is not None:
        if not (spectrum.is_binned and spectrum.nonnegative_values) or ceiling.size not in (1, spectrum.size):
            raise InputError("upper must be one number, or one for each bin of a nonnegative binned spectrum")
    elif spectrum.is_binned and model.regularizer is None and not is_traced(model) and not model.efficiency.all():
        raise InputError(
            f"true {name_bins(model.efficiency == 0)} unmeasured, so a posterior needs upper= or a regularizer"
        )
    density, found = _build(model.bare, experiment, ceiling)
    mode = found.labelled(model, experiment)
    if is_traced(density):
        return density, mode
    if not np.isfinite(density.covariance).all():
        advice = ADVICE[Status(int(mode.status) or Status.SINGULAR)]
        raise InputError(f"the posterior cannot be sampled, since its fit failed: {advice}")
    if mode.status == Status.SINGULAR:
        warn(f"the posterior rests on the flat prior, since {ADVICE[Status.SINGULAR]}")
    elif mode.converged:
        mode.refolding.goodness.warn_if_poor()
    return density, mode


@compiled
def _build(model: Model, experiment: Experiment, upper: Array | None) -> tuple[LogDensity, Fit]:
    problem = experiment.problem(model)
    spectrum = model.spectrum
    # The coordinates are a matter of convenience, and take no part in derivatives.
    frozen = jax.lax.stop_gradient(problem)
    x, status, _ = optimum(frozen)
    normal = laplace(frozen, x)
    own = x[: spectrum.size]
    bin_map = powers = None
    if model.size > spectrum.size:
        powers = frozen.model.spectrum.volume_powers(own, frozen.model.penalizer, held_by_penalty(frozen, x, normal))
        powers = jnp.where(jnp.isfinite(powers), powers, 1.0)
    if spectrum.is_binned and spectrum.nonnegative_values:
        bin_map, values = _bin_map(frozen, x, normal, upper)
        own = bin_map.inverse(values)
    start = jnp.append(own, x[spectrum.size :])
    if (ranges := _Ranges.of(frozen)) is not None:
        start = ranges.inverse(start)
    density = LogDensity(frozen, bin_map, powers, start, jnp.zeros(()))

    # Each parameter depends on its own coordinate alone.
    ones = jnp.ones_like(start)
    moved, slope = jax.jvp(density.params, (start,), (ones,))
    from_jacobian = -jax.jvp(jax.grad(lambda y: density._mapped(y)[2] + 0.0 * y.sum()), (start,), (ones,))[1]
    hessian = add_diagonal(formed(frozen.expand(moved, False).hessian) * jnp.outer(slope, slope), from_jacobian)
    if bin_map is not None:
        # Where the data say nothing, the Jacobian alone sets a width.
        hessian = add_diagonal(hessian, jnp.pad(0.01 / (bin_map.softness**2 + own**2), (0, model.size - len(own))))
    covariance = jnp.where(status == Status.NOT_FINITE, jnp.nan, inverse_and_logdet(hessian)[0])
    return LogDensity(problem, bin_map, powers, start, covariance), Fit.at(frozen, x, status, normal)


def _bin_map(problem: Problem, x: Array, normal: Laplace, upper: Array | None) -> tuple[BinMap, Array]:
    """The map for this posterior, and a spectrum near its mode that is clear of the bound."""
    model = problem.model
    spectrum = model.spectrum
    regularizer = model.penalizer
    efficiency = model.response.efficiency
    weights = problem.misfit.information(model.expected(x))
    information = diagonal_of(weights) @ dense(model.response.matrix) ** 2
    variance = 1 / information + (0.0 if model.likelihood.signed else 1 / efficiency**2)
    # The error of each bin from the data, were all others known.
    conditional_errors = jnp.sqrt(jnp.minimum(variance, 1e12 * variance.min()))
    sigma = jnp.sqrt(diagonal(normal.covariance))[: spectrum.size]
    values = model.values(x)
    stretch = spectrum.stretch(x[: spectrum.size], regularizer)
    error = jnp.where(sigma > 0, sigma * stretch, conditional_errors)
    if upper is not None:
        error = jnp.where(efficiency > 0, jnp.minimum(error, upper), upper)
    if regularizer.offset is None:
        return BinMap(error / 2, None, jnp.zeros(()), upper), jnp.maximum(values, 0.3 * error)
    values = jnp.maximum(values, 0.3 * jnp.where(sigma < 2, error, conditional_errors))
    stretch = values + regularizer.offset
    smoothing = regularizer.diagonal_at(jnp.log1p(values / regularizer.offset)) * conditional_errors**2 / stretch
    knee = jnp.minimum(jnp.maximum(error, conditional_errors) / 2 + smoothing, 1e4 * (stretch + conditional_errors))
    shift = _unsoftplus(regularizer.offset / knee)
    softness = jnp.minimum(error / 2 * (1 / stretch + 1 / knee), 1.0)
    return BinMap(softness, knee, shift, upper), values
