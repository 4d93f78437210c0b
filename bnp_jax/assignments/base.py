"""Base classes of the assignment samplers, which update the items' labels and the components."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from bnp_jax.assignments.initial_labels import sample_initial_labels
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import HyperparameterState, build_crp_log_ratio
from bnp_jax.core.record import Record, static_field
from bnp_jax.data import Data
from bnp_jax.distributions.tables import sample_table_cells
from bnp_jax.families.base import Components, Emission
from bnp_jax.families.rows import Rows, compute_chunk_size, take_rows
from bnp_jax.layers.label_prior import LabelPrior
from bnp_jax.measures.base import Weights

NUM_NEIGHBOURS, _MAX_CANDIDATES = 16, 241
_CHUNK_BYTES_PER_CELL = 12


class AssignmentState(NamedTuple):
    """A chain's labels and the auxiliary state of its `AssignmentSampler`."""

    labels: Array  # in the sampler's layout
    mean_log_likelihood: Array
    components: Components = None  # None when they are integrated out
    counts: Any = None
    imputed_values: Array | None = None  # `Rows.values` with the missing ones imputed
    log_transitions: Array | None = None


class LabelledItems(NamedTuple):
    """All M items, in a format common to all assignment samplers."""

    rows: Rows
    labels: Array  # [M], K for any padding
    sources: Array  # [M], the row of the `LabelPrior` that each label is drawn from


class Partition(NamedTuple):
    """The state that a split-merge move updates."""

    labels: Array  # [M], K for padding
    weights: Weights
    components: Components


class AssignmentSampler(Record, ABC):
    """A sampler of the labels of one data set, with K = `max_components` slots."""

    emission: Emission
    max_components: int = static_field()
    # The `max_rate` and `max_search_rate` of split-merge on a GPU, which keep a sweep in its launch budget.
    max_parallel_move_rates: ClassVar[tuple[float, float]] = (1 / 4, 1 / 4)
    default_num_warmup: ClassVar[int] = 500

    @abstractmethod
    def init_labels(self, key: Array, num_components: Array) -> Array:
        """Sample initial labels in the first `num_components` slots."""

    @abstractmethod
    def init_state(self, labels: Array) -> AssignmentState:
        """Return an initial state with `labels`."""

    @abstractmethod
    def sample_table_counts(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[Array, AssignmentState, HyperparameterState]:
        """Return the table counts [T, K] given `assignments`, and update the hyperparameters they inform.

        A table count is the number of draws of a slot from the top-level measure at one time.
        """

    @abstractmethod
    def update_assignments(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[AssignmentState, HyperparameterState]:
        """Update the components and then the labels."""

    def update_assignments_approximately(
        self,
        key: Array,
        assignments: AssignmentState,
        weights: Weights,
        hypers: HyperparameterState,
        is_allowed: Array,
    ) -> tuple[AssignmentState, HyperparameterState]:
        """Run `update_assignments` or, if `is_allowed`, a faster-converging move valid only in warm-up."""
        return self.update_assignments(key, assignments, weights, hypers)

    @property
    def is_collapsed(self) -> bool:
        """Whether the topics are integrated out of the state and of the stored draws."""
        return False

    def get_item_times(self) -> Array:
        """Return each item's row index in the weights, in the layout of the labels."""
        return jnp.zeros((), jnp.int32)

    @abstractmethod
    def get_items(self, assignments: AssignmentState) -> LabelledItems:
        """Return the items in the format of the split-merge moves."""

    def replace_labels(self, assignments: AssignmentState, labels: Array) -> AssignmentState:
        """Return `assignments` with new `labels` [M], valid as input to `update_assignments`."""
        return assignments._replace(labels=labels)

    @property
    @abstractmethod
    def num_sources(self) -> int:
        """The number of weight vectors that labels are drawn from."""

    @abstractmethod
    def estimate_memory_bytes(self, num_shards: int) -> tuple[int, int]:
        """Estimate the bytes per shard of an `AssignmentState`, and of a sweep's scratch memory."""

    def get_partition_spec(self) -> Any:
        """Return the `PartitionSpec`s of this sampler's arrays. By default, every array is replicated."""
        return P()

    def get_state_partition_spec(self) -> Any:
        """Return the `PartitionSpec`s of this sampler's `AssignmentState`."""
        return P()

    def build_label_prior(self, weights: Weights, hyperparameters: dict[str, Array]) -> LabelPrior:
        """Return the prior on the labels given the shared `weights`."""
        raise NotImplementedError

    @abstractmethod
    def sample_anchor_candidates(self, key: Array, rows: Rows) -> tuple[Array, Array]:
        """Sample an anchor item, and candidates [n] with the likeliest to share its component first.

        The result is independent of the labels.
        """

    def count_slot_items(self, assignments: AssignmentState) -> Array:
        """Return the number of items [K] in each slot."""
        return backend.count_indices(assignments.labels, self.max_components)

    def propagate_labels(self, labels: Array) -> Array:
        """Return the labels [N] to report, given the chain's `labels` [N] in data order."""
        return labels

    def to_block_order(self, labels: Array) -> Array:
        """Convert `labels` [N] from data order to the sampler's layout."""
        return labels

    def export_state(self, assignments: AssignmentState) -> AssignmentState:
        """Return `assignments` in a device-independent form, with labels [N] in data order."""
        return assignments

    def restore_state(self, exported: AssignmentState) -> AssignmentState:
        """Invert `export_state`."""
        return exported


class UncollapsedSampler(AssignmentSampler):
    """A sampler with explicit component parameters, which therefore supports any family."""

    rows: Rows

    @abstractmethod
    def sample_labels(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> AssignmentState:
        """Sample new labels given the components."""

    def propagate_labels(self, labels: Array) -> Array:
        return self.rows.propagate_labels(jnp.asarray(labels))

    def count_slot_items(self, assignments: AssignmentState) -> Array:
        return backend.count_indices(self.propagate_labels(assignments.labels), self.max_components)

    def compute_mean_log_predictive(
        self, assignments: AssignmentState, weights: Weights, hyperparameters: dict[str, Array]
    ) -> Array:
        """Return a mean log density per item that is comparable between numbers of components."""
        return assignments.mean_log_likelihood

    def get_imputed_rows(self, assignments: AssignmentState) -> Rows:
        """Return `rows` with the chain's current imputed values."""
        return (
            self.rows
            if assignments.imputed_values is None
            else self.rows._replace(values=assignments.imputed_values)
        )

    def estimate_memory_bytes(self, num_shards: int) -> tuple[int, int]:
        shapes = jax.tree.leaves(
            jax.eval_shape(lambda emission: emission.blank(self.max_components), self.emission)
        )
        component_bytes, num_items = 4 * sum(leaf.size for leaf in shapes), len(self.rows.position)
        imputed_bytes = 0 if self.rows.incomplete_indices is None else 4 * self.rows.values.size
        scratch_bytes = 24 * num_items + 12 * component_bytes + 32 * self.num_sources * self.max_components
        # The chunk size depends on the larger of an item's statistics and its row of K slots.
        cells_per_item = self.max_components + component_bytes // self.max_components
        chunk_bytes = (
            _CHUNK_BYTES_PER_CELL
            * cells_per_item
            * compute_chunk_size(-(-num_items // num_shards), cells_per_item)
        )
        return 4 * num_items + imputed_bytes + component_bytes, scratch_bytes + max(
            chunk_bytes, self._estimate_label_scratch_bytes()
        )

    def _estimate_label_scratch_bytes(self) -> int:
        """Estimate the scratch bytes of `sample_labels`, where they can exceed those of one chunk."""
        return 0

    def get_sources(self, labels: Array) -> Array:
        """Return the index [N] of the weight vector that each item's label is drawn from."""
        raise NotImplementedError

    def get_items(self, assignments: AssignmentState) -> LabelledItems:
        return LabelledItems(
            self.get_imputed_rows(assignments), assignments.labels, self.get_sources(assignments.labels)
        )

    def sample_anchor_candidates(self, key: Array, rows: Rows) -> tuple[Array, Array]:
        anchor, candidates = sample_item_indices(key, len(rows.values))
        distances = (
            (take_rows(rows.values, candidates) - take_rows(rows.values, anchor)).astype(float) ** 2
        ).sum(1)
        return anchor, candidates[jnp.argsort(distances)]

    def init_labels(self, key: Array, num_components: Array) -> Array:
        points = self.emission.coordinates(self.rows)
        return self.propagate_labels(
            sample_initial_labels(key, points, self.rows, num_components, self.max_components)
        )

    def init_state(self, labels: Array) -> AssignmentState:
        imputed_values = None if self.rows.incomplete_indices is None else jnp.asarray(self.rows.values)
        return AssignmentState(
            labels, jnp.zeros(()), self.emission.blank(self.max_components), imputed_values=imputed_values
        )

    def update_assignments(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[AssignmentState, HyperparameterState]:
        keys, rows = draws.split_key(key, 3), self.get_imputed_rows(assignments)
        components, hypers = self.emission.update(
            keys[0], assignments.components, hypers, rows, assignments.labels
        )
        assignments = self.sample_labels(
            keys[1], assignments._replace(components=components), weights, hypers
        )
        if assignments.imputed_values is not None:
            assignments = assignments._replace(
                imputed_values=self.emission.impute(keys[2], components, rows, assignments.labels)
            )
        return assignments, hypers


class Grouping(Record):
    """The mapping from groups to the rows of the shared weights.

    Attributes:
        time_index: [G], each group's row of the weights, which have `num_times` rows.
        is_layered: whether a group samples its own weights given that row, or uses the row itself.
        unique_sizes, size_counts: the distinct group sizes, and the number of groups of each size.
    """

    time_index: Any
    num_times: int = static_field()
    is_layered: bool = static_field()
    unique_sizes: Any
    size_counts: Any

    @classmethod
    def from_data(cls, data: Data, time_index: np.ndarray, num_times: int, is_layered: bool) -> "Grouping":
        """Build the grouping, padding `unique_sizes` to a power of two so that similar data compiles once."""
        histogram = np.stack(np.unique(data.lengths, return_counts=True)).astype(float)
        padding = round_up_to_power_of_two(histogram.shape[1]) - histogram.shape[1]
        return cls(
            time_index.astype(np.int32), num_times, is_layered, *np.pad(histogram, ((0, 0), (0, padding)))
        )

    def sum_by_time(self, counts: Array) -> Array:
        """Return the sums [T, K] of `counts` [G, K] over the groups at each time."""
        return jax.ops.segment_sum(counts, self.time_index, self.num_times)

    def compute_concentrations(self, weights: Weights, hyperparameters: dict[str, Array]) -> Array:
        """Return the Dirichlet parameters [T, K] of a layered group at each time."""
        return hyperparameters["alpha"] * jnp.exp(weights.log_weights)

    def sample_table_counts(
        self, key: Array, counts: Array, weights: Weights, hyperparameters: dict[str, Array], num_items: int
    ) -> Array:
        """Sample the table counts [T, K] given the groups' `counts` [G, K] of at most `num_items` items."""
        if not self.is_layered:
            return self.sum_by_time(counts)
        concentrations = self.compute_concentrations(weights, hyperparameters).ravel()
        max_components = counts.shape[1]

        def get_concentration(groups: Array, slots: Array) -> tuple[Array, float]:
            return take_rows(concentrations, take_rows(self.time_index, groups) * max_components + slots), 0.0

        groups, slots = sample_table_cells(key, counts, get_concentration, num_items)
        return backend.count_pairs(take_rows(self.time_index, groups), slots, self.num_times, max_components)

    def sample_log_weights(
        self, key: Array, counts: Array, weights: Weights, hyperparameters: dict[str, Array]
    ) -> Array:
        """Sample each group's unnormalised log weights [G, K] given `counts` [G, K]."""
        if not self.is_layered:
            return take_rows(weights.log_weights, self.time_index)
        return draws.sample_log_gamma(
            key, counts + take_rows(self.compute_concentrations(weights, hyperparameters), self.time_index)
        )

    def build_label_prior(self, weights: Weights, hyperparameters: dict[str, Array]) -> LabelPrior:
        """Return the label prior, with one row per group if `is_layered` and otherwise one per time."""
        if not self.is_layered:
            return LabelPrior(weights.log_weights, 1.0, 0)
        log_prior = take_rows(jnp.log(hyperparameters["alpha"]) + weights.log_weights, self.time_index)
        return LabelPrior(log_prior, hyperparameters["alpha"], len(self.time_index))

    def update_alpha(
        self, key: Array, hypers: HyperparameterState, table_counts: Array
    ) -> HyperparameterState:
        """Update alpha given the `table_counts` of all groups."""
        return hypers.resample(
            key, "alpha", build_crp_log_ratio(table_counts.sum(), self.unique_sizes, self.size_counts)
        )


def sample_item_indices(key: Array, num_items: int) -> tuple[Array, Array]:
    """Sample an item index, and candidates: the next `NUM_NEIGHBOURS` indices, then a random sample."""
    # Two uniforms per index: one has too few bits to address every item of a large data set.
    uniforms = draws.sample_uniform(key, (2, min(_MAX_CANDIDATES, 2 * num_items + 1)))
    coarse, fine = (uniforms * np.array([[num_items], [num_items // 2**20 + 1]])).astype(jnp.int32)
    indices = coarse + fine - num_items * (coarse + fine >= num_items)
    return indices[0], jnp.append((indices[0] + 1 + jnp.arange(NUM_NEIGHBOURS)) % num_items, indices[1:])


def round_up_to_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << max(int(n) - 1, 0).bit_length()
