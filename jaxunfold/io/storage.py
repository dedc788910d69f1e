"""jaxunfold's own file format: an `.npz` of plain arrays and a JSON description of how they nest.

Loading builds only jaxunfold's own classes, without calling their constructors, and never unpickles.
"""

import dataclasses
import functools
import importlib
import json
import pkgutil
import types
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxunfold._core.arrays import is_traced
from jaxunfold.errors import InputError
from jaxunfold.io.files import FilePath, reading, replacing
from jaxunfold.io.missing import Missing, original_class, record, with_answers
from jaxunfold.results.estimate import Estimate

VERSION = 1
MAX_BYTES = 32 * 2**30

_VERSION_KEY, _DESCRIPTION_KEY = "jaxunfold_version", "jaxunfold_description"
_NOT_STORED = ("jaxunfold.io", "jaxunfold.plot", "jaxunfold.cli", "jaxunfold.__main__")


def save(obj: Any, path: FilePath) -> None:
    """Write a response, binning, model, scan or result (or a list or dict of them) to exactly `path`.

    The file replaces an earlier one only once it is complete.
    """
    if not (_has_fields(type(obj)) or isinstance(obj, dict | list | tuple)):
        raise InputError(f"save(obj, path) takes one of jaxunfold's objects, not {type(obj).__name__}")
    if is_traced(obj):
        raise InputError("cannot save inside jit, vmap or grad: return the object, then save it")
    describer = _Describer()
    description = np.bytes_(json.dumps(describer.describe(obj, "")))
    arrays = {
        _VERSION_KEY: np.int64(VERSION),
        _DESCRIPTION_KEY: description,
        **dict(describer.arrays.values()),
    }
    _check_bytes(sum(array.nbytes for array in arrays.values()))
    with replacing(path) as draft, zipfile.ZipFile(draft, "x") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)


def load(path: FilePath, own: dict[str, Any] | None = None) -> Any:
    """Read what `save` wrote. `own` gives back, by name, your own functions and classes that it used."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated, or is not a file that jaxunfold saved")
    with reading(path, "a jaxunfold file (it is damaged)"), zipfile.ZipFile(path) as archive:
        if not is_saved(path):
            raise InputError("jaxunfold did not save this file; io.read_matrix and io.read_vector read arrays")
        _check_bytes(sum(member.file_size for member in archive.infolist()))
        builder = _Builder(archive, own or {})
        if (version := int(builder.array(_VERSION_KEY))) > VERSION:
            raise InputError(
                f"a newer jaxunfold wrote it, in format version {version}, "
                f"and this one reads up to version {VERSION}: update jaxunfold"
            )
        return builder.build(json.loads(builder.array(_DESCRIPTION_KEY).item()))


def is_saved(path: FilePath) -> bool:
    """Whether `save` wrote this file."""
    if not zipfile.is_zipfile(path):
        return False
    with reading(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        return f"{_VERSION_KEY}.npy" in archive.namelist()


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{size / 2**30:.0f} GiB is more than the {MAX_BYTES // 2**30} GiB that a file holds")


def _has_fields(cls: Any) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "_field_defaults"))


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else list(cls._fields)


def _is_ours(thing: Any) -> bool:
    """Our classes, and the functions of the model, which only compute: a file can name nothing else."""
    module = getattr(thing, "__module__", None) or ""
    if isinstance(thing, types.FunctionType):
        return module.startswith("jaxunfold.model.") and thing.__qualname__.isidentifier()
    return _has_fields(thing) and module.startswith("jaxunfold.") and not module.startswith(_NOT_STORED)


def _modules(package: str) -> Iterable[Any]:
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        if not found.name.startswith(_NOT_STORED):
            yield from _modules(found.name) if found.ispkg else [importlib.import_module(found.name)]


def catalogue() -> Iterator[Any]:
    """Everything that a file may name. Files hold bare names, so that code can move between modules."""
    return (thing for module in _modules("jaxunfold") for thing in list(vars(module).values()) if _is_ours(thing))


@functools.cache
def _named(name: str) -> Any:
    for thing in catalogue():
        if thing.__name__ == name:
            return thing
    raise InputError(f"this jaxunfold has no {name!r}; if a newer one wrote the file, update jaxunfold")


class _Describer:
    """Turns objects into JSON, and collects each array once, under a key like "model.response.matrix"."""

    def __init__(self) -> None:
        self.arrays: dict[int, tuple[str, Any]] = {}
        self.functions: dict[str, dict[int, int]] = {}
        self.own_code = 0

    def describe(self, obj: Any, key: str) -> Any:
        if obj is None or type(obj) in (bool, int, float) or isinstance(obj, str):
            return obj
        if isinstance(obj, np.ndarray | np.generic | jax.Array):
            if obj.dtype.kind not in "biufcU":
                raise InputError(f"cannot save {key}: it holds {obj.dtype}, not numbers")
            kind = "scalar" if isinstance(obj, np.generic) else "array"
            return {kind: self.arrays.setdefault(id(obj), (key, obj))[0]}
        if isinstance(obj, Missing):
            return self._own(obj.name_in_file, obj.stored_fields.items(), key)
        if _has_fields(type(obj)):
            return self._instance(obj, key)
        if isinstance(obj, dict):
            return {"dict": self._items(obj.values(), key), "keys": self._items(obj, f"{key}.keys")}
        if isinstance(obj, tuple | list):
            return {"tuple" if isinstance(obj, tuple) else "list": self._items(obj, key)}
        if not callable(obj):
            raise InputError(f"cannot save {key}: it is a {type(obj).__name__}, which the format does not hold")
        name = getattr(obj, "__name__", type(obj).__name__)
        if _is_ours(obj):
            return {"function": name}
        namesakes = self.functions.setdefault(name, {})  # such as several lambdas
        number = namesakes.setdefault(id(obj), len(namesakes) + 1)
        return self._own(name if number == 1 else f"{name} {number}", (), key)

    def _items(self, items: Iterable[Any], key: str) -> list[Any]:
        return list(self._fields(enumerate(items), key).values())

    def _fields(self, fields: Iterable[tuple[Any, Any]], key: str) -> dict[Any, Any]:
        return {name: self.describe(value, f"{key}.{name}".lstrip(".")) for name, value in fields}

    def _own(self, name: str, fields: Iterable[tuple[str, Any]], key: str) -> Any:
        self.own_code += 1
        return {"own": name, "fields": self._fields(fields, key)}

    def _instance(self, obj: Any, key: str) -> Any:
        cls, own_code = original_class(obj), self.own_code
        fields = [(name, getattr(obj, name)) for name in field_names(cls)]
        if not _is_ours(cls):
            return self._own(cls.__name__, fields, key)
        node = {"class": cls.__name__, "fields": self._fields(fields, key)}
        if isinstance(obj, Estimate) and self.own_code > own_code:
            return {"result": node, "answers": self.describe(record(obj), f"{key}.recorded")}
        return node


class _Builder:
    def __init__(self, archive: zipfile.ZipFile, own: dict[str, Any]) -> None:
        self.archive, self.own, self.missed = archive, own, 0
        self.array = functools.cache(self._read_array)

    def _read_array(self, key: str) -> np.ndarray:
        with self.archive.open(f"{key}.npy") as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def build(self, node: Any) -> Any:
        match node:
            case {"array": key}:
                return self.array(key)
            case {"scalar": key}:
                return self.array(key)[()]
            case {"list": items}:
                return list(map(self.build, items))
            case {"tuple": items}:
                return tuple(map(self.build, items))
            case {"result": fields, "answers": answers}:
                missed = self.missed
                result = self.build(fields)
                return with_answers(result, self.build(answers)) if self.missed > missed else result
            case {"dict": items, "keys": keys}:
                return dict(zip(map(self.build, keys), map(self.build, items), strict=True))
            case {"function": name}:
                return _named(name)
            case {"class": name, "fields": fields}:
                return self._instance(_named(name), fields)
            case {"own": name, "fields": fields} if name in self.own:
                given = self.own[name]
                return self._instance(given, fields) if _has_fields(given) else given
            case {"own": name, "fields": fields}:
                self.missed += 1
                return Missing(name, {field: self.build(value) for field, value in fields.items()})
            case dict() | list():
                raise InputError("its description is damaged")
        return node

    def _instance(self, cls: Any, fields: dict[str, Any]) -> Any:
        if set(fields) != set(field_names(cls)):
            differing = sorted(set(fields) ^ set(field_names(cls)))
            raise InputError(f"its {cls.__name__} differs from this version's in the fields {differing}")
        values = {name: self.build(fields[name]) for name in field_names(cls)}
        if issubclass(cls, tuple):
            return tuple.__new__(cls, values.values())
        instance = object.__new__(cls)
        for name, value in values.items():
            object.__setattr__(instance, name, value)
        return instance
