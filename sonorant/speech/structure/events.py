"""Speech as a few Gaussian events, and its structure: the distances between them.

Each covariance has a prior in proportion to that of all the frames, and no fixed floor, so
everything here commutes with an invertible affine map of the frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from sonorant.data.labels import Label
from sonorant.inference.part import check_count
from sonorant.runtime.notices import listing

# The prior expects an event to have this share of the covariance of all the frames.
PRIOR_SHARE = 0.1
_LEAST_CORRELATION_EIGENVALUE = 1e-12


def prior_frames(size: int) -> int:
    return size + 2


def covariance_of(frames: Float[np.ndarray, "frames features"], name: str) -> np.ndarray:
    """The covariance of the frames, which must not be singular."""
    if not np.isfinite(frames).all():
        raise ValueError(f"{name}: a structure needs frames with no missing values")
    if len(frames) > frames.shape[1] and np.ptp(frames, axis=0).all():
        covariance = np.atleast_2d(np.cov(frames.T, bias=True))
        scale = np.sqrt(covariance.diagonal())
        if (
            np.linalg.eigvalsh(covariance / np.outer(scale, scale))[0]
            > _LEAST_CORRELATION_EIGENVALUE
        ):
            return covariance
    raise ValueError(
        f"{name}: is too short or too steady for a structure, since its {len(frames)} frames do "
        f"not vary in all {frames.shape[1]} dimensions"
    )


def bhattacharyya(
    first_mean: Float[np.ndarray, "*#batch size"],
    first_covariance: Float[np.ndarray, "*#batch size size"],
    second_mean: Float[np.ndarray, "*#batch size"],
    second_covariance: Float[np.ndarray, "*#batch size size"],
) -> Float[np.ndarray, " *batch"]:
    """Compute the Bhattacharyya distance between two Gaussians, -log ∫ √(pq).

    An invertible affine map of both leaves it unchanged. Leading axes broadcast.

    Args:
        first_mean: The mean of p, with shape (..., size).
        first_covariance: Its covariance, with shape (..., size, size).
        second_mean: The mean of q.
        second_covariance: Its covariance.

    Returns:
        The distances, with the leading shape.

    Example:
        ```python
        import numpy as np
        from sonorant.speech.structure import bhattacharyya

        print(bhattacharyya(np.zeros(2), np.eye(2), np.array([2.0, 0.0]), np.eye(2)))  # 0.5
        ```
    """
    middle, gap = (first_covariance + second_covariance) / 2, first_mean - second_mean
    apart = (gap * np.linalg.solve(middle, gap[..., None])[..., 0]).sum(-1) / 8
    both, first, second = (
        np.linalg.slogdet(part)[1] for part in (middle, first_covariance, second_covariance)
    )
    return np.maximum(apart + both / 2 - (first + second) / 4, 0)


def streams(size: int, width: int | None) -> np.ndarray:
    """The features in each block of `width` neighbours; by default one block holds them all."""
    check_count("width", size if width is None else width, most=size)
    return np.lib.stride_tricks.sliding_window_view(np.arange(size), width or size)


def _structures(means: np.ndarray, covariances: np.ndarray, width: int | None) -> np.ndarray:
    blocks, count = streams(means.shape[-1], width), len(means)
    means, covariances = means[:, blocks], covariances[:, blocks[:, :, None], blocks[:, None]]
    first, second = np.triu_indices(count, 1)
    distances = bhattacharyya(means[first], covariances[first], means[second], covariances[second])
    matrices = np.zeros((len(blocks), count, count))
    matrices[:, first, second] = matrices[:, second, first] = np.sqrt(distances).T
    return matrices


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """Speech as a few named Gaussians, whose distances from each other are its structure.

    `find_events` and `phone_events` make them from recordings, and `Events.of` from any frames.

    Attributes:
        names: The name of each event.
        means: Their means, with shape (events, features).
        covariances: Their covariances, with shape (events, features, features).
        counts: The number of frames in each, with shape (events,).
        levels: Their mean log energies, if known.
        timing: When each is heard, as (start, end, name), if they come from one recording.

    Example:
        ```python
        import numpy as np
        from sonorant.speech.structure import Events

        rng = np.random.default_rng(0)
        shares = np.eye(3).repeat(50, axis=0)
        frames = shares @ rng.normal(0, 3, (3, 4)) + rng.normal(size=(150, 4))
        events = Events.of(["a", "i", "u"], frames, shares)
        other_voice = Events.of(["a", "i", "u"], frames @ rng.normal(size=(4, 4)) + 5, shares)
        print(np.allclose(events.structure(), other_voice.structure()))  # True
        ```
    """

    names: tuple[str, ...]
    means: Float[np.ndarray, "events features"]
    covariances: Float[np.ndarray, "events features features"]
    counts: Float[np.ndarray, " events"]
    levels: Float[np.ndarray, " events"] | None = None
    timing: tuple[Label, ...] = ()

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        frames: Float[np.ndarray, "frames features"],
        shares: Float[np.ndarray, "frames events"],
        source: str = "the frames",
    ) -> "Events":
        """Estimate events from frames whose division among them is known.

        Each covariance is drawn towards a tenth of that of all the frames.

        Args:
            names: The name of each event.
            frames: Complete frames that vary in every dimension, with shape (frames, features).
            shares: Each frame's weight in each event, with shape (frames, events).
            source: What an error should call the frames.

        Returns:
            The events, with no levels or timing.
        """
        frames, strength = np.asarray(frames, float), prior_frames(frames.shape[1])
        prior, counts = strength * PRIOR_SHARE * covariance_of(frames, source), shares.sum(0)
        means = shares.T @ frames / counts[:, None]
        offsets = (frames[own > 0] - mean for own, mean in zip(shares.T, means, strict=True))
        scatters = [(o.T * own[own > 0]) @ o for o, own in zip(offsets, shares.T, strict=True)]
        return cls(
            tuple(names), means, (scatters + prior) / (counts + strength)[:, None, None], counts
        )

    def structure(self, width: int | None = None) -> Float[np.ndarray, "*streams events events"]:
        """Compute the square root of the Bhattacharyya distance between each two events.

        Args:
            width: If given, there is a matrix for each stream of this many neighbouring features.

        Returns:
            A matrix of shape (events, events), or with a `width` (streams, events, events).
        """
        matrices = _structures(self.means, self.covariances, width)
        return matrices[0] if width is None else matrices

    def vector(self, width: int | None = None) -> Float[np.ndarray, " entries"]:
        """Flatten the structure, for use as a feature vector.

        Args:
            width: The width of a stream, as for `structure`.

        Returns:
            The upper triangles of `structure`, end to end.
        """
        return self.structure(width)[..., *np.triu_indices(len(self), 1)].ravel()

    def draws(
        self, count: int = 200, width: int | None = None, seed: int = 0
    ) -> Float[np.ndarray, "count *streams events events"]:
        """Draw structures from the posterior, given each frame's event.

        Noise in the events adds to their distances, so the draws run high for short events.

        Args:
            count: The number of draws.
            width: The width of a stream, as for `structure`.
            seed: The seed of the draws.

        Returns:
            An array of shape (count, events, events), or with a `width` (count, streams, events,
                events).
        """
        from scipy.stats import invwishart

        check_count("count", count, 2, 10_000)
        rng, size = np.random.default_rng(seed), self.means.shape[1]
        totals = self.counts + prior_frames(size)
        drawn = [
            invwishart.rvs(total + size + 1, total * covariance, count, rng)
            for total, covariance in zip(totals, self.covariances, strict=True)
        ]
        covariances = np.stack(drawn, 1).reshape(count, len(self), size, size)
        noise = np.linalg.cholesky(covariances) @ rng.normal(size=(count, len(self), size, 1))
        means = self.means + noise[..., 0] / np.sqrt(self.counts)[:, None]
        matrices = np.array([_structures(*d, width) for d in zip(means, covariances, strict=True)])
        return matrices[:, 0] if width is None else matrices

    def only(self, names: Sequence[str]) -> "Events":
        """Choose some of the events.

        Args:
            names: The events to keep.

        Returns:
            Those events, in that order.
        """
        if unknown := [name for name in names if name not in self.names]:
            raise ValueError(
                f"there is no event {listing(unknown)}; there are {listing(self.names)}"
            )
        kept = [self.names.index(name) for name in names]
        return replace(
            self,
            names=tuple(names),
            means=self.means[kept],
            covariances=self.covariances[kept],
            counts=self.counts[kept],
            levels=None if self.levels is None else self.levels[kept],
            timing=tuple(label for label in self.timing if label.text in names),
        )

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Events({len(self)} in {self.means.shape[1]} dimensions: {listing(self.names)})"
