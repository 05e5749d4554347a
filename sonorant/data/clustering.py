"""k-means, for codebooks and for starting fits."""

import warnings

import numpy as np
from jaxtyping import Float, Int

_SAMPLE_PER_CLUSTER = 256


def kmeans(
    rng: np.random.Generator,
    points: Float[np.ndarray, "points features"],
    count: int,
    runs: int = 3,
) -> Float[np.ndarray, "clusters features"]:
    """Up to `count` centres: the best of some k-means++ `runs` on a sample of the points."""
    from scipy.cluster.vq import kmeans2, vq

    size = min(len(points), _SAMPLE_PER_CLUSTER * count)
    sample = points[rng.choice(len(points), size, replace=False)].astype(np.float64)
    distinct = np.unique(sample, axis=0)
    if len(distinct) <= count:
        return distinct
    with warnings.catch_warnings():
        # An emptied cluster keeps its last centre, which serves as well.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        found = [kmeans2(sample, count, minit="++", rng=rng)[0] for _ in range(runs)]
    return min(found, key=lambda centers: np.square(vq(sample, centers)[1]).sum())


def nearest(
    points: Float[np.ndarray, "points features"], centers: Float[np.ndarray, "clusters features"]
) -> Int[np.ndarray, " points"]:
    """Each point's nearest centre, judged by the features that it has."""
    seen = ~np.isnan(points)
    centers = centers.astype(points.dtype)
    return (seen @ np.square(centers).T / 2 - np.where(seen, points, 0) @ centers.T).argmin(1)


def cluster(
    rng: np.random.Generator,
    points: Float[np.ndarray, "points features"],
    count: int,
    runs: int = 3,
) -> Int[np.ndarray, " points"]:
    """A k-means label for each point. Features are taken to be centred, and may be missing."""
    seen = ~np.isnan(points)
    complete = seen[:, seen.any(0)].all(1)
    usable = points[complete] if complete.sum() >= 10 * count else points
    return nearest(points, kmeans(rng, np.nan_to_num(usable), count, runs))
