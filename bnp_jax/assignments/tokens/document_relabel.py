"""An exact Metropolis-Hastings move that relabels all of a document's tokens of one topic together.

Moving one token to a topic that its document does not use multiplies the probability by about alpha. At a
small alpha, as in short texts, single-token moves therefore never transfer a document, and duplicate topics
persist.

Shapes: M tokens, G documents, K topics, V words.
"""

from collections.abc import Callable
from functools import wraps

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp

from bnp_jax.assignments.base import AssignmentSampler, LabelledItems, Partition
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import Hyperparameters
from bnp_jax.core.special import compute_lgamma_difference
from bnp_jax.core.xla_utils import apply_if, materialize_array
from bnp_jax.distributions.multipliers import LOG_ABSENT
from bnp_jax.families.conjugate import ConjugateEmission
from bnp_jax.families.rows import take_rows
from bnp_jax.measures.base import Measure, Weights

# Above this alpha, single-token moves suffice. The move leaves alpha unchanged, so the condition is exact.
_MAX_ALPHA = 1.0
_MAX_LOG_RATIO, _FRACTION_SCALE = 1000.0, 1 << 16
# The fixed-point sum over a larger block could overflow an int32.
_MAX_BLOCK_SIZE = (1 << 16) - 1

MoveFunction = Callable[
    [Array, Measure, AssignmentSampler, LabelledItems, Hyperparameters, Partition], tuple[Partition, Array]
]


def add_document_relabel(attempt_move: MoveFunction) -> MoveFunction:
    """Return `attempt_move` followed by `relabel_documents`, in a topic model with alpha < `_MAX_ALPHA`."""

    @wraps(attempt_move)
    def attempt_with_relabel(
        key: Array,
        measure: Measure,
        assignment_sampler: AssignmentSampler,
        items: LabelledItems,
        hyperparameters: Hyperparameters,
        old: Partition,
    ) -> tuple[Partition, Array]:
        if not (assignment_sampler.is_collapsed and "alpha" in hyperparameters):
            return attempt_move(key, measure, assignment_sampler, items, hyperparameters, old)
        keys, is_enabled = draws.split_key(key), hyperparameters["alpha"] < _MAX_ALPHA
        new, is_changed = attempt_move(keys[0], measure, assignment_sampler, items, hyperparameters, old)

        def update_labels(labels: Array) -> Array:
            relabelled = relabel_documents(
                keys[1], assignment_sampler, items._replace(labels=labels), new.weights, hyperparameters
            )
            return jnp.where(is_enabled, relabelled, labels)

        labels = apply_if(backend.reduce_max_over_chains(is_enabled), update_labels, new.labels)
        return new._replace(labels=labels), is_changed | is_enabled

    return attempt_with_relabel


def relabel_documents(
    key: Array,
    assignment_sampler: AssignmentSampler,
    items: LabelledItems,
    weights: Weights,
    hyperparameters: Hyperparameters,
) -> Array:
    """Return the labels [M] after one proposal per document, independent given a sample of the topics.

    A random anchor token selects the block of tokens that share its label. A topic is proposed for the block
    in proportion to its weight for the anchor's word, and is rejected if the document already uses it.
    """
    emission = assignment_sampler.emission
    max_components = assignment_sampler.max_components
    keys = draws.split_key(key, 4)
    assert isinstance(emission, ConjugateEmission)
    labels = items.labels
    words = jnp.asarray(items.rows.values)[:, 0]
    reference = emission.blank(max_components)
    posterior = emission.compute_posterior(
        hyperparameters, emission.sum_statistics(items.rows, labels, reference), reference
    )
    log_topics = materialize_array(emission.sample_posterior(keys[0], posterior))
    log_prior = assignment_sampler.build_label_prior(weights, hyperparameters).log_prior
    num_documents, documents = len(log_prior), items.sources
    indices = jnp.arange(num_documents)
    scatter_indices = jnp.where(labels < max_components, documents, num_documents)

    anchors = _sample_anchors(keys[1], scatter_indices, num_documents)
    current = jnp.minimum(take_rows(labels, anchors), max_components - 1)
    log_total_weights = logsumexp(weights.log_weights, 0)
    proposed, is_allowed = _sample_topics(
        keys[2], log_topics.T + log_total_weights, take_rows(words, anchors)
    )
    if weights.is_active is not None:
        is_allowed &= weights.is_active[current] & weights.is_active[proposed]

    old_labels, new_labels = take_rows(current, documents), take_rows(proposed, documents)
    is_member = labels == old_labels
    memberships = jnp.stack([is_member, labels == new_labels], 1).astype(jnp.int32)
    block_sizes, target_sizes = jax.ops.segment_sum(memberships, scatter_indices, num_documents).T
    # The probability of the anchor's word cancels with the proposal.
    is_scored = is_member & (jnp.arange(len(labels)) != take_rows(anchors, documents))
    by_token = jnp.where(is_scored, log_topics[new_labels, words] - log_topics[old_labels, words], 0)
    log_ratio = _sum_by_document(by_token, scatter_indices, num_documents)
    old_log_prior, new_log_prior = log_prior[indices, current], log_prior[indices, proposed]
    # An absent topic's log weight is finite, so a block's likelihood could outweigh it. Both conditions hold
    # for the reverse move too, which keeps it exact.
    is_allowed &= (
        jnp.minimum(old_log_prior, new_log_prior) - jnp.log(hyperparameters["alpha"]) > LOG_ABSENT / 2
    )
    is_allowed &= block_sizes <= _MAX_BLOCK_SIZE
    log_ratio += (new_log_prior - log_total_weights[proposed]) - (old_log_prior - log_total_weights[current])
    concentrations = (jnp.exp(old_log_prior), jnp.exp(new_log_prior))
    block_sizes = jnp.maximum(block_sizes, 1).astype(float)
    log_ratio += compute_lgamma_difference(block_sizes, *concentrations) - compute_lgamma_difference(
        1.0, *concentrations
    )
    is_accepted = (
        is_allowed & (target_sizes == 0) & (jnp.log(draws.sample_uniform(keys[3], indices.shape)) < log_ratio)
    )
    return jnp.where(
        is_member & take_rows(materialize_array(is_accepted), documents), new_labels, labels
    ).astype(labels.dtype)


def _sample_topics(key: Array, log_weights: Array, words: Array) -> tuple[Array, Array]:
    """Sample topics [G] for `words` [G] from `log_weights` [V, K], and flag those of positive weight.

    Bisection costs log K for each document. Rounding in the cumulative sums could select a weight of zero.
    """
    weights, max_components = jnp.exp(log_weights - log_weights.max(1, keepdims=True)), log_weights.shape[1]
    cumulative = materialize_array(jnp.cumsum(weights, 1))
    targets, topics = draws.sample_uniform(key, words.shape) * cumulative[words, -1], jnp.zeros_like(words)
    for bit in reversed(range((max_components - 1).bit_length())):
        candidates = jnp.minimum(topics + (1 << bit), max_components - 1)
        topics = materialize_array(jnp.where(cumulative[words, candidates - 1] < targets, candidates, topics))
    return topics, weights[words, topics] > 0


def _sum_by_document(log_ratios: Array, documents: Array, num_documents: int) -> Array:
    """Sum `log_ratios` [M] by document [G], in fixed point: a GPU's float scatter-add is nondeterministic."""
    clipped = jnp.clip(log_ratios, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    parts = jnp.stack([jnp.round(clipped), jnp.round((clipped - jnp.round(clipped)) * _FRACTION_SCALE)], 1)
    sums = jax.ops.segment_sum(parts.astype(jnp.int32), documents, num_documents)
    return sums[:, 0] + sums[:, 1] / _FRACTION_SCALE


def _sample_anchors(key: Array, documents: Array, num_documents: int) -> Array:
    """Sample one token [G] per document, or 0 for an empty one. Tokens of document G are padding."""
    priorities = materialize_array(draws.sample_uniform(key, documents.shape))
    is_highest = priorities == jax.ops.segment_max(priorities, documents, num_documents + 1)[documents]
    tokens = jnp.where(is_highest, jnp.arange(len(documents), dtype=jnp.int32), 0)
    return jnp.zeros(num_documents, jnp.int32).at[documents].max(tokens, mode="drop")
