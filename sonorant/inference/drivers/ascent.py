"""Coordinate ascent on the statistics: the loop under `em` and `vi`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from tqdm.auto import tqdm

from sonorant.distributions.gradient_sites import JOINT_SITES
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.process import Memory
from sonorant.inference.drivers.leaps import leap
from sonorant.inference.gradients import log_joint_of, newton_step
from sonorant.inference.model import Features, Statistics
from sonorant.inference.problem import NonFiniteError, PrecisionError, Problem
from sonorant.inference.stream import Stream
from sonorant.kernels.rescue import WITHOUT_RESCUE
from sonorant.runtime.compiled import compiled
from sonorant.runtime.lanes import heavy_step
from sonorant.runtime.resumable import iterate

# A block's features given its statistics, and what its prior then adds to the objective.
type Estimator = Callable[[AbstractPrior, Array], tuple[Array, Array]]

_MOST_STEPS_PER_CALL = 50
_FRAMES_PER_CALL = 500_000
_STEPS_BEFORE_LEAPING, _LEAST_STEPS_TO_LEAP = 50, 8
# The rounding error, in nats per frame, past which float32 gives way to float64.
_MOST_ROUNDING = 2e-3


def at_mode(prior: AbstractPrior, statistics: Array) -> tuple[Array, Array]:
    point, log_prior = prior.mode(statistics)
    return prior.features(point), log_prior


def mean_field(prior: AbstractPrior, statistics: Array) -> tuple[Array, Array]:
    features, divergence = prior.mean_field(statistics)
    return features, -divergence


def estimate(
    estimator: Estimator, priors: dict[str, AbstractPrior], statistics: Statistics
) -> tuple[Features, Array]:
    parts = {name: estimator(prior, statistics[name]) for name, prior in priors.items()}
    penalty = sum((part[1] for part in parts.values()), jnp.zeros(()))
    return {name: part[0] for name, part in parts.items()}, penalty


def stepped(
    problem: Problem, estimator: Estimator, statistics: Statistics, weight: ArrayLike = 1.0
) -> Statistics:
    """The statistics of any gradient sites after one step, with the likelihood times `weight`."""
    steps: Statistics = {}
    variational = estimator is mean_field
    for name in problem.gradient_blocks:
        features = estimate(estimator, problem.priors(), statistics | steps)[0]
        if name == JOINT_SITES:
            log_likelihood = problem.joint_likelihood(features)
        else:
            marginals = problem.program.averaged(
                lambda process: process.decode(problem.batch).marginals, features, problem.batch
            )
            log_likelihood = problem.state_likelihood(features, marginals)
        log_joint = log_joint_of(problem.gradient_sites(name), log_likelihood, variational, weight)
        steps[name] = newton_step(log_joint, statistics[name], variational)
    return steps


class Position(NamedTuple):
    """`objective` is that of the last sweep, which gave `statistics` and rose by `gain`."""

    statistics: Statistics
    memory: Memory
    objective: Float[np.ndarray, ""] = np.array(-np.inf)
    gain: Float[np.ndarray, ""] = np.array(np.inf)


def _advance(
    problem: Problem, estimator: Estimator, position: Position, limits: np.ndarray
) -> tuple[Position, Array, Array, Features]:
    """`_sweeps`, which compiles the kernels' rescue only once it is needed."""
    arguments = problem.without_start, estimator, position, limits
    result = _sweeps(*arguments, True)
    needs_rescue = np.isnan(np.asarray(result[0].objective))
    return _sweeps(*arguments, False) if needs_rescue else result


@heavy_step
def _sweeps(
    problem: Problem,
    estimator: Estimator,
    position: Position,
    limits: np.ndarray,
    without_rescue: bool,
) -> tuple[Position, Array, Array, Features]:
    """Sweep until a limit is met. Returns the objectives, their number, and the last features."""
    steps, least_gain, target, horizon = limits
    priors = problem.priors()

    def unfinished(state: tuple) -> Array:
        position, _, count, _ = state
        moving = jnp.isfinite(position.objective) & (abs(position.gain) >= least_gain)
        hopeful = position.objective + position.gain * (horizon - count) >= target
        return (count == 0) | ((count < steps) & moving & (hopeful | jnp.isneginf(target)))

    def sweep(state: tuple) -> tuple:
        position, trace, count, _ = state
        step = stepped(problem, estimator, position.statistics)
        features, penalty = estimate(estimator, priors, position.statistics | step)
        position = _swept(problem, position, features, penalty)
        position = position._replace(statistics=position.statistics | step)
        return position, trace.at[count].set(position.objective), count + 1, features

    # The loop needs features of the right shapes, and conjugate statistics have those.
    features = dict(position.statistics)
    for name in problem.gradient_blocks:
        features[name] = estimator(priors[name], features[name])[0]
    start = position, jnp.zeros(_MOST_STEPS_PER_CALL), jnp.int32(0), features
    with WITHOUT_RESCUE(without_rescue):
        return jax.lax.while_loop(unfinished, sweep, start)


def _swept(
    problem: Problem | Stream, position: Position, features: Features, penalty: Any
) -> Position:
    value, statistics, memory = problem.expected_statistics(features, position.memory)
    return Position(statistics, memory, value + penalty, value + penalty - position.objective)


@compiled
def estimate_for(
    problem: Problem, estimator: Estimator, statistics: Statistics
) -> tuple[Features, Array]:
    return estimate(estimator, problem.priors(), statistics)


def _advance_stream(
    stream: Any, estimator: Estimator, position: Position, limits: np.ndarray
) -> tuple[Position, Any, Any, Features]:
    """One sweep, whose parts are too many to lie inside a compiled loop."""
    features, penalty = jax.device_get(
        estimate_for(stream.without_frames, estimator, position.statistics)
    )
    position = _swept(stream, position, features, penalty)
    return position, [position.objective], 1, features


class Climb(NamedTuple):
    position: Position
    trace: list[float]
    converged: bool
    features: Features


def climb(
    problem: Problem | Stream,
    estimator: Estimator,
    position: Position,
    bar: tqdm,
    iterations: int,
    tolerance: float,
    target: float = -np.inf,
) -> Climb:
    """Sweep until the gain per frame falls under `tolerance`, or `target` is out of reach."""
    least_gain = tolerance * problem.num_frames
    per_call = int(np.clip(_FRAMES_PER_CALL // problem.num_frames, 1, _MOST_STEPS_PER_CALL))
    advance: Callable = _advance_stream if isinstance(problem, Stream) else _advance
    structure = problem.program.structure
    leaps = structure.state_dim and per_call >= _LEAST_STEPS_TO_LEAP and advance is _advance

    def stretch(so_far: Climb) -> Climb:
        left = iterations - len(so_far.trace)
        limits = np.array([min(per_call, left), least_gain, target, left])
        position, objectives, count, features = advance(problem, estimator, so_far.position, limits)
        trace = so_far.trace + np.asarray(objectives)[: int(count)].tolist()
        bar.set_postfix(objective=f"{trace[-1]:.1f}", refresh=False)
        bar.update(int(count))
        return Climb(position, trace, abs(float(position.gain)) < least_gain, features)

    def step(so_far: Climb) -> Climb:
        result = stretch(so_far)
        if not np.isfinite(last := result.trace[-1]):
            message = f"the objective became {last} at iteration {len(result.trace)}"
            raise NonFiniteError(message, result.features)
        if not leaps or len(so_far.trace) < _STEPS_BEFORE_LEAPING or finished(result):
            return result
        if min(so_far.position.gain, result.position.gain) <= 0:
            return result
        start = Position(*leap(structure, so_far.position, result.position))
        ahead = stretch(result._replace(position=start))
        if not ahead.trace[-1] > last:
            return result
        # The first sweeps after a leap only make up for its error.
        since = np.maximum(ahead.trace[len(result.trace) :], last).tolist()
        return ahead._replace(trace=result.trace + since)

    def finished(so_far: Climb) -> bool:
        if not so_far.trace:
            return False
        left = iterations - len(so_far.trace)
        reach = so_far.trace[-1] + max(float(so_far.position.gain), 0) * max(left, 1)
        return so_far.converged or reach < target or left <= 0

    return iterate(step, Climb(position, [], False, {}), finished)


def rounding_error(problem: Problem | Stream, result: Climb) -> float:
    """The objective is a sum of features times statistics, whose size before cancelling sets it."""
    features, statistics = jax.device_get((result.features, result.position.statistics))
    for name in problem.without_frames.gradient_blocks:
        del features[name]
    size = sum(
        abs(np.nan_to_num(features[name], neginf=0) * statistics[name]).sum() for name in features
    )
    return float(size) * float(jnp.finfo(problem.dtype).eps)


def check_rounding(problem: Problem | Stream, result: Climb) -> None:
    if (
        problem.dtype == np.float32
        and rounding_error(problem, result) > _MOST_ROUNDING * problem.num_frames
    ):
        raise PrecisionError("the states are too narrow for float32")
