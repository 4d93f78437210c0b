"""Dirichlet-multinomial terms for counts, and moving averages of counts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma

from bnp_jax.core import draws
from bnp_jax.core.special import MIN_CONCENTRATION


def compute_expected_tables(prior: Array, counts: Array) -> Array:
    """Return the expected table count of `counts` customers at concentration `prior`.

    A count below 1 is the probability of one customer. The result times the gradient of log(`prior`) is the
    gradient of the log of the Dirichlet-multinomial's numerator.
    """
    lower, num_later = prior + 0.5, jnp.maximum(counts - 1, 0)
    # The sum of 1 / (prior + j) by the midpoint rule, with its first correction.
    harmonic_sum = jnp.log1p(num_later / lower) + ((lower + num_later) ** -2 - lower**-2) / 24
    return jnp.minimum(counts, 1) + prior * harmonic_sum


def compute_dirichlet_surrogate(
    prior: Array, table_counts: Array, prior_sum: Array, row_sizes: Array
) -> Array:
    """Return a scalar with the gradient of the log probability of Dirichlet-multinomial rows.

    The rows have `row_sizes` [R] items, and each row of `prior` sums to `prior_sum`.
    """
    fixed_sum = lax.stop_gradient(prior_sum)
    slope = digamma(fixed_sum + row_sizes) - digamma(fixed_sum)
    return (lax.stop_gradient(table_counts) * jnp.log(jnp.maximum(prior, MIN_CONCENTRATION))).sum() - (
        slope * prior_sum
    ).sum()


def round_stochastically(key: Array, counts: Array) -> Array:
    """Round averaged `counts` without bias, as the log marginal likelihood is nonlinear in small counts."""
    return jnp.floor(counts + draws.sample_uniform(key, counts.shape))


def compute_odds(weights: Array, labels: Array) -> Array:
    """Divide each row of `weights` [n, K] by its entry at `labels` [n], clipped to stay finite."""
    return jnp.minimum(weights / jnp.maximum(jnp.take_along_axis(weights, labels[:, None], 1), 1e-37), 1e30)


def update_moving_average(average: Any, value: Any, rate: Array, scale: int) -> Any:
    """Move `average` by `rate` towards `scale` times a batch's `value`: a natural-gradient step."""
    return jax.tree.map(lambda old, new: (1 - rate) * old + rate * scale * new, average, value)


def merge_counts(counts: Array, pair: Array, is_merged: Array | int, axis: int = 0) -> Array:
    """Move slot `pair[0]` of `counts` to slot `pair[1]` along `axis`, if `is_merged` (0 or 1) is 1."""
    source, target = ((slice(None),) * axis + (slot,) for slot in (pair[0], pair[1]))
    moved = is_merged * counts[source]
    return counts.at[source].add(-moved).at[target].add(moved)
