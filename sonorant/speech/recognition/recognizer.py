"""A trained recogniser, and what can be asked of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.models.group_vectors import IVectors
from sonorant.runtime.progress import progress_bar
from sonorant.runtime.threads import in_threads
from sonorant.speech.recognition import adaptation
from sonorant.speech.recognition.acoustics import Acoustics, Scorer
from sonorant.speech.recognition.aligner.boundaries import BoundaryModel
from sonorant.speech.recognition.aligner.model import Aligner
from sonorant.speech.recognition.aligner.phones import PhoneModels
from sonorant.speech.recognition.alignment import Alignment
from sonorant.speech.recognition.base import (
    AbstractSearchRecognizer,
    LanguageModel,
    Source,
    check_settings,
)
from sonorant.speech.recognition.beam import BeamSearch
from sonorant.speech.recognition.decoding import (
    LEAST_TRANSFORM_FRAMES,
    Decoder,
    Group,
    batches,
    move_frames,
    move_means,
)
from sonorant.speech.recognition.language import NGram
from sonorant.speech.recognition.lattice import Sentence
from sonorant.speech.recognition.networks import check_searchable
from sonorant.speech.recognition.normalization import normalized
from sonorant.speech.recognition.perceptron import Perceptron
from sonorant.speech.recognition.projection import Projection
from sonorant.speech.recognition.settings import Decoding, Training
from sonorant.speech.recognition.units import Units

# Enough to stand for the eigenvoices' lack of a prior, and still solvable with no frames.
_NO_PRIOR = 1e-6
# A channel is a steady offset in the first cepstra, with this spread in standard units.
_CHANNEL_COLUMNS, _CHANNEL_SPREAD = 13, 0.5


class Word(NamedTuple):
    """A recognised word.

    Attributes:
        text: The word, as it was usually spelt in training.
        start: Its start, in seconds of the recording.
        end: Its end.
        confidence: Its posterior probability at its middle frame, among the words in the beam.
    """

    text: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True, eq=False, repr=False)
class Recognizer(AbstractSearchRecognizer):
    """A speech recogniser built on the supervector HMM, which adapts to speakers without labels.

    `train` and `load_recognizer` make one. Its methods `recognize`, `words`, `align` and `ivectors`
    take a `Manifest`, or anything that `read_manifest` does.

    Attributes:
        settings: How it was trained.
        features: How audio becomes frames.
        encoding: The centre and scale that standardise those frames.
        units: The lexicon, and the states of each phone.
        spellings: The usual spelling of each training word, by its lower case.
        bigram: The language model of the training transcripts.
        projection: The linear discriminant analysis of stacked frames.
        independent: The speaker-independent HMM, which decodes when nothing adapts.
        supervector: The HMM whose means move with each speaker's vector.
        canonical: The same, for frames that each speaker's affine transform has moved.
        eigenvoices: The HMM of the eigenvoice baseline.
        perceptron: The network whose scores join the Gaussians', if there is one.
        phones: The aligner's phone models.
        boundaries: The aligner's model of boundaries.
        traces: The objective per frame at each step, by the stage of training.

    Example:
        ```py
        from sonorant.speech.recognition import load_recognizer

        recognizer = load_recognizer("run")
        print(recognizer.recognize("test.csv", lm="trigram.arpa", adapt="utterance"))
        for word in recognizer.words("test.csv")[0]:
            print(word.text, word.start, word.end, word.confidence)
        ```
    """

    model: ClassVar[str] = "supervector-hmm"
    settings: Training
    features: AudioFeatures
    encoding: Encoding
    units: Units
    spellings: dict[str, str]
    bigram: NGram
    projection: Projection
    independent: Acoustics
    supervector: Acoustics
    canonical: Acoustics
    eigenvoices: Acoustics
    perceptron: Perceptron | None
    phones: PhoneModels
    boundaries: BoundaryModel | None
    traces: dict[str, list[float]]

    def align(
        self,
        manifest: Source,
        *,
        lexicon: str | Path | Lexicon | None = None,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[Alignment | None]:
        """Find when each word and phone of the transcripts is spoken, as `Aligner.align` does.

        Args:
            manifest: The utterances, with their transcripts.
            lexicon: Further words, or new pronunciations of known ones, as a file or a dict.
            progress: Whether to show a progress bar; by default only in a terminal or notebook.
            **settings: The fields of `Decoding`, which are accepted but do not change an alignment.

        Returns:
            Each utterance's alignment, or None if it has no transcript or is too short for it.
        """
        units, normalize = self.units.without_context(), self.settings.normalize
        aligner = Aligner(
            self.features, normalize, self.encoding, units, self.phones, self.boundaries
        )
        self._decoding(settings)
        return aligner.align(manifest, lexicon=lexicon, progress=progress)

    def words(
        self,
        manifest: Source,
        *,
        lm: LanguageModel = None,
        single_word: bool = False,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[list[Word]]:
        """Recognise each utterance, and give every word its times and a confidence.

        Args:
            manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
            lm: The language model, as for `recognize`.
            single_word: Whether each utterance is exactly one word.
            progress: Whether to show a progress bar; by default only in a terminal or notebook.
            **settings: The fields of `Decoding`.

        Returns:
            For each utterance, its words as (text, start, end, confidence), in seconds.
        """
        decoding = self._decoding(settings)
        search = BeamSearch(self.units, *self.vocabulary(lm, single_word), decoding)
        manifest = read_manifest(manifest, "test").analyzed(self.features)
        sentences, _ = self._decode(manifest, search, progress, rated=True)
        half, found = self.features.hop_seconds / 2, []
        for utterance, sentence in zip(manifest, sentences, strict=True):
            times = utterance.times(self.features).tolist()
            parts = zip(*sentence[1:], strict=True) if sentence else ()
            found.append(
                [
                    Word(self.spellings.get(key, key), times[a] - half, times[b - 1] + half, sure)
                    for key, (a, b), sure in parts
                ]
            )
        return found

    def ivectors(
        self, manifest: Source, by: str = "utterance", *, progress: bool | None = None
    ) -> IVectors:
        """Describe each utterance's or speaker's voice by the vector that adapts the model to it.

        The vectors are inferred from the words that are recognised, so they need no transcripts.

        Args:
            manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
            by: "utterance" or "speaker".
            progress: Whether to show a progress bar; by default only in a terminal or notebook.

        Returns:
            The groups' `names`, and their vectors' posterior `means` and `covariances`, with shapes
                (groups, rank) and (groups, rank, rank).
        """
        manifest = read_manifest(manifest, "test")
        firsts = [manifest.utterances[members[0]] for members in manifest.groups(by)]
        decoding = Decoding(adapt=by)
        search = BeamSearch(self.units, *self.vocabulary(None, False), decoding)

        def summary(group: Group) -> tuple[np.ndarray, np.ndarray]:
            counts = self.supervector.counts(*group.along_paths(group.original))
            return adaptation.vector_posterior(self.supervector, counts)

        _, found = self._decode(manifest.analyzed(self.features), search, progress, summary)
        names = tuple(u.speaker if by == "speaker" and u.speaker else u.name for u in firsts)
        return IVectors(names, *map(np.array, zip(*found, strict=True)))

    def __repr__(self) -> str:
        states, components, _, rank = self.supervector.loadings.shape
        return (
            f"Recognizer({len(self.spellings)} words, {states} states of {components} Gaussians, "
            f"rank {rank}, {self.features.rate} Hz)"
        )

    def _decoding(self, settings: dict[str, Any]) -> Decoding:
        check_settings(self.model, Decoding, settings)
        return Decoding(**{name: own for name, own in settings.items() if own is not None})

    def _words(
        self,
        manifest: Manifest,
        model: NGram,
        words: list[str],
        decoding: Any,
        progress: bool | None,
    ) -> list[tuple[str, ...] | None]:
        search = BeamSearch(self.units, model, words, decoding)
        sentences, _ = self._decode(manifest, search, progress)
        return [sentence.words if sentence else None for sentence in sentences]

    def _adapter(self, decoding: Decoding) -> tuple[Acoustics, Callable[[Group], None]]:
        """The model for the first pass, and one step of a group's adaptation."""
        baselines = {
            "map": (self.independent, adaptation.map_means, decoding.map_strength),
            "mllr": (self.independent, adaptation.mllr_means, decoding.mllr_strength),
            "eigenvoice": (self.eigenvoices, adaptation.supervector_means, _NO_PRIOR),
        }
        if decoding.method in baselines:
            model, means, strength = baselines[decoding.method]
            return self.independent, partial(
                move_means, Scorer(model), partial(means, strength=strength)
            )
        adapt = partial(adaptation.supervector_means, strength=decoding.vector_strength)
        channel = _CHANNEL_SPREAD * self.projection.offsets(_CHANNEL_COLUMNS)
        brief = Scorer(adaptation.with_channel(self.supervector, channel))
        canonical = Scorer(self.canonical)

        def step(group: Group) -> None:
            if decoding.adapt == "speaker" and sum(map(len, group.paths)) >= LEAST_TRANSFORM_FRAMES:
                move_frames(canonical, group)
                move_means(canonical, adapt, group, decoding.residual)
            else:
                move_means(brief, adapt, group, decoding.residual)

        # A narrow first pass would mishear a far-off group, and adapting would then confirm it.
        return adaptation.widened(brief.model), step

    def _decode(
        self,
        manifest: Manifest,
        search: BeamSearch,
        progress: bool | None,
        summary: Callable[[Group], Any] | None = None,
        rated: bool = False,
    ) -> tuple[list[Sentence | None], list[Any]]:
        """Each utterance's sentence, and a `summary` of each group."""
        decoding, states = search.decoding, len(self.units.parents)
        check_searchable(manifest, [states] * len(manifest))
        frames = normalized(manifest, self.settings.normalize, self.encoding)
        members = manifest.groups("speaker" if decoding.adapt == "speaker" else "utterance")
        start, step = (
            self._adapter(decoding) if decoding.adapt != "none" else (self.independent, None)
        )
        decoder, first = Decoder(self.units, search, self.perceptron, rated), Scorer(start)

        def decode(batch: slice) -> list[tuple[list[Sentence | None], Any]]:
            heard = [[self.projection.apply(frames[i]) for i in own] for own in members[batch]]
            groups = [Group(own, first) for own in heard]
            decoder.decode(groups, with_paths=bool(step), adapted=not step)
            if step:
                decoder.adapt(groups, step, decoding.rounds)
            return [(group.sentences, summary(group) if summary else None) for group in groups]

        parts = list(batches([sum(len(frames[i]) for i in own) for own in members], states))
        done = progress_bar(progress, in_threads(decode, parts), desc="decoding", total=len(parts))
        results = [result for part in done for result in part]
        placed = {
            index: sentence
            for own, (sentences, _) in zip(members, results, strict=True)
            for index, sentence in zip(own, sentences, strict=True)
        }
        return [placed[index] for index in range(len(manifest))], [found for _, found in results]
