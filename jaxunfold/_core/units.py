"""Numbers that come with a unit: quantities of astropy and pint, and spans of time."""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxunfold.errors import InputError

_PLAIN = {float, int, bool, np.float64}
# A number of events is a plain number, however a table labels it.
_NO_UNIT = ("", "1", "ct", "count", "counts", "dimensionless")


def split_unit(value: object, name: str = "the value") -> tuple[ArrayLike, str | None]:
    """The numbers in `value`, and the name of their unit or None.

    A span of time is given in seconds, and a ratio such as 5% as a plain number. A date is refused.
    """
    if isinstance(value, float | int | jax.Array):
        return value, None
    if isinstance(value, list | tuple):
        return _split_items(name, value)
    if isinstance(value, datetime.timedelta):
        return value.total_seconds(), "s"
    if isinstance(value, datetime.date):
        raise _date_error(name)
    if hasattr(value, "m_as") and hasattr(value, "unitless") and hasattr(value, "units"):  # pint
        unit = "" if value.unitless else f"{value.units:~D}"
        return value.m_as(value.units if unit else ""), None if unit in _NO_UNIT else unit
    # In pandas `unit` is a clock's resolution, or a column.
    own = None if hasattr(value, "iloc") else getattr(value, "unit", getattr(value, "units", None))
    numbers = _bare(name, value)
    if numbers.dtype.kind == "M":
        raise _date_error(name)
    if numbers.dtype.kind == "m":
        return np.asarray(numbers) / np.timedelta64(1, "s"), "s"
    if numbers.dtype.kind == "O" and (numbers.ndim or numbers.item() is not value):
        return split_unit(numbers.tolist(), name)
    if own is None or str(own) in _NO_UNIT:
        return numbers, None
    if hasattr(own, "is_equivalent") and own.is_equivalent(""):
        return numbers * own.to(""), None
    return numbers, str(own)


def in_unit(name: str, value: object, unit: str | None) -> ArrayLike:
    """The numbers of `value` in `unit`. Plain numbers are taken to be in it, and `unit=None` admits no others."""
    numbers, own = split_unit(value, name)
    if own is None or unit is None or own == unit or not hasattr(value, "m_as"):
        return convert(name, numbers, own, unit)
    try:
        # astropy writes m2 for pint's m**2.
        return cast(ArrayLike, value.m_as(re.sub(r"(?<=[a-zA-Z])(-?\d+)", r"**\1", unit)))
    except (TypeError, AttributeError):
        raise _mismatch(name, own, unit) from None


def convert(name: str, numbers: ArrayLike, own: str | None, unit: str | None) -> ArrayLike:
    """`in_unit` for numbers whose unit is `own`."""
    if own is None or own == unit:
        return numbers
    if unit is None:
        raise InputError(
            f"{name} is in {own}, but plain numbers are needed here: give it in the units of the other inputs, "
            "without a unit. Events and edges are converted if the axis that they lie along has a unit too"
        )
    from astropy.units import Unit

    try:
        return numbers * Unit(own).to(unit) if isinstance(numbers, jax.Array) else Unit(own).to(unit, numbers)
    except (TypeError, ValueError):
        raise _mismatch(name, own, unit) from None


def _bare(name: str, value: object) -> np.ndarray | jax.Array:
    if hasattr(value, "__jax_array__") and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return cast(jax.Array, value.__jax_array__())
    try:
        if isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "fiub":
            return np.where(np.ma.getmaskarray(value), np.nan, np.asarray(value))
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers, but is a {type_name(value)}: {error}") from None


def type_name(value: object) -> str:
    """The name of a value's class; for an object from a ROOT file, ROOT's name for it."""
    return str(getattr(value, "classname", type(value).__name__))


def _split_items(name: str, items: Sequence[ArrayLike]) -> tuple[ArrayLike, str | None]:
    kinds = set(map(type, items))
    if kinds <= {list, tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(cast(list[list[float]], items))))
    if kinds <= _PLAIN:
        return cast(ArrayLike, items), None
    parts = [split_unit(item, name) for item in items]
    unit = next((own for _, own in parts if own is not None), None)
    if unit is None:
        return cast(ArrayLike, [numbers for numbers, _ in parts]), None
    # Zero and infinity are the same in every unit.
    if any(own is None and not np.isin(numbers, [0, np.inf, -np.inf]).all() for numbers, own in parts):
        raise InputError(f"{name} mixes plain numbers with numbers in {unit}")
    return cast(ArrayLike, [in_unit(name, item, unit) for item in items]), unit


def _date_error(name: str) -> InputError:
    return InputError(f"{name} holds dates, not numbers: subtract a starting time from them")


def _mismatch(name: str, own: str, unit: str) -> InputError:
    return InputError(f"{name} is in {own}, which cannot be converted to {unit}")
