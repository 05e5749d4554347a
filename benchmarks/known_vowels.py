"""Hillenbrand's vowels, and copies of them whose formants are known exactly.

A copy keeps the talker's own excitation, with its pitch, jitter, breath and loudness. Linear
prediction of high order takes the real tract out, and resonators put in a known one, which follows
the corpus's measurements of another vowel by the same talker. So the harmonics owe nothing to the
new formants, and no estimator's view of the original is favoured.
"""

import re
from typing import NamedTuple

import numpy as np
import soxr
import speech
from common import corpus
from scipy.linalg import solve_toeplitz
from scipy.signal import lfilter, sosfilt
from speech import RATE

from sonorant.speech import synthetic_voices as voices

HOP = 80


class Vowel(NamedTuple):
    """`formants` are F1 to F3 at 20, 50 and 80% of the `span`; `fourth` is F4."""

    name: str
    samples: np.ndarray
    span: np.ndarray
    formants: np.ndarray
    fourth: float


def table(path):
    lines = (line.split() for line in path.read_text().splitlines())
    return {
        c[0]: np.array(c[1:], float) for c in lines if c and re.fullmatch(r"[mw]\d\d\w\w", c[0])
    }


def is_tuned_on(vowel):
    """Constants were chosen on every other talker."""
    return int(vowel.name[1:3]) % 4 == 1


def hillenbrand():
    root = corpus("hillenbrand")
    measured, spans = table(root / "vowdata.dat"), table(root / "timedata.dat")
    for path in sorted(root.rglob("*.flac")):
        row = np.where(measured[path.stem] > 0, measured[path.stem], np.nan)
        span = spans[path.stem][:2] / 1000
        yield Vowel(path.stem, speech.read(path), span, row[6:15].reshape(3, 3), row[5])


def lpc(frame, order, smoothing=0.0):
    """`smoothing` blurs the spectrum by that many Hz, so that no pole sits on a harmonic."""
    frame = frame * np.hamming(len(frame))
    lags = np.correlate(frame, frame, "full")[len(frame) - 1 :][: order + 1]
    lags = lags * np.exp(-((2 * np.pi * smoothing / RATE * np.arange(order + 1)) ** 2) / 2)
    predictor = solve_toeplitz(lags[:-1] + 1e-9 * lags[0] * (np.arange(order) == 0), lags[1:])
    return np.r_[1, -predictor], lags[0] - predictor @ lags[1:]


def excitation(samples):
    """The glottal flow's derivative: the speech, filtered by the inverse of its tract."""
    padded = np.pad(samples.astype(float), 400)
    emphasized, source = lfilter([1, -0.97], 1, padded), np.zeros(len(padded))
    for start in range(200, len(padded) - 400, 2 * HOP):
        taps = lpc(emphasized[start - 120 : start + 440] + 1e-9, 18, 20)[0]
        part = lfilter(taps, 1, padded[start - 20 : start + 4 * HOP])[20:]
        source[start : start + 4 * HOP] += part * np.hanning(4 * HOP + 1)[:-1]
    return source[400:-400]


def resynthesized(vowel, other, rng):
    """`vowel`'s excitation through the tract of `other`."""
    scale = 1.0 if vowel.name[0] == "m" else 1.17
    tract = voices.random_tract(rng, scale)
    tract[0, 3] = max(np.nan_to_num(other.fourth, nan=tract[0, 3]), other.formants.max() + 300)
    tract[0, 4:] = np.maximum(tract[0, 4:], tract[0, 3] + 600 * np.arange(1, 5))
    source = soxr.resample(excitation(vowel.samples), RATE, 2 * RATE)
    knots, state = np.interp([0.2, 0.5, 0.8], [0, 1], vowel.span), None
    for start in range(0, len(source), HOP):
        time = (start + HOP / 2) / (2 * RATE)
        tract[0, :3] = [np.interp(time, knots, track) for track in other.formants.T]
        sections = voices.sections(tract)
        state = np.zeros((len(sections), 2)) if state is None else state
        source[start : start + HOP], state = sosfilt(sections, source[start:][:HOP], zi=state)
    samples = speech.add_noise(rng, soxr.resample(source, 2 * RATE, RATE), "pink", 45)
    return other._replace(samples=samples / abs(samples).max() / 2, span=vowel.span)


def known(vowels):
    """A copy for each vowel that was measured throughout, excited by the talker's next one."""
    rng, talkers = np.random.default_rng(0), {}
    for vowel in vowels:
        talkers.setdefault(vowel.name[:3], []).append(vowel)
    return [
        resynthesized(own[(index + 1) % len(own)], other, rng)
        for own in talkers.values()
        for index, other in enumerate(own)
        if np.isfinite(other.formants).all()
    ]
