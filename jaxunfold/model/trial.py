"""What changes from one fit of a model to the next."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, namespace, replace, require_x64
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.measured import CountsLike
from jaxunfold.errors import InputError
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
        shape = (None, _checked(model).response.shape[0])
        if isinstance(counts, list | tuple) and any(isinstance(row, Counts) for row in counts):
            counts = np.stack(counts)
        rows = as_floats("counts", counts, shape, nonnegative=not model.likelihood.signed, per_bin=False)
        if not len(rows):
            raise InputError("counts must hold at least one toy")
        off = None
        if off_counts is not None:
            off = as_floats("off_counts", off_counts, rows.shape, nonnegative=True, per_bin=False)
            model.with_off_counts(off[0])
        variance = counts.variance if isinstance(counts, Counts) else None
        return cls(replace(Counts(0.0), counts=rows, variance=variance, left_out=rows[:, 0] * 0), off, {})

    @property
    def is_stacked(self) -> bool:
        return self.measured.counts.ndim > 1

    def pick(self, toy: Int[Array, ...] | slice | None) -> Trial:
        """Some toys of a stack; with None, this trial itself."""
        return self if toy is None else jax.tree.map(lambda leaf: namespace(leaf, toy).asarray(leaf)[toy], self)

    def applied(self, model: Model) -> Model:
        return model.with_off_counts(self.off_counts).with_numbers(self.fields)

    def problem(self, model: Model) -> Problem:
        return Problem.of(self.applied(model), self.measured)


def _checked(model: Model) -> Model:
    require_x64()
    if not isinstance(model, Model):
        raise InputError(f"model must be a Model, such as Model(response), not a {type(model).__name__}")
    return model
