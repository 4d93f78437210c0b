"""Recursions over long sequences, which a GPU runs as many short chunks at once."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core.targets import is_tuned_for_gpu

# Maps a carry and one step's inputs to the next carry and that step's outputs, as for `lax.scan`.
StepFunction: TypeAlias = Callable[[Array, Any], tuple[Array, Any]]

CHUNK_LENGTH = 64
# Carries that differ by this much, absolutely or relatively, differ by rounding.
_TOLERANCE_IN_EPSILONS = 8


def scan_in_order(step: StepFunction, initial: Array, inputs: Any, reverse: bool = False) -> Any:
    """Return the stacked outputs of `lax.scan`. Unlike `scan_steps`, it is differentiable on any device."""
    return lax.scan(step, initial, inputs, reverse=reverse)[1]


def scan_steps(step: StepFunction, initial: Array, inputs: Any, reverse: bool = False) -> Any:
    """Return the result of `scan_in_order`, to within rounding.

    A GPU scans all the chunks in parallel from `initial`, and repeats with each chunk starting from the final
    carry of the previous chunk, until no start changes. After pass p the first p chunks are exact, so this
    terminates for any `step`. A filter's dependence on its start decays, so two or three passes are typical.
    """
    num_steps = len(jax.tree.leaves(inputs)[0])
    if not is_tuned_for_gpu() or num_steps <= 2 * CHUNK_LENGTH:
        return scan_in_order(step, initial, inputs, reverse)
    num_chunks, direction = -(-num_steps // CHUNK_LENGTH), -1 if reverse else 1
    indices = jnp.arange(CHUNK_LENGTH)[:, None] + CHUNK_LENGTH * jnp.arange(num_chunks)
    indices = jnp.minimum(indices, num_steps - 1)
    chunked = jax.tree.map(lambda x: jnp.asarray(x)[::direction][indices], inputs)
    tolerance = _TOLERANCE_IN_EPSILONS * jnp.finfo(float).eps

    def scan_chunks(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        num_passes, _, starts, _ = carry
        ends, outputs = lax.scan(jax.vmap(step), starts, chunked)
        new_starts = jnp.concatenate([starts[:1], ends[:-1]])
        is_unchanged = jnp.isclose(new_starts, starts, tolerance, tolerance, equal_nan=True).all()
        return num_passes + 1, is_unchanged, new_starts, outputs

    starts = jnp.broadcast_to(initial, (num_chunks, *initial.shape))
    shapes = jax.eval_shape(scan_chunks, (0, False, starts, None))[3]
    initial_state = jnp.int32(0), jnp.bool_(False), starts, jax.tree.map(jnp.zeros_like, shapes)
    outputs = lax.while_loop(lambda carry: (carry[0] < num_chunks) & ~carry[1], scan_chunks, initial_state)[3]
    return jax.tree.map(
        lambda y: y.swapaxes(0, 1).reshape(-1, *y.shape[2:])[:num_steps][::direction], outputs
    )
