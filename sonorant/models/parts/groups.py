"""A vector for each speaker, subject or device, by which all of an emission's means shift."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from sonorant.data.batch import Batch
from sonorant.distributions.blocks import Regressor, Space
from sonorant.distributions.group_effects import Belief
from sonorant.inference.part import Part, check_count, check_positive


class GroupVector(Part):
    """A vector for each speaker, subject or device, by which all of an emission's means shift.

    Each group's vector is standard normal, and adds the parameter `loadings` times itself to the
    mean. Groups are those of `sonorant.load(..., groups=...)`, and otherwise each sequence is its
    own. `ivectors` gives the vectors of a fit.

    Attributes:
        rank: The size of the vector.
        spread: The variance that a mean is expected to have among groups, as a share of the data's.

    Example:
        ```python
        from sonorant.models import GroupVector, SwitchingLDS

        model = SwitchingLDS(3, 2, groups=GroupVector(rank=4, spread=0.1))
        ```
    """

    rank: int = 2
    spread: float = 0.2

    def __check_init__(self) -> None:
        check_count("rank", self.rank, most=500)
        check_positive("spread", self.spread)

    def regressor(self, axis: str = "latent") -> Regressor:
        return Regressor("loadings", Space.latent(self.rank, axis), self.rank / self.spread)

    def guess(
        self, rng: np.random.Generator, batch: Batch, states: Int[np.ndarray, "rows frames"]
    ) -> Belief:
        seen = _seen(batch)
        occupancy, sums = np.zeros((2, len(states), states.max() + 1, seen.shape[-1]))
        places = np.arange(len(states))[:, None], states
        np.add.at(occupancy, places, seen)
        np.add.at(sums, places, np.where(seen, batch.values, 0))
        return principal_belief(rng, occupancy, sums, self.rank)


def as_groups(value: Any) -> GroupVector | None:
    """A number is the `rank`."""
    return value if value is None or isinstance(value, GroupVector) else GroupVector(value)


def _seen(batch: Batch) -> np.ndarray:
    return ~np.isnan(np.asarray(batch.values)) & np.asarray(batch.valid)[..., None]


def without_group_means(batch: Batch) -> Batch:
    """Or else a first guess would find groups, and not states."""
    seen = _seen(batch)
    sums = np.where(seen, batch.values, 0).sum(1, keepdims=True)
    means = sums / np.maximum(seen.sum(1, keepdims=True), 1)
    return batch._replace(values=(np.asarray(batch.values) - means).astype(batch.values.dtype))


def principal_belief(
    rng: np.random.Generator,
    occupancy: Float[np.ndarray, "groups states #features"],
    sums: Float[np.ndarray, "groups states features"],
    rank: int,
) -> Belief:
    """A first belief: the whitened principal components of how each group's means are offset.

    Directions beyond those that the groups span get noise, since zero is a fixed point.
    """
    offsets = (sums - occupancy * sums.sum(0) / (occupancy.sum(0) + 1e-9)) / (occupancy + 10)
    offsets = offsets.reshape(len(offsets), -1)
    scores, sizes, _ = np.linalg.svd(offsets - offsets.mean(0), full_matrices=False)
    found = min(rank, int((sizes > 1e-6 * sizes[0]).sum()))
    vectors = 0.1 * rng.normal(size=(len(offsets), rank))
    vectors[:, :found] = np.sqrt(len(offsets)) * scores[:, :found]
    doubt = np.diag(np.where(np.arange(rank) < found, 0.05, 1.0))
    return {"ivector": vectors, "ivector_covariances": np.tile(doubt, (len(offsets), 1, 1))}


def with_group_variances(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Any rotation of the vectors is as good, so only the variance that `loadings` give counts."""
    kept = {name: values for name, values in draws.items() if name != "loadings"}
    if "loadings" in draws:
        kept["group_variances"] = (draws["loadings"] ** 2).sum(-1)
    return kept
