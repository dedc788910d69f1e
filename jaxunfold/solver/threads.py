"""The threads of a CPU: ours, which run batches, and those of BLAS, which get in their way."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  JAX takes LAPACK from it, and the controller sees only what is loaded.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _OneBlasThread(contextlib.ContextDecorator):
    """A context without BLAS's own threads, which spin between calls on cores that XLA needs.

    The setting is the process's, so the first of several threads to enter makes it, and the last to leave undoes it.
    A change while another thread is inside BLAS can crash OpenBLAS.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.setting: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.setting = _blas().limit(limits=1)
                # threadpoolctl 3.8 ignores all other threads until the one that made a change has ended a block.
                with _blas().limit():
                    pass
            self.users += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                # The end of its block restores what was before.
                with self.setting:
                    pass


one_blas_thread = _OneBlasThread()


def blas_threads_for(size: int) -> contextlib.AbstractContextManager[None]:
    """The context for one job whose largest matrix has `size` rows."""
    # Below 32 rows OpenBLAS starts no threads, and from about a thousand on they pay.
    return one_blas_thread if 32 <= size < 1000 else contextlib.nullcontext()


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "jaxunfold")


def in_order(compute: Callable[[int], Result], starts: range, workers: int) -> Iterator[Result]:
    """`map`, on several threads that run a few items ahead."""
    if workers == 1 or len(starts) == 1:
        yield from map(compute, starts)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for start in starts:
            pending.append(_pool(workers).submit(compute, start))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
