"""A document is a file's description with the arrays in their places. Only on disk are the two apart."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jaxunfold._core import Array

# JSON values and arrays, nested in any way that a file may have them.
Node: TypeAlias = Any
# Only an array of these types needs no pickle, and means the same on every machine.
PLAIN_TYPES = "biufcU"


def split(document: Node) -> tuple[Node, dict[str, np.ndarray]]:
    """Strict JSON, and each array once, under the first place that holds it, such as "model.response.matrix"."""
    keys: dict[int, str] = {}
    arrays = {}

    def described(node: Node, place: tuple[str, ...]) -> Node:
        if isinstance(node, Array | np.generic):
            key = keys.setdefault(id(node), ".".join(place))
            arrays[key] = np.asarray(node)
            return {"scalar" if isinstance(node, np.generic) else "array": key}
        if isinstance(node, dict):
            return {name: described(value, (*place, name)) for name, value in node.items()}
        if isinstance(node, list):
            return [described(item, (*place, str(number))) for number, item in enumerate(node)]
        return {"float": str(node)} if isinstance(node, float) and not math.isfinite(node) else node

    return described(document, ()), arrays


def joined(description: Node, array: Callable[[str], np.ndarray]) -> Node:
    """The opposite of `split`, for a function that reads an `array` by its key."""
    match description:
        case {"array": str(key)} if len(description) == 1:
            return array(key)
        case {"scalar": str(key)} if len(description) == 1:
            return array(key)[()]
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case dict():
            return {name: joined(value, array) for name, value in description.items()}
        case list():
            return [joined(item, array) for item in description]
    return description


def mapping(items: dict[Any, Node]) -> Node:
    """The node of a dict, whose order counts and whose keys need not be text."""
    return {"kind": "mapping", "keys": list(items), "values": list(items.values())}
