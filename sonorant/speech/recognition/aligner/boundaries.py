"""The posterior of each boundary, given a first alignment.

Each boundary may move among the short frames nearby. A phone is one Gaussian over those frames with
a log-normal duration, and a boundary is likelier where the spectrum changes fast. The boundaries
form a chain, so forward-backward gives each one's posterior.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.utterances import DETAIL
from sonorant.speech.recognition.acoustics import Frames, by_state, log_total

# In short frames: how far a boundary may move, and the stretch on either side whose change counts.
_REACH, _CHANGE_FRAMES = 8, 2
_FRAME_WEIGHT, _CHANGE_WEIGHT = 0.1, 1.0
# The priors' strengths: in frames for means and covariances, and in phones for durations.
_MEAN_TYING, _COVARIANCE_TYING, _DURATION_TYING = 1.0, 200.0, 5.0
_DURATION_VARIANCE = 0.2
# The posterior knows nothing of how people's conventions differ from the model's. So its variance
# is scaled, and a further one in square seconds is added.
_VARIANCE_SCALE, _ADDED_VARIANCE = 1.5, 0.006**2
_HALF_WIDTH_OF_90_PERCENT = 1.645
_IMPOSSIBLE = -1e4


class Segmentation(NamedTuple):
    """An utterance's short frames, its phones by number with 0 for a pause, and their edges.

    `origin` and `hop` place the frames: the first begins at `origin`, on the clock of the edges.
    """

    frames: Frames
    phones: Int[np.ndarray, " phones"]
    edges: Float[np.ndarray, " phones+1"]
    origin: float
    hop: float

    @classmethod
    def of(cls, frames: Frames, phones: np.ndarray, edges: np.ndarray, rate: int) -> "Segmentation":
        first, second = DETAIL.times(2, rate)
        return cls(frames, phones, edges, edges[0] + first - (second - first) / 2, second - first)

    def positions(self) -> Int[np.ndarray, " phones+1"]:
        """The first frame after each edge."""
        inner = np.round((self.edges[1:-1] - self.origin) / self.hop).astype(int)
        return np.r_[0, inner.clip(0, len(self.frames)), len(self.frames)]


class BoundaryModel(NamedTuple):
    """By phone, after silence. The last is for garbage, and has the moments of all speech.

    `whiteners` standardise a frame's offset from its mean. Durations are in short frames.
    """

    means: Float[np.ndarray, "phones cepstra"]
    whiteners: Float[np.ndarray, "phones cepstra cepstra"]
    log_duration_means: Float[np.ndarray, " phones"]
    log_duration_variances: Float[np.ndarray, " phones"]

    @classmethod
    def learnt(cls, segmentations: Sequence[Segmentation], count: int) -> "BoundaryModel":
        """For `count` phones, silence and garbage among them."""
        width = segmentations[0].frames.shape[1]
        scatter, logs = np.zeros((count, width + 1, width + 1)), np.zeros((count, 3))
        for own in segmentations:
            lengths = np.diff(own.positions())
            for phone, frames in by_state(np.repeat(own.phones, lengths)):
                inputs = np.pad(own.frames[frames], ((0, 0), (1, 0)), constant_values=1)
                scatter[phone] += inputs.T @ inputs
            np.add.at(logs, own.phones, np.log(lengths.clip(1))[:, None] ** np.arange(3))
        scatter[-1], sizes = scatter[1:].sum(0), scatter[:, :1, :1]
        means = scatter[:, 1:, :1] / (sizes + _MEAN_TYING)
        residuals = scatter[:, 1:, 1:] - means @ scatter[:, :1, 1:]
        common = residuals[:-1].sum(0) / sizes[:-1].sum() + 1e-3 * np.eye(width)
        covariances = (residuals + _COVARIANCE_TYING * common) / (sizes + _COVARIANCE_TYING)
        usual = logs[1:, 1].sum() / max(logs[1:, 0].sum(), 1)
        logs += _DURATION_TYING * np.array([1, usual, usual**2 + _DURATION_VARIANCE])
        center, square = logs[:, 1:].T / logs[:, 0]
        whiteners = np.linalg.inv(np.linalg.cholesky(covariances)).mT
        arrays = means[..., 0], whiteners, center, square - center**2
        return cls(*(own.astype(np.float32) for own in arrays))

    def refined(self, first: Segmentation) -> Float[np.ndarray, "phones+1 3"]:
        """Each edge's posterior mean, and the low and high ends of its 90% interval."""
        size, shifts = len(first.frames), np.arange(-_REACH, _REACH + 1)
        candidates = first.positions()[:, None] + shifts
        allowed = (candidates > 0) & (candidates < size)
        allowed[[0, -1]] = shifts == 0
        evidence = self._evidence(first, candidates.clip(0, size))
        shares = _posterior(
            np.where(allowed, evidence, 100 * _IMPOSSIBLE),
            self._durations(first.phones, candidates),
        )
        times = first.origin + first.hop * candidates
        means = (shares * times).sum(1)
        variances = (shares * (times - means[:, None]) ** 2).sum(1)
        half = _HALF_WIDTH_OF_90_PERCENT * np.sqrt(_VARIANCE_SCALE * variances + _ADDED_VARIANCE)
        means[[0, -1]], half[[0, -1]] = first.edges[[0, -1]], 0
        if not (np.diff(means) > first.hop / 100).all():
            # The phones outnumber the short frames.
            means = first.edges
        return np.column_stack([means, means - half, means + half]).clip(*first.edges[[0, -1]])

    def _evidence(self, first: Segmentation, candidates: np.ndarray) -> np.ndarray:
        """The log likelihood of each candidate, up to a constant for its boundary."""
        frames, evidence = first.frames, np.zeros(candidates.shape)
        passed = frames[candidates[1:-1, :-1].clip(max=len(frames) - 1)]
        # A later boundary hands frames from the phone after it to the phone before.
        gains = self._scores(passed, first.phones[:-1]) - self._scores(passed, first.phones[1:])
        evidence[1:-1, 1:] = _FRAME_WEIGHT * gains.cumsum(1)
        padded = np.pad(frames @ self.whiteners[-1], ((_CHANGE_FRAMES,) * 2, (0, 0)), "edge")
        sums = np.lib.stride_tricks.sliding_window_view(padded, _CHANGE_FRAMES, axis=0).sum(-1)
        change = np.square(sums[_CHANGE_FRAMES:] - sums[:-_CHANGE_FRAMES]).sum(1)
        return evidence + _CHANGE_WEIGHT * np.log(change + 1e-3)[candidates]

    def _scores(
        self, frames: Float[np.ndarray, "edges passed cepstra"], phones: np.ndarray
    ) -> np.ndarray:
        white = (frames - self.means[phones, None]) @ self.whiteners[phones]
        scale = np.log(self.whiteners.diagonal(0, 1, 2)).sum(1)
        return scale[phones, None] - np.square(white).sum(-1) / 2

    def _durations(self, phones: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """The log probability of each phone's length, by its start and its end."""
        lengths = (candidates[1:, None, :] - candidates[:-1, :, None]).astype(np.float32)
        logs = np.log(lengths.clip(1))
        center, spread = (own[phones, None, None] for own in self[2:])
        timed = ((phones > 0) & (phones < len(self.means) - 1))[:, None, None]
        return np.where(
            lengths > 0, timed * (-((logs - center) ** 2) / (2 * spread) - logs), _IMPOSSIBLE
        )


def _posterior(
    evidence: Float[np.ndarray, "edges candidates"],
    pairs: Float[np.ndarray, "phones candidates candidates"],
) -> Float[np.ndarray, "edges candidates"]:
    forward, backward = evidence.copy(), np.zeros_like(evidence)
    for index, pair in enumerate(pairs):
        forward[index + 1] += log_total(forward[index, :, None] + pair, 0)
    for index in reversed(range(len(pairs))):
        backward[index] = log_total(pairs[index] + backward[index + 1] + evidence[index + 1], 1)
    joint = forward + backward
    return np.exp(joint - log_total(joint, 1)[:, None])
