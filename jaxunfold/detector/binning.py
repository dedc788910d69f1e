"""Rules that sort events into numbered bins."""

import abc
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.columns import as_column, as_columns
from jaxunfold.detector.lookup import position
from jaxunfold.detector.matrices import add_at
from jaxunfold.errors import InputError

MAX_BINS = 10_000_000
# True bins are not subdivided past these sizes, at which fits become slow.
MAX_FINE_BINS = 256
MAX_FINE_CELLS = 1_000_000


class Counts(np.ndarray):
    """An array of counts that remembers, for a fit, its `variance` and the events `left_out`."""

    variance: np.ndarray | None = None
    left_out: float = 0.0

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)


class Binning(Pytree):
    """Sorts events into the bins 0 to `size` - 1."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of bins."""

    @abc.abstractmethod
    def columns(self, name: str, x: ArrayLike, detected: Array | None = None) -> list[Array]:
        """The checked columns that `locate` needs, from the events `x`."""

    @abc.abstractmethod
    def locate(self, columns: Sequence[Array]) -> Array:
        """`index` for columns that are already checked."""

    def index(self, x: ArrayLike) -> Array:
        """The bin of each event, or -1 for one outside every bin."""
        return self.locate(self.columns("events", x))

    def count(self, x: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """The number of events, or their summed weights, in each bin."""
        slot = self.index(x) + 1
        if weights is not None:
            weights = as_column("weights", weights, len(slot))
        sums = add_at(slot, weights, self.size + 1)
        if is_traced(sums):
            return sums[1:]
        counts = sums[1:].view(Counts)
        counts.left_out = float(sums[0])
        if weights is not None:
            counts.variance = add_at(slot, weights**2, self.size + 1)[1:]
        return counts


class Grid(Binning):
    """Bins between `edges`, given for each axis, and numbered with the last axis running fastest.

    A bin holds its lower edge; the last one also holds its upper edge, as in `numpy.histogram`.
    `labels` name the axes, and pick the columns of a DataFrame or dict with several axes.
    """

    axes: tuple[Array, ...]
    labels: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(self, *edges: ArrayLike, labels: Sequence[str] | str | None = None):
        if not edges:
            raise InputError("a Grid needs the edges of at least one axis")
        names = ["edges"] if len(edges) == 1 else [f"edges of axis {k}" for k in range(len(edges))]
        self.axes = tuple(map(_as_edges, names, edges))
        labels = [labels] if isinstance(labels, str) else labels
        self.labels = None if labels is None else tuple(map(str, labels))
        if self.labels is not None and len(self.labels) != len(edges):
            raise InputError(f"labels must name each of the {len(edges)} axes, but are {self.labels}")
        if self.size > MAX_BINS:
            raise InputError(f"a grid of {self.shape} bins is past the limit of {MAX_BINS:,} bins")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges.shape[-1] - 1 for edges in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def edges(self) -> Array:
        if self.ndim != 1:
            raise InputError(f"this needs bins along one axis, but the grid has {self.ndim}: see its .axes")
        return self.axes[0]

    @property
    def centers(self) -> Array:
        return (self.edges[1:] + self.edges[:-1]) / 2

    @property
    def widths(self) -> Array:
        """The width, area or volume of each bin."""
        xp = namespace(self.axes)
        return functools.reduce(lambda a, b: xp.outer(a, b).ravel(), map(xp.diff, self.axes))

    def columns(self, name: str, x: ArrayLike, detected: Array | None = None) -> list[Array]:
        return as_columns(name, x, self.ndim, self.labels, detected)

    def locate(self, columns: Sequence[Array]) -> Array:
        xp = namespace(self.axes, columns)
        if self.ndim == 1 and self.size < len(columns[0]):
            return xp.take(np.append(np.arange(-1, self.size), -1), position(self.edges, columns[0]))
        index, inside = 0, True
        for edges, column in zip(self.axes, columns, strict=True):
            place = position(edges, column) - 1
            inside = inside & (place >= 0) & (place < len(edges) - 1)
            index = index * (len(edges) - 1) + place
        return xp.where(inside, index, -1)


class Numbered(Binning):
    """Bins that have numbers but no edges. An event is the number of its bin."""

    bins: int = eqx.field(static=True)

    def __init__(self, size: int):
        if not isinstance(size, int | np.integer) or not 0 < size <= MAX_BINS:
            raise InputError(f"the number of bins must be a whole number from 1 to {MAX_BINS:,}, not {size}")
        self.bins = int(size)

    @property
    def size(self) -> int:
        return self.bins

    def columns(self, name: str, x: ArrayLike, detected: Array | None = None) -> list[Array]:
        (numbers,) = as_columns(name, x, 1, None, detected)
        if not is_traced(numbers, detected) and np.any(
            numbers != np.floor(numbers), where=True if detected is None else detected
        ):
            raise InputError(f"these bins have no edges, so {name} must be bin numbers: give edges instead")
        return [numbers]

    def locate(self, columns: Sequence[Array]) -> Array:
        (numbers,) = columns
        return namespace(numbers).where((numbers >= 0) & (numbers < self.size), numbers, -1).astype(np.intp)


class Stacked(Binning):
    """Named binnings, one after another. Events are given as a dict with the same names."""

    binnings: tuple[Binning, ...]
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, parts: Mapping[str, Binning | ArrayLike | int]):
        if not parts:
            raise InputError("Stacked needs at least one part")
        self.names = tuple(map(str, parts))
        self.binnings = tuple(
            Numbered(part) if isinstance(part, int) else as_binning(name, part) for name, part in parts.items()
        )

    @property
    def parts(self) -> dict[str, Binning]:
        return dict(zip(self.names, self.binnings, strict=True))

    @property
    def slices(self) -> dict[str, slice]:
        bounds = itertools.accumulate((part.size for part in self.binnings), initial=0)
        return {name: slice(*ends) for name, ends in zip(self.names, itertools.pairwise(bounds), strict=True)}

    @property
    def size(self) -> int:
        return sum(part.size for part in self.binnings)

    def in_order(self, name: str, by_part: Any) -> list[Any]:
        """The values of a dict that has an entry for each part, in the order of the parts."""
        if not isinstance(by_part, Mapping) or set(map(str, by_part)) != set(self.names):
            found = f"has {list(by_part)}" if isinstance(by_part, Mapping) else "is no dict"
            raise InputError(f"{name} must be a dict with the entries {list(self.names)}, but {found}")
        named = {str(key): value for key, value in by_part.items()}
        return [named[part] for part in self.names]

    def columns(self, name: str, x: ArrayLike, detected: Array | None = None) -> list[Array]:
        indices = []
        for part, events, span in zip(self.binnings, self.in_order(name, x), self.slices.values(), strict=True):
            index = part.index(events)
            indices.append(np.where(index < 0, -1, index + span.start))
        return as_columns(name, np.concatenate(indices), 1, None, detected)

    def locate(self, columns: Sequence[Array]) -> Array:
        return columns[0].astype(np.intp)

    def count(self, x: ArrayLike, weights: ArrayLike | None = None) -> Array:
        if weights is not None:
            pairs = zip(self.binnings, self.in_order("events", x), self.in_order("weights", weights), strict=True)
            weights = np.concatenate([as_column("weights", w, len(part.index(e))) for part, e, w in pairs])
        return super().count(x, weights)


def as_binning(name: str, bins: Binning | ArrayLike) -> Binning:
    """A binning from itself, from edges, or from a sequence with the edges of each axis."""
    if isinstance(bins, Binning):
        return bins
    if bins is None or np.isscalar(bins):
        raise InputError(f"{name} must be bin edges or a binning, but is {bins!r}")
    if isinstance(bins, list | tuple) and len(bins) > 0 and np.ndim(bins[0]) == 1:
        return Grid(*(_as_edges(f"{name}[{k}]", edges) for k, edges in enumerate(bins)))
    return Grid(_as_edges(name, bins))


def _as_edges(name: str, values: ArrayLike) -> Array:
    edges = as_floats(name, values, (None,))
    if len(edges) < 2:
        raise InputError(f"{name} must hold at least two edges, but holds {len(edges)}")
    if not is_traced(edges) and (backward := np.diff(edges) <= 0).any():
        first = np.argmax(backward)
        raise InputError(
            f"{name} must increase, but go from {edges[first]:g} to {edges[first + 1]:g} in {name_bins(backward)}"
        )
    return edges


def is_logarithmic(edges: Array) -> Array:
    """Whether the edges are positive, and closer to equally spaced in ln x than in x."""
    xp = namespace(edges)
    edges = xp.asarray(edges)
    positive = edges[0] > 0
    logarithms = xp.log(xp.where(positive, edges, xp.arange(1.0, len(edges) + 1)))
    in_log, in_x = (xp.std(xp.log(xp.maximum(xp.diff(x), 1e-300))) for x in (logarithms, edges))
    return positive & (in_log < in_x)


def subdivide(edges: np.ndarray, ways: int) -> np.ndarray:
    """Edges that split each bin equally, in ln x where the edges are logarithmic."""
    space: Any = np.geomspace if is_logarithmic(edges) else np.linspace
    return np.append(space(edges[:-1], edges[1:], ways, endpoint=False, axis=1), edges[-1])


def fine_ways(true_bins: Binning, reco_bins: Binning) -> int:
    """Into how many parts each true bin is split for a response's `.fine`: 4, 2 or 1."""
    if not isinstance(true_bins, Grid) or true_bins.ndim > 1 or is_traced(true_bins):
        return 1
    room = min(MAX_FINE_BINS, MAX_FINE_CELLS // reco_bins.size) // true_bins.size
    return 4 if room >= 4 else 2 if room >= 2 else 1
