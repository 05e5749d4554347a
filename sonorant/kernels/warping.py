"""Dynamic time warping of one template against every stretch of a stream."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from sonorant.kernels.precision import in_precision_of


class Warps(NamedTuple):
    """For each frame of a stream, the cheapest match of a template that ends there.

    Attributes:
        costs: Its mean cost over the template's steps, of shape (frames,).
        starts: The frame at which it begins, likewise.
    """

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
    """Match a template against every stretch of a stream, by dynamic time warping.

    Each step of the template takes one frame, which lies 0, 1 or 2 after the last step's. It costs
    the mean squared difference over the features that both have.

    Args:
        template: Shape (steps, features). NaN is missing.
        stream: Shape (frames, features). NaN is missing, and the end may be padded with anything.
            No match crosses two infinite frames in a row.
        penalty: What a step costs besides, unless it advances by exactly one frame.
        length: How many of the template's steps to use, if the rest are padding.
        unknown: The cost of a step that has no feature in common with its frame.

    Returns:
        For each frame, the `costs` and `starts` of the best match that ends there. Costs are means
        over the steps, so they compare across matches.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import warp_template

        stream = np.array([[9.0], [1.0], [2.0], [3.0], [9.0]])
        costs, starts = warp_template(np.array([[1.0], [2.0], [3.0]]), stream)
        assert costs.argmin() == 3 and starts[3] == 1
        ```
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
