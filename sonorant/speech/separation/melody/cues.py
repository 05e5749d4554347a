"""What the tracker hears: spectra on a logarithmic frequency axis, at no particular level."""

import functools

import numpy as np
from jaxtyping import Float

from sonorant.data.recording import Recording
from sonorant.data.spectra import ShortTime
from sonorant.speech.separation.melodies import hertz

HOP_SECONDS = 0.02
STEPS_PER_SEMITONE = 3
# MIDI numbers: 65 Hz to 1036 Hz for the pitches, and up to 7.8 kHz for the bands.
NOTES = 36 + np.arange(48 * STEPS_PER_SEMITONE) / STEPS_PER_SEMITONE
BANDS = 36 + np.arange(83 * STEPS_PER_SEMITONE) / STEPS_PER_SEMITONE
NUM_CUES = 5
_FLOOR = 2e-3


@functools.lru_cache(8)
def _filters(spacing: float, bins: int) -> Float[np.ndarray, "bins bands"]:
    """Triangles that interpolate where the bins are wider than the bands, and pool elsewhere."""
    centres = hertz(BANDS) / spacing
    widths = np.maximum(1, np.gradient(centres))
    distance = np.arange(min(bins, int(centres[-1] + widths[-1]) + 1))[:, None] - centres
    return np.maximum(0, 1 - abs(distance) / widths, dtype=np.float32)


def _magnitudes(transform: ShortTime, first: int, count: int) -> Float[np.ndarray, "frames bands"]:
    filters = _filters(float(transform.frequencies[1]), len(transform.frequencies))
    spectra = transform.spectra(first, count, mono=True)[0, :, : len(filters)]
    # In these units float32 holds the power of any recording.
    magnitudes = abs(spectra) / (abs(spectra).max() + np.float32(1e-30))
    return np.sqrt(magnitudes**2 @ filters)


def measure(
    recording: Recording, first: int, count: int
) -> tuple[Float[np.ndarray, "frames bands cues"], np.ndarray]:
    """The cues of `count` frames, and which of them hold any sound.

    Levels through 80 ms and 40 ms windows are set against the loudness of all these frames. The
    first is also set against the bands around it, and against what is usual in its own band.
    """
    from scipy.ndimage import uniform_filter1d

    long, short = (
        _magnitudes(ShortTime(recording, HOP_SECONDS, overlap), first, count) for overlap in (4, 2)
    )
    audible = long.max(1) > 1e-5
    if not audible.any():
        return np.zeros((*long.shape, NUM_CUES), np.float32), audible
    long, short = (
        part / (np.sqrt(np.mean(part[audible] ** 2)) + 1e-9) + _FLOOR for part in (long, short)
    )
    level = np.log(long)
    cues = [
        level / 2 + 0.5,
        np.log(short) / 2 + 0.5,
        level - uniform_filter1d(level, 19, 1),
        level - np.median(level[audible][::2], 0),
        np.sqrt(long) - 0.7,
    ]
    return np.stack(cues, -1) * audible[:, None, None], audible
