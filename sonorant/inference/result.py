"""The result of a fit, and what can be asked of it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sonorant.data.batch import Batch, Packing
from sonorant.data.dataset import Dataset
from sonorant.distributions.chain import AbstractChain
from sonorant.inference import findings, new_groups, notebook, prediction
from sonorant.inference.criteria import free_parameters
from sonorant.inference.draws import spread
from sonorant.inference.effects import effect_table
from sonorant.inference.export import to_arviz
from sonorant.inference.model import Draws, Features
from sonorant.inference.online import OnlineFilter
from sonorant.inference.posterior import Posterior
from sonorant.inference.problem import decode
from sonorant.inference.program.program import Program
from sonorant.inference.program.structure import parts_of
from sonorant.inference.residuals import filtered_of, plain_chain, pseudo_residuals
from sonorant.inference.state_count import StateCount, counts_of_draws, state_count
from sonorant.inference.storage import read_posterior, save_posterior
from sonorant.inference.stream import in_parts
from sonorant.inference.table import estimate_table, parameter_table
from sonorant.runtime.compiled import compiled

if TYPE_CHECKING:
    import pandas
    import xarray

_ROWS_IN_NOTEBOOK = 40


class Segmentation(NamedTuple):
    """A sequence's states, and the posterior probability of each where it stands."""

    states: Int[np.ndarray, " frames"]
    probability: Float[np.ndarray, " frames"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Posterior):
    """A fitted model, as `sonorant.fit` returns it and `sonorant.load_fit` opens it.

    A method's `data` is anything that `sonorant.load` takes, and files are read as the training
    data was. With no argument it is the training data. Results by frame are a list with an array
    for each sequence.

    Attributes:
        model: The model, with any size that depends on the data settled.
        method: The method's name, such as "vi".
        settings: The method's settings, the seed and the precision.
        data: The training data.

    Example:
        ```py
        fit = sonorant.fit(GaussianHMM(3), "train.csv")
        fit.table()  # each parameter with its interval
        fit.states("test.csv")[0]  # (frames,)
        fit.forecast("test.csv", steps=10)[0].mean  # (10, features)
        ```
    """

    @property
    def converged(self) -> bool:
        """Whether the optimiser settled, or the chains agree. If not, `notices` says why."""
        return bool(self.outcome.converged)

    @property
    def notices(self) -> list[str]:
        """All that the fit warned of, about its data and then about its result."""
        return [*self.diagnostics.get("data_notices", ()), *findings.notices_of_result(self)]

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
        """How the run went, such as its `iterations`, or its `r_hat` and `effective_draws`."""
        return self.outcome.diagnostics

    @property
    def occupancy(self) -> Float[np.ndarray, " states"]:
        """The expected number of training frames in each state."""
        return findings.occupancy_of(self)

    @cached_property
    def state_count(self) -> StateCount:
        """A posterior set for `states_used` if chains agree, and otherwise its range over fits."""
        return state_count(self)

    @property
    def states_used_posterior(self) -> dict[int, float]:
        """The probability of each `states_used`. It is empty unless chains agree on it."""
        return self.state_count.probabilities

    @property
    def states_used(self) -> int:
        """How many states hold over 1% or 20 frames; over draws, the commonest such number."""
        return int(np.bincount(counts_of_draws(self).ravel()).argmax())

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
        """Each parameter's draws as (chains, draws, ...), with state labels aligned.

        Args:
            count: How many to make after vi or svi. Other methods give those that they kept.
            seed: For those new draws.
        """
        return self.describe(self.feature_draws(count, seed))

    def states(self, data: Any = None) -> list[Int[np.ndarray, " frames"]]:
        """The most probable path; over many draws, each frame's most probable state."""
        return [segmentation.states for segmentation in self.segment(data)]

    def marginals(self, data: Any = None) -> list[Float[np.ndarray, "frames states"]]:
        """The posterior probability of each state at each frame."""
        return self._in_parts(data, lambda *part: self._decode(*part)[1])

    def filtered(self, data: Any = None) -> list[Float[np.ndarray, "frames states"]]:
        """The probability of each state at each frame, given only the frames up to it."""
        return self._in_parts(data, self._filtered)

    def _filtered(self, data: Dataset, packing: Packing) -> list[np.ndarray]:
        _, batch = self.pack(data, packing)
        if not new_groups.count_new(self.program, batch):
            draws = self.thinned()
            shares = [np.broadcast_to(1 / len(draws), (len(draws), n)) for n in data.lengths]
        else:
            draws, totals = self._running_totals(data, packing)
            shares = [np.exp(own - np.logaddexp.reduce(own))[:, 1:] for own in totals]
        total = np.zeros(())
        for number, features in enumerate(draws):
            weights = packing.scatter([own[number] for own in shares], float, 0)[..., None]
            with jax.enable_x64(True):
                total = total + weights * np.asarray(_filter(self.program, features, batch))
        return packing.gather(total)

    def online(self, group: str | None = None) -> OnlineFilter:
        """A filter whose `update(frame)` gives `filtered` one frame at a time."""
        return OnlineFilter(self, group)

    def residuals(
        self, data: Any = None, seed: int = 0
    ) -> list[Float[np.ndarray, "frames features"]]:
        """Pseudo-residuals: under the right model, standard normal and independent in time."""
        rng = np.random.default_rng(seed)
        return self._in_parts(data, partial(pseudo_residuals, self, self.typical_features(), rng))

    def effect(self, name: str, level: float = 0.9) -> "pandas.DataFrame":
        """How a covariate changes the moves, the long-run shares and the states' means.

        Args:
            name: The input to vary over its range. The others stay at their means.
            level: The probability within each band.

        Returns:
            A row for each curve's `name` and input `value`, with `mean`, `low` and `high`.
        """
        return effect_table(self, self.typical_features(), name, level)

    def information_criteria(self) -> dict[str, float]:
        """After `em`: the `log_likelihood`, the number of free `parameters`, `aic` and `bic`."""
        count, value = free_parameters(self), float(self.score().sum())
        frames = int(self.data.observed_lengths.sum())
        criteria = {"aic": 2 * count - 2 * value, "bic": count * math.log(frames) - 2 * value}
        return {"log_likelihood": value, "parameters": count} | criteria

    def segment(self, data: Any = None) -> list[Segmentation]:
        """Each sequence's `states`, with the posterior `probability` of each where it stands."""

        def of_part(part: Dataset, packing: Packing) -> list[Segmentation]:
            return [
                Segmentation(states, marginals[np.arange(len(states)), states])
                for states, marginals in zip(*self._decode(part, packing), strict=True)
            ]

        return self._in_parts(data, of_part)

    def trajectories(self, data: Any = None) -> list[prediction.Trajectory]:
        """The continuous state's posterior, in the coordinates of `parameters`."""
        return self._in_parts(data, partial(prediction.trajectories, self, self.typical_features()))

    def typical_features(self) -> Features:
        """Those of the draw from which `parameters` takes what cannot be averaged."""
        draws = self.describe(self.outcome.features)
        typical = self._most_typical(self.model.identified_quantities(draws))
        return {name: values[typical] for name, values in self.outcome.features.items()}

    def score(self, data: Any = None) -> Float[np.ndarray, " sequences"]:
        """The log predictive density of each sequence, in the data's units."""
        return np.array([frames.sum() for frames in self.log_predictive(data)])

    def log_predictive(self, data: Any = None) -> list[Float[np.ndarray, " frames"]]:
        """log p(frame | earlier frames of its sequence), averaged over the posterior's draws."""
        return self._in_parts(data, self._log_predictive)

    def _log_predictive(self, data: Dataset, packing: Packing) -> list[np.ndarray]:
        draws = self.thinned()
        if len(draws) == 1 and not self.model.takes_new_groups:
            return next(self.log_likelihoods(data, draws, packing))
        totals = self._running_totals(data, packing)[1]
        return [_increments(np.logaddexp.reduce(own)) for own in totals]

    def _running_totals(
        self, data: Dataset, packing: Packing
    ) -> tuple[list[Features], list[Float[np.ndarray, "draws frames+1"]]]:
        """Draws, and for each sequence their log weights before it and after each of its frames.

        A new group's sequences inform each other, so theirs carry on from one to the next.
        """
        batch = self.pack(data, packing)[1]
        draws, log_weights = new_groups.weighted_draws(self.program, self.thinned(), batch)
        by_sequence = zip(*self.log_likelihoods(data, draws, packing), strict=True)
        so_far, totals = dict[int, np.ndarray](), []
        for row, frames in zip(packing.rows, by_sequence, strict=True):
            group = -1 if batch.groups is None else int(batch.groups[row])
            before = so_far.get(group, log_weights[:, row] - np.log(len(draws)))
            totals.append(np.cumsum(np.column_stack([before, frames]), 1))
            if group >= len(self.program.group_names):
                so_far[group] = totals[-1][:, -1]
        return draws, totals

    def fill(
        self, data: Any = None, *, level: float = 0.9, draws: int = 400, seed: int = 0
    ) -> list[prediction.Prediction]:
        """Estimate missing values from all the rest of their sequence.

        Args:
            data: Sequences with NaN where a value is wanted.
            level: The probability within each interval.
            draws: How many simulations the intervals come from.
            seed: For those simulations.

        Returns:
            For each sequence, its `mean`, `low` and `high`, each of shape (frames, features).
        """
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
        """Predict the frames that follow each sequence.

        Args:
            data: The sequences to continue.
            steps: How many frames ahead.
            inputs: For a fit with covariates, those of the coming frames, as (steps, inputs).
            level: The probability within each interval.
            draws: How many simulations the intervals come from.
            seed: For those simulations.

        Returns:
            For each sequence, its `mean`, `low` and `high`, each of shape (steps, features).
        """
        return prediction.forecast(self, self.load(data), steps, inputs, level, draws, seed)

    def simulate(self, count: int = 1, seed: int = 0) -> Float[np.ndarray, "count frames features"]:
        """Posterior predictive copies of the training data, with its sequences end to end."""
        draws = list(
            itertools.islice(itertools.cycle(spread(self.feature_draws(count, seed), count)), count)
        )
        features = jax.tree.map(lambda *values: np.stack(values)[None], *draws)
        return prediction.replicate(self, features, np.random.default_rng(seed + 1))[0]

    def table(self, level: float = 0.9) -> "pandas.DataFrame":
        """A row for each identified parameter, with its `name`, `mean`, `low` and `high`.

        A sampler's rows have their diagnostics too. After any other method, the intervals come
        from a short chain that starts at the fit, since variational ones are too narrow.
        """
        return parameter_table(self, self.typical_features(), level)

    def summary(self) -> dict[str, Any]:
        """The model, method, sizes and diagnostics as plain values, as in `summary.json`."""
        return {
            "model": self.model.name,
            "method": self.method,
            "converged": self.converged,
            "objective": self.objective,
            "states_used": self.states_used,
            "states_used_posterior": self.states_used_posterior,
            **({"number_of_states": str(self.state_count)} if self._truncated else {}),
            "sequences": len(self.data),
            "frames": self.data.num_frames,
            "features": self.data.num_features,
            **self.diagnostics,
        }

    def to_arviz(
        self, draws: int = 1000, seed: int = 0, *, by_value: bool = False
    ) -> "xarray.DataTree":
        """Draws, predictive draws, data and log-likelihoods, with named dimensions.

        Args:
            draws: How many to make after vi or svi.
            seed: For those draws, and for the predictive ones.
            by_value: Give `log_likelihood` a term for each observed value, as `arviz.loo_pit`
                needs, in place of one for each sequence. It is the value's equal share of its
                frame's density given the earlier frames.
        """
        return to_arviz(self, draws, seed, by_value)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the fit to a new folder, or over an earlier fit if `overwrite` is set."""
        save_posterior(self, self.summary(), Path(path), overwrite)

    @property
    def _truncated(self) -> bool:
        return self.program.structure.truncated

    def __repr__(self) -> str:
        least = "at least " if self._truncated and self.state_count.at_limit else ""
        return (
            f"Fit({self.model.title} by {self.method}, "
            f"{'converged' if self.converged else 'NOT converged'}, "
            f"objective {self.objective:.1f}, {least}{self.states_used} of {len(self.occupancy)} "
            f"states used, {len(self.data)} sequences of {self.data.num_frames} frames in all)"
        )

    def _repr_html_(self) -> str:
        estimates, total = estimate_table(self, _ROWS_IN_NOTEBOOK)
        remark = "Call .table() for intervals."
        if total and self.sampled:
            estimates = parameter_table(self, self.typical_features(), 0.9, _ROWS_IN_NOTEBOOK)
            remark = "The intervals are 90%."
        if total > len(estimates):
            remark += f" These are the first {len(estimates)} of {total:,} rows."
        parts = [
            notebook.paragraph(*findings.what_was_found(self), *findings.how_it_went(self)),
            *(notebook.paragraph("Notice:", notice) for notice in self.notices),
        ]
        if total:
            parts += [notebook.table(estimates, "{:.4g}"), notebook.paragraph(remark)]
        return "".join(parts)

    def _in_parts[T](self, data: Any, query: Callable[[Dataset, Packing], list[T]]) -> list[T]:
        """The answer for each sequence, from as many at a time as fit in memory."""
        data = self.load(data)
        answers: dict[int, T] = {}
        for indices, packing in in_parts(self.program, data):
            answers.update(zip(indices, query(data[indices], packing), strict=True))
        return [answers[index] for index in range(len(data))]

    def _decode(self, data: Dataset, packing: Packing) -> tuple[list[np.ndarray], list[np.ndarray]]:
        _, batch = self.pack(data, packing)
        draws = new_groups.given_their_frames(self.program, self.thinned(), batch)
        total, padding = 0, self.padding(data)
        widened = padding.batch(batch)
        with jax.enable_x64(True):
            for features in draws:
                found = decode(padding.program, padding.features(features), widened)
                path, marginals, _ = jax.device_get(found)
                total = total + marginals[..., : padding.real_states]
            mean = np.asarray(total) / len(draws)
            if len(draws) > 1 and self.program.structure.num_states:
                path = np.asarray(_likeliest_states(self.program, draws[0], mean, batch))
        if (path < 0)[batch.valid].any():
            name = data.names[np.argmax([np.isneginf(score) for score in self.score(data)])]
            raise ValueError(f"{name}: is impossible under the fit's frozen parameters")
        paths = packing.gather(path)
        return [states.astype(int) for states in paths], packing.gather(mean)


def read_fit(path: Path, function: Callable | None = None) -> Fit:
    """The fit of a NumPyro function needs that `function`."""
    return Fit(**vars(read_posterior(path, function)))


def _increments(totals: np.ndarray) -> np.ndarray:
    return totals[1:] - np.where(np.isneginf(totals[:-1]), 0, totals[:-1])


@compiled
def _filter(program: Program, features: Features, batch: Batch) -> Array:
    return filtered_of(plain_chain(program, features, batch), batch)


@compiled
def _likeliest_states(program: Program, features: Features, marginals: Any, batch: Batch) -> Array:
    for chain in parts_of(program.process(features, batch), AbstractChain):
        return chain.likeliest_states(batch, marginals)
    return marginals.argmax(-1)
