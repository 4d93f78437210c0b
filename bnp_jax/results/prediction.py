"""The weights and held-out likelihood of new groups of exchangeable items."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax

from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.core.targets import is_tuned_for_gpu, jit_repeatable
from bnp_jax.data import Data
from bnp_jax.families.base import Components, Emission
from bnp_jax.families.padding import compute_padded_size, pad_array
from bnp_jax.families.rows import Rows, map_items
from bnp_jax.infer.running.draw_storage import Parameters

_NUM_ITERATIONS, _CPU_BATCH_CELLS, _GPU_BATCH_CELLS = 20, 1 << 23, 1 << 25
_MIN_PADDED_GROUPS = 64


@jit_repeatable
def compute_log_likelihoods(emission: Emission, components: Components, rows: Rows, items: Array) -> Array:
    """Return the log likelihood [n, K] of `items` [n] under every component."""
    evaluate_items = emission.log_likelihood(components, rows)
    return map_items(
        lambda index: evaluate_items(items[index]).T, len(items), len(jax.tree.leaves(components)[0])
    )


@jit_repeatable
def _compute_dirichlet_mean(log_likelihood: Array, groups: Array, prior: Array) -> Array:
    """Return mean weights under a Dirichlet `prior` [G, K], by collapsed variational Bayes.

    The method is from Asuncion et al. (2009).
    """
    likelihood = jax.nn.softmax(log_likelihood)

    def compute_responsibilities(counts: Array) -> Array:
        responsibilities = likelihood * (prior[groups] + counts)
        return responsibilities / responsibilities.sum(1, keepdims=True)

    def run_iteration(_: Array, responsibilities: Array) -> Array:
        other_counts = jax.ops.segment_sum(responsibilities, groups, len(prior))[groups] - responsibilities
        return (responsibilities + compute_responsibilities(jnp.maximum(other_counts, 0))) / 2

    responsibilities = lax.fori_loop(
        0, _NUM_ITERATIONS, run_iteration, compute_responsibilities(jnp.zeros(()))
    )
    counts = prior + jax.ops.segment_sum(responsibilities, groups, len(prior))
    return counts / counts.sum(1, keepdims=True)


@jit_repeatable
def _compute_mean_responsibilities(log_likelihood: Array, groups: Array, weights: Array) -> Array:
    """Return the expected share [G, K] of each group's items in each component, under fixed `weights`."""
    responsibilities = jax.nn.softmax(
        log_likelihood + jnp.log(jnp.maximum(weights, MIN_CONCENTRATION))[groups]
    )
    counts = jax.ops.segment_sum(responsibilities, groups, len(weights))
    return counts / jnp.maximum(counts.sum(1, keepdims=True), MIN_CONCENTRATION)


def infer_weights_in_batches(
    infer_batch: Callable[..., Array],
    emission: Emission,
    components: Components,
    data: Data,
    rows: Rows,
    conditioning_items: np.ndarray,
    base_weights: np.ndarray,
) -> np.ndarray:
    """Return each group's weights [G, K], given its items in the sorted `conditioning_items` [n].

    A group with no such items gets its `base_weights` [G, K].
    `infer_batch(log_likelihood [n, K], groups [n], base_weights [g, K])` processes one batch, whose padding
    is in group g.
    """
    weights, groups = np.array(base_weights, float), data.group_index[conditioning_items]
    if not len(conditioning_items):
        return weights
    # Batches contain whole groups, and are padded to one of a few shapes to reuse compiled programs.
    max_items = (_GPU_BATCH_CELLS if is_tuned_for_gpu() else _CPU_BATCH_CELLS) // base_weights.shape[1]
    batch_size = compute_padded_size(
        max(min(len(conditioning_items), max_items), int(np.bincount(groups).max()))
    )
    edges = [0]
    while (stop := edges[-1] + batch_size) < len(conditioning_items):
        edges.append(int(np.searchsorted(groups, groups[stop])))
    slices = [slice(*bounds) for bounds in pairwise([*edges, len(conditioning_items)])]
    batches = [np.unique(groups[batch_slice], return_inverse=True) for batch_slice in slices]
    num_groups = compute_padded_size(
        max(len(batch_groups) for batch_groups, _ in batches), _MIN_PADDED_GROUPS
    )
    components, rows = jax.device_put((components, rows))
    results = [
        infer_batch(
            compute_log_likelihoods(
                emission, components, rows, pad_array(conditioning_items[batch_slice], batch_size)
            ),
            pad_array(local_groups, batch_size, num_groups),
            base_weights[pad_array(batch_groups, num_groups)],
        )
        for batch_slice, (batch_groups, local_groups) in zip(slices, batches, strict=True)
    ]
    for (batch_groups, _), batch_weights in zip(batches, jax.device_get(results), strict=True):
        weights[batch_groups] = batch_weights[: len(batch_groups)]
    return weights


def compute_item_shares(
    emission: Emission,
    components: Components,
    data: Data,
    rows: Rows,
    conditioning_items: np.ndarray,
    base_weights: np.ndarray,
) -> np.ndarray:
    """Return the expected item shares [G, K] of groups that draw from `base_weights` [G, K] directly."""
    return infer_weights_in_batches(
        _compute_mean_responsibilities, emission, components, data, rows, conditioning_items, base_weights
    )


def infer_dirichlet_weights(
    emission: Emission,
    parameters: Parameters,
    data: Data,
    rows: Rows,
    conditioning_items: np.ndarray,
    base_weights: np.ndarray,
) -> np.ndarray:
    """Return the weights [G, K] of groups that are Dirichlet processes over `base_weights` [G, K]."""

    def infer_batch(log_likelihood: Array, groups: np.ndarray, base_weights: np.ndarray) -> Array:
        return _compute_dirichlet_mean(
            log_likelihood,
            groups,
            np.maximum(parameters.hyperparameters["alpha"] * base_weights, MIN_CONCENTRATION),
        )

    return infer_weights_in_batches(
        infer_batch, emission, parameters.components, data, rows, conditioning_items, base_weights
    )


@jit_repeatable
def _compute_log_predictive(
    emission: Emission, components: Components, rows: Rows, log_weights: Array, groups: Array, items: Array
) -> Array:
    evaluate_items = emission.log_likelihood(components, rows)

    def evaluate_chunk(index: Array) -> Array:
        return jax.nn.logsumexp(evaluate_items(items[index]) + log_weights[groups[index]].T, 0)

    return map_items(evaluate_chunk, len(items), log_weights.shape[1])


def split_heldout_items(data: Data, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Split each group's observed items in half at random. The second half gets any extra item."""
    items = find_observed_items(data)
    groups = data.group_index[items]
    items = items[np.lexsort((np.random.default_rng(seed).random(len(items)), groups))]
    rank = np.arange(len(items)) - np.searchsorted(groups, groups)
    return items[rank % 2 == 1], items[rank % 2 == 0]


def compute_mixture_score(
    emission: Emission,
    mixtures: Iterable[tuple[Components, np.ndarray]],
    data: Data,
    rows: Rows,
    scored_items: np.ndarray,
) -> float:
    """Return the mean log probability of `scored_items` under the average of (components, weights [G, K])."""
    total, num_mixtures = np.full(len(scored_items), -np.inf), 0
    items = pad_array(scored_items, compute_padded_size(len(scored_items)))
    num_groups = compute_padded_size(data.num_groups, _MIN_PADDED_GROUPS)
    rows, groups, items = jax.device_put((rows, data.group_index[items], items))
    for components, weights in mixtures:
        log_weights = pad_array(np.log(np.maximum(weights, MIN_CONCENTRATION)), num_groups)
        log_predictive = _compute_log_predictive(emission, components, rows, log_weights, groups, items)
        total = np.logaddexp(total, np.asarray(log_predictive)[: len(scored_items)])
        num_mixtures = num_mixtures + 1
    return float(total.mean() - np.log(num_mixtures))


def assign_item_counts(weights: xr.DataArray, data: Data) -> xr.DataArray:
    """Return `weights` (group, ...) with the coordinate `num_known`, each group's observed item count."""
    num_known = np.bincount(data.group_index[find_observed_items(data)], minlength=data.num_groups)
    return weights.assign_coords(num_known=("group", num_known)).assign_attrs(num_unknown=data.num_unknown)


def find_observed_items(data: Data) -> np.ndarray:
    """Return the indices of the items that have at least one observed value."""
    return np.flatnonzero(~np.isnan(data.values).all(tuple(range(1, data.values.ndim))))
