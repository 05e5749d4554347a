"""From transcripts to a recogniser. The aligner's phones give the first states of the frames; then
come contexts and a projection, mixtures, each speaker's transform, the supervectors and a
perceptron.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from sonorant.data.clustering import cluster
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon, as_lexicon, usual_spellings, word_key
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.inference.resources import Resources
from sonorant.runtime.notices import notify
from sonorant.runtime.progress import begin_stage, progress_bar
from sonorant.runtime.resumable import once
from sonorant.speech.recognition.acoustics import Acoustics, Frames, Scorer, by_state
from sonorant.speech.recognition.adaptation import eigenvoices, feature_transform, transformed
from sonorant.speech.recognition.aligner.training import AlignerTraining, resumable
from sonorant.speech.recognition.base import check_settings
from sonorant.speech.recognition.decoding import LEAST_TRANSFORM_FRAMES
from sonorant.speech.recognition.estimation import Aligned, Estimator, split_gaussians
from sonorant.speech.recognition.language import estimate_bigram
from sonorant.speech.recognition.networks import Network, transcript_network
from sonorant.speech.recognition.perceptron import (
    LEAST_FRAMES,
    LEAST_SPEAKERS,
    Perceptron,
    train_perceptron,
)
from sonorant.speech.recognition.projection import Projection
from sonorant.speech.recognition.recognizer import Recognizer
from sonorant.speech.recognition.routes import Route, best_route
from sonorant.speech.recognition.settings import MLLR_STRENGTH, TRANSFORM_STRENGTH, Training
from sonorant.speech.recognition.transcripts import for_training, usable
from sonorant.speech.recognition.units import GARBAGE, Units

_MOST_EIGENVOICE_GROUPS = 200
# Groups times Gaussians times features; training holds about 30 bytes for each.
_MOST_GROUP_CELLS = 20_000_000


def train_supervector(
    manifest: str | Path | Manifest,
    lexicon: str | Path | Lexicon | None = None,
    *,
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Recognizer:
    """Train a supervector HMM.

    `settings` are the fields of `Training`, and those of `Resources`, such as `checkpoint`.
    """
    resources = Resources.taken_from(settings)
    check_settings(Recognizer.model, Training, settings)
    options, entries = Training(**settings), as_lexicon(lexicon)
    manifest, unknown = for_training(read_manifest(manifest, "train"), entries)
    if unknown:
        notify(f"With no pronunciation, so trained as {GARBAGE}: {unknown}.")
    options = options.suited_to(manifest)
    manifest, units = usable(manifest.analyzed(features, detailed=True), entries, options)
    with (
        progress_bar(progress) as bar,
        resumable(manifest, resources, units.description(), options),
    ):
        return _Trainer(AlignerTraining(manifest, units, options, resources, bar), units, bar).run()


class _Trainer:
    """Viterbi training: estimate the model given each frame's state, and then the states anew."""

    def __init__(self, start: AlignerTraining, units: Units, bar: tqdm) -> None:
        self.manifest, self.settings, self.traces = start.manifest, start.settings, start.traces
        self.units, self.bar = units, bar
        self.aligner, self.pieces = start.aligner(), start.pieces
        self.networks = [transcript_network(units, own.words) for own in self.pieces]
        self.rng = np.random.default_rng(self.settings.seed)
        phones, parents = self.aligner.phones, units.parents
        self.routes = [
            best_route(
                network,
                phones.log_durations[parents],
                phones.scores(own.frames),
                parents[network.states],
            )
            for network, own in zip(self.networks, self.pieces, strict=True)
        ]
        self.groups = self._groups()

    def run(self) -> Recognizer:
        settings, features = self.settings, self.aligner.features
        turns = math.ceil(settings.iterations / 3)
        columns = len(replace(features, deltas=0).columns)
        begin_stage(self.bar, "contexts", turns)
        for _ in range(turns):
            heard = [own.frames for own in self.pieces]
            projection = Projection.learnt(heard, [own.states for own in self.routes], columns)
            frames = list(map(projection.apply, heard))
            model = self._estimator(frames).independent()
            self._realign("contexts", model, frames)
        while model.means.shape[1] < settings.components:
            size = min(2 * model.means.shape[1], settings.components)
            model = split_gaussians(model, size)
            begin_stage(self.bar, f"{size} Gaussians", 1)
            for _ in range(settings.iterations):
                model = self._estimator(frames, model).independent()
            self._realign(f"{size} Gaussians", model, frames)
        begin_stage(self.bar, "speakers", turns)
        moved, canonical = frames, model
        for turn in range(turns):
            moved = self._transformed(canonical, frames)
            canonical = self._estimator(moved, canonical).independent()
            if not turn:
                self._realign("speakers", canonical, moved)
        begin_stage(self.bar, "supervectors")
        return self._recognizer(
            projection, self._estimator(frames, model), self._estimator(moved, canonical)
        )

    def _recognizer(self, projection: Projection, plain: Estimator, moved: Estimator) -> Recognizer:
        independent, counts = plain.independent(), plain.group_counts()
        rank = min(self.settings.rank, len(counts) - 1)
        if rank < self.settings.rank:
            notify(f"With {len(counts)} {self.settings.group_by}s, the rank is {rank}.")
        sample = counts[:: 1 + len(counts) // _MOST_EIGENVOICE_GROUPS]
        transcripts = [
            list(filter(self.units.pronunciations, u.words or ())) for u in self.manifest
        ]
        if rank:
            supervector = plain.supervector(counts, rank, self.rng)
            canonical = moved.supervector(moved.group_counts(), rank, self.rng)
        else:
            supervector, canonical = independent, moved.independent()
        return Recognizer(
            replace(self.settings, rank=rank),
            self.aligner.features,
            self.aligner.encoding,
            self.units,
            usual_spellings(transcripts),
            estimate_bigram(list(map(word_key, words)) for words in transcripts),
            projection,
            independent,
            supervector,
            canonical,
            eigenvoices(independent, sample, rank, MLLR_STRENGTH),
            self._perceptron(plain.data, moved.data),
            self.aligner.phones,
            self.aligner.boundaries,
            self.traces,
        )

    def _perceptron(self, plain: Aligned, moved: Aligned) -> Perceptron | None:
        """One serves frames both with and without their speaker's transform."""
        speakers = len(self.manifest.groups("speaker"))
        if (
            not self.settings.epochs
            or speakers < LEAST_SPEAKERS
            or len(plain.states) < LEAST_FRAMES
        ):
            return None
        given = plain.states, len(self.units.parents), self.settings.epochs
        return train_perceptron([moved.frames, plain.frames], *given, self.rng, self.bar)

    def _estimator(self, frames: Sequence[Frames], earlier: Acoustics | None = None) -> Estimator:
        data = Aligned(
            np.concatenate(frames),
            np.concatenate([own.states for own in self.routes]),
            np.concatenate([np.diff(own.nodes, prepend=-1) != 0 for own in self.routes]),
            np.repeat(self.groups, list(map(len, frames))),
        )
        return Estimator(data, self.units.parents, self.settings, earlier)

    def _realign(self, title: str, model: Acoustics, frames: Sequence[Frames]) -> None:
        scorer = Scorer(model)

        def route(network: Network, values: Frames) -> Route:
            states, columns = np.unique(network.states, return_inverse=True)
            return best_route(
                network, model.log_durations, scorer.scores(values, states=states), columns
            )

        self.routes = once(lambda: list(map(route, self.networks, frames)))
        total = sum(own.log_score for own in self.routes)
        self.traces.setdefault(title, []).append(total / sum(map(len, frames)))
        self.bar.update()

    def _owners(self, by: str) -> np.ndarray:
        """The number of each piece's "speaker" or "utterance"."""
        numbers = np.empty(len(self.manifest), int)
        for number, members in enumerate(self.manifest.groups(by)):
            numbers[members] = number
        return numbers[[own.owner for own in self.pieces]]

    def _transformed(self, model: Acoustics, frames: Sequence[Frames]) -> list[Frames]:
        """The frames as each speaker's transform moves them towards the `model`."""
        moved = list(frames)
        for _, members in by_state(self._owners("speaker")):
            values = np.concatenate([frames[index] for index in members])
            if len(values) >= LEAST_TRANSFORM_FRAMES:
                states = np.concatenate([self.routes[index].states for index in members])
                transform = feature_transform(model, values, states, TRANSFORM_STRENGTH)
                for index in members:
                    moved[index] = transformed(frames[index], transform)
        return moved

    def _groups(self) -> np.ndarray:
        """Each piece's group. If there are too many, those that sound alike are merged."""
        by = self.settings.group_by
        groups = np.unique(self._owners(by), return_inverse=True)[1]
        size = len(self.units.parents) * self.settings.components * self.pieces[0].frames.shape[1]
        count, most = groups.max() + 1, max(_MOST_GROUP_CELLS // size, 32)
        if count <= most:
            return groups
        means = np.array([own.frames.mean(0) for own in self.pieces], float)
        means = np.array([means[members].mean(0) for _, members in by_state(groups)])
        labels = np.unique(cluster(self.rng, means, most), return_inverse=True)[1]
        notify(f"To bound memory, {count} {by}s are merged into {labels.max() + 1}.")
        return labels[groups]
