"""The counts, hyperparameter updates and saved state common to the CPU and GPU token samplers."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bnp_jax.assignments.base import AssignmentSampler, AssignmentState, Grouping
from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.layers.label_prior import LabelPrior
from bnp_jax.measures.base import Weights

MAX_CELLS = 2**31 - 1


class CountMatrices(NamedTuple):
    """Token counts by word and topic, by document and topic, and by topic."""

    words: Array
    documents: Array
    topics: Array


class TokenCounts(NamedTuple):
    """The `AssignmentState.counts` of a `TokenSampler`. Only the table counts are saved."""

    tokens: CountMatrices  # in the sampler's layout
    word_tables: Array  # [V]
    topic_tables: Array  # [T, K]
    by_part: Any = None  # [parts, K], the tokens by topic in each part of the vocabulary


class TokenSampler(AssignmentSampler):
    """A sampler of exchangeable tokens whose state has labels and counts, but no topics or group weights."""

    emission: CategoricalEmission
    grouping: Grouping

    @abstractmethod
    def _count_tokens(self, labels: Array) -> dict[str, Any]:
        """Return the `tokens` and `by_part` fields of the `TokenCounts` of `labels`."""

    @abstractmethod
    def _collect_labels(self, labels: Array) -> Array:
        """Invert `to_block_order`."""

    @property
    def is_collapsed(self) -> bool:
        return True

    @property
    def num_sources(self) -> int:
        return len(self.grouping.time_index) if self.grouping.is_layered else self.grouping.num_times

    def build_label_prior(self, weights: Weights, hyperparameters: dict[str, Array]) -> LabelPrior:
        return self.grouping.build_label_prior(weights, hyperparameters)

    def count_slot_items(self, assignments: AssignmentState) -> Array:
        return assignments.counts.by_part.sum(0, dtype=jnp.int32)[: self.max_components]

    def sample_table_counts(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[Array, AssignmentState, HyperparameterState]:
        # `update_assignments` sampled the table counts with the labels.
        keys, token_counts = draws.split_key(key), assignments.counts
        hypers = self.emission.update_prior(
            keys[0], hypers, token_counts.word_tables, self.count_slot_items(assignments)
        )
        if self.grouping.is_layered:
            hypers = self.grouping.update_alpha(keys[1], hypers, token_counts.topic_tables)
        return token_counts.topic_tables, assignments, hypers

    def export_state(self, assignments: AssignmentState) -> AssignmentState:
        labels = self._collect_labels(assignments.labels)
        return assignments._replace(
            labels=labels, counts=assignments.counts._replace(tokens=None, by_part=None)
        )

    def restore_state(self, exported: AssignmentState) -> AssignmentState:
        return self._recount_tokens(exported, self.to_block_order(exported.labels))

    def _recount_tokens(self, assignments: AssignmentState, labels: Array) -> AssignmentState:
        return assignments._replace(
            labels=labels, counts=assignments.counts._replace(**self._count_tokens(labels))
        )


def validate_matrix_size(num_words: int, num_documents: int, max_components: int, num_lanes: int) -> None:
    """Raise ValueError if int32 cannot index a count matrix padded by one row and `num_lanes` columns."""
    if (max(num_words, num_documents) + 1) * (max_components + num_lanes) > MAX_CELLS:
        raise ValueError(
            f"{num_words:,} words and {num_documents:,} documents at {max_components:,} slots "
            f"need a count matrix of more than {MAX_CELLS:,} cells: lower max_components"
        )
