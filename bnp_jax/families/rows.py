"""Data as the arrays that compiled code reads, and sums over them by label."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.core import backend
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.data import Data

_UNROLL = 12
# Array elements per chunk of items. On a CPU a chunk fits in the cache. On a GPU it grows with the data
# between two bounds, so that the number of kernel launches does not.
_CPU_CHUNK_CELLS, _GPU_CHUNK_CELLS, _NUM_GPU_CHUNKS = 1 << 16, (1 << 26, 1 << 29), 4


class Rows(NamedTuple):
    """N items on a family's encoded scale. An optional field is None when no item needs it."""

    values: Any  # [N, C], with a finite placeholder where a value is missing
    position: Any  # [N], index within the group or sequence
    patterns: Any = None  # [P, C], the distinct sets of observed channels; [P, 1] if each is all or none
    pattern_index: Any = None  # [N], each item's row of `patterns`
    incomplete_indices: Any = None  # [M], the indices of the items with a missing channel
    rounding_variance: Any = None  # [N, C], of each recorded value about the true one
    source_index: Any = None  # [N], the index of the item that each duplicates, or its own index

    @classmethod
    def from_data(cls, data: Data, values: np.ndarray, is_missing: np.ndarray | None = None) -> "Rows":
        """Build rows for `data` with `values` [N, C]. `is_missing` [N, C] defaults to the NaNs of `data`."""
        position = (np.arange(data.num_items) - data.offsets[data.group_index]).astype(np.int32)
        is_missing = np.isnan(data.values).reshape(values.shape) if is_missing is None else is_missing
        if not is_missing.any():
            return cls(values, position)
        packed = np.ascontiguousarray(np.packbits(is_missing, axis=1))
        _, first_index, pattern_index = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)
        incomplete_indices = np.flatnonzero(is_missing.any(1)).astype(np.int32)
        patterns = ~is_missing[first_index]
        if (patterns == patterns[:, :1]).all():
            patterns = patterns[:, :1]
        return cls(values, position, patterns, pattern_index.astype(np.int32), incomplete_indices)

    def observed(self, index: Array) -> Array:
        """Return the mask [n, C] of the observed channels of the items `index` [n]."""
        observed = (
            True if self.patterns is None else take_rows(self.patterns, take_rows(self.pattern_index, index))
        )
        return jnp.broadcast_to(observed, (len(index), self.values.shape[1]))

    def propagate_labels(self, labels: Any) -> Any:
        """Return `labels` [N] with each duplicate row given its source's label. A fit masks duplicates."""
        return labels if self.source_index is None else labels[self.source_index]

    def has_missing_item_in_window(self, lags: int) -> Array:
        """Return whether each item [N], or one of the `lags` items before it, has no observed channel."""
        items = jnp.arange(len(self.position))
        last_missing_index = lax.cummax(jnp.where(self.observed(items).any(1), -lags - 1, items))
        return items - last_missing_index <= jnp.minimum(lags, self.position)

    @property
    def has_partial_items(self) -> bool:
        """Whether some item has only some of its channels."""
        return self.patterns is not None and self.patterns.shape[1] > 1


def has_missing_in_window(data: Data, lags: int) -> np.ndarray:
    """Return whether each item [N], or one of the `lags` items before it, has any missing channel."""
    return np.convolve(np.isnan(data.values).any(1), np.ones(lags + 1))[: data.num_items] > 0


def take_rows(array: Array | np.ndarray, index: Array | int) -> Array:
    """Return the rows `index` of `array`, without bounds checks."""
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(array: Array, indices: Array, updates: Array) -> Array:
    """Return `array` with `updates` added at `indices`, without bounds checks."""
    return array.at[indices].add(
        updates.astype(array.dtype), mode="promise_in_bounds", wrap_negative_indices=False
    )


def sum_by_label(
    compute_statistics: Callable[[Array, Array], Any], labels: Array, max_components: int
) -> Any:
    """Sum `compute_statistics(index [n], label [n])`, a pytree of [n, ...] arrays, by `labels` [N].

    Returns arrays [max_components, ...]. Items with label `max_components` are excluded. Summing in chunks
    bounds both memory and rounding error.
    """
    shapes, num_shards = jax.eval_shape(compute_statistics, labels[:1], labels[:1]), backend.get_num_shards()
    # A GPU also forms each item's row of slot indicators.
    cells_per_item = sum(leaf.size for leaf in jax.tree.leaves(shapes)) + max_components * is_tuned_for_gpu()
    chunk_size = compute_chunk_size(-(-len(labels) // num_shards), cells_per_item, max_components)
    padded = jnp.pad(labels, (0, -len(labels) % (chunk_size * num_shards)), constant_values=max_components)

    def add_chunk(step: Array, sums: Any) -> Any:
        start = (step * num_shards + backend.get_shard_index()) * chunk_size
        label = lax.dynamic_slice_in_dim(padded, start, chunk_size)
        terms = compute_statistics(
            jnp.minimum(start + jnp.arange(chunk_size), len(labels) - 1),
            jnp.minimum(label, max_components - 1),
        )
        return jax.tree.map(
            lambda total, term: total + backend.sum_segments(term, label, max_components), sums, terms
        )

    zeros = jax.tree.map(lambda leaf: jnp.zeros((max_components, *leaf.shape[1:]), leaf.dtype), shapes)
    return backend.all_reduce_sum(
        lax.fori_loop(0, len(padded) // (chunk_size * num_shards), add_chunk, zeros)
    )


def sum_by_block(sum_block: Callable[[Array, Array, Array], Any], labels: Array, max_components: int) -> Any:
    """Sum as `sum_by_label` does, for a CPU, with the items sorted into blocks that each have one label.

    `sum_block(index [n], is_member [n], label)` sums the items of a block where `is_member` is true.
    """
    block_size, num_shards = 256, backend.get_num_shards()
    order, counts = jnp.argsort(labels), jnp.bincount(labels, length=max_components)
    num_blocks = -(-counts // block_size)

    def add_block(step: Array, sums: Any) -> Any:
        block_index = step * num_shards + backend.get_shard_index()
        label = jnp.minimum((num_blocks.cumsum() <= block_index).sum(), max_components - 1)
        rank = (block_index - (num_blocks.cumsum() - num_blocks)[label]) * block_size + jnp.arange(block_size)
        index = order.at[(counts.cumsum() - counts)[label] + rank].get(mode="clip")
        terms = sum_block(index, rank < counts[label], label)
        return jax.tree.map(lambda total, term: total.at[label].add(term), sums, terms)

    shapes = jax.eval_shape(sum_block, labels[:1], labels[:1] > 0, 0)
    zeros = jax.tree.map(lambda leaf: jnp.zeros((max_components, *leaf.shape), leaf.dtype), shapes)
    return backend.all_reduce_sum(lax.fori_loop(0, -(-num_blocks.sum() // num_shards), add_block, zeros))


def sum_channels(compute_term: Callable[..., Array], by_component: Any, by_item: Any) -> Array:
    """Sum `compute_term(*by_component, *by_item)` over the channels of arrays [K, C] and [n, C], to [K, n].

    On a CPU this is a partly unrolled loop, because a reduction would first store all [C, K, n] terms.
    """
    if is_tuned_for_gpu():  # where the terms and their reduction fuse into one kernel
        return compute_term(*(x.T[:, :, None] for x in by_component), *(x.T[:, None] for x in by_item)).sum(0)
    columns = [*(x.T[:, :, None] for x in by_component), *(materialize_array(x.T)[:, None] for x in by_item)]
    zeros = jnp.zeros((len(by_component[0]), len(by_item[0])))
    return lax.scan(
        lambda total, channel: (total + compute_term(*channel), None), zeros, columns, unroll=_UNROLL
    )[0]


def map_items(function: Callable[[Array], Any], num_items: int, cells_per_item: int) -> Any:
    """Apply `function(index [n])`, which returns a pytree of [n, ...] arrays, to all items in chunks."""
    chunk_size = compute_chunk_size(-(-num_items // backend.get_num_shards()), cells_per_item)
    results = backend.map_across_shards(
        lambda step: function(jnp.minimum(step * chunk_size + jnp.arange(chunk_size), num_items - 1)),
        -(-num_items // chunk_size),
    )
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:num_items], results)


def compute_chunk_size(num_items: int, cells_per_item: int, min_items: int = 64) -> int:
    """Return how many of a shard's `num_items` to process at once, given the array elements per item."""
    if not is_tuned_for_gpu():
        return min(num_items, max(_CPU_CHUNK_CELLS // cells_per_item, min_items))
    num_cells = int(np.clip(num_items * cells_per_item // _NUM_GPU_CHUNKS, *_GPU_CHUNK_CELLS))
    num_chunks = -(-num_items // max(num_cells // cells_per_item, 1))
    return -(-num_items // max(num_chunks, 1))
