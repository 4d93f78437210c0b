"""The top-level measure: the shared weights and their hyperparameters, given the table counts."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.record import Record
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.measures.jumps import JumpPrior


class PredictiveWeights(NamedTuple):
    """The predictive distribution of a new table's atom, with the measure marginalised.

    At time t, an occupied atom has weight `exp(log_scale[t])` * (its table count - `sigma`). The empty slots
    divide `exp(log_new)` among them, which replaces the second factor.
    """

    log_scale: Array  # [T, K]
    log_new: Array  # [K]
    sigma: Array


class Weights(NamedTuple):
    """A measure for each of T times, stored in K slots."""

    log_weights: Array  # [T, K]
    log_remaining_weight: Array  # [T], of all atoms outside the slots
    aux_state: Any = None  # auxiliary state, whose type depends on the `Measure`
    atoms: Any = None  # `atoms.Atoms`, for a mixed or thinned measure
    is_active: Array | None = None  # [K], false for a slot that can neither gain nor lose items this sweep
    predictive: Any = None  # `PredictiveWeights`, for the marginal sampler

    @classmethod
    def from_log_weights(cls, log_weights: Array) -> "Weights":
        """Build the measure of a single time from normalised `log_weights` [K]."""
        return cls(log_weights[None], jnp.full(1, LOG_ZERO, float))

    def get_allowed_slots(self, labels: Array) -> Array | bool:
        """Return a mask [K, n] of the slots allowed for items with current `labels` [n]; True if all are."""
        if self.is_active is None:
            return True
        return (self.is_active[:, None] & self.is_active[labels]) | (
            jnp.arange(len(self.is_active))[:, None] == labels
        )


class Measure(Record, ABC):
    @abstractmethod
    def init_weights(self) -> Weights:
        """Return the initial weights of a chain."""

    @abstractmethod
    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        """Update the weights and hyperparameters, given the `counts` [T, K] of draws from the measure."""

    def get_shared_weights(self, weights: Weights) -> Weights:
        """Return the top-level weights, without any group layer that this measure adds."""
        return weights

    def build_jump_prior(self, key: Array, weights: Weights, hyperparameters: dict[str, Array]) -> JumpPrior:
        """Return the jumps and their prior for a split-merge move. Valid directly after `update_weights`."""
        raise NotImplementedError(f"{type(self).__name__} has no split-merge move")

    def refresh_aux_state(
        self, key: Array, weights: Weights, old_weights: Weights, prior: JumpPrior
    ) -> Weights:
        """Return `weights` with a valid `aux_state`, after split-merge changed jumps of `old_weights`."""
        return weights

    def estimate_scratch_bytes(self) -> int:
        """Estimate the bytes that `update_weights` needs beyond a few dozen copies of the weights."""
        return 0

    def compute_trace(self, weights: Weights) -> dict[str, Array]:
        """Return the scalars to record at each sweep."""
        return {}
