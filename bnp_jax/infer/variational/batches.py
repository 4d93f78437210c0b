"""The local step: the data as P minibatches of one shape, and the posterior of a batch's labels.

Every item is unmasked in exactly one batch, so P times a random batch's sum is unbiased for the full sum.
Shapes: n items in a batch, K slots, T times.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.assignments.base import round_up_to_power_of_two
from bnp_jax.core import draws
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.data import Data
from bnp_jax.families.rows import take_rows
from bnp_jax.infer.variational.counts import (
    compute_dirichlet_surrogate,
    compute_expected_tables,
    compute_odds,
)

_NUM_ITERATIONS, _MAX_TILE_WIDTH = 8, 32


class LocalPosterior(NamedTuple):
    """The posterior of a batch's labels."""

    sample_labels: Callable[[Array], Array]  # maps a key to labels [n]
    # Maps labels [n] to the unnormalised distribution [n, K] that each was sampled from.
    compute_joint: Callable[[Array], Array]
    evidence: Array  # [n], each item's predictive likelihood


class Batches(Record, ABC):
    """Minibatches on a leading axis, which `get_batch` removes. The other methods apply to one batch."""

    index: Any  # [P, n], item indices
    mask: Any  # [P, n], false for padding and margins
    time: Any  # [P, n], row indices into the shared weights
    num_batches: int = static_field()  # P

    @property
    def num_units(self) -> int:
        """The number of independently selected units in a batch: items, groups or windows."""
        return self.index.shape[-1]

    def get_batch(self, batch_index: Array) -> "Batches":
        return jax.tree.map(lambda leaf: take_rows(leaf, batch_index), self)

    @abstractmethod
    def compute_local_posterior(
        self, likelihood: Array, weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> LocalPosterior:
        """Return the posterior of the labels, given `likelihood` [n, K] and the shared `weights` [T, K]."""

    @abstractmethod
    def compute_surrogate(
        self, labels: Array, log_weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> Array:
        """Return a scalar whose gradient, averaged over batches, is that of all labels' log probability."""

    def compute_prior_odds(
        self, labels: Array, weights: Array, hyperparameters: dict[str, Array]
    ) -> Array | float:
        """Return the odds [n, K] that determine the effect of a merge on the labels' log probability.

        Merging slots k and l adds log(1 + odds[i, l]) for each item i of k, and likewise for the items of l.
        """
        return 0.0

    def compute_merge_gain(
        self,
        key: Array,
        weights: Array,
        hyperparameters: dict[str, Array],
        transition_counts: Any,
        pair: Array,
    ) -> Array | float:
        """Return what merging `pair` adds to the labels' log probability, beyond `compute_prior_odds`."""
        return 0.0

    def init_transition_counts(self, max_components: int) -> Any:
        """Return zero running transition counts [K + 1, K], or None if the model is not Markov."""
        return None

    def update_transition_counts(self, transition_counts: Any, labels: Array, rate: Array) -> Any:
        """Move `transition_counts` by `rate` towards the scaled counts of the batch's `labels`."""
        return None

    def sample_transitions(
        self, key: Array, weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> Array | None:
        """Sample transition probabilities [K + 1, K] from the guide, if the model is Markov."""
        return None


def _build_independent_posterior(likelihood: Array, prior: Array) -> LocalPosterior:
    joint = likelihood * prior
    evidence = joint.sum(1) / prior.sum(1)
    return LocalPosterior(lambda key: draws.sample_categorical(key, joint.T), lambda _: joint, evidence)


def _pad_rows(values: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `values` into zero-padded rows of `lengths`. Return them and a mask that is false for padding."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    rows = np.zeros(mask.shape, np.int32)
    rows[mask] = values
    return rows, mask


def partition_indices(
    rng: np.random.Generator, num_indices: int, max_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffle `range(num_indices)` into balanced rows of at most `max_length`, returned as by `_pad_rows`."""
    num_rows = -(-num_indices // max(max_length, 1))
    return _pad_rows(
        rng.permutation(num_indices), num_indices // num_rows + (np.arange(num_rows) < num_indices % num_rows)
    )


class ItemBatches(Batches):
    """Batches of items in any order, whose labels are drawn directly from their time's weights."""

    @classmethod
    def from_data(
        cls, rng: np.random.Generator, data: Data, time: np.ndarray, batch_size: int
    ) -> "ItemBatches":
        index, mask = partition_indices(rng, data.num_items, batch_size)
        return cls(index, mask, time[data.group_index[index]], len(index))

    def compute_local_posterior(
        self, likelihood: Array, weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> LocalPosterior:
        return _build_independent_posterior(
            likelihood, take_rows(jnp.maximum(weights, MIN_CONCENTRATION), self.time)
        )

    def compute_surrogate(
        self, labels: Array, log_weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> Array:
        return self.num_batches * jnp.where(self.mask, log_weights[self.time, labels], 0).sum()

    def compute_prior_odds(self, labels: Array, weights: Array, hyperparameters: dict[str, Array]) -> Array:
        return compute_odds(take_rows(weights, self.time), labels)


class GroupBatches(Batches):
    """Batches of complete groups, whose group weights are marginalised.

    Groups are split into tiles of equal width, so that most of a sum over a group needs no scatter.
    """

    tile_group: Any  # [P, tiles], each tile's group index within the batch
    group_time: Any  # [P, groups]

    @property
    def num_units(self) -> int:
        return self.group_time.shape[-1]

    @classmethod
    def from_data(
        cls, rng: np.random.Generator, data: Data, time: np.ndarray, batch_size: int
    ) -> "GroupBatches":
        groups = rng.permutation(np.flatnonzero(data.lengths))
        lengths = data.lengths[groups]
        width = min(round_up_to_power_of_two(lengths.mean() / 8), _MAX_TILE_WIDTH)
        num_tiles, num_batches = -(-lengths // width), -(-data.num_items // max(batch_size, lengths.max()))
        ends = num_tiles.cumsum()
        # A group is assigned to the batch that contains its midpoint.
        midpoints = (ends - num_tiles / 2) * num_batches // ends[-1]
        _, first_groups, batch_index, group_counts = np.unique(midpoints, True, True, True)
        tile_group, tile_mask = _pad_rows(
            np.arange(len(groups)).repeat(num_tiles), np.add.reduceat(num_tiles, first_groups)
        )
        tile_rank = _pad_rows(np.arange(ends[-1]) - (ends - num_tiles).repeat(num_tiles), tile_mask.sum(1))[0]
        offset = tile_rank[..., None] * width + np.arange(width)
        mask = (tile_mask[..., None] & (offset < lengths[tile_group, None])).reshape(len(first_groups), -1)
        index = (mask * (data.offsets[groups[tile_group], None] + offset).reshape(mask.shape)).astype(
            np.int32
        )
        local_group = (tile_mask * (tile_group - first_groups[batch_index[tile_group]])).astype(np.int32)
        group_time = _pad_rows(time[groups], group_counts)[0]
        return cls(index, mask, time[data.group_index[index]], len(first_groups), local_group, group_time)

    def compute_local_posterior(
        self, likelihood: Array, weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> LocalPosterior:
        """Iterate on each group's expected counts, then subtract each item's own contribution from them.

        The subtraction is zero-order collapsed variational Bayes (Asuncion et al. 2009). Doing it in every
        iteration would write an [n, K] array each time, at ten times the cost.
        """
        tiled = likelihood.reshape(len(self.tile_group), -1, likelihood.shape[1])
        mask = self.mask.reshape(*tiled.shape[:2])
        prior = take_rows(
            jnp.maximum(hyperparameters["alpha"] * weights, MIN_CONCENTRATION),
            self.group_time[self.tile_group],
        )

        def update_counts(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            weights = prior + carry[0]
            inverse_sum = mask / (tiled * weights[:, None]).sum(2)
            tile_counts = weights * (tiled * inverse_sum[..., None]).sum(1)
            counts = jax.ops.segment_sum(tile_counts, self.tile_group, len(self.group_time))
            return take_rows(counts, self.tile_group), weights, inverse_sum

        initial = jnp.zeros_like(prior), prior, jnp.zeros(mask.shape)
        counts, weights, inverse_sum = lax.fori_loop(0, _NUM_ITERATIONS, update_counts, initial)
        other_counts = jnp.maximum(counts[:, None] - tiled * weights[:, None] * inverse_sum[..., None], 0)
        return _build_independent_posterior(
            likelihood, (prior[:, None] + other_counts).reshape(likelihood.shape)
        )

    def compute_surrogate(
        self, labels: Array, log_weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> Array:
        prior = hyperparameters["alpha"] * jnp.exp(log_weights)[self.group_time]
        counts = self._count_labels(labels, prior.shape[1])
        table_counts = compute_expected_tables(lax.stop_gradient(prior), counts)
        # In log space, so that a weight that underflows still receives the gradient from its items.
        weights_term = (table_counts * log_weights[self.group_time]).sum()
        alpha_term = compute_dirichlet_surrogate(
            hyperparameters["alpha"], table_counts.sum(), hyperparameters["alpha"], counts.sum(1)
        )
        return self.num_batches * (weights_term + alpha_term)

    def compute_prior_odds(self, labels: Array, weights: Array, hyperparameters: dict[str, Array]) -> Array:
        # The group's sequential predictive weights, with its items sorted by label.
        max_components, group = weights.shape[1], self._item_groups
        counts, slots = self._count_labels(labels, max_components), jnp.arange(max_components)
        cells = jnp.where(self.mask, group * max_components + labels, counts.size)
        position = jnp.zeros_like(cells).at[jnp.argsort(cells)].set(jnp.arange(len(cells), dtype=cells.dtype))
        rank = position - jnp.full(counts.size + 1, len(cells), cells.dtype).at[cells].min(position)[cells]
        item_labels = labels[:, None]
        previous_counts = jnp.where(
            slots == item_labels, rank[:, None], (slots < item_labels) * take_rows(counts, group)
        )
        return compute_odds(
            hyperparameters["alpha"] * take_rows(weights, self.time) + previous_counts, labels
        )

    @property
    def _item_groups(self) -> Array:
        return self.tile_group.repeat(len(self.index) // len(self.tile_group))

    def _count_labels(self, labels: Array, max_components: int) -> Array:
        return jnp.zeros((len(self.group_time), max_components)).at[self._item_groups, labels].add(self.mask)
