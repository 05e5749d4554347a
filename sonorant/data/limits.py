"""Refusing work that could only end by exhausting the machine."""

from pathlib import Path

GIGABYTE = 10**9
# Any machine has this much, so smaller work need not ask.
_SURELY_AVAILABLE = GIGABYTE


def check_file_size(path: Path, most: int = 2**31, advice: str = "split it") -> None:
    """Raise if a file that is to be read whole has more than `most` bytes."""
    if path.stat().st_size > most:
        size = f"{most >> 30} GiB" if most >> 30 else f"{most >> 20} MiB"
        raise ValueError(f"{path}: is over {size}; {advice}")


def check_room(needed: float, what: str, advice: str, available: int | None = None) -> None:
    """Raise if `what` needs more bytes than are `available`, by default in the whole machine."""
    if needed <= _SURELY_AVAILABLE:
        return
    import psutil

    available = available or psutil.virtual_memory().total
    if needed > available:
        raise MemoryError(
            f"{what} needs about {needed / GIGABYTE:.0f} GB of memory, but there are only "
            f"{available / GIGABYTE:.0f}; {advice}"
        )
