"""The tube's parameters, their prior, and the complex spectrum that they give.

Resonances are written in continuous time, so nothing here depends on a sampling rate. A frame's
parameters are one vector, in units in which the prior is a standard normal.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.kernels.numerics import matmul

# Harmonics are fitted up to this frequency, from samples at this rate.
CEILING = 5000.0
RATE = 12000
NUM_FORMANTS = 6
_CEPSTRA = 6

# Logs of frequencies and bandwidths in Hz; a cepstrum for the channel, nose and side branches;
# the log corner of the return phase; the phase lead at 100 Hz of the microphone's low cut; logs of
# the glottal resonance's frequency and bandwidth over the pitch; the log amplitude; and the phase
# at which the glottis closes.
FORMANTS = slice(0, NUM_FORMANTS)
_UPPER = slice(3, NUM_FORMANTS)
BANDWIDTHS = slice(NUM_FORMANTS, 2 * NUM_FORMANTS)
CEPSTRUM = slice(BANDWIDTHS.stop, BANDWIDTHS.stop + _CEPSTRA)
TILT, LOW_CUT = CEPSTRUM.stop, CEPSTRUM.stop + 1
GLOTTAL_FREQUENCY, GLOTTAL_BANDWIDTH, GAIN, DELAY = range(LOW_CUT + 1, LOW_CUT + 5)
CHANNEL = slice(CEPSTRUM.start, GLOTTAL_FREQUENCY)
GLOTTIS = slice(GLOTTAL_FREQUENCY, GAIN)
SIZE = DELAY + 1
# Gain and delay have flat priors.
HAS_PRIOR = (np.arange(SIZE) < GAIN).astype(np.float32)

# Rounded from fits to an4, cmu_arctic and synthetic vowels.
PRIOR_MEAN = np.r_[
    np.log([500, 1580, 2680, 3780, 4750, 5800]),
    np.log([95, 125, 165, 220, 260, 350]),
    np.zeros(_CEPSTRA),
    np.log(2000),
    0.4,
    np.log([0.9, 0.8]),
    0,
    0,
].astype(np.float32)


def _prior_root() -> np.ndarray:
    cepstrum = 0.5 / np.arange(1, _CEPSTRA + 1)
    own = np.r_[0.35, 0.35, 0.13, 0.07, 0.06, 0.05, [0.5] * 6, cepstrum, 1, 1, 0.5, 0.7, 1, 0.3]
    # The tract's length moves all formants together.
    length = 0.11 * (np.arange(SIZE) < NUM_FORMANTS)
    return np.linalg.cholesky(np.diag(own**2) + np.outer(length, length)).astype(np.float32)


PRIOR_ROOT = _prior_root()
PRIOR_SD = np.linalg.norm(PRIOR_ROOT, axis=1)
# Correlation from one 10 ms frame to the next.
PERSISTENCE = np.r_[[0.985] * 6, [0.95] * 6, [0.98] * _CEPSTRA, 0.97, 0.999, 0.97, 0.97, 0, 0]
PERSISTENCE = PERSISTENCE.astype(np.float32)

type Parameters = Float[Array, "frames size"]
type Frequencies = Float[Array, "frames bins"]


class LogSpectrum(NamedTuple):
    magnitude: Array
    phase: Array


def natural(whitened: Parameters) -> Parameters:
    return matmul(whitened, jnp.asarray(PRIOR_ROOT.T)) + PRIOR_MEAN[None]


def whiten(values: np.ndarray) -> np.ndarray:
    return np.linalg.solve(PRIOR_ROOT, (values - PRIOR_MEAN).T).T.astype(np.float32)


def magnitude_sd(frequencies: Array) -> Array:
    """How far a harmonic's log amplitude strays from the model's."""
    return 0.1 * (1 + (frequencies / 2500) ** 2)


def phase_sd(frequencies: Array) -> Array:
    return jnp.hypot(0.15, frequencies / 5000)


def wrap(phase: Array) -> Array:
    return phase - 2 * np.pi * jnp.round(phase / (2 * np.pi))


def _denominator(centre: Array, width: Array, frequencies: Array) -> tuple[Array, Array]:
    """Real and imaginary parts of the reciprocal of a resonance with unit gain at 0 Hz."""
    inverse = 1 / (centre**2 + width**2 / 4)
    return 1 - frequencies**2 * inverse, frequencies * width * inverse


def _resonances(centres: Array, widths: Array, frequencies: Frequencies) -> LogSpectrum:
    """A cascade. Multiplying first leaves one logarithm and one arctangent per frequency."""
    real, imag, rough = jnp.ones_like(frequencies), *[jnp.zeros_like(frequencies)] * 2
    for index in range(centres.shape[1]):
        x, y = _denominator(centres[:, index, None], widths[:, index, None], frequencies)
        real, imag = real * x - imag * y, real * y + imag * x
        rough += np.pi / 2 * (1 - x / (abs(x) + y))
    # The rough sum picks the branch, so that the phase is continuous in every parameter.
    rough = jax.lax.stop_gradient(rough)
    lag = rough + wrap(jnp.arctan2(imag, real) - rough)
    return LogSpectrum(-jnp.log(real**2 + imag**2) / 2, -lag)


def _resonance_slopes(centres: Array, widths: Array, frequencies: Frequencies) -> list[LogSpectrum]:
    """Derivatives in the log frequencies, and in the log bandwidths."""
    centres, widths, frequencies = centres[..., None], widths[..., None], frequencies[:, None]
    x, y = _denominator(centres, widths, frequencies)
    real, imag = x / (x**2 + y**2), -y / (x**2 + y**2)
    share = 2 * centres**2 / (centres**2 + widths**2 / 4)
    return [
        LogSpectrum(share * (1 - real), -share * imag),
        LogSpectrum((2 - share) * (1 - real) + y * imag, (share - 2) * imag - y * real),
    ]


def _cepstral_basis(frequencies: Frequencies) -> LogSpectrum:
    cos, sin = [jnp.cos(2 * np.pi * frequencies / RATE)], [jnp.sin(2 * np.pi * frequencies / RATE)]
    for _ in range(1, _CEPSTRA):
        cos, sin = (
            [*cos, cos[-1] * cos[0] - sin[-1] * sin[0]],
            [*sin, sin[-1] * cos[0] + cos[-1] * sin[0]],
        )
    return LogSpectrum(jnp.stack(cos, 1), -jnp.stack(sin, 1))


def _further_poles(values: Parameters, frequencies: Frequencies) -> tuple[Array, Array]:
    """The log gain of a uniform tube's endless further poles, spaced as the upper formants are.

    It is a series that holds below the ceiling. Its derivative in the log spacing comes second.
    """
    spacing = jnp.exp(values[:, _UPPER].mean(1, keepdims=True)) / 4.42
    square = (jnp.minimum(frequencies, CEILING) / spacing) ** 2
    terms = 0.1663 * square, 7.6e-4 * square**2, 1.2e-5 * square**3
    return terms[0] + terms[1] + terms[2], -2 * terms[0] - 4 * terms[1] - 6 * terms[2]


def tract(values: Parameters, frequencies: Frequencies) -> LogSpectrum:
    """log H, which has minimum phase. `values` are natural parameters, here and below."""
    frequencies = jnp.minimum(frequencies, RATE / 2)
    poles = _resonances(jnp.exp(values[:, FORMANTS]), jnp.exp(values[:, BANDWIDTHS]), frequencies)
    smooth = [(values[:, CEPSTRUM, None] * part).sum(1) for part in _cepstral_basis(frequencies)]
    further = _further_poles(values, frequencies)[0]
    return LogSpectrum(poles.magnitude + smooth[0] + further, poles.phase + smooth[1])


def open_phase(shape: Float[Array, "frames 2"], orders: Frequencies) -> LogSpectrum:
    """The glottal resonance is anticausal: it has a formant's magnitude but the opposite phase."""
    causal = _resonances(jnp.exp(shape[:, :1]), jnp.exp(shape[:, 1:]), orders)
    return LogSpectrum(causal.magnitude, -causal.phase)


def source(values: Parameters, f0: Array, orders: Frequencies) -> LogSpectrum:
    """log(a G R) with the delay: the derivative of the glottal flow at multiples of the pitch.

    Above its corner, a low cut of any order leaves magnitudes alone and leads in phase as 1/f.
    """
    lead = values[:, LOW_CUT, None] * 100 / (orders * f0[:, None])
    opening = open_phase(values[:, GLOTTIS], orders)
    closing = orders * (f0 * jnp.exp(-values[:, TILT]))[:, None]
    return LogSpectrum(
        values[:, GAIN, None] + opening.magnitude + jnp.log(orders**2 / (1 + closing**2)) / 2,
        opening.phase + lead + np.pi / 2 - jnp.arctan(closing) - orders * values[:, DELAY, None],
    )


def voice(values: Parameters, f0: Array, orders: Frequencies) -> LogSpectrum:
    """The log of the harmonics' complex amplitudes, for positive polarity."""
    parts = source(values, f0, orders), tract(values, f0[:, None] * orders)
    return LogSpectrum(*map(jnp.add, *parts))


def voice_slopes(values: Parameters, f0: Array, orders: Frequencies) -> LogSpectrum:
    """The Jacobian of `voice`, as (frames, parameters, harmonics)."""
    frequencies, positive = f0[:, None] * orders, jnp.exp(values[:, :GAIN])
    closing = (frequencies / positive[:, TILT, None])[:, None]
    glottis = positive[:, GLOTTAL_FREQUENCY, None], positive[:, GLOTTAL_BANDWIDTH, None]
    zero = jnp.zeros_like(closing)
    centres, widths = _resonance_slopes(positive[:, FORMANTS], positive[:, BANDWIDTHS], frequencies)
    upper = (np.arange(NUM_FORMANTS) >= _UPPER.start)[None, :, None]
    further = upper * _further_poles(values, frequencies)[1][:, None] / 3
    rows = [
        (centres.magnitude + further, centres.phase),
        widths,
        _cepstral_basis(frequencies),
        (closing**2 / (1 + closing**2), closing / (1 + closing**2)),
        (zero, 100 / frequencies[:, None]),
        *((magnitude, -phase) for magnitude, phase in _resonance_slopes(*glottis, orders)),
        (zero + 1, zero),
        (zero, -orders[:, None]),
    ]
    return LogSpectrum(*(jnp.concatenate(parts, 1) for parts in zip(*rows, strict=True)))


def harmonic_orders(frames: int, harmonics: int) -> Frequencies:
    return jnp.broadcast_to(jnp.arange(1.0, harmonics + 1)[None], (frames, harmonics))
