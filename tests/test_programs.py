"""A user's NumPyro function under every driver, against likelihoods written in NumPy."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from oracles import accuracy, dense_kalman, forward_backward
from scipy import optimize, stats
from scipy.special import expit, logsumexp, softmax
from tiers import METHODS, methods

import sonorant
from sonorant.distributions import HiddenMarkov, LinearStateSpace
from sonorant.inference.fitting import make_job
from sonorant.kernels import LinearGaussian
from sonorant.models import GaussianHMM
from sonorant.plots import write_report

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]
EVEN = np.ones(2) / 2
STICKY = np.array([[0.9, 0.1], [0.1, 0.9]])


def sample(name, prior, *shape):
    return numpyro.sample(name, prior.expand(shape).to_event(len(shape)))


def steps(concentration=1.0):
    return sample("transition", dist.Dirichlet(jnp.full(2, concentration)), 2)


def observe(data, transition, emission, initial=EVEN, **settings):
    chain = HiddenMarkov(initial, transition, emission, data.num_frames, data.lengths, **settings)
    values = data.values if emission.event_shape else data.values[..., 0]
    numpyro.sample("observed", chain, obs=values)


def path(rng, frames, transition=STICKY):
    transition, states = np.broadcast_to(transition, (frames, 2, 2)), [rng.integers(2)]
    for matrix in transition[1:]:
        states.append(rng.choice(2, p=matrix[states[-1]]))
    return np.array(states)


# Few frames, so that the priors matter and importance sampling from them is exact enough.
FEW = [
    np.array([-1.4, -0.6, np.nan, -2.1, 1.7, 2.4, 9.0, 1.1, 0.2])[:, None],
    np.array([1.9, 0.8, -1.0, -1.7])[:, None],
]


def heavy_tailed(data):
    levels = numpyro.sample("levels", dist.Normal(jnp.array([-1.5, 1.5]), 0.5).to_event(1))
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.4))
    observe(data, steps(3.0), dist.StudentT(3, levels, scale))


def heavy_tailed_likelihood(stays, levels, scale):
    """For any number of draws at once."""
    total = 0
    for frames in FEW:
        belief = np.full(levels.shape, 0.5)
        for (value,) in frames:
            if not np.isnan(value):
                belief = belief * stats.t.pdf(value, 3, levels, scale[..., None])
            total = total + np.log(belief.sum(-1))
            belief = belief / belief.sum(-1, keepdims=True)
            belief = belief * stays + (belief * (1 - stays))[..., ::-1]
    return total


def flat(parameters):
    stays = np.diagonal(parameters["transition"], axis1=-2, axis2=-1)
    return np.concatenate([stays, parameters["levels"], parameters["scale"][..., None]], -1)


@functools.cache
def exact_posterior():
    """The evidence, and the mean and standard deviation of each entry of `flat`."""
    rng, count = np.random.default_rng(0), 200_000
    stays, levels = rng.beta(3, 3, (count, 2)), rng.normal([-1.5, 1.5], 0.5, (count, 2))
    scale = rng.lognormal(0, 0.4, count)
    log_weights = heavy_tailed_likelihood(stays, levels, scale)
    draws, weights = np.column_stack([stays, levels, scale]), softmax(log_weights)
    mean = weights @ draws
    return logsumexp(log_weights) - np.log(count), mean, np.sqrt(weights @ (draws - mean) ** 2)


@functools.cache
def heavy_tailed_fit(method):
    return sonorant.fit(heavy_tailed, FEW, method)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.extended
def test_conjugate_and_other_sites_together_give_the_posterior(method):
    fit, (evidence, mean, deviation) = heavy_tailed_fit(method), exact_posterior()
    draws = flat(fit.draws(4000)).reshape(-1, len(mean))
    exact = method in ("gibbs", "nuts")
    assert fit.converged
    assert (abs(draws.mean(0) - mean) < (0.12 if exact else 0.25) * deviation).all()
    np.testing.assert_allclose(draws.std(0), deviation, rtol=0.1 if exact else 0.25)
    if method in ("vi", "svi"):
        assert evidence - 1 < fit.objective < evidence + 0.02
    if method == "vi":
        assert (np.diff(fit.trace[0]) > -1e-9).all()


def test_em_finds_the_mode_of_the_sites_as_they_are_written():
    def cost(x):
        prior = stats.beta.logpdf(x[:2], 3, 3).sum() + stats.lognorm.logpdf(x[4], 0.4)
        prior += stats.norm.logpdf(x[2:4], [-1.5, 1.5], 0.5).sum()
        return -prior - heavy_tailed_likelihood(x[:2], x[2:4], np.array(x[4]))

    bounds = [(0.01, 0.99)] * 2 + [(-5, 5)] * 2 + [(0.1, 5)]
    best = optimize.minimize(cost, [0.5, 0.5, -1, 1, 1], bounds=bounds)
    fit = heavy_tailed_fit("em")
    np.testing.assert_allclose(flat(fit.parameters), best.x, atol=0.01)
    x = flat(fit.parameters)
    assert fit.score().sum() == pytest.approx(heavy_tailed_likelihood(x[:2], x[2:4], x[4]))


def test_a_saved_fit_opens_with_its_function_and_with_no_other(tmp_path):
    fit = heavy_tailed_fit("em")
    fit.save(tmp_path / "run")
    opened = sonorant.load_fit(tmp_path / "run", model=heavy_tailed)
    np.testing.assert_array_equal(flat(opened.parameters), flat(fit.parameters))
    np.testing.assert_allclose(opened.score(FEW[::-1]), fit.score()[::-1])
    with pytest.raises(ValueError, match=r"program heavy_tailed.*model="):
        sonorant.load_fit(tmp_path / "run")
    with pytest.raises(ValueError, match="differ at the site 'levels'"):
        sonorant.load_fit(tmp_path / "run", model=lambda d: observe(d, steps(), dist.Normal(EVEN)))

    def edited(data):
        levels = numpyro.sample("levels", dist.Normal(jnp.array([-1.5, 1.5]), 0.5).to_event(1))
        scale = numpyro.sample("scale", dist.LogNormal(0, 0.4))
        observe(data, steps(3.0), dist.StudentT(30, levels, scale))

    with pytest.raises(ValueError, match="not the program that was fitted"):
        sonorant.load_fit(tmp_path / "run", model=edited)


@pytest.mark.extended
def test_forecasts_and_gaps_follow_the_chain():
    fit = heavy_tailed_fit("em")
    transition, levels = fit.parameters["transition"], fit.parameters["levels"]
    first, second = fit.marginals()
    expected = [second[-1] @ np.linalg.matrix_power(transition, n) @ levels for n in (1, 2)]
    np.testing.assert_allclose(fit.forecast(steps=2)[1].mean[:, 0], expected, atol=1e-6)
    filled = fit.fill()[0].mean[:, 0]
    np.testing.assert_allclose(filled, np.nan_to_num(FEW[0][:, 0], nan=first[2] @ levels))


@pytest.mark.extended
@pytest.mark.parametrize("method", methods("em"))
def test_every_driver_hears_a_changed_prior(method):
    def program(center, stickiness):
        def changed(data):
            levels = numpyro.sample(
                "levels", dist.Normal(jnp.array([-1.5, center]), 0.1).to_event()
            )
            prior = dist.Dirichlet(2 + stickiness * jnp.eye(2)).to_event(1)
            observe(data, numpyro.sample("transition", prior), dist.StudentT(3, levels))

        return sonorant.fit(changed, FEW, method).parameters

    plain, changed = program(1.5, 0), program(3, 200)
    assert changed["levels"][1] - plain["levels"][1] == pytest.approx(1.45, abs=0.1)
    assert plain["transition"][0, 0] < 0.75 < 0.95 < changed["transition"][0, 0]


def squared(data):
    weights = steps() ** 2
    observe(data, weights / weights.sum(1, keepdims=True), dist.Normal(EVEN))


def shared_with_the_emission(data):
    transition = steps()
    observe(data, transition, dist.Normal(transition[0]))


def shared_with_a_prior(data):
    transition = steps()
    observe(
        data, transition, dist.Normal(numpyro.sample("m", dist.Normal(transition[0]).to_event()))
    )


def under_a_hyperprior(data):
    observe(data, steps(numpyro.sample("alpha", dist.Exponential(1))), dist.Normal(EVEN))


def with_a_factor(data):
    transition = steps()
    numpyro.factor("penalty", -transition[0, 1])
    observe(data, transition, dist.Normal(EVEN))


def tied(data):
    row = numpyro.sample("transition", dist.Dirichlet(jnp.ones(2)))
    observe(data, jnp.stack([row, row[::-1]]), dist.Normal(EVEN), initial=row)


def in_a_plate(data):
    with numpyro.plate("states", 2):
        transition = numpyro.sample("transition", dist.Dirichlet(jnp.ones(2)))
    observe(data, transition, dist.Normal(EVEN))


def by_group(data):
    matrices = sample("transition", dist.Dirichlet(jnp.ones(2)), data.num_groups, 2)
    observe(data, matrices[data.groups][:, None], dist.Normal(EVEN))


@pytest.mark.parametrize(
    ("program", "conjugate"),
    [
        (tied, True),
        (squared, False),
        (shared_with_the_emission, False),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [
                (in_a_plate, True),
                (by_group, True),
                (shared_with_a_prior, False),
                (under_a_hyperprior, False),
                (with_a_factor, False),
                (lambda d: observe(d, steps().clip(1e-9), dist.Normal(EVEN)), False),
                (lambda d: observe(d, (steps() + STICKY) / 2, dist.Normal(EVEN)), False),
            ]
        ),
    ],
)
def test_a_dirichlet_site_is_conjugate_only_where_counts_update_it(program, conjugate):
    sites = make_job(program, FEW, "vi", 0).program.structure.updated("conjugate")
    assert ("transition" in [site.name for site in sites]) is conjugate


@pytest.mark.extended
@pytest.mark.parametrize("method", methods("em", "vi", "gibbs"))
@pytest.mark.parametrize("power", [1, 2])
def test_a_site_that_is_not_used_affinely_still_gets_its_posterior(method, power):
    """The states are plain to see, so the posterior is one integral over the chance of staying."""
    frames = 10.0 * np.array([0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1])

    def program(data):
        row = numpyro.sample("row", dist.Dirichlet(jnp.full(2, 2.0)))
        row = row if power == 1 else row**power / (row**power).sum()
        observe(data, jnp.stack([row, row[::-1]]), dist.Normal(jnp.array([0.0, 10])))

    grid = np.linspace(0, 1, 2001)[1:-1]
    stay = grid**power / (grid**power + (1 - grid) ** power)
    density = grid * (1 - grid) * stay**17 * (1 - stay) ** 3
    expected = grid[density.argmax()] if method == "em" else np.average(grid, weights=density)
    found = sonorant.fit(program, frames[:, None], method).parameters["row"][0]
    assert found == pytest.approx(expected, abs=0.012)


def scaled(data):
    transition = steps()
    with numpyro.handlers.scale(scale=2.0):
        observe(data, transition, dist.Normal(EVEN))


def chain_of(data, emission=None):
    return HiddenMarkov(EVEN, steps(), emission or dist.Normal(EVEN), data.num_frames, data.lengths)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda d: steps(), "observes nothing"),
        (lambda d: observe(d, STICKY, dist.Normal(EVEN)), "samples no site"),
        (lambda d: numpyro.sample("y", dist.Normal(), obs=d.values), "'y' observes a Normal"),
        (lambda d: numpyro.sample("y", chain_of(d)), "'y' is a chain that is not observed"),
        (lambda d: numpyro.sample("z", dist.Bernoulli(0.5)), "'z' is discrete"),
        (lambda d: numpyro.param("w", 1.0), r"'w' is a numpyro\.param"),
        (scaled, "'observed' is scaled"),
        (lambda d: observe(d, np.asarray(steps()), dist.Normal(EVEN)), r"jax\.numpy"),
        (lambda d: numpyro.sample("y", chain_of(d), obs=d.values), "'y' observes the shape"),
        (lambda d: numpyro.sample("y", chain_of(d), obs=2 * d.values[..., 0]), "data's units"),
        (lambda d: observe(d, 2 * steps(), dist.Normal(EVEN)), "transition"),
        (lambda d: observe(d, steps(), dist.Poisson(EVEN)), r"frame 0 is \[-1\.4\].*cannot give"),
        (lambda: None, "one argument"),
        (lambda d: sample("turn", dist.VonMises(0, 1), 2), "'turn' is an angle"),
        (lambda d: observe(d, steps(), dist.Normal(EVEN + jnp.nanmean(d.values))), "frame's past"),
    ],
)
def test_a_program_that_cannot_be_served_is_refused_with_its_reason(program, message):
    with pytest.raises(ValueError, match=message):
        sonorant.fit(program, FEW)


def gaussian(data):
    means = sample("means", dist.Normal(0, 1e4), 2, 2)
    scales = sample("scales", dist.HalfNormal(1e3), 2, 2)
    correlations = sample("correlations", dist.LKJCholesky(2), 2)
    emission = dist.MultivariateNormal(means, scale_tril=scales[..., None] * correlations)
    observe(data, steps(), emission)


@pytest.mark.extended
@pytest.mark.parametrize("method", methods("em"))
@pytest.mark.exhaustive
def test_vectors_in_large_units_with_gaps_are_recovered_with_one_numbering(method):
    """Two features, as there are two states, so an axis's size does not show what it numbers."""
    rng, means = np.random.default_rng(1), np.array([[500.0, 1500], [700, 1100]])
    paths = [path(rng, frames) for frames in (150, 90, 1, 200)]
    root = np.array([[40, 0], [60, 50]])
    data = [means[states] + rng.normal(size=(len(states), 2)) @ root.T for states in paths]
    data[0][rng.random((150, 2)) < 0.15] = np.nan
    fit = sonorant.fit(gaussian, data, method)
    assert fit.converged
    assert accuracy(np.concatenate(fit.states()), np.concatenate(paths)) > 0.98
    order = fit.parameters["means"][:, 0].argsort()
    np.testing.assert_allclose(fit.parameters["means"][order], means, atol=18)
    np.testing.assert_allclose(fit.parameters["scales"], [[40, 78]] * 2, rtol=0.15)
    if method != "em":
        errors = fit.draws()["means"].std((0, 1))
        np.testing.assert_allclose(errors, np.array([[40, 78]] * 2) / np.sqrt(215), rtol=0.3)


def regression(data):
    """A level for each speaker, and an input that acts on the emission and on the moves."""
    levels = numpyro.sample("levels", dist.Normal(jnp.array([-2.0, 2]), 1).to_event(1))
    shifts = sample("shifts", dist.Normal(0, 1), data.num_groups)
    slope, push = (numpyro.sample(name, dist.Normal(0, 3)) for name in ("slope", "push"))
    inputs = data.inputs[..., 0]
    logits = 2 * jnp.eye(2) + push * inputs[..., None, None] * jnp.arange(2)
    means = levels + (shifts[data.groups][:, None] + slope * inputs)[..., None]
    observe(data, jax.nn.softmax(logits), dist.Normal(means, 0.7))


def regression_parts(inputs, shift, levels, slope, push):
    logits = 2 * np.eye(2) + push * inputs[:, None, None] * np.arange(2)
    return softmax(logits, -1), np.add.outer(shift + slope * inputs, levels)


@pytest.mark.parametrize("method", methods("vi"))
def test_inputs_and_groups_reach_emissions_and_moves(method, tmp_path):
    rng, shifts = np.random.default_rng(2), {"ann": 0.8, "bob": -0.8}
    speakers, inputs, frames = ["bob", "ann", "bob"], [], []
    for speaker, length in zip(speakers, (200, 260, 120), strict=True):
        inputs.append(rng.normal(size=length))
        transition, means = regression_parts(inputs[-1], shifts[speaker], [-2, 2], 1.5, 1)
        frames.append(rng.normal(means[np.arange(length), path(rng, length, transition)], 0.7))
    frames, inputs = ([own[:, None] for own in arrays] for arrays in (frames, inputs))
    data = sonorant.load(frames, inputs=inputs, groups=speakers)
    fit = sonorant.fit(regression, data, method)
    found = fit.parameters
    by_name = dict(zip(data.group_names, found["shifts"], strict=True))
    assert fit.converged
    assert by_name["ann"] - by_name["bob"] == pytest.approx(1.6, abs=0.15)
    assert found["slope"] == pytest.approx(1.5, abs=0.08)
    assert found["push"] == pytest.approx(1, abs=0.35)
    if method != "em":
        return
    transition, means = regression_parts(
        inputs[1][:, 0], by_name["ann"], found["levels"], found["slope"], found["push"]
    )
    forward = np.log(EVEN) + stats.norm.logpdf(frames[1][0], means[0], 0.7)
    for matrix, value, mean in zip(transition[1:], frames[1][1:], means[1:], strict=True):
        forward = logsumexp(forward[:, None] + np.log(matrix), 0)
        forward += stats.norm.logpdf(value, mean, 0.7)
    fit.save(tmp_path / "run")
    opened = sonorant.load_fit(tmp_path / "run", model=regression)
    alone = sonorant.load(frames[1:2], inputs=inputs[1:2], groups=["ann"])
    assert opened.score(alone)[0] == pytest.approx(logsumexp(forward))
    transition, means = regression_parts(
        np.array([3.0]), by_name["ann"], found["levels"], found["slope"], found["push"]
    )
    ahead = fit.forecast(alone, 1, inputs=[np.array([[3.0]])])[0].mean
    assert ahead.item() == pytest.approx(softmax(forward) @ transition[0] @ means[0])
    with pytest.raises(ValueError, match="inputs"):
        fit.forecast(steps=2)
    with pytest.raises(ValueError, match="not one of"):
        fit.score(sonorant.load(frames[:1], inputs=inputs[:1], groups=["cy"]))
    with pytest.raises(ValueError, match="takes no inputs"):
        sonorant.fit(GaussianHMM(2), data)


def level_system(drift, noise):
    one = np.ones((1, 1))
    return LinearGaussian(np.zeros(1), 1e8 * one, one, drift * one, one, noise * one)


def local_level(data):
    drift, noise = (numpyro.sample(name, dist.HalfNormal(1e6)) for name in ("drift", "noise"))
    chain = LinearStateSpace(level_system(drift, noise), data.num_frames, data.lengths)
    numpyro.sample("volume", chain, obs=data.values)


@functools.cache
def exact_variances(volumes):
    """Posterior means, on a grid of the variances' logarithms."""
    grid = np.exp(np.mgrid[4:10.5:16j, 8:10.7:16j]).reshape(2, -1)
    logs = [dense_kalman(level_system(*pair), np.array(volumes)[:, None])[0] for pair in grid.T]
    return grid @ softmax(logs + np.log(grid).sum(0))


@pytest.mark.parametrize("method", methods("em"))
@pytest.mark.exhaustive
def test_the_nile_has_its_known_variances(method, corpora):
    fit = sonorant.fit(local_level, corpora / "series/nile.csv", method)
    drift, noise = fit.parameters["drift"], fit.parameters["noise"]
    assert fit.converged
    if method != "em":
        expected = exact_variances(tuple(fit.data[0][:, 0]))
        np.testing.assert_allclose([drift, noise], expected, rtol=0.15)
        return
    np.testing.assert_allclose([drift, noise], [1469.1, 15099], rtol=0.02)  # Durbin & Koopman
    total, means, _ = dense_kalman(level_system(drift, noise), fit.data[0])
    assert fit.score()[0] == pytest.approx(total)
    np.testing.assert_allclose(fit.trajectories()[0].means, means, rtol=1e-6)
    np.testing.assert_allclose(fit.forecast(steps=2)[0].mean, means[[-1, -1]], rtol=1e-6)


def poisson(states, ordered=False):
    def earthquakes(data):
        initial = numpyro.sample("initial", dist.Dirichlet(jnp.ones(states)))
        transition = sample("transition", dist.Dirichlet(jnp.ones(states)), states)
        rates = sample("rates", dist.Gamma(2, 0.1), states)
        observe(data, transition, dist.Poisson(rates.cumsum() if ordered else rates), initial)

    return earthquakes


@pytest.mark.extended
@pytest.mark.parametrize(
    ("states", "ordered", "best"), [(2, False, -341.879), (3, False, -328.528), (3, True, -328.528)]
)
def test_earthquakes_reach_the_likelihood_that_depmix_does(states, ordered, best, corpora):
    fit = sonorant.fit(poisson(states, ordered), corpora / "series/quakes.csv", "em")
    found = fit.parameters
    rates = found["rates"].cumsum() if ordered else found["rates"]
    with np.errstate(divide="ignore"):
        chain = np.log(found["initial"]), np.log(found["transition"])
    total = forward_backward(*chain, stats.poisson.logpmf(fit.data[0], rates))[0]
    assert fit.score()[0] == pytest.approx(total)
    assert best - 0.5 < total < best + 0.001


@pytest.mark.extended
@pytest.mark.exhaustive
def test_earthquakes_go_through_the_whole_workflow(corpora, tmp_path):
    counts, three = sonorant.load(corpora / "series/quakes.csv"), poisson(3)
    gibbs, nuts = (sonorant.fit(three, counts, method) for method in ("gibbs", "nuts"))
    rates = [np.sort(fit.draws()["rates"]).reshape(-1, 3) for fit in (gibbs, nuts)]
    assert gibbs.converged
    assert nuts.converged
    assert (abs(rates[0].mean(0) - rates[1].mean(0)) < 0.2 * rates[1].std(0)).all()
    np.testing.assert_allclose(np.sort(gibbs.parameters["rates"]), rates[0].mean(0), rtol=0.01)
    exported = nuts.to_arviz()
    assert exported["posterior"]["transition"].dims[2:] == ("state", "next_state")
    copies = gibbs.simulate(50)
    assert (copies == copies.round()).all()
    assert copies.mean() == pytest.approx(counts[0].mean(), rel=0.1)
    one, two = sonorant.fit_many([poisson(1), poisson(2)], [counts], "vi")
    assert [ranking.run for ranking in sonorant.compare({"one": one, "two": two})] == ["two", "one"]
    write_report({"three": gibbs}, tmp_path / "report.html")
    assert "earthquakes" in (tmp_path / "report.html").read_text()


@pytest.mark.extended
def test_sites_can_be_frozen_and_states_labelled():
    frozen = sonorant.fit(heavy_tailed, FEW, "vi", frozen={"transition": STICKY})
    np.testing.assert_allclose(frozen.parameters["transition"], STICKY)
    labels = [np.ones(9, int), None]
    labelled = sonorant.fit(heavy_tailed, FEW, "em", labels=labels)
    assert labelled.parameters["transition"][1, 1] > expit(1)


@pytest.mark.extended
@pytest.mark.parametrize("method", methods("vi", among=["vi", "gibbs"]))
@pytest.mark.exhaustive
def test_a_checkpoint_serves_only_the_program_that_made_it(method, tmp_path):
    def levels(center):
        def same_name(data):
            observe(data, steps(), dist.Normal(sample("levels", dist.Normal(center, 0.1), 2)))

        return sonorant.fit(same_name, FEW, method, checkpoint=tmp_path).parameters["levels"]

    first = levels(0.0)
    with pytest.warns(sonorant.SonorantWarning, match="Resuming"):
        np.testing.assert_array_equal(levels(0.0), first)
    assert levels(5.0).min() > 4


@pytest.mark.extended
@pytest.mark.exhaustive
def test_a_chain_that_reads_its_own_past_is_fitted_but_generates_nothing(tmp_path):
    def autoregression(data):
        before = jnp.nan_to_num(jnp.pad(data.values[:, :-1], ((0, 0), (1, 0), (0, 0))))
        slopes = sample("slopes", dist.Uniform(-1, 1), 2)
        observe(data, steps(), dist.Normal(slopes * before))

    rng, frames = np.random.default_rng(3), [0.0]
    for state in path(rng, 800):
        frames.append(rng.normal((-0.8, 0.8)[state] * frames[-1]))
    fit = sonorant.fit(autoregression, np.array(frames)[:, None], "vi")
    np.testing.assert_allclose(np.sort(fit.parameters["slopes"]), [-0.8, 0.8], atol=0.1)
    for predict in (fit.forecast, fit.simulate):
        with pytest.raises(ValueError, match=r"depends on data\.values"):
            predict()
    assert "posterior_predictive" not in fit.to_arviz(20)
    write_report({"own": fit}, tmp_path / "report.html")
    assert "simulated" not in (tmp_path / "report.html").read_text()


@pytest.mark.extended
@pytest.mark.exhaustive
def test_forbidden_moves_leave_gradients_finite():
    def change_point(data):
        stay = numpyro.sample("stay", dist.Beta(2, 2))
        transition = jnp.eye(2).at[0].set(jnp.stack([stay, 1 - stay]))
        emission = dist.Normal(sample("levels", dist.Normal(0, 100), 2))
        observe(data, transition, emission, initial=jnp.array([1.0, 0]))

    frames = np.repeat([9.0, 0], [30, 20]) + np.random.default_rng(0).normal(size=50)
    found = sonorant.fit(change_point, frames[:, None], "em").parameters
    assert found["stay"] == pytest.approx(30 / 32, abs=1e-3)
    np.testing.assert_allclose(found["levels"], [frames[:30].mean(), frames[30:].mean()], atol=0.01)


@pytest.mark.parametrize("method", methods("em", among=["em", "guide"]))
def test_programs_that_are_traced_side_by_side_keep_their_own_sites(method):
    def slow(center):
        def program(data):
            transition = steps()
            time.sleep(0.02)  # Lets another thread in.
            observe(data, transition, dist.Normal(sample("levels", dist.Normal(center, 0.01), 2)))

        return program

    fits = sonorant.fit_many([slow(-1.0), slow(1.0)], [FEW], method, restarts=1)
    levels = [fit.parameters["levels"] for fit in fits]
    np.testing.assert_allclose(levels, [[-1, -1], [1, 1]], atol=0.02)
