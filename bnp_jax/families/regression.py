"""Gaussian components as conjugate regressions on a constant and `lags` earlier steps.

With no lags this is the full-covariance normal. Shapes: C channels, P = 1 + lags * C regressors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array, lax

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.core.linalg import cholesky, compute_squared_norms, invert_lower, matmul, restrict_matrix
from bnp_jax.core.record import static_field
from bnp_jax.core.scans import scan_steps
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.data import Data
from bnp_jax.families.base import Description, LogLikelihood
from bnp_jax.families.conjugate import MIN_OCCUPIED_SIZE, RECENTRING_MARGIN, Statistics, count_components
from bnp_jax.families.gaussian_priors import ComponentStatistics, build_bartlett, sample_bartlett_sites
from bnp_jax.families.rows import Rows, compute_chunk_size, sum_by_block, sum_channels, take_rows
from bnp_jax.families.scaling import SCATTER_MARGIN, StandardisedEmission, compute_log_gamma_normaliser

MAX_REGRESSORS = 2_000
MAX_PATTERN_CELLS = 1 << 28
_SMOOTHING_WINDOW = 21
# From this many regressors and channels, sums over items are faster as matrix products.
_MIN_MATMUL_WIDTH = 16


class RegressionParameters(NamedTuple):
    coefficients: Array  # [K, P, C]
    covariance: Array  # [K, C, C]


class _MatrixNormalInverseWishart(NamedTuple):
    centre: Array  # [K, P, C]
    root_variance: Array  # [K, P, P], of the coefficients' rows
    scatter: Array  # [K, C, C]
    covariance_weight: Array  # [K], in items: the degrees of freedom minus (C + 1)


class RegressionEmission(StandardisedEmission):
    """A matrix-normal-inverse-Wishart prior on each component."""

    lags: int = static_field()

    def __post_init__(self) -> None:
        if max(self.lags, 1) * self.num_channels > MAX_REGRESSORS:
            raise ValueError(
                f"{self.num_channels:,} channels at {max(self.lags, 1)} step(s) exceed the limit of "
                f"{MAX_REGRESSORS:,} for a full covariance: use fewer lags, or Normal(covariance='diagonal')"
            )

    @property
    def memory(self) -> int:
        return self.lags

    @property
    def _prior_mean(self) -> np.ndarray:
        """The coefficients [P, C] of a random walk; zero without lags."""
        return np.eye(1 + self.lags * self.num_channels, self.num_channels, k=-1)

    @property
    def _prior_precision(self) -> np.ndarray:
        """The precision [P] of each regressor, in units of `mean_weight`.

        All lags together have the same prior variance as the constant.
        """
        return np.append(1.0, np.full(self.lags * self.num_channels, self.lags * self.num_channels))

    def _build_rows(self, data: Data, values: np.ndarray) -> Rows:
        rows = super()._build_rows(data, values)
        if self.lags == 0 or rows.incomplete_indices is None:
            return rows
        # Missing steps are read as lags, so they are initialised by interpolation.
        interpolated = pd.DataFrame(values).interpolate(limit_direction="both")
        return rows._replace(values=interpolated.fillna(0.0).to_numpy())

    def check_size(self, rows: Rows, size: int) -> None:
        if (
            self.lags == 0
            and rows.has_partial_items
            and rows.patterns.size * self.num_channels * size > MAX_PATTERN_CELLS
        ):
            raise ValueError(
                f"{len(rows.patterns):,} different sets of missing channels are too many for a full "
                f"covariance at {size} slots: use Normal(covariance='diagonal') or a smaller max_components"
            )

    def _build_regressors(self, values: Array, index: Array) -> Array:
        lagged = [take_rows(values, jnp.maximum(index - lag, 0)) for lag in range(1, self.lags + 1)]
        return jnp.concatenate([jnp.ones((len(index), 1)), *lagged], 1)

    def _compute_residuals(self, coefficients: Array, values: Array, index: Array) -> Array:
        """Return the residuals [n, C] of the items `index` under `coefficients` [n, P, C]."""
        return take_rows(values, index) - (
            self._build_regressors(values, index)[..., None] * coefficients
        ).sum(1)

    def _transform_noise(
        self, centre: Array, root_variance: Array, scatter: Array, bartlett: Array, location: Array
    ) -> RegressionParameters:
        root = matmul(cholesky(scatter), invert_lower(bartlett).mT)
        return RegressionParameters(
            centre + matmul(root_variance, matmul(location, root.mT)), matmul(root, root.mT)
        )

    def _compute_degrees_of_freedom(self, covariance_weight: Array) -> Array:
        """Return the degrees of freedom [K, C] of the chi-squared variables in the Bartlett decomposition."""
        return covariance_weight[:, None] + self.num_channels + 1.0 - jnp.arange(self.num_channels)

    def prior(self, values: dict[str, Array], size: int) -> RegressionParameters:
        prior = self.component_prior.get_parameters(
            values | self.component_prior.sample_shared(values["spread"])
        )
        degrees_of_freedom = jnp.full(size, self.num_channels + 1 + prior.covariance_weight)
        bartlett = sample_bartlett_sites("", degrees_of_freedom, self.num_channels)
        location = numpyro.sample(
            "location", dist.Normal().expand([size, *self._prior_mean.shape]).to_event()
        )
        root_variance = jnp.diag(lax.rsqrt(prior.mean_weight * self._prior_precision))
        return self._transform_noise(
            jnp.asarray(self._prior_mean), root_variance, prior.scatter, bartlett, location
        )

    def blank(self, size: int) -> RegressionParameters:
        return RegressionParameters(
            jnp.tile(self._prior_mean, (size, 1, 1)), jnp.tile(jnp.eye(self.num_channels), (size, 1, 1))
        )

    def log_likelihood(self, components: RegressionParameters, rows: Rows) -> LogLikelihood:
        # With lags, missing values are imputed instead: later steps depend on them.
        by_pattern = self.lags == 0 and rows.has_partial_items
        channel_mask = (
            jnp.asarray(rows.patterns)[:, None] if by_pattern else jnp.ones(self.num_channels, bool)
        )
        log_normaliser = -0.5 * jnp.log(2 * jnp.pi) - jnp.log(self.encoding.scale)
        whitening = invert_lower(cholesky(restrict_matrix(components.covariance, channel_mask)))
        log_peak = jnp.where(
            channel_mask, jnp.log(jnp.diagonal(whitening, 0, -2, -1)) + log_normaliser, 0
        ).sum(-1)
        # The rounding term belongs to the item with its missing channels filled in.
        unrestricted = invert_lower(cholesky(components.covariance)) if by_pattern else whitening
        half_precision = (unrestricted**2).sum(1) / 2
        whitening = whitening * channel_mask[..., None, :]
        # Maps [regressors, value] to the whitened residual: [..., K, C, P + C].
        transform = jnp.concatenate([-matmul(whitening, components.coefficients.mT), whitening], -1)

        def compute_rounding_term(index: Array) -> Array:
            """Return the expected loss of log density [K, n] over the rounding intervals of the values."""
            return sum_channels(jnp.multiply, (half_precision,), (take_rows(rows.rounding_variance, index),))

        def compute_log_likelihood(index: Array) -> Array:
            value = take_rows(rows.values, index)
            features = jnp.concatenate([self._build_regressors(rows.values, index), value], 1)
            rounding = 0 if rows.rounding_variance is None else compute_rounding_term(index)
            if by_pattern:
                pattern_index = take_rows(rows.pattern_index, index)
                whitened = (take_rows(transform, pattern_index) * features[:, None, None]).sum(-1)
                return (take_rows(log_peak, pattern_index) - 0.5 * (whitened**2).sum(-1)).T - rounding
            log_density = (
                log_peak[:, None]
                - 0.5 * compute_squared_norms(transform, materialize_array(features.T))
                - rounding
            )
            if self.lags == 0:
                return jnp.where(rows.observed(index)[:, 0], log_density, 0)
            return jnp.where(
                take_rows(rows.position, index) < self.lags,
                (log_normaliser - value**2 / 2).sum(1),
                log_density,
            )

        return compute_log_likelihood

    def simulate(self, key: Array, components: RegressionParameters, labels: Array, rows: Rows) -> Array:
        """Sample as `Emission.simulate` does. An item at a negative position keeps its value, as history."""
        if self.rounding_variance is None:
            root = cholesky(components.covariance)
        else:
            root = self._compute_recorded_root(components.covariance, jnp)

        def simulate_step(history: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
            label, position, existing_value, noise = item
            mean = matmul(jnp.append(1.0, history), take_rows(components.coefficients, label))
            value = jnp.where(position < self.lags, noise, mean + matmul(root[label], noise))
            value = jnp.where(position < 0, existing_value, value)
            return jnp.append(value, history)[: len(history)], value

        items = (labels, rows.position, rows.values, draws.sample_normal(key, rows.values.shape))
        return scan_steps(simulate_step, jnp.zeros(self.lags * self.num_channels), items)

    def _is_informative(self, rows: Rows, index: Array) -> Array:
        """Return whether each item in `index` [n] contributes to its component's statistics."""
        return take_rows(rows.position, index) >= self.lags if self.lags else rows.observed(index).any(1)

    def compute_statistics(
        self, rows: Rows, index: Array, reference: RegressionParameters
    ) -> tuple[Array, Array, Array]:
        mask = self._is_informative(rows, index)[:, None]
        regressors = mask * self._build_regressors(rows.values, index)
        residuals = mask * self._compute_residuals(reference.coefficients, rows.values, index)
        squares = residuals[..., None] * residuals[:, None]
        if rows.rounding_variance is not None:
            squares += (mask * take_rows(rows.rounding_variance, index))[:, None] * jnp.eye(self.num_channels)
        return (
            regressors[..., None] * regressors[:, None],
            regressors[..., None] * residuals[:, None],
            squares,
        )

    def _sum_member_statistics(
        self, rows: Rows, index: Array, is_member: Array, coefficients: Array
    ) -> Statistics:
        """Sum the statistics of the items `index` [n] that `is_member` marks, centred on `coefficients`."""
        mask = (is_member & self._is_informative(rows, index))[:, None]
        regressors = mask * self._build_regressors(rows.values, index)
        residuals = mask * take_rows(rows.values, index) - matmul(regressors, coefficients)
        squares = matmul(residuals.T, residuals)
        if rows.rounding_variance is not None:
            squares += jnp.diag((mask * take_rows(rows.rounding_variance, index)).sum(0))
        return matmul(regressors.T, regressors), matmul(regressors.T, residuals), squares

    def sum_statistics(self, rows: Rows, labels: Array, reference: RegressionParameters) -> Statistics:
        if sum(self._prior_mean.shape) < _MIN_MATMUL_WIDTH or is_tuned_for_gpu():
            return super().sum_statistics(rows, labels, reference)
        return sum_by_block(
            lambda index, is_member, label: self._sum_member_statistics(
                rows, index, is_member, take_rows(reference.coefficients, label)
            ),
            labels,
            count_components(reference),
        )

    def add_statistics(
        self, statistics: Statistics, rows: Rows, index: Array, labels: Array, reference: RegressionParameters
    ) -> Statistics:
        if sum(self._prior_mean.shape) < _MIN_MATMUL_WIDTH or count_components(reference) > 2:
            return super().add_statistics(statistics, rows, index, labels, reference)
        is_member = labels == jnp.arange(count_components(reference))[:, None]
        terms = jax.vmap(partial(self._sum_member_statistics, rows, index))(is_member, reference.coefficients)
        return jax.tree.map(jnp.add, statistics, terms)

    def recentre_statistics(
        self, statistics: Statistics, reference: RegressionParameters, new_reference: RegressionParameters
    ) -> Statistics:
        (gram, cross, squares), shift = statistics, reference.coefficients - new_reference.coefficients
        gram_shift, cross_shift = matmul(gram, shift), matmul(shift.mT, cross)
        squares += (
            cross_shift
            + cross_shift.mT
            + matmul(shift.mT, gram_shift) * (1 + RECENTRING_MARGIN * jnp.eye(self.num_channels))
        )
        return gram, cross + gram_shift, squares

    def compute_posterior(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: RegressionParameters
    ) -> _MatrixNormalInverseWishart:
        prior = self.component_prior.get_parameters(hyperparameters)
        (gram, cross, squares), ridge = statistics, prior.mean_weight * self._prior_precision
        offset = reference.coefficients - self._prior_mean
        root_variance = invert_lower(cholesky(gram + jnp.diag(ridge))).mT
        shift = matmul(root_variance, matmul(root_variance.mT, cross - ridge[:, None] * offset))
        offset, identity = offset + shift, jnp.eye(self.num_channels)
        explained = matmul(shift.mT, cross - matmul(gram, shift) / 2)
        scatter = squares * (1 + SCATTER_MARGIN * identity) - explained - explained.mT
        scatter += prior.scatter + matmul(offset.mT * ridge, offset)
        return _MatrixNormalInverseWishart(
            reference.coefficients + shift, root_variance, scatter, prior.covariance_weight + gram[:, 0, 0]
        )

    def sample_posterior(self, key: Array, posterior: _MatrixNormalInverseWishart) -> RegressionParameters:
        keys, (max_components, num_regressors, num_channels) = draws.split_key(key), posterior.centre.shape
        chi_squared = 2 * jnp.exp(
            draws.sample_log_gamma(keys[0], self._compute_degrees_of_freedom(posterior.covariance_weight) / 2)
        )
        noise = draws.sample_normal(keys[1], (max_components, num_channels + num_regressors, num_channels))
        bartlett = build_bartlett(chi_squared, noise[:, :num_channels])
        return self._transform_noise(*posterior[:3], bartlett, noise[:, num_channels:])

    def compute_point_estimate(self, posterior: _MatrixNormalInverseWishart) -> RegressionParameters:
        return RegressionParameters(
            posterior.centre, posterior.scatter / posterior.covariance_weight[:, None, None]
        )

    def build_predictor(
        self, hyperparameters: dict[str, Array], rows: Rows, reference: RegressionParameters
    ) -> Callable[[Statistics, Array], Array]:
        # Imputed channels are treated as observed, which saves a factorisation per missingness pattern.
        # The rounding term is nearly the same in every component, so a proposal can omit it.
        patterns = None if rows.patterns is None else rows.patterns.any(1, keepdims=True)
        return super().build_predictor(
            hyperparameters, rows._replace(patterns=patterns, rounding_variance=None), reference
        )

    def compute_log_marginal(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: RegressionParameters
    ) -> Array:
        posterior = self.compute_posterior(hyperparameters, statistics, reference)
        prior = self.component_prior.get_parameters(hyperparameters)
        # The last row is the prior.
        root = cholesky(jnp.concatenate([posterior.scatter, prior.scatter]))
        log_scatter = 2 * jnp.log(jnp.diagonal(root, 0, 1, 2))
        shape = (
            self._compute_degrees_of_freedom(jnp.append(posterior.covariance_weight, prior.covariance_weight))
            / 2
        )
        terms = compute_log_gamma_normaliser(shape, log_scatter - np.log(2))
        log_normaliser = (terms - np.arange(self.num_channels) / 2 * log_scatter).sum(1)
        shrinkage = jnp.diagonal(posterior.root_variance, 0, 1, 2) * jnp.sqrt(
            prior.mean_weight * self._prior_precision
        )
        return self.num_channels * jnp.log(shrinkage).sum(1) + log_normaliser[:-1] - log_normaliser[-1]

    def update_hypers(
        self,
        key: Array,
        components: RegressionParameters,
        hypers: HyperparameterState,
        statistics: Statistics,
    ) -> HyperparameterState:
        is_occupied = (statistics[0][:, 0, 0] > MIN_OCCUPIED_SIZE)[:, None, None]
        whitening = jnp.where(is_occupied, invert_lower(cholesky(components.covariance)), 0)
        shift = matmul(whitening, (components.coefficients - self._prior_mean).mT)
        stacked = whitening.reshape(1, -1, self.num_channels)
        component_statistics = ComponentStatistics(
            is_occupied.sum()[None],
            matmul(stacked.mT, stacked),
            2 * jnp.log(jnp.diagonal(jnp.where(is_occupied, whitening, 1), 0, 1, 2)).sum(),
            is_occupied.sum() * float(self._prior_mean.size),
            (shift**2 * self._prior_precision).sum(),
        )
        return self.component_prior.update(key, hypers, component_statistics)

    def impute(self, key: Array, components: RegressionParameters, rows: Rows, labels: Array) -> Array:
        if rows.incomplete_indices is None or not (self.lags or rows.has_partial_items):
            return rows.values
        whitening = invert_lower(cholesky(components.covariance))

        def impute_item(values: Array, item: Array, noise: Array) -> Array:
            """Return the value of `item`, with its missing channels sampled from their full conditional."""
            is_initial = take_rows(rows.position, item) < self.lags
            precision, gradient = is_initial * jnp.eye(self.num_channels), is_initial * values[item]
            for lag in range(self.lags + 1):  # the item's own step, then each step that reads it
                step = jnp.minimum(item + lag, len(values) - 1)
                position, label = take_rows(rows.position, step), take_rows(labels, step)
                is_dependent = (position == take_rows(rows.position, item) + lag) & (position >= self.lags)
                coefficients = take_rows(components.coefficients, label)
                slope = (
                    -coefficients[1 + (lag - 1) * self.num_channels :][: self.num_channels].T
                    if lag
                    else jnp.eye(self.num_channels)
                )
                slope = is_dependent * matmul(whitening[label], slope)
                whitened = matmul(
                    whitening[label], self._compute_residuals(coefficients[None], values, step[None])[0]
                )
                precision, gradient = precision + matmul(slope.T, slope), gradient + matmul(whitened, slope)
            is_missing = ~rows.observed(item[None])[0]
            root = invert_lower(cholesky(restrict_matrix(precision, is_missing)))
            return values[item] + is_missing * matmul(
                noise * is_missing - matmul(root, gradient * is_missing), root
            )

        def impute_phase(phase: Array, values: Array) -> Array:
            # Items more than `lags` apart are independent given the rest.
            imputed = lax.map(
                lambda args: impute_item(values, *args),
                (rows.incomplete_indices, noise),
                batch_size=batch_size,
            )
            is_in_phase = rows.incomplete_indices % (self.lags + 1) == phase
            return values.at[jnp.where(is_in_phase, rows.incomplete_indices, len(values))].set(
                imputed, mode="drop"
            )

        noise = draws.sample_normal(key, (len(rows.incomplete_indices), self.num_channels))
        # An item's factorisation allocates a few dozen copies of its precision matrix.
        batch_size = compute_chunk_size(len(noise), 32 * self._prior_mean.size * self.num_channels, 512)
        return lax.fori_loop(0, self.lags + 1, impute_phase, jnp.asarray(rows.values))

    def coordinates(self, rows: Rows) -> Array:
        if self.lags == 0:
            return rows.values

        def compute_moving_average(values: Array) -> Array:
            return (
                lax.reduce_window(values, 0.0, lax.add, (_SMOOTHING_WINDOW, 1), (1, 1), "SAME")
                / _SMOOTHING_WINDOW
            )

        # Dynamics are identifiable only over a window. Single values would cluster by phase instead.
        values = jnp.asarray(rows.values)
        differences = jnp.where(rows.position[:, None] > 0, values - jnp.roll(values, 1, 0), 0)
        return jnp.hstack(
            [compute_moving_average(values), jnp.log(compute_moving_average(jnp.abs(differences)) + 1e-3)]
        )

    def num_parameters(self, components: RegressionParameters, sizes: np.ndarray) -> np.ndarray:
        return self._prior_mean.size + self.component_prior.count_covariance_parameters(sizes)

    def describe(self, linear: RegressionParameters) -> Description:
        recorded = np.asarray(linear.covariance)
        if np.any(self.rounding_variance):
            root = self._compute_recorded_root(recorded, np)
            recorded = root @ root.mT
        covariance = (("channel", "channel_2"), self.encoding.decode_covariance(recorded))
        at_centre = self.decode(linear.coefficients[:, 0])
        if self.lags == 0:
            return {"mean": (("channel",), at_centre), "covariance": covariance}
        slopes = np.asarray(linear.coefficients)[:, 1:].reshape(
            -1, self.lags, self.num_channels, self.num_channels
        )
        slopes = self.encoding.decode_slopes(slopes.swapaxes(2, 3))
        centre = self.decode(np.zeros(self.num_channels))
        return {
            "intercept": (("channel",), at_centre - (slopes * centre).sum((1, 3))),
            "coefficients": (("lag", "channel", "channel_2"), slopes),
            "covariance": covariance,
        }

    def _compute_recorded_root(self, covariance: Any, xp: Any) -> Any:
        """Return square roots [K, C, C] of the recorded values' covariances, using the array module `xp`."""
        deviation = xp.sqrt(xp.diagonal(covariance, 0, 1, 2))[..., None]
        scaled = (covariance - xp.diag(self.rounding_variance)) / deviation / deviation.mT
        eigenvalues, eigenvectors = xp.linalg.eigh(scaled)
        return deviation * eigenvectors * xp.sqrt(xp.maximum(eigenvalues, 0))[:, None]
