"""The GPU token sampler: the topics and the document weights, then all labels in parallel.

Shapes: N tokens, V words, K topics, T times, D shards. A shard has a range of whole documents, padded to n
tokens. A token's source is the row of weights that its label is drawn from: its document, indexed within
the shard, or its time if there are no per-document weights. A shard has S sources.
"""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from bnp_jax.assignments.base import AssignmentState, Grouping, LabelledItems, sample_item_indices
from bnp_jax.assignments.initial_labels import sample_uniform_labels
from bnp_jax.assignments.tokens.base import CountMatrices, TokenCounts, TokenSampler, validate_matrix_size
from bnp_jax.assignments.tokens.layout import compute_shard_offsets
from bnp_jax.assignments.tokens.topic_draw import TokenBatch, compute_num_lanes, sample_topics
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import Hyperparameters, HyperparameterState
from bnp_jax.core.record import static_field
from bnp_jax.core.special import MIN_CONCENTRATION, compute_lgamma_difference
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.data import Data
from bnp_jax.distributions.tables import sample_table_cells
from bnp_jax.families.categorical import CategoricalEmission, compute_pseudo_counts
from bnp_jax.families.rows import Rows, compute_chunk_size, take_rows
from bnp_jax.measures.base import Weights

_SHARDED = P(backend.SHARD_AXIS)
# The approximate step updates this many blocks sequentially. With fewer, its counts are overdispersed.
_NUM_BLOCKS = 8


class ParallelTokenSampler(TokenSampler):
    """Per-token arrays, including labels, are [D * n], with n entries on each shard."""

    words: Any
    sources: Any
    source_times: Any  # [D * S]
    first_source: Any  # [D], the global index of each shard's first source
    shard_sizes: tuple[int, ...] = static_field()  # each shard's token count, without padding
    max_parallel_move_rates = (1 / 8, 1 / 8)
    # The exact step converges several times more slowly than a collapsed one, so warm-up is longer.
    default_num_warmup = 1500

    @classmethod
    def from_data(
        cls,
        emission: CategoricalEmission,
        max_components: int,
        data: Data,
        grouping: Grouping,
        num_shards: int = 1,
    ) -> "ParallelTokenSampler":
        """Partition `data` among `num_shards` shards."""
        validate_matrix_size(
            emission.num_words, data.num_groups, max_components, compute_num_lanes(max_components)
        )
        documents = data.group_index if grouping.is_layered else None
        offsets, first_source = compute_shard_offsets(data.num_items, documents, num_shards)
        shard_sizes = np.diff(offsets)
        if documents is None:
            sources = grouping.time_index[data.group_index]
            source_times = np.tile(np.arange(grouping.num_times, dtype=np.int32), num_shards)
        else:
            sources = documents - first_source.repeat(shard_sizes)
            source_times = grouping.time_index.take(
                first_source[:, None] + np.arange(sources.max() + 1), mode="clip"
            )
        static_sizes = tuple(shard_sizes.tolist())
        words, sources = (
            _pad_shards(x, static_sizes, np) for x in (emission.encode(data.values)[:, 0], sources)
        )
        return cls(
            emission,
            max_components,
            grouping,
            words,
            sources,
            source_times.ravel(),
            first_source,
            static_sizes,
        )

    def estimate_memory_bytes(self, num_shards: int) -> tuple[int, int]:
        num_tokens, num_lanes = max(self.shard_sizes), compute_num_lanes(self.max_components)
        word_cells, source_cells = (
            num_rows * (self.max_components + num_lanes)
            for num_rows in (self.emission.num_words, len(self.source_times) // num_shards)
        )
        scratch_bytes = (
            32 * word_cells + 12 * source_cells + 16 * num_tokens + 4 * (num_lanes + 4) * self._chunk_size
        )
        return 4 * (word_cells + source_cells + num_tokens), scratch_bytes

    def get_partition_spec(self) -> Any:
        replicated = {"emission": P(), "grouping": P(), "first_source": P()}
        return self.replace(words=_SHARDED, sources=_SHARDED, source_times=_SHARDED, **replicated)

    def get_state_partition_spec(self) -> Any:
        counts = TokenCounts(CountMatrices(P(), _SHARDED, P()), P(), P(), P())  # type: ignore[arg-type]
        return AssignmentState(_SHARDED, P(), counts=counts)  # type: ignore[arg-type]

    def get_item_times(self) -> Array:
        return take_rows(self.source_times, self.sources)

    def init_labels(self, key: Array, num_components: Array) -> Array:
        return sample_uniform_labels(
            draws.fold_in_key(key, backend.get_shard_index()), self.words.shape, num_components
        )

    def init_state(self, labels: Array) -> AssignmentState:
        """Return an initial state with `labels` and one table in each occupied cell."""
        counts = self._count_tokens(labels)
        by_word, by_source, _ = counts["tokens"]
        tables = jnp.minimum(by_source, 1) if self.grouping.is_layered else by_source
        word_tables = jnp.minimum(by_word, 1).sum(1, dtype=jnp.int32)
        topic_tables = self._local_grouping.sum_by_time(tables)
        token_counts = TokenCounts(
            word_tables=word_tables, topic_tables=backend.all_reduce_sum(topic_tables), **counts
        )
        return AssignmentState(labels, jnp.zeros(()), counts=token_counts)

    def update_assignments(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[AssignmentState, HyperparameterState]:
        keys = draws.split_key(key)
        labels = self._sample_labels(keys[0], assignments, weights, hypers.values)
        return self._build_state(keys[1], labels, weights, hypers.values), hypers

    def update_assignments_approximately(
        self,
        key: Array,
        assignments: AssignmentState,
        weights: Weights,
        hypers: HyperparameterState,
        is_allowed: Array,
    ) -> tuple[AssignmentState, HyperparameterState]:
        keys, steps = draws.split_key(key), (self._sample_labels_approximately, self._sample_labels)
        labels = lax.cond(is_allowed, *steps, keys[0], assignments, weights, hypers.values)
        return self._build_state(keys[1], labels, weights, hypers.values), hypers

    def get_items(self, assignments: AssignmentState) -> LabelledItems:
        sources = self.sources + take_rows(self.first_source, backend.get_shard_index())
        labels, sources, words = backend.gather_shards(
            (self._mask_padding(assignments.labels), sources, self.words)
        )
        return LabelledItems(Rows(jnp.reshape(words, (-1, 1)), None), labels, sources)

    def replace_labels(self, assignments: AssignmentState, labels: Array) -> AssignmentState:
        return self._recount_tokens(
            assignments, jnp.minimum(backend.get_local_shard(labels), self.max_components - 1)
        )

    def sample_anchor_candidates(self, key: Array, rows: Rows) -> tuple[Array, Array]:
        return sample_item_indices(key, len(rows.values))  # consecutive tokens share a document

    def to_block_order(self, labels: Array) -> Array:
        return backend.get_local_shard(_pad_shards(labels, self.shard_sizes, jnp))

    def _collect_labels(self, labels: Array) -> Array:
        by_shard = backend.gather_shards(labels).reshape(len(self.shard_sizes), -1)
        return jnp.concatenate([row[:count] for row, count in zip(by_shard, self.shard_sizes, strict=True)])

    @property
    def _local_grouping(self) -> Grouping:
        """The grouping whose groups are this shard's sources."""
        return self.grouping.replace(time_index=self.source_times)

    @property
    def _chunk_size(self) -> int:
        return compute_chunk_size(
            _compute_shard_length(self.shard_sizes), compute_num_lanes(self.max_components)
        )

    def _mask_padding(self, labels: Array) -> Array:
        """Return `labels` [n] with the padding set to K."""
        num_tokens = take_rows(np.array(self.shard_sizes), backend.get_shard_index())
        return jnp.where(jnp.arange(len(labels)) < num_tokens, labels, self.max_components)

    def _count_tokens(self, labels: Array) -> dict[str, Any]:
        labels = self._mask_padding(labels)
        by_word = backend.all_reduce_sum(
            backend.count_pairs(self.words, labels, self.emission.num_words, self.max_components)
        )
        by_source = backend.count_pairs(self.sources, labels, len(self.source_times), self.max_components)
        by_topic = by_word.sum(0, dtype=jnp.int32)
        return {"tokens": CountMatrices(by_word, by_source, by_topic), "by_part": by_topic[None]}

    def _build_state(
        self, key: Array, labels: Array, weights: Weights, hyperparameters: Hyperparameters
    ) -> AssignmentState:
        """Return the state with `labels` [n] and table counts sampled given them."""
        keys = draws.split_key(draws.fold_in_key(key, backend.get_shard_index()))
        counts = self._count_tokens(labels)
        by_word, by_source, by_topic = counts["tokens"]
        prior = materialize_array(compute_pseudo_counts(hyperparameters))
        topic_tables = self._local_grouping.sample_table_counts(
            keys[0], by_source, weights, hyperparameters, len(labels)
        )
        # Every shard has all the word counts, and samples tables for a disjoint range of n customers.
        words, topics = sample_table_cells(
            keys[1],
            by_word,
            lambda words, _: (take_rows(prior, words), 0.0),
            len(labels),
            backend.get_shard_index() * len(labels),
        )
        word_tables = backend.count_pairs(words, topics, *by_word.shape).sum(1, dtype=jnp.int32)
        word_tables, topic_tables = backend.all_reduce_sum((word_tables, topic_tables))

        log_evidence = compute_lgamma_difference(prior[:, None], 0.0, by_word.astype(float)).sum(0)
        log_evidence -= compute_lgamma_difference(prior.sum(), 0.0, by_topic.astype(float))
        token_counts = TokenCounts(word_tables=word_tables, topic_tables=topic_tables, **counts)
        return AssignmentState(labels, log_evidence.sum() / sum(self.shard_sizes), counts=token_counts)

    def _sample_labels(
        self, key: Array, assignments: AssignmentState, weights: Weights, hyperparameters: Hyperparameters
    ) -> Array:
        """Sample the topics and the sources' weights, then all labels [n] given them: a Gibbs move."""
        keys, (by_word, by_source, _) = draws.split_key(key), assignments.counts.tokens
        local_keys = draws.split_key(draws.fold_in_key(keys[1], backend.get_shard_index()))
        # The topics are drawn from a key that all the shards share.
        log_topics = materialize_array(
            draws.sample_log_gamma(keys[0], by_word + compute_pseudo_counts(hyperparameters)[:, None])
        )
        log_weights = self._local_grouping.sample_log_weights(
            local_keys[0], by_source, weights, hyperparameters
        )
        tokens = TokenBatch(self.words, self.sources, assignments.labels)
        topics = jax.nn.softmax(log_topics, 0)
        return sample_topics(
            local_keys[1], tokens, topics, jnp.exp(log_weights), weights.is_active, self._chunk_size
        )

    def _sample_labels_approximately(
        self, key: Array, assignments: AssignmentState, weights: Weights, hyperparameters: Hyperparameters
    ) -> Array:
        """Sample labels [n] from their collapsed conditionals, one block at a time.

        For warm-up only: the counts omit concurrent updates in the same block and on other shards, so this
        does not preserve the posterior.
        """
        prior = materialize_array(compute_pseudo_counts(hyperparameters))
        key = draws.fold_in_key(key, backend.get_shard_index())
        is_layered, by_time = self.grouping.is_layered, jnp.exp(weights.log_weights)
        if is_layered:
            by_time = self.grouping.compute_concentrations(weights, hyperparameters)
        total_prior = materialize_array(prior.sum())

        def sample_block(counts: tuple[Array, Array], block: tuple[Any, ...]) -> tuple[Any, Array]:
            (by_word, by_source), (block_index, tokens, is_real) = counts, block
            words, sources, old_labels = tokens
            by_topic = by_word.sum(0)
            current_probability = (by_word[words, old_labels] - 1 + take_rows(prior, words)) / (
                take_rows(by_topic, old_labels) - 1 + total_prior
            )
            current_weight = by_time[take_rows(self.source_times, sources), old_labels] + is_layered * (
                by_source[sources, old_labels] - 1
            )
            new_labels = sample_topics(
                draws.fold_in_key(key, block_index),
                tokens,
                (by_word + prior[:, None]) / (by_topic + total_prior),
                take_rows(by_time, self.source_times) + is_layered * by_source,
                weights.is_active,
                self._chunk_size,
                current_probability * jnp.maximum(current_weight, MIN_CONCENTRATION),
            )
            # Unchanged tokens get an out-of-range column, so their updates are dropped.
            columns = jnp.where(
                is_real & (new_labels != old_labels), jnp.stack([old_labels, new_labels]), self.max_components
            )
            change = np.array([[-1], [1]], np.int32)
            by_word = by_word.at[words, columns].add(change, mode="drop")
            return (by_word, by_source.at[sources, columns].add(change, mode="drop")), new_labels

        # Neighbouring tokens often share a word and a document, so they are assigned to different blocks.
        per_token = (
            TokenBatch(self.words, self.sources, assignments.labels),
            self._mask_padding(assignments.labels) < self.max_components,
        )
        num_blocks = _NUM_BLOCKS if is_layered else _NUM_BLOCKS // 2  # only the word counts are collapsed
        blocks = jax.tree.map(lambda x: jnp.reshape(x, (-1, num_blocks)).T, per_token)
        _, labels = lax.scan(sample_block, assignments.counts.tokens[:2], (jnp.arange(num_blocks), *blocks))
        return labels.T.ravel()


def _compute_shard_length(shard_sizes: tuple[int, ...]) -> int:
    return max(shard_sizes) + -max(shard_sizes) % _NUM_BLOCKS


def _pad_shards(per_token: Any, shard_sizes: tuple[int, ...], xp: Any) -> Any:
    """Return `per_token` [N] as int32 [D * n], zero-padding each shard. `xp` is np or jnp."""
    length = _compute_shard_length(shard_sizes)
    shards = (per_token[start:stop] for start, stop in pairwise(np.cumsum([0, *shard_sizes])))
    return xp.concatenate([xp.pad(shard.astype(np.int32), (0, length - len(shard))) for shard in shards])
