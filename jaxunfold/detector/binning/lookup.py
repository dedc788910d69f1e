"""Finding bins several times faster than a binary search, with exactly its answers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxunfold._core import Array, Float, Int, is_traced, xp

# Events handled at a time: the temporaries of so many stay in the processor's cache.
CHUNK = 1 << 16
# Fewer events are searched faster than a table is built.
_FEWEST_FOR_A_TABLE = 2048

_Slots = Callable[[np.ndarray], np.ndarray]


def position(edges: Float[Array, " edge"], x: Float[Array, " event"]) -> Int[Array, " event"]:
    """0 below the edges, i + 1 in bin i, len(edges) above. The last edge belongs to the last bin.

    NaN, as in events that were not detected, gets some valid position.
    """
    if is_traced(edges, x) or len(x) < max(_FEWEST_FOR_A_TABLE, len(edges)) or np.isfinite(edges[:3]).sum() < 2:
        return xp.searchsorted(edges, x, side="right") - (x == edges[-1])
    x = np.asarray(x)
    find = _finder(np.asarray(edges).tobytes())
    if len(x) <= CHUNK:
        return find(x)
    return np.concatenate([find(x[start : start + CHUNK]) for start in range(0, len(x), CHUNK)])


def look_up(table: np.ndarray, axes: Sequence[Array], columns: Sequence[Array]) -> Int[Array, " event"]:
    """The entry of `table` at each event's `position` among the edges of each axis."""
    index = position(axes[0], columns[0])
    for edges, x in zip(axes[1:], columns[1:], strict=True):
        index = index * (len(edges) + 1) + position(edges, x)
    return xp.take(table, index)


def numbers_with_flow(shape: tuple[int, ...]) -> Int[np.ndarray, " cell"]:
    """The number of each bin of a grid, and -1 in an underflow and an overflow bin on every axis."""
    numbers = np.full(np.add(shape, 2), -1)
    numbers[(slice(1, -1),) * len(shape)] = np.arange(math.prod(shape)).reshape(shape)
    return numbers.ravel()


@functools.lru_cache(maxsize=16)
def _finder(packed_edges: bytes) -> _Slots:
    """A table gives the edges in all slots below that of x; one comparison settles its own slot."""
    edges = np.frombuffer(packed_edges).copy()
    edges[-1] = np.nextafter(edges[-1], np.inf)
    finite = edges[np.isfinite(edges)]
    # Several slots to a bin, so that few slots hold two edges.
    size = max(8192, 8 * len(edges))
    choices = [_linear_slots(finite[0], finite[-1], size)]
    if finite[-2] > 0:
        choices.append(_logarithmic_slots(finite[finite > 0][0], finite[-1], size))
    slots = max(choices, key=lambda choice: len(np.unique(choice(finite))))
    edges_in_slot = np.bincount(slots(finite))
    crowded = edges_in_slot > 1
    below = np.where(crowded, -1, np.cumsum(edges_in_slot) - edges_in_slot + np.isinf(edges[0]))
    bounds = np.append(edges, np.inf)

    def find(x: np.ndarray) -> np.ndarray:
        found = below.take(slots(x))
        found += x >= bounds.take(found)
        unsettled = np.flatnonzero(found < 0)
        found[unsettled] = np.searchsorted(edges, x[unsettled], side="right")
        return found

    return find


def _linear_slots(low: float, high: float, size: int) -> _Slots:
    # Halved, since edges that stand for infinity would overflow the difference.
    scale = (size / 2) / (high / 2 - low / 2)

    def slots(x: np.ndarray) -> np.ndarray:
        scaled = np.fmax(x, low)
        np.minimum(scaled, high, out=scaled)
        scaled *= scale
        scaled -= low * scale
        return scaled.astype(np.intp)

    return slots


def _logarithmic_slots(low: float, high: float, size: int) -> _Slots:
    # The bits of a positive float, read as an integer, rise like its logarithm.
    first, last = np.array([low, high]).view(np.int64)
    shift = (int(last - first) // size).bit_length()

    def slots(x: np.ndarray) -> np.ndarray:
        bits = np.clip(x.view(np.int64), first, last)
        bits -= first
        bits >>= shift
        return bits

    return slots
