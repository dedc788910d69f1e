"""How much noise the difference of two finite samples has, whether or not they share their events."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Bool, Float, Scalar, ratio, xp

# The scatter of n cells is taken this many of its errors, 2 / sqrt(n), too high: in doubt, samples are independent.
CAUTION = 3.0


class Sample(NamedTuple):
    """Sums of weights, in columns that add up to counts once they are multiplied by their `amounts`.

    Attributes:
        weights: that of one event in each cell; zero where the sums are exact.
        variance: that of the counts.
    """

    sums: Float[Array, "reco column"]
    weights: Float[Array, "reco column"]
    amounts: Float[Array, " column"]
    variance: Float[Array, " reco"]

    @classmethod
    def of(cls, sums: Array, squares: Array | None, amounts: Array, variance: Array | None = None) -> Sample:
        """An empty cell has the weight of its column's events."""
        squares = 0 * sums if squares is None else squares
        weights = xp.where(sums > 0, ratio(squares, sums), ratio(squares.sum(axis=0), xp.abs(sums).sum(axis=0)))
        return cls(sums, weights, amounts, squares @ amounts**2 if variance is None else variance)


def difference_variance(a: Sample, b: Sample, varied: Bool[Array, "reco column"]) -> Float[Array, " reco"]:
    """Of the counts of a - b, which differ in the `varied` cells: that of independent samples, times `noise_share`."""
    weights = (a.weights + b.weights) * varied
    # The mean that does not correlate with the difference, so that an empty cell is not taken for an exact one.
    mean = ratio(a.sums * b.weights + b.sums * a.weights, weights)
    variance = xp.maximum(mean * weights @ a.amounts**2, (a.variance + b.variance) * varied.any(axis=1))
    shares = ratio(mean * a.amounts, (mean @ a.amounts)[:, None])
    may_share = (a.weights * b.weights > 0) * shares
    return variance * noise_share(ratio(a.sums - b.sums, mean), ratio(weights, mean), may_share)


def noise_share(change: Array, variance: Array, importance: Array) -> Scalar:
    """The share of the `variance` of independent samples that a relative `change` really has.

    A real change is smooth along some axis, and noise is not. So the squared second differences, over their variance,
    bound the share from above. Cells without `importance` are left out.
    """
    share: Scalar = 1.0
    for axis in np.flatnonzero(np.array(change.shape) > 2):
        x, v, w = (xp.moveaxis(each, axis, 0) for each in (change, variance, importance))
        squares = ratio((x[2:] - 2 * x[1:-1] + x[:-2]) ** 2, v[2:] + 4 * v[1:-1] + v[:-2])
        w = xp.minimum(xp.minimum(w[2:], w[:-2]), w[1:-1])
        error = 2 * xp.sqrt(ratio((w**2).sum(), w.sum() ** 2) + (w.sum() == 0))
        share = xp.minimum(
            share, xp.where(w.sum() > 0, ratio((w * squares).sum(), w.sum()) * xp.exp(CAUTION * error), 1)
        )
    return share
