"""HMMs with explicit durations."""

import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import sonorant
from sonorant.data.batch import Packing
from sonorant.data.encoding import identity
from sonorant.inference.problem import Problem
from sonorant.inference.program.program import Program
from sonorant.models import Categorical, ExplicitDurations, GaussianHMM, SwitchingLDS

pytestmark = pytest.mark.usefixtures("x64", "quick_compile")


def enumerated(chances, symbols):
    """Every path of states, with each visit's duration looked up."""
    initial, transition, durations, emission = chances
    total = 0
    for path in map(np.array, itertools.product(range(3), repeat=len(symbols))):
        visits = [(state, len(list(run))) for state, run in itertools.groupby(path)]
        chance = initial[path[0]] * emission[path, symbols].prod()
        for index, (state, length) in enumerate(visits):
            renewals, rest = divmod(length - 1, 2)
            chance *= durations[state, 2] ** renewals
            if index + 1 < len(visits):
                chance *= durations[state, rest] * transition[state, visits[index + 1][0]]
            else:
                chance *= durations[state, rest:].sum()
        total += chance
    return np.log(total)


@pytest.mark.extended
def test_packed_sequences_equal_enumeration_and_draws_have_the_expected_statistics():
    rng, names = np.random.default_rng(0), ("initial", "transition", "durations", "probabilities")
    chances = [rng.dirichlet(np.ones(3), shape) for shape in ((), 3, 3, 3)]
    chances[1] *= 1 - np.eye(3)
    chances[1] /= chances[1].sum(1, keepdims=True)
    with np.errstate(divide="ignore"):
        features = dict(zip(names, map(np.log, chances), strict=True))
    data = [rng.integers(3, size=(length, 1)) for length in (5, 1, 3)]
    packing = Packing((2, 7), np.array([0, 0, 1]), np.array([0, 5, 0]), np.array([5, 1, 3]))
    model = GaussianHMM(3, Categorical(3), ExplicitDurations(2))
    problem = Problem(Program.of(model, identity(1)), packing.batch(data, float))

    @eqx.filter_jit
    def run(problem, features):
        process, keys = problem.process(features), jax.random.split(jax.random.key(0), 4000)
        drawn = jax.lax.map(
            lambda k: problem.assigned_statistics(
                features, process.draw(k, problem.batch, None)[0]
            ),
            keys,
        )
        exact = problem.expected_statistics(features, None)[:2]
        return *exact, process.log_predictive(problem.batch), drawn

    total, statistics, steps, drawn = jax.device_get(run(problem, features))
    assert_allclose(total, sum(enumerated(chances, symbols[:, 0]) for symbols in data))
    for symbols, own in zip(data, packing.gather(steps), strict=True):
        prefixes = [enumerated(chances, symbols[: n + 1, 0]) for n in range(len(symbols))]
        assert_allclose(own.cumsum(), prefixes)
    for name in names:
        assert_allclose(drawn[name].mean(0), statistics[name], atol=0.06)


@pytest.mark.extended
def test_planted_durations_are_recovered():
    states = np.tile(np.repeat([0, 1], [3, 9]), 30)
    data = 4.0 * states + np.random.default_rng(0).normal(size=len(states))
    fit = sonorant.fit(
        GaussianHMM(2, "diagonal", ExplicitDurations(6)), np.split(data, 6), restarts=1
    )
    low, high = fit.parameters["means"][:, 0].argsort()
    assert np.diff(fit.trace[0]).min() > -1e-8
    assert fit.parameters["durations"][low, 2] > 0.8
    # Nine frames are one longer visit of six, and then three.
    assert_allclose(fit.parameters["durations"][high, [2, 6]], 0.5, atol=0.1)
    assert_allclose(fit.occupancy[[low, high]], [90, 270], atol=2)
    assert np.mean((np.hstack(fit.states()) == high) == states) > 0.99


def test_two_kinds_of_durations_and_huge_tables_are_refused():
    with pytest.raises(ValueError, match="durations of its own"):
        SwitchingLDS(2, 2, transitions="explicit-durations", durations=5)
    with pytest.raises(ValueError, match="max_duration"):
        sonorant.fit(GaussianHMM(100, transitions=ExplicitDurations(1000)), np.arange(300.0))
