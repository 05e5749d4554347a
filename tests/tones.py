"""A language of tones whose boundaries are known, for the tests of every recogniser."""

import numpy as np
import soundfile
from typer.testing import CliRunner

from sonorant.cli import app

RATE = 8000
TONES = {"l": 500, "m": 1200, "h": 2400}
WORDS = {"up": ["lh"], "down": ["hl", "hml"], "mid": ["m"]}


def speak(rng, words, scale):
    """Audio, and the time at which each phone begins."""
    parts, onsets = [np.zeros(1200)], []
    for word in words:
        for phone in rng.choice(WORDS[word]):
            onsets.append((sum(map(len, parts)) / RATE, phone))
            time = np.arange(rng.integers(800, 1300)) / RATE
            parts.append(0.3 * np.sin(2 * np.pi * TONES[phone] * scale * time))
        parts.append(np.zeros(1200))
    signal = np.concatenate(parts)
    return signal + 0.02 * rng.normal(size=len(signal)), onsets


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def write_manifest(path, rows):
    path.write_text("".join(f"{','.join(row)}\n" for row in [("path", "speaker", "text"), *rows]))
    return path


def write_words(folder, seed, takes):
    """A manifest of isolated words, with a TIMIT label file beside each recording."""
    rng, rows = np.random.default_rng(seed), []
    for take, word in enumerate(list(WORDS) * takes):
        name = f"{seed}-{take}"
        signal, onsets = speak(rng, [word], rng.uniform(0.97, 1.03))
        soundfile.write(folder / f"{name}.wav", signal, RATE)
        edges = [0, *(round(time * RATE) for time, _ in onsets), len(signal) - 1200, len(signal)]
        labels = zip(edges, edges[1:], ["h#", *(phone for _, phone in onsets), "h#"], strict=False)
        (folder / f"{name}.phn").write_text("".join(f"{a} {b} {p}\n" for a, b, p in labels))
        rows.append((f"{name}.wav", "one", word))
    return write_manifest(folder / f"{seed}.csv", rows)
