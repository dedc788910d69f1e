"""Maps a function over many rows: in vector lanes, on every core or device, in bounded memory."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxunfold._core import Array, InputError, Progress, is_staging, jitted, refuse_fork, xp
from jaxunfold.solver.checkpoints import Checkpoints
from jaxunfold.solver.threads import cores, in_order, one_blas_thread

Shared = TypeVar("Shared")
Rows = TypeVar("Rows")
Result = TypeVar("Result")

# On a CPU the lanes' working arrays should stay in a core's own cache, and more lanes than this gain nothing.
CACHE_FLOATS = 2**17
MOST_CPU_LANES = 32
# On a GPU the compiler keeps about four copies of each working array, and half of the memory is left to the caller.
DEVICE_MEMORY_SHARE = 1 / 8
MOST_DEVICE_LANES = 2**17

_mesh: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


@contextlib.contextmanager
def sharded(mesh: Mesh) -> Iterator[None]:
    """Within this `with` block, split scans, toys, chains and other batches over all devices of a mesh.

    You need it only to choose the devices, or to use several hosts. Outside any block, the process uses all its own
    devices. The results equal those of one device, to the solver's tolerance.

    A mesh may span hosts, after `jax.distributed.initialize`. Every process must then make the same calls with the
    same inputs, and each gets the whole result. See "Run large jobs" in the manual.

    Args:
        mesh: a `jax.sharding.Mesh`. Only its devices matter, and not its shape or the names of its axes.

    Examples:
        >>> import jax
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> with ju.sharded(jax.make_mesh((jax.device_count(),), ("devices",))):
        ...     fits = ju.fit_each(ju.Model(response), [[150, 150], [120, 80]])
        >>> print(fits.values.round())
        [[100. 200.]
         [100. 100.]]
    """
    if not isinstance(mesh, Mesh):
        raise InputError("mesh must be a jax.sharding.Mesh, such as Mesh(jax.devices(), 'devices')")
    token = _mesh.set(Mesh(mesh.devices.ravel(), ("rows",)))
    try:
        yield
    finally:
        _mesh.reset(token)


def lanes_for(floats: int) -> int:
    """How many rows to `vmap`, when the working arrays of one hold this many numbers in all."""
    refuse_fork()
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        fitting = min(CACHE_FLOATS // floats, MOST_CPU_LANES)
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", 2**33)
        fitting = min(int(memory * DEVICE_MEMORY_SHARE) // (8 * floats), MOST_DEVICE_LANES)
    return 1 << max(fitting.bit_length() - 1, 0)


def map_batched(
    function: Callable[[Shared, Rows], Result],
    shared: Shared,
    rows: Rows,
    *,
    lanes: int,
    rounds: int = 1,
    progress: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resident: bool = False,
) -> Result:
    """`function(shared, row)` for each row along the first axis of the leaves of `rows`, stacked.

    Args:
        function: must be the same object at each call, or it is compiled again.
        lanes: rows that run at once; see `lanes_for`. They are halved whenever the device runs out of memory.
        rounds: sets of lanes in one compiled call on a CPU, for rows too quick to pay for a call.
        progress: the label of a bar, which appears on long runs.
        checkpoint: a folder that keeps finished rows, so that the same call can resume.
        resident: the results may stay on a GPU. Otherwise they are NumPy's.
    """
    refuse_fork()
    count = len(jax.tree.leaves(rows)[0])
    traced = is_staging(shared, rows)
    mesh = _mesh.get()
    if mesh is None and jax.local_device_count() > 1 and count > 1 and not traced:
        mesh = Mesh(np.array(jax.local_devices()), ("rows",))
    on_cpu = jax.default_backend() == "cpu"
    devices = 1 if mesh is None else mesh.size
    workers = cores() if on_cpu and mesh is None and not traced else 1
    each = -(-count // (devices * workers))
    # Powers of two, so that a slightly longer job compiles nothing new.
    lanes = min(lanes, 1 << (each - 1).bit_length())
    if traced:
        whole = _padded(rows, 0, -(-count // (lanes * devices)) * lanes * devices)
        return jax.tree.map(lambda leaf: leaf[:count], _run(function, lanes, mesh, shared, whole))

    rounds = min(rounds, 1 << ((each // lanes) or 1).bit_length() - 1) if on_cpu else 1
    size = lanes * rounds * devices
    shared = _placed(shared, mesh, PartitionSpec())
    resident = resident and not on_cpu and mesh is None and checkpoint is None
    fetch = jax.block_until_ready if resident else np.asarray
    rows = jax.tree.map(np.asarray, rows) if on_cpu else rows
    x64 = jax.enable_x64.value

    def inputs(start: int) -> Rows:
        return _placed(_padded(rows, start, size), mesh, PartitionSpec("rows"))

    def run_chunk(start: int) -> Result:
        nonlocal lanes
        while True:
            try:
                # A caller's `with jax.enable_x64(True)` holds for its own thread only.
                with jax.enable_x64(x64):
                    return jax.tree.map(fetch, _run(function, lanes, mesh, shared, inputs(start)))
            except jax.errors.JaxRuntimeError as error:
                if lanes == 1 or "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                lanes //= 2

    compute: Callable[[int], Result] = run_chunk
    if checkpoint is not None:
        program = jax.jit(functools.partial(_map_lanes, function, lanes, mesh)).lower(shared, inputs(0))
        kept: Checkpoints[Result] = Checkpoints(checkpoint, program, (shared, rows))
        compute = kept.around(compute)
    starts = range(0, count, size)
    if resident:
        chunks = []
        with Progress(progress, count) as bar:
            for start in starts:
                chunks.append(compute(start))
                bar.at(min(start + size, count))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:count], *chunks)
    with one_blas_thread:
        return gather(zip(starts, in_order(compute, starts, workers), strict=True), count, progress)


def _map_lanes(
    function: Callable[[Shared, Rows], Result], lanes: int, mesh: Mesh | None, shared: Shared, rows: Rows
) -> Result:
    def local(shared: Shared, rows: Rows) -> Result:
        one = functools.partial(function, shared)
        if lanes > 1 and len(jax.tree.leaves(rows)[0]) == lanes:
            return jax.vmap(one)(rows)
        return lax.map(one, rows, batch_size=lanes if lanes > 1 else None)

    def shard(*inputs: Shared | Rows) -> Result:
        # JAX 0.11.2 crashes if a shard uses an input of size zero. Without the jit, its constants would be inputs too.
        inputs = jax.tree.map(lambda leaf: leaf if leaf.size else jnp.zeros(leaf.shape, leaf.dtype), inputs)
        return jax.jit(local)(*inputs)

    if mesh is None:
        return local(shared, rows)
    whole = PartitionSpec()
    split = PartitionSpec("rows")
    results = jax.shard_map(shard, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False)(shared, rows)
    return lax.with_sharding_constraint(results, NamedSharding(mesh, whole)) if mesh.is_multi_process else results


_run = jitted(_map_lanes, static_argnums=(0, 1, 2))


def _padded(rows: Rows, start: int, size: int) -> Rows:
    """`size` rows from `start` on; the last row stands in for those that are missing."""

    def cut(leaf: Array) -> Array:
        if start + size <= len(leaf):
            return leaf[start : start + size]
        return xp.take(leaf, np.arange(start, start + size), axis=0, mode="clip")

    return jax.tree.map(cut, rows)


def _placed(tree: Rows, mesh: Mesh | None, spec: PartitionSpec) -> Rows:
    if mesh is None:
        # On a CPU, compiled code reads NumPy's memory.
        return tree if jax.default_backend() == "cpu" else jax.device_put(tree)
    sharding = NamedSharding(mesh, spec)
    tree = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__), tree)


def gather(chunks: Iterator[tuple[int, Result]], count: int, label: str | None) -> Result:
    """`count` rows, from chunks and the rows at which they start, with a progress bar."""
    results = None
    with Progress(label, count) as progress:
        for start, chunk in chunks:
            if results is None:
                results = jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), chunk)
            for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True):
                stop = min(start + len(part), count)
                whole[start:stop] = part[: stop - start]
            progress.at(stop)
    assert results is not None
    return results
