"""NumPyro's beta and negative binomial, scored by plain log-gamma functions.

JAX's `betaln` guards float32 against huge arguments, and takes ten times as long to compile.
A family's parameters are always in float64.
"""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array


class PlainBeta(dist.Beta):
    def log_prob(self, value: Array) -> Array:
        first, second = self.concentration1, self.concentration0
        normalizer = gammaln(first) + gammaln(second) - gammaln(first + second)
        return (first - 1) * jnp.log(value) + (second - 1) * jnp.log1p(-value) - normalizer


class PlainNegativeBinomial(dist.NegativeBinomial2):
    def log_prob(self, value: Array) -> Array:
        size, rate, counts = self.concentration, self.rate, value.astype(float)
        ways = gammaln(counts + size) - gammaln(size) - gammaln(counts + 1)
        return ways - size * jnp.log1p(1 / rate) - xlogy(counts, 1 + rate)
