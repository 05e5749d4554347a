"""A Gaussian chain in information form: the density ∝ exp(-x'Jx/2 + h'x), J block tridiagonal.

Arrays are time-major with the rows of the batch last. Where all rows share J, its last axis has
size one, and the costly half of the work is done once.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sonorant.kernels.forms import kalman_in_parallel
from sonorant.kernels.numerics import LOG_2PI
from sonorant.kernels.ragged import following, preceding
from sonorant.kernels.small import (
    apply,
    cholesky,
    diagonal,
    identity,
    invert,
    outer,
    product,
    transpose,
)


class Tridiagonal(NamedTuple):
    """`coupling[t]` is the block J[t + 1, t], and is zero where a sequence ends."""

    diagonal: Float[Array, "frames size size #rows"]
    coupling: Float[Array, "frames size size #rows"]
    linear: Float[Array, "frames size rows"]


class Moments(NamedTuple):
    """`cross[t]` is Cov(x_{t+1}, x_t). `draw` is a sample, if noise was given.

    `inflation` is the largest J_ii Var(x_i), which tells how much rounding is magnified.
    """

    means: Float[Array, "frames size rows"]
    covariances: Float[Array, "frames size size #rows"]
    cross: Float[Array, "frames size size #rows"]
    log_determinant: Float[Array, " #rows"]
    inflation: Float[Array, ""]
    draw: Float[Array, "frames size rows"] | None


def solve(chain: Tridiagonal, noise: Array | None = None) -> Moments:
    """The moments, and the draw that standard normal `noise` maps to."""
    if len(chain.linear) > 1 and kalman_in_parallel(len(chain.linear)):
        return solve_in_parallel(chain, noise)
    return eliminate(lambda t: (chain.diagonal[t], chain.coupling[t]), chain.linear, noise)


def eliminate(
    blocks: Callable[[Array], tuple[Array, Array]], linear: Array, noise: Array | None = None
) -> Moments:
    """`solve`, with each frame's diagonal and coupling blocks made only when they are needed."""
    frames = jnp.arange(len(linear), dtype=jnp.uint32)

    def forward(absorbed: Array, frame: Array) -> tuple[Array, tuple]:
        own, coupling = blocks(frame)
        conditional, log_determinant = invert(own - absorbed)
        gain = product(coupling, conditional)
        return product(gain, transpose(coupling)), (
            conditional,
            gain,
            log_determinant,
            diagonal(own),
        )

    def backward(state: tuple, frame: Array) -> tuple[tuple[Array, Array, Array], None]:
        """Overwrites the forward results, since fresh memory costs as much as the arithmetic."""
        later, conditionals, gains = state
        cross = -product(later, gains[frame])
        covariance = conditionals[frame] - product(transpose(gains[frame]), cross)
        put = partial(lax.dynamic_update_index_in_dim, index=frame, axis=0)
        return (covariance, put(conditionals, covariance), put(gains, cross)), None

    def substitute(vectors: Array, reverse: bool) -> Array:
        def step(neighbour: Array, frame: Array) -> tuple[Array, Array]:
            if reverse:
                return (vectors[frame] - apply(transpose(gains[frame]), neighbour),) * 2
            reduced = vectors[frame] - neighbour
            return apply(gains[frame], reduced), reduced

        return lax.scan(step, jnp.zeros_like(vectors[0]), frames, reverse=reverse)[1]

    shapes = (block.shape for block in jax.eval_shape(blocks, jnp.uint32(0)))
    zero = jnp.zeros(jnp.broadcast_shapes(*shapes), linear.dtype)
    _, (conditionals, gains, log_determinants, precisions) = lax.scan(forward, zero, frames)
    offsets = apply(conditionals, substitute(linear, False))
    means, draw = substitute(offsets, True), None
    if noise is not None:
        draw = substitute(offsets + apply(cholesky(conditionals), noise), True)
    # The means must be finished first, or the buffers would have to be copied.
    means, conditionals, gains = lax.optimization_barrier((means, conditionals, gains))
    (_, covariances, cross), _ = lax.scan(
        backward, (zero, conditionals, gains), frames, reverse=True
    )
    inflation = (precisions * diagonal(covariances)).max()
    return Moments(means, covariances, cross, log_determinants.sum(0), inflation, draw)


def solve_in_parallel(chain: Tridiagonal, noise: Array | None = None) -> Moments:
    """Cyclic reduction: eliminate every odd frame at once, solve the rest, and substitute back."""
    frames, size = chain.linear.shape[:2]
    if frames == 1:
        return solve(chain, noise)
    precisions = diagonal(chain.diagonal)
    if frames % 2:
        chain, noise = jax.tree.map(lambda v: jnp.concatenate([v, 0 * v[:1]]), (chain, noise))
        chain = chain._replace(diagonal=chain.diagonal.at[-1].add(identity(size)))
    even, odd = (jax.tree.map(lambda v, first=first: v[first::2], chain) for first in (0, 1))
    conditional, log_determinants = invert(odd.diagonal)
    left, right = product(conditional, even.coupling), product(conditional, transpose(odd.coupling))
    offset = apply(conditional, odd.linear)
    back = transpose(even.coupling)
    reduced = Tridiagonal(
        even.diagonal - product(back, left) - preceding(product(odd.coupling, right)),
        -product(odd.coupling, left),
        even.linear - apply(back, offset) - preceding(apply(odd.coupling, offset)),
    )
    coarse = solve_in_parallel(reduced, None if noise is None else noise[::2])

    def weave(evens: Array, odds: Array) -> Array:
        return jnp.stack([evens, odds], 1).reshape(-1, *odds.shape[1:])[:frames]

    def between(evens: Array, offset: Array) -> Array:
        return weave(evens, offset - apply(left, evens) - apply(right, following(evens)))

    with_left = -product(left, coarse.covariances) - product(right, coarse.cross)
    with_right = -product(left, transpose(coarse.cross)) - product(
        right, following(coarse.covariances)
    )
    own = conditional - product(with_left, transpose(left)) - product(with_right, transpose(right))
    covariances, draw = weave(coarse.covariances, own), None
    if noise is not None and coarse.draw is not None:
        draw = between(coarse.draw, offset + apply(cholesky(conditional), noise[1::2]))
    return Moments(
        between(coarse.means, offset),
        covariances,
        weave(with_left, transpose(with_right)),
        coarse.log_determinant + log_determinants.sum(0),
        (precisions * diagonal(covariances)).max(),
        draw,
    )


def spread_term(
    own: Array, coupling: Array, covariances: Array, cross: Array
) -> Float[Array, " #rows"]:
    """What the covariances add to the expectation of -x'Jx/2."""
    terms = own * covariances / 2 + coupling * cross
    return -terms.sum((0, 1, 2))


def log_integral(chain: Tridiagonal, moments: Moments) -> Float[Array, " rows"]:
    """log ∫ exp(-x'Jx/2 + h'x) dx."""
    frames, size = chain.linear.shape[:2]
    peak = (chain.linear * moments.means).sum((0, 1))
    return (peak - moments.log_determinant + frames * size * LOG_2PI) / 2


@jax.custom_jvp
def log_normalizer(chain: Tridiagonal) -> tuple[Float[Array, " rows"], Moments]:
    """The log integral, whose gradient is the moments; and the moments, as constants."""
    moments = solve(chain)
    return log_integral(chain, moments), moments


@log_normalizer.defjvp
def _log_normalizer_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (chain,), (change,) = primals, tangents
    moments = solve(chain)
    means = moments.means
    second = (
        moments.covariances + outer(means, means),
        moments.cross + outer(following(means), means),
    )
    tangent = (change.linear * means).sum((0, 1)) + spread_term(
        change.diagonal, change.coupling, *second
    )
    return (log_integral(chain, moments), moments), (tangent, jax.tree.map(jnp.zeros_like, moments))
