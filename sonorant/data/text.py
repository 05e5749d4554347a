"""Text files that people write, and the paths that they name."""

import unicodedata
from pathlib import Path

from sonorant.data.limits import check_file_size


def read_text(path: Path) -> str:
    check_file_size(path, advice="split it or save it as .npy")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path}: is not UTF-8 text; save it again as UTF-8")
    return text


def numbered_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return {number: line for number, line in lines if line}


def locate(name: str, *folders: Path) -> Path:
    """The first reading of a path that names a file. Windows writes other slashes, and macOS
    other accents.
    """
    forward = name.replace("\\", "/")
    accents = (unicodedata.normalize(form, forward) for form in ("NFC", "NFD"))
    spellings = dict.fromkeys([name, forward, *accents])
    options = [folder / Path(text).expanduser() for folder in folders for text in spellings]
    return next(filter(Path.is_file, options), options[0])
