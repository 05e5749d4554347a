"""The feature files of speech toolkits, and delimited large enough for the fast reader."""

import struct

import kaldiio
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sonorant
from sonorant.data.formats.audio import AUDIO_SUFFIXES
from sonorant.data.formats.tables import delimited

FRAMES = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")


@pytest.mark.parametrize(
    "options",
    [{}, {"text": True}, *({"compression_method": method} for method in (2, 3, 5))],
    ids=str,
)
def test_kaldi_features_read_as_kaldiio_reads_them(options, tmp_path):
    ark, scp = str(tmp_path / "a.ark"), str(tmp_path / "feats.scp")
    kaldiio.save_ark(ark, {"één": FRAMES, "two": FRAMES[:9].astype(float)}, scp=scp, **options)
    expected = [values for _, values in kaldiio.load_ark(ark)]
    for source, stem in ((ark, "a"), (scp, "feats"), (tmp_path, "a")):
        data = sonorant.load(source)
        assert data.names == (f"{stem}/één", f"{stem}/two")
        assert_allclose(np.vstack(data.sequences), np.vstack(expected), atol=1e-5)


def test_kaldi_files_that_hold_no_features_are_refused(tmp_path):
    kaldiio.save_ark(str(tmp_path / "good.ark"), {"a": FRAMES})
    kaldiio.save_ark(str(tmp_path / "pickled.ark"), {"a": FRAMES}, write_function="pickle")
    (tmp_path / "short.ark").write_bytes((tmp_path / "good.ark").read_bytes()[:-5])
    (tmp_path / "piped.scp").write_text(f"a touch {tmp_path / 'ran'} |\n")
    causes = {"pickled.ark": "not a matrix", "short.ark": "cut short", "piped.scp": "never run"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            sonorant.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("order", "><")
def test_htk_files_plain_and_compressed(order, tmp_path):
    plain = struct.pack(f"{order}iihH", 20, 50_000, 12, 6) + FRAMES.astype(f"{order}f4").tobytes()
    low, high = FRAMES.min(0), FRAMES.max(0)
    scale, offset = 2 * 32767 / (high - low), (high + low) * 32767 / (high - low)
    packed = struct.pack(f"{order}iihH6f", 24, 50_000, 6, 0o12006, *scale, *offset)
    packed += (FRAMES * scale - offset).round().astype(f"{order}i2").tobytes() + b"\0\0"
    for content in (plain, packed):
        (tmp_path / "a.mfc").write_bytes(content)
        data = sonorant.load(tmp_path, columns=[2, 0])
        assert_allclose(data[0], FRAMES[:, [2, 0]], atol=1e-4)
        assert data.times[0][2] == 0.01
    (tmp_path / "a.mfc").write_bytes(plain[:-4])
    with pytest.raises(ValueError, match=r"a\.mfc: is not an HTK file, or is cut short"):
        sonorant.load(tmp_path)


def test_every_sample_file_is_read_or_refused_by_name(corpora):
    shapes = {}
    for path in filter(lambda path: path.is_file(), (corpora / "formats").rglob("*")):
        try:
            shapes[path.name] = sonorant.load(path)[0].shape
        except ValueError as error:
            assert path.name in str(error)
            assert path.suffix not in AUDIO_SUFFIXES
    features = {name: shape for name, shape in shapes.items() if shape[1] != 39}
    assert features.keys() == {"ch_track.htk", "ru_0003.mcep"}
    assert features["ch_track.htk"] == (200, 13)


@pytest.mark.parametrize("style", ["plain", "european", "comment", "short", "word"])
def test_a_large_table_reads_as_a_small_one(style, tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=(300, 2))
    lines = [
        f"{n // 100:03},{n % 100 / 10},{x!r},{y:.3f},ok" for n, (x, y) in enumerate(values.tolist())
    ]
    lines[250] = "002,5.0,NA,,ok"
    lines[270] = {"comment": "# a remark", "short": "002,7.0,1", "word": "002,7.0,1,one,ok"}.get(
        style, lines[270]
    )
    text = "\r\n".join(["A title", "trial,time,x,y,note", *lines, ""])
    path = tmp_path / "table.csv"
    path.write_bytes((text.translate({44: 59, 46: 44}) if style == "european" else text).encode())

    def read():
        try:
            data = sonorant.load(path, sequence_column="Trial")
        except ValueError as error:
            return str(error), []
        return (data.names, data.columns), [*data, *data.times]

    careful = read()
    monkeypatch.setattr(delimited, "_HEAD_CHARACTERS", 1000)
    fast = read()
    assert fast[0] == careful[0]
    assert ("line 273" in careful[0]) == (style in ("short", "word"))
    for first, second in zip(fast[1], careful[1], strict=True):
        assert_allclose(first, second, 1e-12)
    if style in ("plain", "european"):
        assert delimited.read_table(path, series=True).cells["x"].dtype == float


def test_an_empty_matrix_in_an_archive_is_left_out(tmp_path):
    matrices = {"a": np.ones((3, 2), np.float32), "b": np.zeros((0, 0), np.float32)}
    kaldiio.save_ark(str(tmp_path / "binary.ark"), matrices)
    (tmp_path / "text.ark").write_text("b  [ ]\na  [\n 1 1\n 1 1\n 1 1 ]\n")
    for name in ("binary", "text"):
        with pytest.warns(sonorant.SonorantWarning, match="no frames: b"):
            assert sonorant.load(tmp_path / f"{name}.ark").names == (f"{name}/a",)
