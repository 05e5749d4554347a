"""Label files in every format, and PLP features."""

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from praatio import textgrid
from scipy.linalg import solve_toeplitz

from sonorant.data import AudioFeatures
from sonorant.data.formats.manifests import read_manifest
from sonorant.data.labels import read_labels, read_tiers

EXPECTED = [(0.0, 0.25, "sil"), (0.25, 0.5, "é")]
SHORT = (
    'File type = "ooTextFile"\nObject class = "TextGrid"\n\n-1e-01\n0.5\n<exists>\n3\n'
    '"TextTier"\n"tones"\n0\n0.5\n1\n0.1\n"H"\n'
    '"IntervalTier"\n"words"\n-1e-01\n0.5\n1 ! a comment, 7\n-1e-01\n0.5\n"say ""1""\n2"\n'
    '"IntervalTier"\n"Phones"\n0\n0.5\n2\n0\n0.25\n"sil"\n0.25\n0.5\n"é"\n'
)
HTK = "0 2500000 sil -12.5\n2500000 5000000 \\303\\251 -3.0 word\n"
FILES = {
    "a.TextGrid": SHORT,
    "festival.lab": "separator ;\nnfields 1\n#\n 0.25 125 sil ; x 1 ;\n 0.5 -1 é\n",
    "htk.lab": HTK,
    "a.mlf": f'#!MLF!#\n"*/a.lab"\n{HTK}.\n',
    "A.PHN": "0 4000 sil\n4000 8000 é\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_intervals(tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    assert read_labels(tmp_path / name) == EXPECTED


def test_a_textgrid_keeps_signs_quotes_and_line_breaks(tmp_path):
    (tmp_path / "a").write_text(SHORT, "utf-8")
    assert read_labels(tmp_path / "a", "words") == [(-0.1, 0.5, 'say "1"\n2')]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SHORT[:-8], "cut short"),
        (SHORT + '0.5\n0.6\n"x"\n', "more intervals"),
        (SHORT.replace("Phones", "other"), "several tiers"),
        (SHORT.replace('"TextGrid"', '"PitchTier"'), "Praat PitchTier"),
        ("EST_File Track\n", "pitch marks"),
        ("#\n0.5 125 a\n0.4 125 b\n", "out of order"),
        ("#\n0,5 125 a\n", "line 2"),
        ("0.0 soon a\n", "line 1"),
        ("0 4000 a\n4000 8000 b\n", "too small for HTK"),
        (f'#!MLF!#\n"*/a.lab"\n{HTK}', "cut short"),
        ("", "no labels"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, text, cause):
    (tmp_path / "bad.lab").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=f"bad.lab: .*{cause}"):
        read_labels(tmp_path / "bad.lab")


def test_a_manifest_finds_its_labels_at_the_audios_rate_and_by_its_name(tmp_path):
    for name in ("a.wav", "ba.wav"):
        soundfile.write(tmp_path / name, np.zeros(4000), 8000)
    (tmp_path / "a.phn").write_text("0 2000 sil\n2000 4000 é\n", "utf-8")
    (tmp_path / "long.phn").write_text("0 16000 sil\n")
    (tmp_path / "all.mlf").write_text(f'#!MLF!#\n"*/a.lab"\n0 5000000 x\n.\n"*/ba.lab"\n{HTK}.\n')
    (tmp_path / "m.csv").write_text("path,labels\na.wav,a.phn\nba.wav,all.mlf\n")
    assert read_manifest(tmp_path / "m.csv").read_labels() == [EXPECTED, EXPECTED]
    (tmp_path / "m.csv").write_text("path,labels\na.wav,long.phn\n")
    with pytest.raises(ValueError, match=r"long.phn: runs to 2.00 s"):
        read_manifest(tmp_path / "m.csv").analyzed().read_labels()


def test_other_programs_files_are_read_as_praatio_reads_them_or_refused(corpora):
    folder = corpora / "formats"
    grids = sorted(folder.glob("*/*.TextGrid"))
    assert len(grids) == 12
    for path in grids:
        tiers = textgrid.openTextgrid(str(path), True, "silence").tiers
        own = {t.name: list(map(tuple, t.entries)) for t in tiers if t.tierType == "IntervalTier"}
        assert read_tiers(path) == own
    assert read_labels(folder / "speech_tools/kdt_001.il")[4] == (1.266334, 1.414644, "afb")
    assert read_labels(folder / "speech_tools/key.lab")[1] == (0.173428, 0.245849, "x")
    assert read_labels(folder / "festvox_ru/ru_0003.lab")[1] == (0.422, 0.522, "s")
    for path in [*folder.glob("*/*.PitchTier"), *folder.glob("*/*.pm")]:
        with pytest.raises(ValueError, match=f"{path.name}: is an? "):
            read_labels(path)


def test_plp_is_the_cepstrum_of_an_all_pole_fit_to_loudness():
    signal = np.convolve(np.random.default_rng(0).normal(size=800), np.sinc(np.arange(-9, 9) / 1.5))
    bands = AudioFeatures("log-mel")(signal, 16000).astype(float)
    found = AudioFeatures("plp")(signal, 16000)
    mels = np.linspace(np.log1p(20 / 700), np.log1p(8000 / 700), 28)[1:-1]
    square = (700 * np.expm1(mels)) ** 2
    weights = square**2 * (square + 1200**2) / ((square + 400**2) ** 2 * (square + 3100**2))
    for logs, own in zip(bands, found, strict=True):
        lags = np.fft.irfft(np.pad((np.exp(logs) * weights) ** (1 / 3), 1, "edge"))[:13]
        poles = np.fft.rfft(np.r_[1, -solve_toeplitz(lags[:-1], lags[1:])], 4096)
        cepstra = 2 * np.fft.irfft(-np.log(abs(poles)))[1:13]
        assert_allclose(
            own[1:13], cepstra * (1 + 11 * np.sin(np.arange(1, 13) * np.pi / 22)), atol=1e-4
        )
    assert found.shape[1] == 39
    assert np.corrcoef(AudioFeatures("plp").log_mel(found)[0], bands[0])[0, 1] > 0.95
    assert np.isfinite(AudioFeatures("plp")(np.zeros(800), 16000)).all()


@pytest.mark.parametrize(
    "text",
    [
        "0.0 2500000.0 sil -12.5\n2.5e6 5.0e6 é\n",
        "0 2500000 'sil'\n2500000 5000000 \"é\" -3\n",
        "0.000000\t0.250000\tsil\n\\\t100.0\t4000.0\n0.250000\t0.500000\té\n",
        "0 0.25 sil\n0.25 0.5 é\n",
    ],
    ids=["reals", "quotes", "Audacity", "seconds"],
)
def test_times_may_be_reals_or_seconds_and_labels_quoted(tmp_path, text):
    (tmp_path / "a.lab").write_text(text, "utf-8")
    assert read_labels(tmp_path / "a.lab") == EXPECTED


def test_a_master_file_may_have_wildcards(tmp_path):
    (tmp_path / "a.mlf").write_text(
        f'#!MLF!#\n"*/two.*.lab"\n0 5000000 x\n.\n"*/one.*.lab"\n{HTK}.\n'
    )
    assert read_labels(tmp_path / "a.mlf", "data/one.17.wav") == EXPECTED
