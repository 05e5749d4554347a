"""Coverage of the 90% pitch intervals on synthetic voices, from inside and outside the model."""

import numpy as np
import speech
from common import header, row
from pitch import calibration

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


if __name__ == "__main__":
    report()
