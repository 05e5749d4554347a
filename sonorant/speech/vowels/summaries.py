"""A track's value at one time, and its mean over a stretch, each with a 90% interval."""

import numpy as np
from jaxtyping import Float

from sonorant.models.tube.result import Analysis
from sonorant.models.tube.timeline import FRAME_RATE

type Estimate = Float[np.ndarray, " 3"]

ENDS = ("", "_low", "_high")
# The errors of frames k apart have the correlation shared + (1 - shared) · fading^k. The shared
# part, such as a formant's pull towards a harmonic, does not average out.
_SHARED, _FADING = {"f0": 0.1, "f1": 0.6, "f2": 0.6, "f3": 0.6}, 0.7
_LEAP = 0.15


def _logs(analysis: Analysis, name: str, frames: np.ndarray) -> Float[np.ndarray, "3 frames"]:
    frames = frames.clip(0, len(analysis.time) - 1)
    return np.log([analysis[name + end][frames] for end in ENDS], dtype=float)


def value_at(analysis: Analysis, name: str, time: float) -> Estimate:
    """Between the two frames around `time`, or the nearer one's if the track ends or leaps."""
    before, share = divmod(round(time * FRAME_RATE, 6), 1)
    pair = _logs(analysis, name, int(before) + np.arange(2))
    if abs(pair[0, 1] - pair[0, 0]) < _LEAP:
        return np.exp(pair @ [1 - share, share])
    return np.exp(pair[:, round(share)])


def mean_over(analysis: Analysis, name: str, first: int, last: int) -> Estimate:
    """The mean over the frames `first` to `last`, if at least half of them have a value."""
    frames = np.arange(first, last + 1)
    values, low, high = np.exp(_logs(analysis, name, frames))
    given = np.isfinite(values)
    if 2 * given.sum() < len(frames):
        return np.full(3, np.nan)
    frames, values = frames[given], values[given]
    below, above = np.log(values / low[given]), np.log(high[given] / values)
    # An interval is longer on one side only where it reaches a rival, which neighbours share.
    own = np.minimum(below, above)
    weights, shared = values / values.sum(), _SHARED[name]
    errors = weights * own
    spaced = np.bincount(frames - frames[0], errors)
    lags = abs(np.arange(1 - len(spaced), len(spaced)))
    fading = np.correlate(spaced, spaced, "full") @ _FADING**lags
    reach = np.sqrt(shared * errors.sum() ** 2 + (1 - shared) * fading)
    logs = [0, -reach - weights @ (below - own), reach + weights @ (above - own)]
    return values.mean() * np.exp(logs)
