"""Allocation of the items of P pairs to their two components, in a fixed number of passes over all M items.

This is Jain and Neal's (2004) restricted Gibbs sampler with all items sampled in parallel. The launch passes
start from the anchors and never read the current allocations; the last pass is the proposal. An item's
allocation is 2 p + s if it is in component s (0 or 1) of pair p, and 2 P if it is in no pair.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import Hyperparameters
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.families.base import Components
from bnp_jax.families.conjugate import ConjugateEmission, Statistics
from bnp_jax.families.rows import Rows, sum_by_label, take_rows
from bnp_jax.infer.moves.base import resolve_allocations
from bnp_jax.layers.label_prior import LabelPrior

# In a sequence, a step's allocation depends on this many later steps. The first pass uses this switch rate.
_LOOKAHEAD, _INITIAL_SWITCH_RATE = 8, 0.02
_INIT_RADIUS = 10
# No allocation has probability zero, so any pair can merge.
_MAX_LOG_ODDS = 30.0


class Pairs(NamedTuple):
    """P pairs of slots, and their items."""

    allocations: Array  # [M], in the current state
    sources: Array  # [M], each item's row of the `LabelPrior` when every pair is merged
    anchors: Array  # [P, 2], the items whose allocations are fixed to the first and the second component
    is_split: Array  # [P]


def allocate_pairs(
    key: Array,
    emission: ConjugateEmission,
    hyperparameters: Hyperparameters,
    rows: Rows,
    reference: Components,
    label_prior: LabelPrior,
    pairs: Pairs,
) -> tuple[Array, Statistics, Array]:
    """Return allocations [M], their statistics [2 P, ...], and their log proposal probabilities [P].

    A pair's allocations are sampled if `pairs.is_split`, and are otherwise `pairs.allocations`. No value of
    `label_prior` that depends on the weights is read.
    """
    num_items, num_pairs, num_sources = len(pairs.allocations), len(pairs.anchors), len(label_prior.log_prior)
    num_slots, pair = 2 * num_pairs, pairs.allocations // 2
    is_member, clipped_pair = pair < num_pairs, jnp.minimum(pair, num_pairs - 1)
    is_anchor = is_member & (jnp.arange(num_items) == take_rows(pairs.anchors, clipped_pair).T)
    is_free, is_merge = is_member & ~is_anchor.any(0), ~take_rows(pairs.is_split, clipped_pair)
    candidates = 2 * clipped_pair + jnp.arange(2)[:, None]
    # Whether an item's predecessor in a sequence is in the same pair.
    is_linked = (
        label_prior.is_markov
        & is_member
        & (pair == jnp.roll(pair, 1))
        & (pairs.sources < label_prior.num_dirichlet_rows)
    )

    def compute_label_log_odds(allocations: Array) -> Array:
        """Return the second component's log odds [M], given the other `allocations` with the same source."""
        counts = backend.count_pairs(pairs.sources, allocations, num_sources, num_slots)
        prior = label_prior.total_concentration * (counts.sum(0) + 0.5) / num_items
        if not label_prior.num_dirichlet_rows:
            return take_rows(jnp.log(prior[1::2] / prior[::2]), clipped_pair)
        other_counts = take_rows(counts.ravel(), pairs.sources * num_slots + candidates) - (
            candidates == allocations
        )
        weights = other_counts + take_rows(prior, candidates)
        return jnp.log(weights[1] / weights[0])

    def compute_switch_rate(allocations: Array) -> Array:
        """Return the fraction [M] of the linked steps in each item's pair that switch component."""
        previous = jnp.roll(allocations, 1)
        outcome = jnp.where(
            is_linked & (jnp.maximum(allocations, previous) < num_slots), allocations != previous, 2
        )
        num_repeats, num_switches = backend.count_pairs(clipped_pair, outcome, num_pairs, 2).T
        return take_rows(
            (num_switches + _INITIAL_SWITCH_RATE) / (num_repeats + num_switches + 1), clipped_pair
        )

    def sample_allocations(
        pass_index: Array, carry: tuple[Array, Statistics, Array]
    ) -> tuple[Array, Statistics, Array]:
        allocations, statistics, _ = carry
        log_likelihood = emission.predict_selected(hyperparameters, rows, statistics, reference, candidates)
        log_odds = (
            log_likelihood[1]
            - log_likelihood[0]
            + jnp.where(is_linked, 0, compute_label_log_odds(allocations))
        )
        log_odds = materialize_array(jnp.clip(jnp.nan_to_num(log_odds), -_MAX_LOG_ODDS, _MAX_LOG_ODDS))[None]
        if label_prior.is_markov:
            log_odds = jnp.where(is_free, log_odds[0], jnp.where(is_anchor[1], _MAX_LOG_ODDS, -_MAX_LOG_ODDS))
            log_odds = _add_sequence_terms(log_odds, is_linked, compute_switch_rate(allocations))
        outcomes = draws.sample_uniform(key, (num_items,), pass_index) < jax.nn.sigmoid(log_odds)
        outcomes = jnp.where(
            is_merge & (pass_index == emission.num_allocation_passes - 1),
            pairs.allocations % 2 == 1,
            outcomes,
        )
        is_second, follows_second = resolve_allocations(
            jnp.where(is_free, outcomes, is_anchor[1]), jnp.bool_(False)
        )
        log_odds = jnp.where(follows_second, log_odds[-1], log_odds[0])
        allocations = materialize_array(jnp.where(is_member, 2 * pair + is_second, num_slots))
        return (
            allocations,
            emission.sum_statistics(rows, allocations, reference),
            jnp.where(is_second, log_odds, -log_odds),
        )

    # One step does not identify the dynamics, so in a sequence a component starts with its anchor's window.
    distance = jnp.abs(jnp.arange(num_items) - take_rows(pairs.anchors, clipped_pair).T)
    is_in_window = is_member & (distance.min(0) <= label_prior.is_markov * _INIT_RADIUS)
    initial_allocations = materialize_array(
        jnp.where(is_in_window, 2 * pair + (distance[1] < distance[0]), num_slots)
    )
    initial = (
        initial_allocations,
        emission.sum_statistics(rows, initial_allocations, reference),
        jnp.zeros(num_items),
    )
    allocations, statistics, log_odds = lax.fori_loop(
        0, emission.num_allocation_passes, sample_allocations, initial
    )
    log_probability = sum_by_label(
        lambda index, _: jax.nn.log_sigmoid(take_rows(log_odds, index)),
        jnp.where(is_free, pair, num_pairs),
        num_pairs,
    )
    return allocations, statistics, log_probability


def _add_sequence_terms(log_odds: Array, is_linked: Array, switch_rate: Array) -> Array:
    """Condition `log_odds` [M] on `_LOOKAHEAD` later steps and on each previous allocation, giving [2, M]."""
    repeat_log_odds = materialize_array(
        jnp.where(is_linked, jnp.log1p(-switch_rate) - jnp.log(switch_rate), 0)
    )
    log_odds, message = materialize_array(log_odds), jnp.zeros_like(log_odds)
    for distance in range(_LOOKAHEAD, 0, -1):  # the backward recursion of a two-state chain
        evidence, coupling = jnp.roll(log_odds, -distance) + message, jnp.roll(repeat_log_odds, -distance)
        message = jnp.logaddexp(evidence + coupling, 0) - jnp.logaddexp(evidence, coupling)
    return materialize_array(log_odds + message) + jnp.array([[-1], [1]]) * repeat_log_odds
