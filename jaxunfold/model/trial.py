"""What changes from one fit of a model to the next."""

from typing import Any, NamedTuple

import jax

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, namespace, replace
from jaxunfold.detector.measured import Measured
from jaxunfold.errors import InputError
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.likelihoods import Gaussian
from jaxunfold.model.model import Model
from jaxunfold.model.problem import Problem
from jaxunfold.model.spectra.base import Bins
from jaxunfold.solver.batching import lanes_for


class Trial(NamedTuple):
    """Counts, with any off counts and regularizer fields that replace the model's. Toys stack these."""

    measured: Measured
    off_counts: Array | None
    fields: dict[str, Array]

    @classmethod
    def single(cls, model: Model, counts: Any) -> "Trial":
        return cls(checked_model(model).checked_counts(counts), None, {})

    @classmethod
    def stacked(cls, model: Model, counts: ArrayLike, off_counts: ArrayLike | None = None) -> "Trial":
        signed = isinstance(checked_model(model).likelihood, Gaussian)
        counts = as_floats("counts", counts, (None, model.response.shape[0]), nonnegative=not signed)
        if not len(counts):
            raise InputError("counts must hold at least one toy")
        if off_counts is not None:
            if not isinstance(model.background, OffRegion):
                raise InputError("off_counts needs a model whose background is an OffRegion")
            off_counts = as_floats("off_counts", off_counts, counts.shape, nonnegative=True)
        return cls(replace(Measured(0.0), counts=counts, left_out=counts[:, 0] * 0), off_counts, {})

    @property
    def is_stacked(self) -> bool:
        return self.measured.counts.ndim > 1

    def pick(self, toy: Array | None) -> "Trial":
        """One toy of a stack; with None, this trial itself."""
        return self if toy is None else jax.tree.map(lambda leaf: namespace(leaf, toy).asarray(leaf)[toy], self)

    def problem(self, model: Model) -> Problem:
        if self.off_counts is not None:
            model = replace(model, background=replace(model.background, counts=self.off_counts))
        return Problem.of(model.with_regularizer(**self.fields), self.measured)


def checked_model(model: Model) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"model must be a Model, such as Model(response), not a {type(model).__name__}")
    return model


def lanes_of(model: Model) -> int:
    """How many fits of this model to run at once."""
    if model.hessian_free:
        return 1
    (reco, true), parameters = model.response.shape, len(model.bounds[0])
    rows = reco if isinstance(model.spectrum, Bins) else reco + 2 * true
    return lanes_for(max(rows, parameters) * parameters)
