"""Uniform draws from Threefry-2x32 (Salmon et al. 2011), JAX's default generator, with unrolled rounds.

On a CPU JAX runs the generator's rounds as a loop that XLA cannot fuse, and hashes again at every split.
A sweep makes dozens of small draws, and this form halves both their compile time and their run time.
Keys are ordinary JAX keys.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.xla_utils import materialize_array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_MULTIPLIERS = np.array([0x7FEB352D, 0x846CA68B], np.uint32)


def hash_counters(key: Array, first_counters: Array, second_counters: Array) -> tuple[Array, Array]:
    """Return two random uint32 words for each pair of uint32 counters, using `key` (uint32 [2])."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = first_counters + schedule[0], second_counters + schedule[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            a += b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + schedule[block % 3], b + schedule[(block + 1) % 3] + np.uint32(block)
    return a, b


def sample_uniform(key: Array, shape: tuple[int, ...] = (), stream: Array | int = 0) -> Array:
    """Sample uniforms in (0, 1), with 23 random bits each. Different `stream` values are independent."""
    values = _sample_flat_uniform(jax.random.key_data(key)[-2:], jnp.uint32(stream), math.prod(shape))
    # A GPU computes the bits inside the kernel that reads them, which saves a launch and a pass over memory.
    return (values if is_tuned_for_gpu() else materialize_array(values)).reshape(shape)


@jax.jit(static_argnums=2, inline=True)
def _sample_flat_uniform(key: Array, stream: Array, size: int) -> Array:
    return convert_to_uniform(hash_counters(key, jnp.arange(size, dtype=jnp.uint32), stream)[0])


def sample_bits(key: Array, size: int, streams: Array) -> tuple[Array, Array]:
    """Sample two independent uint32 arrays [..., size], with one row per uint32 in `streams` [..., 1]."""
    return hash_counters(jax.random.key_data(key)[-2:], jnp.arange(size, dtype=jnp.uint32), streams)


def convert_to_uniform(bits: Array) -> Array:
    """Return values in (0, 1) from the 23 high bits of uint32 `bits`."""
    return ((bits >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23


def fold_in_key(key: Array, index: Array | int) -> Array:
    """Derive a key from `key` and the integer `index`.

    Threefry is a cipher, so keys need only be distinct to give independent streams, and a cheap mixing
    function is sufficient. A chain's own key still advances by `jax.random.split`.
    """
    words = jax.random.key_data(key)[-2:]
    words = (words ^ (words[::-1] >> 15)) * _MULTIPLIERS + (jnp.uint32(index) + 1) * _MULTIPLIERS[::-1]
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def split_key(key: Array, num_keys: int = 2) -> list[Array]:
    """Return `fold_in_key(key, index)` for each index below `num_keys`."""
    return [fold_in_key(key, index) for index in range(num_keys)]
