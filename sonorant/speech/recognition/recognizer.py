"""A trained recogniser, and what can be asked of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from sonorant.data.encoding import Encoding
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.models.group_vectors import IVectors
from sonorant.runtime.progress import progress_bar
from sonorant.runtime.threads import in_threads
from sonorant.speech.recognition import adaptation, language
from sonorant.speech.recognition.acoustics import Acoustics, Counts
from sonorant.speech.recognition.base import (
    AbstractSearchRecognizer,
    Source,
    check_searchable,
    check_settings,
)
from sonorant.speech.recognition.decoding import Route, adapt_and_decode, best_routes
from sonorant.speech.recognition.networks import Network
from sonorant.speech.recognition.normalization import normalized
from sonorant.speech.recognition.settings import Decoding, Training
from sonorant.speech.recognition.units import Units

# Enough to stand for the eigenvoices' lack of a prior, and still solvable with no frames.
_NO_PRIOR = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Recognizer(AbstractSearchRecognizer):
    """Methods take a `Manifest`, or anything that `read_manifest` does.

    `independent` is the ordinary HMM that makes the first pass, `supervector` the model that
    adapts, and `eigenvoices` a baseline. `traces` holds each stage's bound per frame.
    """

    model: ClassVar[str] = "supervector-hmm"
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

    def __repr__(self) -> str:
        states, components, _, rank = self.supervector.loadings.shape
        return (
            f"Recognizer({len(self.spellings)} words, {states} states of {components} Gaussians, "
            f"rank {rank}, {self.features.rate} Hz)"
        )

    def _decoding(self, settings: dict[str, Any]) -> Decoding:
        """A recogniser that pools a speaker's utterances to normalise them also adapts to them."""
        adapt = "speaker" if self.settings.normalize == "speaker" else "utterance"
        check_settings(self.model, Decoding, settings)
        return Decoding(settings.pop("adapt", None) or adapt, **settings)

    def _routes(
        self, manifest: Manifest, networks: Sequence[Network], decoding: Any, progress: bool | None
    ) -> list[Route]:
        return self._decode(manifest, networks, decoding, progress)[0]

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
        check_searchable(manifest, [len(network.states) for network in networks])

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
        results = list(
            progress_bar(progress, in_threads(decode, groups), desc="decoding", total=len(groups))
        )
        placed = {
            index: route
            for members, (routes, _) in zip(groups, results, strict=True)
            for index, route in zip(members, routes, strict=True)
        }
        return [placed[index] for index in range(len(manifest))], [found for _, found in results]
