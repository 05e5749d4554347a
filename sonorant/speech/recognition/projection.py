"""A learnt projection of stacked frames, by linear discriminant analysis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.speech.recognition.acoustics import Frames, States

_REACH, _MOST_FEATURES = 3, 40
_RIDGE = 1e-4


def _stacked(frames: Frames, reach: int) -> Frames:
    around = np.arange(len(frames))[:, None] + np.arange(-reach, reach + 1)
    return frames[around.clip(0, len(frames) - 1)].reshape(len(frames), -1)


class Projection(NamedTuple):
    """`weights` take the first columns of each frame and of those on either side."""

    weights: Float[np.ndarray, "neighbours columns features"]

    @classmethod
    def learnt(
        cls, frames: Sequence[Frames], paths: Sequence[States], columns: int
    ) -> "Projection":
        """The directions that best tell the states apart, with unit variance within a state."""
        size, states = (2 * _REACH + 1) * columns, max(path.max() for path in paths) + 1
        scatter, sums = np.zeros((size, size)), np.zeros((states, size))
        for own, path in zip(frames, paths, strict=True):
            stack = _stacked(own[:, :columns], _REACH)
            scatter += stack.T @ stack
            seen = np.unique(path)
            sums[seen] += (seen[:, None] == path).astype(np.float32) @ stack
        counts = np.bincount(np.concatenate(paths))
        means, center = sums / counts.clip(1)[:, None], sums.sum(0) / counts.sum()
        within = (scatter - sums.T @ means) / counts.sum() + _RIDGE * np.eye(size)
        whitener = np.linalg.inv(np.linalg.cholesky(within)).T
        between = np.sqrt(counts)[:, None] * (means - center) @ whitener
        kept = min(_MOST_FEATURES, size, np.count_nonzero(counts) - 1)
        directions = np.linalg.eigh(between.T @ between)[1][:, ::-1][:, :kept]
        return cls((whitener @ directions).reshape(-1, columns, kept).astype(np.float32))

    def apply(self, frames: Frames) -> Frames:
        neighbours, columns, features = self.weights.shape
        return _stacked(frames[:, :columns], neighbours // 2) @ self.weights.reshape(-1, features)

    def offsets(self, columns: int) -> Float[np.ndarray, "features columns"]:
        """What a steady offset in each of the first `columns` becomes."""
        return self.weights.sum(0)[:columns].T
