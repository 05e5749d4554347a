"""Audio is read whole or refused, and its features ignore gain and silence."""

import io
import struct

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

import sonorant
from sonorant.data import AudioFeatures
from sonorant.data.formats.audio import read_audio
from sonorant.data.recording import as_recording
from sonorant.data.utterances import Manifest, Utterance

RATE = 16000
RNG = np.random.default_rng(0)
SIGNAL = np.r_[0.2 * RNG.normal(size=RATE), 0.1 * np.sin(np.arange(5 * RATE) / 10)]


def test_a_pair_may_give_its_rate_as_a_float():
    assert as_recording((SIGNAL, float(RATE))).rate == RATE


def encoded(kind):
    soundfile.write(buffer := io.BytesIO(), SIGNAL, RATE, format=kind)
    return bytearray(buffer.getvalue())


def patched(kind, position, content):
    whole = encoded(kind)
    whole[position : position + len(content)] = content
    return whole


def mp3_without_its_table():
    content = encoded("MP3")
    return content[content.index(content[:2], 4) :]


READERS = [lambda path: read_audio(path)[0][:, 0], lambda path: as_recording(path).mono(RATE)]


@pytest.mark.parametrize("read", READERS, ids=["whole", "in blocks"])
@pytest.mark.parametrize(
    "content",
    [
        mp3_without_its_table,
        lambda: patched("FLAC", 22, bytes(20)),
        lambda: patched("FLAC", 22, struct.pack(">I", 40_000)),
        lambda: patched("WAV", 40, b"\xff" * 4),
    ],
    ids=["MP3", "FLAC of unknown length", "FLAC that says too little", "piped WAV"],
)
def test_all_of_it_is_read_whatever_the_header_says(tmp_path, content, read):
    (tmp_path / "a").write_bytes(content())
    samples = read(tmp_path / "a")
    assert len(SIGNAL) <= len(samples) < len(SIGNAL) + 2000
    assert_allclose(samples[5 * RATE : 6 * RATE].std(), 0.1 / 2**0.5, rtol=0.1)


@pytest.mark.parametrize("read", READERS, ids=["whole", "in blocks"])
@pytest.mark.parametrize("kind", ["WAV", "OGG", "FLAC", "MP3", "AIFF", "AU", "NIST", "W64", "RF64"])
def test_a_file_that_is_cut_short_says_so(tmp_path, kind, read):
    content = encoded(kind)
    (tmp_path / "a").write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(ValueError, match="a: is cut short"):
        read(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: patched("WAV", 40, bytes(4)), "gives 0.00 s, but more audio follows"),
        (lambda: patched("WAV", 40, struct.pack("<I", RATE)), "gives 0.50 s, but more"),
        (lambda: 2 * encoded("MP3"), "several streams"),
        (lambda: 2 * encoded("OGG"), "several streams"),
    ],
)
def test_audio_beyond_the_stated_end_is_not_dropped(tmp_path, content, cause):
    (tmp_path / "a").write_bytes(content())
    with pytest.raises(ValueError, match=cause):
        read_audio(tmp_path / "a")


def room(seconds):
    return 1e-3 * RNG.normal(size=round(RATE * seconds))


WORD = np.hanning(8000) * np.sin(np.cumsum(np.linspace(0.1, 0.6, 8000))) / 3 + room(0.5)
SPOKEN = np.r_[room(0.3), WORD, room(0.1), WORD[::-1], room(0.3)]
CHANGES = {
    "gain": (0.01 * SPOKEN, 0),
    "zeros": (np.pad(SPOKEN, RATE), 1),
    "room noise": (np.r_[room(3), SPOKEN, room(3)], 3),
    "an offset": (np.pad(SPOKEN, RATE) + 0.01, 1),
}


@pytest.mark.parametrize("kind", ["mfcc", "plp", "log-mel"])
@pytest.mark.parametrize("change", CHANGES)
def test_gain_and_silence_move_no_feature(tmp_path, kind, change):
    (signal, seconds), features = CHANGES[change], AudioFeatures(kind, center=kind != "mfcc")
    soundfile.write(tmp_path / "a.wav", SPOKEN, RATE, "DOUBLE")
    soundfile.write(tmp_path / "b.wav", signal, RATE, "DOUBLE")
    plain, changed = sonorant.load(tmp_path, features=features)
    assert_allclose(changed[100 * seconds :][5 : len(plain) - 5], plain[5:-5], atol=0.05)
    # The silence is like the background, and has no equal frames.
    assert changed[:, 0].min() > plain[:, 0].min() - 3
    assert len(np.unique(changed, axis=0)) == len(changed)

    manifest = Manifest(tuple(Utterance(n, tmp_path / f"{n}.wav") for n in "ab")).analyzed(features)
    first, second = manifest
    assert_allclose(second.frames, first.frames, atol=0.05)
    assert_allclose(second.times(manifest.features), first.times(manifest.features) + seconds)
