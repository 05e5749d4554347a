"""The acoustic tube as users meet it, on voices from a generator outside the model."""

import csv
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from praatio import data_points
from scipy.signal import butter, sosfilt
from typer.testing import CliRunner

import sonorant
from sonorant.cli import app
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
    assert 0.84 < ((low <= truth) & (truth <= high))[np.isfinite(f0 * truth)].mean() < 0.96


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
    run("analyze in --out out --pitch-tier --plot")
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
