"""Each driver on the kinds of HMM."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import BASE_EMISSION, BASE_MEANS, BASE_TRANSITION, LEFT_TO_RIGHT, accuracy, base_data
from scipy.special import gammaln

import sonorant
from sonorant import SonorantWarning
from sonorant.data.synthetic import FIVE_STATES
from sonorant.inference import NonFiniteError
from sonorant.models import Categorical, GaussianHMM, StickBreakingHMM, StickyHDPHMM

FRAMES, LABELS = base_data()
pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("quick_compile")]


@pytest.mark.parametrize(
    ("method", "precision"),
    [
        ("em", "float32"),
        ("em", "float64"),
        ("gibbs", "float32"),
        pytest.param("guide", "float64", marks=pytest.mark.extended),
    ],
)
def test_forbidden_moves_stay_at_zero(method, precision):
    model = GaussianHMM(3, transitions="left-to-right")
    fit = sonorant.fit(model, FRAMES[:75], method, start=BASE_EMISSION, precision=precision)
    assert not fit.draws()["transition"][:, :, LEFT_TO_RIGHT == 0].any()
    assert_array_equal(fit.states()[0], LABELS[:75])


def test_left_to_right_states_are_found_in_order():
    fit = sonorant.fit(GaussianHMM(3, transitions="left-to-right"), list(FRAMES.reshape(4, 75, 2)))
    assert_array_equal(np.hstack(fit.states()), LABELS)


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
@pytest.mark.extended
def test_every_driver_takes_labels_frozen_parameters_and_a_seed(method):
    known = np.where(np.arange(300) % 50 == 10, 2 - LABELS, -1)
    options = {"labels": [known], "frozen": {"transition": BASE_TRANSITION}}
    options |= {"chains": 2, "warmup": 100} if method in ("gibbs", "nuts") else {}
    fit, again = (sonorant.fit(GaussianHMM(3), [FRAMES], method, 7, **options) for _ in range(2))
    assert fit.converged
    assert_array_equal(fit.trace, again.trace)
    assert_array_equal(fit.states()[0], 2 - LABELS)
    assert_allclose(fit.parameters["transition"], BASE_TRANSITION)
    assert_allclose(fit.parameters["means"], BASE_MEANS[::-1], atol=0.3)
    if method != "em":
        assert_allclose(fit.draws()["means"].std((0, 1)), 0.1, rtol=0.4)


@pytest.mark.extended
def test_minibatches_reach_the_full_bound():
    data = FIVE_STATES.sample(0, 400)[0]
    full = sonorant.fit(GaussianHMM(5, "diagonal"), data, "vi")
    stochastic = sonorant.fit(
        GaussianHMM(5, "diagonal"), data, "svi", batch_frames=800, start_frames=400
    )
    assert 0 < full.objective - stochastic.objective < 1e-3 * 8000


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (StickBreakingHMM(), "vi"),
        (StickBreakingHMM(8), "gibbs"),
        (StickyHDPHMM(), "vi"),
    ],
)
@pytest.mark.extended
def test_nonparametric_models_find_three_states_at_an_offset(model, method, request):
    if method == "gibbs":
        request.getfixturevalue("optimized")
    fit = sonorant.fit(model, np.split(FRAMES + 1e4, 2), method)
    assert fit.states_used == 3
    assert accuracy(fit.states(), LABELS) == 1


@pytest.mark.extended
def test_sticks_choose_the_number_of_components():
    rng, labels = np.random.default_rng(0), np.arange(1000) // 20 % 2
    frames = rng.normal(np.where(labels, rng.choice([-6, 6], 1000), 0))
    fit = sonorant.fit(StickBreakingHMM(), list(frames.reshape(50, 20)))
    assert_allclose(fit.score().sum() / 1000, -1.419 - np.log(2) / 2 - np.log(2) / 20, atol=0.08)


@pytest.mark.extended
def test_symbols_and_quantised_frames():
    symbols = 2 * LABELS + np.random.default_rng(0).integers(2, size=300)
    assert accuracy(sonorant.fit(GaussianHMM(3, "categorical"), symbols).states(), LABELS) == 1
    with pytest.warns(SonorantWarning, match="quantised to 12 symbols"):
        fit = sonorant.fit(GaussianHMM(3, Categorical(12)), FRAMES)
    assert accuracy(fit.states(FRAMES), LABELS) > 0.98


def test_an_impossible_fit_says_where():
    known = np.full(75, -1)
    known[[30, 40]] = 2, 0
    with pytest.raises(NonFiniteError, match="frame 40 of sequence 0"):
        sonorant.fit(GaussianHMM(3, transitions="left-to-right"), FRAMES[:75], labels=known)


def test_a_pair_that_cannot_work_names_those_that_do():
    with pytest.raises(ValueError, match="use vi, svi, gibbs, nuts, guide"):
        sonorant.fit(StickyHDPHMM(), FRAMES, "em")


@pytest.mark.parametrize(
    ("method", "setting", "value"),
    [
        ("nuts", "target_accept_prob", 85),
        ("nuts", "max_tree_depth", 0),
        ("gibbs", "split_merge", 10),
    ],
)
def test_a_samplers_setting_out_of_range_is_named(method, setting, value):
    with pytest.raises(ValueError, match=setting):
        sonorant.fit(GaussianHMM(3), FRAMES, method, **{setting: value})


def test_the_columns_of_an_array_are_checked_for_ties_by_the_emissions_names():
    frames = np.column_stack([np.arange(60), np.arange(60) % 2])
    with pytest.raises(ValueError, match="feature 1 takes only the values 0, 1"):
        sonorant.fit(GaussianHMM(2, {"a": "gaussian", "b": "gaussian"}), frames)
