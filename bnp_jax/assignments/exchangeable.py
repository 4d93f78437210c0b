"""The sampler for exchangeable items of any family: group weights, then all labels in parallel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.assignments.base import AssignmentState, Grouping, UncollapsedSampler
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.families.rows import map_items, take_rows
from bnp_jax.layers.label_prior import LabelPrior
from bnp_jax.measures.base import Weights


class ExchangeableSampler(UncollapsedSampler):
    group_index: Array | np.ndarray  # [N]
    grouping: Grouping

    def get_item_times(self) -> Array:
        return take_rows(self.grouping.time_index, jnp.asarray(self.group_index))

    @property
    def num_sources(self) -> int:
        return len(self.grouping.time_index)

    def get_sources(self, labels: Array) -> Array:
        return jnp.asarray(self.group_index) if self.grouping.is_layered else self.get_item_times()

    def build_label_prior(self, weights: Weights, hyperparameters: dict[str, Array]) -> LabelPrior:
        return self.grouping.build_label_prior(weights, hyperparameters)

    def _count_group_labels(self, assignments: AssignmentState) -> Array:
        return backend.count_pairs(
            jnp.asarray(self.group_index), assignments.labels, self.num_sources, self.max_components
        )

    def sample_table_counts(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[Array, AssignmentState, HyperparameterState]:
        keys, counts = draws.split_key(key), self._count_group_labels(assignments)
        table_counts = self.grouping.sample_table_counts(
            keys[0], counts, weights, hypers.values, len(assignments.labels)
        )
        if self.grouping.is_layered:
            hypers = self.grouping.update_alpha(keys[1], hypers, table_counts)
        return table_counts, assignments, hypers

    def sample_group_log_weights(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> Array:
        """Sample each group's log weights [G, K] given the labels."""
        log_weights = self.grouping.sample_log_weights(
            key, self._count_group_labels(assignments), weights, hypers.values
        )
        return jax.nn.log_softmax(log_weights) if self.grouping.is_layered else log_weights

    def compute_mean_log_predictive(
        self, assignments: AssignmentState, weights: Weights, hyperparameters: dict[str, Array]
    ) -> Array:
        """Return the mean log density of an item given the other labels of its group.

        Sampled weights would overfit small groups, increasingly so with more slots.
        """
        if not self.grouping.is_layered:
            return assignments.mean_log_likelihood
        prior = (
            take_rows(
                self.grouping.compute_concentrations(weights, hyperparameters), self.grouping.time_index
            )
            + MIN_CONCENTRATION
        )
        counts = self._count_group_labels(assignments)
        log_likelihood = self.emission.log_likelihood(
            assignments.components, self.get_imputed_rows(assignments)
        )

        def compute_terms(index: Array) -> Array:
            groups = take_rows(self.group_index, index)
            one_hot = jax.nn.one_hot(take_rows(assignments.labels, index), self.max_components)
            log_weights = jax.nn.log_softmax(
                jnp.log(take_rows(counts, groups) - one_hot + take_rows(prior, groups))
            )
            return jax.nn.logsumexp(log_likelihood(index).T + log_weights, 1)

        return map_items(compute_terms, len(assignments.labels), self.max_components).mean()

    def sample_labels(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> AssignmentState:
        keys = draws.split_key(key)
        group_log_weights = self.sample_group_log_weights(keys[0], assignments, weights, hypers)
        log_likelihood = self.emission.log_likelihood(
            assignments.components, self.get_imputed_rows(assignments)
        )

        def sample_chunk(index: Array) -> tuple[Array, Array]:
            log_weights = (
                group_log_weights
                if len(group_log_weights) == 1
                else take_rows(group_log_weights, take_rows(self.group_index, index))
            )
            log_joint = log_likelihood(index) + log_weights.T
            log_joint = jnp.where(
                weights.get_allowed_slots(take_rows(assignments.labels, index)), log_joint, LOG_ZERO
            )
            log_max = log_joint.max(0)
            probabilities = jnp.exp(log_joint - log_max)
            return draws.sample_categorical(keys[1], probabilities, index[0]), log_max + jnp.log(
                probabilities.sum(0)
            )

        labels, log_evidence = map_items(sample_chunk, len(assignments.labels), self.max_components)
        return assignments._replace(labels=labels, mean_log_likelihood=log_evidence.mean())
