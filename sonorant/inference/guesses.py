"""First guesses at which frames share a state."""

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.batch import Batch
from sonorant.data.clustering import cluster


def guess_states(
    rng: np.random.Generator,
    batch: Batch,
    descriptors: Float[np.ndarray, "rows frames size"],
    num_states: int,
    in_sequence: bool = False,
) -> Int[np.ndarray, "rows frames"]:
    """Cluster the frames by their descriptors, in agreement with any known labels.

    If `in_sequence`, states follow each other in order, so every sequence is cut into parts.
    """
    valid = np.asarray(batch.valid)
    points = descriptors[valid]
    if in_sequence:
        # The clock outweighs the descriptors by a random margin, so that restarts differ.
        progress = _progress(np.asarray(batch.starts)[valid])
        clock = progress * num_states * rng.uniform(0.5, 4) * np.sqrt(points.shape[1])
        found = cluster(rng, np.column_stack([points, clock]), num_states)
        sizes = np.bincount(found, minlength=num_states)
        times = np.bincount(found, progress, num_states) / np.maximum(sizes, 1)
        # Empty clusters come last.
        ranks = np.where(sizes > 0, times, 2).argsort(kind="stable").argsort()
    else:
        found = cluster(rng, points, num_states)
        ranks = ranks_by_size(np.bincount(found, minlength=num_states))
    found = ranks[found]
    if batch.labels is not None:
        found = agreeing_with(found, np.asarray(batch.labels)[valid], num_states)
    states = np.zeros(valid.shape, np.int32)
    states[valid] = found
    return states


def _progress(starts: np.ndarray) -> np.ndarray:
    """How far each frame is through its sequence, from 0 to 1."""
    sequence = np.cumsum(starts) - 1
    firsts, lengths = np.flatnonzero(starts), np.bincount(sequence)
    return (np.arange(len(starts)) - firsts[sequence]) / lengths[sequence]


def ranks_by_size(sizes: np.ndarray) -> np.ndarray:
    """A new number for each cluster: 0 for the largest, and so on."""
    return np.argsort(-sizes, kind="stable").argsort()


def agreeing_with(found: np.ndarray, known: np.ndarray, num_states: int) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment

    overlap = np.zeros((num_states, num_states))
    np.add.at(overlap, (found[known >= 0], known[known >= 0]), 1)
    return np.where(known >= 0, known, linear_sum_assignment(overlap, maximize=True)[1][found])


def local_mean(values: np.ndarray, width: int) -> np.ndarray:
    """The mean over a window of frames, along the second axis."""
    from scipy.ndimage import uniform_filter1d

    return uniform_filter1d(np.nan_to_num(values), int(width), axis=1)


def standard_frames(batch: Batch) -> Float[np.ndarray, "rows frames features"]:
    values = np.asarray(batch.values)
    frames = np.ma.masked_invalid(values[np.asarray(batch.valid)])
    return (values - frames.mean(0).filled(0)) / (frames.std(0).filled(0) + 1e-300)


def steady_descriptors(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Frames in units of their steps. States last, so features that change slowly say most."""
    frames = values[valid][:20_000]
    steps, deviations = np.nansum(np.diff(frames, axis=0) ** 2, 0), np.nansum(frames**2, 0)
    return values * np.sqrt((deviations + 1e-9) / (steps + 1e-3 * deviations + 1e-9))


def with_local_slopes(
    rng: np.random.Generator, descriptors: np.ndarray, batch: Batch, inputs: np.ndarray
) -> np.ndarray:
    """Also how the values follow the inputs within a window, for states that differ in that."""
    values, inputs = standard_frames(batch), standard_frames(batch._replace(values=inputs))
    products = (values[..., :6, None] * inputs[..., None, :]).reshape(*values.shape[:2], -1)
    slopes = local_mean(products, int(rng.choice([5, 11, 21])))
    groups = [np.nan_to_num(descriptors), slopes]
    sizes = [own[np.asarray(batch.valid)].var(0).sum() + 1e-12 for own in groups]
    weights = np.sqrt(rng.dirichlet(np.ones(2)) / sizes)
    return np.concatenate([own * weight for own, weight in zip(groups, weights, strict=True)], -1)


def motion_descriptors(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """Where a window of frames lies, how fast it moves and which way it turns."""
    width = int(rng.choice([5, 11, 21]))
    steps = np.nan_to_num(np.diff(values, axis=1, prepend=values[:, :1]))
    level = local_mean(values, width)
    few = np.nan_to_num(values)[..., :6]
    turning = local_mean(
        (steps[..., :6, None] * few[..., None, :]).reshape(*few.shape[:2], -1), width
    )
    turning /= local_mean((few**2).sum(-1, keepdims=True), width) + 1e-6
    speed = np.log(np.maximum(local_mean(steps**2, width), 0) + 1e-2 * steps.var() + 1e-12)
    groups = [group - group.mean((0, 1)) for group in (level, speed, turning)]
    weights = rng.dirichlet(np.ones(len(groups)))
    sizes = [(group**2).sum(-1).mean() + 1e-12 for group in groups]
    scaled = [own * np.sqrt(w / size) for own, w, size in zip(groups, weights, sizes, strict=True)]
    return np.concatenate(scaled, -1)
