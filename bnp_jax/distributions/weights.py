"""Priors on weights, as NumPyro sites that return log weights.

Each is a smooth function of gamma and exponential variables of moderate magnitude, so no weight
underflows, however small the concentration.
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.core.special import MIN_CONCENTRATION

_MIN_DIVISOR = 1e-18


def compute_log_stick_weights(log_fractions: Array, log_complements: Array) -> Array:
    """Return log weights [..., K] from log(v) and log(1 - v), each [..., K - 1].

    The last slot has the remaining weight.
    """
    last_log_fraction = jnp.zeros((*log_fractions.shape[:-1], 1))
    return jnp.append(log_fractions, last_log_fraction, -1) + jnp.cumulative_sum(
        log_complements, axis=-1, include_initial=True
    )


def sample_stick_breaking_sites(name: str, concentration: Array, max_components: int) -> Array:
    """Sample truncated stick-breaking log weights [..., K], with v ~ Beta(1, concentration [...])."""
    prior = dist.Exponential().expand([*jnp.shape(concentration), max_components - 1]).to_event(1)
    log_complements = -numpyro.sample(name, prior) / jnp.asarray(concentration)[..., None]
    return compute_log_stick_weights(jnp.log(-jnp.expm1(log_complements)), log_complements)


def sample_log_gamma_sites(name: str, shape: Array, event_dims: int | None = None) -> Array:
    """Sample logs of Gamma(shape, 1) variables, as log Gamma(shape + 1) - Exponential / shape.

    Axes before the last `event_dims` belong to plates.
    """
    shape = jnp.maximum(shape, MIN_CONCENTRATION)
    gamma = numpyro.sample(f"{name}_body", dist.Gamma(1 + shape).to_event(event_dims))
    exponential = numpyro.sample(f"{name}_tail", dist.Exponential().expand(shape.shape).to_event(event_dims))
    # The gradient squares the divisor, which would underflow where the variable is effectively zero.
    return jnp.log(gamma) - exponential / jnp.where(shape > _MIN_DIVISOR, shape, jax.lax.stop_gradient(shape))


def sample_log_dirichlet_sites(name: str, concentration: Array, event_dims: int | None = None) -> Array:
    """Sample logs of Dirichlet variables along the last axis of `concentration`."""
    return jax.nn.log_softmax(sample_log_gamma_sites(name, concentration, event_dims))
