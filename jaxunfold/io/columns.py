"""What a table provides, whatever its format."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from jaxunfold._core import ArrayLike, InputError, Shaped
from jaxunfold.io.files import check_size, pick

if TYPE_CHECKING:
    import h5py

# A column of an array: a position, a field, or a position in a field.
Key: TypeAlias = str | int | tuple[str, int]
EventColumns: TypeAlias = dict[str, Shaped[np.ndarray, " event"]]


class Table(abc.ABC):
    """An open table with a row for each event.

    Attributes:
        names: of all its columns.
        length: the number of rows, where the format tells it before they are read.
        index: the column that only labels the rows, as pandas' index does.
    """

    names: list[str]
    length: int | None = None
    index: str | None = None

    @abc.abstractmethod
    def numeric(self) -> list[str]:
        """The columns of data that hold one number per row."""

    @abc.abstractmethod
    def chunks(self, names: list[str], rows: int) -> Iterator[list[Shaped[np.ndarray, " row"]]]:
        """An array for each of `names`, at most `rows` rows at a time."""

    def checked_chunks(self, names: list[str], rows: int, whole: bool) -> Iterator[EventColumns]:
        """The columns as plain numbers; within the size limit, if the caller will keep the `whole` table."""
        if not names:
            raise InputError("it holds no column of numbers")
        if self.length == 0:
            raise InputError("the table has no rows")
        check_size((self.length or 0) * len(names) * whole)
        read = 0
        for arrays in self.chunks(names, rows):
            read += len(arrays[0])
            check_size(read * len(names) * whole)
            yield {name: plain_numbers(f"column {name!r}", array) for name, array in zip(names, arrays, strict=True)}

    def find(self, column: str | int) -> str:
        """The name of a column that is given by position, or by name in any letter case."""
        return pick(column, self.names, "column")


class Column(NamedTuple):
    """A column that has not been read yet; `read` takes a range of rows."""

    length: int
    is_numeric: bool
    read: Callable[[slice], Shaped[np.ndarray, " row"]]


class Columns(Table):
    """A table whose columns can each be read from any row."""

    def __init__(self, columns: Mapping[str, Column], index: str | None = None) -> None:
        self.columns = columns
        self.names = list(columns)
        self.index = index
        self.length = max((columns[name].length for name in self.numeric()), default=None)

    def numeric(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.is_numeric and name != self.index]

    def chunks(self, names: list[str], rows: int) -> Iterator[list[Shaped[np.ndarray, " row"]]]:
        for name in names:
            if not self.columns[name].is_numeric:
                raise InputError(f"column {name!r} does not hold one plain number per row")
        lengths = {name: self.columns[name].length for name in names}
        if len(set(lengths.values())) > 1:
            raise InputError(f"the columns differ in length: {dict(list(lengths.items())[:20])}")
        for start in range(0, lengths[names[0]], rows):
            yield [self.columns[name].read(slice(start, start + rows)) for name in names]


def is_numeric(dtype: np.dtype) -> bool:
    """Whether this is a type of booleans, integers or real numbers."""
    return dtype.kind in "biuf"


def plain_numbers(what: str, values: ArrayLike) -> np.ndarray:
    """Booleans and integers stay as they are, so that masks work and event numbers keep their digits."""
    array = np.asarray(values)
    if not is_numeric(array.dtype):
        raise InputError(f"{what} does not hold plain numbers, but {array.dtype} of shape {array.shape}")
    return np.array(array, np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="))


def as_column(shape: tuple[int, ...], dtype: np.dtype, read: Callable[[slice], np.ndarray]) -> Column:
    """The column that an array of this shape and type makes."""
    return Column(shape[0] if shape else 1, len(shape) == 1 and is_numeric(dtype), read)


def split(array: np.ndarray | h5py.Dataset, read: Callable[[slice], np.ndarray]) -> Callable[[Key], Column]:
    """A function that gives the columns of `array`, whose rows come from `read`."""
    # The columns lie side by side in the file, so their rows are fetched once for all.
    fetch = functools.lru_cache(1)(lambda start, stop: read(slice(start, stop)))

    def select(block: np.ndarray, key: Key) -> np.ndarray:
        for step in key if isinstance(key, tuple) else (key,):
            block = block[step] if isinstance(step, str) else block[:, step]
        return block

    def column(key: Key) -> Column:
        empty = select(np.empty((0, *array.shape[1:]), array.dtype), key)
        shape = (len(array), *empty.shape[1:])
        return as_column(shape, empty.dtype, lambda rows: select(fetch(rows.start, rows.stop), key))

    return column


def array_table(array: np.ndarray | h5py.Dataset) -> Table:
    """A structured or two-dimensional array, whose rows are the events."""
    if array.ndim != (1 if array.dtype.names else 2):
        raise InputError(f"an array of shape {array.shape} is not a table")
    column = split(array, array.__getitem__)
    return Columns({str(key): column(key) for key in array.dtype.names or range(array.shape[1])})
