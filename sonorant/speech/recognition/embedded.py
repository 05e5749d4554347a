"""The supervector HMM on transcribed speech, as a problem for the shared ascent loop.

It differs from `SupervectorHMM` only in its chain, which is each utterance's own graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sonorant.distributions.diagonal_regression import Terms
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.supervector_mixture import (
    Belief,
    PerGaussian,
    SupervectorMixture,
    frame_basis,
    gaussian_counts,
    joint_scores,
    second_moments,
)
from sonorant.inference.model import Features, Statistics
from sonorant.kernels.graph import Graph, graph_posterior, stack_graphs
from sonorant.kernels.numerics import logsumexp
from sonorant.speech.recognition.networks import Network, with_durations

_MOST_BUCKETS = 5
# A bucket costs a compilation, which pays only if it saves this many frames times nodes.
_LEAST_SAVING = 2_000_000
_BLOCK_CELLS = 100_000


class Bucket(NamedTuple):
    """Utterances of like size, in blocks that fit a cache. A row of no frames is padding."""

    values: Float[Array, "blocks rows frames features"]
    lengths: Int[Array, "blocks rows"]
    groups: Int[Array, "blocks rows"]
    states: Int[Array, "blocks rows nodes"]
    graph: Graph


class Memory(NamedTuple):
    belief: Belief
    counts: PerGaussian


def make_buckets(
    frames: Sequence[np.ndarray], networks: Sequence[Network], groups: np.ndarray
) -> list[Bucket]:
    sizes = np.array([(len(f), len(n.states)) for f, n in zip(frames, networks, strict=True)])
    buckets = []
    for members in _partition(sizes):
        length, nodes = sizes[members].max(0)
        rows = int(np.clip(_BLOCK_CELLS // (length * nodes), 1, len(members)))
        filled = np.pad(members, (0, -len(members) % rows), mode="edge")
        values = np.zeros((len(filled), length, frames[0].shape[1]), np.float32)
        states = np.zeros((len(filled), nodes), np.int32)
        for row, index in enumerate(members):
            values[row, : sizes[index, 0]] = frames[index]
            states[row, : sizes[index, 1]] = networks[index].states
        lengths = np.pad(sizes[members, 0], (0, len(filled) - len(members)))
        graph = stack_graphs([networks[index].graph for index in filled])
        flat = values, lengths, groups[filled], states, graph
        buckets.append(
            Bucket(*jax.tree.map(lambda a, n=rows: a.reshape(-1, n, *a.shape[1:]), flat))
        )
    return jax.device_put(buckets)


def _partition(sizes: Int[np.ndarray, "utterances 2"]) -> list[np.ndarray]:
    """Split the utterances, by frames or by nodes, wherever that saves the most padding."""

    def best_split(members: np.ndarray) -> tuple[int, list[np.ndarray]]:
        options = []
        for column in sizes[members].T:
            order = members[np.argsort(column, kind="stable")]
            head, tail = (
                np.maximum.accumulate(sizes[part]).prod(1) * np.arange(1, len(part) + 1)
                for part in (order, order[::-1])
            )
            savings = head[-1] - head - np.r_[tail[-2::-1], 0][-len(head) :]
            options.append((savings.max(), np.split(order, [savings.argmax() + 1])))
        return max(options, key=lambda option: option[0])

    parts = [np.arange(len(sizes))]
    while len(parts) < _MOST_BUCKETS:
        splits = [best_split(part) for part in parts]
        chosen = int(np.argmax([saving for saving, _ in splits]))
        if splits[chosen][0] < _LEAST_SAVING:
            break
        parts[chosen : chosen + 1] = splits[chosen][1]
    return parts


def mixture_of(features: Features) -> SupervectorMixture:
    return SupervectorMixture(features["weights"], Terms.of_shared(features["emission"]))


class EmbeddedProblem(eqx.Module):
    """Its blocks are "durations" (stay, leave), mixture "weights" and "emission"."""

    blocks: dict[str, AbstractPrior]
    buckets: list[Bucket]

    @property
    def num_frames(self) -> int:
        return sum(int(np.asarray(bucket.lengths).sum()) for bucket in self.buckets)

    def priors(self) -> dict[str, AbstractPrior]:
        return self.blocks

    def expected_statistics(
        self, features: Features, memory: Memory
    ) -> tuple[Array, Statistics, Memory]:
        """One sweep: q(paths) given q(w), then q(w) given q(paths)."""
        coefficients = mixture_of(features).coefficients(second_moments(memory.belief))
        coefficients = coefficients.astype(memory.counts.dtype)
        total, counts, durations = self._count(coefficients, features["durations"])

        def bound(features: Features) -> tuple[Array, Belief]:
            return mixture_of(features).infer(counts.astype(total.dtype))

        (value, belief), statistics = jax.value_and_grad(bound, has_aux=True)(features)
        value += total - (counts.astype(total.dtype) * coefficients).sum()
        return value, statistics | {"durations": durations}, Memory(belief, counts)

    def _count(self, coefficients: PerGaussian, log_durations: Array) -> tuple[Array, Array, Array]:
        """The log normaliser, each group's counts, and how often each state stays and leaves."""

        def add(sums: tuple, block: Bucket) -> tuple[tuple, None]:
            places: Any = block.groups[:, None], block.states
            basis = frame_basis(block.values)
            joint = joint_scores(basis, coefficients[places])
            scores = logsumexp(joint, 2) if joint.shape[2] > 1 else joint[:, :, 0]
            graph = jax.vmap(with_durations)(block.graph, log_durations[block.states])
            found = graph_posterior(graph, scores, block.lengths)
            counts = gaussian_counts(basis, joint, found.marginals)
            stays = found.counts.log_stay
            moves = jnp.stack([stays, jnp.maximum(counts[..., 0].sum(-1) - stays, 0)], -1)
            return (
                sums[0] + jnp.where(block.lengths > 0, found.log_likelihood, 0).sum(),
                sums[1].at[places].add(counts),
                sums[2].at[block.states].add(moves),
            ), None

        sums = jnp.zeros(()), jnp.zeros_like(coefficients), jnp.zeros_like(log_durations)
        for bucket in self.buckets:
            sums, _ = jax.lax.scan(add, sums, bucket)
        return sums
