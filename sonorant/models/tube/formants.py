"""Each frame's formants with their intervals, whether or not it has a pitch, and its phonation."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.tube.numbering import COUNT, UNSEEN, Numbered
from sonorant.models.tube.result import Formants
from sonorant.models.tube.shapes import NUMBERED_BANDWIDTHS, Fitted, pole_error
from sonorant.models.tube.timeline import around

# Without a pitch, a frame has formants if F1 to F3 are narrower than this, in Hz, on average.
_WIDEST = 330
# Noise excites a pole about as unevenly as harmonics this far apart.
_PITCH_OF_NOISE = 220
_BANDWIDTH_ERROR = 0.35
# In Hz: ripples in the source's spectrum that no fit can tell from the tract's.
_SOURCE_ERROR = np.array([16, 6, 6, 6], np.float32)


class Sounding(NamedTuple):
    """What is known of the frames that hold more than background."""

    numbered: Numbered
    f0: Float[np.ndarray, " frames"]
    voiced_probability: Float[np.ndarray, " frames"]
    starts: Bool[np.ndarray, " frames"]
    labelled: Bool[np.ndarray, " frames"]
    cues: Float[np.ndarray, "frames 2"]
    usual_pitch: Float[np.ndarray, " frames"]


def _smoothed(formants: np.ndarray, near: np.ndarray) -> np.ndarray:
    """A weighted mean of each frame's log formants with those `near` it, unless they leap."""
    gaps = formants[near] - formants[:, None]
    weights = np.array([1, 3, 4, 3, 1], np.float32)[:, None] * (abs(gaps) < 0.15)
    return formants + (weights * gaps).sum(1) / weights.sum(1)


def _over(value: np.ndarray, limit: np.ndarray | float, softness: float) -> np.ndarray:
    """Near 1 where a positive value is over the limit, and near 0 where it is under or NaN."""
    log_ratio = np.log((value + 1e-12) / limit)
    logistic = (1 + np.tanh(log_ratio / softness / 2)) / 2
    return np.nan_to_num(logistic)


def _creak(frames: Sounding, near: np.ndarray) -> np.ndarray:
    """Creak is separate pulses through an open tract, which come far more slowly than the speaker's
    usual ones, or too unevenly for a sure pitch.
    """
    limit = np.minimum(0.72 * np.nan_to_num(frames.usual_pitch, nan=100), 140)
    slow = _over(limit / frames.f0, 1, 0.06)
    kurtosis, tilt = frames.cues.T
    width = np.exp(frames.numbered.bandwidths[:, :3].mean(1))
    uneven = _over(kurtosis, 6, 0.15) * _over(tilt, 4.5, 0.5) * _over(400 / width, 1, 0.1)
    uneven *= _over(1 - frames.voiced_probability, 0.02, 1)
    return np.maximum(slow, uneven)[near].mean(1)


def combine(frames: Sounding, fitted: Fitted | None) -> Formants:
    """The harmonics' fit where there is a pitch, and the numbered poles elsewhere."""
    numbered, voiced, near = frames.numbered, np.isfinite(frames.f0), around(frames.starts, 2)
    poles, widths = _smoothed(numbered.formants, near), numbered.bandwidths.copy()
    formants, sd = poles.copy(), pole_error(numbered, np.nan_to_num(frames.f0, nan=_PITCH_OF_NOISE))
    width_sd = np.full_like(sd, 1.5 * _BANDWIDTH_ERROR)
    if fitted is not None:
        formants[voiced] = fitted.smoothed.mean[:, :COUNT]
        widths[voiced] = fitted.smoothed.mean[:, NUMBERED_BANDWIDTHS]
        sd[voiced] = _fitted_error(fitted, sd[voiced], poles[voiced], frames.f0[voiced])
        width_sd[voiced] = np.hypot(fitted.smoothed.sd[:, NUMBERED_BANDWIDTHS], _BANDWIDTH_ERROR)
    sd[~voiced] = np.hypot(sd, _SOURCE_ERROR * np.exp(-poles))[~voiced]
    wide = around(frames.starts, 3)
    resonant = numbered.bandwidths[:, :3].mean(1)[wide].mean(1) < np.log(_WIDEST)
    # Noise has such poles too by chance, but not for five frames together.
    resonant = resonant[near].all(1)[near].any(1)
    creak = _creak(frames, wide)
    given = voiced | frames.labelled | resonant | (creak > 0.5)
    absent = np.where(given[:, None] & (numbered.scatter < UNSEEN), 0, np.nan)
    rival_below, rival_above = numbered.low < numbered.formants, numbered.high > numbered.formants
    low = np.where(rival_below, np.minimum(numbered.low, formants), formants) - INTERVAL_90 * sd
    high = np.where(rival_above, np.maximum(numbered.high, formants), formants) + INTERVAL_90 * sd
    hertz = (np.exp(part + absent, dtype=np.float32) for part in (formants, low, high, widths))
    others = width_sd, np.where(given, numbered.doubt, np.nan), given * creak
    return Formants._make([*hertz, *(part.astype(np.float32) for part in others)])


def _fitted_error(
    fitted: Fitted, pole_sd: np.ndarray, poles: np.ndarray, f0: np.ndarray
) -> np.ndarray:
    """The Laplace spread, and the model's own error. That shows where the two estimates differ, and
    in how badly the harmonics fit.
    """
    mean, sd = (part[:, :COUNT] for part in fitted.smoothed[:2])
    parts = 0.55 * sd, 0.6 * pole_sd, 0.85 * (mean - poles), _SOURCE_ERROR * np.exp(-mean)
    # A high voice's few harmonics always fit well, which shows nothing.
    misfit = np.maximum(fitted.misfit, (f0 / 360) ** 2).clip(0.1, 1.5)
    return np.linalg.norm(parts, axis=0) * misfit[:, None] ** 0.65
