"""The posterior of each group's vector under a fitted `SupervectorHMM`."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.supervector import SupervectorProcess
from sonorant.inference.draws import spread
from sonorant.inference.drivers.driver import new_key
from sonorant.inference.part import check_count
from sonorant.inference.result import Fit
from sonorant.models.group_vectors import IVectors
from sonorant.models.supervector import SupervectorHMM

type Draws = Float[Array, "draws groups rank"]


def ivectors(
    fit: Fit,
    data: Any = None,
    method: str = "vi",
    *,
    warmup: int = 200,
    draws: int = 1000,
    seed: int = 0,
) -> IVectors:
    """Each group's vector by "vi", "gibbs" or "nuts", in the coordinates of `fit.parameters`.

    Where states are uncertain, "vi" understates the covariances.
    """
    if not isinstance(fit.model, SupervectorHMM):
        raise ValueError(f"{type(fit.model).__name__} has no i-vectors; fit a SupervectorHMM")
    if method not in ("vi", "gibbs", "nuts"):
        raise ValueError(f"method must be 'vi', 'gibbs' or 'nuts', not {method!r}")
    check_count("warmup", warmup, least=0)
    check_count("draws", draws, least=2)
    data = fit.load(data)
    with jax.enable_x64(True):
        process = fit.model.process(jax.device_put(spread(fit.outcome.features, 2)[-1]))
        batch = jax.device_put(fit.pack(data)[1])
        if method == "vi":
            belief = jax.device_get(eqx.filter_jit(SupervectorProcess.belief)(process, batch))
            return IVectors(data.group_names, belief["ivector"], belief["covariances"])
        sample, key = _gibbs if method == "gibbs" else _nuts, new_key(np.random.default_rng(seed))
        drawn = np.asarray(sample(process, batch, key, warmup, draws))
    offsets = drawn - drawn.mean(0)
    covariances = np.einsum("kgr,kgs->grs", offsets, offsets) / (draws - 1)
    return IVectors(data.group_names, drawn.mean(0), covariances)


@eqx.filter_jit
def _gibbs(
    process: SupervectorProcess, batch: Batch, key: PRNGKeyArray, warmup: int, draws: int
) -> Draws:
    return process.sweeps(key, batch, warmup, draws, lambda _, drawn: drawn.memory["ivector"])


def _nuts(
    process: SupervectorProcess, batch: Batch, key: PRNGKeyArray, warmup: int, draws: int
) -> Draws:
    import numpyro
    from numpyro.infer import MCMC, NUTS, init_to_value

    def program() -> None:
        numpyro.factor("observations", process.sample_sites(batch).log_prob(batch).sum())

    start = init_to_value(values=eqx.filter_jit(SupervectorProcess.belief)(process, batch))
    sampler = MCMC(
        NUTS(program, init_strategy=start), num_warmup=warmup, num_samples=draws, progress_bar=False
    )
    sampler.run(key)
    return sampler.get_samples()["ivector"]
