"""Dirichlet processes, and group layers over any base measure. Shapes: G groups, T times, K slots.

A hyperparameter is a number, a sampled value or a prior. Under a plate, results gain its leading axes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.blocks.sites import (
    BlockCall,
    register_output,
    resolve_hyperparameter,
    scope_sites,
    validate_index,
)
from bnp_jax.core.validation import validate_count
from bnp_jax.distributions import weights
from bnp_jax.distributions.generalised_gamma import sample_log_totals_sites

MAX_COMPONENTS = 16_384


def stick_breaking(name: str, gamma: Any, size: int) -> Array:
    """Sample log weights [K] of a Dirichlet process with concentration `gamma`, truncated at K = `size`."""
    validate_count("size", size, 1, MAX_COMPONENTS)
    with scope_sites(name):
        gamma = resolve_hyperparameter("gamma", gamma)
        call = BlockCall("sticks", {"gamma": gamma})
        return register_output(
            "log_weights", call, (size,), lambda: weights.sample_stick_breaking_sites("sticks", gamma, size)
        )


def group_weights(
    name: str,
    log_weights: Array,
    alpha: Any,
    num_groups: int | None = None,
    *,
    time: Any = None,
    sigma: Any = None,
) -> Array:
    """Sample log weights [G, K] of groups with base measure `log_weights` and concentration `alpha`.

    Pass `num_groups` with `log_weights` [K], or each group's `time` [G] with `log_weights` [T, K]. A group is
    a Dirichlet process, or with `sigma` an NGG with stability index `sigma` and mass `alpha`.
    """
    if (num_groups is None) == (time is None):
        raise TypeError("pass num_groups for log_weights [K], or time for log_weights [T, K]")
    if time is None:
        validate_count("num_groups", num_groups, 1, 2**31 - 1)
        log_base_weights, time = log_weights[..., None, :], np.zeros(num_groups or 0, np.int32)
    else:
        log_base_weights, time = log_weights, validate_index("time", time, log_weights.shape[-2])

    def sample_output() -> Array:
        masses = (
            jnp.asarray(hyperparameters["alpha"])[..., None, None] * jnp.exp(log_base_weights)[..., time, :]
        )
        if sigma is None:
            return weights.sample_log_dirichlet_sites("group_weights", masses, 2)
        group_sigma = jnp.asarray(hyperparameters["group_sigma"])[..., None, None]
        return jax.nn.log_softmax(sample_log_totals_sites("group_weights", masses, group_sigma))

    with scope_sites(name):
        hyperparameters = {"alpha": resolve_hyperparameter("alpha", alpha)}
        if sigma is not None:
            hyperparameters["group_sigma"] = resolve_hyperparameter(
                "group_sigma", sigma, allow_zero=True, upper_bound=1.0
            )
        call = BlockCall("groups", hyperparameters, (log_weights,), time)
        return register_output("log_group_weights", call, (len(time), log_weights.shape[-1]), sample_output)


def transitions(name: str, log_weights: Array, alpha: Any, kappa: Any = 0.0) -> Array:
    """Sample log transitions [K, K] whose row j is Dirichlet(`alpha` * weights + `kappa` * one_hot(j))."""
    max_components = log_weights.shape[-1]

    def sample_output() -> Array:
        alpha_array, kappa_array = (jnp.asarray(value)[..., None, None] for value in hyperparameters.values())
        concentration = alpha_array * jnp.exp(log_weights)[..., None, :] + kappa_array * jnp.eye(
            max_components
        )
        return weights.sample_log_dirichlet_sites("transitions", concentration, 2)

    with scope_sites(name):
        hyperparameters = {
            "alpha": resolve_hyperparameter("alpha", alpha),
            "kappa": resolve_hyperparameter("kappa", kappa, allow_zero=True),
        }
        return register_output(
            "log_transitions",
            BlockCall("transitions", hyperparameters, (log_weights,)),
            (max_components, max_components),
            sample_output,
        )


def hdp(name: str, alpha: Any, gamma: Any, num_groups: int, size: int) -> tuple[Array, Array]:
    """Sample a hierarchical Dirichlet process: shared log weights [K], and each group's [G, K]."""
    log_weights = stick_breaking(name, gamma, size)
    return log_weights, group_weights(name, log_weights, alpha, num_groups)


def sticky_hdp(name: str, alpha: Any, gamma: Any, kappa: Any, size: int) -> tuple[Array, Array]:
    """Sample an HDP-HMM's log weights [K], also its initial distribution, and log transitions [K, K]."""
    log_weights = stick_breaking(name, gamma, size)
    return log_weights, transitions(name, log_weights, alpha, kappa)
