"""Trying a model's moves, and keeping those that raise the bound."""

from collections import Counter
from functools import cached_property
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.batch import Batch
from sonorant.distributions.process import Assignment
from sonorant.inference.ascent import Climb, Position, climb, mean_field
from sonorant.inference.model import AbstractBlock, Move, Statistics, outline
from sonorant.inference.problem import Problem, decode, statistics_of

_TRIAL_ITERATIONS = 16


class Incumbent:
    """The best fit so far, as a move sees it: in NumPy arrays."""

    def __init__(
        self,
        problem: Problem,
        blocks: dict[str, AbstractBlock],
        best: Climb,
        rng: np.random.Generator,
    ) -> None:
        self.problem, self.blocks, self.best, self.rng = problem, blocks, best, rng
        self.statistics: Statistics = jax.device_get(best.position.statistics)

    @property
    def model(self) -> Any:
        return self.problem.model

    @cached_property
    def batch(self) -> Batch:
        return jax.device_get(self.problem.batch)

    @cached_property
    def occupancy(self) -> np.ndarray:
        return np.asarray(self.problem.model.occupancy(self.statistics))

    @cached_property
    def path(self) -> np.ndarray:
        """The most probable states, with -1 on padding."""
        problem, memory = self.problem, self.best.position.memory
        return np.asarray(decode(problem.model, self.best.features, problem.batch, memory).states)

    def statistics_of(self, states: np.ndarray, components: np.ndarray | None = None) -> Statistics:
        states = np.maximum(states, 0).astype(np.int32)
        components = np.zeros_like(states) if components is None else components.astype(np.int32)
        assignment = Assignment(states, components, memory=self.best.position.memory)  # type: ignore[arg-type]
        return jax.device_get(statistics_of(self.problem, assignment))


class Search:
    """Rounds of moves, until none helps or `budget` sweeps over the data are spent."""

    def __init__(
        self, problem: Problem, rng: np.random.Generator, bar: tqdm, budget: int, tolerance: float
    ) -> None:
        self.problem, self.rng, self.bar = problem, rng, bar
        self.budget, self.tolerance = budget, tolerance
        self.blocks = outline(problem.model, problem.encoding)
        self.accepted: Counter[str] = Counter()

    def improve(self, best: Climb) -> Climb:
        moves, idle, turn = self.problem.model.moves(), 0, 0
        incumbent = Incumbent(self.problem, self.blocks, best, self.rng)
        while idle < len(moves) and self.budget > 0:
            move, idle, turn = moves[turn % len(moves)], idle + 1, turn + 1
            while better := self._first_success(move, incumbent):
                self.accepted[move.__name__] += 1
                incumbent, idle = Incumbent(self.problem, self.blocks, better, self.rng), 1
        return incumbent.best

    def report(self) -> dict[str, Any]:
        return {"moves_accepted": dict(self.accepted), "search_finished": self.budget > 0}

    def _climb(self, position: Position, target: float) -> Climb:
        result = climb(
            self.problem, mean_field, position, self.bar, _TRIAL_ITERATIONS, self.tolerance, target
        )
        # A trial that succeeds has done ascent that was needed anyway.
        self.budget -= len(result.trace) // (4 if result.trace[-1] > target else 1) or 1
        return result

    def _first_success(self, move: Move, incumbent: Incumbent) -> Climb | None:
        best = incumbent.best
        # The incumbent would have crept up too, and that must not be credited to the move.
        creep = max(float(best.position.gain), self.tolerance * self.problem.num_frames, 1e-6)
        target = best.trace[-1] + creep * _TRIAL_ITERATIONS / 4
        for statistics in move(incumbent) if self.budget > 0 else ():
            trial = self._climb(Position(statistics, best.position.memory), target)
            if trial.trace[-1] > target:
                return trial._replace(trace=best.trace + [v for v in trial.trace if v > target])
            if self.budget <= 0:
                break
        return None
