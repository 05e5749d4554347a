"""Trained acoustic parameters, and the statistics of frames along a path through them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.batch import runs
from sonorant.kernels.numerics import LOG_2PI

_BLOCK_FRAMES = 2048


class Counts(NamedTuple):
    """A group's frames, and their sum, by Gaussian."""

    occupancy: Float[np.ndarray, "states components"]
    sums: Float[np.ndarray, "states components features"]


class Acoustics(NamedTuple):
    """A group with vector w has the means `means + loadings @ w`. Units are standard."""

    log_durations: Float[np.ndarray, "states 2"]
    log_weights: Float[np.ndarray, "states components"]
    means: Float[np.ndarray, "states components features"]
    loadings: Float[np.ndarray, "states components features rank"]
    variances: Float[np.ndarray, "states components features"]

    def coefficients(self) -> Float[np.ndarray, "states components terms"]:
        """What multiplies (1, x, x²) in the log of each component's weight times its density."""
        linear = self.means / self.variances
        spread = (linear * self.means + np.log(self.variances) + LOG_2PI).sum(-1)
        constant = (self.log_weights - spread / 2)[..., None]
        return np.concatenate([constant, linear, -0.5 / self.variances], -1, dtype=np.float32)

    def counts(
        self,
        frames: Sequence[Float[np.ndarray, "_frames features"]],
        paths: Sequence[Int[np.ndarray, " _frames"]],
    ) -> Counts:
        """Each frame counts towards its state, divided among components by their posterior."""
        counts = Counts(np.zeros(self.log_weights.shape), np.zeros(self.means.shape))
        pairs = [pair for pair in zip(frames, paths, strict=True) if len(pair[1])]
        if not pairs:
            return counts
        all_values, all_states = map(np.concatenate, zip(*pairs, strict=True))
        order = np.argsort(all_states, kind="stable")
        for block in np.split(order, range(_BLOCK_FRAMES, len(order), _BLOCK_FRAMES)):
            values, states = all_values[block], all_states[block]
            variances = self.variances[states]
            misfit = (values[:, None] - self.means[states]) ** 2 / variances + np.log(variances)
            joint = self.log_weights[states] - misfit.sum(-1) / 2
            shares = np.exp(joint - np.logaddexp.reduce(joint, 1, keepdims=True), dtype=float)
            firsts = runs(states)[0]
            counts.occupancy[states[firsts]] += np.add.reduceat(shares, firsts)
            counts.sums[states[firsts]] += np.add.reduceat(
                shares[..., None] * values[:, None], firsts
            )
        return counts
