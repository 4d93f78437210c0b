"""Initial labels. Chains start with many components, because removing one is easier than creating one."""

import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core import draws
from bnp_jax.families.rows import Rows, map_items, take_rows

_MAX_SUBSAMPLE_SIZE, _NUM_SEED_CANDIDATES = 4096, 4


def sample_uniform_labels(key: Array, shape: tuple[int, ...], num_components: Array) -> Array:
    """Sample labels uniformly from the first `num_components` slots."""
    return jnp.minimum(draws.sample_uniform(key, shape) * num_components, num_components - 1).astype(
        jnp.int32
    )


def move_to_allowed_slots(labels: Array, times: Array, is_allowed: Array | None) -> Array:
    """Advance each label, cyclically, until `is_allowed` [T, K] is true for its time and slot."""
    if is_allowed is None:
        return labels
    max_components = is_allowed.shape[1]
    next_allowed = lax.cummin(
        jnp.where(is_allowed, jnp.arange(max_components), max_components), axis=1, reverse=True
    )
    return jnp.where(next_allowed < max_components, next_allowed, next_allowed[:, :1])[times, labels].astype(
        jnp.int32
    )


def sample_initial_labels(
    key: Array, points: Array | None, rows: Rows, num_components: Array, max_components: int
) -> Array:
    """Label each of `points` [N, C] by its nearest greedy k-means++ seed; uniformly if `points` is None."""
    num_items = len(rows.position)
    if points is None:
        return sample_uniform_labels(key, (num_items,), num_components)
    keys = draws.split_key(key)
    subsample = (
        sample_uniform_labels(keys[0], (_MAX_SUBSAMPLE_SIZE,), jnp.asarray(num_items))
        if num_items > _MAX_SUBSAMPLE_SIZE
        else jnp.arange(num_items)
    )

    def compute_squared_distances(seeds: Array, index: Array) -> Array:
        return (
            jnp.tile(rows.observed(index), points.shape[1] // rows.values.shape[1])
            * (take_rows(points, index) - take_rows(points, seeds)[:, None]) ** 2
        ).sum(-1)

    def add_seed(min_distances: Array, uniforms: Array) -> tuple[Array, Array]:
        cumulative = jnp.cumsum(min_distances)
        candidates = subsample[(cumulative < uniforms[:, None] * cumulative[-1]).sum(1)]
        new_distances = jnp.minimum(min_distances, compute_squared_distances(candidates, subsample))
        best = new_distances.sum(1).argmin()
        return new_distances[best], candidates[best]

    def find_nearest_seed(index: Array) -> Array:
        is_used = jnp.arange(max_components)[:, None] < num_components
        return (
            jnp.where(is_used, compute_squared_distances(seeds, index), jnp.inf).argmin(0).astype(jnp.int32)
        )

    _, seeds = lax.scan(
        add_seed,
        jnp.full(len(subsample), 1e30, float),
        draws.sample_uniform(keys[1], (max_components, _NUM_SEED_CANDIDATES)),
    )
    return map_items(find_nearest_seed, num_items, max_components * points.shape[1])
