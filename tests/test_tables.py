"""Columns get their roles from names and values, alike in files and DataFrames."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sonorant
from sonorant import SonorantWarning
from sonorant.data.loading import conforming

pytestmark = pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")

VALUES = np.random.default_rng(0).normal(size=(60, 2)).round(5)
ROWS = np.arange(60)


def table(**columns):
    return pd.DataFrame(columns | {"x": VALUES[:, 0], "y": VALUES[:, 1]})


@pytest.fixture(params=["DataFrame", "csv"])
def load(request, tmp_path):
    def from_file(frame, **options):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return sonorant.load(tmp_path / "t.csv", **options)

    return sonorant.load if request.param == "DataFrame" else from_file


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_text(text, "utf-8")
        return sonorant.load(tmp_path / "t.csv", **options)

    return read


def assert_sequences(data, count):
    assert data.num_features == 2
    assert_array_equal(data.sequences, np.split(VALUES, count))


@pytest.mark.parametrize(
    "name",
    ["participant", "subj", "track_id", "run", "AnimalID", "tag-local-identifier", "Trial #"],
)
@pytest.mark.parametrize("keys", [[7, 3, 11], ["a", "b", "c"]])
@pytest.mark.parametrize("columns", [None, ["x", "y"]])
def test_a_key_splits_the_table(load, name, keys, columns):
    assert_sequences(load(table(**{name: np.repeat(keys, 20)}), columns=columns), 3)


@pytest.mark.parametrize("keys", [[7, 3, 11], ["a", "b", "c"]])
def test_a_key_of_any_name_is_known_by_the_clock_or_asked_about(load, keys):
    assert_sequences(load(table(Kind=np.repeat(keys, 20), time=ROWS % 20)), 3)
    by_time = table(Kind=np.repeat(keys, 20), time=ROWS % 20).sort_values("time", kind="stable")
    assert_sequences(load(by_time), 3)
    with pytest.raises(ValueError, match=r"Kind holds each.*--sequence-column Kind"):
        load(table(Kind=np.repeat(keys, 20)))
    assert_sequences(load(table(Kind=np.repeat(keys, 20)), sequence_column="kind"), 3)
    whole = load(table(Kind=np.repeat(keys, 20)), sequence_column="none", columns=["x", "y"])
    assert_sequences(whole, 1)


@pytest.mark.parametrize("given", [None, "trial", "subject,trial", ["trial", "subject"]])
def test_subjects_are_never_spliced(load, given):
    assert_sequences(
        load(table(subject=ROWS // 20, trial=ROWS // 10 % 2), sequence_column=given), 6
    )


def test_a_trial_that_numbers_the_rows_is_no_key(load):
    assert_sequences(load(table(subject=ROWS // 20, trial=ROWS % 20, age=30.5 + ROWS // 20)), 3)


def test_trials_split_a_chosen_subject_only_if_its_clock_restarts(load):
    frame = table(subject=ROWS // 20, trial=ROWS // 10 % 2)
    assert_sequences(load(frame, sequence_column="subject"), 3)
    assert_sequences(load(frame.assign(time=ROWS % 10), sequence_column="subject"), 6)


@pytest.mark.parametrize("names", [["subject", "time"], [None, None], ["kind", "k"]])
def test_the_levels_of_an_index_are_keys_and_a_clock(names):
    index = pd.MultiIndex.from_arrays([ROWS // 20, ROWS % 20], names=names)
    assert_sequences(sonorant.load(table().set_index(index)), 3)


def test_a_key_is_one_however_its_accent_is_composed_but_not_in_two_cases(load):
    assert_sequences(
        load(table(who=["é"] * 15 + ["e\u0301"] * 15 + ["b"] * 30), sequence_column="who"), 2
    )
    with pytest.raises(ValueError, match=r"subject is 'anna' at line \d+, but 'Anna' above"):
        load(table(subject=["Anna"] * 15 + ["anna"] * 15 + ["b"] * 30))


def test_a_measurement_is_modelled_whatever_it_is_called(load):
    lengths = abs(np.random.default_rng(1).normal(size=60))
    for name in ("step", "t", "run", "index", "reaction_time", "sample", "id"):
        assert load(table(**{name: lengths})).columns == (name, "x", "y")


def test_labels_are_not_modelled_and_split_nothing(load):
    assert_sequences(load(table(behaviour=ROWS // 7 % 3, condition=np.repeat(["a", "b"], 30))), 1)
    with pytest.raises(ValueError, match="speaker is named like a key, but"):
        load(table(time=ROWS, speaker=ROWS // 7 % 2))


@pytest.mark.parametrize(
    ("name", "values", "period"),
    [
        ("elapsed", (ROWS / 30).round(3), 1 / 30),
        ("Zeit", (ROWS / 60).round(3), 1 / 60),
        ("unix_time", 1.7e9 + ROWS / 2, 0.5),
        ("timestamp", 1_700_000_000_000 + 20 * ROWS, 0.02),
        ("Time (min)", ROWS / 2, 30),
        ("time [µs]", 250 * ROWS, 250e-6),
        ("when", pd.date_range("2024-01-05", periods=60, freq="5min"), 300),
        ("Datum", pd.date_range("2024-01-05", periods=60).strftime("%d.%m.%Y"), 86400),
        ("date", pd.date_range("2024-01-05", periods=60).strftime("%d/%m/%Y"), 86400),
        ("date", pd.date_range("2024-01-05", periods=60).strftime("%m/%d/%y"), 86400),
        ("date", pd.date_range("2020", periods=60, freq="MS").strftime("%m/%d/%Y"), 2.63e6),
        ("date", pd.bdate_range("2024-01-05", periods=60).strftime("%d %b %Y"), 86400),
        ("date", pd.date_range("2024-01-05", periods=60).strftime("%Y%m%d").astype(int), 86400),
        (
            "Monat",
            pd.date_range("2020", periods=60, freq="MS").strftime("%Y%m").astype(int),
            2.63e6,
        ),
        ("date", 45296 + ROWS, 86400),
        ("period", pd.period_range("2000Q1", periods=60, freq="Q"), 7.89e6),
        ("time", pd.date_range("2024-01-05 10:00", periods=60, freq="2s").strftime("%X"), 2),
    ],
)
def test_a_clock_is_not_modelled_and_counts_seconds(load, name, values, period):
    data = load(table(**{name: values}))
    assert_sequences(data, 1)
    assert_allclose(data.period, period, rtol=0.01)


def test_a_clock_may_be_spread_over_columns(load):
    assert_sequences(load(table(year=2000 + ROWS // 12, month=1 + ROWS % 12)), 1)
    hours = pd.date_range("2024-01-05", periods=60, freq="h")
    for part in ({"hour": hours.hour}, {"time": hours.strftime("%H:%M")}):
        data = load(table(date=hours.strftime("%Y-%m-%d"), **part))
        assert_sequences(data, 1)
        assert data.period == 3600


def test_a_row_of_units_gives_the_clock_its_own(read):
    data = read("time,a\nus,mm\n" + "".join(f"{4 * row},{row % 3}.5\n" for row in range(9)))
    assert_allclose(data.times[0], 4e-6 * np.arange(9))


def test_a_column_that_only_might_be_a_clock_is_asked_about(load):
    frame = table(stempel=ROWS + np.random.default_rng(1).uniform(-0.1, 0.1, 60))
    with pytest.raises(ValueError, match=r"stempel rises steadily.*--clock stempel"):
        load(frame)
    assert_allclose(load(frame, clock="stempel").times[0], frame.stempel)
    assert load(frame, columns=list(frame)).num_features == 3


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "clock",
    [
        {"time": (ROWS / 30).round(3)},
        {"frame": 100 + ROWS},
        {"date": pd.date_range("2020", periods=60, freq="MS")},
    ],
    ids=["rounded", "frames", "months"],
)
def test_rows_absent_from_an_even_clock_are_missing_frames(load, clock, seed):
    kept = np.r_[True, np.random.default_rng(seed).random(58) < 0.6, True]
    (frames,) = load(table(**clock)[kept])
    assert_array_equal(frames, np.where(kept[:, None], VALUES, np.nan))


def test_a_very_long_gap_starts_a_sequence_and_an_uneven_clock_adds_nothing(load):
    assert_sequences(load(table(time=ROWS + 1e9 * (ROWS >= 30))), 2)
    assert_sequences(load(table(time=ROWS + 1e9 * (ROWS >= 30)), clock="none"), 1)
    assert_sequences(load(table(time=np.random.default_rng(0).exponential(size=60).cumsum())), 1)


@pytest.mark.parametrize(
    ("order", "fault"), [(ROWS[::-1], "goes backwards"), (np.r_[:30, 29:59], "repeats")]
)
def test_dates_obey_the_rules_for_clocks(load, order, fault):
    with pytest.raises(ValueError, match=f"date {fault} at line"):
        load(table(date=pd.date_range("2024-01-05", periods=60)[order]))


def test_dates_that_can_be_read_two_ways_are_refused(read):
    with pytest.raises(ValueError, match="may have its day or its month first"):
        read("date,x\n" + "".join(f"0{n}/01/2024,{n % 2}.5\n" for n in range(1, 8)))


def test_another_rate_is_refused(load, tmp_path):
    fast = load(table(time=ROWS / 100))
    with pytest.raises(ValueError, match=r"a frame every 1, but the fit has one every 0\.01"):
        conforming(table(time=ROWS), fast)
    assert_sequences(conforming(table(time=ROWS), fast, clock="none"), 1)
    for rate in (25, 30):
        table(time=ROWS / rate).to_csv(tmp_path / f"{rate}.tsv", sep="\t", index=False)
    with pytest.raises(ValueError, match="30: has a frame every"):
        sonorant.load([tmp_path / "25.tsv", tmp_path / "30.tsv"])


@pytest.mark.parametrize("mark", [-999, 9999, -99.99, -5555, 1e30])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_mark_for_missing_is_refused_with_the_option_to_type(load, mark, as_array):
    marked = np.where(ROWS[:, None] % 20 == [3, 99], mark, VALUES)

    def loaded(**options):
        frame = pd.DataFrame(marked, columns=["x", "y"])
        return sonorant.load(marked, **options) if as_array else load(frame, **options)

    with pytest.raises(ValueError, match="as in 2 more rows") as error:
        loaded()
    data = loaded(missing=re.search(r"--missing (\S+),", str(error.value))[1])
    expected = np.where(marked == mark, np.nan, marked)
    assert_array_equal(data[0], expected)
    assert_array_equal(conforming(marked, data)[0], expected)
    assert_array_equal(loaded(missing="none")[0], marked)


def test_a_lone_wild_value_is_named_with_its_row(read):
    text = table().to_csv(index=False)
    with pytest.warns(SonorantWarning, match="line 62: y is 40"):
        read(text + "0.5,40\n")
    with pytest.raises(ValueError, match="line 62: y is 4000"):
        read(text + "0.5,4000\n")


def test_heavy_tails_and_rare_events_are_not_marks():
    rng = np.random.default_rng(0)
    for _ in range(20):
        sonorant.load(np.c_[rng.standard_t(2, 1000), rng.lognormal(0, 2, 1000)])
        sonorant.load(100.0 * (rng.random(1000) < 0.01))


def test_a_word_can_mark_missing_values(read):
    assert_array_equal(read("x,y\n1,2\nlost,3\n", missing="lost")[0], [[1, 2], [np.nan, 3]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table().to_csv(index=False, header=["500", "1000"]), "line 1 may be a header of numbers"),
        (table().abs().to_csv(index=False) + "{},{}".format(*abs(VALUES).sum(0)), "is the sum"),
        ("a;b\n987;1\n1.012;2\n995;1\n", "line 3, column a: '1.012' may be in thousands"),
        ("x\n1.5\n2.5\n\n0.5\n", "line 4 is blank"),
    ],
    ids=["numeric header", "total", "thousands", "blank line"],
)
def test_what_could_be_read_two_ways_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_blank_lines_in_one_column_are_spacing_or_declared_missing(read):
    assert_array_equal(read("x\n\n1.5\n\n2.5\n\n")[0][:, 0], [1.5, 2.5])
    assert_array_equal(read("x\n1\n2\n\n0\n", missing="")[0][:, 0], [1, 2, np.nan, 0])


def test_a_summary_at_the_foot_is_left_out(read):
    text = table(date=pd.date_range("2024-01-05", periods=60)).to_csv(index=False)
    assert_sequences(read(text + ",,\nTotal,1,2\nMean,0.1,0.2\n"), 1)


def test_several_rows_of_names_are_joined(read):
    levels = pd.MultiIndex.from_product([["net"], ["nose", "tail"], ["x", "y"]], names=list("abc"))
    pose = pd.DataFrame(np.c_[VALUES, -VALUES], columns=levels)
    merged = "nose,,tail,\nx,y,x,y\n" + pose.to_csv(index=False, header=False)
    dated = pose.set_index(pd.date_range("2024", periods=60, name="Date")).to_csv()
    for data in (sonorant.load(pose), read(pose.to_csv()), read(merged), read(dated)):
        assert data.columns == ("nose_x", "nose_y", "tail_x", "tail_y")
        assert_array_equal(data[0], pose)


SAVERS = {
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.npz": lambda frame, path: np.savez(path, **{n: v.tolist() for n, v in frame.items()}),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "t.csv": lambda frame, path: frame.to_csv(path, index=False, encoding="cp1252"),
    "t.tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_kind_of_file_reads_alike_or_is_named_as_damaged(tmp_path, name):
    frame = table(subject=np.repeat(["Zoë", "Ann"], 30), time=ROWS % 30 / 4)
    SAVERS[name](frame.rename(columns={"x": "€ in °C"}), tmp_path / name)
    data = sonorant.load(tmp_path)
    assert (data.names, data.columns, data.period) == (("t/Zoë", "t/Ann"), ("€ in °C", "y"), 0.25)
    assert_sequences(data, 2)
    if not name.endswith("sv"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:200])
        with pytest.raises(ValueError, match=f"{name}: (cannot be|is not)"):
            sonorant.load(tmp_path)


def test_sheets_and_numbered_arrays_are_sequences(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["Two trials"]}).to_excel(book, sheet_name="notes", index=False)
        table()[:30].to_excel(book, sheet_name="one", index=False, startrow=2, startcol=1)
        table()[30:].to_excel(book, sheet_name="two", index=False)
    np.savez(tmp_path / "a.npz", *np.split(VALUES, 2))
    np.save(tmp_path / "b.npy", VALUES.reshape(2, 30, 2))
    for name in ("t.xlsx", "a.npz", "b.npy"):
        assert_sequences(sonorant.load(tmp_path / name), 2)


def test_a_large_compressed_table_reads_like_a_small_one(tmp_path):
    rows = np.arange(30_000)
    values = np.random.default_rng(0).normal(size=len(rows)).round(5)
    frame = pd.DataFrame({"subject": rows // 10_000, "time": rows % 10_000 / 50, "x": values})
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(frame.drop(5).to_csv().encode()))
    data = sonorant.load(tmp_path / "t.csv.gz")
    assert data.names == ("t/0", "t/1", "t/2")
    assert_array_equal(np.ravel(data.sequences), np.where(rows == 5, np.nan, values))


@pytest.mark.parametrize("frames", [VALUES.tolist(), list(VALUES)], ids=["lists", "arrays"])
def test_a_list_of_frames_is_not_taken_for_sequences(frames):
    with pytest.raises(ValueError, match="may be 60 frames or 60 sequences"):
        sonorant.load(frames)
    assert len(sonorant.load(list(VALUES.T))) == 2


def test_new_arrays_give_the_columns_that_the_fit_took():
    swapped = sonorant.load(VALUES, columns=[1, 0])
    for new in (VALUES, sonorant.load(VALUES), swapped, swapped[0]):
        assert_array_equal(conforming(new, swapped)[0], VALUES[:, ::-1])
    second = sonorant.load(VALUES, columns=[1])
    for new in (VALUES, VALUES[:, 1].copy()):
        assert_array_equal(conforming(new, second)[0], VALUES[:, 1:])


def test_a_transposed_array_is_refused():
    with pytest.raises(ValueError, match="13 frames of 10000 features, so it looks transposed"):
        sonorant.load(np.zeros((13, 10_000)))


@pytest.mark.parametrize(
    ("name", "sequences", "columns"),
    [
        ("elk", 4, ("step", "angle", "dist_water")),
        ("nile", 1, ("volume",)),
        ("co2", 1, ("co2",)),
        ("spikes", 50, ("spikes",)),
        ("worm", 1, ("pc1", "pc2", "pc3")),
        ("speed", 1, ("rt", "Pacc")),
    ],
)
def test_the_textbook_series_need_no_options(corpora, name, sequences, columns):
    data = sonorant.load(corpora / "series" / f"{name}.csv")
    assert (len(data), data.columns) == (sequences, columns)
