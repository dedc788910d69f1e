"""Event tables, whole or in chunks, from every format."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias, Unpack

import numpy as np
from jaxtyping import Shaped

from jaxunfold._core.arrays import ArrayLike
from jaxunfold.errors import InputError
from jaxunfold.io.columns import Table, is_numeric
from jaxunfold.io.files import Address, FilePath, Layout, check_size, locate, reading
from jaxunfold.io.hdf5 import hdf5_table
from jaxunfold.io.npz import numpy_table
from jaxunfold.io.parquet import ParquetTable
from jaxunfold.io.root import Tree
from jaxunfold.io.text import TextTable

MAX_TEXT_BYTES = 2_000_000_000  # a larger file would take minutes to reach the limit on numbers
CHUNK_ROWS = 200_000  # a few MB for each column

Names: TypeAlias = Sequence[str | int] | None


def read_table(
    source: FilePath, columns: Names = None, **layout: Unpack[Layout]
) -> dict[str, Shaped[np.ndarray, " event"]]:
    """The columns of an event table, by name.

    Args:
        source: `file`, or `file:name` for a tree, group, dataset or array in it.
        columns: names or positions; by default all that hold one number per event. Columns without names
            are called "0", "1" and so on.
        layout: for text: `decimal`, `header` and `index`.
    """
    chunks = list(_chunks(source, columns, CHUNK_ROWS, layout, whole=True))
    return {name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in list(chunks[0])}


def iter_table(
    source: FilePath, columns: Names = None, rows: int = CHUNK_ROWS, **layout: Unpack[Layout]
) -> Iterator[dict[str, Shaped[np.ndarray, " event"]]]:
    """Like `read_table`, but at most `rows` rows at a time, for files of any length."""
    if rows < 1:
        raise InputError(f"rows must be at least 1, but is {rows}")
    return _chunks(source, columns, rows, layout, whole=False)


def _chunks(
    source: FilePath, columns: Names, rows: int, layout: Layout, whole: bool
) -> Iterator[dict[str, Shaped[np.ndarray, " event"]]]:
    address = locate(source)
    with reading(address, address.format), contextlib.ExitStack() as stack:
        if address.name and address.format in ("text", "parquet"):
            raise InputError("this format holds one table, so give the file without a name after it")
        table = _open(address, stack, layout, whole)
        wanted = [columns] if isinstance(columns, str) else table.numeric() if columns is None else columns
        picked = {str(column): table.find(column) for column in wanted}
        for chunk in checked_chunks(table, list(dict.fromkeys(picked.values())), rows, whole):
            yield {key: chunk[name] for key, name in picked.items()}


def _open(address: Address, stack: contextlib.ExitStack, layout: Layout, whole: bool) -> Table:
    match address.format:
        case "numpy":
            return numpy_table(address)
        case "parquet":
            return ParquetTable(address.path, stack)
        case "hdf5":
            return hdf5_table(address, stack)
        case "root":
            return Tree(address, stack)
    return open_text(address, layout, whole)


def open_text(address: Address, layout: Layout, whole: bool = True) -> TextTable:
    """The table in a text file, which is to be read `whole` or in chunks."""
    if address.path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise InputError("save the sheet as CSV first")
    if whole and address.path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"text of more than {MAX_TEXT_BYTES:,} bytes is read only in chunks, by iter_table")
    return TextTable(address.path, **layout)


def checked_chunks(
    table: Table, names: list[str], rows: int, whole: bool
) -> Iterator[dict[str, Shaped[np.ndarray, " event"]]]:
    """The columns as plain numbers; within the size limit, if the caller will keep the `whole` table."""
    if not names:
        raise InputError("it holds no column of numbers")
    if table.length == 0:
        raise InputError("the table has no rows")
    check_size((table.length or 0) * len(names) * whole)
    read = 0
    for arrays in table.chunks(names, rows):
        read += len(arrays[0])
        check_size(read * len(names) * whole)
        yield {name: as_numbers(f"column {name!r}", array) for name, array in zip(names, arrays, strict=True)}


def as_numbers(what: str, values: ArrayLike) -> np.ndarray:
    """Booleans and integers stay as they are, so that masks work and event numbers keep their digits."""
    array = np.asarray(values)
    if not is_numeric(array.dtype):
        raise InputError(f"{what} does not hold plain numbers, but {array.dtype} of shape {array.shape}")
    return np.array(array, np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="))
