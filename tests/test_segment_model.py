"""The segmental LDM: its scores against dense Gaussians, and its commands on tones."""

import csv
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from tones import WORDS, run, write_words

from sonorant.data import AudioFeatures
from sonorant.data.labels import read_labels
from sonorant.kernels import LinearGaussian
from sonorant.speech.recognition import load_recognizer, train
from sonorant.speech.recognition.ldm.search import SegmentAcoustics, SegmentSearch
from sonorant.speech.recognition.ldm.segments import divided, log_durations

pytestmark = pytest.mark.usefixtures("quick_compile")
SAVED = Path(__file__).parent / "saved_fits" / "recognizers-1"
LEXICON = {word: tuple(map(tuple, variants)) for word, variants in WORDS.items()}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    for seed, takes in ((0, 6), (1, 2)):
        names = [row[0] for row in csv.reader(write_words(folder, seed, takes).read_text().split())]
        rows = (f"{name},{name[:-3]}phn\n" for name in names[1:])
        (folder / f"{seed}-labels.csv").write_text("path,labels\n" + "".join(rows))
    return folder


def dense_log_likelihood(systems, schedule, passes, frames):
    """The frames as a linear map of independent noises, where `schedule` names their systems."""
    count, size = len(frames), systems.initial_mean.shape[1]
    mean, root, means, roots = None, None, [], []
    for offset, index in enumerate(schedule):
        now = LinearGaussian(*(part[index] for part in systems))
        shock = np.eye(count * size)[offset * size :][:size]
        if offset and (passes or index == schedule[offset - 1]):
            mean = now.dynamics @ mean + now.dynamics_bias
            root = now.dynamics @ root + np.linalg.cholesky(now.dynamics_cov) @ shock
        else:
            mean, root = now.initial_mean, np.linalg.cholesky(now.initial_cov) @ shock
        means.append(now.emission @ mean + now.emission_bias)
        sensor = np.kron(np.eye(count)[offset], np.linalg.cholesky(now.emission_cov))
        roots.append(np.hstack([now.emission @ root, sensor]))
    joint = np.vstack(roots)
    return multivariate_normal(np.hstack(means), joint @ joint.T).logpdf(frames.ravel())


@pytest.mark.parametrize("passes", [False, True])
def test_every_segments_score_is_that_of_the_dense_gaussian(passes):
    rng = np.random.default_rng(0)

    def draw(*shape, spread=False):
        values = rng.normal(size=(4, *shape)).astype(np.float32) / 2
        return values @ values.mT + np.eye(shape[0], dtype=np.float32) / 4 if spread else values

    spreads = [draw(n, n, spread=True) for n in (2, 2, 3)]
    parts = draw(2), spreads[0], draw(2, 2), spreads[1], draw(3, 2), spreads[2], draw(2), draw(3)
    acoustics = SegmentAcoustics(LinearGaussian(*parts), np.array([1, 3]), rng.normal(size=(2, 5)))
    # The second utterance lies across the boundary between two chunks.
    frames = [rng.normal(size=(n, 3)).astype(np.float32) for n in (252, 8)]
    table = SegmentSearch(acoustics, passes, 1.0).tables(frames)[1]
    for end, last in zip(*np.nonzero(np.tri(8, 5)), strict=True):
        offsets, own = np.arange(last + 1), frames[1][end - last : end + 1]
        schedules = 0 * offsets, 1 + 3 * offsets // (last + 1)
        dense = [dense_log_likelihood(acoustics.systems, s, passes, own) for s in schedules]
        assert_allclose(table[end, last], dense + acoustics.log_durations[:, last], atol=2e-4)


def test_durations_follow_the_counts_and_long_spans_repeat():
    lengths = np.random.default_rng(0).gamma(9, 1, 5000).round().clip(1, 30).astype(int)
    segments = np.column_stack([0 * lengths, 0 * lengths, lengths])
    for kind in ("gamma", "histogram"):
        chances = np.exp(log_durations(segments, 2, 30, kind))
        assert_allclose(chances, [np.bincount(lengths, minlength=31)[1:] / 5000] * 2, atol=0.015)
    assert divided([([1, 2], 0, 12)], 5).tolist() == [[1, 0, 3], [1, 3, 6], [2, 6, 9], [2, 9, 12]]


@pytest.mark.extended
def test_phones_are_learnt_from_label_files_then_recognised_and_aligned(words, tmp_path):
    out, test = tmp_path / "run", words / "1-labels.csv"
    options = "--model ldm --features plp --state-dim 2 --passes 2 --normalize none --dynamics pass"
    run("train", words / "0-labels.csv", "--out", out, *options.split())
    recognizer = load_recognizer(out)
    assert min(np.diff(trace).min() for trace in recognizer.traces.values()) > -1e-6
    assert "word error 0.00%" in run("recognize", out, test, "--out", tmp_path / "text.csv")
    run("align", out, test, "--out", tmp_path / "grids")
    for take, classified in enumerate(recognizer.classify(test)):
        said = read_labels(words / f"1-{take}.phn", rate=8000)
        found = read_labels(tmp_path / "grids" / f"1-{take}.TextGrid")
        for labels in (found, classified):
            assert [own.text or "h#" for own in labels] == [own.text for own in said]
        assert_allclose([own.end for own in found], [own.end for own in said], atol=0.04)


@pytest.mark.extended
def test_words_are_learnt_from_transcripts_alone(words):
    settings = {"state_dim": 1, "noise": "diagonal", "dynamics": "none", "passes": 1}
    features = AudioFeatures(num_cepstra=6, deltas=0)
    recognizer = train(words / "0.csv", LEXICON, model="ldm", features=features, **settings)
    assert recognizer.recognize(words / "1.csv") == [*WORDS] * 2
    assert not recognizer.acoustics.systems.dynamics.any()


@pytest.mark.parametrize("model", ["supervector-hmm", "ldm", "structure"])
def test_a_saved_recogniser_of_each_model_opens_and_recognises(words, model):
    """Never rewrite these fixtures."""
    recognizer = load_recognizer(SAVED / model)
    assert recognizer.model == model
    assert recognizer.recognize(words / "1.csv") == [*WORDS] * 2


def test_a_recogniser_of_the_first_format_aligns_and_is_saved_anew(words, tmp_path):
    load_recognizer(SAVED / "supervector-hmm").save(tmp_path / "run")
    for take, found in enumerate(load_recognizer(tmp_path / "run").align(words / "1.csv")):
        said = read_labels(words / f"1-{take}.phn", rate=8000)
        assert_allclose(found.edges[1:], [own.end for own in said], atol=0.03)
        assert not found.verdict.doubtful


def test_what_a_model_cannot_do_is_named(words):
    with pytest.raises(ValueError, match="ldm has no setting 'rank'"):
        train(words / "0.csv", model="ldm", rank=2)
    with pytest.raises(ValueError, match="supervector-hmm has no setting 'regions'"):
        train(words / "0.csv", regions=2)
    with pytest.raises(ValueError, match="has no vectors"):
        load_recognizer(SAVED / "ldm").ivectors(words / "1.csv")
    with pytest.raises(ValueError, match="cannot align"):
        load_recognizer(SAVED / "structure").align(words / "1.csv")
    (words / "other.csv").write_text("path,text,labels\n0-0.wav,mid,0-0.phn\n")
    with pytest.raises(ValueError, match=r"0-0.phn: has phones .*: h, l"):
        train(words / "other.csv", LEXICON, model="ldm")
