"""Random effects on every kind of parameter, and groups that a fit has not seen."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from oracles import forward_backward, model_log_likelihood
from scipy import stats
from scipy.special import logit, softmax

import sonorant
from sonorant.models import HMM

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


def prior_draw(model, data):
    """Every site's value, and each sequence's log-likelihood."""

    @jax.jit
    def draw(key):
        trace = handlers.trace(handlers.seed(model, key)).get_trace(data)
        observed = trace.pop("observations")
        return {n: s["value"] for n, s in trace.items()}, observed["fn"].log_prob(observed["value"])

    with jax.enable_x64(True):
        return jax.device_get(draw(jax.random.key(0)))


def test_each_group_has_the_likelihood_of_its_own_durations_and_covariances():
    data = list(np.random.default_rng(0).normal(size=(2, 5, 2)))
    varying = ["durations", "transition", "covariances"]
    drawn, found = prior_draw(HMM(3, "full", durations=3, random_effects=varying), data)
    for group, frames in enumerate(data):
        own = drawn | {name: drawn[f"{name}_by_group"][..., group] for name in varying}
        assert_allclose(found[group], model_log_likelihood(own, frames))

    def odds_of_ending(durations):
        return logit(durations / durations[:, ::-1].cumsum(1)[:, ::-1])[:, :-1]

    changes = odds_of_ending(drawn["durations"]) - odds_of_ending(own["durations"])
    assert_allclose(changes, drawn["durations_effects"][:, [group] * 3], atol=1e-8)
    ratios = np.diagonal(own["covariances"] / drawn["covariances"], 0, 1, 2)
    assert_allclose(np.log(ratios), drawn["covariances_effects"][..., group])


def test_each_group_has_the_likelihood_of_its_own_angles():
    data = list(np.random.default_rng(0).vonmises(0, 1, (2, 5, 1)))
    model = HMM(2, "von-mises", random_effects=["mean_angles", "concentrations"])
    drawn, found = prior_draw(model, data)
    for group, frames in enumerate(data):
        angles = drawn["mean_angles"] + drawn["mean_angles_effects"][..., group]
        sharpness = drawn["concentrations"] * np.exp(drawn["concentrations_effects"][..., group])
        scores = stats.vonmises.logpdf(frames, sharpness.T, angles.T)
        logs = np.log(drawn["initial"]), np.log(drawn["transition"])
        assert_allclose(found[group], forward_backward(*logs, scores)[0])


@pytest.mark.extended
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["vi", "gibbs"])
def test_subjects_get_their_own_durations_and_spreads(method, optimized):
    rng, stays, spreads = np.random.default_rng(0), [2, 3, 5, 7], [0.5, 2, 1, 0.7]
    paths = [np.repeat(np.arange(30) % 2, rng.poisson(stay - 1, 30) + 1) for stay in stays]
    data = [
        rng.normal(9 * path[:, None] * [1, 1], s) for path, s in zip(paths, spreads, strict=True)
    ]
    model = HMM(2, "full", durations=6, random_effects=["durations", "covariances"])
    short = {"chains": 1, "draws": 50, "warmup": 25} if method == "gibbs" else {}
    fit = sonorant.fit(model, data, method, restarts=1, **short)
    found = fit.parameters
    assert_allclose(found["covariances_by_group"][:, 0, 0, :4].mean(0) ** 0.5, spreads, rtol=0.3)
    assert (np.diff(found["durations_effects"][:, :4].mean(0)) > 0).all()
    assert len(set(zip(fit.states()[0], paths[0], strict=True))) == 2
    assert fit.program.dims()["durations_by_group"] == ("state", "duration", "group")


@pytest.mark.extended
@pytest.mark.parametrize("method", ["vi", pytest.param("nuts", marks=pytest.mark.exhaustive)])
def test_a_new_subject_is_integrated_over_its_effects(method, optimized):
    rng = np.random.default_rng(0)

    def subject(rates, frames=100):
        return rng.poisson(rates[np.cumsum(rng.random(frames) < 0.1) % 2]).astype(float)[:, None]

    data = [subject(np.array([4, 20]) * np.exp(0.4 * rng.normal(size=2))) for _ in range(8)]
    short = {"chains": 1, "draws": 8, "warmup": 60} if method == "nuts" else {}
    fit = sonorant.fit(HMM(2, "poisson", random_effects="rates"), data, method, restarts=1, **short)
    counts = subject(np.array([9, 35]), 40)

    # A filter at every point of a grid over the two effects, for every draw.
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 201)] * 2), -1).reshape(-1, 2)
    draws = {n: v[0, :, None] for n, v in fit.describe(fit.outcome.features).items()}
    rates = draws["rates"][..., 0] * np.exp(grid * draws["rates_spread"][..., 0])
    joint = softmax(-(grid**2).sum(1) / 2)[:, None] * draws["initial"] / len(rates)
    totals, filtered = [], []
    for count in counts[:, 0]:
        joint = joint * stats.poisson.pmf(count, rates)
        totals.append(np.log(joint.sum()))
        filtered.append(joint.sum((0, 1)) / joint.sum())
        joint = np.einsum("dgj,djk->dgk", joint, draws["transition"][:, 0])

    assert_allclose(fit.score(counts), totals[-1], atol=0.4)
    assert_allclose(fit.filtered(counts)[0], filtered, atol=0.2)
    assert_allclose(fit.marginals(counts)[0][-1], filtered[-1], atol=0.03)
    expected = (joint * rates).sum() / joint.sum()
    assert_allclose(fit.forecast(counts)[0].mean, expected, rtol=0.03)
    online = fit.online()
    assert abs([online.update(count) for count in counts] - np.array(filtered)).mean() < 0.02

    # A second visit is scored given the first, and another subject is not.
    visits = sonorant.load([counts, counts, counts], groups=["ann", "ann", "bo"])
    first, second, other = fit.score(visits)
    assert_allclose([first, other], totals[-1], atol=0.5)
    assert second > first + 2
