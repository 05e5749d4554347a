"""Things that the user should know, but that do not stop the work."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_RECORDS: ContextVar[tuple[list[str], ...]] = ContextVar("records", default=())


class SonorantWarning(UserWarning):
    """The category of every notice: something to know of, which does not stop the work.

    Example:
        ```py
        warnings.simplefilter("error", sonorant.SonorantWarning)  # stop at the first notice
        ```
    """


def notify(message: str) -> None:
    for record in _RECORDS.get():
        record.append(message)
    warnings.warn(message, SonorantWarning, stacklevel=3)


@contextmanager
def recorded_notices() -> Iterator[list[str]]:
    """A list that gains each notice given within the block, whatever the warning filters."""
    record: list[str] = []
    token = _RECORDS.set((*_RECORDS.get(), record))
    try:
        yield record
    finally:
        _RECORDS.reset(token)


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first few items as a phrase."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest
