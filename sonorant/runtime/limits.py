"""Refusing work that could only end by exhausting the machine."""

GIGABYTE = 10**9
# Any machine has this much, so smaller work need not ask.
_SURELY_AVAILABLE = GIGABYTE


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
