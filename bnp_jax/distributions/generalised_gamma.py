"""The generalised gamma process, with Levy intensity  mass * w ** (-1 - sigma) * exp(-w) / Gamma(1 - sigma).

Give each atom an exponential arrival time whose rate is its jump. In arrival order the atoms have elementary
distributions. With psi the Laplace exponent, atom j arrives at the time x where mass * psi(x) is the j-th
arrival of a unit Poisson process, and its jump is Gamma(1 - sigma, 1 + x). A finite version keeps the first
atoms, and sums all later ones into a gamma remainder with their mean and variance. It is exact at sigma = 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.nn import logsumexp
from jax.scipy.special import gammaln

from bnp_jax.core import draws
from bnp_jax.core.special import MIN_CONCENTRATION, compute_expm1_ratio, compute_log1p_ratio
from bnp_jax.distributions import weights

# A total mass is the sum of this many jumps and a remainder.
NUM_JUMPS_PER_TOTAL = 8


def compute_log_intensity(log_jump: Array, sigma: Array) -> Array:
    """Return the log Levy intensity at unit mass."""
    return -(1 + sigma) * log_jump - jnp.exp(log_jump) - gammaln(1.0 - sigma)


def compute_laplace_exponent(log1p_x: Array, sigma: Array) -> Array:
    """Return psi(x) = ((1 + x) ** sigma - 1) / sigma, at unit mass, from `log1p_x` = log(1 + x)."""
    return log1p_x * compute_expm1_ratio(sigma * log1p_x)


def compute_log1p_arrival_time(arrival: Array, mass: Array, sigma: Array) -> Array:
    """Return log(1 + x) for the time x at which mass * psi(x) = arrival."""
    scaled = arrival / jnp.maximum(mass, MIN_CONCENTRATION)
    return scaled * compute_log1p_ratio(sigma * scaled)


def compute_jump_parameters(
    arrival: Array, is_remainder: Array | np.ndarray | bool, mass: Array, sigma: Array
) -> tuple[Array, Array]:
    """Return the gamma shape and log rate of the jump at `arrival`, or of the remainder after it."""
    shape = jnp.where(is_remainder, (mass + sigma * arrival) / (1 - sigma), 1 - sigma)
    return shape, compute_log1p_arrival_time(arrival, mass, sigma) - is_remainder * jnp.log1p(-sigma)


class RegionLayout(NamedTuple):
    """Round-robin assignment of K atom indices to R regions. Each region's last atom is its remainder."""

    region: np.ndarray  # [K]
    is_remainder: np.ndarray  # [K]
    is_last_jump: np.ndarray  # [K], the last atom before the remainder
    num_jumps: np.ndarray  # [R], the number of atoms before the remainder

    @classmethod
    def from_sizes(cls, max_components: int, num_regions: int) -> "RegionLayout":
        rank_from_end = (max_components - 1 - np.arange(max_components)) // num_regions
        region = np.arange(max_components, dtype=np.int32) % num_regions
        return cls(region, rank_from_end == 0, rank_from_end == 1, np.bincount(region) - 1)


def sample_log_jumps_sites(name: str, mass: Array, sigma: Array, max_components: int) -> Array:
    """Sample the log jumps [..., K] of one finite process per region, as NumPyro sites.

    `mass` is [..., R] and `sigma` is [...]. The K = `max_components` atoms are ordered as in `RegionLayout`.
    """
    num_regions, batch_shape = mass.shape[-1], jnp.broadcast_shapes(mass.shape[:-1], jnp.shape(sigma))
    layout = RegionLayout.from_sizes(max_components, num_regions)
    gaps = numpyro.sample(
        f"{name}_gaps", dist.Exponential().expand([*batch_shape, max_components - num_regions]).to_event(1)
    )
    batch_shape = gaps.shape[:-1]
    gaps_by_rank = jnp.append(
        gaps, jnp.zeros((*batch_shape, num_regions + -max_components % num_regions)), -1
    ).reshape(*batch_shape, -1, num_regions)
    arrivals = gaps_by_rank.cumsum(-2).reshape(*batch_shape, -1)[..., :max_components]
    shape, log_rate = compute_jump_parameters(
        arrivals, layout.is_remainder, mass[..., layout.region], jnp.asarray(sigma)[..., None]
    )
    return weights.sample_log_gamma_sites(name, shape, 1) - log_rate


def _compute_total_parameters(gaps: Array, mass: Array, sigma: Array) -> tuple[Array, Array]:
    arrivals = jnp.concatenate([gaps, jnp.zeros_like(gaps[:1])]).cumsum(0)
    is_remainder = (np.arange(len(arrivals)) == len(gaps)).reshape(-1, *[1] * (gaps.ndim - 1))
    return compute_jump_parameters(arrivals, is_remainder, mass, sigma)


def sample_log_totals_sites(name: str, mass: Array, sigma: Array) -> Array:
    """Sample independent log total masses, shaped like `mass` [..., G, K], as NumPyro sites."""
    gaps = dist.Exponential().expand([*mass.shape[:-2], NUM_JUMPS_PER_TOTAL, *mass.shape[-2:]]).to_event(3)
    parameters = _compute_total_parameters(
        jnp.moveaxis(numpyro.sample(f"{name}_gaps", gaps), -3, 0), mass, sigma
    )
    shape, log_rate = (jnp.moveaxis(parameter, 0, -3) for parameter in parameters)
    return logsumexp(weights.sample_log_gamma_sites(name, shape, 3) - log_rate, -3)


def sample_log_totals(key: Array, mass: Array, sigma: Array) -> Array:
    """Sample log total masses as in `sample_log_totals_sites`, using `key` instead of NumPyro sites."""
    keys = draws.split_key(key)
    shape, log_rate = _compute_total_parameters(
        -jnp.log(draws.sample_uniform(keys[0], (NUM_JUMPS_PER_TOTAL, *mass.shape))), mass, sigma
    )
    return logsumexp(draws.sample_log_gamma(keys[1], shape) - log_rate, 0)
