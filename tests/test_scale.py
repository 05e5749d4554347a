"""Fits that are batched, streamed or interrupted, against the plain fit."""

import errno
import itertools
import warnings
from contextlib import suppress
from functools import partial

import jax
import numpy as np
import pytest
from tiers import methods

import sonorant
from sonorant.data import scratch
from sonorant.data.synthetic import FIVE_STATES
from sonorant.inference.drivers import ascent
from sonorant.inference.fitting import make_job
from sonorant.inference.jobs import sharing_programs
from sonorant.inference.program.program import Program
from sonorant.inference.stream import divide
from sonorant.models import (
    DirichletTransitions,
    GaussianHMM,
    StickBreakingHMM,
    StickyHDPHMM,
    SupervectorHMM,
)
from sonorant.runtime import checkpoint
from sonorant.runtime.lanes import heavy_step
from sonorant.runtime.parallel import CAPACITY, Capacity, side_by_side
from sonorant.runtime.resumable import setting

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
HMM = GaussianHMM(2, "diagonal")
SHORT = {"chains": 2, "warmup": 20, "draws": 60, "restarts": 2}


def two_levels(seed, count=8, frames=48):
    rng = np.random.default_rng(seed)
    paths = np.cumsum(rng.random((count, frames)) < 0.1, 1) % 2
    return list(3.0 * paths[..., None] + rng.normal(size=(count, frames, 2)))


def by_level(fit):
    return np.sort(fit.parameters["means"], 0)


def assert_same(first, second, rtol=0.0):
    np.testing.assert_allclose(first.trace, second.trace, rtol=rtol)
    for name, values in first.parameters.items():
        np.testing.assert_allclose(second.parameters[name], values, rtol=100 * rtol)


@pytest.mark.parametrize("width", [None, 3])
@pytest.mark.extended
def test_many_fits_are_the_fits_made_alone(width):
    datasets = {f"speaker {n}": two_levels(n) for n in range(5)}
    fits = sonorant.fit_many(HMM, datasets, "vi", range(5), lanes=width, restarts=2)
    assert list(fits) == list(datasets)
    for seed, (name, data) in enumerate(datasets.items()):
        assert_same(fits[name], sonorant.fit(HMM, data, "vi", seed, restarts=2, lanes=1), 1e-9)


def test_lanes_of_any_length_and_precision_get_their_own_results():
    third = heavy_step(lambda value: value / 3)

    def divided(times):
        with jax.enable_x64(times % 2 == 1):
            value = np.array(81.0 + times)
            for _ in range(times):
                value = third(value)
            return value

    with setting(CAPACITY, Capacity(3, fused=True)):
        found = side_by_side([partial(divided, times) for times in range(6)])
        with pytest.raises(TypeError, match="unsupported operand"):
            side_by_side([partial(divided, 9), partial(third, "text")])
    np.testing.assert_allclose(found, (81 + np.arange(6)) / 3 ** np.arange(6), rtol=1e-6)
    assert [value.dtype for value in found[1:3]] == [np.float64, np.float32]


@pytest.mark.extended
@pytest.mark.exhaustive
def test_chains_in_lanes_are_the_chains_in_turn():
    fits = [sonorant.fit(HMM, two_levels(0), "gibbs", lanes=n, **SHORT) for n in (1, 2)]
    assert_same(*fits, 1e-7)
    assert not np.array_equal(*fits[0].trace)


@pytest.mark.extended
def test_other_priors_and_lengths_share_one_program(monkeypatch):
    traces, original = [], ascent._swept
    monkeypatch.setattr(ascent, "_swept", lambda *a: traces.append(1) or original(*a))
    models = [
        GaussianHMM(2, "diagonal", DirichletTransitions(stickiness=s)) for s in (0.0, 30.0, 900.0)
    ]
    datasets = [two_levels(0, count, frames) for count, frames in [(8, 48), (5, 31), (7, 20)]]
    fits = sonorant.fit_many(models, datasets, restarts=1, lanes=1)
    assert len(traces) == 1
    assert [fit.model for fit in fits] == models
    assert_same(fits[2], sonorant.fit(models[2], datasets[2], restarts=1), 1e-9)


@pytest.mark.parametrize(
    "model",
    [
        StickBreakingHMM(3),
        StickyHDPHMM(3, "ar"),
        SupervectorHMM(2),
        GaussianHMM(2, "full", "explicit-durations"),
    ],
    ids=lambda model: model.name,
)
def test_every_real_prior_setting_can_vary_within_one_program(model):
    other = jax.tree.map(lambda leaf: leaf + 0.01 if isinstance(leaf, float) else leaf, model)
    jobs = sharing_programs([make_job(one, two_levels(0), None, 0) for one in (model, other)])
    assert all(job.traced for job in jobs)


@pytest.mark.extended
def test_a_failed_fit_is_named_or_left_in_place():
    stuck = {"transition": np.eye(2)}
    labels = [np.arange(48) % 2] + [None] * 7
    with pytest.raises(FloatingPointError, match="This was fit 'a'"):
        sonorant.fit_many(HMM, {"a": two_levels(0)}, frozen=stuck, labels=labels)
    fits = sonorant.fit_many(HMM, [two_levels(0)], frozen=stuck, labels=labels, keep_going=True)
    assert isinstance(fits[0], FloatingPointError)
    with pytest.raises(ValueError, match="2 seeds for 3 fits"):
        sonorant.fit_many([HMM] * 3, [two_levels(0)], seeds=[0, 1])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("model", [HMM, SupervectorHMM(2)], ids=["packed", "grouped"])
def test_parts_hold_every_sequence_once_in_few_shapes(model, seed):
    rng = np.random.default_rng(seed)
    lengths = np.exp(rng.uniform(0, 8, 400)).astype(int)
    data = sonorant.load([np.zeros(n) for n in lengths], groups=rng.integers(40, size=400))
    parts = divide(Program.of(*model.adapt(data)), data, 100_000)
    assert sorted(np.concatenate([indices for indices, _ in parts])) == list(range(400))
    assert len({packing.shape for _, packing in parts}) <= 7 < len(parts)
    for indices, packing in parts:
        assert packing.batch(data[indices].sequences, float).valid.sum() == lengths[indices].sum()
    if model.groups:
        assert sum(len(data[indices].group_names) for indices, _ in parts) == 40


# 128 bytes a frame, so that a part holds 8 of the 160 sequences.
LITTLE = 384 * 16 * 128 / 1e9


@pytest.mark.parametrize("method", methods(quick=["vi", "svi"], among=["vi", "svi", "gibbs"]))
@pytest.mark.extended
def test_a_streamed_fit_finds_the_posterior_of_all_the_data(method):
    data = two_levels(1, 160)
    whole = sonorant.fit(HMM, data, tolerance=1e-9, restarts=1)
    settings = {"vi": {"tolerance": 1e-9}, "svi": {}, "gibbs": SHORT | {"draws": None}}[method]
    streamed = sonorant.fit(HMM, data, method, memory=LITTLE, **settings)
    assert streamed.converged
    assert streamed.occupancy.sum() == pytest.approx(160 * 48)
    tolerance = 1e-4 if method == "vi" else 0.02
    np.testing.assert_allclose(by_level(streamed), by_level(whole), atol=tolerance)
    if method == "gibbs":
        spreads = [fit.draws()["means"].std((0, 1)).mean() for fit in (streamed, whole)]
        assert spreads[0] == pytest.approx(spreads[1], rel=0.25)
    else:
        assert streamed.objective == pytest.approx(whole.objective, abs=20 * tolerance**0.5)


def test_frames_past_the_limit_stay_on_disk(tmp_path, monkeypatch):
    data = two_levels(0)
    for index, frames in enumerate(data):
        np.save(tmp_path / f"{index}.npy", frames)
    files = sorted(tmp_path.glob("*.npy"))
    monkeypatch.setattr(scratch, "MOST_BYTES_IN_MEMORY", 2000)
    loaded = sonorant.load(files)
    assert [frames.flags.writeable for frames in loaded] == [True] * 2 + [False] * 6
    fit = sonorant.fit(HMM, loaded, restarts=2)
    fit.save(tmp_path / "run")
    again = sonorant.load_fit(tmp_path / "run")
    assert not again.data[0].flags.writeable
    np.testing.assert_array_equal(again.data.sequences, data)

    whole = fit.score()
    monkeypatch.setattr("sonorant.inference.resources._GIGABYTES_ON_CPU", 128 * 16 * 48 / 1e11)
    np.testing.assert_allclose(again.score(), whole)


def test_the_feature_cache_follows_the_files(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5.0))
    for _ in range(2):
        assert sonorant.load(tmp_path / "a.npy", cache=tmp_path / "cache")[0].sum() == 10
    assert len(list((tmp_path / "cache").iterdir())) == 1
    np.save(tmp_path / "a.npy", np.ones(5))
    assert sonorant.load(tmp_path / "a.npy", cache=tmp_path / "cache")[0].sum() == 5


def interrupting(monkeypatch, every):
    """Stop a fit after each `every` checkpoints. Returns the list that counts them."""
    turns, original = [], checkpoint.Checkpoint._on_turn

    def on_turn(self):
        original(self)
        turns.append(1)
        if len(turns) % every == 0:
            raise SystemExit

    monkeypatch.setattr(checkpoint.Checkpoint, "_on_turn", on_turn)
    return turns


@pytest.mark.parametrize(
    ("model", "data", "method", "settings"),
    [
        (StickBreakingHMM(6, "diagonal"), FIVE_STATES.sample(seed=0)[0][:8], "vi", {"restarts": 2}),
        (HMM, two_levels(0), "gibbs", SHORT),
        (HMM, two_levels(1, 160), "svi", {"memory": LITTLE, "restarts": 1}),
        (HMM, two_levels(1, 160), "gibbs", SHORT | {"memory": LITTLE, "warmup": 0, "draws": 5}),
    ],
    ids=["moves", "gibbs", "streamed-svi", "streamed-gibbs"],
)
@pytest.mark.extended
def test_a_fit_stopped_at_any_turn_resumes(model, data, method, settings, tmp_path, monkeypatch):
    expected = sonorant.fit(model, data, method, **settings)
    interrupting(monkeypatch, 3)
    for attempt in itertools.count():
        assert attempt < 400
        with suppress(SystemExit):
            options = {"checkpoint": tmp_path, "checkpoint_seconds": 0}
            resumed = sonorant.fit(model, data, method, **options, **settings)
            break
    assert attempt > 2
    assert_same(resumed, expected)
    assert resumed.diagnostics == expected.diagnostics


def test_only_its_own_checkpoint_is_picked_up(tmp_path, monkeypatch):
    def fit(data, **settings):
        with warnings.catch_warnings(record=True, action="always") as notices:
            result = sonorant.fit(HMM, data, checkpoint=tmp_path, restarts=2, **settings)
        return result, " ".join(str(notice.message) for notice in notices)

    data = two_levels(0)
    first, said = fit(data)
    assert not said and "Resuming" in fit(data)[1]
    (path,) = tmp_path.iterdir()
    nudged = [frames + 1e-9 * (index == 3) for index, frames in enumerate(data)]
    assert not fit(nudged)[1] and not fit(data, seed=1)[1] and not fit(data, tolerance=0.1)[1]

    path.write_bytes(path.read_bytes()[:300])
    again, said = fit(data)
    assert "damaged" in said
    assert_same(again, first)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(checkpoint, "write_member", full)
    again, said = fit(data)
    assert "No space left" in said and path.read_bytes() == before
    assert_same(again, first)


def test_a_fit_beyond_the_machine_is_refused_at_once():
    data = sonorant.Dataset((np.random.default_rng(0).normal(size=(3_000_000, 1)),), ("long",))
    with pytest.raises(MemoryError, match="longest sequence has 3,000,000 frames"):
        sonorant.fit(GaussianHMM(4096, "mixture"), data)
