"""Priors on q [R, T], the multiplier or thinning probability of region r at time t.

They are defined on the `field`: log q for a mixed measure, and logit q for a thinned one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.stats import norm

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import (
    Hyperparameter,
    HyperparameterState,
    get_initial_value,
    is_learned,
    is_traced,
    validate_hyperparameter,
)
from bnp_jax.core.record import Record, static_field

# The log of a multiplier of zero: 1e-30.
LOG_ABSENT = -69.0
# The gap before the first time and after the last.
_INFINITE_GAP = 1e15


class Smooth(Record):
    """A prior on q under which nearby times are more strongly correlated.

    Each region's log q (MNRM) or logit q (TNRM) is an Ornstein-Uhlenbeck process in time, of mean zero.

    Args:
        range: the distance, in typical gaps between periods, at which correlation falls to 1 / e.
        scale: the process's standard deviation.
    """

    range: Hyperparameter | None = None
    scale: Hyperparameter | None = None

    def __post_init__(self) -> None:
        validate_hyperparameter("range", self.range)
        validate_hyperparameter("scale", self.scale)

    def get_priors(self) -> dict[str, Hyperparameter]:
        return {
            "q_range": dist.LogNormal(np.log(5.0), 1.5) if self.range is None else self.range,
            "q_scale": dist.LogNormal(0.0, 0.7) if self.scale is None else self.scale,
        }


def validate_q(q: Any, is_thinned: bool) -> None:
    """Raise unless `q` is None, `Smooth`, a scalar prior, a number or a matrix, within the valid range."""
    if q is None or isinstance(q, Smooth) or is_traced(q):
        return
    if is_learned(q):
        return validate_hyperparameter("q", q, upper_bound=1.0 if is_thinned else np.inf)
    array, upper_bound = np.asarray(q), 1.0 if is_thinned else 1e12
    if array.dtype.kind not in "biuf" or array.ndim not in (0, 2):
        raise TypeError(f"q must be a number, a [region, time] array, a prior, Smooth() or None, got {q!r}")
    if (is_invalid := ~((array >= 0) & (array <= upper_bound))).any():
        index = np.argwhere(is_invalid)[0].tolist() or ""
        raise ValueError(f"q must lie from 0 to {upper_bound:g}, but q{index} is {array[is_invalid][0]}")
    if (is_empty := ~np.atleast_2d(array).any(0)).any():
        raise ValueError(f"q is zero in every region at time {is_empty.argmax()}, which leaves it no measure")


def unconstrain_q(q: Any, is_thinned: bool) -> Array:
    """Return the field of `q`: logit q if `is_thinned`, else log q, clipped to finite values."""
    q = jnp.asarray(q, float)
    return jnp.clip(jnp.log(q) - (jnp.log1p(-q) if is_thinned else 0), LOG_ABSENT, -LOG_ABSENT)


class Neighbours(NamedTuple):
    """The positions of n times in a grid, as distances, since float32 cannot resolve the times themselves."""

    right_index: Any  # [n], the index of the first grid time that is not earlier; the grid's length if none
    left_distance: Any  # [n], the distance from the grid time at `right_index - 1`
    right_distance: Any  # [n], the distance to the grid time at `right_index`


def find_neighbours(grid: np.ndarray, times: np.ndarray, unit: float) -> Neighbours:
    """Find the neighbours of `times` [n] in an increasing `grid` [T], with distances in units of `unit`."""
    right_index, edges = np.searchsorted(grid, times), np.concatenate([[-np.inf], grid, [np.inf]])
    left_distance, right_distance = np.minimum(
        np.array([times - edges[right_index], edges[right_index + 1] - times]) / unit, _INFINITE_GAP
    )
    return Neighbours(right_index, left_distance, right_distance)


class FieldPrior(Record, ABC):
    """A prior on the field, of `shape` = (R, T).

    Attributes:
        has_anchor: whether a finite thinned measure thins its remainders too, except the last, the anchor.
            Otherwise q scales them, and their time-varying weights compete with the atoms for components.
    """

    is_thinned: bool = static_field()
    shape: tuple[int, int] = static_field()
    has_anchor: bool = static_field(default=False, kw_only=True)

    @abstractmethod
    def sample_sites(self, hyperparameters: dict[str, Array]) -> Array:
        """Sample the field from NumPyro sites."""

    @abstractmethod
    def init_field(self) -> Array:
        """Return an initial field in the prior's support."""

    @abstractmethod
    def sample_off_grid(
        self, key: Array, hyperparameters: dict[str, Array], field: Array, times: Neighbours
    ) -> Array:
        """Sample the field [R, n] at n `times` off the grid, independently given the `field` on the grid."""


class FixedFieldPrior(FieldPrior):
    q: Any

    def sample_sites(self, hyperparameters: dict[str, Array]) -> Array:
        return self.init_field()

    def init_field(self) -> Array:
        return unconstrain_q(self.q, self.is_thinned) + jnp.zeros(self.shape)

    def sample_off_grid(
        self, key: Array, hyperparameters: dict[str, Array], field: Array, times: Neighbours
    ) -> Array:
        if np.ndim(self.q):
            raise ValueError("q was fixed at the fitted times only, so other times have no weights")
        return jnp.tile(field[:, :1], len(times.right_index))


class LearnedFieldPrior(FieldPrior):
    @abstractmethod
    def compute_log_density(self, hyperparameters: dict[str, Array], field: Array) -> Array:
        """Return the log density [R] of each region's row of `field`."""

    @abstractmethod
    def build_conditional(
        self, hyperparameters: dict[str, Array], field: Array, time: Array
    ) -> Callable[[Array], Array]:
        """Return the unnormalised log density function [R] of column `time`, given the other columns."""

    def update_hyperparameters(
        self, key: Array, hypers: HyperparameterState, field: Array
    ) -> HyperparameterState:
        """Update the prior's own hyperparameters given `field`."""
        return hypers


class IndependentFieldPrior(LearnedFieldPrior):
    prior: dist.Distribution

    def sample_sites(self, hyperparameters: dict[str, Array]) -> Array:
        return unconstrain_q(numpyro.sample("q", self.prior.expand(self.shape).to_event(2)), self.is_thinned)

    def init_field(self) -> Array:
        return jnp.full(self.shape, unconstrain_q(get_initial_value(self.prior, 0.5), self.is_thinned))

    def _compute_entry_log_density(self, field: Array) -> Array:
        q = jax.nn.sigmoid(field) if self.is_thinned else jnp.exp(field)
        log_jacobian = jax.nn.log_sigmoid(field) + jax.nn.log_sigmoid(-field) if self.is_thinned else field
        is_valid = self.prior.support(q) & (jnp.abs(unconstrain_q(q, self.is_thinned)) < -LOG_ABSENT)
        return jnp.where(is_valid, self.prior.log_prob(q) + log_jacobian, -jnp.inf)

    def compute_log_density(self, hyperparameters: dict[str, Array], field: Array) -> Array:
        return self._compute_entry_log_density(field).sum(1)

    def build_conditional(
        self, hyperparameters: dict[str, Array], field: Array, time: Array
    ) -> Callable[[Array], Array]:
        return self._compute_entry_log_density

    def sample_off_grid(
        self, key: Array, hyperparameters: dict[str, Array], field: Array, times: Neighbours
    ) -> Array:
        return unconstrain_q(self.prior.sample(key, (len(field), len(times.right_index))), self.is_thinned)


class OrnsteinUhlenbeck(LearnedFieldPrior):
    gaps: Any  # [T - 1], between consecutive times

    def _compute_transition(self, hyperparameters: dict[str, Array], gaps: Array) -> tuple[Array, Array]:
        """Return the correlation and the innovation standard deviation across `gaps`."""
        decay = jnp.maximum(gaps, 1e-6) / hyperparameters["q_range"]
        return jnp.exp(-decay), hyperparameters["q_scale"] * jnp.sqrt(-jnp.expm1(-2 * decay))

    @property
    def _padded_gaps(self) -> Array:
        """The gaps [T + 1] before each time and after the last. The outer two are effectively infinite."""
        return jnp.pad(jnp.asarray(self.gaps), 1, constant_values=_INFINITE_GAP)

    def sample_sites(self, hyperparameters: dict[str, Array]) -> Array:
        noise = numpyro.sample("q_noise", dist.Normal().expand(self.shape).to_event(2))
        expanded = {name: hyperparameters[name][..., None, None] for name in ("q_range", "q_scale")}
        correlation, deviation = self._compute_transition(expanded, self._padded_gaps[:-1])
        steps = [jnp.moveaxis(array, -1, 0) for array in jnp.broadcast_arrays(correlation, noise * deviation)]
        field = lax.scan(lambda carry, step: (step[0] * carry + step[1],) * 2, 0 * steps[1][0], steps)[1]
        return jnp.moveaxis(field, 0, -1)

    def init_field(self) -> Array:
        return jnp.zeros(self.shape)

    def compute_log_density(self, hyperparameters: dict[str, Array], field: Array) -> Array:
        correlation, deviation = self._compute_transition(hyperparameters, self._padded_gaps[:-1])
        return norm.logpdf(field, correlation * jnp.roll(field, 1, 1), deviation).sum(1)

    def _compute_bridge(
        self,
        hyperparameters: dict[str, Array],
        left: Array,
        right: Array,
        left_distance: Array,
        right_distance: Array,
    ) -> tuple[Array, Array]:
        """Return the mean and standard deviation at a time between the field values `left` and `right`."""
        a, left_deviation = self._compute_transition(hyperparameters, left_distance)
        b, right_deviation = self._compute_transition(hyperparameters, right_distance)
        variance = 1 / (left_deviation**-2 + (b / right_deviation) ** 2)
        return variance * (a * left / left_deviation**2 + b * right / right_deviation**2), jnp.sqrt(variance)

    def build_conditional(
        self, hyperparameters: dict[str, Array], field: Array, time: Array
    ) -> Callable[[Array], Array]:
        neighbours = field[:, time - 1], field[:, (time + 1) % self.shape[1]]
        mean, deviation = self._compute_bridge(
            hyperparameters, *neighbours, self._padded_gaps[time], self._padded_gaps[time + 1]
        )
        return lambda column: -0.5 * ((column - mean) / deviation) ** 2

    def update_hyperparameters(
        self, key: Array, hypers: HyperparameterState, field: Array
    ) -> HyperparameterState:
        for name, subkey in zip(("q_range", "q_scale"), draws.split_key(key), strict=True):
            hypers = hypers.resample_density(
                subkey, name, lambda hyperparameters: self.compute_log_density(hyperparameters, field)
            )
        return hypers

    def sample_off_grid(
        self, key: Array, hyperparameters: dict[str, Array], field: Array, times: Neighbours
    ) -> Array:
        (right_index, *gaps), padded = times, jnp.pad(field, ((0, 0), (1, 1)))
        mean, deviation = self._compute_bridge(
            hyperparameters, padded[:, right_index], padded[:, right_index + 1], *gaps
        )
        return mean + deviation * draws.sample_normal(key, mean.shape)


def build_field_prior(
    q: Any, is_thinned: bool, num_regions: int, times: np.ndarray, thins_remainders: bool = True
) -> FieldPrior:
    """Return the prior that `q` specifies, at increasing `times` [T]."""
    shape, has_anchor = (num_regions, len(times)), is_thinned and thins_remainders
    if isinstance(q, Smooth):
        return OrnsteinUhlenbeck(is_thinned, shape, np.diff(times), has_anchor=has_anchor)
    if is_learned(q):
        return IndependentFieldPrior(is_thinned, shape, q, has_anchor=has_anchor)
    if np.shape(q)[-2:] not in ((), shape):
        raise ValueError(f"q must be [{shape[0]} regions, {shape[1]} times], but has shape {np.shape(q)}")
    # An array may exclude a region from a time, and an anchor would be present there.
    return FixedFieldPrior(is_thinned, shape, q, has_anchor=has_anchor and np.ndim(q) < 2)
