"""Table counts of the Chinese restaurant process, which make Dirichlet concentrations conjugate."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core.backend import count_pairs
from bnp_jax.core.draws import sample_uniform
from bnp_jax.core.special import MIN_CONCENTRATION


def is_new_table(uniforms: Array, rank: Array, weight: Array) -> Array:
    """Return whether a customer with `rank` predecessors starts a new table. Always true at rank 0."""
    return uniforms * (weight + rank) <= weight


def enumerate_customers(counts: Array, capacity: int, offset: Array | int = 0) -> tuple[Array, Array]:
    """Return the flat cell index and the rank within it, each [capacity], of the customers from `offset` on.

    Padding entries get the cell index `counts.size`.
    """
    sizes, indices = counts.ravel(), jnp.arange(capacity, dtype=jnp.int32)
    ends = jnp.cumsum(sizes, dtype=jnp.int32) - offset
    # Empty cells write nothing: on a GPU, their writes to one address would be serialised.
    starts = jnp.where((sizes > 0) & (ends > 0), jnp.maximum(ends - sizes, 0), capacity)
    cell_at_start = (
        jnp.zeros(capacity, jnp.int32).at[starts].max(jnp.arange(sizes.size, dtype=jnp.int32), mode="drop")
    )
    cell = jnp.where(indices < ends[-1], lax.cummax(cell_at_start), sizes.size)
    return cell, indices - (ends - sizes).at[cell].get(mode="clip", wrap_negative_indices=False)


def sample_crp_table_counts(
    key: Array, counts: Array, weight: Array, capacity: int, extra_weight: Array | float = 0.0
) -> Array:
    """Sample the number of tables attributed to `weight` in each cell, given its customer `counts` [R, C].

    A cell's concentration is `weight + extra_weight`. Both broadcast against `counts`, and `capacity` is a
    static upper bound on `counts.sum()`.
    """

    def get_concentration(rows: Array, columns: Array) -> tuple[Array, Array]:
        cell_weight, cell_extra_weight = (
            jnp.atleast_2d(x).at[rows, columns].get(mode="clip") for x in (weight, extra_weight)
        )
        return cell_weight, cell_extra_weight

    rows, columns = sample_table_cells(key, counts, get_concentration, capacity)
    return count_pairs(rows, columns, *counts.shape)


def sample_table_cells(
    key: Array,
    counts: Array,
    get_concentration: Callable[[Array, Array], tuple[Array, Array | float]],
    capacity: int,
    offset: Array | int = 0,
) -> tuple[Array, Array]:
    """Sample the row and column [capacity] of the new table of each customer; column C if there is none.

    Customers are ordered as in `enumerate_customers`. `get_concentration(rows, columns)` returns the `weight`
    and `extra_weight` of `sample_crp_table_counts` for those cells.
    """
    cell, rank = enumerate_customers(counts, capacity, offset)
    num_columns, clipped = jnp.int32(counts.shape[1]), jnp.minimum(cell, counts.size - 1)
    rows, columns = lax.div(clipped, num_columns), lax.rem(clipped, num_columns)
    weight, extra_weight = get_concentration(rows, columns)
    is_new = is_new_table(
        sample_uniform(key, (capacity,)), rank + extra_weight, jnp.maximum(weight, MIN_CONCENTRATION)
    )
    return rows, jnp.where(is_new & (cell < counts.size), columns, num_columns)
