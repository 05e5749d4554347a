"""What a column's name and values say about its part in a table."""

import re
import unicodedata

import numpy as np
from jaxtyping import Bool, Float

_CLOCK = re.compile(r"(?:t|times?|timestamp|seconds|secs?)(?:_?[(\[]?(s|secs?|seconds|ms)[)\]]?)?")
_COUNTER = re.compile(
    r"|(time|timestamp|date|datetime|frame|index|idx|row|sample|step|tstep|timestep|unnamed:)"
    r"(_?[(\[]?(id|index|number|no|us|ms|0)[)\]]?)?"
)


def column_key(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return "_".join(plain.replace("-", " ").replace("_", " ").split())


def ticks_per_second(name: str) -> int | None:
    """1 for a name such as `time`, 1000 for `time (ms)`, and None if it is not a clock's."""
    match = _CLOCK.fullmatch(column_key(name))
    return match and (1000 if match[1] == "ms" else 1)


def is_counter(name: str) -> bool:
    """Whether the name is that of a time, a date or a row number."""
    return bool(ticks_per_second(name) or _COUNTER.fullmatch(column_key(name)))


def rises_evenly(values: Float[np.ndarray, "rows *columns"], least: int) -> Bool[np.ndarray, "..."]:
    """Which columns rise like a clock, over at least `least` steps."""
    steps = np.diff(values, axis=0)
    if len(steps) < least:
        return np.zeros(values.shape[1:], bool)
    return (steps[0] > 0) & np.isclose(steps, steps[0], rtol=1e-3, atol=0).all(0)
