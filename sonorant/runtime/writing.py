"""Writing files so that nothing is ever half-written."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sonorant.runtime.destinations import is_stream
from sonorant.runtime.inputs import check_not_input, note_output


@contextmanager
def atomically(path: Path, kind: str = "") -> Iterator[Path]:
    """A scratch path for a file or folder, which takes the place of `path` once it is complete.

    Every result is written through here. It replaces no input (see `check_not_input` for `kind`),
    keeps the permissions of what it replaces, and carries over whatever else a folder held.
    """
    check_not_input(path, kind)
    if is_stream(path):
        # Writers may seek, which a pipe cannot.
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, "new"))
            with draft.open("rb") as source, path.open("ab") as stream:
                shutil.copyfileobj(source, stream)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    draft, previous = scratch / "new", scratch / "previous"
    try:
        yield draft
        places = {new: path / new.relative_to(draft) for new in [*draft.rglob("*"), draft]}
        for new, place in places.items():
            check_not_input(place, kind)
            if new.is_file():
                with new.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if place.exists():
                _inherit_access(place, new)
        # A folder cannot be renamed onto one that holds files.
        if draft.is_dir() and path.is_dir():
            path.rename(previous)
        draft.replace(path)
        for entry in previous.iterdir() if previous.exists() else ():
            if not (path / entry.name).exists():
                entry.rename(path / entry.name)
    except BaseException:
        if previous.exists() and not path.exists():
            previous.rename(path)
        if not previous.exists():
            shutil.rmtree(scratch)
        raise
    shutil.rmtree(scratch)
    for place in places.values():
        note_output(place)


def _inherit_access(old: Path, new: Path) -> None:
    """Give `new` the group, owner, mode and access lists of `old`, as far as the user may."""
    status = old.stat()
    with suppress(OSError, AttributeError):  # Windows has no chown.
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # Some disks have no modes.
        shutil.copystat(old, new)
        os.utime(new)
