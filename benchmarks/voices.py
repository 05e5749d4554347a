"""Coverage of the 90% pitch intervals on fresh synthetic voices, from inside and outside the model.

With --fit it prints the constants for sonorant/models/tube/harmonics.py, from other voices.
"""

import sys

import numpy as np
import speech
from common import header, row
from pitch import calibration
from scipy.optimize import minimize

from sonorant.kernels.numerics import INTERVAL_90
from sonorant.models.tube import harmonics
from sonorant.models.tube.model import AcousticTube
from sonorant.speech import synthetic_voices as voices
from sonorant.speech.analysis import analyze


def pulses(rng):
    samples, f0 = voices.utterance(rng, np.exp(rng.uniform(np.log(75), np.log(380))))
    return samples, f0[::160]


def prior(rng):
    samples, _, sites = AcousticTube().sample(2.0, int(rng.integers(2**30)))
    return samples, np.where(sites["voiced"], sites["f0"], np.nan)


def trials(seed, count):
    for generator in (pulses, prior):
        rng = np.random.default_rng(seed)
        clean, truth = zip(*(generator(rng) for _ in range(count)), strict=True)
        for snr in (40, 10, 0):
            audio = [speech.add_noise(rng, samples, "white", snr) for samples in clean]
            found = [one.pitch for one in analyze(audio, speech.RATE, pitch_only=True)]
            yield generator.__name__, snr, np.concatenate(truth), np.concatenate(found, 1)


def report():
    header("voices", "SNR, dB", "covered", "median width, cents", "voicing calibration", "Brier")
    for name, snr, truth, (probability, f0, low, high, *_) in trials(seed=1, count=40):
        both = np.isfinite(f0 * truth)
        covered = ((low <= truth) & (truth <= high))[both].mean()
        width = float(np.median(1200 * np.log2(high / low)[both]))
        row(name, snr, f"{covered:.1%}", width, *calibration(probability, np.isfinite(truth)))


def fit():
    """Minimise the interval score, and hold each condition's coverage near 90%."""
    jitter = harmonics.JITTER
    harmonics.INFLATION, harmonics.JITTER, harmonics.GLIDE_ERROR = 1, 0, 0
    sets = []
    for _, _, truth, (_, f0, low, high, chirp, _) in trials(seed=0, count=24):
        miss, error = abs(np.log(f0 / truth)), np.log(high / low) / (2 * INTERVAL_90)
        sets.append(np.stack([miss, error, chirp])[:, miss < 0.1])
    harmonics.JITTER = jitter

    def judge(logs):
        harmonics.INFLATION, harmonics.GLIDE_ERROR = np.exp(logs)
        for miss, error, chirp in sets:
            reach = INTERVAL_90 * harmonics.pitch_sd(error, chirp)
            yield np.mean(reach + 10 * np.maximum(miss - reach, 0)), np.mean(miss < reach)

    def loss(logs):
        return sum(np.log(score) + 100 * (covered - 0.9) ** 2 for score, covered in judge(logs))

    best = minimize(loss, np.log([2, 0.004]), method="Nelder-Mead").x
    print(np.exp(best), [f"{covered:.0%}" for _, covered in judge(best)])


if __name__ == "__main__":
    fit() if "--fit" in sys.argv else report()
