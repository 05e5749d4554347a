"""A trained segment model, and what can be asked of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon, as_lexicon
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.labels import Label, phone_name
from sonorant.data.utterances import Manifest
from sonorant.runtime.notices import notify
from sonorant.runtime.progress import progress_bar
from sonorant.speech.recognition.alignment import Alignment, notify_too_short, to_alignment
from sonorant.speech.recognition.base import (
    AbstractSearchRecognizer,
    Source,
    check_settings,
)
from sonorant.speech.recognition.language import NGram
from sonorant.speech.recognition.ldm.search import SegmentAcoustics, SegmentSearch
from sonorant.speech.recognition.ldm.segments import divided
from sonorant.speech.recognition.ldm.settings import SegmentDecoding, SegmentTraining
from sonorant.speech.recognition.networks import (
    Network,
    check_searchable,
    language_network,
    transcript_network,
)
from sonorant.speech.recognition.normalization import normalized
from sonorant.speech.recognition.routes import Route
from sonorant.speech.recognition.scoring import WordErrors, word_errors
from sonorant.speech.recognition.transcripts import check_words, with_transcripts
from sonorant.speech.recognition.units import Units

# The first frames of a segment score badly, so without a reward phones are deleted.
_PHONE_DECODING = {"lm_weight": 6.0, "word_penalty": -12.0}


def with_phones_as_words(manifest: Manifest, tier: str | None) -> Manifest:
    """The manifest in which each labelled utterance's words are its phones."""
    if not any(utterance.labels for utterance in manifest):
        return manifest
    labelled = manifest.where(lambda utterance: utterance.labels is not None)
    phones = {
        utterance: tuple(filter(None, (phone_name(label.text) for label in labels)))
        for utterance, labels in zip(labelled, labelled.read_labels(tier), strict=True)
    }
    utterances = tuple(replace(u, words=phones.get(u, u.words)) for u in manifest)
    return replace(manifest, utterances=utterances)


def check_size(manifest: Manifest, networks: Sequence[Network], models: int, longest: int) -> None:
    """The table of segments is held in a few copies, beside the search's own floats."""
    check_searchable(manifest, [len(n.states) + 4 * models * longest for n in networks])


@dataclass(frozen=True, eq=False, repr=False)
class SegmentRecognizer(AbstractSearchRecognizer):
    """A recogniser in which each phone is a short linear dynamical system.

    `train(..., model="ldm")` makes one. It has `recognize`, `errors` and `save` as a `Recognizer`
    does, but does not adapt to speakers.

    Attributes:
        settings: How it was trained.
        features: How audio becomes frames.
        encoding: The centre and scale that standardise those frames.
        units: The lexicon, and the segments of each phone.
        spellings: The usual spelling of each training word, by its lower case.
        bigram: The language model of the training transcripts.
        acoustics: Each region's linear system, and each segment's durations.
        of_phones: Whether it was trained on label files with no lexicon, so that its words are
            phones.
        traces: Each pass's objective per frame, and under "best routes" the score per frame of each
            realignment.

    Example:
        ```py
        from sonorant.speech.recognition import train

        recognizer = train("train.csv", model="ldm", dynamics="pass")  # path,labels
        print(recognizer.errors("test.csv", recognizer.recognize("test.csv")))
        ```
    """

    model: ClassVar[str] = "ldm"
    settings: SegmentTraining
    features: AudioFeatures
    encoding: Encoding
    units: Units
    spellings: dict[str, str]
    bigram: NGram
    acoustics: SegmentAcoustics
    of_phones: bool
    traces: dict[str, list[float]]

    def classify(self, manifest: Source, **settings: Any) -> list[list[Label]]:
        """Name the phone that each labelled interval sounds most like, given its boundaries.

        It needs a recogniser of phones, with one segment each. A phone's prior is its frequency in
        training.

        Args:
            manifest: The utterances, with their label files.
            **settings: The fields of `SegmentDecoding`, of which `duration_weight` applies.

        Returns:
            For each utterance, its intervals as (start, end, phone), with "" for silence.
        """
        if not self.of_phones or self.units.states_per_unit > 1:
            raise ValueError("to classify, train on label files with no lexicon and one state")
        decoding = self._decoding(settings)
        manifest = read_manifest(manifest, "test").analyzed(self.features)
        check_searchable(manifest, [4 * self.acoustics.log_durations.size] * len(manifest))
        names, keys = ("", *self.units.phones), {p: key for key, p in self.spellings.items()}
        # The end of an utterance stands in for silence.
        prior = np.array([self.bigram.unigrams[keys.get(name, "</s>")] for name in names])
        search, results = self._search(decoding), []
        labels = manifest.read_labels(self.settings.tier)
        for index, frames in enumerate(self._frames(manifest)):
            (table,), best = search.tables([frames]), []
            for start, end in manifest.frame_edges(index, labels[index]):
                # An interval too short to hold a frame takes the next one.
                first = min(start, len(frames) - 1)
                _, starts, ends = divided([([0], first, max(end, first + 1))], search.longest).T
                scores = table[ends - 1, ends - starts - 1].sum(0)
                best.append(names[np.argmax(scores + decoding.duration_weight * prior)])
            results.append(
                [old._replace(text=n) for old, n in zip(labels[index], best, strict=True)]
            )
        return results

    def align(
        self,
        manifest: Source,
        *,
        lexicon: str | Path | Lexicon | None = None,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[Alignment | None]:
        """Find when each word and phone of the transcripts is spoken.

        The boundaries have no intervals, and a word with no pronunciation is an error.

        Args:
            manifest: The utterances, with their transcripts.
            lexicon: Further words, or new pronunciations of known ones, as a file or a dict.
            progress: Whether to show a progress bar; by default only in a terminal or notebook.
            **settings: The fields of `SegmentDecoding`, of which `duration_weight` applies.

        Returns:
            Each utterance's alignment, or None if it has no transcript or is too short for it.
        """
        decoding, units = self._decoding(settings), self.units.knowing(as_lexicon(lexicon) or {})
        whole = self.transcribed(manifest).spelled_as_in(units.lexicon)
        spoken = with_transcripts(whole)
        check_words(spoken, units.lexicon, source="the lexicon, or using untrained phones")
        manifest = spoken.analyzed(self.features)
        network_of = cache(partial(transcript_network, units))
        networks = [network_of(utterance.words or ()) for utterance in manifest]
        routes = self._routes(manifest, networks, decoding, progress)
        found = {
            given: to_alignment(route, network, utterance, self.features)
            for given, route, network, utterance in zip(
                spoken, routes, networks, manifest, strict=True
            )
            if len(route.nodes)
        }
        notify_too_short([utterance.name for utterance in spoken if utterance not in found])
        return list(map(found.get, whole))

    def transcribed(self, manifest: Source) -> Manifest:
        """The manifest with the words, or the labels' phones, that `recognize` should find."""
        manifest = read_manifest(manifest, "test")
        return with_phones_as_words(manifest, self.settings.tier) if self.of_phones else manifest

    def errors(self, manifest: Source, texts: Sequence[str]) -> WordErrors:
        """Count the errors in recognised texts: of phones if `of_phones`, and otherwise of words.

        Args:
            manifest: The utterances, with their transcripts or label files.
            texts: A text for each, as from `recognize`.

        Returns:
            The substitutions, deletions and insertions in each utterance.
        """
        return word_errors(self.transcribed(manifest), texts, exact=self.of_phones)

    @property
    def num_parameters(self) -> int:
        """The numbers in the systems, with nothing taken off for the state's free basis."""
        regions, observed, size = self.acoustics.systems.emission.shape
        noise = observed * (observed + 1) // 2 if self.settings.noise == "full" else observed
        moving = 0 if self.settings.dynamics == "none" else size * (2 * size + 3)
        return regions * (observed * (size + 1) + noise + moving)

    def __repr__(self) -> str:
        return (
            f"SegmentRecognizer({len(self.spellings)} {'phones' if self.of_phones else 'words'}, "
            f"{len(self.acoustics.regions)} models in {self.acoustics.regions.sum()} regions, "
            f"state of {self.settings.state_dim}, {self.features.rate} Hz)"
        )

    def _decoding(self, settings: dict[str, Any]) -> SegmentDecoding:
        if settings.pop("adapt", None) not in (None, "none"):
            notify("An ldm recogniser does not adapt, so adapt has no effect.")
        check_settings(self.model, SegmentDecoding, settings)
        return SegmentDecoding(**(_PHONE_DECODING if self.of_phones else {}) | settings)

    def _frames(self, manifest: Manifest) -> list[np.ndarray]:
        return normalized(manifest, self.settings.normalize, self.encoding)

    def _search(self, decoding: SegmentDecoding) -> SegmentSearch:
        return SegmentSearch(
            self.acoustics, self.settings.dynamics == "pass", decoding.duration_weight
        )

    def _words(
        self,
        manifest: Manifest,
        model: NGram,
        words: list[str],
        decoding: Any,
        progress: bool | None,
    ) -> list[tuple[str, ...] | None]:
        network = language_network(
            self.units, model, words, decoding.lm_weight, decoding.word_penalty
        )
        routes = self._routes(manifest, [network] * len(manifest), decoding, progress)
        return [route.words if len(route.nodes) else None for route in routes]

    def _routes(
        self, manifest: Manifest, networks: Sequence[Network], decoding: Any, progress: bool | None
    ) -> list[Route]:
        check_size(manifest, networks, *self.acoustics.log_durations.shape)
        found = self._search(decoding).routes(networks, self._frames(manifest))
        return [
            route
            for route, _ in progress_bar(progress, found, desc="decoding", total=len(manifest))
        ]
