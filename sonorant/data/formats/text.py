"""Text files that people write, and the paths that they name."""

import unicodedata
from pathlib import Path

from sonorant.runtime.inputs import MOST_BYTES, note_input, read_input


def read_text(path: Path, most_bytes: int = MOST_BYTES, advice: str = "split it") -> str:
    return as_unicode(read_input(path, most_bytes, advice), path)


def as_unicode(content: bytes, path: Path) -> str:
    """UTF-8, UTF-16 with its mark, or Windows-1252, with plain line ends."""
    from bs4.dammit import UnicodeDammit

    if not content:
        # The library would log a complaint.
        return ""
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError(f"{path}: is not plain text; save it again as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(path: Path, most_bytes: int = MOST_BYTES) -> dict[int, str]:
    """The lines that are not blank."""
    lines = enumerate(map(str.strip, read_text(path, most_bytes).split("\n")), 1)
    return {number: line for number, line in lines if line}


def locate(name: str, *folders: Path) -> Path:
    """The first reading of a path that names a file. Windows writes other slashes, and macOS
    other accents.
    """
    forward = name.replace("\\", "/")
    accents = (unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))
    spellings = dict.fromkeys([name, forward, *accents])
    options = [folder / Path(text).expanduser() for folder in folders for text in spellings]
    found = next(filter(Path.is_file, options), options[0])
    # A listed file is an input, whether or not the command comes to open it.
    note_input(found)
    return found
