"""Sharing independent pieces of work among the processor's cores."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

from threadpoolctl import ThreadpoolController

# Past this, threads mostly wait for the interpreter's lock.
_MOST_THREADS = 8


def cores() -> int:
    """Those that this process may use, which in a cluster's job are not all the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _SerialBLAS:
    """While any pool is at work, BLAS's own threads would only fight it for the cores."""

    def __init__(self) -> None:
        self.lock, self.pools = threading.Lock(), 0

    @functools.cached_property
    def libraries(self) -> ThreadpoolController:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self.lock:
            if not self.pools:
                self.limits = self.libraries.limit(limits=1, user_api="blas")
            self.pools += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.pools -= 1
            if not self.pools:
                self.limits.restore_original_limits()


_SERIAL_BLAS = _SerialBLAS()


@contextmanager
def thread_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    with _SERIAL_BLAS, ThreadPoolExecutor(workers) as pool:
        yield pool


def in_threads[A, B](function: Callable[[A], B], items: Collection[A]) -> Iterator[B]:
    """`map`, working only a little ahead, so that results do not pile up and an error stops it."""
    workers = min(cores(), _MOST_THREADS, len(items))
    if workers <= 1:
        yield from map(function, items)
        return
    pending: deque[Future[B]] = deque()
    with thread_pool(workers) as pool:
        try:
            for item in items:
                pending.append(pool.submit(copy_context().run, function, item))
                if len(pending) > 4 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
