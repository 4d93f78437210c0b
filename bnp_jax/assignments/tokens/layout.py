"""Partitioning of a corpus's tokens into the fixed blocks that the collapsed sampler updates jointly."""

from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.assignments.base import round_up_to_power_of_two
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.families.rows import take_rows

_RUN_TOKENS, _MAX_BLOCK_SIZE = 1 << 20, 512


class BlockIndex(Record):
    """The word or document indices of the tokens. Arrays have a leading block axis, or are one block.

    Attributes:
        rows: [B], each token's word or document; `num_rows` for padding.
        repeated_tokens: [S], the tokens whose row repeats in the block, grouped by row, then other tokens.
        max_repeats: an upper bound on the number of tokens that share a row in a block.
        count_limit: a power of two above the total count of any row.
    """

    rows: Any
    repeated_tokens: Any
    num_rows: int = static_field()
    max_repeats: int = static_field()
    count_limit: int = static_field()

    @classmethod
    def from_rows(cls, rows: np.ndarray, num_rows: int) -> "BlockIndex":
        """Index the repeats in `rows` [blocks, B]. Sizes are rounded up, so similar data compiles once."""
        order = np.argsort(rows.astype(np.min_scalar_type(num_rows)), axis=1, kind="stable")
        sorted_rows = np.take_along_axis(rows, order, 1)
        equals_previous = np.pad(
            (sorted_rows[:, 1:] == sorted_rows[:, :-1]) & (sorted_rows[:, 1:] < num_rows), ((0, 0), (1, 1))
        )
        is_repeated = equals_previous[:, :-1] | equals_previous[:, 1:]
        width = max(-(-int(is_repeated.sum(1).max()) // 32) * 32, 32)
        repeated_tokens = np.take_along_axis(
            order, np.argsort(~is_repeated, axis=1, kind="stable")[:, :width], 1
        )
        max_repeats = int(np.diff(np.flatnonzero(~equals_previous)).max())
        max_count = np.bincount(rows.ravel(), minlength=num_rows)[:num_rows].max(initial=0) + rows.shape[1]
        count_limit = next(
            count_limit for count_limit in (1 << 15, 1 << 16, 1 << 24, 1 << 32) if max_count < count_limit
        )
        return cls(
            rows,
            repeated_tokens.astype(np.int32),
            num_rows,
            min(max(round_up_to_power_of_two(max_repeats), 8), rows.shape[1]),
            count_limit,
        )

    @property
    def count_dtype(self) -> Any:
        """The fastest dtype that represents these counts exactly."""
        if self.count_limit <= 1 << 15:
            return jnp.int16
        return jnp.float32 if self.count_limit <= 1 << 24 else jnp.int32

    @property
    def rank_dtype(self) -> Any:
        """The equivalent of `count_dtype` for counts that only increase."""
        return jnp.uint16 if self.count_limit <= 1 << 16 else jnp.int32

    def compute_ranks(self, labels: Array) -> Array:
        """Count each repeated token's predecessors with the same row and label, given `labels` [2, S]."""
        rows = take_rows(self.rows, self.repeated_tokens)
        cells = jnp.stack([jnp.broadcast_to(rows, labels.shape), labels])
        padded = materialize_array(
            jnp.pad(cells, ((0, 0), (0, 0), (self.max_repeats, 0)), constant_values=-1)
        )

        def add_matches(lag: Array, ranks: Array) -> Array:
            earlier = lax.dynamic_slice_in_dim(padded, self.max_repeats - lag, len(rows), axis=2)
            is_equal = earlier == padded[..., self.max_repeats :]
            return ranks + (is_equal[0] & is_equal[1])

        ranks = lax.fori_loop(
            1, self.max_repeats, add_matches, jnp.zeros(labels.shape, jnp.float32), unroll=8
        )
        return jnp.where(rows < self.num_rows, ranks, 0)


def compute_block_size(num_tokens: int) -> int:
    """Return the largest block size with an acceptance rate near 0.9: about sqrt(`num_tokens`) / 2."""
    return min(round_up_to_power_of_two(int(num_tokens**0.5 / 2) + 1) // 2 or 1, _MAX_BLOCK_SIZE)


class TokenLayout(Record):
    """The positions of the tokens on D shards, each of which has a contiguous range of the documents.

    The vocabulary is also split into D parts. In round r of a sweep, shard d has the counts of part
    (d + r) % D and updates its tokens of those words, so no two shards access the same count.
    Blocks are ordered by shard and then by round. Word indices are local to a part, and document indices to
    a shard.

    Attributes:
        token_positions: [N], each token's index in the flattened blocks.
        part_words: [D, V'], the words of each part, padded with V.
        first_document: [D], the index of each shard's first document.
    """

    token_positions: Any
    part_words: Any
    first_document: Any

    @classmethod
    def partition_tokens(
        cls, words: np.ndarray, num_words: int, documents: np.ndarray | None, num_shards: int, block_size: int
    ) -> tuple["TokenLayout", BlockIndex, BlockIndex]:
        """Build blocks of `block_size` tokens from `words` [N] and sorted `documents` [N] (or None).

        Tokens are sorted by word and distributed round-robin. A word then repeats in a block only if it is
        very frequent, and consecutive blocks read the same rows of the word count matrix, from cache. A large
        corpus is partitioned in runs of documents, so that their rows also stay in cache.
        """
        num_tokens, words_per_part = len(words), -(-num_words // num_shards)
        word_order = (
            np.argsort(-np.bincount(words, minlength=num_words), kind="stable")
            if num_shards > 1
            else np.arange(num_words)
        )
        parts = (
            np.pad(word_order, (0, -num_words % num_shards), constant_values=num_words)
            .reshape(words_per_part, num_shards)
            .T
        )
        # Sorting by `sort_keys` groups the tokens by part, and within a part by word.
        sort_keys = np.argsort(parts.ravel())[:num_words].astype(np.min_scalar_type(parts.size))[words]
        offsets, first_document = compute_shard_offsets(num_tokens, documents, num_shards)

        round_blocks: list[np.ndarray] = []
        for shard, (start, stop) in enumerate(pairwise(offsets)):
            num_runs = max(round((stop - start) / (_RUN_TOKENS * num_shards)), 1)
            by_run = []
            for run_start, run_stop in pairwise(np.linspace(start, stop, num_runs + 1).astype(int)):
                order = (run_start + np.argsort(sort_keys[run_start:run_stop], kind="stable")).astype(
                    np.int32
                )
                by_part = np.split(
                    order, np.searchsorted(sort_keys[order], words_per_part * np.arange(1, num_shards))
                )
                by_run.append(
                    [
                        _split_round_robin(tokens, block_size, num_tokens)
                        for tokens in by_part[shard:] + by_part[:shard]
                    ]
                )
            round_blocks += map(np.concatenate, zip(*by_run, strict=True))
        max_blocks = max(map(len, round_blocks))
        token_indices = np.concatenate(
            [np.pad(x, ((0, max_blocks - len(x)), (0, 0)), constant_values=num_tokens) for x in round_blocks]
        )
        token_positions = np.empty(num_tokens + 1, np.int32)
        token_positions[token_indices.ravel()] = np.arange(token_indices.size, dtype=np.int32)

        def build_block_index(local_rows: np.ndarray, num_rows: int) -> BlockIndex:
            return BlockIndex.from_rows(
                np.append(local_rows.astype(np.int32), np.int32(num_rows))[token_indices], num_rows
            )

        # Without per-document weights, every token is padding in the document index.
        local_rows = (
            np.zeros(num_tokens, np.int32)
            if documents is None
            else documents - first_document.repeat(np.diff(offsets))
        )
        by_document = build_block_index(local_rows, 0 if documents is None else int(local_rows.max()) + 1)
        return (
            cls(token_positions[:-1], parts.astype(np.int32), first_document),
            build_block_index(sort_keys % words_per_part, words_per_part),
            by_document,
        )


def compute_shard_offsets(
    num_tokens: int, documents: np.ndarray | None, num_shards: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split the tokens into D nearly equal ranges of whole `documents` [N].

    Returns:
        The token offsets [D + 1], and the first document [D] of each range.
    """
    offsets = np.arange(num_shards + 1) * num_tokens // num_shards
    first_document = np.zeros(num_shards, np.int32)
    if documents is not None:
        first_document = documents[offsets[:-1]]
        offsets[:-1] = np.searchsorted(documents, first_document)
    return offsets, first_document


def _split_round_robin(tokens: np.ndarray, block_size: int, fill_value: int) -> np.ndarray:
    """Distribute `tokens` round-robin over the minimum number of blocks [blocks, block_size]."""
    return (
        np.pad(tokens, (0, -len(tokens) % block_size), constant_values=fill_value)
        .reshape(block_size, -(-len(tokens) // block_size))
        .T
    )
