"""Measured counts, in whatever form they arrive."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Binning, Counts, Grid, Stacked
from jaxunfold.detector.histograms import check_axes, is_histogram, read_histogram
from jaxunfold.errors import InputError


class Measured(Pytree):
    """Counts per reco bin.

    `variance` is the sum of squared weights, or None for unweighted events.
    `left_out` is the number of events outside every bin.
    """

    counts: Array
    variance: Array | None
    left_out: Array

    def __init__(self, counts: ArrayLike, variance: ArrayLike | None = None, left_out: ArrayLike = 0.0):
        self.counts = as_floats("counts", counts)
        self.variance = (
            None if variance is None else as_floats("variance", variance, self.counts.shape, nonnegative=True)
        )
        self.left_out = as_floats("left_out", left_out)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.counts, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.counts)


def as_measured(name: str, counts: Any, binning: Binning, *, nonnegative: bool = False) -> Measured:
    """Flat, checked counts from an array, a `Measured`, a UHI histogram or, for stacked bins, a dict."""
    variance, left_out = None, 0.0
    if isinstance(counts, Mapping):
        return _join(name, counts, binning, nonnegative)
    if isinstance(counts, Measured):
        counts, variance, left_out = counts.counts, counts.variance, counts.left_out
    elif isinstance(counts, Counts):
        variance, left_out = counts.variance, counts.left_out
    elif is_histogram(counts):
        histogram = read_histogram(name, counts)
        check_axes(name, histogram, binning)
        counts = histogram.values[histogram.inner].ravel()
        flow = histogram.values.copy()
        flow[histogram.inner] = 0
        left_out = flow.sum()
        if histogram.variances is not None:
            variance = histogram.variances[histogram.inner].ravel()
            variance = None if np.array_equal(variance, counts) else variance
    values = as_floats(name, counts, nonnegative=nonnegative)
    shapes = dict.fromkeys([(binning.size,), binning.shape if isinstance(binning, Grid) else (binning.size,)])
    if values.shape not in shapes:
        raise InputError(
            f"{name} must have one entry for each of the {binning.size} bins, in shape "
            f"{' or '.join(map(str, shapes))}, but has shape {values.shape}"
        )
    return Measured(values.ravel(), None if variance is None else variance.ravel(), left_out)


def _join(name: str, counts: Mapping[str, Any], binning: Binning, nonnegative: bool) -> Measured:
    if not isinstance(binning, Stacked):
        raise InputError(f"{name} can be a dict only for a response from Response.join_datasets")
    parts = [
        as_measured(f"{name}[{label!r}]", part, bins, nonnegative=nonnegative)
        for (label, bins), part in zip(binning.parts.items(), binning.in_order(name, counts), strict=True)
    ]
    xp = namespace(parts)
    variance = None
    if any(part.variance is not None for part in parts):
        variance = xp.concatenate([part.counts if part.variance is None else part.variance for part in parts])
    return Measured(xp.concatenate([part.counts for part in parts]), variance, sum(p.left_out for p in parts))
