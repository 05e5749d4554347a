"""Source-filter NMF, the melody tracker, and the separation of voice from accompaniment."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats
from typer.testing import CliRunner

from sonorant import SonorantWarning
from sonorant.cli import app
from sonorant.data.recording import as_recording
from sonorant.data.spectra import blocks
from sonorant.models import SourceFilterNMF
from sonorant.models.source_filter import (
    BINS,
    Factors,
    glottal_harmonics,
    glottal_spectra,
)
from sonorant.speech.separation import (
    Melody,
    load_tracker,
    masking,
    nmf_melody,
    read_melody,
    save_tracker,
    separate,
    track_melody,
    training,
    write_melody,
)
from sonorant.speech.separation.melodies import hertz, midi
from sonorant.speech.separation.melody.cues import NOTES
from sonorant.speech.separation.songs import read_songs
from sonorant.speech.synthetic_voices import RATE, glottal_pulse

pytestmark = pytest.mark.usefixtures("quick_compile")
SAVED = Path(__file__).parent / "saved_fits" / "separation-1"
SMALL = SourceFilterNMF(num_filters=2, num_bumps=4, num_spectra=3, concentration=2.0, rate=1.5)
FRAMES = 12


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def sdr(source, estimate):
    return 10 * np.log10((source**2).sum() / ((source - estimate) ** 2).sum())


def pitch_accuracy(found, truth):
    errors = midi(found.at(truth.time).f0) - midi(truth.f0)
    return np.mean(abs(errors[truth.voiced]) < 0.5)


@pytest.fixture(scope="module")
def song():
    """Two blocks long, from a seed that the default tracker was not trained on."""
    voice, band, melody = training.synthetic_example(10_001, 12)
    return training.Example(voice, band * voice.std() / band.std(), melody)


@pytest.fixture(scope="module")
def separated(song):
    return separate(song.lead + song.accompaniment, RATE)


@pytest.fixture(scope="module")
def drawn():
    """Sources, and a draw of everything else from the program."""
    pitches = np.random.default_rng(0).uniform(100, 400, (FRAMES, 2)).astype("f")
    sources = jax.jit(glottal_spectra)(pitches, np.zeros_like(pitches))
    draw = jax.jit(lambda key: Predictive(SMALL, num_samples=1)(key, sources, FRAMES))
    return sources, {name: value[0] for name, value in draw(jax.random.key(0)).items()}


def log_joint(factors, sources, power):
    return log_density(SMALL, (sources, FRAMES, power), {}, factors._asdict())[0]


def test_glottal_harmonics_are_those_of_the_pulse():
    phase, orders = (np.arange(200_000) + 0.5) / 200_000, np.arange(1, 9)
    # This pulse closes at whole turns, and the coefficients are of one that opens there.
    waves = np.exp(-2j * np.pi * orders[:, None] * phase)
    expected = waves @ glottal_pulse(phase - 0.25, 0.25) / len(phase)
    assert_allclose(glottal_harmonics(orders), expected, atol=1e-7)


def test_the_program_is_gamma_priors_and_the_itakura_saito_likelihood(drawn):
    sources, draw = drawn
    factors = Factors(*(draw[name] for name in Factors._fields))
    voice, accompaniment = map(np.asarray, jax.jit(SMALL.variances)(factors, sources))
    expected = sum(stats.gamma.logpdf(part, 2, scale=1 / 1.5).sum() for part in factors)
    expected += stats.expon.logpdf(draw["power"] + SMALL.floor, scale=voice + accompaniment).sum()
    assert_allclose(jax.jit(log_joint)(factors, sources, draw["power"]), expected, rtol=1e-5)
    assert_allclose(draw["mask"], voice / (voice + accompaniment), rtol=1e-4)
    assert_allclose(np.mean(draw["power"] / (voice + accompaniment)), 1, atol=0.05)


def test_updates_climb_to_a_mode_of_the_program(drawn):
    sources, draw = drawn

    @jax.jit
    def sweep(factors):
        value, gradient = jax.value_and_grad(log_joint)(factors, sources, draw["power"])
        slope = jnp.stack([abs(g * f).max() for g, f in zip(gradient, factors, strict=True)])
        return SMALL.update(factors, sources, draw["power"], np.ones(FRAMES, bool)), value, slope

    factors, values, slopes = SMALL.initialize(FRAMES, 2), [], []
    for _ in range(600):
        factors, value, slope = sweep(factors)
        values.append(value)
        slopes.append(np.max(slope))
    assert np.diff(values).min() > -0.02
    assert slopes[-1] < 1e-3 * slopes[0]


@pytest.mark.parametrize("count", [1, 508, 509, 956, 957, 12000])
def test_blocks_cover_every_frame_once_away_from_their_edges(count):
    parts = list(blocks(count, 512, 32))
    assert [frame for part in parts for frame in range(part.start, part.stop)] == [*range(count)]
    for part in parts:
        assert part.kept.start >= (32 if part.start else 2)
        assert 512 - part.kept.stop >= (32 if part.stop < count else 2)


@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_a_unit_mask_gives_back_the_song(rate, monkeypatch):
    monkeypatch.setattr(masking, "_mask", lambda *_: np.ones((512, BINS), "f"))
    samples = np.random.default_rng(0).normal(size=(11 * rate + 7, 2)).astype("f")
    result = separate(samples, rate, melody=Melody(np.arange(550) / 50, np.zeros(550)))
    assert_allclose(result.voice, samples, atol=1e-5)


def test_the_stereo_filter_is_the_posterior_mean():
    rng, shape = np.random.default_rng(0), (3, 40, 5)
    spectra = (rng.normal(size=shape) + 1j * rng.normal(size=shape)).cumsum(0).astype("complex64")
    mask = rng.random(shape[1:], "f")
    voice, backing = (
        np.einsum("ctf,dtf->fcd", spectra * share, spectra.conj() * share)
        for share in (mask, 1 - mask)
    )
    voice = voice.sum(0) / voice.sum(0).trace() + 1e-3 * np.eye(3)
    found = masking.wiener(spectra, mask)
    for (frame, index), share in np.ndenumerate(mask):
        other = backing[index] / backing[index].trace() + 1e-3 * np.eye(3)
        solved = np.linalg.solve(share * voice + (1 - share) * other, spectra[:, frame, index])
        assert_allclose(found[:, frame, index], share * voice @ solved, atol=1e-4)


def test_the_default_tracker_finds_the_voice(song, separated):
    assert_allclose(separated.voice + separated.accompaniment, song[0] + song[1], atol=1e-6)
    assert pitch_accuracy(separated.melody, song.melody) > 0.8
    assert np.mean(separated.melody.at(song.melody.time).states == song.melody.states) > 0.8
    assert sdr(song.lead, separated.voice) > 6


def test_the_tracker_beats_the_baseline_which_follows_a_lone_voice(song, separated):
    assert (
        pitch_accuracy(nmf_melody(song.lead[: 6 * RATE], RATE), song.melody.at(np.arange(300) / 50))
        > 0.7
    )
    baseline = nmf_melody(song.lead + song.accompaniment, RATE)
    assert pitch_accuracy(baseline, song.melody) < pitch_accuracy(separated.melody, song.melody)


@pytest.mark.parametrize("scale", [1e-12, 3e4])
def test_the_level_does_not_matter(song, separated, scale):
    result = separate((song.lead + song.accompaniment) * scale, RATE)
    assert sdr(separated.voice, result.voice / scale) > 50


@pytest.mark.parametrize("length", [1, 500, RATE])
def test_silence_has_no_melody_and_no_voice(length):
    result = separate(np.zeros(length), RATE)
    assert not result.melody.states.any()
    assert_array_equal(result.voice, np.zeros(length))


def test_an_empty_melody_gives_a_silent_voice(song):
    melody = Melody(song.melody.time, np.zeros_like(song.melody.f0))
    assert not separate(song.lead, RATE, melody=melody).voice.any()


def test_counted_transitions_are_those_of_the_labels():
    f0 = np.tile([0, 0, 0, *hertz(np.array([60, 60, 61]))], 2000)
    unvoiced = np.arange(len(f0)) % 6 == 2
    matrix = training.count([Melody(np.arange(len(f0)) / 50, f0, unvoiced)]).transition()
    note = 2 + np.flatnonzero(NOTES == 60)[0]
    assert_allclose(matrix.sum(1), 1)
    assert_allclose([*matrix[0, :2], matrix[1, 2:].sum()], [0.5, 0.5, 1], atol=0.01)
    expected = [1 / 3, 1 / 6, 1 / 3, 1 / 6]
    assert_allclose(matrix[note, [0, note - 3, note, note + 3]], expected, atol=0.01)


def test_a_melody_glides_between_rows_but_not_across_leaps_or_gaps():
    melody = Melody([0.0, 0.1, 0.2, 0.3, 1.0], [100, 110, 220, -220, 200])
    found = melody.at(np.array([0.05, 0.14, 0.16, 0.29, 0.8, 1.04, 1.2])).f0
    assert_allclose(found, [np.sqrt(11000), 110, 220, np.nan, np.nan, 200, np.nan])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "time,f0,confidence\n0.02,220,1\n0.04,,0\n0.06,440,1\n"),
        ("a.csv", "\ufeffFrequency; Time\r\n220,0;0,02\r\n0;0,04\r\n;\r\n440;0,06\r\n"),
        ("a.txt", "0.02\t220\n0.04\t-200\n0.06\t440\n"),
        ("a.csv", "time,midi\n0.02,57\n0.04,0\n0.06,69\n"),
        ("a.csv", "time,f0\nms,Hz\n20,220\n40,0\n60,440\n"),
        ("a.csv", "time,f0\n-,-\n0.02,220\n0.04,0\n0.06,440\n"),
        ("a.pv", "57 \n0 \n69 \n"),
    ],
)
def test_melody_files(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    melody = read_melody(tmp_path / name)
    assert_allclose([melody.time, melody.f0], [[0.02, 0.04, 0.06], [220, np.nan, 440]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("220\n230\n", "needs the columns time and f0"),
        ("time,loudness\n0,1\n", "has no column 'f0'"),
        ("time,f0\n#REF!,\n0.1,220\n", "line 2, column time"),
        ("time,f0\n0.1,220\n0.1,220\n", "times must rise"),
        ("time,f0\n0,220\n0.01,22000\n", "at 0.01 s is 22000"),
        ("time,f0\n0,220\n10,220\n20,220\n", "in seconds"),
    ],
)
def test_bad_melodies_are_named(text, cause, tmp_path):
    (tmp_path / "tune.csv").write_text(text)
    with pytest.raises(ValueError, match=f"tune.csv: .*{cause}"):
        separate(np.zeros(RATE), RATE, melody=tmp_path / "tune.csv")


def test_the_command_keeps_channels_rate_length_and_folders(song, tmp_path):
    voice, band = (soxr.resample(part[: 4 * RATE], RATE, 44100)[:-3] for part in song[:2])
    stereo = np.c_[voice + band, voice + band[::-1]]
    for name in ("a", "b"):
        (tmp_path / "in" / name).mkdir(parents=True)
    soundfile.write(tmp_path / "in/a/take.1.flac", stereo / abs(stereo).max(), 44100)
    soundfile.write(tmp_path / "in/b/take.1.wav", song.lead[:RATE], RATE)
    out, given = tmp_path / "out", soundfile.read(tmp_path / "in/a/take.1.flac")[0]
    run("separate", tmp_path / "in", "--out", out)
    (first, rate), (second, _) = (
        soundfile.read(out / f"a/take.1.{part}.wav") for part in ("voice", "accompaniment")
    )
    assert rate == 44100
    assert_allclose(first + second, given, atol=1e-6)
    assert sdr(np.c_[voice, voice], first * abs(stereo).max()) > 5
    assert soundfile.info(out / "b/take.1.voice.wav").frames == RATE

    with pytest.raises(FileExistsError, match="--overwrite"):
        run("separate", tmp_path / "in", "--out", out)
    with pytest.raises(ValueError, match="is one melody, but there are 2 songs"):
        run("separate", tmp_path / "in", "--out", out, "--melody", out / "a/take.1.melody.csv")
    edited = out / "b/take.1.melody.csv"
    edited.write_text(text := "time,f0\n0,0\n0.1,0\n")
    run("separate", tmp_path / "in", "--out", out, "--melody", out, "--overwrite")
    assert edited.read_text() == text
    assert not soundfile.read(out / "b/take.1.voice.wav")[0].any()
    assert sdr(first, soundfile.read(out / "a/take.1.voice.wav")[0]) > 40


def test_the_command_draws_and_spares_its_inputs(song, tmp_path):
    soundfile.write(tmp_path / "song.wav", song.lead[:RATE], RATE)
    run("separate", tmp_path / "song.wav", "--out", tmp_path, "--plot")
    assert (tmp_path / "song.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="is an input"), pytest.warns(SonorantWarning):
        run("separate", tmp_path, "--out", tmp_path, "--overwrite")


@pytest.fixture
def stems(song, tmp_path):
    parts = {"v": song.lead, "a": song.accompaniment, "mix": song.lead + song.accompaniment}
    for name, samples in (parts | {"both": np.c_[song.accompaniment, song.lead]}).items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE, "FLOAT")
    soundfile.write(tmp_path / "short.wav", song.lead[:RATE], RATE)
    write_melody(tmp_path / "tune.csv", song.melody)
    with pytest.raises(FileExistsError, match="overwrite"):
        write_melody(tmp_path / "tune.csv", song.melody)
    return tmp_path / "songs.csv"


@pytest.mark.parametrize(
    ("text", "channel"),
    [
        ("voice,accompaniment\nv.wav,a.wav\n", None),
        ("Path;Voice\nmix.wav;v.wav\n", None),
        ("path,accompaniment,melody\nmix.wav,a.wav,tune.csv\n", None),
        ("path\nboth.wav\n", "right"),
    ],
)
def test_any_two_parts_give_the_stems(song, stems, text, channel):
    stems.write_text(text)
    (read,) = read_songs(stems, channel)
    assert_allclose(read[:2], song[:2], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,melody\nmix.wav,\n", "line 2 needs a path with a melody"),
        ("path,melody\nmix.wav,gone.csv\n", "line 2: there is no file"),
        ("path,voice\nmix.wav,short.wav\n", "short.wav: lasts 1.00 s"),
        ("file,labels\nmix.wav,tune.csv\n", "needs a header"),
    ],
)
def test_bad_manifests_are_named(stems, text, cause):
    stems.write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        read_songs(stems)


@pytest.mark.extended
def test_training_learns_from_the_labels(song, separated, stems, tmp_path, monkeypatch):
    """Told that nearly all of this song is not sung, the tracker comes to agree."""
    monkeypatch.setattr(training, "_POOL", 2)
    time = song.melody.time
    write_melody(tmp_path / "tune.csv", Melody(time, np.where(time < 0.1, 200, 0)), overwrite=True)
    stems.write_text("path,melody\nmix.wav,tune.csv\n")
    run("train-separation", stems, "--out", tmp_path / "run", "--steps", 12)
    run("separate", tmp_path / "mix.wav", "--out", tmp_path, "--model", tmp_path / "run")
    learnt = read_melody(tmp_path / "mix.melody.csv")
    assert learnt.voiced.mean() < 0.1 < 0.5 < separated.melody.voiced.mean()


def test_remixed_labels_follow_the_change_of_speed():
    tone = np.sin(2 * np.pi * 220 * np.arange(3 * RATE) / RATE).astype("f")
    example = training.Example(tone, None, Melody(np.arange(150) / 50, np.full(150, 220)))
    for seed in range(4):
        cues, targets = training._remix(np.random.default_rng(seed), example, [])
        assert abs(cues[0, 30, :, 0].argmax() - targets[0, 30, 2:].argmax()) <= 1


def test_a_tracker_saved_in_the_first_format_says_what_it_said():
    time = np.arange(RATE) / RATE
    phase = 2 * np.pi * (180 * time + 20 * time**2)
    sound = sum(np.sin(order * phase) / order for order in range(1, 12))
    melody = track_melody(as_recording(sound, RATE), model=SAVED)
    expected = json.loads((SAVED / "expected.json").read_text())
    assert_allclose(melody.f0[5:45:4], expected["f0"], rtol=1e-3)


def test_damaged_and_newer_trackers_are_refused(tmp_path):
    tracker = load_tracker(SAVED)
    save_tracker(replace(tracker, weights=tracker.weights | {"voice": np.zeros(3)}), tmp_path)
    with pytest.raises(ValueError, match="its array voice must be finite and of shape"):
        load_tracker(tmp_path)
    (tmp_path / "separation.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="upgrade sonorant"):
        load_tracker(tmp_path)
