"""Trying a model's moves, and keeping those that raise the bound."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.batch import Batch, runs
from sonorant.distributions.blocks import AbstractBlock
from sonorant.distributions.process import Assignment, Memory
from sonorant.inference.drivers.ascent import Climb, Position, climb, mean_field
from sonorant.inference.model import Statistics
from sonorant.inference.problem import Problem, decode, statistics_of
from sonorant.runtime.resumable import iterate, once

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

    @cached_property
    def batch(self) -> Batch:
        return self.problem.trimmed(self.problem.batch)

    @cached_property
    def memory(self) -> Memory:
        return self.problem.trimmed(self.best.position.memory)

    @cached_property
    def occupancy(self) -> np.ndarray:
        return np.asarray(self.problem.program.occupancy(self.statistics))

    @cached_property
    def path(self) -> np.ndarray:
        """The most probable states, with -1 on padding."""
        problem, memory = self.problem, self.best.position.memory
        return problem.trimmed(
            decode(problem.program, self.best.features, problem.batch, memory).states
        )

    @cached_property
    def visits(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each run of one state begins and ends, among the frames that are not padding."""
        valid = np.asarray(self.batch.valid)
        sequence = np.asarray(self.batch.starts)[valid].cumsum()
        return runs(self.path[valid] + len(self.occupancy) * sequence)

    def statistics_of(self, states: np.ndarray, components: np.ndarray | None = None) -> Statistics:
        states = np.maximum(states, 0).astype(np.int32)
        components = np.zeros_like(states) if components is None else components.astype(np.int32)
        drawn = self.problem.extended(Assignment(states, components))  # type: ignore[arg-type]
        assignment = drawn._replace(memory=self.best.position.memory)
        return jax.device_get(statistics_of(self.problem, assignment))


type Move = Callable[[Incumbent], Iterator[Statistics]]


class _Round(NamedTuple):
    """`idle` counts the moves that have failed since the last success."""

    best: Climb
    budget: int
    accepted: dict[str, int]
    turn: int = 0
    idle: int = 0


class MoveSearch:
    """Rounds of moves, until none helps or a budget of sweeps over the data is spent."""

    def __init__(
        self,
        problem: Problem,
        moves: Sequence[Move],
        rng: np.random.Generator,
        bar: tqdm,
        tolerance: float,
    ) -> None:
        self.problem, self.rng, self.bar, self.tolerance = problem, rng, bar, tolerance
        self.blocks, self.moves = problem.program.block_shapes(), moves
        self.incumbent: Incumbent | None = None

    def improve(self, best: Climb, budget: int) -> tuple[Climb, dict[str, Any]]:
        last = iterate(
            self._try_move,
            _Round(best, budget, {}),
            lambda state: state.idle >= len(self.moves) or state.budget <= 0,
        )
        return last.best, {"moves_accepted": last.accepted, "search_finished": last.budget > 0}

    def _try_move(self, state: _Round) -> _Round:
        """Keep the first of a move's proposals that succeeds, or else pass to the next move."""
        move, best, budget = self.moves[state.turn % len(self.moves)], state.best, state.budget
        if self.incumbent is None or self.incumbent.best is not best:
            self.incumbent = Incumbent(self.problem, self.blocks, best, self.rng)
        # The incumbent would have crept up too, and that must not be credited to the move.
        creep = max(float(best.position.gain), self.tolerance * self.problem.num_frames, 1e-6)
        target = best.trace[-1] + creep * _TRIAL_ITERATIONS / 4
        for statistics in move(self.incumbent):
            start = Position(statistics, best.position.memory)
            trial, cost = once(partial(self._trial, start, target))
            budget -= cost
            if trial:
                best = trial._replace(trace=best.trace + [v for v in trial.trace if v > target])
                count = state.accepted.get(move.__name__, 0) + 1
                return _Round(best, budget, state.accepted | {move.__name__: count}, state.turn)
            if budget <= 0:
                break
        return state._replace(budget=budget, turn=state.turn + 1, idle=state.idle + 1)

    def _trial(self, position: Position, target: float) -> tuple[Climb | None, int]:
        """The climb if it passes `target`, and the sweeps that it cost."""
        result = climb(
            self.problem, mean_field, position, self.bar, _TRIAL_ITERATIONS, self.tolerance, target
        )
        if result.trace[-1] > target:
            # A trial that succeeds has done ascent that was needed anyway.
            return result, len(result.trace) // 4 or 1
        return None, len(result.trace)
