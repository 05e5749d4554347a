"""The driver `svi`: natural-gradient steps on minibatches (Hoffman et al., 2013)."""

from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from sonorant.distributions.process import Memory
from sonorant.inference.drivers.ascent import (
    Climb,
    Position,
    estimate,
    estimate_for,
    mean_field,
    stepped,
)
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.drivers.optimizers import VI, single_estimate, start_from_sample
from sonorant.inference.model import Features, Statistics
from sonorant.inference.part import check_count, check_positive
from sonorant.inference.problem import NonFiniteError, Outcome, Problem, expected_statistics
from sonorant.inference.stream import Stream
from sonorant.kernels.forms import block_factor
from sonorant.runtime.lanes import heavy_step
from sonorant.runtime.progress import begin_stage
from sonorant.runtime.resumable import iterate, once

_LEAST_STEPS_PER_CHECK = 10
_PATIENCE = 3


def default_batch_frames() -> int:
    return 8192 * block_factor()


class SVI(AbstractDriver):
    """The method "svi": variational Bayes by natural-gradient steps on minibatches.

    It starts from "vi" on a sample of the data, and takes the bound on all of it after each epoch.
    Pass these settings to `sonorant.fit` as keywords.

    Attributes:
        batch_frames: About how many frames a minibatch has, in whole sequences. The default is
            8,192 on a CPU, and 64 times that on an accelerator.
        start_frames: About how many frames the first sample has.
        forgetting: Step t goes a share `(t + 2) ** -forgetting` of the way to its minibatch's
            estimate. It must be above 0.5 and at most 1.
        max_iterations: The most epochs.
        tolerance: The run stops when three epochs in a row gain less than this, in nats per frame.
        restarts: Those of "vi" on the first sample.

    Example:
        ```py
        fit = sonorant.fit(GaussianHMM(50, "diagonal"), "corpus/", "svi", batch_frames=20_000)
        ```
    """

    name: ClassVar[str] = "svi"
    streams: ClassVar[bool] = True
    batch_frames: int | None = None
    start_frames: int = 16384
    forgetting: float = 0.6
    max_iterations: int = 500
    tolerance: float = 1e-4
    restarts: int | None = None

    def __check_init__(self) -> None:
        check_count("batch_frames", 1 if self.batch_frames is None else self.batch_frames)
        check_count("start_frames", self.start_frames)
        check_count("max_iterations", self.max_iterations)
        check_positive("tolerance", self.tolerance, or_zero=True)
        if not 0.5 < self.forgetting <= 1:
            raise ValueError(f"forgetting must be above 0.5 and at most 1, not {self.forgetting}")

    def run(self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm) -> Outcome:
        start, report = once(lambda: self._start(problem, rng, bar))
        begin_stage(bar, self.name)

        def epoch(state: _Progress) -> _Progress:
            position, features, steps = self._epoch(problem, state.position, state.steps, rng)
            bound = float(position.objective)
            if not np.isfinite(bound):
                raise NonFiniteError(
                    f"the bound became {bound} in epoch {len(state.best.trace) + 1}", features
                )
            gain = bound - max(state.best.trace, default=-np.inf)
            stalled = state.stalled + 1 if gain < self.tolerance * problem.num_frames else 0
            kept = Position(position.statistics, None) if gain > 0 else state.best.position
            bar.set_postfix(objective=f"{bound:.1f}", refresh=False)
            bar.update()
            best = Climb(kept, [*state.best.trace, bound], stalled >= _PATIENCE, features)
            return _Progress(position, best, steps, stalled)

        best = iterate(
            epoch,
            _Progress(start, Climb(start, [], False, {})),
            lambda state: state.best.converged or len(state.best.trace) >= self.max_iterations,
        ).best
        outcome = single_estimate(problem, best, report | {"iterations": len(best.trace)})
        return outcome._replace(objective=max(best.trace))

    def _start(
        self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm
    ) -> tuple[Position, dict[str, Any]]:
        driver = VI(tolerance=1e-3, restarts=self.restarts)
        return start_from_sample(problem, driver, rng, bar, self.start_frames)

    def _epoch(
        self, problem: Problem | Stream, position: Position, done: int, rng: np.random.Generator
    ) -> tuple[Position, Features, int]:
        """Steps in each part of the data, in a random order, and then the full bound."""
        statistics, memory = position[:2]
        parts = problem.parts(memory, rng)
        least = 1 if isinstance(problem, Stream) else _LEAST_STEPS_PER_CHECK
        wanted = self.batch_frames or default_batch_frames()
        for part, local in parts:
            rows, frames = part.num_rows, part.batch.starts.shape[1]
            size = min(rows, -(-wanted // frames)) if part.program.structure.divisible else rows
            steps = max(least, rows // size)
            picks = np.array([rng.choice(rows, size, replace=False) for _ in range(steps)])
            picks.sort()
            rates = (done + np.arange(steps) + 2.0) ** -self.forgetting
            scale = np.array(problem.num_frames / part.num_frames * rows / size)
            statistics, local = _steps(part, statistics, local, picks, rates, scale)
            done += steps
        features, penalty = estimate_for(problem.without_frames, mean_field, statistics)
        if isinstance(problem, Stream):
            value, _, memory = problem.expected_statistics(features, memory)
        else:
            value, _, memory = expected_statistics(problem, features, local)
        return Position(statistics, memory, np.asarray(value) + np.asarray(penalty)), features, done


class _Progress(NamedTuple):
    position: Position
    best: Climb
    steps: int = 0
    stalled: int = 0


@heavy_step
def _steps(
    problem: Problem,
    statistics: Statistics,
    memory: Memory,
    picks: Int[np.ndarray, "steps rows"],
    rates: Float[np.ndarray, " steps"],
    scale: Float[np.ndarray, ""],
) -> tuple[Statistics, Memory]:
    priors = problem.priors()

    def step(state: tuple, inputs: tuple) -> tuple[tuple, None]:
        (statistics, memory), (rows, rate) = state, inputs
        features, _ = estimate(mean_field, priors, statistics)
        part = problem.of_rows(rows)
        _, found, local = part.expected_statistics(
            features, jax.tree.map(lambda array: array[rows], memory)
        )
        target = jax.tree.map(lambda own: scale * own, found) | stepped(
            part, mean_field, statistics, scale
        )
        statistics = jax.tree.map(lambda s, t: s + rate * (t - s), statistics, target)
        return (statistics, jax.tree.map(lambda m, new: m.at[rows].set(new), memory, local)), None

    return jax.lax.scan(step, (statistics, memory), (picks, rates))[0]
