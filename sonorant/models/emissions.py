"""What an HMM's states emit, and the priors on it. Any of these combines with any transitions."""

import abc
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from sonorant.data.batch import Batch
from sonorant.data.clustering import cluster
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, identity, quantize, standardize
from sonorant.data.notices import notify
from sonorant.distributions import Dirichlet, Sticks
from sonorant.distributions import emissions as densities
from sonorant.distributions.autoregressive import Autoregression
from sonorant.inference.model import AbstractBlock, Features
from sonorant.inference.parts import Part, check_count, check_positive
from sonorant.models.blocks import Names, ProbabilityBlock, RegressionBlock, Space
from sonorant.models.guesses import local_mean, motion_landmarks, steady_landmarks

MAX_SYMBOLS = 100_000
_DEFAULT_CODEBOOK = 64


class AbstractEmission(Part):
    discrete: ClassVar[bool] = False

    @abc.abstractmethod
    def blocks(self, shape: dict[str, int], encoding: Encoding) -> dict[str, AbstractBlock]:
        """The parameters, with one set for each index of the named axes in `shape`."""

    @abc.abstractmethod
    def given(self, features: Features) -> densities.AbstractStateEmission: ...

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        return self, standardize(data)

    def check(self, data: Dataset, encoding: Encoding) -> None:
        """Raise if these sequences cannot have been emitted."""

    def landmarks(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        """A vector for each frame, such that frames of one state tend to lie together."""
        return steady_landmarks(np.asarray(batch.values), np.asarray(batch.valid))

    def components(self, rng: np.random.Generator, batch: Batch, states: np.ndarray) -> np.ndarray:
        """A first guess at each frame's mixture component."""
        return np.zeros_like(states)


class Gaussian(AbstractEmission):
    """Normal-inverse-Wishart Gaussians, with a "diagonal" or "full" `covariance`.

    In units of the data's variance, a state is expected to have variance `spread`, or that between
    neighbouring frames if it is less. The means have variance about 1 / `mean_strength`.
    """

    covariance: str = "diagonal"
    spread: float = 0.2
    mean_strength: float = 0.05

    def __check_init__(self) -> None:
        if self.covariance not in ("diagonal", "full"):
            raise ValueError(f"covariance must be 'diagonal' or 'full', not {self.covariance!r}")
        check_positive("spread", self.spread)
        check_positive("mean_strength", self.mean_strength)

    def blocks(self, shape: dict[str, int], encoding: Encoding) -> dict[str, AbstractBlock]:
        diagonal = self.covariance == "diagonal"
        block = RegressionBlock.of(
            Names("means", "variances" if diagonal else "covariances"),
            shape,
            Space.observed(encoding),
            jnp.minimum(encoding.noise, self.spread),
            diagonal=diagonal,
            bias_strength=self.mean_strength,
        )
        return {"emission": block}

    def given(self, features: Features) -> densities.AbstractStateEmission:
        kind = (
            densities.DiagonalGaussian if self.covariance == "diagonal" else densities.FullGaussian
        )
        return kind(features["emission"])


class GaussianMixture(AbstractEmission):
    """Each state mixes up to `num_components` Gaussians.

    With `stick_breaking`, the weights are Stick(`concentration`) and the data decides how many
    components each state uses. Otherwise they are Dirichlet.
    """

    num_components: int = 3
    component: Gaussian = Gaussian()
    concentration: float = 1.0
    stick_breaking: bool = False

    def __check_init__(self) -> None:
        check_count("num_components", self.num_components, most=4096)
        check_positive("concentration", self.concentration)

    def blocks(self, shape: dict[str, int], encoding: Encoding) -> dict[str, AbstractBlock]:
        shape = shape | {"component": self.num_components}
        sizes = tuple(shape.values())
        prior = (
            Sticks.of(self.concentration, sizes)
            if self.stick_breaking
            else Dirichlet(jnp.full(sizes, self.concentration, float))
        )
        weights = ProbabilityBlock(prior, tuple(shape), "weights")
        return self.component.blocks(shape, encoding) | {"weights": weights}

    def given(self, features: Features) -> densities.AbstractStateEmission:
        cells = features["emission"].swapaxes(0, 1)
        flat = self.component.given({"emission": cells.reshape(-1, *cells.shape[2:])})
        return densities.Mixture(features["weights"], flat)

    def components(self, rng: np.random.Generator, batch: Batch, states: np.ndarray) -> np.ndarray:
        components = np.zeros_like(states)
        for state in np.unique(states[batch.valid]):
            members = (states == state) & batch.valid
            frames = np.asarray(batch.values)[members]
            # Moves add components later, so sticks start only with those that the data can afford.
            affordable = max(1, len(frames) // (50 + 5 * frames.shape[1]))
            count = min(self.num_components, affordable if self.stick_breaking else len(frames))
            if count > 1:
                components[members] = cluster(rng, frames, count, runs=1)
        return components


class Categorical(AbstractEmission):
    """Symbols with Dirichlet probabilities.

    One column of whole numbers from 0 is taken as the symbols. Any other data is quantised by a
    k-means codebook of `num_symbols` (by default 64) vectors, which is kept with the fit.
    """

    discrete: ClassVar[bool] = True
    num_symbols: int | None = None
    concentration: float = 0.5

    def __check_init__(self) -> None:
        check_count(
            "num_symbols", 1 if self.num_symbols is None else self.num_symbols, 1, MAX_SYMBOLS
        )
        check_positive("concentration", self.concentration)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        values = np.nan_to_num(np.concatenate(data.sequences))
        if data.num_features == 1 and (values % 1 == 0).all():
            count = self.num_symbols or max(1, int(values.max()) + 1)
            return replace(self, num_symbols=count), identity(1)
        encoding = quantize(data, self.num_symbols or _DEFAULT_CODEBOOK)
        assert encoding.codebook is not None
        notify(f"Frames are quantised to {len(encoding.codebook)} symbols, and scored as symbols.")
        return replace(self, num_symbols=len(encoding.codebook)), encoding

    def check(self, data: Dataset, encoding: Encoding) -> None:
        if encoding.codebook is not None:
            return
        for name, frames in zip(data.names, data, strict=True):
            symbols = np.nan_to_num(frames[:, 0])
            bad = (symbols % 1 != 0) | (symbols < 0) | (symbols >= (self.num_symbols or 0))
            if bad.any():
                raise ValueError(
                    f"{name}: frame {bad.argmax()} is {symbols[bad.argmax()]:g}, but symbols are "
                    f"whole numbers from 0 and below num_symbols, which is {self.num_symbols}"
                )

    def blocks(self, shape: dict[str, int], encoding: Encoding) -> dict[str, AbstractBlock]:
        prior = Dirichlet(jnp.full((*shape.values(), self.num_symbols), self.concentration, float))
        return {"emission": ProbabilityBlock(prior, (*shape, "symbol"), "probabilities")}

    def given(self, features: Features) -> densities.AbstractStateEmission:
        return densities.Categorical(features["emission"])

    def landmarks(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        """A random vector for each symbol, averaged over a window of random width."""
        vectors = rng.normal(size=(self.num_symbols or 1, 24))
        return local_mean(
            vectors[np.nan_to_num(batch.values[..., 0]).astype(int)], int(rng.choice([1, 3, 7]))
        )


class Autoregressive(AbstractEmission):
    """y_t ~ N(bias + coefficients · (y_{t-1}, ..., y_{t-lags}), covariance), per state.

    The prior expects each channel to keep a share `persistence` of its last value, with noise of
    `spread` times its mean squared step. A large spread overlooks small differences in dynamics.
    """

    lags: int = 1
    spread: float = 1.0
    coefficient_strength: float = 20.0
    persistence: float = 0.9

    def __check_init__(self) -> None:
        check_count("lags", self.lags, most=1000)
        check_positive("spread", self.spread)
        check_positive("coefficient_strength", self.coefficient_strength)
        check_positive("persistence", self.persistence, or_zero=True)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        encoding = standardize(data)
        steps = np.concatenate([np.diff(encoding.apply(frames), axis=0) for frames in data])
        counts = np.maximum((~np.isnan(steps)).sum(0), 1)
        mean_square = np.nansum(steps**2, 0) / counts
        return self, encoding._replace(noise=np.where(mean_square > 0, mean_square, 1))

    def blocks(self, shape: dict[str, int], encoding: Encoding) -> dict[str, AbstractBlock]:
        size = encoding.num_features
        block = RegressionBlock.of(
            Names("biases", "covariances", "coefficients"),
            shape,
            Space.observed(encoding),
            self.spread * encoding.noise,
            Space(
                "regressor", *(jnp.tile(v, self.lags) for v in (encoding.center, encoding.scale))
            ),
            self.persistence * np.eye(size, size * self.lags),
            bias_strength=self.coefficient_strength,
            weight_strength=self.coefficient_strength,
        )
        return {"emission": block}

    def given(self, features: Features) -> densities.AbstractStateEmission:
        return Autoregression(features["emission"], self.lags)

    def landmarks(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return motion_landmarks(rng, np.asarray(batch.values))


EMISSIONS: dict[str, AbstractEmission] = {
    "diagonal": Gaussian("diagonal"),
    "full": Gaussian("full"),
    "mixture": GaussianMixture(),
    "stick-breaking-mixture": GaussianMixture(concentration=0.1, stick_breaking=True),
    "categorical": Categorical(),
    "ar": Autoregressive(),
}


def as_emission(value: Any) -> AbstractEmission:
    if isinstance(value, AbstractEmission):
        return value
    if not isinstance(value, str) or value not in EMISSIONS:
        raise ValueError(f"emission must be one of {', '.join(EMISSIONS)}, not {value!r}")
    return EMISSIONS[value]
