"""The `obs` of a likelihood block: its conversion to an array, its shape, and its missing items."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

Component: TypeAlias = Callable[[Array], dist.Distribution]


def convert_obs(name: str, obs: Any) -> Any:
    """Return `obs` as a numeric array, with NaN for nulls and masked entries, or None if it is None."""
    if obs is None or isinstance(obs, jax.Array):
        return obs
    if isinstance(obs, np.ma.MaskedArray) and obs.mask.any():
        obs = np.where(obs.mask, np.nan, obs)
    values = np.asarray(obs)
    if values.dtype.kind in "biuf":
        return values
    if values.dtype == object:
        try:
            return np.where(pd.isna(values), np.nan, values).astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"obs of {name!r} must be numeric: {error}") from None
    raise TypeError(f"obs of {name!r} must be numeric, got dtype {values.dtype}")


def align_group(group: Any, obs: Any) -> Any:
    """Return `group` in the row order of `obs`, matched by index if both are pandas objects."""
    if not (isinstance(group, pd.Series) and isinstance(obs, pd.Series | pd.DataFrame)):
        return group
    if group.index.equals(obs.index):
        return group
    if not group.index.is_unique or not obs.index.isin(group.index).all():
        raise ValueError(
            "group and obs have different indexes, and group does not list each label of obs once: "
            "align them, or pass group.to_numpy() to match by position"
        )
    return group.loc[obs.index]


def validate_obs_shape(
    name: str, observed_shape: tuple[int, ...], item_shape: tuple[int, ...], plate_sizes: dict[int, int]
) -> None:
    """Raise if broadcasting would count an observed item more than once.

    Args:
        observed_shape: the shape of `obs` without its event axes.
        item_shape: its broadcast with the shapes of the weights and the component.
        plate_sizes: the size of each enclosing plate, by the negative axis of `item_shape` that it indexes.
    """
    for axis in range(-1, min([-len(item_shape), *plate_sizes]) - 1, -1):
        item_size = item_shape[axis] if -axis <= len(item_shape) else 1
        plate_size = plate_sizes.get(axis, 1)
        if -axis <= len(observed_shape):
            is_repeated = max(item_size, plate_size) > observed_shape[axis]
        elif axis in plate_sizes:
            is_repeated = plate_size > item_size
        else:
            # NumPyro's enumeration also adds leading axes, so only a second copy of an item axis is an error.
            is_repeated = item_size > 1 and item_size in observed_shape
        if is_repeated:
            plates = f", in plates of sizes {list(plate_sizes.values())}" if plate_sizes else ""
            raise ValueError(
                f"{name!r} would count each item more than once: obs has items of shape {observed_shape}, "
                f"and the weights and component broadcast them to {item_shape}{plates}. Give obs, group and "
                "the component's parameters the same shape, such as [N] and not [N, 1], with plates over "
                "those axes only"
            )


def find_missing_values(obs: Any) -> Any:
    """Return a mask of the NaN entries of `obs`, or None if it is known to have none."""
    if obs is None or not jnp.issubdtype(obs.dtype, jnp.floating):
        return None
    if isinstance(obs, jax.core.Tracer):
        return jnp.isnan(obs)
    is_missing = np.isnan(np.asarray(obs))
    return is_missing if is_missing.any() else None


def mask_component(component: Component, obs: Any) -> Component:
    """Return `component` with log probability 0 for the entries of `obs` that are NaN."""
    is_missing = find_missing_values(obs)
    if is_missing is None:
        return component
    distribution = component(jnp.zeros(1, int))
    if isinstance(distribution, dist.Independent) and not distribution.base_dist.event_shape:
        return lambda labels: _MaskedItems(component(labels).base_dist, ~is_missing).to_event(
            distribution.event_dim
        )
    event_axes = tuple(range(-distribution.event_dim, 0))
    is_present = ~is_missing.all(event_axes)
    is_partial = is_present & is_missing.any(event_axes)
    # A component with its own mask may already exclude those items.
    if (
        not (isinstance(obs, jax.core.Tracer) or isinstance(distribution, dist.MaskedDistribution))
        and is_partial.any()
    ):
        raise ValueError(
            f"obs{np.argwhere(is_partial)[0].tolist()} has both values and NaN, but a "
            f"{type(distribution).__name__} has no density for part of an item: set the whole item to NaN, "
            "or use a scalar distribution with to_event"
        )
    return lambda labels: _MaskedItems(component(labels), is_present)


class _MaskedItems(dist.MaskedDistribution):
    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        # An array with NaN is floating-point, and a categorical distribution indexes with its value.
        return super().log_prob(jnp.nan_to_num(value).astype(int) if self.has_enumerate_support else value)
