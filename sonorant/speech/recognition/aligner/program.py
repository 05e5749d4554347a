"""The HMM of transcribed speech, whose chain is each utterance's own graph, and its flat start."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Float
from tqdm.auto import tqdm

from sonorant.data.dataset import Dataset
from sonorant.data.encoding import identity
from sonorant.data.graphs import in_size_classes
from sonorant.distributions import Dirichlet, Probabilities, Sequences
from sonorant.distributions.blocks import UnnamedBlock
from sonorant.distributions.diagonal_regression import DiagonalRegression, Terms
from sonorant.distributions.graphs import GraphLikelihood
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import Regressions
from sonorant.distributions.supervector_mixture import SupervectorMixture
from sonorant.inference.drivers.ascent import Position, climb, mean_field
from sonorant.inference.model import AbstractModel, Statistics
from sonorant.inference.problem import Problem
from sonorant.inference.program.program import Program
from sonorant.inference.resources import Resources
from sonorant.inference.stream import bind
from sonorant.runtime.progress import begin_stage
from sonorant.runtime.resumable import once
from sonorant.speech.recognition.acoustics import Frames
from sonorant.speech.recognition.aligner.phones import (
    FRAME_WEIGHT,
    MEAN_TYING,
    STAY_OR_LEAVE,
    VARIANCE_TYING,
    Moments,
)
from sonorant.speech.recognition.networks import Network
from sonorant.speech.recognition.units import SILENCE_STATES

_QUIET_SHARE = 0.1
_MOST_FRAMES_FOR_A_START = 1_000_000


class TranscribedHMM(AbstractModel):
    """`tied` is the prior of each state's mean and variances."""

    tied: DiagonalRegression

    def program(self, data: ProgramData) -> None:
        cells = self.tied.degrees.shape
        stay_or_leave = Dirichlet(jnp.asarray(np.tile(STAY_OR_LEAVE, (cells[0], 1))))
        durations = numpyro.sample("durations", Probabilities(stay_or_leave, ("state", "outcome")))
        terms = numpyro.sample(
            "emission", Regressions(UnnamedBlock(self.tied, ("state", "component")))
        )
        gaussians = SupervectorMixture(jnp.zeros(cells), FRAME_WEIGHT * jnp.asarray(terms))
        emission = gaussians.given(jnp.ones((1, 1, 1)))[0]
        process = GraphLikelihood(safe_log(durations), emission)
        numpyro.sample("observations", Sequences(process, data), obs=data.values)


def _program(variance: Float[np.ndarray, " features"], states: int) -> Program:
    prior = Terms(
        np.full((1, 1, 1), MEAN_TYING), np.zeros((len(variance), 1)), VARIANCE_TYING * variance
    )
    scatter = np.tile(prior.packed(), (states, 1, 1, 1))
    degrees = np.full((states, 1), VARIANCE_TYING + 2)
    model = TranscribedHMM(DiagonalRegression(jnp.asarray(scatter), jnp.asarray(degrees)))
    return Program.of(model, identity(len(variance)))


def flat_start(frames: Sequence[Frames], states: int) -> Moments:
    """Every state has the moments of the `frames`, but silence has those of the quietest."""
    total = sum(map(len, frames))
    sample = np.concatenate([own[:: 1 + total // _MOST_FRAMES_FOR_A_START] for own in frames])
    quiet = sample[sample[:, 0] <= np.quantile(sample[:, 0], _QUIET_SHARE)]
    count = np.full((states, 1), FRAME_WEIGHT * total / states)
    silent = np.arange(states)[:, None] < SILENCE_STATES
    sums, squares = (
        count * np.where(silent, (quiet**power).mean(0, float), (sample**power).mean(0, float))
        for power in (1, 2)
    )
    return Moments(count, sums, squares, count / FRAME_WEIGHT * STAY_OR_LEAVE / STAY_OR_LEAVE.sum())


class PhoneAscent:
    """Variational Bayes on some utterances, by the shared ascent."""

    def __init__(
        self,
        frames: Sequence[Frames],
        networks: Sequence[Network],
        states: int,
        resources: Resources,
    ) -> None:
        nodes, graphs = [own.states for own in networks], [own.graph for own in networks]
        classes = in_size_classes(nodes, graphs, list(map(len, frames)))
        data = Dataset(tuple(frames), tuple(map(str, range(len(frames)))), graphs=classes)
        template = Problem(
            _program(np.ones(data.num_features), states), sharding=resources.sharding
        )
        self.problem = bind(template, data, np.float32, resources)

    def climb(
        self, moments: Moments, sweeps: int, bar: tqdm, title: str
    ) -> tuple[Moments, list[float]]:
        """The next moments, and the bound per frame. The prior has the variance of `moments`."""
        begin_stage(bar, title, sweeps)
        count, sums, squares, moves = moments
        problem = self.problem.with_program(_program(moments.pooled_variance(), len(count)))
        terms = Terms(count[..., None, None], sums[..., None], squares)
        start = Position({"durations": moves, "emission": terms.packed()[:, None]}, None)

        def stage() -> tuple[Statistics, list[float]]:
            result = climb(problem, mean_field, start, bar, sweeps, 1e-5)
            return jax.device_get(result.position.statistics), result.trace

        found, trace = once(stage)
        design, cross, square = Terms.of_shared(np.asarray(found["emission"])[:, 0])
        moments = Moments(design[..., 0, 0], cross[..., 0], square, np.asarray(found["durations"]))
        return moments, [objective / problem.num_frames for objective in trace]
