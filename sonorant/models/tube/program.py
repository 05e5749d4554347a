"""The generative story of the acoustic tube, as a NumPyro program over frames."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from sonorant.kernels.numerics import einsum, matmul
from sonorant.models.tube import spectrum
from sonorant.models.tube.harmonics import CHIRP_SD, SWELL_SD, Glide
from sonorant.models.tube.spectrum import GAIN, PERSISTENCE, RATE
from sonorant.models.tube.timeline import FRAME_RATE

FRAME_SIZE = 360
FRAME_FREQUENCIES = np.fft.rfftfreq(FRAME_SIZE, 1 / RATE)
# The background's log spectrum is linear between these; the last few span the resampler's edge.
KNOTS = np.array([0, 200, 500, 1000, 2000, 3000, 3600, 4000, 5000, 5500, 5750, 6000])
_BETWEEN_KNOTS = np.stack([np.interp(FRAME_FREQUENCIES, KNOTS, row) for row in np.eye(len(KNOTS))])
_TIMES = (np.arange(FRAME_SIZE) - FRAME_SIZE // 2) / RATE
# Means and spreads of the log voiced and unvoiced RMS, in a recording of unit power.
LEVEL_MEAN, LEVEL_SD = np.array([-0.3, -3.3]), np.array([0.7, 1.0])
_SWITCH_PROBABILITY = 0.04
_PITCH_PERSISTENCE, _LEVEL_PERSISTENCE = 0.9996, 0.99


class StationaryNoise(dist.Distribution):
    """Gaussian samples around `loc` with a circulant covariance. White noise has `power` var."""

    arg_constraints: ClassVar = {
        "loc": dist.constraints.real_vector,
        "power": dist.constraints.independent(dist.constraints.positive, 1),
    }
    support = dist.constraints.real_vector

    def __init__(
        self, loc: Float[Array, "*batch samples"], power: Float[Array, "*batch bins"]
    ) -> None:
        self.loc, self.power = loc, power
        super().__init__(loc.shape[:-1], loc.shape[-1:])

    def sample(self, key: PRNGKeyArray | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        white = jnp.fft.rfft(jax.random.normal(key, self.shape(sample_shape)))
        return self.loc + jnp.fft.irfft(white * jnp.sqrt(self.power), self.loc.shape[-1])

    def log_prob(self, value: Array) -> Array:
        size, bins = self.loc.shape[-1], np.arange(self.power.shape[-1])
        errors = jnp.fft.rfft(value - self.loc)
        terms = jnp.log(2 * np.pi * self.power) + (errors.real**2 + errors.imag**2) / (
            size * self.power
        )
        return -(terms * np.where(2 * bins % size == 0, 0.5, 1)).sum(-1)


class Frames(NamedTuple):
    """What the program is told. Whatever is None, it draws."""

    times: Float[Array, " frames"]
    samples: Float[Array, "frames samples"] | None = None
    voiced: Bool[Array, " frames"] | None = None
    polarity: Array | None = None


def _drift(name: str, times: Array, persistence: np.ndarray) -> Float[Array, "frames size"]:
    """Stationary AR(1) chains with standard normal marginals, seen at any increasing times."""
    steps = numpyro.sample(name, dist.Normal().expand([len(times), len(persistence)]).to_event(2))
    gaps = jnp.diff(times, prepend=-jnp.inf) * FRAME_RATE
    kept = jnp.exp(gaps[:, None] * np.log(persistence)[None])

    def advance(state: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        state = frame[0] * state + jnp.sqrt(1 - frame[0] ** 2) * frame[1]
        return state, state

    return jax.lax.scan(advance, jnp.zeros(len(persistence)), (kept, steps))[1]


def _voicing(times: Array) -> Bool[Array, " frames"]:
    gaps = jnp.diff(times, prepend=-jnp.inf) * FRAME_RATE
    change = (1 - (1 - 2 * _SWITCH_PROBABILITY) ** gaps) / 2
    return jnp.cumsum(numpyro.sample("switches", dist.Bernoulli(change).to_event(1))) % 2 == 1


def periodic(glide: Glide, magnitude: Array, phase: Array) -> Float[Array, "frames samples"]:
    """Harmonics whose common pitch and loudness change linearly across the frame."""
    cycles = glide.f0[:, None] * _TIMES[None] * (1 + glide.chirp[:, None] * _TIMES[None] / 2)
    orders = spectrum.harmonic_orders(*magnitude.shape)
    waves = jnp.cos(2 * np.pi * orders[..., None] * cycles[:, None] + phase[..., None])
    return jnp.exp(glide.swell[:, None] * _TIMES[None]) * einsum("fh,fhn->fn", magnitude, waves)


def tube(frames: Frames, lowest: float, highest: float, harmonics: int) -> None:
    times, count = jnp.asarray(frames.times), len(frames.times)

    def each_frame(name: str, distribution: dist.Distribution) -> Array:
        return jnp.asarray(numpyro.sample(name, distribution.expand([count]).to_event(1)))

    voiced = _voicing(times) if frames.voiced is None else jnp.asarray(frames.voiced)
    polarity = frames.polarity
    if polarity is None:
        polarity = 2 * jnp.asarray(numpyro.sample("positive", dist.Bernoulli(0.5))) - 1
    height = _drift("pitch_steps", times, np.array([_PITCH_PERSISTENCE]))[:, 0]
    f0 = lowest * (highest / lowest) ** jax.nn.sigmoid(height)
    chirp = each_frame("chirp", dist.Normal(0, CHIRP_SD))
    glide = Glide(f0, chirp, each_frame("swell", dist.Normal(0, SWELL_SD)))

    shape = _drift("shape_steps", times, PERSISTENCE[:GAIN])
    levels = _drift("level_steps", times, np.full(2, _LEVEL_PERSISTENCE))
    levels = levels * LEVEL_SD[None] + LEVEL_MEAN[None]
    delay = each_frame("delay", dist.Uniform(-2 * np.pi, 2 * np.pi))
    values = spectrum.natural(jnp.pad(shape, ((0, 0), (0, 2))))
    values = values.at[:, spectrum.DELAY].set(delay)
    orders = spectrum.harmonic_orders(count, harmonics)
    frequencies, unit = f0[:, None] * orders, spectrum.voice(values, f0, orders)
    fade = jax.nn.sigmoid((spectrum.CEILING - frequencies) / 30)
    gain = levels[:, 0] - jnp.log(((fade * jnp.exp(unit.magnitude)) ** 2).sum(1) / 2) / 2
    values = values.at[:, GAIN].set(gain)
    ideal = unit._replace(magnitude=unit.magnitude + gain[:, None])

    # No real harmonic has quite the model's amplitude and phase.
    stray = spectrum.magnitude_sd(jnp.minimum(frequencies, spectrum.CEILING))
    magnitude = numpyro.sample("log_magnitudes", dist.Normal(ideal.magnitude, stray).to_event(2))
    slips = dist.Normal(ideal.phase, spectrum.phase_sd(frequencies)).to_event(2)
    phase = jnp.asarray(numpyro.sample("phases", slips))
    voice = polarity * periodic(glide, voiced[:, None] * fade * jnp.exp(magnitude), phase)

    # Breath passes through the same tract, and the background does not.
    knots = numpyro.sample("log_background", dist.Normal(-13, 3).expand([len(KNOTS)]).to_event(1))
    grid = jnp.broadcast_to(FRAME_FREQUENCIES[None], (count, len(FRAME_FREQUENCIES)))
    breath = jnp.exp(2 * spectrum.tract(values, grid).magnitude)
    breath *= jax.nn.sigmoid((spectrum.CEILING - grid) / 100)
    breath *= jnp.exp(2 * levels[:, 1:]) / breath.mean(1, keepdims=True)
    background = jnp.exp(matmul(jnp.asarray(knots)[None], jnp.asarray(_BETWEEN_KNOTS)))

    described = {
        "voiced": voiced,
        "f0": f0,
        "parameters": values,
        "formants": jnp.sort(jnp.exp(values[:, spectrum.FORMANTS])),
        "noise_spectrum": breath + background,
    }
    for name, value in described.items():
        numpyro.deterministic(name, value)
    with numpyro.plate("frames", count):
        numpyro.sample("samples", StationaryNoise(voice, breath + background), obs=frames.samples)
