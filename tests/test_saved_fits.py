"""Fits saved in every released format open, and say what they said. Never rewrite the fixtures."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sonorant

FOLDERS = sorted((Path(__file__).parent / "saved_fits").glob("format-*/*"))
pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(own, marks=[pytest.mark.extended] * ("format-2" in own.parts))
        for own in FOLDERS
    ],
    ids=lambda folder: f"{folder.parent.name}-{folder.name}",
)
def test_an_old_fit_opens_whole(folder):
    fit, expected = sonorant.load_fit(folder), json.loads((folder / "expected.json").read_text())
    summary, saved = json.loads(json.dumps(fit.summary())), (folder / "summary.json").read_text()
    # Format 1 also gave a distribution of the states in use where no chains agreed on one.
    unfounded = {} if fit.states_used_posterior else {"states_used_posterior": {}}
    assert summary == summary | json.loads(saved) | unfounded
    assert_allclose(fit.score(), expected.pop("score"), rtol=1e-6)
    for name, values in expected.items():
        assert_allclose(fit.parameters[name], values, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_an_old_tube_fit_opens_whole(version):
    folder = Path(__file__).parent / f"saved_fits/acoustic-tube-{version}"
    fit = sonorant.load_fit(folder)
    (analysis,) = fit
    expected = json.loads((folder / "expected.json").read_text())
    assert analysis.recording.length == expected.pop("samples")
    for check, drawn in zip(fit.checks, expected.pop("drawn_f2", []), strict=True):
        assert_allclose(check.draws["f2"], drawn, rtol=1e-5)
    for name, values in expected.items():
        assert_allclose(analysis[name], np.array(values, float), rtol=1e-5)


@pytest.mark.extended
def test_fits_open_with_no_model_imported():
    program = "import sys, sonorant; [*map(sonorant.load_fit, sys.argv[1:])]"
    subprocess.run([sys.executable, "-c", program, *FOLDERS], check=True)
