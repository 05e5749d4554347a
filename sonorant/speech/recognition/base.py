"""What recognisers share, whatever their acoustic model."""

import abc
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.store import RECOGNIZER
from sonorant.speech.recognition import language
from sonorant.speech.recognition.alignment import Alignment
from sonorant.speech.recognition.scoring import WordErrors, word_errors
from sonorant.speech.recognition.units import Units

type Source = str | Path | Manifest
type LanguageModel = str | Path | language.NGram | None


def check_settings(model: str, kind: Any, settings: Iterable[str]) -> None:
    """Raise unless all the `settings` are fields of the dataclass `kind`."""
    known = [field.name for field in fields(kind)]
    for name in settings:
        if name not in known:
            raise ValueError(f"{model} has no setting {name!r}; it has {listing(known, 20)}")


class AbstractRecognizer(abc.ABC):
    """Methods take a `Manifest`, or anything that `read_manifest` does."""

    # The name that `--model` takes.
    model: ClassVar[str]
    features: AudioFeatures

    @abc.abstractmethod
    def recognize(
        self,
        manifest: Source,
        *,
        lm: LanguageModel = None,
        single_word: bool = False,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[str]:
        """Find the text of each utterance."""

    def align(
        self,
        manifest: Source,
        *,
        lexicon: str | Path | Lexicon | None = None,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[Alignment | None]:
        """Raise an error, since this kind of recogniser cannot align."""
        raise ValueError(f"{self.model} cannot align; use supervector-hmm or ldm")

    def words(self, manifest: Source, **settings: Any) -> Any:
        """Raise an error, since only the supervector HMM gives confidences."""
        raise ValueError(f"{self.model} gives no confidences; use supervector-hmm")

    def ivectors(self, manifest: Source, by: str = "utterance") -> Any:
        """Raise an error, since only the supervector HMM has vectors."""
        raise ValueError(f"{self.model} has no vectors; use supervector-hmm")

    def transcribed(self, manifest: Source) -> Manifest:
        """The manifest with the words that `recognize` should find."""
        return read_manifest(manifest, "test")

    def errors(self, manifest: Source, texts: Sequence[str]) -> WordErrors:
        """Count the word errors in recognised texts.

        Args:
            manifest: The utterances, with their transcripts.
            texts: A text for each, as from `recognize`.

        Returns:
            The substitutions, deletions and insertions in each utterance.
        """
        return word_errors(self.transcribed(manifest), texts)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the recogniser to a folder that `load_recognizer` opens.

        Args:
            path: The folder.
            overwrite: Whether to replace an earlier recogniser there.
        """
        # Fields that are tuples of arrays go to the archive, and the others to the description.
        description: dict[str, Any] = {"model": self.model}
        arrays: dict[str, Any] = {}
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, language.NGram):
                description[field.name] = value._asdict()
            elif isinstance(value, Units):
                description[field.name] = value.description()
            elif hasattr(value, "_fields"):
                arrays |= _flattened(field.name, value)
            else:
                description[field.name] = asdict(value) if is_dataclass(value) else value  # type: ignore[arg-type]
        RECOGNIZER.save(Path(path), overwrite, description, arrays)


def _flattened(name: str, value: Any) -> dict[str, Any]:
    if not hasattr(value, "_fields"):
        return {} if value is None else {name: value}
    parts = (_flattened(f"{name}/{part}", own) for part, own in value._asdict().items())
    return {key: values for part in parts for key, values in part.items()}


class AbstractSearchRecognizer(AbstractRecognizer):
    """A recogniser that finds the best route through a network of its units."""

    units: Units
    spellings: dict[str, str]
    bigram: language.NGram

    @abc.abstractmethod
    def _decoding(self, settings: dict[str, Any]) -> Any:
        """Checked settings, which include `lm_weight` and `word_penalty`."""

    @abc.abstractmethod
    def _words(
        self,
        manifest: Manifest,
        model: language.NGram,
        words: list[str],
        decoding: Any,
        progress: bool | None,
    ) -> list[tuple[str, ...] | None]:
        """Each utterance's best sentence of the `words`, or None if it is too short for any."""

    def recognize(
        self,
        manifest: Source,
        *,
        lm: LanguageModel = None,
        single_word: bool = False,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[str]:
        """Find the text of each utterance. Any transcripts are ignored.

        Args:
            manifest: The utterances, as a `Manifest` or anything that `read_manifest` takes.
            lm: The language model: an ARPA file, or "loop" for equally likely words. By default it
                is the bigram of the training transcripts.
            single_word: Whether each utterance is exactly one word.
            progress: Whether to show a progress bar; by default only in a terminal or notebook.
            **settings: The fields of `Decoding`, or for a segment model those of `SegmentDecoding`.

        Returns:
            The words of each utterance, joined by spaces. Audio that is too short for any word has
                an empty text.
        """
        decoding = self._decoding(settings)
        model, words = self.vocabulary(lm, single_word)
        manifest = read_manifest(manifest, "test").analyzed(self.features)
        found = self._words(manifest, model, words, decoding, progress)
        if short := [u.name for u, own in zip(manifest, found, strict=True) if own is None]:
            notify(f"Too short to hold a word, so left without text: {listing(short, 20)}.")
        return [" ".join(self.spellings.get(word, word) for word in own or ()) for own in found]

    def vocabulary(self, lm: LanguageModel, single_word: bool) -> tuple[language.NGram, list[str]]:
        """The language model, and its words that can be said, commonest in training first."""
        if lm is None or lm == "loop":
            model = language.word_loop(self.spellings) if lm else self.bigram
        else:
            model = lm if isinstance(lm, language.NGram) else language.read_arpa(lm)
        words = [word for word in model.words if self.units.pronunciations(word)]
        if not words:
            raise ValueError(f"{lm}: has none of the recogniser's words")
        if unknown := [word for word in model.words if not self.units.pronunciations(word)]:
            notify(f"In the language model, but with no trained pronunciation: {listing(unknown)}.")
        words.sort(key=lambda word: -self.bigram.unigrams.get(word, -math.inf))
        return language.single_word(words) if single_word else model, words
