"""The prior on the labels, with the weights of each group or Markov state integrated out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from bnp_jax.core.backend import count_pairs
from bnp_jax.core.special import MIN_CONCENTRATION, compute_lgamma_difference, compute_log_rising_ratio


class LabelPrior(NamedTuple):
    """Each label is drawn from one of C rows: that of the item's group, time, or previous state.

    A row's probabilities are proportional to `exp(log_prior)`. The first `num_dirichlet_rows` rows are
    Dirichlet-multinomial: they add their own label counts to `exp(log_prior)`.
    """

    log_prior: Array  # [C, K]
    total_concentration: Array | float  # of a Dirichlet row, including the atoms outside the slots
    num_dirichlet_rows: int
    is_markov: bool = False  # whether row k applies to the successors of items labelled k

    def compute_sources(self, sources: Array, labels: Array) -> Array:
        """Return the items' rows [M] under `labels`, given their `sources` under any other labels."""
        max_components = self.log_prior.shape[1]
        return (
            jnp.where(sources < max_components, jnp.roll(labels, 1), max_components)
            if self.is_markov
            else sources
        )

    def count_labels(self, sources: Array, labels: Array) -> Array:
        """Return the label counts [C, K] of each row. Items labelled K are excluded."""
        return count_pairs(sources, labels, *self.log_prior.shape)

    def merge_counts(self, counts: Array, partner: Array, is_target: Array, is_absorbed: Array) -> Array:
        """Return `counts` [C, K] after merging `partner` [K] into each slot where `is_target` [K] is true."""

        def merge_columns(matrix: Array) -> Array:
            return jnp.where(is_absorbed, 0, matrix) + jnp.where(is_target, matrix[:, partner], 0)

        counts = merge_columns(counts)
        return jnp.vstack([merge_columns(counts[:-1].T).T, counts[-1:]]) if self.is_markov else counts


def compute_log_ratio(
    old: LabelPrior, new: LabelPrior, old_counts: Array, new_counts: Array, changed_slots: Array
) -> Array:
    """Return log p(`new_counts` | `new`) - log p(`old_counts` | `old`), computed from differences.

    The counts are [C, K]. Unless `is_markov`, they differ only in the columns `changed_slots`.
    """
    num_dirichlet_rows = old.num_dirichlet_rows
    old_matrix = old_counts.astype(float)
    new_matrix = new_counts.astype(float)
    # The other columns are only rescaled, by a factor that is often within rounding of 1 but acts on every
    # item. It is computed accurately from the changed columns' weight fraction, if that is below 0.5.
    old_fraction, new_fraction = (
        jnp.exp(prior.log_prior[:, changed_slots]).sum(1, keepdims=True) / prior.total_concentration
        for prior in (old, new)
    )
    is_rescaled = (jnp.arange(old_matrix.shape[1]) != changed_slots[:, None]).all(0) & (not old.is_markov)
    is_rescaled &= jnp.maximum(old_fraction, new_fraction) < 0.5
    log_factor = jnp.log1p(-new_fraction) - jnp.log1p(-old_fraction)

    log_change = jnp.where(is_rescaled, log_factor, new.log_prior - old.log_prior)
    multinomial_terms = (old_matrix * log_change + (new_matrix - old_matrix) * new.log_prior)[
        num_dirichlet_rows:
    ]
    old_concentrations, new_concentrations = (
        jnp.maximum(jnp.exp(prior.log_prior[:num_dirichlet_rows]), MIN_CONCENTRATION) for prior in (old, new)
    )
    old_matrix = old_matrix[:num_dirichlet_rows]
    new_matrix = new_matrix[:num_dirichlet_rows]
    columns = slice(None) if old.is_markov else changed_slots
    base = jnp.where(is_rescaled[:num_dirichlet_rows], old_concentrations, 0)
    end = jnp.where(
        is_rescaled[:num_dirichlet_rows],
        old_concentrations * jnp.expm1(log_factor[:num_dirichlet_rows]),
        new_concentrations,
    )
    prior_terms = compute_log_rising_ratio(old_matrix, old_concentrations - base, end, base)
    count_terms = compute_lgamma_difference(
        new_concentrations[:, columns], old_matrix[:, columns], new_matrix[:, columns]
    )
    total_terms = (
        compute_lgamma_difference(old.total_concentration, old_matrix.sum(1), new_matrix.sum(1)).sum()
        if old.is_markov
        else 0
    )
    return multinomial_terms.sum() + prior_terms.sum() + count_terms.sum() - total_terms
