"""The CPU token sampler: blocks are updated sequentially, with topics and weights integrated out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from bnp_jax.assignments.base import (
    NUM_NEIGHBOURS,
    AssignmentState,
    Grouping,
    LabelledItems,
    sample_item_indices,
)
from bnp_jax.assignments.initial_labels import sample_uniform_labels
from bnp_jax.assignments.tokens.base import CountMatrices, TokenCounts, TokenSampler, validate_matrix_size
from bnp_jax.assignments.tokens.block_step import (
    BlockPrior,
    SweepCounts,
    TokenBlock,
    compute_block_lanes,
    update_block,
)
from bnp_jax.assignments.tokens.layout import BlockIndex, TokenLayout, compute_block_size
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.special import MIN_CONCENTRATION, compute_lgamma_difference
from bnp_jax.data import Data
from bnp_jax.families.categorical import CategoricalEmission, compute_pseudo_counts
from bnp_jax.families.rows import Rows, scatter_add, take_rows
from bnp_jax.measures.base import Weights

_SHARDED, _MIN_PART_MASS = P(backend.SHARD_AXIS), 1e-20


class CollapsedTokenSampler(TokenSampler):
    """Per-token arrays, including labels, are [blocks, B] and sharded by block: see `TokenLayout`."""

    layout: TokenLayout
    words: BlockIndex
    documents: BlockIndex
    times: Any  # [blocks, B], or None when there is one time

    @classmethod
    def from_data(
        cls,
        emission: CategoricalEmission,
        max_components: int,
        data: Data,
        grouping: Grouping,
        block_size: int | None = None,
        num_shards: int = 1,
    ) -> "CollapsedTokenSampler":
        """Partition `data` into blocks of `block_size` tokens (default: `compute_block_size`)."""
        words, documents = emission.encode(data.values)[:, 0], data.group_index
        validate_matrix_size(
            emission.num_words, data.num_groups, max_components, compute_block_lanes(max_components)
        )
        block_size = block_size or compute_block_size(len(words) // num_shards)
        layout, by_word, by_document = TokenLayout.partition_tokens(
            words, emission.num_words, documents if grouping.is_layered else None, num_shards, block_size
        )
        times = None
        if grouping.num_times > 1:
            times = np.zeros(by_word.rows.shape, np.int32)
            times.reshape(-1)[layout.token_positions] = grouping.time_index[documents]
        return cls(emission, max_components, grouping, layout, by_word, by_document, times)

    def estimate_memory_bytes(self, num_shards: int) -> tuple[int, int]:
        num_cells = (self.words.num_rows + self.documents.num_rows) * self._num_padded_slots
        num_tokens = self.words.rows.size
        return 4 * num_cells + 4 * num_tokens // num_shards, 8 * num_cells + 4 * num_tokens // num_shards

    def get_partition_spec(self) -> Any:
        return self.replace(
            emission=P(), layout=P(), words=_SHARDED, documents=_SHARDED, times=_SHARDED, grouping=P()
        )

    def get_state_partition_spec(self) -> Any:
        return AssignmentState(_SHARDED, P(), counts=TokenCounts(_SHARDED, P(), P(), P()))  # type: ignore[arg-type]

    @property
    def _num_padded_slots(self) -> int:
        return self.max_components + -self.max_components % compute_block_lanes(self.max_components)

    def _init_count_matrix(self, block_index: BlockIndex, dtype: Any, num_parts: int = 1) -> Array:
        return jnp.zeros(num_parts * (block_index.num_rows + 1) * self._num_padded_slots, dtype)

    def _get_block_parts(self) -> Array:
        """Return the index [blocks, 1] of the vocabulary part that contains each block's words."""
        num_blocks, num_shards = len(self.words.rows), backend.get_num_shards()
        return (
            backend.get_shard_index() + jnp.arange(num_blocks)[:, None] // (num_blocks // num_shards)
        ) % num_shards

    def _gather_counts(
        self, tokens: CountMatrices, word_tables: Array, topic_tables: Array, term: Array
    ) -> tuple[TokenCounts, Array]:
        """Combine the shards' `word_tables` [V' + 1] and `topic_tables` [T, K], and sum their `term`."""
        local = word_tables[:-1], topic_tables[None], tokens.topics[None], term[None]
        by_position, by_shard, by_part, terms = backend.gather_shards(local)
        by_word = (
            jnp.zeros(self.emission.num_words, jnp.int32)
            .at[self.layout.part_words.ravel()]
            .set(by_position, mode="drop")
        )
        return TokenCounts(tokens, by_word, by_shard.sum(0, dtype=jnp.int32), by_part), terms.sum()

    def get_item_times(self) -> Array:
        return jnp.zeros_like(self.words.rows) if self.times is None else self.times

    def init_labels(self, key: Array, num_components: Array) -> Array:
        return sample_uniform_labels(
            draws.fold_in_key(key, backend.get_shard_index()), self.words.rows.shape, num_components
        )

    def _count_tokens(self, labels: Array) -> dict[str, Any]:
        width = self._num_padded_slots
        words, documents, num_shards = self.words, self.documents, backend.get_num_shards()
        parts, is_real = self._get_block_parts(), words.rows < words.num_rows
        cells = (parts * (words.num_rows + 1) + words.rows) * width + labels
        by_word = scatter_add(self._init_count_matrix(words, words.count_dtype, num_shards), cells, is_real)
        by_topic = scatter_add(jnp.zeros(num_shards * width, jnp.int32), parts * width + labels, is_real)
        by_topic, by_word = backend.all_reduce_sum((by_topic, by_word))
        cells = documents.rows * width + labels
        by_document = scatter_add(
            self._init_count_matrix(documents, documents.count_dtype),
            cells,
            documents.rows < documents.num_rows,
        )
        tokens = CountMatrices(
            backend.get_local_shard(by_word), by_document, backend.get_local_shard(by_topic)
        )
        return {"tokens": tokens, "by_part": by_topic.reshape(num_shards, width)}

    def init_state(self, labels: Array) -> AssignmentState:
        """Return an initial state with `labels` and one table in each occupied cell."""
        tokens = self._count_tokens(labels)["tokens"]
        word_tables = (tokens.words.reshape(-1, self._num_padded_slots) > 0).sum(1, dtype=jnp.int32)
        tables = jnp.zeros((self.grouping.num_times, self.max_components), jnp.int32)
        if self.grouping.is_layered:
            is_occupied = tokens.documents.reshape(-1, self._num_padded_slots)[:, : self.max_components] > 0
            documents = take_rows(self.layout.first_document, backend.get_shard_index()) + jnp.arange(
                len(is_occupied)
            )
            tables = tables.at[jnp.take(self.grouping.time_index, documents, mode="clip")].add(
                is_occupied.astype(jnp.int32)
            )
        else:
            tables = tables.at[self.get_item_times(), labels].add(
                (self.words.rows < self.words.num_rows).astype(jnp.int32)
            )
        return AssignmentState(
            labels, jnp.zeros(()), counts=self._gather_counts(tokens, word_tables, tables, jnp.zeros(()))[0]
        )

    def update_assignments(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[AssignmentState, HyperparameterState]:
        keys = draws.split_key(key)
        num_shards = backend.get_num_shards()
        padding = (0, self._num_padded_slots - self.max_components)
        word_prior = compute_pseudo_counts(hypers.values).astype(jnp.float32)
        by_part = jnp.append(word_prior, MIN_CONCENTRATION)[self.layout.part_words]
        alpha = hypers.values["alpha"] if self.grouping.is_layered else 1.0
        by_topic = jnp.pad(
            jnp.maximum(alpha * jnp.exp(weights.log_weights), MIN_CONCENTRATION).astype(jnp.float32),
            ((0, 0), padding),
        )
        is_active = None if weights.is_active is None else jnp.pad(weights.is_active, padding)
        part_masses = jnp.ones((1, 1), jnp.float32)
        if num_shards > 1:
            # The vocabulary parts are independent given each topic's mass on each part.
            concentrations = assignments.counts.by_part + by_part.sum(1, keepdims=True)
            part_masses = jnp.maximum(
                jnp.exp(draws.sample_log_dirichlet(keys[0], concentrations.T).T), _MIN_PART_MASS
            ).astype(jnp.float32)

        def run_round(
            carry: tuple[CountMatrices, SweepCounts], inputs: tuple[Array, TokenBlock]
        ) -> tuple[Any, Any]:
            part = (backend.get_shard_index() + inputs[0]) % num_shards
            round_key = draws.fold_in_key(keys[1], backend.get_shard_index() * num_shards + inputs[0])
            prior = BlockPrior(
                jnp.append(by_part[part], 1), by_part[part].sum(), by_topic, is_active, part_masses[part]
            )

            def scan_block(
                carry: tuple[CountMatrices, SweepCounts], inputs: tuple[Array, TokenBlock]
            ) -> tuple[Any, Any]:
                uniforms = draws.sample_uniform(
                    round_key, (5, assignments.labels.shape[1]), inputs[0]
                ).astype(jnp.float32)
                counts, sweep_counts, topics, log_numerator = update_block(*carry, prior, inputs[1], uniforms)
                return (counts, sweep_counts), (topics, log_numerator)

            (counts, sweep_counts), results = lax.scan(
                scan_block, carry, (jnp.arange(len(inputs[1].topics)), inputs[1])
            )
            words, topics, word_counts, tables = backend.rotate_shards(
                (counts.words, counts.topics, sweep_counts.words, sweep_counts.word_tables)
            )
            return (
                counts._replace(words=words, topics=topics),
                sweep_counts._replace(words=word_counts, word_tables=tables),
            ), results

        sweep_counts = SweepCounts(
            words=self._init_count_matrix(self.words, self.words.rank_dtype),
            documents=self._init_count_matrix(self.documents, self.documents.rank_dtype),
            word_tables=jnp.zeros(self.words.num_rows + 1, jnp.int32),
            topic_tables=jnp.zeros(by_topic.size, jnp.int32),
        )
        blocks = TokenBlock(self.words, self.documents, self.times, assignments.labels)
        rounds = jnp.arange(num_shards), jax.tree.map(lambda x: x.reshape(num_shards, -1, x.shape[1]), blocks)
        (tokens, sweep_counts), (labels, log_numerators) = lax.scan(
            run_round, (assignments.counts.tokens, sweep_counts), rounds
        )

        tables = sweep_counts.topic_tables.reshape(by_topic.shape)[:, : self.max_components]
        token_counts, log_numerator = self._gather_counts(
            tokens, sweep_counts.word_tables, tables, log_numerators.sum()
        )
        log_evidence = (
            log_numerator
            - compute_lgamma_difference(word_prior.sum(), 0.0, token_counts.by_part.sum(0, float)).sum()
        )
        mean_log_likelihood = log_evidence.astype(float) / len(self.layout.token_positions)
        return AssignmentState(
            labels.reshape(assignments.labels.shape), mean_log_likelihood, counts=token_counts
        ), hypers

    def get_items(self, assignments: AssignmentState) -> LabelledItems:
        is_real = self.words.rows < self.words.num_rows
        words = jnp.asarray(self.layout.part_words)[
            self._get_block_parts(), jnp.where(is_real, self.words.rows, 0)
        ]
        documents = self.documents.rows + take_rows(self.layout.first_document, backend.get_shard_index())
        sources = documents if self.grouping.is_layered else self.get_item_times()
        local = (
            jnp.where(is_real, assignments.labels, self.max_components),
            jnp.where(is_real, sources, 0),
            jnp.where(is_real, words, 0),
        )
        labels, sources, words = backend.gather_shards(local)
        return LabelledItems(Rows(words.reshape(-1, 1), None), labels.ravel(), sources.ravel())

    def replace_labels(self, assignments: AssignmentState, labels: Array) -> AssignmentState:
        local = jnp.minimum(backend.get_local_shard(labels), self.max_components - 1).reshape(
            self.words.rows.shape
        )
        return self._recount_tokens(assignments, local)

    def sample_anchor_candidates(self, key: Array, rows: Rows) -> tuple[Array, Array]:
        # Neighbours share the anchor's document, or else its word, which is in the same lane of later blocks.
        positions = self.layout.token_positions
        anchor, candidates = (
            take_rows(positions, items) for items in sample_item_indices(key, len(positions))
        )
        same_lane = (
            anchor + self.words.rows.shape[-1] * (1 + jnp.arange(NUM_NEIGHBOURS, dtype=jnp.int32))
        ) % len(rows.values)
        is_by_word = draws.sample_uniform(draws.fold_in_key(key, 0)) < 0.5
        return anchor, candidates.at[:NUM_NEIGHBOURS].set(
            jnp.where(is_by_word, same_lane, candidates[:NUM_NEIGHBOURS])
        )

    def to_block_order(self, labels: Array) -> Array:
        zeros = jnp.zeros(backend.get_num_shards() * self.words.rows.size, jnp.int32)
        return backend.get_local_shard(zeros.at[self.layout.token_positions].set(labels)).reshape(
            self.words.rows.shape
        )

    def _collect_labels(self, labels: Array) -> Array:
        return take_rows(backend.gather_shards(labels).ravel(), self.layout.token_positions)
