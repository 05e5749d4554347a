"""Which form of a recursion runs: a scan, a fused kernel, or one that is parallel in time.

The last two are for accelerators. Their speed there is unmeasured, so the scan is the default.
"""

import os
from typing import Any

import jax

STRATEGIES = ("scan", "by-shape", "parallel", "fused")
# The fused kernel has a thread for each state, in one warpgroup.
MOST_FUSED_STATES = 128
# Arithmetic per frame that an accelerator does in about the time of one launch.
_FREE_OPERATIONS = 2**20
# About as many threads as a GPU runs at once.
_THREADS = 2**17
VECTOR_WIDTH, MANY_LANES, MOST_UNROLLED_STATES = 8, 24, 12
# LLVM unrolls a loop over 64 lanes or fewer, and then stores their values one by one.
_LANES_ON_A_CPU, _LANES_FOR_PRODUCTS = 72, 48
# In frames times states: for a program that runs often, and for one that mostly waits to compile.
_LEAST_WORK_TO_CUT = {True: 2**16, False: 2**21}
# Running totals in float32 lose digits over longer blocks.
_LEAST_FRAMES_PER_BLOCK, MOST_FRAMES_PER_BLOCK = 64, 8192
_LEAST_FRAMES_IN_PARALLEL = 64
_BLOCKS_PER_LAUNCH = 64


def _checked(name: str) -> str:
    if name not in STRATEGIES:
        raise ValueError(f"the kernel strategy must be one of {STRATEGIES}, not {name!r}")
    return name


# Unlike a plain variable, this is part of the key under which JAX keeps compiled programs.
CURRENT = jax.make_user_context(_checked(os.environ.get("SONORANT_KERNELS", "scan")))
# Whether what is being traced will run so often that its compiling hardly counts.
RUN_OFTEN = jax.make_user_context(True)


def strategy(name: str) -> Any:
    """Choose which form of the HMM and Kalman recursions runs, in kernels and in fits.

    All forms give the same results, up to rounding. Those other than "scan" are meant for
    accelerators. The environment variable `SONORANT_KERNELS` sets the default.

    Args:
        name: "scan", the default, takes one step for each frame. "parallel" uses trees over time.
            "fused" makes each pass of an HMM one GPU kernel, given one transition matrix of up to
            128 states. "by-shape" chooses among them on an accelerator, and is "scan" on a CPU.

    Returns:
        A context manager, within which the choice holds.

    Example:
        ```py
        with strategy("by-shape"):
            fit = sonorant.fit(GaussianHMM(16), data)
        ```
    """
    return CURRENT(_checked(name))


def hmm_form(rows: int, frames: int, states: int, one_matrix: bool) -> str:
    """In parallel, a frame costs `states` times as much, which only few long rows repay."""
    fusible = one_matrix and states <= MOST_FUSED_STATES
    narrow = frames >= _LEAST_FRAMES_IN_PARALLEL and rows * states**3 <= _FREE_OPERATIONS
    form = _chosen("parallel" if narrow and not fusible else "fused")
    return "scan" if form == "fused" and not fusible else form


def blocks_per_row(rows: int, frames: int, states: int, fused: bool) -> int:
    """Cutting rows up adds work and compiling, so it is for those that leave most lanes idle."""
    if fused or on_accelerator():
        lanes = (_THREADS if fused else _FREE_OPERATIONS) // states
    elif rows * frames * states >= _LEAST_WORK_TO_CUT[RUN_OFTEN.value]:
        lanes = _LANES_ON_A_CPU if states <= MOST_UNROLLED_STATES else _LANES_FOR_PRODUCTS
    elif rows >= VECTOR_WIDTH:
        lanes = rows
    else:
        return 1
    most = frames // _LEAST_FRAMES_PER_BLOCK
    blocks = min(max(-(-lanes // rows), -(-frames // MOST_FRAMES_PER_BLOCK)), most)
    if blocks < 2 or rows * blocks < MANY_LANES:
        return 1
    # Blocks that come out even need no padding.
    choices = range(blocks, min(2 * blocks, most) + 1)
    return next((n for n in choices if frames % n == rows * n % VECTOR_WIDTH == 0), blocks)


def has_fused_kernel() -> bool:
    """Pallas compiles it for Hopper and for the data centre's Blackwell."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return capability.partition(".")[0] in ("9", "10")


def kalman_in_parallel(frames: int) -> bool:
    """Cyclic reduction costs only a constant factor, so all but short chains repay it."""
    return _chosen("parallel" if frames >= 32 else "scan") == "parallel"


def _chosen(by_shape: str) -> str:
    if CURRENT.value != "by-shape":
        return CURRENT.value
    return by_shape if on_accelerator() else "scan"


def on_accelerator() -> bool:
    chosen = jax.config.jax_default_device or jax.default_backend()
    return getattr(chosen, "platform", chosen) != "cpu"


def block_factor() -> int:
    """Blocks of work are sized for a CPU's cache, but an accelerator pays for each launch."""
    return _BLOCKS_PER_LAUNCH if on_accelerator() else 1
