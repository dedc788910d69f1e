"""The result of an `unfold` that averaged over priors, which only saved files still hold."""

from __future__ import annotations

from jaxunfold._core import Array, Float, Int
from jaxunfold.model import Model
from jaxunfold.results import Estimate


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
