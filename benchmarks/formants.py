"""Formants beside Praat and fasttrackpy. Name the parts to run, or none for all of them.

hillenbrand: against the corpus's measurements, and on copies whose formants are known.
allsstar: formants that are absent or misnumbered in read speech, and creak.
glottis: the open quotient of real speech under microphones' filters.
synthetic: envelopes, formants and open quotients of synthetic vowels, by pitch.
"""

import sys

import known_vowels
import numpy as np
import speech
from common import corpus, header, row
from known_vowels import lpc
from scipy.signal import butter, freqz, resample_poly, sosfilt
from speech import RATE

from sonorant.data.labels import Label, read_labels
from sonorant.data.recording import as_recordings
from sonorant.models.tube import spectrum
from sonorant.models.tube.stages import TRANSITION, frames_within
from sonorant.speech import synthetic_voices as voices
from sonorant.speech.analysis import analyze
from sonorant.speech.vowels.summaries import mean_over, value_at
from sonorant.speech.vowels.tokens import read_turns

FORMANTS = ("f1", "f2", "f3")
SPARSE = 5
BAND = np.arange(200.0, 3401, 25)
BACK, FRONT = ("AA", "AO", "OW", "UH", "AH"), ("IY", "IH", "EY", "EH", "AE")


@speech.remembered
def praat_formants(samples, time, ceiling=5500.0):
    import parselmouth

    track = parselmouth.Sound(samples, RATE).to_formant_burg(maximum_formant=ceiling)
    return [track.get_value_at_time(number, time) for number in (1, 2, 3)]


@speech.remembered
def fasttrack_formants(samples, time):
    """The smoothed winner among its default candidates."""
    from fasttrackpy import CandidateTracks

    winner = CandidateTracks(samples=samples[None].astype(float), sampling_frequency=RATE).winner
    return [np.interp(time, winner.time_domain, track) for track in winner.smoothed_formants[:3]]


def peers(samples, span, ceiling, index):
    """F1 to F3 at the middle of a vowel, which they get with their own window's margin.

    fasttrackpy is slow, and measures only every `SPARSE`th vowel.
    """
    first = max(0, round((span[0] - 0.025) * RATE))
    vowel, middle = samples[first : round((span[1] + 0.025) * RATE)], np.mean(span) - first / RATE
    return {
        "Praat": praat_formants(vowel, middle),
        "Praat, ceiling by sex": praat_formants(vowel, middle, ceiling),
        "fasttrackpy": [np.nan] * 3 if index % SPARSE else fasttrack_formants(vowel, middle),
    }


def at(analysis, time, names=FORMANTS):
    """For each name, the value and its interval."""
    return [value_at(analysis, name, time) for name in names]


def coverage(estimates, truth):
    inside = (estimates[..., 1] <= truth) & (truth <= estimates[..., 2])
    each = (np.mean(own, where=np.isfinite(t)) for own, t in zip(inside.T, truth.T, strict=True))
    return f"{inside[np.isfinite(truth)].mean():.1%} ({', '.join(f'{s:.0%}' for s in each)})"


def score(title, vowels):
    audio, truth = [v.samples for v in vowels], np.array([v.formants[1] for v in vowels])
    labels = [Label(*v.span, v.name[3:]) for v in vowels]
    alone = analyze(audio, RATE)
    ours = np.array([at(one, v.span.mean()) for one, v in zip(alone, vowels, strict=True)])
    theirs = [
        peers(v.samples, v.span, 5000.0 if v.name[0] == "m" else 5500.0, index)
        for index, v in enumerate(vowels)
    ]
    found = {"sonorant": ours[..., 0]} | {name: [own[name] for own in theirs] for name in theirs[0]}
    fresh = ~np.array([*map(known_vowels.is_tuned_on, vowels)])
    header(title, "F1", "F2", "F3", "sum", "off by 300 Hz", "sum, all talkers", "sum, every fifth")
    for name, values in found.items():
        errors = abs(np.array(values) - truth)
        means, gross = np.nanmean(errors[fresh], 0), (errors[fresh] > 300).any(1).mean()
        whole = np.nanmean(errors, 0).sum()
        cells = [*means, means.sum(), f"{gross:.1%}", whole]
        sparse = np.nanmean(errors[::SPARSE], 0).sum()
        row(name, *([""] * len(cells) if name == "fasttrackpy" else cells), sparse)
    print("\nempty values:", np.isnan(ours[..., 0]).sum())
    means = [
        [mean_over(one, name, *frames_within(label, TRANSITION)) for name in FORMANTS]
        for one, label in zip(alone, labels, strict=True)
    ]
    true_means = np.array([[0.25, 0.5, 0.25] @ v.formants for v in vowels])
    print("\n90% intervals cover, at the middle:", coverage(ours[fresh], truth[fresh]))
    print("and for the mean:", coverage(np.array(means)[fresh], true_means[fresh]))
    f0 = np.array(
        [at(one, v.span.mean(), ["f0"])[0][0] for one, v in zip(alone, vowels, strict=True)]
    )
    # Linear prediction draws F1 towards a harmonic, which a true F1 knows nothing of.
    for name, values in ({"reference": truth} | found).items():
        offset = abs(np.array(values)[:, 0] / f0 % 1 - 0.5)
        offset = offset[np.isfinite(offset)]
        print(f"{name}: F1 is within f0/4 of a harmonic in {(offset > 0.25).mean():.0%}")


def hillenbrand():
    vowels = list(known_vowels.hillenbrand())
    score("hillenbrand, mean error in Hz", vowels)
    score("copies with known formants", known_vowels.known(vowels))


def allsstar():
    turns = read_turns(
        as_recordings(sorted(corpus("allsstar").glob("*.flac"))), None, None, None, None
    )
    rows, creak = [], []
    for own in turns:
        samples, man = speech.read(own.recording.source), "_M_" in own.recording.name
        labels = [token.label for token in own.tokens]
        (labelled,), (bare,) = analyze(samples, RATE, vowels=[labels]), analyze(samples, RATE)
        for start, end, phone in labels:
            if phone.endswith("1") and end - start > 0.0599:
                pairs = ("sonorant measure", labelled), ("sonorant analyze", bare)
                found = {name: np.array(at(one, (start + end) / 2))[:, 0] for name, one in pairs}
                found |= peers(samples, (start, end), 5000.0 if man else 5500.0, len(rows))
                rows.append((man and phone[:2] in BACK, not man and phone[:2] in FRONT, found))
        for start, end, mark in read_labels(
            own.recording.source.with_suffix(".TextGrid"), "creak-gold"
        ):
            heard = bare["creak"][round(100 * start) : round(100 * end)] > 0.5
            fresh = own.recording.name[4:7] > "056"
            creak += [(mark == "c", one) for one in heard if fresh and mark in ("c", "m")]
    back, front = (np.array([own[n] for own in rows]) for n in range(2))
    header(
        f"allsstar, {len(rows)} vowels",
        "no formants",
        f"{back.sum()} men's back, F2 over 1,900",
        f"{front.sum()} women's front, F2 under 1,400",
    )
    for name in rows[0][2]:
        step = SPARSE if name == "fasttrackpy" else 1
        found = np.array([own[2][name] for own in rows[::step]])
        second = found[back[::step], 1], found[front[::step], 1]
        shares = np.isnan(found[:, :2]).any(1), second[0] > 1900, second[1] < 1400
        row(name, *(f"{share.mean():.1%}" for share in shares))
    marked, heard = np.array(creak).T
    found, false = heard[marked].mean(), heard[~marked].mean()
    print(f"\ncreak is reported in {found:.0%} of creaky frames, and {false:.1%} of others")


def glottis():
    filters = {
        "80 Hz low cut, 1st order": butter(1, 80, "high", fs=RATE, output="sos"),
        "80 Hz low cut, 2nd order": butter(2, 80, "high", fs=RATE, output="sos"),
        "80 Hz low cut, 4th order": butter(4, 80, "high", fs=RATE, output="sos"),
        "150 Hz low cut, 2nd order": butter(2, 150, "high", fs=RATE, output="sos"),
        "telephone": butter(4, [300, 3400], "band", fs=RATE, output="sos"),
    }
    paths = sorted(corpus("allsstar").glob("*.flac"))
    audio = [speech.read(path)[: 10 * RATE] for path in paths]
    plain = analyze(audio, RATE)
    header("open quotient", "given", "median shift", "largest, of a speaker", "within its interval")
    given = np.concatenate([np.isfinite(one["open_quotient"][one.voiced]) for one in plain])
    row("as recorded", f"{given.mean():.0%}", "", "", "")
    for name, sections in filters.items():
        shifts, inside, given = [], [], []
        changed = analyze([sosfilt(sections, own) for own in audio], RATE)
        for old, new in zip(plain, changed, strict=True):
            before, both = (
                old["open_quotient"],
                np.isfinite(old["open_quotient"] * new["open_quotient"]),
            )
            given.extend(np.isfinite(new["open_quotient"][new.voiced]))
            shifts += [np.median((new["open_quotient"] - before)[both])] if both.any() else []
            inside.extend(
                ((new["open_quotient_low"] <= before) & (before <= new["open_quotient_high"]))[both]
            )
        figures = ["", "", ""]
        if shifts:
            figures = [
                f"{np.median(shifts):+.3f}",
                f"{max(shifts, key=abs):+.3f}",
                f"{np.mean(inside):.0%}",
            ]
        row(name, f"{np.mean(given):.0%}", *figures)


def lpc_envelope(samples):
    """Order 12 at 10 kHz, over 25 ms, after pre-emphasis, which stands for the source."""
    samples = resample_poly(samples, 5, 8)
    emphasized = (samples[1:] - 0.97 * samples[:-1])[len(samples) // 2 - 125 :][:250]
    return np.log(abs(freqz(1, lpc(emphasized, 12)[0], BAND, fs=10000)[1]))


def decibels(estimate, truth):
    return 20 / np.log(10) * np.std(estimate - truth)


def synthetic(seed=1, count=40):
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
        found = [at(one, 0.15, (*FORMANTS, "open_quotient")) for one in analyses]
        value, low, high = np.moveaxis(found, -1, 0)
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
    for part in (hillenbrand, allsstar, glottis, synthetic):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
