"""Passes events through a function in chunks: on every core or device, in bounded memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxunfold._core import Array, Progress, is_staging, xp
from jaxunfold.solver.batching import map_batched

Shared = TypeVar("Shared")
Events = TypeVar("Events")
Sums = TypeVar("Sums")

# On a CPU a chunk's functions should stay in the cache. A GPU needs more work for each kernel that it starts.
CPU_CHUNK = 2**11
DEVICE_CHUNK = 2**15
# Events are copied so many at a time, and shared out in up to so many blocks.
SLAB = 2**20
BLOCKS = 16


def sum_chunks(
    function: Callable[[Shared, Events], Sums], shared: Shared, events: Events, progress: str | None = None
) -> Sums:
    """The sum of `function(shared, chunk)`, where the leaves of `events` are cut along their first axis.

    Args:
        function: must be the same object at each call, and give nothing for events that are all zeros.
        progress: the label of a bar, which appears on long runs.
    """
    slabs = _slabs(_summed(function), shared, events, progress)
    sums = (jax.tree.map(lambda leaf: leaf.sum(axis=0), each) for each in slabs)
    return functools.reduce(functools.partial(jax.tree.map, xp.add), sums)


def map_chunks(function: Callable[[Shared, Events], Array], shared: Shared, events: Events) -> Array:
    """As `sum_chunks`, for a function that gives a row for each event."""
    slabs = [each.reshape(-1, *each.shape[3:]) for each in _slabs(_mapped(function), shared, events, None)]
    return xp.concatenate(slabs)[: len(jax.tree.leaves(events)[0])]


def _slabs(
    function: Callable[[Shared, Events], Sums], shared: Shared, events: Events, progress: str | None
) -> Iterator[Sums]:
    """For each slab, what `function` gives for its blocks, whose leaves are [chunk, event, ...]."""
    count = len(jax.tree.leaves(events)[0])
    slab = count if is_staging(shared, events) else SLAB
    chunk = CPU_CHUNK if jax.default_backend() == "cpu" else DEVICE_CHUNK
    # A power of two, so that samples of many sizes share their compiled code.
    block = chunk << ((min(count, slab) - 1) // (chunk * BLOCKS)).bit_length()

    def blocks(start: int, leaf: Array) -> Array:
        own = leaf[start : start + slab]
        padded = xp.pad(own, [(0, -len(own) % block), *[(0, 0)] * (own.ndim - 1)])
        return padded.reshape(-1, block // chunk, chunk, *own.shape[1:])

    with Progress(progress, count) as bar:
        for start in range(0, count, slab):
            bar.at(start)
            yield map_batched(function, shared, jax.tree.map(functools.partial(blocks, start), events), lanes=1)


@functools.cache
def _mapped(function: Callable[[Shared, Events], Array]) -> Callable[[Shared, Events], Array]:
    return lambda shared, chunks: lax.map(functools.partial(jax.checkpoint(function), shared), chunks)


@functools.cache
def _summed(function: Callable[[Shared, Events], Sums]) -> Callable[[Shared, Events], Sums]:
    def summed(shared: Shared, chunks: Events) -> Sums:
        # A derivative computes each chunk again, where it would otherwise keep them all.
        own = jax.jit(jax.checkpoint(function))
        shapes = jax.eval_shape(own, shared, jax.tree.map(lambda leaf: leaf[0], chunks))

        def add(total: Sums, chunk: Events) -> tuple[Sums, None]:
            return jax.tree.map(jnp.add, total, own(shared, chunk)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), chunks)[0]

    return summed
