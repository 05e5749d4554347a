"""Wiener masks from the source-filter model, fitted to each ten seconds of a song."""

from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sonorant.data.recording import Recording
from sonorant.data.spectra import ShortTime, Spectra, blocks, mean_power
from sonorant.models.source_filter import (
    BINS,
    FREQUENCIES,
    SPACING,
    Factors,
    SourceFilterNMF,
    glottal_spectra,
)
from sonorant.speech.separation.melodies import UNVOICED, Melody
from sonorant.speech.separation.melody.cues import HOP_SECONDS
from sonorant.speech.separation.melody.tracker import BLOCK

_MARGIN = 8
# The two pitches that may sound, as ratios to the melody's: a tenth of a semitone either way.
_DETUNINGS = 2 ** (np.array([-0.1, 0.1], np.float32) / 12)
# A consonant may lie this many frames from a sung pitch, whether or not it is marked.
_CONSONANT = 6
# Consonants are told from instruments only at high frequencies.
_HISS = 1 / (1 + (3000 / (FREQUENCIES + 1)) ** 4)


def modelled_power(spectra: Spectra) -> tuple[Float[np.ndarray, "frames bins"], np.ndarray]:
    """Power up to 8 kHz in units of its mean, and the frames that are not silent."""
    power = mean_power(spectra[..., :BINS])
    levels = power.mean(1)
    audible = levels > 1e-12 * levels.max()
    power /= levels[audible].mean() if audible.any() else 1
    return np.pad(power.astype(np.float32), ((0, 0), (0, BINS - power.shape[1]))), audible


@eqx.filter_jit
def _mask(
    model: SourceFilterNMF,
    start: Factors,
    power: Float[Array, "frames bins"],
    audible: Bool[Array, " frames"],
    f0: Float[Array, " frames"],
    hissing: Bool[Array, " frames"],
) -> Float[Array, "frames bins"]:
    steps = jnp.nan_to_num(abs(jnp.diff(jnp.log(f0))))
    sweep = jnp.minimum(jnp.pad(steps, (1, 0)) + jnp.pad(steps, (0, 1)), 0.1) / 2
    combs = glottal_spectra(jnp.nan_to_num(f0, nan=100)[:, None] * _DETUNINGS[None], sweep[:, None])
    hiss = hissing[:, None, None] * _HISS[None, None]
    sources = jnp.where(jnp.isnan(f0)[:, None, None], hiss, combs)
    voice, accompaniment = model.variances(model.fit(start, sources, power, audible), sources)
    return voice / (voice + accompaniment)


def _widened(mask: np.ndarray, bins: int) -> np.ndarray:
    """Above the model's band, a frame keeps the mean of its top 2 kHz."""
    top = mask[:, -BINS // 4 :].mean(1, keepdims=True)
    return np.c_[mask[:, :bins], np.repeat(top, max(0, bins - BINS), 1)]


def wiener(spectra: Spectra, mask: Float[np.ndarray, "frames bins"]) -> Spectra:
    """The voice's posterior mean, given its share of the power.

    Between channels, the voice has one covariance and the accompaniment has one for each bin.
    Both are estimated from the masked spectra, so a panned instrument can be cancelled.
    """
    if len(spectra) == 1:
        return spectra * mask
    scale = abs(spectra).max() + np.float32(1e-30)
    mixture, share = np.ascontiguousarray(spectra.transpose(2, 0, 1)) / scale, mask.T[:, None]

    def scatter(part: np.ndarray) -> np.ndarray:
        return (part @ part.conj().mT).astype(complex)

    def covariance(sums: np.ndarray) -> np.ndarray:
        total = np.trace(sums, axis1=-2, axis2=-1).real[..., None, None]
        return sums / (total + 1e-30) + 1e-3 * np.eye(len(spectra))

    voice = covariance(scatter(mixture * share).sum(0))
    root = np.linalg.cholesky(covariance(scatter(mixture * (1 - share))))
    # In the basis that makes both diagonal, each channel has a scalar gain.
    whitening = np.linalg.inv(root)
    ratios, basis = np.linalg.eigh(whitening @ voice @ whitening.conj().mT)
    into, back = (m.astype(spectra.dtype) for m in (basis.conj().mT @ whitening, root @ basis))
    weighted = share * ratios[..., None].astype(np.float32)
    gains = weighted / (weighted + (1 - share))
    return (back @ (into @ mixture * gains)).transpose(1, 2, 0) * scale


def voice_blocks(
    recording: Recording, melody: Melody, model: SourceFilterNMF
) -> Iterator[Float[np.ndarray, "samples channels"]]:
    """Consecutive parts of the voice's posterior mean."""
    from scipy.ndimage import maximum_filter1d

    transform, start = ShortTime(recording, HOP_SECONDS), model.initialize(BLOCK, len(_DETUNINGS))
    hop, shared = transform.hop, None
    for block in blocks(transform.count, BLOCK, _MARGIN):
        spectra = transform.spectra(block.first, BLOCK)
        here = melody.at((block.first + np.arange(BLOCK)) * hop / recording.rate)
        # Where the hop had to be rounded, the bins are not quite the model's.
        f0 = (here.f0 * SPACING / transform.frequencies[1]).astype(np.float32)
        hissing = (here.states == UNVOICED) | maximum_filter1d(here.voiced, 2 * _CONSONANT + 1)
        power, audible = modelled_power(spectra)
        mask = np.asarray(_mask(model, start, *jax.device_put((power, audible, f0, hissing))))
        voice = wiener(spectra, _widened(mask, spectra.shape[2]))
        # The frames whose windows cross a join are the same on both sides, so it does not click.
        if shared is not None:
            voice[:, block.kept.start - 1 :][:, :3] = shared
        shared = voice[:, block.kept.stop - 1 :][:, :3]
        samples = transform.invert(voice)
        length = min(block.stop * hop, recording.length) - block.start * hop
        yield samples[block.kept.start * hop :][:length]
