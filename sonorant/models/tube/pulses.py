"""The glottal pulses themselves, as peaks of the residual of linear prediction."""

import numpy as np
from jaxtyping import Float

from sonorant.models.tube import resonances
from sonorant.models.tube.spectrum import RATE
from sonorant.models.tube.timeline import FRAME_RATE, Signal, around, in_blocks, stretch_starts

HOP = RATE // FRAME_RATE
_ORDER = 14
# From a periodogram to its autocorrelations, by the trapezoid rule.
_ANGLES = 2 * np.pi / RATE * np.outer(resonances.FREQUENCIES, np.arange(_ORDER + 1))
_LAGS = np.cos(_ANGLES)
_LAGS[[0, -1]] /= 2
# The bins of the first formants, 250 to 2,500 Hz, and those of frication, 3,000 to 5,500 Hz.
_BANDS = np.float32(np.digitize(resonances.FREQUENCIES, [250, 2500, 3000, 5500])[:, None] == [1, 3])


def residuals(signal: Signal, frames: np.ndarray, floor: float) -> Float[np.ndarray, "frames hop"]:
    """The 10 ms around each frame, with its spectral envelope taken out.

    Whatever lies below the share `floor` of the mean power is not lifted.
    """

    def block(i: np.ndarray) -> np.ndarray:
        correlations = (resonances.periodograms(signal, frames[i]) @ _LAGS).T.copy()
        correlations[0] *= 1 + floor
        taps = resonances.predictors(correlations, _ORDER).astype(np.float32)
        samples = signal.windows(frames[i], HOP + 2 * _ORDER)
        delayed = (samples[:, _ORDER - lag :][:, :HOP] for lag in range(_ORDER + 1))
        return np.sum([tap[:, None] * part for tap, part in zip(taps, delayed, strict=True)], 0)

    return in_blocks(block, len(frames), 256)


def creak_cues(signal: Signal, frames: np.ndarray) -> Float[np.ndarray, "frames 2"]:
    """The residual's kurtosis over 30 ms, which is 3 for noise and far more for sparse pulses; and
    the power of the first formants' band over that of frication's.
    """
    squares = residuals(signal, frames, 1e-5).astype(float) ** 2
    near = around(stretch_starts(frames), 1)
    second, fourth = (part.mean(1)[near].mean(1) for part in (squares, squares**2))
    low, high = in_blocks(
        lambda i: resonances.periodograms(signal, frames[i]) @ _BANDS, len(frames), 256
    ).T
    return np.stack([fourth / (second**2 + 1e-60), low / (high + 1e-20)], 1, dtype=np.float32)
