"""What recognisers share, whatever their acoustic model."""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.store import RECOGNIZER
from sonorant.speech.recognition import language
from sonorant.speech.recognition.alignment import Alignment, to_alignment
from sonorant.speech.recognition.decoding import Route
from sonorant.speech.recognition.networks import Network, language_network, transcript_network
from sonorant.speech.recognition.scoring import WordErrors, word_errors
from sonorant.speech.recognition.units import Units, check_transcripts

type Source = str | Path | Manifest
type LanguageModel = str | Path | language.Bigram | None

# Frames times nodes. The search holds about three floats for each.
_MOST_CELLS = 300_000_000


def check_settings(model: str, kind: Any, settings: Iterable[str]) -> None:
    """Raise unless all the `settings` are fields of the dataclass `kind`."""
    known = [field.name for field in fields(kind)]
    for name in settings:
        if name not in known:
            raise ValueError(f"{model} has no setting {name!r}; it has {listing(known, 20)}")


def check_searchable(manifest: Manifest, sizes: Sequence[int]) -> None:
    for utterance, size in zip(manifest, sizes, strict=True):
        if utterance.frames is not None and len(utterance.frames) * size > _MOST_CELLS:
            raise ValueError(
                f"{utterance.name}: {utterance.seconds:.0f} s is too long to search among "
                f"{size} states; cut it into parts, or use fewer words"
            )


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
    ) -> list[str]: ...

    def align(
        self, manifest: Source, *, progress: bool | None = None, **settings: Any
    ) -> list[Alignment | None]:
        raise ValueError(f"{self.model} cannot align; use supervector-hmm or ldm")

    def ivectors(self, manifest: Source, by: str = "utterance") -> Any:
        raise ValueError(f"{self.model} has no vectors; use supervector-hmm")

    def transcribed(self, manifest: Source) -> Manifest:
        """The manifest with the words that `recognize` should find."""
        return read_manifest(manifest, "test")

    def errors(self, manifest: Source, texts: Sequence[str]) -> WordErrors:
        """How `texts` differ from what was said."""
        return word_errors(self.transcribed(manifest), texts)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write to a new folder, or over an earlier recogniser if `overwrite` is set."""
        # Fields that are tuples of arrays go to the archive, and the others to the description.
        description: dict[str, Any] = {"model": self.model}
        arrays: dict[str, Any] = {}
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if isinstance(value, language.Bigram):
                description[field.name] = value._asdict()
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
    bigram: language.Bigram

    @abc.abstractmethod
    def _decoding(self, settings: dict[str, Any]) -> Any:
        """Checked settings, which include `lm_weight` and `word_penalty`."""

    @abc.abstractmethod
    def _routes(
        self, manifest: Manifest, networks: Sequence[Network], decoding: Any, progress: bool | None
    ) -> list[Route]: ...

    def recognize(
        self,
        manifest: Source,
        *,
        lm: LanguageModel = None,
        single_word: bool = False,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[str]:
        """The text of each utterance. Transcripts are never read.

        `lm` is an ARPA file, or "loop" for equally likely words; by default it is the bigram of
        the training transcripts. `settings` are the fields of the model's decoding settings.
        """
        decoding = self._decoding(settings)
        network = self.network(lm, single_word, decoding)
        manifest = read_manifest(manifest, "test").analyzed(self.features)
        routes = self._routes(manifest, [network] * len(manifest), decoding, progress)
        if short := [u.name for u, r in zip(manifest, routes, strict=True) if not len(r.nodes)]:
            notify(f"Too short to hold a word, so left without text: {listing(short, 20)}.")
        return [" ".join(self.spellings.get(word, word) for word in r.words) for r in routes]

    def align(
        self, manifest: Source, *, progress: bool | None = None, **settings: Any
    ) -> list[Alignment | None]:
        """The times of each transcript's words and phones; None where the audio is too short."""
        decoding = self._decoding(settings)
        manifest = self.transcribed(manifest).spelled_as_in(self.units.lexicon)
        check_transcripts(manifest, self.units.lexicon, "the lexicon, or using untrained phones")
        manifest = manifest.analyzed(self.features)
        network_of = cache(partial(transcript_network, self.units))
        networks = [network_of(utterance.words or ()) for utterance in manifest]
        routes = self._routes(manifest, networks, decoding, progress)
        if short := [u.name for u, r in zip(manifest, routes, strict=True) if not len(r.nodes)]:
            notify(f"Not aligned, as too short for its transcript: {listing(short, 20)}.")
        return [
            to_alignment(route, network, utterance, self.features) if len(route.nodes) else None
            for route, network, utterance in zip(routes, networks, manifest, strict=True)
        ]

    def network(self, lm: LanguageModel, single_word: bool, decoding: Any) -> Network:
        """The graph that `recognize` searches."""
        if lm is None or lm == "loop":
            model = language.word_loop(self.spellings) if lm else self.bigram
        else:
            model = lm if isinstance(lm, language.Bigram) else language.read_arpa(lm)
        words = [word for word in model.words if self.units.pronunciations(word)]
        if not words:
            raise ValueError(f"{lm}: has none of the recogniser's words")
        if unknown := [word for word in model.words if not self.units.pronunciations(word)]:
            notify(f"In the language model, but with no trained pronunciation: {listing(unknown)}.")
        if single_word:
            model = language.single_word(words)
        return language_network(self.units, model, words, decoding.lm_weight, decoding.word_penalty)
