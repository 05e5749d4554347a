"""What each state of a chain emits, given the features of its parameters."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions import quadratic
from sonorant.distributions.process import Assignment
from sonorant.distributions.regression import regression_moments
from sonorant.kernels.numerics import cholesky, logsumexp, matmul, softmax, weighted

type States = Int[Array, "rows frames"]
type Values = Float[Array, "rows frames features"]
type Scores = Float[Array, "rows frames states"]


class AbstractStateEmission(eqx.Module):
    @abc.abstractmethod
    def scores(self, batch: Batch) -> Scores:
        """Each frame's log density under each state, with missing values integrated out."""

    @abc.abstractmethod
    def complete(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        """The batch's values, with the missing ones drawn given the states."""

    def terms(self, batch: Batch) -> Float[Array, "rows frames states #features"]:
        """The scores of each feature apart, or together if the features are not independent."""
        return self.scores(batch)[..., None]

    def simulate(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        """New values for a batch in which every one is missing."""
        return self.complete(key, batch, states)

    def expected(self, batch: Batch, marginals: Scores, transition: Array | None) -> Values | None:
        """As for a process. `transition` is given if the states are a Markov chain."""
        return None

    def augment(self, key: PRNGKeyArray, batch: Batch, states: States) -> Assignment:
        """Draw whatever else makes the score affine in the features: gaps and components."""
        return Assignment(states)

    def assigned_scores(self, batch: Batch, assignment: Assignment) -> Float[Array, "rows frames"]:
        return pick(self.scores(assignment.filled or batch), assignment.states)


def pick(scores: Scores, states: States) -> Float[Array, "rows frames"]:
    """Each frame's score under its own state, as a product whose gradient needs no scatter."""
    return weighted(jax.nn.one_hot(states, scores.shape[-1], dtype=scores.dtype), scores).sum(-1)


def noise_of(key: PRNGKeyArray | None, shape: tuple[int, ...], dtype: Any = float) -> Array:
    """Standard normal noise, or with no key its mean, so that a Gaussian draw becomes its mean."""
    return jnp.zeros(shape, dtype) if key is None else jax.random.normal(key, shape, dtype)


def averaged_over_states(
    batch: Batch, marginals: Scores, given: Callable[[States], Values]
) -> Values:
    """The mean of what is `given` each frame's state."""

    def add(total: Values, state: Array) -> tuple[Values, None]:
        own = given(jnp.full(marginals.shape[:2], state))
        return total + marginals[..., state, None] * own, None

    states = jnp.arange(marginals.shape[-1], dtype=jnp.int32)
    return jax.lax.scan(add, jnp.zeros_like(batch.values), states)[0]


def draw_regression(
    key: PRNGKeyArray | None, features: Array, num_outputs: int, states: Array, inputs: Array
) -> Array:
    """Outputs drawn from each item's own regression; all leading axes are flattened to one."""
    weights, covariance = regression_moments(features, num_outputs)
    maps = jnp.concatenate([weights, cholesky(covariance)], -1).astype(inputs.dtype)
    noise = noise_of(key, (*states.shape, num_outputs), inputs.dtype)
    joined = jnp.concatenate([inputs, noise], -1).reshape(states.size, -1)
    apply = jax.vmap(lambda state, vector: matmul(maps[state], vector))
    return quadratic.map_blocks(apply, 1024, states.ravel(), joined).reshape(noise.shape)


class AbstractGaussian(AbstractStateEmission):
    @abc.abstractmethod
    def complete(self, key: PRNGKeyArray | None, batch: Batch, states: States) -> Values: ...

    def expected(self, batch: Batch, marginals: Scores, transition: Array | None) -> Values:
        return averaged_over_states(batch, marginals, partial(self.complete, None, batch))


class DiagonalGaussian(AbstractGaussian):
    features: Float[Array, "states features 2 2"]

    def scores(self, batch: Batch) -> Scores:
        constant, square = self.features[..., 0, 0], self.features[..., 1, 1]
        linear = self.features[..., 0, 1] + self.features[..., 1, 0]
        if batch.gaps is None:
            constant = constant.sum(-1, keepdims=True)

        def basis(frames: Array) -> Array:
            if batch.gaps is None:
                return jnp.hstack([jnp.ones_like(frames[:, :1]), frames, frames**2])
            seen = ~jnp.isnan(frames)
            frames = jnp.where(seen, frames, 0)
            return jnp.hstack([seen.astype(frames.dtype), frames, frames**2])

        return quadratic.linear_scores(
            basis, jnp.asarray(batch.values), jnp.hstack([constant, linear, square])
        )

    def complete(self, key: PRNGKeyArray | None, batch: Batch, states: States) -> Values:
        means, variances = (
            part[..., 0, 0][states] for part in regression_moments(self.features, 1)
        )
        draws = means + jnp.sqrt(variances) * noise_of(key, means.shape)
        return jnp.where(jnp.isnan(batch.values), draws.astype(batch.values.dtype), batch.values)


def regression_scores(features: Array, vectors: Array, batch: Batch) -> Scores:
    """Scores of z = (inputs, the batch's values), with missing values integrated out."""
    scores = quadratic.quadratic_scores(vectors, features)
    if batch.gaps is None:
        return scores
    if batch.gaps.frames.size:
        corrections = quadratic.marginal_corrections(
            features,
            quadratic.at_gaps(vectors, batch.gaps)[..., None],
            jnp.reshape(batch.gaps.columns, (batch.gaps.frames.size, -1)),
            vectors.shape[-1] - batch.values.shape[-1],
        )
        scores = quadratic.add_at_gaps(scores, batch.gaps, corrections[..., 0, 0])
    return jnp.where(jnp.isnan(batch.values).all(-1, keepdims=True), 0, scores)


def complete_regression(
    key: PRNGKeyArray | None, features: Array, inputs: Array, batch: Batch, states: States
) -> Values:
    outputs = batch.values.shape[-1]
    draws = draw_regression(key, features, outputs, states, inputs)
    precisions = -2 * features[:, -outputs:, -outputs:]
    return quadratic.condition_draws(
        precisions, states, draws, jnp.asarray(batch.values), batch.gaps
    )


def fill_gaps(
    key: PRNGKeyArray, features: Array, inputs: Array, batch: Batch, states: States
) -> Batch | None:
    """The batch with its partly observed frames completed, if it has any."""
    if not has_partial_frames(batch):
        return None
    completed = complete_regression(key, features, inputs, batch, states)
    absent = jnp.isnan(batch.values).all(-1, keepdims=True)
    gaps = jax.tree.map(lambda slots: slots[:, :0], batch.gaps)
    return batch._replace(values=jnp.where(absent, jnp.nan, completed), gaps=gaps)


def has_partial_frames(batch: Batch) -> bool:
    return batch.gaps is not None and batch.gaps.frames.size > 0


class FullGaussian(AbstractGaussian):
    features: Float[Array, "states size size"]

    def scores(self, batch: Batch) -> Scores:
        return regression_scores(
            self.features, quadratic.with_ones(jnp.asarray(batch.values)), batch
        )

    def complete(self, key: PRNGKeyArray | None, batch: Batch, states: States) -> Values:
        ones = jnp.ones_like(batch.values[..., :1])
        return complete_regression(key, self.features, ones, batch, states)

    def augment(self, key: PRNGKeyArray, batch: Batch, states: States) -> Assignment:
        ones = jnp.ones_like(batch.values[..., :1])
        return Assignment(states, filled=fill_gaps(key, self.features, ones, batch, states))


class Categorical(AbstractStateEmission):
    log_probabilities: Float[Array, "states features symbols"]

    def scores(self, batch: Batch) -> Scores:
        seen = ~jnp.isnan(batch.values)
        symbols = jnp.where(seen, batch.values, 0).astype(int)
        by_symbol = jnp.moveaxis(self.log_probabilities, 0, -1)
        each = by_symbol[jnp.arange(len(by_symbol))[None, None], symbols]
        return jnp.where(seen[..., None], each, 0).sum(2).astype(batch.values.dtype)

    def complete(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        draws = jax.random.categorical(key, self.log_probabilities[states])
        return jnp.where(jnp.isnan(batch.values), draws.astype(batch.values.dtype), batch.values)


class Mixture(AbstractStateEmission):
    """`cells` has a state for every component of every state, and all first components first."""

    log_weights: Float[Array, "states components"]
    cells: AbstractStateEmission

    def _joint(self, batch: Batch) -> Float[Array, "rows frames components states"]:
        scores = self.cells.scores(batch)
        weights = self.log_weights.T.astype(scores.dtype)[None, None]
        return scores.reshape(*scores.shape[:2], *weights.shape[2:]) + weights

    def _components(self, key: PRNGKeyArray, batch: Batch, states: States) -> tuple[States, States]:
        own = jnp.take_along_axis(self._joint(batch), states[..., None, None], -1)[..., 0]
        components = jax.random.categorical(key, own).astype(states.dtype)
        return components, components * len(self.log_weights) + states

    def scores(self, batch: Batch) -> Scores:
        scores = logsumexp(self._joint(batch), -2)
        if batch.gaps is None:
            return scores
        # A missing frame has no component, so it must not pay for expected log weights.
        return jnp.where(jnp.isnan(batch.values).all(-1, keepdims=True), 0, scores)

    def complete(self, key: PRNGKeyArray, batch: Batch, states: States) -> Values:
        first, second = jax.random.split(key)
        return self.cells.complete(second, batch, self._components(first, batch, states)[1])

    def expected(self, batch: Batch, marginals: Scores, transition: Array | None) -> Values | None:
        shares = softmax(self._joint(batch), -2) * marginals[:, :, None]
        return self.cells.expected(batch, shares.reshape(*shares.shape[:2], -1), None)

    def augment(self, key: PRNGKeyArray, batch: Batch, states: States) -> Assignment:
        first, second = jax.random.split(key)
        components, cells = self._components(first, batch, states)
        return self.cells.augment(second, batch, cells)._replace(
            states=states, components=components
        )

    def assigned_scores(self, batch: Batch, assignment: Assignment) -> Array:
        states, components = assignment.states, assignment.components
        components = jnp.zeros_like(states) if components is None else components
        cells = assignment._replace(states=components * len(self.log_weights) + states)
        weights = jnp.where(
            jnp.isnan(batch.values).all(-1), 0, self.log_weights[states, components]
        )
        return self.cells.assigned_scores(batch, cells) + weights
