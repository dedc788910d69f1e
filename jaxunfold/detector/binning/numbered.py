"""Bins that have numbers but no edges."""

from __future__ import annotations

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array, is_traced, namespace
from jaxunfold._core.sparse import Sparse
from jaxunfold.detector.binning.base import MAX_BINS, Binning
from jaxunfold.detector.columns import Columns, Events
from jaxunfold.errors import InputError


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
        return namespace(numbers).where((numbers >= 0) & (numbers < self.size), numbers, -1).astype(np.intp)
