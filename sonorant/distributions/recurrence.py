"""Moves that depend on a continuous vector (Linderman et al., 2017).

    P(z_t = k | z_{t-1} = j, x_{t-1}) ∝ exp(w_jk · (1, x_{t-1})),   with w_jj = 0

Staying is the reference, so a row's moves are rare events whose weights hardly interact.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.distributions.blocks import AbstractBlock, Space
from sonorant.distributions.emissions import States
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.normal_weights import Expansion, NormalWeights, predictors
from sonorant.distributions.probabilities import check_probabilities
from sonorant.distributions.quadratic import with_ones
from sonorant.kernels.kalman.switching import Moves, Quadratic
from sonorant.kernels.numerics import matmul
from sonorant.kernels.ragged import following, preceding

# The name of its site.
MOVE_WEIGHTS = "move_weights"
type Pairs = Float[Array, "rows frames states states"]


def _without_stays(values: Array) -> Array:
    """For an array whose first two axes are the states."""
    stays = np.eye(len(values), dtype=bool)
    return jnp.where(stays.reshape(stays.shape + (1,) * (values.ndim - 2)), 0, values)


class RecurrenceBlock(AbstractBlock):
    """`transition` is the matrix at the centre of the `space`."""

    prior: NormalWeights
    axes: tuple[str, ...]
    space: Space

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {"transition": self.axes, "transition_slopes": (*self.axes, self.space.axis)}

    def describe(self, features: Array) -> dict[str, Array]:
        weights = _without_stays(self.prior.point_of(features))
        slopes = weights[..., 1:] / self.space.scale
        return {"transition": jax.nn.softmax(weights[..., 0]), "transition_slopes": slopes}

    def encode(self, parameters: Mapping[str, np.ndarray]) -> Array:
        check_probabilities("transition", parameters["transition"])
        if not parameters["transition"].all():
            raise ValueError("a recurrent transition cannot be zero")
        slopes = parameters["transition_slopes"] * self.space.scale
        logits = np.concatenate([np.log(parameters["transition"])[..., None], slopes], -1)
        return self.prior.features(jnp.asarray(logits - np.einsum("jji->ji", logits)[:, None]))


class RecurrentChain(MarkovChain):
    """As a plain chain, it has the moves at x = 0. `features` are those of `NormalWeights`."""

    features: Float[Array, "states states size size"]

    @staticmethod
    def of(log_initial: Array, features: Array) -> "RecurrentChain":
        features = _without_stays(features)
        at_zero = jax.nn.log_softmax(jax.lax.stop_gradient(features[..., 1, 0]))
        return RecurrentChain(log_initial, at_zero, features)

    @property
    def moves(self) -> Moves:
        return Moves(self.log_initial, self.log_transition, slopes=self.features[..., 2:, 0])

    @property
    def _flat(self) -> Array:
        return self.features.reshape(-1, *self.features.shape[2:])

    def _expansion(self, belief: Mapping[str, Array], pairs: Pairs | None) -> Expansion:
        """Of the moves out of each frame: of the `pairs` that follow it, or with none, of each
        row's negated log normaliser.
        """
        center, square = jax.lax.stop_gradient(predictors(self._flat, belief))
        shape = *center.shape[:2], self.num_states, self.num_states
        logits, variance = center.reshape(shape), (square - center**2).clip(0).reshape(shape)
        chances = jax.nn.softmax(logits)
        value = -chances * (jax.nn.logsumexp(logits, -1, keepdims=True) + variance / 2)
        terms = value, -chances, chances
        if pairs is not None:
            leaving = pairs.sum(-1, keepdims=True)
            terms = pairs * logits + leaving * value, pairs - leaving * chances, leaving * chances
        return Expansion(center, *(own.reshape(center.shape) for own in (variance, *terms)))

    def given(self, belief: Mapping[str, Array], linked: Bool[Array, "rows frames"]) -> MarkovChain:
        """The chain of expected log moves, to second order. Given one path, they are exact.

        Frames that are not `linked` get the moves at zero, which sum to one whatever is believed.
        """
        means, squares = predictors(self._flat, belief)
        shape = *means.shape[:2], self.num_states, self.num_states
        normalizers = self._expansion(belief, None).at(means, squares).reshape(shape)
        steps = preceding(means.reshape(shape) + normalizers.sum(-1, keepdims=True), 1)
        steps = jnp.where(linked[..., None, None], steps, self.log_transition)
        return MarkovChain(self.log_initial, steps, tilt=self.tilt)

    def evidence_near(self, belief: Mapping[str, Array], pairs: Pairs) -> Quadratic:
        """What the moves into each frame, as `pairs` weighs them, say of the frame before it."""
        return self._expansion(belief, following(pairs, 1)).in_state(self._flat)

    def pairs_of(self, states: States, linked: Bool[Array, "rows frames"]) -> Pairs:
        own = jax.nn.one_hot(states, self.num_states)
        return preceding(own, 1)[..., None] * (own * linked[..., None])[:, :, None]

    def by_origin(
        self, belief: Mapping[str, Array], states: States, linked: Bool[Array, "rows frames"]
    ) -> Float[Array, " states"]:
        """The log probability of a path's moves out of each state."""
        steps = self.given(belief, linked).log_transition
        return (steps * self.pairs_of(states, linked)).sum((0, 1, 3))

    def next_state(self, key: PRNGKeyArray, state: Array, vector: Array, linked: Array) -> Array:
        logits = matmul(self.features[state, :, 1:, 0], with_ones(vector))
        return jax.random.categorical(key, jnp.where(linked, logits, self.log_initial))
