"""Which form of a recursion runs: a scan, a fused kernel, or one that is parallel in time.

The last two are for accelerators. Their speed there is unmeasured, so the scan is the default.
"""

import os
from typing import Any

import jax
import numpy as np

STRATEGIES = ("scan", "by-shape", "parallel", "fused")
# Arithmetic per frame that an accelerator does in about the time of one launch.
_FREE_OPERATIONS = 2**16
_BLOCKS_PER_LAUNCH = 64
_LEAST_FRAMES_IN_PARALLEL = 2048
_MOST_STATES_IN_REGISTERS = 32


def _checked(name: str) -> str:
    if name not in STRATEGIES:
        raise ValueError(f"the kernel strategy must be one of {STRATEGIES}, not {name!r}")
    return name


# Unlike a plain variable, this is part of the key under which JAX keeps compiled programs.
CURRENT = jax.make_user_context(_checked(os.environ.get("SONORANT_KERNELS", "scan")))


def strategy(name: str) -> Any:
    """A context in which kernels and fits use one of `STRATEGIES`."""
    return CURRENT(_checked(name))


def hmm_form(rows: int, frames: int, states: int, dtype: Any) -> str:
    """In parallel, a frame costs `states` times as much, which only few long rows repay."""
    narrow = frames >= _LEAST_FRAMES_IN_PARALLEL and rows * states**3 <= _FREE_OPERATIONS
    form = _chosen("parallel" if narrow else "fused")
    fits = states <= _MOST_STATES_IN_REGISTERS and dtype == np.float32
    return "scan" if form == "fused" and not fits else form


def kalman_in_parallel(frames: int) -> bool:
    """Cyclic reduction costs only a constant factor, so all but short chains repay it."""
    return _chosen("parallel" if frames >= 32 else "scan") == "parallel"


def _chosen(by_shape: str) -> str:
    if CURRENT.value != "by-shape":
        return CURRENT.value
    return by_shape if on_accelerator() else "scan"


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def block_factor() -> int:
    """Blocks of work are sized for a CPU's cache, but an accelerator pays for each launch."""
    return _BLOCKS_PER_LAUNCH if on_accelerator() else 1
