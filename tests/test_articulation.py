"""Reading movements, inversion and the forward map, repair, the palate, speakers and spotting."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter1d
from typer.testing import CliRunner

from sonorant.cli import app
from sonorant.data.formats.writers import write_series
from sonorant.kernels import warp_template
from sonorant.models.factor_density import Filled
from sonorant.speech import articulation
from sonorant.speech.articulation import Accuracy, Track, read_articulation
from sonorant.speech.articulation.corpus import read_pairs, recordings_of
from sonorant.speech.articulation.smoothing import smooth
from sonorant.speech.articulation.tracks import resample

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
RATE = 8000


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def wander(rng, frames, size, width=8):
    paths = gaussian_filter1d(rng.normal(size=(frames, size)), width, axis=0, mode="wrap")
    return paths / paths.std(0)


def utterance(seed, seconds=3):
    """A buzz whose two resonances follow the two coordinates."""
    rng, times = np.random.default_rng(seed), np.arange(200 * seconds) / 200
    moved, clock = np.tanh(wander(rng, len(times), 2, 16)), np.arange(RATE * seconds) / RATE
    harmonics = np.arange(100, RATE / 2, 100)[:, None]
    peaks = [np.interp(clock, times, path) for path in (moved * [300, 600] + [600, 2000]).T]
    gains = sum(1 / (1 + ((harmonics - peak) / 120) ** 2) for peak in peaks)
    samples = (gains * np.sin(2 * np.pi * harmonics * clock)).sum(0) / 20
    track = Track(times, moved * [5, 8] + [100, -60], ("jaw_z", "tongue_x"))
    return (samples + 1e-3 * rng.normal(size=len(clock)), RATE), track


def save(path, track):
    write_series(path, track.times, dict(zip(track.channels, track.values.T, strict=True)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Recordings 0 to 5 train the model in `run`; `new` holds two others with one stem."""
    folder, names = tmp_path_factory.mktemp("inversion"), [*"012345", "new/a/take", "new/b/take"]
    for seed, name in enumerate(names):
        sound, track = utterance(seed)
        track.values[100:140, 0] = np.nan
        save(folder / f"moves{seed}.csv", track)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{name}.wav", *sound)
    rows = [f"{name}.wav,moves{seed}.csv\n" for seed, name in enumerate(names)]
    (folder / "train.csv").write_text("path,articulation\n" + "".join(rows[:6]))
    (folder / "test.csv").write_text("path,articulation\n" + "".join(rows[6:]))
    run("train-inversion", folder / "train.csv", "--out", folder / "run", "--members", 3)
    return folder


@pytest.mark.extended
def test_inversion_recovers_new_movements_with_honest_intervals(folder):
    arguments = "invert", folder / "run", folder / "new", "--out", folder / "out"
    assert "correlation 0.9" in run(*arguments, "--truth", folder / "test.csv", "--plot")
    table = pd.read_csv(folder / "out/b/take.csv")
    assert list(table) == ["time", "jaw_z", "tongue_x", "jaw_z_sd", "tongue_x_sd"]
    errors = abs(table.to_numpy()[:, 1:3] - resample(utterance(7)[1], table.time.to_numpy()))
    assert errors.mean() < 0.4
    assert 0.75 < (errors < 1.645 * table.to_numpy()[:, 3:]).mean() < 0.99
    assert (folder / "out/a/take.png").read_bytes().startswith(b"\x89PNG")
    assert read_articulation(folder / "out/a/take.csv").channels == ("jaw_z", "tongue_x")
    with pytest.raises(FileExistsError, match=r"take\.csv"):
        run(*arguments)


def test_gain_changes_nothing_and_silence_stays_in_range(folder):
    inverter, ((samples, rate), _) = articulation.load_inverter(folder / "run"), utterance(8, 1)
    loud, quiet, silent = inverter.invert([(gain * samples, rate) for gain in (1, 0.05, 0)])
    assert_allclose(quiet.mean, loud.mean, atol=1e-3)
    assert abs(silent.mean - [100, -60]).max() < 30


def test_synthetic_audio_carries_its_movements(folder):
    run(
        "articulate", folder / "run", folder / "moves7.csv", "--out", folder / "wav", "--pitch", 100
    )
    samples, rate = soundfile.read(folder / "wav/moves7.wav")
    assert len(samples) / rate == pytest.approx(3, abs=0.02)
    assert np.corrcoef(samples[:-80], samples[80:])[0, 1] > 0.8
    (heard,) = articulation.load_inverter(folder / "run").invert((samples, rate))
    assert Accuracy.of([heard], [heard.truth(utterance(7)[1])]).correlation.min() > 0.85


def test_a_saved_model_still_opens():
    saved = Path(__file__).parent / "saved_fits/inversion-1"
    (movement,) = articulation.load_inverter(saved).invert(utterance(9, 1)[0])
    expected = json.loads((saved / "expected.json").read_text())
    assert_allclose([movement.mean[::20], movement.sd[::20]], expected, rtol=1e-4)


def test_the_forward_map_takes_an_array_as_a_track_at_its_own_frames():
    inverter = articulation.load_inverter(Path(__file__).parent / "saved_fits/inversion-1")
    (movement,) = inverter.invert(utterance(9, 1)[0])
    (of_array,), (of_track,) = inverter.spectra(movement.mean), inverter.spectra(movement.track)
    assert_allclose(of_array.values[:50], of_track.values[:50], atol=1e-4)
    with pytest.raises(ValueError, match="has 1 coordinates, but the model has 2"):
        inverter.spectra(movement.mean[:, :1])


def test_columns_are_chosen_from_a_track():
    audio, track = utterance(9, 1)
    second = track.channels[1:]
    assert articulation.load_articulation(track, second).columns == second
    (pair,) = read_pairs([(audio, track)], second)
    assert_array_equal(pair.track.values, track.values[:, 1:])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("x,y\n1.5,2\n2,3\n", "no column 'time'"),
        ("time,x\n0,1\n0.2,1\n0.1,2\n", "time must rise"),
        ("time,x\n0,1\n1000,2\n2000,3\n", "must be in seconds"),
        ("time,x\n0,1\n0.1,2\n0.2,3\n", "at least 1 s"),
    ],
)
def test_bad_training_data_is_refused_by_name(table, cause, folder, tmp_path):
    (tmp_path / "bad.csv").write_text(table)
    with pytest.raises(ValueError, match=rf"bad\.csv: .*{cause}"):
        articulation.train_inversion([(folder / "0.wav", tmp_path / "bad.csv")])


def test_smoothing_is_a_dense_gaussian_posterior_across_windows():
    rng, frames = np.random.default_rng(0), 1100
    mean, sd = rng.normal(size=(frames, 4)), rng.uniform(0.5, 1, (frames, 4)) * [1, 1, 0.3, 0.3]
    found, steps = smooth(Filled(mean, sd)), np.diff(np.eye(frames), axis=0)
    velocity, variance = ((v[1:, 3] + v[:-1, 3]) / 2 for v in (mean, sd**2))
    covariance = np.linalg.inv(np.diag(sd[:, 1] ** -2) + steps.T / variance @ steps)
    expected = covariance @ (mean[:, 1] / sd[:, 1] ** 2 + steps.T @ (velocity / variance))
    assert_allclose([found.mean[:, 1], found.sd[:, 1] ** 2], [expected, covariance.diagonal()])


def test_resampling_invents_nothing():
    track = Track(np.array([1.0, 2, 3, 4, 9]), np.array([[1, 3, np.nan, 7, 9]]).T, ("x",))
    found = resample(track, np.array([0.5, 1.5, 2, 2.5, 4, 6, 9, 9.5]))[:, 0]
    assert_array_equal(found, [np.nan, 2, 3, np.nan, 7, np.nan, 9, np.nan])


def test_each_format_has_its_rate_units_and_missing_mark(tmp_path):
    (tmp_path / "a.csv").write_text("Frame;Time (ms);tt_x\r\n1;0;1,5\r\n2;4;\r\n", "utf-8-sig")
    (tmp_path / "a.txy").write_text("0" + "\t1500" * 16 + "\n4000" + "\t1000000" * 16 + "\n")
    (tmp_path / "a.ema").write_text("0\t1 \t" + "150 " * 20 + "\n0.004\t0 \t" + "7 " * 20 + "\n")
    scipy.io.savemat(tmp_path / "a.mat", {"a": np.tile([[1.5] * 3 + [9] * 3, [np.nan] * 6], 7)})
    for suffix, width in {"csv": 1, "txy": 16, "ema": 18, "mat": 21}.items():
        times, values, channels = read_articulation(tmp_path / f"a.{suffix}")
        assert_array_equal(times, [0, 0.004])
        assert_array_equal(values, [[1.5] * width, [np.nan] * width])
        assert len(channels) == width
    (tmp_path / "a.mat").write_bytes((tmp_path / "a.mat").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"a\.mat: cannot be read"):
        read_articulation(tmp_path / "a.mat")


@pytest.mark.parametrize(
    ("name", "rate", "upper", "lower"),
    [
        ("stem_e2va/matfiles/CXYFNE01.mat", 250, "upper_lip_z", "lower_lip_z"),
        ("ema_samples/mocha/fsew0_001.ema", 500, "ul_y", "ll_y"),
        ("ema_samples/xrmb/jw11_tp005.txy", 145.65, "ul_y", "ll_y"),
        ("ema_samples/haskins/F01_B01_S01_R01_N.mat", 100, "UL_z", "LL_z"),
    ],
)
def test_the_corporas_lips_are_millimetres_apart(name, rate, upper, lower, corpora):
    times, values, _ = read_articulation(corpora / name, [upper, lower])
    assert_allclose(1 / np.diff(times), rate, rtol=1e-3)
    assert 15 < np.nanmean(values[:, 0] - values[:, 1]) < 50
    if "haskins" in name:
        assert recordings_of(corpora / name)[0].duration == pytest.approx(times[-1], abs=0.02)


def test_faults_are_mended_and_reported_though_a_fifth_of_frames_are_swapped(tmp_path):
    rng = np.random.default_rng(0)
    truth = wander(rng, 600, 2) @ rng.normal(size=(2, 8)) + np.outer(range(4), [12, -6]).ravel()
    truth += 0.1 * rng.normal(size=truth.shape)
    faulty = truth.copy()
    faulty[:120, :4] = truth[:120, [2, 3, 0, 1]]
    faulty[110:130, 6:] += 25
    faulty[200, 4], faulty[300] = np.nan, np.nan
    names = tuple(f"T{sensor}{axis}" for sensor in range(4) for axis in "xy")
    track = Track(np.arange(600) / 100, faulty, names)
    (found,) = articulation.learn_shapes(track).repair(track)
    assert_array_equal(found.changed, (faulty != truth) & (np.arange(600) != 300)[:, None])
    assert_array_equal(found.sources[[0, 115, 125]], [[1, 0, 2, 3], [1, 0, 2, 3], [0, 1, 2, 3]])
    assert_array_equal(np.argwhere(found.lost), [[frame, 3] for frame in range(110, 130)])
    assert_array_equal(found.values[:110], truth[:110])
    assert np.nanmax(abs(found.values - truth) - 4 * found.sd) <= 0
    assert np.nanmax(found.sd) < 1
    assert found.fault_probability[:130].min() > 0.99 > 0.1 > found.fault_probability[130:].max()
    save(tmp_path / "a.csv", track)
    report = run("repair-sensors", tmp_path / "a.csv", "--out", tmp_path / "out")
    assert "131 of 600 frames, of which 120 had a swap and 20 a lost" in report
    assert_allclose(read_articulation(tmp_path / "out/a.csv").values, found.values, atol=1e-3)


def test_the_palate_is_the_ceiling_of_the_tongue():
    rng = np.random.default_rng(0)
    across = rng.uniform(-20, 20, 20_000)
    up = 10 - across**2 / 40 - rng.exponential(3, len(across))
    values = np.column_stack([across, rng.normal(size=len(up)), up, across, up + 30])
    track = Track(np.arange(len(up)), values, ("TT_x", "TT_y", "TT_z", "UL_x", "UL_z"))
    outline = articulation.palate_outline(track)
    assert len(outline.height) == 30
    assert_allclose(outline.height, 10 - outline.horizontal**2 / 40, atol=0.5)


def test_speakers_are_told_apart_whatever_their_offset():
    rng = np.random.default_rng(0)
    styles = dict(zip("abc", rng.normal(size=(3, 2, 5)), strict=True))

    def speak(name, frames):
        return wander(rng, frames, 2) @ styles[name] + 0.3 * rng.normal(size=(frames, 5))

    examples = {name: speak(name, size) for name, size in zip("abc", (300, 400, 500), strict=True)}
    speakers, clips = articulation.enroll_speakers(examples, 2), [speak(n, 100) for n in "cab"]
    clips[0][:, 1] = np.nan
    assert speakers.identify(clips) == ["c", "a", "b"]
    short = [clip[:3] for clip in clips]
    assert_allclose(speakers.probabilities([c + 50 for c in short]), speakers.probabilities(short))


@pytest.mark.parametrize("seed", range(3))
def test_warping_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    template, stream = rng.normal(size=(6, 2)), rng.normal(size=(9, 2))
    stream[3, 0], stream[6] = np.nan, np.nan
    squares = np.ma.masked_invalid((template[:, None] - stream) ** 2).mean(-1).filled(0.7)
    best = [(np.inf, -1)] * 9
    for start, *steps in itertools.product(range(9), *[range(3)] * 3):
        path = np.cumsum([start, *steps])
        if path[-1] < 9:
            cost = squares[range(4), path].sum() + 0.2 * sum(step != 1 for step in steps)
            best[path[-1]] = min(best[path[-1]], (cost / 4, start))
    assert_allclose(warp_template(template, stream, 0.2, 4, 0.7), np.transpose(best), rtol=1e-5)


def test_a_match_never_spans_two_streams():
    rng = np.random.default_rng(0)
    word, noise = rng.normal(size=(30, 3)), rng.normal(size=(50, 3))
    halves = [np.vstack([noise, word[:15]]), np.vstack([word[15:], noise])]
    (match,) = articulation.spot(word, [*halves, np.vstack(halves)], threshold=0.2)
    assert match[:3] == ("sequence 2", 50, 80)


def test_a_word_is_spotted_at_any_pace_and_across_windows(tmp_path):
    rng = np.random.default_rng(0)
    word, stream = wander(rng, 50, 8, 3), wander(rng, 4500, 8, 3)
    stream[1930:1980], stream[4000:4075] = word, word[np.arange(75) * 2 // 3]
    copy, slow = articulation.spot(word, stream, threshold=0.2)
    assert copy[:4] == ("sequence 0", 1930, 1980, 0)
    assert_allclose([slow.start, slow.stop], [4000, 4075], atol=5)
    for name, frames in {"word": word, "=talk": stream[1800:2100]}.items():
        save(tmp_path / f"{name}.csv", Track(np.arange(len(frames)) / 100, frames, "abcdefgh"))
    run("spot", tmp_path / "word.csv", tmp_path / "=talk.csv", "--out", tmp_path / "found.csv")
    assert (tmp_path / "found.csv").read_text().splitlines()[1] == "'=talk,1.3,1.79,0.0000"


def test_results_never_replace_measurements(folder, tmp_path):
    save(tmp_path / "0.csv", utterance(0)[1])
    measured, manifest = (tmp_path / "0.csv").read_bytes(), tmp_path / "truth.txt"
    manifest.write_text(f"path,articulation\n{folder / '0.wav'},0.csv\n")
    for command in (
        ["repair-sensors", tmp_path, "--axes", 1],
        ["repair-sensors", tmp_path / "0.csv", "--axes", 1],
        ["invert", folder / "run", folder / "0.wav", "--truth", manifest],
    ):
        with pytest.raises(ValueError, match=r"0\.csv: is an input"):
            run(*command, "--out", tmp_path, "--overwrite")
    (movement,) = articulation.load_inverter(folder / "run").invert(folder / "0.wav")
    with pytest.raises(ValueError, match="is an input"):
        movement.save(tmp_path / "0.csv", overwrite=True)
    (tmp_path / "other.csv").write_text("mine")
    with pytest.raises(FileExistsError):
        movement.save(tmp_path / "other.csv")
    assert (tmp_path / "0.csv").read_bytes() == measured
