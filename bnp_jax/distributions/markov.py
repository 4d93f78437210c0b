"""Exact log-space message passing for hidden Markov models, on concatenated sequences.

Shapes: N steps, K states. `log_transitions` is [K + 1, K]: its last row is the initial distribution.
`starts` [N] marks first steps, and `log_likelihood` is [N, K]. Zero probabilities are allowed.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp

from bnp_jax.core import draws
from bnp_jax.core.scans import scan_in_order, scan_steps
from bnp_jax.core.targets import jit_per_target

# A finite substitute for log(0), which keeps sums and gradients finite.
LOG_ZERO = -1e30


def predict_state(log_filtered: Array, log_transitions: Array, is_start: Array) -> Array:
    """Return the log probabilities [K, ...] of a step's state, from the previous step's `log_filtered`."""
    return jnp.where(
        is_start, log_transitions[-1], logsumexp(log_filtered[:, None] + log_transitions[:-1], 0)
    )


def condition_state(log_predicted: Array, log_likelihood: Array) -> tuple[Array, Array]:
    """Return the filtered log probabilities [K, ...], and the log probability [...] of the step's value."""
    log_joint = jnp.maximum(log_predicted + log_likelihood, LOG_ZERO)
    log_evidence = logsumexp(log_joint, 0)
    return log_joint - log_evidence, log_evidence


@jit_per_target
def filter_states(log_transitions: Array, log_likelihood: Array, starts: Array) -> tuple[Array, Array]:
    """Return filtered log probabilities [N, K], and each step's log probability [N] given earlier steps."""
    return _run_filter(scan_steps, log_transitions, log_likelihood, starts)


@jax.jit
def compute_step_log_evidence(log_transitions: Array, log_likelihood: Array, starts: Array) -> Array:
    """Return the second result of `filter_states`, in a form that is differentiable on any device."""
    return _run_filter(scan_in_order, log_transitions, log_likelihood, starts)[1]


def compute_log_evidence(log_transitions: Array, log_likelihood: Array, starts: Array) -> Array:
    """Return the joint log probability of all the steps."""
    return compute_step_log_evidence(log_transitions, log_likelihood, starts).sum()


def _run_filter(
    scan: Callable[..., Any], log_transitions: Array, log_likelihood: Array, starts: Array
) -> tuple[Array, Array]:
    log_transitions = jnp.maximum(log_transitions, LOG_ZERO)

    def filter_step(log_filtered: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        log_filtered, log_evidence = condition_state(
            predict_state(log_filtered, log_transitions, inputs[1]), inputs[0]
        )
        return log_filtered, (log_filtered, log_evidence)

    return scan(filter_step, jnp.zeros_like(log_likelihood[0]), (log_likelihood, starts))


@jit_per_target
def smooth_states(log_transitions: Array, log_likelihood: Array, starts: Array) -> Array:
    """Return the state probabilities [N, K] given all the steps of each sequence."""
    log_filtered, _ = filter_states(log_transitions, log_likelihood, starts)
    log_transitions = jnp.maximum(log_transitions, LOG_ZERO)

    def smooth_step(next_smoothed: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        filtered, is_end = inputs
        backward_kernel = jax.nn.softmax(filtered[:, None] + log_transitions[:-1], 0)
        smoothed = jnp.where(is_end, jnp.exp(filtered), (backward_kernel * next_smoothed).sum(1))
        smoothed /= smoothed.sum()
        return smoothed, smoothed

    return scan_steps(
        smooth_step, jnp.ones_like(log_filtered[0]), (log_filtered, _compute_ends(starts)), reverse=True
    )


def sample_prior_path(key: Array, log_transitions: Array, starts: Array) -> Array:
    """Sample states [N] from the Markov chain."""

    def sample_state(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        weights = jax.nn.softmax(log_transitions[jnp.where(inputs[0], -1, state)])
        state = draws.sample_categorical(key, weights[:, None], inputs[1])[0]
        return state, state

    return scan_steps(sample_state, jnp.int32(0), (starts, jnp.arange(len(starts))))


def sample_posterior_path(key: Array, log_transitions: Array, log_likelihood: Array, starts: Array) -> Array:
    """Sample states [N] given all the steps of each sequence, by forward filtering and backward sampling."""
    log_filtered, _ = filter_states(log_transitions, log_likelihood, starts)
    log_transitions = jnp.maximum(log_transitions, LOG_ZERO)

    def sample_state(next_state: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        filtered, is_end, index = inputs
        weights = jax.nn.softmax(filtered + jnp.where(is_end, 0, log_transitions[:-1, next_state]))
        state = draws.sample_categorical(key, weights[:, None], index)[0]
        return state, state

    step_inputs = log_filtered, _compute_ends(starts), jnp.arange(len(starts))
    return scan_steps(sample_state, jnp.int32(0), step_inputs, reverse=True)


def _compute_ends(starts: Array) -> Array:
    return jnp.append(starts[1:], True)
