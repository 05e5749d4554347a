"""Timing and reporting shared by the benchmarks."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment


def race(*contenders, rounds=7, budget=4.0):
    """Median warm milliseconds of each function. They take turns, so drift hits all alike."""
    for contender in contenders:
        jax.block_until_ready(contender())
    times = [[] for _ in contenders]
    began = time.perf_counter()
    while len(times[0]) < 3 or (len(times[0]) < rounds and time.perf_counter() - began < budget):
        for contender, record in zip(contenders, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(contender())
            record.append(time.perf_counter() - start)
    return [1000 * float(np.median(record)) for record in times]


class Usage(NamedTuple):
    seconds: float
    gigabytes: float


def whole_process(*arguments, cache=None):
    """Run Python with the arguments, and with an empty compilation cache unless one is given."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as said:
        environment = os.environ | {
            "XDG_CACHE_HOME": cache or empty,
        }
        began = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, stdout=said, stderr=said)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            said.seek(0)
            sys.exit(f"{command} failed:\n{said.read()}")
        return Usage(time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9)


def cold_and_warm(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        return [whole_process(*arguments, cache=cache) for _ in range(2)]


def header(*columns):
    device = jax.devices()[0]
    print(
        f"\n{device.device_kind}, {platform.machine()}, {os.cpu_count()} cores, "
        f"jax {jax.__version__}\n"
    )
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    text = [
        (f"{cell:.3g}" if abs(cell) < 100 else f"{cell:.0f}") if isinstance(cell, float) else cell
        for cell in cells
    ]
    print("| " + " | ".join(map(str, text)) + " |", flush=True)


def corpus(name):
    root = os.environ.get("SONORANT_DATA")
    if not root or not (Path(root) / name).is_dir():
        sys.exit(f"Set SONORANT_DATA to a folder that holds the corpus {name}.")
    return Path(root) / name


def hamming(found, truth):
    """The share of frames labelled wrongly under the best one-to-one matching."""
    found, truth = np.hstack(found), np.hstack(truth)
    overlap = np.zeros((found.max() + 1, truth.max() + 1))
    np.add.at(overlap, (found, truth), 1)
    return 1 - overlap[linear_sum_assignment(overlap, maximize=True)].sum() / len(truth)
