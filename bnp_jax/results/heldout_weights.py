"""Weights for new groups whose prior is not a Dirichlet, by a short Gibbs run under fixed parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp

from bnp_jax.assignments.base import round_up_to_power_of_two
from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.targets import jit_repeatable
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.distributions.multipliers import FieldPrior
from bnp_jax.families.padding import compute_padded_size, pad_array
from bnp_jax.layers import ngg
from bnp_jax.measures.atoms import Atoms, sample_patterns, update_time_variables

_NUM_WARMUP, _NUM_SAMPLES = 20, 40
# Sizes are rounded up, so that new data of many sizes shares compiled programs.
_MIN_PADDED_LENGTH, _MIN_PADDED_TIMES = 64, 16


def _run_gibbs(
    key: Array,
    log_likelihood: Array,
    groups: Array,
    log_weights: Array,
    state: Any,
    update_weights: Callable[..., Any],
) -> Array:
    """Return the mean weights [G, K] of a Gibbs run that alternates label draws with `update_weights`.

    `update_weights(key, state, counts)` returns the state, sampled log weights and mean weights.
    `log_likelihood` is [n, K], and items whose `groups` [n] is out of range are padding.
    """

    def run_sweep(carry: tuple[Array, Any, Array], sweep_index: Array) -> tuple[Any, Array]:
        keys = draws.split_key(draws.fold_in_key(key, sweep_index))
        labels = draws.sample_categorical(keys[0], jax.nn.softmax(log_likelihood + carry[0][groups]).T)
        counts = jnp.zeros(log_weights.shape, jnp.int32).at[groups, labels].add(1, mode="drop")
        state, sampled_log_weights, mean = update_weights(keys[1], carry[1], counts)
        return (sampled_log_weights, state, carry[-1] + (sweep_index >= _NUM_WARMUP) * mean), sweep_index

    initial_carry = (log_weights, state, jnp.zeros_like(log_weights))
    return lax.scan(run_sweep, initial_carry, jnp.arange(_NUM_WARMUP + _NUM_SAMPLES))[0][-1] / _NUM_SAMPLES


def infer_ngg_weights(
    key: Array,
    log_likelihood: Array,
    groups: Any,
    base_weights: Any,
    hyperparameters: dict[str, Array],
    max_length: int,
) -> Array:
    """Return the weights [G, K] of groups of up to `max_length` items that are NGGs over `base_weights`."""
    padded_length = round_up_to_power_of_two(max(max_length, _MIN_PADDED_LENGTH))
    return _infer_ngg_weights(
        key, log_likelihood, groups, base_weights, hyperparameters, max_length=padded_length
    )


@partial(jit_repeatable, static_argnames="max_length")
def _infer_ngg_weights(
    key: Array,
    log_likelihood: Array,
    groups: Array,
    base_weights: Array,
    hyperparameters: dict[str, Array],
    max_length: int,
) -> Array:
    hypers = HyperparameterState(dict(hyperparameters), hyperparameters)
    log_base = jnp.maximum(jnp.log(base_weights), LOG_ZERO)

    def update_weights(key: Array, log_v: Array, counts: Array) -> tuple[Array, Array, Array]:
        keys = draws.split_key(key)
        table_counts, log_v, _ = ngg.sample_group_tables(
            keys[0], hypers, log_v, log_base, counts, len(groups), max_length
        )
        mean = (
            counts
            - hyperparameters["group_sigma"] * table_counts
            + base_weights * jnp.exp(ngg.compute_log_new_table_rates(hyperparameters, log_v))[:, None]
        )
        log_weights = ngg.sample_group_log_weights(
            keys[1], hyperparameters, log_v, log_base, counts, table_counts
        )
        return log_v, log_weights, mean / mean.sum(1, keepdims=True)

    return _run_gibbs(key, log_likelihood, groups, log_base, jnp.zeros(len(base_weights)), update_weights)


@jit_repeatable
def infer_new_time_weights(
    key: Array,
    log_likelihood: Array,
    groups: Array,
    prior: FieldPrior,
    atoms: Atoms,
    hyperparameters: dict[str, Array],
) -> Array:
    """Return the weights [G, K] on `atoms` of groups that are each a new time of `prior`, with unknown q."""

    def compute_weights(atoms: Atoms) -> tuple[Atoms, Array, Array]:
        log_masses = atoms.log_jumps + atoms.compute_log_multipliers()
        return (
            atoms._replace(log_totals=logsumexp(log_masses, 1)),
            jax.nn.log_softmax(log_masses),
            jax.nn.softmax(log_masses),
        )

    def update_weights(key: Array, atoms: Atoms, counts: Array) -> tuple[Atoms, Array, Array]:
        return compute_weights(
            update_time_variables(
                key, prior, atoms, hyperparameters, counts.astype(float), is_untruncated=False
            )
        )

    field = prior.init_field()
    pattern = jnp.ones((field.shape[1], len(atoms.region)), bool) if prior.is_thinned else None
    log_remaining_mass = jnp.full(len(field), LOG_ZERO, float)
    atoms, log_weights, _ = compute_weights(
        atoms._replace(field=field, pattern=pattern, log_u=field[0], log_remaining_mass=log_remaining_mass)
    )
    return _run_gibbs(key, log_likelihood, groups, log_weights, atoms, update_weights)


def sample_weights_off_grid(
    key: Array, prior: FieldPrior, atoms: Atoms, hyperparameters: dict[str, Array], times: Any
) -> np.ndarray:
    """Sample the weights [n, K] at `times`, a pytree of arrays [n], that were not fitted."""
    num_times = len(jax.tree.leaves(times)[0])
    padded_times = jax.tree.map(
        partial(pad_array, size=compute_padded_size(num_times, _MIN_PADDED_TIMES)), times
    )
    return np.asarray(_sample_weights_off_grid(key, prior, atoms, hyperparameters, padded_times))[:num_times]


@jit_repeatable
def _sample_weights_off_grid(
    key: Array, prior: FieldPrior, atoms: Atoms, hyperparameters: dict[str, Array], times: Any
) -> Array:
    keys = draws.split_key(key)
    field = prior.sample_off_grid(keys[0], hyperparameters, atoms.field, times)
    pattern = sample_patterns(keys[1], field[atoms.region].T) if prior.is_thinned else None
    return jax.nn.softmax(
        atoms.log_jumps + atoms._replace(field=field, pattern=pattern).compute_log_multipliers()
    )
