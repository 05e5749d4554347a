"""What every model must satisfy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import constrain_fn, log_density, potential_energy
from oracles import given, model_log_likelihood, path_log_density

import sonorant
from sonorant.data.batch import Packing, one_per_row
from sonorant.distributions.gradient_sites import STATE_SITES
from sonorant.inference import Gibbs
from sonorant.inference.draws import Point
from sonorant.inference.drivers.driver import keys_like
from sonorant.inference.problem import Problem, log_predictive
from sonorant.inference.program.program import Program
from sonorant.kernels.keys import new_key
from sonorant.kernels.numerics import weighted
from sonorant.models import (
    HMM,
    LDS,
    Categorical,
    ExplicitDurations,
    FactorAnalyzer,
    GaussianHMM,
    GaussianMixture,
    Lattice,
    LatticeHMM,
    MixtureOfFactorAnalyzers,
    ProbabilisticPCA,
    StickBreakingHMM,
    StickyHDPHMM,
    SupervectorHMM,
    SwitchingLDS,
)

MODELS = {
    "full": GaussianHMM(2),
    "left-to-right": GaussianHMM(3, Categorical(3), "left-to-right"),
    "autoregressive": GaussianHMM(2, "ar", "sticky"),
    "stick-breaking": StickBreakingHMM(3, GaussianMixture(2, stick_breaking=True)),
    "sticky-hdp": StickyHDPHMM(3, "diagonal"),
    "factor-analyzer": FactorAnalyzer(1),
    "lds": LDS(2, "full"),
    "slds": SwitchingLDS(2, 2, transitions="dirichlet"),
    "slds-per-regime": SwitchingLDS(2, 1, "full", False, "stick-breaking"),
    "ppca": ProbabilisticPCA(1),
    "factor-mixture": MixtureOfFactorAnalyzers(2, 1),
    "lattice": LatticeHMM(Lattice(3, 1)),
    "durations": GaussianHMM(2, "diagonal", ExplicitDurations(2)),
    "supervector": SupervectorHMM(2, 1),
    "student-t": StickBreakingHMM(3, "student-t"),
    "hdp-durations": StickyHDPHMM(3, "diagonal", durations=2),
    "slds-speakers": SwitchingLDS(2, 1, groups=1),
    "slds-durations": SwitchingLDS(3, 1, transitions="stick-breaking", durations=2),
    "durations-speakers": HMM(2, "full", durations=2, groups=1),
    "lds-speakers": LDS(1, "full", groups=1),
}
# Their likelihoods are only locally affine, and tests/test_nonlinear.py has their oracles.
NONLINEAR = {
    "recurrent-counts": SwitchingLDS(2, 1, "poisson", transitions="recurrent"),
    "recurrent-ar": HMM(2, "ar", "recurrent"),
}
HEADLINE = "full", "stick-breaking", "sticky-hdp", "lds", "slds", "supervector"
# These pair or restrict parts that other models have, so CI only holds them to their oracle.
PAIRINGS = (
    "student-t",
    "hdp-durations",
    "slds-speakers",
    "slds-per-regime",
    "slds-durations",
    "durations-speakers",
    "lds-speakers",
    "durations",
    "factor-analyzer",
    "ppca",
    "factor-mixture",
    "lattice",
)
pytestmark = [
    pytest.mark.usefixtures("x64", "quick_compile"),
    pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning"),
]


def extended_except(*quick, among=MODELS):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.extended) for n in among]


@pytest.fixture(params=extended_except("full", "stick-breaking", "lds"), scope="module")
def name(request):
    return request.param


@pytest.fixture(autouse=True)
def pairings_on_request(request):
    name = getattr(request.node, "callspec", None) and request.node.callspec.params.get("name")
    oracle = request.function is test_the_program_and_the_filter_match_enumeration
    if name in PAIRINGS and not oracle and not request.config.getoption("exhaustive"):
        pytest.skip("run with --exhaustive")


def sequences(name, lengths):
    """Ragged data away from unit scale, with a missing frame and missing channels."""
    rng = np.random.default_rng(0)
    data = [
        5 + 3 * (rng.normal(size=(n, 2)) + 4 * (np.arange(n) // 8 % 2)[:, None]) for n in lengths
    ]
    if name == "left-to-right":
        data = [rng.integers(3, size=(n, 1)).astype(float) for n in lengths]
    if name == "recurrent-counts":
        data = [np.round(abs(frames - 5) / 2) for frames in data]
    data[0][-1, 0] = np.nan
    if name not in ("autoregressive", "recurrent-ar"):
        data[0][1] = data[1][-1] = data[1][0, -1] = np.nan
    return data


def bind(name, data, packing=None):
    data = sonorant.load(data)
    model, encoding = (MODELS | NONLINEAR)[name].adapt(data)
    program = Program.of(model, encoding)
    batch = program.batch(data, packing or one_per_row(data.lengths), float)
    return Problem(program, jax.device_put(batch))


def with_drawn_sites(process, batch, key):
    """The process given a prior draw of what it cannot sum out, and that draw, if there is any."""
    with handlers.trace() as trace, handlers.seed(rng_seed=key):
        process = process.sample_sites(batch)
    return process, {
        n: site["value"] for n, site in trace.items() if site["type"] == "sample"
    } or None


def prior_point(problem, key):
    priors = problem.priors()
    keys = keys_like(key, priors)
    point = Point({block: prior.sample(keys[block]) for block, prior in priors.items()}, None)
    process = problem.process(point.features(problem))
    return point._replace(
        memory=with_drawn_sites(process, problem.batch, jax.random.fold_in(key, 99))[1]
    )


@pytest.fixture(scope="module")
def points(name):
    """Three draws from the prior, for the shortest data. Sampling them is slow to compile."""
    with jax.enable_x64(True):
        problem, draw = bind(name, sequences(name, [4, 2, 1])), eqx.filter_jit(prior_point)
        return [jax.device_get(draw(problem, jax.random.key(seed))) for seed in (1, 2, 3)]


def plain_sites(problem, point):
    """A point in the coordinates that NumPyro gives each site of the model's own program."""
    sites = {name: value for name, value in point.blocks.items() if value.size}
    rows, count = problem.priors().get("transition"), problem.program.structure.num_states
    if hasattr(rows, "sample_settings"):
        learnt, flat = getattr(rows, "_learnt", ["stickiness"]), sites["transition"]
        logits = flat[len(learnt) :].reshape(-1, count - 1)
        sites |= dict(zip(learnt, flat, strict=False))
        sites |= {"shared_weights": logits[0]} if len(logits) > count else {}
        sites["transition"] = logits[-count:]
    if STATE_SITES in sites:
        own = problem.gradient_sites(STATE_SITES)
        free = own.center + own.spread * sites.pop(STATE_SITES)
        sites |= own.group.split(free)
    return sites | (point.memory or {})


def test_the_program_and_the_filter_match_enumeration(name, points):
    data = sequences(name, [4, 2, 1])
    problem, memory = bind(name, data), points[0].memory or {}

    @jax.jit
    def run(point):
        values = constrain_fn(MODELS[name], (data,), {}, plain_sites(problem, point))
        trace = handlers.trace(handlers.substitute(MODELS[name], values)).get_trace(data)
        densities = {
            n: trace[n]["fn"].log_prob(trace[n]["value"])
            for n in trace.keys() & {"observations", "latent"}
        }
        features = point.features(problem)
        parameters = problem.program.describe(features)
        named = {n: trace[n]["value"] for n in parameters}
        return (
            parameters,
            named,
            densities,
            log_predictive(problem.program, features, problem.batch),
        )

    parameters, named, densities, steps = jax.device_get(run(points[0]))
    for parameter in parameters.keys() - ({"transition"} if name == "hdp-durations" else set()):
        assert_allclose(named[parameter], parameters[parameter], atol=1e-12)
    encoding = problem.program.encoding
    opening = encoding.center, encoding.scale**2
    expected = [model_log_likelihood(parameters, frames, opening) for frames in data]
    filtered = steps.sum(1) + [encoding.log_jacobian(frames).sum() for frames in data]
    if "ivector" in memory:
        # The filter samples the vectors.
        assert_allclose(filtered, expected, atol=0.25)
    elif "latent" in memory:
        # GPB2 is exact only up to two frames.
        assert_allclose(filtered[1:], expected[1:], atol=1e-9)
        assert_allclose(filtered[0], expected[0], rtol=0.01)
    else:
        assert_allclose(filtered, expected, atol=1e-9)
    # The program is conditional on whatever it samples.
    own = [given(parameters, w) for w in memory.get("ivector", ())] or [parameters] * len(data)
    if "latent" not in memory:
        expected = [model_log_likelihood(*pair, opening) for pair in zip(own, data, strict=True)]
        assert_allclose(densities["observations"], expected, atol=1e-9)
        return
    triples = zip(own, memory["latent"], data, strict=True)
    joint = densities["observations"].sum() + densities["latent"]
    assert_allclose(joint, sum(path_log_density(*triple) for triple in triples))


@pytest.mark.extended
def test_a_few_frames_find_the_best_mode_of_their_vector():
    problem = bind("durations-speakers", sequences("durations-speakers", [4, 2, 1]))
    batch, grid = problem.batch, np.linspace(-30, 30, 3001)

    @jax.jit
    def errors(key):
        process = problem.process(prior_point(problem, key).features(problem))

        def joint(vector):
            own = process.given({"ivector": jnp.full((len(batch.lengths), 1), vector)})
            return own.log_prob(batch) + jax.scipy.stats.norm.logpdf(vector)

        exact = jax.nn.logsumexp(jax.lax.map(joint, grid), 0) + np.log(grid[1] - grid[0])
        return process.log_predictive(batch).sum(1) - exact

    found = [errors(new_key(np.random.default_rng(seed))) for seed in range(40)]
    assert_allclose(found, 0, atol=0.5)


def test_the_drivers_and_numpyro_see_one_density(name, points):
    data = sequences(name, [4, 2, 1])
    problem = bind(name, data)

    @jax.jit
    def difference(point):
        plain = potential_energy(MODELS[name], (data,), {}, plain_sites(problem, point))
        return plain - potential_energy(problem.unconstrained, (), {}, point.sites())

    differences = [difference(point) for point in points]
    assert_allclose(differences, differences[0], atol=1e-6)


def test_the_programs_gradient_is_that_of_prior_plus_statistics(name, points):
    problem = bind(name, sequences(name, [4, 2, 1]))

    @jax.jit
    def gradients(point):
        priors = problem.priors()
        program = jax.grad(lambda sites: log_density(problem.unconstrained, (), {}, sites)[0])(
            point.sites()
        )

        def likelihood(features):
            def given_parameters():
                process = problem.process(features).sample_sites(problem.batch)
                numpyro.factor("observations", process.log_prob(problem.batch).sum())

            return log_density(given_parameters, (), {}, point.memory or {})[0]

        statistics = jax.grad(likelihood)(point.features(problem))

        def posterior(block, value):
            prior = priors[block]
            if hasattr(prior, "log_normalizer"):
                return prior.update(statistics[block]).log_prob(value)
            return prior.log_prob(value) + weighted(statistics[block], prior.features(value)).sum()

        return [
            (program[b], jax.grad(posterior, 1)(b, v))
            for b, v in point.blocks.items()
            if v.size and b != STATE_SITES
        ]

    for program, conjugate in gradients(points[1]):
        assert_allclose(program, conjugate, rtol=1e-7, atol=1e-7)


def test_potentials_are_affine_in_the_features(name, points):
    problem = bind(name, sequences(name, [4, 2, 1]))

    @jax.jit
    def scores(points):
        ends = jax.vmap(lambda point: point.features(problem))(points)
        memory, first = jax.tree.map(lambda both: both[0], (points.memory, ends))
        assignment, _ = problem.process(first).draw(
            new_key(np.random.default_rng(3)), problem.batch, memory
        )
        line = jax.tree.map(lambda e: jnp.stack([e[0], e[1], 0.3 * e[0] + 0.7 * e[1]]), ends)
        if STATE_SITES in first:
            line[STATE_SITES] = jnp.stack([first[STATE_SITES]] * 3)
        return jax.vmap(lambda f: problem.process(f).score(problem.batch, assignment))(line)

    first, second, between = scores(jax.tree.map(lambda *both: np.stack(both), *points[1:]))
    assert np.isfinite([first, second]).all()
    assert_allclose(between, 0.3 * first + 0.7 * second)


def test_packing_and_padding_change_nothing(name, points):
    data, lengths = sequences(name, [4, 2, 1]), np.array([4, 2, 1])
    # One shape, so one program: a row each, or two sequences in one row beside an empty one.
    apart = Packing((4, 9), np.arange(3), np.zeros(3, int), lengths)
    packed = Packing((4, 9), np.array([2, 0, 2]), np.array([1, 0, 0]), lengths)
    if bind(name, data).program.structure.grouped:
        packed = apart._replace(rows=np.array([3, 0, 1]))

    @eqx.filter_jit
    def sweep(problem):
        features = points[2].features(problem)
        memory = problem.process(features).decode(problem.batch).memory
        return problem.expected_statistics(features, memory)[:2]

    plain, padded = (sweep(bind(name, data, packing)) for packing in (apart, packed))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-8, atol=1e-8), plain, padded)


@pytest.mark.extended
def test_bounds_never_fall(name):
    data = sequences(name, [40, 24])
    for method in ("vi",) if "hdp" in name else ("em", "vi"):
        trace = sonorant.fit(
            MODELS[name], data, method, max_iterations=30, tolerance=0, restarts=1
        ).trace[0]
        assert len(trace) >= 30
        assert trace[-1] > trace[0]
        assert np.diff(trace).min() > -1e-7


def geweke_scores(name, distort=lambda values: values, chains=3000):
    """Alternate fresh data with Gibbs sweeps, which must leave the joint distribution alone.

    Returns z-scores for the change in bounded functions of the parameters and of their fit.
    """
    template = bind(name, sequences(name, [4, 3]))

    def summary(problem, point):
        features = point.features(problem)
        fit = log_predictive(problem.program, features, problem.batch).sum() / 20
        flat = jnp.concatenate([fit[None], *(value.ravel() for value in point.blocks.values())])
        return jnp.concatenate([jnp.tanh(flat), jnp.tanh(flat) ** 2])

    def cycle(point, key):
        path_key, data_key, sweep_key = jax.random.split(key, 3)
        process = template.process(point.features(template))
        process, memory = with_drawn_sites(process, template.batch, path_key)
        point = point._replace(memory=memory)
        values = distort(process.simulate(data_key, template.batch))
        values = jnp.where(jnp.isnan(template.batch.values), jnp.nan, values)
        problem = template.with_batch(template.batch._replace(values=values))
        moved, _ = Gibbs().sweep(problem, point, jnp.zeros(values.shape[:2], int), sweep_key)
        pair = jax.tree.map(lambda *both: jnp.stack(both), point, moved)
        return moved, jnp.diff(jax.lax.map(lambda one: summary(problem, one), pair), axis=0)[0]

    def chain(key):
        return jax.lax.scan(cycle, prior_point(template, key), jax.random.split(key, 20)[-3:])[
            1
        ].sum(0)

    changes = np.asarray(
        jax.jit(lambda keys: jax.lax.map(chain, keys))(
            jax.random.split(new_key(np.random.default_rng(5)), chains)
        )
    )
    return changes.mean(0) / (changes.std(0) + 1e-12) * chains**0.5


@pytest.mark.parametrize("name", extended_except("full", among=MODELS | NONLINEAR), indirect=True)
def test_gibbs_passes_gewekes_test(name):
    assert abs(geweke_scores(name)).max() < 4.2


@pytest.mark.extended
def test_gewekes_test_catches_a_planted_error():
    assert abs(geweke_scores("full", lambda values: 1.2 * values)).max() > 6


@pytest.mark.extended
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in HEADLINE else pytest.mark.exhaustive)
        for name in MODELS | NONLINEAR
    ],
    indirect=True,
)
def test_gibbs_and_nuts_agree(name, request):
    # A random walk explains steps in level as well as two states do, and short chains stay in one
    # of those modes. Fewer frames let them cross, and steps in variance leave only one.
    data = sequences(name, [12, 8] if name in ("slds", "recurrent-counts") else [40, 24])
    if name in ("autoregressive", "recurrent-ar", "slds-per-regime"):
        data = [frames * 20 ** (np.arange(len(frames)) // 8 % 2)[:, None] for frames in data]
    draws = 400
    if name == "slds":
        # NUTS can spend 400 draws in one region of this posterior.
        draws = 1200
        request.getfixturevalue("optimized")
    fits = [
        sonorant.fit(
            (MODELS | NONLINEAR)[name], data, method, chains=1, warmup=200, draws=draws, restarts=1
        )
        for method in ("gibbs", "nuts")
    ]
    errors = [fit.trace.std() / fit.diagnostics["effective_draws"] ** 0.5 for fit in fits]
    assert abs(fits[0].objective - fits[1].objective) < min(
        4 * np.hypot(*errors), fits[0].trace.std()
    )
    assert 0.6 < fits[0].trace.std() / fits[1].trace.std() < 1.6
