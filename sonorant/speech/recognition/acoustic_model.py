"""The supervector HMM on transcribed speech, and its statistics from one stage to the next.

It differs from `SupervectorHMM` in its chain, which is each utterance's own graph, and in its
priors, which tie each Gaussian to its phone.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Float, Int

from sonorant.distributions import Dirichlet, Probabilities, Sequences
from sonorant.distributions.blocks import UnnamedBlock
from sonorant.distributions.diagonal_regression import DiagonalRegression, Terms
from sonorant.distributions.graphs import GraphLikelihood, GroupedGraphs
from sonorant.distributions.group_effects import Belief, second_moments
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import Regressions
from sonorant.distributions.supervector_mixture import SupervectorMixture
from sonorant.inference.model import AbstractModel, Statistics
from sonorant.inference.problem import Problem
from sonorant.runtime.compiled import compiled
from sonorant.speech.recognition.acoustics import Acoustics
from sonorant.speech.recognition.units import SILENCE_STATES

# In standard deviations: how far each half of a split Gaussian moves.
_SPLIT_STEP = 0.2
_QUIET_SHARE = 0.1


class TranscribedHMM(AbstractModel):
    """`tied` is the prior of each state's Gaussians: means, loadings and variances."""

    tied: DiagonalRegression

    def program(self, data: ProgramData) -> None:
        cells = self.tied.degrees.shape
        stay_or_leave = Dirichlet(jnp.tile(jnp.array([[3.0, 1.0]]), (cells[0], 1)))
        durations = numpyro.sample("durations", Probabilities(stay_or_leave, ("state", "outcome")))
        mixing = Probabilities(Dirichlet(jnp.ones(cells)), ("state", "component"))
        weights = numpyro.sample("weights", mixing)
        terms = numpyro.sample("emission", Regressions(UnnamedBlock(self.tied, mixing.axes)))
        mixture = SupervectorMixture(safe_log(weights), jnp.asarray(terms))
        process = GroupedGraphs(GraphLikelihood(safe_log(durations)), mixture)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)


@compiled
def tied_prior(
    statistics: Statistics, parents: Int[np.ndarray, " states"], strengths: Float[np.ndarray, " 2"]
) -> DiagonalRegression:
    """Each Gaussian's prior is centred on its phone's state, pooled over contexts and components.

    So a rare context stays near its phone, and no variance can collapse.
    """
    pooled = jax.ops.segment_sum(statistics["emission"].sum(1), parents, len(parents))[parents]
    rank = pooled.shape[-1] - 2
    size = pooled.shape[-2] - rank - 1
    precision = jnp.concatenate([strengths[:1], jnp.full(rank, strengths[1])])

    def prior(weights: jax.Array, variances: jax.Array, precision: jax.Array) -> DiagonalRegression:
        cross = weights * jnp.broadcast_to(precision, weights.shape)
        design = jnp.broadcast_to(jnp.diag(precision), (len(parents), 1, rank + 1, rank + 1))
        square = (cross * weights).sum(-1) + precision[0] * variances
        scatter = Terms(design, cross, square).packed()
        return DiagonalRegression(scatter, jnp.full(len(parents), precision[0] + 2))

    vague = prior(jnp.zeros((len(parents), size, rank + 1)), jnp.ones(()), precision.at[0].set(1))
    tied = prior(*vague.update(pooled).moments(), precision)
    components = statistics["weights"].shape[1]
    return jax.tree.map(lambda part: part[:, None].repeat(components, 1), tied)


def flat_start(frames: np.ndarray, total: int, num_states: int) -> Statistics:
    """Every state has the moments of the `frames`, but silence has those of the quietest."""

    def moments(values: np.ndarray) -> np.ndarray:
        mean, square = values.mean(0, float), np.square(values).mean(0, float)
        return Terms(np.ones((1, 1, 1)), mean[:, None], square).packed()

    quiet = frames[frames[:, 0] <= np.quantile(frames[:, 0], _QUIET_SHARE)]
    emission = np.tile(moments(frames), (num_states, 1, 1, 1))
    emission[:SILENCE_STATES] = moments(quiet)
    count = total / num_states
    return {
        "durations": count * np.tile([0.75, 0.25], (num_states, 1)),
        "weights": np.full((num_states, 1), count),
        "emission": count * emission,
    }


def split_gaussians(statistics: Statistics, size: int, rng: np.random.Generator) -> Statistics:
    """Halve each state's heaviest Gaussians until it has `size`, and nudge the halves apart."""
    order = np.argsort(-statistics["weights"], 1)
    ranked = np.take_along_axis(statistics["emission"], order[..., None, None], 1)
    heavy, rest = np.split(ranked, [size - order.shape[1]], 1)
    design, cross, square = Terms.of_shared(heavy / 2)
    count, sums = np.maximum(design[..., 0, 0], 1e-30), cross[..., 0]
    spread = np.sqrt(np.maximum(square / count - (sums / count) ** 2, 0))
    step = _SPLIT_STEP * spread * rng.choice([-1, 1], spread.shape)
    halves = [
        Terms(design, (sums + count * s)[..., None], square + s * (2 * sums + count * s)).packed()
        for s in (-step, step)
    ]
    emission = np.concatenate([*halves, rest], 1)
    return statistics | {"weights": emission[..., 0, 0], "emission": emission}


@compiled
def group_counts(problem: Problem, statistics: Statistics) -> jax.Array:
    """Each row's counts by Gaussian, under a model that has no vectors yet."""
    features = {name: own.mean_field(statistics[name])[0] for name, own in problem.priors().items()}
    process: Any = problem.process(features)
    moments = jnp.ones((len(problem.batch.lengths), 1, 1))
    return process.at_moments(moments).counts(problem.batch)[1]


@compiled
def statistics_given(counts: np.ndarray, belief: Belief) -> Statistics:
    """Those of the mixtures, for groups with these counts and vectors."""
    moments, size = second_moments(belief), counts.shape[-1] // 2
    cells, inputs = counts.shape[1:3], moments.shape[-1]
    nothing = SupervectorMixture(jnp.zeros(cells), jnp.zeros((*cells, inputs + size, inputs + 1)))
    found = jax.grad(lambda mixture: (counts * mixture.given(moments)).sum())(nothing)
    return {"weights": found.log_weights, "emission": found.terms}


def mean_acoustics(problem: Problem, statistics: Statistics) -> Acoustics:
    return Acoustics(*(np.asarray(own, np.float32) for own in _means(problem, statistics)))


@compiled
def _means(problem: Problem, statistics: Statistics) -> tuple[jax.Array, ...]:
    priors: dict[str, Any] = problem.priors()
    durations, weights, emission = (
        priors[name].update(statistics[name]) for name in ("durations", "weights", "emission")
    )
    regression, variances = emission.moments()
    logs = (posterior.features(posterior.mean()) for posterior in (durations, weights))
    return *logs, regression[..., 0], regression[..., 1:], variances
