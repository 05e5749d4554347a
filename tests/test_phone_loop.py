"""The loop of units: its kernel, its program, and what a linguist gets from it."""

import io
import json
import re
from base64 import b64decode

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from oracles import accuracy, enumerate_paths, forward_backward
from scipy.special import softmax
from scipy.stats import chisquare, norm
from tiers import methods
from typer.testing import CliRunner

import sonorant
from sonorant.cli import app
from sonorant.data.batch import in_stretches
from sonorant.data.dataset import LoadSettings
from sonorant.data.features import AudioFeatures
from sonorant.data.labels import Label
from sonorant.kernels.loop import Frames, Loop, loop_log_likelihood, loop_path, loop_posterior
from sonorant.kernels.ragged import frame_mask
from sonorant.models import PhoneLoop
from sonorant.models.unit_guesses import boundary_cues
from sonorant.speech.units import agreement, reference_labels
from sonorant.speech.units.synthetic import write_language

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def dense(loop, cue=0.0):
    """The same chain over (position, unit), as an initial vector and a matrix."""
    positions, units = loop.stay.shape
    initial, moves = np.full((positions, units), -np.inf), np.full((positions, units) * 2, -np.inf)
    initial[0], every = loop.initial, np.arange(units)
    moves[-1, :, 0] = loop.leave[-1][:, None] + loop.bigram + cue
    for position in range(positions):
        moves[position, every, position, every] = loop.stay[position]
        if position:
            moves[position - 1, every, position, every] = loop.leave[position - 1]
    return initial.ravel(), moves.reshape(initial.size, -1)


def random_loop(rng, positions, units):
    shapes = units, (units, units), (positions, units), (positions, units)
    return Loop(*(rng.normal(size=shape) - 1 for shape in shapes))


@pytest.mark.parametrize("sharpness", [1, 300])
def test_the_kernel_matches_a_dense_chain_on_packed_rows(sharpness, dtype):
    rng = np.random.default_rng(0)
    loop, scores = random_loop(rng, 3, 4), sharpness * rng.normal(size=(2, 30, 3, 4))
    starts = np.zeros((2, 30), bool)
    starts[0, [12, 13]] = True
    frames = Frames(frame_mask((2, 30), np.array([30, 17]), starts), jnp.full((2, 30), 0.4, dtype))
    total, marginals, counts = jax.jit(loop_posterior)(loop, scores.astype(dtype), frames)
    spans = (0, slice(12)), (0, slice(12, 13)), (0, slice(13, 30)), (1, slice(17))
    exact = [forward_backward(*dense(loop, 0.4), scores[span].reshape(-1, 12)) for span in spans]
    tolerance = 1e-9 if dtype is np.float64 else 3e-4
    assert_allclose(total, sum(own[0] for own in exact), rtol=tolerance)
    for span, own in zip(spans, exact, strict=True):
        assert_allclose(marginals[span].reshape(-1, 12), own[1], atol=tolerance)
    assert not marginals[1, 17:].any()
    moves = sum(own[2] for own in exact).reshape(-1, 12, 12).sum(0)
    assert_allclose(counts.bigram, moves[8:, :4], atol=10 * tolerance)
    assert_allclose(counts.stay.ravel(), moves.diagonal(), atol=10 * tolerance)
    assert_allclose(counts.leave.ravel(), moves.sum(1) - moves.diagonal(), atol=10 * tolerance)
    assert_allclose(counts.initial, sum(own[1][0, :4] for own in exact), atol=tolerance)
    value = jax.jit(loop_log_likelihood)(loop, scores.astype(dtype), frames)
    assert_allclose(value, total, rtol=tolerance)


def test_paths_are_the_best_one_or_follow_the_posterior(x64):
    rng, rows = np.random.default_rng(1), 6000
    loop, scores = random_loop(rng, 2, 2), rng.normal(size=(4, 2, 2))
    paths, weights = enumerate_paths(*dense(loop, -0.5), scores.reshape(4, 4))
    given = loop, np.tile(scores, (rows, 1, 1, 1))
    frames = Frames(frame_mask((rows, 4), None), jnp.full((rows, 4), -0.5))
    position, unit = jax.jit(loop_path)(*given, frames)
    assert_array_equal((2 * position + unit)[0], paths[weights.argmax()])
    position, unit = jax.jit(loop_path)(*given, frames, jax.random.key(0))
    counts = np.bincount((2 * position + unit) @ 4 ** np.arange(3, -1, -1), minlength=len(paths))
    possible = weights > -np.inf
    assert chisquare(counts[possible], rows * softmax(weights[possible])).pvalue > 1e-3


@pytest.mark.extended
def test_the_program_is_a_dense_chain_of_weighted_gaussians(x64):
    frames = 3 + 2 * np.random.default_rng(2).normal(size=(6, 2))
    model = PhoneLoop(3, 2, weight=0.5, cue_weight=0.0, blur=0.0, normalize=False)

    @jax.jit
    def draw():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace([frames])
        site = trace["observations"]
        return {name: own["value"] for name, own in trace.items()}, site["fn"].log_prob(
            site["value"]
        )

    own, found = jax.device_get(draw())
    means = own["means"] + own["loadings"] @ own["ivector"][0]
    scores = norm.logpdf(frames[:, None, None], means, np.sqrt(own["variances"])).sum(-1)
    loop = Loop(np.log(own["initial"]), np.log(own["transition"]), *np.log(own["steps"]).T)
    expected = forward_backward(*dense(loop), 0.5 * scores.swapaxes(1, 2).reshape(6, -1))[0]
    # The change of units is no part of what is weighted.
    expected -= 0.5 * len(frames) * np.log(frames.std(0)).sum()
    assert_allclose(found.sum(), expected, rtol=1e-8)


def gliding_units(seed=0):
    """Three units that each glide between two points, from two speakers who lie apart.

    Stays are geometric, as in the model. If none were one frame, a position would be a good unit.
    """
    rng = np.random.default_rng(seed)
    ends = 4 * np.array([[[0, 0], [1, 0]], [[1, 1], [0, 2]], [[-1, 1], [-1, -1]]])
    sequences, truth = [], []
    for speaker in range(6):
        units = np.cumsum(rng.integers(1, 3, 50)) % 3
        cells = np.repeat([(u, p) for u in units for p in (0, 1)], rng.geometric(0.4, 100), 0)
        sequences.append(rng.normal(ends[*cells.T] + 5 * (speaker % 2), 0.5)[:150])
        truth.append(cells[:150, 0])
    return sonorant.load(sequences, groups=list("ababab")), truth


@pytest.mark.parametrize("method", methods("gibbs", among=("svi", "gibbs", "nuts", "guide")))
def test_other_methods_find_the_units(method):
    data, truth = gliding_units()
    short = {"chains": 1, "warmup": 20, "draws": 20} if method in ("gibbs", "nuts") else {}
    fit = sonorant.fit(PhoneLoop(6, 2), data, method, restarts=1, **short)
    assert accuracy(fit.states(), truth) > 0.95


@pytest.mark.extended
def test_it_streams_in_stretches_of_a_speaker(monkeypatch):
    monkeypatch.setattr(PhoneLoop, "most_group_frames", 150)
    monkeypatch.setattr(PhoneLoop, "search_frames", 600)
    data, truth = gliding_units()
    fit = sonorant.fit(PhoneLoop(6, 2), data, restarts=1)
    assert fit.states_used == 3 and accuracy(fit.states(), truth) > 0.95


def test_a_large_group_is_cut_into_equal_stretches():
    lengths, groups = np.array([30, 5, 30, 30, 30, 500]), np.array([0, 1, 0, 0, 0, 2])
    assert in_stretches(lengths, groups, 70).tolist() == [0, 2, 0, 1, 1, 3]


def test_cues_peak_at_the_first_frame_of_a_new_sound():
    frames = np.repeat([[0.0], [3.0], [-1.0]], 10, 0) + np.random.default_rng(0).normal(
        0, 0.01, (30, 1)
    )
    assert sorted(np.argsort(boundary_cues(frames, 3))[-2:]) == [10, 20]


def test_agreement_counts_each_boundary_once():
    data = sonorant.load([np.zeros((40, 1))], frame_rate=100)
    labels = [[Label(0, 0.1, "a"), Label(0.1, 0.2, "b"), Label(0.2, 0.3, "a")]]
    found = agreement(data, [np.repeat([0, 1, 2, 0], [9, 2, 12, 17])], labels)
    assert (found.boundary_precision, found.boundary_recall) == (1 / 3, 1 / 2)
    assert found.table.to_numpy().tolist() == [[16, 0], [1, 1], [3, 9]]
    assert agreement(data, [np.repeat([5, 2, 5], [10, 10, 20])], labels).phone_nmi == 1


def test_wide_features_are_projected_and_keep_their_rate(tmp_path):
    rng = np.random.default_rng(3)
    axes = rng.normal(size=(3, 200))
    for length in 80, 90:
        frames = rng.normal(size=(length, 3)) @ axes + rng.normal(0, 0.01, (length, 200))
        np.save(tmp_path / f"{length}.npy", frames)
    data = sonorant.load(tmp_path, frame_rate=50).normalized()
    assert data.num_features == 64 and PhoneLoop().adapt(data)[0].positions == 2
    leading = data.front_end.projection[:, :3]
    assert_allclose(axes @ leading @ leading.T, axes, atol=0.01)


def test_pauses_become_one_frame_whatever_their_noise():
    rng, audio = np.random.default_rng(4), AudioFeatures(rate=8000)
    tone = np.sin(np.arange(16000) * 0.6) * (np.arange(16000) // 4000 % 2)
    noises = 0.003 * rng.normal(size=16000), 0.003 * np.diff(rng.normal(size=16001)) * 4
    frames = tuple(audio.of_recording(tone + noise, 8000)[0] for noise in noises)
    settings = LoadSettings(audio)
    first, second = sonorant.Dataset(
        frames, ("a", "b"), audio.columns, settings=settings
    ).normalized()
    assert_array_equal(first[5:35], second[5:35])
    assert abs(first[70] - first[20]).max() > 1


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    write_language(folder / "audio", seed=1, recordings=4)
    arguments = "--groups", "folder", "--restarts", 1, "--out", folder / "run"
    return folder, run("fit", "phone-loop", folder / "audio", *arguments)


@pytest.mark.extended
def test_the_commands_find_and_show_the_sounds_of_a_language(language):
    folder, said = language
    assert re.search(r"States in use: \d+, in one fit", said)
    given = folder / "run", folder / "audio"
    figures = json.loads(run("score-units", *given, "--labels", given[1], "--json"))
    assert 8 <= figures["units"] <= 13 and figures["phone_nmi"] > 0.8
    assert figures["boundary_f"] > 0.9 and figures["speaker_nmi"] < 0.05
    run("segment", *given, "--format", "transcript", "--out", folder / "text.csv")
    words = pd.read_csv(folder / "text.csv").text.str.split().str.len()
    assert len(words) == 12 and abs(words.median() - 30) <= 2
    run("report", given[0], "--out", folder / "units.html")
    clips = re.findall(r"audio/flac;base64,([^\"]+)", (folder / "units.html").read_text())
    assert len(clips) == figures["units"]
    sounds = [soundfile.read(io.BytesIO(b64decode(clip)))[0] for clip in clips]
    peaks = np.array([abs(np.fft.rfft(own, 64000)).argmax() / 4 for own in sounds])
    assert (peaks > 5000).any() and (peaks < 900).sum() >= 5, "an s, and the five vowels"


@pytest.mark.extended
def test_a_saved_loop_reads_plain_features_as_it_did_the_recordings(language):
    fit = sonorant.load_fit(language[0] / "run")
    plain = sonorant.load(language[0] / "audio", groups="folder")
    for source in plain, language[0] / "audio":
        assert_array_equal(fit.load(source)[5], fit.data[5])
    with pytest.raises(ValueError, match="has 7 features, but the fit has 39"):
        fit.states([np.zeros((50, 7))])


def test_reference_labels_may_put_the_phone_first(tmp_path):
    (tmp_path / "sequence 0.txt").write_text("SIL 0.0 0.25\nÁ 0.25 0.4\n", encoding="utf-8")
    found = reference_labels(tmp_path, sonorant.load([np.zeros((40, 1))] * 2))
    assert found == [[Label(0, 0.25, "sil"), Label(0.25, 0.4, "Á")], None]
