"""Emissions with additive sufficient statistics, whose components can be integrated out."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.families.base import Components, Emission
from bnp_jax.families.rows import Rows, map_items, sum_by_label, take_rows

# A pytree of sufficient statistics, each with one row per component.
Statistics: TypeAlias = Any
Posterior: TypeAlias = Any
# Recentring adds this fraction of the squared shift to sums of squares, to keep them positive under rounding.
RECENTRING_MARGIN = 1e-3
# The item count above which a component is occupied. The running statistics of `svi` never reach zero.
MIN_OCCUPIED_SIZE = 0.5


class ConjugateEmission(Emission):
    """An emission with additive sufficient statistics and a closed-form posterior.

    Statistics are centred on `reference` components. Any `reference` gives the same posterior, but one close
    to the items prevents cancellation in float32 sums.
    """

    # The number of passes over a component's items that a parallel split needs to separate two clusters.
    num_allocation_passes: ClassVar[int] = 5

    @abstractmethod
    def compute_statistics(self, rows: Rows, index: Array, reference: Components) -> Statistics:
        """Return the statistics of each item in `index` [n], centred on its row of `reference` [n, ...]."""

    @abstractmethod
    def compute_posterior(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Components
    ) -> Posterior:
        """Return the posterior of each component, given `hyperparameters` and its `statistics`."""

    @abstractmethod
    def sample_posterior(self, key: Array, posterior: Posterior) -> Components:
        """Sample components from `posterior`."""

    @abstractmethod
    def compute_point_estimate(self, posterior: Posterior) -> Components:
        """Return the components at the centre of `posterior`."""

    @abstractmethod
    def compute_log_marginal(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Components
    ) -> Array:
        """Return the log marginal likelihood [K], up to terms that depend only on an item and `reference`."""

    def recentre_statistics(
        self, statistics: Statistics, reference: Components, new_reference: Components
    ) -> Statistics:
        """Return `statistics` centred on `new_reference` instead of `reference`."""
        return statistics

    def update_hypers(
        self, key: Array, components: Components, hypers: HyperparameterState, statistics: Statistics
    ) -> HyperparameterState:
        """Update the hyperparameters, with the unoccupied components integrated out."""
        return hypers

    def compute_log_shared_prior(self, hyperparameters: dict[str, Array]) -> Array:
        """Return the terms of the `shared` values' log prior that depend on the other hyperparameters."""
        return jnp.zeros(())

    def sum_statistics(self, rows: Rows, labels: Array, reference: Components) -> Statistics:
        """Sum the statistics of all items by `labels` [N]. Items with label K are excluded."""
        return sum_by_label(
            lambda index, label: self.compute_statistics(rows, index, take_components(reference, label)),
            labels,
            count_components(reference),
        )

    def add_statistics(
        self, statistics: Statistics, rows: Rows, index: Array, labels: Array, reference: Components
    ) -> Statistics:
        """Add the items `index` [n] to the rows `labels` [n] of `statistics`. Label K is excluded."""
        terms = self.compute_statistics(
            rows, index, take_components(reference, jnp.minimum(labels, count_components(reference) - 1))
        )
        return jax.tree.map(
            lambda total, term: total + backend.sum_segments(term, labels, len(total)), statistics, terms
        )

    def init_statistics(self, rows: Rows, reference: Components) -> Statistics:
        """Return zero statistics, with one row per component of `reference`."""
        shapes = jax.eval_shape(
            self.compute_statistics, rows, jnp.zeros(count_components(reference), jnp.int32), reference
        )
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def update(
        self, key: Array, components: Components, hypers: HyperparameterState, rows: Rows, labels: Array
    ) -> tuple[Components, HyperparameterState]:
        keys, statistics = draws.split_key(key), self.sum_statistics(rows, labels, components)
        hypers = self.update_hypers(keys[0], components, hypers, statistics)
        return self.sample_posterior(
            keys[1], self.compute_posterior(hypers.values, statistics, components)
        ), hypers

    def build_predictor(
        self, hyperparameters: dict[str, Array], rows: Rows, reference: Components
    ) -> Callable[[Statistics, Array], Array]:
        """Return a function from statistics and item indices [n] to log predictive densities [K, n].

        The densities may be approximate, so they are for proposals only.
        """
        return lambda statistics, index: self.log_likelihood(
            self.compute_point_estimate(self.compute_posterior(hyperparameters, statistics, reference)), rows
        )(index)

    def predict_selected(
        self,
        hyperparameters: dict[str, Array],
        rows: Rows,
        statistics: Statistics,
        reference: Components,
        slots: Array,
    ) -> Array:
        """Return `build_predictor`'s densities [2, N] for all items, each under its two `slots` [2, N]."""
        predict = self.build_predictor(hyperparameters, rows, reference)
        candidates = jnp.arange(count_components(reference))[:, None]

        def predict_chunk(index: Array) -> Array:
            is_selected = take_rows(slots.T, index).T[:, None] == candidates
            return jnp.where(is_selected, predict(statistics, index), 0).sum(1).T

        return map_items(predict_chunk, slots.shape[1], count_components(reference)).T

    def compute_log_bayes_factor(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Components
    ) -> Array:
        """Return the log Bayes factor of two components against one. `reference` has two equal rows."""
        with_merged = jax.tree.map(lambda total: jnp.concatenate([total, total[:1] + total[1:]]), statistics)
        first, second, merged = self.compute_log_marginal(
            hyperparameters, with_merged, take_components(reference, jnp.zeros(3, jnp.int32))
        )
        return first + second - merged


def take_components(components: Components, index: Array) -> Components:
    """Return the rows `index` of every parameter of `components`."""
    return jax.tree.map(lambda leaf: take_rows(leaf, index), components)


def count_components(components: Components) -> int:
    """Return the number of rows in `components`."""
    return len(jax.tree.leaves(components)[0])
