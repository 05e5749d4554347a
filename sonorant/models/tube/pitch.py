"""Voicing, and a refined pitch with its interval, under the speaker's range."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data.recording import Recording
from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.tube import comb, harmonics, octaves, tracking
from sonorant.models.tube.harmonics import Glide
from sonorant.models.tube.result import Pitch
from sonorant.models.tube.timeline import (
    FRAME_RATE,
    Signal,
    Timeline,
    in_blocks,
    stretch_starts,
    take,
)
from sonorant.runtime.notices import notify

_BLOCK = 64
# To save time, the grid first stops at the top of speech. A higher voice is heard there or at a
# fraction of its pitch, and so many such frames have its recording tracked again on a wide grid.
_LEAST_HIGH_FRAMES = 4
# A speaker's range reaches so far beyond the quartiles of at least so many voiced frames.
_BEYOND_QUARTILES, _LEAST_FOR_RANGE = np.log([0.6, 1.55]), 50
# What a frame pays in nats for lying outside it, which a clear voice can well afford.
_COST_OUTSIDE = 2.0
_LEAST_FOR_NOTICE = 10


def top_of_speech(lowest: float, highest: float) -> float:
    """500 Hz, or as many octaves above a raised floor as that is above the usual one."""
    return min(highest, 500 * max(1, lowest / 55))


class Tracker:
    """The pitch of a timeline's recordings. `first` is the path that knows nothing of speakers."""

    def __init__(
        self, timeline: Timeline, lowest: float, highest: float, wide: bool = False
    ) -> None:
        self.timeline, self.lowest, self.highest = timeline, lowest, highest
        self.top = highest if wide else top_of_speech(lowest, highest)
        self.grid = comb.pitch_grid(lowest, self.top).astype(np.float32)
        self.evidence = tracking.measure(timeline, lowest, self.top, tracking.learnt_weights())
        self.first = tracking.track(timeline, self.evidence, self.grid)

    def heard(self) -> list[np.ndarray]:
        """The log pitch of each recording's voiced frames on the first path."""
        voiced = self.first.voiced_probability >= 0.5
        return [self.first.log_f0[span][voiced[span]] for span in self.timeline.spans]

    def pitch(self, ranges: Float[np.ndarray, "recordings 2"]) -> Pitch:
        """`ranges` are those of each recording's speaker, as logs."""
        path, pairs = self.first, zip(self.heard(), ranges, strict=True)
        if any(((own < low) | (own > high)).any() for own, (low, high) in pairs):
            log_grid = np.log(self.grid)
            outside = np.maximum(ranges[:, :1] - log_grid, log_grid - ranges[:, 1:])
            costs = (_COST_OUTSIDE * np.clip(outside / 0.1, 0, 1)).astype(np.float32)
            path = tracking.track(self.timeline, self.evidence, self.grid, costs)
        pitch = self._refined(path)
        for recording, span in zip(self.timeline.recordings, self.timeline.spans, strict=True):
            high = (pitch.f0[span] > 0.94 * self.top).sum() >= _LEAST_HIGH_FRAMES
            if high and self.top < self.highest:
                timeline = Timeline([recording], comb.RATE)
                wide = Tracker(timeline, self.lowest, self.highest, wide=True)
                for track, own in zip(pitch, wide._refined(wide.first), strict=True):
                    track[span] = own[timeline.spans[0]]
            self._say_if_outside(recording, pitch.f0[span])
        return pitch

    def _refined(self, path: tracking.PitchPath) -> Pitch:
        import soxr

        probability = np.where(self.timeline.valid, path.voiced_probability.round(6), 0)
        voiced = np.flatnonzero(probability >= 0.5)
        rows = np.full((5, len(probability)), np.nan, np.float32)
        if not len(voiced):
            return Pitch(probability, *rows)
        signal = self.timeline.signal
        if self.top <= 600:
            # The harmonics that refine such pitches lie below 2 kHz.
            signal = Signal(soxr.resample(signal.samples, 2, 1, "LQ"), signal.rate // 2)
        size = harmonics.window_size(self.lowest, signal.rate)
        slope = (path.log_f0[voiced + 1] - path.log_f0[voiced - 1]) * FRAME_RATE / 2
        inner = np.minimum(probability[voiced - 1], probability[voiced + 1]) >= 0.5
        start = Glide(np.exp(path.log_f0[voiced]), slope * (inner & (abs(slope) < 6)), 0 * slope)

        def refine(i: np.ndarray) -> Any:
            frames = signal.windows(voiced[i], size)
            return harmonics.refine(frames, take(start, i), path.spread[voiced[i]], signal.rate)

        glide, error, found, halved = in_blocks(refine, len(voiced), _BLOCK)
        starts = stretch_starts(voiced)
        # The window is too short to part the harmonics of a pitch far below the range.
        parted = glide.f0 > 1.5 * self.lowest
        factor, odd = octaves.factors(glide.f0, found, halved, parted, starts)
        f0 = glide.f0 * factor
        reach = np.exp(INTERVAL_90 * harmonics.pitch_sd(error, glide.chirp, f0, inner))
        # The grid's rivals are no rivals of a pitch that the harmonics have corrected.
        below = np.where(factor == 1, np.exp(path.low[voiced]), f0)
        above = np.where(factor == 1, np.exp(path.high[voiced]), f0)
        low = np.minimum(np.where(odd, glide.f0 / 2, f0) / reach, below)
        high = np.maximum(np.maximum(f0, glide.f0) * reach, above)
        rows[:, voiced] = f0, low, high, glide.chirp, glide.swell
        return Pitch(probability, *rows)

    def _say_if_outside(self, recording: Recording, f0: np.ndarray) -> None:
        outside = f0[(f0 < 0.9 * self.lowest) | (f0 > 1.05 * self.highest)]
        if len(outside) >= _LEAST_FOR_NOTICE:
            notify(
                f"{recording}: for {len(outside) / FRAME_RATE:.2f} s the voice is near "
                f"{np.median(outside):.0f} Hz, outside the pitch range of {self.lowest:g} to "
                f"{self.highest:g} Hz; widen it (--min-pitch, --max-pitch)"
            )


def speaker_ranges(
    heard: Sequence[np.ndarray], speakers: Sequence[str]
) -> Float[np.ndarray, "recordings 2"]:
    """The limits of log pitch for each recording, from all the recordings of its speaker."""
    pooled: dict[str, list[np.ndarray]] = {}
    for speaker, own in zip(speakers, heard, strict=True):
        pooled.setdefault(speaker, []).append(own)
    limits = {}
    for speaker, parts in pooled.items():
        own = np.sort(np.concatenate(parts))
        limits[speaker] = np.array([0.0, 10.0])
        if len(own) >= _LEAST_FOR_RANGE:
            limits[speaker] = own[[len(own) // 4, 3 * len(own) // 4]] + _BEYOND_QUARTILES
    return np.array([limits[speaker] for speaker in speakers])
