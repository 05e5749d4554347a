"""JAX random keys whose draws compile quickly.

On a CPU, each split or draw of JAX's own generator is a loop of several kernels, and those are half
the time that a sampler takes to compile. SplitMix64's hash (Steele, Lea & Flood, 2014) is a few
operations, which fuse into whatever uses them. Like JAX's, this generator hashes a counter under a
64-bit key, and is not for cryptography.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, PRNGKeyArray, UInt32, UInt64

type Words = UInt32[Array, "*keys 2"]

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
# Each use of a key has counters of its own, so a key may be both split and folded.
_BITS, _SPLIT, _FOLD = (np.uint64(use << 62) for use in range(3))


def mix(value: UInt64[Array, "*shape"]) -> UInt64[Array, "*shape"]:
    """SplitMix64's bijection, in which each bit of the input flips about half of the output's."""
    value = (value ^ (value >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> 27)) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> 31)


def _hashed(words: Words, counters: Array) -> Array:
    key = jax.lax.bitcast_convert_type(words, np.uint64)
    # Without the second round, every key's stream would be a shift of every other's.
    return mix(mix(key + counters * _GOLDEN_RATIO) ^ key)


def _counters(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=np.uint64).reshape(shape)


def _words(value: Array) -> Words:
    return jax.lax.bitcast_convert_type(value, np.uint32)


def _seed(seed: Array) -> Words:
    with jax.enable_x64(True):
        return _words(mix(seed.astype(np.uint64)))


def _split(words: Words, shape: tuple[int, ...]) -> Words:
    with jax.enable_x64(True):
        return _words(_hashed(words, _SPLIT + _counters(shape)))


def _fold_in(words: Words, number: Array) -> Words:
    with jax.enable_x64(True):
        return _words(_hashed(words, _FOLD + number.astype(np.uint64)))


def _random_bits(words: Words, width: int, shape: tuple[int, ...]) -> Array:
    with jax.enable_x64(True):
        return _hashed(words, _BITS + _counters(shape)).astype(f"uint{width}")


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=_seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,  # type: ignore[arg-type]
    name="splitmix64",
    tag="mix",
)


def key_of(words: UInt32[np.ndarray, "*keys 2"]) -> PRNGKeyArray:
    """The inverse of `jax.random.key_data`."""
    return jax.random.wrap_key_data(jax.device_put(words), impl=_SPLITMIX)


def new_key(rng: np.random.Generator) -> PRNGKeyArray:
    return key_of(rng.integers(2**32, size=2, dtype=np.uint32))


def standard_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of JAX's own generator, which `jax.random.poisson` insists on."""
    return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl="threefry2x32")
