"""From transcripts to a recogniser: a flat start, contexts, mixtures, then the supervector."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.clustering import cluster
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import Lexicon, read_lexicon, usual_spellings, word_key
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.utterances import Manifest
from sonorant.distributions import Dirichlet
from sonorant.distributions.diagonal_regression import DiagonalRegression, Terms
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.supervector_mixture import (
    Belief,
    principal_belief,
    second_moments,
    standard_belief,
)
from sonorant.inference.drivers.ascent import Position, climb, mean_field
from sonorant.inference.model import Statistics
from sonorant.runtime.notices import listing, notify
from sonorant.runtime.progress import begin_stage, progress_bar
from sonorant.speech.recognition.acoustics import Acoustics, Counts
from sonorant.speech.recognition.adaptation import eigenvoices
from sonorant.speech.recognition.base import check_settings
from sonorant.speech.recognition.embedded import (
    Bucket,
    EmbeddedProblem,
    Memory,
    make_buckets,
    mixture_of,
)
from sonorant.speech.recognition.language import estimate_bigram
from sonorant.speech.recognition.networks import transcript_network
from sonorant.speech.recognition.normalization import find_encoding, normalized
from sonorant.speech.recognition.recognizer import Recognizer
from sonorant.speech.recognition.settings import MLLR_STRENGTH, Training
from sonorant.speech.recognition.units import SILENCE_STATES, Units, check_transcripts

_PHONE_STATES, _WORD_STATES = 3, 10
# In standard deviations: how far each half of a split Gaussian moves.
_SPLIT_STEP = 0.2
_QUIET_SHARE = 0.1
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

    `settings` are the fields of `Training`.
    """
    check_settings(Recognizer.model, Training, settings)
    return next(train_sizes(manifest, lexicon, Training(**settings), (), features, progress))


def train_sizes(
    manifest: str | Path | Manifest,
    lexicon: str | Path | Lexicon | None,
    settings: Training,
    sizes: Sequence[int],
    features: AudioFeatures | str | None = None,
    progress: bool | None = None,
) -> Iterator[Recognizer]:
    """A recogniser for each number of Gaussians per state. They share their early stages."""
    if isinstance(lexicon, str | Path):
        lexicon = read_lexicon(lexicon)
    manifest = read_manifest(manifest, "train").spelled_as_in(lexicon)
    check_transcripts(manifest, lexicon)
    settings = replace(settings, components=max(sizes, default=settings.components))
    settings = settings.suited_to(manifest)
    manifest, units = usable(manifest.analyzed(features), lexicon, settings)
    with progress_bar(progress) as bar:
        with jax.enable_x64(True):
            trainer = _Trainer(manifest, units, settings, bar)
        for size in sorted(sizes or [settings.components or 1]):
            with jax.enable_x64(True):
                trainer.grow(size)
                recognizer = trainer.recognizer()
            yield recognizer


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

    def __init__(self, manifest: Manifest, units: Units, settings: Training, bar: tqdm) -> None:
        self.manifest, self.units, self.settings, self.bar = manifest, units, settings, bar
        self.rng = np.random.default_rng(settings.seed)
        self.traces: dict[str, list[float]] = {}
        self.encoding = find_encoding(manifest, settings.normalize)
        frames = normalized(manifest, settings.normalize, self.encoding)
        groups = self._groups()
        self.num_groups = int(groups.max()) + 1
        self.rank = min(settings.rank, self.num_groups - 1)
        if self.rank < settings.rank:
            notify(f"With {self.num_groups} {settings.group_by}s, the rank is {self.rank}.")

        def buckets(units: Units) -> list[Bucket]:
            networks = [transcript_network(units, u.words or ()) for u in manifest]
            return make_buckets(frames, networks, groups)

        self.buckets = buckets(units.without_context())
        self.position = Position(_flat_start(np.concatenate(frames), len(units.parents)), None)
        self._refine("flat start", self.position.statistics, 2 * settings.iterations)
        if units.contexts:
            self.buckets = buckets(units)
            copies = {name: s[units.parents] for name, s in self.position.statistics.items()}
            self._refine("contexts", copies, settings.iterations)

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

    def _priors(self, statistics: Statistics) -> dict[str, AbstractPrior]:
        strengths = np.array([self.settings.tying, self.settings.loading_tying])
        return _priors(statistics, self.units.parents, strengths)

    def _climb(self, title: str, start: Position, iterations: int) -> Position:
        begin_stage(self.bar, title, iterations)
        problem = EmbeddedProblem(self._priors(start.statistics), self.buckets)
        result = climb(problem, mean_field, start, self.bar, iterations, 1e-4)
        self.traces[title] = [objective / problem.num_frames for objective in result.trace]
        return jax.device_get(result.position)

    def _refine(self, title: str, statistics: Statistics, iterations: int) -> None:
        terms = 1 + 2 * self.encoding.num_features
        counts = np.zeros((self.num_groups, *statistics["weights"].shape, terms), np.float32)
        memory = Memory(standard_belief(self.num_groups, 0), counts)  # type: ignore[arg-type]
        self.position = self._climb(title, Position(statistics, memory), iterations)

    def grow(self, components: int) -> None:
        while (size := self.position.statistics["weights"].shape[1]) < components:
            size = min(2 * size, components)
            statistics = _split(self.position.statistics, size, self.rng)
            self._refine(f"{size} Gaussians", statistics, self.settings.iterations)

    def _supervector(self) -> Statistics:
        counts, size = self.position.memory.counts, self.encoding.num_features
        pooled = np.zeros((self.num_groups, self.units.parents.max() + 1, 1 + size))
        np.add.at(pooled, (slice(None), self.units.parents), counts[..., : 1 + size].sum(2))
        belief = principal_belief(self.rng, pooled[..., :1], pooled[..., 1:], self.rank)
        statistics = self.position.statistics | _statistics_given(counts, belief)
        start = Position(statistics, Memory(belief, counts))
        return self._climb("supervector", start, self.settings.iterations).statistics

    def _acoustics(self, statistics: Statistics) -> Acoustics:
        means = _posterior_means(self._priors(statistics), statistics)
        return Acoustics(*(np.asarray(part, np.float32) for part in means))

    def recognizer(self) -> Recognizer:
        independent, size = self._acoustics(self.position.statistics), self.encoding.num_features
        adaptive = self._acoustics(self._supervector()) if self.rank else independent
        sample = self.position.memory.counts[:: 1 + self.num_groups // _MOST_EIGENVOICE_GROUPS]
        speakers = [Counts(counts[..., 0], counts[..., 1 : 1 + size]) for counts in sample]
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


def _flat_start(frames: np.ndarray, num_states: int) -> Statistics:
    """Every state has the moments of all frames, but silence has those of the quietest."""

    def moments(values: np.ndarray) -> np.ndarray:
        mean, square = values.mean(0, float), np.square(values).mean(0, float)
        return Terms(np.ones((1, 1, 1)), mean[:, None], square).packed()

    quiet = frames[frames[:, 0] <= np.quantile(frames[:, 0], _QUIET_SHARE)]
    emission = np.tile(moments(frames), (num_states, 1, 1, 1))
    emission[:SILENCE_STATES] = moments(quiet)
    count = len(frames) / num_states
    return {
        "durations": count * np.tile([0.75, 0.25], (num_states, 1)),
        "weights": np.full((num_states, 1), count),
        "emission": count * emission,
    }


def _split(statistics: Statistics, size: int, rng: np.random.Generator) -> Statistics:
    """Halve each state's heaviest Gaussians until it has `size`, and nudge the halves apart."""
    order = np.argsort(-statistics["weights"], 1)
    ranked = np.take_along_axis(statistics["emission"], order[..., None, None], 1)
    heavy, rest = np.split(ranked, [size - order.shape[1]], 1)
    design, cross, square = Terms.of_shared(heavy / 2)
    count, sums = np.maximum(design[..., 0, 0], 1e-30), cross[..., 0]
    spread = np.sqrt(np.maximum(square / count - (sums / count) ** 2, 0))
    step = _SPLIT_STEP * spread * rng.choice([-1, 1], spread.shape)
    halves = [
        Terms(design, (sums + count * s)[..., None], square + s * (2 * sums + count * s)).packed()
        for s in (-step, step)
    ]
    emission = np.concatenate([*halves, rest], 1)
    return statistics | {"weights": emission[..., 0, 0], "emission": emission}


@eqx.filter_jit
def _statistics_given(counts: np.ndarray, belief: Belief) -> Statistics:
    moments, size = second_moments(belief), counts.shape[-1] // 2
    inputs = moments.shape[-1]
    features = {
        "weights": jnp.zeros(counts.shape[1:3]),
        "emission": jnp.zeros((*counts.shape[1:3], inputs + size, inputs + 1)),
    }
    return jax.grad(lambda f: mixture_of(f).expected_score(jnp.asarray(counts), moments))(features)


@eqx.filter_jit
def _priors(statistics: Statistics, parents: np.ndarray, strengths: np.ndarray) -> dict[str, Any]:
    """Each Gaussian's prior is centred on its phone's state, pooled over contexts and components.

    So a rare context stays near its phone, and no variance can collapse.
    """
    pooled = jax.ops.segment_sum(statistics["emission"].sum(1), parents, len(parents))[parents]
    rank = pooled.shape[-1] - 2
    size = pooled.shape[-2] - rank - 1
    precision = jnp.concatenate([strengths[:1], jnp.full(rank, strengths[1])])

    def prior(weights: jax.Array, variances: jax.Array, precision: jax.Array) -> DiagonalRegression:
        cross = weights * jnp.broadcast_to(precision, weights.shape)
        design = jnp.broadcast_to(jnp.diag(precision), (len(parents), 1, rank + 1, rank + 1))
        square = (cross * weights).sum(-1) + precision[0] * variances
        scatter = Terms(design, cross, square).packed()
        return DiagonalRegression(scatter, jnp.full(len(parents), precision[0] + 2))

    vague = prior(jnp.zeros((len(parents), size, rank + 1)), jnp.ones(()), precision.at[0].set(1))
    tied = prior(*vague.update(pooled).moments(), precision)
    components = statistics["weights"].shape[1]
    return {
        "durations": Dirichlet(jnp.tile(jnp.array([[3.0, 1.0]]), (len(parents), 1))),
        "weights": Dirichlet(jnp.ones_like(statistics["weights"])),
        "emission": jax.tree.map(lambda part: part[:, None].repeat(components, 1), tied),
    }


@eqx.filter_jit
def _posterior_means(priors: dict[str, Any], statistics: Statistics) -> tuple[jax.Array, ...]:
    durations, weights, emission = (
        priors[name].update(statistics[name]) for name in ("durations", "weights", "emission")
    )
    regression, variances = emission.moments()
    logs = (posterior.features(posterior.mean()) for posterior in (durations, weights))
    return *logs, regression[..., 0], regression[..., 1:], variances
