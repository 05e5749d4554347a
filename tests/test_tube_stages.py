"""The acoustic tube's parts, each against an independent oracle."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, linalg, signal, special, stats

import sonorant
from sonorant.data.recording import as_recording
from sonorant.models.tube import (
    closures,
    comb,
    harmonics,
    laplace,
    numbering,
    resonances,
    smoothing,
    spectrum,
)
from sonorant.models.tube.hum import find_hum, remove_hum
from sonorant.models.tube.model import AcousticTube
from sonorant.models.tube.program import StationaryNoise
from sonorant.models.tube.spectrum import SIZE, LogSpectrum
from sonorant.models.tube.timeline import Signal, in_blocks
from sonorant.speech import synthetic_voices as voices
from sonorant.speech.enhancement import ShortTime

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_the_bayes_factor_integrates_the_scale_out(x64):
    rng = np.random.default_rng(0)
    power, variances = rng.exponential(size=6), rng.uniform(0.2, 3, 6)

    def marginal(shape):
        def density(log_scale):
            return stats.expon.pdf(power, scale=shape * np.exp(log_scale)).prod()

        return integrate.quad(density, -8, 12, epsabs=0)[0]

    constants = 1 / variances[:, None], np.log(variances).sum().reshape(1, 1)
    found = comb.log_bayes_factors(jnp.asarray(power[None]), *constants)
    assert found.item() == pytest.approx(np.log(marginal(variances) / marginal(1.0)), abs=1e-6)


def test_the_polynomial_sine():
    turns = np.linspace(-3, 3, 1001, dtype=np.float32)
    np.testing.assert_allclose(harmonics.sine(turns), np.sin(2 * np.pi * turns), atol=5e-6)


def gliding(rng, f0, chirp, size, rate):
    times, orders = (np.arange(size) - size // 2) / rate, np.arange(1, 9)
    amplitudes = (rng.normal(size=(len(f0), 8)) + 1j * rng.normal(size=(len(f0), 8))) / orders
    cycles = f0[:, None] * times * (1 + chirp[:, None] * times / 2)
    waves = np.exp(2j * np.pi * orders[:, None] * cycles[:, None])
    return np.einsum("fh,fhn->fn", amplitudes, waves).real, amplitudes


def test_harmonics_return_their_amplitudes_and_their_noise():
    rng = np.random.default_rng(1)
    f0, chirp = rng.uniform(60, 400, 32), rng.normal(size=32)
    frames, amplitudes = gliding(rng, f0, chirp, 656, 12000)
    glide = harmonics.Glide(f0, chirp, 0 * f0)
    found = harmonics.demodulate(frames, glide, 12000, 12)
    np.testing.assert_allclose(found.amplitudes[:, :8], amplitudes, atol=2e-3)
    noisy = harmonics.demodulate(frames + 0.1 * rng.normal(size=frames.shape), glide, 12000, 12)
    actual = np.mean(abs(noisy.amplitudes - found.amplitudes) ** 2)
    assert noisy.noise.mean() == pytest.approx(actual, rel=0.25)


def test_refinement_finds_pitch_and_glide_between_grid_points():
    rng = np.random.default_rng(2)
    f0, chirp = rng.uniform(70, 220, 16), rng.normal(size=16)
    start = harmonics.Glide(f0 * rng.uniform(0.99, 1.01, 16), 0 * f0, 0 * f0)
    glide, *_ = harmonics.refine(gliding(rng, f0, chirp, 224, 4000)[0], start, 0 * f0, 4000)
    np.testing.assert_allclose(glide.f0, f0, rtol=1e-3)
    assert np.median(abs(glide.chirp - chirp)) < 0.1


def test_the_open_phase_is_a_resonator_run_backwards(x64):
    orders, pole = np.arange(1.0, 9), -0.4 + 1.3j
    expected = signal.freqs_zpk([], [pole, pole.conjugate()], abs(pole) ** 2, orders)[1].conj()
    magnitude, phase = spectrum.open_phase(jnp.log(jnp.array([[1.3, 0.8]])), orders[None])
    np.testing.assert_allclose(np.exp(magnitude + 1j * phase)[0], expected)


def test_the_jacobian_equals_automatic_differentiation(x64):
    values = spectrum.natural(jnp.asarray(np.random.default_rng(3).normal(size=(1, SIZE))))
    arguments = jnp.array([130.0]), spectrum.harmonic_orders(1, 36)
    automatic = jax.jit(jax.jacfwd(spectrum.voice))(values, *arguments)
    by_hand = jax.jit(spectrum.voice_slopes)(values, *arguments)
    for ours, theirs in zip(by_hand, automatic, strict=True):
        np.testing.assert_allclose(ours[0], theirs[0, :, 0].T, atol=1e-9)


def test_descent_never_raises_the_cost_and_finds_the_formants():
    rng = np.random.default_rng(4)
    truth, f0 = rng.normal(0, 0.5, (8, SIZE)).astype(np.float32), jnp.full(8, 120.0)
    value = jax.jit(spectrum.voice)(spectrum.natural(truth), f0, spectrum.harmonic_orders(8, 40))
    precision, unanchored = LogSpectrum(*[jnp.full((8, 40), 100.0)] * 2), [0 * truth] * 2
    orders = spectrum.harmonic_orders(8, 40)
    evidence = laplace.Evidence(f0, orders, value, precision, laplace.Anchor(*unanchored))
    start = truth + rng.normal(0, 0.05, truth.shape).astype(np.float32)
    fits = [laplace.descend(start, evidence, steps, True) for steps in range(10)]
    assert (np.diff([fit.cost for fit in fits], axis=0) <= 0).all()
    np.testing.assert_allclose(fits[-1].point[:, :3], truth[:, :3], atol=0.03)


def test_smoothing_equals_a_dense_gaussian(x64):
    rng = np.random.default_rng(5)
    roots, (points, gradients) = rng.normal(size=(4, SIZE, 30)), rng.normal(size=(2, 4, SIZE))
    curvatures, run = roots @ roots.mT, np.array([0, 0, 0, 1])
    fits = laplace.Expansion(points, np.zeros(4), gradients, curvatures, np.ones(4))
    means, covariances = jax.jit(smoothing.smooth_expansions)(fits, np.diff(run, prepend=-1) > 0)
    kept = spectrum.PERSISTENCE.astype(float)
    prior = np.block(
        [[np.diag(kept ** abs(i - j)) * (run[i] == run[j]) for j in range(4)] for i in range(4)]
    )
    data, centre = (
        smoothing.FRESH_SHARE * linalg.block_diag(*curvatures),
        points * spectrum.HAS_PRIOR,
    )
    posterior = np.linalg.inv(np.linalg.inv(prior) + data)
    mean = posterior @ (data @ centre.ravel() + smoothing.FRESH_SHARE * gradients.ravel())
    np.testing.assert_allclose(means, mean.reshape(4, -1) + points - centre, atol=3e-3)
    np.testing.assert_allclose(covariances[0], posterior[:SIZE, :SIZE], atol=1e-3)


@pytest.mark.parametrize("size", [8, 9])
def test_stationary_noise_is_a_circulant_gaussian(size, x64):
    rng = np.random.default_rng(size)
    (mean, value), power = rng.normal(size=(2, size)), rng.uniform(0.1, 2, size // 2 + 1)
    covariance = linalg.circulant(np.fft.irfft(power, size))
    noise = StationaryNoise(jnp.asarray(mean), jnp.asarray(power))
    assert noise.log_prob(value) == pytest.approx(
        stats.multivariate_normal.logpdf(value, mean, covariance)
    )
    np.testing.assert_allclose(
        np.cov(noise.sample(jax.random.key(0), (20000,)).T), covariance, atol=0.05
    )


@pytest.mark.parametrize("count", [1, 12, 13, 100])
def test_blocks_leave_no_seams(count):
    values = np.random.default_rng(count).normal(size=count)
    found = in_blocks(lambda i: np.convolve(values[i], np.ones(5), "same"), count, 16, margin=2)
    np.testing.assert_allclose(found, np.convolve(np.pad(values, 2, "edge"), np.ones(5), "valid"))


@pytest.mark.parametrize("rate", [8000, 22050])
def test_unit_gain_gives_back_the_input(rate):
    samples = np.random.default_rng(6).normal(size=(3001, 2)).astype(np.float32)
    transform = ShortTime(as_recording(samples, rate))
    rebuilt = transform.invert(transform.spectra(-4, transform.count + 8))
    np.testing.assert_allclose(rebuilt[4 * transform.hop :][:3001], samples, atol=1e-5)


@pytest.mark.parametrize("mains", [50, 60.03])
def test_hum_goes_and_a_held_vowel_stays(mains):
    rng, times = np.random.default_rng(7), np.arange(24000) / 8000
    hum = sum(np.sin(2 * np.pi * mains * order * times) / order for order in (1, 2, 3, 5))
    wanted = rng.normal(size=len(times)) * np.where(abs(times - 1.5) < 0.3, 3, 0.02)
    samples = (hum + wanted).astype(np.float32)
    remove_hum(samples, 8000, find_hum(samples, 8000))
    assert np.std(samples - wanted) < 0.12 * hum.std()
    assert not len(find_hum(signal.sawtooth(4 * np.pi * mains * times), 8000))


def test_resonances_are_the_roots_of_the_normal_equations():
    rng = np.random.default_rng(8)
    vowels = [voices.vowel(rng, np.full(800, 120.0), voices.random_tract(rng)) for _ in range(20)]
    samples = Signal(np.float32(signal.resample_poly(np.concatenate(vowels), 3, 4)), 12000)
    frames = np.arange(3, 97, 5)
    found = resonances.find_resonances(samples, frames, np.full(len(frames), 5500.0))
    lags = resonances.periodograms(samples, frames) @ resonances._to_correlations(5500.0)
    for frame, fit in np.ndindex(found.ceiling.shape):
        ceiling, own = found.ceiling[frame, fit], lags[frame].reshape(-1, 11)[fit]
        order = round(2 * ceiling / resonances.SPACINGS[fit])
        roots = np.roots(np.r_[1, -linalg.solve_toeplitz(own[:order], own[1 : order + 1])])
        hertz, widths = np.angle(roots) * ceiling / np.pi, -2 * np.log(abs(roots)) * ceiling / np.pi
        for expected in hertz[(hertz > 150) & (hertz < ceiling - 100) & (widths < 700)]:
            assert abs(found.frequency[frame, fit] - expected).min() < 2


def test_the_numbering_equals_enumeration_and_its_interval_reaches_a_rival():
    rng = np.random.default_rng(9)
    formants = np.float32(np.log([500, 1500, 2500, 3500]) + rng.normal(0, 0.08, (4, 5, 4)))
    log_mass, starts = np.float32(rng.normal(size=(4, 5))), np.arange(4) == 0
    expected = np.zeros((4, 5))
    for path in itertools.product(range(5), repeat=4):
        moves = np.diff(formants[range(4), path, :3], axis=0) / numbering._STEP
        weight = stats.t.pdf(moves, 4).prod() * np.exp(0.6 * log_mass[range(4), path].sum())
        expected[range(4), path] += weight
    expected /= expected.sum(1, keepdims=True)
    found = numbering.number(
        numbering.Rivals(formants, formants, 0 * formants, log_mass), starts, 0
    )
    np.testing.assert_array_equal(found.formants, formants[range(4), expected.argmax(1)])
    expected = 0.85 * expected + 0.15 * special.softmax(log_mass, 1)
    found = found._replace(low=found.low - 1e-5, high=found.high + 1e-5)
    held = expected[..., None] * (
        (found.low[:, None] <= formants) & (formants <= found.high[:, None])
    )
    assert (held.sum(1) > 0.9).all() and (found.high > found.formants + 0.01).any()
    for frame, rival in np.argwhere(expected >= 0.05):
        assert (held[frame, rival] > 0).all()


def test_a_track_does_not_jump_to_the_next_formant_for_a_few_frames():
    right, skipped = np.log([[500, 1000, 2300, 3300], [500, 2300, 3300, 4300]], dtype=np.float32)
    formants = np.tile([right, *[skipped] * 4], (12, 1, 1))
    log_mass = np.tile(np.float32([0, -4, -50, -50, -50]), (12, 1))
    log_mass[5:8, :2] = -4, 0
    rivals = numbering.Rivals(formants, formants, 0 * formants, log_mass)
    assert (numbering.number(rivals, np.arange(12) == 0, 0).formants == right).all()


def test_a_speaker_s_vowel_settles_a_doubtful_numbering_and_yields_to_a_clear_one():
    usual, fronted = np.log([[350, 1000, 2300, 3300], [350, 1900, 2400, 3300]], dtype=np.float32)
    formants = np.tile([usual, *[fronted] * 4], (12, 1, 1))
    log_mass = np.tile(np.float32([0, 0, -50, -50, -50]), (12, 1))
    log_mass[:, 0] = np.repeat([-1, -15], 6)
    rivals = numbering.Rivals(formants, formants, 0 * formants, log_mass)
    scores = numbering.phone_scores(rivals, np.tile(usual[:3] + 0.05, (12, 1)))
    found = numbering.number(rivals, np.arange(12) % 6 == 0, scores).formants
    np.testing.assert_array_equal(found, np.repeat([usual, fronted], 6, 0))


@pytest.mark.parametrize("seed", range(5))
def test_the_train_of_closures_is_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    times, gains = np.cumsum(rng.uniform(0.002, 0.009, 9)), rng.normal(2, 2, 9)

    def total(chosen):
        gaps = np.diff(times[list(chosen)])
        costs = 1.5 * np.log1p((np.log(gaps / 0.01) / 0.07) ** 2 / 2)
        costs = np.where(gaps <= 0.0178, np.minimum(costs, 5), 5) + 1e9 * (gaps <= 0.006 / 1.07)
        return gains[list(chosen)].sum() - costs.sum() - 5 * (len(chosen) > 0)

    subsets = (own for size in range(10) for own in itertools.combinations(range(9), size))
    found = closures.likeliest_train(times, gains, np.full(9, 0.01), np.full(9, 0.07))
    assert tuple(found) == max(subsets, key=total)


@pytest.mark.filterwarnings("ignore::sonorant.SonorantWarning")
@pytest.mark.extended
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("nuts", {"chains": 1, "warmup": 25, "draws": 25, "max_tree_depth": 5}),
        ("guide", {"max_iterations": 300, "draws": 25}),
    ],
)
def test_the_shared_drivers_agree_with_the_truth_over_a_vowel(method, settings, tmp_path):
    rng = np.random.default_rng(0)
    tract = voices.random_tract(rng)
    vowel = voices.vowel(rng, np.linspace(224, 216, 4800), tract)
    vowel += 0.03 * vowel.std() * rng.normal(size=len(vowel))
    audio = vowel, voices.RATE
    fit = sonorant.fit(AcousticTube(), audio, method, span=(0.1, 0.2), frames=3, **settings)
    (check,) = fit.checks
    assert isinstance(check.fit, sonorant.Fit) and check.frames.tolist() == [11, 15, 19]
    table = check.table().groupby("quantity")
    assert table["median"].mean()["f0"] == pytest.approx(220, rel=0.003)
    np.testing.assert_allclose(table["median"].mean()[1:4], tract[0, :3], rtol=0.03)
    assert (table["covered"].mean()[:4] > 0.4).all()
    assert fit.diagnostics == check.fit.diagnostics and not fit.converged
    fit.save(tmp_path)
    opened = sonorant.load_fit(tmp_path)
    np.testing.assert_array_equal(opened.checks[0].draws["f2"], check.draws["f2"])
    if method == "nuts":
        tree = opened.to_arviz()
        assert tree.posterior["f1"].dims == ("chain", "draw", "time")
        replicas = tree.posterior_predictive["observations"].mean(("chain", "draw"))
        assert abs(replicas - tree.observed_data["observations"])[:, 5:20].mean() < 0.2
        # Under the prior, frames 40 ms apart move together.
        prior = np.log(tree.prior["f1"][0])
        assert np.corrcoef(prior[:, 0], prior[:, 1])[0, 1] > 0.8


@pytest.mark.extended
def test_draws_of_the_staged_fit_keep_its_intervals():
    rng = np.random.default_rng(0)
    vowel = voices.vowel(rng, np.linspace(224, 216, 4800), voices.random_tract(rng))
    fit = sonorant.fit(AcousticTube(), (vowel, voices.RATE))
    drawn = fit.to_arviz(draws=4000).posterior["f2"][0, :, 15]
    expected = [fit[0][name][15] for name in ("f2_low", "f2", "f2_high")]
    np.testing.assert_allclose(
        drawn.quantile([0.05, 0.5, 0.95]), expected, atol=0.05 * np.ptp(expected)
    )
