"""What a driver found, with the program and the data that it is of."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from sonorant.data.batch import Batch, Packing
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.data.loading import conforming
from sonorant.inference.draws import describe_draws, draw_features, spread
from sonorant.inference.model import AbstractModel, Features
from sonorant.inference.padding import Padding
from sonorant.inference.problem import Outcome, Problem, log_predictive
from sonorant.inference.program.program import Program

_DRAWS_FOR_AVERAGES = 100


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """All that a `Fit` holds, and the steps from which its answers are made."""

    program: Program
    method: str
    settings: dict[str, Any]
    data: Dataset
    frozen: Features
    outcome: Outcome
    labels: list[np.ndarray] | None = None
    # A digest of the data and settings, by which a rerun knows its own work.
    job: str | None = None

    @property
    def model(self) -> AbstractModel:
        return self.program.model

    @property
    def sampled(self) -> bool:
        """Whether its draws come from Markov chains, and so from the exact posterior."""
        return self.method in ("gibbs", "nuts")

    @property
    def encoding(self) -> Encoding:
        return self.program.encoding

    def load(self, data: Any = None, **settings: Any) -> Dataset:
        """`data` with the features that the model was fitted to.

        `columns`, `sequence_column`, `clock` and `missing` replace those of the training data.
        """
        if data is None or data is self.data:
            return self.data
        data = conforming(data, self.data, **settings)
        self.program.check(data)
        return data

    def padding(self, data: Dataset) -> Padding:
        return Padding.of(self.program, data.num_frames)

    def pack(self, data: Dataset, packing: Packing | None = None) -> tuple[Packing, Batch]:
        packing = packing or self.program.pack(data)
        return packing, self.program.batch(data, packing, np.float64)

    def feature_draws(self, count: int, seed: int, prior: bool = False) -> dict[str, np.ndarray]:
        """Draws of each block's features, as (chains, draws, ...)."""
        statistics = None if prior else self.outcome.statistics
        if statistics is None and not prior:
            return self.outcome.features
        with jax.enable_x64(True):
            problem = Problem(self.program, frozen=self.frozen)
            return draw_features(problem, statistics, np.random.default_rng(seed), count)

    def log_likelihoods(
        self, data: Any, draws: list[Features], packing: Packing | None = None
    ) -> Iterator[list[np.ndarray]]:
        """For each draw, every sequence's one-step-ahead log densities in the data's units."""
        data = self.load(data)
        packing, batch = self.pack(data, packing)
        units = packing.scatter([self.encoding.log_jacobian(frames) for frames in data], float, 0)
        padding = self.padding(data)
        batch = padding.batch(batch)
        for features in map(padding.features, draws):
            with jax.enable_x64(True):
                scores = np.asarray(log_predictive(padding.program, features, batch))
            yield packing.gather(scores + units)

    def thinned(self) -> list[Features]:
        """The estimate, or the draws over which scores and predictions are averaged."""
        return spread(self.outcome.features, _DRAWS_FOR_AVERAGES)

    def describe(self, features: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The parameters, by name and in the data's units, of (chains, draws) of features."""
        padding, shape = Padding.of(self.program), next(iter(features.values())).shape[:2]
        if padding.real_states is None or shape != (1, 1):
            return describe_draws(self.program, features)
        estimate = padding.features({name: own[0, 0] for name, own in features.items()})
        padded = {name: own[None, None] for name, own in estimate.items()}
        return padding.cut(describe_draws(padding.program, padded), 2)
