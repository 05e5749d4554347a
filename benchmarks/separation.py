"""Voice separation and melody extraction on MIR-1K, or with --speed the command's time and memory.

The singers alternate, in alphabetical order, between training and test.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from common import cold_and_warm, corpus, header, row

from sonorant.speech.separation import (
    Melody,
    Song,
    nmf_melody,
    read_melody,
    separate,
    track_melody,
    train_separation,
)
from sonorant.speech.separation import synthetic_music as music
from sonorant.speech.separation.melodies import midi
from sonorant.speech.synthetic_voices import RATE

TRAINING = ("abjones", "annar", "bug", "geniusturtle", "Kenshin", "stool", "yifen")
TEST = ("Ani", "bobon", "fdps", "jmzen", "leon", "titon")
# For --tune, the tracker is trained on the other training singers and tested on these.
TUNING = ("annar", "bug", "stool")
RATIOS = (-5, 0, 5)


class Clip(NamedTuple):
    voice: np.ndarray
    accompaniment: np.ndarray
    melody: Melody
    states: np.ndarray

    def mixture(self, decibels):
        scale = self.voice.std() / self.accompaniment.std() * 10 ** (-decibels / 20)
        return self.voice + scale * self.accompaniment


def clips(singers):
    folder = corpus("mir1k")
    for path in sorted((folder / "Wavfile").iterdir()):
        if path.stem.split("_")[0] in singers:
            accompaniment, voice = soundfile.read(path, dtype="float32")[0].T
            melody = read_melody(folder / "PitchLabel" / f"{path.stem}.pv")
            # Classes 1 to 4 are stops, fricatives, /h/ and breaths.
            unvoiced = np.loadtxt(folder / "UnvoicedFrameLabel" / f"{path.stem}.unv") < 5
            states = Melody(melody.time, melody.f0, unvoiced).states
            yield Clip(voice, accompaniment, melody, states)


def hsu_sdr(source, estimate):
    source, estimate = source.astype(float), estimate.astype(float)
    shared = (source @ estimate) ** 2 + 1e-12
    return 10 * np.log10(shared / ((source @ source) * (estimate @ estimate) - shared + 2e-12))


def measure(test, decibels, melody_of):
    """The gain in SDR, weighted by length; then raw pitch, overall and A/U/V accuracy in %."""
    gains, frames = [], []
    for clip in test:
        mixture = clip.mixture(decibels)
        melody = melody_of(mixture) if melody_of else clip.melody
        voice = separate(mixture, RATE, melody=melody).voice
        gains.append(hsu_sdr(clip.voice, voice) - hsu_sdr(clip.voice, mixture))
        found, sung = melody.at(clip.melody.time), clip.melody.voiced
        right = np.where(sung, abs(midi(found.f0) - midi(clip.melody.f0)) <= 0.5, ~found.voiced)
        frames.append([sung, right, found.states == clip.states])
    sung, right, same = np.concatenate(frames, 1)
    gain = np.average(gains, weights=[len(clip.voice) for clip in test])
    return float(gain), *(100 * float(part.mean()) for part in (right[sung], right, same))


def accuracy(tune):
    test = list(clips(TUNING if tune else TEST))
    training = clips(set(TRAINING) - set(TUNING) if tune else TRAINING)
    tracker = train_separation([Song(*clip[:3]) for clip in training])
    melodies = {
        "Out of the box": lambda song: track_melody(song, RATE),
        "Trained": lambda song: track_melody(song, RATE, model=tracker),
        "True melody": None,
        **{
            f"NMF alone, compensation {name}": lambda song, name=name: nmf_melody(
                song, RATE, compensation=name
            )
            for name in ("none", "octave", "density")
        },
    }
    gains = [f"Gain at {ratio} dB" for ratio in RATIOS]
    header(f"{len(test)} clips", *gains, "Raw pitch at -5, 0, 5 dB", "Overall", "A/U/V")
    for name, melody_of in melodies.items():
        gains, pitch, overall, kinds = zip(
            *(measure(test, ratio, melody_of) for ratio in RATIOS), strict=True
        )
        accuracies = ", ".join(f"{part:.1f}" for part in pitch), overall[1], kinds[1]
        row(name, *(f"{gain:.2f}" for gain in gains), *(accuracies if melody_of else [""] * 3))


def untrained():
    """What needs no training, on the training singers; and each part given as the whole song."""
    songs = list(clips(TRAINING))
    header(f"{len(songs)} training clips", *(f"Gain at {ratio} dB" for ratio in RATIOS))
    melodies = {"Out of the box": lambda song: track_melody(song, RATE), "True melody": None}
    for name, melody_of in melodies.items():
        row(name, *(f"{measure(songs, ratio, melody_of)[0]:.2f}" for ratio in RATIOS))
    header("Given alone", "Median % of its energy in the voice", "Mean")
    for part in ("voice", "accompaniment"):
        alone = [getattr(clip, part) for clip in songs]
        shares = [100 * separate(samples, RATE).voice.var() / samples.var() for samples in alone]
        row(part, float(np.median(shares)), float(np.mean(shares)))


def speed(minutes):
    """The whole process, on a synthetic stereo song at 44.1 kHz, without and with a cache."""
    rng = np.random.default_rng(0)
    voice = music.singer(rng, 30).samples
    verse = soxr.resample(
        np.c_[music.band(rng, 30), music.band(rng, 30)] + voice[:, None], RATE, 44100
    )
    header("minutes of stereo at 44.1 kHz", "cold, s", "warm, s", "GB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "song.wav"
        with soundfile.SoundFile(path, "w", 44100, 2) as file:
            for _ in range(2 * minutes):
                file.write(verse / 2)
        cold, warm = cold_and_warm(
            "-m", "sonorant", "separate", path, "--out", folder, "--overwrite"
        )
        row(minutes, cold.seconds, warm.seconds, cold.gigabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="use the training singers alone")
    parser.add_argument("--untrained", action="store_true", help="test on the training singers")
    parser.add_argument("--speed", type=int, nargs="?", const=4, metavar="MINUTES")
    options = parser.parse_args()
    if options.speed:
        speed(options.speed)
    elif options.untrained:
        untrained()
    else:
        accuracy(options.tune)
