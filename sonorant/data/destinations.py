"""Checking, before any work is done, that results can be written and will destroy nothing."""

from collections.abc import Collection, Iterable
from pathlib import Path


def _check_free(path: Path, overwrite: bool) -> None:
    """Raise if something that is not empty is at `path` and may not be replaced."""
    if (
        not overwrite
        and path.exists()
        and (any(path.iterdir()) if path.is_dir() else path.stat().st_size)
    ):
        raise FileExistsError(
            f"{path}: already exists; choose another name, or overwrite it (--overwrite)"
        )


def check_run_free(path: Path, overwrite: bool, marker: str, kind: str) -> None:
    """Raise unless a folder may be saved at `path`. Only one of its own `kind`, which holds the
    file `marker`, is ever replaced.
    """
    _check_free(path, overwrite)
    if path.is_file() or (path.is_dir() and any(path.iterdir()) and not (path / marker).exists()):
        raise FileExistsError(f"{path}: is not {kind}, so it will not be overwritten")
    _check_reachable(path)


def _check_reachable(path: Path) -> None:
    blocker = next(parent for parent in path.resolve().parents if parent.exists())
    if not blocker.is_dir():
        raise NotADirectoryError(f"{path}: cannot be made, because {blocker} is a file")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def check_folder_free(
    folder: Path,
    names: Iterable[str],
    suffixes: Collection[str],
    overwrite: bool,
    inputs: Iterable[Path] = (),
) -> None:
    paths = (folder / f"{name}.{suffix}" for name in names for suffix in suffixes)
    check_files_free(paths, overwrite, inputs)


def check_files_free(paths: Iterable[Path], overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise unless the files may be written. The `inputs`, and what they hold, never may."""
    kept = {_identity(path) for path in inputs if path.exists()}
    for path in paths:
        if kept and path.is_file() and kept & set(map(_identity, [path, *path.resolve().parents])):
            raise ValueError(f"{path}: is an input, which would be lost; choose another name")
        if path.is_dir():
            raise IsADirectoryError(f"{path}: is a folder, but a file is to be written there")
        _check_reachable(path)
        _check_free(path, overwrite)
