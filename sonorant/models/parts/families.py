"""Emissions for counts, choices, sizes, shares, angles and heavy tails.

Each is the story of one feature in one state. Inputs act through the family's usual link, and the
other parameters are those at the inputs' means.
"""

from dataclasses import replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logit
from jaxtyping import Array

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.distributions.plain_gammas import PlainBeta, PlainNegativeBinomial
from sonorant.distributions.zero_mass import WithZeros
from sonorant.inference.guesses import local_mean, standard_frames
from sonorant.inference.part import check_count
from sonorant.models.parts.family import Column, Family


def _around(name: str, typical: Array | float) -> Array:
    """A positive parameter, within a factor of 30 of its typical value 19 times in 20."""
    return jnp.asarray(numpyro.sample(name, dist.LogNormal(jnp.log(typical), 1.7)))


def _probability(name: str) -> Array:
    """Nearly uniform, but with its mode off the ends, so that no outcome is ruled out."""
    return jnp.asarray(numpyro.sample(name, PlainBeta(1.05, 1.05)))


def _smoothed(rng: np.random.Generator, values: np.ndarray, widths: list[int]) -> np.ndarray:
    return local_mean(values, int(rng.choice(widths)))


class StudentT(Family):
    """Real values with heavy tails, so that an outlier neither moves a state nor gets its own.

    The parameters are `locations`, `scales` and `degrees_of_freedom`, each of shape
    (states, features). Covariates add to the location. Its name in `HMM` is "student-t".
    """

    def distribution(self, column: Column) -> dist.Distribution:
        locations = numpyro.sample("locations", dist.Normal(column.mean, 3 * column.deviation))
        scales = numpyro.sample("scales", dist.LogNormal(jnp.log(column.width), 1))
        degrees = numpyro.sample("degrees_of_freedom", dist.Gamma(2, 0.1))
        return dist.StudentT(degrees, locations + column.effect(column.deviation), scales)

    def allows(self, values: np.ndarray) -> np.ndarray:
        return np.isfinite(values)


class AbstractCounts(Family):
    needs: ClassVar[str] = "a whole number from 0"

    def allows(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values % 1 == 0)

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        roots = standard_frames(batch._replace(values=np.sqrt(batch.values)))
        return _smoothed(rng, roots, [1, 3, 7])


class Poisson(AbstractCounts):
    """Counts whose variance equals their mean.

    The parameter is `rates`, in counts per frame, of shape (states, features). Covariates add to
    the log rate. Its name in `HMM` is "poisson".
    """

    def distribution(self, column: Column) -> dist.Distribution:
        rates = _around("rates", column.mean + 0.01)
        return dist.Poisson(rates * jnp.exp(column.effect()))


class NegativeBinomial(AbstractCounts):
    """Overdispersed counts, with the variance mean + mean² / size.

    The parameters are `means` and `sizes`, each of shape (states, features). Covariates add to the
    log mean. Its name in `HMM` is "negative-binomial".
    """

    def distribution(self, column: Column) -> dist.Distribution:
        means, sizes = _around("means", column.mean + 0.01), _around("sizes", 5.0)
        return PlainNegativeBinomial(means * jnp.exp(column.effect()), sizes)


class Binomial(Family):
    """Successes in a fixed number of trials.

    The parameter is `probabilities`, of shape (states, features). Covariates add to the log odds.

    Attributes:
        trials: The number of trials in every frame.

    Example:
        ```python
        from sonorant.models import HMM, Binomial

        model = HMM(2, Binomial(trials=10))
        ```
    """

    needs: ClassVar[str] = "a whole number from 0 to its trials"

    trials: int

    def __check_init__(self) -> None:
        check_count("trials", self.trials)

    def distribution(self, column: Column) -> dist.Distribution:
        logits = logit(_probability("probabilities")) + column.effect()
        return dist.BinomialLogits(logits, self.trials)

    def allows(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values <= self.trials) & (values % 1 == 0)

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return _smoothed(rng, standard_frames(batch), [1, 3, 7])


class Bernoulli(Family):
    """Zeros and ones, or two labels.

    The parameter is `probabilities`, of shape (states, features). It is the chance of a 1, or of
    the later label in sorted order. Covariates add to the log odds. Its name in `HMM` is
    "bernoulli".
    """

    needs: ClassVar[str] = "0 or 1, or one of two labels"

    def distribution(self, column: Column) -> dist.Distribution:
        return dist.BernoulliLogits(logit(_probability("probabilities")) + column.effect())

    def allows(self, values: np.ndarray) -> np.ndarray:
        return (values == 0) | (values == 1)

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return _smoothed(rng, standard_frames(batch), [5, 11, 21])


class AbstractSizes(Family):
    """With `zeros`, a value is zero with the probability `zero_masses`. None follows the data."""

    needs: ClassVar[str] = "positive; give it zeros=True for a mass at zero"

    zeros: bool | None = None

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        zeros = any((frames == 0).any() for frames in data) if self.zeros is None else self.zeros
        return replace(self, zeros=zeros), super().adapt(data)[1]

    def allows(self, values: np.ndarray) -> np.ndarray:
        return values >= 0 if self.zeros else values > 0

    def with_zeros(self, positive: dist.Distribution) -> dist.Distribution:
        return WithZeros(positive, _probability("zero_masses")) if self.zeros else positive

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        values = np.asarray(batch.values)
        least = np.where(values > 0, values, values.max(initial=1, where=values > 0)).min((0, 1))
        logs = np.log(np.maximum(values, least))
        return _smoothed(rng, standard_frames(batch._replace(values=logs)), [1, 3])


class Gamma(AbstractSizes):
    """Positive values, such as the lengths of steps.

    The parameters are `means` and standard `deviations`, each of shape (states, features).
    Covariates add to the logarithms of both alike. Its name in `HMM` is "gamma".

    Attributes:
        zeros: Whether a value may be exactly zero, with the probability `zero_masses`. None allows
            it if the data has zeros.
    """

    def distribution(self, column: Column) -> dist.Distribution:
        means = _around("means", column.mean + 1e-3 * column.deviation)
        shapes = (means / _around("deviations", column.deviation)) ** 2
        return self.with_zeros(dist.Gamma(shapes, shapes / means * jnp.exp(-column.effect())))


class LogNormal(AbstractSizes):
    """Positive values whose logarithms are normal, such as reaction times.

    The parameters are `medians`, and the standard deviations of the logarithms `log_deviations`,
    each of shape (states, features). Covariates add to the log median. Its name in `HMM` is
    "lognormal".

    Attributes:
        zeros: Whether a value may be exactly zero, with the probability `zero_masses`. None allows
            it if the data has zeros.
    """

    def distribution(self, column: Column) -> dist.Distribution:
        medians = _around("medians", column.mean + 1e-3 * column.deviation)
        spread = jnp.minimum(1, column.width / (column.mean + 1e-3 * column.deviation))
        deviations = _around("log_deviations", spread)
        return self.with_zeros(dist.LogNormal(jnp.log(medians) + column.effect(), deviations))


class Beta(Family):
    """Proportions above 0 and below 1, with the variance mean (1 - mean) / (1 + precision).

    The parameters are `means` and `precisions`, each of shape (states, features). Covariates add to
    the log odds of the mean. Its name in `HMM` is "beta".
    """

    needs: ClassVar[str] = "above 0 and below 1"

    def distribution(self, column: Column) -> dist.Distribution:
        logits, precisions = logit(_probability("means")), _around("precisions", 10.0)
        logits = logits + column.effect()
        return PlainBeta(precisions * jax.nn.sigmoid(logits), precisions * jax.nn.sigmoid(-logits))

    def allows(self, values: np.ndarray) -> np.ndarray:
        return (values > 0) & (values < 1)


class VonMises(Family):
    """Angles in radians, such as the turns of a track.

    The parameters are `mean_angles` and `concentrations`, each of shape (states, features). They
    are the direction and length of `vectors`, which are what is sampled, so that the posterior has
    no seam at ±π. It takes no covariates. Its name in `HMM` is "von-mises".
    """

    takes_inputs: ClassVar[bool] = False
    needs: ClassVar[str] = "an angle in radians, from -2π to 2π"

    def distribution(self, column: Column) -> dist.Distribution:
        prior = dist.MultivariateStudentT(2, jnp.zeros(2), 2 * jnp.eye(2))
        x, y = jnp.unstack(jnp.asarray(numpyro.sample("vectors", prior)), axis=-1)
        angles = numpyro.deterministic("mean_angles", jnp.arctan2(y, x))
        concentrations = numpyro.deterministic("concentrations", jnp.hypot(x, y))
        return dist.VonMises(angles, concentrations, validate_args=False)

    def allows(self, values: np.ndarray) -> np.ndarray:
        return abs(values) <= 2 * np.pi + 1e-2

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        points = np.concatenate([np.cos(batch.values), np.sin(batch.values)], -1)
        return _smoothed(rng, points, [1, 3, 7])
