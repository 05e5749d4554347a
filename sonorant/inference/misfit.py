"""Posterior predictive checks: where a fit's simulations differ most from its data."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.dataset import Dataset

type Replicas = Float[np.ndarray, "draws frames features"]

# Many features are checked against few simulations, so a difference must be far beyond chance.
_LEAST_DEVIATIONS = 4
# With enough frames any model is refuted, so it must also be large enough to matter.
_LEAST_DIFFERENCE = 0.05
_LEVELS = np.linspace(0.05, 0.95, 19)


class Misfit(NamedTuple):
    """A statistic of one feature, in the data and on average in the simulations.

    `size` is their difference over the least that counts, so past 1 the model is refuted.
    """

    feature: int
    observed: float
    simulated: float
    size: float


def autocorrelations(
    data: Dataset, replicas: Replicas, feature: int, lags: np.ndarray
) -> Float[np.ndarray, "series lags"]:
    """Within sequences and over the frames observed: of the data, and then of each replica."""
    values = _data_and_replicas(data, replicas, feature)
    seen = ~np.isnan(values[0])
    means = values[:, seen].sum(1, keepdims=True) / max(1, int(seen.sum()))
    values = np.where(seen, values - means, 0)
    sequence = np.repeat(np.arange(len(data)), data.lengths)

    def covariance(lag: int) -> np.ndarray:
        later, earlier = slice(lag, None), slice(0, len(seen) - lag)
        paired = (sequence[later] == sequence[earlier]) & seen[later] & seen[earlier]
        return (values[:, later] * values[:, earlier]) @ paired / max(1, int(paired.sum()))

    variances = np.maximum(covariance(0), 1e-300)
    return np.stack([covariance(lag) / variances for lag in lags], 1)


def worst_persistence(data: Dataset, replicas: Replicas, features: tuple[int, ...]) -> Misfit:
    """The statistic is the correlation between neighbouring frames."""
    found = (_worst(f, autocorrelations(data, replicas, f, np.array([1]))) for f in features)
    return max(found, key=lambda misfit: misfit.size)


def worst_distribution(data: Dataset, replicas: Replicas, features: tuple[int, ...]) -> Misfit:
    """The statistic is the share of values that lie below some quantile of the data."""
    found = (_worst(f, _shares_below(_data_and_replicas(data, replicas, f))) for f in features)
    return max(found, key=lambda misfit: misfit.size)


def _data_and_replicas(data: Dataset, replicas: Replicas, feature: int) -> np.ndarray:
    observed = np.concatenate([frames[:, feature] for frames in data])
    return np.vstack([observed, replicas[..., feature]])


def _shares_below(values: Float[np.ndarray, "series frames"]) -> np.ndarray:
    values = values[:, ~np.isnan(values[0])]
    distinct = np.unique(values[0])
    if len(distinct) < 2:
        return np.zeros((len(values), 1))
    # Midway between distinct values, so that rounding in the data is not taken for misfit.
    midpoints = (distinct[:-1] + distinct[1:]) / 2
    places = np.searchsorted(distinct, np.quantile(values[0], _LEVELS, method="lower"))
    edges = midpoints.take(places, mode="clip")
    return np.stack([(values < edge).mean(1) for edge in edges], 1)


def _worst(feature: int, statistics: Float[np.ndarray, "series statistics"]) -> Misfit:
    observed, simulated = statistics[0], statistics[1:].mean(0)
    least = np.maximum(_LEAST_DEVIATIONS * statistics[1:].std(0, ddof=1), _LEAST_DIFFERENCE)
    sizes = np.nan_to_num(abs(observed - simulated) / least)
    worst = sizes.argmax()
    return Misfit(feature, float(observed[worst]), float(simulated[worst]), float(sizes[worst]))
