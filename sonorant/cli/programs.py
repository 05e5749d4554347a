"""The cache of compiled programs, which JAX fills but neither repairs nor bounds."""

import atexit
import glob
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from sonorant.runtime.eviction import evict, remove

MOST_BYTES = 10**9
_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_FAILURE = r"Error (?:reading|writing) persistent compilation cache entry for '([^']+)'"


def cache_programs() -> None:
    """Keep compiled programs between runs, in the user's own folder if JAX has been given one."""
    import platformdirs

    if _FOLDER not in os.environ:
        folder = platformdirs.user_cache_path("sonorant") / "jax"
        os.environ[_FOLDER] = str(folder)
        atexit.register(_bound, folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    _repair_on_failure(Path(os.environ[_FOLDER]))


def _bound(folder: Path) -> None:
    if "jax" in sys.modules:
        evict(folder.glob("*-cache"), MOST_BYTES)


def _repair_on_failure(folder: Path) -> None:
    """JAX warns of an entry that a full disk cut short, and never replaces it. Once the entries of
    that program are deleted, it compiles and writes them again.
    """
    show = warnings.showwarning

    def show_or_repair(message: Warning | str, *details: Any) -> None:
        if failure := re.match(_FAILURE, str(message)):
            for entry in folder.glob(f"{glob.escape(failure[1])}-*cache"):
                remove(entry)
        else:
            show(message, *details)

    warnings.filterwarnings("always", _FAILURE)
    warnings.showwarning = show_or_repair  # type: ignore[assignment]
