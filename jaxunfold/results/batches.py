"""Results with a leading axis: how one row is taken out, and how what is written for one result serves them all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import numpy as np

from jaxunfold._core import ArrayLike, xp

if TYPE_CHECKING:
    from jaxunfold.results.estimate import Estimate

Tree = TypeVar("Tree")
Method = TypeVar("Method", bound=Callable[..., object])

# Unless `vmap` made a batch, its rows share these fields of the result, of its record and of its step.
SHARED = {"bins", "labels", "model", "parent", "record", "step", "source", "reco_bins", "modes", "matrix", "shift"}
# They share these vectors too, unless one has the leading axis.
VECTORS = {"unmeasured", "at_zero", "efficiency", "simulated", "area_variance", "total_weights"}


def rows_of(tree: Tree, key: ArrayLike) -> Tree:
    """Some rows of each array."""
    return jax.tree.map(lambda leaf: leaf[key] if getattr(leaf, "ndim", 0) else leaf, tree)


def own_rows(fields: dict[str, Any], key: ArrayLike) -> dict[str, Any]:
    """Some rows of those fields that the rows of a batch do not share."""
    own = (name for name in fields.keys() - SHARED if name not in VECTORS or np.ndim(fields[name]) > 1)
    return {name: rows_of(fields[name], key) for name in own}


def stacked(rows: Sequence[Any]) -> Any:
    """The arrays of all rows along a new first axis. A dict keeps its order."""
    if isinstance(rows[0], dict):
        return {name: stacked([row[name] for row in rows]) for name in rows[0]}
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *rows)


def by_row(method: Method, unless_alike: bool = False) -> Method:
    """Makes a method of one result serve a batch: each row answers for itself, and the answers are stacked."""

    @functools.wraps(method)
    def each(self: Estimate, *arguments: object, **options: object) -> object:
        if self.values.ndim == 1 or (unless_alike and self._rows_are_alike):
            return method(self, *arguments, **options)
        found = (getattr(row, method.__name__) for row in self)
        return self._gathered([own(*arguments, **options) if callable(own) else own for own in found])

    return cast(Method, each)


def at_once(method: Method) -> Method:
    """`by_row`, for a method whose arrays may have the leading axis as long as the rows share their bins and steps."""
    return by_row(method, unless_alike=True)
