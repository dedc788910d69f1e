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
from jaxunfold._core.compiling import is_staging

Tree = TypeVar("Tree")
# By name, how many entries each axis gains or loses at its end.
Extra = Mapping[str, int]

# The steps are short, so that a call takes up to about half as long again.
# Past the last, a call is so long that this would be felt.
SIZES = (16, 32, 48, 72, 96, 112, 136, 160)
# The other axes get one of these shares of the leading one, so that they change size only when it does.
SHARES = (1 / 4, 1 / 2, 3 / 4, 1, 2, 4)


class _Rigid(Exception):
    """Padding would be unsafe: for a class that is not the package's, a tracer too, or one that `is_rigid`."""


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
        # A caller's own program is compiled for its shapes in any case.
        padded = resized(arguments, extra) if extra and not is_staging() else None
    except _Rigid:
        padded = None
    return function(*arguments) if padded is None else resized(function(*padded), {k: -n for k, n in extra.items()})


@functools.cache
def _axes(kind: type) -> dict[str, list[str]] | None:
    """Of each field that has a shape in its annotation; None for a plain value."""
    if issubclass(kind, str | int | float | np.generic | type | None):
        return None
    if not kind.__module__.startswith("jaxunfold.") or hasattr(kind, "is_rigid"):
        raise _Rigid
    hints = ChainMap(*map(inspect.get_annotations, kind.__mro__))
    shapes = {name: re.search("'(.+?)'", getattr(hint, "__forward_arg__", str(hint))) for name, hint in hints.items()}
    return {name: shape[1].split() for name, shape in shapes.items() if shape}


def resized(node: Any, extra: Extra, axes: Sequence[str] = ()) -> Any:
    """A tree of any type, with zeros appended to its axes or their ends cut off. `axes` names an array's last ones."""
    if type(node) is np.ndarray:
        if not (axes and node.ndim):
            return node
        names = ("", "", *axes)[-node.ndim :]
        shape = [size + extra.get(name, 0) for size, name in zip(node.shape, names, strict=True)]
        if all(map(operator.le, shape, node.shape)):
            return node[tuple(map(slice, shape))]
        grown = np.zeros(shape, node.dtype)
        grown[tuple(map(slice, node.shape))] = node
        return grown
    if type(node) is dict:
        return {key: resized(each, extra, axes) for key, each in node.items()}
    if type(node) is tuple:
        return tuple(resized(each, extra, axes) for each in node)
    shapes = _axes(node.__class__)
    if shapes is None:
        return node
    # A class that serves for several axes is told by its owner which one it has.
    own = {**extra, "row": extra[axes[0]], "*bin": extra[axes[0]]} if axes else extra
    is_tuple = isinstance(node, tuple)
    items = (node._asdict() if is_tuple else vars(node)).items()
    fields = {name: resized(each, own, shapes.get(name, ())) for name, each in items if each is not None}
    node = node._replace(**fields) if is_tuple else replace(node, **fields)
    return node.padded(extra) if hasattr(node, "padded") else node
