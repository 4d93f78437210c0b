"""Forward filtering and backward sampling on many short chunks in parallel.

The sequences are concatenated and split at regularly spaced boundary steps, whose states are fixed. The
chunks are then conditionally independent, and fill the vector lanes for any sequence lengths. The boundaries
have a random offset in each sweep, so this is an exact Gibbs sampler.

Shapes: K states, L steps in a chunk, n chunks in a tile. `log_transitions` is [K + 1, K], as in
`distributions.markov`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from bnp_jax.core import backend, draws
from bnp_jax.core.linalg import matmul
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.xla_utils import apply_if
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.families.base import LogLikelihood
from bnp_jax.families.rows import take_rows

# A state's probability grows at most 1 / _MIN_TRANSITION-fold in a step, so float32 underflow is negligible.
_MIN_TRANSITION = 1e-15
_CPU_CHUNK_LENGTH, _CPU_NUM_LANES = 256, 128
# On a GPU each step of a chunk costs a few launches, so a tile has up to _GPU_TILE_CELLS message cells,
# and the chunk length, within _GPU_CHUNK_LENGTHS, is chosen so that all tiles take _GPU_SERIAL_STEPS steps.
_GPU_TILE_CELLS, _GPU_CHUNK_LENGTHS, _GPU_SERIAL_STEPS, _GPU_UNROLL = 1 << 29, (24, 64), 72, 4


class ChunkLayout(NamedTuple):
    """`num_tiles` tiles, processed sequentially, each of `num_lanes` chunks of `chunk_length` steps."""

    num_tiles: int
    num_lanes: int
    chunk_length: int

    @classmethod
    def compute_chunk_layout(cls, num_steps: int, max_components: int, num_shards: int = 1) -> "ChunkLayout":
        """Return a layout, tuned for the target device, that covers `num_steps` at any boundary offset."""
        if is_tuned_for_gpu():
            tiles_per_shard = -(-num_steps * max_components // (_GPU_TILE_CELLS * num_shards))
            chunk_length = int(np.clip(_GPU_SERIAL_STEPS // tiles_per_shard, *_GPU_CHUNK_LENGTHS))
            num_tiles = tiles_per_shard * num_shards
            num_lanes = -(-num_steps // (chunk_length * num_tiles)) + 1
            # A scan whose length is not a multiple of `unroll` copies all its messages.
            return cls(
                num_tiles,
                num_lanes,
                -(-num_steps // ((num_tiles * num_lanes - 1) * _GPU_UNROLL)) * _GPU_UNROLL,
            )
        num_chunks = -(-num_steps // (_CPU_CHUNK_LENGTH * num_shards)) + 1
        num_tiles = max(round(num_chunks / _CPU_NUM_LANES), 1) * num_shards
        num_lanes = min(_CPU_NUM_LANES, num_chunks if num_chunks < 8 else num_chunks // 8 * 8)
        return cls(num_tiles, num_lanes, max(-(-num_steps // (num_tiles * num_lanes - 1)), 2))


class _Tile(NamedTuple):
    steps: Array  # [L, n], clipped to the data
    is_valid: Array  # [L, n], false for padding
    is_start: Array  # [L, n], true for first steps and padding
    old_states: Array  # [L, n], the current states; the last row is fixed
    previous_states: Array  # [n], the state before each chunk

    def get_log_transitions(self, log_transitions: Array, states: Array) -> Array:
        """Return the log probability [L, n] of each transition in `states` [L, n]."""
        source = jnp.where(
            self.is_start, len(log_transitions) - 1, jnp.vstack([self.previous_states, states[:-1]])
        )
        return take_rows(log_transitions.ravel(), source * log_transitions.shape[1] + states)


class _MessageOps(NamedTuple):
    """Operations on messages [K, n] in one representation. `t` is the destination step.

    Messages are unnormalised. The step that reads one divides by its total, which is an extra row of that
    step's product with the transition matrix.

    Attributes:
        update_message: maps (t, message, likelihood) to the next message and the log total of `message`.
        compute_backward_weights: maps (t, message, states at t, is_linked) to weights of the states at t - 1.
    """

    from_log: Callable[[Array], Array]
    update_message: Callable[[Array, Array, Array], tuple[Array, Array]]
    compute_log_total: Callable[[Array], Array]
    compute_backward_weights: Callable[[Array, Array, Array, Array], Array]


def _build_probability_ops(log_transitions: Array, tile: _Tile) -> _MessageOps:
    """Return fast operations on probabilities, with transitions clipped below at `_MIN_TRANSITION`."""
    transitions = jnp.maximum(jnp.exp(log_transitions), _MIN_TRANSITION)
    incoming = jnp.pad(transitions[:-1].T, ((0, 1), (0, 0)), constant_values=1)
    initial = transitions[-1][:, None]

    def update_message(t: Array, message: Array, likelihood: Array) -> tuple[Array, Array]:
        sums = matmul(incoming, message)
        return jnp.where(tile.is_start[t], initial, sums[:-1] * (1 / sums[-1])) * likelihood, jnp.log(
            sums[-1]
        )

    def compute_backward_weights(t: Array, message: Array, next_states: Array, is_linked: Array) -> Array:
        return message * jnp.where(is_linked, take_rows(incoming, next_states).T, 1)

    return _MessageOps(
        jnp.exp, update_message, lambda message: jnp.log(message.sum(0)), compute_backward_weights
    )


def _build_log_ops(log_transitions: Array, tile: _Tile, log_slices: Array | None = None) -> _MessageOps:
    """Return log-space operations, which are exact for any input.

    With `log_slices` [L, n], transitions at or above the slice have equal weight, and the others have none.
    """
    padded = jnp.pad(log_transitions, ((0, 0), (0, 1)))[..., None]

    def apply_slice(t: Array, log_probability: Array) -> Array:
        if log_slices is None:
            return log_probability
        return jnp.where(log_probability >= log_slices[t], 0.0, LOG_ZERO)

    def update_message(t: Array, message: Array, log_likelihood: Array) -> tuple[Array, Array]:
        log_weights = apply_slice(t, padded)
        log_sums = logsumexp(message[:, None] + log_weights[:-1], 0)
        log_predicted = jnp.where(tile.is_start[t], log_weights[-1, :-1], log_sums[:-1] - log_sums[-1])
        return jnp.maximum(log_predicted + log_likelihood, LOG_ZERO), log_sums[-1]

    def compute_backward_weights(t: Array, message: Array, next_states: Array, is_linked: Array) -> Array:
        log_joint = message + jnp.where(
            is_linked, apply_slice(t, take_rows(log_transitions[:-1].T, next_states).T), 0
        )
        return jnp.exp(log_joint - log_joint.max(0))

    return _MessageOps(
        lambda log_values: log_values,
        update_message,
        lambda message: logsumexp(message, 0),
        compute_backward_weights,
    )


def _filter_and_sample(
    key: Array, ops: _MessageOps, log_likelihood: LogLikelihood, tile: _Tile, max_components: int
) -> tuple[Array, Array]:
    """Sample states [L, n]. Also return the log probability [n] of each chunk's data and last state."""
    steps, states = jnp.arange(len(tile.steps)), jnp.arange(max_components)[:, None]
    unroll = _GPU_UNROLL if is_tuned_for_gpu() else 1

    def compute_likelihood(t: Array) -> tuple[Array, Array]:
        """Return the likelihood [K, n] at step `t` divided by its maximum, and the log of that maximum."""
        is_excluded = (t == len(steps) - 1) & (states != tile.old_states[-1])
        log_emission = jnp.where(
            is_excluded, LOG_ZERO, jnp.where(tile.is_valid[t], log_likelihood(tile.steps[t]), 0)
        )
        log_max = log_emission.max(0)
        return ops.from_log(log_emission - log_max), log_max

    def filter_step(message: Array, inputs: tuple[Array, Any]) -> tuple[Array, Any]:
        t, precomputed = inputs
        likelihood, log_max = compute_likelihood(t) if precomputed is None else precomputed
        message, previous_log_total = ops.update_message(t, message, likelihood)
        return message, (message, previous_log_total, log_max)

    def sample_step(next_states: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        t, message, is_linked = inputs
        weights = ops.compute_backward_weights(
            jnp.minimum(t + 1, len(steps) - 1), message, next_states, is_linked
        )
        state = draws.sample_categorical(key, weights, t)
        return state, state

    # A CPU computes the likelihoods per step, in cache. A GPU precomputes them all in a few launches.
    precomputed = jax.vmap(compute_likelihood)(steps) if is_tuned_for_gpu() else None
    first_message = ops.from_log(jnp.where(states == tile.previous_states, 0.0, LOG_ZERO))
    last_message, (messages, log_totals, log_maxima) = lax.scan(
        filter_step, first_message, (steps, precomputed), unroll=unroll
    )
    link_mask = jnp.pad(~tile.is_start[1:], ((0, 1), (0, 0)))
    _, path = lax.scan(
        sample_step, tile.old_states[-1], (steps, messages, link_mask), reverse=True, unroll=unroll
    )
    log_evidence = log_maxima + jnp.vstack([log_totals[1:], ops.compute_log_total(last_message)])
    return path, jnp.where(tile.is_valid, log_evidence, 0).sum(0)


def sample_paths(
    key: Array,
    log_transitions: Array,
    log_likelihood: LogLikelihood,
    is_start: Array,
    labels: Array,
    chunk_layout: ChunkLayout,
    use_beam: bool = False,
) -> tuple[Array, Array]:
    """Update the states `labels` [N] by a Gibbs move.

    With `use_beam`, each step is restricted to transitions above a slice variable sampled below the
    probability of its current transition (Van Gael et al. 2008).

    Returns:
        The new states [N], and the log probability of the data and the boundary states.
    """
    num_steps, max_components = len(labels), log_transitions.shape[1]
    log_transitions = jnp.maximum(log_transitions, LOG_ZERO)
    keys = draws.split_key(key)
    offset = (draws.sample_uniform(keys[-1]) * chunk_layout.chunk_length).astype(
        jnp.int32
    ) % chunk_layout.chunk_length
    tile_steps = (
        jnp.arange(chunk_layout.chunk_length)[:, None]
        + chunk_layout.chunk_length * jnp.arange(chunk_layout.num_lanes)
        - offset
    )

    def sample_tile(tile_index: Array) -> tuple[Array, Array]:
        step = tile_steps + tile_index * tile_steps.size
        index = jnp.clip(step, 0, num_steps - 1)
        previous_states = take_rows(labels, jnp.clip(step[0] - 1, 0, num_steps - 1))
        tile = _Tile(
            index,
            step == index,
            (step != index) | take_rows(is_start, index),
            take_rows(labels, index),
            previous_states,
        )
        path_key, uniform_key, resample_key = draws.split_key(draws.fold_in_key(keys[0], tile_index), 3)
        path, log_evidence = _filter_and_sample(
            path_key, _build_probability_ops(log_transitions, tile), log_likelihood, tile, max_components
        )
        if use_beam:
            log_slices = tile.get_log_transitions(log_transitions, tile.old_states) + jnp.log(
                draws.sample_uniform(uniform_key, index.shape)
            )
            slice_ops = _build_log_ops(log_transitions, tile, log_slices)
            beam_path = _filter_and_sample(resample_key, slice_ops, log_likelihood, tile, max_components)[0]
            return beam_path.T, log_evidence

        # Rejection sampling corrects for _MIN_TRANSITION: a rejected chunk is resampled in log space.
        log_acceptance = jnp.minimum(
            tile.get_log_transitions(log_transitions, path) - np.log(_MIN_TRANSITION), 0
        )
        is_rejected = jnp.log(draws.sample_uniform(uniform_key, previous_states.shape)) > jnp.where(
            tile.is_valid, log_acceptance, 0
        ).sum(0)

        def resample_rejected(approximate: tuple[Array, Array]) -> tuple[Array, Array]:
            exact = _filter_and_sample(
                resample_key, _build_log_ops(log_transitions, tile), log_likelihood, tile, max_components
            )
            return jnp.where(is_rejected, exact[0], approximate[0]), exact[1]

        with jax.named_scope("redraw_in_logs"):
            path, log_evidence = apply_if(is_rejected.any(), resample_rejected, (path, log_evidence))
        return path.T, log_evidence

    paths, log_evidence = backend.map_across_shards(sample_tile, chunk_layout.num_tiles)
    return lax.dynamic_slice_in_dim(paths.ravel(), offset, num_steps), log_evidence.sum()
