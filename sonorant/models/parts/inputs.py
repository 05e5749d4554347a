"""Covariates: which of them a part takes, and their effect on the moves of a chain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.formats.tables.columns import column_key
from sonorant.distributions import Probabilities
from sonorant.distributions.blocks import STATE_AXES
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.regressed import Inputs
from sonorant.kernels.numerics import einsum
from sonorant.models.parts.transitions import (
    AbstractTransitions,
    DirichletTransitions,
    sample_rows_for_gradients,
)
from sonorant.runtime.notices import listing

type Chosen = tuple[str | int, ...]

# In log odds, for one deviation of an input. Staying is the reference, so its slopes are zero.
_SLOPE_SPREAD, _NO_SPREAD = 2.5, 1e-12


def as_inputs(value: Any) -> Chosen:
    """From a name or a position, several of them, or names separated by commas."""
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(","))
    if value is None:
        return ()
    several = np.atleast_1d(np.asarray(value, object))
    return tuple(several.tolist())


def loading_of(chosen: Chosen) -> dict[str, Any]:
    """The arguments of `sonorant.load` that read the named columns as inputs."""
    names = [name for name in dict.fromkeys(chosen) if isinstance(name, str)]
    return {"inputs": names} if names else {}


def positions_of(chosen: Chosen, data: Dataset) -> tuple[int, ...]:
    """A text column's name stands for all of its indicators."""
    names, positions = data.input_names, []
    keys = [
        {index, column_key(name), column_key(name.partition("=")[0])}
        for index, name in enumerate(names)
    ]
    for wanted in chosen:
        key = column_key(wanted) if isinstance(wanted, str) else wanted
        if not (found := [index for index, own in enumerate(keys) if key in own]):
            raise ValueError(
                f"there is no input {wanted!r} that varies; the data has "
                f"{listing(names) or 'none'}. Give it as sonorant.load(..., inputs=...)"
            )
        positions += found
    return tuple(dict.fromkeys(positions))


def check_takes_inputs(transitions: AbstractTransitions) -> None:
    plain = isinstance(transitions, DirichletTransitions) and transitions.topology is None
    if not plain or transitions.stickiness is None:  # type: ignore[attr-defined]
        raise ValueError(
            "transition_inputs need DirichletTransitions, with no topology and a given stickiness"
        )


def sample_driven_chain(transitions: Any, count: int, inputs: Inputs, batch: Batch) -> MarkovChain:
    """P(j → k at frame t) ∝ transition[j, k] exp(transition_slopes[j, k] · centred inputs[t])."""
    opening, rows = transitions.priors(count, stays=True)
    initial = numpyro.sample("initial", Probabilities(opening, ("state",)))
    transition = sample_rows_for_gradients(rows)
    spread = np.where(np.eye(count), _NO_SPREAD, _SLOPE_SPREAD)[..., None]
    prior = dist.Normal(0, spread / inputs.deviation[None, None]).to_event(3)
    slopes = numpyro.sample("transition_slopes", prior, infer={"axes": (*STATE_AXES, "move_input")})
    # A stated prior or a random effect would otherwise free the reference.
    slopes = jnp.where(np.eye(count)[..., None], 0, jnp.asarray(slopes))
    effects = einsum("...i,...jki->...jk", inputs.centered(batch), slopes)
    steps = jax.nn.log_softmax(safe_log(transition) + effects)
    return MarkovChain(safe_log(initial), steps)
