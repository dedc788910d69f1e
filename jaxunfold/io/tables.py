"""Event tables, whole or in chunks, from every format."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxunfold.errors import InputError
from jaxunfold.io.files import Address, FilePath, check_size, locate, pick, reading, require
from jaxunfold.io.text import TextTable

MAX_TEXT_BYTES = 2_000_000_000
CHUNK_ROWS = 200_000

Table: TypeAlias = dict[str, np.ndarray]
Columns: TypeAlias = Sequence[str | int] | None


class Source(NamedTuple):
    """An open table. `chunks(names, rows)` yields one array per name, `rows` at a time."""

    names: list[str]
    numeric: list[str]
    length: int | None
    chunks: Callable[[list[str], int], Iterator[Sequence[Any]]]


def read_table(source: FilePath, columns: Columns = None, **layout: Any) -> Table:
    """The columns of an event table, by name; all the numeric ones unless `columns` names some.

    `source` is `file`, or `file:name` for a ROOT tree, an HDF5 group or table, or an array in an `.npz`.
    Columns without names are "0", "1" and so on. `layout` is for text: `decimal`, `header` and `index`.
    """
    chunks = list(_chunks(source, columns, CHUNK_ROWS, layout, whole=True))
    return {name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in list(chunks[0])}


def iter_table(source: FilePath, columns: Columns = None, rows: int = CHUNK_ROWS, **layout: Any) -> Iterator[Table]:
    """Like `read_table`, but at most `rows` rows at a time, for files of any length."""
    if rows < 1:
        raise InputError(f"rows must be at least 1, but is {rows}")
    return _chunks(source, columns, rows, layout, whole=False)


def _chunks(source: FilePath, columns: Columns, rows: int, layout: dict, whole: bool) -> Iterator[Table]:
    address = locate(source)
    with reading(address, address.format), contextlib.ExitStack() as stack:
        if address.format == "text":
            table = _text(open_text(address, layout, whole))
        else:
            table = _OPENERS[address.format](address, stack)
        if address.name and address.format in ("text", "parquet"):
            raise InputError("this format holds one table, so give the file without a name after it")
        wanted = [columns] if isinstance(columns, str) else table.numeric if columns is None else columns
        picked = {str(column): pick(column, table.names, "column") for column in wanted}
        names = list(dict.fromkeys(picked.values()))
        if not names:
            raise InputError("it holds no column of numbers")
        if table.length == 0:
            raise InputError("the table has no rows")
        check_size((table.length or 0) * len(names) * whole)
        read = 0
        for arrays in table.chunks(names, rows):
            chunk = {n: as_numbers(f"column {n!r}", a, 1) for n, a in zip(names, arrays, strict=True)}
            read += len(arrays[0])
            check_size(read * len(names) * whole)
            yield {key: chunk[name] for key, name in picked.items()}


def as_numbers(what: str, values: Any, ndim: int | None = None) -> np.ndarray:
    """Booleans and integers stay as they are, so that masks work and event numbers keep their digits."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or ndim not in (None, array.ndim):
        raise InputError(f"{what} does not hold plain numbers, but {array.dtype} of shape {array.shape}")
    return np.array(array, np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="))


def open_text(address: Address, layout: dict, whole: bool = True) -> TextTable:
    if address.path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise InputError("save the sheet as CSV first")
    if whole and address.path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"text of more than {MAX_TEXT_BYTES:,} bytes is read only in chunks, by iter_table")
    return TextTable(address.path, **layout)


def _text(table: TextTable) -> Source:
    def chunks(names: list[str], rows: int) -> Iterator[Any]:
        return (chunk.T for chunk in table.chunks([table.names.index(name) for name in names], rows))

    return Source(table.names, [table.names[k] for k in table.numeric], None, chunks)


def _sliced(columns: Mapping[str, Any], load: Callable[[str], Any] | None = None) -> Source:
    """A table of array-like columns, which `load` fetches if `columns` only describes them."""
    numeric = [name for name, c in columns.items() if len(c.shape) == 1 and c.dtype.kind in "biuf"]

    def chunks(names: list[str], rows: int) -> Iterator[Any]:
        lengths = {name: (columns[name].shape or (1,))[0] for name in names}
        if len(set(lengths.values())) > 1:
            raise InputError(f"the columns differ in length: {dict(list(lengths.items())[:20])}")
        arrays = [load(name) if load else columns[name] for name in names]
        for start in range(0, lengths[names[0]], rows):
            yield [array[start : start + rows] for array in arrays]

    return Source(list(columns), numeric, max((columns[n].shape[0] for n in numeric), default=None), chunks)


def _from_array(array: Any) -> Source:
    """A structured or two-dimensional array, or an HDF5 dataset, whose rows are the events."""
    if array.ndim != (1 if array.dtype.names else 2):
        raise InputError(f"an array of shape {array.shape} is not a table")
    fields = array.dtype.names
    names = list(fields or map(str, range(array.shape[1])))

    def chunks(wanted: list[str], rows: int) -> Iterator[Any]:
        for start in range(0, len(array), rows):
            block = array[start : start + rows]
            yield [block[name] if fields else block[:, int(name)] for name in wanted]

    numeric = [name for name in names if not fields or array.dtype[name].kind in "biuf"]
    return Source(names, numeric, len(array), chunks)


class _Described(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def describe_npz(archive: zipfile.ZipFile) -> dict[str, _Described]:
    """The shape and type of each array, without unpacking any."""
    formats, described = np.lib.format, {}
    for member in archive.namelist():
        with archive.open(member) as file:
            old = formats.read_magic(file) == (1, 0)
            shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(file)
        described[member.removesuffix(".npy")] = _Described(shape, dtype)
    return described


def load_numpy(path: Path, name: str | None) -> np.ndarray:
    """One array of an `.npz`, or an `.npy` mapped into memory."""
    if path.suffix.lower() == ".npy":
        if name:
            raise InputError("an .npy file holds one array, so give it without a name after it")
        return np.lib.format.open_memmap(path, "r")
    with zipfile.ZipFile(path) as archive:
        member = pick(name, [n.removesuffix(".npy") for n in archive.namelist()], "array") + ".npy"
        check_size(archive.getinfo(member).file_size // 8)
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _numpy(address: Address, stack: contextlib.ExitStack) -> Source:
    if address.name is None and address.path.suffix.lower() == ".npz":
        arrays = describe_npz(stack.enter_context(zipfile.ZipFile(address.path)))
        if len(arrays) > 1 or all(len(a.shape) == 1 and not a.dtype.names for a in arrays.values()):
            return _sliced(arrays, lambda name: load_numpy(address.path, name))
    return _from_array(load_numpy(*address))


def _parquet(address: Address, stack: contextlib.ExitStack) -> Source:
    types = require("pyarrow").types
    file = stack.enter_context(require("pyarrow.parquet").ParquetFile(address.path))
    fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
    tests = types.is_integer, types.is_floating, types.is_boolean

    def chunks(names: list[str], rows: int) -> Iterator[Any]:
        for batch in file.iter_batches(rows, columns=names):
            yield [batch[name].to_numpy(zero_copy_only=False) for name in names]

    numeric = [field.name for field in fields if any(test(field.type) for test in tests)]
    return Source([field.name for field in fields], numeric, file.metadata.num_rows, chunks)


def open_hdf5(address: Address, stack: contextlib.ExitStack) -> Any:
    """The named group or dataset; without a name, the file's only one, or the file as a group of columns."""
    h5py = require("h5py")
    node = stack.enter_context(h5py.File(address.path, "r"))
    for part in filter(None, (address.name or "").split("/")):
        if isinstance(node, h5py.Dataset):
            raise InputError(f"{node.name} is a dataset, not a group")
        node = node[pick(part, node, "group or dataset")]
    while isinstance(node, h5py.Group) and not any(_is_column(child) for child in node.values()):
        node = node[pick(None, node, "group or dataset")]
    return node


def _is_column(node: Any) -> bool:
    return getattr(node, "ndim", 0) == 1 and not node.dtype.names


def _hdf5(address: Address, stack: contextlib.ExitStack) -> Source:
    node = open_hdf5(address, stack)
    if hasattr(node, "dtype"):
        return _from_array(node)
    if "pandas_type" in node.attrs:
        raise InputError("this is pandas' own layout; read it with pandas.read_hdf, or save it as Parquet")
    return _sliced({name: child for name, child in node.items() if hasattr(child, "dtype")})


def open_root(address: Address, stack: contextlib.ExitStack, noun: str, classes: tuple[str, ...]) -> Any:
    """The named object, or the file's only one, among those whose class name starts as given."""
    file = stack.enter_context(require("uproot").open(address.path))
    names = [name for name, kind in file.classnames(cycle=False).items() if kind.startswith(classes)]
    name, semicolon, cycle = (address.name or "").strip("/").partition(";")
    return file[pick(name or None, names, noun) + semicolon + cycle]


def _root(address: Address, stack: contextlib.ExitStack) -> Source:
    tree = open_root(address, stack, "tree", ("TTree", "TNtuple", "ROOT::RNTuple"))
    plain = ("bool", "float", "double", "int", "uint")
    types = {name: tree[name].typename.removeprefix("std::") for name in tree.keys()}  # noqa: SIM118
    numeric = [name for name, kind in types.items() if kind.startswith(plain) and "[" not in kind]

    def chunks(names: list[str], rows: int) -> Iterator[Any]:
        for name in set(names) - set(numeric):
            raise InputError(f"column {name!r} holds {types[name]}, not one number per event")
        # Branch by branch, since uproot would evaluate a list of names as expressions.
        for start in range(0, tree.num_entries, rows):
            yield [tree[name].array(entry_start=start, entry_stop=start + rows) for name in names]

    return Source(list(types), numeric, tree.num_entries, chunks)


_OPENERS = {"numpy": _numpy, "parquet": _parquet, "hdf5": _hdf5, "root": _root}
