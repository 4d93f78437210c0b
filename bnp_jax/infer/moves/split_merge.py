"""One exact Metropolis-Hastings move that splits a component in two or merges two, in any model.

The measure splits or merges the pair's weight (`jumps`), the family gives the marginal likelihood of its
items (`ConjugateEmission`), and the assignment sampler gives the prior on the labels (`LabelPrior`).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.assignments.base import AssignmentSampler, LabelledItems, Partition
from bnp_jax.assignments.tokens.document_relabel import add_document_relabel
from bnp_jax.core import draws
from bnp_jax.families.conjugate import ConjugateEmission, take_components
from bnp_jax.families.rows import take_rows
from bnp_jax.infer.moves.allocation import Pair, allocate_pair
from bnp_jax.infer.moves.base import SplitMerge, sample_pair_components
from bnp_jax.layers import label_prior
from bnp_jax.measures import jumps
from bnp_jax.measures.base import Measure

# Launch scans help splits, especially of topics, but not merges. Row 0 is for merges and row 1 for splits.
_LAUNCH_SCAN_COUNTS = np.array([0, 3, 16])
_LAUNCH_SCAN_PROBABILITIES = np.array([[0.9, 0.05, 0.05], [0.25, 0.45, 0.3]])


def attempt_split_merge(
    key: Array,
    measure: Measure,
    assignment_sampler: AssignmentSampler,
    items: LabelledItems,
    hyperparameters: dict[str, Array],
    old: Partition,
) -> tuple[Partition, Array]:
    """Propose one split or merge of `old`. Return the resulting partition and whether it was accepted."""
    emission = assignment_sampler.emission
    max_components = assignment_sampler.max_components
    rows = items.rows
    assert isinstance(emission, ConjugateEmission)
    keys, u = draws.split_key(key, 7), draws.sample_uniform(key, (5,))
    jump_prior = measure.build_jump_prior(keys[0], old.weights, hyperparameters)

    # A split's second anchor is in the first anchor's component; a merge's is a similar item in another.
    is_split, (anchor, candidates) = u[0] < 0.5, assignment_sampler.sample_anchor_candidates(keys[1], rows)
    first_slot = old.labels[anchor]
    anchor_weights = _compute_anchor_weights(old.labels, anchor, candidates)
    position = _sample_index(u[1], jnp.where(is_split, anchor_weights[0], anchor_weights[1]))
    old_prior = assignment_sampler.build_label_prior(old.weights, hyperparameters)
    sources = old_prior.compute_sources(items.sources, old.labels)
    counts = old_prior.count_labels(sources, old.labels)
    is_empty = jump_prior.is_movable & ~counts.any(0)
    slots = jnp.stack(
        [first_slot, jnp.where(is_split, _sample_index(u[2], is_empty), old.labels[candidates[position]])]
    )
    is_valid = jnp.where(
        is_split, (anchor_weights[0, position] > 0) & is_empty.any(), anchor_weights[1, position] > 0
    )
    is_valid &= jnp.append(jnp.broadcast_to(jump_prior.is_movable, max_components), False)[slots].all()
    slots = jnp.minimum(slots, max_components - 1)

    proposal = jumps.propose_jumps(
        keys[2], jump_prior, old.weights.atoms, slots, is_split, jumps.FractionProposal()
    )
    weights = jumps.apply_jumps(old.weights, jump_prior, slots, proposal)
    weight_log_ratio = proposal.log_ratio
    new_prior = assignment_sampler.build_label_prior(weights, hyperparameters)
    is_member = is_valid & ((old.labels == slots[0]) | (old.labels == slots[1]))
    pair = Pair(slots, jnp.stack([anchor, candidates[position]]), is_member, old.labels, sources)
    reference = (
        emission.blank(2)
        if old.components is None
        else take_components(old.components, jnp.stack([first_slot, first_slot]))
    )
    split_prior = old_prior._replace(log_prior=jnp.where(is_split, new_prior.log_prior, old_prior.log_prior))
    launch_index = _sample_index(
        u[3], jnp.where(is_split, _LAUNCH_SCAN_PROBABILITIES[1], _LAUNCH_SCAN_PROBABILITIES[0])
    )
    num_launch_scans = take_rows(_LAUNCH_SCAN_COUNTS, launch_index)
    is_second, statistics, log_allocation = allocate_pair(
        keys[3], emission, hyperparameters, rows, reference, split_prior, pair, is_split, num_launch_scans
    )
    labels = jnp.where(is_member, jnp.where(is_split & is_second, slots[1], slots[0]), old.labels)

    new_anchor_weights = _compute_anchor_weights(labels, anchor, candidates)
    split_weights = jnp.where(is_split, anchor_weights[0], new_anchor_weights[0])
    merge_weights = jnp.where(is_split, new_anchor_weights[1], anchor_weights[1])
    selection_log_ratio = jnp.log(
        merge_weights[position] / merge_weights.sum() * split_weights.sum() * (is_empty.sum() + ~is_split)
    )
    selection_log_ratio += take_rows(
        np.log(_LAUNCH_SCAN_PROBABILITIES[0] / _LAUNCH_SCAN_PROBABILITIES[1]), launch_index
    )
    split_log_ratio = (
        emission.compute_log_bayes_factor(hyperparameters, statistics, reference)
        + weight_log_ratio
        + selection_log_ratio
        - log_allocation
    )
    new_counts = new_prior.count_labels(new_prior.compute_sources(sources, labels), labels)
    label_log_ratio = label_prior.compute_log_ratio(old_prior, new_prior, counts, new_counts, slots)
    is_accepted = is_valid & (
        jnp.log(u[4]) < label_log_ratio + jnp.where(is_split, split_log_ratio, -split_log_ratio)
    )

    components = old.components
    if components is not None:
        pair_components = sample_pair_components(
            keys[4], emission, hyperparameters, statistics, reference, is_split
        )
        components = jax.tree.map(lambda leaf, rows: leaf.at[slots].set(rows), components, pair_components)
    new = Partition(labels, measure.refresh_aux_state(keys[5], weights, old.weights, jump_prior), components)
    return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), new, old), is_accepted


def _compute_anchor_weights(labels: Array, anchor: Array, candidates: Array) -> Array:
    """Return each candidate's weight [2, n] as the second anchor of a split (row 0) and a merge (row 1)."""
    has_same_label = labels[candidates] == labels[anchor]
    return jnp.stack(
        [has_same_label & (candidates != anchor), ~has_same_label / (1.0 + jnp.arange(len(candidates))) ** 2]
    )


def _sample_index(u: Array, weights: Array) -> Array:
    cumulative = jnp.cumsum(weights.astype(float))
    return jnp.argmax((cumulative >= u * cumulative[-1]) & (weights > 0)).astype(jnp.int32)


SEQUENTIAL_SPLIT_MERGE = SplitMerge(
    add_document_relabel(attempt_split_merge), min_rate=1 / 16, max_rate=1, max_search_rate=2
)
