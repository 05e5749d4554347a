"""A Gibbs sweep over a switching system's regimes, with the continuous state integrated out.

Given the state's path, a small noise leaves the regimes no freedom. Here each frame's regime is
drawn given only the others and the observations (Gerlach, Carter & Kohn, 2000).

A *form* is the matrix F of the log potential z'Fz, where z is 1 followed by one or two states.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sonorant.kernels.kalman.switching import Moves, Quadratic
from sonorant.kernels.ragged import FrameMask, following
from sonorant.kernels.small import invert, product, rows_last, transpose

type Forms = Float[Array, "size size batch"]


def _integrated(forms: Forms, size: int) -> Forms:
    """Over the last state, up to a constant that all forms share."""
    inverse, log_determinant = invert(-2 * forms[-size:, -size:])
    pull = 2 * forms[-size:, :-size]
    rest = forms[:-size, :-size] + product(transpose(pull), product(inverse, pull)) / 2
    return rest.at[0, 0].add(-log_determinant / 2)


def _on_last_state(forms: Forms) -> Forms:
    """As forms in two states, of which the first has no effect."""
    size = len(forms) - 1
    places = np.r_[0, size + 1 : 2 * size + 1]
    wider = jnp.zeros((2 * size + 1, 2 * size + 1, forms.shape[-1]), forms.dtype)
    return wider.at[np.ix_(places, places)].set(forms)


def collapsed_sweep(
    key: PRNGKeyArray,
    moves: Moves,
    opening: Float[Array, "state+1 state+1"],
    steps: Float[Array, "regimes 2*state+1 2*state+1"],
    evidence: Quadratic,
    mask: FrameMask,
    regimes: Int[Array, "rows frames"],
) -> Int[Array, "rows frames"]:
    """`steps` are each regime's forms in (1, x_{t-1}, x_t), and `opening` is the first state's."""
    (rows, frames), count, size = regimes.shape, len(steps), len(opening) - 1
    opening, steps = ((own + own.mT) / 2 for own in (opening, steps))
    swapped = np.r_[0, size + 1 : 2 * size + 1, 1 : size + 1]
    into = rows_last(steps[:, swapped][:, :, swapped]).repeat(rows, -1)
    goes_on, own_rows = following(mask.linked, 1), np.arange(rows)

    def seen(frame: Array) -> Forms:
        """Without their constants, for each regime and then each row."""
        linear, square = (
            jnp.broadcast_to(own[:, frame % own.shape[1]], (rows, count, *own.shape[3:]))
            for own in evidence[1:]
        )
        edge = linear[..., None] / 2
        forms = jnp.block([[jnp.zeros((rows, count, 1, 1)), edge.mT], [edge, square]])
        return rows_last(forms.swapaxes(0, 1).reshape(count * rows, size + 1, size + 1))

    def backward(later: Forms, frame: Array) -> tuple[Forms, Forms]:
        regime = regimes[:, frame]
        known = later + seen(frame)[..., regime * rows + own_rows]
        earlier = _integrated(rows_last(steps[regime]) + _on_last_state(known), size)
        return jnp.where(mask.linked[:, frame], earlier, 0).at[0, 0].set(0), later

    def forward(last: tuple[Forms, Array], inputs: tuple) -> tuple[tuple[Forms, Array], Array]:
        (earlier, before), (frame, later, noise) = last, inputs
        linked = mask.linked[:, frame]
        ahead = _integrated(into + _on_last_state(jnp.tile(earlier, count)), size)
        here = jnp.where(jnp.tile(linked, count), ahead, opening[..., None]) + seen(frame)
        scores = _integrated(here + jnp.tile(later, count), size).reshape(count, rows).T
        scores += evidence.constant[:, frame]
        scores += jnp.where(linked[:, None], moves.log_transition[before], moves.log_initial)
        leaving = moves.log_transition.T[regimes[:, frame + 1]]
        scores += jnp.where(goes_on[:, frame, None], leaving, 0)
        regime = jnp.where(mask.valid[:, frame], (scores + noise).argmax(1), 0).astype(before.dtype)
        return (here[..., regime * rows + own_rows].at[0, 0].set(0), regime), regime

    nothing, numbers = jnp.zeros((size + 1, size + 1, rows)), jnp.arange(frames)
    future = lax.scan(backward, nothing, numbers, reverse=True)[1]
    noise = jax.random.gumbel(key, (frames, rows, count))
    return lax.scan(forward, (nothing, regimes[:, 0]), (numbers, future, noise))[1].T
