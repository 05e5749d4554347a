"""Independent runs side by side: restarts, chains and whole fits.

Each run keeps its own control flow, in a thread. On a CPU the threads simply share the cores and
one compiled program. In *lanes*, their heavy steps wait for each other and run as one `vmap`.
"""

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sonorant.kernels import forms
from sonorant.runtime.compiled import compiled
from sonorant.runtime.resumable import STOPS, Stopped, branch
from sonorant.runtime.threads import thread_pool


class Capacity(NamedTuple):
    """How many runs may be under way at once, and whether they are lanes of one program."""

    runs: int = 1
    fused: bool = False


class _Call(NamedTuple):
    arrays: list[Any]
    result: Future


class _Lanes:
    """Collects calls until every thread is waiting, then runs those of one shape together."""

    def __init__(self, most: int) -> None:
        self.most, self.busy, self.lock = most, 1, threading.Lock()
        self.waiting: dict[tuple, list[_Call]] = defaultdict(list)
        self.widths: dict[tuple, int] = {}

    def call(self, function: Callable, arguments: tuple) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        kinds = tuple((x.shape, x.dtype) if eqx.is_array(x) else _Static(x) for x in leaves)
        call = _Call(leaves, Future())
        with self.lock:
            self.waiting[function, structure, jax.config.jax_enable_x64, kinds].append(call)
        self.count(-1)
        return call.result.result()

    def count(self, change: int) -> None:
        """Note that threads have begun or ceased to work."""
        with self.lock:
            self.busy += change
            if self.busy:
                return
            groups, self.waiting = self.waiting, defaultdict(list)
            self.busy = sum(map(len, groups.values()))
        for key, calls in groups.items():
            # Spare lanes repeat the first, since another width would compile again.
            width = self.widths.setdefault(key, min(self.most, len(calls)))
            for first in range(0, len(calls), width):
                # This thread may be between fits, where the callers' precision is not in force.
                with jax.enable_x64(key[2]):
                    self._run(key[0], key[1], calls[first : first + width], width)

    def _run(self, function: Callable, structure: Any, calls: list[_Call], width: int) -> None:
        try:
            lanes = [call.arrays for call in calls] + [calls[0].arrays] * (width - len(calls))
            stacked = structure.unflatten(map(_stack, zip(*lanes, strict=True)))
            leaves, structure = jax.tree.flatten(jax.device_get(_in_lanes(function, *stacked)))
            results = [structure.unflatten(x[lane, ...] for x in leaves) for lane in range(width)]
        except Exception as error:
            for call in calls:
                call.result.set_exception(error)
        else:
            for call, result in zip(calls, results, strict=False):
                call.result.set_result(result)


@compiled
def _in_lanes(function: Callable, *arguments: Any) -> Any:
    return eqx.filter_vmap(function)(*arguments)


class _Static(NamedTuple):
    value: Any


def _stack(leaves: Sequence[Any]) -> Any:
    if not eqx.is_array(leaves[0]):
        return leaves[0]
    return jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.stack(leaves)


CAPACITY: ContextVar[Capacity] = ContextVar("capacity", default=Capacity())  # noqa: B039
_LANES: ContextVar[_Lanes | None] = ContextVar("lanes", default=None)
# NumPyro has one stack of handlers for all threads, so hold this while tracing any program.
HANDLER_STACK = threading.RLock()


def heavy_step[T](function: Callable[..., T]) -> Callable[..., T]:
    """`compiled`, for a function whose calls from several lanes run as one."""
    alone = compiled(function)

    @functools.wraps(function)
    def step(*arguments: Any) -> T:
        lanes = _LANES.get()
        return lanes.call(function, arguments) if lanes else alone(*arguments)

    return step


def side_by_side[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """The results of the tasks, in order. The first error stops the others."""
    capacity = CAPACITY.get()
    workers = min(capacity.runs, len(tasks))
    if workers <= 1:
        return [task() for task in tasks]
    lanes = (_LANES.get() or _Lanes(capacity.runs)) if capacity.fused else None
    queue, results = deque(enumerate(tasks)), {}
    stop, tokens = threading.Event(), deque(range(workers))
    wide, device = jax.config.jax_enable_x64, jax.config.jax_default_device
    kernels = forms.CURRENT.value

    def work() -> None:
        CAPACITY.set(capacity._replace(runs=capacity.runs // workers))
        STOPS.set((*STOPS.get(), stop))
        _LANES.set(lanes)
        # JAX's settings are local to a thread.
        with jax.enable_x64(wide), jax.default_device(device), forms.strategy(kernels):
            try:
                while not stop.is_set() and (item := _pop(queue)):
                    results[item[0]] = item[1]()
            except BaseException:
                stop.set()
                raise
            finally:
                # The last worker to end hands its place back to the caller.
                if tokens.pop() and lanes:
                    lanes.count(-1)

    if lanes:
        lanes.count(workers - 1)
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
