"""A result seen from the side of the counts."""

from typing import Any

from jaxunfold._core.arrays import Array
from jaxunfold.detector.matrices import ratio
from jaxunfold.model.likelihoods import Gaussian


def count_covariance(result: Any) -> Array:
    """The covariance that a result assumed for its counts: a matrix, or a vector if it is diagonal."""
    if hasattr(result, "count_covariance"):
        return result.count_covariance
    if isinstance(result.model.likelihood, Gaussian):
        return result.model.likelihood.covariance
    effective = getattr(getattr(result, "average", result), "effective_counts", result.expected)
    return ratio(result.expected**2, effective)
