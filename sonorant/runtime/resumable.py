"""Loops that can be stopped and taken up again, which is how a checkpoint works.

Every long loop in the package has this form:

    state = iterate(step, state, finished)

After each step, its state and that of the random generator are recorded. A checkpoint is those
records in a file. To resume, the same code runs again from the top: each loop finds its record,
by the order in which the loops began, and carries on from it. A loop that had finished returns at
once. Loops may nest, and when an outer step ends, the records of the loops within it are dropped.

So a step may change nothing but its own state and the fit's generator.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np


class Record(NamedTuple):
    """A loop after its last whole turn, and by position the loops that its next turn has begun."""

    state: Any
    random: Any
    inner: dict[str, "Record"]


class Scope(NamedTuple):
    """One turn of a loop. `on_turn` is called whenever a record changes."""

    records: dict[str, Record]
    rng: np.random.Generator
    on_turn: Callable[[], None]
    places: Iterator[int]

    def claim(self, state: Any) -> tuple[str, Record]:
        """The record of the next loop, which begins at `state` unless it has run before."""
        place = str(next(self.places))
        fresh = Record(state, self.rng.bit_generator.state, {})
        return place, self.records.setdefault(place, fresh)

    def within(self, record: Record) -> "Scope":
        return self._replace(records=record.inner, places=itertools.count())


class Stopped(BaseException):
    """Ends a thread whose work is no longer wanted."""


SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)
STOPS: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


@contextmanager
def setting[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def iterate[S](step: Callable[[S], S], state: S, finished: Callable[[S], Any]) -> S:
    """Apply `step` until the state is `finished`.

    `step` may change nothing but the fit's generator. The state may nest arrays, numbers, text,
    lists, dicts and tuples.
    """
    scope = SCOPE.get()
    if scope:
        place, record = scope.claim(state)
        state, scope.rng.bit_generator.state = record.state, record.random
    while not finished(state):
        if any(stop.is_set() for stop in STOPS.get()):
            raise Stopped
        with setting(SCOPE, scope and scope.within(record)):
            state = step(state)
        if scope:
            record = scope.records[place] = Record(state, scope.rng.bit_generator.state, {})
            scope.on_turn()
    return state


def once[T](compute: Callable[[], T]) -> T:
    """`compute()`, whose result replaces the records of the loops inside it."""
    found: list[T] = []
    return iterate(lambda _: [compute()], found, len)[0]


def branch[T](
    task: Callable[[np.random.Generator], T], rng: np.random.Generator
) -> Callable[[], T]:
    """`task(rng)` with a record of its own, so that it may run at any time and in any thread."""
    parent = SCOPE.get()
    scope = parent and parent.within(parent.claim(None)[1])._replace(rng=rng)

    def run() -> T:
        with setting(SCOPE, scope):
            return once(lambda: task(rng))

    return run
