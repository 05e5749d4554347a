"""What the drivers need of a model's likelihood: a latent chain and what it emits."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sonorant.data.batch import Batch, Gaps
from sonorant.kernels.numerics import weighted
from sonorant.kernels.ragged import FrameMask, frame_mask

# What a process with two coupled chains carries from one sweep to the next; otherwise None.
type Memory = Any

_WARMUP_SWEEPS = 8


class Assignment(NamedTuple):
    """Values for the latent variables of a batch.

    `filled` is the batch with its gaps drawn. A continuous state is a `belief` if the next sweep
    starts afresh, and a `memory` if it carries on from it. `visits` is what a chain of segments
    draws besides its states.
    """

    states: Int[Array, "rows frames"]
    components: Int[Array, "rows frames"] | None = None
    filled: Batch | None = None
    belief: Any = None
    memory: Memory = None
    visits: Any = None


class StatePosterior(NamedTuple):
    """The most probable path, and each frame's posterior."""

    states: Int[Array, "rows frames"]
    marginals: Float[Array, "rows frames states"]
    memory: Memory = None


class AbstractLikelihood(eqx.Module):
    """A function of batches, built from the features of a model's parameters.

    The features may be expectations, in which case the potentials sum to less than one. This is
    all that the optimisers need.
    """

    @property
    def num_states(self) -> int | None:
        """Of its discrete chain, if it has one."""
        return None

    @property
    def state_dim(self) -> int:
        """The size of its continuous state."""
        return 0

    @abc.abstractmethod
    def bound(self, batch: Batch, memory: Memory) -> tuple[Float[Array, ""], Memory]:
        """The batch's log normaliser, or a bound on it. Its gradient is the expected statistics."""


class AbstractProcess(AbstractLikelihood):
    """A distribution over batches, which can also be sampled, decoded and predicted."""

    @abc.abstractmethod
    def log_prob(self, batch: Batch) -> Float[Array, " rows"]: ...

    @abc.abstractmethod
    def draw(
        self, key: PRNGKeyArray, batch: Batch, memory: Memory
    ) -> tuple[Assignment, Float[Array, ""]]:
        """One Gibbs sweep over the latent variables, and a log-likelihood to monitor."""

    @abc.abstractmethod
    def score(self, batch: Batch, assignment: Assignment) -> Float[Array, ""]:
        """The log joint density. Its gradient is the assignment's statistics."""

    @abc.abstractmethod
    def log_predictive(self, batch: Batch) -> Float[Array, "rows frames"]:
        """log p(frame | earlier frames of its sequence), and zero on padding."""

    @abc.abstractmethod
    def decode(self, batch: Batch, memory: Memory = None) -> StatePosterior: ...

    @abc.abstractmethod
    def complete(self, key: PRNGKeyArray, batch: Batch) -> Float[Array, "rows frames features"]:
        """The batch's values, with the missing ones drawn given the others."""

    def starting_memory(self, batch: Batch) -> Memory:
        """What sweeps begin from, at parameters that other data gave."""
        return self.decode(batch).memory

    def scores_by_cell(self, batch: Batch, assignment: Assignment) -> dict[str, Array]:
        """For each site of `NormalWeights`, the part of `score` that each of its rows bears on."""
        return {}

    def emit(self, key: PRNGKeyArray, batch: Batch, assignment: Assignment) -> Array:
        """`complete`, given the memory of a Gibbs sweep."""
        return self.complete(key, batch)

    def completions(
        self, key: PRNGKeyArray, batch: Batch, count: int, keep: Callable[[Array], Array]
    ) -> Array:
        """What `keep` takes from each of `count` draws of `complete`."""
        return jax.lax.map(
            lambda key: keep(self.complete(key, batch)), jax.random.split(key, count)
        )

    def expected(self, batch: Batch) -> Float[Array, "rows frames features"] | None:
        """The mean of `complete`, with NaN wherever it has no closed form."""
        return None

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Float[Array, "rows frames features"]:
        """New values in the shape of the batch."""
        return self.complete(key, blank(batch))

    def latent(self, batch: Batch) -> dict[str, Array]:
        """The posterior mean ("latent") and "covariances" of a continuous state."""
        raise ValueError("this model has no continuous state")

    def sample_sites(self, batch: Batch) -> "AbstractProcess":
        """Sample, in a NumPyro program, what `log_prob` cannot sum out, and condition on it."""
        return self


class AbstractCoupledProcess(AbstractProcess):
    """Two sets of latent variables, each tractable given the other, so that draws take sweeps."""

    def first_memory(self, key: PRNGKeyArray, batch: Batch) -> Memory:
        """A start for Gibbs sweeps, near the variational posterior."""
        return self.draw(key, batch, self.decode(batch).memory)[0].memory

    @abc.abstractmethod
    def emit(self, key: PRNGKeyArray, batch: Batch, assignment: Assignment) -> Array:
        """The batch's values, with the missing ones drawn given the latent variables."""

    def sweeps(
        self, key: PRNGKeyArray, batch: Batch, warmup: int, count: int, keep: Callable[..., Array]
    ) -> Array:
        """What `keep(key, assignment)` takes from successive Gibbs sweeps at these parameters."""

        def sweep(memory: Memory, key: PRNGKeyArray) -> tuple[Memory, Array]:
            sweep_key, kept_key = jax.random.split(key)
            drawn, _ = self.draw(sweep_key, batch, memory)
            return drawn.memory, keep(kept_key, drawn)

        keys = jax.random.split(key, 1 + warmup + count)
        return jax.lax.scan(sweep, self.first_memory(keys[0], batch), keys[1:])[1][warmup:]

    def completions(
        self, key: PRNGKeyArray, batch: Batch, count: int, keep: Callable[[Array], Array]
    ) -> Array:
        return self.sweeps(
            key, batch, _WARMUP_SWEEPS, count, lambda key, drawn: keep(self.emit(key, batch, drawn))
        )

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        return self.completions(key, batch, 1, lambda values: values)[0]


def mask_of(batch: Batch) -> FrameMask:
    return frame_mask(batch.starts.shape, batch.lengths, batch.starts)


def with_labels_enforced(
    batch: Batch, scores: Float[Array, "rows frames states"]
) -> Float[Array, "rows frames states"]:
    """The scores, with minus infinity wherever a frame is known to be in another state."""
    if batch.labels is None:
        return scores
    labels = jnp.asarray(batch.labels)[..., None]
    allowed = (labels < 0) | (labels == jnp.arange(scores.shape[-1])[None, None])
    return jnp.where(allowed, scores, -jnp.inf)


def blank(batch: Batch) -> Batch:
    """The batch with every value missing."""
    rows = len(batch.lengths)
    none = Gaps(np.zeros((rows, 0), np.int32), np.zeros((rows, 0, 0), np.int32))
    return batch._replace(values=jnp.full_like(batch.values, jnp.nan), gaps=none)


def one_state(batch: Batch) -> StatePosterior:
    """The posterior of a process that has no discrete states."""
    shape = batch.starts.shape
    return StatePosterior(jnp.zeros(shape, jnp.int32), jnp.ones((*shape, 1)))


def with_statistics(value: Float[Array, ""], *pairs: tuple[Array, Array]) -> Float[Array, ""]:
    """The value, whose gradient in the second of each pair of arrays is made to be the first."""
    for statistics, features in pairs:
        value += weighted(statistics, features - jax.lax.stop_gradient(features)).sum()
    return value
