"""Pitch and voicing on fda, clean and in noise, beside Praat, SwiftF0 and (with --pyin) pYIN."""

import sys

import numpy as np
import speech
from common import corpus, header, row
from speech import RATE

from sonorant.speech.analysis import analyze

CONDITIONS = [("clean", None), ("white", 0), ("pink", 0), ("babble", 10), ("babble", 0)]


def errors(found, truth):
    voiced, heard = truth > 0, np.isfinite(found)
    gross = voiced & heard & (abs(found - truth) > 0.2 * truth)
    shares = (gross | (voiced != heard)).mean(), (voiced & ~heard).mean(), (heard & ~voiced).mean()
    fine = 1200 * abs(np.log2(found[voiced & heard] / truth[voiced & heard]))
    return *(f"{s:.2%}" for s in (*shares, gross.sum() / (voiced & heard).sum())), float(
        np.median(fine)
    )


def calibration(probability, voiced):
    """The expected calibration error over ten bins, and the Brier score."""
    bins = np.minimum(probability * 10, 9).astype(int)
    gap = abs(np.bincount(bins, probability - voiced)).sum() / len(bins)
    return f"{gap:.1%}", f"{np.mean((probability - voiced) ** 2):.3f}"


def main():
    paths = sorted(corpus("fda").glob("*.wav"))
    references = [np.loadtxt(path.with_suffix(".f0ref")) for path in paths]
    truth, clean = np.concatenate(references), [speech.read(path) for path in paths]
    peers = {"SwiftF0": speech.swift, "Praat": speech.praat}
    peers |= {"pYIN": speech.pyin} if "--pyin" in sys.argv else {}

    def matched(tracks, nudge=0.0):
        pairs = zip(tracks, references, strict=True)
        return np.concatenate(
            [speech.nearest(*track, 0.015 * np.arange(len(f0)) + nudge) for track, f0 in pairs]
        )

    header("noise", "tracker", "frame error", "missed", "false", "gross error", "median cents")
    honesty = []
    for kind, snr in CONDITIONS:
        rng, label = np.random.default_rng(0), kind if snr is None else f"{kind}, {snr} dB"
        audio = clean if snr is None else [speech.add_noise(rng, one, kind, snr) for one in clean]
        analyses = analyze(audio, RATE, pitch_only=True)
        f0, probability, low, high = (
            matched([(one.time, one[name]) for one in analyses])
            for name in ("f0", "voiced_probability", "f0_low", "f0_high")
        )
        row(label, "sonorant", *errors(f0, truth))
        # Every second reference time is midway between two of our frames, and rounding picks one.
        for side, nudge in (("earlier", -1e-6), ("later", 1e-6)):
            tied = matched([(one.time, one.f0) for one in analyses], nudge)
            row(label, f"sonorant, ties to the {side} frame", *errors(tied, truth))
        for name, peer in peers.items():
            row(label, name, *errors(matched(map(speech.remembered(peer), audio)), truth))
        covered = ((low <= truth) & (truth <= high))[np.isfinite(f0) & (truth > 0)]
        honesty.append((label, f"{covered.mean():.0%}", *calibration(probability, truth > 0)))
    header("noise", "90% intervals cover", "voicing calibration error", "Brier score")
    for cells in honesty:
        row(*cells)


if __name__ == "__main__":
    main()
