"""XLA fusion barrier and conditional update."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core.targets import is_tuned_for_gpu

T = TypeVar("T")


def materialize_array(x: Array) -> Array:
    """Return `x`, computed once. Otherwise XLA fuses a cheap computation into every consumer."""
    if jnp.issubdtype(x.dtype, jnp.floating) and not is_tuned_for_gpu():
        # On a CPU, JAX 0.10 drops barriers before it fuses, but it never repeats a division.
        x = x / lax.optimization_barrier(jnp.ones_like(x))
    return lax.optimization_barrier(x)


def apply_if(condition: Array, function: Callable[[T], T], value: T) -> T:
    """Return `function(value)` if `condition`, else `value`.

    Unlike `lax.cond` it copies nothing, and under vmap it is skipped if `condition` is false throughout.
    """
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.bool_(False), function(c[1])), (condition, value))[1]
