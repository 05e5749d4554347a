"""A first guess at the units of speech: cut it into segments, and cluster those."""

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from sonorant.data.batch import Batch
from sonorant.data.clustering import cluster
from sonorant.inference.guesses import ranks_by_size

# Change has to pass its surroundings by this log ratio in order to favour a boundary.
_NEUTRAL_CHANGE, _LEAST_CUE = 0.12, -0.07
_SEGMENTS_PER_UNIT = 30
_ROUNDS, _BALANCING_STEPS = 20, 3
# As a share of the segments' variance: how near clusters must be to share a speaker's offset.
_NEIGHBOURHOOD = 0.4
_PRIOR_SEGMENTS = 3


def lasting_features(
    frames: Float[np.ndarray, "frames features"], positions: int
) -> Float[np.ndarray, " features"]:
    """A weight for each feature, by how much of it lasts as long as a short unit."""
    frames, lag = np.nan_to_num(frames[:50_000]), positions + 1
    correlations = (frames[lag:] * frames[:-lag]).sum(0) / ((frames**2).sum(0) + 1e-9)
    return np.sqrt(correlations.clip(0.01))


def boundary_cues(
    frames: Float[np.ndarray, "frames features"], positions: int
) -> Float[np.ndarray, " frames"]:
    """How far the change into each frame stands out from that around it; zero near gaps."""
    reach = positions - 1
    weighted = frames * lasting_features(frames, positions)
    weighted = np.pad(weighted, ((reach, reach), (0, 0)), "edge")
    means = sliding_window_view(weighted, reach, axis=0).mean(-1)
    change = np.linalg.norm(means[reach:-1] - means[: -reach - 1], axis=1) + 1e-3
    around = sliding_window_view(np.pad(change, positions, "edge"), 2 * positions + 1).mean(-1)
    return np.nan_to_num(np.log(change / around) - _NEUTRAL_CHANGE)


def guess_units(
    rng: np.random.Generator, batch: Batch, most_units: int, positions: int
) -> Int[np.ndarray, "rows frames"]:
    """Units by falling size. Each row is one speaker's, and the input is the `boundary_cues`."""
    from scipy.signal import find_peaks

    valid = np.asarray(batch.valid)
    frames = np.nan_to_num(np.asarray(batch.values)[valid], nan=0).astype(float)
    peaks = find_peaks(np.asarray(batch.inputs)[valid, 0], _LEAST_CUE, distance=positions)[0]
    begins = np.union1d(peaks, np.flatnonzero(np.asarray(batch.starts)[valid]))
    if positions < 3:
        # Frames this slow have phones of one or two, which peaks of change would run together.
        begins = np.arange(len(frames))
    sizes = np.diff(np.r_[begins, len(frames)])
    means = np.add.reduceat(frames, begins) / sizes[:, None] * lasting_features(frames, positions)
    count = min(most_units, max(len(peaks) // _SEGMENTS_PER_UNIT, 2))
    found = _shared_clusters(rng, means, np.nonzero(valid)[0][begins], count)
    rank = ranks_by_size(np.bincount(found, sizes))
    units = np.zeros(valid.shape, np.int32)
    units[valid] = np.repeat(rank[found], sizes)
    return units


def _shared_clusters(
    rng: np.random.Generator,
    points: Float[np.ndarray, "segments features"],
    speakers: Int[np.ndarray, " segments"],
    count: int,
) -> Int[np.ndarray, " segments"]:
    """Clusters that all speakers use about as often, each with offsets of their own.

    Plain k-means gives men and women different vowels, which no later step can join, since a
    speaker's vector is learnt only from the units that speakers share.
    """
    shares = np.eye(count)[cluster(rng, points, count, runs=1)]
    members = [np.flatnonzero(speakers == speaker) for speaker in np.unique(speakers)]
    favour = np.ones((len(members), count))
    width = 2 * _NEIGHBOURHOOD * points.var(0).sum() + 1e-12
    for _ in range(_ROUNDS):
        sizes = shares.sum(0) + 1e-9
        centers = shares.T @ points / sizes[:, None]
        near = np.exp(-_squared_distances(centers, centers) / width)
        distances = np.empty_like(shares)
        for own in members:
            used = shares[own].sum(0)
            pull = near @ (shares[own].T @ points[own] - used[:, None] * centers)
            offsets = pull / (near @ used + _PRIOR_SEGMENTS)[:, None]
            distances[own] = _squared_distances(points[own], centers + offsets)
        variance = (distances * shares).sum() / points.size + 1e-12
        likelihoods = np.exp((distances.min(1, keepdims=True) - distances) / (2 * variance))
        for own, weights in zip(members, favour, strict=True):
            expected = len(own) * sizes / len(points)
            for _ in range(_BALANCING_STEPS):
                joint = likelihoods[own] * weights
                joint = joint / joint.sum(1, keepdims=True)
                shares[own] = joint
                weights *= (expected + 0.5) / (joint.sum(0) + 0.5)
    return shares.argmax(1)


def _squared_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    squares = (points**2).sum(1)[:, None] + (centers**2).sum(1)[None] - 2 * points @ centers.T
    return np.maximum(squares, 0)
