"""The acoustic tube as users meet it, on voices from a generator outside the model."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from praatio import data_points
from scipy.signal import butter, lfilter, sosfilt
from typer.testing import CliRunner

import sonorant
from sonorant.cli import app
from sonorant.data.formats.writers import write_textgrid
from sonorant.models.tube.model import AcousticTube
from sonorant.speech import synthetic_voices as voices
from sonorant.speech.analysis import analyze
from sonorant.speech.enhancement import enhance
from sonorant.speech.resynthesis import resynthesize
from sonorant.speech.synthetic_voices import RATE

TRACT = voices.random_tract(np.random.default_rng(0))


def held(pitch, seconds=0.4, **options):
    rng = np.random.default_rng(1)
    f0 = pitch * np.linspace(1.02, 0.98, int(seconds * RATE))
    samples = voices.vowel(rng, f0, TRACT, **options)
    return 0.1 * samples / samples.std() + 3e-4 * rng.normal(size=len(f0))


def formants(analysis):
    return [np.nanmedian(analysis[name]) for name in ("f1", "f2", "f3")]


@pytest.fixture(scope="module")
def voice():
    rng = np.random.default_rng(2)
    samples, f0 = voices.utterance(rng, 140)
    return samples + 1e-3 * rng.normal(size=len(samples)), f0[::160]


def frame_error(analysis, truth):
    return np.mean((analysis.voiced != np.isfinite(truth)) | (abs(analysis.f0 / truth - 1) > 0.1))


def test_pitch_intervals_cover_and_voicing_agrees_with_f0():
    rng = np.random.default_rng(3)
    clean, truth = zip(*(voices.utterance(rng, p) for p in np.geomspace(80, 350, 12)), strict=True)
    audio = [samples + 0.2 * samples.std() * rng.normal(size=len(samples)) for samples in clean]
    fit = sonorant.fit(AcousticTube(), audio, rate=RATE, pitch_only=True)
    probability, f0, low, high = np.concatenate([one.pitch[:4] for one in fit], 1)
    truth = np.concatenate(truth)[::160]
    assert np.mean([np.isfinite(f0) != np.isfinite(truth)]) < 0.04
    np.testing.assert_array_equal(np.isfinite(f0), probability >= 0.5)
    # The intervals allow for real voices, which are less regular; the next test holds them to 90%.
    assert ((low <= truth) & (truth <= high))[np.isfinite(f0 * truth)].mean() > 0.9
    assert np.nanmedian(high / low) < 1.05


@pytest.mark.extended
def test_pitch_intervals_cover_a_laryngograph(corpora):
    paths, covered = sorted((corpora / "fda").glob("*.wav")), []
    for path, analysis in zip(paths, analyze(paths, pitch_only=True), strict=True):
        truth = np.loadtxt(path.with_suffix(".f0ref"))
        rows = np.rint(1.5 * np.arange(len(truth))).astype(int).clip(0, len(analysis.f0) - 1)
        inside = (analysis["f0_low"][rows] <= truth) & (truth <= analysis["f0_high"][rows])
        covered.extend(inside[(truth > 0) & analysis.voiced[rows]])
    assert 0.85 < np.mean(covered) < 0.95


MAINS = 2 * np.pi * 50 * np.arange(2 * RATE) / RATE
TELEPHONE = butter(6, [300, 3400], "band", fs=RATE, output="sos")
CHANGES = {
    "quiet": lambda x: (1e-12 * x, RATE),
    "loud": lambda x: (1e12 * x, RATE),
    "integers": lambda x: ((x * 2**15).astype(np.int16), RATE),
    "offset": lambda x: (x + 0.4, RATE),
    "clipped": lambda x: (x.clip(-0.1, 0.1), RATE),
    "hum": lambda x: (x + sum(0.02 * np.sin(k * MAINS) for k in (1, 2, 4)), RATE),
    "telephone": lambda x: (sosfilt(TELEPHONE, x), RATE),
    "opposed stereo": lambda x: (np.c_[x, -x], RATE),
    "8 kHz": lambda x: (soxr.resample(x, RATE, 8000), 8000),
    "96 kHz": lambda x: (soxr.resample(x, RATE, 96000), 96000),
}  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
def test_awkward_recordings_keep_their_pitch_and_formants(voice, change):
    plain, changed = analyze([(voice[0], RATE), CHANGES[change](voice[0])])
    assert frame_error(changed, voice[1]) < 0.05
    assert np.nanmedian(abs(changed["f2"] / plain["f2"] - 1)) < 0.02


def test_silence_noise_and_scraps_are_unvoiced_and_finite():
    noise = np.random.default_rng(4).normal(size=RATE)
    hum = np.sin(np.arange(RATE) * 2 * np.pi * 60 / RATE) + 0.01 * noise
    for analysis in analyze(
        [np.zeros(RATE), np.ones(RATE), noise, hum, noise[:1], noise[:90]], RATE
    ):
        assert not analysis.voiced.any()
        assert (analysis["voiced_probability"] < 0.5).all() and np.isnan(analysis["f1"]).all()
        for samples, _ in (enhance(analysis), resynthesize(analysis)):
            assert len(samples) == analysis.recording.length and np.isfinite(samples).all()


def test_a_hiss_has_only_an_unvoiced_amplitude():
    rng = np.random.default_rng(6)
    samples = rng.normal(size=RATE) * np.repeat([1e-3, 0.1], RATE // 2)
    (hiss,) = analyze(soxr.resample(samples, 8000, RATE), RATE)
    assert not hiss["voiced_amplitude"].any()
    medians = np.median(hiss["unvoiced_amplitude"].reshape(2, -1), 1)
    np.testing.assert_allclose(medians, [0, 0.1], atol=0.01)


def test_neither_neighbours_nor_block_edges_change_the_result(voice):
    (alone,), (_, repeated) = (
        analyze(voice[0], RATE),
        analyze([held(200), np.tile(voice[0], 7)], RATE),
    )
    copies = {name: repeated[name].reshape(7, -1)[1:-1] for name in ("f0", "f2")}
    np.testing.assert_allclose(copies["f0"], copies["f0"][[0] * 5], rtol=1e-4)
    assert np.nanquantile(abs(copies["f2"] / copies["f2"][0] - 1), 0.99) < 0.005
    assert np.nanmedian(abs(copies["f2"][0] / alone["f2"] - 1)) < 0.002


def test_source_and_tract_are_recovered_and_negation_only_flips_polarity():
    tense, lax = (held(110, open_quotient=quotient) for quotient in (0.45, 0.75))
    tense, lax, negated, breathy = analyze([tense, lax, -lax, held(110, breath=0.5)], RATE)
    np.testing.assert_allclose(formants(tense), TRACT[0, :3], rtol=0.02)
    quotients = [np.nanmedian(one["open_quotient"]) for one in (tense, lax)]
    np.testing.assert_allclose(quotients, [0.45, 0.75], atol=0.08)
    assert (lax.shape.polarity, negated.shape.polarity) == (1, -1)
    np.testing.assert_allclose(negated["f1"], lax["f1"], rtol=2e-3)
    assert np.nanmedian(breathy["breathiness"]) > 10 * np.nanmedian(lax["breathiness"])
    assert np.nanmedian(lax["voiced_amplitude"]) == pytest.approx(0.1, rel=0.1)
    frequencies, gain, sd = tense.envelope()
    truth = 20 * np.log10(abs(voices.tract_response(TRACT, frequencies)))
    assert np.std((gain[20] - truth)[2:34]) < 1.5 and (sd[20] > 0).all()


def test_a_high_voice_gets_no_glottal_shape_and_wider_formants():
    low, high = analyze([held(110), held(400)], RATE)
    assert high.voiced.mean() > 0.9 and np.isnan(high["open_quotient"]).all()
    widths = [np.nanmedian(one["f1_high"] - one["f1_low"]) for one in (low, high)]
    assert widths[1] > 2 * widths[0]


def test_the_pitch_range_is_an_option():
    (soprano,) = analyze(held(800), RATE, pitch_only=True, model=AcousticTube(200, 1100))
    assert np.nanmedian(soprano.f0) == pytest.approx(800, rel=0.005)


def tone(pitch, levels):
    cycles = pitch * np.arange(RATE // 2) / RATE
    waves = sum(level * np.sin(2 * np.pi * n * cycles) for n, level in enumerate(levels, 1))
    return np.pad(0.1 * waves, 1600) + 1e-4 * np.random.default_rng(0).normal(size=11200)


def test_tones_weak_odd_harmonics_and_sopranos_are_in_the_right_octave():
    cases = [(pitch, tone(pitch, [1])) for pitch in (147, 440, 990)]
    cases += [(pitch, tone(pitch, [0.05, 1, 0.05, 0.7, 0.03, 0.5])) for pitch in (113, 207)]
    cases += [(pitch, np.pad(held(pitch, 0.5), 1600)) for pitch in (520, 700, 1047)]
    pitches, audio = zip(*cases, strict=True)
    for pitch, analysis in zip(pitches, analyze(list(audio), RATE, pitch_only=True), strict=True):
        np.testing.assert_allclose(analysis.f0[15:55], pitch, rtol=0.025)


def test_a_voice_outside_the_range_is_named():
    with pytest.warns(sonorant.SonorantWarning, match="near 7.. Hz, outside the pitch range"):
        analyze(held(710), RATE, pitch_only=True, model=AcousticTube(55, 500))


def test_creak_and_whisper_have_formants_and_only_creak_is_called_so():
    rng = np.random.default_rng(7)
    pulses = np.zeros(RATE)
    pulses[np.cumsum(rng.integers(250, 900, 16))] = rng.uniform(0.5, 1, 16)
    creak, whisper = (
        sosfilt(voices.sections(TRACT), lfilter([1], [1, -0.9], source))[::2]
        for source in (pulses, rng.normal(size=RATE))
    )
    audio = [np.pad(0.1 * own / own.std(), 1600) for own in (creak[:4000], whisper, held(120))]
    creak, whisper, modal = analyze([own + 1e-4 * rng.normal(size=len(own)) for own in audio], RATE)
    for analysis in (creak, whisper):
        assert np.isfinite(analysis["f2"][14:32]).mean() > 0.9
        np.testing.assert_allclose(formants(analysis), TRACT[0, :3], rtol=0.05)
    assert (
        np.median(creak["creak"][14:32]) > 0.5 > max(whisper["creak"].max(), modal["creak"].max())
    )
    assert whisper.voiced.mean() < 0.2 and np.nanmedian(whisper["breathiness"]) > 0.9


def test_a_low_cut_leaves_the_open_quotient():
    vowel = held(110, open_quotient=0.5)
    filters = [butter(order, 80, "high", fs=RATE, output="sos") for order in (1, 2, 4)]
    plain, *cut = analyze([vowel, *(sosfilt(own, vowel) for own in filters)], RATE)
    for analysis in cut:
        moved = np.nanmedian(analysis["open_quotient"]) - np.nanmedian(plain["open_quotient"])
        assert abs(moved) < 0.035


@pytest.mark.parametrize("sign", [1, -1])
def test_closures_fall_where_the_glottis_closes(sign):
    turns = np.cumsum(130 * np.linspace(1.02, 0.98, 6400)) / RATE
    truth = 0.1 + np.interp(np.arange(1, int(turns[-1])), turns, np.arange(6400) / RATE)
    found = analyze(sign * np.pad(held(130), 1600), RATE, pitch_only=True)[0].closures()
    assert abs(len(found) - len(truth)) <= 3
    assert np.mean(abs(found[:, None] - truth).min(0) < 0.0005) > 0.95


def test_a_speaker_is_learnt_across_recordings(tmp_path):
    rng = np.random.default_rng(8)
    f0, scales = np.linspace(165, 155, 3200), np.repeat([0.95, 1.2], 5)
    audio = [voices.vowel(rng, f0, voices.random_tract(rng, scale)) for scale in scales]
    fit = sonorant.fit(AcousticTube(), audio, rate=RATE, speakers=[*"aaaaabbbbb"])
    lengths = [fit.speakers[name].tract_length for name in "ab"]
    np.testing.assert_allclose(lengths, 17.5 / np.array([0.95, 1.2]), rtol=0.06)
    assert fit[0].speaker.pitch_range[1] == pytest.approx(160, rel=0.01)
    fit.save(tmp_path)
    opened = sonorant.load_fit(tmp_path)
    assert opened.speakers == fit.speakers and opened[7].to_pandas().equals(fit[7].to_pandas())


def test_resynthesis_follows_a_contour_and_scales():
    (analysis,) = analyze(held(120), RATE)
    contour = {"time": [0.1, 0.3], "f0": [110, 170], "f2": [1500, 1500]}
    edited, slowed, scaled, copied = (
        resynthesize(analysis, **edits)[0]
        for edits in (
            {"contour": contour},
            {"duration_scale": 1.5, "formant_scale": 1.12},
            {"formant_scale": [0.85, 1, 1]},
            {"contour": analysis.to_pandas()},
        )
    )
    assert len(slowed) == 9600
    np.testing.assert_allclose(copied, resynthesize(analysis)[0], atol=0.01)
    edited, slowed, scaled = analyze([edited, slowed, scaled], RATE)
    np.testing.assert_allclose(edited.f0[[5, 20, 35]], [110, 140, 170], rtol=0.01)
    np.testing.assert_allclose(edited["f2"][[4, 20]], [TRACT[0, 1], 1500], rtol=0.04)
    assert np.nanmedian(slowed.f0) == pytest.approx(120, rel=0.01)
    np.testing.assert_allclose(formants(slowed), 1.12 * TRACT[0, :3], rtol=0.03)
    np.testing.assert_allclose(formants(scaled), [0.85, 1, 1] * TRACT[0, :3], rtol=0.03)


def test_enhancement_brings_noisy_speech_nearer_the_clean(voice):
    noise = voice[0].std() * np.random.default_rng(5).normal(size=len(voice[0]))
    samples, rate = enhance(np.c_[voice[0] + noise, voice[0] + noise], RATE)
    assert rate == RATE and np.std(samples[:, 1] - voice[0]) < 0.4 * noise.std()
    vowel = held(130)
    assert np.std(enhance(vowel, RATE)[0] - vowel) < 0.1 * vowel.std()


def test_resynthesis_moves_the_pitch_and_keeps_formants_and_level():
    samples, _ = resynthesize(held(120), RATE, pitch_scale=1.4)
    (again,) = analyze(samples, RATE)
    assert np.nanmedian(again.f0) == pytest.approx(168, rel=0.01)
    np.testing.assert_allclose(formants(again), TRACT[0, :3], rtol=0.04)
    assert samples.std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.extended
def test_a_draw_from_the_prior_is_heard_as_drawn():
    samples, rate, sites = AcousticTube().sample(3.0, seed=1)
    (heard,) = analyze(samples, rate)
    assert frame_error(heard, np.where(sites["voiced"], sites["f0"], np.nan)) < 0.1
    assert np.nanmedian(abs(heard["f2"] / sites["formants"][:, 1] - 1)) < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sonorant.fit(AcousticTube(), (held(99), RATE), "gibbs"),
            "use staged, nuts, guide",
        ),
        (lambda: sonorant.fit(AcousticTube(), (held(99), RATE), draws=3), "no setting 'draws'"),
        (lambda: sonorant.fit(AcousticTube(), (np.zeros(900), RATE), "nuts"), "no 50 ms of voice"),
        (lambda: AcousticTube(300, 100), "pitch range"),
        (lambda: analyze(np.zeros(900)), "sampling rate"),
        (lambda: analyze(np.zeros((2, 900)), RATE), "samples by channels"),
        (lambda: analyze(np.full(900, np.nan), RATE), "NaN"),
        (lambda: analyze(np.zeros(0), RATE), "no audio samples"),
        (lambda: resynthesize(np.zeros(900), RATE, pitch_scale=9), "pitch scale"),
        (lambda: resynthesize(np.zeros(900), RATE, formant_scale=[1, 0]), "formant scale"),
        (lambda: resynthesize(np.zeros(900), RATE, contour={"time": [9], "f0": [99]}), "lasts"),
        (lambda: resynthesize(np.zeros(900), RATE, contour={"time": [0], "f0": [9]}), "from 20"),
        (lambda: analyze(np.zeros(900), RATE, speakers=["a", "b"]), "each of 1 recordings"),
        (lambda: sonorant.fit(AcousticTube(), (held(99), RATE), "nuts", span=(2, 1)), "later end"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, pitch in (("a", 120), ("b", 210)):
        Path("in", folder).mkdir(parents=True)
        soundfile.write(f"in/{folder}/x.wav", np.pad(held(pitch), 1600), RATE)
    write_textgrid(Path("in/a/x.TextGrid"), {"phones": [(0.1, 0.5, "$a")]})
    run("analyze in/a --out part --plot --start 0.2 --end 0.4 --tier phones")
    assert Path("part/x.png").read_bytes().startswith(b"\x89PNG")
    Path("in/a/x.TextGrid").unlink()
    run("analyze in --out out --pitch-tier --closures --plot")
    pulses = np.ravel(data_points.open1DPointObject("out/a/x.PointProcess").pointList)
    assert np.median(np.diff(pulses)) == pytest.approx(1 / 120, rel=0.01)
    run("resynthesize in/b/x.wav low.wav --contour out/a/x.PitchTier --duration-scale 2")
    assert analyze("low.wav", pitch_only=True)[0].f0[60] == pytest.approx(120, rel=0.005)
    rows = list(csv.DictReader(Path("out/b/x.csv").read_text().splitlines()))
    assert ",".join(list(rows[0])[:8]) == "time,f0,voiced_probability,f0_low,f0_high,f1,f2,f3"
    assert (len(rows), rows[0]["f0"], rows[30]["time"]) == (60, "", "0.30")
    assert float(rows[30]["f0"]) == pytest.approx(210, rel=0.005)
    points = dict(data_points.open2DPointObject("out/a/x.PitchTier").pointList)
    assert points[0.3] == pytest.approx(120, rel=0.005)
    assert Path("out/a/x.png").read_bytes().startswith(b"\x89PNG")
    soundfile.write("silent.wav", np.zeros(800), RATE)
    run("analyze silent.wav --out out --pitch-only --pitch-tier --plot")
    assert Path("out/silent.csv").read_text().splitlines()[1] == "0.00,,0,,"
    with pytest.raises(FileExistsError, match="overwrite"):
        run("analyze in --out out")
    for command, name in (("enhance", "clean.flac"), ("resynthesize", "again.wav")):
        run(f"{command} in/a/x.wav {name}")
        assert soundfile.info(name).frames == 9600
        with pytest.raises(ValueError, match="is an input"):
            run(f"{command} in/a/x.wav in/a/x.wav --overwrite")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two speakers' folders of vowels with known formants, and an aligner's folder for them."""
    root, rng, truth = tmp_path_factory.mktemp("study"), np.random.default_rng(9), []
    qualities = {"IY1": (290, 2250, 2950), "AA1": (740, 1150, 2480), "UW1": (320, 900, 2260)}
    for speaker, pitch, scale in (("ann", 205, 1.17), ("bob", 115, 1.0)):
        parts, phones = [], []
        for index, phone in enumerate([*qualities] * 7):
            tract = voices.random_tract(rng, scale)
            tract[0, :3] = scale * np.array(qualities[phone]) * np.exp(rng.normal(0, 0.03, 3))
            # One token is truly fronted, and must not be drawn back to the speaker's mean.
            tract[0, 1] *= 1.8 if index == 5 else 1
            vowel = voices.vowel(rng, pitch * np.linspace(1.03, 0.97, 2400), tract)
            parts.append(np.pad(0.1 * vowel / vowel.std(), (800, 0)))
            phones += [
                (0.2 * index, 0.2 * index + 0.05, "Y"),
                (0.2 * index + 0.05, 0.2 * (index + 1), phone),
            ]
            truth.append(tract[0, :3])
        (root / "audio" / speaker).mkdir(parents=True)
        samples = np.concatenate(parts) + 3e-4 * rng.normal(size=67200)
        soundfile.write(root / "audio" / speaker / "list.wav", samples, RATE)
        tiers = {"words": [(0, 4.2, "=word")], "phones": phones}
        write_textgrid(root / "grids" / speaker / "list.TextGrid", tiers)
    (root / "grids/scores.csv").write_text("path,score,doubtful,file\nx,1,true,ann/list\n")
    (root / "grids/boundaries.csv").write_text(
        "file,speaker,word,phone,start,end,start_low,start_high,end_low,end_high\n"
        "bob/list,bob,w,IY1,0.05,0.2,0.02,0.056,0.192,0.24\n"
        "bob/list,bob,w,AA1,0.27,0.4,0.26,0.28,0.39,0.41\n"
    )
    return root, np.array(truth)


def test_measure_gives_a_row_for_each_vowel(study, monkeypatch):
    root, truth = study
    monkeypatch.chdir(root)
    run("measure audio --textgrids grids --out vowels.csv --at 20,80 --plot vowels.png")
    table = pd.read_csv("vowels.csv").fillna({"doubts": ""})
    assert ",".join(table.columns[:9]) == "file,speaker,word,phone,start,end,f0,f0_low,f0_high"
    assert table.iloc[21, :6].tolist() == ["bob/list", "bob", "'=word", "IY1", 0.05, 0.2]
    for suffix in ("", "_20", "_mean"):
        value, low, high = (
            table[[f"f{n}{suffix}{end}" for n in "123"]].to_numpy() for end in ("", "_low", "_high")
        )
        assert abs(value / truth - 1)[:, 1:].max() < 0.07
        assert np.mean((low <= truth) & (truth <= high)) > 0.8
    # Frames' errors are correlated, so ten of them are worth far less than ten measurements.
    narrowing = (table.f2_mean_high - table.f2_mean_low) / (table.f2_high - table.f2_low)
    assert 0.7 < narrowing.median() < 1 and (table.f0_20 > table.f0_80).all()
    np.testing.assert_allclose(table.groupby("speaker").f2_lobanov.std(), 1, rtol=1e-4)
    means = table.groupby(["phone", "speaker"]).f2_nearey.mean().unstack()
    np.testing.assert_allclose(means["ann"], means["bob"], rtol=0.06)
    assert table.index[table.doubts.str.contains("outlier")].tolist() == [5, 26]
    assert table.doubtful[:21].all() and table.doubtful[21:].mean() < 0.25
    np.testing.assert_allclose(
        table.loc[21, ["duration_low", "duration_high"]].tolist(), [0.14, 0.2]
    )
    assert table.duration_low.count() == 1
    assert Path("vowels.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="is an input"):
        run("measure audio --textgrids grids --out grids/scores.csv --overwrite")


@pytest.mark.extended
def test_a_real_back_vowel_keeps_its_f2(corpora):
    samples, rate = soundfile.read(corpora / "allsstar/ALL_053_M_ENG_ENG_HT1.flac", stop=48 * RATE)
    seconds = [samples[round((time - 1) * rate) :][: 2 * rate] for time in (7.65, 33.54, 46.95)]
    for analysis in analyze(seconds, rate, speakers=["053"] * 3):
        assert 700 < analysis["f2"][100] < 1450
