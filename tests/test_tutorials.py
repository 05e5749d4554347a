"""The tutorials run as written, on local copies of their data, and reach their stated results."""

import shutil

import matplotlib
import numpy as np
import pytest
from test_docs import ROOT, run_examples

from sonorant.data import corpora as downloads

pytestmark = [
    pytest.mark.extended,
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


@pytest.fixture
def follow(corpora, tmp_path, monkeypatch):
    """Runs a tutorial, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(downloads, "fetch", lambda download: corpora / download.name)
    for path in (corpora / "series/elk.csv", *(corpora / "mocap6").glob("*.csv")):
        shutil.copy(path, tmp_path)
    matplotlib.use("agg")

    return lambda name: run_examples(ROOT / f"docs/tutorials/{name}.md", "python")


def test_units_follow_phones_and_not_speakers(follow):
    found = follow("sounds")["found"]
    assert found.phone_nmi > 0.5 > 0.1 > found.speaker_nmi
    assert found.boundary_recall > 0.75


def test_womens_formants_are_higher(follow):
    study = follow("vowels")
    assert 1.05 < study["low"] < study["high"] < 1.27


@pytest.mark.extended
@pytest.mark.exhaustive
def test_elk_far_from_water_stop_travelling(follow):
    study = follow("covariates")
    table = study["table"]
    assert study["fit"].converged
    means = [table["mean"][f"step.means[{state}]"] for state in (0, 1)]
    resting, travelling = np.argsort(means)
    # moveHMM, with no random effects, gives 0.355 and 3.36 km.
    assert np.allclose(sorted(means), [0.355, 3.36], rtol=0.2)
    assert table.low[f"transition_slopes[{travelling}, {resting}, dist_water]"] > 0


@pytest.mark.extended
@pytest.mark.exhaustive
def test_movements_predict_better_than_poses(follow):
    order = [row.run for row in follow("comparison")["ranking"]]
    assert (order[0], order[-1]) == ("autoregressive HMM", "HMM")


def test_the_economy_calmed_in_1984(follow):
    study = follow("own-program")
    assert study["fit"].converged
    assert 1982 < study["table"].low["change"] < 1984.5 < study["table"].high["change"] < 1987
