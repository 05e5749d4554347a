"""Recordings with their speakers and transcripts, and their features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.audio import analysis_rate, map_files, read_audio, sample_rate, to_mono
from sonorant.data.formats.lexicons import Lexicon, bare_word, look_up, split_words, written_words
from sonorant.data.labels import Label, choose_tier, read_tiers
from sonorant.runtime.notices import listing

_MOST_OVERRUN_SECONDS = 0.5
DETAIL = AudioFeatures(window_seconds=0.0125, hop_seconds=0.005, deltas=0)


@dataclass(frozen=True, eq=False)
class Utterance:
    """A recording, or part of one, with its speaker and transcript.

    `read_manifest` makes them. To list recordings in Python, give `name`, `file` and any of
    `speaker`, `words`, `span`, `labels` and `channel`. Reading and analysis fill in the rest.

    Attributes:
        name: What the manifest and any messages call it.
        file: The audio file, as a `Path`.
        speaker: Who speaks. Without one, the utterance counts as a speaker of its own.
        words: The transcript, or None if there is none.
        span: Its start and end in seconds, if it is part of a longer recording.
        frames: Its features, with shape (frames, features). The middles of long pauses are left
            out, so that their length changes no result.
        seconds: Its duration, once it has been analysed.
        labels: A file of timed phone labels.
        channel: The channel to use, counted from 0. By default the channels are mixed.
        positions: The number of each of the `frames` among all the utterance's frames.
        prominent: Which of the `frames` hold clear sound.
        written: The words with their brackets and apostrophes, as in `[noise]` and `'em`.
        detail: Cepstra every 5 ms of all of it, among which the aligner places boundaries.
        recording: In a folder of recordings, the audio's path below that folder.
        tier: The TextGrid's tier that held the transcript, if the recording has several.
    """

    name: str
    file: Path
    speaker: str | None = None
    words: tuple[str, ...] | None = None
    span: tuple[float, float] | None = None
    frames: Float[np.ndarray, "frames features"] | None = field(default=None, repr=False)
    seconds: float = 0.0
    labels: Path | None = None
    channel: int | None = None
    positions: Int[np.ndarray, " frames"] | None = field(default=None, repr=False)
    prominent: Bool[np.ndarray, " frames"] | None = field(default=None, repr=False)
    written: tuple[str, ...] = field(default=(), repr=False)
    detail: Float[np.ndarray, "short cepstra"] | None = field(default=None, repr=False)
    recording: str | None = None
    tier: str | None = None

    @property
    def heard(self) -> Float[np.ndarray, "frames features"]:
        """The `frames` of an utterance that has been analysed."""
        assert self.frames is not None
        return self.frames

    def hearing(self, signal: np.ndarray, features: AudioFeatures, rate: int) -> "Utterance":
        """A copy with the frames of a mono `signal`, which is sampled at `rate` Hz."""
        frames, (heard, prominent) = features.of_recording(signal, rate)
        return replace(
            self,
            frames=frames[heard],
            seconds=len(signal) / rate,
            positions=np.flatnonzero(heard),
            prominent=prominent[heard],
            detail=None,
        )

    def times(self, features: AudioFeatures) -> Float[np.ndarray, " frames"]:
        """The centre of each of its frames, in seconds of the recording."""
        assert self.frames is not None and features.rate
        positions = np.arange(len(self.frames)) if self.positions is None else self.positions
        start = self.span[0] if self.span else 0
        return start + features.times(int(positions[-1]) + 1, features.rate)[positions]

    def saying(self, text: str | None) -> "Utterance":
        """A copy whose transcript is `text`, split into words without their punctuation."""
        if text is None:
            return self
        return replace(self, words=split_words(text), written=written_words(text))


@dataclass(frozen=True, eq=False, repr=False)
class Manifest:
    """A list of utterances, on which recognisers and aligners are trained and run.

    It has a length, and iterates over its utterances.

    Attributes:
        utterances: The utterances, in order.
        features: The features that they hold, or None if the audio has not been analysed yet.

    Example:
        ```python
        from pathlib import Path

        from sonorant.speech.recognition import Manifest, Utterance

        manifest = Manifest((
            Utterance("first", Path("first.wav"), speaker="ann", words=("yes",)),
            Utterance("second", Path("second.wav"), speaker="bob", words=("no",)),
        ))
        print(manifest.where(lambda utterance: utterance.speaker == "ann"))
        ```
    """

    utterances: tuple[Utterance, ...]
    features: AudioFeatures | None = None

    def __post_init__(self) -> None:
        if not self.utterances:
            raise ValueError("there are no utterances")

    def __len__(self) -> int:
        return len(self.utterances)

    def __iter__(self) -> Iterator[Utterance]:
        return iter(self.utterances)

    def __repr__(self) -> str:
        return f"Manifest({len(self)} utterances, {len(self.groups('speaker'))} speakers)"

    def where(self, keep: Callable[[Utterance], bool]) -> "Manifest":
        """Choose some of the utterances, for example to hold out a speaker.

        Args:
            keep: A function that says whether to keep an utterance.

        Returns:
            A manifest of those that are kept, of which there must be at least one.
        """
        return replace(self, utterances=tuple(filter(keep, self)))

    def spelled_as_in(self, lexicon: Lexicon | None) -> "Manifest":
        """The manifest in which words such as [noise] and 'em keep the signs that `lexicon` has."""

        def spelled(utterance: Utterance) -> Utterance:
            if not lexicon or tuple(map(bare_word, utterance.written)) != utterance.words:
                return utterance
            words = (
                word if look_up(lexicon, word) else bare_word(word) for word in utterance.written
            )
            return replace(utterance, words=tuple(words))

        return replace(self, utterances=tuple(map(spelled, self)))

    def groups(self, by: str) -> list[list[int]]:
        """Find which utterances belong together.

        Args:
            by: "speaker", or "utterance" for each one alone.

        Returns:
            The positions of each group's utterances, in order of first appearance.
        """
        if by not in ("speaker", "utterance"):
            raise ValueError(f"utterances are grouped by 'speaker' or 'utterance', not {by!r}")
        members: dict[str | int, list[int]] = {}
        for index, utterance in enumerate(self):
            key = utterance.speaker if by == "speaker" and utterance.speaker else index
            members.setdefault(key, []).append(index)
        return list(members.values())

    def check_files(self) -> None:
        """Raise an error that names any audio files that are needed and do not exist."""
        missing = list(dict.fromkeys(u.file for u in self if not u.file.is_file()))
        if missing and not self.features:
            raise FileNotFoundError(f"no such audio file: {listing(missing)}")

    def read_labels(self, tier: str | None = None) -> list[list[Label]]:
        """Read each utterance's file of phone labels.

        Args:
            tier: The TextGrids' tier. By default it is the only one, or that of the phones. A
                master label file is searched for the audio's name instead.

        Returns:
            For each utterance, its intervals as (start, end, text) in seconds.
        """
        if unlabelled := [u.name for u in self if u.labels is None]:
            raise ValueError(f"there is no label file for {listing(unlabelled)}")
        read, found = cache(read_tiers), []
        for utterance in self:
            assert utterance.labels
            path, suffix = utterance.labels, utterance.labels.suffix.lower()
            tiers = read(path, rate=sample_rate(utterance.file)) if suffix == ".phn" else read(path)
            wanted = {".mlf": str(utterance.file.absolute()), ".textgrid": tier}.get(suffix)
            found.append(tiers[choose_tier(path, list(tiers), wanted)])
            end = found[-1][-1].end if found[-1] else 0
            seconds = utterance.seconds if self.features and not utterance.span else np.inf
            if end > seconds + _MOST_OVERRUN_SECONDS:
                raise ValueError(
                    f"{path}: runs to {end:.2f} s, but {utterance.file} lasts {seconds:.2f} s"
                )
        return found

    def frame_edges(self, index: int, labels: Sequence[Label]) -> Int[np.ndarray, "labels 2"]:
        """In an analysed utterance, the first frame of each label and the frame after its last."""
        assert self.features
        times = self.utterances[index].times(self.features)
        return np.searchsorted(times, np.reshape([label[:2] for label in labels], (-1, 2)))

    def analyzed(
        self, features: AudioFeatures | str | None = None, detailed: bool = False
    ) -> "Manifest":
        """Compute every utterance's features, so that several runs can share them.

        Args:
            features: An `AudioFeatures` or the name of its kind. By default they are those that the
                manifest already has, or else MFCCs.
            detailed: Whether to compute each utterance's `detail` too, which alignment needs.

        Returns:
            A manifest whose utterances hold their frames. If this one does, it is returned.
        """
        features = AudioFeatures(features) if isinstance(features, str) else features
        features = features or self.features or AudioFeatures()
        framed = self.features and self.features == replace(
            features, rate=features.rate or self.features.rate
        )
        if framed and not (detailed and any(utterance.detail is None for utterance in self)):
            return self
        if framed and self.features:
            features = self.features
        replace(self, features=None).check_files()
        by_file: dict[Path, list[Utterance]] = {}
        for utterance in self:
            by_file.setdefault(utterance.file, []).append(utterance)
        rate = analysis_rate({file: sample_rate(file) for file in by_file}, features.rate)

        def heard(utterance: Utterance, signal: np.ndarray) -> Utterance:
            if not framed:
                utterance = utterance.hearing(signal, features, rate)
            if detailed:
                utterance = replace(utterance, detail=DETAIL.of_recording(signal, rate)[0])
            return utterance

        def analyze(file: Path) -> dict[Utterance, Utterance]:
            samples = read_audio(file, rate)[0]
            signals = {c: _channel(samples, c, file) for c in {u.channel for u in by_file[file]}}
            cuts = ((u, _cut(signals[u.channel], rate, u)) for u in by_file[file])
            return {u: heard(u, signal) for u, signal in cuts}

        done = {old: new for part in map_files(analyze, by_file) for old, new in part.items()}
        return Manifest(tuple(done[utterance] for utterance in self), replace(features, rate=rate))


def _channel(samples: np.ndarray, channel: int | None, file: Path) -> np.ndarray:
    if channel is None:
        return to_mono(samples)
    if channel >= samples.shape[1]:
        raise ValueError(f"{file}: has no channel {channel}; they are counted from 0")
    return samples[:, channel]


def _cut(signal: np.ndarray, rate: int, utterance: Utterance) -> np.ndarray:
    if utterance.span is None:
        return signal
    (start, end), seconds = utterance.span, len(signal) / rate
    if start >= seconds or seconds + _MOST_OVERRUN_SECONDS < end < np.inf:
        raise ValueError(
            f"{utterance.name}: runs from {start} to {end} s, "
            f"but {utterance.file} lasts {seconds:.2f} s"
        )
    return signal[round(start * rate) : round(min(end, seconds) * rate)]
