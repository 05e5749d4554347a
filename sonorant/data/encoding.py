"""The map from the data's own units to those in which models work."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.clustering import kmeans, nearest
from sonorant.data.dataset import Dataset
from sonorant.data.formats.tables.clocks import rises_evenly
from sonorant.runtime.notices import listing, notify

_BLOCK_VALUES = 250_000
_SAMPLE_FRAMES = 20_000
_MOST_LAGGED_VALUES = 5_000_000
_CODEBOOK_FRAMES = 1_000_000


class Encoding(NamedTuple):
    """Standardisation, followed by vector quantisation if there is a `codebook`. Or, given each
    feature's `symbols` in order and padded with NaN, their positions.

    It is applied in float64, so neither offsets nor units reach a float32 computation. `noise` is
    the variance from one frame to the next, in standard units; default priors take their scale
    from it, so that states far narrower than the data's whole range are still resolved.
    `autoregression` is that of all the data in those units, on which a prior may be centred.

    Features that stay in their own units have their `mean` and `deviation` here, for priors to use.
    So do the inputs of a model that takes any. A feature that has no symbols has a row of NaN.
    """

    center: Float[np.ndarray, " features"]
    scale: Float[np.ndarray, " features"]
    noise: Float[np.ndarray, " features"]
    codebook: Float[np.ndarray, "symbols features"] | None = None
    symbols: Float[np.ndarray, "features symbols"] | None = None
    autoregression: Float[np.ndarray, "features regressors"] | None = None
    mean: Float[np.ndarray, " features"] | None = None
    deviation: Float[np.ndarray, " features"] | None = None
    input_mean: Float[np.ndarray, " inputs"] | None = None
    input_deviation: Float[np.ndarray, " inputs"] | None = None

    @property
    def num_features(self) -> int:
        return len(self.center)

    def apply(self, frames: Float[np.ndarray, "frames features"]) -> np.ndarray:
        standard = (frames - self.center) / self.scale
        if self.symbols is not None:
            places = [np.searchsorted(*pair) for pair in zip(self.symbols, frames.T, strict=True)]
            measured = np.isnan(frames) | np.isnan(self.symbols[:, 0])
            return np.where(measured, standard, np.column_stack(places))
        if self.codebook is None:
            return standard
        symbols = np.where(np.isnan(frames).all(1), np.nan, nearest(standard, self.codebook))
        return symbols[:, None]

    def standardized(self, frames: Float[np.ndarray, "frames features"]) -> np.ndarray:
        """In standard units, whether or not the model works in them."""
        if self.mean is None or self.deviation is None:
            return (frames - self.center) / self.scale
        return (frames - self.mean) / self.deviation

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Back to the data's units. A symbol becomes its codebook vector."""
        if self.symbols is not None:
            measured = np.isnan(values) | np.isnan(self.symbols[:, 0])
            places = np.where(measured, 0, values).astype(int)
            symbols = self.symbols[np.arange(self.num_features), places]
            return np.where(measured, values * self.scale + self.center, symbols)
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


def symbolic(symbols: Sequence[np.ndarray]) -> Encoding:
    table = np.full((len(symbols), max(map(len, symbols))), np.nan)
    for row, own in zip(table, symbols, strict=True):
        # A column that is never observed still needs a symbol to give its probability to.
        row[: len(own) or 1] = own if len(own) else 0
    return identity(len(symbols))._replace(symbols=table)


def summarize(data: Dataset) -> Encoding:
    """The Encoding that leaves the data as it is, and holds its moments."""
    standard = _standardizing(data)[0]
    return identity(data.num_features)._replace(
        noise=standard.noise, mean=standard.center, deviation=standard.scale
    )


def with_input_moments(encoding: Encoding, data: Dataset) -> Encoding:
    inputs = np.concatenate(data.inputs or ())
    if (steady := np.ptp(inputs, axis=0) == 0).any():
        raise ValueError(
            f"the input {data.input_names[steady.argmax()]} never varies; leave it out"
        )
    return encoding._replace(input_mean=inputs.mean(0), input_deviation=inputs.std(0))


def standardize(data: Dataset) -> Encoding:
    """The Encoding that gives each feature mean 0 and variance 1."""
    encoding, seen, varies, frames = _standardizing(data)
    _report_degenerate(data.feature_names, seen, varies, frames)
    _report_clocks(data)
    return encoding


def _standardizing(data: Dataset) -> tuple[Encoding, np.ndarray, np.ndarray, np.ndarray]:
    """Also which features are seen, which vary, and a sample of the standardised frames."""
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
    variance = squares / np.maximum(count, 1)
    scale = np.where(varies, reach * np.sqrt(variance), 1)
    stride = 1 + data.num_frames // _SAMPLE_FRAMES
    samples = [
        (b[::stride] - center, b[1::stride] - b[:-1:stride].astype(float)) for b in _blocks(data)
    ]
    frames, steps = (np.concatenate(parts) / scale for parts in zip(*samples, strict=True))
    noise = np.array([_step_variance(column) for column in steps.T])
    return Encoding(center, scale, noise), count > 0, varies, frames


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


def innovation_variances(encoding: Encoding, data: Dataset) -> Float[np.ndarray, " features"]:
    """What each feature's last value leaves unexplained, in standard units."""
    steps = np.concatenate([np.diff(encoding.apply(frames), axis=0) for frames in data])
    square = np.nansum(steps**2, 0) / np.maximum((~np.isnan(steps)).sum(0), 1)
    # The mean squared step is 2(1 - r) for an autocorrelation of r, and this is 1 - r².
    return np.where(square > 0, square * np.maximum(1 - square / 4, 0.01), 1)


def with_autoregression(encoding: Encoding, data: Dataset, lags: int) -> Encoding:
    """The encoding with the least-squares autoregression of the complete frames, and its noise."""
    size, noise = encoding.num_features, innovation_variances(encoding, data)
    stride = 1 + data.num_frames * size * lags // _MOST_LAGGED_VALUES
    windows = [np.zeros((0, size * (lags + 1)))]
    for frames in (frames for frames in data if len(frames) > lags):
        view = np.lib.stride_tricks.sliding_window_view(frames, lags + 1, axis=0)[::stride]
        latest_first = encoding.apply(view.swapaxes(1, 2)[:, ::-1])
        windows.append(latest_first.reshape(len(view), -1))
    rows = np.concatenate(windows)
    outputs, inputs = np.split(rows[~np.isnan(rows).any(1)], [size], 1)
    if len(inputs) < 3 * inputs.shape[1]:
        # Too few frames for that: each feature follows its own last value.
        persistence = np.sqrt(np.maximum(1 - noise, 0))[:, None]
        return encoding._replace(
            noise=noise, autoregression=persistence * np.eye(size, size * lags)
        )
    ridge = 1e-3 * noise.min() * np.eye(inputs.shape[1])
    weights = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ outputs).T
    residual = ((outputs - inputs @ weights.T) ** 2).sum(0) / (len(inputs) - inputs.shape[1])
    # A constant feature has no residual, and one that is a pure tone almost none.
    residual = np.where(residual > 0, np.maximum(residual, 1e-4 * noise), 1)
    return encoding._replace(noise=residual, autoregression=weights)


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
