"""Ways to move the means towards a new speaker, all from the same counts."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from sonorant.speech.recognition.acoustics import Acoustics, Counts

type Means = Float[np.ndarray, "states components features"]


def map_means(model: Acoustics, counts: Counts, strength: float) -> Means:
    """Each mean moves alone, against a prior worth `strength` frames."""
    return (strength * model.means + counts.sums) / (strength + counts.occupancy[..., None])


def mllr_means(model: Acoustics, counts: Counts, strength: float) -> Means:
    """One affine map of all means, with a ridge of `strength` towards the identity."""
    inputs = np.concatenate([np.ones_like(model.means[..., :1]), model.means], -1)
    seen = counts.occupancy > 0
    occupancy, precision = counts.occupancy[seen][:, None], 1 / model.variances[seen]
    design = ((occupancy * precision).T[:, None] * inputs[seen].T) @ inputs[seen]
    pull = ((counts.sums[seen] - occupancy * model.means[seen]) * precision).T @ inputs[seen]
    change = np.linalg.solve(design + strength * np.eye(inputs.shape[-1]), pull[..., None])
    return model.means + inputs @ change[..., 0].T


def vector_posterior(
    model: Acoustics, counts: Counts, strength: float = 1.0, residual: float = np.inf
) -> tuple[Float[np.ndarray, " rank"], Float[np.ndarray, "rank rank"]]:
    """The mean and covariance of w, whose prior has precision `strength`.

    A finite `residual` integrates out a further offset to each mean, with the prior of `map_means`.
    """
    seen, rank = counts.occupancy > 0, model.loadings.shape[-1]
    occupancy = counts.occupancy[seen][:, None]
    precision = 1 / (model.variances[seen] * (1 + occupancy / residual))
    loadings = model.loadings[seen].reshape(precision.size, rank)
    information = loadings.T @ ((occupancy * precision).reshape(-1, 1) * loadings)
    pull = ((counts.sums[seen] - occupancy * model.means[seen]) * precision).ravel() @ loadings
    covariance = np.linalg.inv(information + strength * np.eye(rank))
    return covariance @ pull, covariance


def supervector_means(
    model: Acoustics, counts: Counts, strength: float = 1.0, residual: float = np.inf
) -> Means:
    """The posterior mean of the supervector."""
    vector, _ = vector_posterior(model, counts, strength, residual)
    shifts = model.loadings.reshape(model.means.size, -1) @ vector.astype(model.loadings.dtype)
    means = model.means + shifts.reshape(model.means.shape)
    return map_means(model._replace(means=means), counts, residual) if residual < np.inf else means


def eigenvoices(
    model: Acoustics, speakers: Sequence[Counts], rank: int, strength: float
) -> Acoustics:
    """The principal components of the training speakers' MLLR supervectors."""
    voices = np.array([mllr_means(model, counts, strength) for counts in speakers], np.float32)
    center = voices.mean(0)
    offsets = (voices - center).reshape(len(voices), -1)
    whitened = offsets / np.sqrt(model.variances).ravel()
    directions = np.linalg.eigh(whitened @ whitened.T)[1][:, ::-1][:, :rank]
    loadings = offsets.T @ directions / len(voices) ** 0.5
    return model._replace(means=center, loadings=loadings.reshape(*center.shape, loadings.shape[1]))
