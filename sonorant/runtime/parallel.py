"""Independent runs side by side: restarts, chains and whole fits.

Each run keeps its own control flow, in a thread. On a CPU the threads simply share the cores and
one compiled program. On an accelerator they are `Lanes`.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import NamedTuple

import jax
import numpy as np

from sonorant.kernels import forms
from sonorant.runtime.lanes import LANES, Lanes
from sonorant.runtime.resumable import STOPS, Stopped, branch
from sonorant.runtime.threads import thread_pool


class Capacity(NamedTuple):
    """How many runs may be under way at once, and whether they are lanes of one program."""

    runs: int = 1
    fused: bool = False


CAPACITY: ContextVar[Capacity] = ContextVar("capacity", default=Capacity())  # noqa: B039
# NumPyro has one stack of handlers for all threads, so hold this while tracing any program.
HANDLER_STACK = threading.RLock()


def side_by_side[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The results of the tasks, in order. The first error stops the others."""
    capacity = CAPACITY.get()
    workers = min(capacity.runs, len(tasks))
    if workers <= 1:
        return [task() for task in tasks]
    lanes = Lanes(workers) if capacity.fused else None
    queue, results = deque(enumerate(tasks)), {}
    stop = threading.Event()
    wide, device = jax.config.jax_enable_x64, jax.config.jax_default_device
    kernels = forms.CURRENT.value

    def work() -> None:
        CAPACITY.set(capacity._replace(runs=1 if lanes else capacity.runs // workers))
        STOPS.set((*STOPS.get(), stop))
        LANES.set(lanes)
        # JAX's settings are local to a thread.
        with jax.enable_x64(wide), jax.default_device(device), forms.strategy(kernels):
            try:
                while not stop.is_set() and (item := _pop(queue)):
                    results[item[0]] = item[1]()
            except BaseException:
                stop.set()
                raise
            finally:
                if lanes:
                    lanes.leave()

    with thread_pool(workers) as pool:
        try:
            futures = [pool.submit(copy_context().run, work) for _ in range(workers)]
            errors = [error for future in futures if (error := future.exception())]
        finally:
            stop.set()
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Stopped))
    return [results[index] for index in range(len(tasks))]


def _pop[T](queue: deque[T]) -> T | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def repeated[T](
    task: Callable[[np.random.Generator], T], count: int, rng: np.random.Generator
) -> list[T]:
    """`count` runs of `task`, each with its own generator."""
    return independently([task] * count, rng)


def independently[T](
    tasks: Sequence[Callable[[np.random.Generator], T]], rng: np.random.Generator
) -> list[T]:
    """The results of the tasks, each run with its own generator."""
    if len(tasks) == 1:
        return [branch(tasks[0], rng)()]
    generators = map(np.random.default_rng, rng.integers(2**63, size=len(tasks)))
    return side_by_side([branch(*pair) for pair in zip(tasks, generators, strict=True)])
