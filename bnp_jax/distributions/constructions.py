"""The classical constructions of the Dirichlet process and the HDP (Teh et al. 2006).

Shapes: N customers, G groups, K slots. Each function takes a key and makes one draw; vmap it for many.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import validate_hyperparameter
from bnp_jax.core.validation import validate_count
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.tables import is_new_table
from bnp_jax.distributions.weights import compute_log_stick_weights


def _validate_arguments(counts: dict[str, int], **concentrations: float) -> None:
    for name, count in counts.items():
        validate_count(name, count, 1, 2**31 - 1)
    for name, value in concentrations.items():
        validate_hyperparameter(name, value)


def restaurant(key: Array, alpha: float, num_customers: int) -> Array:
    """Sample each customer's table [N] in a Chinese restaurant process, numbered in order of creation."""
    _validate_arguments({"num_customers": num_customers}, alpha=alpha)
    keys, rank = jax.random.split(key), jnp.arange(num_customers)
    is_new = is_new_table(draws.sample_uniform(keys[0], rank.shape), rank, jnp.asarray(alpha, float))
    # Joining a table in proportion to its size equals copying the table of a random earlier customer.
    parent = jnp.where(is_new, rank, jax.random.randint(keys[1], rank.shape, 0, rank))
    root = lax.fori_loop(0, int(num_customers).bit_length(), lambda _, ancestor: ancestor[ancestor], parent)
    return (jnp.cumsum(is_new) - 1)[root]


def franchise(
    key: Array, alpha: float, gamma: float, num_groups: int, num_customers: int
) -> tuple[Array, Array]:
    """Sample each customer's table (per group) and dish, both [G, N], in a Chinese restaurant franchise."""
    _validate_arguments({"num_groups": num_groups}, gamma=gamma)
    keys = jax.random.split(key, num_groups + 1)
    tables = jax.vmap(lambda key: restaurant(key, alpha, num_customers))(keys[1:])
    table_counts = tables.max(1) + 1
    # The tables are the customers of one more restaurant.
    dishes = restaurant(keys[0], gamma, num_groups * num_customers)
    return tables, dishes[(jnp.cumsum(table_counts) - table_counts)[:, None] + tables]


def _sample_stick_weights(key: Array, alpha: Array, beta: Array) -> Array:
    """Sample log weights [..., K] from v ~ Beta(alpha, beta), whose parameters broadcast to [..., K - 1]."""
    log_fractions = draws.sample_log_dirichlet(key, jnp.stack(jnp.broadcast_arrays(alpha, beta), -1))
    return compute_log_stick_weights(log_fractions[..., 0], log_fractions[..., 1])


def sticks(key: Array, gamma: float, size: int) -> Array:
    """Sample shared log weights [K] from v ~ Beta(1, gamma). The last slot has the remaining weight."""
    _validate_arguments({"size": size}, gamma=gamma)
    return _sample_stick_weights(key, jnp.ones(size - 1), jnp.asarray(gamma, float))


def dish_sticks(key: Array, alpha: float, log_weights: Array, num_groups: int) -> Array:
    """Sample group log weights [G, K] from v[k] ~ Beta(alpha * weights[k], alpha * sum(weights[k + 1:]))."""
    _validate_arguments({"num_groups": num_groups}, alpha=alpha)
    masses = alpha * jnp.exp(log_weights)
    return _sample_stick_weights(
        key, jnp.tile(masses[:-1], (num_groups, 1)), lax.cumsum(masses, reverse=True)[1:]
    )


def table_sticks(
    key: Array, alpha: float, log_weights: Array, num_groups: int, num_tables: int = 1000
) -> Array:
    """Sample as in `dish_sticks`, by stick-breaking with concentration `alpha` over tables that draw dishes.

    The last of the `num_tables` has the remaining weight. A dish that no table drew has log weight -1e30.
    """
    _validate_arguments({"num_groups": num_groups, "num_tables": num_tables}, alpha=alpha)
    keys = jax.random.split(key)
    log_table_weights = _sample_stick_weights(
        keys[0], jnp.ones((num_groups, num_tables - 1)), jnp.asarray(alpha, float)
    )
    dishes = jax.random.categorical(keys[1], log_weights, shape=log_table_weights.shape)
    has_dish = dishes[..., None] == jnp.arange(len(log_weights))
    return jax.nn.logsumexp(jnp.where(has_dish, log_table_weights[..., None], LOG_ZERO), 1)
