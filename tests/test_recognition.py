"""The recogniser, on a language of tones whose boundaries are known, and its parts."""

import csv
import itertools
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from praatio import textgrid
from tones import RATE, WORDS, run, speak, write_manifest

from sonorant import SonorantWarning
from sonorant.kernels.graph import graph_viterbi
from sonorant.speech.recognition import (
    Manifest,
    Utterance,
    adaptation,
    language,
    load_recognizer,
    read_manifest,
    train,
    training,
    word_errors,
)
from sonorant.speech.recognition.acoustics import Acoustics, Counts
from sonorant.speech.recognition.networks import language_network
from sonorant.speech.recognition.scoring import errors_removed
from sonorant.speech.recognition.units import Units

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    folder, rng, rows, onsets = tmp_path_factory.mktemp("tones"), np.random.default_rng(0), [], {}
    for speaker, scale in enumerate([*np.linspace(0.92, 1.08, 6), 0.95, 1.05]):
        (folder / f"s{speaker}").mkdir()
        for take in range(6):
            words, name = rng.choice(list(WORDS), 1 + take % 3), f"s{speaker}/{take}"
            signal, onsets[name] = speak(rng, words, scale)
            soundfile.write(folder / f"{name}.wav", signal, RATE)
            rows.append((f"{name}.wav", f"s{speaker}", " ".join(words)))
    soundfile.write(folder / "blip.wav", rng.normal(size=250) / 10, RATE)
    write_manifest(folder / "train.csv", [*rows[:36], ("blip.wav", "s0", "up down")])
    write_manifest(folder / "test.csv", rows[:35:-1])
    entries = (f"{w.upper()} {' '.join(p)}\n" for w, variants in WORDS.items() for p in variants)
    (folder / "lexicon").write_text("".join(entries) + "RISE l m h\nHISS s\n")
    options = "--lexicon", folder / "lexicon", "--components", 2, "--rank", 2, "--normalize", "none"
    with pytest.warns(SonorantWarning, match="too short for its transcript: blip.wav"):
        run("train", folder / "train.csv", "--out", folder / "run", *options)
    return folder, onsets


def test_no_stage_lowers_its_bound_and_the_supervector_raises_it(tones):
    traces = load_recognizer(tones[0] / "run").traces
    assert list(traces) == ["flat start", "contexts", "2 Gaussians", "supervector"]
    assert min(np.diff(trace).min() for trace in traces.values()) > -1e-4
    assert traces["supervector"][-1] > traces["2 Gaussians"][-1]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--adapt none --lm loop",
        "--adapt speaker",
        *(f"--method {method}" for method in ("map", "mllr", "eigenvoice")),
    ],
)
def test_new_speakers_are_recognised_in_the_manifests_order(tones, tmp_path, options):
    folder, out = tones[0], tmp_path / "out.csv"
    printed = run("recognize", folder / "run", folder / "test.csv", "--out", out, *options.split())
    said = list(csv.reader((folder / "test.csv").read_text().splitlines()))
    assert list(csv.reader(out.read_text().splitlines())) == [row[::2] for row in said]
    assert "word error 0.00% of 24 words" in printed


def test_a_single_word_is_one_word_and_a_blip_is_none(tones):
    recognizer, test = load_recognizer(tones[0] / "run"), read_manifest(tones[0] / "test.csv")
    assert {len(text.split()) for text in recognizer.recognize(test, single_word=True)} == {1}
    with pytest.warns(SonorantWarning, match="Too short.*blip"):
        assert recognizer.recognize(Manifest((Utterance("blip", tones[0] / "blip.wav"),))) == [""]


def test_alignments_find_the_planted_phones(tones, tmp_path):
    folder, onsets = tones
    run("align", folder / "run", folder / "test.csv", "--out", tmp_path)
    for utterance in read_manifest(folder / "test.csv"):
        name = utterance.name.removesuffix(".wav")
        grid = textgrid.openTextgrid(str(tmp_path / f"{name}.TextGrid"), False)
        assert tuple(entry.label for entry in grid.getTier("words").entries) == utterance.words
        phones, (times, labels) = grid.getTier("phones").entries, zip(*onsets[name], strict=True)
        assert tuple(entry.label for entry in phones) == labels
        assert_allclose([entry.start for entry in phones], times, atol=0.06)
        assert_allclose(grid.maxTimestamp, soundfile.info(utterance.file).duration)
    alignment = load_recognizer(folder / "run").align(read_manifest(folder / "test.csv"))[0]
    with pytest.raises(FileExistsError, match="overwrite"):
        alignment.save(tmp_path / f"{name}.TextGrid")


def test_ivectors_tell_the_new_speakers_apart(tones, tmp_path):
    run("ivectors", tones[0] / "run", tones[0] / "test.csv", "--out", tmp_path / "w.csv")
    first = np.loadtxt(tmp_path / "w.csv", delimiter=",", skiprows=1, usecols=1).reshape(2, 6)
    assert abs(np.sign(first).sum(1)).tolist() == [6, 6]
    assert first[0, 0] * first[1, 0] < 0


def test_whole_words_need_no_lexicon_and_many_groups_are_merged(tones, monkeypatch):
    monkeypatch.setattr(training, "_MOST_GROUP_CELLS", 1)
    manifest = read_manifest(tones[0] / "train.csv").where(lambda u: u.name != "blip.wav")
    with pytest.warns(SonorantWarning, match="36 utterances are merged"):
        recognizer = train(manifest, rank=0, states=5, normalize="speaker", group_by="utterance")
    test = read_manifest(tones[0] / "test.csv")
    assert word_errors(test, recognizer.recognize(test)).rate < 0.1


def test_bad_input_is_named(tones, tmp_path):
    folder, out = tones[0], tmp_path / "out"
    sound, lexicon = str(folder / "s0/0.wav"), ("--lexicon", folder / "lexicon")
    for rows, message in [
        ([(sound, "a", "up sideways")], r"lexicon: sideways \(in .*0.wav"),
        ([("gone.wav", "a", "up"), ("lost.wav", "a", "up")], "gone.wav, .*lost.wav"),
        ([(sound, "a", "")], "no text for .*0.wav"),
        ([(sound, "a", "up " * 50)], "too short .*0.wav"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            run("train", write_manifest(tmp_path / "bad.csv", rows), "--out", out, *lexicon)
        assert not out.exists()
    with pytest.raises(FileExistsError, match="already exists"):
        run("train", folder / "train.csv", "--out", folder / "run")
    with pytest.raises(FileExistsError, match="not a recogniser"):
        run("train", folder / "train.csv", "--out", folder, "--overwrite")
    with pytest.raises(ValueError, match="hiss"):
        run(
            "align",
            folder / "run",
            write_manifest(tmp_path / "bad.csv", [(sound, "a", "hiss")]),
            "--out",
            out,
        )
    mixed = write_manifest(
        tmp_path / "bad.csv", [(sound, "a", "rise"), (str(folder / "blip.wav"), "a", "up")]
    )
    with pytest.warns(SonorantWarning), pytest.raises(ValueError, match=r"too short.*blip\.wav"):
        run("align", folder / "run", mixed, "--out", out)
    assert [path.name for path in out.rglob("*.TextGrid")] == ["0.TextGrid"]


def test_a_damaged_or_newer_recogniser_is_refused(tones, tmp_path):
    copy = shutil.copytree(tones[0] / "run", tmp_path / "run")
    (copy / "acoustics.npz").write_bytes((copy / "acoustics.npz").read_bytes()[:999])
    with pytest.raises(ValueError, match="cannot be opened"):
        load_recognizer(copy)
    (copy / "recognizer.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="upgrade"):
        load_recognizer(copy)


ARPA = """A preamble that mentions \\data\\ in passing.
\\data\\
ngram 1=4

\\1-grams:
-99 <s> -0.2
-0.7 </s>
-0.4 A -0.3
-0.5 b -0.1

\\2-grams:
-0.1 <s> A
-2.0 A A -0.1
-0.2 A b
-0.3 b </s>

\\3-grams:
-0.1 A A b
\\end\\
"""


def test_the_network_gives_every_sentence_its_probability(tmp_path):
    (tmp_path / "lm").write_text(ARPA)
    with pytest.warns(SonorantWarning, match="only its unigrams and bigrams"):
        arpa = language.read_arpa(tmp_path / "lm")
    assert_allclose(
        [arpa.log_prob("a", "a"), arpa.log_prob("b", "a")], np.log(10) * np.array([-2, -0.5])
    )
    estimated = language.estimate_bigram([["a", "b"], ["a"], ["b", "b", "b"]])
    for before in ("<s>", "a", "b"):
        assert_allclose(sum(math.exp(estimated.log_prob(before, w)) for w in estimated.unigrams), 1)
    units = Units.of({word: ((word,),) for word in "ab"}, "ab", 1, None)
    for model in (arpa, estimated, language.word_loop("ab"), language.single_word("ab")):
        network = language_network(units, model, ["a", "b"], 2.0, 0.5)
        # With no staying, each frame is a word; the pause takes three frames.
        graph = network.graph._replace(log_stay=network.graph.log_stay - np.inf)
        for size in (1, 2, 3):
            for words in itertools.product("ab", repeat=size):
                labels = np.array([words[0], "", "", "", *words[1:]])
                emission = np.where(labels[:, None] == network.words, 0, -np.inf)
                padded = np.pad(emission, ((0, 3 - size), (0, 0)))
                pairs = itertools.pairwise(("<s>", *words, "</s>"))
                expected = 2 * sum(model.log_prob(*pair) for pair in pairs) - size / 2 - np.log(2)
                assert_allclose(
                    graph_viterbi(graph, padded, len(labels)).log_score, expected, atol=1e-5
                )


def test_a_broken_arpa_file_is_refused(tmp_path):
    for text, message in [
        ("a b", "not an ARPA"),
        (ARPA[:-7], "cut short"),
        (ARPA.replace("-0.4", "x"), "line 8"),
    ]:
        (tmp_path / "lm").write_text(text)
        with pytest.raises(ValueError, match=message):
            language.read_arpa(tmp_path / "lm")


@pytest.fixture
def planted():
    rng, shape = np.random.default_rng(0), (5, 2, 3)
    means, loadings = rng.normal(size=shape), rng.normal(size=(*shape, 2))
    model = Acoustics(None, np.zeros(shape[:2]), means, loadings, rng.uniform(0.5, 2, shape))
    occupancy = rng.uniform(1, 5, shape[:2])
    occupancy[0] = 0
    return model, Counts(occupancy, occupancy[..., None] * rng.normal(size=shape))


@pytest.mark.parametrize(("scale", "residual"), [(1, np.inf), (1, 4.0), (0, 4.0)])
def test_adapted_means_are_those_of_dense_gaussian_conditioning(planted, scale, residual):
    model, counts = planted[0]._replace(loadings=scale * planted[0].loadings), planted[1]
    loadings, variances = model.loadings.reshape(-1, 2), model.variances.ravel()
    prior, frames = (
        loadings @ loadings.T + np.diag(variances / residual),
        counts.occupancy.repeat(3),
    )
    seen = frames > 0
    noise = np.diag(variances[seen] / frames[seen])
    surprise = counts.sums.ravel()[seen] / frames[seen] - model.means.ravel()[seen]
    shift = prior[:, seen] @ np.linalg.solve(prior[np.ix_(seen, seen)] + noise, surprise)
    expected = model.means + shift.reshape(model.means.shape)
    assert_allclose(adaptation.supervector_means(model, counts, 1, residual), expected)
    if not scale:
        assert_allclose(adaptation.map_means(model, counts, residual), expected)


def test_mllr_and_its_eigenvoices_recover_planted_maps(planted):
    (model, counts), rng = planted, np.random.default_rng(1)
    direction = model.means @ rng.normal(size=(3, 3)) + rng.normal(size=3)
    voices = [model.means + amount * direction for amount in (-1, 0.5, 2, 5)]
    *known, new = (counts._replace(sums=counts.occupancy[..., None] * v) for v in voices)
    assert_allclose(adaptation.mllr_means(model, new, 1e-9), voices[-1], atol=1e-6)
    space = adaptation.eigenvoices(model, known, 1, 1e-9)
    assert_allclose(adaptation.supervector_means(space, new, 1e-9), voices[-1], atol=1e-4)


def test_word_errors_and_their_interval(tmp_path):
    first = Utterance("a", tmp_path, words=("One", "two", "three"))
    manifest = Manifest((first, first, replace(first, words=None), replace(first, words=())))
    errors = word_errors(manifest, ["one too three four", "", "unscored", "noise"])
    assert [counts.sum() for counts in errors] == [6, 1, 3, 2]
    baseline = np.random.default_rng(0).integers(1, 50, 30)
    assert errors_removed(4 * baseline, 3 * baseline) == (0.25, 0.25, 0.25)


def test_spellings_in_a_language_model_are_summed(tmp_path):
    def lines(*rows):
        return "".join(
            f"{np.log10(p)} {words} {' '.join(map(str, np.log10(b)))}\n" for p, words, *b in rows
        )

    unigrams = lines((0.2, "</s>"), (0.6, "the", 0.5), (0.2, "The"))
    text = f"\\data\\\n\\1-grams:\n{unigrams}\\2-grams:\n{lines((0.6, 'the </s>'))}\\end\\\n"
    (tmp_path / "lm").write_text(text)
    model = language.read_arpa(tmp_path / "lm")
    found = model.unigrams["the"], model.log_prob("the", "</s>"), model.log_prob("the", "the")
    np.testing.assert_allclose(np.exp(found), [0.8, 0.5, 0.5])


@pytest.mark.extended
def test_training_in_parts_or_resumed_gives_the_same_recogniser(tones, tmp_path, monkeypatch):
    def trained(**resources):
        settings = {"components": 2, "rank": 2, "normalize": "none"}
        return train(manifest, tones[0] / "lexicon", **settings, **resources)

    def interrupted(*arguments):
        raise KeyboardInterrupt

    manifest = read_manifest(tones[0] / "train.csv").where(lambda u: u.name != "blip.wav")
    whole = load_recognizer(tones[0] / "run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "principal_belief", interrupted)
        trained(checkpoint=tmp_path)
    with monkeypatch.context() as patch, pytest.warns(SonorantWarning, match="Resuming"):
        stages, climb = [], training.climb
        patch.setattr(training, "climb", lambda *own: stages.append(own) or climb(*own))
        resumed = trained(checkpoint=tmp_path)
    assert len(stages) == 1
    with monkeypatch.context() as patch:
        patch.setattr(training, "climb", lambda *own: stages.append(own) or climb(*own))
        streamed = trained(memory=0.002)
    assert len(stages[-1][0].batches) > 1
    np.testing.assert_array_equal(resumed.supervector.means, whole.supervector.means)
    np.testing.assert_allclose(streamed.supervector.means, whole.supervector.means, atol=2e-3)
    np.testing.assert_allclose(streamed.traces["supervector"], whole.traces["supervector"], 1e-4)
