"""Likelihoods with the labels summed out. Shapes: N items, G groups, K slots.

`component(labels)` is the NumPyro distribution of the items given integer `labels`, which broadcast against
them: [N] when each item has its own, and [1] when all have the same.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.blocks.observations import (
    Component,
    align_group,
    convert_obs,
    find_missing_values,
    mask_component,
    validate_obs_shape,
)
from bnp_jax.blocks.sites import BlockCall, get_conditioned_labels, get_plates, is_predicting, validate_index
from bnp_jax.distributions import markov


def compute_log_likelihoods(component: Component, max_components: int, value: Array, axis: int = 0) -> Array:
    """Return each item's log likelihood under each of `max_components` components, stacked along `axis`."""
    return jax.vmap(lambda k: component(k).log_prob(value), out_axes=axis)(
        jnp.arange(max_components)[:, None]
    )


def _get_event_dim(component: Component) -> int:
    if isinstance(component, dist.Distribution) or not callable(component):
        raise TypeError("component must be a function of the labels, as in lambda k: Normal(means[k], 1)")
    return component(jnp.zeros(1, int)).event_dim


def _get_observed_shape(component: Component, obs: Any) -> tuple[int, ...]:
    """Return the shape of `obs` without the component's event axes."""
    return np.shape(obs)[: np.ndim(obs) - _get_event_dim(component)]


class _Marginal(dist.Distribution):
    """Items of shape `item_shape`, whose last `num_joint_axes` axes have one joint log probability."""

    pytree_data_fields = ("log_weights",)
    pytree_aux_fields = ("component", "item_shape", "num_joint_axes")
    num_joint_axes: int

    def __init__(
        self, component: Component, log_weights: Array, weights_shape: tuple[int, ...], obs: Any
    ) -> None:
        self.component, self.log_weights = component, log_weights
        observed_shape, first_component = _get_observed_shape(component, obs), self._get_first_component()
        try:
            self.item_shape = np.broadcast_shapes(weights_shape, first_component.batch_shape, observed_shape)
        except ValueError:
            raise ValueError(
                f"the weights are for items of shape {weights_shape}, the component for "
                f"{first_component.batch_shape} and obs for {observed_shape}: these must agree"
            ) from None
        self.component = mask_component(component, obs)
        num_batch_axes = len(self.item_shape) - self.num_joint_axes
        super().__init__(
            self.item_shape[:num_batch_axes],
            self.item_shape[num_batch_axes:] + first_component.event_shape,
            validate_args=False,
        )

    def _get_first_component(self) -> dist.Distribution:
        return self.component(jnp.zeros(1, int))

    def _compute_slot_log_likelihoods(self, value: Array) -> Array:
        """Return the log likelihoods [..., K] of the items of `value`."""
        return compute_log_likelihoods(self.component, self.log_weights.shape[-1], value, -1)

    @property
    def support(self) -> Any:
        return dist.constraints.independent(self._get_first_component().support, self.num_joint_axes)

    def sample_labels(self, key: Array) -> Array:
        raise NotImplementedError

    def sample_posterior_labels(self, key: Array, obs: Array) -> Array:
        raise NotImplementedError

    def condition_on_labels(self, labels: Array) -> dist.Distribution:
        """Return the distribution of the items given `labels`."""
        return self.component(labels).expand(labels.shape).to_event(self.num_joint_axes)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        def sample_items(key: Array) -> Array:
            keys = jax.random.split(key)
            return self.condition_on_labels(self.sample_labels(keys[0])).sample(keys[1])

        return jax.vmap(sample_items)(jax.random.split(key, math.prod(sample_shape))).reshape(
            self.shape(sample_shape)
        )

    def register_site(self, name: str, call: BlockCall, obs: Any) -> Array:
        if obs is not None:
            plate_sizes = {plate.dim - self.num_joint_axes: plate.subsample_size for plate in get_plates()}
            validate_obs_shape(name, _get_observed_shape(self.component, obs), self.item_shape, plate_sizes)
            if is_predicting():
                return numpyro.sample(name, self, obs=self._predict_items(name, obs))
        labels = get_conditioned_labels(
            name, call._replace(component=self.component), self.item_shape, len(self.batch_shape)
        )
        return numpyro.sample(name, self if labels is None else self.condition_on_labels(labels), obs=obs)

    def _predict_items(self, name: str, obs: Any) -> Array:
        """Return `obs` with its missing items sampled given the others. Record labels and a replicate."""
        label_key, value_key = jax.random.split(numpyro.prng_key())
        labels = numpyro.deterministic(f"{name}_labels", self.sample_posterior_labels(label_key, obs))
        replicate = numpyro.deterministic(
            f"{name}_replicate", self.condition_on_labels(labels).sample(value_key)
        )
        is_missing = find_missing_values(obs)
        return obs if is_missing is None else jnp.where(is_missing, replicate, obs)


class Mixture(_Marginal):
    """Independent items, with `log_weights` [..., K] that broadcast against them."""

    num_joint_axes = 0

    def sample_labels(self, key: Array) -> Array:
        return jax.random.categorical(key, self.log_weights, shape=self.item_shape)

    def sample_posterior_labels(self, key: Array, obs: Array) -> Array:
        log_joint = self.log_weights + self._compute_slot_log_likelihoods(obs)
        return jax.random.categorical(key, log_joint, shape=self.item_shape)

    def log_prob(self, value: Array) -> Array:
        return jax.nn.logsumexp(self.log_weights + self._compute_slot_log_likelihoods(value), -1)


class HiddenMarkov(_Marginal):
    """Concatenated sequences. `log_weights` [..., K + 1, K] and `is_start` (`starts`) are as in `markov`.

    In a plate over the steps, each step has its own log probability, given the steps before it.
    """

    pytree_data_fields = ("is_start",)

    def __init__(self, component: Component, log_weights: Array, is_start: np.ndarray, obs: Any) -> None:
        self.is_start = jnp.asarray(is_start)
        batch_shapes = log_weights.shape[:-2], _get_observed_shape(component, obs)[:-1]
        self.num_joint_axes = 0 if _has_step_plate(len(is_start), batch_shapes) else 1
        super().__init__(component, log_weights, log_weights.shape[:-2] + is_start.shape, obs)

    def _broadcast_log_weights(self) -> Array:
        """Return `log_weights` as [B, K + 1, K], where B is the product of `item_shape[:-1]`."""
        shape = self.log_weights.shape[-2:]
        return jnp.broadcast_to(self.log_weights, self.item_shape[:-1] + shape).reshape(-1, *shape)

    def sample_labels(self, key: Array) -> Array:
        matrices = self._broadcast_log_weights()
        keys = jax.random.split(key, len(matrices))
        return jax.vmap(markov.sample_prior_path, (0, 0, None))(keys, matrices, self.is_start).reshape(
            self.item_shape
        )

    def sample_posterior_labels(self, key: Array, obs: Array) -> Array:
        matrices, max_components = self._broadcast_log_weights(), self.log_weights.shape[-1]
        log_likelihoods = jnp.broadcast_to(
            self._compute_slot_log_likelihoods(obs), (*self.item_shape, max_components)
        )
        labels = jax.vmap(markov.sample_posterior_path, (0, 0, 0, None))(
            jax.random.split(key, len(matrices)),
            matrices,
            log_likelihoods.reshape(len(matrices), -1, max_components),
            self.is_start,
        )
        return labels.reshape(self.item_shape)

    def log_prob(self, value: Array) -> Array:
        step_log_probs = jnp.vectorize(
            lambda matrix, log_likelihoods: markov.compute_step_log_evidence(
                matrix, log_likelihoods, self.is_start
            ),
            signature="(j,k),(n,k)->(n)",
        )(self.log_weights, self._compute_slot_log_likelihoods(value))
        return step_log_probs.sum(-1) if self.num_joint_axes else step_log_probs


def _has_step_plate(num_steps: int, batch_shapes: tuple[tuple[int, ...], ...]) -> bool:
    """Return whether the rightmost plate indexes the steps, not the last axis of one of `batch_shapes`."""
    plates = {plate.dim: plate for plate in get_plates()}
    if -1 not in plates or plates[-1].subsample_size != num_steps:
        return False
    if -2 not in plates and any(shape[-1:] == (num_steps,) for shape in batch_shapes):
        return False
    if plates[-1].size != num_steps:
        raise ValueError(
            f"plate {plates[-1].name!r} subsamples the steps of an hmm, which depend on each other"
        )
    return True


def mixture(
    name: str, log_weights: Array, component: Component, *, group: Any = None, obs: Any = None
) -> Array:
    """Add the site `name`: independent items from a mixture, with one log probability per item.

    `log_weights` is [K], or [G, K] with each item's row in `group` [N]. NaN in `obs` marks a missing item.
    Given `obs`, `Predictive` draws the missing items, "<name>_labels" and "<name>_replicate" given it.
    """
    group, obs, item_log_weights = align_group(group, obs), convert_obs(name, obs), jnp.asarray(log_weights)
    if group is not None:
        if item_log_weights.ndim < 2:
            raise ValueError(
                f"group indexes rows of log_weights [G, K], but it has shape {item_log_weights.shape}"
            )
        group = validate_index("group", group, item_log_weights.shape[-2])
        item_log_weights = item_log_weights[..., group, :]
    else:
        group = np.arange(math.prod(item_log_weights.shape[:-1])).reshape(item_log_weights.shape[:-1])
    call = BlockCall("mixture", {}, (log_weights,), group, component)
    return Mixture(component, item_log_weights, item_log_weights.shape[:-1], obs).register_site(
        name, call, obs
    )


def hmm(
    name: str,
    log_weights: Array,
    log_transitions: Array,
    component: Component,
    *,
    lengths: Any = None,
    obs: Any = None,
) -> Array:
    """Add the site `name`: concatenated sequences from a hidden Markov model, with one joint log probability.

    `log_weights` [K] is the initial distribution. `lengths` lists the sequences' lengths; by default `obs`
    is one sequence. NaN in `obs` marks a missing step. Given `obs`, `Predictive` draws the missing steps,
    "<name>_labels" and "<name>_replicate" given it, so NaN at the end of a sequence gives a forecast.
    """
    obs = convert_obs(name, obs)
    if lengths is None:
        if obs is None:
            raise ValueError(f"{name!r} has no obs, so it needs lengths, the number of steps to simulate")
        shape = _get_observed_shape(component, obs)
        if not shape or shape[-1] == 1 < math.prod(shape):
            raise ValueError(
                f"obs of {name!r} has items of shape {shape}, whose last axis must be the steps: "
                "pass shape [N], not [N, 1]"
            )
        lengths = shape[-1]
    lengths = np.atleast_1d(lengths)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 1).any():
        raise ValueError(f"lengths must be positive integers, got {lengths}")
    is_start = np.isin(np.arange(lengths.sum()), lengths.cumsum() - lengths)
    log_initial, log_rows = jnp.broadcast_arrays(
        jnp.asarray(log_weights)[..., None, :], jnp.asarray(log_transitions)
    )
    matrix = jnp.concatenate([log_rows, log_initial[..., :1, :]], -2)
    call = BlockCall("hmm", {}, (log_transitions, log_weights), is_start, component)
    return HiddenMarkov(component, matrix, is_start, obs).register_site(name, call, obs)
