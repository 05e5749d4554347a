"""Trained acoustic parameters, the scores of frames, and their statistics along a path."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.batch import runs
from sonorant.kernels.numerics import LOG_2PI

type Frames = Float[np.ndarray, "frames features"]
type Means = Float[np.ndarray, "states components features"]
type States = Int[np.ndarray, " frames"]

_BLOCK_FRAMES = 512


def log_total(logs: np.ndarray, axis: int) -> np.ndarray:
    """The logarithm of a sum of exponentials, several times as fast as SciPy's."""
    peak = logs.max(axis, keepdims=True)
    # Exponentials that underflow are slow.
    return peak.squeeze(axis) + np.log(np.exp((logs - peak).clip(-50)).sum(axis))


def by_state(states: States) -> Iterator[tuple[int, Int[np.ndarray, " _frames"]]]:
    """Each state that occurs, and its frames."""
    if not len(states):
        return
    order = np.argsort(states, kind="stable")
    for first, after in zip(*runs(states[order]), strict=True):
        yield int(states[order[first]]), order[first:after]


class Counts(NamedTuple):
    """A group's frames, and their sum, by Gaussian."""

    occupancy: Float[np.ndarray, "states components"]
    sums: Float[np.ndarray, "states components features"]


class Acoustics(NamedTuple):
    """A group with vector w has the means `means + loadings @ w`."""

    log_durations: Float[np.ndarray, "states 2"]
    log_weights: Float[np.ndarray, "states components"]
    means: Means
    loadings: Float[np.ndarray, "states components features rank"]
    precisions: Float[np.ndarray, "states components features features"]

    def shares(self, frames: Frames, states: States) -> Float[np.ndarray, "frames components"]:
        """The posterior of each frame's component, given its state."""
        shares = np.ones((len(frames), self.means.shape[1]), np.float32)
        if shares.shape[1] == 1:
            return shares
        for state, own in by_state(states):
            offsets, precisions = frames[own] - self.means[state, :, None], self.precisions[state]
            misfit = (offsets @ precisions * offsets).sum(-1).T - np.linalg.slogdet(precisions)[1]
            joint = self.log_weights[state] - misfit / 2
            shares[own] = np.exp(joint - log_total(joint, 1)[:, None])
        return shares

    def counts(self, frames: Frames, states: States) -> Counts:
        return counts_of(frames, states, self.shares(frames, states), len(self.means))


def counts_of(
    frames: Frames, states: States, shares: Float[np.ndarray, "frames components"], size: int
) -> Counts:
    occupancy = np.zeros((size, shares.shape[1]))
    sums = np.zeros((*occupancy.shape, frames.shape[1]))
    for state, own in by_state(states):
        occupancy[state], sums[state] = shares[own].sum(0), shares[own].T @ frames[own]
    return Counts(occupancy, sums)


class Scorer:
    """A model's log densities. What does not depend on the means is prepared once."""

    def __init__(self, model: Acoustics) -> None:
        self.model, size = model, model.means.shape[-1]
        self.rows, self.columns = np.triu_indices(size)
        halves = np.where(self.rows == self.columns, -0.5, -1).astype(np.float32)
        self.quadratic = np.ascontiguousarray(
            model.precisions[..., self.rows, self.columns] * halves
        )
        spread = size * LOG_2PI - np.linalg.slogdet(model.precisions)[1]
        self.constant = (model.log_weights - spread / 2).astype(np.float32)

    def scores(
        self, frames: Frames, means: Means | None = None, states: States | slice = slice(None)
    ) -> Float[np.ndarray, "frames states"]:
        """Under some of the `states`, and with other `means` if they are given."""
        means = (self.model.means if means is None else means)[states]
        linear = (self.model.precisions[states] @ means[..., None])[..., 0]
        constant = self.constant[states] - (linear * means).sum(-1) / 2
        quadratic = self.quadratic[states].reshape(constant.size, -1)
        scores = np.empty((len(frames), len(means)), np.float32)
        for start in range(0, len(frames), _BLOCK_FRAMES):
            block = np.ascontiguousarray(frames[start : start + _BLOCK_FRAMES].T)
            joint = quadratic @ (block[self.rows] * block[self.columns])
            joint = joint.reshape(*constant.shape, -1) + constant[..., None]
            joint += (linear.reshape(constant.size, -1) @ block).reshape(joint.shape)
            mixed = log_total(joint, 1) if joint.shape[1] > 1 else joint[:, 0]
            scores[start : start + _BLOCK_FRAMES] = mixed.T
        return scores
