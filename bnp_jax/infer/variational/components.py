"""Guides for the components: a conjugate posterior given running statistics, or sites of the Normal guide.

Shapes: n items in a batch, K slots, V words.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.families.base import Components, Emission
from bnp_jax.families.categorical import CategoricalEmission, compute_pseudo_counts
from bnp_jax.families.conjugate import ConjugateEmission, take_components
from bnp_jax.families.rows import Rows, take_rows
from bnp_jax.infer.variational.counts import (
    compute_dirichlet_surrogate,
    compute_expected_tables,
    merge_counts,
    round_stochastically,
    update_moving_average,
)

# Word probabilities are scaled up, so that their products with the smallest weights do not underflow.
_PROBABILITY_SCALE = 2.0**20


class ComponentSample(NamedTuple):
    """The components of one step, and the likelihood of its batch."""

    components: Components  # a draw from the guide; None if the fit computes them from the labels
    likelihood: Array  # [n, K], positive, and divided by exp(log_scale)
    log_scale: Array  # [n]
    hyperparameters: dict[str, Array]  # including the parameters that the components share


class ComponentGuide(Record, ABC):
    """The variational factor of the K = `max_components` components that model `rows`."""

    emission: Emission
    rows: Rows
    max_components: int = static_field()

    def sample_sites(self, hyperparameters: dict[str, Array]) -> Components:
        """Sample the components from NumPyro sites if the Normal guide covers them; otherwise return None."""
        return None

    def init_statistics(self) -> Any:
        return None

    @abstractmethod
    def sample_components(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        is_closed: Array,
    ) -> ComponentSample:
        """Sample the components and evaluate the items `index` [n], excluding the slots `is_closed` [K]."""

    @abstractmethod
    def compute_surrogate(
        self,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        labels: Array,
        scale: int,
    ) -> Array:
        """Return a scalar with the gradient of log p(data | `labels`). Items labelled K are excluded."""

    def update_statistics(
        self,
        key: Array,
        statistics: Any,
        sample: ComponentSample,
        index: Array,
        labels: Array,
        responsibilities: Array,
        rate: Array,
        scale: int,
    ) -> Any:
        """Update `statistics` with a batch whose `labels` [n] were sampled from `responsibilities` [n, K]."""
        return None

    def update_shared(self, key: Array, statistics: Any, sample: ComponentSample, is_frozen: Array) -> Any:
        """Update the shared parameters in `statistics` given `sample.components`, unless `is_frozen`."""
        return statistics

    @abstractmethod
    def compute_merge_gain(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        pair: Array,
        likelihood_gain: Array,
        num_items: Array,
    ) -> Array:
        """Return the gain in the data's log probability if the `num_items` of `pair[0]` move to `pair[1]`.

        `likelihood_gain` is the gain in their log likelihood with the parameters of `pair[1]` fixed.
        """

    def merge_statistics(self, statistics: Any, pair: Array, is_merged: Array) -> Any:
        """Move the `statistics` of `pair[0]` to `pair[1]`, if `is_merged` (0 or 1) is 1."""
        return None

    def _evaluate_components(
        self, components: Components, hyperparameters: dict[str, Array], index: Array, is_closed: Array
    ) -> ComponentSample:
        log_likelihood = jnp.where(
            is_closed, LOG_ZERO, self.emission.log_likelihood(components, self.rows)(index).T
        )
        log_scale = log_likelihood.max(1)
        return ComponentSample(
            components,
            jnp.maximum(jnp.exp(log_likelihood - log_scale[:, None]), MIN_CONCENTRATION),
            log_scale,
            self.emission.shared() | hyperparameters,
        )


class NormalGuide(ComponentGuide):
    """For any family: the Normal guide covers the sites of the components' prior."""

    def sample_sites(self, hyperparameters: dict[str, Array]) -> Components:
        return self.emission.prior(hyperparameters, self.max_components)

    def sample_components(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        is_closed: Array,
    ) -> ComponentSample:
        return self._evaluate_components(sites, hyperparameters, index, is_closed)

    def compute_surrogate(
        self,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        labels: Array,
        scale: int,
    ) -> Array:
        log_likelihood = self.emission.log_likelihood(sites, self.rows)(index)
        return scale * jnp.where(labels == jnp.arange(self.max_components)[:, None], log_likelihood, 0).sum()

    def compute_merge_gain(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        pair: Array,
        likelihood_gain: Array,
        num_items: Array,
    ) -> Array:
        num_parameters = sum(
            leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda: self.emission.blank(1)))
        )
        return likelihood_gain + (num_parameters + 1) / 2 * jnp.log1p(num_items)  # Schwarz's criterion


class RunningStatistics(NamedTuple):
    statistics: Any
    reference: Components  # the parameters that `statistics` are centred on, which track the posterior
    shared: dict[str, Array]  # the family's `shared` values


class ConjugateGuide(ComponentGuide):
    """For a conjugate family: its posterior given the running sufficient statistics."""

    emission: ConjugateEmission

    def init_statistics(self) -> RunningStatistics:
        reference = self.emission.blank(self.max_components)
        return RunningStatistics(
            self.emission.init_statistics(self.rows, reference), reference, self.emission.shared()
        )

    def sample_components(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        is_closed: Array,
    ) -> ComponentSample:
        hyperparameters = hyperparameters | statistics.shared
        posterior = self.emission.compute_posterior(
            hyperparameters, statistics.statistics, statistics.reference
        )
        return self._evaluate_components(
            self.emission.sample_posterior(key, posterior), hyperparameters, index, is_closed
        )

    def compute_surrogate(
        self,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        labels: Array,
        scale: int,
    ) -> Array:
        hyperparameters = hyperparameters | statistics.shared
        log_marginal = self.emission.compute_log_marginal(
            hyperparameters, statistics.statistics, statistics.reference
        ).sum()
        return log_marginal + self.emission.compute_log_shared_prior(hyperparameters)

    def update_shared(
        self, key: Array, statistics: Any, sample: ComponentSample, is_frozen: Array
    ) -> RunningStatistics:
        if not statistics.shared:
            return statistics
        # Passing the values as the priors fixes the hyperparameters that the Normal guide covers.
        hypers = HyperparameterState(dict(sample.hyperparameters), sample.hyperparameters)
        updated = self.emission.update_hypers(key, sample.components, hypers, statistics.statistics).values
        shared = {name: jnp.where(is_frozen, old, updated[name]) for name, old in statistics.shared.items()}
        return statistics._replace(shared=shared)

    def update_statistics(
        self,
        key: Array,
        statistics: Any,
        sample: ComponentSample,
        index: Array,
        labels: Array,
        responsibilities: Array,
        rate: Array,
        scale: int,
    ) -> RunningStatistics:
        emission, rows, (previous, reference, shared) = self.emission, self.rows, statistics
        if rows.has_partial_items and not emission.memory:
            values, position, pattern_index = (
                take_rows(x, index) for x in (rows.values, rows.position, rows.pattern_index)
            )
            rounding = None if rows.rounding_variance is None else take_rows(rows.rounding_variance, index)
            index = jnp.arange(len(index))
            rows = Rows(values, position, rows.patterns, pattern_index, index, rounding)
            imputed = emission.impute(
                key, sample.components, rows, jnp.minimum(labels, self.max_components - 1)
            )
            rows = rows._replace(values=imputed)
        updated = update_moving_average(
            previous,
            emission.add_statistics(
                emission.init_statistics(rows, reference), rows, index, labels, reference
            ),
            rate,
            scale,
        )
        centre = emission.compute_point_estimate(
            emission.compute_posterior(sample.hyperparameters, updated, reference)
        )
        return RunningStatistics(emission.recentre_statistics(updated, reference, centre), centre, shared)

    def compute_merge_gain(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        pair: Array,
        likelihood_gain: Array,
        num_items: Array,
    ) -> Array:
        reference = take_components(statistics.reference, pair[1].repeat(2))
        pair_statistics = self.emission.recentre_statistics(
            take_components(statistics.statistics, pair),
            take_components(statistics.reference, pair),
            reference,
        )
        return -self.emission.compute_log_bayes_factor(hyperparameters, pair_statistics, reference)

    def merge_statistics(self, statistics: Any, pair: Array, is_merged: Array) -> RunningStatistics:
        slots = jnp.arange(self.max_components)
        reference = take_components(
            statistics.reference, jnp.where((slots == pair[0]) & (is_merged > 0), pair[1], slots)
        )
        recentred = self.emission.recentre_statistics(statistics.statistics, statistics.reference, reference)
        return RunningStatistics(
            jax.tree.map(lambda leaf: merge_counts(leaf, pair, is_merged), recentred),
            reference,
            statistics.shared,
        )


class RunningWordCounts(NamedTuple):
    counts: Array  # [V, K]
    sizes: Array  # [K]
    table_counts: Array  # [V], the expected number of draws from the word prior


class CategoricalGuide(ComponentGuide):
    """For the categorical family. Its [V, K] matrix is large, so likelihoods use its mean, not a draw."""

    emission: CategoricalEmission
    is_collapsed: bool = static_field()

    def init_statistics(self) -> RunningWordCounts:
        num_words = self.emission.num_words
        return RunningWordCounts(
            jnp.zeros((num_words, self.max_components)), jnp.zeros(self.max_components), jnp.zeros(num_words)
        )

    def _compute_shared(self, statistics: RunningWordCounts) -> dict[str, Array]:
        if not self.emission.learns_word_prior:
            return self.emission.shared()
        return {
            "log_word_prior": jnp.log((1 + statistics.table_counts) / (1 + statistics.table_counts).sum())
        }

    def sample_components(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        is_closed: Array,
    ) -> ComponentSample:
        shared, words = self._compute_shared(statistics), take_rows(self.rows.values, index)[:, 0]
        prior = compute_pseudo_counts(hyperparameters | shared)
        probs = (take_rows(statistics.counts, words) + take_rows(prior, words)[:, None]) * (
            1 / (statistics.sizes + prior.sum())
        )
        if self.rows.incomplete_indices is not None:
            probs = jnp.where(self.rows.observed(index), probs, 1)
        components = (
            None if self.is_collapsed else self.emission.sample_posterior(key, statistics.counts.T + prior)
        )
        return ComponentSample(
            components,
            jnp.maximum(probs * (_PROBABILITY_SCALE * ~is_closed), MIN_CONCENTRATION),
            jnp.full(len(index), -math.log(_PROBABILITY_SCALE)),
            hyperparameters | shared,
        )

    def compute_surrogate(
        self,
        statistics: Any,
        hyperparameters: dict[str, Array],
        sites: Any,
        index: Array,
        labels: Array,
        scale: int,
    ) -> Array:
        prior_sum = hyperparameters["concentration"] * self.emission.num_words
        return compute_dirichlet_surrogate(
            prior_sum, statistics.table_counts.sum(), prior_sum, statistics.sizes
        )

    def update_statistics(
        self,
        key: Array,
        statistics: Any,
        sample: ComponentSample,
        index: Array,
        labels: Array,
        responsibilities: Array,
        rate: Array,
        scale: int,
    ) -> RunningWordCounts:
        increments = (
            rate
            * scale
            * (self.rows.observed(index) & (labels < self.max_components)[:, None])
            * responsibilities
        )
        counts = ((1 - rate) * statistics.counts).at[take_rows(self.rows.values, index)[:, 0]].add(increments)
        sizes = (1 - rate) * statistics.sizes + increments.sum(0)
        return RunningWordCounts(
            counts,
            sizes,
            compute_expected_tables(compute_pseudo_counts(sample.hyperparameters)[:, None], counts).sum(1),
        )

    def compute_merge_gain(
        self,
        key: Array,
        statistics: Any,
        hyperparameters: dict[str, Array],
        pair: Array,
        likelihood_gain: Array,
        num_items: Array,
    ) -> Array:
        counts = round_stochastically(key, statistics.counts[:, pair].T)
        return -self.emission.compute_log_bayes_factor(
            hyperparameters | self._compute_shared(statistics), (counts, counts.sum(1)), counts
        )

    def merge_statistics(self, statistics: Any, pair: Array, is_merged: Array) -> RunningWordCounts:
        return RunningWordCounts(
            merge_counts(statistics.counts, pair, is_merged, 1),
            merge_counts(statistics.sizes, pair, is_merged),
            statistics.table_counts,
        )
