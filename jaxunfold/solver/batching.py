"""Maps a function over many rows: in vector lanes, on every core or device, in bounded memory."""

import contextlib
import contextvars
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxunfold._core.arrays import namespace
from jaxunfold._core.compiling import Compiled, is_staging
from jaxunfold.errors import InputError
from jaxunfold.solver.checkpoints import Checkpoints

# On a CPU the lanes' working arrays should stay in cache; elsewhere they may take a share of memory.
CACHE_FLOATS, MOST_CPU_LANES = 2**16, 32
DEVICE_MEMORY_SHARE, MOST_DEVICE_LANES = 1 / 64, 2**17
SECONDS_BEFORE_PROGRESS = 2.0

_mesh: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


@contextlib.contextmanager
def sharded(mesh: Mesh) -> Iterator[None]:
    """Within this block, scans, toys and chains are split over all devices of `mesh`.

    A mesh may span hosts under `jax.distributed`. Every process must then make the same calls with the
    same inputs, and each gets the whole result. Outside any block, the process's own devices are used.
    """
    if not isinstance(mesh, Mesh):
        raise InputError("mesh must be a jax.sharding.Mesh, such as Mesh(jax.devices(), 'devices')")
    token = _mesh.set(Mesh(mesh.devices.ravel(), ("rows",)))
    try:
        yield
    finally:
        _mesh.reset(token)


def lanes_for(floats: int) -> int:
    """How many rows to `vmap`, when the largest working array of one holds this many numbers."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        fitting = min(CACHE_FLOATS // floats, MOST_CPU_LANES)
    else:
        memory = (device.memory_stats() or {}).get("bytes_limit", 2**33)
        fitting = min(int(memory * DEVICE_MEMORY_SHARE) // (8 * floats), MOST_DEVICE_LANES)
    return 1 << max(fitting.bit_length() - 1, 0)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_batched(
    function: Callable,
    shared: Any,
    rows: Any,
    *,
    lanes: int,
    rounds: int = 1,
    progress: str | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Any:
    """`function(shared, row)` for each row along the first axis of the leaves of `rows`, stacked.

    Args:
        function: must be the same object at each call, or it is compiled again.
        lanes: rows that run at once; see `lanes_for`.
        rounds: sets of lanes in one compiled call on a CPU, for rows too quick to pay for a call.
        progress: the label of a bar, which appears on long runs.
        checkpoint: a folder that keeps finished rows, so that the same call can resume.
    """
    count, mesh, traced = len(jax.tree.leaves(rows)[0]), _mesh.get(), is_staging(shared, rows)
    if mesh is None and jax.local_device_count() > 1 and count > 1 and not traced:
        mesh = Mesh(np.array(jax.local_devices()), ("rows",))
    on_cpu, devices = jax.default_backend() == "cpu", 1 if mesh is None else mesh.size
    workers = cores() if on_cpu and mesh is None and not traced else 1
    each = -(-count // (devices * workers))
    # Powers of two, so that a slightly longer job compiles nothing new.
    lanes = min(lanes, 1 << (each - 1).bit_length())
    if traced:
        whole = _padded(rows, 0, -(-count // (lanes * devices)) * lanes * devices)
        return jax.tree.map(lambda leaf: leaf[:count], _run(function, lanes, mesh, shared, whole))

    rounds = min(rounds, 1 << ((each // lanes) or 1).bit_length() - 1) if on_cpu else 1
    size = lanes * rounds * devices
    shared, rows = _placed(shared, mesh, PartitionSpec()), jax.tree.map(np.asarray, rows)
    inputs = lambda start: _placed(_padded(rows, start, size), mesh, PartitionSpec("rows"))  # noqa: E731
    compute = lambda start: jax.tree.map(np.asarray, _run(function, lanes, mesh, shared, inputs(start)))  # noqa: E731
    if checkpoint is not None:
        program = _run.outermost.lower(function, lanes, mesh, shared, inputs(0))
        compute = Checkpoints(checkpoint, program, (shared, rows)).around(compute)
    starts = range(0, count, size)
    return _gather(zip(starts, _in_order(compute, starts, workers), strict=True), count, progress)


@functools.partial(Compiled, static_argnums=(0, 1, 2))
def _run(function: Callable, lanes: int, mesh: Mesh | None, shared: Any, rows: Any) -> Any:
    def local(shared: Any, rows: Any) -> Any:
        one = functools.partial(function, shared)
        if lanes > 1 and len(jax.tree.leaves(rows)[0]) == lanes:
            return jax.vmap(one)(rows)
        return lax.map(one, rows, batch_size=lanes if lanes > 1 else None)

    if mesh is None:
        return local(shared, rows)
    whole, split = PartitionSpec(), PartitionSpec("rows")
    results = jax.shard_map(local, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False)(shared, rows)
    return lax.with_sharding_constraint(results, NamedSharding(mesh, whole)) if mesh.is_multi_process else results


def _padded(rows: Any, start: int, size: int) -> Any:
    """`size` rows from `start` on; the last row stands in for those that are missing."""

    def cut(leaf: Any) -> Any:
        if start + size <= len(leaf):
            return leaf[start : start + size]
        return namespace(leaf).asarray(leaf)[np.minimum(np.arange(start, start + size), len(leaf) - 1)]

    return jax.tree.map(cut, rows)


def _placed(tree: Any, mesh: Mesh | None, spec: PartitionSpec) -> Any:
    if mesh is None:
        # On a CPU, compiled code reads NumPy's memory.
        return tree if jax.default_backend() == "cpu" else jax.device_put(tree)
    sharding, tree = NamedSharding(mesh, spec), jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__), tree)


@functools.cache
def _threads(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "jaxunfold")


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  JAX takes LAPACK from it, and the controller sees only what is loaded.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> Any:
    """A context without BLAS's own threads, which spin between calls on cores that XLA needs."""
    return _blas().limit(limits=1)


def _in_order(compute: Callable[[int], Any], starts: range, workers: int) -> Iterator[Any]:
    if workers == 1 or len(starts) == 1:
        yield from map(compute, starts)
        return
    pending: deque = deque()
    with one_blas_thread():
        try:
            for start in starts:
                pending.append(_threads(workers).submit(compute, start))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def _gather(chunks: Iterator[tuple[int, Any]], count: int, label: str | None) -> Any:
    results = None
    with Progress(label, count) as progress:
        for start, chunk in chunks:
            if results is None:
                results = jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), chunk)
            for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True):
                stop = min(start + len(part), count)
                whole[start:stop] = part[: stop - start]
            progress.at(stop)
    return results


class Progress(contextlib.ExitStack):
    """A bar that appears once a run has gone on for a while after its first report. No `label`, no bar."""

    def __init__(self, label: str | None, total: int):
        super().__init__()
        self.label, self.total = label, total
        self.began: float | None = None
        self.bar: Any = None

    def at(self, done: int) -> None:
        self.began = self.began or time.monotonic()
        if self.bar is not None:
            self.bar.update(done - self.bar.n)
        elif self.label and done < self.total and time.monotonic() - self.began > SECONDS_BEFORE_PROGRESS:
            from tqdm.auto import tqdm

            hidden = jax.process_index() > 0
            self.bar = self.enter_context(tqdm(None, self.label, self.total, False, initial=done, disable=hidden))
