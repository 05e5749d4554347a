"""The acoustic model given each frame's state.

Each Gaussian is a regression on (1, w) with a matrix-normal inverse-Wishart prior. That is centred
on its phone's state, pooled over contexts and components, so a rare context stays near its phone
and no covariance can collapse.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.models.parts.groups import principal_belief
from sonorant.speech.recognition.acoustics import (
    Acoustics,
    Counts,
    Frames,
    States,
    by_state,
    counts_of,
)
from sonorant.speech.recognition.adaptation import vector_posterior
from sonorant.speech.recognition.settings import Training

# In standard deviations: how far each half of a split Gaussian moves.
_SPLIT_STEP = 0.2
_COVARIANCE_TYING = 300.0
_RIDGE = 10.0
_LEAST_VARIANCE = 1e-3


class Aligned(NamedTuple):
    """All frames end to end. `onsets` marks those that begin a visit to their state."""

    frames: Frames
    states: States
    onsets: np.ndarray
    groups: Int[np.ndarray, " frames"]


class _Scatter(NamedTuple):
    """The sums of uu', xu' and xx', for inputs u = (1, w) and frames x."""

    design: Float[np.ndarray, "*gaussians inputs inputs"]
    cross: Float[np.ndarray, "*gaussians features inputs"]
    square: Float[np.ndarray, "*gaussians features features"]

    def regressed(self, center: np.ndarray, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean weights under a prior at `center`, and the scatter that they leave."""
        pull = self.cross + center * strengths
        weights = pull @ np.linalg.inv(self.design + np.diag(strengths))
        return weights, self.square + (center * strengths) @ center.mT - weights @ pull.mT


def _shared_loadings(phones: _Scatter, strength: float) -> np.ndarray:
    """A prior's center in which loadings are an affine function of the mean, as in MLLR.

    Each phone has few speakers to learn from, but all phones share that function.
    """
    size = phones.design.shape[-1]
    weights, _ = phones.regressed(np.zeros_like(phones.cross), np.full(size, strength))
    inputs = np.pad(weights[..., 0], ((0, 0), (1, 0)), constant_values=1)
    trust = np.sqrt(phones.design[:, 0, 0]) * inputs.T
    smoother = inputs @ np.linalg.solve(trust @ inputs + _RIDGE * np.eye(len(trust)), trust)
    return np.tensordot(smoother, weights, 1) * (np.arange(size) > 0)


def log_durations(visits: np.ndarray, frames: np.ndarray) -> Float[np.ndarray, "states 2"]:
    """Of staying in each state and of leaving it."""
    leave = (visits + 1) / (frames + 4)
    return np.log(np.column_stack([1 - leave, leave]), dtype=np.float32)


class Estimator:
    """Holds the statistics of aligned frames, which divide among components as under `earlier`."""

    def __init__(
        self, data: Aligned, parents: States, settings: Training, earlier: Acoustics | None = None
    ) -> None:
        self.data, self.parents, self.settings = data, parents, settings
        frames, states = data.frames, data.states
        self.shares = earlier.shares(frames, states) if earlier else np.ones_like(frames[:, :1])
        size = frames.shape[1]
        self.square = np.zeros((len(parents), self.shares.shape[1], size, size))
        for state, own in by_state(states):
            values = frames[own].astype(float)
            self.square[state] = (self.shares[own].T[:, None] * values.T) @ values

    def _counts(self, chosen: np.ndarray | slice) -> Counts:
        frames, states = self.data.frames[chosen], self.data.states[chosen]
        return counts_of(frames.astype(float), states, self.shares[chosen], len(self.parents))

    def group_counts(self) -> list[Counts]:
        return [self._counts(own) for _, own in by_state(self.data.groups)]

    def independent(self) -> Acoustics:
        """The model without vectors."""
        occupancy, sums = self._counts(slice(None))
        return self._model(_Scatter(occupancy[..., None, None], sums[..., None], self.square))

    def supervector(self, groups: list[Counts], rank: int, rng: np.random.Generator) -> Acoustics:
        """Alternate the posteriors of the groups' vectors and the regressions on them."""
        occupancy, sums = (np.array(own, np.float32) for own in zip(*groups, strict=True))
        pooled = self._pooled(
            np.concatenate([occupancy[..., None], sums], -1).sum(2).swapaxes(0, 1)
        )
        pooled = pooled.swapaxes(0, 1)
        belief = principal_belief(rng, pooled[..., :1], pooled[..., 1:], rank)

        def given(vectors: np.ndarray, covariances: np.ndarray) -> Acoustics:
            inputs = np.pad(vectors, ((0, 0), (1, 0)), constant_values=1)
            moments = inputs[:, :, None] * inputs[:, None]
            moments[:, 1:, 1:] += covariances
            # Giving the vectors their prior's mean and variance at once saves many iterations.
            whitener = np.linalg.inv(np.linalg.cholesky(moments.mean(0)))
            inputs, moments = inputs @ whitener.T, whitener @ moments @ whitener.T
            design = np.tensordot(occupancy, moments, (0, 0))
            cross = np.tensordot(sums, inputs, (0, 0))
            return self._model(_Scatter(design, cross, self.square))

        model = given(belief["ivector"], belief["ivector_covariances"])
        for _ in range(self.settings.iterations // 2):
            posteriors = [vector_posterior(model, counts) for counts in groups]
            model = given(*map(np.array, zip(*posteriors, strict=True)))
        return model

    def _pooled(self, by_state: np.ndarray) -> np.ndarray:
        members = np.arange(self.parents.max() + 1)[:, None] == self.parents
        return np.tensordot(members.astype(float), by_state, 1)

    def _model(self, scatter: _Scatter) -> Acoustics:
        counts, size = scatter.design[..., 0, 0], scatter.square.shape[-1]
        strengths = np.full(scatter.design.shape[-1], self.settings.loading_tying)
        strengths[0] = 1

        def shrunk(residual: np.ndarray, count: np.ndarray, prior: np.ndarray) -> np.ndarray:
            total = count + _COVARIANCE_TYING
            return (residual + _COVARIANCE_TYING * prior) / total[..., None, None]

        phones = _Scatter(*(self._pooled(own.sum(1)) for own in scatter))
        centers, residuals = phones.regressed(_shared_loadings(phones, strengths[0]), strengths)
        common = residuals.sum(0) / counts.sum() + _LEAST_VARIANCE * np.eye(size)
        spreads = shrunk(residuals, phones.design[:, 0, 0], common)
        strengths[0] = self.settings.tying
        weights, residuals = scatter.regressed(centers[self.parents, None], strengths)
        precisions = np.linalg.inv(shrunk(residuals, counts, spreads[self.parents, None]))
        visits = np.bincount(self.data.states, self.data.onsets, len(counts))
        arrays = (
            log_durations(visits, counts.sum(1)),
            np.log((counts + 1) / (counts + 1).sum(1, keepdims=True)),
            weights[..., 0],
            weights[..., 1:],
            precisions,
        )
        return Acoustics(*(np.ascontiguousarray(own, np.float32) for own in arrays))


def split_gaussians(model: Acoustics, size: int) -> Acoustics:
    """Halve each state's heaviest Gaussians until it has `size`, along their widest directions."""
    order = np.argsort(-model.log_weights, 1)
    count = size - order.shape[1]
    rows, chosen = np.arange(len(order))[:, None], np.hstack([order, order[:, :count]])
    log_weights, means, loadings, precisions = (own[rows, chosen] for own in model[1:])
    sizes, axes = np.linalg.eigh(precisions[:, :count])
    step = _SPLIT_STEP * axes[..., 0] / np.sqrt(sizes[..., :1])
    for half, sign in ((slice(count), -1), (slice(-count, None), 1)):
        means[:, half] += sign * step
        log_weights[:, half] -= np.log(2)
    return Acoustics(model.log_durations, log_weights, means, loadings, precisions)
