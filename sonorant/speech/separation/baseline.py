"""Reading the melody from an unconstrained source-filter NMF, to compare with the tracker."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from sonorant.data.recording import as_recording
from sonorant.data.spectra import ShortTime, blocks
from sonorant.kernels.hmm.inference import hmm_viterbi
from sonorant.models.source_filter import SPACING, SourceFilterNMF, glottal_spectra
from sonorant.speech.separation.masking import modelled_power
from sonorant.speech.separation.melodies import Melody, hertz
from sonorant.speech.separation.melody.cues import HOP_SECONDS, NOTES, STEPS_PER_SEMITONE
from sonorant.speech.separation.melody.tracker import BLOCK

_MARGIN = 32
# The published range, from 76 to 604 Hz.
_NOTES = NOTES[(NOTES > 38.4) & (NOTES < 74.6)].astype(np.float32)
_OCTAVE = 12 * STEPS_PER_SEMITONE
_COST_PER_SEMITONE = 1.4
_QUIET_SHARE = 0.02
# With every pitch free, the fit needs longer than it does when held to a melody.
_MODEL = SourceFilterNMF(iterations=50)


@eqx.filter_jit
def _factorize(model: SourceFilterNMF, start: Any, power: Any, audible: Any) -> tuple[Any, Any]:
    """The power that each pitch has in each frame, up to a factor per frame, and their total."""
    # Each spectrum is blurred to fill the gap to its neighbours.
    sources = glottal_spectra(jnp.asarray(hertz(_NOTES)), jnp.full(len(_NOTES), 0.015, jnp.float32))
    factors = model.fit(start, sources, power, audible)
    return factors.excitation, model.variances(factors, sources)[0].sum(1)


def nmf_melody(
    audio: Any,
    rate: int | None = None,
    *,
    compensation: Literal["none", "octave", "density"] = "density",
    model: SourceFilterNMF = _MODEL,
) -> Melody:
    """Track the melody by an unconstrained source-filter NMF, as a baseline for `track_melody`.

    It takes the best smooth path through the activations of pitches from 76 to 604 Hz, and calls it
    voiced wherever the voice is not faint.

    Args:
        audio: A file, a pair (samples, rate), or an array of shape (samples,) or (samples,
            channels).
        rate: The sampling rate in Hz of a bare array.
        compensation: How to offset the bias towards high pitches. "octave" is Durrieu's, which adds
            half of the activation an octave up. "density" is Wang and Ou's, which divides by the
            grid's step in Hz. "none" does neither.
        model: The factorisation; by default one of 50 iterations.

    Returns:
        The pitch every 20 ms.

    Example:
        ```py
        from sonorant.speech.separation import nmf_melody

        melody = nmf_melody("song.wav", compensation="octave")
        ```
    """
    if compensation not in ("none", "octave", "density"):
        raise ValueError(f"compensation must be none, octave or density, not {compensation!r}")
    transform = ShortTime(as_recording(audio, rate), HOP_SECONDS)
    start, parts = model.initialize(BLOCK, len(_NOTES)), []
    moves = -_COST_PER_SEMITONE * abs(_NOTES[:, None] - _NOTES)
    for block in blocks(transform.count, BLOCK, _MARGIN):
        power = modelled_power(transform.spectra(block.first, BLOCK))
        activations, level = map(np.array, _factorize(model, start, *power))
        if compensation == "octave":
            activations[:, :-_OCTAVE] += activations[:, _OCTAVE:] / 2
        elif compensation == "density":
            activations /= hertz(_NOTES)
        scores = np.log(activations / (activations.max(1, keepdims=True) + 1e-30) + 1e-3)
        path = np.asarray(hmm_viterbi(np.zeros_like(_NOTES), moves, scores))
        f0 = np.where(level > _QUIET_SHARE * level.max(), hertz(_NOTES[path]), np.nan)
        parts.append(f0[block.kept])
    return Melody(transform.times, np.concatenate(parts) * transform.frequencies[1] / SPACING)
