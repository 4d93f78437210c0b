"""Stored posterior draws: evenly spaced, and thinned during the run to bound their memory."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bnp_jax.core.subsampling import compute_subsample_indices
from bnp_jax.families.base import Components
from bnp_jax.infer.sampler import Sampler, Snapshot

# Storage limits per chain. Thinning halves the draws, so at least half of `_MIN_DRAWS` always remain.
_MAX_DRAWS, _MIN_DRAWS, _MAX_PARAMETER_BYTES, _MAX_LABELS = 128, 16, 1 << 27, 1 << 24
_SUBSAMPLE_SIZE = 1 << 15


class Parameters(NamedTuple):
    """The parameters needed to predict new data: one posterior draw, or a mean of draws."""

    components: Components  # None in a draw whose topics were integrated out
    weights: np.ndarray  # [T, K]
    hyperparameters: dict[str, Any]  # including the parameters that all components share
    transitions: np.ndarray | None = None  # [K + 1, K]; the last row is the initial distribution
    atoms: Any = None  # of a mixed or thinned measure; a mean has those of one draw

    @classmethod
    def from_snapshot(cls, sampler: Sampler, snapshot: Snapshot) -> "Parameters":
        """Return the parameters in one chain's `snapshot`, with weights and transitions on the log scale."""
        shared, assignments = sampler.measure.get_shared_weights(snapshot.weights), snapshot.assignments
        components = None if sampler.assignment_sampler.is_collapsed else assignments.components
        weights, transitions = shared.log_weights, assignments.log_transitions
        return cls(components, weights, snapshot.hyperparameters, transitions, shared.atoms)  # type: ignore[arg-type]

    def exponentiate_weights(self) -> "Parameters":
        """Return a copy with log-scale weights and transitions converted to normalised probabilities."""
        transitions = None if self.transitions is None else compute_probabilities(self.transitions)
        return self._replace(weights=compute_probabilities(self.weights), transitions=transitions)

    def permute_components(self, order: np.ndarray) -> "Parameters":
        """Return a copy in which component `order[k]` has index k."""
        transitions = None if self.transitions is None else self.transitions[np.append(order, -1)][:, order]
        components = jax.tree.map(lambda leaf: np.asarray(leaf)[order], self.components)
        atoms = None if self.atoms is None else self.atoms.permute_slots(order)
        return Parameters(components, self.weights[:, order], self.hyperparameters, transitions, atoms)

    @property
    def log_transitions(self) -> np.ndarray:
        assert self.transitions is not None
        return np.log(np.maximum(self.transitions, 1e-300))


class Draw(NamedTuple):
    """One stored draw, on the host. Labels have the narrowest unsigned dtype: widen before arithmetic."""

    trace_index: int
    parameters: Parameters
    sizes: np.ndarray  # [K], the item count of each slot
    labels: np.ndarray  # [N]; or, for most draws of large data, only `subsample_labels` of them

    @classmethod
    def from_labels(cls, trace_index: int, parameters: Parameters, labels: np.ndarray) -> "Draw":
        """Return a draw that stores all of `labels` [N]."""
        max_components = parameters.weights.shape[1]
        return cls(
            trace_index,
            parameters,
            np.bincount(labels, minlength=max_components),
            labels.astype(get_label_dtype(max_components)),
        )

    @property
    def has_all_labels(self) -> bool:
        return len(self.labels) == self.sizes.sum()

    def permute_components(self, order: np.ndarray) -> "Draw":
        """Return a copy in which component `order[k]` has index k."""
        labels = order.argsort().astype(self.labels.dtype).take(self.labels)
        return Draw(self.trace_index, self.parameters.permute_components(order), self.sizes[order], labels)


class Thinning(NamedTuple):
    """Which draws to store: every `stride`-th from draw 0, with all labels at every `label_stride`-th.

    Strides are powers of two, so the stored draws do not depend on where a run was stopped and resumed.
    """

    stride: int
    label_stride: int

    @classmethod
    def from_progress(cls, example: Draw, num_completed: int, num_planned: int) -> "Thinning":
        """Return the strides after `num_completed` of `num_planned` draws, each the size of `example`."""

        def compute_stride(max_draws: int) -> int:
            # A bounded look-ahead skips draws that would be dropped, but stores some for an interrupted run.
            min_stride = -(-min(num_planned, num_completed * (max_draws // _MIN_DRAWS)) // max_draws)
            return 1 << (min_stride - 1).bit_length()

        parameter_bytes = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(example.parameters))
        max_draws = int(np.clip(_MAX_PARAMETER_BYTES // parameter_bytes, _MIN_DRAWS, _MAX_DRAWS))
        # On large data, storing a draw costs much of a sweep, and consecutive draws are highly correlated.
        draw_stride = max(
            compute_stride(max_draws), 4 if example.sizes.sum() > _MAX_LABELS // _MAX_DRAWS else 1
        )
        return cls(
            draw_stride,
            max(
                compute_stride(int(np.clip(_MAX_LABELS // example.sizes.sum(), _MIN_DRAWS, max_draws))),
                draw_stride,
            ),
        )

    def thin_draws(self, draws: list[Draw]) -> list[Draw]:
        """Return one chain's `draws` at `stride`, with labels subsampled except at `label_stride`."""
        return [
            draw._replace(labels=subsample_labels(draw.labels).copy())
            if draw.trace_index % self.label_stride and draw.has_all_labels
            else draw
            for draw in draws
            if draw.trace_index % self.stride == 0
        ]


def estimate_stored_bytes(parameter_bytes: int, num_items: int, max_components: int) -> int:
    """Return an upper bound on the bytes of one chain's stored draws, given `parameter_bytes` per draw."""
    total_parameter_bytes = np.clip(
        _MAX_PARAMETER_BYTES, _MIN_DRAWS * parameter_bytes, _MAX_DRAWS * parameter_bytes
    )
    num_labels = np.clip(_MAX_LABELS, _MIN_DRAWS * num_items, _MAX_DRAWS * num_items) + _MAX_DRAWS * min(
        num_items, _SUBSAMPLE_SIZE
    )
    return int(total_parameter_bytes + num_labels * get_label_dtype(max_components).itemsize)


def subsample_labels(labels: Any) -> Any:
    """Return a fixed subsample of `labels` [N], large enough to match components between draws."""
    if len(labels) <= _SUBSAMPLE_SIZE:
        return labels
    return labels[compute_subsample_indices(len(labels), _SUBSAMPLE_SIZE)]


def get_label_dtype(max_components: int) -> np.dtype:
    """Return the narrowest dtype for labels below `max_components`."""
    return np.min_scalar_type(max_components - 1)


def compute_probabilities(log_weights: Any) -> np.ndarray:
    """Return exp(`log_weights`) normalised along the last axis, which drops any mass outside the slots."""
    weights = np.exp(np.asarray(log_weights, float) - np.asarray(log_weights).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def select_labelled_draws(draws: list[Draw]) -> list[Draw]:
    """Return the `draws` that store the labels of all the items."""
    return [draw for draw in draws if draw.has_all_labels]
