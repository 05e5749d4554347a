"""A Gaussian chain in information form: the density ∝ exp(-x'Jx/2 + h'x), J block tridiagonal.

Arrays are time-major with the rows of the batch last. Where all rows share J, its last axis has
size one, and the costly half of the work is done once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from sonorant.kernels.ragged import following, preceding
from sonorant.kernels.small import apply, cholesky, invert, outer, product, transpose


class Tridiagonal(NamedTuple):
    """`coupling[t]` is the block J[t, t-1], and is zero where a sequence begins."""

    diagonal: Float[Array, "frames size size #rows"]
    coupling: Float[Array, "frames size size #rows"]
    linear: Float[Array, "frames size rows"]


class Moments(NamedTuple):
    """`cross[t]` is Cov(x_t, x_{t-1}). `draw` is a sample if noise was given."""

    means: Float[Array, "frames size rows"]
    covariances: Float[Array, "frames size size #rows"]
    cross: Float[Array, "frames size size #rows"]
    log_determinant: Float[Array, " #rows"]
    draw: Float[Array, "frames size rows"] | None


def solve(chain: Tridiagonal, noise: Array | None = None, parallel: bool = False) -> Moments:
    """The moments, and the draw that standard normal `noise` maps to."""
    return (_by_cyclic_reduction if parallel else _by_elimination)(chain, noise)


def _by_elimination(chain: Tridiagonal, noise: Array | None) -> Moments:
    def eliminate(earlier: Array, blocks: tuple[Array, Array]) -> tuple[Array, tuple]:
        diagonal, coupling = blocks
        gain = product(coupling, earlier)
        conditional, log_determinant = invert(diagonal - product(gain, transpose(coupling)))
        return conditional, (conditional, gain, log_determinant)

    def widen(later: Array, blocks: tuple[Array, Array]) -> tuple[Array, tuple]:
        conditional, gain = blocks
        cross = -product(later, gain)
        covariance = conditional - product(transpose(gain), cross)
        return covariance, (covariance, cross)

    def substitute(gains: Array, vectors: Array, reverse: bool) -> Array:
        def step(neighbour: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            gain, vector = inputs
            return (vector - apply(transpose(gain) if reverse else gain, neighbour),) * 2

        return lax.scan(step, jnp.zeros_like(vectors[0]), (gains, vectors), reverse=reverse)[1]

    zero = jnp.zeros(jnp.broadcast_shapes(*(b.shape[1:] for b in chain[:2])), chain.linear.dtype)
    _, (conditionals, gains, log_determinants) = lax.scan(eliminate, zero, chain[:2])
    onward = following(gains)
    _, (covariances, cross) = lax.scan(widen, zero, (conditionals, onward), reverse=True)
    offsets = apply(conditionals, substitute(gains, chain.linear, False))
    draw = None
    if noise is not None:
        draw = substitute(onward, offsets + apply(cholesky(conditionals), noise), True)
    means = substitute(onward, offsets, True)
    return Moments(means, covariances, preceding(cross), log_determinants.sum(0), draw)


def _by_cyclic_reduction(chain: Tridiagonal, noise: Array | None) -> Moments:
    """Eliminate every odd frame at once, solve for the even ones, and substitute back."""
    frames, size = chain.linear.shape[:2]
    if frames == 1:
        return _by_elimination(chain, noise)
    if frames % 2:
        extra = jnp.broadcast_to(jnp.eye(size)[..., None], chain.diagonal.shape[1:])
        chain, noise = jax.tree.map(lambda v: jnp.concatenate([v, 0 * v[:1]]), (chain, noise))
        chain = chain._replace(
            diagonal=chain.diagonal.at[-1].set(extra.astype(chain.diagonal.dtype))
        )
    even, odd = (jax.tree.map(lambda v, first=first: v[first::2], chain) for first in (0, 1))
    conditional, log_determinants = invert(odd.diagonal)
    onward = following(even.coupling)
    left, right = product(conditional, odd.coupling), product(conditional, transpose(onward))
    offset = apply(conditional, odd.linear)
    reduced = Tridiagonal(
        even.diagonal - product(transpose(odd.coupling), left) - preceding(product(onward, right)),
        -preceding(product(onward, left)),
        even.linear - apply(transpose(odd.coupling), offset) - preceding(apply(onward, offset)),
    )
    coarse = _by_cyclic_reduction(reduced, None if noise is None else noise[::2])

    def weave(evens: Array, odds: Array) -> Array:
        return jnp.stack([evens, odds], 1).reshape(-1, *odds.shape[1:])[:frames]

    def between(evens: Array, offset: Array) -> Array:
        return weave(evens, offset - apply(left, evens) - apply(right, following(evens)))

    spanning = following(coarse.cross)
    with_left = -product(left, coarse.covariances) - product(right, spanning)
    with_right = -product(left, transpose(spanning)) - product(right, following(coarse.covariances))
    own = conditional - product(with_left, transpose(left)) - product(with_right, transpose(right))
    draw = None
    if noise is not None and coarse.draw is not None:
        draw = between(coarse.draw, offset + apply(cholesky(conditional), noise[1::2]))
    return Moments(
        between(coarse.means, offset),
        weave(coarse.covariances, own),
        weave(preceding(transpose(with_right)), with_left),
        coarse.log_determinant + log_determinants.sum(0),
        draw,
    )


def spread_term(chain: Tridiagonal, moments: Moments) -> Float[Array, " #rows"]:
    """What the covariances add to the expectation of -x'Jx/2."""
    terms = chain.diagonal * moments.covariances / 2 + chain.coupling * moments.cross
    return -terms.sum((0, 1, 2))


def log_integral(chain: Tridiagonal, moments: Moments) -> Float[Array, " rows"]:
    """log ∫ exp(-x'Jx/2 + h'x) dx."""
    frames, size = chain.linear.shape[:2]
    peak = (chain.linear * moments.means).sum((0, 1))
    return (peak - moments.log_determinant + frames * size * math.log(2 * math.pi)) / 2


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
    second = moments._replace(
        covariances=moments.covariances + outer(means, means),
        cross=moments.cross + outer(means, preceding(means)),
    )
    tangent = (change.linear * means).sum((0, 1)) + spread_term(change, second)
    return (log_integral(chain, moments), moments), (tangent, jax.tree.map(jnp.zeros_like, moments))
