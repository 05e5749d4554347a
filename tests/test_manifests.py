"""Manifests, lexicons and the corpus loaders."""

import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import soundfile

from sonorant import SonorantWarning
from sonorant.data import corpora as loaders
from sonorant.data.features import AudioFeatures
from sonorant.data.formats.lexicons import as_lexicon, look_up, read_lexicon, spelled_out
from sonorant.data.formats.manifests import read_manifest


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def rows(manifest):
    return [(u.file.name, u.file.is_file(), u.speaker, u.words) for u in manifest]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "wav/ann").mkdir(parents=True)
    for name in "ab":
        noise = np.random.default_rng(0).uniform(-1, 1, 8000)
        soundfile.write(tmp_path / f"wav/ann/{name}.wav", noise, 8000)
    return tmp_path


LAYOUTS = {
    "plain.csv": {"plain.csv": "path,speaker,text\nwav/ann/a.wav,ann,go on\nwav/ann/b.wav,ann,1\n"},
    "excel.csv": {
        "excel.csv": '\ufeffTakes;;\r\nText;Path;Speaker\r\n"go, on.";wav\\ann\\a.wav;ann\r\n;;\r\n'
        "1;wav\\ann\\b.wav;ann\r\n"
    },
    "data/train": {
        "data/train/wav.scp": "a wav/ann/a.wav\nb\twav/ann/b.wav\n",
        "data/train/text": "b 1\na go on\n",
        "data/train/utt2spk": "a ann\nb ann\n",
    },
    ".": {
        "etc/x_train.fileids": "ann/a\nann/b\n",
        "etc/x_train.transcription": "<s> go(2) <sil> on </s> (a)\n1 (b)\n",
        "etc/x_test.fileids": "ann/b\n",
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_reads_alike(folder, name):
    expected = [("a.wav", True, "ann", ("go", "on")), ("b.wav", True, "ann", ("1",))]
    assert rows(read_manifest(write(folder, LAYOUTS[name]) / name)) == expected


def test_only_paths_are_required_and_a_misnamed_column_is_noticed(folder):
    write(folder, {"a.csv": "path\nwav/ann/a.wav\n", "b.csv": "path,words\nwav/ann/a.wav,go\n"})
    assert rows(read_manifest(folder / "a.csv")) == [("a.wav", True, None, None)]
    with pytest.warns(SonorantWarning, match="words is not used"):
        assert rows(read_manifest(folder / "b.csv")) == [("a.wav", True, None, None)]


def test_speakers_spelt_nearly_alike_are_one_or_refused(folder):
    write(folder, {"a.csv": "path,speaker\na,Zo\u00eb\nb,Zoe\u0308\nc,Ann\n"})
    assert read_manifest(folder / "a.csv").groups("speaker") == [[0, 1], [2]]
    write(folder, {"a.csv": "path,speaker\na,Zo\u00eb\nc,ZO\u00cb\n"})
    with pytest.raises(ValueError, match="may be one speaker"):
        read_manifest(folder / "a.csv")


def test_kaldi_segments_cut_their_recording(folder):
    write(folder, {"wav.scp": "r wav/ann/a.wav\n", "segments": "x r 0.25 0.5\ny r 0.5 -1\n"})
    assert [u.seconds for u in read_manifest(folder).analyzed()] == [0.25, 0.5]
    with pytest.raises(ValueError, match=r"x: runs from 0\.5 to 9"):
        read_manifest(write(folder, {"segments": "x r 0.5 9\n"})).analyzed()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav.scp": "a flac -dc a.flac |\n"}, "a is a command"),
        ({"wav.scp": "a a.wav\na b.wav\n"}, "line 2 lists a a second time"),
        ({"wav.scp": "a a.wav\n", "text": "b go\n"}, "no audio for b"),
        ({"wav.scp": "a a.wav\n", "segments": "x a 2 1\n"}, "x needs a recording"),
        ({"etc/x.fileids": "a\n", "etc/x.transcription": "go (b)\n"}, "is for b, not a"),
    ],
)
def test_broken_folders_are_refused(folder, files, message):
    with pytest.raises(ValueError, match=message):
        read_manifest(write(folder, files))


def test_a_folder_without_recordings_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no recordings.*neither a Kaldi folder"):
        read_manifest(write(tmp_path, {"a.txt": "go"}))


def test_words_are_spelt_out_in_letters_with_their_accents():
    spelt = spelled_out(["Don't", "e\u0301\u025b\u0301", "%"])
    assert list(spelt.values()) == [(("d", "o", "n", "t"),), (("\xe9", "\u025b\u0301"),)]


def test_lexicons(tmp_path):
    text = (
        ";;; old\r\nREAD  R IY1 D\r\nread(2)\tR EH1 D # past\r\nREAD(3) R IY2 D\r\nma 0.5 m a1\r\n"
    )
    write(tmp_path, {"good": "\ufeff" + text, "bad": "GO G OW\nSTOP\n"})
    expected = {"read": (("R", "IY", "D"), ("R", "EH", "D")), "ma": (("m", "a1"),)}
    lexicon = read_lexicon(tmp_path / "good")
    assert lexicon == expected
    assert [said.marked[1] for said in lexicon["read"]] == ["IY1", "EH1"]
    assert look_up(lexicon, "Ma-read")[0].marked == ("m", "a1", "R", "IY1", "D")
    assert not look_up(lexicon, "ma-") and not look_up(lexicon, "ma-go")
    assert lexicon["ma"][0].probability == 0.5
    with pytest.raises(ValueError, match=r"line 2 .*STOP"):
        read_lexicon(tmp_path / "bad")


def test_a_download_is_kept_only_if_its_content_is_right(folder):
    shutil.make_archive(folder / "corpus", "zip", folder, "wav")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, patterns = f"http://127.0.0.1:{server.server_port}/corpus.zip", ("ann/*.wav",)
        good = loaders.Download(
            "x", url, patterns, loaders.content_digest(folder / "wav", patterns)
        )
        try:
            with pytest.raises(ValueError, match="expected content"):
                loaders.fetch(good._replace(digest="0"), folder / "cache")
            with pytest.raises(OSError, match="cannot be downloaded"):
                loaders.fetch(good._replace(url=url + "x"), folder / "cache")
            assert not any((folder / "cache").iterdir())
            assert (loaders.fetch(good, folder / "cache") / "ann/b.wav").is_file()
        finally:
            server.shutdown()
    assert loaders.fetch(good, folder / "cache") == folder / "cache/x"


def test_the_real_corpora(corpora):
    an4, digits = loaders.load_an4(corpora / "an4"), loaders.load_fsdd(corpora / "fsdd")
    sizes = [(len(part), len(part.groups("speaker"))) for part in (an4.train, an4.test, digits)]
    assert sizes == [(948, 74), (130, 10), (3000, 6)]
    assert sum(map(len, read_lexicon(an4.lexicon).values())) == 130
    for download in (loaders.AN4_DOWNLOAD, loaders.FSDD_DOWNLOAD):
        assert loaders.content_digest(corpora / download.name, download.patterns) == download.digest


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ONE [ONE] w ah n\nA [] 0.5 ah\n", {"one": ["w ah n"], "a": ["ah"]}),
        ("the 1 DH AH\nthe 5e-05 DH IY\n", {"the": ["DH AH", "DH IY"]}),
        ("a\t0.99\t0.1\t1\t1.02\tAH0\n", {"a": ["AH"]}),
        ("은행\t1 n h E N\n나무\tn a m u\n", {"은행": ["1 n h E N"], "나무": ["n a m u"]}),
        ('öl "2: l\nab ? "a p\n', {"öl": ['"2: l'], "ab": ['? "a p']}),
        ("Maße m a: s @\nMasse m a s @\n", {"maße": ["m a: s @"], "masse": ["m a s @"]}),
        ("new york\tN UW\nnew\tN Y UW\n", {"new york": ["N UW"], "new": ["N Y UW"]}),
    ],
    ids=["HTK", "Kaldi", "MFA", "phone 1", "SAMPA", "sharp s", "tabs"],
)
def test_lexicons_gain_and_lose_no_phones(tmp_path, text, expected):
    (tmp_path / "words").write_text(text, "utf-8")
    lexicon = read_lexicon(tmp_path / "words")
    assert {word: list(map(" ".join, said)) for word, said in lexicon.items()} == expected


def test_a_dict_lexicon_ignores_case_and_refuses_bare_phones():
    said = (("W", "AH", "N"),)
    assert look_up(as_lexicon({"ONE": said}), "one") == said
    with pytest.raises(ValueError, match="needs a list of pronunciations"):
        as_lexicon({"one": said[0]})


def test_cmudict_is_read_with_its_latin_1_word(tmp_path):
    (tmp_path / "words").write_bytes(
        b';;; # CMUdict\n"QUOTE  K W OW1 T\nD\xc9J\xc0  D EY2 JH AA1\n'
    )
    assert list(read_lexicon(tmp_path / "words")) == ['"quote', "déjà"]


def test_punctuation_is_ignored_unless_the_lexicon_has_it(tmp_path):
    said = "\u2018yes\u2019 (no) «oui» ¿sí? 好。 हाँ। well — go—on [noise] 'em don't"
    (tmp_path / "m.csv").write_text(f"path,text\na.wav,{said}\n", "utf-8")
    manifest, plain = read_manifest(tmp_path / "m.csv"), "yes no oui sí 好 हाँ well go on"
    assert " ".join(manifest.utterances[0].words) == f"{plain} noise em don't"
    (spelled,) = manifest.spelled_as_in(dict.fromkeys(["[noise]", "noise", "'em"], (("a",),)))
    assert " ".join(spelled.words) == f"{plain} [noise] 'em don't"


def test_a_kaldi_segment_may_name_its_channel(tmp_path):
    left, right = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 8000))
    soundfile.write(tmp_path / "call.wav", np.c_[left, right], 8000, "FLOAT")
    (tmp_path / "wav.scp").write_text("call call.wav\n")
    (tmp_path / "segments").write_text("a call 0 0.5 0\nb call 0.5 -1 1\n")
    features = AudioFeatures(raw=True)
    first, second = read_manifest(tmp_path).analyzed(features)
    np.testing.assert_allclose(first.frames, features(left[:4000], 8000), atol=1e-3)
    np.testing.assert_allclose(second.frames, features(right[4000:], 8000), atol=1e-3)
