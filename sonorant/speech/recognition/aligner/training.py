"""From transcripts to an aligner: a flat start, and then the model of boundaries."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon, as_lexicon
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.inference.resources import Resources
from sonorant.inference.stream import SAMPLES_IN_MEMORY
from sonorant.runtime.progress import begin_stage, progress_bar
from sonorant.runtime.resumable import once
from sonorant.speech.recognition.aligner.growing import LongRecording, grown
from sonorant.speech.recognition.aligner.model import Aligner
from sonorant.speech.recognition.aligner.phones import Moments
from sonorant.speech.recognition.aligner.pieces import (
    LONGEST_FRAMES,
    Piece,
    cut_along,
    cut_by_guess,
)
from sonorant.speech.recognition.aligner.program import PhoneAscent, flat_start
from sonorant.speech.recognition.base import check_settings
from sonorant.speech.recognition.networks import transcript_network
from sonorant.speech.recognition.normalization import find_encoding, normalized
from sonorant.speech.recognition.settings import Training
from sonorant.speech.recognition.transcripts import for_training, usable
from sonorant.speech.recognition.units import Units

# The prior's variance is renewed after this many sweeps.
_SWEEPS = 3
_ROUNDS_FROM_A_GUESS, _ROUNDS_ONCE_GROWN = 4, 2
# The rate of speech places words only in recordings of up to the first number of frames. With
# under the second number in those, the first model is grown.
_MOST_FRAMES_TO_GUESS, _LEAST_FRAMES_TO_START = 20_000, 6000
_ENOUGH_FRAMES, _ENOUGH_USES = 100_000, 30


def train_phones(
    manifest: str | Path | Manifest,
    lexicon: str | Path | Lexicon | None = None,
    *,
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Aligner:
    resources, entries = Resources.taken_from(settings), as_lexicon(lexicon)
    check_settings("the aligner", Training, settings)
    defaults: dict[str, Any] = {"units": "letters", "normalize": "speaker", "context_count": 0}
    options = Training(**defaults | settings)
    manifest, _ = for_training(read_manifest(manifest, "train"), entries)
    manifest, units = usable(manifest.analyzed(features, detailed=True), entries, options)
    with (
        progress_bar(progress) as bar,
        resumable(manifest, resources, units.description(), options),
    ):
        return AlignerTraining(manifest, units, options, resources, bar).aligner()


@contextmanager
def resumable(manifest: Manifest, resources: Resources, *about: Any) -> Iterator[None]:
    """Within it, training on this manifest in the way that `about` describes can be resumed."""

    def digest() -> str:
        said = [(utterance.speaker, utterance.words) for utterance in manifest]
        hashed = hashlib.sha256(repr((said, about, resources.bytes, resources.devices)).encode())
        for utterance in manifest:
            hashed.update(utterance.heard.tobytes())
        return f"training-{hashed.hexdigest()[:24]}"

    with (
        jax.enable_x64(True),
        resources.in_use(resources.capacity(resources.bytes / SAMPLES_IN_MEMORY), digest),
    ):
        yield


class AlignerTraining:
    """Afterwards `pieces` are the utterances with the long ones cut, in the aligner's frames."""

    def __init__(
        self, manifest: Manifest, units: Units, settings: Training, resources: Resources, bar: tqdm
    ) -> None:
        self.manifest, self.units, self.settings = manifest, units.without_context(), settings
        self.resources, self.bar = resources, bar
        self.encoding = find_encoding(manifest, settings.normalize)
        frames = normalized(manifest, settings.normalize, self.encoding)
        self.wholes = [Piece(i, frames[i], u.words or ()) for i, u in enumerate(manifest)]
        self.pieces = [own for own in self.wholes if len(own.frames) <= LONGEST_FRAMES]
        self.traces: dict[str, list[float]] = {}

    def aligner(self) -> Aligner:
        moments = flat_start([own.frames for own in self.wholes], len(self.units.parents))
        if long := [own for own in self.wholes if len(own.frames) > LONGEST_FRAMES]:
            moments = self._cut(long, moments)
        aligner = self._with(self._climbed(self.pieces, moments, "phones"))
        begin_stage(self.bar, "boundaries")
        found = [
            aligner.route(u, own.frames) for u, own in zip(self.manifest, self.wholes, strict=True)
        ]
        passes = [aligner.first_pass(u, *own) for u, own in zip(self.manifest, found, strict=True)]
        segmentations = list(aligner.segmentations(self.manifest, list(passes)))
        return replace(aligner, boundaries=aligner.boundary_model(segmentations))

    def _with(self, moments: Moments) -> Aligner:
        assert self.manifest.features
        normalize = self.settings.normalize
        return Aligner(
            self.manifest.features, normalize, self.encoding, self.units, moments.models()
        )

    def _fitting(self, pieces: list[Piece]) -> list[Piece]:
        """Those that are neither too short for their words, nor one endless pause."""
        return [
            p
            for p in pieces
            if self.units.least_frames(p.words) <= len(p.frames) <= 3 * LONGEST_FRAMES
        ]

    def _sample(self, pieces: list[Piece]) -> list[Piece]:
        """Single Gaussians need only so many frames, and then only more of the rare phones."""
        uses, frames, chosen = Counter[str](), 0, []
        for index in np.random.default_rng(0).permutation(len(pieces)):
            words = pieces[index].words
            phones = {
                phone for word in words for said in self.units.ways_to_say(word) for phone in said
            }
            if frames < _ENOUGH_FRAMES or any(uses[phone] < _ENOUGH_USES for phone in phones):
                uses.update(phones)
                frames += len(pieces[index].frames)
                chosen.append(index)
        return [pieces[index] for index in sorted(chosen)]

    def _climbed(self, pieces: list[Piece], moments: Moments, title: str) -> Moments:
        if not pieces:
            names = ", ".join(utterance.name for utterance in self.manifest.utterances[:3])
            raise ValueError(f"{names}: the transcripts are far too short for their recordings")
        pieces = self._sample(pieces)
        networks = [transcript_network(self.units, own.words) for own in pieces]
        frames, states = [own.frames for own in pieces], len(self.units.parents)
        ascent = PhoneAscent(frames, networks, states, self.resources)
        turns = math.ceil(2 * self.settings.iterations / _SWEEPS)
        for turn in range(1, turns + 1):
            name = f"{title} {turn}"
            moments, self.traces[name] = ascent.climb(moments, _SWEEPS, self.bar, name)
        return moments

    def _cut(self, long: list[Piece], moments: Moments) -> Moments:
        """Add the `long` recordings to the pieces, as a first model cuts them."""
        utterances = [self.manifest.utterances[own.owner] for own in long]
        pairs = list(zip(long, utterances, strict=True))
        sizes = np.array([len(own.frames) for own in self.wholes])
        brief = sizes <= _MOST_FRAMES_TO_GUESS
        if brief.all() or sizes[brief].sum() >= _LEAST_FRAMES_TO_START:
            guessed = [p for pair in pairs for p in cut_by_guess(*pair, self.units)]
            moments = self._climbed(self.pieces + self._fitting(guessed), moments, "guessed cuts")
            rounds = _ROUNDS_FROM_A_GUESS
        else:
            begin_stage(self.bar, "beginnings")
            recordings = [LongRecording.of(*pair) for pair in pairs]
            moments = once(partial(grown, recordings, self.units, moments))
            rounds = _ROUNDS_ONCE_GROWN
        begin_stage(self.bar, "long recordings", rounds)
        states = len(self.units.parents)

        def realigned(moments: Moments) -> Moments:
            aligner = self._with(moments)
            routes = [
                aligner.route(u, own.frames)[1]
                for u, own in zip(self.manifest, self.wholes, strict=True)
            ]
            # Garbage has states beyond those that are trained.
            whole = Moments.along(
                [own.frames for own in self.wholes], routes, states + self.units.states_per_unit
            )
            return Moments(*(own[:states] for own in whole))

        for _ in range(rounds):
            moments = once(partial(realigned, moments))
            self.bar.update()
        aligner = self._with(moments)
        for whole, utterance in zip(long, utterances, strict=True):
            self.pieces += self._fitting(
                cut_along(whole, aligner.route(utterance, whole.frames)[1])
            )
        return moments
