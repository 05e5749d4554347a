"""`sonorant.fit` on hard inputs, with XLA's optimiser on because it changes rounding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import BASE_EMISSION, BASE_MEANS, BASE_TRANSITION, accuracy, base_data

import sonorant
from sonorant import SonorantWarning
from sonorant.data.synthetic import FIVE_STATES, TRIPHONE
from sonorant.models import GaussianHMM, StickBreakingHMM

FRAMES, LABELS = base_data()
BASE = BASE_EMISSION | {"initial": np.ones(3) / 3, "transition": BASE_TRANSITION}
BEST = -891.845146
pytestmark = pytest.mark.filterwarnings("error")
both_precisions = pytest.mark.parametrize("precision", ["float32", "float64"])


def base_fit(data=FRAMES, states=3, **options):
    return sonorant.fit(GaussianHMM(states, "full"), data, "em", **options)


@both_precisions
def test_unequal_lengths(precision):
    pieces = np.split(FRAMES, [1, 41])
    fit = base_fit(pieces, frozen=BASE, precision=precision)
    assert_allclose(fit.score(pieces), [-2.953119, -117.968796, -786.657264], atol=1e-5)
    assert_allclose(fit.objective, -907.579179, atol=1e-3)


@both_precisions
@pytest.mark.extended
def test_sequences_of_one_frame_make_a_mixture(precision):
    fit = base_fit(FRAMES[:, None], precision=precision)
    assert_allclose(fit.parameters["transition"], 1 / 3)
    assert accuracy(fit.states(), LABELS) > 0.98


@both_precisions
@pytest.mark.extended
def test_missing_values(precision):
    frames = FRAMES.copy()
    frames[100:110] = frames[::7, 1] = np.nan
    fit = base_fit(frames, frozen=BASE, precision=precision)
    assert_allclose([fit.score()[0], fit.objective], -816.776019, atol=1e-3)
    seen = ~np.isnan(frames).all(1)
    assert accuracy(base_fit(frames, precision=precision).states()[0][seen], LABELS[seen]) == 1


@both_precisions
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e4, 1), (1e8, 1), (0, 1e-4), (0, 1e6)])
def test_offsets_and_units(precision, offset, scale):
    fit = base_fit(FRAMES * scale + offset, precision=precision)
    assert accuracy(fit.states(), LABELS) == 1
    assert_allclose(fit.score(), BEST - 600 * np.log(scale), atol=0.1)


@both_precisions
@pytest.mark.parametrize(
    ("column", "message"),
    [(np.zeros(300), "Constant"), (np.full(300, -80), "Constant"), (FRAMES[:, 0], "A copy")],
)
@pytest.mark.extended
def test_constant_and_duplicated_features(precision, column, message):
    with pytest.warns(SonorantWarning, match=f"{message}.*feature 2"):
        fit = base_fit(100 * np.column_stack([FRAMES, column]), precision=precision)
    assert accuracy(fit.states(), LABELS) == 1
    assert np.isfinite(fit.score()).all()


@both_precisions
@pytest.mark.extended
def test_more_states_than_the_data_supports(precision):
    outlier = np.vstack([FRAMES[:-1], [40, 40]])
    for data, states in ((FRAMES[19:31], 20), (outlier, 4)):
        fit = base_fit(data, states, seed=1, precision=precision)
        assert_allclose(fit.parameters["transition"].sum(1), 1)
        assert np.isfinite(fit.score(FRAMES)).all()
    assert accuracy(fit.states()[0][:-1], LABELS[:-1]) == 1


@both_precisions
def test_restarts_find_the_best_optimum(precision):
    scores = [base_fit(seed=seed, precision=precision).score()[0] for seed in range(10)]
    assert_allclose(scores, BEST, atol=0.1)


@pytest.mark.extended
def test_states_far_narrower_than_the_data_are_resolved():
    labels = np.arange(120_000) // 100 % 3
    frames = np.array([0, 1e4, 1e4 + 1])[labels] + 0.05 * np.random.default_rng(0).normal(
        size=len(labels)
    )
    fit = sonorant.fit(GaussianHMM(3, "diagonal"), list(frames.reshape(100, -1)))
    assert fit.settings["precision"] == "float64"
    assert accuracy(fit.states(), labels) == 1
    assert_allclose(fit.parameters["variances"], 0.05**2, rtol=0.03)


@pytest.mark.parametrize(
    ("machine", "states", "least"),
    [(FIVE_STATES, 5, 19), pytest.param(TRIPHONE, 7, 16, marks=pytest.mark.exhaustive)],
)
@pytest.mark.extended
def test_the_stick_breaking_hmm_finds_the_number_of_states(machine, states, least):
    successes = 0
    for seed in range(20):
        data, truth = machine.sample(seed)
        fit = sonorant.fit(StickBreakingHMM(), data, seed=seed)
        successes += fit.states_used == states and accuracy(fit.states(), truth) > 0.97
    assert successes >= least


def test_a_fit_that_did_not_converge_says_so():
    with pytest.warns(SonorantWarning, match="did not converge in 2 iterations"):
        assert not base_fit(max_iterations=2, tolerance=0).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": {"transition": 2 * BASE_TRANSITION}}, "must sum to 1, but some sum to 2"),
        ({"start": {"means": BASE_MEANS}}, "must be given together"),
        (
            {"frozen": BASE_EMISSION | {"covariances": -BASE_EMISSION["covariances"]}},
            "positive definite",
        ),
        ({"frozen": {"transitions": BASE_TRANSITION}}, "no parameter 'transitions'"),
        ({"labels": [LABELS + 1]}, "a label is 3"),
        ({"labels": [LABELS[1:]]}, "has 300 frames"),
        ({"chains": 2}, "em has no setting 'chains'"),
        ({"data": [FRAMES, FRAMES[:, :1]]}, "sequence 1: has 1 features"),
        ({"data": [FRAMES * np.inf]}, "is infinite"),
        ({"data": [FRAMES * np.nan]}, "every value"),
        ({"data": []}, "no sequences"),
        ({"states": 0}, "num_states must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        base_fit(**options)
