"""Pitch and voicing on fda, clean and in noise, beside Praat, SwiftF0 and (with --pyin) pYIN.

With --closures it is pitch and glottal closures on arctic_closures, and with --singing, pitch on
the voices of mir1k, as sung and an octave higher.
"""

import sys

import numpy as np
import speech
from common import corpus, header, row
from speech import RATE

from sonorant.data.formats.audio import read_audio
from sonorant.speech.analysis import analyze
from sonorant.speech.separation.melodies import read_melody

CONDITIONS = [("clean", None), ("white", 0), ("pink", 0), ("babble", 10), ("babble", 0)]
COLUMNS = "frame error", "missed", "false", "gross error", "median cents"
PEERS = {"SwiftF0": speech.swift, "Praat": speech.praat}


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
    peers = PEERS | ({"pYIN": speech.pyin} if "--pyin" in sys.argv else {})

    def matched(tracks, nudge=0.0):
        pairs = zip(tracks, references, strict=True)
        return np.concatenate(
            [speech.nearest(*track, 0.015 * np.arange(len(f0)) + nudge) for track, f0 in pairs]
        )

    header("noise", "tracker", *COLUMNS)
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
        honesty.append((label, f"{covered.mean():.1%}", *calibration(probability, truth > 0)))
    header("noise", "90% intervals cover", "voicing calibration error", "Brier score")
    for cells in honesty:
        row(*cells)


def pitch_between(closures, times):
    """Three periods over the time that they take. A period of over 20 ms is no voice."""
    periods = np.r_[np.nan, np.nan, np.diff(closures), np.nan, np.nan]
    periods[periods > 0.02] = np.nan
    near = periods[np.searchsorted(closures, times)[:, None] + np.arange(3)]
    return np.isfinite(near[:, 1]) * np.isfinite(near).sum(1) / np.nansum(near, 1).clip(1e-9)


def compare(label, audio, analyses, references, peers):
    """`references` are pairs of times and pitches."""

    def matched(tracks):
        pairs = zip(tracks, references, strict=True)
        return np.concatenate([speech.nearest(*track, times) for track, (times, _) in pairs])

    truth = np.concatenate([f0 for _, f0 in references])
    f0, low, high = (matched((a.time, a[n]) for a in analyses) for n in ("f0", "f0_low", "f0_high"))
    covered = ((low <= truth) & (truth <= high))[np.isfinite(f0) & (truth > 0)]
    row(label, "sonorant", *errors(f0, truth), f"{covered.mean():.1%}")
    for name, peer in peers.items():
        row(label, name, *errors(matched(map(speech.remembered(peer), audio)), truth), "")


def closures():
    header("speaker", "tracker", *COLUMNS, "90% intervals cover")
    lines = []
    for speaker in ("jmk", "ksp"):
        paths = sorted((corpus("arctic_closures") / speaker).glob("*.flac"))
        audio, truth = (
            [*map(speech.read, paths)],
            [np.loadtxt(p.with_suffix(".closures")) for p in paths],
        )
        analyses = analyze(audio, RATE, pitch_only=True)
        references = [
            (a.time, pitch_between(t, a.time)) for a, t in zip(analyses, truth, strict=True)
        ]
        compare(speaker, audio, analyses, references, PEERS)
        pairs = [(one.closures(), own) for one, own in zip(analyses, truth, strict=True)]
        gaps = [speech.nearest(found, found, own) - own for found, own in pairs]
        shift = np.median(np.concatenate(gaps))
        hits = [abs(own - shift) < 0.001 for own in gaps]
        real = np.concatenate(hits).sum() / sum(len(found) for found, _ in pairs)
        shares = np.concatenate(hits).mean(), np.concatenate(hits[1::2]).mean(), real
        lines.append((speaker, 1000 * shift, *(f"{share:.1%}" for share in shares)))
    header("closures", "shift, ms", "found", "in utterances not tuned on", "of ours, real")
    for line in lines:
        row(*line)


def singing():
    import soxr

    paths = sorted((corpus("mir1k") / "Wavfile").glob("*.flac"))[::10]
    melodies = [read_melody(corpus("mir1k") / "PitchLabel" / f"{path.stem}.pv") for path in paths]
    header("singing", "tracker", *COLUMNS, "90% intervals cover")
    for label, speed in (("as sung", 1), ("an octave up", 2)):
        audio = [soxr.resample(read_audio(path, RATE)[0][:, 1], speed, 1) for path in paths]
        references = [(own.time / speed, np.nan_to_num(own.f0) * speed) for own in melodies]
        compare(label, audio, analyze(audio, RATE, pitch_only=True), references, {})


if __name__ == "__main__":
    if "--closures" in sys.argv:
        closures()
    elif "--singing" in sys.argv:
        singing()
    else:
        main()
