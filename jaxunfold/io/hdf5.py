"""HDF5 files: datasets, groups of columns, and the two layouts of pandas."""

from __future__ import annotations

import contextlib
import functools
import pickletools
from typing import TYPE_CHECKING

import numpy as np

from jaxunfold._core import InputError
from jaxunfold.io.columns import Column, Columns, Table, array_table, as_column, split
from jaxunfold.io.files import Address, io_extra, pick

if TYPE_CHECKING:
    import h5py

_NO_NUMBERS = Column(0, False, lambda rows: np.empty(0))


def hdf5_table(address: Address, stack: contextlib.ExitStack) -> Table:
    """A dataset whose rows are the events, a group with a dataset for each column, or a pandas frame."""
    node = _open(address, stack)
    if _is_dataset(node):
        return array_table(node)
    if _is_pandas(node):
        return _pandas_table(node)
    datasets = {name: child for name, child in node.items() if _is_dataset(child)}
    return Columns({name: as_column(data.shape, data.dtype, data.__getitem__) for name, data in datasets.items()})


def hdf5_array(address: Address, stack: contextlib.ExitStack) -> h5py.Dataset | Table:
    """The named or only dataset; a pandas frame comes as a table."""
    node = _open(address, stack)
    if _is_pandas(node):
        return _pandas_table(node)
    return node if _is_dataset(node) else node[pick(None, node, "dataset")]


def _open(address: Address, stack: contextlib.ExitStack) -> h5py.Group | h5py.Dataset:
    """The named group or dataset; without a name, the file's only one, or the file as a group of columns."""
    with io_extra():
        import h5py

    node = stack.enter_context(h5py.File(address.path, "r"))
    for part in filter(None, (address.name or "").split("/")):
        if _is_dataset(node) or _is_pandas(node):
            raise InputError(f"{node.name} is a dataset or a pandas frame, not a group")
        node = node[pick(part, node, "group or dataset")]
    while not (_is_dataset(node) or _is_pandas(node) or any(map(_is_column, node.values()))):
        node = node[pick(None, node, "group or dataset")]
    return node


def _is_dataset(node: h5py.HLObject) -> bool:
    import h5py

    return isinstance(node, h5py.Dataset)


def _is_column(node: h5py.HLObject) -> bool:
    return _is_dataset(node) and node.ndim == 1 and not node.dtype.names


def _is_pandas(node: h5py.HLObject) -> bool:
    return "pandas_type" in node.attrs


def _pandas_table(group: h5py.Group) -> Table:
    """What `to_hdf` wrote. `pandas.read_hdf` is not used, since it runs the pickles that a file holds."""
    columns, index = _appendable_columns(group) if "table" in group else _fixed_columns(group)
    if index is None or "index" in columns:
        return Columns(columns)
    return Columns(columns | {"index": index}, "index" if index.is_numeric else None)


def _fixed_columns(group: h5py.Group) -> tuple[dict[str, Column], Column | None]:
    """With format="fixed", the columns of one type share a dataset [row, column]."""
    import h5py

    def whole(name: str) -> Column | None:
        data = group.get(name)
        return None if data is None else as_column(data.shape, data.dtype, functools.partial(_stored_rows, data))

    def names(key: str) -> list[str]:
        return [name.decode() if isinstance(name, bytes) else str(name) for name in group[key][:]]

    if series := whole("values"):
        return {"values": series}, whole("index")
    if "axis0" not in group:
        raise InputError("this pandas frame has several levels of column names: save it with one")
    columns = dict.fromkeys(names("axis0"), _NO_NUMBERS)
    for block in range(group.attrs["nblocks"]):
        values = group[f"block{block}_values"]
        if values.ndim == 2 and "value_type" not in values.attrs:  # the others hold text or times
            column = split(values, functools.partial(_stored_rows, values))
            is_flag = values.id.get_type().get_class() == h5py.h5t.BITFIELD
            columns |= {name: _typed(column(k), is_flag) for k, name in enumerate(names(f"block{block}_items"))}
    return columns, whole("axis1")


def _appendable_columns(group: h5py.Group) -> tuple[dict[str, Column], Column | None]:
    """With format="table", they share a field of one structured dataset, whose attributes name them."""
    table = group["table"]
    column = split(table, functools.partial(_stored_rows, table))
    _, *names = _literals(group.attrs["non_index_axes"])  # the first is the number of the axis
    columns = dict.fromkeys(names, _NO_NUMBERS)
    for field in _literals(group.attrs["values_cols"]):
        dtype = table.attrs[f"{field}_dtype"]
        is_plain = dtype.startswith((b"bool", b"int", b"uint", b"float"))
        if is_plain and table.attrs.get(f"{field}_meta") != b"category":
            for k, name in enumerate(_literals(table.attrs[f"{field}_kind"])):
                columns[name] = _typed(column((field, k) if table.dtype[field].shape else field), dtype == b"bool")
    if group.attrs["table_type"].startswith(b"appendable_multi"):  # the levels of its index are stored as columns
        for level in _literals(group.attrs["levels"]):
            del columns[level]
    return columns, column("index")


def _typed(column: Column, is_flag: bool) -> Column:
    """Flags come as bytes, which would index an array where they should mask it."""
    return column._replace(read=lambda rows: column.read(rows) != 0) if is_flag else column


def _stored_rows(data: h5py.Dataset, rows: slice) -> np.ndarray:
    """Rows in the file's own type: HDF5 cannot convert the bit fields in which pandas keeps booleans."""
    import h5py

    if data.dtype.hasobject or data.dtype.itemsize != data.id.get_type().get_size():
        return data[rows]
    start, stop, _ = rows.indices(len(data))
    block = np.empty((stop - start, *data.shape[1:]), data.dtype)
    space = data.id.get_space()
    space.select_hyperslab((start,) + (0,) * (data.ndim - 1), block.shape)
    data.id.read(h5py.h5s.create_simple(block.shape), space, block, data.id.get_type())
    return block


def _literals(pickled: bytes) -> list[str]:
    """The texts and whole numbers in a pickled list, found by parsing it: none of it is run."""
    found: list[str] = []
    for operation, value, _ in pickletools.genops(bytes(pickled)):
        if operation.name in ("UNICODE", "STRING", "INT", "LONG"):
            found.append(str(value))
        elif operation.name not in ("MARK", "LIST", "TUPLE", "APPEND", "PUT", "STOP"):
            raise InputError("the names of this pandas frame's columns are neither text nor whole numbers")
    return found
