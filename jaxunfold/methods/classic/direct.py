"""What the methods that need no fit (iterative Bayes, Wiener-SVD) share: their inputs and their result."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, namespace
from jaxunfold._core.sparse import dense
from jaxunfold.detector.measured import as_measured
from jaxunfold.detector.response import Outside, Response
from jaxunfold.errors import InputError
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.results.derived import times
from jaxunfold.results.estimate import ONE_SIGMA, Estimate, add_variance

MOST_ENTRIES = 25_000_000


class DirectEstimate(Estimate):
    """A spectrum computed from the counts in a fixed number of steps.

    The covariance is propagated from the inputs. It leaves out the bias of the method, which `smearing`
    describes: the values scatter around `smearing @ truth + smearing_offset`.
    """

    response: Response
    counts: Array
    count_covariance: Array
    expected: Array
    smearing: Array
    smearing_offset: Array
    at_zero: Array
    source_covariances: tuple[Array, ...]
    sources: tuple[str, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)

    @property
    def converged(self) -> Array:
        return namespace(self.values).isfinite(self.values).all(axis=-1)

    @property
    def unmeasured(self) -> Array:
        return self.errors == np.inf

    @property
    def effective_dof(self) -> Array:
        return self.smearing.trace(axis1=-2, axis2=-1)

    def interval(self, level: float = ONE_SIGMA) -> tuple[Array, Array]:
        xp, (low, high) = namespace(self), super().interval(level)
        # The error of a bin at zero is the size of one event, and this is the limit for none seen.
        limit = -np.log1p(-level) * self.errors
        return xp.where(self.at_zero, 0.0, low), xp.where(self.at_zero, limit, high)

    def propagated(self) -> Array:
        return self.covariance

    def breakdown(self) -> dict[str, Array]:
        return dict(zip(self.sources, self.source_covariances, strict=True))

    def summary(self) -> dict[str, str]:
        return {
            "method": self.method,
            "effective dof": f"{np.mean(self.effective_dof):.1f}",
            "covariance": "propagated: it leaves out the method's bias",
        }


def folding_matrix(response: Response) -> Array:
    """The dense matrix, with the events from outside the true range added to the bins that they follow."""
    if not isinstance(response, Response):
        raise InputError(f"response must be a Response, but is a {type(response).__name__}")
    if max(response.shape) * response.shape[1] > MOST_ENTRIES:
        raise InputError(
            f"a response of shape {response.shape} is past this method's limit of {MOST_ENTRIES:,} "
            "entries in a matrix: use fit"
        )
    matrix, outside = dense(response.matrix), response.outside
    return matrix if outside is None else matrix + outside.columns.T @ outside.anchors


def known_background(background: Any, response: Response) -> tuple[Array, Array | None]:
    """The expected background in each reco bin, and its variance if it has one."""
    if background is None:
        return np.zeros(response.shape[0]), None
    if isinstance(background, OffRegion):
        if background.counts.shape[-1] != response.shape[0]:
            raise InputError(f"background must have off counts for each of the {response.shape[0]} reco bins")
        return background.mean, background.alpha * background.mean
    measured = as_measured("background", background, response.reco_bins, nonnegative=True)
    return measured.counts, measured.variance


def sandwich(slope: Array, variance: Array) -> Array:
    """The covariance of `slope @ x`, for independent x."""
    return (slope * variance[..., None, :]) @ slope.swapaxes(-1, -2)


def outside_covariance(outside: Outside, slope_along: Callable[[Array], Array]) -> Array:
    """What events from outside the true range add. `slope_along(anchor)` is d values / d a side's column."""
    covariance = 0.0
    rows = zip(outside.columns, outside.anchors, outside.variance, outside.uncertainty, strict=True)
    for column, anchor, variance, uncertainty in rows:
        slope = slope_along(anchor)
        shift = uncertainty * (slope @ column)
        covariance = covariance + sandwich(slope, variance) + shift[..., None] * shift[..., None, :]
    return covariance


def direct_estimate(
    method: str,
    response: Response,
    counts: Array,
    count_covariance: Array | None,
    background: Array,
    values: Array,
    gain: Array,
    sources: dict[str, Array],
    at_zero: Array,
) -> DirectEstimate:
    """The result, from the values, their derivative `gain` by the counts, and the covariance by source.

    A `count_covariance` of None stands for Poisson counts.
    """
    matrix = folding_matrix(response)
    xp, expected = namespace(matrix, values), values @ matrix.T + background
    unmeasured = xp.where(response.efficiency == 0, np.inf, 0.0)
    return DirectEstimate(
        values,
        add_variance(sum(sources.values()), unmeasured),
        response.true_bins,
        "propagated",
        response,
        counts,
        expected if count_covariance is None else count_covariance,
        expected,
        gain @ matrix,
        values - times(gain, counts - background),
        at_zero,
        tuple(sources.values()),
        tuple(sources),
        method,
    )
