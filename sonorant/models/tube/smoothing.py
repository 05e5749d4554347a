"""Sharing evidence between frames: each one's Laplace fit is an observation of an AR(1) chain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.kernels.kalman import kalman_smoother
from sonorant.kernels.linear_gaussian import LinearGaussian
from sonorant.kernels.numerics import einsum
from sonorant.models.tube import laplace, spectrum
from sonorant.models.tube.laplace import Evidence
from sonorant.models.tube.spectrum import GAIN, HAS_PRIOR, PERSISTENCE, SIZE

ENVELOPE_FREQUENCIES = np.arange(50, spectrum.CEILING, 100, dtype=np.float32)
# Windows overlap, and the model's errors persist, so a frame counts as this much of one.
FRESH_SHARE = 0.4


class Smoothed(NamedTuple):
    """Natural parameters, and standard deviations: theirs and those of log|H|."""

    mean: Float[Array, "frames size"]
    sd: Float[Array, "frames size"]
    envelope_sd: Float[Array, "frames frequencies"]


def smooth_expansions(
    fits: laplace.Expansion, starts: Bool[Array, " frames"]
) -> tuple[Array, Array]:
    """Whitened means and covariances. The chain begins afresh wherever `starts` is true."""
    identity = jnp.eye(SIZE, dtype=fits.point.dtype)
    # A little ridge keeps directions that a frame says nothing about positive in float32.
    ridge = 1e-3 + 1e-5 * jnp.diagonal(fits.curvature, axis1=1, axis2=2)
    root = jnp.linalg.cholesky(FRESH_SHARE * fits.curvature + ridge[..., None] * identity[None])
    # Gain and delay are carried as offsets from the frame's own mode.
    centre = fits.point * HAS_PRIOR[None]
    pull = jax.scipy.linalg.solve_triangular(root, fits.gradient[..., None], lower=True)[..., 0]
    observed = einsum("fij,fi->fj", root, centre) + FRESH_SHARE * pull
    kept = jnp.where(starts[:, None], 0, PERSISTENCE[None])[..., None] * identity[None]
    chain = LinearGaussian(
        0 * identity[0], identity, kept, identity[None] - kept**2, root.mT, identity
    )
    result = kalman_smoother(chain, observed)
    return result.means + fits.point - centre, result.covariances


@jax.jit
def smooth(fits: laplace.Expansion, starts: Array) -> Smoothed:
    means, covariances = smooth_expansions(fits, starts)
    values, root = spectrum.natural(means), jnp.asarray(spectrum.PRIOR_ROOT)
    covariances = einsum("pi,fij,qj->fpq", root, covariances, root)
    grid = jnp.broadcast_to(ENVELOPE_FREQUENCIES[None], (len(means), len(ENVELOPE_FREQUENCIES)))
    own = slice(spectrum.TILT)
    slopes = spectrum.voice_slopes(values, jnp.ones_like(means[:, GAIN]), grid).magnitude[:, own]
    variance = (einsum("fpq,fqb->fpb", covariances[:, own, own], slopes) * slopes).sum(1)
    sd = jnp.sqrt(jnp.diagonal(covariances, axis1=1, axis2=2))
    return Smoothed(values, sd, jnp.sqrt(jnp.maximum(variance, 0)))


@jax.jit
def fit_frames(start: Array, evidence: Evidence, polarity: Array) -> laplace.Expansion:
    turned = evidence.value.phase + np.pi * (polarity < 0)[:, None]
    evidence = evidence._replace(value=evidence.value._replace(phase=turned))
    return laplace.descend(start, evidence, 6, phase=True)
