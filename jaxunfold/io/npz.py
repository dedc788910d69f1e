"""NumPy's `.npy` and `.npz` files, without their pickles."""

from __future__ import annotations

import functools
import zipfile

import numpy as np

from jaxunfold._core import InputError
from jaxunfold.io.columns import Column, Columns, Table, array_table, as_column
from jaxunfold.io.files import Address, check_size, pick


def load_array(address: Address) -> np.ndarray:
    """One array of an `.npz`, or an `.npy` mapped into memory."""
    if address.path.suffix.lower() == ".npy":
        if address.name:
            raise InputError("an .npy file holds one array, so give it without a name after it")
        return np.lib.format.open_memmap(address.path, "r")
    with zipfile.ZipFile(address.path) as archive:
        member = pick(address.name, [name.removesuffix(".npy") for name in archive.namelist()], "array") + ".npy"
        check_size(archive.getinfo(member).file_size // 8)
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def numpy_table(address: Address) -> Table:
    """One structured or two-dimensional array, or an `.npz` with an array for each column."""
    if address.name is None and address.path.suffix.lower() == ".npz":
        with zipfile.ZipFile(address.path) as archive:
            columns = {name.removesuffix(".npy"): _column(address, archive, name) for name in archive.namelist()}
        if len(columns) > 1 or all(column.is_numeric for column in columns.values()):
            return Columns(columns)
    return array_table(load_array(address))


def _column(address: Address, archive: zipfile.ZipFile, member: str) -> Column:
    """From its header alone: only the arrays that are asked for get unpacked."""
    formats = np.lib.format
    with archive.open(member) as file:
        is_old = formats.read_magic(file) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if is_old else formats.read_array_header_2_0)(file)
    load = functools.cache(lambda: load_array(Address(address.path, member.removesuffix(".npy"))))
    return as_column(shape, dtype, lambda rows: load()[rows])
