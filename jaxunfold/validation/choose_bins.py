"""Bins that suit the counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxunfold._core import Array, Float, InputError, Int, as_floats, finite_part, is_traced, ratio, warn
from jaxunfold.detector import CountsLike, Grid, Response
from jaxunfold.methods.unfold.unfold import unfold
from jaxunfold.model import POISSON, BackgroundLike, Likelihood, Systematic
from jaxunfold.validation.analyses import quietly

# Of a response with more true bins than the first number, only so many evenly spread edges as the second are tried.
MOST_CANDIDATES = 256
THINNED_CANDIDATES = 64
# Other bins change the cells of `unfold`, and with them the errors, by about this much.
MARGIN = 1.02


def choose_bins(
    response: Response,
    expected_counts: CountsLike,
    precision: float = 0.3,
    *,
    background: BackgroundLike | None = None,
    systematics: Systematic | Sequence[Systematic] = (),
    likelihood: Likelihood = POISSON,
) -> Float[np.ndarray, " edge"]:
    """The finest bins in which `unfold` reaches a given relative error.

    It keeps as many of the response's true edges as leave every bin an error below `precision`. The ends of the range
    are left out where they are unmeasured, or where no bin could reach that precision with them. Of 256 or more true
    bins, it tries 65 evenly spread edges. If not even the total reaches the precision, it warns and gives one bin.

    Args:
        response: the detector, with true edges along one axis.
        expected_counts: the mean counts, background included, such as `Model.fold` of a prediction. Do not give the
            measured ones, since the bins would follow their fluctuations. Variances are taken as those of weighted
            data, so of a weighted simulation pass `.counts`.
        precision: the largest error over value that a bin may have.
        background: as for `unfold`.
        systematics: as for `unfold`.
        likelihood: as for `unfold`.

    Returns:
        The edges, to give to `unfold` as `bins`.

    Examples:
        The first bin has an error of about 16%, and the total one of 6%.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.choose_bins(response, [150, 150], precision=0.3))
        [0. 1. 2.]
        >>> print(ju.choose_bins(response, [150, 150], precision=0.08))
        [0. 2.]
    """
    if not isinstance(response, Response) or not isinstance(own := response.true_bins, Grid) or own.ndim != 1:
        raise InputError("choose_bins needs a Response with true edges along one axis")
    if is_traced(response, expected_counts):
        raise InputError("choose_bins returns a number of edges that varies, so it cannot run under jit, vmap or grad")
    precision = float(as_floats("precision", precision, (), positive=True))
    seen = np.flatnonzero(response.efficiency > 0)
    edges = np.asarray(own.edges[seen.min(initial=own.size - 1) : seen.max(initial=0) + 2])
    if len(edges) > MOST_CANDIDATES:
        edges = edges[np.linspace(0, len(edges) - 1, THINNED_CANDIDATES + 1).astype(int)]
    with quietly():
        bins = None if len(edges) == len(own.edges) else edges
        result = unfold(response, expected_counts, background, systematics, bins, likelihood=likelihood)
    if not result.converged:
        raise InputError(f"expected_counts cannot be unfolded: {result.summary()['status']}")
    covariance = finite_part(result.full_covariance) + np.diag(result.unmeasured * result.values**2)
    kept = _most_edges(MARGIN * _relative_errors(result.values, covariance), precision)
    if kept is None:
        warn(f"these counts do not measure even the total to a precision of {precision:g}, so there is one bin")
        return edges[[0, -1]]
    return edges[kept]


def _relative_errors(values: Float[Array, " bin"], covariance: Float[Array, "bin bin"]) -> Float[Array, "edge edge"]:
    """Of the sum between any two edges; infinite where that is not positive."""
    totals = np.zeros((len(values) + 1,) * 2)
    # Summed outwards from each start, since a difference of cumulative sums would lose the tail of a steep spectrum.
    variances = np.zeros(totals.shape)
    for start in range(len(values)):
        totals[start, start + 1 :] = np.cumsum(values[start:])
        variances[start, start + 1 :] = covariance[start:, start:].cumsum(axis=0).cumsum(axis=1).diagonal()
    return np.where(totals > 0, ratio(np.sqrt(np.maximum(variances, 0.0)), totals), np.inf)


def _most_edges(errors: Float[Array, "edge edge"], precision: float) -> Int[np.ndarray, " kept"] | None:
    """The longest chain of edges; of equally long ones the widest, and of those the one with the most even errors."""
    size = len(errors)
    widths = np.arange(size) - np.arange(size)[:, None]
    gains = np.where(errors <= precision, 1 + (widths - (errors / precision) ** 2 / size) / size, -np.inf)
    best = np.zeros(size)
    previous = np.zeros(size, int)
    for end in range(1, size):
        previous[end] = np.argmax(best[:end] + gains[:end, end])
        best[end] = max(best[previous[end]] + gains[previous[end], end], 0.0)
    chain = [best.argmax()]
    while best[chain[-1]] > 0:
        chain.append(previous[chain[-1]])
    return np.array(chain[::-1]) if len(chain) > 1 else None
