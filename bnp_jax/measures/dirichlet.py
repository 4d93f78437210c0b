"""The Dirichlet process for the truncated, slice and marginal samplers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState, build_crp_log_ratio
from bnp_jax.core.record import static_field
from bnp_jax.core.special import compute_lgamma_difference
from bnp_jax.distributions.weights import compute_log_stick_weights
from bnp_jax.measures.base import Measure, PredictiveWeights, Weights
from bnp_jax.measures.jumps import JumpPrior


class TruncatedDP(Measure):
    """Truncated stick-breaking. `aux_state` is the order [K] of the slots' sticks."""

    max_components: int = static_field()

    def init_weights(self) -> Weights:
        return _build_uniform_weights(self.max_components)._replace(
            aux_state=jnp.arange(self.max_components, dtype=jnp.int32)
        )

    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        keys, counts = draws.split_key(key, 3), counts[0].astype(float)
        order = update_stick_order(keys[0], weights.aux_state, counts, hypers.values["gamma"])
        ordered_counts = counts[order]
        tail_counts = jax.lax.cumsum(ordered_counts, reverse=True)

        def compute_log_ratio(old: Array, new: Array) -> Array:
            # The sticks are integrated out.
            stick_terms = jnp.log1p((new - old) / old) - jnp.log1p((new - old) / (old + tail_counts[:-1]))
            return (
                stick_terms.sum()
                + compute_lgamma_difference(ordered_counts[-1], old, new)
                - compute_lgamma_difference(tail_counts[0], old, new)
            )

        hypers = hypers.resample(keys[1], "gamma", compute_log_ratio)
        log_fractions = draws.sample_log_dirichlet(
            keys[2], jnp.stack([1 + ordered_counts[:-1], hypers.values["gamma"] + tail_counts[1:]], 1)
        )
        log_weights = compute_log_stick_weights(log_fractions[:, 0], log_fractions[:, 1])
        return Weights.from_log_weights(jnp.zeros_like(counts).at[order].set(log_weights))._replace(
            aux_state=order
        ), hypers

    def build_jump_prior(self, key: Array, weights: Weights, hyperparameters: dict[str, Array]) -> JumpPrior:
        # The last slot aggregates all later atoms. The threshold is the arrival time of the first of them.
        keys, order = draws.split_key(key), weights.aux_state
        log_tail_weights = jax.lax.cumlogsumexp(weights.log_weights[0, order], reverse=True)
        log_threshold = logsumexp(
            jnp.log(-jnp.log(draws.sample_uniform(keys[0], order.shape))) - log_tail_weights
        )
        return _build_gamma_process_prior(
            keys[1], weights, hyperparameters, log_threshold, jnp.arange(self.max_components) != order[-1]
        )

    def refresh_aux_state(
        self, key: Array, weights: Weights, old_weights: Weights, prior: JumpPrior
    ) -> Weights:
        # Split-merge does not change the last slot's jump, so that slot gives the weights' rescaling factor.
        last_slot, log_weights = weights.aux_state[-1], weights.log_weights[0]
        exposure = jnp.exp(
            jnp.clip(
                prior.compute_log_exposure(log_weights + (prior.log_jumps - log_weights)[last_slot]), -60, 60
            )
        )
        u = draws.sample_uniform(key, (self.max_components,))
        log_times = jnp.log(-jnp.log1p(u * jnp.expm1(-exposure))) - log_weights
        return weights._replace(aux_state=jnp.argsort(log_times.at[last_slot].set(jnp.inf)).astype(jnp.int32))


def _build_uniform_weights(max_components: int) -> Weights:
    return Weights.from_log_weights(jnp.full(max_components, -jnp.log(max_components), float))


def _build_gamma_process_prior(
    key: Array, weights: Weights, hyperparameters: dict[str, Array], log_threshold: Array, is_movable: Any
) -> JumpPrior:
    """Convert `weights` to gamma process jumps, sampling their total mass, which is independent of them."""
    gamma = hyperparameters["gamma"]
    log_total = draws.sample_log_gamma(key, gamma[None])
    arrival = gamma * jax.nn.softplus(log_threshold - log_total[0])
    return JumpPrior(weights.log_weights[0] + log_total, log_total, is_movable, gamma, 0.0, arrival)


def update_stick_order(key: Array, order: Array, counts: Array, gamma: Array) -> Array:
    """Apply one joint Gibbs update to the `order` [K] of the slots, with the sticks integrated out.

    The probability of an order is that of exponential arrival times with rates `counts` having that order,
    tilted by exp(-gamma * last time). Given the last time, the other times are independent.
    """
    u = draws.sample_uniform(key, (3, len(order)))
    last_time = jnp.sum(-jnp.log(u[0]) / (gamma + jax.lax.cumsum(counts[order], reverse=True)))
    rate = jnp.where(counts > 0, counts, 1)
    arrival_cdf = -jnp.expm1(-rate * last_time)
    log_early = jnp.where(counts > 0, jnp.log(arrival_cdf / rate), jnp.log(last_time))
    log_last = compute_lgamma_difference(counts + 1, 0.0, gamma) - counts * last_time - log_early
    last_slot = jnp.argmax(log_last - jnp.log(-jnp.log(u[1])))
    times = jnp.where(counts > 0, -jnp.log1p(-u[2] * arrival_cdf) / rate, u[2] * last_time)
    return jnp.argsort(times.at[last_slot].set(jnp.inf)).astype(jnp.int32)


class SliceDP(Measure):
    """The untruncated Dirichlet process, conditioned on at most K occupied atoms.

    Each atom has an exponential arrival time with rate equal to its weight. The first unoccupied atoms to
    arrive fill the empty slots, and the arrival time of the next is the threshold. Occupied atoms that arrive
    after it are inactive for this sweep, so the active set does not depend on how items move within it.
    `aux_state` is the log of the threshold times the total mass.
    """

    max_components: int = static_field()

    def init_weights(self) -> Weights:
        return _build_uniform_weights(self.max_components)._replace(
            aux_state=jnp.zeros(()), is_active=jnp.ones(self.max_components, bool)
        )

    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        keys, counts = draws.split_key(key, 3), counts[0]
        is_occupied = counts > 0
        hypers = hypers.resample(
            keys[0], "gamma", build_crp_log_ratio(is_occupied.sum(), counts.sum(keepdims=True))
        )
        gamma = hypers.values["gamma"]

        # Entry K is the first atom without a slot, and entry K + 1 aggregates all later atoms.
        is_new = jnp.append(~is_occupied, True)
        u = draws.sample_uniform(keys[1], (2, len(is_new)))
        log1p_times = jnp.cumsum(-jnp.log(u[0]) * is_new) / gamma
        log_jumps = draws.sample_log_gamma(
            keys[2], jnp.append(jnp.where(is_new, 1.0, jnp.append(counts, 0)), gamma)
        )
        log_jumps -= jnp.append(jnp.where(is_new, log1p_times, 0), log1p_times[-1])
        log_threshold = log1p_times[-1] + jnp.log(-jnp.expm1(-log1p_times[-1]))
        has_arrived = jnp.log(-jnp.log(u[1, :-1])) < log_threshold + log_jumps[:-2]

        log_weights = jax.nn.log_softmax(log_jumps)[None]
        log_remaining, aux_state = logsumexp(log_weights[:, -2:], 1), log_threshold + logsumexp(log_jumps)
        return Weights(
            log_weights[:, :-2], log_remaining, aux_state, is_active=has_arrived | ~is_occupied
        ), hypers

    def build_jump_prior(self, key: Array, weights: Weights, hyperparameters: dict[str, Array]) -> JumpPrior:
        return _build_gamma_process_prior(key, weights, hyperparameters, weights.aux_state, weights.is_active)

    def refresh_aux_state(
        self, key: Array, weights: Weights, old_weights: Weights, prior: JumpPrior
    ) -> Weights:
        # The threshold is scaled by the total mass, which is inversely proportional to the remaining weight.
        return weights._replace(
            aux_state=weights.aux_state + (old_weights.log_remaining_weight - weights.log_remaining_weight)[0]
        )


class MarginalDP(SliceDP):
    """The process of `SliceDP` for the marginal sampler, which reads `Weights.predictive`."""

    def _build_predictive(self, log_scale: Array, gamma: Array) -> PredictiveWeights:
        return PredictiveWeights(
            jnp.full((1, self.max_components), log_scale),
            jnp.full(self.max_components, jnp.log(gamma)),
            jnp.zeros(()),
        )

    def init_weights(self) -> Weights:
        return super().init_weights()._replace(predictive=self._build_predictive(jnp.zeros(()), jnp.ones(())))

    def update_weights(
        self, key: Array, weights: Weights, hypers: HyperparameterState, counts: Array
    ) -> tuple[Weights, HyperparameterState]:
        keys = draws.split_key(key)
        weights, hypers = super().update_weights(keys[0], weights, hypers, counts)
        gamma = hypers.values["gamma"]
        # An auxiliary Beta(number of tables, gamma) variable replaces the predictive's normalising constant.
        return weights._replace(
            predictive=self._build_predictive(
                draws.sample_log_dirichlet(keys[1], jnp.stack([counts.sum(), gamma]))[0], gamma
            )
        ), hypers
