"""jaxunfold's own files: an `.npz` of plain arrays, with a JSON description of how they nest.

An object becomes a document by the table in `kinds`, which docs/reference/format.md publishes. Nothing is pickled, and
nothing that a file names is imported.
"""

from __future__ import annotations

import functools
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxunfold._core import InputError
from jaxunfold.io.files import FilePath, reading, replacing
from jaxunfold.io.storage import documents, version1, version2
from jaxunfold.io.storage.reader import Reader
from jaxunfold.io.storage.writer import checked_document

VERSION = 3
# More than any response that the library fits; it bounds what a small archive can unpack to.
MAX_BYTES = 32 * 2**30

_VERSION_KEY = "jaxunfold_version"
_DESCRIPTION_KEY = "jaxunfold_description"


def save(obj: object, path: FilePath) -> None:
    """Write a response, binning, model, scan, result or toy study to a file, from which `load` gives it back whole.

    The file is an archive of plain arrays that `numpy.load` opens too. It holds no pickle and no code, so your own
    functions and classes are stored by name, with their fields. What could not be loaded again, such as a gradient in
    the form of a `Response`, is refused. An earlier file is replaced only once the new one is complete.

    Args:
        obj: what to save. It may also be a batch of results, or a list or dict of any of these things.
        path: the file. No ending is added to it, and `.npz` is the usual one.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> ju.save(result, "result.npz")  # or result.save("result.npz")
        >>> print(np.load("result.npz")["values"].round(1))
        [100. 200.]
    """
    description, arrays = documents.split(checked_document(obj, _check_bytes))
    members = {_VERSION_KEY: np.array(VERSION), _DESCRIPTION_KEY: np.array(json.dumps(description).encode()), **arrays}
    _check_bytes(sum(array.nbytes for array in members.values()))
    with replacing(path) as draft, zipfile.ZipFile(draft, "x") as archive:
        for key, array in members.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def load(path: FilePath, own: Mapping[str, object] | None = None) -> Any:
    """Read what `save` wrote, in this or an earlier version.

    Loading imports nothing that the file names, so you must give your own code back through `own`. The fields of your
    classes are then set without a call of their constructor, and a model calls `bind` on them again.

    Without that code the numbers still come back, and whatever needs it raises an `InputError` that gives its name. A
    result keeps its summary, breakdown, smearing matrix, shape parameters and intervals. Only a fit with a bin of few
    counts, whose upper end is not the normal one, is then limited to the levels 68, 68.27, 90, 95, 95.45 and 99%.

    Args:
        path: the file.
        own: your functions and classes that the saved object used, by name, as in `{"my_shape": my_shape}`. The
            second of one name has a number, as in `"<lambda> 2"`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> ju.save({"2027": response}, "responses.npz")
        >>> print(ju.load("responses.npz")["2027"].matrix)
        [[0.9 0.3]
         [0.1 0.7]]
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated, or is not a file that jaxunfold saved")
    with reading(path, "a jaxunfold file (it is damaged)"), zipfile.ZipFile(path) as archive:
        if not is_saved(path):
            raise InputError("jaxunfold did not save this file; io.read_matrix and io.read_vector read arrays")
        _check_bytes(sum(member.file_size for member in archive.infolist()))

        @functools.cache
        def array(key: str) -> np.ndarray:
            with archive.open(f"{key}.npy") as file:
                return np.lib.format.read_array(file, allow_pickle=False)

        if (version := int(array(_VERSION_KEY))) > VERSION:
            raise InputError(
                f"a newer jaxunfold wrote it, in format version {version}, "
                f"and this one reads up to version {VERSION}: update jaxunfold"
            )
        document = documents.joined(json.loads(array(_DESCRIPTION_KEY).item()), array)
        reader = Reader(own or {}, _check_bytes)
        if version == 1:
            document = version1.migrated(document, lambda node: reader.build(version2.migrated(node)))
        return reader.build(version2.migrated(document) if version <= 2 else document)


def is_saved(path: FilePath) -> bool:
    """Whether `save` wrote this file."""
    if not zipfile.is_zipfile(path):
        return False
    with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        return f"{_VERSION_KEY}.npy" in archive.namelist()


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{size / 2**30:.0f} GiB is more than the {MAX_BYTES // 2**30} GiB that a file holds")
