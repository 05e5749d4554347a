"""Aligning folders of tones whose boundaries are known, and the posterior of a boundary."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import lognorm, multivariate_normal
from tones import RATE, WORDS, run, speak

from sonorant import SonorantWarning
from sonorant.data.formats.writers import write_textgrid
from sonorant.data.labels import read_tiers
from sonorant.speech.recognition import load_recognizer, read_manifest, train_aligner
from sonorant.speech.recognition.aligner import boundaries, training

pytestmark = pytest.mark.usefixtures("quick_compile")
# It was trained on tones, with the lexicon "up AA1 IY0", "down 0.7 IY1 AA0",
# "down 0.3 IY1 M AA0" and "mid M". Never rewrite it.
SAVED = Path(__file__).parent / "saved_fits/recognizers-2/supervector-hmm"
SAID = ["up", "mid", "down", "up"]


def record(path, seed, words, text=None):
    """Write a recording and its transcript. Returns the time and name of each tone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    signal, onsets = speak(np.random.default_rng(seed), words, 1)
    soundfile.write(path.with_suffix(".wav"), signal, RATE)
    path.write_text(" ".join(words) if text is None else text)
    return onsets


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def spoken(path, tier):
    return [label for label in read_tiers(path)[tier] if label.text]


def test_one_command_learns_letters_from_a_folder_and_names_the_wrong_transcript(tmp_path):
    rng, onsets, spelling = np.random.default_rng(0), {}, {"up": "Lh", "mid": "m"}
    for take in range(24):
        words, name = rng.choice(list(spelling), 4), f"s{take % 2}/{take}"
        file = tmp_path / "corpus" / f"{name}.{('lab', 'txt')[take % 3 == 0]}"
        onsets[name] = record(file, take, words, ", ".join(map(spelling.get, words)))
    record(tmp_path / "corpus/s0/wrong.lab", 0, ["mid"] * 4, "lh lh lh lh")
    printed = run("align", tmp_path / "corpus", "--out", tmp_path / "out")
    assert printed.endswith(": s0/wrong.wav\n")
    scores = {line["path"]: line["doubtful"] for line in table(tmp_path / "out/scores.csv")}
    assert scores == {f"{name}.wav": "false" for name in onsets} | {"s0/wrong.wav": "true"}
    rows, errors, covered = table(tmp_path / "out/boundaries.csv"), [], []
    for name, planted in onsets.items():
        phones = spoken(tmp_path / "out" / f"{name}.TextGrid", "phones")
        own = [line for line in rows if line["file"] == name and line["speaker"] == name[:2]]
        assert [(float(r["start"]), float(r["end"]), r["phone"]) for r in own] == phones
        for line, (time, tone) in zip(own, planted, strict=True):
            assert line["phone"] == tone and tone in line["word"].lower()
            errors.append(float(line["start"]) - time)
            covered.append(float(line["start_low"]) < time < float(line["start_high"]))
    assert np.abs(errors).mean() < 0.005
    assert np.mean(covered) > 0.9


def test_a_saved_model_keeps_stress_gains_words_and_passes_over_unknown_ones(tmp_path):
    times = [time for time, _ in record(tmp_path / "corpus/ann/a.lab", 1, SAID)]
    record(tmp_path / "corpus/ann/b.lab", 1, SAID, "Rise mid =xyzzy up.")
    soundfile.write(tmp_path / "corpus/ann/untranscribed.wav", np.ones(800), RATE)
    (tmp_path / "more").write_text("rise AA2 IY1\nhiss S\n")
    with pytest.warns(SonorantWarning) as notices:
        run("align", SAVED, tmp_path / "corpus", "--lexicon", tmp_path / "more", "--out", tmp_path)
    for expected in ("phones are not used: S", "=xyzzy (in ann/b.wav)", "ann/untranscribed.wav"):
        assert any(expected in str(notice.message) for notice in notices)
    known, new = (spoken(tmp_path / f"ann/{name}.TextGrid", "phones") for name in "ab")
    assert [label.text for label in known[:4]] == ["AA1", "IY0", "M", "IY1"]
    assert [label.text for label in new] == ["AA2", "IY1", "M", "spn", "AA1", "IY0"]
    assert_allclose([label.start for label in known], times, atol=0.015)
    assert_allclose([label.start for label in new], times[:4] + times[-2:], atol=0.02)
    words = [(line["word"], line["unknown"]) for line in table(tmp_path / "words.csv")]
    assert [word for word, unknown in words if unknown == "true"] == ["'=xyzzy"]
    with pytest.raises(FileExistsError, match=r"a\.TextGrid"):
        run("align", SAVED, tmp_path / "corpus", "--out", tmp_path)
    with pytest.raises(ValueError, match="none of the model's phones"):
        load_recognizer(SAVED).align(tmp_path / "corpus", lexicon={"up": (("l", "h"),)})


def test_each_speakers_tier_of_utterances_becomes_tiers_of_words_and_phones(tmp_path):
    rng, signal, tiers, truth = np.random.default_rng(0), [], {}, {}
    for speaker, words in (("Ann", SAID), ("Bo", SAID[1:]), ("Ann", SAID[:2])):
        start, (sound, onsets) = len(signal) / RATE, speak(rng, words, 1)
        signal += [*sound]
        tiers.setdefault(speaker, []).append((start, len(signal) / RATE, " ".join(words)))
        truth.setdefault(speaker, []).extend(start + time for time, _ in onsets)
    (tmp_path / "corpus").mkdir()
    soundfile.write(tmp_path / "corpus/talk.wav", np.r_[signal, np.zeros(RATE)], RATE)
    write_textgrid(tmp_path / "corpus/talk.TextGrid", tiers | {"notes": [(0, 1, "a cough")]})
    run("align", SAVED, tmp_path / "corpus", "--out", tmp_path)
    found = read_tiers(tmp_path / "talk.TextGrid")
    assert list(found) == ["Ann - words", "Ann - phones", "Bo - words", "Bo - phones"]
    for speaker, times in truth.items():
        phones = found[f"{speaker} - phones"]
        assert_allclose([label.start for label in phones if label.text], times, atol=0.015)
        assert phones[-1].end == pytest.approx(len(signal) / RATE + 1)
    with pytest.raises(ValueError, match="is an input"):
        run("align", SAVED, tmp_path / "corpus", "--out", tmp_path / "corpus", "--overwrite")


def test_a_long_recording_aligns_whole_and_a_wrong_stretch_of_it_is_doubted(tmp_path):
    words = list(np.random.default_rng(0).choice(list(WORDS), 150))
    words[70:85] = ["mid"] * 15
    times = [time for time, _ in record(tmp_path / "right.lab", 0, words)]
    record(tmp_path / "wrong.lab", 0, words, " ".join(words[:70] + ["up"] * 15 + words[85:]))
    right, wrong = load_recognizer(SAVED).align(tmp_path)
    assert_allclose([start for start, _, phone in right.phones if phone], times, atol=0.02)
    assert (right.verdict.doubtful, wrong.verdict.doubtful) == (False, True)
    assert np.flatnonzero(wrong.verdict.words < 0.5).tolist() == list(range(70, 85))


@pytest.mark.extended
@pytest.mark.parametrize("most_to_guess", [20_000, 2000])
def test_phones_are_learnt_from_one_long_recording_with_an_unknown_word(
    tmp_path, monkeypatch, most_to_guess
):
    monkeypatch.setattr(training, "_MOST_FRAMES_TO_GUESS", most_to_guess)
    words = list(np.random.default_rng(0).choice(list(WORDS), 100))
    onsets = record(tmp_path / "long.lab", 0, ["mid", *words], " ".join(["er", *words]))
    lexicon = {word: tuple(map(tuple, variants)) for word, variants in WORDS.items()}
    with pytest.warns(SonorantWarning, match="aligned as spn: er"):
        (found,) = train_aligner(tmp_path, lexicon).align(tmp_path)
    phones = [(start, phone) for start, _, phone in found.phones if phone]
    assert [phone for _, phone in phones[1:]] == [tone for _, tone in onsets[1:]]
    assert_allclose([start for start, _ in phones], [time for time, _ in onsets], atol=0.02)


def test_transcripts_are_read_as_people_keep_them(tmp_path):
    for name, text in {
        "a.LAB": "\ufeffup,\r\nmid\r\n",
        "b.txt": "0 46797 Up mid.",
        "c.lab": " ",
    }.items():
        record(tmp_path / "ann" / name, 0, ["up"], text)
    soundfile.write(tmp_path / "d.flac", np.ones(800), RATE)
    aligned = {"A - word": [(0, 1, "up"), (1, 2, "sp"), (2, 3, "mid")], "A - phone": [(0, 3, "x")]}
    write_textgrid(tmp_path / "d.TextGrid", aligned)
    assert [(u.name, u.speaker, u.words) for u in read_manifest(tmp_path)] == [
        ("ann/a.wav", "ann", ("up", "mid")),
        ("ann/b.wav", "ann", ("Up", "mid")),
        ("ann/c.wav", "ann", None),
        ("d.flac", None, ("up", "mid")),
    ]
    (tmp_path / "ann/c.lab").write_text("0 1200000 sil\n1200000 2500000 l\n")
    with pytest.raises(ValueError, match=r"c\.lab: holds timed labels"):
        read_manifest(tmp_path)


def test_a_boundarys_posterior_is_that_of_all_segmentations(monkeypatch):
    for name, value in (
        ("_REACH", 3),
        ("_CHANGE_WEIGHT", 0),
        ("_VARIANCE_SCALE", 1),
        ("_ADDED_VARIANCE", 0),
    ):
        monkeypatch.setattr(boundaries, name, value)
    rng, phones, edges = np.random.default_rng(0), np.array([0, 1, 2, 1]), np.r_[0.0, 2, 6, 9, 14]
    frames = rng.normal(size=(14, 2)) + 2 * np.repeat(phones, [2, 4, 3, 5])[:, None]
    first = boundaries.Segmentation(frames, phones, edges, 0.0, 1.0)
    model, paths, logs = boundaries.BoundaryModel.learnt([first], 4), [], []
    covariances = np.linalg.inv(model.whiteners @ model.whiteners.mT)
    scores = [
        multivariate_normal(*own).logpdf(frames)
        for own in zip(model.means, covariances, strict=True)
    ]
    lengths = lognorm(model.log_duration_variances**0.5, scale=np.exp(model.log_duration_means))
    timing = lengths.logpdf(np.arange(15)[:, None])
    timing[:, 0] = 0
    for moves in itertools.product(range(-3, 4), repeat=3):
        path = (edges + np.r_[0, moves, 0]).astype(int)
        if (np.diff(path) > 0).all():
            parts = zip(phones, path, path[1:], strict=False)
            paths.append(path)
            logs.append(sum(0.1 * scores[p][a:b].sum() + timing[b - a, p] for p, a, b in parts))
    means = softmax(logs) @ np.array(paths)
    half = 1.645 * np.sqrt(softmax(logs) @ (paths - means) ** 2)
    expected = np.column_stack([means, means - half, means + half]).clip(0, 14)
    assert_allclose(model.refined(first), expected, atol=1e-3)
