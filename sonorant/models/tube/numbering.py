"""Which resonance is which formant: a posterior over paths through rival numberings.

Each fit of `resonances` can be read in several ways: as it stands, with one pole that is no
formant, or with two formants that have merged into one pole. A reading is likely if its poles are
narrow and make a vowel for the speaker's tract. Readings that agree are pooled into a few rivals
per frame, and forward-backward joins the frames, since formants move little in 10 ms.

Frequencies are logs of Hz throughout. Frames lie along the last axis, where NumPy is fastest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.kernels.hmm.inference import hmm_posterior
from sonorant.models.tube.resonances import SPACINGS, Resonances
from sonorant.models.tube.timeline import in_blocks, take

COUNT = 4
RIVALS = 5
# The poles that a reading takes as F1 to F4, and the one that it passes over.
_POLES = np.array([
    (0, 1, 2, 3), (1, 2, 3, 4), (0, 2, 3, 4), (0, 1, 3, 4), (0, 1, 2, 4),
    (0, 0, 1, 2), (0, 1, 1, 2),
]).T  # fmt: skip
_PASSED_OVER = {1: 0, 2: 1, 3: 2, 4: 3}
# Merged formants lie this far on either side of their pole.
_SPLIT = np.zeros(_POLES.shape, np.float32)
_SPLIT[:2, 5], _SPLIT[1:3, 6] = (-0.08, 0.3), (-0.08, 0.08)
# F1 to F4 around the vowel space, for a tract of 17.5 cm, and the spread around each.
VOWELS = np.log(np.array([
    (290, 2250, 2950, 3550), (350, 2100, 2700, 3500), (430, 1950, 2600, 3500),
    (560, 1780, 2500, 3500), (680, 1650, 2420, 3500), (740, 1250, 2480, 3450),
    (620, 950, 2500, 3400), (460, 850, 2400, 3300), (330, 850, 2300, 3300),
    (450, 1150, 2350, 3350), (330, 1600, 2250, 3350), (520, 1450, 2450, 3450),
    (620, 1220, 2450, 3450), (460, 1300, 1700, 3300), (500, 1100, 1900, 3250),
], np.float32))  # fmt: skip
_VOWEL_SD = np.array([0.18, 0.12, 0.085, 0.085], np.float32)
# Around a speaker's own mean for a phone. Its tails are heavy, so clear evidence overrules it.
_PHONE_SD = np.array([0.2, 0.13, 0.1], np.float32)
# A pole of this bandwidth in Hz is as likely to be the formant as to be none.
_DOUBTFUL_WIDTH = np.array([330, 420, 520, 650], np.float32)
_WIDTH_WEIGHT = 1.6
_COST_OF_PASSING, _COST_OF_MERGING, _COST_OF_NO_F3, _COST_OF_NO_F4 = 1.2, 4.0, 6.0, 1.5
# With fewer harmonics than this for each pair of poles, the poles settle on harmonics.
_HARMONICS_PER_PAIR, _COST_OF_CROWDING = 4.2, 3.5
# The best spacing of poles for a tract of 17.5 cm, and the spread of its logarithm.
_BEST_SPACING, _SPACING_SD = 950, 0.075
# Readings this close in F1 to F3 are one numbering.
_SAME = np.array([0.2, 0.1, 0.08], np.float32)
# The scale of a formant's move in 10 ms, and how much of an independent frame each one is.
_STEP = np.array([0.08, 0.05, 0.04], np.float32)
_FRESH_SHARE = 0.6
# The chance that all of a stretch's frames err alike, so that each knows no more than it sees.
_SHARED_ERROR = 0.15
_RIVAL_SHARE = 0.05
_IMPOSSIBLE = -60.0
# The scatter of a formant that no pole shows, and whose value is a guess.
UNSEEN = 0.3


class Readings(NamedTuple):
    """`fit` judges a reading by its poles alone. A formant that has no pole is not `seen`."""

    formants: Float[np.ndarray, "count readings frames"]
    bandwidths: Float[np.ndarray, "count readings frames"]
    seen: Bool[np.ndarray, "count readings frames"]
    fit: Float[np.ndarray, "readings frames"]
    ceiling: Float[np.ndarray, "readings frames"]


class Numbered(NamedTuple):
    """The likeliest numbering of each frame.

    `scatter` is the spread among the fits that give it, and `doubt` the probability of the other
    numberings. `low` and `high` are the farthest that those reach with 5% of the posterior.
    """

    formants: Float[np.ndarray, "frames count"]
    bandwidths: Float[np.ndarray, "frames count"]
    scatter: Float[np.ndarray, "frames count"]
    low: Float[np.ndarray, "frames count"]
    high: Float[np.ndarray, "frames count"]
    doubt: Float[np.ndarray, " frames"]


def readings_of(found: Resonances, f0: Float[np.ndarray, " frames"]) -> Readings:
    frequency, bandwidth = (np.ascontiguousarray(part.T) for part in found[:2])
    exists = np.isfinite(frequency)
    logs, widths = np.log(np.minimum(frequency, 2e4)), np.log(bandwidth)
    formants, bandwidths = logs[_POLES] + _SPLIT[..., None, None], widths[_POLES]
    present = exists[_POLES]
    excess = bandwidths - np.log(_DOUBTFUL_WIDTH)[:, None, None, None]
    broad = np.log1p(np.exp(2 * excess))
    fit = -_WIDTH_WEIGHT * (broad * present).sum(0)
    for reading, pole in _PASSED_OVER.items():
        sharp = np.log1p((_DOUBTFUL_WIDTH[pole] / bandwidth[pole]) ** 2)
        fit[reading] -= _COST_OF_PASSING + _WIDTH_WEIGHT * sharp
    crowding = _HARMONICS_PER_PAIR - SPACINGS[:, None] / np.nan_to_num(f0, nan=1)
    fit -= (_COST_OF_CROWDING * crowding.clip(0, 1.5)).astype(np.float32)
    fit[_SPLIT.any(0)] -= _COST_OF_MERGING
    fit -= np.float32(_COST_OF_NO_F3) * ~present[2]
    formants[2] = np.where(present[2], formants[2], np.maximum(formants[1] + 0.2, 8))
    fit[~present[1]] = 2 * _IMPOSSIBLE
    ceiling = np.broadcast_to(np.log(found.ceiling.T), fit.shape)
    parts = formants, bandwidths, present, fit, ceiling
    return Readings(*(part.reshape(*part.shape[:-3], -1, len(found.ceiling)) for part in parts))


def log_scores(
    readings: Readings, scale: np.ndarray | float
) -> Float[np.ndarray, "readings frames"]:
    """Up to a constant, for a tract whose formants are exp(`scale`) times those of 17.5 cm."""
    place = readings.formants - np.float32(scale)
    usual = VOWELS[:, 3].mean()
    fourth = np.log1p(((place[3] - usual) / _VOWEL_SD[3]) ** 2 / 3) * 2
    hidden = np.clip((readings.ceiling - np.float32(scale) - usual) / 0.1, 0.4, 2) * _COST_OF_NO_F4
    points, centres = place[:3] / _VOWEL_SD[:3, None, None], VOWELS[:, :3] / _VOWEL_SD[:3]
    points, centres = points - centres.mean(0)[:, None, None], centres - centres.mean(0)
    distances = np.tensordot(-2 * centres, points, 1) + (centres**2).sum(1)[:, None, None]
    # The nearest vowel stands for the mixture, and Student's tails allow for consonants.
    vowel = 5.5 * np.log1p((distances.min(0) + (points**2).sum(0)).clip(0) / 8)
    spacing = np.tile(np.log(SPACINGS / _BEST_SPACING), _POLES.shape[1])[:, None]
    mismatch = ((spacing - np.float32(scale)) / _SPACING_SD) ** 2 / 2
    return readings.fit - vowel - np.where(readings.seen[3], fourth, hidden) - mismatch


def log_sum(scores: np.ndarray) -> np.ndarray:
    peak = scores.max(0)
    return peak + np.log(np.exp(scores - peak).sum(0))


class Rivals(NamedTuple):
    """Distinct numberings of each frame, and the log of their mass."""

    formants: Float[np.ndarray, "frames rivals count"]
    bandwidths: Float[np.ndarray, "frames rivals count"]
    scatter: Float[np.ndarray, "frames rivals count"]
    log_mass: Float[np.ndarray, "frames rivals"]


def rivals_of(
    found: Resonances, f0: np.ndarray, scales: Float[np.ndarray, "frames points"]
) -> Rivals:
    """`scales` are equally likely values of each frame's tract scale."""

    def block(i: np.ndarray) -> Rivals:
        readings = readings_of(take(found, i), f0[i])
        points = scales[i].T if np.ptp(scales[i], 1).max() > 0.02 else [scales[i].mean(1)]
        scores = log_sum(np.stack([log_scores(readings, scale) for scale in points]))
        return _pooled(readings, scores, scales[i].mean(1))

    return in_blocks(block, len(scales), 256)


def _pooled(readings: Readings, scores: np.ndarray, scale: np.ndarray) -> Rivals:
    frames, peak = np.arange(scores.shape[1]), scores.max(0)
    left = np.exp((scores - peak).clip(-50))
    usual = VOWELS.mean(0)[:, None] + scale
    places, found = readings.formants[:3] / _SAME[:, None, None], []
    for _ in range(RIVALS):
        best = left.argmax(0)
        centre = readings.formants[:, best, frames]
        weights = left * (abs(places - places[:, None, best, frames]).max(0) < 1)
        left = left - weights
        offsets = readings.formants - centre[:, None]
        # A pole far from the best reading's F4 is another resonance, and is not averaged in.
        each = weights * readings.seen
        each[3] *= abs(offsets[3]) < 0.1
        total = each.sum(1)
        shift, square, width = (
            np.einsum("crf,crf->cf", each, part) / (total + 1e-30)
            for part in (offsets, offsets**2, readings.bandwidths)
        )
        known = (total > 1e-25) & (scores[best, frames] > _IMPOSSIBLE)
        guess = np.r_[usual[:3], [np.maximum(usual[3], centre[2].clip(0, 8.4) + 0.15)]]
        found.append((
            np.where(known, centre + shift, guess).T,
            np.where(known, width, np.log(1000)).T,
            np.where(known, np.sqrt((square - shift**2).clip(0)), UNSEEN).T,
            np.log(total[0] + 1e-25),
        ))  # fmt: skip
    return Rivals(*(np.stack(parts, 1, dtype=np.float32) for parts in zip(*found, strict=True)))


@jax.jit
def path_marginals(
    formants: Array, log_mass: Array, starts: Array
) -> Float[Array, "frames rivals"]:
    moves = (formants[1:, None, :, :3] - formants[:-1, :, None, :3]) / _STEP[None, None, None]
    transition = -2.5 * jnp.log1p(moves**2 / 4).sum(-1)
    emission = _FRESH_SHARE * log_mass
    return hmm_posterior(jnp.zeros(RIVALS), transition, emission, starts=starts).marginals


def phone_scores(rivals: Rivals, expected: Float[np.ndarray, "frames 3"]) -> np.ndarray:
    """How well each rival suits the frame's phone. Where none is `expected`, that is NaN."""
    distances = (((rivals.formants[..., :3] - expected[:, None]) / _PHONE_SD) ** 2).sum(-1)
    return np.nan_to_num(-4 * np.log1p(distances / 5))


def number(
    rivals: Rivals, starts: Bool[np.ndarray, " frames"], extra: np.ndarray | float
) -> Numbered:
    """`extra` adds to the rivals' log mass. It can choose among them, but moves none."""
    log_mass = (rivals.log_mass + extra).astype(np.float32)

    def block(i: np.ndarray) -> Array:
        # An index repeats past either end, and must not count again.
        breaks = starts[i] | (np.diff(i, prepend=-1) == 0)
        return path_marginals(rivals.formants[i], log_mass[i], breaks)

    marginals = in_blocks(block, len(starts), 256, margin=24)
    frames, best = np.arange(len(starts)), marginals.argmax(1)
    marginals += _SHARED_ERROR * (np.exp(log_mass.T - log_sum(log_mass.T)).T - marginals)
    chosen = [part[frames, best] for part in rivals[:3]]
    gaps = rivals.formants - chosen[0][:, None]
    # A rival is reached if it and those beyond it hold enough of the posterior.
    beyond = np.einsum("fs,frsc->frc", marginals, gaps[:, None] >= gaps[:, :, None])
    before = np.einsum("fs,frsc->frc", marginals, gaps[:, None] <= gaps[:, :, None])
    high = np.where(beyond >= _RIVAL_SHARE, gaps, 0).max(1)
    low = np.where(before >= _RIVAL_SHARE, gaps, 0).min(1)
    doubt = (marginals * (abs(gaps[..., :3]) > 1.5 * _SAME).any(-1)).sum(1)
    return Numbered._make([*chosen, chosen[0] + low, chosen[0] + high, doubt])
