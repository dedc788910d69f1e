"""Counts per bin, in whatever form they arrive."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, assembled, is_traced, name_bins
from jaxunfold._core.indexes import is_pandas
from jaxunfold.detector.binning import Binning, Numbered, Stacked
from jaxunfold.detector.counts import Counts, has_variances
from jaxunfold.detector.histograms import HistogramLike, is_histogram, read_histogram
from jaxunfold.detector.series import by_index
from jaxunfold.errors import InputError, warn

Measured = Counts
CountsLike: TypeAlias = ArrayLike | HistogramLike | Mapping[str, "CountsLike"]


def as_measured(
    name: str, counts: CountsLike, binning: Binning, *, nonnegative: bool = False, predicted: bool = False
) -> Counts:
    """Flat, checked counts from an array, a Series, `Counts`, a UHI histogram or, for stacked bins, a dict.

    An argument named "counts" that must be `nonnegative` holds observed events, and is checked for looking like them.
    A histogram of `predicted` values needs no variances.
    """
    if isinstance(counts, Mapping):
        if not isinstance(binning, Stacked):
            raise InputError(f"{name} can be a dict only for a response from Response.join_datasets")
        by_part: list[CountsLike] = binning.in_order(name, counts)
        parts = zip(binning.names, by_part, binning.binnings, strict=True)
        read = functools.partial(as_measured, nonnegative=nonnegative, predicted=predicted)
        return Counts.join([read(f"{name}[{n!r}]", part, bins) for n, part, bins in parts])
    given = None
    if is_histogram(counts):
        given = read_histogram(name, counts, predicted=predicted).counts(name, binning)
    elif has_variances(counts):
        given = counts if isinstance(counts, Counts) else Counts(counts)
    elif is_pandas(counts) and counts.ndim == 1:
        given = by_index(name, counts, binning)
    values = as_floats(name, counts if given is None else given.counts, nonnegative=nonnegative)
    shapes = dict.fromkeys([(binning.size,), binning.shape])
    if values.shape not in shapes:
        raise InputError(
            f"{name} must have one entry for each of the {binning.size} bins, in shape "
            f"{' or '.join(map(str, shapes))}, but has shape {values.shape}"
        )
    if given is not None:
        return Counts(values.ravel(), None if given.variance is None else given.variance.ravel(), given.left_out)
    if nonnegative and name.partition("[")[0] == "counts" and not is_traced(values):
        _warn_of_thousands(name, values)
    return assembled(Counts, counts=values.ravel(), variance=None, left_out=np.zeros(()))


def as_values(name: str, values: CountsLike, binning: Binning, *, nonnegative: bool = False) -> Float[Array, " bin"]:
    """`as_measured` for what is taken as exact, such as a truth, a prior or a mean."""
    return as_measured(name, values, binning, nonnegative=nonnegative, predicted=True).counts


def as_flat_counts(name: str, counts: CountsLike, *, nonnegative: bool = False, predicted: bool = False) -> Counts:
    """`as_measured`, where the bins are not known yet."""
    if is_histogram(counts):
        size = np.size(counts.values())
    elif is_pandas(counts) and counts.ndim == 1:
        size = len(counts)
    else:
        counts = Counts(counts if has_variances(counts) else as_floats(name, counts)).ravel()
        size = len(counts)
    return as_measured(name, counts, Numbered(size), nonnegative=nonnegative, predicted=predicted)


def as_rows(name: str, rows: ArrayLike | Sequence[CountsLike], binning: Binning, *, nonnegative: bool) -> Counts:
    """Counts as [row, bin]. The rows keep their order, and each may be in any form that `as_measured` takes."""
    if is_pandas(rows):
        rows = rows.reset_index(drop=True)
    elif isinstance(rows, list | tuple) and not all(type(row) in (list, tuple, np.ndarray) for row in rows):
        rows = [as_measured(f"row {k} of {name}", row, binning) for k, row in enumerate(rows)]
    given = Counts(rows) if has_variances(rows) else None
    values = as_floats(name, rows if given is None else given.counts, (None, binning.size), nonnegative=nonnegative)
    variance = None if given is None else given.variance
    return assembled(Counts, counts=values, variance=variance, left_out=values[:, 0] * 0)


def _warn_of_thousands(name: str, counts: Array) -> None:
    """Names counts such as 7.250 that were read with a separator of thousands for a decimal point.

    Expected counts are fractional too, but have more digits or just one decimal; steps for finite differences lie next
    to whole numbers.
    """
    if not np.count_nonzero(counts % 1):
        return
    possible = (counts == np.round(counts, 3)) & (counts < 1000) & ((counts >= 1) | (counts == 0))
    suspect = (counts != np.round(counts, 1)) & (np.abs(counts - np.round(counts)) > 0.0105)
    if possible.all() and suspect.any():
        example = counts[suspect][0]
        warn(
            f"{name} is fractional in {name_bins(suspect)} but has no variances: if {example:.3f} stands for "
            f"{1000 * example:.0f}, read it with its separator of thousands. For weighted events pass "
            "Counts(values, variances), and for expected counts Counts(values)"
        )
