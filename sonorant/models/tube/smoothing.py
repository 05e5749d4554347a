"""Sharing evidence between frames: each one's Laplace fit is an observation of an AR(1) chain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.kernels.kalman import tridiagonal
from sonorant.kernels.numerics import diagonal, einsum
from sonorant.kernels.ragged import following
from sonorant.models.tube import laplace, spectrum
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
    # A little ridge keeps directions that a frame says nothing about positive despite rounding.
    ridge = 1e-3 + 1e-5 * diagonal(fits.curvature)
    # Gain and delay are carried as offsets from the frame's own mode.
    centre = fits.point * HAS_PRIOR[None]
    linear = FRESH_SHARE * (einsum("fij,fj->fi", fits.curvature, centre) + fits.gradient)
    kept = jnp.where(starts[:, None], 0, PERSISTENCE[None]).at[0].set(0).astype(linear.dtype)
    step, identity = 1 / (1 - kept**2), np.eye(SIZE, dtype=bool)[None]
    own = (ridge + step + following(kept**2 * step))[..., None] * identity
    coupling = -following(kept * step)[..., None] * identity
    chain = FRESH_SHARE * fits.curvature + own, coupling, linear + ridge * centre
    moments = tridiagonal.solve(tridiagonal.Tridiagonal(*(part[..., None] for part in chain)))
    return moments.means[..., 0] + fits.point - centre, moments.covariances[..., 0]


@jax.jit
def smooth(fits: laplace.Expansion, starts: Array) -> Smoothed:
    # Sharp harmonics make the chain too ill-conditioned for float32.
    with jax.enable_x64(True):
        wide = smooth_expansions(jax.tree.map(lambda part: part.astype(float), fits), starts)
        means, covariances = (part.astype(np.float32) for part in wide)
    values, root = spectrum.natural(means), jnp.asarray(spectrum.PRIOR_ROOT)
    covariances = einsum("pi,fij,qj->fpq", root, covariances, root)
    grid = jnp.broadcast_to(ENVELOPE_FREQUENCIES[None], (len(means), len(ENVELOPE_FREQUENCIES)))
    own = slice(spectrum.TILT)
    slopes = spectrum.voice_slopes(values, jnp.ones_like(means[:, GAIN]), grid).magnitude[:, own]
    variance = (einsum("fpq,fqb->fpb", covariances[:, own, own], slopes) * slopes).sum(1)
    sd = jnp.sqrt(jnp.diagonal(covariances, axis1=1, axis2=2))
    return Smoothed(values, sd, jnp.sqrt(jnp.maximum(variance, 0)))
