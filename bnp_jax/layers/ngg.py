"""Groups whose weights are an NGG over their time's measure, with mass alpha and index group_sigma.

Each group has an auxiliary variable v. Given v, a customer joins a table in proportion to its size minus
sigma, and opens a new table in proportion to alpha * (1 + v) ** sigma.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp, softplus
from jax.scipy.special import gammaln

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.record import static_field
from bnp_jax.core.slice_sampling import sample_metropolis_step, sample_slice_step
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.distributions.generalised_gamma import compute_laplace_exponent, sample_log_totals
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.tables import enumerate_customers
from bnp_jax.measures.atoms import LOG_ZERO_TILT
from bnp_jax.measures.base import Measure, Weights

MAX_GROUP_SIZE = 8192
# Stirling numbers by doubling cost O(max_group_size ** 3), so above this size a GPU computes them row by row.
_MAX_DOUBLING_SIZE = 1024


def compute_log_new_table_rates(hyperparameters: dict[str, Array], log_v: Array) -> Array:
    """Return log(alpha * (1 + v) ** sigma), [G]."""
    return jnp.log(hyperparameters["alpha"]) + hyperparameters["group_sigma"] * softplus(log_v)


def update_layer_parameters(
    key: Array,
    hypers: HyperparameterState,
    log_v: Array,
    item_counts: Array,
    table_counts: Array,
    compute_log_partition_terms: Callable[[Array], Array],
) -> tuple[Array, HyperparameterState]:
    """Update `log_v` [G], alpha and group_sigma, given each group's `item_counts` and `table_counts` [G].

    `compute_log_partition_terms(sigma)` returns terms that sum to the log weight of the partitions of the
    items into those tables.
    """
    keys = draws.split_key(key, 3)

    def compute_group_terms(hyperparameters: dict[str, Array], log_v: Array) -> Array:
        exponent = hyperparameters["alpha"] * compute_laplace_exponent(
            softplus(log_v), hyperparameters["group_sigma"]
        )
        return (
            table_counts * compute_log_new_table_rates(hyperparameters, log_v)
            - item_counts * softplus(-log_v)
            - exponent
        )

    step = sample_slice_step(
        keys[0], lambda step: compute_group_terms(hypers.values, log_v + step), log_v.shape
    )
    new_log_v = jnp.where(item_counts > 0, log_v + step, LOG_ZERO_TILT)
    hypers = hypers.resample_density(
        keys[1], "alpha", lambda hyperparameters: compute_group_terms(hyperparameters, new_log_v)
    )

    def compute_sigma_log_ratio(old: Array, new: Array) -> Array:
        change = compute_group_terms(hypers.values | {"group_sigma": new}, new_log_v) - compute_group_terms(
            hypers.values, new_log_v
        )
        return change.sum() + (compute_log_partition_terms(new) - compute_log_partition_terms(old)).sum()

    # One proposal, because each may require a matrix of Stirling numbers.
    return new_log_v, hypers.resample(keys[2], "group_sigma", compute_sigma_log_ratio, sample_metropolis_step)


def compute_log_stirling(sigma: Array, max_count: Array, max_group_size: int) -> Array:
    """Return log(S(n, m) / (n - 1)!) for the generalised Stirling numbers S.

    The result is [max_group_size + 1, max_group_size + 1], and is valid up to row n = `max_count`.
    """
    if is_tuned_for_gpu() and max_group_size <= _MAX_DOUBLING_SIZE:
        return _compute_log_stirling_by_doubling(sigma, max_group_size)
    m = jnp.arange(max_group_size + 1)

    def compute_next_row(n: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row, matrix = carry
        row = jnp.logaddexp(jnp.roll(row, 1) - jnp.log(n), row + jnp.log1p(-jnp.minimum(m, n) * sigma / n))
        return row, matrix.at[n + 1].set(row)

    first_row = jnp.where(m == 1, 0.0, LOG_ZERO)
    return lax.fori_loop(
        1, max_count, compute_next_row, (first_row, jnp.zeros((max_group_size + 1, max_group_size + 1)))
    )[1]


def _compute_log_stirling_by_doubling(sigma: Array, max_group_size: int) -> Array:
    """Evaluate `compute_log_stirling` in log2(`max_group_size`) steps.

    m! S(n, m) / n! is the coefficient of x ** n in g ** m, for g = (1 - (1 - x) ** sigma) / sigma.
    Multiplying the known powers of g by the highest doubles their number.
    """
    n = jnp.arange(max_group_size + 1)
    first_power = jnp.cumulative_sum(jnp.log((n[1:-1] - sigma) / n[2:]), include_initial=True)
    powers = jnp.append(LOG_ZERO, first_power)[None]  # [m - 1, n]
    while len(powers) < max_group_size:
        highest = materialize_array(
            jnp.where(n[:, None] >= n, powers[-1][jnp.maximum(n[:, None] - n, 0)], LOG_ZERO)
        )
        products = logsumexp(powers[: max_group_size - len(powers), None] + highest, 2)
        powers = materialize_array(jnp.vstack([powers, jnp.maximum(products, LOG_ZERO)]))
    matrix = powers.T[1:] + jnp.log(n[1:, None]) - gammaln(n[1:] + 1.0)
    return jnp.pad(jnp.pad(matrix, ((0, 0), (1, 0)), constant_values=LOG_ZERO), ((1, 0), (0, 0)))


def sample_group_tables(
    key: Array,
    hypers: HyperparameterState,
    log_v: Array,
    log_base: Array,
    counts: Array,
    num_items: int,
    max_group_size: int,
) -> tuple[Array, Array, HyperparameterState]:
    """Sample table counts [G, K] given `counts` and base weights `log_base` [G, K].

    Also returns `log_v` and `hypers` after `update_layer_parameters`.
    """
    keys, (cell, rank) = draws.split_key(key), enumerate_customers(counts, num_items)
    log_rate = (log_base + compute_log_new_table_rates(hypers.values, log_v)[:, None]).ravel()[cell]
    # Gumbel-max sampling within each cell, whose customer of rank j represents a count of j + 1 tables.
    log_stirling = compute_log_stirling(hypers.values["group_sigma"], counts.max(), max_group_size)
    score = (
        log_stirling[counts.ravel()[cell], rank + 1]
        + rank * log_rate
        - jnp.log(-jnp.log(draws.sample_uniform(keys[0], (num_items,))))
    )
    is_max = score == jax.ops.segment_max(score, cell, counts.size)[cell]
    table_counts = (
        jnp.zeros(counts.size, jnp.int32).at[cell].max(is_max * (rank + 1), mode="drop").reshape(counts.shape)
    )

    def compute_log_partition_terms(sigma: Array) -> Array:
        return compute_log_stirling(sigma, counts.max(), max_group_size)[counts, table_counts]

    return table_counts, *update_layer_parameters(
        keys[1], hypers, log_v, counts.sum(1), table_counts.sum(1), compute_log_partition_terms
    )


def sample_group_log_weights(
    key: Array,
    hyperparameters: dict[str, Array],
    log_v: Array,
    log_base: Array,
    counts: Array,
    table_counts: Array,
) -> Array:
    """Sample the groups' log weights [G, K] given `counts` and `table_counts` [G, K]."""
    keys, sigma = draws.split_key(key), hyperparameters["group_sigma"]
    log_occupied = jnp.where(
        counts > 0, draws.sample_log_gamma(keys[0], counts - sigma * table_counts), LOG_ZERO
    )
    log_unoccupied = sample_log_totals(
        keys[1], jnp.exp(log_base + compute_log_new_table_rates(hyperparameters, log_v)[:, None]), sigma
    )
    return jax.nn.log_softmax(jnp.logaddexp(log_occupied, log_unoccupied))


class NGGLayer(Measure):
    """A measure with one row of weights per group, each an NGG over its time's row of `base_measure`.

    The assignment sampler treats each group as a separate time.
    """

    base_measure: Measure
    time_index: Any  # [G]
    num_items: int = static_field()
    max_group_size: int = static_field()

    def init_weights(self) -> Weights:
        base_weights = self.base_measure.init_weights()
        return self._build_weights(
            base_weights, base_weights.log_weights[self.time_index], jnp.zeros(len(self.time_index))
        )

    def _build_weights(self, base_weights: Weights, log_weights: Array, log_v: Array) -> Weights:
        return Weights(
            log_weights,
            jnp.full_like(log_v, LOG_ZERO),
            (base_weights, log_v),
            is_active=base_weights.is_active,
        )

    def get_shared_weights(self, weights: Weights) -> Weights:
        return weights.aux_state[0]

    def estimate_scratch_bytes(self) -> int:
        # Matrices of Stirling numbers at two values of sigma, and on a GPU the factors that build them.
        num_matrices = 6 if is_tuned_for_gpu() else 2
        return self.base_measure.estimate_scratch_bytes() + 4 * num_matrices * (self.max_group_size + 1) ** 2

    def compute_trace(self, weights: Weights) -> dict[str, Array]:
        return self.base_measure.compute_trace(self.get_shared_weights(weights))

    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        keys, (base_weights, log_v) = draws.split_key(key, 3), weights.aux_state
        log_base = base_weights.log_weights[self.time_index]
        table_counts, log_v, hypers = sample_group_tables(
            keys[0], hypers, log_v, log_base, counts, self.num_items, self.max_group_size
        )
        base_weights, hypers = self.base_measure.update_weights(
            keys[1],
            base_weights,
            hypers,
            jax.ops.segment_sum(table_counts, self.time_index, len(base_weights.log_weights)),
        )
        log_weights = sample_group_log_weights(
            keys[2], hypers.values, log_v, base_weights.log_weights[self.time_index], counts, table_counts
        )
        return self._build_weights(base_weights, log_weights, log_v), hypers
