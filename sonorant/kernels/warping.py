"""Dynamic time warping of one template against every stretch of a stream."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from sonorant.kernels.precision import in_precision_of


class Warps(NamedTuple):
    """For each frame of the stream, the cheapest match that ends there."""

    costs: Float[Array, " frames"]
    starts: Int[Array, " frames"]


@in_precision_of("stream")
@jax.jit
def warp_template(
    template: Float[ArrayLike, "steps features"],
    stream: Float[ArrayLike, "frames features"],
    penalty: ArrayLike = 0.0,
    length: ArrayLike | None = None,
    unknown: ArrayLike = 0.0,
) -> Warps:
    """Each of the template's first `length` steps takes one frame, 0, 1 or 2 after the last.

    A step costs the mean squared difference over the features that both have, or `unknown` if NaN
    leaves none, plus `penalty` unless it advances by 1. `costs` are means over the steps, so they
    compare across matches. The stream may be padded at its end with anything. No match crosses two
    infinite frames in a row.
    """
    template, stream = jnp.asarray(template), jnp.asarray(stream)
    if template.ndim != 2 or template.shape[1:] != stream.shape[1:] or not template.size:
        raise ValueError(f"the template is {template.shape}, but the stream is {stream.shape}")
    steps = len(template) if length is None else jnp.asarray(length)

    walls = jnp.where(jnp.isinf(stream).any(1), jnp.inf, 0)

    def distances(index: ArrayLike) -> Array:
        differences = stream.T - template[index][:, None]
        seen = ~jnp.isnan(differences)
        total, count = (jnp.where(seen, differences, 0) ** 2).sum(0), seen.sum(0)
        return jnp.where(count > 0, total / jnp.maximum(count, 1), unknown) + walls

    def step(before: Warps, index: Array) -> tuple[Warps, None]:
        def advanced(frames: int) -> Warps:
            costs, starts = (jnp.roll(part, frames) for part in before)
            return Warps(jnp.where(places < frames, jnp.inf, costs), starts)

        best = advanced(1)
        for other in (before, advanced(2)):
            better = other.costs + penalty < best.costs
            best = _choose(better, other._replace(costs=other.costs + penalty), best)
        best = best._replace(costs=best.costs + distances(index))
        return _choose(index < steps, best, before), None

    places = jnp.arange(len(stream))
    last, _ = jax.lax.scan(step, Warps(distances(0), places), jnp.arange(1, len(template)))
    return last._replace(costs=last.costs / steps)


def _choose(condition: Array, chosen: Warps, otherwise: Warps) -> Warps:
    return Warps(*(jnp.where(condition, *pair) for pair in zip(chosen, otherwise, strict=True)))
