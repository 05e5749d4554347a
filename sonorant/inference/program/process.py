"""A program's likelihood as the drivers need it. Every method runs the program on its batch."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant import kernels
from sonorant.data.batch import Batch
from sonorant.distributions import LinearStateSpace
from sonorant.distributions.emissions import pick
from sonorant.distributions.process import AbstractProcess, Assignment, StatePosterior
from sonorant.inference.program.inspection import Structure
from sonorant.inference.program.running import ProgramData, ProgramError, run
from sonorant.inference.program.sites import split
from sonorant.kernels.hmm.inference import evidence_and_sample
from sonorant.kernels.ragged import frame_mask, preceding


class AbstractProgramProcess(AbstractProcess):
    """`conjugate` has those sites' values, and `others` the rest end to end.

    Under mean field the first are exp E[log θ], and the second has a row for each quadrature point.
    """

    structure: Structure = eqx.field(static=True)
    conjugate: dict[str, Array]
    others: Float[Array, "*points values"]

    def _chain(self, batch: Batch, others: Array | None = None) -> Any:
        structure = self.structure
        values = split(structure.gradient_sites, self.others if others is None else others)
        data = ProgramData.of(batch, structure.num_groups)
        return run(structure.function, data, self.conjugate | values).chain

    def _observed(self, batch: Batch) -> Batch:
        """The batch of the columns that the chain observes."""
        values = jnp.asarray(batch.values)[..., np.array(self.structure.columns)]
        return batch._replace(values=values)

    def _with_observed(self, batch: Batch, values: Array) -> Array:
        """The batch's values, with the observed columns replaced by generated ones."""
        if self.structure.reads_values:
            raise ProgramError(
                "the program's chain depends on data.values, which are unknown where they would be "
                "predicted; give covariates as inputs, or use the emission 'ar'"
            )
        values = values.reshape(*batch.starts.shape, -1).astype(batch.values.dtype)
        return jnp.asarray(batch.values).at[..., np.array(self.structure.columns)].set(values)

    def _filled(self, batch: Batch, estimates: Array) -> Array:
        whole = self._with_observed(batch, estimates)
        return jnp.where(jnp.isnan(batch.values), whole, batch.values)

    @abc.abstractmethod
    def _log_likelihood(self, batch: Batch, others: Array) -> Float[Array, ""]: ...

    def log_prob(self, batch: Batch) -> Array:
        return self.log_predictive(batch).sum(1)

    def bound(self, batch: Batch, memory: None) -> tuple[Array, None]:
        if self.others.ndim == 1:
            return self._log_likelihood(batch, self.others), None
        # Each point's pass is run again for its gradient, so that only one is ever held.
        each: Callable = jax.checkpoint(lambda others: self._log_likelihood(batch, others))
        return jax.lax.map(each, self.others).mean(), None


class MarkovProcess(AbstractProgramProcess):
    """`tilt` is zero. It is added to the states' scores, so its statistics count their frames."""

    tilt: Float[Array, " states"]

    def _potentials(self, batch: Batch, others: Array | None = None) -> dict[str, Any]:
        chain = self._chain(batch, others)
        scores = chain.scores(self._observed(batch)) + self.tilt[None, None]
        return chain.chain.potentials(batch, scores)

    def _log_likelihood(self, batch: Batch, others: Array) -> Array:
        return kernels.hmm_log_likelihood(**self._potentials(batch, others), pooled=True)

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        total, states = evidence_and_sample(key, **self._potentials(batch))
        return Assignment(jnp.maximum(states, 0)), total

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        """A guess may make forbidden moves, which count nothing."""
        potentials, states = self._potentials(batch), jnp.asarray(assignment.states)
        mask, (rows, frames) = frame_mask(states.shape, batch.lengths), np.indices(states.shape)
        initial = jnp.atleast_2d(potentials["log_initial"])
        steps = potentials["log_transition"]
        steps = jnp.expand_dims(steps, range(4 - steps.ndim))
        # Matrix t leads into frame t, and the first may have been left out.
        into = (frames - (steps.shape[1] == states.shape[1] - 1)).clip(0, steps.shape[1] - 1)
        terms = (
            (mask.valid, pick(potentials["log_emission"], states)),
            (mask.first, initial[rows % len(initial), states]),
            (mask.linked, steps[rows % len(steps), into, preceding(states, 1), states]),
        )
        return jnp.stack(
            [jnp.where(used & (log > -jnp.inf), log, 0).sum() for used, log in terms]
        ).sum()

    def log_predictive(self, batch: Batch) -> Array:
        return kernels.hmm_filter(**self._potentials(batch)).log_predictive

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        potentials = self._potentials(batch)
        return StatePosterior(
            kernels.hmm_viterbi(**potentials), kernels.hmm_posterior(**potentials).marginals
        )

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        path_key, value_key = jax.random.split(key)
        states = self.draw(path_key, batch, None)[0].states
        return self._filled(
            batch, self._chain(batch).emit(value_key, states, self._observed(batch))
        )

    def expected(self, batch: Batch) -> Array | None:
        means = self._chain(batch).means(self.decode(batch).marginals, self._observed(batch))
        return None if means is None else self._filled(batch, means)

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        (path_key, value_key), chain = jax.random.split(key), self._chain(batch)
        silent = jnp.zeros((*batch.starts.shape, len(self.tilt)))
        states, _ = chain.chain.draw(path_key, batch, silent)
        return self._with_observed(batch, chain.emit(value_key, states))


class LinearProcess(AbstractProgramProcess):
    def _system(self, batch: Batch, others: Array | None = None) -> tuple[LinearStateSpace, Array]:
        system = self._chain(batch, others).system
        chain = LinearStateSpace(system, batch.starts.shape[1], jnp.asarray(batch.lengths))
        return chain, jnp.asarray(self._observed(batch).values)

    def _log_likelihood(self, batch: Batch, others: Array) -> Array:
        chain, values = self._system(batch, others)
        return chain.log_prob(values).sum()

    def draw(self, key: PRNGKeyArray, batch: Batch, memory: None) -> tuple[Assignment, Array]:
        """No site is conjugate, so none needs the state's path."""
        return Assignment(self.decode(batch).states), self._log_likelihood(batch, self.others)

    def score(self, batch: Batch, assignment: Assignment) -> Array:
        return jnp.zeros(())

    def log_predictive(self, batch: Batch) -> Array:
        chain, values = self._system(batch)
        return chain.log_predictive(values)

    def decode(self, batch: Batch, memory: None = None) -> StatePosterior:
        return StatePosterior(
            jnp.zeros(batch.starts.shape, jnp.int32), jnp.ones((*batch.starts.shape, 1))
        )

    def latent(self, batch: Batch) -> dict[str, Array]:
        chain, values = self._system(batch)
        posterior = chain.smooth(values)
        return {"latent": posterior.means, "covariances": posterior.covariances}

    def complete(self, key: PRNGKeyArray, batch: Batch) -> Array:
        (path_key, value_key), (chain, values) = jax.random.split(key), self._system(batch)
        return self._filled(
            batch, chain.emit(value_key, chain.sample_states(path_key, values), values)
        )

    def expected(self, batch: Batch) -> Array:
        chain, values = self._system(batch)
        return self._filled(batch, chain.emit(None, chain.smooth(values).means, values))

    def simulate(self, key: PRNGKeyArray, batch: Batch) -> Array:
        return self._with_observed(batch, self._system(batch)[0].sample(key))
