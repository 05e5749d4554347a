"""The result of a fit, and what can be asked of it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sonorant.data.batch import Batch, Packing
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.data.loading import conforming
from sonorant.inference import prediction
from sonorant.inference.draws import draw_features, in_use, spread
from sonorant.inference.model import AbstractModel, Draws, Features, describe_draws
from sonorant.inference.problem import Outcome, Problem, decode, log_predictive
from sonorant.inference.stream import in_parts

if TYPE_CHECKING:
    import xarray

_DRAWS_FOR_AVERAGES = 100


class Segmentation(NamedTuple):
    """A sequence's states, and the posterior probability of each where it stands."""

    states: Int[np.ndarray, " frames"]
    probability: Float[np.ndarray, " frames"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model. Methods take anything that `sonorant.load` does, and read files as the
    training `data` was read. With no argument they use that data.
    """

    model: AbstractModel
    method: str
    settings: dict[str, Any]
    encoding: Encoding
    data: Dataset
    frozen: Features
    outcome: Outcome
    labels: list[np.ndarray] | None = None
    # A digest of the data and settings, by which a rerun knows its own work.
    job: str | None = None

    @property
    def converged(self) -> bool:
        return bool(self.outcome.converged)

    @property
    def objective(self) -> float:
        """The log posterior (em), the ELBO (vi, svi, guide) or the mean log-likelihood (MCMC)."""
        return self.outcome.objective

    @property
    def trace(self) -> Float[np.ndarray, "chains steps"]:
        """The objective at each step."""
        return self.outcome.trace

    @property
    def diagnostics(self) -> dict[str, Any]:
        return self.outcome.diagnostics

    @property
    def _occupancies(self) -> Float[np.ndarray, "chains draws states"]:
        return self.outcome.per_draw.get("occupancy", np.full((1, 1, 1), self.data.num_frames))

    @property
    def occupancy(self) -> Float[np.ndarray, " states"]:
        """The expected number of training frames in each state."""
        return self._occupancies.mean((0, 1))

    @property
    def states_used_posterior(self) -> dict[int, float]:
        """The share of draws with each number of states that hold over 1% or 20 frames."""
        numbers, counts = np.unique(in_use(self._occupancies).sum(-1), return_counts=True)
        return dict(zip(numbers.tolist(), (counts / counts.sum()).tolist(), strict=True))

    @property
    def states_used(self) -> int:
        posterior = self.states_used_posterior
        return max(posterior, key=posterior.__getitem__)

    @cached_property
    def parameters(self) -> dict[str, np.ndarray]:
        """The posterior mean (the mode, for em) of each parameter, in the data's units.

        A continuous state's coordinates drift from draw to draw, so what depends on them cannot be
        averaged. It comes from the draw that is most typical in everything else.
        """
        draws = self.describe(self.outcome.features)
        identified = self.model.identified_quantities(draws)
        averaged = draws.keys() & identified.keys()
        typical = (0, 0) if averaged == draws.keys() else self._most_typical(identified)
        return {
            name: values.mean((0, 1)) if name in averaged else values[typical]
            for name, values in draws.items()
        }

    def _most_typical(self, quantities: Draws) -> tuple[int, int]:
        shape = next(iter(self.outcome.features.values())).shape[:2]
        distances = np.zeros(shape)
        for values in quantities.values():
            flat = values.reshape(*shape, -1)
            deviations = flat - flat.mean((0, 1))
            distances += (deviations**2 / (deviations.var((0, 1)) + 1e-300)).sum(-1)
        chain, draw = np.unravel_index(distances.argmin(), shape)
        return int(chain), int(draw)

    def draws(self, count: int = 1000, seed: int = 0) -> dict[str, np.ndarray]:
        """Each parameter as (chains, draws, ...). Only vi and svi draw anew, `count` times."""
        return self.describe(self.feature_draws(count, seed))

    def states(self, data: Any = None) -> list[Int[np.ndarray, " frames"]]:
        """The most probable path; over many draws, each frame's most probable state."""
        return [segmentation.states for segmentation in self.segment(data)]

    def marginals(self, data: Any = None) -> list[Float[np.ndarray, "frames states"]]:
        """The posterior probability of each state at each frame."""
        return self._in_parts(data, lambda *part: self._decode(*part)[1])

    def segment(self, data: Any = None) -> list[Segmentation]:
        def of_part(part: Dataset, packing: Packing) -> list[Segmentation]:
            return [
                Segmentation(states, marginals[np.arange(len(states)), states])
                for states, marginals in zip(*self._decode(part, packing), strict=True)
            ]

        return self._in_parts(data, of_part)

    def trajectories(self, data: Any = None) -> list[prediction.Trajectory]:
        """The continuous state's posterior, in the coordinates of `parameters`."""
        draws = self.describe(self.outcome.features)
        typical = self._most_typical(self.model.identified_quantities(draws))
        features = {name: values[typical] for name, values in self.outcome.features.items()}
        return self._in_parts(data, partial(prediction.trajectories, self, features))

    def score(self, data: Any = None) -> Float[np.ndarray, " sequences"]:
        """The log predictive density of each sequence, in the data's units."""
        return np.array([frames.sum() for frames in self.log_predictive(data)])

    def log_predictive(self, data: Any = None) -> list[Float[np.ndarray, " frames"]]:
        """log p(frame | earlier frames of its sequence), averaged over the posterior's draws."""
        return self._in_parts(data, self._log_predictive)

    def _log_predictive(self, data: Dataset, packing: Packing) -> list[np.ndarray]:
        draws = list(self.log_likelihoods(data, self.thinned(), packing))
        if len(draws) == 1:
            return draws[0]
        totals = (np.logaddexp.reduce(np.cumsum(frames, 1)) for frames in zip(*draws, strict=True))
        return [_increments(total - np.log(len(draws))) for total in totals]

    def fill(
        self, data: Any = None, *, level: float = 0.9, draws: int = 400, seed: int = 0
    ) -> list[prediction.Prediction]:
        """Each sequence with its missing values estimated, and intervals of probability `level`."""
        return prediction.fill(self, self.load(data), level, draws, seed)

    def forecast(
        self,
        data: Any = None,
        steps: int = 1,
        *,
        inputs: Any = None,
        level: float = 0.9,
        draws: int = 400,
        seed: int = 0,
    ) -> list[prediction.Prediction]:
        """The `steps` frames that follow each sequence, with intervals of probability `level`.

        A fit with inputs needs those frames' `inputs`.
        """
        return prediction.forecast(self, self.load(data), steps, inputs, level, draws, seed)

    def simulate(self, count: int = 1, seed: int = 0) -> Float[np.ndarray, "count frames features"]:
        """Posterior predictive copies of the training data, with its sequences end to end."""
        draws = list(
            itertools.islice(itertools.cycle(spread(self.feature_draws(count, seed), count)), count)
        )
        features = jax.tree.map(lambda *values: np.stack(values)[None], *draws)
        return prediction.replicate(self, features, np.random.default_rng(seed + 1))[0]

    def summary(self) -> dict[str, Any]:
        return {
            "model": self.model.name,
            "method": self.method,
            "converged": self.converged,
            "objective": self.objective,
            "states_used": self.states_used,
            "states_used_posterior": self.states_used_posterior,
            "sequences": len(self.data),
            "frames": self.data.num_frames,
            "features": self.data.num_features,
            **self.diagnostics,
        }

    def to_arviz(
        self, draws: int = 1000, seed: int = 0, *, by_value: bool = False
    ) -> "xarray.DataTree":
        """Draws, predictive draws, data and log-likelihoods, with named dimensions.

        `log_likelihood` has a term for each sequence, or `by_value` for each observed value, as
        `arviz.loo_pit` needs: its equal share of the frame's density given the earlier frames.
        """
        from sonorant.inference.export import to_arviz

        return to_arviz(self, draws, seed, by_value)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the fit to a new folder, or over an earlier fit if `overwrite` is set."""
        from sonorant.inference.storage import save_fit

        save_fit(self, Path(path), overwrite)

    def __repr__(self) -> str:
        return (
            f"Fit({self.model.title} by {self.method}, "
            f"{'converged' if self.converged else 'NOT converged'}, "
            f"objective {self.objective:.1f}, {self.states_used} of {len(self.occupancy)} states "
            f"used, {len(self.data)} sequences of {self.data.num_frames} frames in all)"
        )

    def load(self, data: Any = None, **settings: Any) -> Dataset:
        """`data` with the features that the model was fitted to.

        `columns`, `sequence_column`, `clock` and `missing` replace those of the training data.
        """
        if data is None or data is self.data:
            return self.data
        data = conforming(data, self.data, **settings)
        self.model.check(data, self.encoding)
        return data

    def _in_parts[T](self, data: Any, query: Callable[[Dataset, Packing], list[T]]) -> list[T]:
        """The answer for each sequence, from as many at a time as fit in memory."""
        data = self.load(data)
        answers: dict[int, T] = {}
        for indices, packing in in_parts(self.model, self.encoding, data):
            answers.update(zip(indices, query(data[indices], packing), strict=True))
        return [answers[index] for index in range(len(data))]

    def pack(self, data: Dataset, packing: Packing | None = None) -> tuple[Packing, Batch]:
        packing = packing or self.model.pack(data)
        return packing, self.model.batch(data, self.encoding, packing, np.float64)

    def feature_draws(self, count: int, seed: int, prior: bool = False) -> dict[str, np.ndarray]:
        """Draws of each block's features, as (chains, draws, ...)."""
        statistics = None if prior else self.outcome.statistics
        if statistics is None and not prior:
            return self.outcome.features
        with jax.enable_x64(True):
            problem = Problem(self.model, self.encoding, None, self.frozen, {})  # type: ignore[arg-type]
            return draw_features(problem, statistics, np.random.default_rng(seed), count)

    def log_likelihoods(
        self, data: Any, draws: list[Features], packing: Packing | None = None
    ) -> Iterator[list[np.ndarray]]:
        """For each draw, every sequence's one-step-ahead log densities in the data's units."""
        data = self.load(data)
        packing, batch = self.pack(data, packing)
        units = packing.scatter([self.encoding.log_jacobian(frames) for frames in data], float, 0)
        for features in draws:
            with jax.enable_x64(True):
                scores = np.asarray(log_predictive(self.model, features, batch))
            yield packing.gather(scores + units)

    def thinned(self) -> list[Features]:
        """The estimate, or the draws over which scores and predictions are averaged."""
        return spread(self.outcome.features, _DRAWS_FOR_AVERAGES)

    def describe(self, features: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The parameters, by name and in the data's units, of (chains, draws) of features."""
        return describe_draws(self.model, self.encoding, features)

    def _decode(self, data: Dataset, packing: Packing) -> tuple[list[np.ndarray], list[np.ndarray]]:
        _, batch = self.pack(data, packing)
        draws, total = self.thinned(), 0
        with jax.enable_x64(True):
            for features in draws:
                path, marginals, _ = jax.device_get(decode(self.model, features, batch))
                total = total + marginals
            mean = np.asarray(total) / len(draws)
            if len(draws) > 1:
                path = np.asarray(_likeliest_states(self.model, draws[0], mean, batch))
        if (path < 0)[batch.valid].any():
            name = data.names[np.argmax([np.isneginf(score) for score in self.score(data)])]
            raise ValueError(f"{name}: is impossible under the fit's frozen parameters")
        paths = packing.gather(path)
        return [states.astype(int) for states in paths], packing.gather(mean)


def _increments(totals: np.ndarray) -> np.ndarray:
    earlier = np.r_[0, totals[:-1]]
    return totals - np.where(np.isneginf(earlier), 0, earlier)


@eqx.filter_jit
def _likeliest_states(
    model: AbstractModel, features: Features, marginals: Any, batch: Batch
) -> Array:
    return model.likeliest_states(features, marginals, batch)
