"""Gamma variates, on which every conjugate draw rests."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray


def log_gamma_draw(key: PRNGKeyArray, shape_parameter: Array) -> Array:
    """The logarithm of a Gamma(`shape_parameter`, 1) draw, which cannot underflow.

    Marsaglia & Tsang's (2000) method, with all elements in one loop: on a CPU,
    `jax.random.loggamma` runs a loop for each.
    """
    shape, dtype = shape_parameter.shape, shape_parameter.dtype
    offset = shape_parameter + 2 / 3

    def attempt(state: tuple) -> tuple[Array, Array, Array]:
        count, pending, drawn = state
        first, second, third = jax.random.uniform(
            jax.random.fold_in(key, count), (3, *shape), dtype, jnp.finfo(dtype).eps / 2
        )
        normal = jax.lax.erf_inv(2 * first - 1) * 2**0.5
        log_cube = 3 * jnp.log1p(normal / jnp.sqrt(9 * offset))
        accept = jnp.log(second) < normal**2 / 2 + offset * (log_cube - jnp.expm1(log_cube))
        # Gamma(a) is Gamma(a + 1) times a uniform to the power 1/a.
        proposal = jnp.log(offset) + log_cube + jnp.log(third) / shape_parameter
        return count + 1, pending & ~accept, jnp.where(pending & accept, proposal, drawn)

    start = jnp.int32(0), jnp.isfinite(offset) & (shape_parameter > 0), offset * jnp.nan
    return jax.lax.while_loop(lambda state: state[1].any(), attempt, start)[2]
