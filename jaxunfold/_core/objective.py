"""All that the solver knows of what it minimises."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxunfold._core.arrays import Array
from jaxunfold._core.linalg import add_diagonal, diagonal
from jaxunfold._core.pytree import Pytree


class Inequalities(NamedTuple):
    """The parameters x must keep `matrix @ x + offset` positive."""

    matrix: Float[Array, "inequality parameter"]
    offset: Float[Array, " inequality"]

    def clearance(self, x: Float[Array, " parameter"]) -> Float[Array, " inequality"]:
        return self.matrix @ x + self.offset


class Domain(NamedTuple):
    """Where the parameters may go. No step is longer than `longest_step`; `logarithms` marks those of bins."""

    lower: Float[np.ndarray, " parameter"]
    upper: Float[np.ndarray, " parameter"]
    longest_step: Float[np.ndarray, " parameter"]
    logarithms: Bool[np.ndarray, " parameter"]
    inequalities: Inequalities | None = None

    @classmethod
    def between(cls, lower: float, upper: float, size: int, longest_step: float = np.inf) -> Domain:
        """The same for all parameters, none of which is a logarithm."""
        return cls(np.full(size, lower), np.full(size, upper), np.full(size, longest_step), np.zeros(size, bool))

    def at_bound(self, x: Float[Array, " parameter"]) -> Bool[Array, " parameter"]:
        return (x <= self.lower) | (x >= self.upper)

    @property
    def is_unbounded(self) -> bool:
        return self.inequalities is None and bool(np.isinf(self.lower).all() and np.isinf(self.upper).all())


class Operator(NamedTuple):
    """A Hessian that is too large to form: its product with a vector, and roughly its diagonal."""

    product: Callable[[Array], Array]
    diagonal: Float[Array, " parameter"]


class Expansion(NamedTuple):
    """An objective to second order."""

    value: Float[Array, ""]
    gradient: Float[Array, " parameter"]
    hessian: Float[Array, "parameter parameter"] | Operator


class Memory(NamedTuple):
    """A costly `part` of a Hessian, the `weights` that it was made with, and by what share it may be off now."""

    part: Float[Array, "own own"]
    weights: Float[Array, " weight"]
    drift: Float[Array, ""]


class Objective(Pytree):
    """A function to minimise. Its arrays are leaves, so the minimum can be differentiated by them."""

    @property
    @abc.abstractmethod
    def domain(self) -> Domain:
        """Where the parameters may go."""

    @abc.abstractmethod
    def expand(self, x: Float[Array, " parameter"], exact: Bool[Array, ...] | bool) -> Expansion:
        """Value, gradient and Hessian. Where not `exact`, the Hessian may be a more convex stand-in."""

    def empty_memory(self) -> Memory | None:
        """What `expand_recalling` starts with, or None if nothing is worth keeping from one point to the next."""
        return None

    @property
    def has_valleys(self) -> bool:
        """Whether a search gains by rising at times. Without curved valleys it could only get lost."""
        return True

    def expand_recalling(
        self, x: Float[Array, " parameter"], exact: Bool[Array, ...], memory: Memory | None, wanted: Bool[Array, ""]
    ) -> tuple[Expansion, Memory | None]:
        """`expand`, with a part of the Hessian from `memory` while that is near enough, or the result not `wanted`."""
        return self.expand(x, exact), memory

    def gradient(self, x: Float[Array, " parameter"]) -> Float[Array, " parameter"]:
        return self.expand(x, True).gradient


def hessian_diagonal(hessian: Array | Operator) -> Float[Array, " parameter"]:
    return hessian.diagonal if isinstance(hessian, Operator) else diagonal(hessian)


def damped(hessian: Array | Operator, extra: Float[Array, " parameter"]) -> Array | Operator:
    """`add_diagonal` for either form of a Hessian."""
    if isinstance(hessian, Operator):
        return Operator(lambda v: hessian.product(v) + extra * v, hessian.diagonal + extra)
    return add_diagonal(hessian, extra)


def formed(hessian: Array | Operator) -> Array:
    """The Hessian of an objective that is known to form it."""
    assert not isinstance(hessian, Operator)
    return hessian
