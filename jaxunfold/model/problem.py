"""A model together with its data: the objective, and its derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core.arrays import Array, replace
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Sparse, dense, diagonal
from jaxunfold.detector.measured import Measured
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.likelihoods import NEXT_TO_NOTHING, GaussianMisfit, Misfit, weigh
from jaxunfold.model.model import Model
from jaxunfold.model.spectra.base import Bins, Walls

ROUGH_STEPS = 4
LONGEST_LOG_STEP = 3.0
# The precision of a flat prior: just enough to centre a nuisance that the data say nothing about.
FLAT_PRECISION = 1e-7
# A Hessian that takes no more multiplications than this is cheap, and its terms fit in a CPU's cache.
CHEAP_HESSIAN = 2**15


class Operator(NamedTuple):
    """A Hessian that is too large to form: its product with a vector, and roughly its diagonal."""

    product: Callable[[Array], Array]
    diagonal: Array


class Expansion(NamedTuple):
    value: Array
    gradient: Array
    hessian: Array | Operator


class Problem(Pytree):
    """What `newton.minimize` minimises. Build it inside compiled code, with `Problem.of`.

    `rough` is a first estimate of the spectrum. `information` is A'WA, where that never changes.
    `pairs[reco, true * true]` are the products of a small matrix's columns, which turn W into A'WA.
    """

    model: Model
    misfit: Misfit
    rough: Array
    information: Array | None
    pairs: Array | None

    @classmethod
    def of(cls, model: Model, measured: Measured) -> "Problem":
        response, binned = model.response, isinstance(model.spectrum, Bins)
        if isinstance(response.matrix, Sparse) and binned and not model.hessian_free:
            model = replace(model, response=replace(response, matrix=dense(response.matrix)))
        centres = model.nuisances(jnp.zeros(len(model.bounds[0])))
        off = model.background if isinstance(model.background, OffRegion) else None
        rough = _rough_spectrum(model, measured.counts, centres, 0.0 if off is None else off.mean)
        misfit = model.likelihood.given(measured, off, model.smear(rough, centres), model.prediction_variance(rough))
        information = pairs = None
        if isinstance(misfit, GaussianMisfit) and binned and not (model.priors or model.hessian_free):
            information = model.response.matrix.T @ weigh(misfit.precision, model.response.matrix)
        elif binned and not model.hessian_free and model.has_fixed_matrix and _hessian_cost(model) <= CHEAP_HESSIAN:
            matrix = dense(model.response.matrix)
            pairs = (matrix[:, :, None] * matrix[:, None]).reshape(len(matrix), -1)
        return cls(model, misfit, rough, information, pairs)

    def with_regularizer(self, **fields: Array) -> "Problem":
        return replace(self, model=self.model.with_regularizer(**fields))

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.model.bounds

    @property
    def walls(self) -> Walls | None:
        walls = self.model.spectrum.walls
        return walls and Walls(jnp.pad(walls.matrix, ((0, 0), (0, len(self.model.priors)))), walls.offset)

    @property
    def has_costly_hessian(self) -> bool:
        formed = self.information is None and not self.model.hessian_free
        return formed and _hessian_cost(self.model) > CHEAP_HESSIAN

    @property
    def logarithmic(self) -> bool:
        """Whether the spectrum's parameters are the logarithms of its bins."""
        return isinstance(self.model.spectrum, Bins) and self.model.penalizer.offset is not None

    @property
    def logarithms(self) -> np.ndarray:
        """Which parameters are the logarithms of bins."""
        return (np.arange(len(self.bounds[0])) < self.model.spectrum.size) & self.logarithmic

    @property
    def longest_step(self) -> np.ndarray:
        own = np.full(self.model.spectrum.size, LONGEST_LOG_STEP if self.logarithmic else np.inf)
        return np.append(own, np.full(len(self.model.priors), LONGEST_LOG_STEP))

    @property
    def prior_precision(self) -> np.ndarray:
        """Per parameter; zero for those of the spectrum."""
        return np.append(np.zeros(self.model.spectrum.size), np.where(self.model.flat, FLAT_PRECISION, 1.0))

    def start(self) -> Array:
        model = self.model
        own = model.spectrum.start(self.rough, model.response.efficiency, model.penalizer)
        return jnp.pad(own, (0, len(model.priors)))

    def constraint(self, x: Array) -> Array:
        """Minus the log prior of the nuisances."""
        return jnp.sum(self.prior_precision * x**2) / 2 if self.model.priors else jnp.zeros(())

    def _restraint(self, x: Array) -> Array:
        return self.model.penalty(x) + self.constraint(x)

    def value(self, x: Array) -> Array:
        return self.misfit(self.model.expected(x)) + self._restraint(x)

    def gradient(self, x: Array) -> Array:
        return self._pull(x, self.misfit.slope(self.model.expected(x))) + jax.grad(self._restraint)(x)

    def _pull(self, x: Array, slope: Array) -> Array:
        return jax.vjp(self.model.expected, x)[1](slope)[0]

    def expand(self, x: Array, exact: Array) -> Expansion:
        """Value, gradient and Hessian. Where not `exact`, the Hessian is a more convex stand-in."""
        model, size = self.model, self.model.spectrum.size
        (values, xi), from_parts = jax.vjp(lambda x: (model.values(x), model.nuisances(x)), x)
        expected, from_counts = jax.vjp(model.smear, values, xi)
        slope, weights = self.misfit.slope(expected), self.misfit.curvature(expected)
        pull, nuisance_pull = from_counts(slope)
        restraint, restraint_gradient = jax.value_and_grad(self._restraint)(x)
        value, gradient = (
            self.misfit(expected) + restraint,
            from_parts((pull, nuisance_pull))[0] + restraint_gradient,
        )
        exact = jnp.broadcast_to(exact, x.shape)
        if not isinstance(model.spectrum, Bins) and weights.ndim == 1:
            # Where far too much is expected, the observed curvature is nearly zero.
            weights = jnp.where(exact.all(), weights, jnp.maximum(weights, self.misfit.information(expected)))
        if model.hessian_free:
            return Expansion(value, gradient, self._operator(x, slope, weights, pull, exact))

        def project(directions: Array | None) -> Array:
            if self.information is not None:
                return self.information
            if directions is None:
                columns, scale = model.matrix_at(xi), model.signal_weights(xi)
                if weights.ndim == 2:
                    return columns.T @ (weights * jnp.outer(scale, scale)) @ columns
                scaled = weights * scale**2
                if self.pairs is not None:
                    return (scaled @ self.pairs).reshape(size, size)
                # With the weights on the left, XLA's CPU backend uses its faster matrix product.
                return (columns.T * scaled) @ columns
            change = lambda v: jax.jvp(lambda f: model.smear(f, xi), (values,), (v,))[1]  # noqa: E731
            rows = jax.vmap(change, in_axes=1)(directions)
            return (rows * weights if weights.ndim == 1 else rows @ weights) @ rows.T

        hessian = model.spectrum.hessian(x[:size], model.penalizer, project, pull, exact[:size])
        if model.priors:
            rows = self._nuisance_rows(x, slope, weights, exact[size:].all())
            hessian = jnp.block([[hessian, rows[:, :size].T], [rows]])
        return Expansion(value, gradient, hessian)

    def _nuisance_rows(self, x: Array, slope: Array, weights: Array, exact: Array) -> Array:
        size = self.model.spectrum.size
        own, z = x[:size], x[size:]

        def row(direction: Array) -> Array:
            change = jax.jvp(lambda z: self.model.expected(jnp.append(own, z)), (z,), (direction,))[1]
            tangents = (jnp.where(exact, direction, 0.0), weigh(weights, change))
            return jax.jvp(lambda z, slope: self._pull(jnp.append(own, z), slope), (z, slope), tangents)[1]

        return jax.vmap(row)(np.eye(len(z))) + np.eye(len(z), len(x), size) * self.prior_precision

    def _operator(self, x: Array, slope: Array, weights: Array, pull: Array, exact: Array) -> Operator:
        model, spectrum, size = self.model, self.model.spectrum, self.model.spectrum.size
        assert isinstance(spectrum, Bins)
        own, z = x[:size], x[size:]
        _, forward = jax.linearize(lambda own: model.expected(jnp.append(own, z)), own)
        backward = jax.linear_transpose(forward, own)
        _, penalty_product = jax.linearize(jax.grad(model.penalizer.penalty_at), own)
        bend = spectrum.bend(own, model.penalizer, pull, exact[:size])
        rows = self._nuisance_rows(x, slope, weights, exact[size:].all()) if model.priors else jnp.zeros((0, size))

        def product(v: Array) -> Array:
            block = backward(weigh(weights, forward(v[:size])))[0] + bend * v[:size] + penalty_product(v[:size])
            return jnp.append(block + v[size:] @ rows[:, :size], rows @ v)

        reco_weights = (weights if weights.ndim == 1 else diagonal(weights)) * model.signal_weights(
            model.nuisances(x)
        ) ** 2
        data = (model.response.matrix**2).T @ reco_weights * spectrum.stretch(own, model.penalizer) ** 2
        own_diagonal = data + jnp.abs(bend) + model.penalizer.diagonal_at(own)
        return Operator(product, jnp.append(own_diagonal, jnp.diagonal(rows[:, size:])))


def _hessian_cost(model: Model) -> int:
    reco, true = model.response.shape
    return reco * true * model.spectrum.size


def _rough_spectrum(model: Model, counts: Array, centres: Array, measured_background: Array) -> Array:
    """A few steps of expectation maximisation, from the simulated spectrum or a flat one."""
    matrix, efficiency, simulated = model.response.matrix, model.response.efficiency, model.response.simulated
    counts = jnp.maximum(counts, 0.0)
    shape = jnp.ones_like(efficiency)
    if simulated is not None:
        shape = jnp.where(simulated.any(), simulated + 1e-12 * simulated.max(), shape)

    def step(_: int, f: Array) -> Array:
        expected = jnp.maximum(model.smear(f, centres) + measured_background, 0.0)
        gain = matrix.T @ (counts / (expected + NEXT_TO_NOTHING)) / jnp.where(efficiency > 0, efficiency, 1.0)
        return f * gain

    return lax.fori_loop(0, ROUGH_STEPS, step, shape * counts.sum() / (efficiency @ shape))
