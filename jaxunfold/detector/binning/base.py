"""What every binning provides, and the plainest one: bins that have only numbers."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TypeAlias

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, Int, Pytree, Sparse, aligned, is_traced, xp
from jaxunfold.detector.columns import Columns, Events, Units, as_column, as_columns
from jaxunfold.detector.counts import Counts, gathered

# An array of so many numbers takes 80 MB.
MAX_BINS = 10_000_000

# The numbers of the bins, as [line, place along it], and the edges that these lines share.
Lines: TypeAlias = tuple[np.ndarray, Array]


class Binning(Pytree):
    """What all binnings share: they sort events into the bins 0 to `size` - 1.

    Wherever bins are asked for, give edges, a list with the edges of each axis, or a `Grid`, `Slices`, `MergedGrid` or
    `TreeBinning`. Edges become a `Grid`, which you find again as `response.true_bins` or `response.reco_bins`.

    Events are an array with a row per event, a tuple of columns, or a dict or DataFrame. Where the binning has labels,
    named columns are picked by name, and others are ignored.

    A subclass provides `size` and `locate`, and may have the `labels` and `units` of its axes. The other members have
    defaults that suit bins without edges.

    Examples:
        >>> bins = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 3]).true_bins
        >>> print(bins.size, bins.ndim, bins.widths)
        2 1 [1. 2.]
    """

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of bins."""

    @abc.abstractmethod
    def locate(self, columns: Columns) -> Int[Array, " event"]:
        """`index` for the checked `columns` of some events."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that an array with an entry per bin may have, other than flat."""
        return (self.size,)

    @property
    def ndim(self) -> int:
        """The number of axes, which is that of an event's coordinates."""
        return 1

    @property
    def axis_labels(self) -> tuple[str, ...]:
        """The name of each axis, or "" where it has none."""
        return getattr(self, "labels", None) or ("",) * self.ndim

    @property
    def axis_units(self) -> Units:
        """The unit of each axis, or None where it has none."""
        return getattr(self, "units", None) or (None,) * self.ndim

    @property
    def species(self) -> tuple[Binning, ...]:
        """The binning of each joined species or data set, in the order of their bins; otherwise just this one."""
        return (self,)

    @property
    def slices(self) -> dict[str, slice]:
        """The bins of each of `species`, by name. A single one has an empty name."""
        return {"": slice(0, self.size)}

    @property
    def ends(self) -> tuple[Float[Array, "bin axis"], Float[Array, "bin axis"]] | None:
        """The lower and the upper ends of the bins, each as [bin, axis] and infinite where open; None without edges."""
        return None

    @property
    def widths(self) -> Float[Array, " bin"] | None:
        """The width, area or volume of each bin, infinite for an open one; None without edges."""
        return None

    def label(self, index: int) -> str:
        """Gives a bin's range on each axis as text, after the name of its species; without edges, its number.

        Args:
            index: the number of the bin.

        Examples:
            >>> print(ju.Grid([0, 1, 2], [10, 20, 50]).label(1))
            [0, 1) x [20, 50)
        """
        return str(index)

    def lines(self) -> list[Lines]:
        """Gives the runs of neighbouring bins along each axis, with their edges.

        `Slices` have one run in each slice. Bins without edges make one run, between the edges 0 to `size`.

        Returns:
            A list of pairs: the numbers of the bins as [run, place along it], and the edges that these runs share.

        Examples:
            >>> for numbers, edges in ju.Grid([0, 1, 2], [10, 20, 50]).lines():
            ...     print(numbers.tolist(), edges)
            [[0, 2], [1, 3]] [0. 1. 2.]
            [[0, 1], [2, 3]] [10. 20. 50.]
        """
        return [(np.arange(self.size)[None], np.arange(self.size + 1.0))]

    def subdivided(self, ways: int) -> Binning:
        """Gives a binning in which each bin is split into equal parts, equal in ln x along a logarithmic axis.

        Open bins, leaves of trees and merged cells stay whole. `self.overlap(result)` tells the parts of each bin.

        Args:
            ways: the number of parts along each axis.

        Examples:
            >>> print(ju.Grid([1, 4, 16]).subdivided(2).edges)
            [ 1.  2.  4.  8. 16.]
        """
        return self

    def overlap(self, other: Binning) -> Float[Sparse, "bin other_bin"]:
        """Gives the share of the volume of each of another binning's bins that lies in each of these.

        Volumes are in ln x along the logarithmic axes of `other`, and edges within rounding count as equal. These
        bins must lie inside the range of `other`, which is checked unless edges are traced.

        Args:
            other: a binning with edges along the same axes, or else one with the same bins.

        Returns:
            A sparse matrix as [these bins, the other's]. `overlap @ values` moves values to these bins.

        Examples:
            >>> print(ju.Grid([0, 1.5, 3]).overlap(ju.Grid([0, 1, 2, 3])) @ np.array([10, 20, 30]))
            [20. 40.]
        """
        if not self.matches(other):
            raise self._no_overlap(other)
        return Sparse.identity(self.size)

    def shares_in(self, other: Binning, totals: Array, like: Array | None = None) -> Float[Sparse, "other_bin bin"]:
        """`other.overlap(self)`, but as shares of a smooth spectrum that has these `totals`.

        An open bin is shared out `like` a spectrum in the `other` bins, or else equally.
        """
        return other.overlap(self)

    def in_units_of(self, other: Binning) -> Binning:
        """With edges converted to the units of `other`. Plain numbers are taken to be in those already."""
        return self

    def matches(self, other: Binning) -> bool:
        """Whether `other` has the same bins, within rounding."""
        try:
            own, others = jax.tree.leaves(self), jax.tree.leaves(other.in_units_of(self))
        except InputError:  # They are of another quantity.
            return False
        if self.size != other.size or list(map(np.shape, own)) != list(map(np.shape, others)):
            return False
        # float32 keeps seven digits.
        return is_traced(own, others) or all(map(lambda a, b: np.allclose(a, b, rtol=1e-6, atol=0), own, others))

    def columns(
        self, name: str, x: Events, detected: Bool[Array, " event"] | None = None, *, nan: bool = False
    ) -> list[Float[Array, " event"]]:
        """The columns that `locate` needs: finite in every `detected` event, or NaN where `nan` allows it."""
        labels = self.axis_labels if all(self.axis_labels) else None
        return as_columns(name, x, self.axis_units, labels, detected, nan=nan)

    def index(self, x: Events) -> Int[Array, " event"]:
        """Gives the number of each event's bin, or -1 for an event outside every bin.

        Args:
            x: the events, whose values must be finite.

        Examples:
            >>> print(ju.Grid([0, 1, 2]).index([0.5, 1.0, 2.0, 2.5]))
            [ 0  1  1 -1]
        """
        return self.locate(self.columns("events", x))

    def count(self, x: Events, weights: Events | None = None) -> Counts:
        """Counts the events in each bin.

        Args:
            x: the events, whose values must be finite.
            weights: the events' weights.

        Returns:
            Flat `Counts`, with the sums of squared weights as `variance` and what lies outside as `left_out`.

        Examples:
            >>> counts = ju.Grid([0, 1, 2]).count([0.5, 1.2, 1.8], weights=[1, 2, 3])
            >>> print(counts.counts, counts.variance)
            [1. 5.] [ 1. 13.]
        """
        if weights is None:
            return gathered(self.index(x) + 1, None, None, self.size)
        x, weights = aligned(events=x, weights=weights)
        slots = self.index(x) + 1
        column = as_column("weights", weights, len(slots))
        return gathered(slots, column, column**2, self.size)

    @property
    def sides(self) -> tuple[str, ...]:
        """The names of the sides on which an event can lie outside these bins."""
        return ("outside",)

    @property
    def depths(self) -> Int[np.ndarray, "side bin"]:
        """How many bins lie between each bin and each side."""
        return np.zeros((1, self.size), int)

    def locate_or_side(self, columns: Columns) -> Int[Array, " event"]:
        """The bin of each event; for one outside, `size` plus the number of its side."""
        index = self.locate(columns)
        return xp.where(index < 0, self.size, index)

    def _no_overlap(self, other: Binning) -> InputError:
        own, others = (f"{type(each).__name__} of {each.size} bins, ndim {each.ndim}" for each in (self, other))
        return InputError(
            f"the bins ({own}) cannot be made from the others ({others}): both must have edges along the same "
            "axes, or be the same bins"
        )


class Numbered(Binning):
    """Bins that have numbers but no edges. An event is the number of its bin.

    `names` are the labels of the DataFrame that a response was made from, by which a Series is put in order.
    """

    bins: int = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(self, size: int, names: Sequence[str] | None = None):
        if not isinstance(size, int | np.integer) or not 0 < size <= MAX_BINS:
            raise InputError(f"the number of bins must be a whole number from 1 to {MAX_BINS:,}, not {size}")
        self.bins = int(size)
        self.names = None if names is None else tuple(names)

    @property
    def size(self) -> int:
        return self.bins

    def subdivided(self, ways: int) -> Numbered:
        return Numbered(self.size * ways)

    def overlap(self, other: Binning) -> Float[Sparse, "bin other_bin"]:
        """`other` must be these bins, or `subdivided` ones."""
        if not isinstance(other, Numbered) or other.size % self.size:
            raise self._no_overlap(other)
        parts = np.arange(other.size)
        return Sparse(np.ones(other.size), parts // (other.size // self.size), parts, (self.size, other.size))

    def columns(
        self, name: str, x: Events, detected: Bool[Array, " event"] | None = None, *, nan: bool = False
    ) -> list[Float[Array, " event"]]:
        (numbers,) = super().columns(name, x, detected, nan=nan)
        if not is_traced(numbers, detected):
            fractional = numbers > np.floor(numbers)
            if np.any(fractional if detected is None else fractional & detected):
                raise InputError(f"these bins have no edges, so {name} must be bin numbers: give edges instead")
        return [numbers]

    def locate(self, columns: Columns) -> Int[Array, " event"]:
        (numbers,) = columns
        return xp.where((numbers >= 0) & (numbers < self.size), numbers, -1).astype(np.intp)
