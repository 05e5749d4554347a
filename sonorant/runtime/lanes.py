"""Runs whose heavy steps are the lanes of one `vmap`, since an accelerator pays for each launch.

Every run stops at one barrier with the step that it wants. The last to arrive runs them all.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from sonorant.runtime.compiled import compiled


class _Call(NamedTuple):
    function: Callable
    arguments: tuple
    in_float64: bool
    result: Future

    @property
    def kind(self) -> tuple:
        """Calls of one kind can be stacked."""
        leaves, structure = jax.tree.flatten(self.arguments)
        shapes = ((x.shape, x.dtype) if eqx.is_array(x) else x for x in leaves)
        return self.function, self.in_float64, structure, *shapes


class Lanes:
    """For exactly `width` threads, each of which ends with `leave`."""

    def __init__(self, width: int) -> None:
        self._calls: list[_Call] = []
        self._barrier, self._all_left = threading.Barrier(width, self._run_calls), False

    def call(self, function: Callable, arguments: tuple) -> Any:
        call = _Call(function, arguments, jax.config.jax_enable_x64, Future())
        self._calls.append(call)
        self._barrier.wait()
        return call.result.result()

    def leave(self) -> None:
        while not self._all_left:
            self._barrier.wait()

    def _run_calls(self) -> None:
        calls, self._calls, self._all_left = self._calls, [], not self._calls
        by_kind = defaultdict(list)
        try:
            for call in calls:
                by_kind[call.kind].append(call)
            for alike in by_kind.values():
                _run_together(alike, self._barrier.parties)
        except Exception as error:
            for call in calls:
                if not call.result.done():
                    call.result.set_exception(error)


def _run_together(calls: list[_Call], width: int) -> None:
    # Spare lanes repeat the first, since another width would compile again.
    first = calls[0]
    arguments = [call.arguments for call in calls] + [first.arguments] * (width - len(calls))
    with jax.enable_x64(first.in_float64):
        stacked = jax.tree.map(lambda *leaves: _stack(leaves), *arguments)
        results = jax.device_get(_mapped(first.function, *stacked))
    for lane, call in enumerate(calls):
        call.result.set_result(jax.tree.map(lambda own, lane=lane: own[lane, ...], results))


@compiled
def _mapped(function: Callable, *arguments: Any) -> Any:
    return eqx.filter_vmap(function)(*arguments)


def _stack(leaves: Sequence[Any]) -> Any:
    if not eqx.is_array(leaves[0]):
        return leaves[0]
    return jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.stack(leaves)


LANES: ContextVar[Lanes | None] = ContextVar("lanes", default=None)


def heavy_step[T](function: Callable[..., T]) -> Callable[..., T]:
    """`compiled`, for a function whose calls from several lanes run as one."""
    alone = compiled(function)

    @functools.wraps(function)
    def step(*arguments: Any) -> T:
        lanes = LANES.get()
        return lanes.call(function, arguments) if lanes else alone(*arguments)

    return step
