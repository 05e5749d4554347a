"""The loop that `gibbs` and `nuts` share."""

import abc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from sonorant.inference.draws import Point, align, check_finite, starting_point
from sonorant.inference.drivers.ascent import Position
from sonorant.inference.drivers.convergence import diagnose, has_converged, has_mixed, watched
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.drivers.starts import starts_of_chains
from sonorant.inference.part import check_count
from sonorant.inference.problem import Outcome, Problem
from sonorant.inference.stream import Stream
from sonorant.kernels.forms import RUN_OFTEN
from sonorant.kernels.keys import new_key
from sonorant.runtime.devices import to_host
from sonorant.runtime.lanes import heavy_step
from sonorant.runtime.parallel import independently
from sonorant.runtime.progress import begin_stage
from sonorant.runtime.resumable import iterate, once

_STEPS_PER_CALL = 25
_FIRST_DRAWS, _LEAST_BUDGET = 250, 1000
# Draws times values of data: past this, the default budget shrinks towards its least.
_BUDGET_VALUES = 40_000_000
_MOST_KEPT_BYTES = 2**30


class _Chain(NamedTuple):
    """`kept` holds the records of the steps after warm-up, in blocks."""

    state: Any
    steps: int
    kept: list[dict[str, Any]]


class Runner(NamedTuple):
    """A chain's first state from a key; and from a state and a key, the next with its draws."""

    begin: Callable
    advance: Callable


class AbstractSampler(AbstractDriver):
    """Each chain starts at its own run of `vi`, among `restarts` of them.

    Unless `draws` is set, chains double in length until they converge or reach `max_draws`.
    """

    most_draws: ClassVar[int]
    chains: eqx.AbstractVar[int]
    warmup: eqx.AbstractVar[int]
    draws: eqx.AbstractVar[int | None]
    max_draws: eqx.AbstractVar[int | None]
    restarts: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        check_count("chains", self.chains)
        check_count("warmup", self.warmup, least=0)
        for name, value in (("draws", self.draws), ("max_draws", self.max_draws)):
            check_count(name, 4 if value is None else value, least=4)
        check_count("restarts", 1 if self.restarts is None else self.restarts)

    @abc.abstractmethod
    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> Any:
        """A chain's first state. It is called outside any trace."""

    @abc.abstractmethod
    def step(
        self, problem: Problem, state: Any, reference: Array, key: PRNGKeyArray
    ) -> tuple[Any, dict[str, Any]]: ...

    def run(self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm) -> Outcome:
        starts, report = once(lambda: self.starts(problem, rng, bar))
        runners = self.runners(problem, starts)
        budget = np.clip(_BUDGET_VALUES // problem.num_values, _LEAST_BUDGET, self.most_draws)
        most = self.draws or self.max_draws or int(budget)

        def lengthen(so_far: tuple[list[_Chain], dict]) -> tuple[list[_Chain], dict]:
            chains, diagnostics = so_far
            wanted = 2 * diagnostics["draws"] if diagnostics else self.draws or _FIRST_DRAWS
            total = self.warmup + min(wanted, most)
            begin_stage(bar, self.name, self.chains * (total - chains[0].steps))
            chains = independently(
                [
                    partial(self._extend, chain, total, runner.advance, bar)
                    for chain, runner in zip(chains, runners, strict=True)
                ],
                rng,
            )
            return chains, _diagnostics(problem, chains)

        def finished(so_far: tuple[list[_Chain], dict]) -> bool:
            chains, diagnostics = so_far
            if not diagnostics:
                return False
            size = sum(leaf.nbytes for leaf in jax.tree.leaves([chain.kept for chain in chains]))
            return (
                has_mixed(diagnostics)
                or diagnostics["draws"] >= most
                or 2 * size > _MOST_KEPT_BYTES
            )

        first = [_Chain(runner.begin(new_key(rng)), 0, []) for runner in runners]
        chains, diagnostics = iterate(lengthen, (first, dict[str, Any]()), finished)
        features, trace, per_draw = _aligned(problem, chains)
        converged = has_converged(diagnostics, self.chains)
        return Outcome(
            features, None, float(trace.mean()), converged, trace, per_draw, diagnostics | report
        )

    def starts(
        self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm
    ) -> tuple[list[Position], dict[str, Any]]:
        return starts_of_chains(problem, self.chains, self.restarts, rng, bar)

    def runners(self, problem: Any, starts: list[Position]) -> list[Runner]:
        """The first start's path is the reference for the labels of all."""
        problems = [problem.centered_on(start.statistics) for start in starts]
        pairs = zip(problems, starts, strict=True)
        points, paths = zip(*(starting_point(own, *start[:2]) for own, start in pairs), strict=True)
        # How long the chains run is no part of the compiled step.
        sampler = replace(self, draws=None, max_draws=None)
        return [
            Runner(partial(sampler.init, own, point), partial(_advance, sampler, own, paths[0]))
            for own, point in zip(problems, points, strict=True)
        ]

    def _extend(
        self, chain: _Chain, total: int, advance: Callable, bar: tqdm, rng: np.random.Generator
    ) -> _Chain:
        def step(chain: _Chain) -> _Chain:
            state, done, kept = chain
            state, records = advance(state, new_key(rng))
            records = to_host(records)
            check_finite(records, "a chain", done)
            count = min(len(records["log_likelihood"]), total - done)
            bar.update(count)
            if done + count > self.warmup:
                window = slice(max(self.warmup - done, 0), count)
                kept = [*kept, jax.tree.map(lambda values: values[window].copy(), records)]
            return _Chain(state, done + count, kept)

        return iterate(step, chain, lambda chain: chain.steps >= total)


def _aligned(
    problem: Problem | Stream, chains: list[_Chain]
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, np.ndarray]]:
    """The features, the log-likelihoods and the other records, as (chains, draws, ...)."""
    joined = [jax.tree.map(lambda *parts: np.concatenate(parts), *chain.kept) for chain in chains]
    features, per_draw = align(problem, jax.tree.map(lambda *own: np.stack(own), *joined))
    return features, per_draw.pop("log_likelihood"), per_draw


def _diagnostics(problem: Problem | Stream, chains: list[_Chain]) -> dict[str, Any]:
    features, trace, per_draw = _aligned(problem, chains)
    return diagnose(watched(problem.program, features, trace, per_draw.get("occupancy")), per_draw)


@heavy_step
def _advance(
    sampler: AbstractSampler, problem: Problem, reference: Array, state: Any, key: PRNGKeyArray
) -> tuple[Any, dict[str, Any]]:
    keys = jax.random.split(key, _STEPS_PER_CALL)
    with RUN_OFTEN(True):
        return jax.lax.scan(
            lambda state, key: sampler.step(problem, state, reference, key), state, keys
        )
