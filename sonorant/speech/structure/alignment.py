"""Cutting an utterance into events, by fitting a left-to-right HMM to it alone.

Every path from the first state to the last stays and advances equally often, so the transition
probabilities have no effect and are left out.
"""

from collections.abc import Sequence
from itertools import batched

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tqdm.auto import tqdm

from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.regression import Regression
from sonorant.inference.drivers.ascent import Position, at_mode, climb
from sonorant.inference.model import Features, Statistics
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


class EventProblem(eqx.Module):
    """Each row is an utterance with Gaussians of its own. The memory is the frames' shares."""

    prior: Regression
    vectors: Float[Array, "rows frames size"]
    lengths: Int[Array, " rows"]

    @property
    def num_frames(self) -> int:
        return int(np.asarray(self.lengths).sum())

    def priors(self) -> dict[str, AbstractPrior]:
        return {"events": self.prior}

    def expected_statistics(
        self, features: Features, memory: Array
    ) -> tuple[Array, Statistics, Array]:
        events, products = features["events"], jnp.asarray(_products(self.vectors))
        scores = matmul(products, events.reshape(*events.shape[:2], -1).mT)
        found = graph_posterior(_chain(events.shape[1]), scores, self.lengths)
        statistics = matmul(found.marginals.mT, products).reshape(events.shape)
        total = jnp.where(self.lengths > 0, found.log_likelihood, 0).sum()
        return total, {"events": statistics}, found.marginals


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
) -> tuple[EventProblem, Position]:
    """Whitening gives every utterance the same prior. The first guess is equal segments."""
    size = sequences[0].shape[1]
    vectors, shares = np.zeros((rows, frames, size + 1)), np.zeros((rows, frames, count))
    lengths = np.zeros(rows, np.int32)
    for row, values in enumerate(sequences):
        root, length = np.linalg.cholesky(covariance_of(values, "the frames")), len(values)
        white = np.linalg.solve(root, (values - values.mean(0)).T).T
        vectors[row, :length], lengths[row] = np.column_stack([np.ones(length), white]), length
        shares[row, np.arange(length), np.arange(length) * count // length] = 1
    strength = prior_frames(size)
    scatter = np.diag(np.r_[_MEAN_STRENGTH, np.full(size, strength * PRIOR_SHARE)])
    # With these degrees of freedom, the mode divides by `strength` more than the count.
    degrees = np.full((rows, count), float(strength + size))
    prior = Regression(
        jax.device_put(np.tile(scatter, (rows, count, 1, 1))), jax.device_put(degrees), size
    )
    problem = EventProblem(prior, *jax.device_put((vectors, lengths)))
    statistics = (shares.mT @ _products(vectors)).reshape(prior.scatter.shape)
    return problem, Position({"events": statistics}, shares)
