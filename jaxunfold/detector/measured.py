"""Counts per bin, in whatever form they arrive."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Float,
    InputError,
    Int,
    as_floats,
    assembled,
    holds_intervals,
    is_pandas,
    is_traced,
    name_bins,
    text_labels,
    warn,
)
from jaxunfold.detector.binning import Binning, Boxes, Numbered, Stacked, finite_edges
from jaxunfold.detector.counts import Counts, gathered, has_variances
from jaxunfold.detector.histograms import HistogramLike, is_histogram, read_histogram

if TYPE_CHECKING:
    import pandas as pd

CountsLike: TypeAlias = ArrayLike | HistogramLike | Mapping[str, "CountsLike"]

# `pandas.cut` rounds its labels to three decimals, or three digits below 1, and may lower the first by 0.001.
_LABEL_STEP = 1e-3


def as_measured(
    name: str, counts: CountsLike, binning: Binning, *, nonnegative: bool = False, predicted: bool = False
) -> Counts:
    """Flat, checked counts from an array, a Series, `Counts`, a UHI histogram or, for stacked bins, a dict.

    An argument named "counts" that must be `nonnegative` holds observed events, and is checked for looking like them.
    Those with variances of their own may be negative all the same, from weights or a subtraction.
    A histogram of `predicted` values needs no variances.
    """
    if isinstance(counts, Mapping):
        if not isinstance(binning, Stacked):
            raise InputError(f"{name} can be a dict only for a response from Response.join_datasets")
        by_part: list[CountsLike] = binning.in_order(name, counts)
        parts = zip(binning.names, by_part, binning.binnings, strict=True)
        read = functools.partial(as_measured, nonnegative=nonnegative, predicted=predicted)
        return Counts.join([read(f"{name}[{n!r}]", part, bins) for n, part, bins in parts])
    given = None if type(counts) is np.ndarray else _as_counts(name, counts, binning, predicted)
    values = as_floats(name, counts if given is None else given.counts, nonnegative=_unsigned(name, given, nonnegative))
    shapes = dict.fromkeys([(binning.size,), binning.shape])
    if values.shape not in shapes:
        may_have_header = values.shape == (binning.size + 1,) and not is_traced(values) and not values[0]
        raise InputError(
            f"{name} must have one entry for each of the {binning.size} bins, in shape "
            f"{' or '.join(map(str, shapes))}, but has shape {values.shape}"
            + ". If its first 0 is the header that pandas writes, read the file with header=True"
            * may_have_header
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
    nonnegative = _unsigned(name, given, nonnegative)
    values = as_floats(name, rows if given is None else given.counts, (None, binning.size), nonnegative=nonnegative)
    variance = None if given is None else given.variance
    return assembled(Counts, counts=values, variance=variance, left_out=values[:, 0] * 0)


def _unsigned(name: str, given: Counts | None, nonnegative: bool) -> bool:
    """Whether to refuse a negative bin. Observed counts that come with their variances may have one."""
    return nonnegative and not (name.startswith("counts") and given is not None and given.variance is not None)


def _as_counts(name: str, counts: object, bins: Binning, predicted: bool) -> Counts | None:
    """What knows its bins or its variances; None for bare numbers."""
    if is_histogram(counts):
        return read_histogram(name, counts, predicted=predicted).counts(name, bins)
    if has_variances(counts):
        return counts if isinstance(counts, Counts) else Counts(counts)
    return _by_index(name, counts, bins) if is_pandas(counts) and counts.ndim == 1 else None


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


def _by_index(name: str, series: pd.Series, bins: Binning) -> Counts | None:
    """The counts in a Series whose index names their bins, as `value_counts` and `groupby` make them.

    Bins that no event reached get zero. None if the index says no more than their order.
    """
    labelled = ~series.index.isna() if series.index.nlevels == 1 else np.ones(len(series), bool)
    levels = [series.index[labelled].get_level_values(level) for level in range(series.index.nlevels)]
    labels = [np.asarray(level) for level in levels]
    if isinstance(bins, Boxes) and len(levels) == bins.ndim and all(map(holds_intervals, labels)):
        numbers = _of_intervals(name, labels, bins)
        possible = math.prod(len(getattr(level, "categories", level.unique())) for level in levels)
        if possible < bins.size:
            missing = np.bincount(numbers, minlength=bins.size) == 0
            raise InputError(f"{name} has no interval for {name_bins(missing)}: cut it with the response's edges")
    elif isinstance(bins, Numbered) and bins.names and set(text_labels(series) or ()) & set(bins.names):
        numbers = _of_names(name, labels[0], bins.names, series.name == "count")
    elif series.name == "count" and len(levels) == 1 and not holds_intervals(labels[0]):
        if labelled.all() and np.array_equal(labels[0], np.arange(len(series))):
            return None
        numbers = _of_numbers(name, labels[0], bins.size)
    else:
        return None
    if len(np.unique(numbers)) < len(numbers):
        raise InputError(f"the index of {name} names a bin twice")
    slots = np.zeros(len(series), np.intp)
    slots[labelled] = numbers + 1
    return gathered(slots, as_floats(name, series, per_bin=False), None, bins.size)


def _of_intervals(name: str, labels: list[np.ndarray], bins: Boxes) -> Int[np.ndarray, " entry"]:
    left, right = (
        np.array([[getattr(x, end) for x in level] for level in labels], float).T for end in ("left", "right")
    )
    numbers = np.asarray(bins.locate(list(np.nan_to_num(left / 2 + right / 2).T)))
    low, high = (end[numbers] for end in bins.ends)
    widths = bins.along_axes(lambda edges: np.diff(finite_edges(edges)))[numbers]

    def same(label: np.ndarray, edge: Array) -> np.ndarray:
        return np.isclose(label, edge, rtol=0, atol=0.01 * widths + _LABEL_STEP * np.minimum(5 * np.abs(edge), 0.5))

    good = (numbers >= 0) & (same(right, high) & (same(left, low) | same(left + _LABEL_STEP, low))).all(axis=1)
    if not good.all():
        interval = " x ".join(str(level[np.argmin(good)]) for level in labels)
        raise InputError(f"{name} has the interval {interval}, which is not a bin of the response")
    return numbers


def _of_names(name: str, labels: np.ndarray, names: tuple[str, ...], counted: bool) -> Int[np.ndarray, " entry"]:
    """Only what was `counted` may leave bins out."""
    numbers = {label: number for number, label in enumerate(names)}
    if odd := set(labels) - set(names) if counted else set(labels) ^ set(names):
        raise InputError(f"the index of {name} and the labels of the response's frame differ in {sorted(odd)[:6]}")
    return np.array([numbers[label] for label in labels])


def _of_numbers(name: str, labels: np.ndarray, size: int) -> Int[np.ndarray, " entry"]:
    """Bins count from 0, and -1 is outside them. Other numberings are clear only where every bin is listed."""
    if labels.dtype.kind in "iuf" and len(labels):
        if np.isin(labels, np.arange(-1, size)).all() and labels.min() <= 0:
            return labels.astype(np.intp)
        steps = np.diff(np.sort(labels))
        if len(labels) == size and ((steps == 1).all() or (labels != np.round(labels)).any()):
            return np.argsort(np.argsort(labels))
    raise InputError(
        f"the index of {name} does not tell which of the {size} bins each count is for: use "
        f".reindex(range({size}), fill_value=0) on bin numbers from 0, or .to_numpy() to go by the order of the rows"
    )
