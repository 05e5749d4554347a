"""Sequences whose states follow graphs of their own, as transcribed speech does.

Only the states in a sequence's graph are scored, so the cost does not grow with the vocabulary.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.batch import Batch, GraphSlots
from sonorant.distributions.process import AbstractLikelihood, with_statistics
from sonorant.distributions.supervector_mixture import (
    frame_basis,
    gaussian_counts,
    joint_scores,
)
from sonorant.kernels.graph import graph_posterior, with_durations
from sonorant.kernels.numerics import logsumexp

type Coefficients = Float[Array, "states components terms"]

# Frames times nodes in a block of sequences, which then fits a processor's cache.
_BLOCK_CELLS = 100_000


class GraphLikelihood(AbstractLikelihood):
    """`log_durations` are for staying in each state and leaving it.

    `emission` has the coefficients of each Gaussian.
    """

    log_durations: Float[Array, "states 2"]
    emission: Coefficients

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        total, counts, moves = jax.lax.stop_gradient(self).counts(batch)
        return with_statistics(total, (counts, self.emission), (moves, self.log_durations)), None

    def counts(self, batch: Batch) -> tuple[Array, Coefficients, Float[Array, "states 2"]]:
        """The log normaliser, each Gaussian's counts, and how often each state stays and leaves."""
        assert batch.graphs
        coefficients = self.emission.astype(batch.values.dtype)
        sums = jnp.zeros(()), jnp.zeros_like(coefficients), jnp.zeros_like(self.log_durations)
        for slots in batch.graphs:
            sums = self._add(sums, jnp.asarray(batch.values), coefficients, slots)
        return sums

    def _add(self, sums: Any, values: Array, coefficients: Coefficients, slots: GraphSlots) -> Any:
        """The sums with those of one size class, whose used slots are taken a block at a time."""
        cells = slots.places.shape[-1] * slots.states.shape[-1]
        size = int(np.clip(_BLOCK_CELLS // cells, 1, slots.lengths.size))
        used = jnp.ravel(slots.lengths) > 0
        order = jnp.pad(jnp.argsort(~used), (0, size))

        def add(block: Array, sums: Any) -> Any:
            chosen = block * size + jnp.arange(size)
            rows, columns = jnp.divmod(order[chosen], slots.lengths.shape[1])
            places, lengths, states, graph = jax.tree.map(lambda own: own[rows, columns], slots)
            lengths = jnp.where(chosen < used.sum(), lengths, 0)
            basis = frame_basis(values[rows[:, None], places])
            joint = joint_scores(basis, coefficients[states])
            scores = logsumexp(joint, 2) if joint.shape[2] > 1 else joint[:, :, 0]
            graph = jax.vmap(with_durations)(graph, self.log_durations[states])
            found = graph_posterior(graph, scores, lengths)
            counts = gaussian_counts(basis, joint, found.marginals)
            stays = found.counts.log_stay
            moves = jnp.stack([stays, jnp.maximum(counts[..., 0].sum(-1) - stays, 0)], -1)
            return (
                sums[0] + jnp.where(lengths > 0, found.log_likelihood, 0).sum(),
                sums[1].at[states].add(counts),
                sums[2].at[states].add(moves),
            )

        return jax.lax.fori_loop(0, -(-used.sum() // size), add, sums)
