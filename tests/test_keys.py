"""The random generator that every sampler uses."""

import jax
import numpy as np
import pytest
from scipy import stats

from sonorant.kernels.keys import key_of, mix, new_key

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_the_hash_is_splitmix64s(x64):
    steps = np.arange(1, 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert mix(np.uint64(1234567) + steps).tolist() == published


def test_related_keys_give_uniform_and_independent_draws(dtype):
    # Even the key of zeros, and keys that differ in one bit.
    words = np.array([[0, 0], [1, 0], [0, 1], [0, 2**31]], np.uint32)

    @jax.jit
    @jax.vmap
    def relatives(key):
        keys = [key, *jax.random.split(key), jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)]
        return [jax.random.uniform(own, (20_000,), dtype) for own in keys]

    draws = np.concatenate(relatives(key_of(words)))
    assert min(stats.kstest(own, "uniform").pvalue for own in draws) > 1e-4
    correlations = np.corrcoef(np.vstack([draws[:, 1:], draws[:, :-1]]))
    assert abs(correlations - np.eye(len(correlations))).max() < 4.5 / np.sqrt(20_000)


def test_a_chain_of_splits_gives_independent_draws(x64):
    def step(key, _):
        key, own = jax.random.split(key)
        return key, jax.random.uniform(own)

    draws = jax.lax.scan(step, new_key(np.random.default_rng(0)), length=100_000)[1]
    pairs = np.histogram2d(draws[::2], draws[1::2], 30, [[0, 1], [0, 1]])[0]
    assert stats.chisquare(pairs.ravel()).pvalue > 1e-3
