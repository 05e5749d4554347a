"""What a recording adds and takes away: its noise floor, and the band that it passes."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sonorant.models.tube.spectrum import CEILING, RATE
from sonorant.models.tube.timeline import FRAME_RATE, Signal

_WINDOW = 256
_MOST_FRAMES = 400
FREQUENCIES = np.fft.rfftfreq(_WINDOW, 1 / RATE)


class Channel(NamedTuple):
    """`noise` is scaled so that white noise of variance v reads v, at `FREQUENCIES`.

    `band` has the lowest and the highest frequency that the recording passes, in Hz.
    """

    noise: Float[np.ndarray, " bins"]
    band: Float[np.ndarray, " 2"]


def thin(frames: np.ndarray, most: int = _MOST_FRAMES) -> np.ndarray:
    """At most so many of the frames, evenly spaced."""
    return frames[:: max(1, math.ceil(len(frames) / most))]


def triangles(frequencies: np.ndarray, corner: float, density: float) -> np.ndarray:
    """Overlapping bands, as (bands, bins), that sum to one and widen above `corner` Hz."""
    place = np.log1p(frequencies / corner)
    steps = int(density * place[-1]) + 1
    distance = place * (steps / place[-1]) - np.arange(steps + 1)[:, None]
    return np.maximum(0, 1 - np.abs(distance), dtype=np.float32)


def quiet_frames(
    power: Float[np.ndarray, " frames"], voiced: Bool[np.ndarray, " frames"]
) -> np.ndarray:
    """The frames that hold only background, leaving out digital silence. There may be none."""
    from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

    # Judging a frame by its surroundings avoids picking the noise's own lulls.
    steady = uniform_filter1d(power.astype(float), 7)
    live = minimum_filter1d(power, 7) > 1e-10 * power.max()
    free = live & ~maximum_filter1d(voiced, 5)
    if not free.any():
        return np.flatnonzero(free)
    return np.flatnonzero(free & (steady <= 1.6 * np.quantile(steady[live], 0.08)))


def _mean_spectrum(signal: Signal, frames: np.ndarray) -> np.ndarray:
    window = np.blackman(_WINDOW)
    spectra = np.fft.rfft(signal.windows(thin(frames), _WINDOW) * window)
    return (abs(spectra) ** 2).mean(0) / (window @ window) + 1e-20


def _band(speech: np.ndarray, rate: int, pitch: float) -> np.ndarray:
    """A filter's edge is a cliff, steeper and deeper than a vocal tract makes."""
    from scipy.ndimage import uniform_filter1d

    def level(low: float, high: float) -> float:
        return speech[(low <= FREQUENCIES) & (high > FREQUENCIES)].mean()

    top, reach = min(CEILING, 0.45 * rate), 13
    beyond = np.maximum.accumulate(speech[::-1])[::-1][reach:]
    below = uniform_filter1d(speech, reach, origin=reach // 2)[:-reach]
    cliffs = FREQUENCIES[:-reach][(beyond < 1e-3 * below) & (FREQUENCIES[:-reach] > 3000)]
    top = min(top, cliffs[0] + 200) if len(cliffs) else top
    lows = level(60, 250) / level(300, 900)
    cut = (pitch < 190 and lows < 0.01) or (pitch < 260 and top < 3900 and lows < 0.1)
    return np.array([300 if cut else 0, top], np.float32)


def frame_powers(signal: Signal, span: slice) -> Float[np.ndarray, " frames"]:
    """The mean square over 20 ms around each frame."""
    hop = signal.rate // FRAME_RATE
    blocks = signal.samples[(span.start - 1) * hop : span.stop * hop].reshape(-1, hop)
    powers = np.einsum("fs,fs->f", blocks, blocks) / hop
    return (powers[:-1] + powers[1:]) / 2


def estimate_channel(signal: Signal, span: slice, f0: np.ndarray, rate: int) -> Channel:
    """`f0` covers the recording's `span` of the timeline, and is NaN where unvoiced."""
    voiced = np.isfinite(f0)
    quiet = quiet_frames(frame_powers(signal, span), voiced)
    spoken = np.flatnonzero(voiced) if voiced.any() else np.arange(len(f0))
    speech = _mean_spectrum(signal, span.start + spoken)
    band = _band(speech, rate, float(np.median(f0[voiced])) if voiced.any() else np.inf)
    if len(quiet):
        noise = _mean_spectrum(signal, span.start + quiet)
        return Channel(np.convolve(np.pad(noise, 2, "edge"), np.ones(5) / 5, "valid"), band)
    # With no pause to go by, the deepest valley of the spectrum bounds white noise.
    return Channel(np.full_like(speech, speech[(band[1] > FREQUENCIES)][8:].min()), band)


def above_background(powers: np.ndarray, channel: Channel) -> Bool[np.ndarray, " frames"]:
    """The frames that may hold speech. A held whisper has no pause, and so all of it may."""
    from scipy.ndimage import maximum_filter1d

    noise, loudest = channel.noise.mean(), maximum_filter1d(powers, 5 * FRAME_RATE)
    floor = np.where(loudest > 5 * noise, 3 * noise, 0)
    return powers > np.maximum(floor, 3e-4 * loudest + 1e-12)


def highest_resonance(channel: Channel, rate: int) -> float:
    """Linear prediction can use a little more of a full band than the harmonics do."""
    top = float(channel.band[1])
    return 5500.0 if top == CEILING and rate >= RATE else 100.0 * round(top / 100)
