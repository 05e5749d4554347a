"""Pseudo-residuals: where each value lies in its forecast from the frames before it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch, Packing
from sonorant.data.dataset import Dataset
from sonorant.distributions.autoregressive import Autoregression
from sonorant.distributions.hidden_chain import HiddenChain
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.process import blank, mask_of
from sonorant.inference.model import Features
from sonorant.inference.new_groups import at_their_mode
from sonorant.inference.posterior import Posterior
from sonorant.inference.program.program import Program
from sonorant.kernels import hmm_filter
from sonorant.kernels.keys import new_key
from sonorant.kernels.numerics import einsum
from sonorant.kernels.ragged import preceding
from sonorant.runtime.compiled import compiled

# A forecast is known by its draws, so that any emission has one. They resolve about 3.3 deviations.
_DRAWS = 2000


def plain_chain(program: Program, features: Features, batch: Batch) -> Any:
    process = program.process(program.central(features), batch)
    if not isinstance(process, HiddenChain) or not isinstance(process.chain, MarkovChain):
        raise ValueError(
            "this needs an HMM with no durations, groups, recurrence or continuous state"
        )
    return process


def filtered_of(process: Any, batch: Batch) -> Float[Array, "rows frames states"]:
    return hmm_filter(**process.chain.potentials(batch, process.emission.scores(batch))).filtered


@compiled
def _ranks(program: Program, features: Features, batch: Batch, key: PRNGKeyArray) -> Array:
    """How many draws from each value's forecast lie below it, and how many equal it."""
    process = plain_chain(program, features, batch)
    if isinstance(process.emission, Autoregression):
        raise ValueError(
            "pseudo-residuals need an emission that does not regress on earlier frames"
        )
    chain, linked = process.chain, mask_of(batch).linked
    steps = jnp.exp(chain.log_transition)
    if steps.ndim > 2 and steps.shape[-3] not in (1, linked.shape[1]):
        steps = jnp.concatenate([steps[..., :1, :, :], steps], -3)
    ahead = einsum("...j,...jk->...k", preceding(filtered_of(process, batch), 1), steps)
    logs = jnp.where(linked[..., None], jnp.log(ahead), chain.log_initial[..., None, :])

    def add(counts: Array, key: PRNGKeyArray) -> tuple[Array, None]:
        state_key, value_key = jax.random.split(key)
        states = jax.random.categorical(state_key, logs).astype(jnp.int32)
        drawn = process.emission.complete(value_key, blank(batch), states)
        return counts + jnp.stack([drawn < batch.values, drawn == batch.values]), None

    nothing = jnp.zeros((2, *batch.values.shape))
    return jax.lax.scan(add, nothing, jax.random.split(key, _DRAWS))[0]


def pseudo_residuals(
    fit: Posterior, features: Features, rng: np.random.Generator, data: Dataset, packing: Packing
) -> list[Float[np.ndarray, "frames features"]]:
    """Ties are broken at random (Dunn & Smyth, 1996), so that counts have normal residuals too."""
    from scipy.special import ndtri

    _, batch = fit.pack(data, packing)
    features = at_their_mode(fit.program, features, batch)
    with jax.enable_x64(True):
        below, equal = np.asarray(_ranks(fit.program, features, batch, new_key(rng)))
    shares = (below + rng.random(below.shape) * (equal + 1)) / (_DRAWS + 1)
    return packing.gather(np.where(np.isnan(np.asarray(batch.values)), np.nan, ndtri(shares)))
