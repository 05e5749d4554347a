"""The map from the data's own units to those in which models work."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.clustering import kmeans, nearest
from sonorant.data.dataset import Dataset
from sonorant.data.notices import listing, notify


class Encoding(NamedTuple):
    """Standardisation, followed by vector quantisation if there is a `codebook`.

    It is applied in float64, so neither offsets nor units reach a float32 computation. `noise` is
    the variance from one frame to the next, in standard units; default priors take their scale
    from it, so that states far narrower than the data's whole range are still resolved.
    """

    center: Float[np.ndarray, " features"]
    scale: Float[np.ndarray, " features"]
    noise: Float[np.ndarray, " features"]
    codebook: Float[np.ndarray, "symbols features"] | None = None

    @property
    def num_features(self) -> int:
        return len(self.center)

    def apply(self, frames: Float[np.ndarray, "frames features"]) -> np.ndarray:
        standard = (frames - self.center) / self.scale
        if self.codebook is None:
            return standard
        symbols = np.where(np.isnan(frames).all(1), np.nan, nearest(standard, self.codebook))
        return symbols[:, None]

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Back to the data's units. A symbol becomes its codebook vector."""
        if self.codebook is not None:
            values = self.codebook[values[..., 0].astype(int)]
        return values * self.scale + self.center

    def log_jacobian(self, frames: Float[np.ndarray, "frames features"]) -> np.ndarray:
        """What each frame's log density gains on returning to the data's units."""
        if self.codebook is not None:
            return np.zeros(len(frames))
        return -(~np.isnan(frames) @ np.log(self.scale))


def identity(num_features: int) -> Encoding:
    return Encoding(np.zeros(num_features), np.ones(num_features), np.ones(num_features))


def standardize(data: Dataset) -> Encoding:
    """The Encoding that gives each feature mean 0 and variance 1."""
    frames = np.concatenate(data.sequences)
    seen = ~np.isnan(frames)
    if not seen.any():
        raise ValueError("every value in the data is missing")
    count = np.maximum(seen.sum(0), 1)
    center = frames.sum(0, np.float64, where=seen) / count
    deviations = np.where(seen, frames - center, 0)
    # Dividing first keeps the squares within range in any units.
    reach = np.maximum(abs(deviations).max(0), np.finfo(float).tiny)
    deviations /= reach
    scale = reach * np.sqrt(np.einsum("tf,tf->f", deviations, deviations) / count)
    varies = np.fmax.reduce(frames) > np.fmin.reduce(frames)
    scale = np.where(varies, scale, 1)
    _report_degenerate(data.feature_names, seen, varies, deviations)
    stride = 1 + len(frames) // 20_000
    steps = (frames[1::stride].astype(float) - frames[:-1:stride]) / scale
    return Encoding(center, scale, np.array([_step_variance(column) for column in steps.T]))


def quantize(data: Dataset, num_symbols: int) -> Encoding:
    """Standardise, then learn a codebook by k-means. The same data gives the same codebook."""
    encoding = standardize(data)
    frames = np.nan_to_num(encoding.apply(np.concatenate(data.sequences)))
    return encoding._replace(codebook=kmeans(np.random.default_rng(0), frames, num_symbols))


def _step_variance(steps: np.ndarray) -> float:
    """A variance from the median step, which jumps between states hardly move."""
    sizes = abs(steps[abs(steps) > 0])
    # The median of |a - b| for independent standard normals is 0.954.
    return float(np.clip((np.median(sizes) / 0.954) ** 2, 1e-10, 1)) if len(sizes) > 8 else 1.0


def _report_degenerate(
    names: Sequence[str], seen: np.ndarray, varies: np.ndarray, deviations: np.ndarray
) -> None:
    def report(flags: np.ndarray, what: str) -> None:
        if flags.any():
            columns = listing([name for name, flag in zip(names, flags, strict=True) if flag])
            notify(f"{what}: {columns}. Only the prior keeps the fit finite there.")

    report(~seen.any(0), "Never observed")
    if len(seen) > 1:
        report(seen.any(0) & ~varies, "Constant")
    complete = deviations[:: 1 + len(seen) // 20_000][seen[:: 1 + len(seen) // 20_000].all(1)]
    if len(complete) > len(names) + 1:
        complete = (complete - complete.mean(0))[:, varies]
        unexplained = abs(np.linalg.qr(complete, "r").diagonal())
        dependent = np.zeros(len(names), bool)
        dependent[varies] = unexplained < 1e-6 * np.linalg.norm(complete, axis=0)
        report(dependent, "A copy or linear combination of earlier columns")
