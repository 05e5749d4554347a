"""The drivers `gibbs` and `nuts`, which share one loop."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
from jaxtyping import Array, PRNGKeyArray
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer.util import potential_energy
from tqdm.auto import tqdm

from sonorant.inference.draws import Point, align, check_finite, in_use, observe, starting_point
from sonorant.inference.driver import AbstractDriver, begin_stage, keys_like, new_key
from sonorant.inference.model import reorder_states
from sonorant.inference.optimizers import VI
from sonorant.inference.parts import check_count
from sonorant.inference.problem import Outcome, Problem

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

    def run(self, problem: Problem, rng: np.random.Generator, bar: tqdm) -> Outcome:
        warm = VI(tolerance=1e-4, restarts=self.restarts).solve(problem, rng, bar)[0].position
        point, reference = starting_point(problem, *warm[:2])
        begin_stage(bar, self.name, self.chains * (self.warmup + self.draws))
        chains = [
            self._chain(problem, point, reference, rng, bar, index) for index in range(self.chains)
        ]
        features, per_draw = align(problem, jax.tree.map(lambda *c: np.stack(c), *chains))
        trace = per_draw.pop("log_likelihood")
        diagnostics = _diagnose(trace, per_draw)
        converged = (
            diagnostics["r_hat"] < _MOST_R_HAT
            and diagnostics.get("divergences", 0) <= _MOST_DIVERGENT_SHARE * trace.size
        )
        return Outcome(features, None, float(trace.mean()), converged, trace, per_draw, diagnostics)

    def _chain(
        self,
        problem: Problem,
        point: Point,
        reference: Array,
        rng: np.random.Generator,
        bar: tqdm,
        index: int,
    ) -> dict[str, Any]:
        state, kept = _init(self, problem, point, new_key(rng)), []
        total = self.warmup + self.draws
        for done in range(0, total, _STEPS_PER_CALL):
            state, records = _advance(self, problem, state, reference, new_key(rng))
            records = jax.device_get(records)
            check_finite(records, f"chain {index + 1}", done)
            window = slice(max(self.warmup - done, 0), total - done)
            kept.append(jax.tree.map(lambda values, window=window: values[window].copy(), records))
            bar.update(min(_STEPS_PER_CALL, total - done))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *kept)


@eqx.filter_jit
def _init(sampler: AbstractSampler, problem: Problem, point: Point, key: PRNGKeyArray) -> Any:
    return sampler.init(problem, point, key)


@eqx.filter_jit
def _advance(
    sampler: AbstractSampler, problem: Problem, state: Any, reference: Array, key: PRNGKeyArray
) -> tuple[Any, dict[str, Any]]:
    keys = jax.random.split(key, _STEPS_PER_CALL)
    return jax.lax.scan(
        lambda state, key: sampler.step(problem, state, reference, key), state, keys
    )


def _diagnose(trace: np.ndarray, per_draw: dict[str, np.ndarray]) -> dict[str, Any]:
    """Split R-hat and effective size of the likelihood and of the used states' shares."""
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
    chains: int = 4
    warmup: int = 200
    draws: int = 250
    restarts: int | None = None
    thin: int | None = None

    def __check_init__(self) -> None:
        check_count("thin", 1 if self.thin is None else self.thin)

    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> Point:
        return point

    def step(
        self, problem: Problem, state: Point, reference: Array, key: PRNGKeyArray
    ) -> tuple[Point, dict[str, Any]]:
        thin = self.thin or int(np.clip(_VALUES_PER_DRAW // problem.batch.values.size, 1, 10))
        state, records = jax.lax.scan(
            lambda point, key: self.sweep(problem, point, reference, key),
            state,
            jax.random.split(key, thin),
        )
        return state, jax.tree.map(lambda values: values[-1], records)

    def sweep(
        self, problem: Problem, state: Point, reference: Array, key: PRNGKeyArray
    ) -> tuple[Point, dict[str, Any]]:
        path_key, order_key, block_key = jax.random.split(key, 3)
        assignment, record = observe(problem, state, reference, path_key)
        statistics = problem.assigned_statistics(record["features"], assignment)
        priors = problem.priors()
        order = None if problem.pinned else problem.model.relabel(order_key, priors, statistics)
        if order is not None:
            statistics = reorder_states(problem.model.blocks(problem.encoding), statistics, order)
        keys = keys_like(block_key, priors)
        blocks = {
            name: prior.resample(keys[name], statistics[name], state.blocks[name])
            for name, prior in priors.items()
        }
        return Point(blocks, assignment.memory), record


class NUTS(AbstractSampler):
    """NumPyro's No-U-Turn sampler on the model's program."""

    name: ClassVar[str] = "nuts"
    chains: int = 4
    warmup: int = 300
    draws: int = 250
    restarts: int | None = None
    target_accept_prob: float = 0.85
    max_tree_depth: int = 8

    def _start(
        self, problem: Problem, point: Point, key: PRNGKeyArray
    ) -> tuple[numpyro.infer.NUTS, Any]:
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
