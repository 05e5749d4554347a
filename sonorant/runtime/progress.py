"""Progress bars on standard error."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress_bar(progress: bool | None, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """If `progress` is None, the bar shows only in a terminal or notebook."""
    return tqdm(items, disable=None if progress is None else not progress, leave=False, **options)


def begin_stage(bar: tqdm, title: str, total: int | None = None) -> None:
    bar.set_description(title, refresh=False)
    bar.set_postfix(refresh=False)
    bar.total = total
    bar.reset()
