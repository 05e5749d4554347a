"""The drivers `em` and `vi`."""

import abc
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.inference.draws import in_use
from sonorant.inference.drivers.ascent import (
    Climb,
    Estimator,
    Position,
    at_mode,
    check_rounding,
    climb,
    estimate_for,
    mean_field,
    rounding_error,
)
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.drivers.first_position import first_position
from sonorant.inference.drivers.moves import moves_for
from sonorant.inference.drivers.search import MoveSearch
from sonorant.inference.model import Features
from sonorant.inference.part import check_count, check_positive
from sonorant.inference.problem import Outcome, Problem, log_predictive, posterior_mean
from sonorant.inference.stream import Stream
from sonorant.runtime.devices import to_host
from sonorant.runtime.parallel import repeated
from sonorant.runtime.progress import begin_stage
from sonorant.runtime.resumable import once

SMALL_DATA_VALUES = 200_000
_TIE = 1e-9
# In nats per frame. Priors that are optimised by a fixed number of steps may lose less.
_LEAST_FALL = 1e-7
type Attempt = tuple[Climb, dict[str, Any]]


class AbstractAscent(AbstractDriver):
    """A run stops when an iteration gains less than `tolerance` nats per frame.

    The best of `restarts` runs is kept. The defaults are 1e-5 and four runs on small data, and
    1e-4 and one run on large.
    """

    streams: ClassVar[bool] = True
    estimator: ClassVar[Estimator]
    max_iterations: eqx.AbstractVar[int]
    tolerance: eqx.AbstractVar[float | None]
    restarts: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        check_count("max_iterations", self.max_iterations)
        check_positive("tolerance", self.tolerance or 0, or_zero=True)
        check_count("restarts", 1 if self.restarts is None else self.restarts)

    @abc.abstractmethod
    def attempt(self, problem: Problem, bar: tqdm, rng: np.random.Generator) -> Attempt:
        """One run from a first guess."""

    def tolerance_for(self, problem: Problem | Stream) -> float:
        if self.tolerance is not None:
            return self.tolerance
        usual = 1e-5 if problem.num_values <= SMALL_DATA_VALUES else 1e-4
        return problem.program.model.tolerance or usual

    def solve(self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm) -> Attempt:
        solve = self._solve_stream if isinstance(problem, Stream) else self._best_of
        return once(lambda: solve(problem, rng, bar))  # type: ignore[arg-type]

    def _best_of(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Attempt:
        small = problem.num_values <= SMALL_DATA_VALUES
        restarts = self.restarts or (4 if small and not problem.start else 1)
        begin_stage(bar, f"{self.name}, {restarts} starts" if restarts > 1 else self.name)
        attempts = repeated(partial(self.attempt, problem, bar), restarts, rng)
        for result, _ in attempts:
            check_rounding(problem, result)
        # Starts that reach one optimum differ by rounding, which must not choose among them.
        merits = [merit(problem, result) for result, _ in attempts] if restarts > 1 else [0.0]
        enough = max(merits) - _TIE * problem.num_frames
        best, report = attempts[next(index for index, own in enumerate(merits) if own >= enough)]
        report = report | states_by_start(problem, [result for result, _ in attempts])
        return best, report | _account(problem, best) | {"restarts": restarts}

    def _solve_stream(self, stream: Stream, rng: np.random.Generator, bar: tqdm) -> Attempt:
        """Restarts and moves work on a sample, and the best result then climbs on everything."""
        tolerance, frames = self.tolerance_for(stream), stream.program.model.search_frames
        rough = replace(self, tolerance=max(tolerance, 1e-3))
        start, report = once(lambda: start_from_sample(stream, rough, rng, bar, frames))
        begin_stage(bar, f"{self.name}, all {stream.num_frames:,} frames")
        best = climb(stream, type(self).estimator, start, bar, self.max_iterations, tolerance)
        check_rounding(stream, best)
        return best, report | _account(stream, best)


def merit(problem: Problem | Stream, result: Climb) -> float:
    """What rival optima are ranked by: as a rule, the objective.

    Where the frames leave the state in doubt, mean field loses much at each switch, and so prefers
    too few regimes. There the filter's likelihood takes the place of its bound.
    """
    structure = problem.program.structure
    if not (structure.fitted_locally and structure.state_dim) or isinstance(problem, Stream):
        return result.trace[-1]
    statistics, template = result.position.statistics, problem.without_frames
    scores = log_predictive(problem.program, posterior_mean(template, statistics), problem.batch)
    return float(to_host(scores).sum() + estimate_for(template, mean_field, statistics)[1])


def states_by_start(problem: Problem | Stream, climbs: list[Climb]) -> dict[str, Any]:
    """How many states each independent run uses, if that is to be learnt."""
    program = problem.program
    if not program.structure.truncated:
        return {}
    sizes = (np.asarray(program.occupancy(own.position.statistics)) for own in climbs)
    return {"states_by_start": [int(in_use(own).sum()) for own in sizes]}


def _account(problem: Problem | Stream, best: Climb) -> dict[str, Any]:
    """Every step of an ascent should gain, so a loss beyond rounding is a fault in the model."""
    if problem.program.structure.fitted_locally:
        # Newton's steps seek a fixed point, and may lose on the way.
        return {"iterations": len(best.trace)}
    fall = -float(np.diff(best.trace).min(initial=0))
    fell = fall > _LEAST_FALL * problem.num_frames + 10 * rounding_error(problem, best)
    return {"iterations": len(best.trace)} | ({"objective_fell": fall} if fell else {})


def start_from_sample(
    stream: Problem | Stream,
    driver: AbstractAscent,
    rng: np.random.Generator,
    bar: tqdm,
    frames: int | None = None,
) -> tuple[Position, dict[str, Any]]:
    """A position for all the data, from the `driver`'s fit to about `frames` of it."""
    sample = stream.sample(rng, frames)
    found, report = driver.solve(sample, rng, bar)
    scale = stream.num_frames / sample.num_frames
    statistics = jax.tree.map(lambda s: s * scale, jax.device_get(found.position.statistics))
    memory = None if found.position.memory is None else stream.memory_for(statistics)
    return Position(statistics, memory), report


def single_estimate(
    problem: Problem | Stream, best: Climb, report: dict[str, Any], features: Features | None = None
) -> Outcome:
    """The outcome of an ascent: `features`, or else the variational posterior and its mean."""
    statistics = jax.device_get(best.position.statistics)
    estimate = features or posterior_mean(problem.without_frames, statistics)
    occupancy = problem.program.occupancy(statistics)
    return Outcome(
        {name: np.asarray(values)[None, None] for name, values in estimate.items()},
        None if features else statistics,
        best.trace[-1],
        best.converged and report.get("search_finished", True) and "objective_fell" not in report,
        np.array([best.trace]),
        {} if occupancy is None else {"occupancy": occupancy[None, None]},
        report,
    )


class EM(AbstractAscent):
    """The method "em": expectation-maximisation, which climbs to the posterior mode.

    It gives one estimate of the parameters. Pass these settings to `sonorant.fit` as keywords.

    Attributes:
        max_iterations: The most passes over the data in one run.
        tolerance: A run stops when a pass gains less than this, in nats per frame. Unless the model
            has its own, the default is 1e-5 on up to 200,000 values and 1e-4 on more.
        restarts: The runs from different starts, of which the best is kept. The default is 4 on up
            to 200,000 values, and 1 on more or given a `start`.

    Example:
        ```py
        fit = sonorant.fit(GaussianHMM(3), data, "em", restarts=10)
        ```
    """

    name: ClassVar[str] = "em"
    estimator: ClassVar[Estimator] = staticmethod(at_mode)
    max_iterations: int = 1000
    tolerance: float | None = None
    restarts: int | None = None

    def attempt(self, problem: Problem, bar: tqdm, rng: np.random.Generator) -> Attempt:
        start, tolerance = once(lambda: first_position(problem, rng)), self.tolerance_for(problem)
        return climb(problem, at_mode, start, bar, self.max_iterations, tolerance), {}

    def run(self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm) -> Outcome:
        best, report = self.solve(problem, rng, bar)
        return single_estimate(problem, best, report, best.features)


class VI(AbstractAscent):
    """The method "vi": mean-field variational Bayes, which is most models' default.

    Under a nonparametric prior it also merges, splits and deletes states, and keeps each move that
    raises the bound. Pass these settings to `sonorant.fit` as keywords.

    Attributes:
        max_iterations: The most passes over the data in a run's final ascent.
        tolerance: A run stops when a pass gains less than this, in nats per frame. Unless the model
            has its own, the default is 1e-5 on up to 200,000 values and 1e-4 on more.
        restarts: The runs from different starts, of which the best is kept. The default is 4 on up
            to 200,000 values, and 1 on more or given a `start`.
        move_sweeps: The passes over the data that moves may spend; 0 tries none. The default falls
            from 3,000 to 100 as the data grows.

    Example:
        ```py
        fit = sonorant.fit(StickBreakingHMM(), data, "vi", restarts=8, move_sweeps=500)
        ```
    """

    name: ClassVar[str] = "vi"
    estimator: ClassVar[Estimator] = staticmethod(mean_field)
    max_iterations: int = 1000
    tolerance: float | None = None
    restarts: int | None = None
    move_sweeps: int | None = None

    def __check_init__(self) -> None:
        check_count("move_sweeps", self.move_sweeps or 0, least=0)

    def attempt(self, problem: Problem, bar: tqdm, rng: np.random.Generator) -> Attempt:
        budget, tolerance = self.move_sweeps, self.tolerance_for(problem)
        if budget is None:
            work = problem.num_frames * (problem.program.encoding.num_features + 20)
            budget = int(np.clip(400_000_000 // work, 100, 3000))

        def ascend(position: Position, iterations: int, tolerance: float) -> Climb:
            return climb(problem, mean_field, position, bar, iterations, tolerance)

        start = once(lambda: first_position(problem, rng))
        moves = moves_for(problem.program.structure)
        if not budget or not moves:
            return ascend(start, self.max_iterations, tolerance), {}
        rough = max(tolerance, min(1e-3, 2e-8 * problem.num_frames))
        found = ascend(start, min(50, self.max_iterations), rough)
        found, report = MoveSearch(problem, moves, rng, bar, rough).improve(found, budget)
        final = ascend(found.position, self.max_iterations, tolerance)
        return final._replace(trace=found.trace + final.trace), report

    def run(self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm) -> Outcome:
        return single_estimate(problem, *self.solve(problem, rng, bar))
