"""The records of a fit's loops, kept in a file. `resumable.py` says how they are used."""

import functools
import itertools
import json
import shutil
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sonorant.kernels.keys import key_of
from sonorant.runtime.compiled import code_digest
from sonorant.runtime.devices import Sharding, is_key, to_host
from sonorant.runtime.notices import notify
from sonorant.runtime.resumable import SCOPE, Record, Scope, Stopped, setting
from sonorant.runtime.spool import Spool
from sonorant.runtime.store import DAMAGE, write_member
from sonorant.runtime.writing import atomically

# Writing waits at least this many times as long as it last took.
_WRITING_SHARE = 20


class Checkpoint:
    """A file in `folder`, written every `seconds`.

    It is named by the digest of its job and of the code, so no other fit can pick it up.
    """

    def __init__(
        self, folder: Path, seconds: float, digest: Callable[[], str], sharding: Sharding
    ) -> None:
        self.folder, self.seconds, self.digest, self.sharding = folder, seconds, digest, sharding
        self.records: dict[str, Record] = {}
        self.due, self.writing = time.monotonic() + seconds, threading.Lock()

    @functools.cached_property
    def path(self) -> Path:
        return self.folder / f"{self.digest()}-{code_digest()}.npz"

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Resume from the file if there is one, and write it again on leaving."""
        if self.sharding.agreed(self.folder.is_dir() and self.path.exists()):
            self._read()
        scope = Scope(self.records, np.random.default_rng(0), self._on_turn, itertools.count())
        try:
            with setting(SCOPE, scope):
                yield
        except (KeyboardInterrupt, Stopped):
            # Processes are not interrupted together, so they could not gather their arrays.
            if not self.sharding.spans_processes:
                self._write()
            raise
        self._write()

    def _on_turn(self) -> None:
        if self.sharding.agreed(time.monotonic() >= self.due) and self.writing.acquire(False):
            try:
                self._write()
            finally:
                self.writing.release()

    def _write(self) -> None:
        began = time.monotonic()
        if not self.sharding.leads:
            # Arrays that span processes are gathered by all of them together.
            _encode(self.records, lambda _: "")
            return
        try:
            with atomically(self.path) as draft, zipfile.ZipFile(draft, "w") as archive:
                # It lies beside the fit's folder, and so outside that folder's protection.
                draft.chmod(0o600)

                def store(array: np.ndarray) -> str:
                    name = str(len(archive.filelist))
                    write_member(archive, name, array)
                    return name

                archive.writestr("records.json", json.dumps(_encode(self.records, store)))
        except OSError as error:
            if self.sharding.spans_processes:
                raise
            notify(f"No checkpoint could be written in {self.folder}: {error.strerror}.")
        now = time.monotonic()
        wait = max(self.seconds, _WRITING_SHARE * (now - began)) if self.seconds else 0
        self.due = now + wait

    def _read(self) -> None:
        try:
            with self.path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                self.records = _decode(json.loads(archive["records.json"]), archive)
        except DAMAGE as error:
            notify(f"{self.path} is damaged ({error}), so the fit starts afresh.")
        else:
            notify(f"Resuming from a checkpoint in {self.folder}.")


def discard(folder: str | Path | None, digest: str) -> None:
    """Remove a job's checkpoints, with any that a crash left half written."""
    if folder is not None:
        for path in Path(folder).glob(f"*{digest}-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def folder_beside(out: Path) -> Path:
    """Where a command keeps its checkpoints until `out` is saved."""
    return out.resolve().with_name(f"{out.resolve().name}.checkpoint")


def tidy_beside(out: Path, digest: str) -> None:
    discard(folder_beside(out), digest)
    # The folder stays if it holds the checkpoint of another job.
    with suppress(OSError):
        folder_beside(out).rmdir()


def _encode(value: Any, store: Callable[[np.ndarray], str]) -> Any:
    """A value as JSON, in which arrays are the names that `store` gives them."""
    if is_key(value):
        return {"key": store(to_host(jax.random.key_data(value)))}
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return {"array": store(np.asarray(to_host(value)))}
    if isinstance(value, dict):
        # Other threads may be adding records.
        return {"dict": {name: _encode(item, store) for name, item in value.copy().items()}}
    if not isinstance(value, list | tuple | Spool):
        return value
    items = [_encode(item, store) for item in value]
    if hasattr(value, "_fields"):
        return {"named": [type(value).__module__, type(value).__name__, items]}
    return {type(value).__name__: items}


def _decode(value: Any, arrays: Mapping[str, Any]) -> Any:
    match value:
        case {"key": name}:
            return key_of(arrays[name])
        case {"array": name}:
            return arrays[name]
        case {"dict": items}:
            return {name: _decode(item, arrays) for name, item in items.items()}
        case {"named": [module, name, items]}:
            # Nothing is imported or called, so a checkpoint cannot run code.
            kind = vars(sys.modules[module])[name]
            return tuple.__new__(kind, [_decode(item, arrays) for item in items])
        case {"list": items} | {"tuple": items} | {"Spool": items}:
            kind = list if "list" in value else tuple if "tuple" in value else Spool
            return kind(_decode(item, arrays) for item in items)
    return value
