"""The aligner's acoustic model: one diagonal Gaussian for each state of each phone.

Richer models recognise better but place boundaries worse, as their states come to hold the edges of
their neighbours.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.kernels.numerics import LOG_2PI
from sonorant.speech.recognition.acoustics import Acoustics, Frames, States, by_state
from sonorant.speech.recognition.routes import Route

# Frames overlap and share their differences, so each counts as this much of an observation.
FRAME_WEIGHT = 0.2
# The priors' strengths in observations. Variances are drawn to that of all states.
MEAN_TYING, VARIANCE_TYING = 0.01, 200.0
STAY_OR_LEAVE = np.array([3.0, 1.0])
_LEAST_VARIANCE = 1e-3


class Moments(NamedTuple):
    """Each state's observations, their sum and sum of squares, and its stays and departures."""

    counts: Float[np.ndarray, "states 1"]
    sums: Float[np.ndarray, "states features"]
    squares: Float[np.ndarray, "states features"]
    moves: Float[np.ndarray, "states 2"]

    @classmethod
    def along(cls, frames: Sequence[Frames], routes: Sequence[Route], size: int) -> "Moments":
        shape = size, frames[0].shape[1]
        total = cls(np.zeros((size, 1)), np.zeros(shape), np.zeros(shape), np.zeros((size, 2)))
        for values, route in zip(frames, routes, strict=True):
            leaves = np.diff(route.nodes, append=-1) != 0
            for state, own in by_state(route.states):
                total.counts[state] += FRAME_WEIGHT * len(own)
                total.sums[state] += FRAME_WEIGHT * values[own].sum(0)
                total.squares[state] += FRAME_WEIGHT * np.square(values[own]).sum(0)
                total.moves[state] += np.bincount(leaves[own], minlength=2)
        return total

    def _residuals(self) -> Float[np.ndarray, "states features"]:
        return self.squares - self.sums**2 / (self.counts + MEAN_TYING)

    def pooled_variance(self) -> Float[np.ndarray, " features"]:
        return self._residuals().sum(0) / self.counts.sum() + _LEAST_VARIANCE

    def models(self) -> "PhoneModels":
        """The posterior means."""
        moves = self.moves + STAY_OR_LEAVE
        spread = self._residuals() + VARIANCE_TYING * self.pooled_variance()
        arrays = (
            np.log(moves / moves.sum(1, keepdims=True)),
            self.sums / (self.counts + MEAN_TYING),
            spread / (self.counts + VARIANCE_TYING),
        )
        return PhoneModels(*(own.astype(np.float32) for own in arrays))


class PhoneModels(NamedTuple):
    log_durations: Float[np.ndarray, "states 2"]
    means: Float[np.ndarray, "states features"]
    variances: Float[np.ndarray, "states features"]

    @classmethod
    def pooled_from(cls, model: Acoustics, parents: States) -> "PhoneModels":
        """With the moments of each phone's Gaussians, over its contexts and components."""
        shares = (np.arange(parents.max() + 1)[:, None] == parents).astype(np.float32)
        shares /= shares.sum(1, keepdims=True)
        weights = np.exp(model.log_weights)[..., None]
        variances = 1 / model.precisions.diagonal(0, 2, 3)
        means = shares @ (weights * model.means).sum(1)
        squares = shares @ (weights * (model.means**2 + variances)).sum(1)
        return cls(np.log(shares @ np.exp(model.log_durations)), means, squares - means**2)

    def scores(self, frames: Frames) -> Float[np.ndarray, "frames states"]:
        """Log densities, times the weight of a frame."""
        linear = self.means / self.variances
        scores = frames @ linear.T
        scores -= np.square(frames) @ (0.5 / self.variances).T
        scores -= (linear * self.means + np.log(self.variances) + np.float32(LOG_2PI)).sum(1) / 2
        scores *= FRAME_WEIGHT
        return scores
