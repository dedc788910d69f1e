"""Small problems share compiled programs: their axes are padded to a few sizes, and the results are cropped.

The annotations of each class say which axes its arrays have. Padding appends zeros, and a class for which zeros
are not neutral mends them in a method `padded`.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxunfold._core.arrays import replace
from jaxunfold._core.pytree import Pytree

Tree = TypeVar("Tree")
# By name, how many entries each axis gains or loses at its end.
Extra = Mapping[str, int]

# The steps are so short that a call takes at most half as long again. Past the last, running outweighs compiling.
SIZES = (48, 72, 96, 120, 160)
# The other axes get one of these shares of the leading one, so that they change size only when it does.
SHARES = (1 / 4, 1 / 2, 1, 2, 4)


class _Rigid(Exception):
    """Padding would be unsafe or of no use: for a user's class, one that `is_rigid`, or arrays under a trace."""


def room_for(leading: int, **sizes: int) -> dict[str, int]:
    """What each axis of these `sizes` gains in a problem whose cost is set by `leading`; nothing in a large one."""
    for whole in SIZES:
        if leading <= whole:
            return {
                name: next((int(s * whole) - size for s in SHARES if size <= s * (whole if s >= 1 else leading)), 0)
                for name, size in sizes.items()
            }
    return {}


def call_padded(function: Callable[..., Tree], extra: Extra, *arguments: object) -> Tree:
    """`function(*arguments)`, by way of padded arguments where they allow it."""
    try:
        padded = resized(arguments, extra) if extra else arguments
    except _Rigid:
        padded, extra = arguments, {}
    found = function(*padded)
    return resized(found, {name: -count for name, count in extra.items()}) if extra else found


@functools.cache
def _axes(kind: type) -> dict[str, list[str]]:
    """Of each field that has a shape in its annotation."""
    if not kind.__module__.startswith("jaxunfold.") or hasattr(kind, "is_rigid"):
        raise _Rigid
    hints = ChainMap(*map(inspect.get_annotations, kind.__mro__))
    shapes = {name: re.search("'(.+?)'", getattr(hint, "__forward_arg__", str(hint))) for name, hint in hints.items()}
    return {name: shape[1].split() for name, shape in shapes.items() if shape}


def resized(node: Any, extra: Extra, axes: Sequence[str] = ()) -> Any:
    """A tree of any type, with zeros appended to its axes or their ends cut off. `axes` names an array's last ones."""
    if isinstance(node, Pytree) or hasattr(node, "_fields"):
        # A class that serves for several axes is told by its owner which one it has.
        own = {**extra, **dict.fromkeys(("row", "*bin"), extra[axes[0]])} if axes else extra
        shapes, is_module = _axes(node.__class__), isinstance(node, Pytree)
        items = (vars(node) if is_module else node._asdict()).items()
        fields = {name: resized(each, own, shapes.get(name, ())) for name, each in items if each is not None}
        node = (replace if is_module else type(node)._replace)(node, **fields)
        return node.padded(extra) if hasattr(node, "padded") else node
    if type(node) is dict:
        return {key: resized(each, extra, axes) for key, each in node.items()}
    if type(node) is tuple:
        return tuple(resized(each, extra, axes) for each in node)
    if not axes or not getattr(node, "ndim", 0):
        return node
    shape = [size + extra.get(name, 0) for size, name in zip(node.shape, ("", "", *axes)[-node.ndim :], strict=True)]
    if all(map(operator.le, shape, node.shape)):
        return node[tuple(map(slice, shape))]
    if type(node) is not np.ndarray:
        raise _Rigid
    grown = np.zeros(shape, node.dtype)
    grown[tuple(map(slice, node.shape))] = node
    return grown
