"""Cutting an utterance into events, by fitting a left-to-right HMM to it alone.

Every path from the first state to the last stays and advances equally often, so the transition
probabilities have no effect and are left out.
"""

from collections.abc import Sequence
from itertools import batched

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Float
from tqdm.auto import tqdm

from sonorant.data.batch import Batch
from sonorant.data.encoding import identity
from sonorant.distributions.blocks import UnnamedBlock
from sonorant.distributions.process import AbstractLikelihood, with_statistics
from sonorant.distributions.quadratic import with_ones
from sonorant.distributions.regression import Regression
from sonorant.distributions.sequences import ProgramData, Sequences
from sonorant.distributions.sites import Regressions
from sonorant.inference.drivers.ascent import Position, at_mode, climb
from sonorant.inference.model import AbstractModel
from sonorant.inference.problem import Problem
from sonorant.inference.program.program import Program
from sonorant.kernels import Arcs, Graph, graph_posterior
from sonorant.kernels.numerics import matmul
from sonorant.runtime.progress import progress_bar
from sonorant.speech.structure.events import PRIOR_SHARE, covariance_of, prior_frames

_LEAST_FRAMES, _BATCH_FRAMES = 128, 2048
# The mean's prior is centred on that of the utterance, and is there only to be proper.
_MEAN_STRENGTH = 1e-9


def _chain(count: int) -> Graph:
    def arc(source: int, target: int) -> Arcs:
        return Arcs(np.array([source]), np.array([target]), np.zeros(1))

    ends, free = np.array([0, -np.inf]), np.zeros(count)
    return Graph(ends, ends[::-1], free, free, arc(0, 0), arc(count - 1, 1))


def _products(vectors: Array | np.ndarray) -> Array | np.ndarray:
    return (vectors[..., None] * vectors[..., None, :]).reshape(*vectors.shape[:-1], -1)


class EventLikelihood(AbstractLikelihood):
    """Each row is an utterance with Gaussians of its own. The memory is the frames' shares."""

    events: Float[Array, "rows events size size"]

    def bound(self, batch: Batch, memory: Array) -> tuple[Array, Array]:
        products = jnp.asarray(_products(with_ones(jnp.asarray(batch.values))))
        scores = matmul(products, self.events.reshape(*self.events.shape[:2], -1).mT)
        found = graph_posterior(
            _chain(scores.shape[-1]), jax.lax.stop_gradient(scores), batch.lengths
        )
        total = jnp.where(batch.lengths > 0, found.log_likelihood, 0).sum()
        return with_statistics(total, (found.marginals, scores)), found.marginals


class EventModel(AbstractModel):
    """`count` events in each of some `rows`. Whitening gives every utterance the same prior."""

    rows: int
    count: int

    def program(self, data: ProgramData) -> None:
        size, shape = data.num_features, (self.rows, self.count)
        strength = prior_frames(size)
        scatter = np.diag(np.r_[_MEAN_STRENGTH, np.full(size, strength * PRIOR_SHARE)])
        # With these degrees of freedom, the mode divides by `strength` more than the count.
        degrees = jnp.full(shape, float(strength + size))
        prior = Regression(jnp.broadcast_to(scatter, (*shape, *scatter.shape)), degrees, size)
        events = numpyro.sample("events", Regressions(UnnamedBlock(prior)))
        process = EventLikelihood(jnp.asarray(events))
        numpyro.sample("observations", Sequences(process, data), obs=data.values)


def event_shares(
    sequences: Sequence[Float[np.ndarray, "_frames features"]],
    count: int,
    iterations: int,
    progress: bool | None = False,
) -> list[Float[np.ndarray, "_frames events"]]:
    """Each frame's probability of lying in each event. Sequences have at least `count` frames.

    The number of iterations is fixed, so no sequence's result depends on the others.
    """
    sizes = [max(_LEAST_FRAMES, 1 << (len(s) - 1).bit_length()) for s in sequences]
    shares: dict[int, np.ndarray] = {}
    with jax.enable_x64(True), progress_bar(progress, desc="events", total=len(sizes)) as bar:
        for size in sorted(set(sizes)):
            members = (index for index, own in enumerate(sizes) if own == size)
            rows = max(1, _BATCH_FRAMES // size)
            for group in batched(members, rows):
                problem, start = _problem([sequences[index] for index in group], rows, size, count)
                result = climb(problem, at_mode, start, tqdm(disable=True), iterations, 0)
                for index, own in zip(group, np.asarray(result.position.memory), strict=False):
                    shares[index] = own[: len(sequences[index])]
                bar.update(len(group))
    return [shares[index] for index in range(len(sequences))]


def _problem(
    sequences: Sequence[np.ndarray], rows: int, frames: int, count: int
) -> tuple[Problem, Position]:
    """The whitened frames, and equal segments as the first guess."""
    size = sequences[0].shape[1]
    vectors, shares = np.zeros((rows, frames, size + 1)), np.zeros((rows, frames, count))
    lengths = np.zeros(rows, np.int32)
    for row, values in enumerate(sequences):
        root, length = np.linalg.cholesky(covariance_of(values, "the frames")), len(values)
        white = np.linalg.solve(root, (values - values.mean(0)).T).T
        vectors[row, :length], lengths[row] = np.column_stack([np.ones(length), white]), length
        shares[row, np.arange(length), np.arange(length) * count // length] = 1
    batch = Batch(vectors[..., 1:], lengths, np.zeros((rows, frames), bool))
    problem = Problem(Program.of(EventModel(rows, count), identity(size)), jax.device_put(batch))
    statistics = (shares.mT @ _products(vectors)).reshape(rows, count, size + 1, size + 1)
    return problem, Position({"events": statistics}, shares)
