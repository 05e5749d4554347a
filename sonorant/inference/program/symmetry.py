"""Which axes of a program's sites number its states, so that draws can be given one numbering."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sonorant.data.batch import Batch
from sonorant.inference.program.running import ProgramData, log_density, run

_MOST_TRIALS = 2000
_FRAMES_COMPARED = 50

type StateAxes = dict[str, tuple[int, ...]]


def find_state_axes(
    function: Callable,
    training: ProgramData,
    batch: Batch,
    values: dict[str, np.ndarray],
    num_states: int,
) -> StateAxes | None:
    """The axes whose renumbering renumbers the chain and leaves the prior as it was.

    There are none if the program tells its states apart, as an ordered prior does. An axis may
    have the states' size by chance, so each choice is tried at `values`, which are a random draw.
    """

    @jax.jit
    def evaluate(training: ProgramData, frames: Array, values: dict[str, Array]) -> tuple:
        trace = run(function, training, values)
        chain = trace.chain
        scores = chain.scores(batch._replace(values=frames))[:, :_FRAMES_COMPARED]
        log_prior = sum(map(log_density, (trace.latent | trace.factors).values()), jnp.zeros(()))
        return log_prior, scores, chain.chain.log_initial, chain.chain.log_transition

    frames = jnp.asarray(batch.values)
    log_prior, scores, initial, transition = jax.device_get(evaluate(training, frames, values))

    def holds(axes: StateAxes, order: np.ndarray) -> bool:
        moved = dict(values)
        for name, own in axes.items():
            for axis in own:
                moved[name] = moved[name].take(order, axis)
        expected = (
            log_prior,
            scores[..., order],
            initial[..., order],
            transition[..., order, :][..., order],
        )
        found = evaluate(training, frames, moved)
        return all(np.allclose(a, b, 1e-9, 1e-9) for a, b in zip(found, expected, strict=True))

    # A cycle and one swap generate every order.
    orders = np.roll(np.arange(num_states), 1), np.r_[1, 0, 2:num_states][-num_states:]
    choices = [_choices(own.shape, num_states) for own in values.values()]
    for choice in itertools.islice(itertools.product(*choices), _MOST_TRIALS):
        axes = dict(zip(values, choice, strict=True))
        if all(holds(axes, order) for order in orders):
            return axes
    return None


def _choices(shape: tuple[int, ...], num_states: int) -> list[tuple[int, ...]]:
    axes = [axis for axis, size in enumerate(shape) if size == num_states]
    return [own for count in (1, 2, 0) for own in itertools.combinations(axes, count)]
