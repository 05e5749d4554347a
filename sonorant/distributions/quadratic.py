"""Gaussian log densities of many frames under many states, as matrix products."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sonorant.data.batch import Gaps
from sonorant.kernels.forms import block_factor, on_accelerator
from sonorant.kernels.numerics import (
    LOG_2PI,
    cholesky,
    diagonal,
    einsum,
    invert_lower,
    matmul,
    transposed,
    with_derivative_of,
)

_BLOCK_ELEMENTS = 2**18
_NARROW_GAP = 4
_FEW_TERMS, _FEW_STATES = 16, 12


def map_blocks(function: Callable[..., Array], size: int, *arrays: Array) -> Array:
    """Apply `function` to blocks of about `size` items, keeping nothing between the passes.

    Work stays in the cache, and gradients are added up block by block in the parameters' own
    precision, so float32 frames still give accurate statistics.
    """
    total, mesh = len(arrays[0]), jax.sharding.get_abstract_mesh()
    if mesh.auto_axes and not total % mesh.size:
        # Each device takes the blocks of its own rows, or else all would gather them all.
        rows = jax.sharding.PartitionSpec(mesh.auto_axes)
        local = partial(map_blocks, function, size)
        return jax.shard_map(local, in_specs=rows, out_specs=rows, check_vma=False)(*arrays)
    size *= block_factor()
    if total <= 2 * size:
        return function(*arrays)
    size = next((even for even in range(size, size // 2, -1) if total % even == 0), size)
    blocks = [
        jnp.pad(array, [(0, -total % size)] + [(0, 0)] * (array.ndim - 1), mode="edge").reshape(
            -1, size, *array.shape[1:]
        )
        for array in arrays
    ]
    results = jax.lax.map(jax.checkpoint(lambda block: function(*block), prevent_cse=False), blocks)
    return results.reshape(-1, *results.shape[2:])[:total]


def linear_scores(
    basis: Callable[[Array], Float[Array, "block terms"]],
    frames: Float[Array, "*frames features"],
    coefficients: Float[Array, "states terms"],
) -> Float[Array, "*frames states"]:
    """`basis(frames) @ coefficients.T`, without holding the basis of every frame."""
    scores = map_blocks(
        lambda block: _combined(basis(block), coefficients.astype(block.dtype)),
        int(np.clip(_BLOCK_ELEMENTS // coefficients.shape[1], 256, 4096)),
        frames.reshape(-1, frames.shape[-1]),
    )
    return scores.reshape(*frames.shape[:-1], -1)


def _combined(
    terms: Float[Array, "block terms"], coefficients: Float[Array, "states terms"]
) -> Float[Array, "block states"]:
    """`terms @ coefficients.T`. A CPU's library takes several times too long over thin matrices,
    unless the frames lie last, as they then do for the gradient.
    """
    if terms.shape[1] > _FEW_TERMS or len(coefficients) > _FEW_STATES or on_accelerator():
        return matmul(terms, coefficients.T)

    def frames_last(terms: Array, coefficients: Array) -> Array:
        return einsum(
            "tn,tk->nk", transposed(terms, (1, 0)), jax.lax.optimization_barrier(coefficients.T)
        )

    def term_by_term(terms: Array, coefficients: Array) -> Array:
        pairs = zip(jnp.unstack(terms, axis=1), coefficients.T, strict=True)
        return jax.lax.optimization_barrier(
            reduce(jnp.add, [term[:, None] * own[None] for term, own in pairs])
        )

    return with_derivative_of(frames_last, term_by_term)(terms, coefficients)


def quadratic_scores(
    vectors: Float[Array, "*frames size"], matrices: Float[Array, "states size size"]
) -> Float[Array, "*frames states"]:
    """z'tz for every vector z and matrix t, using each distinct product of z once."""
    first, second = np.triu_indices(vectors.shape[-1])
    folded = (matrices + matrices.mT)[:, first, second] * np.where(first == second, 0.5, 1)[None]
    return linear_scores(lambda block: (block.T[first] * block.T[second]).T, vectors, folded)


def with_ones(*parts: Float[Array, "*frames _size"]) -> Float[Array, "*frames size"]:
    """The vectors (1, parts...), with zero for what is missing."""
    joined = jnp.concatenate([jnp.ones_like(parts[-1][..., :1]), *parts], -1)
    return jnp.where(jnp.isnan(joined), 0, joined)


def _missing_block(matrix: Array, indices: Array, used: Array) -> tuple[Array, Array]:
    """The rows of `matrix` for the missing entries, and the inverse root of their precision."""
    rows = jnp.where(used[:, None], matrix[indices], 0)
    precision = jnp.where(
        used[:, None] & used[None], -2 * rows[:, indices], jnp.eye(len(used), dtype=matrix.dtype)
    )
    return rows, invert_lower(cholesky(precision))


def at_gaps(values: Float[Array | np.ndarray, "rows frames *rest"], gaps: Gaps) -> Array:
    """The entries of `values` at every slot of `gaps`, along one axis."""
    picked = jnp.asarray(values)[np.arange(len(values))[:, None], gaps.frames]
    return picked.reshape(-1, *values.shape[2:])


def add_at_gaps(values: Array, gaps: Gaps, change: Array) -> Array:
    """The counterpart of `at_gaps`. Unused slots must hold zero."""
    change = change.reshape(*gaps.frames.shape, *change.shape[1:])
    return values.at[np.arange(len(values))[:, None], gaps.frames].add(change)


def marginal_corrections(
    matrices: Float[Array, "states size size"],
    bases: Float[Array, "slots size free"],
    columns: Int[Array, "slots most_missing"],
    first_output: int,
) -> Float[Array, "slots states free free"]:
    """What the quadratic form in v gains when z = basis v has its missing outputs integrated out.

    The result is not affine in `matrices`, but it is a log normaliser of something that is, so
    its gradient is still the expected statistics. The first entry of v is 1.
    """

    def correct(matrix: Array, basis: Array, missing: Array) -> Array:
        used = missing >= 0
        rows, inverse_root = _missing_block(
            matrix.astype(basis.dtype), missing + first_output, used
        )
        pull = matmul(inverse_root, 2 * matmul(rows, basis))
        constant = jnp.log(diagonal(inverse_root)).sum() + used.sum() * LOG_2PI / 2
        return (matmul(pull.T, pull) / 2).at[0, 0].add(constant.astype(pull.dtype))

    def at_width(width: int, bases: Array, columns: Array) -> Array:
        each = jax.vmap(jax.vmap(correct, (0, None, None)), (None, 0, 0))
        return each(matrices, bases, columns[:, :width])

    most = columns.shape[1]
    size = max(8, _BLOCK_ELEMENTS // (len(matrices) * most * matrices.shape[1]))
    if most <= _NARROW_GAP or len(bases) <= 2 * size:
        return map_blocks(partial(at_width, most), size, bases, columns)
    # A frame's work grows as the cube of its gap, so frames with like gaps share a block.
    widths = [*(width for width in (1, _NARROW_GAP) if width < most), most]

    def block(bases: Array, columns: Array) -> Array:
        needed = ((columns >= 0).sum(1).max() > np.array(widths)).sum()
        return jax.lax.switch(
            needed, [partial(at_width, width) for width in widths], bases, columns
        )

    order = jnp.argsort((columns >= 0).sum(1))
    return map_blocks(block, max(size, 32), bases[order], columns[order])[jnp.argsort(order)]


def condition_draws(
    precisions: Float[Array, "states outputs outputs"],
    states: Int[Array, "rows frames"],
    draws: Float[Array, "rows frames outputs"],
    values: Float[Array, "rows frames outputs"],
    gaps: Gaps | None,
) -> Float[Array, "rows frames outputs"]:
    """Fill in `values` from unconditional `draws`, shifted to agree with what was observed."""
    filled = jnp.where(jnp.isnan(values), draws, values)
    if gaps is None or not gaps.frames.size:
        return filled
    shifts = map_blocks(
        jax.vmap(lambda state, *rest: conditional_shift(precisions[state], *rest)),
        1024,
        at_gaps(states, gaps),
        at_gaps(filled - draws, gaps),
        jnp.reshape(gaps.columns, (-1, gaps.columns.shape[-1])),
    )
    return add_at_gaps(filled, gaps, shifts)


def conditional_shift(precision: Array, surprise: Array, missing: Array) -> Array:
    """How far the missing entries of a Gaussian move when the others move by `surprise`."""
    rows, inverse_root = _missing_block(
        -precision.astype(surprise.dtype) / 2, missing, missing >= 0
    )
    shift = einsum("ki,kj,j->i", inverse_root, inverse_root, 2 * matmul(rows, surprise))
    return jnp.zeros_like(surprise).at[missing].add(shift)


def agreeing_with(draws: Array, covariances: Array, values: Array) -> Array:
    """Gaussian `draws`, or their means, conditioned on those of the `values` that are not NaN."""
    seen = jnp.broadcast_to(~jnp.isnan(values), draws.shape)
    covariances = jnp.broadcast_to(covariances, (*draws.shape, draws.shape[-1]))
    among_seen = jnp.where(
        seen[..., None] & seen[..., None, :], covariances, jnp.eye(seen.shape[-1])
    )
    surprise = jnp.where(seen, values - draws, 0)[..., None]
    return draws + matmul(covariances, jnp.linalg.solve(among_seen, surprise))[..., 0]
