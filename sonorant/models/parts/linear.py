"""A continuous state: how it moves, and how frames are read from it.

The priors expect a state of unit variance that moves about as smoothly as the data does.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jax.scipy.special import logit

from sonorant.data.encoding import Encoding
from sonorant.distributions.blocks import RegressionBlock, Regressor, Space
from sonorant.distributions.count_readout import READOUT_WEIGHTS, CountReadout
from sonorant.distributions.dynamics import LinearDynamics
from sonorant.distributions.isotropic_regression import IsotropicRegression
from sonorant.distributions.normal_weights import NormalWeights, WeightsBlock
from sonorant.distributions.readout import DiagonalReadout, FullReadout
from sonorant.distributions.sites import Regressions
from sonorant.inference.model import Draws
from sonorant.inference.part import check_count
from sonorant.models.parts.families import Bernoulli, Poisson
from sonorant.models.parts.groups import GroupVector

MAX_STATE_DIM = 512
# The most noise that the priors expect, in units of the data's variance.
_NOISE = 0.1
COUNTS = {"poisson": Poisson(), "bernoulli": Bernoulli()}
_LEAST_LEVEL = 1e-3


def check_linear_settings(state_dim: int, emission: str) -> None:
    check_count("state_dim", state_dim, most=MAX_STATE_DIM)
    if emission not in ("diagonal", "full", *COUNTS):
        raise ValueError(
            f"emission must be 'diagonal', 'full', 'poisson' or 'bernoulli', not {emission!r}"
        )


def sample_count_readout(encoding: Encoding, size: int, family: Any) -> CountReadout:
    """Each bias is expected near its feature's own level, and each loading to be of order one."""
    mean = np.full(encoding.num_features, 0.5) if encoding.mean is None else encoding.mean
    level = jnp.asarray(mean).clip(_LEAST_LEVEL)
    level = jnp.log(level) if family == "poisson" else logit(level.clip(max=1 - _LEAST_LEVEL))
    center = jnp.zeros((len(level), 1 + size)).at[:, 0].set(level)
    prior = NormalWeights.of(center, jnp.ones(1 + size))
    weights = numpyro.sample(READOUT_WEIGHTS, Regressions(WeightsBlock(prior)))
    return CountReadout(jnp.asarray(weights), family)


def sample_dynamics(regimes: dict[str, int], encoding: Encoding, size: int) -> LinearDynamics:
    """x_1 ~ N(start_mean, start_covariance), and in each of any `regimes`,
    x_t ~ N(dynamics x_{t-1} + dynamics_bias, dynamics_covariance).
    """
    space = Space.latent(size)
    start = RegressionBlock.of(
        ("start_mean", "start_covariance"), {}, space, np.ones(size), bias_strength=1.0
    )
    step = RegressionBlock.of(
        ("dynamics_bias", "dynamics_covariance"),
        regimes,
        space,
        jnp.full(size, jnp.minimum(_NOISE, encoding.noise.mean())),
        Regressor("dynamics", space, 4.0 * size, 0.9 * np.eye(size)),
        bias_strength=4.0,
    )
    opening = jnp.asarray(numpyro.sample("opening", Regressions(start)))
    steps = jnp.asarray(numpyro.sample("state_equation", Regressions(step)))
    return LinearDynamics(opening, steps if regimes else steps[None])


def sample_readout(
    regimes: dict[str, int],
    encoding: Encoding,
    size: int,
    noise: str,
    groups: GroupVector | None = None,
) -> DiagonalReadout | FullReadout:
    """y_t ~ N(emission x_t + emission_bias, noise), which is "full", "diagonal" or "isotropic"."""
    diagonal = noise != "full"
    prior = RegressionBlock.of(
        ("emission_bias", "emission_variances" if diagonal else "emission_covariance"),
        regimes,
        Space.observed(encoding),
        jnp.minimum(_NOISE, encoding.noise / 2),
        *([groups.regressor("ivector")] if groups else []),
        Regressor("emission", Space.latent(size), float(size)),
        diagonal=diagonal,
        bias_strength=1.0,
    )
    if noise == "isotropic":
        prior = replace(prior, prior=IsotropicRegression.tying(prior.prior))  # type: ignore[arg-type]
    terms = jnp.asarray(numpyro.sample("observation_equation", Regressions(prior)))
    terms = terms if regimes else terms[None]
    return DiagonalReadout(terms) if diagonal else FullReadout(terms)


def apart_from_coordinates(draws: Draws) -> Draws:
    """What no change of the state's coordinates can alter."""
    plain = (
        "initial",
        "transition",
        "durations",
        "weights",
        "emission_variances",
        "emission_covariance",
        "emission_slopes",
    )
    kept = {name: draws[name] for name in plain if name in draws}
    by_group = (*(f"{name}_" for name in plain if "emission" in name), "emission_bias_spread")
    if "dynamics" in draws and draws["dynamics"].shape[-1] == 1:
        by_group += "dynamics_by_group", "dynamics_spread"
    kept |= {name: own for name, own in draws.items() if name.startswith(by_group)}
    if "transition_slopes" in draws:
        # It is the matrix at the origin.
        del kept["transition"]
    if "loadings" in draws:
        kept["group_variances"] = (draws["loadings"] ** 2).sum(-1)
    if "dynamics" not in draws:
        # With no memory the state is standard normal, and only its rotation is free.
        shared = (draws["emission"] ** 2).sum(-1)
        return kept | {"emission_bias": draws["emission_bias"], "shared_variances": shared}
    dynamics, readout = draws["dynamics"], draws["emission"]
    if "dynamics_slopes" in draws:
        kept["input_responses"] = readout @ draws["dynamics_slopes"]
    if dynamics.shape[-1] == 1:
        kept["dynamics"] = dynamics
    else:
        kept["dynamics_trace"] = np.trace(dynamics, axis1=-2, axis2=-1)
        kept["dynamics_determinant"] = np.linalg.det(dynamics)
    readout = readout if readout.ndim == dynamics.ndim else readout[:, :, None]
    return kept | {"step_variances": (readout @ draws["dynamics_covariance"] * readout).sum(-1)}
