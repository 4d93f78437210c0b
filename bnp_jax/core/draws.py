"""Vectorised random draws. Gamma and Dirichlet draws are in log space, so small shapes cannot underflow."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.threefry import convert_to_uniform, fold_in_key, sample_bits, sample_uniform, split_key
from bnp_jax.core.xla_utils import materialize_array

__all__ = [
    "fold_in_key",
    "sample_categorical",
    "sample_log_dirichlet",
    "sample_log_gamma",
    "sample_normal",
    "sample_uniform",
    "select_weighted",
    "split_key",
]

_MAX_SINGLE_LEVEL_SIZE = 48  # longer axes are searched in two levels
# A gamma proposal is rejected with probability under 0.05, so all of these are with probability under 2e-8,
# which is less than the spacing of the uniform draws.
_NUM_GAMMA_PROPOSALS = 6
# From this many draws the proposals are unrolled, which runs faster and compiles more slowly.
_MIN_UNROLLED_GAMMAS = 1 << 16


def sample_normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Sample standard normal values."""
    return _convert_to_normal(sample_uniform(key, shape))


def _convert_to_normal(u: Array) -> Array:
    return 2**0.5 * lax.erf_inv(2 * u - 1)


def sample_log_gamma(key: Array, shape: Array) -> Array:
    """Sample logs of Gamma(shape, 1) variables, by Marsaglia and Tsang's (2000) rejection method.

    Every round proposes for all entries at once, which is ten times faster than `jax.random.loggamma`.
    """
    shape = jnp.maximum(shape, MIN_CONCENTRATION)
    if is_tuned_for_gpu():
        return _sample_log_gamma_in_one_pass(key, shape.ravel()).reshape(shape.shape)

    def run_rejection_round(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        attempt, samples = carry
        u = sample_uniform(key, (3, *shape.shape), attempt)
        proposal, log_acceptance = _compute_gamma_proposal(shape, u[0])
        is_accepted = jnp.isnan(samples) & (jnp.log(u[1]) < log_acceptance)
        return attempt + 1, jnp.where(is_accepted, proposal + jnp.log(u[2]) / shape, samples)

    def has_pending_samples(carry: tuple[Array, Array]) -> Array:
        # A non-finite shape is never accepted: its result is NaN, for the caller to report.
        return jnp.any(jnp.isnan(carry[1]) & jnp.isfinite(shape))

    return lax.while_loop(
        has_pending_samples, run_rejection_round, (jnp.int32(0), jnp.full_like(shape + 0.0, jnp.nan))
    )[1]


def _compute_gamma_proposal(shape: Array, u: Array) -> tuple[Array, Array]:
    """Return the log of a Gamma(shape + 1) proposal from uniforms `u`, and its log acceptance probability.

    An accepted proposal times uniform ** (1 / shape) is Gamma(shape).
    """
    d, gaussian = shape + 2 / 3, _convert_to_normal(u)
    t = gaussian * lax.rsqrt(9 * d)
    log_root = jnp.log1p(t)  # NaN below -1, which rejects
    return jnp.log(d) + 3 * log_root, gaussian**2 / 2 + d * (3 * (log_root - t) - t**2 * (3 + t))


def _sample_log_gamma_in_one_pass(key: Array, shape: Array) -> Array:
    """Sample log gammas of `shape` [n] in one kernel: the first accepted of a fixed number of proposals."""

    def sample_packed_proposals(rounds: Array) -> Array:
        proposal_bits, acceptance_bits = sample_bits(key, len(shape), rounds)
        log_acceptance = _compute_gamma_proposal(shape, convert_to_uniform(proposal_bits))[1]
        is_accepted = jnp.log(convert_to_uniform(acceptance_bits)) < log_acceptance
        # With the round above the 23 proposal bits, the minimum selects the first. The default is the median.
        default = np.uint32(_NUM_GAMMA_PROPOSALS << 23 | 1 << 22)
        return jnp.where(is_accepted, rounds << 23 | proposal_bits >> 9, default)

    rounds = np.arange(_NUM_GAMMA_PROPOSALS, dtype=np.uint32)[:, None]
    if len(shape) < _MIN_UNROLLED_GAMMAS:
        selected = materialize_array(sample_packed_proposals(jnp.asarray(rounds))).min(0)
    else:
        selected = functools.reduce(jnp.minimum, map(sample_packed_proposals, jnp.asarray(rounds)))
    proposal = _compute_gamma_proposal(shape, convert_to_uniform(selected << 9))[0]
    return proposal + jnp.log(sample_uniform(key, shape.shape, _NUM_GAMMA_PROPOSALS)) / shape


def sample_log_dirichlet(key: Array, concentration: Array) -> Array:
    """Sample logs of Dirichlet variables along the last axis of `concentration`."""
    return jax.nn.log_softmax(sample_log_gamma(key, concentration))


def select_weighted(weights: Sequence[Array], options: Sequence[Array], u: Array) -> tuple[Array, Array]:
    """Select one of `options` elementwise in proportion to `weights`. Return it and the total weight.

    The cumulative sums are plain additions, so they never decrease, and for uniforms `u` the threshold is
    above zero and at most the total. An option of weight zero is therefore never selected.
    """
    sums = list(itertools.accumulate(weights))
    threshold, selected = sums[-1] * u, options[0]
    for preceding_sum, option in zip(sums, options[1:], strict=False):
        selected = jnp.where(preceding_sum < threshold, option, selected)
    return jnp.broadcast_to(selected, threshold.shape), sums[-1]


def sample_categorical(key: Array, weights: Array, stream: Array | int = 0) -> Array:
    """Sample an index per column of unnormalised `weights` [K, n]. See `sample_uniform` for `stream`."""
    num_categories = len(weights)
    if num_categories <= _MAX_SINGLE_LEVEL_SIZE:
        return select_weighted(
            list(weights), _list_indices(num_categories), sample_uniform(key, weights.shape[1:], stream)
        )[0]
    width, u = 1 << (num_categories.bit_length() // 2), sample_uniform(key, (2, *weights.shape[1:]), stream)
    runs = jnp.pad(weights, ((0, -num_categories % width), (0, 0))).reshape(-1, width, weights.shape[1])
    run = materialize_array(select_weighted(list(runs.sum(1)), _list_indices(len(runs)), u[0])[0])
    run_weights = jnp.take_along_axis(runs, run[None, None], 0, mode="promise_in_bounds")[0]
    return run * width + select_weighted(list(run_weights), _list_indices(width), u[1])[0]


def _list_indices(size: int) -> list[Any]:
    return list(np.arange(size, dtype=np.int32))
