"""Checked conversion of inputs.

Concrete inputs stay in NumPy, since every eager JAX operation costs a compilation.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxunfold._core.indexes import in_bin_order
from jaxunfold._core.units import in_unit, type_name
from jaxunfold.errors import InputError

# Concrete numbers are NumPy's, and traced ones JAX's.
Array: TypeAlias = jax.Array | np.ndarray
ArrayLike: TypeAlias = npt.ArrayLike
Scalar: TypeAlias = Array | float
Module = TypeVar("Module")
Value = TypeVar("Value")

# The one guard against zero, for numbers of events and probabilities: far below any that matters, yet x / TINY and
# three of its derivatives are finite.
TINY = 1e-70

_LONG_LIST = 10_000
_CONCRETE = {np.ndarray, np.float64, np.bool_, float, int, bool}


def is_traced(*trees: object) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    if _CONCRETE.issuperset(map(type, trees)):
        return False
    kinds = set(map(type, jax.tree.leaves(trees))) - _CONCRETE
    return bool(kinds) and any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def constant(array: Array) -> Array:
    """Without a derivative, and still NumPy's if it was."""
    return jax.lax.stop_gradient(array) if is_traced(array) else array


class _Dispatch:
    """`xp.where(...)` is NumPy's function for concrete arguments, and JAX's if any is traced."""

    def __init__(self, concrete: ModuleType, traced: ModuleType):
        self._modules = concrete, traced

    def __getattr__(self, name: str) -> Any:
        concrete, traced = (getattr(module, name) for module in self._modules)

        def function(*arguments: object, **keywords: object) -> object:
            return (traced if is_traced(*arguments, *keywords.values()) else concrete)(*arguments, **keywords)

        vars(self)[name] = _Dispatch(concrete, traced) if isinstance(concrete, ModuleType) else function
        return vars(self)[name]


# Code that runs both inside and outside a trace uses this, and need not ask what kind of array it has.
xp = _Dispatch(np, jnp)


def ratio(above: Scalar, below: Scalar) -> Array:
    """`above / below`, and 0 where `below` is 0, with finite gradients. It holds in any unit, as `TINY` does not."""
    return xp.where(below == 0, 0.0, above / xp.where(below == 0, 1.0, below))


def require_x64() -> None:
    if jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise InputError("jaxunfold needs JAX's 64-bit mode: jax.config.update('jax_enable_x64', True)")


def name_bins(mask: Array, most: int = 6) -> str:
    """'bin 3' or 'bins 3, 4 and 2 more', for the true entries of a mask."""
    places = [str(p[0]) if len(p) == 1 else str(tuple(p)) for p in np.argwhere(mask)[:most].tolist()]
    more = np.count_nonzero(mask) - len(places)
    return f"bin{'s' * (len(places) > 1)} {', '.join(places)}" + (f" and {more} more" if more else "")


def as_floats(
    name: str,
    value: object,
    shape: tuple[int | None, ...] | None = None,
    *,
    nonnegative: bool = False,
    positive: bool = False,
    infinite: bool = False,
    unit: str | None = None,
    per_bin: bool = True,
) -> Array:
    """A finite float64 copy of `value`, or an `InputError` that names the argument and the bin.

    Of a traced value only the shape can be checked.

    Args:
        shape: the one to insist on; `None` in it allows any length.
        infinite: allow infinities.
        unit: what to convert a quantity or a span of time to; plain numbers are taken as they are. Without it,
            a value that has a unit is refused.
        per_bin: put a pandas object into the order of its index. Turn it off for events and points, whose rows
            keep their order.
    """
    if type(value) is np.ndarray and value.dtype.kind in "fiu":
        array: Array = value.astype(np.float64, copy=False)
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{name} is masked in {name_bins(np.ma.getmaskarray(value))}: fill or drop these")
    else:
        array = as_numbers(name, in_bin_order(name, value) if per_bin else value, unit)
    if shape is not None and (
        array.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, array.shape, strict=True))
    ):
        wanted = f"have shape {shape}".replace("None", "any") if shape else "be a single number"
        raise InputError(f"{name} must {wanted}, but has shape {array.shape}")
    if is_traced(array):
        return array
    _refuse(name, array, np.isnan(array) if infinite else ~np.isfinite(array), "a number" if infinite else "finite")
    if positive:
        _refuse(name, array, array <= 0, "positive")
    if nonnegative:
        _refuse(name, array, array < 0, "zero or more")
    return np.array(array)


def as_numbers(name: str, value: object, unit: str | None = None) -> Array:
    """`value` in `unit` as float64, unchecked and copied only where it must be. What is masked becomes NaN."""
    numbers = in_unit(name, value, unit)
    # Looking for tracers in a long list would take longer than converting it.
    sample = numbers[:1] if isinstance(numbers, list) and len(numbers) > _LONG_LIST else numbers
    try:
        return (jnp if is_traced(sample) else np).asarray(numbers, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers, but is a {type_name(value)}: {error}") from None


def unlabelled(name: str, tree: Value) -> Value:
    """For what goes to JAX unchecked, which would strip a quantity: `as_floats` of the leaves with a unit or axes."""

    def plain(leaf: object) -> object:
        is_labelled = any(hasattr(leaf, label) for label in ("unit", "units", "axes"))
        return as_floats(name, leaf, infinite=True) if is_labelled else leaf

    return jax.tree.map(plain, tree)


def _refuse(name: str, array: Array, bad: Array, wanted: str) -> None:
    if np.count_nonzero(bad):
        place = f" in {name_bins(bad)}" if array.ndim else ""
        raise InputError(f"{name} must be {wanted}, but is {array[bad][0]:g}{place}")


def replace(module: Module, **changes: object) -> Module:
    """A copy of a frozen module with some fields changed. It skips the constructor and its checks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy


def assembled(cls: type[Module], **fields: object) -> Module:
    """A frozen module from all its fields. It skips the constructor, which takes as long as a small fit's step."""
    module = object.__new__(cls)
    vars(module).update(fields)
    return module


def to_host(tree: Value) -> Value:
    """`tree` with NumPy leaves, unless it is traced."""
    return tree if is_traced(tree) else jax.tree.map(np.array, tree)


def memoized(method: Callable[[Module], Value]) -> Any:
    """A property of a frozen module that is computed once, unless it is traced. Python has no type for one.

    Its `fset` gives it a value that is known already.
    """
    known: dict[int, Value] = {}

    def setter(self: Module, value: Value) -> None:
        known[id(self)] = value
        weakref.finalize(self, known.pop, id(self), None)

    @functools.wraps(method)
    def getter(self: Module) -> Value:
        if id(self) in known:
            return known[id(self)]
        value = method(self)
        if not is_traced(value, self):
            setter(self, value)
        return value

    return property(getter, setter)
