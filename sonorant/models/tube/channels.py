"""Each speaker's channel, learnt from a sample of voiced frames.

A low cut turns the first harmonics' phase much as the glottis does. One frame hardly tells them
apart, and its posterior has several modes, so the speaker's low cut is searched for on a grid.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.models.tube import shapes
from sonorant.models.tube.background import FREQUENCIES, Channel
from sonorant.models.tube.laplace import Anchor
from sonorant.models.tube.shapes import BLOCK, Voiced
from sonorant.models.tube.spectrum import (
    CHANNEL,
    LOW_CUT,
    PRIOR_MEAN,
    PRIOR_ROOT,
    PRIOR_SD,
)
from sonorant.models.tube.timeline import in_blocks, take

# Phase leads at 100 Hz. An 80 Hz filter gives 0.8 to 2.1, by its order.
_STEP = 0.9
_LOW_CUTS = -0.45 + _STEP * np.arange(8, dtype=np.float32)
_LEAST_SAMPLE, _MOST_SAMPLE, _SAMPLED_SHARE = 3, 32, 1 / 24
# How far a frame's low cut may stray from the speaker's.
_LOW_CUT_SD = 0.3
# The rest of the channel needs so many voiced frames, and each strays by this share of the prior.
_LEAST_FOR_CEPSTRUM, _CEPSTRAL_SHARE = 400, 0.8
_CEPSTRUM_AND_TILT = slice(CHANNEL.start, LOW_CUT)
# A filter has taken the fundamental if that has under the first share of the harmonics' power, or
# if the background has under the second as much power there as in the band of F1.
_FAINT_FUNDAMENTAL, _FAINT_BACKGROUND = 0.004, 0.05
_BANDS = (60, 150), (400, 900)


class Learnt(NamedTuple):
    """`glottal_error` is what the doubt about the channel adds to the glottal logs' spread."""

    voiced: Voiced
    means: dict[int, np.ndarray]
    glottal_error: Float[np.ndarray, " voiced"]


def learn_channels(
    voiced: Voiced, channels: Channel, speaker: Int[np.ndarray, " voiced"]
) -> Learnt:
    """The frames anchored to their speakers' channels."""
    rows = {int(own): np.flatnonzero(speaker == own) for own in np.unique(speaker)}
    power = abs(np.asarray(voiced.harmonics.amplitudes)[:, :12]) ** 2
    samples = [_sample(frames, power[frames].sum(1)) for frames in rows.values()]
    costs, values = _on_the_grid(take(voiced, np.concatenate(samples)), channels)
    edges = np.cumsum([*map(len, samples)])[:-1]
    parts = zip(np.split(costs, edges, 1), np.split(values, edges, 1), strict=True)
    anchor = Anchor(voiced.anchor.mean.copy(), voiced.anchor.precision.copy())
    means, error = {}, np.zeros_like(voiced.f0)
    for (own, frames), (cost, value) in zip(rows.items(), parts, strict=True):
        best, low_cut = _lowest(cost.mean(1))
        means[own] = np.r_[np.median(value[best], 0)[_CEPSTRUM_AND_TILT], low_cut]
        _hold(anchor, frames, low_cut, _LOW_CUT_SD)
        if len(frames) >= _LEAST_FOR_CEPSTRUM:
            spread = _CEPSTRAL_SHARE * PRIOR_SD[_CEPSTRUM_AND_TILT]
            anchor.mean[frames, _CEPSTRUM_AND_TILT] = means[own][:-1]
            anchor.precision[frames, _CEPSTRUM_AND_TILT] = spread**-2
        lost = np.median(power[frames, 0] / (power[frames].sum(1) + 1e-30)) < _FAINT_FUNDAMENTAL
        unknown = lost or best == len(_LOW_CUTS) - 1
        error[frames] = 1 if unknown else 0.25 * np.hypot(0.3, cost.shape[1] ** -0.5)
    low, middle = (channels.noise[:, (a < FREQUENCIES) & (b > FREQUENCIES)] for a, b in _BANDS)
    error[(low.mean(1) < _FAINT_BACKGROUND * middle.mean(1))[voiced.owner]] = 1
    return Learnt(voiced._replace(anchor=anchor), means, error)


def _sample(frames: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Evenly spread among the louder half."""
    count = int(np.clip(_SAMPLED_SHARE * len(frames), _LEAST_SAMPLE, _MOST_SAMPLE))
    loud = frames[power >= np.median(power)]
    return loud[((np.arange(count) + 0.5) * len(loud) / count).astype(int)]


def _hold(anchor: Anchor, rows: np.ndarray | slice, low_cut: np.ndarray | float, sd: float) -> None:
    """So that the anchor and the frame's own prior together are centred on the `low_cut`."""
    beyond = (low_cut - PRIOR_MEAN[LOW_CUT]) * (sd / PRIOR_SD[LOW_CUT]) ** 2
    anchor.mean[rows, LOW_CUT], anchor.precision[rows, LOW_CUT] = low_cut + beyond, sd**-2


def _on_the_grid(
    sample: Voiced, channels: Channel
) -> tuple[Float[np.ndarray, "cuts frames"], Float[np.ndarray, "cuts frames size"]]:
    """The frames' costs and natural parameters under each low cut, with its best polarity."""
    cuts, frames = np.divmod(np.arange(len(_LOW_CUTS) * len(sample.f0)), len(sample.f0))
    tried = take(sample, frames)
    _hold(tried.anchor, slice(None), _LOW_CUTS[cuts], 0.05)
    points, scores, _ = shapes.aligned(tried, channels)
    trials = tried.owner * len(_LOW_CUTS) + cuts
    signs = shapes.polarities(scores, trials, trials.max() + 1)[0][trials]
    points, costs = in_blocks(
        lambda i: shapes.descend(tried, channels, points, signs, i)[:2], len(frames), BLOCK
    )
    costs -= ((_LOW_CUTS[cuts] - PRIOR_MEAN[LOW_CUT]) / PRIOR_SD[LOW_CUT]) ** 2 / 2
    values = points @ PRIOR_ROOT.T + PRIOR_MEAN
    return costs.reshape(len(_LOW_CUTS), -1), values.reshape(len(_LOW_CUTS), len(sample.f0), -1)


def _lowest(costs: np.ndarray) -> tuple[int, float]:
    """The best of the grid, and the vertex of the parabola through it and its neighbours."""
    best = int(costs.argmin())
    if not 0 < best < len(costs) - 1:
        return best, float(_LOW_CUTS[best])
    before, here, after = costs[best - 1 : best + 2]
    offset = (before - after) / (2 * (before - 2 * here + after) + 1e-9)
    return best, float(_LOW_CUTS[best] + _STEP * offset)
