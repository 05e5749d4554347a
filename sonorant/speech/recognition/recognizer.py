"""A trained recogniser, and what can be asked of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.data.ivectors import IVectors
from sonorant.data.manifests import read_manifest
from sonorant.data.notices import listing, notify
from sonorant.data.utterances import Manifest, in_threads
from sonorant.speech.recognition import adaptation, language
from sonorant.speech.recognition.acoustics import Acoustics, Counts
from sonorant.speech.recognition.alignment import Alignment, to_alignment
from sonorant.speech.recognition.decoding import Route, adapt_and_decode, best_routes
from sonorant.speech.recognition.networks import Network, language_network, transcript_network
from sonorant.speech.recognition.normalization import normalized
from sonorant.speech.recognition.settings import Decoding, Training
from sonorant.speech.recognition.units import Units, check_transcripts

type Source = str | Path | Manifest
type LanguageModel = str | Path | language.Bigram | None

# Frames times nodes. The search holds about three floats for each.
_MOST_CELLS = 300_000_000
# Enough to stand for the eigenvoices' lack of a prior, and still solvable with no frames.
_NO_PRIOR = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Recognizer:
    """Methods take a `Manifest`, or anything that `read_manifest` does.

    `independent` is the ordinary HMM that makes the first pass, `supervector` the model that
    adapts, and `eigenvoices` a baseline. `traces` holds each stage's bound per frame.
    """

    settings: Training
    features: AudioFeatures
    encoding: Encoding
    units: Units
    spellings: dict[str, str]
    bigram: language.Bigram
    independent: Acoustics
    supervector: Acoustics
    eigenvoices: Acoustics
    traces: dict[str, list[float]]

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
        the training transcripts. `settings` are the fields of `Decoding`.
        """
        decoding = self._decoding(settings)
        network = self.network(lm, single_word, decoding)
        manifest = read_manifest(manifest, "test").analyzed(self.features)
        routes, _ = self._decode(manifest, [network] * len(manifest), decoding, progress)
        if short := [u.name for u, r in zip(manifest, routes, strict=True) if not len(r.nodes)]:
            notify(f"Too short to hold a word, so left without text: {listing(short, 20)}.")
        return [" ".join(self.spellings.get(word, word) for word in r.words) for r in routes]

    def align(
        self, manifest: Source, *, progress: bool | None = None, **settings: Any
    ) -> list[Alignment | None]:
        """The times of each transcript's words and phones; None where the audio is too short."""
        decoding, manifest = self._decoding(settings), read_manifest(manifest, "test")
        check_transcripts(manifest, self.units.lexicon, "the lexicon, or using untrained phones")
        manifest = manifest.analyzed(self.features)
        networks = [transcript_network(self.units, u.words or ()) for u in manifest]
        routes, _ = self._decode(manifest, networks, decoding, progress)
        if short := [u.name for u, r in zip(manifest, routes, strict=True) if not len(r.nodes)]:
            notify(f"Not aligned, as too short for its transcript: {listing(short, 20)}.")
        return [
            to_alignment(route, network, utterance, self.features) if len(route.nodes) else None
            for route, network, utterance in zip(routes, networks, manifest, strict=True)
        ]

    def ivectors(
        self, manifest: Source, by: str = "utterance", *, progress: bool | None = None
    ) -> IVectors:
        """The vector of each "utterance" or "speaker", given the words that are recognised."""
        manifest = read_manifest(manifest, "test")
        firsts = [manifest.utterances[members[0]] for members in manifest.groups(by)]
        decoding = Decoding(adapt=by, residual_strength=np.inf)
        networks = [self.network(None, False, decoding)] * len(manifest)
        summary = partial(adaptation.vector_posterior, self.supervector)
        _, found = self._decode(
            manifest.analyzed(self.features), networks, decoding, progress, summary
        )
        names = tuple((by == "speaker" and first.speaker) or first.name for first in firsts)
        return IVectors(names, *map(np.array, zip(*found, strict=True)))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write to a new folder, or over an earlier recogniser if `overwrite` is set."""
        from sonorant.speech.recognition.storage import save_recognizer

        save_recognizer(self, Path(path), overwrite)

    def __repr__(self) -> str:
        states, components, _, rank = self.supervector.loadings.shape
        return (
            f"Recognizer({len(self.spellings)} words, {states} states of {components} Gaussians, "
            f"rank {rank}, {self.features.rate} Hz)"
        )

    def network(self, lm: LanguageModel, single_word: bool, decoding: Decoding) -> Network:
        """The graph that `recognize` searches."""
        if lm is None or lm == "loop":
            model = language.word_loop(self.spellings) if lm else self.bigram
        else:
            model = lm if isinstance(lm, language.Bigram) else language.read_arpa(lm)
        words = [word for word in model.words if word in self.units.lexicon]
        if not words:
            raise ValueError(f"{lm}: has none of the recogniser's words")
        if unknown := [word for word in model.words if word not in self.units.lexicon]:
            notify(f"In the language model, but with no trained pronunciation: {listing(unknown)}.")
        if single_word:
            model = language.single_word(words)
        return language_network(self.units, model, words, decoding.lm_weight, decoding.word_penalty)

    def _decoding(self, settings: dict[str, Any]) -> Decoding:
        """A recogniser that pools a speaker's utterances to normalise them also adapts to them."""
        adapt = "speaker" if self.settings.normalize == "speaker" else "utterance"
        return Decoding(settings.pop("adapt", None) or adapt, **settings)

    def _adapter(self, decoding: Decoding) -> tuple[Acoustics, Callable[..., np.ndarray]]:
        if decoding.method == "map":
            return self.independent, partial(adaptation.map_means, strength=decoding.map_strength)
        if decoding.method == "mllr":
            return self.independent, partial(adaptation.mllr_means, strength=decoding.mllr_strength)
        if decoding.method == "eigenvoice":
            return self.eigenvoices, partial(adaptation.supervector_means, strength=_NO_PRIOR)
        return self.supervector, partial(
            adaptation.supervector_means,
            strength=decoding.vector_strength,
            residual=decoding.residual,
        )

    def _decode(
        self,
        manifest: Manifest,
        networks: Sequence[Network],
        decoding: Decoding,
        progress: bool | None,
        summary: Callable[[Counts], Any] | None = None,
    ) -> tuple[list[Route], list[Any]]:
        """Each utterance's route, and a `summary` of each group's counts along them."""
        frames = normalized(manifest, self.settings.normalize, self.encoding)
        for utterance, values, network in zip(manifest, frames, networks, strict=True):
            if len(values) * len(network.states) > _MOST_CELLS:
                raise ValueError(
                    f"{utterance.name}: {utterance.seconds:.0f} s is too long to search among "
                    f"{len(network.states)} states; cut it into parts, or use fewer words"
                )

        def decode(members: list[int]) -> tuple[list[Route], Any]:
            graphs, values = [networks[i] for i in members], [frames[i] for i in members]
            routes, model = best_routes(self.independent, graphs, values), self.independent
            if decoding.adapt != "none":
                start, adapt = self._adapter(decoding)
                routes, model = adapt_and_decode(
                    start, adapt, graphs, values, routes, decoding.rounds
                )
            return routes, summary and summary(model.counts(values, [r.states for r in routes]))

        groups = manifest.groups("speaker" if decoding.adapt == "speaker" else "utterance")
        hidden = None if progress is None else not progress
        results = list(
            tqdm(in_threads(decode, groups), "decoding", len(groups), False, disable=hidden)
        )
        placed = {
            index: route
            for members, (routes, _) in zip(groups, results, strict=True)
            for index, route in zip(members, routes, strict=True)
        }
        return [placed[index] for index in range(len(manifest))], [found for _, found in results]
