"""Removing redundant topics during warm-up, as `merging` does for other components.

The likelihood of a whole corpus is too noisy to evaluate one small topic, so each topic is evaluated on its
own tokens: by the leave-one-out predictive probability of each token's word, with and without the topic.

Shapes: M tokens, V words, G documents, K topics.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.assignments.base import LabelledItems
from bnp_jax.core import backend
from bnp_jax.core.linalg import matmul
from bnp_jax.core.xla_utils import apply_if
from bnp_jax.families.rows import sum_by_label, take_rows

# A distinct topic gains a nat or more for each of its tokens. A random split gains almost nothing.
_MIN_GAIN_PER_TOKEN = 0.1
_MIN_AFFINITY = 0.25
# Each round of merges is one pass over the tokens, in which a topic belongs to at most one pair.
_MAX_ROUNDS = 3
# A topic with at least `_MIN_MIXTURE_TOKENS` tokens is fitted by EM as a mixture of this many larger topics.
_MAX_CANDIDATE_TOPICS, _MIN_MIXTURE_TOKENS, _NUM_EM_STEPS = 8, 1000, 20
# Keeps the product of two priors within float32.
_MIN_PRIOR = 1e-12


class _TopicCounts(NamedTuple):
    by_word: Array  # [K, V], token counts
    by_document: Array  # [K, G]
    sizes: Array  # [K]
    word_prior: Array  # [V]
    topic_prior: Array  # [K]


def merge_redundant_topics(
    items: LabelledItems, num_documents: int, word_prior: Array, topic_prior: Array, merge_mask: Array | bool
) -> Array:
    """Return new labels [M], with duplicate topics merged and mixtures of other topics reassigned to them.

    Args:
        word_prior, topic_prior: the Dirichlet parameters of a topic [V], and of a document [K].
        merge_mask: [K, K], whether the tokens of topic k may move to topic l.
    """
    max_components, words = len(topic_prior), jnp.asarray(items.rows.values)[:, 0]
    by_word = backend.count_pairs(items.labels, words, max_components, len(word_prior)).astype(float)
    by_document = backend.count_pairs(items.labels, items.sources, max_components, num_documents).astype(
        float
    )
    sizes = by_word.sum(1)
    topics = _TopicCounts(
        by_word, by_document, sizes, *(jnp.maximum(x, _MIN_PRIOR) for x in (word_prior, topic_prior))
    )
    slots = jnp.arange(max_components)
    is_smaller = (sizes[:, None] < sizes) | ((sizes[:, None] == sizes) & (slots[:, None] < slots))
    word_affinity, document_affinity = (
        _compute_affinity(x, sizes) * (is_smaller & merge_mask) for x in topics[:2]
    )
    targets, is_paired = _merge_pairs(topics, items, words, jnp.maximum(word_affinity, document_affinity))
    targets_by_word = _reassign_mixture_topics(topics, word_affinity, targets, is_paired)
    return jnp.where(
        items.labels < max_components,
        targets_by_word.at[items.labels, words].get(mode="clip"),
        max_components,
    )


def _compute_affinity(counts: Array, sizes: Array) -> Array:
    """Return Bhattacharyya coefficients [K, K] of the topics' distributions over the columns of `counts`."""
    roots = jnp.sqrt(counts / jnp.maximum(sizes, 1)[:, None])
    return matmul(roots, roots.T)


def _merge_pairs(
    topics: _TopicCounts, items: LabelledItems, words: Array, affinity: Array
) -> tuple[Array, Array]:
    """Return each topic's merge target [K] (itself if none), and whether it is in a merged pair [K]."""
    slots, larger = jnp.arange(len(affinity)), affinity.argmax(1)
    # Pairs are tried in increasing order of the smaller topic's gain per token, computed in one pass.
    score = -_compute_split_gains(topics, items, words, larger) / jnp.maximum(topics.sizes, 1)
    shares_topic = (larger[:, None] == larger) | (larger[:, None] == slots) | (slots[:, None] == larger)
    ranks_after = (score[:, None] < score) | ((score[:, None] == score) & (slots[:, None] > slots))

    def run_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        round_index, is_candidate, is_merged = carry
        is_tried = is_candidate & ~(shares_topic & ranks_after & is_candidate).any(1)
        is_target = is_tried[:, None] & (larger[:, None] == slots)
        partner = jnp.where(is_tried, larger, jnp.where(is_target.any(0), is_target.argmax(0), slots))
        gains = _compute_split_gains(topics, items, words, partner)
        is_merged |= is_tried & (gains + gains[larger] < _MIN_GAIN_PER_TOKEN * topics.sizes)
        return round_index + 1, is_candidate & ~is_tried & ~(shares_topic & is_merged).any(1), is_merged

    initial_carry = jnp.int32(0), affinity.max(1) > _MIN_AFFINITY, jnp.zeros(len(slots), bool)
    is_merged = lax.while_loop(
        lambda carry: (carry[0] < _MAX_ROUNDS) & carry[1].any(), run_round, initial_carry
    )[2]
    is_merge_target = (is_merged[:, None] & (larger[:, None] == slots)).any(0)
    return jnp.where(is_merged, larger, slots).astype(jnp.int32), is_merged | is_merge_target


def _compute_split_gains(topics: _TopicCounts, items: LabelledItems, words: Array, partner: Array) -> Array:
    """Return the log predictive weight [K] that each topic's tokens would lose in a merge with `partner`."""
    total_prior = topics.word_prior.sum()

    def compute_token_gains(index: Array, labels: Array) -> Array:
        word = take_rows(words, index)
        document = take_rows(items.sources, index)
        pair = jnp.stack([labels, take_rows(partner, labels)])
        counts = jnp.stack(
            [topics.by_word[pair, word], topics.by_document[pair, document], topics.sizes[pair]]
        )
        counts, prior = jnp.maximum(counts - jnp.array([[1], [0]]), 0), take_rows(topics.topic_prior, pair)

        def compute_weight(counts: Array, prior: Array) -> Array:
            return (
                (counts[0] + take_rows(topics.word_prior, word))
                * (counts[1] + prior)
                / (counts[2] + total_prior)
            )

        return jnp.log(compute_weight(counts, prior).sum(0) / compute_weight(counts.sum(1), prior.sum(0)))

    return sum_by_label(compute_token_gains, items.labels, len(partner))


def _reassign_mixture_topics(
    topics: _TopicCounts, affinity: Array, targets: Array, is_paired: Array
) -> Array:
    """Return the new topic [K, V] of each topic's tokens of each word, given the merge `targets` [K]."""
    max_components, by_word, prior = len(targets), topics.by_word, topics.word_prior
    normalisers, order = topics.sizes + prior.sum(), jnp.argsort(topics.sizes)[::-1]

    # Largest first, so that no token moves to a topic that is removed later.
    def try_topic(rank: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        topic = order[rank]
        scores, candidates = lax.top_k(affinity[topic] * carry[1], min(_MAX_CANDIDATE_TOPICS, max_components))

        def try_mixture(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            word_counts, probs = by_word[topic], (by_word[candidates] + prior) / normalisers[candidates, None]

            def run_em_step(_: Array, weights: Array) -> Array:
                return (
                    weights
                    * (probs * (word_counts / (weights[:, None] * probs).sum(0))).sum(1)
                    / topics.sizes[topic]
                )

            weights = lax.fori_loop(
                0, _NUM_EM_STEPS, run_em_step, (scores > 0) / (scores > 0).sum().astype(float)
            )
            joint = weights[:, None] * probs
            gain = (
                word_counts
                * jnp.log((jnp.maximum(word_counts - 1, 0) + prior) / (normalisers[topic] - 1) / joint.sum(0))
            ).sum()
            is_mixture = gain < _MIN_GAIN_PER_TOKEN * topics.sizes[topic]
            word_targets = jnp.where(is_mixture, candidates[joint.argmax(0)], topic).astype(jnp.int32)
            return carry[0].at[topic].set(word_targets), carry[1].at[topic].set(~is_mixture)

        return apply_if(~is_paired[topic] & (scores[0] > _MIN_AFFINITY), try_mixture, carry)

    initial_carry = jnp.broadcast_to(targets[:, None], by_word.shape), targets == jnp.arange(max_components)
    return lax.fori_loop(0, (topics.sizes >= _MIN_MIXTURE_TOKENS).sum(), try_topic, initial_carry)[0]
