"""How well a response separates its true bins."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, dense, ratio
from jaxunfold.detector import Grid, Response


class Quality(NamedTuple):
    """Per true bin, the `purity` of its reco bins and the `stability` of its detected events.

    `condition` is the condition number of the response with its rows and columns scaled to their
    statistical precision, and `modes` counts the combinations of bins that the counts fix to better than
    their own size.
    """

    purity: Array
    stability: Array
    condition: float
    modes: int


def quality(response: Response, truth: Array, expected: Array) -> Quality:
    matrix = dense(response.matrix)
    events = matrix * truth
    own = _home_bins(response, matrix)[:, None] == np.arange(len(truth))
    staying = (events * own).sum(axis=0)
    weighted = ratio(events, np.sqrt(expected)[:, None])[:, events.any(axis=0)]
    modes = np.count_nonzero(np.linalg.svd(weighted, compute_uv=False) > 1)
    singular = np.linalg.svd(ratio(weighted, np.linalg.norm(weighted, axis=0)), compute_uv=False)
    full_rank = len(singular) == weighted.shape[1] > 0 and singular[-1] > 0
    return Quality(
        ratio(staying, events.sum(axis=1) @ own),
        ratio(staying, events.sum(axis=0)),
        float(singular[0] / singular[-1]) if full_rank else np.inf,
        int(modes),
    )


def _home_bins(response: Response, matrix: Array) -> Array:
    """The true bin that each reco bin stands for: by edges if those nest, else the likeliest one."""
    true = response.true_bins
    reco = response.reco_bins
    if isinstance(true, Grid) and isinstance(reco, Grid) and true.ndim == reco.ndim == 1:
        shared = np.isclose(true.edges[:, None], reco.edges, rtol=1e-6, atol=0).any(axis=1)
        if shared.all():
            return true.index(reco.centers)
    return ratio(matrix, response.efficiency).argmax(axis=1)
