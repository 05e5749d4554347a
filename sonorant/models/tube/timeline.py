"""Recordings laid end to end, and work on their frames in blocks of one compiled shape."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from sonorant.data.recording import Recording
from sonorant.models.tube.hum import find_hum, remove_hum
from sonorant.runtime.threads import in_threads

FRAME_RATE = 100
# Silent frames around each recording, so that no window or context reaches a neighbour.
_GAP = 8


class Signal(NamedTuple):
    """The whole timeline at one sampling rate."""

    samples: Float[np.ndarray, " samples"]
    rate: int

    def windows(self, frames: Int[np.ndarray, " frames"], size: int) -> np.ndarray:
        """`size` samples around each frame, with its centre at `size // 2`."""
        view = sliding_window_view(self.samples, size)
        return view[np.clip(frames * (self.rate // FRAME_RATE) - size // 2, 0, len(view) - 1)]


class Timeline:
    """Each recording has zero mean, unit power and no mains hum. `gains` undo the scaling."""

    def __init__(self, recordings: Sequence[Recording], rate: int) -> None:
        self.recordings = recordings
        counts = np.array([-(-one.length * FRAME_RATE // one.rate) for one in recordings])
        stops = np.cumsum(counts + _GAP)
        self.spans = [slice(stop - count, stop) for stop, count in zip(stops, counts, strict=True)]
        self.num_frames = int(stops[-1]) + _GAP
        self.owner = np.full(self.num_frames, -1)
        for index, span in enumerate(self.spans):
            self.owner[span] = index
        self.gains = np.ones(len(recordings))
        self.hum: dict[int, np.ndarray] = {}
        self.signal = self.at_rate(rate)

    @property
    def valid(self) -> Bool[np.ndarray, " frames"]:
        return self.owner >= 0

    def at_rate(self, rate: int) -> Signal:
        hop = rate // FRAME_RATE
        timeline = np.zeros(self.num_frames * hop, np.float32)

        def lay(index: int) -> None:
            samples = self.recordings[index].mono(rate)
            peak = max(float(samples.max()), -float(samples.min()), 1e-30)
            samples /= peak
            samples -= samples.mean()
            if index not in self.hum:
                # The floor keeps the rounding errors of a constant from being blown up.
                self.gains[index] = peak * max(float(np.sqrt(np.mean(samples**2))), 1e-3)
                self.hum[index] = find_hum(samples, rate)
            remove_hum(samples, rate, self.hum[index])
            place = timeline[self.spans[index].start * hop :][: len(samples)]
            np.multiply(samples, np.float32(peak / self.gains[index]), out=place)

        list(in_threads(lay, range(len(self.recordings))))
        return Signal(timeline, rate)


def in_blocks(function: Callable[[np.ndarray], Any], count: int, size: int, margin: int = 0) -> Any:
    """Join the results of `function` on `count` items, given `size` indices at a time.

    Blocks overlap by a `margin` on each side, whose results are dropped. Indices past either end
    repeat the nearest item. They are too small for XLA to share among cores, so cores take whole
    blocks.
    """
    step = size - 2 * margin

    def run(start: int) -> Any:
        indices = np.clip(np.arange(size) + start - margin, 0, count - 1)
        # JAX's precision is local to a thread.
        with jax.enable_x64(False):
            return jax.tree.map(np.asarray, function(indices))

    starts, joined = range(0, count, step), None
    for start, block in zip(starts, in_threads(run, starts), strict=True):
        if joined is None:
            joined = jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), block)
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(block), strict=True):
            whole[start : start + step] = part[margin:][: min(step, count - start)]
    return joined


def stretch_starts(frames: Int[np.ndarray, " frames"]) -> Bool[np.ndarray, " frames"]:
    """Which of some rising frame numbers begin a stretch of consecutive ones."""
    return np.diff(frames, prepend=-2) > 1


def around(starts: Bool[np.ndarray, " frames"], reach: int) -> Int[np.ndarray, "frames window"]:
    """A window around each frame, mirrored at the ends of the frame's own stretch."""
    frames, firsts = np.arange(len(starts))[:, None], np.flatnonzero(np.r_[True, starts[1:]])
    stretch = np.searchsorted(firsts, frames, "right") - 1
    first, last = firsts[stretch], np.r_[firsts[1:], len(starts)][stretch] - 1
    near = first + abs(frames + np.arange(-reach, reach + 1) - first)
    return np.maximum(last - abs(last - near), first)


def take[T](arrays: T, indices: Any) -> T:
    return jax.tree.map(lambda array: array[indices], arrays)


def joined[T](parts: Sequence[T]) -> T:
    return jax.tree.map(lambda *own: np.concatenate(own), *parts)


def batches(recordings: Sequence[Recording], seconds: float = 120) -> Iterator[list[Recording]]:
    """Consecutive recordings that are worth a timeline together."""
    batch: list[Recording] = []
    duration = 0.0
    for recording in recordings:
        if batch and duration + recording.duration > seconds:
            yield batch
            batch, duration = [], 0.0
        batch.append(recording)
        duration += recording.duration
    yield batch
