"""The conjugate prior of Gaussian components, and the updates of its hyperparameters.

The channels form B independent blocks of size C: one for a full covariance, one per channel for a diagonal.
In each block a component has

    covariance   ~ InverseWishart(C + 1 + covariance_weight, scatter)
    coefficients ~ Normal(prior mean, covariance / mean_weight)
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import Hyperparameters, HyperparameterState
from bnp_jax.core.linalg import cholesky, invert_lower, matmul
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.slice_sampling import sample_slice_step
from bnp_jax.core.special import compute_lgamma_remainder

_INITIAL_MEAN_WEIGHT = 0.1
# The rate of the exponential prior on `mean_weight`. Favouring distant means makes duplicates unlikely.
_MEAN_WEIGHT_RATE = 60.0
_CHANNEL_SPREAD_SHAPE = 2.0  # of its inverse gamma prior, whose mean is then `spread`


class PriorParameters(NamedTuple):
    scatter: Array  # [B, C, C]
    covariance_weight: Any  # the weight of the expected covariance, in items
    mean_weight: Array  # the weight of the prior mean, in items


class ComponentStatistics(NamedTuple):
    """Sums over the occupied components: the sufficient statistics for the hyperparameters."""

    num_components: Array  # [B]
    precision: Array  # [B, C, C]
    log_determinant: Array  # of the precisions, over all blocks
    num_coefficients: Array
    squared_distance: Array  # of the coefficients from their prior mean, at a `mean_weight` of 1


class GaussianPrior(Record, ABC):
    num_blocks: int = static_field()
    block_size: int = static_field()

    @abstractmethod
    def get_parameters(self, hyperparameters: Hyperparameters) -> PriorParameters:
        """Return the parameters of a component's prior, given `hyperparameters`."""

    @abstractmethod
    def update(
        self, key: Array, hypers: HyperparameterState, statistics: ComponentStatistics
    ) -> HyperparameterState:
        """Apply a Gibbs update to the hyperparameters, with the unoccupied components integrated out."""

    def init_shared(self) -> Hyperparameters:
        """Return the initial values of the hyperparameters other than `spread`."""
        return {}

    def sample_shared(self, spread: Array) -> Hyperparameters:
        """Sample the hyperparameters other than `spread` from NumPyro sites."""
        return {}

    def compute_log_shared_prior(self, hyperparameters: Hyperparameters) -> Array:
        """Return the terms of the other hyperparameters' log prior that depend on `spread`."""
        return jnp.zeros(())

    @property
    def max_covariance_weight(self) -> float:
        return 1.0

    def count_covariance_parameters(self, sizes: np.ndarray) -> np.ndarray:
        """Return the effective parameter counts [K] of covariances fitted to `sizes` [K] items, for the BIC.

        Each is weighted by its posterior's divergence from the prior, which is small if the prior dominates.
        """
        ratio = sizes / self.max_covariance_weight
        fraction = (np.log1p(ratio) - ratio / (1 + ratio)) / np.log1p(np.maximum(sizes, 1))
        return self.num_blocks * self.block_size * (self.block_size + 1) / 2 * fraction


class IsotropicPrior(GaussianPrior):
    """Components are independent given `spread`, which sets both their variance and their separation."""

    def get_parameters(self, hyperparameters: Hyperparameters) -> PriorParameters:
        identity = jnp.tile(jnp.eye(self.block_size), (self.num_blocks, 1, 1))
        return PriorParameters(hyperparameters["spread"] * identity, 1.0, hyperparameters["spread"])

    def update(
        self, key: Array, hypers: HyperparameterState, statistics: ComponentStatistics
    ) -> HyperparameterState:
        power = (
            statistics.num_components.sum() * self.block_size * (self.block_size + 2)
            + statistics.num_coefficients
        )
        rate = jnp.trace(statistics.precision, 0, 1, 2).sum() + statistics.squared_distance
        return _resample_spread(key, hypers, power / 2, rate / 2)


class HierarchicalPrior(GaussianPrior):
    """Covariances vary about a learned `shared_covariance`, with a learned dispersion.

    channel_spread[c] ~ InverseGamma(2, spread)
    shared_covariance ~ Wishart(degrees_of_freedom, diag(channel_spread) / degrees_of_freedom)
    covariance_weight ~ LogUniform(1, 10 * C + 100),  scatter = covariance_weight * shared_covariance
    mean_weight       ~ Exponential(60)
    """

    degrees_of_freedom: Any
    initial_variance: Any  # [B, C], an estimate of the diagonal of the shared covariance

    @classmethod
    def from_variance(cls, initial_variance: Any, num_items: int) -> "HierarchicalPrior":
        """Build the prior. A small `num_items` shrinks the shared covariance further towards a diagonal."""
        num_blocks, block_size = initial_variance.shape
        return cls(
            num_blocks,
            block_size,
            np.float64(block_size + 1 + 4 * block_size**2 / num_items),
            initial_variance,
        )

    @property
    def max_covariance_weight(self) -> float:
        # Gibbs updates of the shared covariance slow down in proportion to the weight.
        return 10.0 * self.block_size + 100

    def get_parameters(self, hyperparameters: Hyperparameters) -> PriorParameters:
        weight = hyperparameters["covariance_weight"]
        return PriorParameters(
            weight * hyperparameters["shared_covariance"], weight, hyperparameters["mean_weight"]
        )

    def init_shared(self) -> Hyperparameters:
        variance = jnp.asarray(self.initial_variance, float)
        return {
            "channel_spread": variance,
            "shared_covariance": variance[:, None] * jnp.eye(self.block_size),
            # With a lower weight, a small component overfits its initial items, whose labels never change.
            "covariance_weight": jnp.full((), 1 + 4 * self.block_size, float),
            "mean_weight": jnp.full((), _INITIAL_MEAN_WEIGHT, float),
        }

    def sample_shared(self, spread: Array) -> Hyperparameters:
        shape = self.num_blocks, self.block_size
        precision = numpyro.sample(
            "channel_precision", dist.Gamma(_CHANNEL_SPREAD_SHAPE).expand(shape).to_event()
        )
        channel_spread = numpyro.deterministic("channel_spread", spread / precision)
        bartlett = sample_bartlett_sites(
            "shared_", jnp.full(self.num_blocks, self.degrees_of_freedom), shape[1]
        )
        root = jnp.sqrt(channel_spread / self.degrees_of_freedom)[..., None] * bartlett
        return {
            "channel_spread": channel_spread,
            "shared_covariance": numpyro.deterministic("shared_covariance", matmul(root, root.mT)),
            "covariance_weight": numpyro.sample(
                "covariance_weight", dist.LogUniform(1.0, self.max_covariance_weight)
            ),
            "mean_weight": numpyro.sample("mean_weight", dist.Exponential(_MEAN_WEIGHT_RATE)),
        }

    def compute_log_shared_prior(self, hyperparameters: Hyperparameters) -> Array:
        ratio = hyperparameters["spread"] / hyperparameters["channel_spread"]
        return (_CHANNEL_SPREAD_SHAPE * jnp.log(ratio) - ratio).sum()

    def update(
        self, key: Array, hypers: HyperparameterState, statistics: ComponentStatistics
    ) -> HyperparameterState:
        keys, old_values, block_size = draws.split_key(key, 4), hypers.values, self.block_size
        weight = self._sample_covariance_weight(keys[0], old_values, statistics)

        # One draw serves the three conjugate updates, whose gamma shapes do not depend on each other.
        total_degrees = self.degrees_of_freedom + statistics.num_components * (block_size + 1 + weight)
        bartlett_shapes = (total_degrees[:, None] - jnp.arange(block_size)) / 2
        channel_shapes = jnp.full_like(bartlett_shapes, _CHANNEL_SPREAD_SHAPE + self.degrees_of_freedom / 2)
        shapes = jnp.append(jnp.stack([bartlett_shapes, channel_shapes]), 1 + statistics.num_coefficients / 2)
        gammas = jnp.exp(draws.sample_log_gamma(keys[1], shapes))
        bartlett_gammas, channel_gammas = gammas[:-1].reshape(2, *bartlett_shapes.shape)

        prior_precision = (self.degrees_of_freedom / old_values["channel_spread"])[:, None] * jnp.eye(
            block_size
        )
        bartlett = build_bartlett(2 * bartlett_gammas, draws.sample_normal(keys[2], prior_precision.shape))
        root = matmul(invert_lower(cholesky(prior_precision + weight * statistics.precision)).mT, bartlett)
        channel_rates = old_values["spread"] + self.degrees_of_freedom / 2 * (root**2).sum(-1)
        new_values = {
            "channel_spread": channel_rates / channel_gammas,
            "shared_covariance": matmul(root, root.mT),
            "covariance_weight": weight,
            "mean_weight": gammas[-1] / (_MEAN_WEIGHT_RATE + statistics.squared_distance / 2),
        }
        # These must fit the data before merges begin, so they are frozen only until components are sampled.
        is_uninitialised = statistics.squared_distance == 0
        new_values = {
            name: jnp.where(is_uninitialised, old_values[name], value) for name, value in new_values.items()
        }
        power, rate = _CHANNEL_SPREAD_SHAPE * channel_gammas.size, (1 / new_values["channel_spread"]).sum()
        return _resample_spread(keys[3], hypers._replace(values=old_values | new_values), power, rate)

    def _sample_covariance_weight(
        self, key: Array, hyperparameters: Hyperparameters, statistics: ComponentStatistics
    ) -> Array:
        """Slice-sample `covariance_weight` on the log scale.

        The terms are arranged so that none grows like weight * log(weight).
        """
        shared_covariance = hyperparameters["shared_covariance"]
        old_weight = hyperparameters["covariance_weight"]
        size = self.block_size
        log_determinant = 2 * jnp.log(jnp.diagonal(cholesky(shared_covariance), 0, 1, 2)).sum(1)
        # Stein's loss of the components' covariances from the shared one.
        divergence = (shared_covariance * statistics.precision).sum() - statistics.log_determinant
        divergence -= (statistics.num_components * (log_determinant + size)).sum()

        def compute_log_density(step: Array) -> Array:
            weight, index = old_weight * jnp.exp(step), np.arange(size)
            shape = (weight + size + 1 - index) / 2
            terms = (
                index / 2 * step
                - shape * jnp.log1p((size + 1 - index) / weight)
                - compute_lgamma_remainder(shape)
            )
            log_density = (
                statistics.num_components.sum() * terms.sum() - (weight - old_weight) / 2 * divergence
            )
            return jnp.where((weight >= 1) & (weight <= self.max_covariance_weight), log_density, -jnp.inf)

        return old_weight * jnp.exp(sample_slice_step(key, compute_log_density))


def build_bartlett(chi_squared: Array, noise: Array) -> Array:
    """Return Wishart Bartlett factors [..., C, C] from `chi_squared` [..., C] and normal `noise`."""
    return jnp.tril(noise, -1) + jnp.sqrt(chi_squared)[..., None, :] * jnp.eye(noise.shape[-1])


def sample_bartlett_sites(prefix: str, degrees_of_freedom: Array, dimension: int) -> Array:
    """Sample Bartlett factors [n, dimension, dimension] for `degrees_of_freedom` [n] from NumPyro sites."""
    num_factors, lower_indices = len(degrees_of_freedom), np.tril_indices(dimension, -1)
    chi_squared = numpyro.sample(
        prefix + "precision", dist.Chi2(degrees_of_freedom[:, None] - jnp.arange(dimension)).to_event()
    )
    noise = jnp.zeros((num_factors, dimension, dimension))
    if dimension > 1:
        shear = numpyro.sample(
            prefix + "shear", dist.Normal().expand([num_factors, len(lower_indices[0])]).to_event()
        )
        noise = noise.at[:, *lower_indices].set(shear)
    return build_bartlett(chi_squared, noise)


def _resample_spread(
    key: Array, hypers: HyperparameterState, power: Array | float, rate: Array
) -> HyperparameterState:
    """Update `spread`, whose likelihood is spread ** power * exp(-rate * spread)."""
    return hypers.resample(key, "spread", lambda old, new: power * jnp.log(new / old) - rate * (new - old))
