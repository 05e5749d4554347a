"""From pitch, harmonics and a noise spectrum at every frame to a waveform."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.models.tube import spectrum
from sonorant.models.tube.harmonics import sine
from sonorant.models.tube.spectrum import LogSpectrum
from sonorant.models.tube.timeline import FRAME_RATE, in_blocks

# A whole number of samples per frame, and room for everything that speech holds.
RATE = 16000
HOP = RATE // FRAME_RATE
WINDOW = np.hanning(2 * HOP + 1)[:-1].astype(np.float32)
NOISE_FREQUENCIES = np.fft.rfftfreq(2 * HOP, 1 / RATE)
_TIMES = ((np.arange(2 * HOP) - HOP) / RATE).astype(np.float32)


class Carrier(NamedTuple):
    """Pitch, its relative change per second, and the running phase in turns, at each frame."""

    f0: Float[np.ndarray, " frames"]
    chirp: Float[np.ndarray, " frames"]
    turns: Float[np.ndarray, " frames"]


def running_carrier(f0: np.ndarray, voiced: Bool[np.ndarray, " frames"]) -> Carrier:
    """One phase integrated through the recording, so that neighbouring frames add coherently."""
    frames = np.arange(len(f0))
    f0 = np.interp(frames, frames[voiced], f0[voiced]) if voiced.any() else np.full(len(f0), 100.0)
    padded = np.r_[f0[0], f0, f0[-1]]
    chirp = (padded[2:] - padded[:-2]) / (2 * f0) * FRAME_RATE
    turns = np.cumsum(padded[:-2] + f0) / (2 * FRAME_RATE) % 1
    return Carrier(*(part.astype(np.float32) for part in (f0, chirp.clip(-8, 8), turns)))


@jax.jit
def harmonic_frames(carrier: Carrier, amplitudes: LogSpectrum) -> Float[Array, "frames samples"]:
    def one(frame: tuple[Carrier, LogSpectrum]) -> Array:
        (f0, chirp, turns), (magnitude, phase) = frame
        cycles = turns + f0 * _TIMES * (1 + chirp * _TIMES / 2)
        orders = jnp.arange(1.0, len(phase) + 1)
        waves = sine(orders[:, None] * cycles[None] + (phase / (2 * np.pi) + 0.25)[:, None])
        return (jnp.exp(magnitude)[:, None] * waves).sum(0) * WINDOW

    return jax.lax.map(one, (carrier, amplitudes))


@partial(jax.jit, static_argnames="count")
def parametric(values: Array, f0: Array, new_f0: Array, top: Array, count: int) -> LogSpectrum:
    """The model's harmonics at a new pitch, with the same envelope and power, and no delay."""
    orders = spectrum.harmonic_orders(len(f0), count) * (new_f0 / f0)[:, None]
    magnitude, phase = spectrum.voice(values.at[:, spectrum.DELAY].set(0), f0, orders)
    magnitude += jnp.log(new_f0 / f0)[:, None] / 2
    return LogSpectrum(jnp.where(orders * f0[:, None] <= top[:, None], magnitude, -jnp.inf), phase)


def noise_frames(
    indices: np.ndarray, power: np.ndarray, seed: int
) -> Float[np.ndarray, "frames samples"]:
    """Overlapping frames of one white noise, shaped by `power` at `NOISE_FREQUENCIES`."""
    # Each hop has its own generator, so that a frame is the same in whichever block it falls.
    hops = range(indices[0], indices[-1] + 2)
    white = np.stack([np.random.default_rng([seed, hop]).standard_normal(HOP) for hop in hops])
    frames, root = np.c_[white[:-1], white[1:]][indices - indices[0]], np.sqrt(WINDOW)
    return root * np.fft.irfft(np.fft.rfft(frames * root) * np.sqrt(power))


def overlap_add(frames_at: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """The waveform from windowed frames, given by index. The last one is held to the end."""

    def block(indices: np.ndarray) -> np.ndarray:
        frames = np.asarray(frames_at(indices), np.float32)
        return frames[:, HOP:] + np.roll(frames[:, :HOP], -1, 0)

    return in_blocks(block, count, 64, margin=1).ravel()
