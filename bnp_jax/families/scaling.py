"""Base classes of the Gaussian families: their prior, and standardised channels that are safe in float32."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bnp_jax.core.hyperparameters import Hyperparameter, Hyperparameters, validate_hyperparameter
from bnp_jax.core.special import compute_lgamma_remainder
from bnp_jax.data import Data
from bnp_jax.data.matching import align_to_columns
from bnp_jax.families import ties
from bnp_jax.families.base import Family, validate_numeric, validate_values
from bnp_jax.families.conjugate import ConjugateEmission
from bnp_jax.families.encoding import Encoding, build_robust_encoding, compute_moments
from bnp_jax.families.gaussian_priors import GaussianPrior, HierarchicalPrior, IsotropicPrior
from bnp_jax.families.rows import Rows

MAX_STANDARD_SCORE = 1e9
# Sums of squares are increased by this fraction, so that rounding cannot make a scatter negative.
SCATTER_MARGIN = 1e-6
_NUM_INITIAL_COMPONENTS = 20
# The resolution, in scales, of data in which every column is constant.
_CONSTANT_RESOLUTION = 1e-3
# Rounding variances below this are lost in float32, so they are not stored.
_MIN_ROUNDING_VARIANCE = 1e-14
# So small that it matters only for an item about seven standard deviations from every component.
_OUTLIER_PROBABILITY = 1e-9


def broadcast_to_channels(
    name: str, value: Any, data: Any, default: np.ndarray, *, require_positive: bool
) -> Any:
    """Return `value` as one finite number per column of `data`, or `default` [C] if it is None."""
    if value is None:
        return default
    value = align_to_columns(value, data.columns, name)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        value = jnp.asarray(value)  # under jit, a list holds one tracer per channel
    if np.shape(value) not in ((), default.shape):
        raise ValueError(f"{name} must be one number or {len(default)}, but has shape {np.shape(value)}")
    if isinstance(value, jax.core.Tracer):
        return value + np.zeros_like(default)
    broadcast = np.asarray(value, float) + np.zeros_like(default)
    if not np.isfinite(broadcast).all() or (require_positive and (broadcast <= 0).any()):
        raise ValueError(f"{name} must be finite{' and positive' * require_positive}, got {value}")
    return broadcast


class GaussianFamily(Family):
    """The base class of `Normal` and `AutoRegressive`.

    Args:
        spread: a component's expected noise variance, as a fraction of `scale ** 2`. If it is omitted, the
            prior is hierarchical and handles rounding, ties and outliers. A number or a prior selects the
            isotropic prior, which treats every value as exact.
        loc: the centre of the prior, one number or one per channel. The default is the data's mean.
        scale: the width of the prior, likewise. The default is the data's standard deviation. Under the
            hierarchical prior, both defaults exclude outliers.
    """

    _: KW_ONLY
    spread: Hyperparameter | None = None
    loc: float | np.ndarray | None = None
    scale: float | np.ndarray | None = None

    def __post_init__(self) -> None:
        validate_hyperparameter("spread", self.spread)

    def priors(self) -> dict[str, Hyperparameter]:
        return {"spread": dist.LogUniform(1e-6, 1.0) if self.spread is None else self.spread}

    def _build_emission_fields(self, data: Data, is_diagonal: bool) -> tuple[Encoding, GaussianPrior, Any]:
        """Return the fields of a `StandardisedEmission` for `data`."""
        validate_numeric(type(self).__name__, data)
        if self.spread is not None:
            encoding = self._override_moments(Encoding(*compute_moments(data.values)), data)
            return encoding, IsotropicPrior(*_get_block_shape(encoding, is_diagonal)), None
        columns = [ties.find_distinct_values(column) for column in data.values.T]
        encoding = build_robust_encoding(data.values, [distinct for distinct, _ in columns])
        encoding = self._override_moments(encoding, data)
        resolution = encoding.select_channels(
            np.array([ties.estimate_resolution(*histogram) for histogram in columns])
        )
        is_constant = max(len(distinct) for distinct, _ in columns) < 2
        rounding = ties.compute_rounding_variance(
            resolution / encoding.scale + is_constant * _CONSTANT_RESOLUTION
        )
        variance = (self._estimate_initial_variance(len(rounding)) + rounding).reshape(
            _get_block_shape(encoding, is_diagonal)
        )
        return encoding, HierarchicalPrior.from_variance(variance, data.num_items), rounding

    def _estimate_initial_variance(self, num_channels: int) -> float:
        """Estimate a standardised channel's variance within an initial component, as after k-means."""
        return _NUM_INITIAL_COMPONENTS ** (-2 / num_channels)

    def _override_moments(self, encoding: Encoding, data: Data) -> Encoding:
        """Return `encoding` with its `loc` and `scale` replaced by those of this family that are not None."""
        for name in "loc", "scale":
            if (override := getattr(self, name)) is not None:
                values = broadcast_to_channels(
                    name, override, data, np.zeros(data.values.shape[1]), require_positive=name == "scale"
                )
                encoding = encoding.replace(**{name: encoding.select_channels(values)})
        return encoding


def _get_block_shape(encoding: Encoding, is_diagonal: bool) -> tuple[int, int]:
    return (len(encoding.loc), 1) if is_diagonal else (1, len(encoding.loc))


class StandardisedEmission(ConjugateEmission):
    """An emission that works on the C channels of `encoding`.

    Attributes:
        rounding_variance: [C], from each channel's resolution; None to treat every value as exact.
    """

    encoding: Encoding
    component_prior: GaussianPrior
    rounding_variance: Any

    @property
    def num_channels(self) -> int:
        return len(self.encoding.loc)

    def encode(self, values: Any) -> Any:
        return self.encoding.encode(values)

    def decode(self, values: Any) -> Any:
        return self.encoding.decode(values)

    def shared(self) -> Hyperparameters:
        return self.component_prior.init_shared()

    def compute_log_shared_prior(self, hyperparameters: Hyperparameters) -> Array:
        return self.component_prior.compute_log_shared_prior(hyperparameters)

    def rows(self, data: Data) -> Rows:
        return self._build_rows(data, self._encode_and_validate(data))

    def build_training_rows(self, data: Data) -> Rows:
        if not np.any(self.rounding_variance):  # any equal values would have given a channel a resolution
            return self.rows(data)
        values = self._encode_and_validate(data)
        # A duplicate step is still read by the steps after it, so it must stay observed.
        source_index = None if self.memory else ties.find_source_rows(values)
        if source_index is not None:
            values[source_index != np.arange(len(source_index))] = np.nan
        widths = np.column_stack([ties.compute_point_mass_widths(column) for column in values.T])
        variance = np.maximum(ties.compute_rounding_variance(widths), self.rounding_variance)
        variance = (
            np.where(np.isnan(values), 0, variance) if variance.max() > _MIN_ROUNDING_VARIANCE else None
        )
        return self._build_rows(data, values)._replace(rounding_variance=variance, source_index=source_index)

    def compute_log_outlier_density(self, rows: Rows) -> np.ndarray:
        """Return the log [N] of independent Cauchy densities times the probability of an outlier."""
        by_channel = -np.log1p(np.square(rows.values)) - np.log(np.pi * np.asarray(self.encoding.scale))
        # With lags, a component's density includes the imputed channels.
        is_observed = True if rows.patterns is None or self.memory else rows.patterns[rows.pattern_index]
        return np.log(_OUTLIER_PROBABILITY) + np.where(is_observed, by_channel, 0).sum(1)

    def _encode_and_validate(self, data: Data) -> np.ndarray:
        values, is_out_of_range = self.encode(data.values), np.zeros_like(data.values, bool)
        is_out_of_range[:, self.encoding.select_channels(np.arange(len(is_out_of_range.T)))] = (
            np.abs(values) > MAX_STANDARD_SCORE
        )
        validate_values(
            "This family", data, is_out_of_range, f"values within {MAX_STANDARD_SCORE:g} scales of loc"
        )
        return values

    def _build_rows(self, data: Data, values: np.ndarray) -> Rows:
        """Build rows from the encoded `values` [N, C], in which NaN marks a missing value."""
        return Rows.from_data(data, np.nan_to_num(values), np.isnan(values))


def compute_log_gamma_normaliser(shape: Array, log_rate: Array) -> Array:
    """Return lgamma(shape) - shape * log_rate + shape, without cancellation in float32."""
    return compute_lgamma_remainder(shape) - shape * (log_rate - jnp.log(shape))
