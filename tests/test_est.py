"""Track files of the Edinburgh Speech Tools."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sonorant.data.formats.est import is_est_track, read_est_track

ROWS = np.array([[0.0, 1, 1.5, -2, 3], [0.25, 0, 9, 9, 9], [0.5, 1, 4, 5, 6.25]])


def track(kind="ascii", order="01", breaks=True, frames=3):
    rows = ROWS if breaks else np.delete(ROWS, 1, 1)
    header = (
        f"EST_File Track\nDataType {kind}\nByteOrder {order}\nNumFrames {frames}\nNumChannels 3\n"
        + "BreaksPresent true\n" * breaks
        + "\nChannel_0 v_x \nChannel_1 ****\nChannel_2 ****\nEST_Header_End\n"
    )
    if kind == "binary":
        return header.encode() + rows.astype({"01": "<f4", "10": ">f4"}[order]).tobytes()
    return (header + "".join("\t".join(map(str, row)) + " \n" for row in rows)).encode()


@pytest.mark.parametrize(
    "content",
    [
        track(),
        b"\xef\xbb\xbf" + track().replace(b"\n", b"\r\n"),
        track("binary"),
        track("binary", "10"),
    ],
    ids=["ascii", "windows", "little-endian", "big-endian"],
)
def test_every_encoding_gives_the_same_track(content, tmp_path):
    (tmp_path / "a").write_bytes(content)
    times, values, channels = read_est_track(tmp_path / "a")
    assert is_est_track(tmp_path / "a")
    assert_array_equal(times, [0, 0.25, 0.5])
    assert_array_equal(values, [[1.5, -2, 3], [np.nan] * 3, [4, 5, 6.25]])
    assert channels == ("v_x", "track1", "track2")


def test_without_breaks_every_frame_is_present(tmp_path):
    (tmp_path / "a").write_bytes(track("binary", breaks=False))
    assert_array_equal(read_est_track(tmp_path / "a").values, ROWS[:, 2:])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"time,x\n0,1\n", "not an EST track"),
        (track()[:60], "no EST_Header_End"),
        (track("binary")[:-3], "cut short"),
        (track(frames=10**12), "cut short"),
        (track(frames="many"), "whole number for NumFrames"),
        (track().replace(b"6.25", b"six"), "not a number"),
        (track().replace(b"NumChannels 3", b"NumChannels 0"), "no channels"),
    ],
)
def test_a_bad_track_is_refused_by_name(content, cause, tmp_path):
    (tmp_path / "bad.ema").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.ema: .*{cause}"):
        read_est_track(tmp_path / "bad.ema")


def test_festivals_own_files(corpora):
    times, values, channels = read_est_track(corpora / "formats/festvox_ru/ru_0003.mcep")
    assert values.shape == (725, 12)
    assert (channels[0], channels[-1]) == ("melcep_1", "melcep_N")
    assert (np.diff(times) > 0).all()
    assert 6 < times[-1] < 6.2
    with pytest.raises(ValueError, match=r"kdt_001\.pm: has no channels"):
        read_est_track(corpora / "formats/speech_tools/kdt_001.pm")
