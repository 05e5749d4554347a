"""The files that `measure` and `resynthesize` read: TextGrids, their labels, and contours."""

import numpy as np
import pytest
import soundfile

import sonorant
from sonorant.data.formats.contours import read_contours
from sonorant.data.formats.writers import write_textgrid
from sonorant.speech.vowels.alphabets import matching, vowels_among
from sonorant.speech.vowels.measurement import Study


@pytest.mark.parametrize(
    ("vowels", "others"),
    [
        ("AA1 IY0 ER2 OY1", "Y V W R NG sp sil spn"),
        ("aa ix axr ux ax-h", "y v q el en eng epi h#"),
        ("iː ə ɔ˞ aj ow ˈɑ̃ y ʉː ɐ˥˩ ɚ", "j w ɹ tʃ ɫ̩ m̩ v ʔ spn"),  # noqa: RUF001
        ("i: { @U 3: Q V aI 9 Y a~", "j w r S tS N D <p:>"),
        ("a e i o u", "y p t k ny"),
    ],
)
def test_vowels_are_told_in_each_alphabet(vowels, others):
    # Among plain letters, y is IPA's and SAMPA's vowel.
    expected = {*vowels.split()} | ({"y"} if vowels.startswith("a e") else set())
    assert vowels_among({*vowels.split(), *others.split(), ""}) == expected


def test_phones_are_chosen_by_name_or_pattern():
    assert matching({"AA1", "AA0", "[a]", "N", ""}, ["*1", "[a]"]) == {"AA1", "[a]"}


def corpus(root, grids, audio=None):
    for name, tiers in grids.items():
        write_textgrid(root / f"{name}.TextGrid", {tier: [(0.1, 0.3, "a")] for tier in tiers})
    for name in audio or grids:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(root / f"{name}.wav", np.zeros(4000), 8000)


def turns(audio, textgrids=None, tier=None, phones=None, speakers=None):
    return Study.of(audio, textgrids, tier, phones, (), speakers).turns


@pytest.mark.parametrize(
    ("grids", "rule", "speakers"),
    [
        ({"ann/1": ["phones"], "ann/2": ["phones"], "bob/1": ["phones"]}, None, "ann,ann,bob"),
        ({"x": ["Speaker - phone"], "y": ["Speaker - phone"]}, None, "x,y"),
        ({"x": ["Ann - phones", "Bob - phones"], "y": ["Ann - phones"]}, None, "Ann,Bob,Ann"),
        ({"x": ["spk1 - phones", "spk2 - phones"]}, None, "x: spk1,x: spk2"),
        ({"m01ae": ["phones"], "m01iy": ["phones"], "w02ae": ["phones"]}, 3, "m01,m01,w02"),
    ],
)
def test_who_speaks(tmp_path, grids, rule, speakers):
    corpus(tmp_path, grids)
    assert ",".join(own.speaker for own in turns(tmp_path, speakers=rule)) == speakers


def test_a_recording_never_takes_another_speaker_s_textgrid(tmp_path):
    corpus(tmp_path, {"grids/ann/1": ["phones"]}, ["audio/ann/1", "audio/bob/1"])
    with pytest.warns(sonorant.SonorantWarning, match="1 recordings with no TextGrid"):
        (found,) = turns(tmp_path / "audio", tmp_path / "grids")
    assert (found.recording.name, found.grid) == ("ann/1", "ann/1")
    with pytest.raises(FileNotFoundError, match="no TextGrid"):
        turns(tmp_path / "audio/bob", tmp_path / "grids")


def test_a_study_that_cannot_be_measured_says_why(tmp_path):
    corpus(tmp_path, {"x": ["mine", "yours"]})
    for options, message in [
        ({}, "several tiers"),
        ({"tier": "mine", "phones": ["o"]}, "none of those phones"),
        ({"tier": "mine", "speakers": "each"}, "speakers must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            turns(tmp_path, **options)
    with pytest.raises(ValueError, match="percentage"):
        Study.of(tmp_path, None, "mine", None, [0.2], None)
    write_textgrid(tmp_path / "x.TextGrid", {"phones": [(3, 4, "a")]})
    with pytest.raises(ValueError, match=r"until 4 s, but .* lasts 0.50 s"):
        turns(tmp_path)


LONG = """File type = "ooTextFile"
Object class = "PitchTier"

xmin = 0
xmax = 1
points: size = 2
points [1]:
    number = 0.1
    value = 110.5
points [2]:
    number = 3e-1
    value = 170
"""


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LONG, "utf-8"),
        (LONG.replace("\n", "\r\n"), "utf-16"),
        (
            'File type = "ooTextFile"\nObject class = "PitchTier"\n\n0\n1\n2\n.1\n110.5\n0.3\n170',
            "ascii",
        ),
        ('"ooTextFile"\n"PitchTier"\n0 1 2\n0.1\t110.5\n0.3\t170\n', "ascii"),
        ("0.1\t110.5\n0.3\t170\n", "ascii"),
        ("Time (ms);F0 (Hz)\n100;110,5\n300;170\n", "utf-8-sig"),
    ],
)
def test_a_contour_in_each_form(tmp_path, text, encoding):
    (tmp_path / "contour").write_bytes(text.encode(encoding))
    found = read_contours(tmp_path / "contour")
    np.testing.assert_allclose([found["time"], found["f0"]], [[0.1, 0.3], [110.5, 170]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LONG[:-20], "cut short"),
        (LONG.replace("PitchTier", "IntensityTier"), "not a PitchTier"),
        ("time,level\n0,1\n", "one or more of f0"),
    ],
)
def test_a_bad_contour_names_its_cause(tmp_path, text, message):
    (tmp_path / "contour").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_contours(tmp_path / "contour")
