"""Stage 1: the posterior over voicing and a grid of pitches, by forward-backward.

The combs' Bayes factors assume that all that is not voice is smooth Gaussian noise, and so they
overstate their case. Weights learnt by benchmarks/fit_voicing.py temper them, and a small network
turns them, with the levels around each frame, into the odds of voicing.
"""

import functools
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.kernels.hmm.inference import hmm_posterior
from sonorant.kernels.numerics import matmul
from sonorant.kernels.rescue import rescued_on_demand
from sonorant.models.tube import comb
from sonorant.models.tube.timeline import Timeline, in_blocks, take

type Weights = dict[str, Array]

CONTEXT = 6
# Each window's kinds of evidence at the best pitch, with that pitch's score and height.
_PITCH_CUES = 2 * comb.KINDS + 2
_JUMP_PROBABILITY = 1e-4
_NEAR_STEPS = 6
_LEVEL_SPAN = 301
# A pause is under this share of the loudest power, and under so many times the quietest.
_QUIET_SHARE, _QUIET_MARGIN = 1e-3, 6
# The trackers that labelled the network's speech hear a voice a little before its first glottal
# closure. So its odds are delayed by this share of a frame, and lowered by this many nats.
_DELAY, _CAUTION = 0.25, 0.15
# The chain has forgotten its start after this many frames, so blocks join without a seam.
_MARGIN = 24
_BLOCK = 64
# The chain's states are pairs of neighbours on the grid, which is four times as fast.
_POOLED = 2


class PitchPath(NamedTuple):
    """Given voicing: `log_f0` and `spread` describe the main mode, `low` and `high` the whole."""

    voiced_probability: Float[np.ndarray, " frames"]
    log_f0: Float[np.ndarray, " frames"]
    spread: Float[np.ndarray, " frames"]
    low: Float[np.ndarray, " frames"]
    high: Float[np.ndarray, " frames"]


@functools.cache
def learnt_weights() -> Weights:
    with (resources.files(__package__) / "voicing.npz").open("rb") as file, np.load(file) as saved:
        return {name: jax.device_put(saved[name].astype(np.float32)) for name in saved}


def _height(grid: Array) -> Array:
    """Pitch on a scale of ±1 over the range on which the weights were learnt."""
    return jnp.clip(jnp.log(grid / 166) / 1.1, -1, 1)


def pitch_scores(kinds: list[Array], grid: Array, weights: Weights) -> Array:
    powers = jnp.stack([_height(grid) ** power for power in range(3)])
    scales = matmul(weights["kinds"], powers)
    return sum((kind * scales[i][None] for i, kind in enumerate(kinds)), scales[-1][None])


def _compress(values: Array) -> Array:
    return jnp.sign(values) * jnp.log1p(abs(values))


@jax.jit
def _measure(frames: Array, windows: tuple, grid: Array, scales: Array) -> tuple[Array, ...]:
    kinds = comb.evidence(frames, windows)
    scores = pitch_scores(kinds, grid, {"kinds": scales})
    best = scores.argmax(1)[:, None]
    at_best = [jnp.take_along_axis(kind, best, 1) for kind in (*kinds, scores)]
    cues = jnp.concatenate([_compress(jnp.concatenate(at_best, 1)), _height(grid)[best]], 1)
    return scores, cues


def _relative_levels(levels: Float[np.ndarray, "frames bands"]) -> tuple[np.ndarray, np.ndarray]:
    """Levels against the loudest sound and the quietest in the seconds around; and the frames that
    are not deep in a pause, where looking for a pitch would only take time.
    """
    from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

    steady = uniform_filter1d(levels, 7, 0)
    peak = maximum_filter1d(steady[:, :6].sum(1), _LEVEL_SPAN)[:, None] + comb.FLOOR
    least = 1e-5 * peak
    # Digital silence is not the background, and would make the background look like sound.
    live = minimum_filter1d(levels.sum(1), 11) > 3 * comb.FLOOR
    quietest = minimum_filter1d(np.where(live[:, None], steady, np.inf), _LEVEL_SPAN, 0)
    floor, levels = np.nan_to_num(quietest.clip(0), posinf=0) + least, levels + least
    above, low = np.log(levels / floor), levels[:, :6].sum(1)
    quiet = np.minimum(_QUIET_SHARE * peak[:, 0], _QUIET_MARGIN * floor[:, :6].sum(1))
    relative = np.concatenate([np.log(levels / peak) / 4 + 1, above / (2 + abs(above))], 1)
    return relative, maximum_filter1d(low > quiet, 7)


def measure(
    timeline: Timeline, lowest: float, highest: float, weights: Weights
) -> tuple[Float[np.ndarray, "frames pitches"], Float[np.ndarray, "frames cues"], np.ndarray]:
    """Each pitch's score, the cues to voicing, and whether there is any sound at all."""
    windows = comb.combs(lowest, highest)
    grid, size = comb.pitch_grid(lowest, highest).astype(np.float32), len(windows[0].window)
    signal, count = timeline.signal, timeline.num_frames
    blocks = np.split(np.arange(count), range(4096, count, 4096))
    levels = np.vstack([comb.band_levels(signal.windows(i, comb.LEVEL_WINDOW)) for i in blocks])
    scores = np.zeros((count, len(grid)), np.float32)
    cues = np.zeros((count, _PITCH_CUES + 2 * levels.shape[1]), np.float32)
    audible = np.zeros(count, bool)
    for span in timeline.spans:
        cues[span, _PITCH_CUES:], audible[span] = _relative_levels(levels[span])
    audible &= levels.sum(1) > 3 * comb.FLOOR
    if len(heard := np.flatnonzero(audible)):
        scores[heard], cues[heard, :_PITCH_CUES] = in_blocks(
            lambda i: _measure(signal.windows(heard[i], size), windows, grid, weights["kinds"]),
            len(heard),
            _BLOCK,
        )
    return scores, cues, audible


def _shift(values: Array, steps: int, axis: int = 0) -> Array:
    padding = [(abs(steps),) * 2 if index == axis else (0, 0) for index in range(values.ndim)]
    start = abs(steps) + steps
    return jax.lax.slice_in_dim(
        jnp.pad(values, padding), start, start + values.shape[axis], 1, axis
    )


def with_continuity(scores: Array, cues: Array, audible: Bool[Array, " frames"]) -> Array:
    """The cues, and how well one pitch explains a frame together with its neighbours."""
    scores = jnp.where(audible[:, None], scores, 0)
    loose = jnp.maximum(scores, jnp.maximum(_shift(scores, 1, 1), _shift(scores, -1, 1)))
    sides = [(scores + _shift(loose, side) + _shift(loose, 2 * side)).max(1) for side in (-1, 1)]
    cues = jnp.concatenate([cues, _compress(jnp.stack(sides, 1) / 3)], 1)
    return jnp.where(audible[:, None], cues, 0)


def voicing_log_odds(cues: Float[Array, "frames cues"], weights: Weights) -> Array:
    def layer(name: str, inputs: Array) -> Array:
        return matmul(inputs, weights[name][1:]) + weights[name][:1]

    def around(hidden: Array, steps: Iterable[int]) -> Array:
        return jnp.concatenate([_shift(hidden, step) for step in steps], 1)

    hidden = jax.nn.relu(layer("frame", cues))
    hidden = jax.nn.relu(layer("near", around(hidden, range(-2, 3))))
    hidden += jax.nn.relu(layer("far", around(hidden, (-4, 0, 4))))
    return layer("odds", hidden)[:, 0]


def chain(pitches: int, weights: Weights) -> tuple[Array, Array]:
    """Log potentials of the first state and of transitions. The last state is unvoiced."""
    onset, log_step = weights["chain"][3:]
    steps = comb.STEPS_PER_OCTAVE / _POOLED
    semitones = np.arange(pitches, dtype=np.float32) * 12 / steps
    moves = jnp.exp(-abs(semitones[:, None] - semitones) / jnp.exp(log_step))
    moves = jnp.log(moves / moves.sum(1)[:, None] + _JUMP_PROBABILITY / steps)
    entry = jnp.append(jnp.full(pitches, onset + float(np.log(_POOLED))), 0)
    return entry, jnp.concatenate([jnp.pad(moves, ((0, 0), (0, 1))), entry[None]])


def state_scores(scores: Array, log_odds: Array, audible: Array, weights: Weights) -> Array:
    """Log emissions. The floors keep every path within reach of the fast recursion."""
    slope, offset, temper = weights["chain"][:3]
    voiced = jnp.where(audible, jnp.clip(slope * log_odds + offset, -12, 12), -25)
    shape = jnp.maximum(temper * (scores - scores.max(1, keepdims=True)), -20)
    return jnp.pad(shape + voiced[:, None], ((0, 0), (0, 1)))


def pitch_marginals(
    emission: Float[Array, "rows frames states"], starts: Array | None, weights: Weights
) -> Float[Array, "rows frames pitches"]:
    """The posterior of each pitch. What is left over is that of no voicing."""
    *shape, pitches = emission[..., :-1].shape
    voiced = jnp.pad(emission[..., :-1], ((0, 0), (0, 0), (0, -pitches % _POOLED)), "edge")
    shares = jnp.exp(voiced).reshape(*shape, -1, _POOLED)
    pooled = jnp.concatenate([jnp.log(shares.mean(-1)), emission[..., -1:]], -1)
    marginals = hmm_posterior(*chain(shares.shape[2], weights), pooled, starts=starts).marginals
    inside = shares.reshape(*shape, -1) * (np.arange(voiced.shape[-1]) < pitches)[None, None]
    totals = jnp.repeat(inside.reshape(shares.shape).sum(-1), _POOLED, -1)
    return (jnp.repeat(marginals[..., :-1], _POOLED, -1) * inside / totals)[..., :pitches]


@jax.jit
def _smooth(frames: tuple, costs: Array, grid: Array, weights: Weights) -> tuple[Array, ...]:
    scores, cues, audible, starts = frames
    log_odds = voicing_log_odds(with_continuity(scores, cues, audible), weights)
    log_odds += _DELAY * (_shift(log_odds, -1) - log_odds) - _CAUTION
    emission = state_scores(scores, log_odds, audible, weights) - jnp.pad(costs, ((0, 0), (0, 1)))
    # On a CPU, two overlapping rows take under half the time of one long one.
    half = len(emission) // 2
    rows, firsts = (
        jnp.stack([part[: half + _MARGIN], part[half - _MARGIN :]]) for part in (emission, starts)
    )
    early, late = pitch_marginals(rows, firsts, weights)
    marginals = jnp.concatenate([early[:half], late[_MARGIN:]])
    voiced, log_grid, steps = marginals.sum(1), jnp.log(grid), jnp.arange(len(grid))
    near = abs(steps[None] - marginals.argmax(1)[:, None]) <= _NEAR_STEPS
    mode = jnp.where(near, marginals + 1e-30, 0)
    mode /= mode.sum(1, keepdims=True)
    mean = matmul(mode, log_grid)
    spread = jnp.sqrt((mode * (log_grid[None] - mean[:, None]) ** 2).sum(1))
    # Only rival modes may widen the interval: the main one is refined beyond the grid.
    rivals = jnp.where(near, 0, marginals) / (voiced[:, None] + 1e-30)
    below = matmul(rivals, (steps[:, None] <= steps[None]).astype(rivals.dtype))
    low = jnp.where(below > 0.05, log_grid[None], jnp.inf).min(1)
    high = jnp.where(below[:, -1:] - below + rivals > 0.05, log_grid[None], -jnp.inf).max(1)
    return jnp.minimum(voiced, 1), mean, spread, low, high


def track(
    timeline: Timeline, evidence: tuple, grid: np.ndarray, costs: np.ndarray | None = None
) -> PitchPath:
    """`evidence` is from `measure`. `costs` are what a frame of each recording pays for a pitch."""
    from scipy.ndimage import maximum_filter1d

    # A long pause is cut to what the network's context spans.
    kept = np.flatnonzero(maximum_filter1d(evidence[2], CONTEXT + 3) | (timeline.owner < 0))
    frames = *evidence, np.diff(timeline.owner, prepend=-2) != 0
    table = np.zeros((len(timeline.spans), len(grid)), np.float32) if costs is None else costs

    def smooth(i: np.ndarray) -> tuple[Array, ...]:
        own = table[timeline.owner[kept[i]]]
        return rescued_on_demand(_smooth, take(frames, kept[i]), own, grid, learnt_weights())

    path = np.zeros((len(PitchPath._fields), timeline.num_frames), np.float32)
    path[:, kept] = in_blocks(smooth, len(kept), 2 * _BLOCK + 2 * _MARGIN, _MARGIN)
    return PitchPath(*path)
