"""Counts in a pandas Series whose index names their bins, as `value_counts` and `groupby` make them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from jaxunfold._core.arrays import Array, as_floats, name_bins
from jaxunfold._core.indexes import holds_intervals, text_labels
from jaxunfold.detector.binning import Binning, Boxes, Numbered, finite_edges
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.matrices import add_at
from jaxunfold.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

# `pandas.cut` rounds its labels to three decimals, or three digits below 1, and may lower the first by 0.001.
_LABEL_STEP = 1e-3


def by_index(name: str, series: pd.Series, bins: Binning) -> Counts | None:
    """The counts, with zero in the bins that no event reached; None if the index says no more than their order."""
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
    sums = add_at(slots, as_floats(name, series, per_bin=False), bins.size + 1)
    return Counts(sums[1:], None, sums[0])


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
