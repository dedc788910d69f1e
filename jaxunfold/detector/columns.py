"""Checked conversion of event tables. Large columns are not copied."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, is_traced, namespace
from jaxunfold.errors import InputError


def column_names(table: Any) -> tuple[str, ...] | None:
    """The names of the columns of a dict, a DataFrame or a structured array; otherwise None."""
    keys = _keys(table)
    return None if keys is None else tuple(map(str, keys))


def _keys(table: Any) -> list[Any] | None:
    if hasattr(table, "keys") and getattr(table, "ndim", 2) == 2:
        return list(table.keys())
    # Structured arrays, and the tables of Arrow, Awkward and Polars.
    found = [getattr(getattr(table, "dtype", None), "names", None)]
    found += [getattr(table, attribute, None) for attribute in ("column_names", "fields", "columns")]
    return next((list(names) for names in found if isinstance(names, list | tuple) and names), None)


def as_columns(
    name: str,
    table: ArrayLike,
    width: int | None = None,
    labels: tuple[str, ...] | None = None,
    detected: Array | None = None,
) -> list[Array]:
    """The `width` float64 columns of an array with a row per event, a tuple of arrays or a named table.

    Named columns are picked by `labels`, where there are any. Values must be finite in every
    `detected` event.
    """
    keys = _keys(table)
    if keys is not None:
        by_name = {str(key): key for key in keys}
        if missing := [label for label in labels or () if label not in by_name]:
            raise InputError(f"{name} lacks the columns {missing}; it has {list(by_name)}")
        labels = labels or tuple(by_name)
        columns = [_numbers(f"{name}[{label!r}]", table[by_name[label]]) for label in labels]
    elif isinstance(table, tuple) and table and all(getattr(part, "ndim", 0) == 1 for part in table):
        columns = [_numbers(name, part) for part in table]
    else:
        array = _numbers(name, table)
        if array.ndim not in (1, 2):
            raise InputError(f"{name} must have one row per event, but has shape {array.shape}")
        if array.ndim == 2 and array.shape[1] > max(len(array), 10_000):
            raise InputError(f"{name} must have one row per event, but has shape {array.shape}: transpose it")
        columns = [array] if array.ndim == 1 else list(array.T)
    if not columns or width not in (None, len(columns)):
        raise InputError(
            f"{name} must have one row per event and {width or 'some'} column{'s' * (width != 1)}"
            f"{f' {labels}' if labels and keys is None else ''}, but has {len(columns)}"
        )
    for number, column in enumerate(columns):
        place = f"{name}[{labels[number]!r}]" if labels else f"{name} column {number}"
        length = columns[0].size
        _check(place if labels or len(columns) > 1 else name, column, length, detected)
    return columns


def as_column(name: str, values: ArrayLike, length: int) -> Array:
    """One finite number for each of `length` events."""
    column = _numbers(name, values)
    _check(name, column, length, None)
    return column


def as_mask(name: str, mask: ArrayLike, length: int) -> Array:
    """One boolean for each of `length` events."""
    array = namespace(mask).asarray(mask)
    if array.dtype == bool and array.shape == (length,) and not np.ma.is_masked(mask):
        return array
    numbers = as_column(name, mask, length)
    if not is_traced(numbers) and not np.all((numbers == 0) | (numbers == 1)):
        raise InputError(f"{name} must be a boolean mask, true or false for each event")
    return numbers != 0


def _numbers(name: str, values: ArrayLike) -> Array:
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(np.float64), np.nan)
        # Looking for tracers in a long list would take longer than converting it.
        xp = namespace(values[:1] if isinstance(values, list) else values)
        return xp.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None


def _check(name: str, column: Array, length: int, detected: Array | None) -> None:
    length = length if detected is None else len(detected)
    if column.shape != (length,):
        raise InputError(f"{name} must have one value for each of {length} events, but has shape {column.shape}")
    if is_traced(column, detected):
        return
    good = np.isfinite(column)
    if detected is not None:
        good |= ~detected
    if not good.all():
        bad = np.flatnonzero(~good)
        more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
        advice = ": mark events that were not reconstructed with `detected`" if name.startswith("reco") else ""
        raise InputError(f"{name} must be finite, but is {column[bad[0]]:g} in event {bad[0]}{more}{advice}")
