"""Vectors, matrices and histograms from every format."""

import contextlib
from typing import Any

import numpy as np

from jaxunfold.errors import InputError
from jaxunfold.io.files import Address, FilePath, check_size, locate, pick, reading
from jaxunfold.io.tables import as_numbers, load_numpy, open_hdf5, open_root, open_text, read_table
from jaxunfold.io.text import DECIMAL_HINT


def read_histogram(source: FilePath) -> Any:
    """A ROOT histogram, as `file.root:name`, with its edges, variances and flow bins."""
    address = locate(source)
    with reading(address, "root"), contextlib.ExitStack() as stack:
        return open_root(address, stack, "histogram", ("TH1", "TH2", "TH3"))


def read_vector(source: FilePath, **layout: Any) -> np.ndarray:
    """One row or column of numbers: `file`, or `file:name` for a column, array, dataset or histogram.

    `layout` is for text: `decimal`, `header` and `index`.
    """
    address = locate(source)
    array = _read_array(address, layout, is_vector=True)
    if sum(length > 1 for length in array.shape) > 1:
        raise InputError(f"{address} must hold one row or one column, but has shape {array.shape}")
    return array.ravel()


def read_matrix(source: FilePath, **layout: Any) -> np.ndarray:
    """A matrix as the file has it; a histogram's x axis gives the rows. Arguments as for `read_vector`."""
    address = locate(source)
    array = _read_array(address, layout, is_vector=False)
    if array.ndim != 2:
        raise InputError(f"{address} must hold a matrix, but has shape {array.shape}")
    return array


def _read_array(address: Address, layout: dict, is_vector: bool) -> np.ndarray:
    if address.format == "root":
        return np.array(read_histogram(str(address)).values(), np.float64)
    if address.format == "parquet":
        columns = read_table(address.path, [address.name] if address.name else None)
        return np.column_stack(list(columns.values())).astype(np.float64)
    with reading(address, address.format), contextlib.ExitStack() as stack:
        if address.format == "text":
            return _read_text(address, layout, is_vector)
        array = load_numpy(*address) if address.format == "numpy" else open_hdf5(address, stack)
        if not hasattr(array, "dtype"):
            array = array[pick(None, array, "dataset")]
        check_size(array.size)
        return as_numbers("it", array).astype(np.float64, copy=False)


def _read_text(address: Address, layout: dict, is_vector: bool) -> np.ndarray:
    table = open_text(address, layout)
    columns = list(range(len(table.names)))
    if address.name:
        columns = [table.names.index(pick(address.name, table.names, "column"))]
    elif table.numeric and 0 not in table.numeric:
        del columns[0]  # labels in words
    blocks, size = [], 0
    for block in table.chunks(columns, 1 + 500_000 // table.width, complete=True):
        blocks.append(block)
        check_size(size := size + block.size)
    array = np.concatenate(blocks)
    if is_vector and min(array.shape) > 1:
        if table.width == 2 and table.delimiter == "," and not table.has_header and (array % 1 == 0).all():
            raise InputError(f"line {table.first_line} has two cells: name one as file:1 or, {DECIMAL_HINT}")
        pick(None, table.names, "column")
    if table.may_have_index and not address.name:
        raise InputError(
            f"the first column counts upward from line {table.first_line}, so it may number the rows: "
            "delete it, or say index=True or index=False"
        )
    return array
