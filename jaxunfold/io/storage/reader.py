"""From a document to objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxunfold._core import Array, InputError
from jaxunfold.io.storage import builders
from jaxunfold.io.storage.documents import Node
from jaxunfold.io.storage.kinds import BY_NAME, Kind, field_names
from jaxunfold.io.storage.missing import Missing
from jaxunfold.model import Model


class Reader:
    """Builds objects through their constructors, and so checks them.

    Args:
        own: a user's functions and classes, by name.
        check_bytes: refuses a total size. Constructors copy, so an array counts for each object that holds it.
    """

    def __init__(self, own: Mapping[str, object], check_bytes: Callable[[int], None]):
        self.own = own
        self.check_bytes = check_bytes
        self.bytes = 0
        # The name of the code that was lacking, each time that it was.
        self.lacking: list[str] = []
        # Equal nodes become one object, as the response of many fits was. The entries keep their ids in use.
        self.built: dict[Hashable, tuple[object, Mapping[str, object]]] = {}

    def build(self, node: Node) -> Any:
        match node:
            case list():
                return tuple(map(self.build, node))
            case {"kind": "list", "items": list(items)}:
                return list(map(self.build, items))
            case {"kind": "mapping", "keys": list(keys), "values": list(values)}:
                return dict(zip(map(self.build, keys), map(self.build, values), strict=True))
            case {"kind": "own", "name": str(name), "base": base, "fields": dict(fields)}:
                return self._own(name, self.build(base), {field: self.build(each) for field, each in fields.items()})
            case {"kind": str(name)}:
                if name not in BY_NAME:
                    raise InputError(f"this jaxunfold has no {name!r}; if a newer one wrote the file, update jaxunfold")
                return self._stack(node) if _stack_size(node) else self._of_kind(BY_NAME[name], node)
            case dict():
                raise InputError("its description is damaged")
        return node

    def _of_kind(self, kind: Kind, node: Node) -> object:
        nodes = {name: each for name, each in node.items() if name != "kind"}
        if unknown := sorted(nodes.keys() - kind.paths.keys()):
            raise InputError(f"its {kind.name} differs from this version's in the fields {unknown}")
        lacked = len(self.lacking)
        entries = {name: self.build(each) for name, each in nodes.items()}
        key = (kind.name, _identity(entries))
        if key not in self.built:
            self.bytes += sum(value.nbytes for value in _arrays(tuple(entries.values())))
            self.check_bytes(self.bytes)
            self.built[key] = _made(kind, entries, self.lacking[lacked:]), entries
        return self.built[key][0]

    def _stack(self, node: Node) -> object:
        """What `vmap` returned, whose arrays all have one more axis: built layer by layer."""
        layers = [
            self.build(jax.tree.map(lambda leaf, k=k: leaf[k] if isinstance(leaf, Array) else leaf, node))
            for k in range(_stack_size(node))
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves) if not isinstance(leaves[0], str) else leaves[0], *layers)

    def _own(self, name: str, base: object, fields: dict[str, object]) -> object:
        values = fields if base is None else vars(base) | fields
        code = self.own.get(name)
        if code is None or isinstance(base, Missing):
            self.lacking.append(name)
            return Missing(name, fields, stored_base=base)
        if (names := field_names(code)) is None:
            return code
        if set(names) != set(values):
            raise InputError(f"its {name} differs from yours in the fields {sorted(set(names) ^ set(values))}")
        assert isinstance(code, type)
        if issubclass(code, tuple):
            return tuple.__new__(code, [values[field] for field in names])
        instance: object = object.__new__(code)
        for field, value in values.items():
            object.__setattr__(instance, field, value)
        return instance


def _made(kind: Kind, entries: dict[str, object], lacking: list[str]) -> object:
    arguments = kind.arguments(entries)
    if lacking and issubclass(kind.cls, Model):
        return builders.incomplete_model(lacking[0], arguments)
    try:
        return (kind.make or kind.cls)(**arguments)
    except InputError:
        if not lacking:
            raise
        return Missing(lacking[0], entries, kind.name)


def _stack_size(node: Node) -> int:
    """The length of the axis that `vmap` has added to the arrays of a node, or 0."""
    kind = BY_NAME.get(node["kind"])
    if kind is None or kind.rank is None:
        return 0
    first = node.get(next(iter(kind.paths)))
    first = first[0] if isinstance(first, list) else first
    if isinstance(first, dict):
        return _stack_size(first)
    return len(first) if np.ndim(first) > kind.rank else 0


def _identity(value: object) -> Hashable:
    if type(value) is dict:
        return dict, _identity(tuple(value.items()))
    if type(value) is tuple:
        return tuple(map(_identity, value))
    return repr(value) if isinstance(value, str | int | float) else id(value)


def _arrays(value: object) -> Iterator[np.ndarray]:
    if type(value) is tuple:
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, np.ndarray):
        yield value
