"""A chain of discrete states, and what they emit."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.emissions import AbstractStateEmission
from sonorant.distributions.families import as_state_emission
from sonorant.distributions.process import AbstractProcess, Assignment, StatePosterior, blank


class HiddenChain(AbstractProcess):
    """A chain of discrete states together with what they emit, for `Sequences` to observe.

    Attributes:
        chain: The result of a transitions part's `sample`, with any explicit durations.
        emission: A NumPyro distribution whose batch shape ends with the states, or the result of an
            emission part's `sample`.

    Example:
        ```py
        def bursts(data):
            chain = DirichletTransitions().sample(2, Durations(max_duration=12))
            with numpyro.plate("state", 2):
                rates = numpyro.sample("rates", dist.Gamma(2, 0.2))
            process = HiddenChain(chain, dist.Poisson(rates))
            numpyro.sample("counts", Sequences(process, data), obs=data.values)
        ```
    """

    chain: AbstractChain
    emission: AbstractStateEmission = eqx.field(converter=as_state_emission)

    @property
    def num_states(self) -> int:
        return self.chain.num_states

    def log_prob(self, batch: Batch) -> Array:
        return self.chain.log_prob(batch, self.emission.scores(batch))

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        return self.chain.total(batch, self.emission.scores(batch)), None

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        path_key, rest_key = jax.random.split(key)
        path, total = self.chain.draw(path_key, batch, self.emission.scores(batch))
        augmented = self.emission.augment(rest_key, batch, path.states)
        return augmented._replace(visits=path.visits), total

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        frames = jnp.where(batch.valid, self.emission.assigned_scores(batch, assignment), 0)
        return frames.sum() + self.chain.score(batch, assignment)

    def log_predictive(self, batch: Batch) -> Array:
        return self.chain.log_predictive(batch, self.emission.scores(batch))

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        return self.chain.decode(batch, self.emission.scores(batch))

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, value_key = jax.random.split(key)
        path, _ = self.chain.draw(path_key, batch, self.emission.scores(batch))
        return self.emission.complete(value_key, batch, path.states)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        (path_key, value_key), empty = jax.random.split(key), blank(batch)
        path, _ = self.chain.draw(path_key, empty, self.emission.scores(empty))
        return self.emission.simulate(value_key, empty, path.states)

    def expected(self, batch: Batch) -> Array | None:
        _, log_transition, hazards, _ = self.chain.moves
        steady = log_transition.ndim == 2 and hazards is None
        transition = jnp.exp(log_transition) if steady else None
        return self.emission.expected(batch, self.decode(batch).marginals, transition)
