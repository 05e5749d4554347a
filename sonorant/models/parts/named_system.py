"""A linear system with a site for each parameter, so that one can be changed without the others.

It is in the data's units, and takes covariates. The conjugate form is much faster.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from sonorant.distributions.regressed import Inputs
from sonorant.distributions.sequences import ProgramData
from sonorant.kernels.kalman.linear_gaussian import LinearGaussian
from sonorant.kernels.numerics import einsum
from sonorant.models.parts.priors import Stated

# The first state is this many of its own deviations wide, which leaves the data to place it.
_VAGUE = 30
_SLOPE_SPREAD = 2.5
# Priors on variances are flat near zero, but for this power, which keeps their mode off it.
_OFF_ZERO = 0.05


def _site(name: str, prior: dist.Distribution, *axes: str) -> Array:
    whole = prior.to_event(len(prior.batch_shape))
    return jnp.asarray(numpyro.sample(name, whole, infer={"axes": axes}))


def _flat_covariance(scale: Array) -> dist.Distribution:
    """The data often says little of a noise, which a prior that peaks near zero would drag down."""
    size = len(scale)
    return dist.Wishart(size + 1 + 2 * _OFF_ZERO, jnp.diag(scale**2) / (size + 1))


def _effect(name: str, inputs: Inputs | None, data: ProgramData, scale: Array, axis: str) -> Array:
    """What the centred inputs add to each frame's bias."""
    if inputs is None:
        return jnp.zeros_like(scale)
    prior = dist.Normal(0, _SLOPE_SPREAD * scale[:, None] / inputs.deviation[None])
    slopes = _site(f"{name}_slopes", prior, axis, f"{name}_input")
    return einsum("...i,...oi->...o", inputs.centered(data.batch), slopes)


def sample_system(
    data: ProgramData,
    size: int,
    noise: str,
    readout: Stated | None,
    dynamics_inputs: Inputs | None,
    emission_inputs: Inputs | None,
) -> LinearGaussian:
    """The state is expected to have unit variance, or that which a fixed `readout` implies."""
    encoding = data.encoding
    if encoding.mean is None or encoding.deviation is None:
        raise ValueError("an LDS with covariates or priors by name needs data to set its scale")
    mean, deviation = jnp.asarray(encoding.mean), jnp.asarray(encoding.deviation)
    scale = jnp.ones(size)
    if readout is not None and readout.family is None and readout.built().any():
        scale *= jnp.sqrt((deviation**2).mean() / np.square(readout.built()).mean())

    square = "latent", "other_latent"
    dynamics = _site("dynamics", dist.Normal(0.9 * jnp.eye(size), 0.5), *square)
    drift = _site("dynamics_bias", dist.Normal(0, scale / 2), "latent")
    steps = _flat_covariance(scale)
    dynamics_covariance = _site("dynamics_covariance", steps, *square)
    loadings = dist.Normal(0, deviation[:, None] / scale[None])
    emission = _site("emission", loadings, "feature", "latent")
    bias = _site("emission_bias", dist.Normal(mean, deviation), "feature")
    if noise == "diagonal":
        errors = dist.Gamma(1 + _OFF_ZERO, 1 / deviation**2)
        sensor = _site("emission_variances", errors, "feature")[..., None] * jnp.eye(len(mean))
    else:
        errors = _flat_covariance(deviation)
        sensor = _site("emission_covariance", errors, "feature", "other_feature")
    drift = drift + _effect("dynamics", dynamics_inputs, data, scale, "latent")
    level = jnp.zeros(size)
    if readout is not None and readout.family is None:
        level = einsum("...ij,...j->...i", jnp.linalg.pinv(emission), mean - bias)
        level = level.reshape(-1, size).mean(0)
    bias = bias + _effect("emission", emission_inputs, data, deviation, "feature")
    opening = jnp.diag((_VAGUE * scale) ** 2)
    return LinearGaussian(
        level, opening, dynamics, dynamics_covariance, emission, sensor, drift, bias
    )
