"""The collapsed block update: independent topic proposals for a block's tokens, and a Metropolis correction.

Shapes: B tokens in a block, K = R * L slots (padded) as R runs of L lanes. Count matrices are flattened, with
cell `row * K + topic`, and have a last row for padding.

XLA compiles the update to one CPU loop only if it contains no large reduction, so the sums are unrolled.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from bnp_jax.assignments.base import round_up_to_power_of_two
from bnp_jax.assignments.tokens.base import CountMatrices
from bnp_jax.assignments.tokens.layout import BlockIndex
from bnp_jax.core.lane_draws import gather_run, sample_by_lanes
from bnp_jax.core.special import compute_lgamma_difference
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.distributions.tables import is_new_table
from bnp_jax.families.rows import scatter_add, take_rows


class SweepCounts(NamedTuple):
    """Running counts of one sweep: tokens by cell, and tables by word and by time and topic."""

    words: Array
    documents: Array
    word_tables: Array
    topic_tables: Array


class BlockPrior(NamedTuple):
    """The Dirichlet parameters of a block update.

    Attributes:
        words, word_total: the parameters [V + 1] of a topic, and their sum.
        topics: [T, K], the parameters of a document at each time.
        is_active: [K], as in `Weights`.
        part_mass: [K], each topic's mass on the current part of a partitioned vocabulary.
    """

    words: Array
    word_total: Array
    topics: Array
    is_active: Array | None
    part_mass: Array | float = 1.0


class TokenBlock(NamedTuple):
    """B tokens. `times` is None when there is one time."""

    words: BlockIndex
    documents: BlockIndex
    times: Array | None
    topics: Array


def compute_block_lanes(max_components: int) -> int:
    """Return the lane count L for `max_components` slots."""
    return min(
        round_up_to_power_of_two(max_components), max(16, round_up_to_power_of_two(int(max_components**0.5)))
    )


def update_block(
    counts: CountMatrices, sweep_counts: SweepCounts, prior: BlockPrior, block: TokenBlock, uniforms: Array
) -> tuple[CountMatrices, SweepCounts, Array, Array]:
    """Update one block's topics and sample its tokens' new tables, using `uniforms` [5, B].

    Returns:
        The updated `counts` and `sweep_counts`, the new topics [B], and the sum over tokens of
        log(word's prior + earlier tokens in its cell).
    """
    (words, documents, times, old_topics), num_slots = block, prior.topics.shape[1]
    time_cells = jnp.zeros_like(old_topics) if times is None else times * num_slots
    has_word, has_document = (block_index.rows < block_index.num_rows for block_index in (words, documents))

    def add_tokens(counts: CountMatrices, topics: Array, by_topic: Array, sign: int) -> CountMatrices:
        return CountMatrices(
            scatter_add(counts.words, words.rows * num_slots + topics, sign * has_word),
            scatter_add(counts.documents, documents.rows * num_slots + topics, sign * has_document),
            counts.topics + sign * by_topic,
        )

    def count_topics(topics: Array) -> Array:
        return scatter_add(jnp.zeros_like(counts.topics), topics, has_word)

    old_histogram = count_topics(old_topics)
    counts = add_tokens(counts, old_topics, old_histogram, -1)
    word_prior = materialize_array(take_rows(prior.words, words.rows))
    new_topics = _propose_topics(counts, prior, word_prior, block, uniforms[0], uniforms[1])
    if prior.is_active is not None:
        new_topics = materialize_array(
            jnp.where(take_rows(prior.is_active, old_topics), new_topics, old_topics)
        )
    new_histogram = count_topics(new_topics)

    # Target / proposal is the effect of the block's own counts, were its tokens sampled sequentially.
    topic_pairs = jnp.stack([old_topics, new_topics])
    word_correction, word_ranks = _compute_log_correction(
        counts.words, words, topic_pairs, num_slots, lambda token, _: take_rows(word_prior, token)
    )
    document_correction, document_ranks = _compute_log_correction(
        counts.documents,
        documents,
        topic_pairs,
        num_slots,
        lambda token, topic: take_rows(prior.topics.ravel(), take_rows(time_cells, token) + topic),
    )
    base = counts.topics.astype(jnp.float32) + prior.word_total
    old_counts, new_counts = old_histogram.astype(jnp.float32), new_histogram.astype(jnp.float32)
    topic_correction = materialize_array(
        compute_lgamma_difference(base, old_counts, new_counts) - (new_counts - old_counts) * jnp.log(base)
    ).sum()
    is_accepted = materialize_array(
        jnp.log(uniforms[4, 0]) < word_correction + document_correction - topic_correction
    )
    topics = materialize_array(jnp.where(is_accepted, new_topics, old_topics))
    counts = add_tokens(counts, topics, jnp.where(is_accepted, new_histogram, old_histogram), 1)

    def rank_tokens(running_counts: Array, block_index: BlockIndex, ranks: Array) -> tuple[Array, Array]:
        # Reading after writing lets XLA update in place. Tokens of one cell then get distinct ranks.
        cells = block_index.rows * num_slots + topics
        running_counts = scatter_add(running_counts, cells, jnp.ones_like(cells))
        earlier = jnp.maximum(take_rows(running_counts, cells).astype(jnp.float32) - 1, 0)
        return running_counts, scatter_add(
            earlier, block_index.repeated_tokens, -jnp.where(is_accepted, ranks[1], ranks[0])
        )

    word_counts, word_rank = rank_tokens(sweep_counts.words, words, word_ranks)
    document_counts, document_rank = rank_tokens(sweep_counts.documents, documents, document_ranks)
    # Without documents, every token is a draw from the top-level measure.
    has_new_table = has_word & (
        ~has_document
        | is_new_table(uniforms[3], document_rank, take_rows(prior.topics.ravel(), time_cells + topics))
    )
    sweep_counts = SweepCounts(
        word_counts,
        document_counts,
        scatter_add(sweep_counts.word_tables, words.rows, is_new_table(uniforms[2], word_rank, word_prior)),
        scatter_add(sweep_counts.topic_tables, time_cells + topics, has_new_table),
    )
    return counts, sweep_counts, topics, jnp.where(has_word, jnp.log(word_prior + word_rank), 0).sum()


def _propose_topics(
    counts: CountMatrices,
    prior: BlockPrior,
    word_prior: Array,
    block: TokenBlock,
    run_uniforms: Array,
    lane_uniforms: Array,
) -> Array:
    """Sample topics [B] in proportion to (n_wk + eta_w) (n_dk + alpha beta_tk) / (n_k + sum of eta)."""
    num_lanes = compute_block_lanes(prior.topics.shape[1])
    num_runs = prior.topics.shape[1] // num_lanes
    base = (counts.topics.astype(jnp.float32) + prior.word_total) / prior.part_mass
    base = base if prior.is_active is None else jnp.where(prior.is_active, base, jnp.inf)
    inverse = materialize_array(1 / base).reshape(num_runs, -1)
    smoothing = materialize_array(prior.topics[0] / base).reshape(num_runs, -1)

    def read_run(matrix: Array, rows: Array, run: int) -> Array:
        return gather_run(matrix.reshape(-1, num_runs, num_lanes), rows, run)

    def compute_weights(run: int) -> Array:
        word_terms = read_run(counts.words, block.words.rows, run) + word_prior[:, None]
        document_counts = read_run(counts.documents, block.documents.rows, run)
        if block.times is None:
            return word_terms * (document_counts * inverse[run] + smoothing[run])
        return word_terms * inverse[run] * (document_counts + read_run(prior.topics, block.times, run))

    return sample_by_lanes([compute_weights(run) for run in range(num_runs)], run_uniforms, lane_uniforms)


def _compute_log_correction(
    matrix: Array,
    block_index: BlockIndex,
    topic_pairs: Array,
    num_slots: int,
    get_prior: Callable[[Array, Array], Array],
) -> tuple[Array, Array]:
    """Return the change in the sum of log(1 + rank / (count + prior)) over repeated tokens, and the ranks.

    `topic_pairs` [2, B] contains the old and the proposed topics.
    """
    topics = topic_pairs.at[:, block_index.repeated_tokens].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    ranks = materialize_array(block_index.compute_ranks(topics))
    prior = get_prior(block_index.repeated_tokens, topics)
    log_terms = jnp.log1p(
        ranks
        / (
            take_rows(
                matrix, take_rows(block_index.rows, block_index.repeated_tokens) * num_slots + topics
            ).astype(jnp.float32)
            + prior
        )
    )
    return (log_terms[1] - log_terms[0]).sum(), ranks
