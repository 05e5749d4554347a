"""Checking, before any work is done, that results can be written and will destroy nothing."""

import os
import re
import stat
from collections.abc import Collection, Iterable
from pathlib import Path

from sonorant.runtime.inputs import check_not_input

_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/self/fd/\d+")


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, which is written through.

    It raises if the path can lead nowhere, as in a loop of links.
    """
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) or bool(_DESCRIPTOR.fullmatch(str(path)))


def _check_free(path: Path, overwrite: bool) -> None:
    """Raise if something that is not empty is at `path` and may not be replaced."""
    if overwrite or not path.exists():
        return
    holds_something = any(path.iterdir()) if path.is_dir() else path.stat().st_size > 0
    if holds_something:
        raise FileExistsError(
            f"{path}: already exists; choose another name, or overwrite it (--overwrite)"
        )


def check_run_free(path: Path, overwrite: bool, marker: str, kind: str) -> None:
    """Raise unless a folder may be saved at `path`. Only one of its own `kind`, which holds the
    file `marker`, is ever replaced.
    """
    if is_stream(path):
        raise NotADirectoryError(f"{path}: is a pipe or a device, but {kind} is a folder")
    _check_free(path, overwrite)
    if path.is_file() or (path.is_dir() and any(path.iterdir()) and not (path / marker).exists()):
        raise FileExistsError(f"{path}: is not {kind}, so it will not be overwritten")
    _check_reachable(path)


def _check_reachable(path: Path) -> None:
    nearest = next(parent for parent in path.resolve().parents if parent.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{path}: cannot be made, because {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{path}: cannot be made, because {nearest} is not writable")


def check_folder_free(
    folder: Path, names: Iterable[str], suffixes: Collection[str], overwrite: bool
) -> None:
    paths = (folder / f"{name}.{suffix}" for name in names for suffix in suffixes)
    check_files_free(paths, overwrite)


def check_files_free(paths: Iterable[Path], overwrite: bool, kind: str = "") -> None:
    """Raise unless the files may be written. `kind` is as for `check_not_input`."""
    for path in paths:
        check_not_input(path, kind)
        if is_stream(path):
            continue
        if path.is_dir():
            raise IsADirectoryError(f"{path}: is a folder, but a file is to be written there")
        _check_reachable(path)
        _check_free(path, overwrite)
