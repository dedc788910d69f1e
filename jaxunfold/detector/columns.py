"""Checked conversion of event tables. Large columns are not copied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, aligned, as_numbers, is_traced, split_unit, xp

# An array with a row per event, a tuple of columns, or a table with named columns.
Events: TypeAlias = ArrayLike | Mapping[str, "Events"] | tuple[ArrayLike, ...]
Columns: TypeAlias = Sequence[Array]
Units: TypeAlias = tuple[str | None, ...]

# An array with more columns than this, and than rows, holds its events along the wrong axis.
_MOST_COLUMNS = 10_000


def column_names(table: Events) -> tuple[str, ...] | None:
    """The names of the columns of a dict, a DataFrame or a structured array; otherwise None."""
    keys = _keys(table)
    return None if keys is None else tuple(map(str, keys))


def column_units(name: str, table: Events) -> Units:
    """The unit of each column, or None for one of plain numbers."""
    given = _given_columns(name, table, None)
    if given is not None:
        return tuple(split_unit(column, name)[1] for column in given)
    numbers, unit = split_unit(table, name)
    return (unit,) * len(_split_array(name, as_numbers(name, numbers)))


def as_columns(
    name: str,
    table: Events,
    units: Units,
    labels: tuple[str, ...] | None = None,
    detected: Bool[Array, " event"] | None = None,
    *,
    nan: bool = False,
) -> list[Float[Array, " event"]]:
    """One float64 column for each of `units`, converted to it.

    Named columns are picked by `labels`, where there are any. Values must be finite in every `detected` event,
    or NaN where `nan` allows it.
    """
    given = _given_columns(name, table, labels)
    in_units = {} if given is not None else {u: _split_array(name, as_numbers(name, table, u)) for u in set(units)}
    width = len(in_units[units[0]] if given is None else given)
    if width != len(units):
        wanted = f"{len(units)} column{'s' * (len(units) != 1)}{f' {labels}' if labels else ''}"
        raise InputError(f"{name} must have one row per event and {wanted}, but has {width}")
    places = [f"{name}[{label!r}]" for label in labels or column_names(table) or ()]
    places = places or ([name] if width == 1 else [f"{name} column {number}" for number in range(width)])
    if given is None:
        columns = [in_units[unit][number] for number, unit in enumerate(units)]
    else:
        columns = list(map(as_numbers, places, aligned(**dict(zip(places, given, strict=True))), units))
    for place, column in zip(places, columns, strict=True):
        _check(place, column, columns[0].size if detected is None else len(detected), detected, nan)
    return columns


def as_column(
    name: str, values: Events, length: int, needed: Bool[Array, " event"] | None = None
) -> Float[Array, " event"]:
    """One number for each of `length` events, which is finite wherever it is `needed`."""
    column = as_numbers(name, values)
    _check(name, column, length, needed, False)
    return column


def as_mask(name: str, mask: Events, length: int) -> Bool[Array, " event"]:
    """One boolean for each of `length` events."""
    array = xp.asarray(mask)
    if array.dtype == bool and array.shape == (length,) and not np.ma.is_masked(mask):
        return array
    numbers = as_column(name, mask, length)
    if not is_traced(numbers) and not np.all((numbers == 0) | (numbers == 1)):
        raise InputError(f"{name} must be a boolean mask, true or false for each event, unless the events are soft")
    return numbers != 0


def _keys(table: object) -> list[object] | None:
    if hasattr(table, "keys") and getattr(table, "ndim", 2) == 2:
        return list(table.keys())
    # Structured arrays, and the tables of Arrow, Awkward and Polars.
    found = [getattr(getattr(table, "dtype", None), "names", None)]
    found += [getattr(table, attribute, None) for attribute in ("column_names", "fields", "columns")]
    return next((list(names) for names in found if isinstance(names, list | tuple) and names), None)


def _given_columns(name: str, table: Events, labels: tuple[str, ...] | None) -> list[object] | None:
    """The columns of a named table or a tuple, as they are; None for one array."""
    keys = _keys(table)
    if keys is None:
        is_columns = isinstance(table, tuple) and table and all(getattr(part, "ndim", 0) == 1 for part in table)
        return list(cast(tuple[object, ...], table)) if is_columns else None
    by_name = {str(key): key for key in keys}
    if missing := [label for label in labels or () if label not in by_name]:
        raise InputError(f"{name} lacks the columns {missing}; it has {list(by_name)}")
    return [cast(Mapping[object, object], table)[by_name[label]] for label in labels or by_name]


def _split_array(name: str, array: Array) -> list[Array]:
    if array.ndim not in (1, 2):
        raise InputError(f"{name} must have one row per event, but has shape {array.shape}")
    if array.ndim == 2 and array.shape[1] > max(len(array), _MOST_COLUMNS):
        raise InputError(f"{name} must have one row per event, but has shape {array.shape}: transpose it")
    return [array] if array.ndim == 1 else list(array.T)


def _check(name: str, column: Array, length: int, needed: Array | None, nan: bool) -> None:
    if column.shape != (length,):
        raise InputError(f"{name} must have one value for each of {length} events, but has shape {column.shape}")
    if is_traced(column, needed):
        return
    good = np.isfinite(column)
    if needed is not None:
        good |= ~needed
    if good.all():
        return
    bad = np.flatnonzero(~good & ~np.isnan(column) if nan else ~good)
    if len(bad):
        more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
        advice = ": mark events that were not reconstructed with `detected`" if name.startswith("reco") else ""
        raise InputError(f"{name} must be finite, but is {column[bad[0]]:g} in event {bad[0]}{more}{advice}")
