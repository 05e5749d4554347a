"""Formants on Hillenbrand's vowels beside Praat, and envelopes of synthetic vowels beside LPC."""

import re
import sys

import numpy as np
import speech
from common import corpus, header, row
from scipy.linalg import solve_toeplitz
from scipy.signal import freqz, resample_poly
from speech import RATE

from sonorant.models.tube import spectrum
from sonorant.speech import synthetic_voices as voices
from sonorant.speech.analysis import analyze

FORMANTS = ("f1", "f2", "f3")
BAND = np.arange(200.0, 3401, 25)


@speech.remembered
def praat_formants(samples, time, ceiling=5500.0):
    import parselmouth

    track = parselmouth.Sound(samples, RATE).to_formant_burg(maximum_formant=ceiling)
    return [track.get_value_at_time(number, time) for number in (1, 2, 3)]


def at(analysis, time, names):
    """The values in the nearest voiced frame."""
    frame = np.where(analysis.voiced, abs(analysis.time - time), np.inf).argmin()
    return [analysis[name][frame] for name in names]


def table(path):
    lines = (line.split() for line in path.read_text().splitlines())
    return {
        c[0]: np.array(c[1:], float) for c in lines if c and re.fullmatch(r"[mw]\d\d\w\w", c[0])
    }


def hillenbrand():
    root = corpus("hillenbrand")
    measured, spans = table(root / "vowdata.dat"), table(root / "timedata.dat")
    paths = sorted(root.rglob("*.flac"))
    audio, times = [speech.read(p) for p in paths], [spans[p.stem][:2].mean() / 1000 for p in paths]
    truth = np.array([measured[path.stem][9:12] for path in paths])
    truth[truth == 0] = np.nan
    ceilings = [5000.0 if path.stem[0] == "m" else 5500.0 for path in paths]
    analyses = analyze(audio, RATE)
    found = {
        "sonorant": [at(*pair, FORMANTS) for pair in zip(analyses, times, strict=True)],
        "Praat": list(map(praat_formants, audio, times)),
        "Praat, ceiling by sex": list(map(praat_formants, audio, times, ceilings)),
    }
    header(
        "hillenbrand, mean error in Hz",
        "F1",
        "F2",
        "F3",
        "sum",
        "median sum",
        "off by 300 Hz",
        "empty",
    )
    for name, values in found.items():
        errors = abs(np.array(values) - truth)
        means, gross = np.nanmean(errors, 0), f"{(errors > 300).any(1).mean():.1%}"
        row(name, *means, means.sum(), np.nanmedian(errors, 0).sum(), gross, np.isnan(values).sum())


def lpc(frame, order):
    frame = frame * np.hamming(len(frame))
    lags = np.correlate(frame, frame, "full")[len(frame) - 1 :][: order + 1]
    predictor = solve_toeplitz(lags[:-1] + 1e-9 * lags[0] * (np.arange(order) == 0), lags[1:])
    return np.r_[1, -predictor], lags[0] - predictor @ lags[1:]


def lpc_envelope(samples):
    """Order 12 at 10 kHz, over 25 ms, after pre-emphasis, which stands for the source."""
    samples = resample_poly(samples, 5, 8)
    emphasized = (samples[1:] - 0.97 * samples[:-1])[len(samples) // 2 - 125 :][:250]
    return np.log(abs(freqz(1, lpc(emphasized, 12)[0], BAND, fs=10000)[1]))


def decibels(estimate, truth):
    return 20 / np.log(10) * np.std(estimate - truth)


def synthetic(seed, count=40):
    rng, length = np.random.default_rng(seed), int(0.3 * RATE)
    header(
        "pitch", "envelope error, dB", "LPC", "ratio", "F1+F2+F3 error, Hz", "Praat",
        "formants covered", "open quotient given", "its error", "covered",
    )  # fmt: skip
    for pitch in (100, 150, 200, 250, 300, 400):
        tracts = [voices.random_tract(rng, min(1.3, (pitch / 120) ** 0.28)) for _ in range(count)]
        quotients, glide = rng.uniform(0.4, 0.8, count), np.exp(np.linspace(0.02, -0.02, length))
        audio = [
            voices.vowel(
                rng, pitch * rng.uniform(0.95, 1.05) * glide, tract, open_quotient=quotient
            )
            for tract, quotient in zip(tracts, quotients, strict=True)
        ]
        audio = [speech.add_noise(rng, samples, "white", 50) for samples in audio]
        analyses, envelopes = analyze(audio, RATE), []
        for analysis, samples, tract in zip(analyses, audio, tracts, strict=True):
            truth, middle = (
                np.log(abs(voices.tract_response(tract, BAND))),
                analysis.voiced[:15].sum(),
            )
            ours = spectrum.tract(analysis.shape.mean[middle][None], BAND[None]).magnitude[0]
            envelopes.append([decibels(ours, truth), decibels(lpc_envelope(samples), truth)])
        value, low, high = (
            np.array(
                [
                    at(one, 0.15, [name + end for name in (*FORMANTS, "open_quotient")])
                    for one in analyses
                ]
            )
            for end in ("", "_low", "_high")
        )
        truth = np.c_[np.array(tracts)[:, 0, :3], quotients]
        errors, covered = abs(value - truth), (low <= truth) & (truth <= high)
        praat = abs([praat_formants(samples, 0.15) for samples in audio] - truth[:, :3])
        (ours, theirs), given = np.mean(envelopes, 0), np.isfinite(value[:, 3])
        glottis = (
            (errors[given, 3].mean(), f"{covered[given, 3].mean():.0%}")
            if given.any()
            else ("", "")
        )
        sums = np.nanmean(errors[:, :3], 0).sum(), np.nanmean(praat, 0).sum()
        shares = f"{covered[:, :3].mean():.0%}", f"{given.mean():.0%}"
        row(pitch, float(ours), float(theirs), float(ours / theirs), *sums, *shares, *glottis)


if __name__ == "__main__":
    # Constants are chosen on the seed of --tune; the default seed is only reported.
    synthetic(seed=0 if "--tune" in sys.argv else 1)
    if "--tune" not in sys.argv:
        hillenbrand()
