"""The driver `svi`: natural-gradient steps on minibatches (Hoffman et al., 2013)."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from sonorant.inference.ascent import Climb, Position, estimate, mean_field
from sonorant.inference.driver import AbstractDriver, begin_stage
from sonorant.inference.model import Features
from sonorant.inference.optimizers import VI, single_estimate
from sonorant.inference.parts import check_count, check_positive
from sonorant.inference.problem import NonFiniteError, Outcome, Problem

_LEAST_STEPS_PER_CHECK = 10
_PATIENCE = 3


class SVI(AbstractDriver):
    """Step t moves the statistics a share (t + 2) ** -`forgetting` towards a minibatch's.

    A minibatch is about `batch_frames` frames in whole sequences. The start is `vi`, with its
    `restarts` and moves, on about `start_frames`. The full bound is taken after each epoch, and
    the run stops when three in a row gain less than `tolerance` nats per frame.
    """

    name: ClassVar[str] = "svi"
    batch_frames: int = 8192
    start_frames: int = 16384
    forgetting: float = 0.6
    max_iterations: int = 500
    tolerance: float = 1e-4
    restarts: int | None = None

    def __check_init__(self) -> None:
        for name in ("batch_frames", "start_frames", "max_iterations"):
            check_count(name, getattr(self, name))
        check_positive("tolerance", self.tolerance, or_zero=True)
        if not 0.5 < self.forgetting <= 1:
            raise ValueError(f"forgetting must be above 0.5 and at most 1, not {self.forgetting}")

    def run(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Outcome:
        rows, frames = problem.batch.starts.shape
        size, start_size = (
            min(rows, -(-n // frames)) for n in (self.batch_frames, self.start_frames)
        )
        part = problem.with_batch(_take(problem.batch, np.sort(rng.permutation(rows)[:start_size])))
        warm, report = VI(tolerance=1e-3, restarts=self.restarts).solve(part, rng, bar)
        statistics = jax.tree.map(lambda s: s * (rows / start_size), warm.position.statistics)
        position = _extend(problem, statistics)

        begin_stage(bar, self.name)
        steps = max(_LEAST_STEPS_PER_CHECK, rows // size)
        trace: list[float] = []
        best, stalled = None, 0
        while len(trace) < self.max_iterations and stalled < _PATIENCE:
            picks = np.array([rng.choice(rows, size, replace=False) for _ in range(steps)])
            rates = (len(trace) * steps + np.arange(steps) + 2.0) ** -self.forgetting
            position, features = _epoch(problem, position, picks, rates)
            trace.append(float(position.objective))
            if not np.isfinite(trace[-1]):
                raise NonFiniteError(
                    f"the bound became {trace[-1]} in epoch {len(trace)}", features
                )
            gain = trace[-1] - max(trace[:-1], default=-np.inf)
            stalled = stalled + 1 if gain < self.tolerance * problem.num_frames else 0
            best = position if gain > 0 else best
            bar.set_postfix(objective=f"{trace[-1]:.1f}", refresh=False)
            bar.update()
        assert best is not None
        result = Climb(best, trace, stalled >= _PATIENCE, features)
        outcome = single_estimate(problem, result, report | {"iterations": len(trace)})
        return outcome._replace(objective=max(trace))


def _take(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)


@eqx.filter_jit
def _extend(problem: Problem, statistics: dict) -> Position:
    process = problem.model.process(problem.posterior_mean(statistics))
    return Position(statistics, process.decode(problem.batch).memory)


@eqx.filter_jit
def _epoch(
    problem: Problem,
    position: Position,
    picks: Int[np.ndarray, "steps rows"],
    rates: Float[np.ndarray, " steps"],
) -> tuple[Position, Features]:
    priors = problem.priors()
    scale = len(problem.batch.lengths) / picks.shape[1]

    def step(state: tuple, inputs: tuple) -> tuple[tuple, None]:
        (statistics, memory), (rows, rate) = state, inputs
        features, _ = estimate(mean_field, priors, statistics)
        minibatch = problem.with_batch(_take(problem.batch, rows))
        _, found, local = minibatch.expected_statistics(features, _take(memory, rows))
        statistics = jax.tree.map(lambda s, f: s + rate * (scale * f - s), statistics, found)
        return (statistics, jax.tree.map(lambda m, new: m.at[rows].set(new), memory, local)), None

    (statistics, memory), _ = jax.lax.scan(step, position[:2], (picks, rates))
    features, penalty = estimate(mean_field, priors, statistics)
    value, memory = problem.model.process(features).bound(problem.batch, memory)
    return Position(statistics, memory, value + penalty, jnp.zeros(())), features  # type: ignore[arg-type]
