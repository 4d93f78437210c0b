"""The interface, schedule and sampling steps common to the sequential and parallel split-merge moves."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.assignments.base import AssignmentSampler, LabelledItems, Partition
from bnp_jax.core.hyperparameters import Hyperparameters
from bnp_jax.families.base import Components
from bnp_jax.families.conjugate import ConjugateEmission, Statistics
from bnp_jax.measures.base import Measure

# In this range of sweeps components have formed but their number has not converged, so the rate is higher.
_SEARCH_SWEEPS, _SEARCH_FACTOR = (40, 400), 8
_FULL_RATE_ITEMS = 25_000


class SplitMerge(NamedTuple):
    """A split-merge move and its rate, in attempts per sweep.

    Attributes:
        attempt_move: returns the partition after one attempt, and whether it changed.
        min_rate, max_rate: bounds on the rate, which is otherwise inversely proportional to the item count.
        max_search_rate: the upper bound on the increased rate during `_SEARCH_SWEEPS`.
    """

    attempt_move: Callable[
        [Array, Measure, AssignmentSampler, LabelledItems, Hyperparameters, Partition],
        tuple[Partition, Array],
    ]
    min_rate: float
    max_rate: float
    max_search_rate: float

    def compute_rate(self, num_items: int) -> np.float32:
        """Return the attempts per sweep for `num_items` items."""
        return np.float32(np.clip(_FULL_RATE_ITEMS / num_items, self.min_rate, self.max_rate))

    def compute_search_rate(self, rate: Array | float) -> Array:
        """Return the rate during `_SEARCH_SWEEPS`, which is the maximum in a run with base `rate`."""
        return jnp.maximum(rate, jnp.minimum(_SEARCH_FACTOR * rate, self.max_search_rate))

    def count_attempts(self, rate: Array, sweep_count: Array) -> Array:
        """Return the number of attempts in a sweep. It depends only on the arguments, so sweeps are exact."""
        is_searching = (_SEARCH_SWEEPS[0] <= sweep_count) & (sweep_count < _SEARCH_SWEEPS[1])
        rate, phase = jnp.where(is_searching, self.compute_search_rate(rate), rate), sweep_count % 1024
        return (jnp.floor(rate * (phase + 1)) - jnp.floor(rate * phase)).astype(jnp.int32)


def sample_pair_components(
    key: Array,
    emission: ConjugateEmission,
    hyperparameters: Hyperparameters,
    statistics: Statistics,
    reference: Components,
    is_split: Array,
) -> Components:
    """Sample two components given `statistics` [2, ...] if `is_split`, else given their sum and no items."""
    statistics = jax.tree.map(
        lambda x: jnp.where(is_split, x, jnp.stack([x[0] + x[1], 0 * x[0]])), statistics
    )
    return emission.sample_posterior(key, emission.compute_posterior(hyperparameters, statistics, reference))


def resolve_allocations(outcomes: Array, previous: Array) -> tuple[Array, Array]:
    """Return the binary allocation [n] of each item of a Markov chain, and that of its predecessor [n].

    Args:
        outcomes: [2, n], each item's allocation if its predecessor's is 0, and if it is 1. For independent
            items it is [1, n], and both results are its only row.
        previous: the allocation of the first item's predecessor.
    """
    if len(outcomes) == 1:
        return outcomes[0], outcomes[0]
    # An item with equal outcomes resets the chain. Any other copies or flips its predecessor's allocation.
    indices, is_reset = jnp.arange(outcomes.shape[1]), outcomes[0] == outcomes[1]
    num_flips = jnp.cumsum(outcomes[0], dtype=jnp.int32)
    last_reset = jax.lax.cummax(jnp.where(is_reset, indices, -1))
    is_second = (
        num_flips - jnp.where(last_reset < 0, previous, (num_flips - outcomes[0])[last_reset])
    ) % 2 == 1
    return is_second, jnp.append(previous, is_second[:-1])
