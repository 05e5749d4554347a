"""The recogniser, on a language of tones whose boundaries are known, and its parts."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose
from praatio import textgrid
from scipy.linalg import block_diag
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from tones import RATE, WORDS, run, speak, write_manifest
from tqdm import tqdm

from sonorant import SonorantWarning
from sonorant.speech.recognition import (
    Manifest,
    Training,
    Utterance,
    adaptation,
    load_recognizer,
    read_manifest,
    train,
    training,
    word_errors,
)
from sonorant.speech.recognition.acoustics import Acoustics, Counts, Scorer
from sonorant.speech.recognition.aligner import program
from sonorant.speech.recognition.estimation import Aligned, Estimator
from sonorant.speech.recognition.perceptron import train_perceptron
from sonorant.speech.recognition.projection import Projection
from sonorant.speech.recognition.scoring import errors_removed

SAVED = Path(__file__).parent / "saved_fits/recognizers-3/supervector-hmm"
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


def test_no_sweep_of_the_flat_start_lowers_its_bound(tones):
    traces = load_recognizer(tones[0] / "run").traces
    assert list(traces)[3:] == ["phones 4", "contexts", "2 Gaussians", "speakers"]
    assert min(np.diff(traces[f"phones {turn}"]).min() for turn in range(1, 5)) > -1e-4
    assert traces["phones 4"][-1] > traces["phones 1"][0]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--adapt none --lm loop",
        "--adapt utterance",
        *(f"--method {method}" for method in ("map", "mllr", "eigenvoice")),
    ],
)
def test_new_speakers_are_recognised_in_the_manifests_order(tones, tmp_path, options):
    folder, out = tones[0], tmp_path / "out.csv"
    printed = run("recognize", folder / "run", folder / "test.csv", "--out", out, *options.split())
    said = list(csv.reader((folder / "test.csv").read_text().splitlines()))
    assert list(csv.reader(out.read_text().splitlines())) == [row[::2] for row in said]
    assert "word error 0.00% of 24 words" in printed


@pytest.mark.extended
def test_a_perceptron_gives_the_likelihood_ratios_of_its_states(optimized):
    rng = np.random.default_rng(0)
    states = rng.choice(3, 40_000, p=[0.7, 0.2, 0.1])
    frames = rng.normal(states[:, None] * [100, 0], [100, 0.01]).astype(np.float32)
    perceptron = train_perceptron([frames, frames], states, 4, 10, rng, tqdm(disable=True))
    found = perceptron.joined_with(np.zeros((2000, 4)), frames[:2000]) / 2
    # Its inputs were heard through noise of 0.3 of their deviation.
    exact = -((frames[:2000, :1] / 100 - np.arange(3)) ** 2) / (2 * (1 + 0.3**2 * 1.44))
    assert abs(np.diff(found[:, :3] - exact)).mean() < 0.2


def test_a_saved_recogniser_keeps_its_perceptron(tones, tmp_path):
    recognizer, test = load_recognizer(SAVED), read_manifest(tones[0] / "test.csv")
    expected = json.loads((SAVED / "expected.json").read_text())
    recognizer.save(tmp_path / "again")
    frames = np.full((1, len(recognizer.perceptron.scale)), 0.5, np.float32)
    found = load_recognizer(tmp_path / "again").perceptron.joined_with(0, frames)
    assert_allclose(found[0], expected["scores"], atol=1e-3)
    assert word_errors(test, recognizer.recognize(test)).rate == 0
    deaf = recognizer.perceptron._replace(last=100 * recognizer.perceptron.last[:, ::-1])
    assert word_errors(test, replace(recognizer, perceptron=deaf).recognize(test)).rate > 0.3


def test_words_have_times_and_confidences(tones, tmp_path):
    (folder, onsets), options = (
        tones,
        ("--out", tmp_path / "text.csv", "--words", tmp_path / "w.csv"),
    )
    assert "word error 0.00%" in run("recognize", folder / "run", folder / "test.csv", *options)
    words = list(csv.DictReader((tmp_path / "w.csv").read_text().splitlines()))
    assert len(words) == 24 and all(0.5 < float(word["confidence"]) <= 1 for word in words)
    for word in words:
        starts = np.array([time for time, _ in onsets[word["path"].removesuffix(".wav")]])
        assert abs(starts - float(word["start"])).min() < 0.06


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
        assert_allclose([entry.start for entry in phones], times, atol=0.03)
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


@pytest.fixture
def planted():
    rng, shape = np.random.default_rng(0), (5, 2, 3)
    means, loadings = rng.normal(size=shape), rng.normal(size=(*shape, 2))
    roots = rng.normal(size=(*shape, 3))
    model = Acoustics(None, np.zeros(shape[:2]), means, loadings, roots @ roots.mT + np.eye(3))
    occupancy = rng.uniform(1, 5, shape[:2])
    occupancy[0] = 0
    return model, Counts(occupancy, occupancy[..., None] * rng.normal(size=shape))


@pytest.mark.parametrize(("scale", "residual"), [(1, np.inf), (0, 4.0)])
def test_adapted_means_are_those_of_dense_gaussian_conditioning(planted, scale, residual):
    model, counts = planted[0]._replace(loadings=scale * planted[0].loadings), planted[1]
    loadings, variances = (
        model.loadings.reshape(-1, 2),
        block_diag(*np.linalg.inv(model.precisions.reshape(-1, 3, 3))),
    )
    prior, frames = (
        loadings @ loadings.T + variances / residual,
        counts.occupancy.repeat(3),
    )
    seen = frames > 0
    noise = variances[np.ix_(seen, seen)] / frames[seen]
    surprise = counts.sums.ravel()[seen] / frames[seen] - model.means.ravel()[seen]
    shift = prior[:, seen] @ np.linalg.solve(prior[np.ix_(seen, seen)] + noise, surprise)
    expected = model.means + shift.reshape(model.means.shape)
    found = (
        adaptation.supervector_means(model, counts)
        if scale
        else adaptation.map_means(model, counts, residual)
    )
    assert_allclose(found, expected)


def test_scores_and_shares_are_those_of_the_mixtures(planted):
    model, frames = planted[0], np.random.default_rng(1).normal(size=(5, 3))
    pairs = zip(
        model.means.reshape(-1, 3), np.linalg.inv(model.precisions).reshape(-1, 3, 3), strict=True
    )
    joint = np.transpose([multivariate_normal(*own).logpdf(frames) for own in pairs]).reshape(
        5, 5, 2
    )
    assert_allclose(Scorer(model).scores(frames), logsumexp(joint, 2), 1e-5)
    shares = np.exp(joint - logsumexp(joint, 2, keepdims=True))[range(5), range(5)]
    assert_allclose(model.shares(frames, np.arange(5)), shares, atol=1e-6)


def test_a_speakers_transform_undoes_a_planted_one(planted):
    rng, model = np.random.default_rng(1), Acoustics(None, *(own[:, :1] for own in planted[0][1:]))
    states, roots = (
        rng.integers(5, size=20_000),
        np.linalg.cholesky(np.linalg.inv(model.precisions[:, 0])),
    )
    frames = model.means[states, 0] + (roots[states] @ rng.normal(size=(20_000, 3, 1)))[..., 0]
    heard = frames @ (np.eye(3) + 0.2 * rng.normal(size=(3, 3))) + rng.normal(size=3)
    transform = adaptation.feature_transform(model, heard, states, 1)
    assert abs(adaptation.transformed(heard, transform) - frames).mean() < 0.03


def test_estimation_recovers_planted_gaussians_and_the_speakers_subspace(planted):
    model, rng = planted[0], np.random.default_rng(1)
    states, groups = rng.integers(5, size=80_000), rng.integers(100, size=80_000)
    vectors = np.linalg.qr(np.c_[np.ones(100), rng.normal(size=(100, 2))])[0][:, 1:] * 10
    covariances, loadings = np.linalg.inv(model.precisions[:, 0]), model.loadings[:, 0]
    noise = np.linalg.cholesky(covariances)[states] @ rng.normal(size=(80_000, 3, 1))
    frames = model.means[states, 0] + (loadings[states] @ vectors[groups, :, None] + noise)[..., 0]
    data = Aligned(frames, states, rng.random(80_000) < 0.2, groups)
    estimator = Estimator(data, np.arange(5), Training(loading_tying=1))
    found = estimator.supervector(estimator.group_counts(), 2, rng)
    assert_allclose(found.means[:, 0], model.means[:, 0], atol=0.03)
    assert_allclose(np.linalg.inv(found.precisions[:, 0]), covariances, atol=0.03)
    assert_allclose(np.exp(found.log_durations[:, 1]), 0.2, atol=0.02)
    learnt, true = found.loadings.reshape(15, 2), loadings.reshape(15, 2)
    assert_allclose(learnt @ learnt.T, true @ true.T, atol=0.1)


def test_the_projection_finds_what_only_the_neighbouring_frames_tell():
    rng = np.random.default_rng(0)
    states, frames = rng.integers(2, size=5000), rng.normal(size=(5000, 3)).astype(np.float32)
    frames[2:, 1] += 6 * states[:-2]
    weights = Projection.learnt([frames], [states], 2).weights
    assert_allclose(abs(weights[..., 0]), np.outer(np.arange(7) == 5, [0, 1]), atol=0.05)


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


def test_word_errors_read_a_manifest_and_count_the_texts(tmp_path):
    (tmp_path / "test.csv").write_text("path,text\na.wav,one two\nb.wav,three four\n")
    assert word_errors(tmp_path / "test.csv", ["one two", "three"]).rate == 0.25
    with pytest.raises(ValueError, match="1 texts for 2 utterances"):
        word_errors(tmp_path / "test.csv", ["one two"])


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
        patch.setattr(training, "eigenvoices", interrupted)
        trained(checkpoint=tmp_path)
    stages, climb = [], program.climb
    monkeypatch.setattr(program, "climb", lambda *own: stages.append(own) or climb(*own))
    with pytest.warns(SonorantWarning, match="Resuming"):
        resumed = trained(checkpoint=tmp_path)
    assert not stages
    streamed = trained(memory=0.002)
    assert len(stages[-1][0].batches) > 1
    np.testing.assert_array_equal(resumed.supervector.means, whole.supervector.means)
    np.testing.assert_allclose(streamed.phones.means, whole.phones.means, atol=2e-3)
    np.testing.assert_allclose(streamed.traces["phones 4"], whole.traces["phones 4"], 1e-4)
