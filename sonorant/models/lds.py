"""The linear dynamical system, and the factor analyser that is its control.

    x_1 ~ N(start_mean, start_covariance)
    x_t ~ N(dynamics x_{t-1} + dynamics_bias, dynamics_covariance)
    y_t ~ N(emission x_t + emission_bias, emission noise)

Each line is a regression with a matrix-normal inverse-Wishart prior.
"""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from sonorant.data.batch import Batch
from sonorant.data.encoding import Encoding
from sonorant.distributions.dynamics import LinearDynamics
from sonorant.distributions.linear import LinearProcess
from sonorant.distributions.process import Assignment
from sonorant.distributions.readout import DiagonalReadout, FullReadout
from sonorant.distributions.regression import regression_features
from sonorant.inference.guesses import guess_latent
from sonorant.inference.model import AbstractBlock, AbstractModel, Draws, Features
from sonorant.inference.part import check_count
from sonorant.models.parts.blocks import Names, RegressionBlock, Space

MAX_STATE_DIM = 512
# The most noise that the priors expect, in units of the data's variance.
_NOISE = 0.1


def check_settings(state_dim: int, emission: str) -> None:
    check_count("state_dim", state_dim, most=MAX_STATE_DIM)
    if emission not in ("diagonal", "full"):
        raise ValueError(f"emission must be 'diagonal' or 'full', not {emission!r}")


def dynamics_blocks(
    encoding: Encoding, size: int, regimes: dict[str, int]
) -> dict[str, AbstractBlock]:
    """Priors for a state of unit variance that moves about as smoothly as the data does."""
    space = Space.latent(size)
    opening = Names("start_mean", "start_covariance")
    steps = Names("dynamics_bias", "dynamics_covariance", "dynamics")
    noise = jnp.full(size, jnp.minimum(_NOISE, encoding.noise.mean()))
    return {
        "opening": RegressionBlock.of(opening, {}, space, np.ones(size), bias_strength=1.0),
        "dynamics": RegressionBlock.of(
            steps,
            regimes,
            space,
            noise,
            space,
            0.9 * np.eye(size),
            bias_strength=4.0,
            weight_strength=4.0 * size,
        ),
    }


def emission_block(
    encoding: Encoding, size: int, emission: str, regimes: dict[str, int]
) -> AbstractBlock:
    diagonal = emission == "diagonal"
    noise = "emission_variances" if diagonal else "emission_covariance"
    return RegressionBlock.of(
        Names("emission_bias", noise, "emission"),
        regimes,
        Space.observed(encoding),
        jnp.minimum(_NOISE, encoding.noise / 2),
        Space.latent(size),
        diagonal=diagonal,
        bias_strength=1.0,
        weight_strength=float(size),
    )


def linear_dynamics(features: Features, emission: str) -> LinearDynamics:
    """Blocks that regimes share get a regime axis of size one."""
    steps, readout = features["dynamics"], features["emission"]
    kind, own_axes = (DiagonalReadout, 3) if emission == "diagonal" else (FullReadout, 2)
    readout = readout.reshape(-1, *readout.shape[-own_axes:])
    return LinearDynamics(features["opening"], steps.reshape(-1, *steps.shape[-2:]), kind(readout))


def apart_from_coordinates(draws: Draws) -> Draws:
    """What no change of the state's coordinates can alter."""
    plain = ("initial", "transition", "weights", "emission_variances", "emission_covariance")
    kept = {name: draws[name] for name in plain if name in draws}
    if "dynamics" not in draws:
        # With no memory the state is standard normal, and only its rotation is free.
        shared = (draws["emission"] ** 2).sum(-1)
        return kept | {"emission_bias": draws["emission_bias"], "shared_variances": shared}
    dynamics, readout = draws["dynamics"], draws["emission"]
    if dynamics.shape[-1] == 1:
        kept["dynamics"] = dynamics
    else:
        kept["dynamics_trace"] = np.trace(dynamics, axis1=-2, axis2=-1)
        kept["dynamics_determinant"] = np.linalg.det(dynamics)
    readout = readout if readout.ndim == dynamics.ndim else readout[:, :, None]
    return kept | {"step_variances": (readout @ draws["dynamics_covariance"] * readout).sum(-1)}


class LDS(AbstractModel):
    """`emission` says whether the observation noise is "diagonal" or "full"."""

    name: ClassVar[str] = "lds"
    single_precision: ClassVar[bool] = False
    identified: ClassVar[bool] = False
    state_dim: int
    emission: str = "diagonal"

    def __check_init__(self) -> None:
        check_settings(self.state_dim, self.emission)

    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]:
        readout = emission_block(encoding, self.state_dim, self.emission, {})
        return dynamics_blocks(encoding, self.state_dim, {}) | {"emission": readout}

    def process(self, features: Features) -> LinearProcess:
        return LinearProcess(linear_dynamics(features, self.emission))

    def identified_quantities(self, draws: Draws) -> Draws:
        return apart_from_coordinates(draws)

    def initialize(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        states = np.zeros(batch.starts.shape, np.int32)
        return Assignment(states, belief=guess_latent(rng, batch, self.state_dim))  # type: ignore[arg-type]


class FactorAnalyzer(AbstractModel):
    """An LDS with no memory: x_t ~ N(0, I) at every frame."""

    name: ClassVar[str] = "factor-analyzer"
    single_precision: ClassVar[bool] = False
    identified: ClassVar[bool] = False
    state_dim: int

    def __check_init__(self) -> None:
        check_settings(self.state_dim, "diagonal")

    def blocks(self, encoding: Encoding) -> dict[str, AbstractBlock]:
        return {"emission": emission_block(encoding, self.state_dim, "diagonal", {})}

    def process(self, features: Features) -> LinearProcess:
        size = self.state_dim
        opening, steps = (
            regression_features(jnp.zeros((size, n)), jnp.eye(size)) for n in (1, size + 1)
        )
        standard = {"opening": opening, "dynamics": steps}
        return LinearProcess(linear_dynamics(standard | features, "diagonal"), static=True)

    def identified_quantities(self, draws: Draws) -> Draws:
        return apart_from_coordinates(draws)

    def initialize(self, rng: np.random.Generator, batch: Batch) -> Assignment:
        states = np.zeros(batch.starts.shape, np.int32)
        return Assignment(states, belief=guess_latent(rng, batch, self.state_dim))  # type: ignore[arg-type]
