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

# What a process with two coupled chains carries from one sweep to the next; otherwise None.
type Memory = Any

_WARMUP_SWEEPS = 8


class Assignment(NamedTuple):
    """Values for the latent variables of a batch.

    `filled` is the batch with its gaps drawn. A continuous state is a `belief` if the next sweep
    starts afresh, and a `memory` if it carries on from it.
    """

    states: Int[Array, "rows frames"]
    components: Int[Array, "rows frames"] | None = None
    filled: Batch | None = None
    belief: Any = None
    memory: Memory = None


class StatePosterior(NamedTuple):
    """The most probable path, and each frame's posterior."""

    states: Int[Array, "rows frames"]
    marginals: Float[Array, "rows frames states"]
    memory: Memory = None


class AbstractProcess(eqx.Module):
    """A distribution over batches, built from the features of a model's parameters.

    The features may be expectations, in which case the potentials sum to less than one.
    """

    @abc.abstractmethod
    def log_prob(self, batch: Batch) -> Float[Array, " rows"]: ...

    @abc.abstractmethod
    def bound(self, batch: Batch, memory: Memory) -> tuple[Float[Array, ""], Memory]:
        """The batch's log normaliser, or a bound on it. Its gradient is the expected statistics."""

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

    @abc.abstractmethod
    def first_memory(self, key: PRNGKeyArray, batch: Batch) -> Memory:
        """A start for Gibbs sweeps, near the variational posterior."""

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


def blank(batch: Batch) -> Batch:
    """The batch with every value missing."""
    rows = len(batch.lengths)
    none = Gaps(np.zeros((rows, 0), np.int32), np.zeros((rows, 0, 0), np.int32))
    return batch._replace(values=jnp.full_like(batch.values, jnp.nan), gaps=none)
