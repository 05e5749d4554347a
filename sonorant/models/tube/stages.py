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
from sonorant.models.tube.speakers import Speaker, VowelFrames
from sonorant.models.tube.timeline import (
    FRAME_RATE,
    Timeline,
    batches,
    in_blocks,
    joined,
    stretch_starts,
    take,
)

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
    analyses: list[Analysis] = []
    measured: list[_Measured] = []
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
    return analyses if pitch_only else _infer(sources, measured)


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
    resonances = find_resonances(signal, some, tops[some].clip(1800))
    cues = pulses.creak_cues(signal, some)
    measured = []
    for index, span in enumerate(spans):
        own, rows = (slice(*np.searchsorted(a, [span.start, span.stop])) for a in (voiced, frames))
        measured.append(
            _Measured(
                pitch=take(pitch, span),
                hum=timeline.hum[index],
                gain=float(timeline.gains[index]),
                channel=channels[index],
                frame_powers=powers[index],
                harmonics=take(found, own),
                sounding=frames[rows] - span.start,
                labelled=labelled[frames[rows]],
                resonances=take(resonances, rows),
                cues=cues[rows],
            )
        )
    return measured


def _slices(counts: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *counts]))))


def _clearest(one: _Measured) -> np.ndarray:
    """Among the sounding frames, the loud voiced ones, or in whisper the loud ones."""
    powers = one.frame_powers[one.sounding]
    loud = one.own & (powers > 0.02 * np.quantile(one.frame_powers, 0.95))
    voiced = loud & np.isfinite(one.f0)
    return np.flatnonzero(voiced if voiced.sum() > 0.1 * loud.sum() else loud)


def _tokens(source: Source, one: _Measured, speaker: int, offset: int) -> Iterator[VowelFrames]:
    for label in source.vowels:
        first, last = frames_within(label, TRANSITION)
        rows = np.arange(*np.searchsorted(one.sounding, [first, last + 1]))
        if len(rows):
            yield VowelFrames(speaker, label.text, offset + rows)


def _number(
    found: Resonances,
    f0: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    tokens: list[VowelFrames],
) -> tuple[numbering.Numbered, dict[tuple[int, str], np.ndarray]]:
    """The numbering without labels gives each speaker's vowels, which then inform it."""
    rivals = numbering.rivals_of(found, f0, scales)
    numbered = numbering.number(rivals, starts, 0.0)
    means = speakers.vowel_means(tokens, numbered.formants)
    if not means:
        return numbered, means
    expected = np.full((len(starts), 3), np.nan, np.float32)
    for token in tokens:
        expected[token.frames] = means.get((token.speaker, token.phone), np.nan)
    return numbering.number(rivals, starts, numbering.phone_scores(rivals, expected)), means


def _tracts(
    evidence: Float[np.ndarray, "recordings scales"],
    speaker: Int[np.ndarray, " recordings"],
    median_pitches: Sequence[float],
) -> tuple[list[float], Float[np.ndarray, "recordings 3"]]:
    """Each speaker's tract length in cm, and the 10%, 50% and 90% points of each recording's log
    factor on the formants.
    """
    lengths, scales = [], np.zeros((len(evidence), 3))
    for index, median_pitch in enumerate(median_pitches):
        own = speaker == index
        scale, scales[own] = speakers.tract_scales(evidence[own], median_pitch)
        lengths.append(speakers.REFERENCE_LENGTH * float(np.exp(-scale)))
    return lengths, scales


def _fit_voiced(
    measured: list[_Measured],
    frames: formants.Sounding,
    owner: Int[np.ndarray, " sounding"],
    speaker: Int[np.ndarray, " recordings"],
    scales: Float[np.ndarray, " recordings"],
) -> tuple[shapes.Fitted, dict[int, np.ndarray]]:
    """The source and tract of the voiced frames, and each speaker's mean channel."""
    voiced = np.isfinite(frames.f0)
    f0, owner = frames.f0[voiced], owner[voiced]
    anchor = shapes.anchor_of(take(frames.numbered, voiced), f0, scales[owner])
    starts = (frames.starts | ~np.roll(voiced, 1))[voiced]
    amplitudes = joined([one.harmonics for one in measured])
    channels = jax.tree.map(
        lambda *own: np.array(own, np.float32), *(one.channel for one in measured)
    )
    known = shapes.Voiced(f0, amplitudes, owner, starts, anchor)
    learnt = learn_channels(known, channels, speaker[owner])
    return shapes.fit_shapes(learnt.voiced, channels, learnt.glottal_error), learnt.means


def _shapes(measured: list[_Measured], fitted: shapes.Fitted | None) -> Iterator[Shape]:
    """Each recording's own part of the fit to all the voiced frames."""
    parts = _slices([len(one.harmonics.noise) for one in measured])
    for index, one in enumerate(measured):
        whole: Any = one.frame_powers, one.channel, one.gain
        if fitted is None:
            yield Shape.unvoiced(one.harmonics.noise.shape[1], *whole)
        else:
            smoothed, powers = take((fitted.smoothed, fitted.powers), parts[index])
            fields: Any = *smoothed, *one.harmonics, powers, *whole, *fitted.polarities[index]
            yield Shape(*fields)


def _infer(sources: list[Source], measured: list[_Measured]) -> list[Analysis]:
    """The stages that pool a speaker's recordings, whose sounding frames they lay end to end."""
    names = list(dict.fromkeys(source.speaker for source in sources))
    speaker = np.array([names.index(source.speaker) for source in sources])
    counts = [len(one.sounding) for one in measured]
    rows, owner = _slices(counts), np.repeat(np.arange(len(sources)), counts)
    f0, labelled, cues, found, own = joined(
        [(one.f0, one.labelled, one.cues, one.resonances, one.own) for one in measured]
    )
    ranges = [speakers.pitch_range(f0[own & (speaker[owner] == i)]) for i in range(len(names))]
    median_pitches = [median for _, median, _ in ranges]
    clearest = [part.start + _clearest(one) for one, part in zip(measured, rows, strict=True)]
    evidence = speakers.scale_evidence(found, f0, clearest)
    lengths, scales = _tracts(evidence, speaker, median_pitches)

    tracks, fitted = Formants.absent(0), None
    vowel_means: dict[tuple[int, str], np.ndarray] = {}
    channel_means: dict[int, np.ndarray] = {}
    if len(f0):
        starts = np.concatenate([stretch_starts(one.sounding) for one in measured])
        tokens = [
            token
            for index, (source, one) in enumerate(zip(sources, measured, strict=True))
            for token in _tokens(source, one, int(speaker[index]), rows[index].start)
        ]
        numbered, vowel_means = _number(found, f0, scales[owner].astype(np.float32), starts, tokens)
        usual_pitch = np.array(median_pitches)[speaker[owner]]
        voicing = joined([one.pitch.voiced_probability[one.sounding] for one in measured])
        frames = formants.Sounding(numbered, f0, voicing, starts, labelled, cues, usual_pitch)
        if np.isfinite(f0).any():
            fitted, channel_means = _fit_voiced(measured, frames, owner, speaker, scales[:, 1])
        tracks = formants.combine(frames, fitted)

    learnt = []
    for index, name in enumerate(names):
        channel = tuple(channel_means[index].tolist()) if index in channel_means else ()
        vowels = {
            phone: tuple(np.exp(logs).tolist())
            for (who, phone), logs in vowel_means.items()
            if who == index
        }
        learnt.append(Speaker(name, lengths[index], ranges[index], channel, vowels))
    analyses = []
    for index, shape in enumerate(_shapes(measured, fitted)):
        recording, one = sources[index].recording, measured[index]
        track = take(tracks, rows[index]).spread(one.sounding, len(one.frame_powers))
        who = learnt[speaker[index]]
        analyses.append(Analysis(recording, one.pitch, shape, one.hum, track, who))
    return analyses
