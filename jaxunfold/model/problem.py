"""A model together with its data: the one objective, and its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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
    Inequalities,
    InputError,
    Int,
    Memory,
    Objective,
    Operator,
    Scalar,
    Sparse,
    band_of,
    banded_gram,
    dense,
    diagonal_of,
    in_any_lane,
    ratio,
    replace,
    sandwich,
    weigh,
)
from jaxunfold.model.likelihoods.base import Misfit
from jaxunfold.model.model import Model
from jaxunfold.model.spectra.base import LONGEST_LOG_STEP
from jaxunfold.model.spectra.bins import logarithm_curvature
from jaxunfold.model.systematics.effects import Change

# A Hessian that takes no more multiplications than this is cheap, and its terms fit in a CPU's cache.
CHEAP_HESSIAN = 2**15
# A costly one is kept until some bin's weight has changed by this share, which bounds the error of a step.
MOST_DRIFT = 0.2
# A huge one is worth a search for its band. Without a band it costs as much as several steps, and is kept longer.
HUGE_HESSIAN = 2**23
MOST_HUGE_DRIFT = 0.5


class Terms(NamedTuple):
    """The objective is their sum. `constraint` is minus the log prior of the nuisances."""

    misfit: Scalar
    constraint: Scalar
    penalty: Scalar

    @property
    def unpenalised(self) -> Float[Array, ""]:
        return jnp.asarray(self.misfit + self.constraint)

    @property
    def total(self) -> Float[Array, ""]:
        return self.unpenalised + self.penalty


class Problem(Objective):
    """What a fit minimises. Build it inside compiled code, with `Problem.of`.

    Attributes:
        estimate: a first estimate of the spectrum.
        information: A'WA, where that never changes.
        band: of a large matrix; see `band_of`.
    """

    model: Model
    misfit: Misfit
    estimate: Float[Array, " true"]
    information: Float[Array, "true true"] | None = None
    band: Int[Array, " block"] | None = None

    @classmethod
    def of(cls, model: Model, misfit: Misfit, estimate: Float[Array, " true"]) -> Problem:
        if model.is_linear:
            raise InputError("the model of unfold is linear in the counts: only fit, fit_each and toys take it")
        response = model.response
        forms_matrix = model.spectrum.is_binned and not model.hessian_free
        if isinstance(response.matrix, Sparse) and forms_matrix:
            model = replace(model, response=replace(response, matrix=dense(response.matrix)))
        if not (forms_matrix and misfit.is_quadratic) or model.sources.size:
            huge = forms_matrix and response.shape[0] * response.shape[1] ** 2 > HUGE_HESSIAN
            return cls(model, misfit, estimate, band=band_of(model.matrix_at(None)) if huge else None)
        return cls(model, misfit, estimate, sandwich(model.matrix_at(None).T, misfit.curvature(misfit.counts)))

    def with_numbers(self, numbers: Mapping[str, Array]) -> Problem:
        return replace(self, model=self.model.with_numbers(numbers))

    @property
    def domain(self) -> Domain:
        spectrum = self.model.spectrum
        sources = self.model.sources
        lower, upper = sources.bounds
        # Without a prior, nothing says how far a nuisance has to go.
        steps = np.where(np.isinf(sources.spread[sources.free]), np.inf, LONGEST_LOG_STEP)
        logarithmic = spectrum.is_logarithmic(self.model.penalizer)
        inequalities = spectrum.inequalities

        def joined(own: Scalar, nuisances: Scalar) -> np.ndarray:
            return np.append(np.broadcast_to(own, spectrum.size), np.broadcast_to(nuisances, len(lower)))

        return Domain(
            lower=joined(spectrum.lower, lower),
            upper=joined(spectrum.upper, upper),
            longest_step=joined(LONGEST_LOG_STEP if logarithmic else spectrum.longest_step, steps),
            logarithms=joined(logarithmic, False),
            inequalities=inequalities
            and Inequalities(jnp.pad(inequalities.matrix, ((0, 0), (0, len(lower)))), inequalities.offset),
        )

    @property
    def has_costly_hessian(self) -> bool:
        reco, true = self.model.response.shape
        formed = self.information is None and not self.model.hessian_free
        return formed and reco * true * self.model.spectrum.size > CHEAP_HESSIAN

    @property
    def is_quadratic(self) -> bool:
        """Whether one Newton step, from anywhere, reaches the minimum."""
        model = self.model
        linear = model.spectrum.is_linear(model.penalizer) and model.size == model.spectrum.size
        return linear and self.misfit.is_quadratic and model.penalizer.is_quadratic and self.domain.is_unbounded

    def start(self) -> Float[Array, " parameter"]:
        model = self.model
        own = model.spectrum.start(self.estimate, model.response.efficiency, model.penalizer)
        return jnp.pad(own, (0, model.size - len(own)))

    def constraint(self, x: Float[Array, " parameter"]) -> Scalar:
        sources = self.model.sources
        return sources.precision @ sources.standard(x[self.model.spectrum.size :]) ** 2 / 2 if sources.size else 0.0

    def terms(self, x: Float[Array, " parameter"], expected: Float[Array, " reco"] | None = None) -> Terms:
        """The objective at x, whose `expected` counts may be given."""
        expected = self.model.expected(x) if expected is None else expected
        return Terms(self.misfit(expected), self.constraint(x), self.model.penalty(x))

    def _first_order(self, x: Array) -> tuple[Array, Array, Array]:
        """The objective, its gradient, and the expected counts."""
        expected, from_counts = jax.vjp(self.model.expected, x)
        value, own_gradient = jax.value_and_grad(lambda x: self.terms(x, expected).total)(x)
        return value, own_gradient + from_counts(self.misfit.slope(expected))[0], expected

    def gradient(self, x: Float[Array, " parameter"]) -> Float[Array, " parameter"]:
        return self._first_order(x)[1]

    def expand(self, x: Float[Array, " parameter"], exact: Bool[Array, ...] | bool) -> Expansion:
        return self.expand_recalling(x, jnp.asarray(exact), None, np.array(True))[0]

    def empty_memory(self) -> Memory | None:
        """A'WA changes only as the expected counts do, and those settle long before the spectrum."""
        model = self.model
        reco, true = model.response.shape
        fixed = model.spectrum.is_binned and model.sources.matrix_change(model.sources.centres, true) is None
        diagonal = jax.eval_shape(self.misfit.curvature, jnp.ones(reco)).ndim == 1
        # Old weights cost a few more steps, which pays only if the part that is kept is most of the Hessian.
        if not (fixed and diagonal and self.has_costly_hessian and 2 * true**2 > model.size**2):
            return None
        return Memory(jnp.zeros((true, true)), jnp.zeros(reco), jnp.zeros(()))

    @property
    def has_valleys(self) -> bool:
        return self.model.size > self.model.spectrum.size

    def expand_recalling(
        self, x: Float[Array, " parameter"], exact: Bool[Array, ...], memory: Memory | None, wanted: Bool[Array, ""]
    ) -> tuple[Expansion, Memory | None]:
        model = self.model
        size = model.spectrum.size
        value, gradient, expected = self._first_order(x)
        exact = jnp.broadcast_to(exact, x.shape)
        slope = self.misfit.slope(expected)
        weights = self.misfit.curvature(expected)
        if weights.ndim == 1 and not self.misfit.is_quadratic:
            # Where far too much is expected, the observed curvature is nearly zero.
            least = 0.0 if model.spectrum.is_binned else self.misfit.information(expected)
            weights = jnp.where(exact.all(), weights, jnp.maximum(weights, least))
        xi = model.nuisances(x)
        (pull,) = jax.vjp(lambda values: model.smear(values, xi), model.values(x))[1](slope)
        if memory is not None:
            squares = model.signal_weights(xi) ** 2
            memory = self._refreshed(memory, weights * squares, wanted)
            # Along a valley the blocks of the Hessian nearly cancel, so all must be made with the same weights.
            weights = ratio(memory.weights, squares)
        rows = self._nuisance_rows(x, slope, weights, exact[size:].all()) if model.size > size else None
        if model.hessian_free:
            return Expansion(value, gradient, self._operator(x, weights, pull, exact[:size], rows)), None
        data = (lambda: self._data(x, weights)) if memory is None else (lambda: memory.part)
        hessian = model.spectrum.hessian(x[:size], model.penalizer, data, pull, exact[:size])
        hessian = hessian if rows is None else jnp.block([[hessian, rows[:, :size].T], [rows]])
        return Expansion(value, gradient, hessian), memory

    def _refreshed(self, memory: Memory, weights: Array, wanted: Array) -> Memory:
        """`memory`, or a new one if the weights have moved on."""
        changes = jnp.abs(weights - memory.weights) / (jnp.abs(weights) + jnp.abs(memory.weights) + TINY)
        drift = 2 * changes.max()
        most = MOST_DRIFT if self.band is None else jnp.where(self.band.min() < 0, MOST_HUGE_DRIFT, MOST_DRIFT)
        stale = in_any_lane(wanted & ~(drift < most))
        part = lax.cond(stale, lambda: banded_gram(self.model.matrix_at(None), weights, self.band), lambda: memory.part)
        return Memory(part, jnp.where(stale, weights, memory.weights), jnp.where(stale, 0.0, drift))

    def _data(self, x: Array, weights: Array) -> Array:
        """The Gauss-Newton matrix of the misfit: in the values of a binned spectrum, or else in its parameters."""
        model = self.model
        if self.information is not None:
            return self.information
        xi = model.nuisances(x)
        if not model.spectrum.is_binned:
            return sandwich(self.spectrum_jacobian(x).T, weights)
        scale = model.signal_weights(xi)
        return sandwich(
            model.matrix_at(xi).T, weights * (scale**2 if weights.ndim == 1 else scale * jnp.reshape(scale, (-1, 1)))
        )

    def spectrum_jacobian(self, x: Float[Array, " parameter"]) -> Float[Array, "reco own"]:
        """d expected / d (the spectrum's parameters)."""
        model = self.model
        own = x[: model.spectrum.size]
        xi = model.nuisances(x)
        if model.spectrum.is_binned:
            signal = model.matrix_at(xi) * model.spectrum.stretch(own, model.penalizer)
        else:
            signal = self._signal_map(xi)(model.spectrum.jacobian(own, model.penalizer))
        return (signal.T * model.signal_weights(xi)).T

    def _signal_map(self, xi: Array) -> Callable[[Array], Array]:
        """Applies A(xi) to columns of true values, without making a sparse matrix dense."""
        model = self.model
        if isinstance(model.response.matrix, Sparse):
            return jax.vmap(lambda values: jnp.asarray(model.parts(values, xi).signal), 1, 1)
        return lambda columns: model.matrix_at(xi) @ columns

    def nuisance_jacobian(self, x: Float[Array, " parameter"]) -> Float[Array, "nuisance reco"]:
        return self.model.nuisance_jacobian(self.model.values(x), self.model.nuisances(x))

    def jacobian(self, x: Float[Array, " parameter"]) -> Float[Array, "reco parameter"]:
        """d expected / dx."""
        free = self.model.sources.free
        own = self.spectrum_jacobian(x)
        return jnp.concatenate([own, self.nuisance_jacobian(x)[free].T], axis=1) if len(free) else own

    def _nuisance_rows(self, x: Array, slope: Array, weights: Array, exact: Array) -> Float[Array, "free parameter"]:
        """The Hessian's rows for the profiled nuisances, by the chain rule through the parts of the counts.

        Autodiff of the whole model would take each effect once for every nuisance.
        """
        model = self.model
        sources = model.sources
        free = sources.free
        xi = model.nuisances(x)
        values = model.values(x)
        parts = model.parts(values, xi)
        given = sources.slopes(xi, values)
        slopes = jax.tree.map(lambda part: part[free], model.completed(given))
        jacobian = jax.vmap(jax.linearize(model.combine, parts)[1])(slopes)

        def pull_of(parts: Change, slope: Array) -> Change:
            return jax.vjp(model.combine, parts)[1](slope)[0]

        pull, pull_along = jax.linearize(pull_of, parts, slope)
        own_slopes = jax.tree.map(lambda part: exact * part, slopes)
        pulls = jax.vmap(pull_along)(own_slopes, weigh(weights, jacobian.T).T)
        twice, mixed = sources.curvature(xi, values, pull)
        pairs = ((a, b) for a, b, own in zip(pulls, slopes, given, strict=True) if own is not None)
        block = sum(a.reshape(len(free), -1) @ b.reshape(len(free), -1).T for a, b in pairs)
        block += exact * twice[free][:, free] + np.diag(sources.precision[free])

        _, from_spectrum = jax.vjp(lambda own: model.spectrum.values(own, model.penalizer), x[: model.spectrum.size])
        (by_values,) = jax.linear_transpose(self._signal_map(xi), jnp.zeros((len(values), len(free))))(pulls.signal.T)
        (cross,) = jax.vmap(from_spectrum)(by_values.T + exact * mixed[free])
        return jnp.concatenate([cross, block], axis=1)

    def _operator(self, x: Array, weights: Array, pull: Array, exact: Array, rows: Array | None) -> Operator:
        model = self.model
        size = model.spectrum.size
        own = x[:size]
        nuisance_rows = jnp.zeros((0, size)) if rows is None else rows
        _, forward = jax.linearize(lambda own: model.expected(jnp.append(own, x[size:])), own)
        backward = jax.linear_transpose(forward, own)
        _, penalty_product = jax.linearize(jax.grad(model.penalizer.penalty_at), own)
        stretch = model.spectrum.stretch(own, model.penalizer)
        curvature = logarithm_curvature(own, model.penalizer, pull * stretch, exact)

        def product(v: Array) -> Array:
            block = backward(weigh(weights, forward(v[:size])))[0] + curvature * v[:size] + penalty_product(v[:size])
            return jnp.append(block + v[size:] @ nuisance_rows[:, :size], nuisance_rows @ v)

        reco_weights = diagonal_of(weights) * model.signal_weights(model.nuisances(x)) ** 2
        data = (model.response.matrix**2).T @ reco_weights * stretch**2
        diagonal = data + jnp.abs(curvature) + model.penalizer.diagonal_at(own)
        return Operator(product, jnp.append(diagonal, jnp.diagonal(nuisance_rows[:, size:])))
