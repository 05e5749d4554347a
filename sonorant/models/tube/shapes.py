"""The source and tract of voiced frames, fitted to their harmonics from a given numbering."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sonorant.models.tube import background, harmonics, laplace, search, smoothing, spectrum
from sonorant.models.tube.background import Channel
from sonorant.models.tube.harmonics import Harmonics
from sonorant.models.tube.laplace import Anchor, Evidence
from sonorant.models.tube.numbering import COUNT, Numbered
from sonorant.models.tube.spectrum import BANDWIDTHS, CHANNEL, FORMANTS, PRIOR_MEAN, PRIOR_SD
from sonorant.models.tube.timeline import in_blocks, joined, take

BLOCK = 64
# How far the harmonics may move a formant, and a bandwidth, from its pole: in units of the pole's
# own error, and as a log.
_LEEWAY, _BANDWIDTH_LEEWAY = 1.2, 0.6
# A speaker's channel is learnt from this many voiced frames or more. A frame then strays from it
# by these shares of the prior's spread; the last is the low cut's.
_LEAST_FOR_CHANNEL = 400
_CHANNEL_SHARES = np.float32([0.8] * 7 + [0.15])


class Voiced(NamedTuple):
    """What is known of the voiced frames. `owner` numbers their recordings."""

    f0: Float[np.ndarray, " voiced"]
    harmonics: Harmonics
    owner: Int[np.ndarray, " voiced"]
    starts: Bool[np.ndarray, " voiced"]
    anchor: Anchor


class Fitted(NamedTuple):
    """`powers` are those of the harmonics and of the breath between them."""

    smoothed: smoothing.Smoothed
    misfit: Float[np.ndarray, " voiced"]
    powers: Float[np.ndarray, "voiced 2"]
    polarities: list[tuple[int, float]]


def pole_error(numbered: Numbered, f0: np.ndarray) -> Float[np.ndarray, "frames count"]:
    """The spread of a numbered pole around its formant, as a log. Harmonics draw it aside."""
    hertz = np.hypot(0.08 * f0[:, None], 0.12 * np.exp(numbered.bandwidths))
    return np.hypot(hertz / np.exp(numbered.formants), numbered.scatter)


def anchor_of(numbered: Numbered, f0: np.ndarray, scale: np.ndarray) -> Anchor:
    mean = np.tile(PRIOR_MEAN, (len(f0), 1))
    precision = np.zeros_like(mean)
    mean[:, FORMANTS] += scale[:, None] - 0.06
    mean[:, :COUNT] = numbered.formants
    # The further formants stay above F4, so that none can take a lower one's peak.
    for index in range(COUNT, FORMANTS.stop):
        mean[:, index] = np.maximum(mean[:, index], mean[:, index - 1] + 0.12)
    precision[:, FORMANTS] = 0.07**-2
    precision[:, :COUNT] = (_LEEWAY * pole_error(numbered, f0)) ** -2
    own = slice(BANDWIDTHS.start, BANDWIDTHS.start + COUNT)
    mean[:, own] = numbered.bandwidths.clip(np.log(50), np.log(400))
    precision[:, own] = _BANDWIDTH_LEEWAY**-2
    return Anchor(mean, precision)


def with_channels(
    voiced: Voiced, channels: Channel, speaker: Int[np.ndarray, " voiced"]
) -> tuple[Voiced, dict[int, np.ndarray]]:
    """Learn each speaker's channel from a sample of frames, and anchor all of theirs to it."""
    rows = {int(own): np.flatnonzero(speaker == own) for own in np.unique(speaker)}
    rows = {own: frames for own, frames in rows.items() if len(frames) >= _LEAST_FOR_CHANNEL}
    if not rows:
        return voiced, {}
    sample = np.concatenate([_spread(frames) for frames in rows.values()])
    few = take(voiced, sample)._replace(starts=np.ones(len(sample), bool))
    points, _, polarities = _aligned(few, channels)
    signs = np.float32([sign for sign, _ in polarities])[few.owner]
    found = in_blocks(lambda i: _descend(few, channels, points, signs, i).point, len(sample), BLOCK)
    values = (found @ spectrum.PRIOR_ROOT.T + PRIOR_MEAN)[:, CHANNEL]
    means = dict(zip(rows, np.median(values.reshape(len(rows), BLOCK, -1), 1), strict=True))
    mean, precision = (part.copy() for part in voiced.anchor)
    for own, frames in rows.items():
        mean[frames, CHANNEL] = means[own]
        precision[frames, CHANNEL] = (_CHANNEL_SHARES * PRIOR_SD[CHANNEL]) ** -2
    return voiced._replace(anchor=Anchor(mean, precision)), means


def _spread(frames: np.ndarray) -> np.ndarray:
    return frames[np.linspace(0, len(frames) - 1, BLOCK).astype(int)]


@jax.jit
def _weigh(found: Harmonics, f0: Array, channel: Channel, anchor: Anchor) -> tuple[Evidence, Array]:
    frequencies = f0[:, None] * spectrum.harmonic_orders(*found.noise.shape)
    density = jax.vmap(jnp.interp, (0, None, 0))(frequencies, background.FREQUENCIES, channel.noise)
    count = harmonics.periods(f0)[:, None]
    floor = density * 6 * f0[:, None] / (count * spectrum.RATE)
    inside = frequencies <= channel.band[:, 1:]
    periodic = (inside * (abs(found.amplitudes) ** 2 - found.noise)).sum(1) / 2
    breath = (inside * (found.noise - floor) * count / 3).sum(1)
    powers = jnp.maximum(jnp.stack([periodic, breath], 1), 0)
    return laplace.as_evidence(found, f0, jnp.asarray(channel.band), floor, anchor), powers


def evidence_of(voiced: Voiced, channels: Channel, rows: np.ndarray) -> tuple[Evidence, Array]:
    own = take(voiced, rows)
    return _weigh(own.harmonics, own.f0, take(channels, own.owner), own.anchor)


def _polarity(scores: Float[np.ndarray, "frames 2"]) -> tuple[int, float]:
    """The sign, and its margin in standard errors. Five frames count as one observation."""
    votes = np.tanh((scores[:, 0] - scores[:, 1]) / 10)
    margin = votes.sum() / np.sqrt(5 * (votes**2).sum() + 1e-9)
    return (1 if margin >= 0 else -1), float(abs(margin))


def _aligned(voiced: Voiced, channels: Channel) -> tuple[np.ndarray, np.ndarray, list]:
    """Starts for either polarity, the two powers, and each recording's polarity."""

    def align(i: np.ndarray) -> tuple[Array, ...]:
        evidence, powers = evidence_of(voiced, channels, i)
        return *search.align(spectrum.whiten(voiced.anchor.mean[i]), evidence), powers

    points, scores, powers = in_blocks(align, len(voiced.f0), BLOCK)
    owners = range(len(channels.band))
    return points, powers, [_polarity(scores[voiced.owner == owner]) for owner in owners]


def _descend(
    voiced: Voiced, channels: Channel, points: np.ndarray, signs: np.ndarray, i: np.ndarray
) -> laplace.Expansion:
    start = np.where(signs[i, None] > 0, points[i, 0], points[i, 1])
    evidence = evidence_of(voiced, channels, i)[0].with_polarity(signs[i])
    return laplace.descend(start, evidence, 3, True)


def fit_shapes(voiced: Voiced, channels: Channel) -> Fitted:
    """`channels` has a row for each recording."""
    points, powers, polarities = _aligned(voiced, channels)
    signs, count = np.float32([sign for sign, _ in polarities])[voiced.owner], len(points)

    def finish(indices: np.ndarray) -> tuple[smoothing.Smoothed, np.ndarray]:
        # An index repeats past either end, and must not count again, so any fit can stand for it.
        repeated = np.diff(indices, prepend=-1) == 0
        blocks = indices.reshape(-1, BLOCK)
        needed = blocks[~repeated.reshape(-1, BLOCK).all(1)]
        fits = [_descend(voiced, channels, points, signs, i) for i in needed]
        fits += fits[-1:] * (len(blocks) - len(fits))
        breaks = voiced.starts[indices] | repeated
        whole = joined(fits)
        return smoothing.smooth(whole, breaks), whole.misfit

    return Fitted(*in_blocks(finish, count, 6 * BLOCK, margin=16), powers, polarities)
