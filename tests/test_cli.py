"""The commands, and the saved fits that pass between them."""

import json
import subprocess
import sys

import arviz
import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from oracles import accuracy, base_data, rotations
from praatio import textgrid
from typer.testing import CliRunner

import sonorant
from sonorant.cli import app
from sonorant.models import GaussianHMM

FRAMES, LABELS = base_data()
pytestmark = pytest.mark.usefixtures("quick_compile")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def fit():
    return sonorant.fit(GaussianHMM(3), np.split(FRAMES, 10))


@pytest.mark.extended
@pytest.mark.exhaustive
def test_the_demo_finds_five_states(tmp_path):
    assert "Stick-breaking HMM: 5 states" in run("demo", "--out", tmp_path)
    assert (tmp_path / "hinton.png").read_bytes().startswith(b"\x89PNG")


def test_fit_segment_and_score_on_audio(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(16000) / 8000
    for name in ("a/take", "b/take"):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        tone = np.sin(2 * np.pi * 440 * time) * (time % 1 > 0.5)
        soundfile.write(
            tmp_path / "in" / f"{name}.wav", 0.3 * tone + 0.01 * rng.normal(size=16000), 8000
        )
    inputs, folder = tmp_path / "in", tmp_path / "run"
    run(
        "fit",
        "hmm",
        inputs,
        "--out",
        folder,
        "--states",
        2,
        "--emission",
        "diagonal",
        "--features",
        "log-mel",
    )
    summary = json.loads((folder / "summary.json").read_text())
    assert [summary[key] for key in ("model", "method", "converged", "states_used")] == [
        "hmm",
        "vi",
        True,
        2,
    ]
    run("segment", folder, inputs, "--out", tmp_path / "states.csv")
    table = pd.read_csv(tmp_path / "states.csv")
    assert list(table) == ["sequence", "frame", "time", "state", "probability"]
    assert accuracy(table.state, (table.time % 1 > 0.5).astype(int)) > 0.95
    run("segment", folder, inputs, "--out", tmp_path / "grids", "--format", "textgrid")
    tier = textgrid.openTextgrid(str(tmp_path / "grids/b/take.TextGrid"), False).getTier("state")
    assert_allclose([entry.end for entry in tier.entries], [0.5, 1, 1.5, 2], atol=0.03)
    score = json.loads(run("score", folder, inputs, "--json"))
    assert score["frames"] == len(table)
    assert_allclose(score["log_likelihood"], sonorant.load_fit(folder).score().sum())
    with pytest.raises(FileExistsError, match="already exists"):
        run("segment", folder, inputs, "--out", tmp_path / "states.csv")


@pytest.mark.extended
@pytest.mark.exhaustive
def test_a_switching_lds_from_a_long_table_whose_names_stay_text(tmp_path):
    frames, regimes = rotations(0)
    table, folder = tmp_path / "=sum.csv", tmp_path / "run"
    pd.DataFrame(frames, columns=list("abcd")).assign(trial="../up").to_csv(table, index=False)
    run(
        "fit",
        "slds",
        table,
        "--out",
        folder,
        "--states",
        2,
        "--state-dim",
        2,
        "--sequence-column",
        "trial",
    )
    run("segment", folder, table, "--out", tmp_path / "states.csv")
    states = pd.read_csv(tmp_path / "states.csv")
    assert states.sequence[0] == "'=sum/../up"
    assert accuracy(states.state, regimes) > 0.99
    with pytest.raises(ValueError, match="cannot name a file"):
        run("segment", folder, table, "--out", tmp_path / "grids", "--format", "textgrid")


def test_bad_input_ends_in_one_message(tmp_path):
    (tmp_path / "broken.wav").write_text("not audio")
    command = [
        sys.executable,
        "-m",
        "sonorant",
        "fit",
        "stick-breaking-hmm",
        tmp_path,
        "--out",
        tmp_path / "run",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "broken.wav: cannot be read as audio" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hmm", "--states", 0], "num_states must be"),
        (["lds", "--states", 2], "lds does not take --states"),
        (["hnn"], "choose from hmm"),
    ],
)
def test_wrong_options_are_named(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        run("fit", *arguments, tmp_path, "--out", tmp_path / "run")


def test_a_saved_fit_opens_whole(fit, tmp_path):
    fit.save(tmp_path / "run")
    opened = sonorant.load_fit(tmp_path / "run")
    assert (opened.model, opened.summary(), opened.settings) == (
        fit.model,
        fit.summary(),
        fit.settings,
    )
    assert_array_equal(opened.score(), fit.score())
    assert_array_equal(opened.draws(5)["means"], fit.draws(5)["means"])


def test_only_a_fit_is_overwritten_and_only_when_asked(fit, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    fit.save(folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="already exists"):
        fit.save(folder)
    with pytest.raises(FileExistsError, match="is not a saved fit"):
        fit.save(tmp_path, overwrite=True)
    fit.save(folder, overwrite=True)

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        fit.save(folder, overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine"
    assert sonorant.load_fit(folder).objective == fit.objective
    assert list(tmp_path.iterdir()) == [folder]


def test_damaged_and_newer_fits_are_refused(fit, tmp_path):
    fit.save(tmp_path / "run")
    (tmp_path / "run/posterior.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="cannot be opened as a saved fit"):
        sonorant.load_fit(tmp_path / "run")
    (tmp_path / "run/fit.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="upgrade sonorant"):
        sonorant.load_fit(tmp_path / "run")


@pytest.mark.extended
@pytest.mark.exhaustive
def test_arviz_reads_a_fit(fit):
    tree = fit.to_arviz(400)
    assert tree.posterior["means"].dims == ("chain", "draw", "state", "feature")
    assert_allclose(
        arviz.summary(tree, var_names="means", round_to="none")["mean"],
        fit.parameters["means"].ravel(),
        atol=0.03,
    )
    assert_allclose(
        tree.log_likelihood["observations"].mean(("chain", "draw")), fit.score(), atol=2
    )
