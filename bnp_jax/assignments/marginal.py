"""The marginal sampler: items move one at a time between explicit tables, with all weights integrated out.

Topics are integrated out too. Other families have explicit parameters, and the prior draws in the unoccupied
slots are the auxiliary components of Neal's (2000) algorithm 8.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.assignments.base import AssignmentState, Grouping, UncollapsedSampler
from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.record import static_field
from bnp_jax.core.special import compute_lgamma_difference
from bnp_jax.families.categorical import CategoricalEmission, compute_pseudo_counts
from bnp_jax.layers.ngg import compute_log_new_table_rates, update_layer_parameters
from bnp_jax.measures.base import Weights

MAX_GROUP_SIZE = 100_000


class TableAssignments(NamedTuple):
    """The `AssignmentState.counts` of a `MarginalSampler`."""

    table_index: Array  # [N]; a group's tables have the same index range as its items
    log_v: Array  # [G], for the NGG layer


class _FranchiseCounts(NamedTuple):
    """Counts updated after each item's move. Without a group layer, every item has a separate table."""

    table_size: Array  # [N + max_group_size]
    table_label: Array  # [N + max_group_size]
    group_items: Array  # [G, K]
    group_tables: Array  # [G, K]
    atom_tables: Array  # [K]
    time_tables: Array  # [T]
    word_items: Array  # [V, K], or one row when the topics are not integrated out
    atom_items: Array  # [K]


class MarginalSampler(UncollapsedSampler):
    group_index: Any  # [N]
    grouping: Grouping
    max_group_size: int = static_field()  # 1 without a group layer

    @property
    def is_collapsed(self) -> bool:
        return isinstance(self.emission, CategoricalEmission) and self.rows.incomplete_indices is None

    def init_state(self, labels: Array) -> AssignmentState:
        assignments = super().init_state(labels)
        table_index = jnp.arange(len(self.group_index), dtype=jnp.int32)
        if self.grouping.is_layered:
            cell = self.group_index * self.max_components + assignments.labels
            table_index = jax.ops.segment_min(
                table_index, cell, len(self.grouping.time_index) * self.max_components
            )[cell]
        return assignments._replace(
            counts=TableAssignments(table_index, jnp.zeros(len(self.grouping.time_index)))
        )

    @property
    def num_sources(self) -> int:
        return len(self.grouping.time_index)

    def get_sources(self, labels: Array) -> Array:
        return jnp.asarray(self.group_index)

    def get_item_times(self) -> Array:
        return jnp.asarray(self.grouping.time_index)[self.group_index]

    def _get_words(self) -> Array:
        return jnp.asarray(self.rows.values)[:, 0] if self.is_collapsed else jnp.zeros_like(self.group_index)

    def _compute_counts(self, assignments: AssignmentState) -> _FranchiseCounts:
        def count_pairs(rows: Array, labels: Array, increments: Any, num_rows: int) -> Array:
            return jnp.zeros((num_rows, self.max_components), jnp.int32).at[rows, labels].add(increments)

        table_index, num_groups = assignments.counts.table_index, len(self.grouping.time_index)
        zeros = jnp.zeros(len(table_index) + self.max_group_size, jnp.int32)
        table_size, table_label = zeros.at[table_index].add(1), zeros.at[table_index].set(assignments.labels)
        group_tables = count_pairs(
            self.group_index,
            table_label[: len(table_index)],
            (table_size[: len(table_index)] > 0).astype(jnp.int32),
            num_groups,
        )
        word_items = count_pairs(
            self._get_words(), assignments.labels, 1, getattr(self.emission, "num_words", 1)
        )
        group_items = count_pairs(self.group_index, assignments.labels, 1, num_groups)
        by_time = self.grouping.sum_by_time(group_tables)
        sum_int32 = partial(jnp.sum, dtype=jnp.int32)
        return _FranchiseCounts(
            table_size,
            table_label,
            group_items,
            group_tables,
            sum_int32(by_time, 0),
            sum_int32(by_time, 1),
            word_items,
            sum_int32(word_items, 0),
        )

    def sample_table_counts(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[Array, AssignmentState, HyperparameterState]:
        counts = self._compute_counts(assignments)
        if "group_sigma" in hypers.values:

            def compute_log_partition_terms(sigma: Array) -> Array:
                return compute_lgamma_difference(
                    jnp.maximum(counts.table_size, 1), 0.0, -sigma
                ) - compute_lgamma_difference(1.0, 0.0, -sigma)

            by_group = counts.group_items.sum(1), counts.group_tables.sum(1)
            log_v, hypers = update_layer_parameters(
                key, hypers, assignments.counts.log_v, *by_group, compute_log_partition_terms
            )
            assignments = assignments._replace(counts=assignments.counts._replace(log_v=log_v))
        elif self.grouping.is_layered:
            hypers = self.grouping.update_alpha(key, hypers, counts.atom_tables)
        return self.grouping.sum_by_time(counts.group_tables), assignments, hypers

    def update_assignments(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[AssignmentState, HyperparameterState]:
        if not self.is_collapsed:
            return super().update_assignments(key, assignments, weights, hypers)
        keys = draws.split_key(key)
        assignments = self.sample_labels(keys[0], assignments, weights, hypers)
        components, hypers = self.emission.update(
            keys[1], assignments.components, hypers, self.rows, assignments.labels
        )
        return assignments._replace(components=components), hypers

    def sample_labels(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> AssignmentState:
        keys = draws.split_key(key)
        predictive = weights.predictive
        hyperparameters = hypers.values
        is_layered = self.grouping.is_layered
        discount = hyperparameters.get("group_sigma", 0.0)
        log_rates = compute_log_new_table_rates(
            {"alpha": 1.0, "group_sigma": 0.0} | hyperparameters,  # type: ignore[arg-type]
            assignments.counts.log_v,
        )
        log_likelihood = self._build_log_likelihood(assignments, hyperparameters)
        first_item = jnp.arange(len(self.group_index)) - self.rows.position
        lengths = jnp.zeros(len(self.grouping.time_index), jnp.int32).at[self.group_index].add(1)

        def update_item(counts: _FranchiseCounts, item: Any) -> tuple[_FranchiseCounts, Any]:
            index, group_start, group, time_index, word, old_label, old_table = item

            def add_item(
                counts: _FranchiseCounts, label: Array, table_index: Array, sign: int
            ) -> _FranchiseCounts:
                table_size = counts.table_size.at[table_index].add(sign)
                table_change = sign * (table_size[table_index] == max(sign, 0)).astype(jnp.int32)
                return _FranchiseCounts(
                    table_size,
                    counts.table_label.at[table_index].set(label) if sign > 0 else counts.table_label,
                    counts.group_items.at[group, label].add(sign),
                    counts.group_tables.at[group, label].add(table_change),
                    counts.atom_tables.at[label].add(table_change),
                    counts.time_tables.at[time_index].add(table_change),
                    counts.word_items.at[word, label].add(sign),
                    counts.atom_items.at[label].add(sign),
                )

            counts = add_item(counts, old_label, old_table, -1)
            is_unoccupied = counts.atom_tables == 0
            log_atoms = jnp.where(
                is_unoccupied,
                predictive.log_new - jnp.log(is_unoccupied.sum()),
                jnp.log(counts.atom_tables - predictive.sigma),
            )
            log_new_table = (
                predictive.log_scale[time_index]
                + log_atoms
                + log_rates[group]
                - jnp.log(jnp.maximum(counts.time_tables[time_index], 1))
            )
            log_existing_table = jnp.log(
                is_layered * (counts.group_items[group] - discount * counts.group_tables[group])
            )
            log_prior = jax.nn.log_softmax(jnp.logaddexp(log_new_table, log_existing_table))
            log_joint = log_prior + log_likelihood(counts, index, word)
            label = draws.sample_categorical(keys[0], jnp.exp(log_joint - log_joint.max())[:, None], index)[0]

            table_index = old_table
            if is_layered:
                table_size, table_label = (
                    lax.dynamic_slice_in_dim(x, group_start, self.max_group_size) for x in counts[:2]
                )
                is_in_group = jnp.arange(self.max_group_size) < lengths[group]
                # The first empty table represents a new table.
                empty_table = jnp.where(
                    is_in_group & (table_size == 0), jnp.arange(self.max_group_size), self.max_group_size
                ).min()
                table_weights = jnp.where(
                    is_in_group & (table_size > 0) & (table_label == label), table_size - discount, 0.0
                )
                table_weights = table_weights.at[empty_table].set(
                    jnp.where(log_existing_table[label] > -jnp.inf, jnp.exp(log_new_table[label]), 1.0)
                )
                table_index = (
                    group_start + draws.sample_categorical(keys[1], table_weights[:, None], index)[0]
                ).astype(jnp.int32)
            return add_item(counts, label, table_index, 1), (label, table_index, jax.nn.logsumexp(log_joint))

        item_inputs = (
            jnp.arange(len(first_item)),
            first_item,
            self.group_index,
            self.get_item_times(),
            self._get_words(),
        )
        _, (labels, table_index, log_evidence) = lax.scan(
            update_item,
            self._compute_counts(assignments),
            (*item_inputs, assignments.labels, assignments.counts.table_index),
        )
        return assignments._replace(
            labels=labels,
            counts=assignments.counts._replace(table_index=table_index),
            mean_log_likelihood=log_evidence.mean(),
        )

    def _build_log_likelihood(self, assignments: AssignmentState, hyperparameters: dict[str, Array]) -> Any:
        """Return a function from (counts, item index, word) to the item's log likelihood [K]."""
        if not (self.is_collapsed and isinstance(self.emission, CategoricalEmission)):
            log_likelihood = self.emission.log_likelihood(
                assignments.components, self.get_imputed_rows(assignments)
            )
            return lambda counts, index, word: log_likelihood(index[None])[:, 0]
        prior = compute_pseudo_counts(hyperparameters)
        prior_total = prior.sum()
        return lambda counts, index, word: jnp.log(
            (counts.word_items[word] + prior[word]) / (counts.atom_items + prior_total)
        )
