"""What an HMM's states emit, and the priors on it. Any of these combines with any transitions."""

import abc
import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Bool

from sonorant.data.batch import Batch
from sonorant.data.clustering import cluster
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import (
    Encoding,
    innovation_variances,
    quantize,
    standardize,
    symbolic,
    with_autoregression,
)
from sonorant.distributions import Dirichlet, Sticks
from sonorant.distributions import emissions as densities
from sonorant.distributions.autoregressive import Autoregression
from sonorant.distributions.blocks import RegressionBlock, Regressor, Space
from sonorant.distributions.families import DistributionEmission
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.regressed import Inputs, RegressedGaussian
from sonorant.distributions.regression import WithSpareOutputs
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import Probabilities, Regressions
from sonorant.inference.guesses import local_mean, motion_descriptors, steady_descriptors
from sonorant.inference.part import Part, check_count, check_positive
from sonorant.runtime.notices import listing, notify

MAX_SYMBOLS = 100_000
_DEFAULT_CODEBOOK = 64
_MOST_COEFFICIENT_STRENGTH = 20
_LEANING_STRENGTH = 6
_SLOPE_STRENGTH = 0.1


class AbstractEmission(Part):
    """What the states of an HMM emit. A subclass writes `sample`.

    For features that are independent given the state, `Family` needs less.
    """

    # Whether it is a regression, whose mean a group's vector can shift.
    takes_groups: ClassVar[bool] = False
    takes_inputs: ClassVar[bool] = False

    @abc.abstractmethod
    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> densities.AbstractStateEmission:
        """Sample the parameters, as sites of a NumPyro program.

        Args:
            shape: The name and size of each axis that has its own parameters, such as
                `{"state": 3}`.
            data: The program's argument.
            *regressors: Further inputs of a Gaussian's mean, such as a group's vector.
            inputs: The covariates that act on the emission, if any.

        Returns:
            The emission given those parameters, for a `HiddenChain`.
        """

    @property
    def loading(self) -> dict[str, Any]:
        """As for a model."""
        return {}

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        """The part with any size that depends on the data settled, and the data's encoding."""
        return self, standardize(data)

    def check(self, data: Dataset, encoding: Encoding) -> None:
        """Raise if these sequences cannot have been emitted."""

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        """A vector for each frame, such that frames of one state tend to lie together."""
        return steady_descriptors(np.asarray(batch.values), np.asarray(batch.valid))

    def components(self, rng: np.random.Generator, batch: Batch, states: np.ndarray) -> np.ndarray:
        """A first guess at each frame's mixture component."""
        return np.zeros_like(states)


class Gaussian(AbstractEmission):
    """Gaussian states, with a conjugate normal-inverse-Wishart prior.

    The parameters are `means` (states, features), and either `variances` (states, features) or
    `covariances` (states, features, features). Missing features are integrated out exactly.

    Attributes:
        covariance: "diagonal" or "full".
        spread: The variance that a state is expected to have, as a share of the data's. The
            variance between neighbouring frames takes its place if that is less.
        mean_strength: The prior precision of the means, in units in which the data has variance 1.

    Example:
        ```python
        from sonorant.models import HMM, Gaussian

        model = HMM(5, Gaussian("full", spread=0.05))
        ```
    """

    takes_groups: ClassVar[bool] = True
    takes_inputs: ClassVar[bool] = True

    covariance: str = "diagonal"
    spread: float = 0.2
    mean_strength: float = 0.05

    def __check_init__(self) -> None:
        if self.covariance not in ("diagonal", "full"):
            raise ValueError(f"covariance must be 'diagonal' or 'full', not {self.covariance!r}")
        check_positive("spread", self.spread)
        check_positive("mean_strength", self.mean_strength)

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> densities.DiagonalGaussian | densities.FullGaussian | RegressedGaussian:
        diagonal = self.covariance == "diagonal"
        if inputs:
            # The other parameters are then those at the inputs' means.
            space = Space("input", np.zeros(len(inputs.columns)), inputs.deviation)
            regressors = *regressors, Regressor("slopes", space, _SLOPE_STRENGTH)
        prior = self._block(shape, data.encoding, *regressors)
        terms = jnp.asarray(numpyro.sample("emission", Regressions(prior)))
        if inputs:
            return RegressedGaussian(terms, inputs, diagonal)
        return densities.DiagonalGaussian(terms) if diagonal else densities.FullGaussian(terms)

    def _block(
        self, shape: dict[str, int], encoding: Encoding, *regressors: Regressor
    ) -> RegressionBlock:
        diagonal = self.covariance == "diagonal"
        return RegressionBlock.of(
            ("means", "variances" if diagonal else "covariances"),
            shape,
            Space.observed(encoding),
            jnp.minimum(encoding.noise, self.spread),
            *regressors,
            diagonal=diagonal,
            bias_strength=self.mean_strength,
        )


class WithSpareFeatures(Gaussian):
    """Only the `real` features count. As an array, they leave the program unchanged."""

    real: Bool[np.ndarray, " features"] = eqx.field(kw_only=True)

    def _block(
        self, shape: dict[str, int], encoding: Encoding, *regressors: Regressor
    ) -> RegressionBlock:
        block, real = Gaussian._block(self, shape, encoding, *regressors), jnp.asarray(self.real)
        real = real[:, None] if block.diagonal else real
        return replace(block, prior=WithSpareOutputs.within(block.prior, real))


class GaussianMixture(AbstractEmission):
    """States that each mix several Gaussians.

    The parameters are `weights` (states, components), and those of `Gaussian` with an axis of
    components after the states.

    Attributes:
        num_components: The Gaussians in each state, or with `stick_breaking` the limit on them.
        component: Their covariance and prior.
        concentration: The pseudo-counts of the weights' Dirichlet prior. With `stick_breaking`,
            each stick's fraction is instead Beta(1, `concentration`).
        stick_breaking: Whether the data decides how many components each state uses.

    Example:
        ```python
        from sonorant.models import HMM, Gaussian, GaussianMixture

        model = HMM(5, GaussianMixture(4, Gaussian("full")))
        ```
    """

    takes_groups: ClassVar[bool] = True
    takes_inputs: ClassVar[bool] = True

    num_components: int = 3
    component: Gaussian = Gaussian()
    concentration: float = 1.0
    stick_breaking: bool = False

    def __check_init__(self) -> None:
        check_count("num_components", self.num_components, most=4096)
        if not isinstance(self.component, Gaussian):
            raise ValueError(
                f"component must be a Gaussian such as Gaussian('full'), not {self.component!r}"
            )
        check_positive("concentration", self.concentration)

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> densities.Mixture:
        shape = shape | {"component": self.num_components}
        sizes = tuple(shape.values())
        prior = (
            Sticks.of(self.concentration, sizes)
            if self.stick_breaking
            else Dirichlet(jnp.full(sizes, self.concentration, float))
        )
        weights = numpyro.sample("weights", Probabilities(prior, tuple(shape)))
        gaussians = self.component.sample(shape, data, *regressors, inputs=inputs)
        cells = gaussians.features.swapaxes(0, 1)
        flat = replace(gaussians, features=cells.reshape(-1, *cells.shape[2:]))
        return densities.Mixture(safe_log(weights), flat)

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
    """States that emit symbols, independently from column to column.

    A column's symbols are the whole numbers that occur in it, in the order of
    `fit.encoding.symbols`. Other data is quantised by a k-means codebook, which is kept with the
    fit. The parameter is `probabilities`, of shape (states, symbols), or for several columns
    (states, features, symbols). Scores are probabilities, and cannot be compared with densities.

    Attributes:
        num_symbols: If given, every symbol from 0 to one less than this is possible, seen or not.
            For data that is quantised it is the size of the codebook, by default 64.
        concentration: The Dirichlet prior's pseudo-counts for each symbol.

    Example:
        ```python
        from sonorant.models import HMM, Categorical

        letters = HMM(2, Categorical(num_symbols=27))
        ```
    """

    num_symbols: int | None = None
    concentration: float = 0.5

    def __check_init__(self) -> None:
        if self.num_symbols is not None:
            check_count("num_symbols", self.num_symbols, most=MAX_SYMBOLS)
        check_positive("concentration", self.concentration)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        if symbols := self._symbols(data):
            encoding = symbolic(symbols)
            return replace(self, num_symbols=max(map(len, symbols))), encoding
        encoding = quantize(data, self.num_symbols or _DEFAULT_CODEBOOK)
        assert encoding.codebook is not None
        notify(f"Frames are quantised to {len(encoding.codebook)} symbols, and scored as symbols.")
        return replace(self, num_symbols=len(encoding.codebook)), encoding

    def _symbols(self, data: Dataset) -> list[np.ndarray] | None:
        """Each column's symbols, unless the data is measurements."""
        if any((np.nan_to_num(frames) % 1).any() for frames in data):
            return None
        found = [np.unique(own[~np.isnan(own)]) for own in np.concatenate(data.sequences).T]
        most, several = max(map(len, found)), data.num_features > 1
        if self.num_symbols is None:
            return found if most and (not several or most <= _DEFAULT_CODEBOOK) else None
        listed = np.arange(self.num_symbols)
        if several and not np.isin(np.concatenate(found), listed).all():
            return None
        return [listed] * data.num_features

    def check(self, data: Dataset, encoding: Encoding) -> None:
        if encoding.codebook is not None:
            return
        # A fit of the first release has no list, and its symbols count from 0.
        symbols = (
            [np.arange(self.num_symbols or 0)] if encoding.symbols is None else encoding.symbols
        )
        for name, frames in zip(data.names, data, strict=True):
            for feature, values, known in zip(data.feature_names, frames.T, symbols, strict=True):
                if (bad := ~np.isin(values, known) & ~np.isnan(values)).any():
                    shown = listing([f"{symbol:g}" for symbol in known[~np.isnan(known)]])
                    raise ValueError(
                        f"{name}: frame {bad.argmax()} is {values[bad.argmax()]:g} in {feature}, "
                        f"but its symbols are {shown}; Categorical(num_symbols) allows all from 0"
                    )

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> densities.AbstractStateEmission:
        if self.num_symbols is None:
            raise ValueError("Categorical needs num_symbols here, since it has not seen the data")
        axes: tuple[str, ...]
        if data.encoding.symbols is None or len(data.encoding.symbols) == 1:
            axes, possible = ("symbol",), jnp.ones(self.num_symbols)
        else:
            axes, possible = ("feature", "symbol"), ~jnp.isnan(data.encoding.symbols)
        counts = jnp.broadcast_to(self.concentration * possible, (*shape.values(), *possible.shape))
        prior = Probabilities(Dirichlet(counts), (*shape, *axes))
        logs = safe_log(numpyro.sample("probabilities", prior))
        if logs.ndim > counts.ndim:
            # Random effects have given each row its own.
            by_row = logs.reshape(*logs.shape[:3], -1, logs.shape[-1])
            return DistributionEmission(
                dist.CategoricalLogits(by_row, validate_args=False).to_event(1)
            )
        return densities.Categorical(logs.reshape(len(logs), -1, logs.shape[-1]))

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        # A random vector for each symbol, averaged over a window of random width.
        codes = np.nan_to_num(batch.values).astype(int)
        vectors = rng.normal(size=(codes.shape[-1], self.num_symbols or 1, 24))
        frames: Any = sum(own[codes[..., column]] for column, own in enumerate(vectors))
        return local_mean(frames, int(rng.choice([1, 3, 7])))


class Autoregressive(AbstractEmission):
    """States that each predict a frame from the frames before it, with Gaussian noise.

    The parameters are `biases` (states, features), `coefficients` (states, features, lags *
    features) with the latest frame first, and `covariances` (states, features, features). The prior
    is centred on one autoregression of all the data.

    Attributes:
        lags: How many earlier frames are used.
        spread: The noise variance that a state is expected to have, as a multiple of that
            autoregression's.
        coefficient_strength: The prior precision of each coefficient, for standardised data. The
            default is their number in a row, up to 20.
        persistence: If given, the prior instead expects each feature to keep this share of its last
            value.

    Example:
        ```python
        from sonorant.models import HMM, Autoregressive

        model = HMM(3, Autoregressive(lags=2), "sticky")
        ```
    """

    takes_groups: ClassVar[bool] = True

    lags: int = 1
    spread: float = 1.0
    coefficient_strength: float | None = None
    persistence: float | None = None

    def __check_init__(self) -> None:
        check_count("lags", self.lags, most=1000)
        check_positive("spread", self.spread)
        if self.coefficient_strength is not None:
            check_positive("coefficient_strength", self.coefficient_strength)
        if self.persistence is not None:
            check_positive("persistence", self.persistence, or_zero=True)

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        encoding = standardize(data)
        if self.persistence is None:
            return self, with_autoregression(encoding, data, self.lags)
        return self, encoding._replace(noise=innovation_variances(encoding, data))

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> Autoregression:
        size, noise = data.encoding.num_features, self.spread * data.encoding.noise
        strength = self.coefficient_strength
        if strength is None:
            strength = min(size * self.lags, _MOST_COEFFICIENT_STRENGTH)
        center = data.encoding.autoregression
        if center is None:
            persistence = 0 if self.persistence is None else self.persistence
            center = persistence * np.eye(size, size * self.lags)
        elif center.size == math.prod(shape.values()) == 1 and self.coefficient_strength is None:
            # Least squares finds too little persistence, by (1 + 3r) / frames (Kendall, 1954), and
            # near 1 intervals then miss. With one state r is known, so the prior leans back.
            strength = _LEANING_STRENGTH
            center = center + jnp.clip((1 + 3 * center) / (strength * noise[0]), -1, 1)
        frame = Space.observed(data.encoding)
        history = Space(
            "regressor", jnp.tile(frame.center, self.lags), jnp.tile(frame.scale, self.lags)
        )
        prior = RegressionBlock.of(
            ("biases", "covariances"),
            shape,
            frame,
            noise,
            *regressors,
            Regressor("coefficients", history, strength, center),
            bias_strength=strength,
        )
        terms = jnp.asarray(numpyro.sample("emission", Regressions(prior)))
        return Autoregression(terms, self.lags)

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        return motion_descriptors(rng, np.asarray(batch.values))
