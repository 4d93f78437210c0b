"""Exact split-merge moves on P disjoint pairs of slots in parallel, in a fixed number of steps.

The per-item computation runs once for all pairs. It gives each pair a split state: the proposal for a split,
or the current state for a merge. The pairs are then accepted sequentially, by Metropolis-Hastings ratios that
read only counts. This is exact because neither the selection of the pairs nor the proposal of their split
states changes when any one of them splits or merges. See docs/derivations.md.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.assignments.base import AssignmentSampler, LabelledItems, Partition
from bnp_jax.assignments.tokens.document_relabel import add_document_relabel
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import Hyperparameters
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.families.conjugate import ConjugateEmission, take_components
from bnp_jax.families.rows import take_rows
from bnp_jax.infer.moves.base import SplitMerge, sample_pair_components
from bnp_jax.infer.moves.parallel_allocation import Pairs, allocate_pairs
from bnp_jax.layers import label_prior
from bnp_jax.measures import jumps
from bnp_jax.measures.base import Measure, Weights

# There is one pair for every four slots, within these bounds.
_MIN_PAIRS, _MAX_PAIRS, _CANDIDATES_PER_PAIR = 8, 16, 4
_MIN_RATE = 1 / 256


class _Selection(NamedTuple):
    slots: Array  # [P, 2]; K for an unused pair
    anchors: Array  # [P, 2], item indices
    is_split: Array  # [P], whether the pair is currently one component and an empty slot
    num_empty_slots: Array  # counts movable slots only


def attempt_parallel_split_merge(
    key: Array,
    measure: Measure,
    assignment_sampler: AssignmentSampler,
    items: LabelledItems,
    hyperparameters: Hyperparameters,
    old: Partition,
) -> tuple[Partition, Array]:
    """Propose a move for each of P pairs. Return the resulting partition and whether any was accepted."""
    emission, max_components = assignment_sampler.emission, assignment_sampler.max_components
    assert isinstance(emission, ConjugateEmission)
    keys = draws.split_key(key, 7)
    old_prior = assignment_sampler.build_label_prior(old.weights, hyperparameters)
    jump_prior = measure.build_jump_prior(keys[0], old.weights, hyperparameters)
    slots, anchors, is_split, num_empty_slots = _select_pairs(
        keys[1], assignment_sampler, items, old.labels, jump_prior.is_movable
    )
    num_pairs = len(slots)
    is_used = slots[:, 0] < max_components
    clipped_slots = jnp.minimum(slots, max_components - 1)

    # Each slot's position in `slots.ravel()`, or 2 P; the extra entry is for padding.
    position = jnp.full(max_components + 1, 2 * num_pairs, jnp.int32)
    position = position.at[jnp.where(slots < max_components, slots, max_components + 1).ravel()].set(
        jnp.arange(2 * num_pairs, dtype=jnp.int32), mode="drop"
    )
    pair_of_slot = jnp.minimum(position // 2, num_pairs - 1)
    is_paired, is_second = position < 2 * num_pairs, position % 2 == 1
    partner = jnp.where(is_paired, slots.ravel()[position ^ 1], jnp.arange(max_components + 1)).astype(
        jnp.int32
    )

    def merge_labels(labels: Array, is_merged: Array) -> Array:
        return take_rows(
            jnp.where(is_second & is_merged[pair_of_slot], partner, jnp.arange(max_components + 1)), labels
        )

    merged_sources = old_prior.compute_sources(items.sources, merge_labels(old.labels, is_used))
    pairs = Pairs(take_rows(position, old.labels), merged_sources, anchors, is_split)
    reference = emission.blank(2 * num_pairs)
    if old.components is not None:
        reference = take_components(old.components, clipped_slots[:, 0].repeat(2))
    allocations, statistics, log_allocation = allocate_pairs(
        keys[2], emission, hyperparameters, items.rows, reference, old_prior, pairs
    )
    split_labels = jnp.where(allocations < 2 * num_pairs, slots.ravel()[allocations], old.labels)
    split_counts = old_prior.count_labels(
        old_prior.compute_sources(items.sources, split_labels), split_labels
    )

    statistics, reference = jax.tree.map(
        lambda leaf: leaf.reshape(num_pairs, 2, *leaf.shape[1:]), (statistics, reference)
    )
    proposals = jax.vmap(jumps.propose_jumps, (0, None, None, 0, 0, 0))(
        _derive_keys(keys[3], num_pairs),
        jump_prior,
        old.weights.atoms,
        clipped_slots,
        is_split,
        _build_fraction_proposal(split_counts, old_prior.num_dirichlet_rows, clipped_slots),
    )
    split_log_ratio = jax.vmap(partial(emission.compute_log_bayes_factor, hyperparameters))(
        statistics, reference
    )
    split_log_ratio += proposals.log_ratio - log_allocation
    thresholds = jnp.log(draws.sample_uniform(keys[4], (num_pairs,))) - jnp.where(
        is_split, split_log_ratio, -split_log_ratio
    )
    thresholds, proposals = jax.tree.map(
        materialize_array, (jnp.where(is_used, thresholds, jnp.inf), proposals)
    )

    def compute_weights(is_accepted: Array) -> Weights:
        return jumps.apply_jumps(
            old.weights, jump_prior, jnp.where(is_accepted[:, None], slots, max_components), proposals
        )

    def compute_counts(is_accepted: Array) -> Array:
        is_merged = (is_paired & (is_split != is_accepted)[pair_of_slot])[:max_components]
        return old_prior.merge_counts(
            split_counts,
            partner[:max_components],
            is_merged & ~is_second[:max_components],
            is_merged & is_second[:max_components],
        )

    def accept_pair(carry: tuple[Array, Weights], pair: Array) -> tuple[tuple[Array, Weights], None]:
        is_accepted, weights = carry
        is_proposed = is_accepted | (jnp.arange(num_pairs) == pair)
        proposed_weights = compute_weights(is_proposed)._replace(atoms=None)
        log_ratio = label_prior.compute_log_ratio(
            assignment_sampler.build_label_prior(weights, hyperparameters),
            assignment_sampler.build_label_prior(proposed_weights, hyperparameters),
            compute_counts(is_accepted),
            compute_counts(is_proposed),
            clipped_slots[pair],
        )
        # A split selects its second slot uniformly from the empty slots of the merged state.
        num_available = num_empty_slots + jnp.where(is_accepted, jnp.where(is_split, -1, 1), 0).sum()
        log_ratio += jnp.where(is_split[pair], jnp.log(num_available), -jnp.log(num_available + 1))
        is_pair_accepted = materialize_array(thresholds[pair] < log_ratio)
        return jax.tree.map(
            partial(jnp.where, is_pair_accepted), (is_proposed, proposed_weights), carry
        ), None

    initial = jnp.zeros(num_pairs, bool), old.weights._replace(atoms=None)
    (is_accepted, _), _ = lax.scan(accept_pair, initial, jnp.arange(num_pairs))

    components = old.components
    if components is not None:
        pair_components = jax.vmap(
            lambda key, *pair: sample_pair_components(key, emission, hyperparameters, *pair)
        )(_derive_keys(keys[5], num_pairs), statistics, reference, is_split)
        targets = jnp.where(is_accepted[:, None], slots, max_components)
        components = jax.tree.map(
            lambda leaf, new: leaf.at[targets].set(new, mode="drop"), components, pair_components
        )
    labels = merge_labels(split_labels, is_split != is_accepted).astype(old.labels.dtype)
    weights = measure.refresh_aux_state(keys[6], compute_weights(is_accepted), old.weights, jump_prior)
    return Partition(labels, weights, components), is_accepted.any()


def _select_pairs(
    key: Array, assignment_sampler: AssignmentSampler, items: LabelledItems, labels: Array, is_movable: Array
) -> _Selection:
    """Sample pairs of anchors independently of `labels` [M], and select the first P that share no slot."""
    keys, max_components = draws.split_key(key, 3), assignment_sampler.max_components
    num_pairs = min(max(max_components // 4, _MIN_PAIRS), _MAX_PAIRS, max(max_components // 2, 1))
    order = jnp.arange(_CANDIDATES_PER_PAIR * num_pairs)
    first_anchors, candidates = jax.vmap(assignment_sampler.sample_anchor_candidates, (0, None))(
        _derive_keys(keys[0], len(order)), items.rows
    )
    # A log-uniform rank gives both similar and distant second anchors, for merges and splits at every scale.
    rank = ((candidates.shape[1] + 1) ** draws.sample_uniform(keys[1], order.shape)).astype(jnp.int32) - 1
    anchors = materialize_array(jnp.stack([first_anchors, candidates.at[order, rank].get(mode="clip")], 1))
    slots = take_rows(labels, anchors)
    is_movable = jnp.append(jnp.broadcast_to(is_movable, max_components), False)

    # Every earlier pair, even an unused one, excludes its slots, so accepted moves do not change `is_used`.
    shares_slot = (slots[:, None, :, None] == slots[None, :, None, :]).any((2, 3))
    is_used = ~(shares_slot & (order < order[:, None])).any(1)
    is_used &= is_movable[slots].all(1) & (anchors[:, 0] != anchors[:, 1])
    is_split = slots[:, 0] == slots[:, 1]
    is_empty = is_movable[:max_components] & (backend.count_indices(labels, max_components) == 0)
    num_splits, num_empty_slots = jnp.cumsum(is_used & is_split), is_empty.sum()
    # After the first split without an empty slot, merges are excluded too: their reverse would have no slot.
    is_used &= num_splits <= num_empty_slots

    empty_slots = jnp.argsort(jnp.where(is_empty, draws.sample_uniform(keys[2], (max_components,)), 2))
    second_slots = jnp.where(is_split, empty_slots.at[num_splits - 1].get(mode="clip"), slots[:, 1])
    slots = jnp.where(is_used[:, None], jnp.stack([slots[:, 0], second_slots], 1), max_components).astype(
        jnp.int32
    )
    selected = jnp.argsort(~is_used, stable=True)[:num_pairs]
    return jax.tree.map(
        materialize_array, _Selection(slots[selected], anchors[selected], is_split[selected], num_empty_slots)
    )


def _build_fraction_proposal(
    split_counts: Array, num_dirichlet_rows: int, slots: Array
) -> jumps.FractionProposal:
    """Return proposals [P] centred on the ratio of the two components' draws from the measure.

    A Dirichlet row contributes about one draw for each of its nonzero counts.
    """
    is_dirichlet = jnp.arange(len(split_counts))[:, None] < num_dirichlet_rows
    num_draws = jnp.where(is_dirichlet, split_counts > 0, split_counts).sum(0)
    first_count, second_count = jnp.maximum(num_draws[slots], 1).astype(float).T
    return jumps.FractionProposal(
        jnp.log(first_count / second_count), jnp.sqrt(1 / first_count + 1 / second_count)
    )


def _derive_keys(key: Array, num_keys: int) -> Array:
    return jax.vmap(partial(draws.fold_in_key, key))(jnp.arange(num_keys))


# Created once, because the function object is part of the compilation cache key.
_ATTEMPT_MOVE = add_document_relabel(attempt_parallel_split_merge)


def build_parallel_split_merge(assignment_sampler: AssignmentSampler) -> SplitMerge:
    """Return the GPU move. Its rate is lower than the CPU's: an attempt covers P pairs and all the items."""
    return SplitMerge(_ATTEMPT_MOVE, _MIN_RATE, *assignment_sampler.max_parallel_move_rates)
