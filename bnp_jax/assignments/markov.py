"""The sampler for Markov items of any family: the transition matrix, then the state paths."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.assignments.base import AssignmentState, UncollapsedSampler
from bnp_jax.assignments.chunked_paths import ChunkLayout, sample_paths
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import Hyperparameters, HyperparameterState
from bnp_jax.core.record import static_field
from bnp_jax.core.special import MIN_CONCENTRATION, compute_log_rising_ratio
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.tables import sample_crp_table_counts
from bnp_jax.families.rows import take_rows
from bnp_jax.layers.label_prior import LabelPrior
from bnp_jax.measures.base import Weights

# Update alpha and kappa separately and jointly: long durations constrain their ratio far more than their sum.
_SLICE_DIRECTIONS = np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])


class MarkovSampler(UncollapsedSampler):
    chunk_layout: ChunkLayout = static_field()
    use_beam: bool = static_field()
    max_parallel_move_rates = (1, 1 / 2)

    @property
    def num_sources(self) -> int:
        return self.max_components + 1

    def _estimate_label_scratch_bytes(self) -> int:
        # A tile's likelihoods and messages, in probabilities and in logs. A CPU also stores one step's terms.
        step_bytes = 0 if is_tuned_for_gpu() else 4 * (self.max_components + 1)
        return (
            (16 * self.chunk_layout.chunk_length + step_bytes)
            * self.chunk_layout.num_lanes
            * self.max_components
        )

    def get_sources(self, labels: Array) -> Array:
        return jnp.where(self.rows.position == 0, self.max_components, jnp.roll(labels, 1))

    def build_label_prior(self, weights: Weights, hyperparameters: dict[str, Array]) -> LabelPrior:
        log_rows = jnp.log(hyperparameters["alpha"]) + weights.log_weights
        log_rows = jnp.logaddexp(log_rows, jnp.log(hyperparameters["kappa"] * jnp.eye(self.max_components)))
        log_prior = jnp.vstack([log_rows, weights.log_weights])
        return LabelPrior(
            log_prior,
            hyperparameters["alpha"] + hyperparameters["kappa"],
            self.max_components,
            is_markov=True,
        )

    def _count_transitions(self, assignments: AssignmentState) -> Array:
        """Return the transition counts [K + 1, K]. The last row counts initial states."""
        return backend.count_pairs(
            self.get_sources(assignments.labels), assignments.labels, self.num_sources, self.max_components
        )

    def _compute_concentrations(
        self, weights: Weights, hyperparameters: Hyperparameters
    ) -> tuple[Array, Array]:
        """Return the shared [1, K] and sticky [K, K] terms of the transition rows' Dirichlet parameters."""
        return hyperparameters["alpha"] * jnp.exp(weights.log_weights), hyperparameters["kappa"] * jnp.eye(
            self.max_components
        )

    def init_state(self, labels: Array) -> AssignmentState:
        return (
            super()
            .init_state(labels)
            ._replace(log_transitions=jnp.zeros((self.max_components + 1, self.max_components)))
        )

    def sample_table_counts(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> tuple[Array, AssignmentState, HyperparameterState]:
        keys, counts = draws.split_key(key), self._count_transitions(assignments)
        transition_counts = counts[:-1].astype(float)

        def compute_log_ratio(old: Hyperparameters, new: Hyperparameters) -> Array:
            concentrations = (
                jnp.maximum(sum(self._compute_concentrations(weights, hyperparameters)), MIN_CONCENTRATION)
                for hyperparameters in (old, new)
            )
            totals = (hyperparameters["alpha"] + hyperparameters["kappa"] for hyperparameters in (old, new))
            return (
                compute_log_rising_ratio(transition_counts, *concentrations).sum()
                - compute_log_rising_ratio(transition_counts.sum(1), *totals).sum()
            )

        def update_along_direction(index: Array, hyperparameters: Hyperparameters) -> Hyperparameters:
            direction = dict(zip(("alpha", "kappa"), take_rows(_SLICE_DIRECTIONS, index), strict=True))
            subkey = draws.fold_in_key(keys[0], index)
            return (
                hypers._replace(values=hyperparameters)
                .resample_along(subkey, direction, compute_log_ratio)
                .values
            )

        hypers = hypers._replace(
            values=lax.fori_loop(0, len(_SLICE_DIRECTIONS), update_along_direction, hypers.values)
        )
        shared, sticky = self._compute_concentrations(weights, hypers.values)
        table_counts = sample_crp_table_counts(keys[1], counts[:-1], shared, len(assignments.labels), sticky)
        return table_counts.sum(0) + counts[-1:], assignments, hypers

    def sample_labels(
        self, key: Array, assignments: AssignmentState, weights: Weights, hypers: HyperparameterState
    ) -> AssignmentState:
        keys = draws.split_key(key)
        shared, sticky = self._compute_concentrations(weights, hypers.values)
        remaining = jnp.full(
            (self.max_components, 1), hypers.values["alpha"] * jnp.exp(weights.log_remaining_weight)
        )
        log_rows = draws.sample_log_dirichlet(
            keys[0], jnp.hstack([self._count_transitions(assignments)[:-1] + shared + sticky, remaining])
        )
        log_transitions = jnp.vstack([log_rows[:, :-1], weights.log_weights])
        log_likelihood = self.emission.log_likelihood(
            assignments.components, self.get_imputed_rows(assignments)
        )

        def compute_masked_log_likelihood(index: Array) -> Array:
            return jnp.where(
                weights.get_allowed_slots(take_rows(assignments.labels, index)),
                log_likelihood(index),
                LOG_ZERO,
            )

        labels, log_evidence = sample_paths(
            keys[1],
            log_transitions,
            compute_masked_log_likelihood,
            self.rows.position == 0,
            assignments.labels,
            self.chunk_layout,
            self.use_beam,
        )
        return assignments._replace(
            labels=labels, mean_log_likelihood=log_evidence / len(labels), log_transitions=log_transitions
        )
