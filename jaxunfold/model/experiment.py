"""What changes from one fit of a model to the next."""

from __future__ import annotations

from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import (
    TINY,
    Array,
    ArrayLike,
    Float,
    InputError,
    Int,
    Scalar,
    aligned,
    as_floats,
    assembled,
    is_pandas,
    is_traced,
    ratio,
    replace,
    require_x64,
)
from jaxunfold.detector import Counts, CountsLike, as_rows
from jaxunfold.model.backgrounds import OffRegion, unweighted_off_counts
from jaxunfold.model.likelihoods.base import Misfit, Observed, PooledBackground
from jaxunfold.model.likelihoods.poisson import ENOUGH_EVENTS, mean_weights
from jaxunfold.model.model import Model
from jaxunfold.model.pooling import Windows
from jaxunfold.model.problem import Problem

AnyModel = TypeVar("AnyModel", bound=Model)

# Steps of expectation maximisation before a fit. Each saves about half a Newton step, and more save nothing.
FIRST_STEPS = 4


class Experiment(NamedTuple):
    """Counts, with any off counts and numbers of the regularizer that replace the model's. Toys stack these."""

    measured: Annotated[Counts, "reco"]
    off_counts: Float[Array, "*toy reco"] | None
    fields: dict[str, Array]

    @classmethod
    def single(cls, model: Model, counts: CountsLike) -> Experiment:
        return cls(_checked(model).checked_counts(counts), None, {})

    @classmethod
    def stacked(cls, model: Model, counts: ArrayLike, off_counts: ArrayLike | None = None) -> Experiment:
        bins = _checked(model).response.reco_bins
        if is_pandas(counts) and is_pandas(off_counts):
            counts, off_counts = aligned(counts=counts, off_counts=off_counts)
        rows = as_rows("counts", counts, bins, nonnegative=not model.likelihood.signed)
        if not len(rows):
            raise InputError("counts must hold at least one toy")
        off = None
        if off_counts is not None:
            given = as_rows("off_counts", off_counts, bins, nonnegative=True)
            off = as_floats("off_counts", unweighted_off_counts(given), rows.counts.shape)
            model.with_off_counts(off[0])
        return cls(rows, off, {})

    @property
    def is_stacked(self) -> bool:
        return self.measured.counts.ndim > 1

    def pick(self, toy: Int[Array, ...] | slice | None) -> Experiment:
        """Some toys of a stack; with None, this experiment itself."""
        if toy is None:
            return self
        return jax.tree.map(lambda leaf: (jnp.asarray(leaf) if is_traced(toy) else leaf)[toy], self)

    def event_weights(self, model: Model) -> Scalar:
        """The weight of an event in each reco bin, for toys like these counts. A covariance holds it already."""
        return 1.0 if self.measured.variance is None or model.likelihood.signed else self.measured.mean_weights()

    def applied(self, model: AnyModel) -> AnyModel:
        return model.with_off_counts(self.off_counts).with_numbers(self.fields)

    def prepared(self, model: AnyModel) -> tuple[AnyModel, Misfit, Float[Array, " true"]]:
        """The `applied` model, the likelihood of these counts, and the first estimate that sets its variances."""
        model = self.applied(model)
        counts = self.measured.counts
        estimate = _first_estimate(model, counts)
        expected = model.smear(estimate, model.sources.centres)
        pooled = None
        if (backgrounds := model.backgrounds) is not None and backgrounds.squares is not None:
            rows = jax.vmap(
                lambda sums, squares: _pooled(sums, squares, counts, expected + model.off_mean, model.datasets)
            )
            variances, excess = rows(backgrounds.known, backgrounds.squares)
            model = replace(model, backgrounds=replace(backgrounds, squares=variances))
            pooled = PooledBackground(variances.sum(axis=0), excess.sum(axis=0))
        prediction = model.prediction_variance(estimate)
        observed = Observed(self.measured, model.off, expected, prediction, model.datasets, pooled)
        return model, model.likelihood.given(observed), estimate

    def problem(self, model: Model) -> Problem:
        return Problem.of(*self.prepared(model))


def weighted(events: Float[Array, "toy reco"], weights: Scalar) -> Counts | Float[Array, "toy reco"]:
    """Toys of numbers of events, as counts with the `event_weights` of an experiment."""
    return Counts(events) * weights if np.ndim(weights) else events


def _checked(model: Model) -> Model:
    require_x64()
    if not isinstance(model, Model):
        raise InputError(f"model must be a Model, such as Model(response), not a {type(model).__name__}")
    return model


def _first_estimate(model: Model, counts: Float[Array, " reco"]) -> Float[Array, " true"]:
    """A few steps of f <- f A'(n / (A f + b)) / efficiency, from the simulated spectrum or a flat one."""
    response = model.response
    efficiency = response.efficiency
    counts = jnp.maximum(counts, 0.0)
    shape = jnp.ones_like(efficiency)
    if response.simulated is not None:
        shape = jnp.where(response.simulated.any(), response.simulated + 1e-12 * response.simulated.max(), shape)
    measured = 0.0 if model.off is None else model.off.smoothed_mean(model.datasets)
    # Where the background dominates, a few steps hardly move the total.
    signal = jnp.maximum(jnp.sum(counts - measured), jnp.sqrt(counts.sum() + TINY))

    def step(_: int, f: Array) -> Array:
        expected = jnp.maximum(model.smear(f, model.sources.centres) + measured, 0.0)
        pull = counts / (expected + TINY) @ response.matrix
        return f * ratio(pull, efficiency)

    return lax.fori_loop(0, FIRST_STEPS, step, shape * signal / (efficiency @ shape))


def _pooled(sums: Array, squares: Array, counts: Array, expected: Array, datasets: Windows) -> PooledBackground:
    """A simulated background is an off region, whose alpha is the weight of its events.

    So a bin that it left empty is not taken to be zero, nor its own sum of squares for its variance.
    """
    alpha = mean_weights(sums, squares, datasets)[1] * (datasets.sum(squares) > 0)
    region = assembled(OffRegion, counts=ratio(jnp.maximum(sums, 0.0), alpha), alpha=alpha, grouped=True)
    signal = jnp.maximum(expected - sums, 0.0)
    mean = alpha * region.pooled(signal, jnp.maximum(counts, 0.0), datasets, ENOUGH_EVENTS).counts
    # A nuisance may scale the background down, and the expected counts must stay positive then.
    return PooledBackground(alpha * mean, jnp.maximum(mean - sums, -alpha * mean - jnp.abs(sums) / 2) * (alpha > 0))
