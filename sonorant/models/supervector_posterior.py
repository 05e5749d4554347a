"""The posterior of each group's vector under a fitted model that has one."""

from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.batch import one_row_per_group
from sonorant.distributions.group_effects import Belief
from sonorant.inference.drivers.gibbs import Gibbs
from sonorant.inference.drivers.nuts import NUTS
from sonorant.inference.part import check_count
from sonorant.inference.problem import Problem
from sonorant.inference.result import Fit
from sonorant.models.group_vectors import IVectors
from sonorant.runtime.compiled import compiled


def ivectors(
    fit: Fit,
    data: Any = None,
    method: str = "vi",
    *,
    warmup: int = 200,
    draws: int = 1000,
    seed: int = 0,
) -> IVectors:
    """The posterior of each speaker's or subject's vector, under a fitted model that has one.

    The parameters are held at `fit.parameters`. The vectors of different fits differ by a rotation.

    Args:
        fit: A fit of `SupervectorHMM`, or of any model with `groups`.
        data: Anything that `sonorant.load` takes or returns; by default the training data. Without
            groups, each sequence is its own.
        method: "vi", "gibbs" or "nuts". Where states are uncertain, "vi" understates the
            covariances.
        warmup: The draws that a sampler discards.
        draws: The draws that it keeps.
        seed: The sampler's random seed.

    Returns:
        The groups' `names`, `means` of shape (groups, rank), and `covariances` of shape
        (groups, rank, rank).

    Example:
        ```py
        vectors = ivectors(fit, sonorant.load("new-speakers/", groups="folder"))
        vectors.save("vectors.csv")
        ```
    """
    if not fit.program.structure.grouped:
        raise ValueError(
            f"{fit.model.title} has no i-vectors; fit a SupervectorHMM, or give it groups"
        )
    if method not in ("vi", "gibbs", "nuts"):
        raise ValueError(f"method must be 'vi', 'gibbs' or 'nuts', not {method!r}")
    check_count("warmup", warmup, least=0)
    check_count("draws", draws, least=4)
    data = fit.load(data)
    with jax.enable_x64(True):
        batch = fit.pack(data, one_row_per_group(data.lengths, data.group_index))[1]
        problem = Problem(fit.program, frozen=fit.typical_features()).placing(batch)
        if method == "vi":
            belief = jax.device_get(_belief(problem))
            return IVectors(data.group_names, belief["ivector"], belief["ivector_covariances"])
        sampler = (Gibbs if method == "gibbs" else NUTS)(1, warmup, draws, restarts=1)
        outcome = sampler.run(problem, np.random.default_rng(seed), tqdm(disable=True))
    drawn = outcome.per_draw["ivector"][0]
    offsets = drawn - drawn.mean(0)
    covariances = np.einsum("kgr,kgs->grs", offsets, offsets) / (draws - 1)
    return IVectors(data.group_names, drawn.mean(0), covariances)


@compiled
def _belief(problem: Problem) -> Belief:
    return problem.process(problem.frozen).decode(problem.batch).memory
