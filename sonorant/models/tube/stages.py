"""The staged fit: a timeline's frames pass through each stage in blocks."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.recording import Recording
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.tube import background, comb, harmonics, laplace, search, smoothing, spectrum
from sonorant.models.tube.harmonics import Glide, Harmonics
from sonorant.models.tube.result import Analysis, Pitch, Shape
from sonorant.models.tube.spectrum import BANDWIDTHS, FORMANTS
from sonorant.models.tube.timeline import FRAME_RATE, Signal, Timeline, batches, in_blocks, take
from sonorant.models.tube.tracking import track

_BLOCK = 64
_MOST_HARMONICS = 80


def harmonic_count(lowest: float) -> int:
    return min(_MOST_HARMONICS, 8 * int(np.ceil(spectrum.CEILING / lowest / 8)))


def analyze(
    recordings: Sequence[Recording], lowest: float, highest: float, pitch_only: bool
) -> Iterator[Analysis]:
    for batch in batches(recordings):
        with jax.enable_x64(False):
            timeline = Timeline(batch, comb.RATE)
            pitch = find_pitch(timeline, lowest, highest)
            shapes = [None] * len(batch) if pitch_only else find_shapes(timeline, pitch, lowest)
        for index, (span, shape) in enumerate(zip(timeline.spans, shapes, strict=True)):
            yield Analysis(batch[index], take(pitch, span), shape, timeline.hum[index])


def find_pitch(timeline: Timeline, lowest: float, highest: float) -> Pitch:
    import soxr

    grid = track(timeline, lowest, highest)
    probability = np.where(timeline.valid, grid.voiced_probability.round(6), 0)
    voiced = np.flatnonzero(probability >= 0.5)
    rows = np.full((5, timeline.num_frames), np.nan, np.float32)
    if len(voiced):
        signal = timeline.signal
        if highest <= 600:
            # The harmonics that refine such pitches lie below 2 kHz.
            signal = Signal(soxr.resample(signal.samples, 2, 1, "LQ"), signal.rate // 2)
        size = harmonics.window_size(lowest, signal.rate)
        slope = (grid.log_f0[voiced + 1] - grid.log_f0[voiced - 1]) * FRAME_RATE / 2
        inner = np.minimum(probability[voiced - 1], probability[voiced + 1]) >= 0.5
        steady = inner & (abs(slope) < 6)
        start = Glide(np.exp(grid.log_f0[voiced]), slope * steady, 0 * slope)

        def refine(i: np.ndarray) -> Any:
            frames = signal.windows(voiced[i], size)
            return harmonics.refine(frames, take(start, i), grid.spread[voiced[i]], signal.rate)

        glide, error = in_blocks(refine, len(voiced), 2 * _BLOCK)
        f0 = glide.f0.clip(lowest, highest)
        reach = np.exp(INTERVAL_90 * harmonics.pitch_sd(error, glide.chirp))
        below, above = np.exp(grid.low[voiced]), np.exp(grid.high[voiced])
        low = np.min([glide.f0 / reach, below, f0], 0)
        high = np.max([glide.f0 * reach, above, f0], 0)
        rows[:, voiced] = f0, low, high, glide.chirp, glide.swell
    return Pitch(probability, *rows)


@jax.jit
def _weigh(
    found: Harmonics, f0: Array, channel: background.Channel
) -> tuple[laplace.Evidence, Array]:
    """The evidence, and the power of the harmonics and of the breath between them."""
    frequencies = f0[:, None] * spectrum.harmonic_orders(*found.noise.shape)
    density = jax.vmap(jnp.interp, (0, None, 0))(frequencies, background.FREQUENCIES, channel.noise)
    count = harmonics.periods(f0)[:, None]
    floor = density * 6 * f0[:, None] / (count * spectrum.RATE)
    inside = frequencies <= channel.band[:, 1:]
    periodic = (inside * (abs(found.amplitudes) ** 2 - found.noise)).sum(1) / 2
    breath = (inside * (found.noise - floor) * count / 3).sum(1)
    powers = jnp.maximum(jnp.stack([periodic, breath], 1), 0)
    return laplace.as_evidence(found, f0, jnp.asarray(channel.band), floor), powers


def _in_order(values: np.ndarray, *others: np.ndarray) -> None:
    """Sort each frame's formants in place, and carry along their bandwidths and `others`."""
    order = values[..., FORMANTS].argsort(-1)
    for array in (values, *others):
        for part in (FORMANTS, BANDWIDTHS):
            array[..., part] = np.take_along_axis(array[..., part], order, -1)


def _choose(modes: np.ndarray, costs: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A path through the candidates. A running median bridges frames that missed its mode."""
    values = modes @ spectrum.PRIOR_ROOT.T + spectrum.PRIOR_MEAN
    _in_order(values)
    path = in_blocks(
        lambda i: search.likeliest_path(values[i, :, FORMANTS], costs[i], starts[i]),
        len(costs), 256, margin=32,
    )  # fmt: skip
    frames, run = np.arange(len(path)), np.cumsum(starts)
    around = np.clip(frames[:, None] + np.arange(-2, 3), 0, len(path) - 1)
    around = np.where(run[around] == run[:, None], around, frames[:, None])
    return spectrum.whiten(np.median(values[frames, path][around], 1))


def _polarity(scores: Float[np.ndarray, "frames 2"]) -> tuple[int, float]:
    """The sign, and its margin in standard errors. Five frames count as one observation."""
    votes = np.tanh((scores[:, 0] - scores[:, 1]) / 10)
    margin = votes.sum() / np.sqrt(5 * (votes**2).sum() + 1e-9)
    return (1 if margin >= 0 else -1), float(abs(margin))


def find_shapes(timeline: Timeline, pitch: Pitch, lowest: float) -> list[Shape]:
    signal = timeline.at_rate(spectrum.RATE)
    channels = [
        background.estimate_channel(signal, span, pitch.f0[span], recording.rate)
        for span, recording in zip(timeline.spans, timeline.recordings, strict=True)
    ]
    voiced = np.flatnonzero(np.isfinite(pitch.f0))
    count = harmonic_count(lowest)
    powers_by_frame = [background.frame_powers(signal, span) for span in timeline.spans]
    wholes = list(zip(powers_by_frame, channels, timeline.gains.tolist(), strict=True))
    if not len(voiced):
        return [Shape.unvoiced(count, *whole) for whole in wholes]
    glide, owner = take(Glide(pitch.f0, pitch.chirp, pitch.swell), voiced), timeline.owner[voiced]
    size, stacked = harmonics.window_size(lowest, signal.rate), jax.tree.map(_stack, *channels)
    starts, codebook = np.diff(voiced, prepend=-2) > 1, search.templates()

    def measure(i: np.ndarray) -> Harmonics:
        frames = signal.windows(voiced[i], size)
        return harmonics.demodulate(frames, take(glide, i), signal.rate, count)

    found = in_blocks(measure, len(voiced), _BLOCK)

    def weigh(i: np.ndarray) -> tuple[laplace.Evidence, Array]:
        return _weigh(take(found, i), glide.f0[i], take(stacked, owner[i]))

    def propose(i: np.ndarray) -> tuple[Any, ...]:
        evidence, powers = weigh(i)
        return *search.candidates(evidence, codebook), powers

    modes, costs, powers = in_blocks(propose, len(voiced), _BLOCK)
    chosen = _choose(modes, costs, starts)
    aligned, scores = in_blocks(lambda i: search.align(chosen[i], weigh(i)[0]), len(voiced), _BLOCK)
    edges = np.searchsorted(owner, np.arange(len(channels) + 1))
    parts = [slice(first, last) for first, last in itertools.pairwise(edges)]
    polarities = [_polarity(scores[part]) for part in parts]
    signs = np.float32([sign for sign, _ in polarities])[owner]
    start = np.where(signs[:, None] > 0, aligned[:, 0], aligned[:, 1])

    def finish(indices: np.ndarray) -> smoothing.Smoothed:
        blocks = indices.reshape(-1, _BLOCK)
        fits = [
            laplace.descend(start[i], weigh(i)[0].with_polarity(signs[i]), 6, True) for i in blocks
        ]
        # An index repeats past either end, and must not count again.
        breaks = starts[indices] | (np.diff(indices, prepend=-1) == 0)
        return smoothing.smooth(jax.tree.map(_join, *fits), breaks)

    smoothed = in_blocks(finish, len(voiced), 6 * _BLOCK, margin=24)
    _in_order(smoothed.mean, smoothed.sd)
    return [
        Shape._make([*take((*smoothed, *found, powers), part), *whole, *polarity])
        for part, whole, polarity in zip(parts, wholes, polarities, strict=True)
    ]


def _stack(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays, dtype=np.float32)


def _join(*arrays: Array) -> np.ndarray:
    return np.concatenate(arrays)
