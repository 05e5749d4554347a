"""The sound around each frame, reduced to its principal components."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

type Cepstra = Float[np.ndarray, "frames cepstra"]

# Frames that are heard, counted from the present one. Movement runs a little ahead of its sound.
_OFFSETS = np.arange(-12, 13, 3) + 1
# Far frames and high cepstra count for less: with them, a model learns the training sentences.
_FRAME_WEIGHTS = np.exp(-abs(_OFFSETS - 1) / 3)
_HALF_WEIGHT_CEPSTRUM = 4


class Context(NamedTuple):
    """`limits` are the least and greatest cepstra of the training audio, beyond which a linear map
    would run wild. `basis` leads from a window to the components, and `readback` from those to the
    present frame.
    """

    center: Float[np.ndarray, " cepstra"]
    limits: Float[np.ndarray, "2 cepstra"]
    basis: Float[np.ndarray, "offsets cepstra components"]
    readback: Float[np.ndarray, "components cepstra"]

    @classmethod
    def learn(cls, recordings: Sequence[Cepstra], size: int) -> "Context":
        frames = np.concatenate(recordings)
        center, scale = frames.mean(0), frames.std(0) + 1e-6
        weights = np.outer(_FRAME_WEIGHTS, 1 / scale)
        weights /= 1 + np.arange(len(center)) / _HALF_WEIGHT_CEPSTRUM
        scatter, cross = np.zeros((weights.size,) * 2), np.zeros((weights.size, len(center)))
        for cepstra in recordings:
            windows = np.hstack(_neighbours(cepstra - center)) * weights.ravel()
            scatter += windows.T @ windows
            cross += windows.T @ (cepstra - center)
        squares, axes = (part[..., ::-1][..., :size] for part in np.linalg.eigh(scatter))
        return cls(
            center,
            np.stack([frames.min(0), frames.max(0)]),
            weights[..., None] * axes.reshape(*weights.shape, -1),
            axes.T @ cross / (abs(squares[:, None]) + 1e-6),
        )

    @property
    def size(self) -> int:
        return len(self.readback)

    def encode(self, cepstra: Cepstra) -> Float[np.ndarray, "frames components"]:
        neighbours = _neighbours(cepstra.clip(*self.limits) - self.center)
        return np.hstack(neighbours) @ self.basis.reshape(-1, self.size)

    def decode(self, components: Float[np.ndarray, "frames components"]) -> Cepstra:
        return (self.center + components @ self.readback).clip(*self.limits)


def _neighbours(cepstra: Cepstra) -> list[Cepstra]:
    """Smoothed copies at each offset, with the end frames repeated."""
    frames = np.arange(len(cepstra))

    def shifted(values: Cepstra, offset: int) -> Cepstra:
        return values[(frames + offset).clip(0, len(frames) - 1)]

    smooth = cepstra
    for _ in range(2):
        smooth = (shifted(smooth, -1) + 2 * smooth + shifted(smooth, 1)) / 4
    return [shifted(smooth, offset) for offset in _OFFSETS.tolist()]
