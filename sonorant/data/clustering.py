"""k-means, for codebooks and for starting fits."""

import numpy as np
from jaxtyping import Float, Int

_SAMPLE_PER_CLUSTER = 256
_ITERATIONS = 10


def kmeans(
    rng: np.random.Generator,
    points: Float[np.ndarray, "points features"],
    count: int,
    runs: int = 3,
) -> Float[np.ndarray, "clusters features"]:
    """Up to `count` centres: the best of some k-means++ `runs` on a sample of the points."""
    size = min(len(points), _SAMPLE_PER_CLUSTER * count)
    sample = points[rng.choice(len(points), size, replace=False)].astype(np.float64)
    return min((_lloyd(rng, sample, count) for _ in range(runs)), key=lambda run: run[0])[1]


def _lloyd(rng: np.random.Generator, points: np.ndarray, count: int) -> tuple[float, np.ndarray]:
    """A cost and centres. SciPy's takes longer to import than a small fit takes to run."""
    chosen: list[np.ndarray] = []
    gaps = np.ones(len(points))
    while len(chosen) < count and gaps.any():
        chosen.append(points[np.searchsorted(gaps.cumsum(), rng.random() * gaps.sum(), "right")])
        offsets = points - chosen[-1]
        squares = np.einsum("pf,pf->p", offsets, offsets)
        gaps = np.minimum(gaps, squares) if len(chosen) > 1 else squares
    if not gaps.any():
        return 0.0, np.unique(chosen, axis=0)
    centers = np.array(chosen)
    for _ in range(_ITERATIONS):
        costs = np.square(centers).sum(1) / 2 - points @ centers.T
        members = costs.argmin(1) == np.arange(count)[:, None]
        sizes = members.sum(1, keepdims=True)
        # An emptied cluster keeps its last centre.
        centers = np.where(
            sizes > 0, members.astype(float) @ points / np.maximum(sizes, 1), centers
        )
    return costs.min(1).sum(), centers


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
