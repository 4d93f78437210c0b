"""Merging duplicate components, during warm-up only.

Initialisation with many components splits many clusters. The exact moves merge them one at a time, and rarely
on large data, so warm-up tries the merges directly. This is not reversible: it only selects the initial state
of the exact sampler.
"""

from itertools import takewhile
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.assignments.base import AssignmentSampler, AssignmentState, UncollapsedSampler
from bnp_jax.core import backend, draws
from bnp_jax.core.subsampling import compute_subsample_indices
from bnp_jax.core.xla_utils import apply_if
from bnp_jax.distributions.multipliers import LOG_ABSENT
from bnp_jax.families.categorical import compute_pseudo_counts
from bnp_jax.families.rows import map_items
from bnp_jax.infer.running.executor import ChainExecutor
from bnp_jax.infer.running.topic_merging import merge_redundant_topics
from bnp_jax.infer.sampler import Sampler, State

_SUBSAMPLE_SIZE, _NUM_IMPUTATIONS = 8192, 10
# Sweeps before a merge is evaluated. After a batch of merges, the variances need longer to adapt.
_NUM_PAIR_TRIAL_SWEEPS, _NUM_BATCH_TRIAL_SWEEPS = 2, 8
_MAX_REJECTED_MERGES = 3
# Two components overlap if the items of one lose less log likelihood than this in the other.
# It corresponds to means 2.5 standard deviations apart.
_MAX_OVERLAP_LOSS = 3.0

Pair: TypeAlias = tuple[int, int]


def merge_duplicates(executor: ChainExecutor, states: list[State]) -> list[State]:
    """Merge the most similar pairs of components while the log likelihood loss is below their BIC penalty."""
    assignment_sampler = executor.sampler.assignment_sampler
    if assignment_sampler.is_collapsed:
        return executor.map_compiled(_merge_topics, states) if "alpha" in executor.sampler.priors else states
    assert isinstance(assignment_sampler, UncollapsedSampler)
    if assignment_sampler.emission.memory and assignment_sampler.rows.incomplete_indices is not None:
        states = executor.map_compiled(_reassign_missing_steps, states)

    # Components that partition a cluster keep one another's variances small, so they must merge together.
    is_active = [True] * len(states)
    while True:
        losses = jax.device_get(executor.map_compiled(_compute_merge_losses, states, returns="shared"))
        queues = list(map(_list_merge_pairs, losses, executor.fetch_sizes(states)))
        batches = list(map(_select_overlapping_pairs, queues, losses))
        batches = [
            batch if active and len(batch) > 1 else []
            for batch, active in zip(batches, is_active, strict=True)
        ]
        if not any(batches):
            break
        states, is_active = _try_merges(executor, states, batches, _NUM_BATCH_TRIAL_SWEEPS)

    rejection_counts = np.zeros(len(states), int)
    while any(
        batches := [
            queue[:1] if count < _MAX_REJECTED_MERGES else []
            for queue, count in zip(queues, rejection_counts, strict=True)
        ]
    ):
        states, is_accepted = _try_merges(executor, states, batches, _NUM_PAIR_TRIAL_SWEEPS)
        rejection_counts += np.logical_not(is_accepted)
        queues = [
            [pair for pair in queue[1:] if not (accepted and queue[0][0] in pair)]
            for queue, accepted in zip(queues, is_accepted, strict=True)
        ]
    return states


def _try_merges(
    executor: ChainExecutor, states: list[State], batches: list[list[Pair]], num_sweeps: int
) -> tuple[list[State], list[bool]]:
    """Try each chain's batch of merges, all or none. Return the states, and whether each was accepted."""
    assignment_sampler, sizes = executor.sampler.assignment_sampler, executor.fetch_sizes(states)
    targets = np.tile(np.arange(assignment_sampler.max_components, dtype=np.int32), (len(states), 1))
    for target, batch in zip(targets, batches, strict=True):
        for source, destination in batch:
            target[source] = destination
    proposals = executor.map_compiled(_move_items, states, targets)
    trials, _ = executor.run_chunk(
        proposals, [num_sweeps * bool(batch) for batch in batches], "trying a merge"
    )
    scores = jax.device_get(
        [
            executor.map_compiled(_compute_score, chain_states, returns="shared")
            for chain_states in (states, trials)
        ]
    )
    is_accepted = [
        bool(
            batch
            and (float(old_score) - float(new_score)) * chain_sizes.sum()
            < _compute_max_loss(assignment_sampler, state, chain_sizes, batch)
        )
        for state, chain_sizes, batch, old_score, new_score in zip(
            states, sizes, batches, *scores, strict=True
        )
    ]
    # All chains keep the same `sweep_count`, so that vmapped ones attempt split-merge in the same sweeps.
    return [
        trial._replace(sweep_count=state.sweep_count) if accepted else state
        for state, trial, accepted in zip(states, trials, is_accepted, strict=True)
    ], is_accepted


def reset_sweep_count(sampler: Sampler, state: State) -> State:
    """Return `state` with `sweep_count` set to 0. For warm-up only: this does not preserve the posterior.

    For the next `NUM_FROZEN_SWEEPS` sweeps, thinned atoms are present at every time. Otherwise a large atom's
    thinning indicator rarely changes from 0 to 1, and the sampler creates a duplicate component at that time.
    """
    return state._replace(sweep_count=0 * state.sweep_count)


def _merge_topics(sampler: Sampler, state: State) -> State:
    assignment_sampler, hyperparameters = sampler.assignment_sampler, state.hyperparameters
    items = assignment_sampler.get_items(state.assignments)
    topic_prior = hyperparameters["alpha"] * jnp.exp(state.weights.log_weights).mean(0)
    labels = merge_redundant_topics(
        items,
        assignment_sampler.num_sources,
        compute_pseudo_counts(hyperparameters),
        topic_prior,
        _compute_merge_mask(sampler, state),
    )

    def rebuild_state(assignments: AssignmentState) -> AssignmentState:
        return assignment_sampler.init_state(assignment_sampler.replace_labels(assignments, labels).labels)

    return state._replace(
        assignments=apply_if((labels != items.labels).any(), rebuild_state, state.assignments)
    )


def _move_items(sampler: Sampler, state: State, target: Array) -> State:
    return state._replace(assignments=state.assignments._replace(labels=target[state.assignments.labels]))


def _reassign_missing_steps(sampler: Sampler, state: State) -> State:
    """Give each run of missing steps the label of the step before it, and impute its values again.

    A component that has only missing steps fits the values that it imputed, so no merge would remove it.
    """
    assignment_sampler, assignments = sampler.assignment_sampler, state.assignments
    assert isinstance(assignment_sampler, UncollapsedSampler)
    emission = assignment_sampler.emission
    rows = assignment_sampler.rows
    steps = jnp.arange(len(assignments.labels))
    is_informed = ~rows.has_missing_item_in_window(emission.memory) | (rows.position == 0)
    labels = assignments.labels[jax.lax.cummax(jnp.where(is_informed, steps, 0))]

    def impute_values(iteration: Array, values: Array) -> Array:
        key = draws.fold_in_key(state.rng_key, iteration)
        return emission.impute(key, assignments.components, rows._replace(values=values), labels)

    values = jax.lax.fori_loop(0, _NUM_IMPUTATIONS, impute_values, assignments.imputed_values)
    return state._replace(assignments=assignments._replace(labels=labels, imputed_values=values))


def _compute_merge_losses(sampler: Sampler, state: State) -> Array:
    """Return the mean log likelihood [K, K] that a subsample of component k's items would lose in l.

    An entry is NaN where `_compute_merge_mask` is False.
    """
    assignment_sampler, assignments = sampler.assignment_sampler, state.assignments
    assert isinstance(assignment_sampler, UncollapsedSampler)
    indices = jnp.asarray(compute_subsample_indices(len(assignments.labels), _SUBSAMPLE_SIZE))
    num_indices, labels = len(indices), assignment_sampler.rows.propagate_labels(assignments.labels)[indices]
    log_likelihood = assignment_sampler.emission.log_likelihood(
        assignments.components, assignment_sampler.get_imputed_rows(assignments)
    )
    item_log_likelihoods = map_items(
        lambda index: log_likelihood(indices[index]).T, num_indices, assignment_sampler.max_components
    )
    sums, item_counts = (
        backend.sum_segments(x, labels, assignment_sampler.max_components)
        for x in (item_log_likelihoods, jnp.ones(num_indices))
    )
    return jnp.where(
        _compute_merge_mask(sampler, state),
        (jnp.diagonal(sums)[:, None] - sums) / item_counts[:, None],
        jnp.nan,
    )


def _compute_merge_mask(sampler: Sampler, state: State) -> Array | bool:
    """Return whether slot l is allowed at every time that slot k is, [K, K]. Only q = 0 disallows a slot."""
    atoms = sampler.measure.get_shared_weights(state.weights).atoms
    if atoms is None:
        return True
    is_allowed = atoms.field > LOG_ABSENT
    return (~is_allowed[:, None] | is_allowed).all(2)[atoms.region[:, None], atoms.region]


def _list_merge_pairs(losses: np.ndarray, sizes: np.ndarray) -> list[Pair]:
    """Return pairs (component, larger component to merge it into), in increasing order of `losses`."""
    rank = sizes.argsort().argsort()
    smaller, larger = np.nonzero((rank[:, None] < rank) & np.isfinite(losses))
    order = losses[smaller, larger].argsort()
    return list(zip(smaller[order].tolist(), larger[order].tolist(), strict=True))


def _select_overlapping_pairs(pairs: list[Pair], losses: np.ndarray) -> list[Pair]:
    """Greedily select disjoint `pairs` whose `losses` are below `_MAX_OVERLAP_LOSS`."""
    selected: list[Pair] = []
    used: set[int] = set()
    for pair in takewhile(lambda pair: losses[pair] < _MAX_OVERLAP_LOSS, pairs):
        if used.isdisjoint(pair):
            selected.append(pair)
            used.update(pair)
    return selected


def _compute_score(sampler: Sampler, state: State) -> Array:
    assert isinstance(sampler.assignment_sampler, UncollapsedSampler)
    return sampler.assignment_sampler.compute_mean_log_predictive(
        state.assignments, state.weights, state.hyperparameters
    )


def _compute_max_loss(
    assignment_sampler: AssignmentSampler, state: State, sizes: np.ndarray, batch: list[Pair]
) -> float:
    """Return the maximum log likelihood loss for the merges in `batch`, by Schwarz's criterion (BIC)."""
    num_parameters = assignment_sampler.emission.num_parameters(state.assignments.components, sizes) + 1
    penalties = (num_parameters / 2 * np.log1p(sizes))[[source for source, _ in batch]]
    # Two posterior draws differ in log likelihood with a variance of one per parameter. The penalties add in
    # quadrature, or those of the redundant components would offset the loss of merging a distinct one.
    return float(np.linalg.norm(penalties) + 2 * np.sqrt(num_parameters[sizes > 0].sum()))
