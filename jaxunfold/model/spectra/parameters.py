"""The named parameters of a shape, which may be bounded or frozen."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Int, Pytree, as_floats, is_traced, text_labels, xp

InitialLike: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
BoundsLike: TypeAlias = Mapping[str, Sequence[float | None]]


class Parameters(Pytree):
    """Those that are `frozen` keep their `initial` values. The solver is compiled for the `bounds`."""

    initial: Float[Array, " shape"]
    names: tuple[str, ...] = eqx.field(static=True)
    bounds: tuple[tuple[float, float], ...] = eqx.field(static=True)
    frozen: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls, names: tuple[str, ...] | None, initial: InitialLike, bounds: BoundsLike, frozen: str | Iterable[str]
    ) -> Parameters:
        """From a user's arguments. Without `names` they are the keys of `initial`, or else p0, p1, ..."""
        if (labels := text_labels(initial)) is not None:
            initial = dict(zip(labels, as_floats("initial", initial, (None,), per_bin=False), strict=True))
        if isinstance(initial, Mapping):
            names = names or tuple(map(str, initial))
            if set(initial) != set(names) or not names:
                raise InputError(f"initial has values for {tuple(initial)}, but the shape's parameters are {names}")
            numbers = [as_floats(f"initial[{name!r}]", initial[name], ()) for name in names]
            values = xp.stack(numbers)
        else:
            values = as_floats("initial", initial).ravel()
            names = names or tuple(f"p{k}" for k in range(len(values)))
        if len(values) != len(names):
            raise InputError(f"the shape has the parameters {names}, but there are {len(values)} values in initial")
        if not isinstance(bounds, Mapping):
            raise InputError(f"bounds must be a dict of (low, high) for some of {names}")
        held = [frozen] if isinstance(frozen, str) else list(frozen)
        if isinstance(frozen, Mapping):
            raise InputError("frozen takes only names: give their values in initial")
        for argument, given in (("bounds", bounds), ("frozen", held)):
            for name in set(given) - set(names):
                raise InputError(f"{argument} names {name!r}, but the shape's parameters are {names}")
        ends = tuple(
            _ends(name, bounds.get(name, (None, None)), value) for name, value in zip(names, values, strict=True)
        )
        return cls(values, names, ends, tuple(name in held for name in names))

    @property
    def free(self) -> Int[np.ndarray, " free"]:
        """The places of those that are fitted."""
        return np.flatnonzero(np.logical_not(self.frozen))

    def is_unconstrained(self, place: int) -> bool:
        return not self.frozen[place] and bool(np.isinf(self.bounds[place]).all())

    def filled(self, fitted: Float[Array, " free"]) -> Float[Array, " shape"]:
        """All parameters, with these values for those that are fitted."""
        return jnp.asarray(self.initial).at[self.free].set(fitted) if any(self.frozen) else fitted


def _ends(name: str, pair: Sequence[float | None], initial: Float[Array, ""]) -> tuple[float, float]:
    if not np.iterable(pair) or len(pair) != 2:
        raise InputError(f"bounds[{name!r}] must be (low, high), with None for an open end")
    ends = [side * np.inf if end is None else end for side, end in zip((-1, 1), pair, strict=True)]
    low, high = as_floats(f"bounds[{name!r}]", ends, (2,), infinite=True).tolist()
    if not low < high:
        raise InputError(f"bounds[{name!r}] must have low < high; to fix a parameter, name it in frozen")
    if not is_traced(initial) and not low <= initial <= high:
        raise InputError(f"initial {name} is {initial:g}, outside its bounds of {low:g} and {high:g}")
    return low, high
