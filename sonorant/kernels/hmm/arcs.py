"""Forward-backward in log space for a sparse matrix, at a cost per frame of its arcs.

Sparse chains, such as left-to-right ones, are those that most often need log space.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from sonorant.kernels.hmm.log_space import Chain
from sonorant.kernels.numerics import finite_or_zero, logsumexp, softmax
from sonorant.kernels.ragged import following, preceding

MOST_ARCS = 4


def is_sparse(log_transition: Float[Array, "states states"]) -> Bool[Array, ""]:
    """Whether no state has more than `MOST_ARCS` that lead into it."""
    return ((log_transition != -jnp.inf).sum(0) <= MOST_ARCS).all()


def posterior(chain: Chain) -> tuple[Array, Array, Array]:
    """As `log_space.posterior`, for one matrix that `is_sparse`."""
    weights, sources = (own.T for own in lax.top_k(chain.log_transition[0].T, MOST_ARCS))
    states = jnp.arange(weights.shape[1])

    def forward(last: Array, frame: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        scores, linked = frame
        joint = jnp.where(linked, logsumexp(last[sources] + weights, 0), 0) + scores
        normalizer = logsumexp(joint)
        message = joint - finite_or_zero(normalizer)
        return message, (message, normalizer)

    frames = chain.scores, chain.linked
    filtered, normalizers = lax.scan(forward, jnp.zeros_like(chain.scores[0]), frames)[1]
    # Posterior mass flows backwards, and divides among the arcs as the forward mass arrived.
    shares = softmax(preceding(filtered)[:, sources] + weights[None], 1)

    def backward(mass: Array, frame: tuple[Array, ...]) -> tuple[Array, Array]:
        ending, share, goes_on = frame
        marginal = jnp.where(goes_on, mass / jnp.maximum(mass.sum(), 1e-30), ending)
        return jnp.zeros_like(mass).at[sources].add(share * marginal[None]), marginal

    inputs = jnp.exp(filtered), shares, following(chain.linked)
    marginals = lax.scan(backward, jnp.zeros_like(filtered[0]), inputs, reverse=True)[1]
    marginals *= ~jnp.isneginf(normalizers).any()
    used = (shares * (marginals * chain.linked[:, None])[:, None]).sum(0)
    counts = jnp.zeros_like(chain.log_transition).at[0, sources, states[None]].add(used)
    return normalizers, marginals, counts
