"""Programs that are shared between sizes and kept between processes change no result."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import base_data

import sonorant
from sonorant.inference import padding
from sonorant.models import GaussianHMM
from sonorant.runtime import compiled

pytestmark = pytest.mark.usefixtures("quick_compile")

FIT = """
import jax, numpy as np, sonorant
from sonorant.models import GaussianHMM
compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **about: compiled.extend([about] * ("backend_compile" in event))
)
data = np.random.default_rng(0).normal(size=(200, 9))
print(sonorant.fit(GaussianHMM({}), data, "em").score()[0], len(compiled))
"""


@pytest.mark.parametrize(
    ("method", "emission", "gaps"),
    [("em", "full", True), ("vi", "full", False), ("vi", "diagonal", True)],
)
@pytest.mark.extended
def test_spare_states_and_features_change_no_result(method, emission, gaps, monkeypatch):
    frames, model = base_data()[0].copy(), GaussianHMM(3, emission)
    if gaps:
        frames[5], frames[::7, 0] = np.nan, np.nan
    shared = sonorant.fit(model, frames, method)
    assert padding.Padding.of(shared.program, len(frames))[1:] == (3, frames.shape[1])
    scores, marginals = shared.score(), shared.marginals()[0]
    monkeypatch.setattr(padding, "MOST_VALUES", -1)
    exact = sonorant.fit(model, frames, method)
    assert_allclose(shared.objective, exact.objective, atol=1e-6)
    assert_allclose(scores, exact.score(), atol=1e-6)
    assert_allclose(marginals, exact.marginals()[0], atol=1e-6)
    for name, values in exact.parameters.items():
        assert_allclose(shared.parameters[name], values, atol=1e-6)


@pytest.mark.extended
def test_another_process_compiles_nothing_and_repairs_a_damaged_program(
    tmp_path, child_environment
):
    environment = {name: own for name, own in child_environment.items() if "CACHE" not in name}

    def run(states):
        printed = subprocess.check_output(
            [sys.executable, "-c", FIT.format(states)],
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
        )
        return np.array(printed.split(), float)

    score, compiled = run(2)
    assert compiled > 0
    assert run(5)[1] == 0
    damaged = min(tmp_path.rglob("*.program"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert run(2).tolist() == [score, 1]


def test_a_loaded_program_gives_arrays_like_any_others(tmp_path):
    values, path = np.ones((3, 5), np.float32), tmp_path / "double.program"
    compiled._store(path, jax.jit(lambda x: 2 * x).lower(values).compile())
    doubled = compiled._load(path)(values)
    assert jax.typeof(doubled) == jax.typeof(jax.numpy.asarray(values))
