"""Telling speakers apart by how their articulators move together, wherever the sensors sit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.inference.fitting import fit
from sonorant.models.factor_density import FactorDensity, Frames
from sonorant.models.factors import ProbabilisticPCA
from sonorant.speech.articulation.tracks import load_articulation, load_matching

_MOST_FRAMES = 20_000


@dataclass(frozen=True, eq=False)
class Speakers:
    """Speakers who can be told apart by how their articulators move together.

    `enroll_speakers` makes one.

    Attributes:
        names: The speakers' names.
        densities: For each, a zero-mean density of a frame.
        columns: The names of the coordinates, if they have any.
    """

    names: tuple[str, ...]
    densities: tuple[FactorDensity, ...]
    columns: tuple[str, ...] | None

    def identify(self, articulation: Any) -> list[str]:
        """Say who made each sequence of movements.

        Args:
            articulation: Anything that `load_articulation` takes, with the same coordinates.

        Returns:
            The name of the most probable speaker of each sequence.
        """
        return [self.names[best] for best in self.probabilities(articulation).argmax(1)]

    def probabilities(self, articulation: Any) -> Float[np.ndarray, "sequences speakers"]:
        """Compute the probability of each speaker, with all of them equally likely beforehand.

        The log likelihoods are tempered, since neighbouring frames say much the same.

        Args:
            articulation: Anything that `load_articulation` takes, with the same coordinates.

        Returns:
            Probabilities with shape (sequences, speakers), in the order of `names`.
        """
        count = self.densities[0].centers.shape[1]
        data = load_matching(articulation, self.columns, count, "the speakers' model")
        scores = []
        for name, frames in zip(data.names, data, strict=True):
            centered = _centered(frames)
            if not np.nansum(centered**2):
                raise ValueError(f"{name}: has no movement to judge by")
            products, squares = centered[1:] * centered[:-1], centered**2
            correlation = np.nansum(products) / np.nansum(squares)
            memory = correlation**2
            own = np.array([_score(density, centered) for density in self.densities])
            scores.append(own * (1 - memory) / (1 + memory))
        return np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))


def enroll_speakers(examples: Mapping[str, Any], factors: int = 6, seed: int = 0) -> Speakers:
    """Learn to identify speakers from their articulation.

    Each gets a probabilistic PCA. Every sequence's mean is removed first, so it does not matter
    where the sensors were glued.

    Args:
        examples: Each speaker's movements by name, as anything that `load_articulation` takes.
        factors: The number of principal components. It is lowered to the coordinates less one.
        seed: The seed of the fits.

    Returns:
        The speakers, whose `identify` names the speaker of new movements.

    Example:
        ```py
        from sonorant.speech.articulation import enroll_speakers

        speakers = enroll_speakers({"ann": "ema/ann", "bob": "ema/bob"})
        print(speakers.identify("unknown.csv"))
        ```
    """
    if len(examples) < 2:
        raise ValueError("identification needs examples of at least two speakers")
    sets = [load_articulation(articulation) for articulation in examples.values()]
    first, rng = sets[0], np.random.default_rng(seed)
    pools = []
    for name, data in zip(examples, sets, strict=True):
        if data.num_features != first.num_features:
            raise ValueError(
                f"{name}: has {data.num_features} coordinates, not {first.num_features}"
            )
        ordered = data.with_columns(first.columns, first.names[0])
        pools.append(rng.permutation(np.vstack([*map(_centered, ordered)]))[:_MOST_FRAMES])
    # Missing frames count for nothing, and give every speaker's fit the same compiled program.
    size, densities = max(map(len, pools)) + 1, []
    model = ProbabilisticPCA(min(factors, max(1, first.num_features - 1)))
    for pool in pools:
        frames = np.pad(pool, [(0, size - len(pool)), (0, 0)], constant_values=np.nan)
        density = FactorDensity.of(fit(model, frames, "em", seed, restarts=1, tolerance=1e-4))
        densities.append(density._replace(centers=0 * density.centers))
    return Speakers(tuple(examples), tuple(densities), first.columns)


def _centered(frames: Frames) -> Frames:
    return frames - np.nansum(frames, 0, float) / np.maximum((~np.isnan(frames)).sum(0), 1)


def _score(density: FactorDensity, centered: Frames) -> float:
    """The log density of the frames with their mean integrated out, up to a constant."""
    at_mean = np.where(np.isnan(centered).all(0, keepdims=True), np.nan, 0)
    return density.log_density(centered).sum() - density.log_density(at_mean)[0]
