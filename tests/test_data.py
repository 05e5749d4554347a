import kaldi_native_fbank as kaldi
import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import sonorant
from sonorant import SonorantWarning
from sonorant.data import AudioFeatures
from sonorant.data.batch import pack
from sonorant.data.encoding import standardize
from sonorant.data.features import differences
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.loading import conforming
from sonorant.runtime.threads import in_threads
from sonorant.speech.articulation.tracks import read_articulation
from sonorant.speech.separation.melodies import read_melody

VALUES = np.array([[1.5, -2], [0.25, np.nan], [3, 4e-3]])
CLEAN = "x,y\n1.5,-2\n0.25,\n3,4e-3\n"


def sound(rate, seconds=0.5):
    time = np.arange(round(rate * seconds)) / rate
    rng = np.random.default_rng(0)
    tones = np.sin(2 * np.pi * (np.arange(100, 7400, 110)[:, None] * time + rng.random((67, 1))))
    return tones.mean(0) * (1.2 + np.sin(20 * time))


def write(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize("kind", ["mfcc", "log-mel"])
@pytest.mark.parametrize("rate", [8000, 16000])
def test_features_match_kaldi(kind, rate):
    options = kaldi.MfccOptions() if kind == "mfcc" else kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type = 0, "hamming"
    options.frame_opts.samp_freq, options.mel_opts.num_bins = rate, 26
    other = (kaldi.OnlineMfcc if kind == "mfcc" else kaldi.OnlineFbank)(options)
    signal = sound(rate) + 0.1 * np.random.default_rng(0).normal(size=rate // 2)
    other.accept_waveform(rate, signal.tolist())
    expected = [other.get_frame(index) for index in range(other.num_frames_ready)]
    assert_allclose(AudioFeatures(kind, deltas=0)(signal, rate), expected, atol=2e-3)


def test_differences_are_slopes():
    frames = np.random.default_rng(0).normal(size=(9, 2))
    assert_allclose(differences(frames)[4], np.polyfit(np.arange(5), frames[2:7], 1)[0])


def test_rate_format_and_channels_do_not_matter(tmp_path):
    soundfile.write(tmp_path / "a.wav", sound(16000), 16000)
    soundfile.write(tmp_path / "b.FLAC", np.outer(sound(44100), [1, 1]), 44100, format="FLAC")
    soundfile.write(tmp_path / "c.aiff", np.outer(sound(48000), [1, -1]), 48000)
    data = sonorant.load(tmp_path)
    assert (data.names, data[0].shape) == (("a", "b", "c"), (48, 39))
    for frames in data[1:]:
        assert_allclose(frames[5:-5], data[0][5:-5], atol=0.1)


def test_silence_and_very_short_clips_give_finite_frames(tmp_path):
    soundfile.write(tmp_path / "short.wav", sound(16000)[:50], 16000)
    soundfile.write(tmp_path / "silent.wav", np.zeros(1600), 16000)
    data = sonorant.load(tmp_path)
    assert_array_equal(data.lengths, [1, 8])
    assert np.isfinite(np.vstack(data.sequences)).all()


def test_every_sample_audio_file_loads(corpora):
    with pytest.warns(SonorantWarning):
        data = sonorant.load(corpora / "formats")
    assert len(data) > 25
    assert np.isfinite(np.vstack(data.sequences)).all()


def test_nothing_is_dropped_silently(tmp_path):
    with pytest.raises(ValueError, match="holds no files"):
        sonorant.load(tmp_path)
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        soundfile.write(tmp_path / folder / "take.wav", sound(8000), 8000)
    write(tmp_path / "song.m4a", "?")
    with pytest.warns(SonorantWarning, match="song.m4a"):
        data = sonorant.load(tmp_path, groups="folder")
    assert (data.names, data.groups) == (("one/take", "two/take"), ("one", "two"))
    with pytest.raises(ValueError, match=r"broken\.wav: cannot be read as audio"):
        sonorant.load([tmp_path / "one", write(tmp_path / "broken.wav", "RIFF")])
    with pytest.raises(ValueError, match=r"list\.csv holds features, but"):
        sonorant.load([tmp_path / "one", write(tmp_path / "list.csv", CLEAN)])
    with pytest.raises(ValueError, match=r"take\.TextGrid: holds labels"):
        sonorant.load([tmp_path / "list.csv", write(tmp_path / "take.TextGrid", "?")])
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    with pytest.raises(ValueError, match=r"empty\.wav: holds no audio"):
        sonorant.load(tmp_path / "empty.wav")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Trial 4, left hand\n\n" + CLEAN.replace(",", ";"),
        "Trial 4,\n,\n" + CLEAN + ",\n\n",
        "# " + CLEAN,
        ' x , y \n 1.5 , \u22122\n\n"0.25",NA\n3,0.004',
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("y\n", "y\nmm,mm/s\n"),
        CLEAN.replace("0.25", "# a remark\n0.25"),
        "x y\n  1.5  -2\n0.25 nan \n3 4e-3\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    data = sonorant.load(write(tmp_path / "données.csv", text))
    assert data.columns == ("x", "y")
    assert_array_equal(data[0], VALUES)


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.parametrize("options", [{}, {"index": False}, {"index": False, "header": False}])
def test_what_pandas_writes_reads_back(tmp_path, options):
    pd.DataFrame(VALUES).to_csv(tmp_path / "table.csv", **options)
    assert_array_equal(sonorant.load(tmp_path / "table.csv")[0], VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n3,oops\n", "line 3, column y: 'oops' is not a number"),
        ("1,2\n3,oops\n", "line 2, column 1: 'oops' is not a number"),
        ("x,y\n1,2\n3\n4,5\n", "line 3 has 1 cells"),
        ("x;y\n1,234;2\n5,678;3\n", "'1,234' is ambiguous"),
        ("x\n1,5\n2,25\n", "two columns or one number"),
        ("x,X\n1,2\n", "more than one column is named"),
        ("x,y\n1,2\n#DIV/0!,3\n", "line 3, column x: '#DIV/0!' is not a number"),
        ("time,x\n0,2\nabout 1,3\n", "line 3, column time"),
        ("x,y\n", "no rows"),
        ("", "is empty"),
        ("x\n1\ninf\n", "frame 1 of x is infinite"),
        ("time,x\n0,1\n1,2\n0,3\n", "time goes backwards at line 4"),
        ("trial,x\n1,1\n1,2\n,5\n1,3\n", "line 4 has no value for trial"),
    ],
)
def test_bad_tables_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"table.*{message}"):
        sonorant.load(write(tmp_path / "table.csv", text))


def test_a_long_table_is_split_and_its_clock_is_not_a_feature(tmp_path):
    path = write(
        tmp_path / "long.csv", "Who,Time (s),x,note\nb,0,1,ok\n#2,0,5,\nb,0.5,2,\n,,,\n-,-,-,-\n"
    )
    with pytest.warns(SonorantWarning, match=r"Not modelled.*Time \(s\)"):
        data = sonorant.load(path, sequence_column="who")
    assert (data.names, data.columns) == (("long/b", "long/#2"), ("x",))
    assert_array_equal([data[0][:, 0], data.times[0]], [[1, 2], [0, 0.5]])


def test_columns_are_matched_by_name(tmp_path):
    first, second = write(tmp_path / "a.csv", "x,y\n1,2\n"), write(tmp_path / "b.csv", "Y,X\n2,1\n")
    assert_array_equal(sonorant.load([first, second]).sequences, [[[1, 2]]] * 2)
    assert_array_equal(sonorant.load([first, second], columns=["y"]).sequences, [[[2]]] * 2)
    with pytest.raises(ValueError, match="c: has the columns x, z, but a has x, y"):
        sonorant.load([first, write(tmp_path / "c.csv", "x,z\n1,2\n")])


def test_arrays_load_without_pickle(tmp_path):
    np.save(tmp_path / "good.npy", VALUES)
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    assert_array_equal(sonorant.load(tmp_path / "good.npy", columns=[1])[0], VALUES[:, 1:])
    with pytest.raises(ValueError, match=r"pickled\.npy: is not a NumPy array of numbers"):
        sonorant.load(tmp_path / "pickled.npy")


def test_packing_is_tight_and_reversible():
    rng = np.random.default_rng(0)
    for count in (1, 2, 7, 100, 3000):
        lengths = np.ceil(rng.lognormal(3.5, 0.8, count)).astype(int)
        sequences, packing = [rng.normal(size=n) for n in lengths], pack(lengths)
        assert_array_equal(
            np.hstack(packing.gather(packing.scatter(sequences, float, 0))), np.hstack(sequences)
        )
        # Small batches are rounded to powers of two, so that they share compiled programs.
        assert np.prod(packing.shape) < (2 if lengths.sum() <= 2048 else 1.3) * lengths.sum()


def test_a_first_row_of_spreadsheet_errors_is_not_taken_for_units(tmp_path):
    with pytest.raises(ValueError, match="line 2, column a: '#REF!' is not a number"):
        sonorant.load(write(tmp_path / "broken.csv", "a,b\n#REF!,#REF!\n1,5\n3,2\n"))


def test_a_dataframe_is_read_like_a_table():
    values = np.random.default_rng(0).normal(size=(12, 2))
    values[3] = np.nan
    frame = pd.DataFrame(values, columns=["x", "y"]).assign(time=np.arange(12) / 10, note="ok")
    with pytest.warns(SonorantWarning, match="Not modelled.*time, note"):
        data = sonorant.load(frame)
    assert (data.columns, data.times[0][2]) == (("x", "y"), 0.2)
    np.testing.assert_array_equal(data[0], values)

    trials = sonorant.load(
        frame.assign(trial=np.arange(12) // 6), columns="y", sequence_column="Trial"
    )
    assert trials.names == ("sequence 0/0", "sequence 0/1")
    np.testing.assert_array_equal(conforming(frame[:6], trials)[0], trials[0])
    timed = sonorant.load(frame, columns=["time", "x"])
    np.testing.assert_array_equal(conforming([frame], timed)[0], timed[0])


def test_a_clock_in_an_array_is_not_modelled_silently():
    frames = np.c_[np.arange(20) / 100, np.random.default_rng(0).normal(size=(20, 2))]
    with pytest.warns(SonorantWarning, match="like a time or index: feature 0"):
        standardize(sonorant.load(frames))
    np.testing.assert_array_equal(
        sonorant.load([frames, frames], columns=[2, 1])[1], frames[:, :0:-1]
    )
    with pytest.raises(ValueError, match="needs a table"):
        sonorant.load(frames, sequence_column="0")


@pytest.mark.filterwarnings("ignore:Not modelled", "ignore:.* is uneven")
@pytest.mark.parametrize(
    ("clock", "step"),
    [
        ("Time (s)", 1),
        ("secs", 1),
        ("time [ms]", 1000),
        ("t_ms", 1000),
        ("time\uff08ms\uff09", 1000),
    ],
)
def test_every_reader_knows_the_same_clocks(tmp_path, clock, step):
    path = write(tmp_path / "a.csv", f"{clock},f0\n0,100\n{0.02 * step},120\n{0.05 * step},110\n")
    data = sonorant.load(path)
    assert data.columns == ("f0",)
    for times in (data.times[0], read_articulation(path).times, read_melody(path).time):
        assert_allclose(times, [0, 0.02, 0.05])


def test_threads_keep_the_order_stop_at_an_error_and_restore_blas(monkeypatch):
    monkeypatch.setattr("sonorant.runtime.threads.cores", lambda: 2)
    begun = []

    def work(item):
        begun.append(item)
        return 1 / (item - 20)

    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        first, second = in_threads(work, range(20)), in_threads(work, range(1000))
        assert list(zip(first, second, strict=False)) == [(1 / (n - 20),) * 2 for n in range(20)]
        with pytest.raises(ZeroDivisionError):
            next(second)
        assert threadpool_info() == before
    assert max(begun) < 40


@pytest.mark.parametrize(("stored", "typed"), [("é", "e\u0301"), ("e\u0301", "é")])
def test_a_listed_file_is_found_however_its_accents_are_composed(stored, typed, tmp_path):
    soundfile.write(tmp_path / f"caf{stored}.wav", np.zeros(800), 8000)
    (utterance,) = read_manifest(write(tmp_path / "list.csv", f"path,text\ncaf{typed}.wav,a\n"))
    assert utterance.file.samefile(tmp_path / f"caf{stored}.wav")


@pytest.mark.filterwarnings("ignore:Not modelled")
@pytest.mark.parametrize("rows", [5, 40_000])
def test_a_row_of_units_says_that_times_are_milliseconds(rows, tmp_path):
    text = "time,a\nms,mm\n" + "".join(f"{4 * row},{row % 3}.5\n" for row in range(rows))
    path = write(tmp_path / "a.csv", text)
    assert_allclose(sonorant.load(path).times[0], 0.004 * np.arange(rows))
    assert_allclose(read_articulation(path).times, 0.004 * np.arange(rows))
