"""The drivers `gibbs` and `nuts`, which share one loop."""

import abc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from sonorant.data.progress import begin_stage
from sonorant.data.scratch import Spool
from sonorant.distributions.process import Memory
from sonorant.inference.ascent import Position
from sonorant.inference.draws import Point, align, check_finite, in_use, observe, starting_point
from sonorant.inference.driver import AbstractDriver, keys_like, new_key
from sonorant.inference.journal import iterate
from sonorant.inference.lanes import heavy_step, repeated
from sonorant.inference.model import Statistics, reorder_states
from sonorant.inference.optimizers import VI
from sonorant.inference.parts import check_count
from sonorant.inference.problem import Outcome, Problem
from sonorant.inference.sharding import to_host
from sonorant.inference.stream import Stream

_STEPS_PER_CALL = 25
_VALUES_PER_DRAW = 4000
_MOST_R_HAT = 1.1
_MOST_DIVERGENT_SHARE = 0.01


class AbstractSampler(AbstractDriver):
    """Chains start at the posterior mean of the best of `restarts` runs of `vi`."""

    chains: eqx.AbstractVar[int]
    warmup: eqx.AbstractVar[int]
    draws: eqx.AbstractVar[int]
    restarts: eqx.AbstractVar[int | None]

    def __check_init__(self) -> None:
        check_count("chains", self.chains)
        check_count("warmup", self.warmup, least=0)
        check_count("draws", self.draws, least=4)

    @abc.abstractmethod
    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> Any: ...

    @abc.abstractmethod
    def step(
        self, problem: Problem, state: Any, reference: Array, key: PRNGKeyArray
    ) -> tuple[Any, dict[str, Any]]: ...

    def run(self, problem: Problem | Stream, rng: np.random.Generator, bar: tqdm) -> Outcome:
        warm = VI(tolerance=1e-4, restarts=self.restarts).solve(problem, rng, bar)[0].position
        begin, advance = self.stepper(problem, warm)
        begin_stage(bar, self.name, self.chains * (self.warmup + self.draws))
        chains = repeated(partial(self._chain, begin, advance, bar), self.chains, rng)
        records = jax.tree.map(lambda *chain: np.stack(chain), *chains)
        features, per_draw = align(problem, records)
        trace = per_draw.pop("log_likelihood")
        diagnostics = _diagnose(trace, per_draw)
        converged = (
            diagnostics["r_hat"] < _MOST_R_HAT
            and diagnostics.get("divergences", 0) <= _MOST_DIVERGENT_SHARE * trace.size
        )
        return Outcome(features, None, float(trace.mean()), converged, trace, per_draw, diagnostics)

    def stepper(self, problem: Any, warm: Position) -> tuple[Callable, Callable]:
        """A chain's first state from a key, and from a state and a key the next with its draws."""
        point, reference = starting_point(problem, *warm[:2])
        return partial(_init, self, problem, point), partial(_advance, self, problem, reference)

    def _chain(
        self, begin: Callable, advance: Callable, bar: tqdm, rng: np.random.Generator
    ) -> dict[str, Any]:
        total = self.warmup + self.draws

        def step(so_far: tuple[Any, int, list]) -> tuple[Any, int, list]:
            state, done, kept = so_far
            state, records = advance(state, new_key(rng))
            records = to_host(records)
            check_finite(records, "a chain", done)
            count = min(len(records["log_likelihood"]), total - done)
            bar.update(count)
            if done + count > self.warmup:
                window = slice(max(self.warmup - done, 0), count)
                kept = [*kept, jax.tree.map(lambda values: values[window].copy(), records)]
            return state, done + count, kept

        start: tuple[Any, int, list] = begin(new_key(rng)), 0, []
        kept = iterate(step, start, lambda so_far: so_far[1] >= total)[2]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *kept)


@eqx.filter_jit
def _init(sampler: AbstractSampler, problem: Problem, point: Point, key: PRNGKeyArray) -> Any:
    return sampler.init(problem, point, key)


@heavy_step
def _advance(
    sampler: AbstractSampler, problem: Problem, reference: Array, state: Any, key: PRNGKeyArray
) -> tuple[Any, dict[str, Any]]:
    keys = jax.random.split(key, _STEPS_PER_CALL)
    return jax.lax.scan(
        lambda state, key: sampler.step(problem, state, reference, key), state, keys
    )


def _diagnose(trace: np.ndarray, per_draw: dict[str, np.ndarray]) -> dict[str, Any]:
    """Split R-hat and effective size of the likelihood and of the used states' shares."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    watched = trace[..., None]
    if "occupancy" in per_draw:
        used = in_use(per_draw["occupancy"].mean((0, 1)))
        watched = np.concatenate([watched, per_draw["occupancy"][..., used]], -1)
    watched = watched[..., np.ptp(watched, (0, 1)) > 0]
    diagnostics: dict[str, Any] = {"r_hat": 1.0, "effective_draws": float(trace.size)}
    if watched.size:
        diagnostics["r_hat"] = float(min(split_gelman_rubin(watched).max(), 1e6))
        diagnostics["effective_draws"] = float(abs(effective_sample_size(watched)).min())
    if "diverging" in per_draw:
        diagnostics["divergences"] = int(per_draw["diverging"].sum())
    return diagnostics


class Gibbs(AbstractSampler):
    """Blocked Gibbs: whole paths given the parameters, then the parameters given the paths.

    Each draw takes `thin` sweeps: by default up to ten on small data, where they cost little,
    and otherwise one.
    """

    name: ClassVar[str] = "gibbs"
    streams: ClassVar[bool] = True
    chains: int = 4
    warmup: int = 200
    draws: int = 250
    restarts: int | None = None
    thin: int | None = None

    def __check_init__(self) -> None:
        check_count("thin", 1 if self.thin is None else self.thin)

    def stepper(self, problem: Problem | Stream, warm: Position) -> tuple[Callable, Callable]:
        thin = self.thin or int(np.clip(_VALUES_PER_DRAW // problem.num_values, 1, 10))
        if not isinstance(problem, Stream):
            return AbstractSampler.stepper(replace(self, thin=thin), problem, warm)
        memories, references = Spool(), Spool()
        for part, memory in problem.parts(warm.memory):
            point, reference = to_host(starting_point(part, warm.statistics, memory))
            memories.append(point.memory)
            references.append(reference)
        first = Point(point.blocks, memories)
        return lambda _: first, partial(_stream_sweeps, problem, references, thin)

    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> Point:
        return point

    def step(
        self, problem: Problem, state: Point, reference: Array, key: PRNGKeyArray
    ) -> tuple[Point, dict[str, Any]]:
        state, records = jax.lax.scan(
            lambda point, key: self.sweep(problem, point, reference, key),
            state,
            jax.random.split(key, self.thin or 1),
        )
        return state, jax.tree.map(lambda values: values[-1], records)

    def sweep(
        self, problem: Problem, state: Point, reference: Array, key: PRNGKeyArray
    ) -> tuple[Point, dict[str, Any]]:
        path_key, block_key = jax.random.split(key)
        (statistics, totals), memory = _draw_paths(problem, state, reference, path_key)
        blocks = _draw_blocks(problem, problem.pinned, state.blocks, statistics, block_key)
        return Point(blocks, memory), totals | {"features": state.features(problem)}


def _draw_paths(
    problem: Problem, point: Point, reference: Array, key: PRNGKeyArray
) -> tuple[tuple[Statistics, dict[str, Any]], Memory]:
    """What adds up over parts of the data, and what the next sweep needs."""
    with problem.layout.announced():
        assignment, record = observe(problem, point, reference, key)
        statistics = problem.assigned_statistics(record.pop("features"), assignment)
    return (statistics, record), assignment.memory


def _draw_blocks(
    problem: Problem,
    pinned: bool,
    blocks: dict[str, Array],
    statistics: Statistics,
    key: PRNGKeyArray,
) -> dict[str, Array]:
    (order_key, block_key), priors = jax.random.split(key), problem.priors()
    order = None if pinned else problem.model.relabel(order_key, priors, statistics)
    if order is not None:
        statistics = reorder_states(problem.model.blocks(problem.encoding), statistics, order)
    keys = keys_like(block_key, priors)
    return {
        name: prior.resample(keys[name], statistics[name], blocks[name])
        for name, prior in priors.items()
    }


def _stream_sweeps(
    stream: Stream, references: Spool, thin: int, point: Point, key: PRNGKeyArray
) -> tuple[Point, dict[str, Any]]:
    """One draw, from sweeps over all the parts."""
    outline = stream.outline

    def paths(point: Point, keys: PRNGKeyArray, part: Problem, index: int) -> tuple[Any, Memory]:
        own = Point(point.blocks, point.memory[index])
        return eqx.filter_jit(_draw_paths)(part, own, references[index], keys[index + 1])

    for keys in jax.random.split(key, (thin, len(references) + 1)):
        (statistics, record), memories = stream.added_up(partial(paths, point, keys))
        record["features"] = eqx.filter_jit(Point.features)(Point(point.blocks, None), outline)
        blocks = eqx.filter_jit(_draw_blocks)(
            outline, stream.pinned, point.blocks, statistics, keys[0]
        )
        point = Point(blocks, memories)
    return point, jax.tree.map(lambda value: np.asarray(value)[None], record)


class NUTS(AbstractSampler):
    """NumPyro's No-U-Turn sampler on the model's program."""

    name: ClassVar[str] = "nuts"
    chains: int = 4
    warmup: int = 300
    draws: int = 250
    restarts: int | None = None
    target_accept_prob: float = 0.85
    max_tree_depth: int = 8

    def _start(self, problem: Problem, point: Point, key: PRNGKeyArray) -> tuple[Any, Any]:
        import numpyro.infer
        from numpyro.infer.util import potential_energy

        if not point.sites():
            raise ValueError("every parameter is frozen, so there is nothing to sample")
        kernel = numpyro.infer.NUTS(
            potential_fn=lambda sites: potential_energy(problem.program, (), {}, sites),
            step_size=0.05,
            target_accept_prob=self.target_accept_prob,
            max_tree_depth=self.max_tree_depth,
        )
        return kernel, kernel.init(key, self.warmup, point.sites(), (), {})

    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> tuple[Point, Any]:
        return point, self._start(problem, point, key)[1]

    def step(
        self, problem: Problem, state: tuple[Point, Any], reference: Array, key: PRNGKeyArray
    ) -> tuple[tuple[Point, Any], dict[str, Any]]:
        # A NumPyro kernel must be initialised before use; the unused state is compiled away.
        point, chain = state
        chain = self._start(problem, point, key)[0].sample(chain, (), {})
        point = point.with_sites(chain.z)
        return (point, chain), observe(problem, point, reference, key)[1] | {
            "diverging": chain.diverging,
            "energy": chain.energy,
            "lp": -chain.potential_energy,
            "n_steps": chain.num_steps,
            "acceptance_rate": chain.accept_prob,
            "step_size": jnp.asarray(chain.adapt_state.step_size),
        }
