"""`sonorant.fit` on ordinary and on hard inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import BASE_MEANS, BASE_TRANSITION, LEFT_TO_RIGHT, accuracy, base_data
from scipy.special import gammaln

import sonorant
from sonorant import SonorantWarning
from sonorant.data.synthetic import FIVE_STATES, TRIPHONE
from sonorant.inference import NonFiniteError
from sonorant.models import Categorical, GaussianHMM, StickBreakingHMM, StickyHDPHMM

FRAMES, LABELS = base_data()
EMISSION = {"means": BASE_MEANS, "covariances": np.tile(np.eye(2), (3, 1, 1))}
BASE = EMISSION | {"initial": np.ones(3) / 3, "transition": BASE_TRANSITION}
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
def test_sequences_of_one_frame_make_a_mixture(precision):
    fit = base_fit(FRAMES[:, None], precision=precision)
    assert_allclose(fit.parameters["transition"], 1 / 3)
    assert accuracy(fit.states(), LABELS) > 0.98


@both_precisions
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
def test_constant_and_duplicated_features(precision, column, message):
    with pytest.warns(SonorantWarning, match=f"{message}.*feature 2"):
        fit = base_fit(100 * np.column_stack([FRAMES, column]), precision=precision)
    assert accuracy(fit.states(), LABELS) == 1
    assert np.isfinite(fit.score()).all()


@both_precisions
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


@pytest.mark.parametrize(
    ("method", "precision"),
    [("em", "float32"), ("em", "float64"), ("gibbs", "float32"), ("guide", "float64")],
)
def test_forbidden_moves_stay_at_zero(method, precision):
    model = GaussianHMM(3, transitions="left-to-right")
    fit = sonorant.fit(model, FRAMES[:75], method, start=EMISSION, precision=precision)
    assert not fit.draws()["transition"][:, :, LEFT_TO_RIGHT == 0].any()
    assert_array_equal(fit.states()[0], LABELS[:75])


def test_left_to_right_states_are_found_in_order():
    fit = sonorant.fit(GaussianHMM(3, transitions="left-to-right"), list(FRAMES.reshape(4, 75, 2)))
    assert_array_equal(np.hstack(fit.states()), LABELS)


def test_states_far_narrower_than_the_data_are_resolved():
    labels = np.arange(120_000) // 100 % 3
    frames = np.array([0, 1e4, 1e4 + 1])[labels] + 0.05 * np.random.default_rng(0).normal(
        size=len(labels)
    )
    fit = sonorant.fit(GaussianHMM(3, "diagonal"), list(frames.reshape(100, -1)))
    assert fit.settings["precision"] == "float64"
    assert accuracy(fit.states(), labels) == 1
    assert_allclose(fit.parameters["variances"], 0.05**2, rtol=0.03)


def test_with_one_state_the_bound_is_the_evidence():
    fit = sonorant.fit(GaussianHMM(1, "diagonal"), FRAMES[:, 0], "vi")
    count, noise = 300, min(fit.encoding.noise[0], 0.2)
    strength, rate = 0.05 * noise, noise / 2
    evidence = gammaln(1.5 + count / 2) - gammaln(1.5) + 1.5 * np.log(rate)
    evidence += np.log(strength / (strength + count)) / 2 - (1.5 + count / 2) * np.log(
        rate + count / 2
    )
    assert_allclose(fit.objective, evidence - count / 2 * np.log(2 * np.pi * FRAMES[:, 0].var()))


@pytest.mark.parametrize("method", ["em", "vi", "svi", "gibbs", "nuts", "guide"])
def test_every_driver_takes_labels_frozen_parameters_and_a_seed(method):
    known = np.where(np.arange(300) % 50 == 10, 2 - LABELS, -1)
    options = {"labels": [known], "frozen": {"transition": BASE_TRANSITION}}
    options |= {"chains": 2, "warmup": 100, "draws": 100} if method in ("gibbs", "nuts") else {}
    fit, again = (sonorant.fit(GaussianHMM(3), [FRAMES], method, 7, **options) for _ in range(2))
    assert fit.converged
    assert_array_equal(fit.trace, again.trace)
    assert_array_equal(fit.states()[0], 2 - LABELS)
    assert_allclose(fit.parameters["transition"], BASE_TRANSITION)
    assert_allclose(fit.parameters["means"], BASE_MEANS[::-1], atol=0.3)
    if method != "em":
        assert_allclose(fit.draws()["means"].std((0, 1)), 0.1, rtol=0.4)


def test_minibatches_reach_the_full_bound():
    data = FIVE_STATES.sample(0, 400)[0]
    full = sonorant.fit(GaussianHMM(5, "diagonal"), data, "vi")
    stochastic = sonorant.fit(
        GaussianHMM(5, "diagonal"), data, "svi", batch_frames=800, start_frames=400
    )
    assert 0 < full.objective - stochastic.objective < 1e-3 * 8000


@pytest.mark.parametrize(("machine", "states", "least"), [(FIVE_STATES, 5, 19), (TRIPHONE, 7, 16)])
def test_the_stick_breaking_hmm_finds_the_number_of_states(machine, states, least):
    successes = 0
    for seed in range(20):
        data, truth = machine.sample(seed)
        fit = sonorant.fit(StickBreakingHMM(), data, seed=seed)
        successes += fit.states_used == states and accuracy(fit.states(), truth) > 0.97
    assert successes >= least


@pytest.mark.parametrize(
    ("model", "method"),
    [(StickBreakingHMM(), "vi"), (StickBreakingHMM(8), "gibbs"), (StickyHDPHMM(), "vi")],
)
def test_nonparametric_models_find_three_states_at_an_offset(model, method):
    fit = sonorant.fit(model, np.split(FRAMES + 1e4, 2), method)
    assert fit.states_used == 3
    assert accuracy(fit.states(), LABELS) == 1


def test_sticks_choose_the_number_of_components():
    rng, labels = np.random.default_rng(0), np.arange(1000) // 20 % 2
    frames = rng.normal(np.where(labels, rng.choice([-6, 6], 1000), 0))
    fit = sonorant.fit(StickBreakingHMM(), list(frames.reshape(50, 20)))
    assert_allclose(fit.score().sum() / 1000, -1.419 - np.log(2) / 2 - np.log(2) / 20, atol=0.08)


def test_symbols_and_quantised_frames():
    symbols = 2 * LABELS + np.random.default_rng(0).integers(2, size=300)
    assert accuracy(sonorant.fit(GaussianHMM(3, "categorical"), symbols).states(), LABELS) == 1
    with pytest.warns(SonorantWarning, match="quantised to 12 symbols"):
        fit = sonorant.fit(GaussianHMM(3, Categorical(12)), FRAMES)
    assert accuracy(fit.states(FRAMES), LABELS) > 0.98


def test_a_fit_that_did_not_converge_says_so():
    with pytest.warns(SonorantWarning, match="did not converge in 2 iterations"):
        assert not base_fit(max_iterations=2, tolerance=0).converged


def test_an_impossible_fit_says_where():
    known = np.full(75, -1)
    known[[30, 40]] = 2, 0
    with pytest.raises(NonFiniteError, match="frame 40 of sequence 0"):
        sonorant.fit(GaussianHMM(3, transitions="left-to-right"), FRAMES[:75], labels=known)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": {"transition": 2 * BASE_TRANSITION}}, "must sum to 1, but some sum to 2"),
        ({"start": {"means": BASE_MEANS}}, "must be given together"),
        ({"frozen": EMISSION | {"covariances": -EMISSION["covariances"]}}, "positive definite"),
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


def test_a_pair_that_cannot_work_names_those_that_do():
    with pytest.raises(ValueError, match="use vi, svi, gibbs, nuts, guide"):
        sonorant.fit(StickyHDPHMM(), FRAMES, "em")
