"""Sweeps, and fits over real processes: killed, on a Dask cluster, and sharded."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import sonorant
from sonorant.cli import app
from sonorant.models import GaussianHMM, SupervectorHMM
from sonorant.sweeps import running
from sonorant.sweeps.spec import read_spec

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
SPEC = """inputs = ["data"]
folds = 2
seeds = [0, 1]

[[models]]
model = "hmm"
states = [1, 2]
emission = "diagonal"
restarts = 1
"""
FIT = ["fit", "hmm", "data", "--states", "2", "--emission", "diagonal"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sweeps"), np.random.default_rng(0)
    (folder / "data").mkdir()
    for index in range(5):
        path = np.cumsum(rng.random(48) < 0.1) % 2
        np.save(folder / f"data/{index}.npy", 3.0 * path[:, None] + rng.normal(size=(48, 2)))
    (folder / "spec.toml").write_text(SPEC)
    return folder


@pytest.fixture(scope="module")
def finished(folder):
    return sonorant.sweep(folder / "spec.toml", folder / "out")


@pytest.fixture
def start(folder, child_environment):
    """Starts a module as a process, which does not outlive the test."""
    started = []

    def start(module, *arguments):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        options = {"cwd": folder, "env": child_environment, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def succeeds(process):
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 0, said
    return said


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


@pytest.mark.extended
def test_a_sweep_ranks_as_compare_does(folder, finished):
    assert [ranking.run.count("states=2") for ranking in finished.comparison] == [1, 1, 0, 0]
    fits = {name: sonorant.load_fit(path) for name, path in finished.fits.items()}
    expected = {r.run: r[1:3] for r in sonorant.compare(fits, method="k-fold", folds=2)}
    for row in json.loads((folder / "out/comparison.json").read_text()):
        assert (row["elpd"], row["se"]) == pytest.approx(expected[row["run"]])


def test_a_failure_is_recorded_and_only_it_is_tried_again(folder, finished, tmp_path, monkeypatch):
    scored, calls = running._scored, []

    def failing(plan, index, fit):
        if index == 1:
            raise FloatingPointError("planted")
        return scored(plan, index, fit)

    monkeypatch.setattr(running, "_scored", failing)
    assert len(sonorant.sweep(folder / "spec.toml", tmp_path).comparison) == 3
    ((name, cause),) = json.loads((tmp_path / "failures.json").read_text()).items()
    assert name.endswith("states=1,seed=0, fold 1") and "planted" in cause

    monkeypatch.setattr(running, "_scored", lambda *a: calls.append(a[1]) or scored(*a))
    again = sonorant.sweep(folder / "spec.toml", tmp_path)
    assert (calls, again.failures, again.comparison) == ([1], {}, finished.comparison)


def test_held_out_data_is_scored_and_other_fits_are_kept(folder, finished, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    np.save(tmp_path / "test.npy", np.random.default_rng(1).normal(size=(48, 2)))
    (tmp_path / "spec.toml").write_text(SPEC.replace("folds = 2", 'held_out = "test.npy"'))
    best = sonorant.sweep(tmp_path / "spec.toml", tmp_path / "out").comparison[0]
    expected = sonorant.load_fit(finished.fits[best.run]).score(tmp_path / "test.npy").sum()
    assert (best.method, best.elpd) == ("held-out", pytest.approx(expected))

    (tmp_path / "data/0.npy").unlink()
    with pytest.raises(FileExistsError, match="other data or settings"):
        sonorant.sweep(tmp_path / "spec.toml", tmp_path / "out")
    with pytest.raises(FileExistsError, match="is not a sweep"):
        sonorant.sweep(tmp_path / "spec.toml", tmp_path / "data", overwrite=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("states", "staets", "no key 'staets'; did you mean 'states'"),
        ("seeds", "sedes", "no key 'sedes'; did you mean 'seeds'"),
        ("restarts", "folds", "above the first"),
        ("restarts", "chains", "vi has no setting 'chains'"),
        ("restarts", "States", "states twice"),
        ('"hmm"', '"hm"', "no model 'hm'"),
        ('"hmm"', "hmm", "line 6.*straight quotes"),
        ("[1, 2]", "[1, 2.5]", "whole number"),
        ("[1, 2]", "[]", "states is an empty list"),
        ("[0, 1]", str(list(range(60_000))), "limit is 100,000"),
    ],
    ids=range(10),
)
def test_a_mistake_in_the_spec_is_named_before_anything_runs(old, new, message, tmp_path):
    (tmp_path / "spec.toml").write_text(SPEC.replace(old, new))
    with pytest.raises(ValueError, match=f"spec.toml: .*{message}"):
        sonorant.sweep(tmp_path / "spec.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_spec_reads_the_same_however_it_is_typed(folder):
    typed = SPEC.replace("states", "Num-States").replace('"hmm"', '" HMM"').replace("\n", " \r\n")
    typed = typed.replace("folds = 2", 'FOLDS="2"')
    (folder / "typed.toml").write_bytes(typed.encode("utf-8-sig"))
    assert read_spec(folder / "typed.toml") == read_spec(folder / "spec.toml")


@pytest.mark.extended
def test_a_dask_cluster_that_loses_a_worker_gives_the_same(folder, finished, start, free_port):
    address, dask = f"tcp://127.0.0.1:{free_port}", "distributed.cli.dask_"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    start(dask + "scheduler", "--port", free_port, *local)
    worker = [dask + "worker", address, "--nthreads", 1, "--no-nanny", *local]
    first = start(*worker)
    sweep = start("sonorant", "sweep", "spec.toml", "--out", "remote", "--scheduler", address)
    wait_for(lambda: any(folder.glob("remote/scores/*.json")), sweep)
    first.kill()
    start(*worker)
    succeeds(sweep)
    rows = json.loads((folder / "remote/comparison.json").read_text())
    assert {row["run"]: row["elpd"] for row in rows} == pytest.approx(
        {ranking.run: ranking.elpd for ranking in finished.comparison}
    )


@pytest.mark.extended
def test_a_killed_command_resumes(folder, start):
    settings = {"chains": 2, "draws": 2000, "restarts": 1}
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    command = ["sonorant", *FIT, "--method", "gibbs", *flags, "--out", "killed"]
    process = start(*command, "--checkpoint-seconds", 0)
    files = lambda: folder.glob("killed.checkpoint/*.npz")  # noqa: E731
    wait_for(lambda: any(path.stat().st_size > 50_000 for path in files()), process)
    process.kill()
    process.wait()
    assert not (folder / "killed").exists()
    assert "Resuming" in succeeds(start(*command))
    expected = sonorant.fit(GaussianHMM(2, "diagonal"), folder / "data", "gibbs", **settings)
    np.testing.assert_array_equal(sonorant.load_fit(folder / "killed").trace, expected.trace)
    assert not (folder / "killed.checkpoint").exists()


def assert_equal_within_rounding(path, expected):
    found = sonorant.load_fit(path)
    np.testing.assert_allclose(found.trace, expected.trace, rtol=1e-9)
    np.testing.assert_allclose(found.parameters["means"], expected.parameters["means"], 1e-6, 1e-9)


@pytest.mark.extended
def test_three_devices_give_the_fit_of_one(folder, start):
    command = ["fit", "supervector-hmm", "data", "--states", 2, "--rank", 1, "--restarts", 1]
    process = start("sonorant", *command, "--devices", 3, "--out", "sharded")
    expected = sonorant.fit(SupervectorHMM(2, 1), folder / "data", restarts=1)
    succeeds(process)
    assert_equal_within_rounding(folder / "sharded", expected)


@pytest.mark.extended
def test_two_processes_give_the_draws_of_one(folder, start, free_port):
    command = ["sonorant", *FIT, "--method", "gibbs", "--out", "shared"]
    command += ["--chains", 1, "--warmup", 0, "--draws", 25, "--restarts", 1]
    command += ["--checkpoint-seconds", 0, "--coordinator", f"127.0.0.1:{free_port}"]
    processes = [start(*command, "--processes", 2, "--process-id", n) for n in (0, 1)]
    settings = {"chains": 1, "warmup": 0, "draws": 25, "restarts": 1}
    expected = sonorant.fit(GaussianHMM(2, "diagonal"), folder / "data", "gibbs", **settings)
    for process in processes:
        succeeds(process)
    assert_equal_within_rounding(folder / "shared", expected)


def test_a_rerun_keeps_its_own_fit_and_refuses_another(folder, tmp_path):
    def run(*more):
        command = [*FIT[:2], folder / "data", *FIT[3:], "--restarts", 1, "--out", tmp_path, *more]
        return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)

    run()
    saved = (tmp_path / "posterior.npz").stat()
    with pytest.warns(sonorant.SonorantWarning, match="this very fit"):
        run()
    with pytest.raises(FileExistsError, match="already exists"):
        run("--seed", 1)
    assert (tmp_path / "posterior.npz").stat().st_ino == saved.st_ino
