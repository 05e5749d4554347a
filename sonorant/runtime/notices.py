"""Things that the user should know, but that do not stop the work."""

import warnings
from collections.abc import Sequence


class SonorantWarning(UserWarning):
    """The category of every notice."""


def notify(message: str) -> None:
    warnings.warn(message, SonorantWarning, stacklevel=3)


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first few items as a phrase."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest
