"""Numbers from every format: event tables, whole or in chunks, and vectors, matrices and histograms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, Unpack

import numpy as np

from jaxunfold._core import Float, InputError
from jaxunfold.io.columns import EventColumns, Table, plain_numbers
from jaxunfold.io.files import Address, FilePath, Layout, check_size, locate, pick, reading
from jaxunfold.io.hdf5 import hdf5_array, hdf5_table
from jaxunfold.io.npz import load_array, numpy_table
from jaxunfold.io.parquet import ParquetTable
from jaxunfold.io.root import Tree, open_object
from jaxunfold.io.text import DECIMAL_HINT, TextTable

if TYPE_CHECKING:
    from uproot.behaviors.TH1 import Histogram

CHUNK_ROWS = 200_000  # a few MB for each column
_CHUNK_CELLS = 2_000_000  # of text: some tens of MB

Names: TypeAlias = Sequence[str | int] | None
_Kind: TypeAlias = Literal["matrix", "vector", "counts"]


def read_table(source: FilePath, columns: Names = None, **layout: Unpack[Layout]) -> EventColumns:
    """Read the columns of an event table, all at once.

    For a table that does not fit in memory, use `iter_table`.

    Args:
        source: `file`, or `file:name` for a tree, group, dataset or array in it.
        columns: names or positions; by default all that hold one number per event. Columns without names
            are called "0", "1" and so on.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Returns:
        A dict with an array for each column.

    Examples:
        >>> np.savez("events.npz", energy=[0.5, 1.5, 1.7], charge=[0.4, 0.9, 1.8])
        >>> ju.io.read_table("events.npz", ["energy"])
        {'energy': array([0.5, 1.5, 1.7])}
    """
    chunks = list(_chunks(source, columns, CHUNK_ROWS, layout, whole=True))
    return {name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in list(chunks[0])}


def iter_table(
    source: FilePath, columns: Names = None, rows: int = CHUNK_ROWS, **layout: Unpack[Layout]
) -> Iterator[EventColumns]:
    """Read an event table of any length in chunks.

    Args:
        source: as for `read_table`.
        columns: as for `read_table`.
        rows: the most events in a chunk.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Returns:
        An iterator over the chunks, each a dict with an array for each column.

    Examples:
        >>> np.savez("events.npz", energy=[0.5, 1.5, 1.7])
        >>> [chunk["energy"] for chunk in ju.io.iter_table("events.npz", rows=2)]
        [array([0.5, 1.5]), array([1.7])]
    """
    if rows < 1:
        raise InputError(f"rows must be at least 1, but is {rows}")
    return _chunks(source, columns, rows, layout, whole=False)


def read_histogram(source: FilePath) -> Histogram:
    """Read a ROOT histogram, with its edges, variances and flow bins.

    Args:
        source: `file.root:name`, or the file alone if it holds only one histogram.

    Returns:
        The histogram as uproot reads it. It can be given wherever jaxunfold takes one.

    Examples:
        >>> import uproot
        >>> with uproot.recreate("run.root") as file:
        ...     file["data"] = np.histogram([0.5, 1.5, 1.7], [0, 1, 2])
        >>> print(ju.io.read_histogram("run.root:data").axis().edges())
        [0. 1. 2.]
    """
    address = locate(source)
    with reading(address, "root"), contextlib.ExitStack() as stack:
        return open_object(address, stack, "histogram")


def read_vector(source: FilePath, **layout: Unpack[Layout]) -> Float[np.ndarray, " bin"]:
    """Read one row or one column of numbers as an array.

    Args:
        source: `file`, or `file:name` for a column, array, dataset or histogram in it.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Examples:
        >>> np.savez("simulation.npz", generated=[1000, 2000], detected=[800, 1900])
        >>> ju.io.read_vector("simulation.npz:generated")
        array([1000., 2000.])
    """
    return _read_array(locate(source), layout, "vector")


def read_counts(source: FilePath, **layout: Unpack[Layout]) -> Histogram | Float[np.ndarray, " reco"]:
    r"""Read the measured counts, for `unfold` or any other method.

    Counts are usually whole, so text such as 15.000 and 7.250 is refused until `decimal` says what it means.

    Args:
        source: `file`, or `file:name` for a column, array, dataset or histogram in it.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Returns:
        From a ROOT file the histogram, with its variances and flow bins. From any other, an array.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("data.csv").write_text("Run 7\nbin,Counts\n1,150\n2,170\n")
        >>> ju.io.read_counts("data.csv:counts")
        array([150., 170.])
    """
    address = locate(source)
    return read_histogram(source) if address.format == "root" else _read_array(address, layout, "counts")


def read_matrix(source: FilePath, **layout: Unpack[Layout]) -> Float[np.ndarray, "row column"]:
    r"""Read a matrix as an array, laid out as in the file.

    The x axis of a histogram gives the rows. To get a `Response`, use `read_response`.

    Args:
        source: `file`, or `file:name` for an array, dataset or histogram in it.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("matrix.csv").write_text("0,9;0,3\n0,1;0,7\n")
        >>> ju.io.read_matrix("matrix.csv")
        array([[0.9, 0.3],
               [0.1, 0.7]])
    """
    return _read_array(locate(source), layout, "matrix")


@contextlib.contextmanager
def open_table(source: FilePath, layout: Layout, whole: bool = False) -> Iterator[Table]:
    """Complaints inside the block get the file's name."""
    address = locate(source)
    with reading(address, address.format), contextlib.ExitStack() as stack:
        if address.name and address.format in ("text", "parquet"):
            raise InputError("this format holds one table, so give the file without a name after it")
        match address.format:
            case "numpy":
                yield numpy_table(address)
            case "parquet":
                yield ParquetTable(address.path, stack)
            case "hdf5":
                yield hdf5_table(address, stack)
            case "root":
                yield Tree(address, stack)
            case _:
                yield TextTable(address.path, whole, **layout)


def _chunks(source: FilePath, columns: Names, rows: int, layout: Layout, whole: bool) -> Iterator[EventColumns]:
    with open_table(source, layout, whole) as table:
        wanted = [columns] if isinstance(columns, str) else table.numeric() if columns is None else columns
        picked = {str(column): table.find(column) for column in wanted}
        for chunk in table.checked_chunks(list(dict.fromkeys(picked.values())), rows, whole):
            yield {key: chunk[name] for key, name in picked.items()}


def _read_array(address: Address, layout: Layout, kind: _Kind) -> Float[np.ndarray, ...]:
    with reading(address, address.format), contextlib.ExitStack() as stack:
        match address.format:
            case "text":
                array = _from_text(address, layout, kind)
            case "parquet":
                array = _from_frame(ParquetTable(address.path, stack), address.name)
            case "root":
                array = open_object(address, stack, "histogram").values()
            case "numpy":
                array = load_array(address)
            case _:
                node = hdf5_array(address, stack)
                array = _from_frame(node, None) if isinstance(node, Table) else node
        check_size(array.size)
        array = plain_numbers("it", array).astype(np.float64, copy=False)
    if kind == "matrix":
        if array.ndim != 2:
            raise InputError(f"{address} must hold a matrix, but has shape {array.shape}")
        return array
    if sum(length > 1 for length in array.shape) > 1:
        raise InputError(f"{address} must hold one row or one column, but has shape {array.shape}")
    return array.ravel()


def _from_frame(table: Table, column: str | None) -> Float[np.ndarray, "row column"]:
    def read(names: list[str]) -> Float[np.ndarray, "row column"]:
        chunks = table.checked_chunks(names, CHUNK_ROWS, whole=True)
        return np.concatenate([np.column_stack(list(chunk.values())) for chunk in chunks], dtype=np.float64)

    # Rows are bins here, and value_counts() sorts them by their content.
    if table.index and (np.diff(read([table.index]), axis=0) < 0).any():
        raise InputError("the frame's index does not rise, so its rows may not be in the bins' order: sort_index()")
    return read([table.find(column)] if column else table.numeric())


def _from_text(address: Address, layout: Layout, kind: _Kind) -> Float[np.ndarray, "row column"]:
    table = TextTable(address.path, whole=True, **layout)
    if kind == "counts" and not layout.get("decimal"):
        table.refuse_thousands(".,")
    numeric = table.numeric()
    positions = list(table.positions)
    if len(positions) == 1:
        table.refuse_gaps()
    not_text = [position for position in positions if not table.is_text(position)]
    if address.name:
        positions = [positions[table.names.index(table.find(address.name))]]
    elif kind != "matrix" and table.has_header and len(not_text) == len(numeric) == 1 < len(table.rows):
        positions = not_text
    elif numeric and table.names[0] not in numeric:
        positions = positions[1:]  # labels in words
    blocks = []
    for block in table.read(positions, 1 + _CHUNK_CELLS // table.width, gaps=[]):
        blocks.append(block)
        check_size(sum(block.size for block in blocks))
    array = np.concatenate(blocks)
    # Separators at the ends of lines look like an empty column. A square matrix is taken to be whole.
    has_margin = len(table.positions) < table.width and not table.has_header and layout.get("index") is None
    if kind == "matrix" and has_margin and len(array) != len(positions):
        raise InputError(
            "its first or last column is empty: fill it or, if it is no part of the matrix, say index=False"
        )
    if kind != "matrix" and min(array.shape) > 1:
        if table.width == 2 and table.separator == "," and not table.has_header and (array % 1 == 0).all():
            raise InputError(f"line {table.first_line} has two cells: name one as file:1 or, {DECIMAL_HINT}")
        pick(None, table.names, "column")
    if table.may_have_index and not address.name:
        raise InputError(
            f"the first column counts upward from line {table.first_line}, so it may number the rows: "
            "delete it, or say index=True or index=False"
        )
    return array
