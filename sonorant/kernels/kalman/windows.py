"""The Kalman likelihood of every window of a sequence, with the state begun afresh in each.

A *schedule* names the regime at each offset into a window. The filter's covariances depend on the
schedule and not on the data, so `kalman_filter` finds them once, and only means pass over frames.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from sonorant.kernels.kalman.inference import kalman_filter
from sonorant.kernels.kalman.linear_gaussian import LinearGaussian
from sonorant.kernels.numerics import LOG_2PI, cholesky, diagonal, einsum, invert_lower, matmul
from sonorant.kernels.ragged import preceding


class Regimes(NamedTuple):
    """Systems whose frames are whitened, and cut to the part that the state can explain.

    `whitener` maps (1, y) to unit noise. Its first rows observe `loading` times the state, and the
    others nothing.
    """

    whitener: Float[Array, "regimes observed observed+1"]
    log_determinant: Float[Array, " regimes"]
    loading: Float[Array, "regimes seen state"]
    initial_mean: Float[Array, "regimes state"]
    dynamics: Float[Array, "regimes state state"]
    dynamics_bias: Float[Array, "regimes state"]


class Gains(NamedTuple):
    """At each offset: the innovation's precision, its density's log constant, and the gain."""

    schedules: Int[Array, "schedules offsets"]
    precisions: Float[Array, "schedules offsets seen seen"]
    constants: Float[Array, "schedules offsets"]
    gains: Float[Array, "schedules offsets state seen"]


class Evidence(NamedTuple):
    """Each frame's whitened part that bears on the state, and the log density of the rest."""

    seen: Float[Array, "regimes seen frames"]
    rest: Float[Array, "regimes frames"]


def prepare(
    systems: LinearGaussian, schedules: Int[Array, "schedules offsets"]
) -> tuple[Regimes, Gains]:
    """Every part of `systems` has a leading axis of regimes, and the sensor noise is invertible."""
    root = invert_lower(cholesky(systems.emission_cov))
    rotation, loading = jnp.linalg.qr(matmul(root, systems.emission), "complete")
    loading, whitener = loading[:, : loading.shape[-1]], matmul(rotation.mT, root)
    seen, unit = loading.shape[1], jnp.eye(loading.shape[1], dtype=root.dtype)
    regimes = Regimes(
        jnp.concatenate([-matmul(whitener, systems.emission_bias[..., None]), whitener], -1),
        jnp.log(diagonal(root)).sum(-1) - (root.shape[-1] - seen) * LOG_2PI / 2,
        loading,
        systems.initial_mean,
        systems.dynamics,
        systems.dynamics_bias,
    )
    first, loadings = schedules[:, 0], loading[schedules]
    centered = LinearGaussian(
        jnp.zeros_like(systems.initial_mean[first]),
        systems.initial_cov[first],
        systems.dynamics[schedules],
        systems.dynamics_cov[schedules],
        loadings,
        unit,
    )
    filtered = kalman_filter(centered, jnp.zeros((*schedules.shape, seen), root.dtype))
    gains = matmul(filtered.covariances, loadings.mT)
    precisions = unit[None, None] - matmul(loadings, gains)
    return regimes, Gains(schedules, precisions, filtered.log_predictive, gains)


def evidence(regimes: Regimes, frames: Float[Array, "frames observed"]) -> Evidence:
    white = einsum("kpq,tq->kpt", regimes.whitener[..., 1:], frames) + regimes.whitener[..., :1]
    seen, rest = jnp.split(white, [regimes.loading.shape[1]], 1)
    return Evidence(seen, regimes.log_determinant[:, None] - (rest**2).sum(1) / 2)


def window_log_likelihoods(
    regimes: Regimes, gains: Gains, frames: Evidence, longest: Array | int
) -> Float[Array, "offsets schedules frames"]:
    """Entry [d, s, t] is for the d + 1 frames that end at t, if d ≤ t and d < `longest`."""
    offsets, count = gains.schedules.shape[1], frames.rest.shape[1]

    def step(offset: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        means, totals, table = carry
        now, precision, constant, gain = (part[:, offset] for part in gains)
        onward = gains.schedules[:, jnp.minimum(offset + 1, offsets - 1)]
        error = frames.seen[now] - matmul(regimes.loading[now], means)
        misfit = (error * matmul(precision, error)).sum(1)
        totals = preceding(totals, 1) + frames.rest[now] + constant[:, None] - misfit / 2
        means = matmul(regimes.dynamics[onward], means + matmul(gain, error))
        means = preceding(means + regimes.dynamics_bias[onward][..., None], 2)
        return means, totals, table.at[offset].set(totals)

    means = regimes.initial_mean[gains.schedules[:, 0]][..., None].repeat(count, -1)
    table = jnp.zeros((offsets, len(means), count), means.dtype)
    return lax.fori_loop(0, longest, step, (means, table[0], table))[2]
