"""The result of an `unfold` that averaged over priors, which only saved files still hold."""

from __future__ import annotations

from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array
from jaxunfold.model.model import Model
from jaxunfold.results.estimate import Estimate


class PriorAverage(Estimate):
    """The medians of a posterior that is averaged over smoothness priors.

    Attributes:
        model: with the most probable of these priors.
        weights: the probability of each prior.
        failures: the number of priors whose fit failed, and which were left out.
    """

    model: Model
    weights: Float[Array, "... prior"]
    failures: Int[Array, ...]
