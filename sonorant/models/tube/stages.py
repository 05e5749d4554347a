"""The staged fit: measure each recording, learn its speaker, and then infer every frame."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from sonorant.data.labels import Label
from sonorant.data.recording import Recording
from sonorant.models.tube import (
    background,
    comb,
    formants,
    harmonics,
    numbering,
    pulses,
    shapes,
    speakers,
    spectrum,
)
from sonorant.models.tube.background import Channel
from sonorant.models.tube.channels import learn_channels
from sonorant.models.tube.harmonics import Glide, Harmonics
from sonorant.models.tube.pitch import Tracker, speaker_ranges
from sonorant.models.tube.resonances import Resonances, find_resonances
from sonorant.models.tube.result import Analysis, Formants, Pitch, Shape
from sonorant.models.tube.speakers import Speaker, Token
from sonorant.models.tube.timeline import FRAME_RATE, Timeline, batches, in_blocks, joined, take

_MOST_HARMONICS = 80
_USUAL_FLOOR = 90
# The share of a labelled vowel at either end that its neighbours colour.
TRANSITION = 0.2


class Source(NamedTuple):
    """A recording, who speaks in it, and any of that speaker's vowels that are labelled."""

    recording: Recording
    speaker: str
    vowels: Sequence[Label] = ()


class _Measured(NamedTuple):
    """All that later stages need of one recording's audio.

    `sounding` lists the frames that hold more than background, and the last three describe those.
    """

    pitch: Pitch
    hum: np.ndarray
    gain: float
    channel: Channel
    frame_powers: Float[np.ndarray, " frames"]
    harmonics: Harmonics
    sounding: Int[np.ndarray, " sounding"]
    labelled: Bool[np.ndarray, " sounding"]
    resonances: Resonances
    cues: Float[np.ndarray, "sounding 2"]

    @property
    def f0(self) -> Float[np.ndarray, " sounding"]:
        return self.pitch.f0[self.sounding]

    @property
    def own(self) -> Bool[np.ndarray, " sounding"]:
        """The frames that are surely the speaker's."""
        return self.labelled | ~self.labelled.any()


def harmonic_count(lowest: float) -> int:
    return min(_MOST_HARMONICS, 8 * int(np.ceil(spectrum.CEILING / lowest / 8)))


def analyze(
    sources: Sequence[Source], lowest: float, highest: float, pitch_only: bool
) -> Iterator[Analysis]:
    for group in _whole_speakers(sources):
        with jax.enable_x64(False):
            analyses = _analyze_group(group, lowest, highest, pitch_only)
        yield from analyses


def _whole_speakers(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """Consecutive recordings that are worth analysing together, with no speaker left in part."""
    last = {source.speaker: index for index, source in enumerate(sources)}
    start = stop = 0
    for batch in batches([source.recording for source in sources]):
        stop += len(batch)
        if all(last[source.speaker] < stop for source in sources[start:stop]):
            yield list(sources[start:stop])
            start = stop


def _analyze_group(
    sources: list[Source], lowest: float, highest: float, pitch_only: bool
) -> list[Analysis]:
    parts = list(batches([source.recording for source in sources]))

    def tracker(batch: list[Recording]) -> Tracker:
        return Tracker(Timeline(batch, comb.RATE), lowest, highest)

    # A speaker's range needs all the recordings first. The evidence of only one batch is kept.
    first = tracker(parts[0])
    heard = first.heard() + [own for batch in parts[1:] for own in tracker(batch).heard()]
    ranges = speaker_ranges(heard, [source.speaker for source in sources])
    analyses, measured = list[Analysis](), list[_Measured]()
    for batch, rows in zip(parts, _slices([*map(len, parts)]), strict=True):
        own = first if batch is parts[0] else tracker(batch)
        timeline, pitch = own.timeline, own.pitch(ranges[rows])
        del own.evidence
        if pitch_only:
            for index, span in enumerate(timeline.spans):
                analyses.append(
                    Analysis(batch[index], take(pitch, span), None, timeline.hum[index])
                )
        else:
            measured += _measure(timeline, pitch, [one.vowels for one in sources[rows]], lowest)
    return analyses or _infer(sources, measured)


def frames_within(label: Label, trim: float = 0.0) -> tuple[int, int]:
    """The first and last frame of a label, less a share `trim` at each end."""
    margin = trim * (label.end - label.start)
    first, last = (round(t * FRAME_RATE) for t in (label.start + margin, label.end - margin))
    return max(first, 0), max(last, 0)


def _measure(
    timeline: Timeline, pitch: Pitch, vowels: Sequence[Sequence[Label]], lowest: float
) -> list[_Measured]:
    signal, spans = timeline.at_rate(spectrum.RATE), timeline.spans
    labelled, sounding = np.zeros((2, timeline.num_frames), bool)
    channels, powers, tops = [], [], np.zeros(timeline.num_frames)
    for span, recording, labels in zip(spans, timeline.recordings, vowels, strict=True):
        channels.append(background.estimate_channel(signal, span, pitch.f0[span], recording.rate))
        powers.append(background.frame_powers(signal, span))
        for first, last in map(frames_within, labels):
            labelled[span][first : last + 1] = True
        labelled[span] &= powers[-1] > 1e-12
        sounding[span] = background.above_background(powers[-1], channels[-1])
        tops[span] = background.highest_resonance(channels[-1], recording.rate)
    voiced = np.flatnonzero(np.isfinite(pitch.f0))
    sounding |= labelled | np.isfinite(pitch.f0)
    frames = np.flatnonzero(sounding)
    glide = take(Glide(pitch.f0, pitch.chirp, pitch.swell), voiced)
    count = harmonic_count(lowest)

    def demodulate(i: np.ndarray) -> Harmonics:
        # Most blocks hold no low pitch, and need under half of the samples times harmonics.
        floor = max(lowest, _USUAL_FLOOR) if glide.f0[i].min() >= _USUAL_FLOOR else lowest
        windows = signal.windows(voiced[i], harmonics.window_size(floor, signal.rate))
        own = harmonics.demodulate(windows, take(glide, i), signal.rate, harmonic_count(floor))
        return jax.tree.map(lambda part: np.pad(part, ((0, 0), (0, count - part.shape[1]))), own)

    found = Harmonics(*(np.zeros((0, count), kind) for kind in (np.complex64, np.float32)))  # type: ignore[arg-type]
    if len(voiced):
        found = in_blocks(demodulate, len(voiced), shapes.BLOCK)
    # With no sound at all, the first frame of the gap gives the arrays their shapes.
    some = frames if len(frames) else np.zeros(1, int)
    heard = (
        labelled[some],
        find_resonances(signal, some, tops[some].clip(1800)),
        pulses.creak_cues(signal, some),
    )
    measured = []
    for index, span in enumerate(spans):
        own, rows = (slice(*np.searchsorted(a, [span.start, span.stop])) for a in (voiced, frames))
        whole = timeline.hum[index], float(timeline.gains[index]), channels[index], powers[index]
        parts = take(found, own), frames[rows] - span.start, *take(heard, rows)
        measured.append(_Measured._make([take(pitch, span), *whole, *parts]))
    return measured


def _slices(counts: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *counts]))))


def _clearest(one: _Measured) -> np.ndarray:
    """Among the sounding frames, the loud voiced ones, or in whisper the loud ones."""
    powers = one.frame_powers[one.sounding]
    loud = one.own & (powers > 0.02 * np.quantile(one.frame_powers, 0.95))
    voiced = loud & np.isfinite(one.f0)
    return np.flatnonzero(voiced if voiced.sum() > 0.1 * loud.sum() else loud)


def _tokens(source: Source, one: _Measured, speaker: int, offset: int) -> Iterator[Token]:
    for label in source.vowels:
        first, last = frames_within(label, TRANSITION)
        rows = np.arange(*np.searchsorted(one.sounding, [first, last + 1]))
        if len(rows):
            yield Token(speaker, label.text, offset + rows)


def _number(
    found: Resonances, f0: np.ndarray, scales: np.ndarray, starts: np.ndarray, tokens: list[Token]
) -> tuple[numbering.Numbered, dict[tuple[int, str], np.ndarray]]:
    """The numbering without labels gives each speaker's vowels, which then inform it."""
    rivals = numbering.rivals_of(found, f0, scales)
    numbered = numbering.number(rivals, starts, 0.0)
    means = speakers.vowel_means(tokens, numbered.formants)
    if not means:
        return numbered, means
    expected = np.full((len(starts), 3), np.nan, np.float32)
    for token in tokens:
        expected[token.frames] = means.get(token[:2], np.nan)
    return numbering.number(rivals, starts, numbering.phone_scores(rivals, expected)), means


def _infer(sources: list[Source], measured: list[_Measured]) -> list[Analysis]:
    names = list(dict.fromkeys(source.speaker for source in sources))
    speaker = np.array([names.index(source.speaker) for source in sources])
    members = [np.flatnonzero(speaker == index) for index in range(len(names))]
    counts = [len(one.sounding) for one in measured]
    rows, owner = _slices(counts), np.repeat(np.arange(len(sources)), counts)
    f0, labelled, cues, found, own = joined(
        [(one.f0, one.labelled, one.cues, one.resonances, one.own) for one in measured]
    )
    ranges = [speakers.pitch_range(f0[own & (speaker[owner] == i)]) for i in range(len(names))]
    clearest = [part.start + _clearest(one) for one, part in zip(measured, rows, strict=True)]
    evidence, scales, lengths = (
        speakers.scale_evidence(found, f0, clearest),
        np.zeros((len(rows), 3)),
        [],
    )
    for recordings, (_, median, _) in zip(members, ranges, strict=True):
        scale, scales[recordings] = speakers.tract_scales(evidence[recordings], median)
        lengths.append(speakers.REFERENCE_LENGTH * float(np.exp(-scale)))

    voiced, fitted = np.isfinite(f0), None
    means, channel_means = dict[tuple[int, str], np.ndarray](), dict[int, np.ndarray]()
    tracks = Formants.absent(0)
    if len(f0):
        starts = np.concatenate([np.diff(one.sounding, prepend=-2) > 1 for one in measured])
        tokens = [
            token
            for index, (source, one) in enumerate(zip(sources, measured, strict=True))
            for token in _tokens(source, one, int(speaker[index]), rows[index].start)
        ]
        numbered, means = _number(found, f0, np.float32(scales[owner]), starts, tokens)
        if voiced.any():
            anchor = shapes.anchor_of(take(numbered, voiced), f0[voiced], scales[owner[voiced], 1])
            breaks = (starts | ~np.roll(voiced, 1))[voiced]
            amplitudes = joined([one.harmonics for one in measured])
            frames = shapes.Voiced(f0[voiced], amplitudes, owner[voiced], breaks, anchor)
            channels = jax.tree.map(lambda *a: np.float32(a), *(one.channel for one in measured))
            frames, channel_means, error = learn_channels(frames, channels, speaker[frames.owner])
            fitted = shapes.fit_shapes(frames, channels, error)
        usual = np.array(ranges)[speaker[owner], 1]
        voicing = joined([one.pitch.voiced_probability[one.sounding] for one in measured])
        sounding = formants.Sounding(numbered, f0, voicing, starts, labelled, cues, usual)
        tracks = formants.combine(sounding, fitted)

    learnt = [
        Speaker(
            name,
            lengths[index],
            ranges[index],
            tuple(np.ravel(channel_means.get(index, [])).tolist()),
            {key[1]: tuple(np.exp(v).tolist()) for key, v in means.items() if key[0] == index},
        )
        for index, name in enumerate(names)
    ]
    analyses, parts = [], _slices([len(one.harmonics.noise) for one in measured])
    for index, (source, one) in enumerate(zip(sources, measured, strict=True)):
        whole: Any = one.frame_powers, one.channel, one.gain
        shape = Shape.unvoiced(one.harmonics.noise.shape[1], *whole)
        if fitted:
            *smoothed, powers = take((*fitted.smoothed, fitted.powers), parts[index])
            fields: Any = *smoothed, *one.harmonics, powers, *whole, *fitted.polarities[index]
            shape = Shape(*fields)
        track = take(tracks, rows[index]).spread(one.sounding, len(one.frame_powers))
        who = learnt[speaker[index]]
        analyses.append(Analysis(source.recording, one.pitch, shape, one.hum, track, who))
    return analyses
