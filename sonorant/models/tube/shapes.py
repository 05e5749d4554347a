"""The source and tract of voiced frames, fitted to their harmonics from a given numbering."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from sonorant.models.tube import background, harmonics, laplace, search, smoothing, spectrum
from sonorant.models.tube.background import Channel
from sonorant.models.tube.harmonics import Harmonics
from sonorant.models.tube.laplace import Anchor, Evidence
from sonorant.models.tube.numbering import COUNT, Numbered
from sonorant.models.tube.spectrum import (
    BANDWIDTHS,
    FORMANTS,
    GLOTTIS,
    PRIOR_MEAN,
)
from sonorant.models.tube.timeline import in_blocks, joined, take

BLOCK = 64
# The bandwidths of F1 to F4, among a frame's parameters.
NUMBERED_BANDWIDTHS = slice(BANDWIDTHS.start, BANDWIDTHS.start + COUNT)
# How far the harmonics may move a formant, and a bandwidth, from its pole: in units of the pole's
# own error, and as a log.
_LEEWAY, _BANDWIDTH_LEEWAY = 1.2, 0.6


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
    mean[:, NUMBERED_BANDWIDTHS] = numbered.bandwidths.clip(np.log(50), np.log(400))
    precision[:, NUMBERED_BANDWIDTHS] = _BANDWIDTH_LEEWAY**-2
    return Anchor(mean, precision)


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


def polarities(
    scores: Float[np.ndarray, "frames 2"], groups: np.ndarray, count: int
) -> tuple[Float[np.ndarray, " groups"], Float[np.ndarray, " groups"]]:
    """Each group's sign, and its margin in standard errors. Five frames count as one vote."""
    votes = np.tanh((scores[:, 0] - scores[:, 1]) / 10)
    total, squares = (np.bincount(groups, own, count) for own in (votes, votes**2))
    return np.where(total >= 0, 1, -1), abs(total) / np.sqrt(5 * squares + 1e-9)


def aligned(voiced: Voiced, channels: Channel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A start and a score for either polarity, and the two powers."""

    def align(i: np.ndarray) -> tuple[Array, ...]:
        evidence, powers = evidence_of(voiced, channels, i)
        start: Any = spectrum.whiten(voiced.anchor.mean[i])
        return *search.align(start, evidence), powers

    return in_blocks(align, len(voiced.f0), BLOCK)


def descend(
    voiced: Voiced, channels: Channel, points: np.ndarray, signs: np.ndarray, i: np.ndarray
) -> laplace.Expansion:
    start = np.where(signs[i, None] > 0, points[i, 0], points[i, 1])
    evidence = evidence_of(voiced, channels, i)[0].with_polarity(signs[i])
    return laplace.descend(start, evidence, 3, True)


def fit_shapes(voiced: Voiced, channels: Channel, glottal_error: np.ndarray) -> Fitted:
    """`channels` has a row for each recording."""
    points, scores, powers = aligned(voiced, channels)
    polarity, margins = polarities(scores, voiced.owner, len(channels.band))
    signs, count = polarity[voiced.owner], len(points)

    def finish(indices: np.ndarray) -> tuple[smoothing.Smoothed, Array]:
        # An index repeats past either end, and must not count again, so any fit can stand for it.
        repeated = np.diff(indices, prepend=-1) == 0
        blocks = indices.reshape(-1, BLOCK)
        needed = blocks[~repeated.reshape(-1, BLOCK).all(1)]
        fits = [descend(voiced, channels, points, signs, i) for i in needed]
        fits += fits[-1:] * (len(blocks) - len(fits))
        breaks = voiced.starts[indices] | repeated
        whole = joined(fits)
        return smoothing.smooth(whole, breaks), whole.misfit

    smoothed, misfit = in_blocks(finish, count, 6 * BLOCK, margin=16)
    smoothed.sd[:, GLOTTIS] = np.hypot(smoothed.sd[:, GLOTTIS], glottal_error[:, None])
    return Fitted(
        smoothed, misfit, powers, list(zip(polarity.tolist(), margins.tolist(), strict=True))
    )
