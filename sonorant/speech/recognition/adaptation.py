"""Ways to move the means towards a new speaker, or a speaker's frames towards the means."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sonorant.speech.recognition.acoustics import Acoustics, Counts, Frames, Means, States, by_state

_TRANSFORM_STEPS = 8


def map_means(model: Acoustics, counts: Counts, strength: float) -> Means:
    """Each mean moves alone, against a prior worth `strength` frames."""
    return (strength * model.means + counts.sums) / (strength + counts.occupancy[..., None])


def _variances(model: Acoustics) -> Means:
    """Of each feature given the others, for the methods that take features one by one."""
    return 1 / model.precisions.diagonal(0, -2, -1)


def mllr_means(model: Acoustics, counts: Counts, strength: float) -> Means:
    """One affine map of all means, with a ridge of `strength` towards the identity."""
    inputs = np.concatenate([np.ones_like(model.means[..., :1]), model.means], -1)
    seen = counts.occupancy > 0
    occupancy, precision = counts.occupancy[seen][:, None], 1 / _variances(model)[seen]
    design = ((occupancy * precision).T[:, None] * inputs[seen].T) @ inputs[seen]
    pull = ((counts.sums[seen] - occupancy * model.means[seen]) * precision).T @ inputs[seen]
    change = np.linalg.solve(design + strength * np.eye(inputs.shape[-1]), pull[..., None])
    return model.means + inputs @ change[..., 0].T


def vector_posterior(
    model: Acoustics, counts: Counts, strength: float = 1.0
) -> tuple[Float[np.ndarray, " rank"], Float[np.ndarray, "rank rank"]]:
    """The mean and covariance of w, whose prior has precision `strength`."""
    seen, rank = counts.occupancy > 0, model.loadings.shape[-1]
    occupancy, loadings = counts.occupancy[seen][:, None], model.loadings[seen]
    shape = len(loadings) * loadings.shape[1], rank
    weighted = (model.precisions[seen] @ loadings).reshape(shape)
    counted = loadings * occupancy[..., None].astype(loadings.dtype)
    information = weighted.T @ counted.reshape(shape)
    pull = (counts.sums[seen] - occupancy * model.means[seen]).ravel() @ weighted
    covariance = np.linalg.inv(information + strength * np.eye(rank))
    return covariance @ pull, covariance


def supervector_means(model: Acoustics, counts: Counts, strength: float = 1.0) -> Means:
    """The posterior mean of the supervector."""
    vector, _ = vector_posterior(model, counts, strength)
    shifts = model.loadings.reshape(model.means.size, -1) @ vector.astype(model.loadings.dtype)
    return model.means + shifts.reshape(model.means.shape)


def with_channel(model: Acoustics, offsets: Float[np.ndarray, "features count"]) -> Acoustics:
    """The model whose vector also moves all means alike, along each of the `offsets`."""
    shared = np.broadcast_to(offsets, (*model.means.shape, offsets.shape[1]))
    return model._replace(loadings=np.concatenate([model.loadings, shared], -1, dtype=np.float32))


def widened(model: Acoustics) -> Acoustics:
    """The model if each frame had a vector of its own, which is then integrated out."""
    covariances = np.linalg.inv(model.precisions) + model.loadings @ model.loadings.mT
    return model._replace(precisions=np.linalg.inv(covariances))


def eigenvoices(
    model: Acoustics, speakers: Sequence[Counts], rank: int, strength: float
) -> Acoustics:
    """The principal components of the training speakers' MLLR supervectors."""
    voices = np.array([mllr_means(model, counts, strength) for counts in speakers], np.float32)
    center = voices.mean(0)
    offsets = (voices - center).reshape(len(voices), -1)
    whitened = offsets / np.sqrt(_variances(model)).ravel()
    directions = np.linalg.eigh(whitened @ whitened.T)[1][:, ::-1][:, :rank]
    loadings = offsets.T @ directions / len(voices) ** 0.5
    return model._replace(means=center, loadings=loadings.reshape(*center.shape, loadings.shape[1]))


def transformed(frames: Frames, transform: Float[np.ndarray, "features inputs"]) -> Frames:
    return frames @ transform[:, 1:].T + transform[:, 0]


def feature_transform(
    model: Acoustics, frames: Frames, states: States, strength: float
) -> Float[np.ndarray, "features inputs"]:
    """The likeliest affine map of one speaker's frames (fMLLR), with its offset first.

    A prior worth `strength` frames holds it near the identity. The objective is a quadratic plus
    the log determinant, and is climbed by conjugate gradients.
    """
    size, shares = frames.shape[1], model.shares(frames, states)
    inputs = np.column_stack([np.ones(len(frames), np.float32), frames])
    visits = list(by_state(states))
    seen = [state for state, _ in visits]
    scatters = np.concatenate(
        [(shares[own].T[:, None] * inputs[own].T) @ inputs[own] for _, own in visits]
    )
    precisions = model.precisions[seen].reshape(-1, size, size)
    pulls = (precisions @ model.means[seen].reshape(-1, size, 1))[..., 0]
    count, identity = len(frames), np.eye(size, size + 1, 1)
    sharpness = np.tensordot(scatters[:, 0, 0] / count, precisions, 1).astype(float)
    moments = scatters.sum(0, float)
    # The prior is the misfit of typical frames to their own untransformed values.
    typical = strength * (moments + strength * np.eye(size + 1)) / (count + strength)
    left, right = np.linalg.inv(sharpness), np.linalg.inv(moments + typical)

    def curvature(step: np.ndarray) -> np.ndarray:
        moved = (precisions.reshape(-1, size) @ step.astype(np.float32)).reshape(-1, size, size + 1)
        return (moved @ scatters).sum(0) + sharpness @ step @ typical

    transform, direction, before = identity, np.zeros_like(identity), np.inf
    slope = pulls.T @ scatters[:, 0] + sharpness @ identity @ typical - curvature(identity)
    for _ in range(_TRANSFORM_STEPS):
        inverse = np.linalg.inv(transform[:, 1:])
        gradient = slope + count * np.pad(inverse.T, ((0, 0), (1, 0)))
        natural = left @ gradient @ right
        steepness = (natural * gradient).sum()
        if steepness < 1e-6:
            break
        direction, before = natural + steepness / before * direction, steepness
        bend, turn = curvature(direction), inverse @ direction[:, 1:]
        # Newton's step, but never so long that the map could become singular.
        step = (direction * gradient).sum() / (
            (direction * bend).sum() + count * max((turn * turn.T).sum(), 0)
        )
        step = min(step, 0.5 / np.linalg.norm(turn, 2))
        transform, slope = transform + step * direction, slope - step * bend
    return transform.astype(np.float32)
