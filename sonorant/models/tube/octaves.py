"""Whether the tracked pitch is the true one, or a fraction or the double of it.

A comb expects harmonics of like strength. So it hears a pure tone or a soprano at a fraction of the
pitch, and a voice with weak odd harmonics an octave high. The harmonics' own amplitudes tell.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from sonorant.models.tube.harmonics import PITCH_HARMONICS, Harmonics
from sonorant.models.tube.timeline import around

_ORDERS = np.arange(1, PITCH_HARMONICS + 1)
_BETWEEN = np.float32(_ORDERS[:, None] % _ORDERS[1:] > 0)
# Harmonics are absent if they hold under the first share of the power and are less than so many
# times their noise, or if they hold under the second.
_FAINT, _NOISE_MARGIN, _NOTHING = 0.02, 2.5, 1e-4
# Harmonics midway between the others are surely there, or may be, at so many times their noise.
_SURE, _POSSIBLE = 40.0, 8.0


def _lasting(values: np.ndarray, starts: np.ndarray, reach: int) -> np.ndarray:
    return np.sort(values[around(starts, reach)], 1)[:, reach]


def _multiples(found: Harmonics) -> Int[np.ndarray, " frames"]:
    """The largest k such that only every k-th harmonic is there."""
    power = abs(np.asarray(found.amplitudes)) ** 2
    between = power @ _BETWEEN
    share = between / (power.sum(1, keepdims=True) + 1e-30)
    ratio = between / (np.asarray(found.noise) @ _BETWEEN + 1e-30)
    absent = ((share < _FAINT) & (ratio < _NOISE_MARGIN)) | (share < _NOTHING)
    return np.where(absent, _ORDERS[1:], 1).max(1)


def _odd_strength(halved: Harmonics, starts: np.ndarray) -> Float[np.ndarray, " frames"]:
    """How many times their noise the odd harmonics of half the pitch are."""
    power, noise = abs(np.asarray(halved.amplitudes)) ** 2, np.asarray(halved.noise)
    ratios = power[:, ::2] / (noise[:, ::2] + _NOTHING / 100 * power.sum(1, keepdims=True) + 1e-30)
    # The second largest, since one alone may be hum or another source.
    return _lasting(np.sort(ratios, 1)[:, -2], starts, 4)


def factors(
    f0: np.ndarray, found: Harmonics, halved: Harmonics, parted: np.ndarray, starts: np.ndarray
) -> tuple[Float[np.ndarray, " frames"], Bool[np.ndarray, " frames"]]:
    """What each voiced frame's pitch is to be multiplied by, and where half of it is a rival.

    `halved` has the harmonics of half the pitch, which mean something where they are `parted`.
    """
    # A frame follows its neighbours, whichever fraction of the pitch each was tracked at.
    agreed = _lasting(f0 * _multiples(found), starts, 4) / f0
    whole = np.rint(agreed).clip(1)
    factor = np.where(abs(agreed / whole - 1) < 0.08, whole, 1)
    strength = np.where(parted & (factor == 1), _odd_strength(halved, starts), 0)
    return np.where(strength > _SURE, 0.5, factor), strength > _POSSIBLE
