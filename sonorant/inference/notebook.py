"""Results as a notebook shows them. Names come from the user's files, so all text is escaped."""

from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas


def paragraph(*sentences: str) -> str:
    return f"<p>{escape(' '.join(sentences))}</p>"


def table(frame: "pandas.DataFrame", number_format: str) -> str:
    return frame.to_html(index=False, border=0, na_rep="", float_format=number_format.format)
