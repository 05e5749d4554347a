"""Timing and reporting shared by the benchmarks."""

import os
import platform
import sys
import time
from pathlib import Path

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
