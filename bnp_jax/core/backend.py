"""Sums, counts and collectives whose method depends on the device type and on the number of shards.

On several devices the whole sweep runs inside `jax.shard_map`. Small steps are replicated on each device, and
the steps that read the data use the primitives below. Outside `shard_map` the collectives are no-ops.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core.linalg import matmul
from bnp_jax.core.targets import is_tuned_for_gpu

SHARD_AXIS = "bnp_jax_shards"
# A GPU serialises atomic additions to one address, so a small histogram is replicated to this many bins.
_REPLICATED_BINS, _MIN_ITEMS_PER_BIN = 1 << 16, 8
# Sums of up to this many products are one masked reduction. Larger ones are a matrix product for each block.
_MAX_MASKED_PRODUCTS, _ITEMS_PER_BLOCK = 1 << 24, 1024


def sum_segments(terms: Array, labels: Array, num_labels: int) -> Array:
    """Sum real `terms` [n, ...] by `labels` [n] into [num_labels, ...], excluding the label `num_labels`."""
    if not is_tuned_for_gpu():
        return jax.ops.segment_sum(terms, labels, num_labels)
    # A GPU scatters in no fixed order, so rounding, and with it the chain, would differ from run to run.
    columns, slots = terms.reshape(len(terms), -1), jnp.arange(num_labels)[:, None]
    if terms.ndim == 1 or num_labels * terms.size <= _MAX_MASKED_PRODUCTS:
        sums = jnp.where((labels == slots)[:, None], columns.T, 0).sum(2)
    else:
        padding = (0, -len(labels) % _ITEMS_PER_BLOCK)
        is_member = (
            jnp.pad(labels, padding, constant_values=num_labels).reshape(-1, 1, _ITEMS_PER_BLOCK) == slots
        )
        blocks = jnp.pad(columns, (padding, (0, 0))).reshape(len(is_member), _ITEMS_PER_BLOCK, -1)
        sums = matmul(is_member.astype(terms.dtype), blocks).sum(0)
    return sums.reshape(num_labels, *terms.shape[1:])


def count_indices(indices: Array, num_bins: int) -> Array:
    """Return the int32 histogram [num_bins] of non-negative `indices` [n], excluding those >= `num_bins`."""
    num_replicas = 1
    if is_tuned_for_gpu():
        num_replicas = max(min(_REPLICATED_BINS, len(indices) // _MIN_ITEMS_PER_BIN) // num_bins, 1)
    if num_replicas > 1:
        offsets = jnp.arange(len(indices), dtype=indices.dtype) % num_replicas * num_bins
        indices = jnp.where(indices < num_bins, indices + offsets, num_replicas * num_bins)
    bins = jnp.zeros(num_replicas * num_bins, jnp.int32)
    bins = bins.at[indices].add(1, mode="drop", wrap_negative_indices=False)
    return bins.reshape(num_replicas, num_bins).sum(0, dtype=jnp.int32)


def count_pairs(rows: Array, labels: Array, num_rows: int, num_labels: int) -> Array:
    """Return the int32 counts [num_rows, num_labels] of the pairs in `rows` and `labels` [n].

    Pairs with a row >= `num_rows` or a label >= `num_labels` are excluded.
    """
    cells = jnp.where(labels < num_labels, rows * num_labels + labels, num_rows * num_labels)
    return count_indices(cells, num_rows * num_labels).reshape(num_rows, num_labels)


@jax.custom_batching.custom_vmap
def reduce_max_over_chains(value: Array) -> Array:
    """Return the scalar `value`, or under vmap its unbatched maximum over all the chains.

    A loop whose condition is batched copies its whole state in every iteration, to mask the finished chains.
    """
    return value


@reduce_max_over_chains.def_vmap
def _reduce_over_chains(num_chains: int, is_batched: list[bool], value: Array) -> tuple[Array, bool]:
    return reduce_max_over_chains(value.max(0) if is_batched[0] else value), False


def get_num_shards() -> int:
    """Return the number of devices that share the chain being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[SHARD_AXIS] if SHARD_AXIS in mesh.manual_axes else 1


def get_shard_index() -> Array | int:
    """Return this device's index among those that share the chain."""
    return lax.axis_index(SHARD_AXIS) if get_num_shards() > 1 else 0


def all_reduce_sum(tree: Any) -> Any:
    """Sum each array of `tree` over the shards."""
    return lax.psum(tree, SHARD_AXIS) if get_num_shards() > 1 else tree


def gather_shards(tree: Any) -> Any:
    """Concatenate every shard's arrays [n, ...] along axis 0."""
    return lax.all_gather(tree, SHARD_AXIS, tiled=True) if get_num_shards() > 1 else tree


def get_local_shard(array: Array) -> Array:
    """Return this shard's slice of `array`: the inverse of `gather_shards`."""
    return array.reshape(get_num_shards(), -1, *array.shape[1:])[get_shard_index()]


def rotate_shards(tree: Any) -> Any:
    """Return the next shard's `tree`, in cyclic order."""
    num_shards = get_num_shards()
    return (
        lax.ppermute(tree, SHARD_AXIS, [((i + 1) % num_shards, i) for i in range(num_shards)])
        if num_shards > 1
        else tree
    )


def map_across_shards(function: Callable[[Array], Any], num_indices: int) -> Any:
    """Stack `function(index)` for each index below `num_indices`, dividing the calls among the shards."""
    indices_per_shard = -(-num_indices // get_num_shards())
    results = lax.map(
        function,
        jnp.minimum(get_shard_index() * indices_per_shard + jnp.arange(indices_per_shard), num_indices - 1),
    )
    return jax.tree.map(lambda result: result[:num_indices], gather_shards(results))
