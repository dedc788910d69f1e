"""What changes from one fit of a model to the next."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, ArrayLike, Scalar, as_floats, namespace, require_x64
from jaxunfold._core.indexes import aligned, is_pandas
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.measured import CountsLike, as_rows
from jaxunfold.errors import InputError
from jaxunfold.model.backgrounds import unweighted_off_counts
from jaxunfold.model.model import Model
from jaxunfold.model.problem import Problem


class Trial(NamedTuple):
    """Counts, with any off counts and numbers of the regularizer that replace the model's. Toys stack these."""

    measured: Counts
    off_counts: Float[Array, "*toy reco"] | None
    fields: dict[str, Array]

    @classmethod
    def single(cls, model: Model, counts: CountsLike) -> Trial:
        return cls(_checked(model).checked_counts(counts), None, {})

    @classmethod
    def stacked(cls, model: Model, counts: ArrayLike, off_counts: ArrayLike | None = None) -> Trial:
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

    def pick(self, toy: Int[Array, ...] | slice | None) -> Trial:
        """Some toys of a stack; with None, this trial itself."""
        return self if toy is None else jax.tree.map(lambda leaf: namespace(leaf, toy).asarray(leaf)[toy], self)

    def event_weights(self, model: Model) -> Scalar:
        """The weight of an event in each reco bin, for toys like these counts. A covariance holds it already."""
        return 1.0 if self.measured.variance is None or model.likelihood.signed else self.measured.mean_weights()

    def applied(self, model: Model) -> Model:
        return model.with_off_counts(self.off_counts).with_numbers(self.fields)

    def problem(self, model: Model) -> Problem:
        return Problem.of(self.applied(model), self.measured)


def weighted(events: Float[Array, "toy reco"], weights: Scalar) -> Counts | Float[Array, "toy reco"]:
    """Toys of numbers of events, as counts with the `event_weights` of a trial."""
    return Counts(events) * weights if np.ndim(weights) else events


def _checked(model: Model) -> Model:
    require_x64()
    if not isinstance(model, Model):
        raise InputError(f"model must be a Model, such as Model(response), not a {type(model).__name__}")
    return model
