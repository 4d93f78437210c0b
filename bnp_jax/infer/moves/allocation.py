"""Sequential allocation (Dahl 2003) of a pair's items to its two components, in batches of increasing size.

Each item is allocated by its predictive probability given the items already in each component. The proposal
probability of an allocation is then close to its posterior, so both splits and merges can be accepted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.assignments.base import round_up_to_power_of_two
from bnp_jax.core import draws
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.families.base import Components
from bnp_jax.families.conjugate import ConjugateEmission, Statistics
from bnp_jax.families.rows import Rows, take_rows
from bnp_jax.infer.moves.base import resolve_allocations
from bnp_jax.layers.label_prior import LabelPrior

# A batch ends once it has increased the size of either component by this fraction.
_BATCH_GROWTH = 0.2
_GOLDEN_RATIO_MULTIPLIER = np.uint32(0x9E3779B9)


class Pair(NamedTuple):
    """Two slots and their items, among the M items of the data."""

    slots: Array  # [2]
    anchors: Array  # [2], the items whose allocations are fixed to the first and the second component
    is_member: Array  # [M]
    labels: Array  # [M]
    sources: Array  # [M], each item's row of the `LabelPrior`


class _AllocationCounts(NamedTuple):
    statistics: Statistics  # [2, ...]
    sizes: Array  # [2]
    by_source: Array  # [C, 2]
    by_next_label: Array  # [K + 1, 2], indexed by `_get_next_labels`; used only if the prior `is_markov`


def allocate_pair(
    key: Array,
    emission: ConjugateEmission,
    hyperparameters: dict[str, Array],
    rows: Rows,
    reference: Components,
    label_prior: LabelPrior,
    pair: Pair,
    is_split: Array,
    num_launch_scans: Array,
) -> tuple[Array, Statistics, Array]:
    """Sample an allocation of the items of `pair` if `is_split`, or else evaluate that of `pair.labels`.

    The final scan follows `num_launch_scans` scans that always sample. Each scan conditions on the counts of
    the previous one, so that the final scan starts from estimates of the two components.

    Returns:
        A mask [M] that is true for members in the second component, the two components' statistics, and the
        log proposal probability of that allocation.
    """
    num_items, (num_sources, max_components) = len(pair.is_member), label_prior.log_prior.shape
    batch_size = min(round_up_to_power_of_two(int(2 * num_items**0.5)), 2048)
    ranks, offsets = jnp.cumsum(pair.is_member, dtype=jnp.int32), jnp.arange(batch_size)
    members = jnp.zeros(num_items, jnp.int32)
    members = members.at[jnp.where(pair.is_member, ranks - 1, num_items)].set(
        jnp.arange(num_items, dtype=jnp.int32), mode="drop"
    )
    num_steps = count_scan_steps(ranks[-1], label_prior.is_markov)
    compute_log_predictive = emission.build_predictor(hyperparameters, rows, reference)
    prior_weights = jnp.maximum(jnp.exp(label_prior.log_prior[:, pair.slots]), MIN_CONCENTRATION)

    def add_items(
        counts: _AllocationCounts, index: Array, sources: Array, allocations: Array
    ) -> _AllocationCounts:
        """Add the items `index` to `counts`, except those whose allocation is 2."""
        sources = jnp.where(sources < label_prior.num_dirichlet_rows, sources, num_sources)
        return _AllocationCounts(
            emission.add_statistics(counts.statistics, rows, index, allocations, reference),
            counts.sizes + (allocations == jnp.arange(2)[:, None]).sum(1, dtype=jnp.int32),
            counts.by_source.at[sources, allocations].add(1, mode="drop"),
            counts.by_next_label.at[_get_next_labels(pair, index, max_components), allocations].add(
                1, mode="drop"
            )
            if label_prior.is_markov
            else counts.by_next_label,
        )

    def compute_log_odds(context: _AllocationCounts, index: Array) -> tuple[Array, Array]:
        """Return the second component's log odds given the counts `context`, and the sources used.

        Both are [1, n], or for a Markov prior [2, n], indexed by the previous item's allocation.
        """
        sources = take_rows(pair.sources, index)[None]
        log_joint = materialize_array(compute_log_predictive(context.statistics, index))
        if label_prior.is_markov:
            sources = jnp.where((sources == pair.slots[:, None]).any(0), pair.slots[:, None], sources)
            outgoing = jnp.exp(label_prior.log_prior[pair.slots]).T
            outgoing = jnp.pad(outgoing.at[pair.slots[0]].add(outgoing[pair.slots[1]]), ((0, 1), (0, 0)))
            outgoing = (outgoing + context.by_next_label + MIN_CONCENTRATION) / (
                context.sizes + label_prior.total_concentration
            )
            log_joint += jnp.log(
                take_rows(outgoing.at[max_components].set(1), _get_next_labels(pair, index, max_components))
            ).T
        log_joint += jnp.log(
            take_rows(prior_weights, sources) + take_rows(context.by_source, sources)
        ).swapaxes(1, 2)
        return materialize_array(log_joint[:, 1] - log_joint[:, 0]), sources

    zeros = (jnp.zeros(shape, jnp.int32) for shape in (2, prior_weights.shape, (max_components + 1, 2)))
    empty_counts = _AllocationCounts(emission.init_statistics(rows, reference), *zeros)
    anchor_counts = add_items(empty_counts, pair.anchors, jnp.full(2, num_sources), jnp.arange(2))

    def run_scan(
        scan_index: Array, carry: tuple[_AllocationCounts, Array, Array]
    ) -> tuple[_AllocationCounts, Array, Array]:
        is_sampling = is_split | (scan_index < num_launch_scans)

        def allocate_batch(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            first_step, previous, context, counts, allocations, log_probability = carry
            steps = first_step + offsets.astype(jnp.uint32)
            rank = jnp.where(
                steps < num_steps, compute_ranks(steps, ranks[-1], label_prior.is_markov), num_items
            )
            index = materialize_array(take_rows(members, jnp.minimum(rank, num_items - 1)))
            is_anchor = index == pair.anchors[:, None]
            is_free = (rank < ranks[-1]) & ~is_anchor.any(0)
            log_odds, sources = compute_log_odds(context, index)
            u = draws.sample_uniform(draws.fold_in_key(key, scan_index), (batch_size,), first_step)
            fixed_allocations = jnp.where(
                is_sampling, is_anchor[1], take_rows(pair.labels, index) == pair.slots[1]
            )
            is_second, follows_second = resolve_allocations(
                materialize_array(
                    jnp.where(is_sampling & is_free, jnp.log(u / (1 - u)) < log_odds, fixed_allocations)
                ),
                previous,
            )
            log_odds, sources = (jnp.where(follows_second, x[-1], x[0]) for x in (log_odds, sources))

            num_added = jnp.cumsum(is_free & jnp.stack([~is_second, is_second]), 1, dtype=jnp.int32)
            length = (num_added < _BATCH_GROWTH * context.sizes[:, None]).all(0).sum(dtype=jnp.int32)
            length = jnp.minimum(length + 1, batch_size)
            is_counted = is_free & (offsets < length)
            log_probability += jnp.where(
                is_counted, jax.nn.log_sigmoid(jnp.where(is_second, log_odds, -log_odds)), 0
            ).sum()
            context, counts = (
                add_items(x, index, sources, jnp.where(is_counted, is_second, 2)) for x in (context, counts)
            )
            allocations = allocations.at[rank].set(is_second, mode="drop")
            first_step += length.astype(jnp.uint32)
            return first_step, is_second[length - 1], context, counts, allocations, log_probability

        initial = (jnp.uint32(0), jnp.bool_(False), carry[0], anchor_counts, carry[1], jnp.zeros(()))
        return lax.while_loop(lambda carry: carry[0] < num_steps, allocate_batch, initial)[3:]

    initial = (anchor_counts, jnp.zeros(num_items, bool), jnp.zeros(()))
    counts, allocations, log_probability = lax.fori_loop(0, num_launch_scans + 1, run_scan, initial)
    return take_rows(allocations, jnp.maximum(ranks - 1, 0)), counts.statistics, log_probability


def count_scan_steps(num_members: Array, is_ordered: bool) -> Array:
    """Return the number of steps that visit every member, as uint32: 2^30 or more members need 2^31 steps."""
    if is_ordered:
        return num_members.astype(jnp.uint32)
    return (num_members > 0).astype(jnp.uint32) << _count_bits(num_members)


def compute_ranks(steps: Array, num_members: Array, is_ordered: bool) -> Array:
    """Return the int32 rank visited at each of the uint32 `steps`: a permutation of all the scan's steps.

    Exchangeable items are shuffled, because otherwise one batch would contain all the tokens of a word.
    """
    if is_ordered:
        return steps.astype(jnp.int32)
    num_bits = _count_bits(num_members)
    return ((steps * ((_GOLDEN_RATIO_MULTIPLIER >> (32 - num_bits)) | 1)) & ((1 << num_bits) - 1)).astype(
        jnp.int32
    )


def _count_bits(value: Array) -> Array:
    return 32 - lax.clz(value.astype(jnp.uint32))


def _get_next_labels(pair: Pair, index: Array, max_components: int) -> Array:
    """Return the label that follows each item `index`: `pair.slots[0]` for a member, K at a sequence end."""
    next_index = (index + 1) % len(pair.labels)
    label = jnp.where(
        take_rows(pair.is_member, next_index), pair.slots[0], take_rows(pair.labels, next_index)
    )
    return jnp.where(take_rows(pair.sources, next_index) < max_components, label, max_components)
