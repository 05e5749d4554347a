"""Source-filter NMF, after Durrieu, Richard and David (ICASSP 2008).

Each value of a short-time spectrum is complex normal, so its power is exponential. The mean is

    (excitation · sources) ⊙ (filter_weights · filters · bumps) + activations · spectra

The first term is the voice: glottal spectra near the melody, through a mix of smooth filters. The
second is the accompaniment. Every free entry has a gamma prior.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Bool, Float

from sonorant.inference.drivers.multiplicative import multiplicative_sweep
from sonorant.kernels.numerics import matmul

# Spectra have this many bins, this many Hz apart: the sine window lasts 80 ms.
BINS, SPACING = 640, 12.5
FREQUENCIES = np.arange(BINS, dtype=np.float32) * SPACING
_OPEN_QUOTIENT = 0.25

# One dictionary for all frames, or a few spectra for each.
type Sources = Float[Array | np.ndarray, "*frames sources bins"]


class Factors(NamedTuple):
    excitation: Float[Array, "frames sources"]
    filter_weights: Float[Array, "frames filters"]
    filters: Float[Array, "filters bumps"]
    activations: Float[Array, "frames spectra"]
    spectra: Float[Array, "spectra bins"]


# The mean is linear in each group as a whole, so a group is updated at once.
_GROUPS = ("excitation", "activations"), ("filter_weights", "spectra"), ("filters",)


def glottal_harmonics(orders: np.ndarray) -> np.ndarray:
    """The Fourier coefficients of KLGLOTT88's flow derivative."""
    u = 2j * np.pi * orders * _OPEN_QUOTIENT
    closing = np.exp(-u)
    return (closing + 2 * (1 + 2 * closing) / u - 6 * (1 - closing) / u**2) * _OPEN_QUOTIENT / u


def glottal_spectra(
    f0: Float[Array, " *pitches"], sweep: Float[Array, " *pitches"]
) -> Float[Array, "*pitches bins"]:
    """Power spectra of mean one. `sweep` is the change of log pitch in 20 ms, which blurs them."""
    orders = np.arange(1, 300)
    power = jnp.asarray(np.r_[0, abs(glottal_harmonics(orders)) ** 2 * orders], f0.dtype)
    f0, sweep = f0[..., None], sweep[..., None]
    frequencies = FREQUENCIES.reshape((1,) * (f0.ndim - 1) + (-1,))
    # A smooth line with the sine window's width and its fall of 12 dB per octave.
    width = jnp.hypot(0.55 * SPACING, 0.4 * sweep * frequencies)
    below = jnp.floor(frequencies / f0)
    lines = (
        sum(
            power[order.astype(int)] / (1 + ((frequencies - order * f0) / width) ** 4)
            for order in (below, below + 1)
        )
        / width
    )
    return lines / lines.mean(-1, keepdims=True)


class SourceFilterNMF(eqx.Module):
    """A song's power spectrum as a voice plus an accompaniment, each a non-negative factorisation.

    The voice is a glottal source through smooth filters, and the accompaniment is a sum of free
    spectra. Pass one as the `nmf` of `sonorant.speech.separate` to change the sizes. `sonorant.fit`
    does not take it: it has a `fit` of its own, and calling it runs its NumPyro program.

    Power has 640 bins, 12.5 Hz apart, and is in units of its own mean.

    Attributes:
        num_filters: The number of vocal tract shapes that the voice mixes.
        num_bumps: The number of smooth bumps from which each shape is made.
        num_spectra: The number of spectra that the accompaniment mixes.
        iterations: The number of sweeps of multiplicative updates in `fit`.
        floor: The power of white noise that is added to both the data and the model, so that the
            fit does not chase what is too quiet to matter.
        concentration: The concentration of the gamma prior on every entry; at least 1.
        rate: The rate of that prior.

    Example:
        ```py
        from sonorant.models import SourceFilterNMF
        from sonorant.speech import separate

        parts = separate("song.wav", nmf=SourceFilterNMF(num_spectra=40, iterations=30))
        ```
    """

    num_filters: int = 12
    num_bumps: int = 30
    num_spectra: int = 20
    iterations: int = 20
    floor: float = 1e-3
    concentration: float = 1.0
    rate: float = 1e-5

    def __check_init__(self) -> None:
        if min(self.num_filters, self.num_bumps - 1, self.num_spectra, self.iterations) < 1:
            raise ValueError("there must be a filter, two bumps, a spectrum and an iteration")
        if not (self.concentration >= 1 and self.rate > 0 and self.floor > 0):
            raise ValueError("concentration must be at least 1, and rate and floor above 0")

    def __call__(self, sources: Sources, frames: int, power: Array | None = None) -> None:
        """Run the NumPyro program. Its sites are the five factors, "mean", "mask" and "power".

        Args:
            sources: The voice's source spectra, with shape (sources, bins) if all frames share
                them, or else (frames, sources, bins).
            frames: The number of frames.
            power: The observed power, with shape (frames, bins). Without it, the power is drawn.
        """
        prior = dist.Gamma(self.concentration, self.rate)
        factors = Factors(*(
            jnp.asarray(numpyro.sample(name, prior.expand(shape).to_event(2)))
            for name, shape in self.shapes(frames, sources.shape[-2]).items()
        ))  # fmt: skip
        voice, accompaniment = self.variances(factors, sources)
        mean = numpyro.deterministic("mean", voice + accompaniment)
        numpyro.deterministic("mask", voice / mean)
        with numpyro.plate("frames", frames):
            observed = None if power is None else power + self.floor
            likelihood = dist.Exponential(1 / mean).to_event(1)
            numpyro.sample("power", likelihood, obs=observed)

    def shapes(self, frames: int, sources: int) -> dict[str, tuple[int, int]]:
        """The shape of each factor, by the name of its site."""
        return {
            "excitation": (frames, sources),
            "filter_weights": (frames, self.num_filters),
            "filters": (self.num_filters, self.num_bumps),
            "activations": (frames, self.num_spectra),
            "spectra": (self.num_spectra, BINS),
        }

    def _bumps(self) -> Float[np.ndarray, "bumps bins"]:
        """Raised cosines that sum to one, and are narrower where formants are closer."""
        place = np.log1p(FREQUENCIES / 700)
        distance = place / place[-1] * (self.num_bumps - 1) - np.arange(self.num_bumps)[:, None]
        return np.cos(np.pi / 2 * distance.clip(-1, 1), dtype=np.float32) ** 2

    def variances(self, factors: Factors, sources: Sources) -> tuple[Array, Array]:
        """Compute the power that the model expects of each part.

        Args:
            factors: The factors, as from `fit`.
            sources: The source spectra, with shape (sources, bins) or (frames, sources, bins).

        Returns:
            The mean power of the voice, and that of the accompaniment with the floor. Each has
                shape (frames, bins).
        """
        if sources.ndim == 2:
            source = matmul(factors.excitation, jnp.asarray(sources))
        else:
            source = (factors.excitation[..., None] * sources).sum(1)
        tract = matmul(factors.filter_weights, matmul(factors.filters, jnp.asarray(self._bumps())))
        return source * tract, matmul(factors.activations, factors.spectra) + self.floor

    def initialize(self, frames: int, sources: int, seed: int = 0) -> Factors:
        """Draw random factors whose products are near the data's mean.

        Args:
            frames: The number of frames.
            sources: The number of source spectra.
            seed: The seed of the draw.

        Returns:
            A start for `fit`.
        """
        rng, shapes = np.random.default_rng(seed), self.shapes(frames, sources)
        # Weights are summed over a row, and the shapes that they weigh are not.
        terms = {name: shape[1] for name, shape in shapes.items()} | {"filters": 1, "spectra": 1}
        draws = (rng.uniform(0.2, 1, shape) / terms[name] for name, shape in shapes.items())
        return Factors(*jax.device_put([draw.astype(np.float32) for draw in draws]))

    def update(
        self, factors: Factors, sources: Sources, power: Array, observed: Bool[Array, " frames"]
    ) -> Factors:
        """One sweep towards the posterior's mode. Frames that are not `observed` are ignored."""
        program = partial(self, sources, len(power), power)
        return Factors(
            **multiplicative_sweep(program, factors._asdict(), _GROUPS, observed[:, None])
        )

    def fit(
        self, start: Factors, sources: Sources, power: Array, observed: Bool[Array, " frames"]
    ) -> Factors:
        """Climb towards the posterior's mode by `iterations` sweeps of multiplicative updates.

        Args:
            start: The first factors, as from `initialize`.
            sources: The source spectra, with shape (sources, bins) or (frames, sources, bins).
            power: The observed power, with shape (frames, bins).
            observed: Which frames count, with shape (frames,).

        Returns:
            The factors `excitation`, `filter_weights`, `filters`, `activations` and `spectra`.
        """
        return jax.lax.fori_loop(
            0, self.iterations, lambda _, now: self.update(now, sources, power, observed), start
        )
