"""From transcripts to a recogniser: a flat start, contexts, mixtures, then the supervector."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from sonorant.data.clustering import cluster
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import identity
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon, read_lexicon, usual_spellings, word_key
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.graphs import in_size_classes
from sonorant.data.utterances import Manifest
from sonorant.distributions.group_effects import Belief, standard_belief
from sonorant.inference.drivers.ascent import Position, climb, mean_field
from sonorant.inference.model import Statistics
from sonorant.inference.problem import Problem
from sonorant.inference.program.program import Program
from sonorant.inference.resources import Resources
from sonorant.inference.stream import SAMPLES_IN_MEMORY, Stream, bind
from sonorant.models.parts.groups import principal_belief
from sonorant.runtime.devices import to_host
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.progress import begin_stage, progress_bar
from sonorant.runtime.resumable import once
from sonorant.runtime.spool import Spool
from sonorant.speech.recognition.acoustic_model import (
    TranscribedHMM,
    flat_start,
    group_counts,
    mean_acoustics,
    split_gaussians,
    statistics_given,
    tied_prior,
)
from sonorant.speech.recognition.acoustics import Acoustics, Counts
from sonorant.speech.recognition.adaptation import eigenvoices
from sonorant.speech.recognition.base import check_settings
from sonorant.speech.recognition.language import estimate_bigram
from sonorant.speech.recognition.networks import transcript_network
from sonorant.speech.recognition.normalization import find_encoding, normalized
from sonorant.speech.recognition.recognizer import Recognizer
from sonorant.speech.recognition.settings import MLLR_STRENGTH, Training
from sonorant.speech.recognition.units import Units, check_transcripts

_PHONE_STATES, _WORD_STATES = 3, 10
_MOST_FRAMES_FOR_A_START = 1_000_000
_MOST_EIGENVOICE_GROUPS = 200
# Groups times Gaussians times features; training holds about 60 bytes for each.
_MOST_GROUP_CELLS = 20_000_000


def train_supervector(
    manifest: str | Path | Manifest,
    lexicon: str | Path | Lexicon | None = None,
    *,
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Recognizer:
    """Train a supervector HMM. With no `lexicon`, each word gets its own model.

    `settings` are the fields of `Training`, and those of `Resources`, such as `checkpoint`.
    """
    resources = Resources.taken_from(settings)
    check_settings(Recognizer.model, Training, settings)
    return train_sizes(manifest, lexicon, Training(**settings), (), features, progress, resources)[
        0
    ]


def train_sizes(
    manifest: str | Path | Manifest,
    lexicon: str | Path | Lexicon | None,
    settings: Training,
    sizes: Sequence[int],
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
    resources: Resources | None = None,
) -> list[Recognizer]:
    """A recogniser for each number of Gaussians per state. They share their early stages."""
    if isinstance(lexicon, str | Path):
        lexicon = read_lexicon(lexicon)
    manifest = read_manifest(manifest, "train").spelled_as_in(lexicon)
    check_transcripts(manifest, lexicon)
    settings = replace(settings, components=max(sizes, default=settings.components))
    settings = settings.suited_to(manifest)
    manifest, units = usable(manifest.analyzed(features), lexicon, settings)
    resources, recognizers = resources or Resources(), []
    with progress_bar(progress) as bar, jax.enable_x64(True):
        trainer = _Trainer(manifest, units, settings, resources, bar)

        def digest() -> str:
            about = trainer.data.digest, [u.words for u in manifest], units, settings, sizes
            return (
                "training-"
                + hashlib.sha256(
                    repr((*about, resources.bytes, resources.devices)).encode()
                ).hexdigest()[:24]
            )

        with resources.in_use(resources.capacity(resources.bytes / SAMPLES_IN_MEMORY), digest):
            trainer.begin()
            for size in sorted(sizes or [settings.components or 1]):
                trainer.grow(size)
                recognizers.append(trainer.recognizer())
    return recognizers


def usable(
    manifest: Manifest, lexicon: Lexicon | None, settings: Training
) -> tuple[Manifest, Units]:
    """The utterances that are long enough for their transcripts, and the units that they train."""
    words = [word_key(word) for utterance in manifest for word in utterance.words or ()]
    if not words:
        raise ValueError("the transcripts hold no words")
    states = settings.states or (_WORD_STATES if lexicon is None else _PHONE_STATES)
    spoken = lexicon or {word: ((word,),) for word in words}
    units = Units.of(spoken, words, states, settings.context_count)
    short = [u for u in manifest if len(cast(Any, u.frames)) < units.least_frames(u.words or ())]
    if not short:
        return manifest, units
    names = listing([utterance.name for utterance in short], 20)
    if len(short) == len(manifest):
        raise ValueError(f"all the audio is too short for its transcripts: {names}")
    notify(f"Left out, as too short for its transcript: {names}.")
    return usable(manifest.where(lambda utterance: utterance not in short), lexicon, settings)


class _Trainer:
    """Each stage reshapes the last one's statistics, and hands them to the shared ascent."""

    def __init__(
        self, manifest: Manifest, units: Units, settings: Training, resources: Resources, bar: tqdm
    ) -> None:
        self.manifest, self.units, self.settings = manifest, units, settings
        self.resources, self.bar = resources, bar
        self.rng = np.random.default_rng(settings.seed)
        self.traces: dict[str, list[float]] = {}
        self.encoding = find_encoding(manifest, settings.normalize)
        frames = normalized(manifest, settings.normalize, self.encoding)
        names, groups = tuple(u.name for u in manifest), tuple(map(str, self._groups()))
        self.data = Dataset(tuple(frames), names, groups=groups)
        self.num_groups = len(self.data.group_names)
        self.rank = min(settings.rank, self.num_groups - 1)
        if self.rank < settings.rank:
            notify(f"With {self.num_groups} {settings.group_by}s, the rank is {self.rank}.")
        stride = 1 + self.data.num_frames // _MOST_FRAMES_FOR_A_START
        sample = np.concatenate([own[::stride] for own in frames])
        self.statistics = flat_start(sample, self.data.num_frames, len(units.parents))

    def begin(self) -> None:
        units, iterations = self.units, self.settings.iterations
        self._follow(units.without_context())
        self.statistics = self._climb("flat start", self.statistics, 2 * iterations)
        if units.contexts:
            self._follow(units)
            copies = {name: own[units.parents] for name, own in self.statistics.items()}
            self.statistics = self._climb("contexts", copies, iterations)

    def _follow(self, units: Units) -> None:
        """Bind the frames to the graphs of their transcripts, in these units."""
        networks = [transcript_network(units, u.words or ()) for u in self.manifest]
        states, graphs = [n.states for n in networks], [n.graph for n in networks]
        data = replace(
            self.data, graphs=in_size_classes(states, graphs, self.data.lengths.tolist())
        )
        template = Problem(self._program(self.statistics), sharding=self.resources.sharding)
        self.problem = bind(template, data, np.float32, self.resources)

    def _groups(self) -> np.ndarray:
        """Each utterance's group. If there are too many, those that sound alike are merged."""
        members, by = self.manifest.groups(self.settings.group_by), self.settings.group_by
        size = len(self.units.parents) * (self.settings.components or 1) * len(self.encoding.scale)
        labels, most = np.arange(len(members)), max(_MOST_GROUP_CELLS // size, 32)
        if len(members) > most:
            means = np.array([np.mean(cast(Any, u.frames), 0) for u in self.manifest])
            means = np.array([means[indices].mean(0) for indices in members]) - means.mean(0)
            labels = cluster(self.rng, means / self.encoding.scale, most)
            labels = np.unique(labels, return_inverse=True)[1]
            notify(f"To bound memory, {len(members)} {by}s are merged into {labels.max() + 1}.")
        groups = np.empty(len(self.manifest), np.int32)
        for label, indices in zip(labels, members, strict=True):
            groups[indices] = label
        return groups

    def _program(self, statistics: Statistics) -> Program:
        strengths = np.array([self.settings.tying, self.settings.loading_tying])
        model = TranscribedHMM(tied_prior(statistics, self.units.parents, strengths))
        return Program.of(model, identity(self.encoding.num_features))

    def _parts(self) -> list[tuple[int, np.ndarray]]:
        """The rows of each part of the data, and the groups that fill the first of them."""
        parts = []
        for rows, indices in self.problem.rows_and_sequences(len(self.data)):
            groups = self.data.group_index[indices].tolist()
            parts.append((rows, np.array(list(dict.fromkeys(groups)))))
        return parts

    def _climb(
        self, title: str, statistics: Statistics, iterations: int, belief: Belief | None = None
    ) -> Statistics:
        begin_stage(self.bar, title, iterations)
        problem = self.problem.with_program(self._program(statistics))
        vectors = belief or standard_belief(self.num_groups, 0)
        memories = [
            {name: own[np.resize(groups, rows)] for name, own in vectors.items()}
            for rows, groups in self._parts()
        ]
        memory = Spool(memories) if isinstance(problem, Stream) else memories[0]

        def stage() -> tuple[Statistics, list[float]]:
            start = Position(statistics, memory)
            result = climb(problem, mean_field, start, self.bar, iterations, 1e-4)
            return jax.device_get(result.position.statistics), result.trace

        found, trace = once(stage)
        self.traces[title] = [objective / self.data.num_frames for objective in trace]
        return found

    def grow(self, components: int) -> None:
        while (size := self.statistics["weights"].shape[1]) < components:
            size = min(2 * size, components)
            halves = split_gaussians(self.statistics, size, self.rng)
            self.statistics = self._climb(f"{size} Gaussians", halves, self.settings.iterations)

    def _counts(self) -> Float[np.ndarray, "groups states components terms"]:
        problem = self.problem.with_program(self._program(self.statistics))
        terms = 1 + 2 * self.encoding.num_features
        counts = np.zeros((self.num_groups, *self.statistics["weights"].shape, terms), np.float32)
        for (part, _), (_, groups) in zip(problem.parts(None), self._parts(), strict=True):
            counts[groups] = to_host(group_counts(part, self.statistics))[: len(groups)]
        return counts

    def _supervector(self, counts: np.ndarray) -> Statistics:
        size = self.encoding.num_features
        pooled = np.zeros((self.num_groups, self.units.parents.max() + 1, 1 + size))
        np.add.at(pooled, (slice(None), self.units.parents), counts[..., : 1 + size].sum(2))
        belief = principal_belief(self.rng, pooled[..., :1], pooled[..., 1:], self.rank)
        statistics = self.statistics | statistics_given(counts, belief)
        return self._climb("supervector", statistics, self.settings.iterations, belief)

    def _acoustics(self, statistics: Statistics) -> Acoustics:
        return mean_acoustics(Problem(self._program(statistics)), statistics)

    def recognizer(self) -> Recognizer:
        independent, size = self._acoustics(self.statistics), self.encoding.num_features
        counts = self._counts()
        adaptive = self._acoustics(self._supervector(counts)) if self.rank else independent
        sample = counts[:: 1 + self.num_groups // _MOST_EIGENVOICE_GROUPS]
        speakers = [Counts(own[..., 0], own[..., 1 : 1 + size]) for own in sample]
        transcripts = [utterance.words or () for utterance in self.manifest]
        assert self.manifest.features
        return Recognizer(
            replace(self.settings, components=independent.means.shape[1], rank=self.rank),
            self.manifest.features,
            self.encoding,
            self.units,
            usual_spellings(transcripts),
            estimate_bigram(list(map(word_key, words)) for words in transcripts),
            independent,
            adaptive,
            eigenvoices(independent, speakers, self.rank, MLLR_STRENGTH),
            dict(self.traces),
        )
