"""Gaussian components whose channels are independent."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.families.base import Description, LogLikelihood
from bnp_jax.families.conjugate import MIN_OCCUPIED_SIZE, RECENTRING_MARGIN, Statistics
from bnp_jax.families.gaussian_priors import ComponentStatistics
from bnp_jax.families.rows import Rows, sum_channels, take_rows
from bnp_jax.families.scaling import SCATTER_MARGIN, StandardisedEmission, compute_log_gamma_normaliser


class DiagonalParameters(NamedTuple):
    mean: Array  # [K, C]
    variance: Array  # [K, C]


class _NormalInverseGamma(NamedTuple):
    """Arrays [K, C]: the mean's centre and pseudo-count, and the precision's gamma shape and rate."""

    centre: Array
    mean_weight: Array
    shape: Array
    rate: Array


class DiagonalEmission(StandardisedEmission):
    """A normal-inverse-gamma prior on each channel of each component."""

    def _get_prior(self, hyperparameters: dict[str, Array]) -> _NormalInverseGamma:
        """Return the prior of one component, as arrays that broadcast to [C]."""
        scatter, covariance_weight, mean_weight = self.component_prior.get_parameters(hyperparameters)
        return _NormalInverseGamma(
            jnp.zeros(()), mean_weight, jnp.asarray(1 + covariance_weight / 2), scatter.ravel() / 2
        )

    def prior(self, values: dict[str, Array], size: int) -> DiagonalParameters:
        prior = self._get_prior(values | self.component_prior.sample_shared(values["spread"]))
        shape = (size, self.num_channels)
        precision = numpyro.sample("precision", dist.Gamma(prior.shape, 0.5).expand(shape).to_event(2))
        location = numpyro.sample("location", dist.Normal().expand(shape).to_event(2))
        variance = 2 * prior.rate / precision
        return DiagonalParameters(location * jnp.sqrt(variance / prior.mean_weight), variance)

    def blank(self, size: int) -> DiagonalParameters:
        return DiagonalParameters(jnp.zeros((size, self.num_channels)), jnp.ones((size, self.num_channels)))

    def log_likelihood(self, components: DiagonalParameters, rows: Rows) -> LogLikelihood:
        precision = 1 / components.variance
        log_peak = 0.5 * jnp.log(precision / (2 * jnp.pi)) - jnp.log(self.encoding.scale)

        def compute_term(
            mean: Array, precision: Array, log_peak: Array, value: Array, is_observed: Array, *rounding: Array
        ) -> Array:
            return jnp.where(is_observed, log_peak - 0.5 * precision * sum(rounding, (value - mean) ** 2), 0)

        def compute_log_likelihood(index: Array) -> Array:
            rounding = () if rows.rounding_variance is None else (take_rows(rows.rounding_variance, index),)
            return sum_channels(
                compute_term, by_component, (take_rows(rows.values, index), rows.observed(index), *rounding)
            )

        by_component = components.mean, materialize_array(precision), materialize_array(log_peak)
        return compute_log_likelihood

    def simulate(self, key: Array, components: DiagonalParameters, labels: Array, rows: Rows) -> Array:
        noise = draws.sample_normal(key, rows.values.shape)
        return take_rows(components.mean, labels) + noise * take_rows(
            jnp.sqrt(self._remove_rounding(components.variance)), labels
        )

    def _remove_rounding(self, variance: Any) -> Any:
        """Return the variances [K, C] of the recorded values: `variance` minus the rounding variance."""
        return variance if self.rounding_variance is None else (variance - self.rounding_variance).clip(min=0)

    def compute_statistics(
        self, rows: Rows, index: Array, reference: DiagonalParameters
    ) -> tuple[Array, Array, Array]:
        observed = rows.observed(index).astype(float)
        residuals = observed * (take_rows(rows.values, index) - reference.mean)
        rounding = 0 if rows.rounding_variance is None else take_rows(rows.rounding_variance, index)
        return observed, residuals, residuals**2 + rounding

    def recentre_statistics(
        self, statistics: Statistics, reference: DiagonalParameters, new_reference: DiagonalParameters
    ) -> Statistics:
        (counts, sums, squares), shift = statistics, reference.mean - new_reference.mean
        return (
            counts,
            sums + counts * shift,
            squares + shift * (2 * sums + (1 + RECENTRING_MARGIN) * counts * shift),
        )

    def compute_posterior(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: DiagonalParameters
    ) -> _NormalInverseGamma:
        (counts, sums, squares), prior = statistics, self._get_prior(hyperparameters)
        shift = (sums - prior.mean_weight * reference.mean) / (counts + prior.mean_weight)
        centre = reference.mean + shift
        scatter = (
            squares * (1 + SCATTER_MARGIN)
            + shift * (counts * shift - 2 * sums)
            + prior.mean_weight * centre**2
        )
        return _NormalInverseGamma(
            centre, counts + prior.mean_weight, prior.shape + counts / 2, prior.rate + scatter / 2
        )

    def sample_posterior(self, key: Array, posterior: _NormalInverseGamma) -> DiagonalParameters:
        keys = draws.split_key(key)
        variance = posterior.rate * jnp.exp(-draws.sample_log_gamma(keys[0], posterior.shape))
        noise = draws.sample_normal(keys[1], variance.shape)
        return DiagonalParameters(
            posterior.centre + noise * jnp.sqrt(variance / posterior.mean_weight), variance
        )

    def compute_point_estimate(self, posterior: _NormalInverseGamma) -> DiagonalParameters:
        return DiagonalParameters(posterior.centre, posterior.rate / (posterior.shape - 1))

    def compute_log_marginal(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: DiagonalParameters
    ) -> Array:
        _, mean_weight, shape, rate = self.compute_posterior(hyperparameters, statistics, reference)
        prior = self._get_prior(hyperparameters)
        terms = (
            compute_log_gamma_normaliser(shape, jnp.log(rate)) + jnp.log(prior.mean_weight / mean_weight) / 2
        )
        return (terms - compute_log_gamma_normaliser(prior.shape, jnp.log(prior.rate))).sum(1)

    def update_hypers(
        self, key: Array, components: DiagonalParameters, hypers: HyperparameterState, statistics: Statistics
    ) -> HyperparameterState:
        is_occupied, precision = statistics[0] > MIN_OCCUPIED_SIZE, 1 / components.variance
        terms = jnp.stack(
            [jnp.ones_like(precision), precision, jnp.log(precision), components.mean**2 * precision]
        )
        num_occupied, precision, log_precision, squared_distance = jnp.where(is_occupied, terms, 0).sum(1)
        component_statistics = ComponentStatistics(
            num_occupied,
            precision[:, None, None],
            log_precision.sum(),
            num_occupied.sum(),
            squared_distance.sum(),
        )
        return self.component_prior.update(key, hypers, component_statistics)

    def num_parameters(self, components: DiagonalParameters, sizes: np.ndarray) -> np.ndarray:
        return self.num_channels + self.component_prior.count_covariance_parameters(sizes)

    def describe(self, linear: DiagonalParameters) -> Description:
        return {
            "mean": (("channel",), self.decode(linear.mean)),
            "variance": (("channel",), self.encoding.decode_variance(self._remove_rounding(linear.variance))),
        }
