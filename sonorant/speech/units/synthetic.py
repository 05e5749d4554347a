"""Recordings of an invented language with eight sounds and pauses, whose labels are known."""

from pathlib import Path

import numpy as np

from sonorant.data.formats.writers import write_textgrid
from sonorant.data.recording import write_audio
from sonorant.speech.synthetic_voices import BANDWIDTHS, RATE, UPPER_FORMANTS, vowel

# The first three formants for a tract of 17.5 cm, and the centre and width of each hiss, in hertz.
_VOWELS = {
    "i": (290, 2250, 2950),
    "e": (500, 1850, 2550),
    "a": (760, 1250, 2500),
    "o": (520, 850, 2450),
    "u": (310, 800, 2250),
}
_HISSES = {"s": (6000, 700), "sh": (3000, 500), "h": (1200, 600)}
# Each speaker's pitch in hertz, and the scale of the formants.
_SPEAKERS = {"low": (100, 0.95), "middle": (135, 1.02), "high": (195, 1.12)}
_NOISE = 0.002


def _sound(rng: np.random.Generator, name: str, pitch: float, scale: float) -> np.ndarray:
    length = int(RATE * (rng.uniform(0.08, 0.16) if name else rng.uniform(0.25, 0.4)))
    if not name:
        return np.zeros(length)
    if name in _HISSES:
        center, width = _HISSES[name]
        shape = 1 / (1 + ((np.fft.rfftfreq(length, 1 / RATE) - center * scale) / width) ** 2)
        hiss = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * shape, length)
        return 0.03 * hiss / hiss.std()
    formants = np.r_[_VOWELS[name], UPPER_FORMANTS] * scale * np.exp(rng.normal(0, 0.02, 8))
    f0 = pitch * np.exp(np.linspace(rng.normal(0, 0.06), rng.normal(0, 0.06), length))
    voiced = vowel(rng, f0, np.stack([formants, BANDWIDTHS]))
    return 0.1 * voiced / voiced.std()


def write_language(folder: Path, seed: int = 0, recordings: int = 6) -> None:
    """For each of three speakers, a folder of `recordings` of 14 syllables, with TextGrids."""
    rng = np.random.default_rng(seed)
    for speaker, voice in _SPEAKERS.items():
        for number in range(recordings):
            syllables = [(rng.choice([*_HISSES]), rng.choice([*_VOWELS])) for _ in range(14)]
            names = ["", *(str(name) for syllable in syllables for name in syllable), ""]
            sounds = [_sound(rng, name, *voice) for name in names]
            signal, edges = np.concatenate(sounds), np.cumsum([0, *map(len, sounds)]) / RATE
            path = folder / speaker / f"{number + 1}.wav"
            write_audio(path, [signal + _NOISE * rng.normal(size=len(signal))], RATE, 1)
            spans = zip(edges[:-1].tolist(), edges[1:].tolist(), names, strict=True)
            write_textgrid(path.with_suffix(".TextGrid"), {"phones": list(spans)})
