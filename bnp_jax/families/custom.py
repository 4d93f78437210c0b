"""User-defined families, from NumPyro priors on a component's parameters and an item's distribution."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from numpyro.distributions import biject_to

from bnp_jax.core import draws
from bnp_jax.core.hyperparameters import Hyperparameter, HyperparameterState, is_traced
from bnp_jax.core.record import static_field
from bnp_jax.core.slice_sampling import sample_slice_step
from bnp_jax.data import Data
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.families.base import (
    Description,
    Emission,
    Family,
    LogLikelihood,
    validate_numeric,
    validate_values,
)
from bnp_jax.families.padding import compute_padded_size, pad_array
from bnp_jax.families.rows import Rows, sum_by_label, take_rows

Parameters = dict[str, Array]

_NUM_PRIOR_DRAWS, _NUM_INITIAL_SCANS, _MAX_VALIDATED_CELLS = 32, 6, 1 << 16
_RESERVED_NAMES: tuple[str, ...] = ("share", "recurrence", "component", "channel", "weights", "group_weights")
_RESERVED_NAMES += ("initial", "transitions", "durations")


class Custom(Family):
    """The base class of user-defined families. Annotated attributes become arguments, as in a dataclass.

    For example:

        class Waits(Custom):
            def parameters(self):
                return {"shape": dist.LogNormal(0, 1), "mean": dist.LogNormal(0, 2)}

            def distribution(self, shape, mean):
                return dist.Gamma(shape, shape / mean)
    """

    @abstractmethod
    def parameters(self) -> dict[str, dist.Distribution]:
        """Return independent, proper, continuous priors on one component's parameters, of any shapes."""

    @abstractmethod
    def distribution(self, *args: Any, **parameters: Any) -> dist.Distribution:
        """Return one item's distribution, given one component's parameters by name.

        It is either a scalar distribution for each channel, or a distribution over the vector of channels.
        """

    def priors(self) -> dict[str, Hyperparameter]:
        return {}

    def bind(self, data: Data) -> "CustomEmission":
        family_name, priors = type(self).__name__, self.parameters()
        if not isinstance(priors, dict) or not priors:
            raise TypeError(f"{family_name}.parameters must return a dict of priors, got {priors!r}")
        for name, prior in priors.items():
            if not isinstance(prior, dist.Distribution) or prior.support.is_discrete:
                raise TypeError(f"{family_name} needs a continuous NumPyro prior on {name!r}, got {prior!r}")
            if name in _RESERVED_NAMES:
                raise ValueError(
                    f"{family_name} uses the reserved parameter name {name!r}: rename that parameter"
                )
        validate_numeric(family_name, data)
        return CustomEmission(self, self._find_ignored_channels(data.values))

    def _find_ignored_channels(self, values: np.ndarray) -> tuple[int, ...]:
        """Return the indices of the constant channels of `values` [N, C].

        The result is empty unless another channel varies and `distribution` is a continuous scalar. A scale
        would shrink towards 0 there, fastest in the largest component, which would then absorb every item.
        """
        ranges = np.fmax.reduce(values) - np.fmin.reduce(values)
        is_constant = (ranges == 0) & ((~np.isnan(values)).sum(0) > 1)
        if not (is_constant.any() and (ranges > 0).any()):
            return ()
        priors = self.parameters()
        distribution = self.distribution(
            **{name: prior.support.feasible_like(jnp.zeros(prior.shape())) for name, prior in priors.items()}
        )
        return (
            ()
            if distribution.event_shape or distribution.support.is_discrete
            else tuple(np.flatnonzero(is_constant).tolist())
        )


class CustomEmission(Emission):
    """Components are the parameters by name, each [K, ...]."""

    family: Custom = static_field()  # so that its own attributes are never traced
    ignored_channels: tuple[int, ...] = static_field(default=())  # treated as missing

    def _sample_prior(self, key: Array, num_draws: int) -> Parameters:
        priors = self.family.parameters()
        keys = dict(zip(priors, jax.random.split(key, len(priors)), strict=True))
        return {
            name: jnp.asarray(prior.sample(keys[name], (num_draws,)), float) for name, prior in priors.items()
        }

    def rows(self, data: Data) -> Rows:
        is_missing = np.isnan(data.values)
        is_missing[:, list(self.ignored_channels)] = True
        rows = Rows.from_data(data, np.nan_to_num(data.values), is_missing)
        # Models call this while they are being traced.
        with jax.core.eval_context():
            if not is_traced(self.family):
                self._validate_values(data, rows, is_missing)
        return rows

    def _validate_values(self, data: Data, rows: Rows, is_missing: np.ndarray) -> None:
        """Raise `ValueError` for a value that no prior draw has in its support or gives a finite density."""
        family_name, num_channels = type(self.family).__name__, rows.values.shape[1]
        prior_draws = self._sample_prior(jax.random.key(0), _NUM_PRIOR_DRAWS)

        def classify_values(parameters: Parameters, values: Array) -> Array:
            distribution = self.family.distribution(**parameters)
            if distribution.shape() not in ((), (num_channels,)):
                raise ValueError(
                    f"{family_name} describes items of shape {distribution.shape()}, "
                    f"but the data has {num_channels} channels"
                )
            if distribution.event_shape and rows.has_partial_items:
                raise ValueError(
                    f"{family_name} is multivariate, so an item must have all its channels or none"
                )
            flags = jnp.stack(
                [distribution.support(values), jnp.isfinite(_compute_log_terms(distribution, values, True))]
            )
            return flags.reshape(2, len(values), -1)

        # Padded chunk sizes bound both the memory and the number of compiled programs.
        chunk_size = compute_padded_size(min(data.num_items, _MAX_VALIDATED_CELLS // num_channels))
        is_valid = np.ones((2, *rows.values.shape), bool)
        for start in range(0, data.num_items, chunk_size):
            chunk = rows.values[start : start + chunk_size]
            flags = jax.vmap(classify_values, (0, None))(
                prior_draws, jnp.asarray(pad_array(chunk, chunk_size))
            )
            is_valid[:, start : start + chunk_size] = np.asarray(flags)[:, :, : len(chunk)].any(0)
        is_outside, is_non_finite = ~is_valid & ~is_missing
        validate_values(family_name, data, is_outside, "values in its distribution's support")
        validate_values(family_name, data, is_non_finite, "values whose log density is finite")

    def prior(self, values: dict[str, Array], size: int) -> Parameters:
        return {
            name: numpyro.sample(f"component.{name}", prior.expand_by([size]).to_event())
            for name, prior in self.family.parameters().items()
        }

    def blank(self, size: int) -> Parameters:
        return self._sample_prior(jax.random.key(0), size)

    def _compute_log_density(self, parameters: Parameters, value: Array, is_observed: Array) -> Array:
        """Return the log density of one item's `value` [C] under one component's `parameters`."""
        distribution = self.family.distribution(**parameters)
        terms = _compute_log_terms(distribution, value, is_observed)
        total = jnp.where(is_observed.all() if distribution.event_shape else is_observed, terms, 0).sum()
        return jnp.where(total > LOG_ZERO, total, LOG_ZERO)

    def log_likelihood(self, components: Parameters, rows: Rows) -> LogLikelihood:
        compute_matrix = jax.vmap(jax.vmap(self._compute_log_density, (None, 0, 0)), (0, None, None))
        return lambda index: compute_matrix(components, take_rows(rows.values, index), rows.observed(index))

    def simulate(self, key: Array, components: Parameters, labels: Array, rows: Rows) -> Array:
        def sample_item(key: Array, parameters: Parameters) -> Array:
            distribution = self.family.distribution(**parameters)
            return (
                distribution if distribution.event_shape else distribution.expand(rows.values.shape[1:])
            ).sample(key)

        item_parameters = jax.tree.map(lambda leaf: jnp.asarray(leaf)[labels], components)
        return jax.vmap(sample_item)(jax.random.split(key, len(labels)), item_parameters).astype(float)

    def update(
        self, key: Array, components: Parameters, hypers: HyperparameterState, rows: Rows, labels: Array
    ) -> tuple[Parameters, HyperparameterState]:
        """Slice-sample each unconstrained coordinate in turn, in all components in parallel."""
        priors, max_components = self.family.parameters(), len(jax.tree.leaves(components)[0])
        transforms = {name: biject_to(prior.support) for name, prior in priors.items()}

        def flatten_parameters(parameters: Parameters) -> tuple[Array, Any]:
            return ravel_pytree({name: transforms[name].inv(value) for name, value in parameters.items()})

        unflatten = flatten_parameters(jax.tree.map(lambda leaf: leaf[0], components))[1]
        unconstrain_parameters = jax.vmap(lambda parameters: flatten_parameters(parameters)[0])

        @jax.vmap
        def constrain_parameters(flat: Array) -> tuple[Parameters, Any]:
            unconstrained = unflatten(flat)
            values = {name: transforms[name](x) for name, x in unconstrained.items()}
            return values, sum(
                priors[name].log_prob(x).sum()
                + transforms[name].log_abs_det_jacobian(unconstrained[name], x).sum()
                for name, x in values.items()
            )

        def compute_item_log_densities(parameters: Parameters, index: Array, label: Array) -> Array:
            item_parameters = jax.tree.map(lambda leaf: take_rows(leaf, label), parameters)
            return jax.vmap(self._compute_log_density)(
                item_parameters, take_rows(rows.values, index), rows.observed(index)
            )

        # Slice widths are the prior's interquartile ranges, so they are independent of the chain's state.
        prior_draws = self._sample_prior(draws.fold_in_key(key, 0), max_components + _NUM_PRIOR_DRAWS)
        sorted_draws = jnp.sort(unconstrain_parameters(prior_draws)[max_components:], 0)
        widths = jnp.nan_to_num(
            sorted_draws[3 * _NUM_PRIOR_DRAWS // 4] - sorted_draws[_NUM_PRIOR_DRAWS // 4], nan=1, posinf=1
        )

        def update_coordinate(iteration: Array, unconstrained: Array) -> Array:
            direction = widths * (jnp.arange(len(widths)) == iteration % len(widths))
            current = constrain_parameters(unconstrained)[0]

            def compute_log_density(step: Array) -> Array:
                proposed, log_prior = constrain_parameters(unconstrained + step[:, None] * direction)
                # Subtract per item: the difference of two sums over many items would cancel in float32.
                return log_prior + sum_by_label(
                    lambda *item: (
                        compute_item_log_densities(proposed, *item)
                        - compute_item_log_densities(current, *item)
                    ),
                    labels,
                    max_components,
                )

            return (
                unconstrained
                + sample_slice_step(
                    draws.fold_in_key(key, 1 + iteration), compute_log_density, (max_components,)
                )[:, None]
                * direction
            )

        def update_all_coordinates(iteration: Array, unconstrained: Array) -> Array:
            return lax.fori_loop(
                0,
                len(widths),
                lambda index, unconstrained: update_coordinate(
                    iteration * len(widths) + index, unconstrained
                ),
                unconstrained,
            )

        unconstrained = jnp.nan_to_num(unconstrain_parameters(components), posinf=80, neginf=-80)
        # A chain's first sweeps must fit the components to the initial labels before the labels change.
        unconstrained = lax.fori_loop(
            0, jnp.where(hypers.is_frozen, _NUM_INITIAL_SCANS, 1), update_all_coordinates, unconstrained
        )
        is_occupied = jnp.zeros(max_components, bool).at[labels].set(True, mode="drop")
        select_rows = jax.vmap(jnp.where)
        return jax.tree.map(
            lambda updated, prior_draw: select_rows(is_occupied, updated, prior_draw[:max_components]),
            constrain_parameters(unconstrained)[0],
            prior_draws,
        ), hypers

    def describe(self, linear: Parameters) -> Description:
        return {
            name: (tuple(f"{name}_{axis}" for axis in range(np.ndim(value) - 1)), value)
            for name, value in linear.items()
        }


def _compute_log_terms(distribution: dist.Distribution, value: Array, is_observed: Array | bool) -> Array:
    """Return `distribution.log_prob(value)`, or -inf outside the support. Unobserved terms are arbitrary."""
    is_in_support = distribution.support(value)
    is_usable = (
        is_in_support.reshape(*is_in_support.shape, *[1] * (value.ndim - is_in_support.ndim)) & is_observed
    )
    # A placeholder inside the support keeps gradients finite.
    safe_value = jnp.where(is_usable, value, distribution.support.feasible_like(value))
    return jnp.where(
        is_in_support,
        distribution.log_prob(safe_value.astype(int if distribution.support.is_discrete else float)),
        -jnp.inf,
    )
