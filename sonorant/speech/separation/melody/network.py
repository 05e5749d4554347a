"""A small network that turns cues into the log probability of each state of the melody's chain.

It treats every pitch alike, apart from a term for its height, so it learns from few songs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import relu
from jaxtyping import Array, Float

from sonorant.kernels.numerics import matmul
from sonorant.speech.separation.melody.cues import BANDS, NOTES, NUM_CUES, STEPS_PER_SEMITONE

type Weights = dict[str, Array | np.ndarray]

# Multiples of a pitch at which it is judged. Those between harmonics tell it from its octave.
_MULTIPLES = (0.5, 2 / 3, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9, 10, 12)
_OFFSETS = np.round(12 * STEPS_PER_SEMITONE * np.log2(_MULTIPLES)).astype(int)
_TEXTURE, _PITCH, _NARROW, _FRAME, _REGIONS = 8, 32, 8, 48, 8
_PITCH_LAGS, _FRAME_LAGS = (1, 2, 5), (1, 3, 9)
# Each layer is a convolution: its reach in frames and in bands, its inputs and its outputs.
_KERNELS = {
    "bands": (3, 3, NUM_CUES, _TEXTURE),
    "texture": (3, 3, _TEXTURE, _TEXTURE),
    "harmonics": (1, 1, len(_OFFSETS) * _TEXTURE, _PITCH),
    "height": (1, 1, 3, _PITCH),
    **{f"narrow_{lag}": (1, 1, _PITCH, _NARROW) for lag in _PITCH_LAGS},
    **{f"pitch_{lag}": (3, 3, _NARROW, _PITCH) for lag in _PITCH_LAGS},
    "frame": (1, 1, _PITCH + _REGIONS * _TEXTURE, _FRAME),
    **{f"frame_{lag}": (3, 1, _FRAME, _FRAME) for lag in _FRAME_LAGS},
    "context": (1, 1, _FRAME, _PITCH),
    "pitches": (1, 1, _PITCH, 1),
    "voice": (1, 1, _FRAME, 2),
}
SHAPES = _KERNELS | {f"{name}_bias": shape[-1:] for name, shape in _KERNELS.items()}


def random_weights(rng: np.random.Generator) -> Weights:
    return {
        name: (rng.normal(size=shape) * (name in _KERNELS) / np.prod(shape[:-1]) ** 0.5).astype("f")
        for name, shape in SHAPES.items()
    }


def _at_multiples(bands: Array) -> Array:
    """For each pitch, the values at its multiples side by side, with zeros beyond the bands."""
    below, above = -_OFFSETS[0], len(NOTES) + _OFFSETS[-1] - len(BANDS)
    padded = jnp.pad(bands, ((0, 0), (0, 0), (below, above), (0, 0)))
    stacked = padded[:, :, np.arange(len(NOTES))[:, None] + _OFFSETS + below]
    return stacked.reshape(*stacked.shape[:3], -1)


def log_probabilities(
    weights: Weights, cues: Float[Array, "rows frames bands cues"]
) -> Float[Array, "rows frames states"]:
    """The states are accompaniment alone, an unvoiced sound, and then each of `NOTES`."""

    def linear(name: str, inputs: Array, lag: int = 1) -> Array:
        kernel = jnp.asarray(weights[name])
        if kernel.shape[:2] == (1, 1):
            outputs = matmul(inputs, kernel[0, 0])
        else:
            layout = "NHWC", "HWIO", "NHWC"
            outputs = jax.lax.conv_general_dilated(
                inputs,
                kernel,
                (1, 1),
                "SAME",
                rhs_dilation=(lag, 1),
                dimension_numbers=layout,
                precision="highest",
            )
        return outputs + weights[f"{name}_bias"][None, None, None]

    def neighbours(pitches: Array, lag: int) -> Array:
        return linear(f"pitch_{lag}", linear(f"narrow_{lag}", pitches), lag)

    bands = relu(linear("bands", cues))
    bands = relu(bands + linear("texture", bands))
    height = np.linspace(-1, 1, len(NOTES)).reshape(1, 1, -1, 1) ** np.arange(1, 4)
    pitches = linear("harmonics", _at_multiples(bands))
    pitches = relu(pitches + linear("height", jnp.asarray(height, cues.dtype)))
    for lag in _PITCH_LAGS[:-1]:
        pitches = relu(pitches + neighbours(pitches, lag))

    regions = bands[:, :, len(BANDS) % _REGIONS :].reshape(*bands.shape[:2], _REGIONS, -1, _TEXTURE)
    summary = [pitches.max(2), regions.mean(3).reshape(*bands.shape[:2], -1)]
    frames = relu(linear("frame", jnp.concatenate(summary, -1)[:, :, None]))
    for lag in _FRAME_LAGS:
        frames += relu(linear(f"frame_{lag}", frames, lag)) / 2

    pitches = relu(pitches + neighbours(pitches, _PITCH_LAGS[-1]) + linear("context", frames) / 2)
    scores = [linear("voice", frames)[:, :, 0], linear("pitches", pitches)[..., 0]]
    return jax.nn.log_softmax(jnp.concatenate(scores, -1))
