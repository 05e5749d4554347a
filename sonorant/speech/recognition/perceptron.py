"""A small network that scores the states from a frame and its neighbours, beside the Gaussians.

A Gaussian learns only from its own state's frames, and this learns what tells the states apart. Its
log posterior less the log prior stands for a log-likelihood (Bourlard & Morgan, 1994).
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tqdm.auto import tqdm

from sonorant.runtime.compiled import compiled
from sonorant.runtime.progress import begin_stage
from sonorant.speech.recognition.acoustics import Frames, States, log_total

_NEIGHBOURS, _WIDTH = np.arange(-6, 7, 3), 256
_GAUSSIANS_WEIGHT, _OWN_WEIGHT = 0.5, 2.0
# With fewer it learns their voices, and hinders the Gaussians on a new one.
LEAST_SPEAKERS, LEAST_FRAMES = 20, 20_000
_BATCH, _STEPS_PER_CALL, _MOST_STEPS = 512, 50, 20_000
_RATE, _DECAY = 3e-3, 0.1
# Added to the inputs in training, in their standard deviations.
_NOISE = 0.3


class Perceptron(NamedTuple):
    """Each layer's last row is its bias."""

    scale: Float[np.ndarray, " features"]
    first: Float[np.ndarray, "inputs+1 width"]
    second: Float[np.ndarray, "width+1 width"]
    last: Float[np.ndarray, "width+1 states"]
    log_prior: Float[np.ndarray, " states"]

    def joined_with(
        self, scores: Float[np.ndarray, "frames states"], frames: Frames
    ) -> Float[np.ndarray, "frames states"]:
        """The Gaussians' `scores` of these frames, together with its own."""
        around = (np.arange(len(frames))[:, None] + _NEIGHBOURS).clip(0, len(frames) - 1)
        logits = _logits(self[1:4], (frames / self.scale)[around])
        own = logits - log_total(logits, 1)[:, None] - self.log_prior
        return _GAUSSIANS_WEIGHT * scores + _OWN_WEIGHT * own


def _logits(layers: Sequence[Any], inputs: Any) -> Any:
    """In NumPy or in JAX."""
    values = inputs.reshape(len(inputs), -1)
    for layer in layers[:-1]:
        values = (values @ layer[:-1] + layer[-1:]).clip(0)
    return values @ layers[-1][:-1] + layers[-1][-1:]


def _optimizer() -> Any:
    import optax

    return optax.chain(optax.scale_by_adam(b2=0.99), optax.add_decayed_weights(_DECAY))


@compiled
def _descended(state: tuple, noise: Array, batches: tuple[Array, ...]) -> tuple:
    def step(state: tuple, batch: tuple[Array, ...]) -> tuple[tuple, None]:
        (layers, moments), (inputs, states, place, rate) = state, batch
        inputs += jax.lax.dynamic_slice_in_dim(noise, place, _BATCH)

        def loss(layers: list[Array]) -> Array:
            logs = jax.nn.log_softmax(_logits(layers, inputs))
            return -jnp.take_along_axis(logs, states[:, None], 1).mean()

        changes, moments = _optimizer().update(jax.grad(loss)(layers), moments, layers)
        return (
            jax.tree.map(lambda own, change: own - rate * change, layers, changes),
            moments,
        ), None

    return jax.lax.scan(step, state, batches)[0]


def train_perceptron(
    versions: Sequence[Frames],
    states: States,
    count: int,
    epochs: int,
    rng: np.random.Generator,
    bar: tqdm,
) -> Perceptron:
    """Each of the `versions` has all the frames end to end, and `count` is that of the states."""
    scale, size = versions[0].std(0, np.float32), len(states)
    sizes = len(_NEIGHBOURS) * len(scale), _WIDTH, _WIDTH, count
    layers = [
        np.vstack([rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)], dtype="f")
        for inputs, outputs in itertools.pairwise(sizes)
    ]
    # Fresh noise would cost as much as the rest of a step.
    noise = _NOISE * rng.standard_normal((20 * _BATCH, len(_NEIGHBOURS), len(scale)), np.float32)
    calls = -(-min(epochs * size // _BATCH, _MOST_STEPS) // _STEPS_PER_CALL)
    progress = np.linspace(0, 1, calls * _STEPS_PER_CALL).reshape(calls, -1)
    rates = _RATE * np.minimum(progress * calls, (1 + np.cos(np.pi * progress)) / 2)
    begin_stage(bar, "perceptron", calls)
    with jax.enable_x64(False):
        state = layers, _optimizer().init(layers)
        for own in rates.astype(np.float32):
            chosen = rng.integers(size, size=(_STEPS_PER_CALL, _BATCH))
            around = np.array_split(
                (chosen[..., None] + _NEIGHBOURS).clip(0, size - 1), len(versions), 1
            )
            inputs = np.hstack(
                [frames[part] for frames, part in zip(versions, around, strict=True)]
            )
            places = rng.integers(len(noise) - _BATCH, size=_STEPS_PER_CALL)
            batches = (inputs / scale).astype(np.float32), states[chosen], places, own
            state = jax.block_until_ready(_descended(state, noise, batches))
            bar.update()
    log_prior = np.log((np.bincount(states, minlength=count) + 1) / size, dtype=np.float32)
    first, second, last = jax.device_get(state[0])
    return Perceptron(scale, first, second, last, log_prior)
