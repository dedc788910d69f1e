"""Counts per bin that carry their variances."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    Int,
    Pytree,
    add_at,
    as_floats,
    as_numbers,
    is_pandas,
    is_traced,
    ratio,
    replace,
    xp,
)

# These move or add up bins, so they do the same to the variances.
_REARRANGING_METHODS = {"copy", "cumsum", "flatten", "ravel", "reshape", "squeeze", "sum", "take", "transpose"}
_REARRANGING_FUNCTIONS = _REARRANGING_METHODS | {
    *("append", "array_split", "concatenate", "delete", "flip", "hstack", "moveaxis", "roll", "split", "stack"),
    *("swapaxes", "vstack"),
}
# These change a count by its sign, by rounding or at a limit, and leave its variance.
_ADJUSTING = {"absolute", "around", "astype", "ceil", "clip", "floor", "maximum", "minimum", "negative", "positive"}
_ADJUSTING |= {"nan_to_num", "rint", "round"}


class Counts(NDArrayOperatorsMixin, Pytree):
    """Counts per bin with their variances, as `Response.count` returns them.

    They are a pytree, and serve as an array of the counts in NumPy, JAX and matplotlib. Linear operations on
    independent counts a and b carry the variances along:

    | Operation | Variance of the result |
    |---|---|
    | Copying, pickling, slicing, reshaping, concatenating | It is kept. |
    | `a + b`, `a - b`, `a + histogram`, `sum([a, b])`, sums along an axis | The variances are added. |
    | `k * a`, `a / k`, `matrix @ a` | It is multiplied by the squared factors. For a JAX array k, write `a * k`. |
    | `a + array` | The array counts as unweighted events. |
    | `a - array` | The array counts as exact. |
    | Others, such as `np.sqrt(a)`, `a / b`, `a[0]` or a `jax.numpy` function | None: the result is a plain array. |

    The variances of counts, backgrounds, simulated events, simulation sets and a theory enter the errors. A `Gaussian`
    covariance replaces those of the counts, and off counts that have any are refused. A truth, a prior, a reference, a
    varied background and the arguments of a model's pure functions are exact numbers, so only their values are used.

    Wherever counts are asked for, an array or a histogram will do too. A histogram may have finer bins than the
    response, and its flow bins fill open bins. Plain counts that look like misread thousands, such as 7.250, give a
    warning; wrap them in `Counts` if they are right.

    Args:
        counts: the number of events in each bin, or the sum of their weights. A histogram brings its variances along,
            but not its edges or flow bins.
        variance: the sums of squared weights; None for unweighted events, whose variance is their count.
        left_out: the number of events outside every bin, or the sum of their weights.

    Examples:
        >>> signal = ju.Counts([100, 50]) - 0.5 * ju.Counts([40, 20])
        >>> print(signal.counts, signal.variance)
        [80. 40.] [110.  55.]
    """

    counts: Float[Array, "*bin"]
    variance: Float[Array, "*bin"] | None
    left_out: Float[Array, ""]

    # Above a DataFrame's, so that pandas leaves `series + counts` to this class.
    __pandas_priority__: ClassVar[int] = 5000

    def __init__(self, counts: object, variance: ArrayLike | None = None, left_out: ArrayLike = 0.0):
        if has_variances(counts):
            counts, own = _split(counts)
            variance = own if variance is None else variance
        self.counts = as_floats("counts", counts)
        shape = self.counts.shape
        self.variance = None if variance is None else as_floats("variance", variance, shape, nonnegative=True)
        self.left_out = as_floats("left_out", left_out)

    @staticmethod
    def join(parts: Sequence[Counts]) -> Counts:
        """The bins of all parts, one after another."""
        weighted = any(part.variance is not None for part in parts)
        return Counts(
            xp.concatenate([part.counts for part in parts]),
            xp.concatenate([part.variances() for part in parts]) if weighted else None,
            sum(part.left_out for part in parts),
        )

    def values(self) -> Float[Array, "*bin"]:
        """The counts, as other histogram libraries name them."""
        return self.counts

    def variances(self) -> Float[Array, "*bin"]:
        """Gives the variance of each count, also for unweighted events, where `variance` is None.

        Examples:
            >>> print(ju.Counts([4, 9]).variances(), (2 * ju.Counts([4, 9])).variances())
            [4. 9.] [16. 36.]
        """
        return xp.abs(self.counts) if self.variance is None else self.variance

    def cancelled(self) -> Bool[Array, "*bin"]:
        """The bins whose events are cancelled or outweighed, by negative weights or by what was subtracted."""
        return (self.counts <= 0) & (self.variances() > self.counts)

    def mean_weights(self) -> Float[Array, "*bin"]:
        """The weight that events would all have, to give each bin its variance. An empty bin takes that of all."""
        filled = self.counts > 0
        variances = self.variances()
        overall = ratio(variances[filled].sum(), self.counts[filled].sum())
        return np.where(filled & (variances > 0), ratio(variances, self.counts), overall or 1.0)

    def __repr__(self) -> str:
        return f"Counts({self.counts!r}, variance={self.variance!r}, left_out={self.left_out})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.counts, dtype=dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __bool__(self) -> bool:
        return bool(self.counts)

    def __iter__(self) -> Iterator[Counts | Array]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: object) -> Any:
        return self._rearranged(operator.itemgetter(key), (self,), {})

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        given = value if isinstance(value, Counts) else Counts(value)
        counts = np.array(self.counts)
        counts[key] = given.counts
        variance = np.array(self.variances())
        variance[key] = given.variances()
        vars(self).update(vars(self._with(counts, variance)))

    def __getattr__(self, name: str) -> Any:
        """The attributes and methods of an array."""
        if name.startswith("_") or "counts" not in vars(self):
            raise AttributeError(name)
        if name == "T":
            return self.transpose()
        if name not in _REARRANGING_METHODS | _ADJUSTING or not hasattr(self.counts, name):
            # Read-only, since sorting or filling in place would part the counts from their variances.
            return getattr(xp.broadcast_to(self.counts, self.counts.shape), name)

        def method(array: Array, *arguments: object, **options: object) -> Array:
            return getattr(array, name)(*arguments, **options)

        apply = self._adjusted if name in _ADJUSTING else self._rearranged
        return lambda *arguments, **options: apply(method, (self, *arguments), options)

    def __array_function__(
        self, function: Callable[..., Array], types: object, arguments: Sequence[object], options: Mapping[str, object]
    ) -> object:
        if function.__name__ in _REARRANGING_FUNCTIONS:
            return self._rearranged(function, arguments, options)
        if function.__name__ in _ADJUSTING:
            return self._adjusted(function, arguments, options)
        return function(*_plain(arguments), **_plain(options))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: ArrayLike, **options: Any) -> object:
        name = ufunc.__name__
        inputs = tuple(map(_operand, inputs))
        function: Any = getattr(jnp, name, ufunc) if is_traced(inputs) else ufunc
        # `counts += more` makes new counts. An array that is added to is filled, and counts take its place.
        out = options.pop("out", (None,))[0]
        if method != "__call__":
            function = getattr(function, method)
            adds_bins = name == "add" and method in ("reduce", "reduceat", "accumulate")
            result = self._rearranged(function, inputs, options) if adds_bins else function(*_plain(inputs), **options)
        elif name in _ADJUSTING:
            result = self._adjusted(function, inputs, options)
        else:
            result = self._combined(name, function(*_plain(inputs), **options), inputs)
        if isinstance(out, np.ndarray):
            np.copyto(out, _plain(result))
            return result if isinstance(result, Counts) else out
        return result

    def _combined(self, name: str, counts: Array, inputs: Sequence[ArrayLike]) -> Counts | Array:
        """The `counts` that an operation gave, with their variance if it is linear."""
        histograms = [each for each in inputs if isinstance(each, Counts)]
        scales = name in ("multiply", "matmul") or (name == "divide" and inputs[0] is self)
        if name not in ("add", "subtract") and not (scales and len(histograms) == 1):
            return counts
        plain = [as_numbers("what counts are combined with", each) for each in inputs if not isinstance(each, Counts)]
        if scales:
            operation = getattr(xp, name)
            variance = operation(*(self.variances() if each is self else plain[0] ** 2 for each in inputs))
            same_factor = plain[0].ndim == 0
            return self._with(counts, variance, operation(self.left_out, plain[0]) if same_factor else self.left_out)
        left_out = getattr(xp, name)(self.left_out, histograms[1].left_out if len(histograms) == 2 else 0.0)
        variance = sum(each.variances() for each in histograms) + xp.zeros_like(counts)
        if name == "add":
            if all(each.variance is None for each in histograms) and (is_traced(inputs) or (counts >= 0).all()):
                return self._with(counts, None, left_out)
            variance += sum(xp.maximum(each, 0.0) for each in plain)
        return self._with(counts, variance, left_out)

    def _rearranged(
        self, function: Callable[..., Array], arguments: Sequence[object], options: Mapping[str, object]
    ) -> object:
        counts = function(*_plain(arguments), **_plain(options))
        histograms = [leaf for leaf in jax.tree.leaves(arguments, _is_counts) if _is_counts(leaf)]
        left_out = sum(each.left_out for each in histograms)
        if all(each.variance is None for each in histograms):
            return jax.tree.map(lambda part: self._with(part, None, left_out), counts)
        variances = jax.tree.map(lambda x: x.variances() if _is_counts(x) else x, arguments, is_leaf=_is_counts)
        variance = function(*variances, **{**_plain(options), **({"out": None} if "out" in options else {})})
        return jax.tree.map(lambda part, own: self._with(part, own, left_out), counts, variance)

    def _adjusted(
        self, function: Callable[..., Array], arguments: Sequence[object], options: Mapping[str, object]
    ) -> Counts | Array:
        counts = function(*_plain(arguments), **_plain(options))
        if sum(map(_is_counts, arguments)) != 1 or counts.shape != self.counts.shape:
            return counts
        if self.variance is not None:
            return self._with(counts, self.variance)
        # Unweighted counts as integers or booleans are for indexing and drawing, and need no variances.
        return self._with(counts, self.variances()) if counts.dtype.kind == "f" else counts

    def _with(self, counts: Array, variance: Array | None, left_out: ArrayLike | None = None) -> Counts | Array:
        if counts.ndim == 0:
            return counts
        if variance is not None and not is_traced(counts, variance) and np.array_equal(counts, variance):
            variance = None
        left_out = xp.asarray(self.left_out if left_out is None else left_out, dtype=np.float64)
        return replace(self, counts=counts, variance=variance, left_out=left_out)


def gathered(slots: Int[Array, " entry"], sums: Array | None, squares: Array | None, size: int) -> Counts:
    """Entries added up: slot i + 1 is bin i, and slot 0 is left out. Without `sums`, each entry is one event."""
    counts = add_at(slots, sums, size + 1)
    return Counts(counts[1:], None if squares is None else add_at(slots, squares, size + 1)[1:], counts[0])


def has_variances(value: object) -> bool:
    """Whether `value` is `Counts` or a histogram, or a list of rows among which there is one."""
    if isinstance(value, list | tuple):
        return bool(value) and not isinstance(value[0], float | int) and any(map(has_variances, value))
    return callable(getattr(type(value), "variances", None))


def _split(value: Any) -> tuple[Array, Array | None]:
    """The values and, if they are weighted, the variances of what `has_variances`."""
    if isinstance(value, list | tuple):
        rows = [Counts(row) for row in value]
        if len({row.counts.shape for row in rows}) > 1:
            raise InputError(f"rows of counts must have one shape, not {[row.counts.shape for row in rows]}")
        value = Counts.join([row[None] for row in rows])
    if isinstance(value, Counts):
        return value.counts, value.variance
    if (contents := pyroot_contents(value)) is None:
        values, variances = value.values(), value.variances()
    else:
        values, variances = contents[:, *[slice(1, -1)] * len(value.axes)]
    is_weighted = variances is not None and variances.any() and not np.array_equal(variances, values)
    return values, variances if is_weighted else None


def pyroot_contents(histogram: Any) -> Float[np.ndarray, 2 * bin] | None:
    """The values and variances of a PyROOT histogram, with its flow bins; None for any other.

    Its own `values()` has no flow bins, and its `variances()` fails for weights on several axes.
    """
    if not hasattr(histogram, "GetNcells"):
        return None
    squares = histogram.GetSumw2().At if histogram.GetSumw2N() else histogram.GetBinContent
    cells = [[read(cell) for cell in range(histogram.GetNcells())] for read in (histogram.GetBinContent, squares)]
    return np.reshape(cells, (2, *(len(axis) + 2 for axis in histogram.axes)), order="F")


def _operand(value: Any) -> Any:
    """What counts are combined with, in the order of its bins and with its variances."""
    if has_variances(value):
        return value if _is_counts(value) else Counts(value)
    return as_floats("what counts are combined with", value) if is_pandas(value) else value


def _is_counts(value: object) -> bool:
    return isinstance(value, Counts)


def _plain(tree: object) -> Any:
    """`tree` with arrays in place of its `Counts`."""
    return jax.tree.map(lambda leaf: leaf.counts if _is_counts(leaf) else leaf, tree, is_leaf=_is_counts)
