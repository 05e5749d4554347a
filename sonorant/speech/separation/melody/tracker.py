"""The melody's hidden Markov model. Its states are accompaniment, unvoiced voice, and pitches."""

import functools
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.data.recording import Recording
from sonorant.data.spectra import ShortTime, blocks
from sonorant.kernels.hmm.inference import hmm_posterior
from sonorant.runtime.store import TRACKER
from sonorant.speech.separation.melodies import ACCOMPANIMENT, UNVOICED, VOICED, Melody, hertz
from sonorant.speech.separation.melody import network
from sonorant.speech.separation.melody.cues import HOP_SECONDS, NOTES, measure

BLOCK, _MARGIN = 512, 32
_LEAST_VOICED = 0.5


class Counts(NamedTuple):
    """How often one of `STATES` followed another, and a pitch moved by each number of steps."""

    switches: Float[np.ndarray, "3 3"]
    moves: Float[np.ndarray, " notes"]

    def transition(self) -> Float[np.ndarray, "states states"]:
        """A new phrase may begin at any pitch."""
        kinds = np.minimum(np.arange(VOICED + len(NOTES)), VOICED)
        switches = (self.switches + 1) / (self.switches + 1).sum(1, keepdims=True)
        matrix = switches[np.ix_(kinds, kinds)]
        distance = abs(np.arange(len(NOTES))[:, None] - np.arange(len(NOTES)))
        # A move's count covers both directions.
        moves = (self.moves[distance] + 1) / np.where(distance, 2, 1)
        matrix[VOICED:, VOICED:] *= moves / moves.sum(1, keepdims=True)
        matrix[:VOICED, VOICED:] /= len(NOTES)
        return matrix

    def shares(self) -> Float[np.ndarray, " states"]:
        """The share of frames in each state, with all pitches alike."""
        shares = (self.switches + 1).sum(1) / (self.switches + 1).sum()
        return np.r_[shares[:VOICED], np.full(len(NOTES), shares[VOICED] / len(NOTES))]


def smooth(
    scores: Float[Array, "frames states"], shares: Array, transition: Array
) -> Float[Array, "frames states"]:
    """The posterior of each state. The floor keeps every path in reach of the fast recursion."""
    scores = jnp.maximum(scores - scores.max(1, keepdims=True), -20)
    return hmm_posterior(jnp.log(shares), jnp.log(transition), scores).marginals


def most_probable_note(
    marginals: Float[np.ndarray, "frames notes"],
) -> Float[np.ndarray, " frames"]:
    """The mean of the pitch's main mode, which is finer than the grid."""
    from scipy.ndimage import uniform_filter1d

    mode = uniform_filter1d(marginals, 3, 1, mode="constant").argmax(1)
    near = (abs(np.arange(len(NOTES)) - mode[:, None]) <= 2) * (marginals + 1e-30)
    return near @ NOTES / near.sum(1)


@jax.jit
def _posterior(
    weights: network.Weights, cues: Array, audible: Bool[Array, " frames"], *chain: Array
) -> Array:
    # A class's probability over its share is in proportion to the frame's likelihood.
    scores = network.log_probabilities(weights, cues[None])[0] - jnp.log(chain[0])[None]
    silence = jnp.where(jnp.arange(scores.shape[1]) == ACCOMPANIMENT, 0, -jnp.inf)
    return smooth(jnp.where(audible[:, None], scores, silence[None]), *chain)


@dataclass(frozen=True, eq=False)
class MelodyTracker:
    """The network that scores the chain's states, and the counts that give its transitions."""

    weights: network.Weights
    counts: Counts
    training: dict[str, float] = field(default_factory=dict)

    @staticmethod
    @functools.cache
    def default() -> "MelodyTracker":
        """The tracker that benchmarks/fit_melody.py trained on synthetic songs."""
        with (resources.files(__package__) / "default.npz").open("rb") as file:
            return MelodyTracker.from_arrays(dict(np.load(file)), {})

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray], training: dict[str, float]) -> "MelodyTracker":
        for name, shape in (network.SHAPES | {"switches": (3, 3), "moves": NOTES.shape}).items():
            if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
                raise ValueError(f"its array {name} must be finite and of shape {shape}")
        weights: network.Weights = {name: arrays[name].astype("f") for name in network.SHAPES}
        return MelodyTracker(weights, Counts(arrays["switches"], arrays["moves"]), training)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(a) for name, a in (self.weights | self.counts._asdict()).items()}

    def posterior(self, recording: Recording, first: int) -> Float[np.ndarray, "frames states"]:
        """The probability of each state, in the `BLOCK` frames from `first` on."""
        chain = (part.astype("f") for part in (self.counts.shares(), self.counts.transition()))
        return np.asarray(_posterior(self.weights, *measure(recording, first, BLOCK), *chain))

    def track(self, recording: Recording) -> Melody:
        """The sung pitch and the kind of each 20 ms frame."""
        times, parts = ShortTime(recording, HOP_SECONDS).times, []
        for block in blocks(len(times), BLOCK, _MARGIN):
            marginals = self.posterior(recording, block.first)[block.kept]
            pitches = marginals[:, VOICED:]
            unvoiced = marginals[:, UNVOICED] > marginals[:, ACCOMPANIMENT]
            parts.append((most_probable_note(pitches), pitches.sum(1).clip(0, 1), unvoiced))
        notes, probability, unvoiced = map(np.concatenate, zip(*parts, strict=True))
        voiced = probability >= _LEAST_VOICED
        f0 = np.where(voiced, hertz(notes), np.nan)
        return Melody(times, f0, unvoiced & ~voiced, probability)


def save_tracker(tracker: MelodyTracker, path: str | Path, overwrite: bool = False) -> None:
    """Write a melody tracker to a folder that `load_tracker` opens.

    Args:
        tracker: The tracker, as from `train_separation`.
        path: The folder.
        overwrite: Whether to replace an earlier tracker there.
    """
    description = {"model": "melody-tracker", "training": tracker.training}
    TRACKER.save(Path(path), overwrite, description, tracker.to_arrays())


def load_tracker(path: str | Path) -> MelodyTracker:
    """Open a melody tracker that `save_tracker` or `sonorant train-separation` wrote.

    Args:
        path: Its folder.

    Returns:
        The tracker, for the `model` of `separate` and `track_melody`.
    """
    with TRACKER.opening_arrays(Path(path)) as (description, arrays):
        return MelodyTracker.from_arrays(arrays, description["training"])


def as_tracker(model: MelodyTracker | str | Path | None) -> MelodyTracker:
    """A tracker as it is, the one saved in a folder, or the default."""
    if model is None:
        return MelodyTracker.default()
    return model if isinstance(model, MelodyTracker) else load_tracker(model)
