"""pandas objects, whose rows are told by their index and not by their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import numpy as np

from jaxunfold.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Value = TypeVar("Value")


def is_pandas(value: object) -> TypeGuard[pd.Series | pd.DataFrame]:
    """Whether `value` is a Series or a DataFrame. It does not import pandas."""
    return hasattr(type(value), "iloc")


def in_bin_order(name: str, value: object) -> object:
    """A Series or DataFrame with one entry per bin, in the order of its index and columns. Others pass as they are.

    An index of intervals, ordered categories or consecutive numbers names the bins. One of text or with repeats does
    not. A list of Series has each put in order.
    """
    if isinstance(value, list | tuple) and value and not isinstance(value[0], float | int):
        return [in_bin_order(name, row) for row in value] if any(map(is_pandas, value)) else value
    if not is_pandas(value):
        return value
    table: pd.DataFrame = value
    if table.ndim == 2 and table.index.is_unique and set(table.index) == set(table.columns):
        table = table[table.index]
    for axis, index in enumerate(table.axes):
        levels = [_labels(index.get_level_values(level)) for level in range(index.nlevels)]
        if len(index) < 2 or not index.is_unique or not all(map(_has_order, levels)):
            continue
        order = np.lexsort([np.unique(level, return_inverse=True)[1] for level in reversed(levels)])
        ordered = table.take(order, axis=axis)
        if np.array_equal(ordered.to_numpy(), table.to_numpy()):
            continue
        if not all(holds_intervals(level) or _consecutive(level) for level in levels):
            raise InputError(
                f"{name} has an index that is out of order, so it is unclear which entry is for which bin: "
                "use .sort_index() to go by the index, or .to_numpy() to go by the order of the rows"
            )
        table = ordered
    return table


def text_labels(value: object, axis: int = 0) -> tuple[str, ...] | None:
    """The labels along one axis of a pandas object, if they are all different texts."""
    if not is_pandas(value) or not (index := value.axes[axis]).is_unique:
        return None
    return tuple(index) if all(isinstance(label, str) for label in index) else None


def in_name_order(value: Value, names: Sequence[str], axis: int = 0) -> Value:
    """A pandas object whose labels along `axis` are these `names`, in their order. Others pass as they are."""
    labels = text_labels(value, axis)
    if labels is None or set(labels) != set(names) or not is_pandas(value):
        return value
    return value.reindex(list(names), axis=axis % value.ndim)


def _labels(level: pd.Index) -> np.ndarray:
    """Ordered categories, as `pandas.cut` makes from its `labels`, stand for their numbers."""
    labels = np.asarray(level)
    return np.asarray(level.codes) if getattr(level, "ordered", False) and not _has_order(labels) else labels


def holds_intervals(labels: np.ndarray) -> bool:
    return labels.dtype == object and all(hasattr(label, "mid") for label in labels)


def _has_order(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iufmM" or holds_intervals(labels)


def _consecutive(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iuf" and bool((np.diff(np.unique(labels)) == 1).all())


def aligned(**columns: object) -> list[Any]:
    """The arguments, which describe the same events, with all pandas objects in the row order of the first.

    Each is an array, a Series, a DataFrame, a dict or tuple of columns, or None. Where all indexes agree, nothing
    changes. Where they differ, they must hold the same events once each, and every argument must have one.
    """
    found = [(name, column) for name, value in columns.items() for column in _columns(value)]
    indexes = [(name, column.index) for name, column in found if is_pandas(column)]
    differing = [(name, index) for name, index in indexes if not index.equals(indexes[0][1])]
    if not differing:
        return list(columns.values())
    first, order = indexes[0]
    for name, index in differing:
        if not (order.is_unique and len(index) == len(order) and order.isin(index).all()):
            raise InputError(
                f"the indexes of {first} and {name} do not list the same events once each: select the same rows of "
                "both, or pass .to_numpy() of each to pair them by position"
            )
    if plain := [name for name, column in found if column is not None and not is_pandas(column)]:
        raise InputError(
            f"{first} and {differing[0][0]} list their events in different orders, and {plain[0]} has no index "
            "that tells which it follows: put them all in one order"
        )
    return [_reindexed(value, order) for value in columns.values()]


def _columns(value: object) -> list[object]:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return list(parts) if any(map(is_pandas, parts)) else [value]


def _reindexed(value: object, order: pd.Index) -> object:
    if isinstance(value, Mapping):
        return {key: column.reindex(order) for key, column in value.items()}
    if isinstance(value, tuple):
        return tuple(column.reindex(order) for column in value)
    return value.reindex(order) if is_pandas(value) else value
