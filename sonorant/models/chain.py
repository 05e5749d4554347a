"""What every model with a discrete Markov chain shares."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.process import Memory
from sonorant.inference.drivers import moves
from sonorant.inference.drivers.ordering import swap_neighbours
from sonorant.inference.guesses import guess_states
from sonorant.inference.model import AbstractBlock, AbstractModel, Features, Move, Statistics
from sonorant.kernels import hmm_viterbi
from sonorant.models.parts.blocks import ProbabilityBlock
from sonorant.models.parts.transitions import AbstractTransitions, ExplicitDurations

MAX_STATES = 4096


class AbstractChainModel(AbstractModel):
    """A model whose blocks include "initial" and "transition"."""

    takes_durations: ClassVar[bool] = False
    if TYPE_CHECKING:
        # Declared as fields, these would come first in every subclass's constructor.
        @property
        def num_states(self) -> int: ...
        @property
        def transitions(self) -> AbstractTransitions: ...

    def __check_init__(self) -> None:
        if isinstance(self.transitions, ExplicitDurations) and not self.takes_durations:
            raise ValueError(f"{type(self).__name__} has no explicit durations; GaussianHMM has")

    @abc.abstractmethod
    def landmarks(self, rng: np.random.Generator, batch: Batch, memory: Memory) -> np.ndarray:
        """A vector for each frame, such that frames of one state tend to lie together."""

    def chain_blocks(self) -> dict[str, AbstractBlock]:
        initial, rows = self.transitions.priors(self.num_states)
        return {
            "initial": ProbabilityBlock(initial, ("state",), "initial"),
            "transition": ProbabilityBlock(rows, ("state", "next_state"), "transition"),
        }

    def chain(self, features: Features) -> MarkovChain:
        return MarkovChain(features["initial"], features["transition"])

    def guess_states(
        self, rng: np.random.Generator, batch: Batch, memory: Memory = None
    ) -> np.ndarray:
        topology = getattr(self.transitions, "topology", None)
        one_way = topology == "left-to-right" or (
            topology is not None and not np.tril(topology, -1).any()
        )
        return guess_states(
            rng, batch, self.landmarks(rng, batch, memory), self.num_states, one_way
        )

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(m for m in super().methods if m != "em" or self.transitions.has_mode)

    @property
    def truncated(self) -> bool:
        return self.transitions.nonparametric

    @property
    def may_spike(self) -> bool:
        return self.num_states > 1 and not self.discrete

    def moves(self) -> Sequence[Move]:
        if not self.truncated:
            return ()
        return moves.reorder, moves.merge, moves.delete, moves.split, moves.split_by_context

    def loosen(self, statistics: Statistics) -> Statistics:
        """Blend the counts with those of states that follow each other at random."""
        shares = self.occupancy(statistics) / self.occupancy(statistics).sum()
        return statistics | {
            name: 0.8 * statistics[name] + 0.2 * statistics[name].sum(-1, keepdims=True) * shares
            for name in ("initial", "transition")
        }

    def relabel(
        self, key: PRNGKeyArray, priors: dict[str, AbstractPrior], statistics: Statistics
    ) -> Array | None:
        if not self.transitions.ordered:
            return None
        return swap_neighbours(
            priors, statistics, jnp.log(jax.random.uniform(key, (self.num_states - 1,)))
        )

    def likeliest_states(self, features: Features, marginals: Array, batch: Batch) -> Array:
        allowed = jax.tree.map(
            lambda log: jnp.where(jnp.isneginf(log), log, 0), self.chain(features)
        )
        return hmm_viterbi(**allowed.potentials(batch, jnp.log(marginals)))

    def occupancy(self, statistics: Statistics) -> np.ndarray:
        return statistics["initial"] + statistics["transition"].sum(0)
