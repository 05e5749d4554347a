"""The map from the data's own units to those in which models work."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.clocks import rises_evenly
from sonorant.data.clustering import kmeans, nearest
from sonorant.data.dataset import Dataset
from sonorant.data.notices import listing, notify

_BLOCK_VALUES = 250_000
_SAMPLE_FRAMES = 20_000
_CODEBOOK_FRAMES = 1_000_000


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
    count, total = np.zeros((2, data.num_features))
    low, high = np.full((2, data.num_features), np.nan)
    for block in _blocks(data):
        seen = ~np.isnan(block)
        count += seen.sum(0)
        total += block.sum(0, np.float64, where=seen)
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
    if not count.any():
        raise ValueError("every value in the data is missing")
    center, varies = total / np.maximum(count, 1), high > low
    # Dividing first keeps the squares within range in any units.
    reach = np.where(varies, np.maximum(high - center, center - low), 1)
    deviations = (np.nan_to_num((block - center) / reach, copy=False) for block in _blocks(data))
    squares = sum(np.einsum("tf,tf->f", block, block) for block in deviations)
    scale = np.where(varies, reach * np.sqrt(squares / np.maximum(count, 1)), 1)
    stride = 1 + data.num_frames // _SAMPLE_FRAMES
    samples = [
        (b[::stride] - center, b[1::stride] - b[:-1:stride].astype(float)) for b in _blocks(data)
    ]
    frames, steps = (np.concatenate(parts) / scale for parts in zip(*samples, strict=True))
    _report_degenerate(data.feature_names, count > 0, varies, frames)
    _report_clocks(data)
    return Encoding(center, scale, np.array([_step_variance(column) for column in steps.T]))


def _blocks(data: Dataset) -> Iterator[np.ndarray]:
    """The frames end to end, a few megabytes at a time."""
    size = max(2, _BLOCK_VALUES // data.num_features)
    pieces: list[np.ndarray] = []
    held = 0
    for piece in (frames[i : i + size] for frames in data for i in range(0, len(frames), size)):
        if held >= size:
            yield np.concatenate(pieces)
            pieces, held = [], 0
        pieces.append(piece)
        held += len(piece)
    yield np.concatenate(pieces)


def quantize(data: Dataset, num_symbols: int) -> Encoding:
    """Standardise, then learn a codebook by k-means. The same data gives the same codebook."""
    encoding, stride = standardize(data), 1 + data.num_frames // _CODEBOOK_FRAMES
    frames = np.nan_to_num(np.concatenate([encoding.apply(b[::stride]) for b in _blocks(data)]))
    return encoding._replace(codebook=kmeans(np.random.default_rng(0), frames, num_symbols))


def _report_clocks(data: Dataset) -> None:
    """Tables leave such columns out by themselves, but an array is taken as it is given."""
    even = rises_evenly(data[int(data.lengths.argmax())][:1000])
    if data.columns is None and data.num_features > 1 and even.any():
        clocks = listing(np.compress(even, data.feature_names).tolist())
        notify(f"Modelled, but rising evenly like a time or index: {clocks}. See --columns.")


def _step_variance(steps: np.ndarray) -> float:
    """A variance from the median step, which jumps between states hardly move."""
    sizes = abs(steps[abs(steps) > 0])
    # The median of |a - b| for independent standard normals is 0.954.
    return float(np.clip((np.median(sizes) / 0.954) ** 2, 1e-10, 1)) if len(sizes) > 8 else 1.0


def _report_degenerate(
    names: Sequence[str], seen: np.ndarray, varies: np.ndarray, sample: np.ndarray
) -> None:
    def report(flags: np.ndarray, what: str) -> None:
        if flags.any():
            columns = listing([name for name, flag in zip(names, flags, strict=True) if flag])
            notify(f"{what}: {columns}. Only the prior keeps the fit finite there.")

    report(~seen, "Never observed")
    if len(sample) > 1:
        report(seen & ~varies, "Constant")
    complete = sample[~np.isnan(sample).any(1)]
    if len(complete) > len(names) + 1:
        complete = (complete - complete.mean(0))[:, varies]
        unexplained = abs(np.linalg.qr(complete, "r").diagonal())
        dependent = np.zeros(len(names), bool)
        dependent[varies] = unexplained < 1e-6 * np.linalg.norm(complete, axis=0)
        report(dependent, "A copy or linear combination of earlier columns")
