"""Parts combine with no inference code of their own, and recover what was simulated."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from oracles import accuracy
from tiers import METHODS, methods

import sonorant
from sonorant.distributions import HiddenChain, Sequences
from sonorant.distributions.markov import MarkovChain
from sonorant.inference.fitting import make_job
from sonorant.models import (
    HMM,
    LDS,
    DirichletTransitions,
    Family,
    Gaussian,
    GaussianHMM,
    HDPTransitions,
    StickBreakingHMM,
    StickBreakingTransitions,
    StickyHDPHMM,
    SupervectorHMM,
    SwitchingLDS,
    ivectors,
)

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
BRIEF = {"gibbs": {"chains": 2, "draws": 200}, "nuts": {"chains": 1, "draws": 100, "warmup": 150}}


def fit(model, data, method):
    return sonorant.fit(model, data, method, restarts=2, **BRIEF.get(method, {}))


def visits(rng, frames, lengths):
    """A path whose visits to state k last `lengths(k)` frames."""
    states, path = np.arange(3), [rng.integers(3)]
    while len(path) < frames + 50:
        state = rng.choice(states[states != path[-1]])
        path += [state] * lengths(state)
    return np.array(path[1 : frames + 1])


def busiest(fit, count, key):
    """The `count` fullest states, in the order of `key`."""
    used = np.argsort(-fit.occupancy)[:count]
    return used[np.argsort(key[used])]


@pytest.mark.parametrize("method", methods("vi", among=METHODS[1:]))
def test_heavy_tails_cost_a_stick_breaking_hmm_no_extra_states(method, optimized):
    rng = np.random.default_rng(0)
    locations, scales = np.array([[200.0, -3], [260, 0], [330, -2]]), np.array([[6, 0.3]] * 3)
    paths = [visits(rng, 300, lambda _: rng.geometric(0.1)) for _ in range(4)]
    data = [locations[p] + scales[p] * rng.standard_t(3, (len(p), 2)) for p in paths]
    found = fit(StickBreakingHMM(8, "student-t"), data, method)
    assert found.states_used == 3
    assert accuracy(found.states(), paths) > 0.99
    parameters = found.parameters
    order = busiest(found, 3, parameters["locations"][:, 0])
    assert (abs(parameters["locations"][order] - locations) < 0.2 * scales).all()
    assert_allclose(parameters["scales"][order], scales, rtol=0.2)
    assert 2.5 < np.median(parameters["degrees_of_freedom"][order]) < 4.5


@pytest.mark.parametrize("method", methods("vi", among=METHODS[1:4]))
def test_a_sticky_hdp_learns_how_long_its_states_last(method, optimized):
    rng, usual = np.random.default_rng(1), np.array([3, 6, 9])
    paths = [visits(rng, 250, lambda k: usual[k] + rng.integers(-1, 2)) for _ in range(4)]
    data = [rng.normal(3.0 * p, 0.6)[:, None] for p in paths]
    found = fit(StickyHDPHMM(6, "diagonal", durations=12), data, method)
    assert found.states_used == 3
    assert accuracy(found.states(), paths) > 0.99
    order = busiest(found, 3, found.parameters["means"][:, 0])
    assert_allclose(found.parameters["means"][order, 0], [0, 3, 6], atol=0.12)
    for chances, middle in zip(found.parameters["durations"][order], usual, strict=True):
        assert chances[middle - 2 : middle + 1].sum() > 0.85
    jumps = found.parameters["transition"][np.ix_(order, order)]
    assert_allclose(jumps, (1 - np.eye(3)) / 2, atol=0.15)


@pytest.mark.parametrize("method", methods())
def test_a_switching_lds_finds_each_speakers_vector(method, optimized):
    rng, turns = np.random.default_rng(2), np.array([0.15, -0.6])
    vectors, loadings = rng.normal(size=8), np.array([1.0, -0.5, 0.8, 0.3])
    readout, data, paths = np.array([[1, 0, 1, 1], [0, 1, 1, -1]]), [], []
    for vector in np.repeat(vectors, 2):
        paths.append((np.arange(80) + rng.integers(40)) // 20 % 2)
        state, frames = rng.normal(size=2), []
        for cosine, sine in zip(np.cos(turns[paths[-1]]), np.sin(turns[paths[-1]]), strict=True):
            state = 0.97 * np.array([[cosine, -sine], [sine, cosine]]) @ state
            state = state + 0.15 * rng.normal(size=2)
            frames.append(state @ readout + vector * loadings + 0.1 * rng.normal(size=4))
        data.append(np.array(frames))
    data = sonorant.load(data, groups=np.arange(16) // 2)
    found = fit(SwitchingLDS(2, 2, groups=1), data, method)
    assert accuracy(found.states(), paths) > 0.93
    estimates = ivectors(found).means[:, 0]
    assert abs(np.corrcoef(estimates, vectors)[0, 1]) > 0.995
    direction = found.parameters["loadings"][:, 0]
    assert abs(direction @ loadings) > 0.98 * np.linalg.norm(direction) * np.linalg.norm(loadings)
    angles = abs(np.angle(np.linalg.eigvals(found.parameters["dynamics"])[:, 0]))
    assert_allclose(np.sort(angles), abs(turns), atol=0.04)
    assert_allclose(found.parameters["emission_variances"], 0.01, rtol=0.4)


FEW = [np.array([-1.4, -0.6, np.nan, -2.1, 1.7, 2.4, 1.1, 0.2])[:, None]]


@pytest.mark.parametrize("method", methods("nuts", quick=["em"]))
def test_every_driver_runs_the_program_that_a_model_shows(method):
    class Changed(GaussianHMM):
        def program(self, data):
            chain = DirichletTransitions(stickiness=500.0).sample(2)
            emission = self.emission.sample({"state": 2}, data)
            numpyro.sample("y", Sequences(HiddenChain(chain, emission), data), obs=data.values)

    plain, changed = (fit(kind(2), FEW, method).parameters for kind in (GaussianHMM, Changed))
    assert plain["transition"].diagonal().min() < 0.85 < 0.98 < changed["transition"][0, 0]


@pytest.mark.parametrize("kind", [GaussianHMM, SupervectorHMM, LDS])
@pytest.mark.parametrize("method", ["program", "__call__"])
def test_a_model_whose_program_raises_is_not_fitted(kind, method):
    def broken(self, data):
        raise RuntimeError("no story")

    with pytest.raises(RuntimeError, match="no story"):
        sonorant.fit(type("Broken", (kind,), {method: broken})(2), FEW)


class Coupled(Family):
    def distribution(self, column):
        steps = numpyro.sample("steps", dist.HalfNormal(column.deviation))
        return dist.Normal(steps.cumsum(0) - 3, 1)


def with_chain(change, transitions=None):
    def program(data):
        chain = (transitions or StickBreakingTransitions()).sample(2)
        with numpyro.plate("state", 2):
            rates = numpyro.sample("levels", dist.Normal(0, 2))
        chain = MarkovChain(chain.log_initial, change(chain.log_transition))
        numpyro.sample(
            "y", Sequences(HiddenChain(chain, dist.Normal(rates)), data), obs=data.values
        )

    return program


def sharpened(logs):
    return 2 * logs - jnp.log(jnp.exp(2 * logs).sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("model", "updates"),
    [
        (with_chain(lambda logs: logs), {"transition": "conjugate", "levels": "by state"}),
        (with_chain(sharpened), {"transition": "joint", "levels": "by state"}),
        (HMM(2, Coupled()), {"transition": "conjugate", "steps": "joint"}),
    ],
)
def test_each_site_gets_the_update_that_its_use_allows(model, updates):
    sites = make_job(model, FEW, "vi", 0).program.structure.sites
    assert {site.name: site.update for site in sites if site.name != "initial"} == updates


@pytest.mark.extended
@pytest.mark.parametrize("method", methods("vi", "gibbs", among=["vi", "gibbs", "nuts"]))
def test_sites_of_all_three_kinds_agree_with_importance_sampling(method):
    rng, count = np.random.default_rng(0), 400_000
    first, rows = rng.random(count), rng.random((count, 2))
    levels, sharp = rng.normal(0, 2, (count, 2)), rows**2 / (rows**2 + (1 - rows) ** 2)
    belief = np.column_stack([first, 1 - first])
    for index, (value,) in enumerate(FEW[0]):
        if index:
            belief = np.column_stack([(belief * sharp).sum(1), (belief * (1 - sharp)).sum(1)])
        belief = belief * np.exp(-(np.nan_to_num(value - levels) ** 2) / 2)
    weights = belief.sum(1) / belief.sum()
    draws = sonorant.fit(with_chain(sharpened), FEW, method).draws(4000)
    found = np.sort(draws["levels"]).mean((0, 1))
    assert_allclose(found, weights @ np.sort(levels), atol=0.3 if method == "vi" else 0.08)


def test_parts_that_cannot_serve_say_why():
    with pytest.raises(ValueError, match="StudentT has none"):
        HMM(2, "student-t", groups=1)
    with pytest.raises(ValueError, match="'transition' has settings to learn"):
        sonorant.fit(with_chain(sharpened, HDPTransitions()), FEW)
    with pytest.raises(ValueError, match="standard units"):
        sonorant.fit(lambda data: Gaussian().sample({"state": 2}, data), FEW)


@pytest.mark.extended
@pytest.mark.exhaustive
def test_numpyros_own_sampler_and_predictive_take_a_model():
    import jax
    from numpyro.infer import MCMC, NUTS, Predictive

    rng = np.random.default_rng(0)
    data = [1000 + rng.normal(np.repeat([0, 6, 0, 6], 25), 1)[:, None]]
    sampler = MCMC(NUTS(HMM(2, transitions="sticky")), num_warmup=300, num_samples=300)
    sampler.run(jax.random.key(0), data)
    draws = sampler.get_samples()
    assert_allclose(np.sort(draws["means"][..., 0]).mean(0), [1000, 1006], atol=0.4)
    assert_allclose(draws["transition"].sum(-1), 1, atol=1e-5)
    assert draws["stickiness"].mean() > 5
    copies = Predictive(sampler.sampler.model, draws)(jax.random.key(1), data, observe=False)
    assert abs(copies["observations"].mean() - 1003) < 1.5
