"""From objects to a document."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxunfold._core import Array, InputError, Pytree, is_traced
from jaxunfold.io.storage.documents import PLAIN_TYPES, Node
from jaxunfold.io.storage.kinds import BY_CLASS, Kind, field_names, is_ours
from jaxunfold.io.storage.missing import Answers, Missing
from jaxunfold.io.storage.reader import Reader
from jaxunfold.model import Model
from jaxunfold.results import Fit


def checked_document(obj: object, check_bytes: Callable[[int], None]) -> Node:
    """The document of `obj`. It has been read back, so that no file is written which cannot be loaded."""
    if field_names(type(obj)) is None and not isinstance(obj, dict | list | tuple):
        raise InputError(f"save(obj, path) takes one of jaxunfold's objects, not {type(obj).__name__}")
    writer = _Writer()
    document = writer.describe(obj, type(obj).__name__)
    reader = Reader(writer.own, check_bytes)
    try:
        reader.build(document)
    except InputError as error:
        raise InputError(f"cannot save this {type(obj).__name__}, since it could not be loaded: {error}") from None
    for model, node in writer.models:
        if len({jax.tree.structure(each.spectrum) for each in (model, reader.build(node))}) > 1:
            raise InputError("cannot save a model whose spectrum was made of traced numbers: build it outside jit")
    return document


class _Writer:
    def __init__(self) -> None:
        self.own: dict[str, object] = {}
        self.own_uses = 0
        self.models: list[tuple[Model, Node]] = []

    def describe(self, obj: object, place: str) -> Node:
        """`place` names the object in errors."""
        if obj is None or type(obj) in (bool, int, float):
            return obj
        if isinstance(obj, str):
            return str(obj)
        if isinstance(obj, Array | np.generic):
            if is_traced(obj):
                raise InputError("cannot save inside jit, vmap or grad: return the object, then save it")
            if obj.dtype.kind not in PLAIN_TYPES:
                raise InputError(f"cannot save {place}: it holds {obj.dtype}, not numbers")
            return obj
        if type(obj) in BY_CLASS:
            return self._of_kind(obj, BY_CLASS[type(obj)], place)
        if isinstance(obj, Missing):
            if obj.stored_kind != "own":
                return {"kind": obj.stored_kind, **self._each(obj.stored_fields, place)}
            return self._own(obj.needed_name, self.describe(obj.stored_base, place), obj.stored_fields, place)
        if (fields := field_names(type(obj))) is not None and not (isinstance(obj, Pytree) and is_ours(type(obj))):
            return self._own_instance(obj, fields, place)
        if isinstance(obj, dict):
            keys = self.describe(tuple(obj), place)
            return {"kind": "mapping", "keys": keys, "values": self.describe(tuple(obj.values()), place)}
        if isinstance(obj, tuple | list):
            items = [self.describe(item, f"{place}[{number}]") for number, item in enumerate(obj)]
            return items if isinstance(obj, tuple) else {"kind": "list", "items": items}
        if callable(obj) and not isinstance(obj, Pytree):
            return self._own(self._name(obj), None, {}, place)
        raise InputError(f"cannot save {place}: it is a {type(obj).__name__}, which the format does not hold")

    def _each(self, values: Mapping[str, object], place: str) -> dict[str, Node]:
        return {name: self.describe(value, f"{place}.{name}") for name, value in values.items()}

    def _of_kind(self, obj: object, kind: Kind, place: str) -> Node:
        own_uses = self.own_uses
        node = {"kind": kind.name, **self._each(kind.entries_of(obj), place)}
        if isinstance(obj, Fit) and self.own_uses > own_uses:
            node["answers"] = self.describe(Answers.of(obj), place)
        if type(obj) is Model:
            self.models.append((obj, node))
        return node

    def _own_instance(self, obj: object, fields: list[str], place: str) -> Node:
        kind = next((BY_CLASS[cls] for cls in type(obj).__mro__ if cls in BY_CLASS), None)
        inherited = [] if kind is None else field_names(kind.cls) or []
        base = None if kind is None else self._of_kind(obj, kind, place)
        values = {name: getattr(obj, name) for name in fields if name not in inherited}
        return self._own(self._name(type(obj)), base, values, place)

    def _own(self, name: str, base: Node, fields: Mapping[str, object], place: str) -> Node:
        self.own_uses += 1
        return {"kind": "own", "name": name, "base": base, "fields": self._each(fields, place)}

    def _name(self, code: object) -> str:
        """Its own, with a number from the second of that name on, as several lambdas need."""
        plain = getattr(code, "__name__", type(code).__name__)
        name = plain
        number = 1
        while self.own.setdefault(name, code) is not code:
            number += 1
            name = f"{plain} {number}"
        return name
