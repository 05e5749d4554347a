"""Counts or binary values from a continuous state: y_t ~ Poisson(exp ψ_t), or Bernoulli(logistic
ψ_t), for ψ_t = H x_t + v.
"""

from collections.abc import Mapping
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.emissions import States, Values
from sonorant.distributions.normal_weights import Expansion, predictors
from sonorant.distributions.readout import Latent
from sonorant.kernels.kalman.switching import Quadratic
from sonorant.kernels.keys import standard_key

# The name of its site.
READOUT_WEIGHTS = "observation_weights"
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
# A count this many deviations above its rate could send a Newton step far past it.
_SURPRISE = 3
# A wild guess at the state must not overflow, nor a wild prior draw outgrow an integer.
_MOST_LOG_RATE = 20


class CountReadout(eqx.Module):
    features: Float[Array, "observed size size"]
    family: Literal["poisson", "bernoulli"] = eqx.field(static=True)

    def expansion(self, values: Values, belief: Mapping[str, Array]) -> Expansion:
        """Of each value's log probability. It is zero where that is missing."""
        center, square = jax.lax.stop_gradient(predictors(self.features, belief))
        variance, seen = (square - center**2).clip(0), ~jnp.isnan(values)
        expand = _poisson if self.family == "poisson" else _bernoulli
        terms = expand(jnp.where(seen, values, 0), center, variance)
        return Expansion(center, variance, *(jnp.where(seen, own, 0) for own in terms))

    def evidence_near(self, values: Values, belief: Mapping[str, Array]) -> Quadratic:
        """At a belief that is one path, its value and first two derivatives are exact."""
        return self.expansion(values, belief).in_state(self.features)

    def terms(self, values: Values, belief: Mapping[str, Array]) -> Values:
        return self.expansion(values, belief).at(*predictors(self.features, belief))

    def fill_gaps(self, key: PRNGKeyArray, batch: Batch, states: States, latent: Latent) -> None:
        """A missing value is simply left out."""

    def complete(self, key: PRNGKeyArray, batch: Batch, states: States, latent: Latent) -> Values:
        predictor = predictors(self.features, {"latent": latent})[0]
        if self.family == "poisson":
            rates = jnp.exp(predictor.clip(max=_MOST_LOG_RATE))
            drawn = jax.random.poisson(standard_key(key), rates)
        else:
            drawn = jax.random.bernoulli(key, jax.nn.sigmoid(predictor))
        return jnp.where(jnp.isnan(batch.values), drawn, batch.values).astype(latent.dtype)


def _poisson(counts: Array, center: Array, variance: Array) -> tuple[Array, Array, Array]:
    log_rate = (center + variance / 2).clip(max=2 * _MOST_LOG_RATE)
    rate = jnp.exp(log_rate)
    # With the secant's curvature, a step goes no further than to the count itself.
    surprising = counts > rate + _SURPRISE * (1 + jnp.sqrt(rate))
    secant = (counts - rate) / jnp.where(surprising, jnp.log(counts) - log_rate, 1)
    value = counts * center - rate - gammaln(counts + 1)
    return value, counts - rate, jnp.where(surprising, secant, rate)


def _bernoulli(values: Array, center: Array, variance: Array) -> tuple[Array, Array, Array]:
    points = center[..., None] + jnp.sqrt(variance)[..., None] * _NODES
    chances, weights = jax.nn.sigmoid(points), _WEIGHTS / _WEIGHTS.sum()
    softplus, chance, spread = (
        (own * weights).sum(-1)
        for own in (jax.nn.softplus(points), chances, chances * (1 - chances))
    )
    return values * center - softplus, values - chance, spread
