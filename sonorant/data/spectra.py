"""A recording's short-time Fourier transform, a block of frames at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from sonorant.data.formats.audio import to_mono
from sonorant.data.recording import Recording

type Spectra = Complex[np.ndarray, "channels frames bins"]


class ShortTime:
    """Sine windows that are `overlap` hops long, which is an even number."""

    def __init__(self, recording: Recording, hop_seconds: float = 0.01, overlap: int = 4) -> None:
        self.recording, self.hop = recording, round(recording.rate * hop_seconds)
        self.overlap, self.size = overlap, overlap * self.hop
        self.window = np.sqrt(np.hanning(self.size + 1)[:-1]).astype(np.float32)
        self.frequencies = np.fft.rfftfreq(self.size, 1 / recording.rate).astype(np.float32)
        self.count = -(-recording.length // self.hop)

    @property
    def times(self) -> Float[np.ndarray, " frames"]:
        return np.arange(self.count) * self.hop / self.recording.rate

    def spectra(self, first: int, count: int, mono: bool = False) -> Spectra:
        """Frame i is centred on sample i * hop."""
        from scipy.fft import rfft

        start = first * self.hop - self.size // 2
        samples = self.recording.read(start, start + (count - 1) * self.hop + self.size)
        samples = to_mono(samples)[None] if mono else np.ascontiguousarray(samples.T)
        frames = np.lib.stride_tricks.sliding_window_view(samples, self.size, 1)[:, :: self.hop]
        return rfft(frames * self.window)

    def invert(self, spectra: Spectra) -> Float[np.ndarray, "samples channels"]:
        """The samples from the centre of the first frame to that of the one after the last.

        Those within half a window of either end lack some of their frames.
        """
        from scipy.fft import irfft

        frames = irfft(spectra, self.size) * self.window * (2 / self.overlap)
        parts = frames.reshape(*frames.shape[:2], self.overlap, self.hop)
        summed = np.zeros_like(parts[:, :, 0])
        for index in range(self.overlap):
            summed += np.roll(parts[:, :, index], index - self.overlap // 2, 1)
        return summed.reshape(len(frames), -1).T


def mean_power(spectra: Spectra) -> Float[np.ndarray, "frames bins"]:
    return (abs(spectra).astype(float) ** 2).mean(0)


class Block(NamedTuple):
    """Frames from `first` on are read, and answer for those from `start` to `stop`."""

    first: int
    start: int
    stop: int

    @property
    def kept(self) -> slice:
        return slice(self.start - self.first, self.stop - self.first)


def blocks(count: int, size: int, margin: int) -> Iterator[Block]:
    """Cover `count` frames by blocks of `size`, which overlap by two margins or more.

    Only a lone block is ever short of frames. Two frames beyond either end are included.
    """
    spare = max(count + 4 - size, 0)
    steps = math.ceil(spare / (size - 2 * margin))
    firsts = np.linspace(0, spare, steps + 1).round().astype(int) - 2
    edges = [0, *((firsts[1:] + firsts[:-1] + size) // 2).tolist(), count]
    return map(Block, firsts.tolist(), edges[:-1], edges[1:])
