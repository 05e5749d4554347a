import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracles import dense_kalman
from scipy import stats

from sonorant.kernels import (
    LinearGaussian,
    kalman_filter,
    kalman_log_likelihood,
    kalman_sample,
    kalman_smoother,
)

TIME = np.arange(50)
pytestmark = pytest.mark.usefixtures("quick_compile")


def cast(dtype, *trees):
    return jax.tree.map(lambda array: jnp.asarray(array, dtype), trees)


def random_system(rng, size, observed, leading=(), rank=None):
    def covariance(n, shape=leading, rank=None):
        root = rng.normal(size=(*shape, n, rank or 2 * n)) / np.sqrt(n)
        return root @ root.mT

    return LinearGaussian(
        rng.normal(size=size),
        covariance(size, (), rank),
        0.7 * rng.normal(size=(*leading, size, size)) / np.sqrt(size),
        covariance(size, rank=rank),
        rng.normal(size=(*leading, observed, size)),
        covariance(observed),
        rng.normal(size=(*leading, size)),
        rng.normal(size=(*leading, observed)),
    )


def one_row(system, leading, row, length):
    def cut(part):
        return np.broadcast_to(part, (row + 1, *part.shape))[row] if len(leading) < 2 else part[row]

    parts = [cut(part)[:length] if leading else part for part in system[2:]]
    return LinearGaussian(*system[:2], *parts)


def assert_matches_dense(result, system, observations, tolerance):
    total, means, covariance = dense_kalman(system, observations)
    time = np.arange(len(observations))
    expected = total, means, covariance[time, :, time], covariance[time[1:], :, time[:-1]]
    assert_allclose(result[0], total, rtol=tolerance, atol=tolerance)
    for found, wanted in zip(result[1:], expected[1:], strict=True):
        assert_allclose(found[: len(wanted)], wanted, atol=tolerance)
        assert not found[len(wanted) :].any()


@pytest.mark.extended
def test_missing_frames_and_channels(dtype):
    unit = np.eye(2)
    system = LinearGaussian(np.zeros(2), unit, 0.9 * unit, 0.19 * unit, unit, 0.05 * (1 + unit))
    values = np.column_stack([np.sin(0.3 * TIME), np.cos(0.3 * TIME)])
    values[10:15] = values[::4, 1] = np.nan
    for kernel in (kalman_smoother, kalman_filter, jax.jit(kalman_smoother)):
        result = kernel(*cast(dtype, system, values))
        assert result.means.dtype == dtype
        assert_allclose(result.log_likelihood, -44.588129, rtol=1e-6)


@pytest.mark.extended
def test_a_vague_prior_with_a_precise_sensor(dtype):
    dynamics, unit = np.array([[1.0, 1], [0, 1]]), np.eye(2)
    system = LinearGaussian(
        np.zeros(2), 1e6 * unit, dynamics, 1e-6 * unit, unit[:1], 1e-4 * unit[:1, :1]
    )
    system, values = cast(dtype, system, (0.5 * TIME + 0.01 * np.sin(TIME))[:, None])
    smoothed, filtered = kalman_smoother(system, values), kalman_filter(system, values)
    tolerance = 1e-3 if dtype == np.float32 else 1e-6
    assert_allclose([smoothed[0], filtered[0]], 136.650507, rtol=tolerance / 20)
    assert_allclose(filtered.covariances[0, 0, 0], 1e-4, rtol=tolerance)
    assert_allclose(smoothed.means[0], [0.003299386, 0.4993863], atol=tolerance / 20)
    assert_allclose(smoothed.covariances[0].diagonal(), [3.686863e-5, 3.640175e-6], rtol=tolerance)

    def by_log_noise(value):
        return kalman_log_likelihood(system._replace(emission_cov=jnp.exp(value)), values)

    noise = jnp.log(system.emission_cov)
    slope = (by_log_noise(noise + 0.05) - by_log_noise(noise - 0.05)) / 0.1
    assert_allclose(jax.grad(by_log_noise)(noise), slope, rtol=0.02)


def test_a_quiet_signal(dtype):
    unit = 1e-10 * np.eye(1)
    system = LinearGaussian(np.zeros(1), unit, 0.9 * np.eye(1), 0.19 * unit, np.eye(1), 0.1 * unit)
    arguments = cast(dtype, system, 1e-5 * np.sin(0.3 * TIME)[:, None])
    smoothed = kalman_smoother(*arguments)
    assert_allclose(smoothed.log_likelihood, 549.974318, rtol=1e-6)
    assert_allclose(smoothed.means[0], 9.519499e-7, rtol=1e-5)
    assert_allclose(kalman_filter(*arguments).covariances[0], 9.090909e-12, rtol=1e-5)


@pytest.mark.extended
def test_a_resonator_with_singular_noise(dtype):
    radius, angle = 0.98, 2 * np.pi * 500 / 16000
    dynamics, unit = np.array([[2 * radius * np.cos(angle), -(radius**2)], [1, 0]]), np.eye(2)
    system = LinearGaussian(
        np.zeros(2), unit, dynamics, np.diag([1.0, 0]), unit[:1], 0.01 * unit[:1, :1]
    )
    arguments = cast(dtype, system, np.sin(angle * TIME)[:, None])
    assert_allclose(kalman_smoother(*arguments).log_likelihood, -47.581060, rtol=1e-6)
    path = kalman_sample(jax.random.key(0), *arguments)
    assert np.isfinite(path).all()
    assert_allclose(path[1:, 1], path[:-1, 0], atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("size", "observed", "leading", "rank", "parallel", "wrap"),
    [
        (3, 2, (), None, False, None),
        (3, 2, (), None, False, jax.jit),
        (2, 4, (7,), None, True, None),
        (3, 4, (3, 7), None, False, None),
        (3, 2, (3, 7), 1, False, None),
        (34, 3, (), None, False, None),
    ],
)
def test_ragged_gappy_batches_match_the_dense_gaussian(
    x64, size, observed, leading, rank, parallel, wrap
):
    rng, lengths = np.random.default_rng(0), np.array([7, 1, 4])
    system = random_system(rng, size, observed, leading, rank)
    values = np.where(rng.random((3, 7, observed)) < 0.3, np.nan, rng.normal(size=(3, 7, observed)))
    values[1, 1:] = np.inf
    smoother = wrap(kalman_smoother) if wrap else lambda *a: kalman_smoother(*a, parallel=parallel)
    smoothed, filtered = smoother(system, values, lengths), kalman_filter(system, values, lengths)
    for row, length in enumerate(lengths):
        result = [np.asarray(part[row]) for part in smoothed]
        assert_matches_dense(
            result, one_row(system, leading, row, length), values[row, :length], 1e-9
        )
        for end in range(1, length + 1):
            total, means, covariance = dense_kalman(
                one_row(system, leading, row, end), values[row, :end]
            )
            assert_allclose(filtered.log_predictive[row, :end].sum(), total, atol=1e-9)
            assert_allclose(filtered.means[row, end - 1], means[-1], atol=1e-9)
            assert_allclose(filtered.covariances[row, end - 1], covariance[-1, :, -1], atol=1e-9)


@pytest.mark.parametrize("gaps", ["none", "frames", "channels", "independent channels"])
def test_rows_that_share_a_pattern(x64, gaps):
    rng = np.random.default_rng(1)
    system, values = random_system(rng, 2, 3), rng.normal(size=(2, 6, 3))
    values[:, 2, : {"none": 0, "frames": 3}.get(gaps, 1)] = np.nan
    if gaps == "independent channels":
        system = system._replace(emission_cov=np.diag([1.0, 2, 3]))
    result = kalman_smoother(system, values)
    assert_matches_dense([part[1] for part in result], system, values[1], 1e-10)
    for filtered, smoothed in zip(kalman_filter(system, values)[1:3], result[1:3], strict=True):
        assert_allclose(filtered[:, -1], smoothed[:, -1], atol=1e-10)


@pytest.mark.extended
def test_float32_stays_accurate_as_conditioning_worsens():
    rng = np.random.default_rng(2)
    for exponent in range(0, -12, -1):
        system, values = random_system(rng, 3, 2), rng.normal(size=(12, 2))
        system = system._replace(dynamics_cov=system.dynamics_cov * 10.0**exponent)
        assert_matches_dense(kalman_smoother(system, values), system, values, 3e-4)
        filtered, (total, means, _) = kalman_filter(system, values), dense_kalman(system, values)
        assert_allclose(filtered.log_likelihood, total, rtol=3e-6)
        assert_allclose(filtered.means[-1], means[-1], atol=3e-4)


@pytest.mark.parametrize("kernel", [kalman_smoother, kalman_filter])
def test_a_sensor_finer_than_the_rounding_of_the_state(kernel):
    """The sensor then reads the state itself, whose steps give the likelihood."""
    steps, unit = np.random.default_rng(6).normal(size=(12, 1)), np.eye(1)
    values = np.float32(1000 + steps.cumsum(0))
    expected = stats.norm.logpdf(np.diff(values[:, 0], prepend=1000)).sum()
    for exponent in range(-6, -15, -1):
        system = LinearGaussian(1000 * unit[0], unit, unit, unit, unit, 10.0**exponent * unit)
        assert_allclose(kernel(system, values).log_likelihood, expected, atol=2e-3)


def test_a_noiseless_sensor(x64):
    rng = np.random.default_rng(3)
    system, values = (
        random_system(rng, 3, 1)._replace(emission_cov=np.zeros((1, 1))),
        rng.normal(size=(6, 1)),
    )
    assert_matches_dense(kalman_smoother(system, values), system, values, 1e-9)


@pytest.mark.parametrize(("rank", "parallel"), [(None, False), (None, True), (1, False)])
def test_sampled_paths_have_the_posterior_moments(x64, rank, parallel):
    rng, count = np.random.default_rng(4), 40_000
    system, values = random_system(rng, 2, 1, rank=rank), rng.normal(size=(5, 1))
    _, means, covariance = dense_kalman(system, values)
    paths = kalman_sample(
        jax.random.key(0), system, np.tile(values, (count, 1, 1)), parallel=parallel
    )
    covariance = covariance.reshape(10, 10)
    error = 5 * covariance.max() ** 0.5 / count**0.5
    assert_allclose(paths.mean(0), means, atol=error)
    assert_allclose(
        np.cov(paths.reshape(count, 10).T), covariance, atol=2 * error * covariance.max() ** 0.5
    )


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.extended
def test_likelihood_gradients_match_the_dense_gaussian(x64, rank):
    rng = np.random.default_rng(5)
    system, values = random_system(rng, 2, 2, rank=rank), rng.normal(size=(5, 2))
    system = system._replace(emission_cov=np.diag([1.0, 2]))
    values[1, 0] = values[3] = np.nan
    gradient = jax.grad(kalman_log_likelihood)(system, values)
    for name, part in system._asdict().items():
        step = 1e-6 * rng.normal(size=part.shape)
        step = step + step.T if name.endswith("cov") else step
        ends = [dense_kalman(system._replace(**{name: part + s}), values)[0] for s in (step, -step)]
        assert_allclose((getattr(gradient, name) * step).sum(), (ends[0] - ends[1]) / 2, rtol=1e-5)


@pytest.mark.extended
def test_moments_and_second_derivatives_match_finite_differences(x64):
    rng = np.random.default_rng(6)
    system, values = random_system(rng, 2, 1), rng.normal(size=(2, 4, 1))

    def bound(kernel):
        def function(dynamics, root):
            changed = system._replace(dynamics=dynamics, dynamics_cov=root @ root.T + jnp.eye(2))
            return kernel(changed, values, np.array([4, 2]))

        return function

    point = system.dynamics, np.eye(2)
    check_grads(bound(kalman_smoother), point, 1, eps=1e-6)
    check_grads(
        jax.grad(lambda *p: bound(kalman_log_likelihood)(*p).sum()), point, 1, ["fwd"], eps=1e-6
    )


@pytest.mark.extended
def test_vmap_over_systems_of_which_one_is_singular():
    rng = np.random.default_rng(7)
    systems, values = (
        [random_system(rng, 2, 2, rank=rank) for rank in (None, 1)],
        rng.normal(size=(5, 2)),
    )
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *systems)
    totals, gradients = jax.vmap(jax.value_and_grad(kalman_log_likelihood), (0, None))(
        stacked, values
    )
    assert_allclose(totals, [dense_kalman(system, values)[0] for system in systems], rtol=1e-5)
    assert all(np.isfinite(part).all() for part in gradients)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dynamics": np.eye(3)}, "dynamics has shape"),
        ({"emission": np.ones((4, 1, 2))}, "emission has shape"),
        ({"dynamics_cov": -np.eye(2)}, "dynamics_cov must be symmetric and positive"),
        ({"initial_cov": np.array([[1.0, 0.5], [0, 1]])}, "initial_cov must be symmetric"),
    ],
)
def test_invalid_systems_are_named(change, message):
    system = random_system(np.random.default_rng(8), 2, 1)._replace(**change)
    with pytest.raises(ValueError, match=message):
        kalman_smoother(system, np.zeros((5, 1)))
