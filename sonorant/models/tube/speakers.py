"""What a speaker keeps from one recording to the next: tract, pitch range, channel and vowels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.models.tube import numbering
from sonorant.models.tube.resonances import Resonances
from sonorant.models.tube.timeline import in_blocks, take

REFERENCE_LENGTH = 17.5
# The log of the factor by which a tract's formants exceed those of the reference length.
_SCALES = np.arange(-0.16, 0.45, 0.04)
_FINE = np.arange(-0.16, 0.445, 0.005)
# Frames of one vowel share their errors, so n frames count as this many times √n observations.
_FRESH_SHARE = 0.6
_MOST_FRAMES = 150
# A recording's scale is near its speaker's, unless it has been filed under the wrong one.
_SESSION_SD, _MISFILED = 0.03, 1e-4
_LEAST_TOKENS = 3


class Speaker(NamedTuple):
    """What the acoustic tube learnt of one speaker, from all of their recordings.

    Attributes:
        name: The speaker's name, or the recording's if none was given.
        tract_length: The length of the vocal tract in cm, from the formants' spacing.
        pitch_range: The 5%, 50% and 95% points of the pitch, in Hz.
        channel: The typical cepstrum, return phase and low cut, which absorb the microphone. It is
            empty if no frame is voiced.
        vowels: The median F1 to F3 in Hz of each labelled phone that has three tokens or more.
    """

    name: str
    tract_length: float
    pitch_range: tuple[float, ...]
    channel: tuple[float, ...]
    vowels: dict[str, tuple[float, ...]]


def pitch_range(f0: np.ndarray) -> tuple[float, ...]:
    voiced = f0[np.isfinite(f0)]
    return tuple(np.quantile(voiced, [0.05, 0.5, 0.95]).tolist()) if len(voiced) else (np.nan,) * 3


def scale_evidence(
    found: Resonances, f0: np.ndarray, frames: Sequence[np.ndarray]
) -> Float[np.ndarray, "recordings scales"]:
    """Each recording's log-likelihood of the scale, from its clearest `frames`, with their
    numbering summed out.
    """
    thinned = [own[:: max(3, -(-len(own) // _MOST_FRAMES))] for own in frames]
    chosen, evidence = np.concatenate(thinned), np.zeros((len(frames), len(_FINE)))
    if not len(chosen):
        return evidence

    def block(i: np.ndarray) -> np.ndarray:
        readings = numbering.readings_of(*take((found, f0), chosen[np.unique(i)]))
        each = np.stack([numbering.log_sum(numbering.log_scores(readings, s)) for s in _SCALES])
        # No one frame may rule a scale out.
        return np.logaddexp(each, each.max(0) - 6).T

    parts = np.split(in_blocks(block, len(chosen), 128), np.cumsum([*map(len, thinned)])[:-1])
    for row, part, own in zip(evidence, parts, frames, strict=True):
        weight = _FRESH_SHARE * np.sqrt(len(own)) / max(len(part), 1)
        row[:] = np.interp(_FINE, _SCALES, weight * part.sum(0))
    return evidence


def tract_scales(
    evidence: Float[np.ndarray, "recordings scales"], median_pitch: float
) -> tuple[float, Float[np.ndarray, "recordings 3"]]:
    """One speaker's mean scale, and the 10%, 50% and 90% points of each recording's."""
    # Higher voices tend to have shorter tracts. The tails are heavy, as singers break the rule.
    expected, spread = 0.02 + 0.22 * np.log(np.clip(median_pitch, 100, 280) / 120), 0.06
    if np.isnan(median_pitch):
        expected, spread = 0.08, 0.1
    log_prior = -6.5 * np.log1p(((_FINE - expected) / spread) ** 2 / 12)
    sessions = np.exp(-(((_FINE[:, None] - _FINE) / _SESSION_SD) ** 2) / 2) + _MISFILED
    likelihoods = _normalized(evidence)
    messages = np.log(likelihoods @ sessions)
    whole = log_prior + messages.sum(0)
    posteriors = _normalized(np.log(_normalized(whole - messages) @ sessions) + evidence)
    points = [np.interp([0.1, 0.5, 0.9], np.cumsum(own), _FINE) for own in posteriors]
    return float(_normalized(whole) @ _FINE), np.array(points, np.float32)


def _normalized(logs: np.ndarray) -> np.ndarray:
    weights = np.exp(logs - logs.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


class VowelFrames(NamedTuple):
    """A labelled vowel, and the frames of its middle."""

    speaker: int
    phone: str
    frames: Int[np.ndarray, " frames"]


def vowel_means(
    tokens: Sequence[VowelFrames], formants: Float[np.ndarray, "frames count"]
) -> dict[tuple[int, str], np.ndarray]:
    """The median log F1 to F3 of each speaker's phones, which a few misnumbered tokens leave be."""
    found = defaultdict(list)
    for token in tokens:
        found[token.speaker, token.phone].append(np.median(formants[token.frames, :3], 0))
    return {key: np.median(own, 0) for key, own in found.items() if len(own) >= _LEAST_TOKENS}
