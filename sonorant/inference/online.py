"""Filtering an HMM one frame at a time, as frames arrive."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from sonorant.data.batch import Batch, one_per_row
from sonorant.distributions.autoregressive import Autoregression
from sonorant.inference.model import Features
from sonorant.inference.new_groups import count_new, from_their_prior
from sonorant.inference.posterior import Posterior
from sonorant.inference.program.program import Program
from sonorant.inference.residuals import plain_chain
from sonorant.kernels.numerics import logsumexp
from sonorant.runtime.compiled import compiled


@compiled
def _advanced(program: Program, draws: Features, batch: Batch, last: Array | None) -> Array:
    """Each draw's log probabilities after the batch's one frame, with its density in them."""

    def advance(features: Features, last: Array | None) -> Array:
        process = plain_chain(program, features, batch)
        if isinstance(process.emission, Autoregression) or program.structure.reads_values:
            raise ValueError("an online filter needs an emission that does not read earlier frames")
        count, chain = process.num_states, process.chain
        prior = chain.log_initial.reshape(count)
        if last is not None:
            prior = logsumexp(last[:, None] + chain.log_transition.reshape(count, count), 0)
        return prior + process.emission.scores(batch)[0, 0]

    return jax.vmap(advance)(draws, last)


class OnlineFilter:
    """Follows the states of one sequence as its frames arrive. `Fit.online` makes one.

    Args:
        fit: A fit of an HMM with no durations, group vectors or autoregression.
        group: The sequence's group, if the fit has random effects.
    """

    def __init__(self, fit: Posterior, group: str | None = None) -> None:
        self._fit, self._group, self._logs = fit, group, None
        self._draws: Features | None = None

    def update(self, frame: Any, inputs: Any = None) -> Float[np.ndarray, " states"]:
        """Take the next frame.

        Args:
            frame: A number for each feature, in the data's units, with NaN where one is missing.
            inputs: A number for each covariate, if the data has any.

        Returns:
            The probability of each state given the frames so far, of shape (states,).
        """
        fit, training = self._fit, self._fit.data
        frame = _row("frame", frame, training.num_features)
        inputs = _row("inputs", () if inputs is None else inputs, training.num_inputs)
        if np.isinf(frame).any() or not np.isfinite(inputs).all():
            raise ValueError("a value is infinite, or an input is missing")
        data = replace(
            training[:1],
            sequences=(frame,),
            names=("the frame",),
            times=None,
            inputs=training.inputs and (inputs,),
            groups=None if self._group is None else (self._group,),
        )
        fit.program.check(data)
        batch = fit.pack(data, one_per_row(data.lengths))[1]
        if self._draws is None:
            draws = from_their_prior(fit.program, fit.thinned(), batch)
            self._draws = jax.tree.map(lambda *own: np.stack(own), *draws)
        with jax.enable_x64(True):
            logs: Any = np.asarray(_advanced(fit.program, self._draws, batch, self._logs))
        # A new group's draws are weighed by its frames. Others have seen them, or ones like them.
        totals = np.logaddexp.reduce(
            logs, None if count_new(fit.program, batch) else 1, keepdims=True
        )
        if not np.isfinite(totals).all():
            raise ValueError("no state can give the frame")
        self._logs = logs = logs - totals
        return np.exp(logs).sum(0) / totals.size


def _row(name: str, values: Any, size: int) -> np.ndarray:
    row = np.array(values, float).reshape(1, -1)
    if row.size != size:
        raise ValueError(f"the {name} must have {size} values, not {row.size}")
    return row
