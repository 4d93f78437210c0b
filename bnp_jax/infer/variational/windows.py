"""The local step of a Markov model. Shapes: P batches of W windows, L steps in a window, K slots."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.core import draws
from bnp_jax.core.linalg import matmul
from bnp_jax.core.special import MIN_CONCENTRATION, compute_lgamma_difference
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.data import Data
from bnp_jax.families.rows import take_rows
from bnp_jax.infer.variational.batches import Batches, LocalPosterior, partition_indices
from bnp_jax.infer.variational.counts import (
    compute_dirichlet_surrogate,
    compute_expected_tables,
    merge_counts,
    round_stochastically,
    update_moving_average,
)

# On a GPU each step of a window costs a few kernel launches, so windows are shorter.
CPU_WINDOW, GPU_WINDOW, MARGIN = 256, 64, 32
# Messages are probabilities, not logs, so every transition probability must be positive.
_MIN_PROBABILITY = 1e-20


class WindowBatches(Batches):
    """Batches of windows of the concatenated sequences. Masked margins give context to a window's ends."""

    is_start: Any  # [P, L, W], true at the first step of a sequence
    is_entry: Any  # [P, L, W], true where a window begins in the middle of a sequence

    @property
    def num_units(self) -> int:
        return self.is_start.shape[-1]

    @classmethod
    def from_data(cls, rng: np.random.Generator, data: Data, batch_size: int) -> "WindowBatches":
        num_steps = data.num_items
        length = min(GPU_WINDOW if is_tuned_for_gpu() else CPU_WINDOW, num_steps)
        margin = MARGIN * (length < num_steps)
        windows, window_mask = partition_indices(rng, -(-num_steps // length), batch_size // length)
        offset = np.arange(-margin, length + margin)[:, None]
        steps = windows[:, None].astype(np.int64) * length + offset
        index = np.clip(steps, 0, num_steps - 1).astype(np.int32)
        mask = window_mask[:, None] & (steps < num_steps) & (offset >= 0) & (offset < length)
        is_start = (index == data.offsets[data.group_index[index]]) | (steps >= num_steps)
        index, mask = (array.reshape(len(windows), -1) for array in (index, mask))
        return cls(index, mask, 0 * index, len(windows), is_start, ~is_start & (offset == -margin))

    def _compute_transition_prior(self, weights: Array, hyperparameters: dict[str, Array]) -> Array:
        """Return the Dirichlet parameters [K, K] of the transitions' prior."""
        return hyperparameters["alpha"] * weights + hyperparameters["kappa"] * jnp.eye(weights.shape[1])

    def compute_local_posterior(
        self, likelihood: Array, weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> LocalPosterior:
        """Use forward filtering and backward sampling, under the guide's mean transitions."""
        transitions = self._compute_transition_prior(weights, hyperparameters) + transition_counts[:-1]
        transitions = jnp.maximum(transitions / transitions.sum(1, keepdims=True), _MIN_PROBABILITY)
        initial = jnp.maximum(weights[0], _MIN_PROBABILITY)
        marginal = transition_counts.sum(0) + weights[0] + _MIN_PROBABILITY
        step_likelihoods = likelihood.reshape(*self.is_start.shape, -1)

        def filter_step(previous: Array, step: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            step_likelihood, is_start, is_entry = step
            predicted = jnp.where(
                is_start, initial, jnp.where(is_entry, marginal, matmul(previous, transitions))
            )
            joint = predicted * step_likelihood
            filtered = joint / joint.sum(1, keepdims=True)
            return filtered, (predicted, filtered)

        steps = step_likelihoods, self.is_start[..., None], self.is_entry[..., None]
        predicted, filtered = lax.scan(filter_step, step_likelihoods[0], steps)[1]
        is_end = jnp.roll(self.is_start | self.is_entry, -1, 0)

        def get_backward_weights(next_labels: Array, is_end: Array) -> Array:
            return jnp.where(is_end[..., None], 1, take_rows(transitions.T, next_labels))

        def sample_labels(key: Array) -> Array:
            def sample_step(next_labels: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
                labels = draws.sample_categorical(
                    key, (step[0] * get_backward_weights(next_labels, step[1])).T, step[2]
                )
                return labels, labels

            steps = filtered, is_end, jnp.arange(len(is_end))
            _, labels = lax.scan(sample_step, jnp.zeros(is_end.shape[1], jnp.int32), steps, reverse=True)
            return labels.ravel()

        def compute_joint(labels: Array) -> Array:
            backward_weights = get_backward_weights(jnp.roll(labels.reshape(is_end.shape), -1, 0), is_end)
            return (filtered * backward_weights).reshape(likelihood.shape)

        return LocalPosterior(sample_labels, compute_joint, (predicted * step_likelihoods).sum(2).ravel())

    def compute_surrogate(
        self, labels: Array, log_weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> Array:
        prior = self._compute_transition_prior(jnp.exp(log_weights), hyperparameters)
        table_counts = compute_expected_tables(lax.stop_gradient(prior), transition_counts[:-1])
        prior_sum = hyperparameters["alpha"] + hyperparameters["kappa"]
        return (
            compute_dirichlet_surrogate(prior, table_counts, prior_sum, transition_counts[:-1].sum(1))
            + (transition_counts[-1] * log_weights).sum()
        )

    def compute_merge_gain(
        self,
        key: Array,
        weights: Array,
        hyperparameters: dict[str, Array],
        transition_counts: Any,
        pair: Array,
    ) -> Array:
        def compute_log_terms(weights: Array, counts: Array) -> Array:
            cell_terms = compute_lgamma_difference(
                jnp.maximum(self._compute_transition_prior(weights, hyperparameters), MIN_CONCENTRATION),
                0.0,
                counts[:-1],
            )
            row_terms = compute_lgamma_difference(
                hyperparameters["alpha"] + hyperparameters["kappa"], 0.0, counts[:-1].sum(1)
            )
            return jnp.append(
                cell_terms.sum(1) - row_terms,
                (counts[-1] * jnp.log(jnp.maximum(weights, MIN_CONCENTRATION))).sum(),
            )

        counts = round_stochastically(key, transition_counts)
        merged_terms = compute_log_terms(
            merge_counts(weights, pair, 1, 1), merge_counts(merge_counts(counts, pair, 1), pair, 1, 1)
        )
        return (merged_terms - compute_log_terms(weights, counts)).sum()

    def init_transition_counts(self, max_components: int) -> Array:
        return jnp.zeros((max_components + 1, max_components))

    def update_transition_counts(self, transition_counts: Any, labels: Array, rate: Array) -> Array:
        previous = jnp.where(
            self.is_start, transition_counts.shape[1], jnp.roll(labels.reshape(self.is_start.shape), 1, 0)
        )
        batch_counts = jnp.zeros_like(transition_counts).at[previous.ravel(), labels].add(self.mask)
        return update_moving_average(transition_counts, batch_counts, rate, self.num_batches)

    def sample_transitions(
        self, key: Array, weights: Array, hyperparameters: dict[str, Array], transition_counts: Any
    ) -> Array:
        return jnp.vstack(
            [
                jnp.exp(
                    draws.sample_log_dirichlet(
                        key, self._compute_transition_prior(weights, hyperparameters) + transition_counts[:-1]
                    )
                ),
                weights,
            ]
        )
