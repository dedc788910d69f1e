"""The events that the bins of two observables have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxunfold._core import Array, Float
from jaxunfold.detector import CellSums, Chunk, one_hot, placed, weights_of


class Pairs:
    """For one sample, the sum of x x' over its events. x holds an event's weight at its reco and its true bins.

    Args:
        sums: the sample's, in each observable.
        expected: for the unweighted data that the sample predicts, whose variance is the sum of its weights.
    """

    def __init__(self, sums: Sequence[CellSums], expected: bool = False):
        self.sums = sums
        self.expected = expected
        self.moments: Any = 0
        self.truth: Pairs | None = Pairs([each.truth for each in sums if each.truth]) if sums[0].truth else None

    def add(self, chunk: Chunk) -> None:
        from scipy.sparse import vstack

        sample = self.sums[0].sample
        true, reco = (np.nan_to_num(each[:, 0]) for each in weights_of(chunk, sample))
        reco = abs(reco) ** 0.5 if self.expected else reco
        blocks = []
        for collector in (each.collector for each in self.sums):
            rows, columns = np.divmod(placed(chunk, sample, collector).indices, collector.shape[1])
            size = collector.true_bins.size
            blocks.append(one_hot(rows, collector.shape[0], reco)[1:])
            blocks.append(one_hot(np.minimum(collector.parents, size)[columns], size + 1, true)[:-1])
        x = vstack(blocks)
        self.moments += x @ x.T

    def covariance(self, by_reco: Sequence[Array], by_true: Sequence[Array] | None = None) -> Float[Array, "bin bin"]:
        """Of all values, from their derivatives by each observable's sums of weights in its reco and its true bins."""
        from scipy.linalg import block_diag

        def through(moments: Array, by_reco: Sequence[Array]) -> Array:
            slopes = block_diag(*map(np.hstack, zip(by_reco, by_true or zeros, strict=True)))
            return slopes @ (moments @ slopes.T)

        zeros = [np.zeros((len(x), each.collector.true_bins.size)) for x, each in zip(by_reco, self.sums, strict=True)]
        found = through(self.moments, by_reco)
        if self.truth and by_true:
            # The events that were not selected fill the true bins too.
            found += through(self.truth.moments - self.moments, list(map(np.zeros_like, by_reco)))
        return found
