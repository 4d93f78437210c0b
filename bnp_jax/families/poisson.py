"""The Poisson family for counts: each component has one Gamma-distributed rate per channel."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import Hyperparameter, HyperparameterState, validate_hyperparameter
from bnp_jax.core.special import MIN_CONCENTRATION, compute_lgamma_remainder
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.data import Data
from bnp_jax.distributions import weights
from bnp_jax.families.base import (
    Description,
    Family,
    LogLikelihood,
    compute_channel_means,
    validate_integers,
    validate_numeric,
)
from bnp_jax.families.conjugate import ConjugateEmission, Statistics
from bnp_jax.families.rows import Rows, sum_channels, take_rows
from bnp_jax.families.scaling import broadcast_to_channels

MAX_COUNT = 1_000_000_000
# A count is an outlier if it exceeds this multiple of the median of its channel's positive counts.
_OUTLIER_RATIO = 30
# The prior probability, and the gamma shape, of a rate on the scale of the outliers.
_OUTLIER_PROBABILITY, _OUTLIER_SHAPE = 0.01, 0.25
# The probability of an item in new data that no component explains.
_UNEXPLAINED_PROBABILITY = 1e-9
# At shape 1, the prior's standard deviation is at most this multiple of the channel's.
_MAX_PRIOR_WIDTH = 4
_MAX_SHAPE_FACTOR = 1e8  # that of a constant channel: float32 resolves no narrower prior on a log rate
# Above this rate, the rejection test of `jax.random.poisson` cancels in float32.
_MAX_REJECTION_RATE = 4096.0


class Poisson(Family):
    """Component k draws channel c from Poisson(`rate[k, c]`).

        rate[k, c] ~ Gamma(shape, shape / mean[c])

    If neither argument is given, the prior also adapts to each channel: it narrows where the counts barely
    vary, and outliers such as sentinel values get a mixture component of their own instead of raising `mean`.

    Args:
        shape: the gamma shape. Larger values concentrate the rates around `mean`.
        mean: the prior mean rate, one number or one per channel. The default is the data's mean.
    """

    shape: Hyperparameter | None = None
    mean: float | np.ndarray | None = None

    def __post_init__(self) -> None:
        validate_hyperparameter("shape", self.shape)

    def priors(self) -> dict[str, Hyperparameter]:
        return {"shape": dist.Gamma(2.0, 1.0) if self.shape is None else self.shape}

    def bind(self, data: Data) -> "PoissonEmission":
        validate_numeric("Poisson", data)
        validate_integers("Poisson", data, MAX_COUNT)
        if self.shape is None and self.mean is None:
            return _build_adaptive_emission(data.values)
        default_mean = _compute_prior_mean(data.values)
        return PoissonEmission(
            broadcast_to_channels("mean", self.mean, data, default_mean, require_positive=True),
            np.ones_like(default_mean),
        )


def _compute_prior_mean(counts: np.ndarray) -> np.ndarray:
    """Return the channel means [C] of `counts` [N, C], bounded below by 1 / N."""
    return np.maximum(compute_channel_means(counts), 1 / len(counts))


def _build_adaptive_emission(counts: np.ndarray) -> "PoissonEmission":
    """Return the emission with the default prior for `counts` [N, C]."""
    medians = np.array([np.median(x[x > 0]) if (x > 0).any() else 0 for x in counts.T])
    is_outlier = counts > _OUTLIER_RATIO * medians
    inliers = np.where(is_outlier, np.nan, counts)
    mean = compute_channel_means(inliers)
    # A prior far wider than the data penalises every component for each channel that carries no information.
    max_variance = _MAX_PRIOR_WIDTH**2 * compute_channel_means((inliers - mean) ** 2)
    shape_factor = np.clip(mean**2 / np.maximum(max_variance, MIN_CONCENTRATION), 1, _MAX_SHAPE_FACTOR)
    outlier_mean = compute_channel_means(np.where(is_outlier, counts, np.nan)) if is_outlier.any() else None
    return PoissonEmission(_compute_prior_mean(inliers), shape_factor, outlier_mean)


class _GammaMixture(NamedTuple):
    """The distribution of each rate, as arrays [P, ..., C]: P = 1, or 2 with a component for outliers."""

    shape: Array
    rate: Array
    log_weight: Array  # not normalised in a posterior


class PoissonEmission(ConjugateEmission):
    """Components are log rates [K, C].

    Attributes:
        mean, shape_factor: [C]. A rate has this prior mean, and the gamma shape `shape * shape_factor`.
        outlier_mean: [C], the mean of each channel's outliers or 0; None if no channel has any.
    """

    mean: np.ndarray
    shape_factor: np.ndarray
    outlier_mean: np.ndarray | None = None
    is_log_scale = True

    def rows(self, data: Data) -> Rows:
        validate_integers("Poisson", data, MAX_COUNT)
        return super().rows(data)

    def compute_log_outlier_density(self, rows: Rows) -> np.ndarray:
        """Return discrete Lomax log probabilities [N] for items with a count far above the fitted scale.

        Other items get -inf: on overdispersed channels this could exceed every component's at every item.
        """
        scale = np.maximum(np.maximum(self.mean, 1), 0 if self.outlier_mean is None else self.outlier_mean)
        by_channel = np.log(scale / ((rows.values + scale) * (rows.values + scale + 1)))
        is_observed = True if rows.patterns is None else rows.patterns[rows.pattern_index]
        log_density = np.log(_UNEXPLAINED_PROBABILITY) + np.where(is_observed, by_channel, 0).sum(1)
        return np.where((rows.values > _OUTLIER_RATIO * scale).any(1), log_density, -np.inf)

    def _build_prior(self, hyperparameters: dict[str, Array]) -> _GammaMixture:
        """Return the prior on the rates, as arrays [P, 1, C]."""
        shape = hyperparameters["shape"] * jnp.asarray(self.shape_factor)
        if self.outlier_mean is None:
            mixture_components = [(shape, shape / self.mean, jnp.zeros_like(shape))]
        else:
            probability = jnp.where(self.outlier_mean > 0, _OUTLIER_PROBABILITY, MIN_CONCENTRATION)
            outlier_shape = jnp.full_like(shape, _OUTLIER_SHAPE)
            mixture_components = [
                (shape, shape / self.mean, jnp.log1p(-probability)),
                (
                    outlier_shape,
                    outlier_shape / jnp.maximum(self.outlier_mean, self.mean),
                    jnp.log(probability),
                ),
            ]
        return _GammaMixture(
            *(jnp.stack(arrays)[:, None] for arrays in zip(*mixture_components, strict=True))
        )

    def prior(self, values: dict[str, Array], size: int) -> Array:
        prior, event_shape = self._build_prior(values), (size, len(self.mean))
        if self.outlier_mean is None:
            return weights.sample_log_gamma_sites(
                "rate", jnp.broadcast_to(prior.shape[0], event_shape)
            ) - jnp.log(prior.rate[0])
        shape, rate, log_weight = (jnp.broadcast_to(x[:, 0].T, (*event_shape, 2)) for x in prior)
        mixture = dist.MixtureSameFamily(dist.Categorical(logits=log_weight), dist.Gamma(shape, rate))
        return jnp.log(jnp.maximum(numpyro.sample("rate", mixture.to_event()), MIN_CONCENTRATION))

    def blank(self, size: int) -> Array:
        return jnp.tile(jnp.log(self.mean), (size, 1))

    def log_likelihood(self, components: Array, rows: Rows) -> LogLikelihood:
        def compute_term(
            log_rate: Array, rate: Array, count: Array, inverse_count: Array, log_count: Array
        ) -> Array:
            # Relative to rate = count, so that large counts do not cancel. Close to it, a series is used.
            is_close = jnp.abs(rate - count) < count / 8
            x = jnp.where(is_close, (rate - count) * inverse_count, 0)
            series = x * x * (-1 / 2 + x * (1 / 3 + x * (-1 / 4 + x * (1 / 5 + x * (-1 / 6 + x / 7)))))
            direct = count * (log_rate - log_count) - (rate - count)
            return jnp.where(count < 0, 0, jnp.where(is_close, count * series, direct))

        by_component = jnp.asarray(components), materialize_array(jnp.exp(components))

        def compute_log_likelihood(index: Array) -> Array:
            # A count of -1 marks a missing value.
            count = jnp.where(rows.observed(index), take_rows(rows.values, index).astype(float), -1)
            safe_count = jnp.maximum(count, 1)
            negative_log_peak = jnp.where(
                count > 0, compute_lgamma_remainder(safe_count) + jnp.log(safe_count), 0
            ).sum(1)
            return sum_channels(
                compute_term, by_component, (count, 1 / safe_count, jnp.log(safe_count))
            ) - materialize_array(negative_log_peak)

        return compute_log_likelihood

    def simulate(self, key: Array, components: Array, labels: Array, rows: Rows) -> Array:
        keys, rates = jax.random.split(key), jnp.exp(components)[labels]
        small_counts = jax.random.poisson(keys[0], jnp.minimum(rates, _MAX_REJECTION_RATE))
        # The Cornish-Fisher expansion, whose distribution function is accurate to O(1 / rate).
        normal = draws.sample_normal(keys[1], rates.shape)
        large_counts = jnp.round(rates + (jnp.sqrt(rates) * normal + (normal**2 - 1) / 6))
        return jnp.where(rates > _MAX_REJECTION_RATE, large_counts, small_counts)

    def compute_statistics(self, rows: Rows, index: Array, reference: Array) -> tuple[Array, Array, Array]:
        observed, counts = rows.observed(index).astype(float), take_rows(rows.values, index)
        return observed, observed * counts, observed * (counts - _compute_reference_rate(reference))

    def recentre_statistics(
        self, statistics: Statistics, reference: Array, new_reference: Array
    ) -> Statistics:
        return *statistics[:2], statistics[2] + statistics[0] * (
            _compute_reference_rate(reference) - _compute_reference_rate(new_reference)
        )

    def compute_posterior(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Array
    ) -> _GammaMixture:
        """Return arrays [P, K, C]. The weights sum to the marginal likelihood of each component's channel."""

        def compute_log_normaliser(shape: Array, rate: Array, excess: Array) -> Array:
            expected = rate * _compute_reference_rate(reference)
            is_close = jnp.abs(excess) < expected / 2
            log_ratio = jnp.where(
                is_close, jnp.log1p(jnp.where(is_close, excess / expected, 0)), jnp.log(shape / expected)
            )
            return compute_lgamma_remainder(shape) + shape * log_ratio - excess

        prior = self._build_prior(hyperparameters)
        shape, rate = prior.shape + statistics[1], prior.rate + statistics[0]
        excess = prior.shape - prior.rate * _compute_reference_rate(reference)
        log_evidence = compute_log_normaliser(shape, rate, excess + statistics[2]) - compute_log_normaliser(
            prior.shape, prior.rate, excess
        )
        return _GammaMixture(shape, rate, prior.log_weight + jnp.where(statistics[0] > 0, log_evidence, 0))

    def sample_posterior(self, key: Array, posterior: _GammaMixture) -> Array:
        shape, rate = posterior.shape[0], posterior.rate[0]
        if self.outlier_mean is not None:
            key, subkey = draws.split_key(key)
            is_outlier = _sample_is_outlier(subkey, posterior.log_weight)
            shape, rate = (jnp.where(is_outlier, x[1], x[0]) for x in (posterior.shape, posterior.rate))
        return draws.sample_log_gamma(key, shape) - jnp.log(rate)

    def compute_point_estimate(self, posterior: _GammaMixture) -> Array:
        log_means = jnp.log(posterior.shape / posterior.rate)
        if self.outlier_mean is None:
            return log_means[0]
        return jnp.where(posterior.log_weight[1] > posterior.log_weight[0], log_means[1], log_means[0])

    def compute_log_marginal(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Array
    ) -> Array:
        return functools.reduce(
            jnp.logaddexp, list(self.compute_posterior(hyperparameters, statistics, reference).log_weight)
        ).sum(1)

    def update_hypers(
        self, key: Array, components: Array, hypers: HyperparameterState, statistics: Statistics
    ) -> HyperparameterState:
        prior, is_informative = self._build_prior(hypers.values), statistics[0] > 0
        log_relative = components - jnp.log(prior.shape / prior.rate)
        # A log rate's prior log density is shape * deviance - compute_lgamma_remainder(shape).
        deviance = log_relative - jnp.expm1(log_relative)
        if self.outlier_mean is not None:
            key, subkey = draws.split_key(key)
            log_weight = prior.log_weight + prior.shape * deviance - compute_lgamma_remainder(prior.shape)
            is_informative &= ~_sample_is_outlier(subkey, log_weight)
        total_deviance = jnp.where(is_informative, self.shape_factor * deviance[0], 0).sum()
        num_rates = is_informative.sum(0)

        def compute_log_ratio(old: Array, new: Array) -> Array:
            normaliser = compute_lgamma_remainder(old * self.shape_factor) - compute_lgamma_remainder(
                new * self.shape_factor
            )
            return (num_rates * normaliser).sum() + (new - old) * total_deviance

        return hypers.resample(key, "shape", compute_log_ratio)

    def num_parameters(self, components: Array, sizes: np.ndarray) -> np.ndarray:
        return ((np.exp(components) * sizes[:, None] > 1) & (self.shape_factor < _MAX_SHAPE_FACTOR)).sum(1)

    def coordinates(self, rows: Rows) -> Array:
        return jnp.sqrt(rows.values)  # the variance-stabilising transform

    def describe(self, linear: Array) -> Description:
        return {"rate": (("channel",), linear)}


def _sample_is_outlier(key: Array, log_weight: Array) -> Array:
    """Sample whether each rate [K, C] is from the outlier component, given `log_weight` [2, K, C]."""
    return draws.sample_uniform(key, log_weight.shape[1:]) < jax.nn.sigmoid(log_weight[1] - log_weight[0])


def _compute_reference_rate(reference: Array) -> Array:
    return jnp.exp(jnp.maximum(reference, 0))
