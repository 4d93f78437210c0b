"""Parallel sampling of the topics of n tokens on a GPU. Shapes: V words, S sources of weights, K topics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.assignments.base import round_up_to_power_of_two
from bnp_jax.core import draws
from bnp_jax.core.lane_draws import gather_run, sample_by_lanes
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.families.rows import take_rows

# XLA does not fuse a draw of more than _MAX_RUNS runs.
_MAX_RUNS, _MIN_LANES = 32, 16
# Word probabilities are scaled by this, so that their products with the smallest weights do not underflow.
_WORD_SCALE = 2.0**40


class TokenBatch(NamedTuple):
    """The word, source and current label [n] of each token."""

    words: Array
    sources: Array
    labels: Array


def compute_num_lanes(max_components: int) -> int:
    """Return the smallest lane count for which a draw over `max_components` topics is one kernel."""
    return min(
        round_up_to_power_of_two(max_components),
        max(_MIN_LANES, round_up_to_power_of_two(max_components) // _MAX_RUNS),
    )


def sample_topics(
    key: Array,
    tokens: TokenBatch,
    topics: Array,
    source_weights: Array,
    is_active: Array | None,
    max_chunk_size: int,
    current_products: Array | None = None,
) -> Array:
    """Sample labels [n] in proportion to `topics[word] * source_weights[source]`.

    Args:
        topics: [V, K].
        source_weights: [S, K].
        is_active: [K], as in `Weights`.
        max_chunk_size: the maximum number of tokens sampled at once, which bounds the scratch memory.
        current_products: [n], which replaces the product at each token's current label.
    """
    num_tokens, max_components = len(tokens.labels), topics.shape[1]
    num_lanes, keys = compute_num_lanes(max_components), draws.split_key(key)
    num_runs, chunk_size = -(-max_components // num_lanes), min(max_chunk_size, num_tokens)

    def split_into_runs(matrix: Array) -> Array:
        padded = jnp.pad(matrix.astype(jnp.float32), ((0, 0), (0, -max_components % num_lanes)))
        return materialize_array(padded.reshape(-1, num_runs, num_lanes))

    by_word = split_into_runs(topics * (_WORD_SCALE if is_active is None else _WORD_SCALE * is_active))
    by_source = split_into_runs(jnp.maximum(source_weights, MIN_CONCENTRATION))

    def sample_chunk(chunk_index: Array, new_labels: Array) -> Array:
        # The last chunk may overlap the previous one, and then overwrites the overlapping labels.
        start = jnp.minimum(chunk_index * chunk_size, num_tokens - chunk_size)
        words, sources, old_labels = (lax.dynamic_slice_in_dim(x, start, chunk_size) for x in tokens)
        products = [
            gather_run(by_word, words, run) * gather_run(by_source, sources, run) for run in range(num_runs)
        ]
        if current_products is not None:
            current = lax.dynamic_slice_in_dim(current_products, start, chunk_size) * _WORD_SCALE
            current = materialize_array(current.astype(jnp.float32))[:, None]
            offsets = old_labels[:, None] - jnp.arange(num_lanes)
            products = [jnp.where(offsets == run * num_lanes, current, x) for run, x in enumerate(products)]
        run_uniforms, lane_uniforms = (
            draws.sample_uniform(x, (chunk_size,), chunk_index).astype(jnp.float32) for x in keys
        )
        chunk_labels = sample_by_lanes(products, materialize_array(run_uniforms), lane_uniforms)
        chunk_labels = (
            chunk_labels
            if is_active is None
            else jnp.where(take_rows(is_active, old_labels), chunk_labels, old_labels)
        )
        return lax.dynamic_update_slice_in_dim(new_labels, chunk_labels, start, 0)

    return lax.fori_loop(0, -(-num_tokens // chunk_size), sample_chunk, tokens.labels)
