"""Recognising isolated words from their structures alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures, differences
from sonorant.data.lexicons import usual_spellings, word_key
from sonorant.data.manifests import read_manifest
from sonorant.data.notices import listing, notify
from sonorant.data.utterances import Manifest
from sonorant.inference.parts import check_count
from sonorant.speech.recognition.base import (
    AbstractRecognizer,
    LanguageModel,
    Source,
    check_settings,
)
from sonorant.speech.recognition.units import check_transcripts
from sonorant.speech.structure import extraction
from sonorant.speech.structure.events import Events, covariance_of, streams

# Utterances times the entries of a structure vector.
_MOST_VALUES = 200_000_000
_SHRINKAGE = 0.5


@dataclass(frozen=True)
class StructureTraining:
    """See docs/structure.md. The `seed` has no effect, since nothing is drawn."""

    events: int = 20
    width: int = 2
    deltas: bool = True
    iterations: int = 10
    shrinkage: float = _SHRINKAGE
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("events", self.events, 2, extraction.MAX_EVENTS)
        check_count("width", self.width)
        check_count("iterations", self.iterations)
        if not 0 < self.shrinkage <= 1:
            raise ValueError(f"shrinkage must be above 0 and at most 1, not {self.shrinkage}")

    def vector_size(self, features: AudioFeatures) -> int:
        count = len(streams(features.num_cepstra - 1, self.width)) * (1 + self.deltas)
        return count * self.events * (self.events - 1) // 2


class Discriminant(NamedTuple):
    """Words are Gaussian with one covariance, so their log odds are linear in the vector."""

    weights: Float[np.ndarray, "entries words"]
    biases: Float[np.ndarray, " words"]

    @classmethod
    def fit(cls, vectors: np.ndarray, words: np.ndarray, shrinkage: float) -> "Discriminant":
        """The covariance moves towards its diagonal by `shrinkage`; 1 ignores correlations."""
        means = np.array([vectors[words == word].mean(0) for word in range(words.max() + 1)])
        center, residuals = means.mean(0), vectors - means[words]
        # One example of each word has no spread of its own.
        scale = np.sqrt((residuals**2).mean(0) + 1e-2 * vectors.var(0) + 1e-12)
        spread = residuals / scale * np.sqrt((1 - shrinkage) / (shrinkage * len(vectors)))
        targets = ((means - center) / scale).T
        if len(spread) < spread.shape[1]:
            inner = spread @ spread.T + np.eye(len(spread))
            weights = targets - spread.T @ np.linalg.solve(inner, spread @ targets)
        else:
            weights = np.linalg.solve(spread.T @ spread + np.eye(len(targets)), targets)
        weights = weights / (shrinkage * scale[:, None])
        return cls(weights, -((means + center).T * weights).sum(0) / 2)

    def choose(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors @ self.weights + self.biases).argmax(-1)


def structure_vectors(
    manifest: Manifest, settings: StructureTraining, progress: bool | None = False
) -> dict[int, Float[np.ndarray, " entries"]]:
    """The vector of each analysed utterance, by position. A notice names those that have none."""
    assert manifest.features
    usable, reasons = {}, []
    for index, utterance in enumerate(manifest):
        try:
            speech = extraction.speech_in(utterance, manifest.features)
            covariance_of(differences(speech.frames), utterance.name)
            usable[index] = speech
        except ValueError as error:
            reasons.append(error)
    if reasons:
        notify(f"Left out: {listing(reasons, 5)}.")
    names, vectors = [""] * settings.events, {}
    found = extraction.aligned([*usable.values()], settings.events, settings.iterations, progress)
    for index, (speech, shares) in zip(usable, found, strict=True):
        parts = [speech.frames, differences(speech.frames)][: 1 + settings.deltas]
        vector = np.concatenate([Events.of(names, p, shares).vector(settings.width) for p in parts])
        vectors[index] = vector
    return vectors


@dataclass(frozen=True, eq=False, repr=False)
class StructureRecognizer(AbstractRecognizer):
    """It takes each utterance for one of the training `texts`."""

    model: ClassVar[str] = "structure"
    settings: StructureTraining
    features: AudioFeatures
    texts: Sequence[str]
    discriminant: Discriminant

    def recognize(
        self,
        manifest: Source,
        *,
        lm: LanguageModel = None,
        single_word: bool = False,
        progress: bool | None = None,
        **settings: Any,
    ) -> list[str]:
        """The text of each utterance, which is empty if it has no structure."""
        if settings.pop("adapt", None) not in (None, "none"):
            notify("A structure recogniser does not adapt, so adapt has no effect.")
        if unused := [*settings, *["lm"] * (lm not in (None, "loop"))]:
            raise ValueError(
                f"structure chooses among whole utterances, and takes no {listing(unused)}"
            )
        manifest = read_manifest(manifest, "test")
        _check_size(manifest, self.settings, self.features)
        vectors = structure_vectors(manifest.analyzed(self.features), self.settings, progress)
        found = {
            index: self.texts[int(self.discriminant.choose(v))] for index, v in vectors.items()
        }
        return [found.get(index, "") for index in range(len(manifest))]

    def __repr__(self) -> str:
        return (
            f"StructureRecognizer({len(self.texts)} words, {self.settings.events} events, "
            f"streams of {self.settings.width}, {self.features.rate} Hz)"
        )


def _check_size(manifest: Manifest, settings: StructureTraining, features: AudioFeatures) -> None:
    most = _MOST_VALUES // settings.vector_size(features)
    if len(manifest) > most:
        raise ValueError(
            f"{len(manifest)} utterances are too many for structures of this size; give at most "
            f"{most}, or use fewer events"
        )


def train_structure(
    manifest: Source,
    lexicon: None = None,
    *,
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> StructureRecognizer:
    """Train on isolated words or fixed phrases. `options` are the fields of `StructureTraining`."""
    check_settings(StructureRecognizer.model, StructureTraining, options)
    settings, manifest = StructureTraining(**options), read_manifest(manifest, "train")
    if lexicon is not None:
        raise ValueError("structure has a model for each whole word, and takes no lexicon")
    if not isinstance(features, AudioFeatures):
        features = replace(extraction.FEATURES, kind=features or "mfcc")
    extraction.check_features(features)
    check_transcripts(manifest, None)
    _check_size(manifest, settings, features)
    said = [" ".join(utterance.words or ()) for utterance in manifest]
    if any(" " in text for text in said):
        notify("A structure recogniser knows only whole transcripts, and cannot combine words.")
    manifest = manifest.analyzed(features)
    vectors = structure_vectors(manifest, settings, progress)
    spellings = usual_spellings([[said[index] for index in vectors]])
    if len(spellings) < 2:
        raise ValueError("structure needs usable recordings of at least two different words")
    keys, words = np.unique([word_key(said[index]) for index in vectors], return_inverse=True)
    discriminant = Discriminant.fit(np.array([*vectors.values()]), words, settings.shrinkage)
    texts = [spellings[key] for key in keys]
    return StructureRecognizer(settings, manifest.features or features, texts, discriminant)
