"""The drivers `em` and `vi`."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.inference.ascent import (
    Climb,
    Position,
    at_mode,
    check_rounding,
    climb,
    first_position,
    mean_field,
)
from sonorant.inference.driver import AbstractDriver, begin_stage
from sonorant.inference.model import Features
from sonorant.inference.parts import check_count, check_positive
from sonorant.inference.problem import Outcome, Problem
from sonorant.inference.search import Search

_SMALL_DATA_VALUES = 200_000
type Attempt = tuple[Climb, dict[str, Any]]


class AbstractAscent(AbstractDriver):
    """A run stops when an iteration gains less than `tolerance` nats per frame.

    The best of `restarts` runs is kept. The defaults are 1e-5 and four runs on small data, and
    1e-4 and one run on large.
    """

    max_iterations: eqx.AbstractVar[int]
    tolerance: eqx.AbstractVar[float | None]
    restarts: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        check_count("max_iterations", self.max_iterations)
        check_positive("tolerance", self.tolerance or 0, or_zero=True)
        check_count("restarts", 1 if self.restarts is None else self.restarts)

    def tolerance_for(self, problem: Problem) -> float:
        if self.tolerance is None:
            return 1e-5 if problem.batch.values.size <= _SMALL_DATA_VALUES else 1e-4
        return self.tolerance

    def best_of(self, problem: Problem, bar: tqdm, attempt: Callable[[], Attempt]) -> Attempt:
        small = problem.batch.values.size <= _SMALL_DATA_VALUES
        restarts = self.restarts or (4 if small and not problem.start else 1)
        attempts = []
        for index in range(restarts):
            begin_stage(bar, self.name + f", start {index + 1} of {restarts}" * (restarts > 1))
            attempts.append(attempt())
            check_rounding(problem, attempts[-1][0])
        best, report = max(attempts, key=lambda attempt: attempt[0].trace[-1])
        return best, report | {"iterations": len(best.trace), "restarts": restarts}


def single_estimate(
    problem: Problem, best: Climb, report: dict[str, Any], features: Features | None = None
) -> Outcome:
    """The outcome of an ascent: `features`, or else the variational posterior and its mean."""
    statistics = jax.device_get(best.position.statistics)
    estimate = features or eqx.filter_jit(Problem.posterior_mean)(problem, statistics)
    occupancy = problem.model.occupancy(statistics)
    return Outcome(
        {name: np.asarray(values)[None, None] for name, values in estimate.items()},
        None if features else statistics,
        best.trace[-1],
        best.converged,
        np.array([best.trace]),
        {} if occupancy is None else {"occupancy": occupancy[None, None]},
        report,
    )


class EM(AbstractAscent):
    """Expectation-maximisation, to the posterior mode."""

    name: ClassVar[str] = "em"
    max_iterations: int = 1000
    tolerance: float | None = None
    restarts: int | None = None

    def run(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Outcome:
        def attempt() -> Attempt:
            start, tolerance = first_position(problem, rng), self.tolerance_for(problem)
            return climb(problem, at_mode, start, bar, self.max_iterations, tolerance), {}

        best, report = self.best_of(problem, bar, attempt)
        return single_estimate(problem, best, report, best.features)


class VI(AbstractAscent):
    """Mean-field variational Bayes, with the model's moves between stretches of ascent.

    Moves may spend `move_sweeps` passes over the data; the default falls as the data grows.
    """

    name: ClassVar[str] = "vi"
    max_iterations: int = 1000
    tolerance: float | None = None
    restarts: int | None = None
    move_sweeps: int | None = None

    def __check_init__(self) -> None:
        check_count("move_sweeps", self.move_sweeps or 0, least=0)

    def solve(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Attempt:
        budget, tolerance = self.move_sweeps, self.tolerance_for(problem)
        if budget is None:
            work = problem.num_frames * (problem.encoding.num_features + 20)
            budget = int(np.clip(400_000_000 // work, 100, 3000))

        def ascend(position: Position, iterations: int, tolerance: float) -> Climb:
            return climb(problem, mean_field, position, bar, iterations, tolerance)

        def attempt() -> Attempt:
            start = first_position(problem, rng)
            if not budget or not problem.model.moves():
                return ascend(start, self.max_iterations, tolerance), {}
            rough = max(tolerance, min(1e-3, 2e-8 * problem.num_frames))
            search = Search(problem, rng, bar, budget, rough)
            found = search.improve(ascend(start, min(50, self.max_iterations), rough))
            final = ascend(found.position, self.max_iterations, tolerance)
            return final._replace(trace=found.trace + final.trace), search.report()

        return self.best_of(problem, bar, attempt)

    def run(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Outcome:
        return single_estimate(problem, *self.solve(problem, rng, bar))
