"""Draws and intervals of per-component quantities."""

from typing import Any

import numpy as np
import xarray as xr

from bnp_jax.core.validation import validate_choice
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.infer.running.draw_storage import Draw
from bnp_jax.results import conditionals
from bnp_jax.results.durations import sample_durations
from bnp_jax.results.selection import (
    compute_interval_quantiles,
    select_components,
    select_groups,
    validate_result_size,
)
from bnp_jax.results.view import FitView

# These are meaningful even in a draw where the component is empty.
_WEIGHT_QUANTITIES = ("share", "weights", "group_weights", "initial")
_BATCH_CELLS = 1 << 24


def list_quantities(fit: FitView) -> list[str]:
    """Return the name of every quantity that has draws."""
    markov_names = [name for name in ("initial", "transitions", "durations") if hasattr(type(fit), name)]
    return ["weights", "group_weights", *markov_names, *map(str, fit.components.drop_vars("recurrence"))]


def get_estimate(fit: FitView, name: str, components: np.ndarray, groups: np.ndarray) -> xr.DataArray:
    """Return the fit's estimate of `name` for `components` and `groups`. Raise if `name` has no draws."""
    validate_choice("the quantity", name, list_quantities(fit))
    if name == "group_weights" and conditionals.has_ngg_layer(fit.posterior.pooled[0]):
        raise ValueError(
            "a fit with layer='ngg' stores no draws of its groups' weights, only fit.group_weights"
        )
    estimate = fit.components[name] if name in fit.components else getattr(fit, name)
    return estimate.isel(component=components, next_component=components, group=groups, missing_dims="ignore")


def needs_labels(fit: FitView, name: str) -> bool:
    """Return whether draws of `name` require the labels of all the items."""
    return name in ("group_weights", "durations") or (
        name == "probs" and fit.posterior.pooled[0].parameters.components is None
    )


def stack_draws(
    fit: FitView,
    name: str,
    draws: list[Draw],
    components: np.ndarray,
    groups: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the value of `name` in each of `draws`: [S, ...], each shaped like `get_estimate`."""
    # The estimate of the durations is itself made from these draws.
    shape = components.shape if name == "durations" else get_estimate(fit, name, components, groups).shape
    validate_result_size(f"the draws of {name}", len(draws) * int(np.prod(shape)), "ask for fewer components")

    def compute_value(draw: Draw) -> np.ndarray:
        parameters, transitions = draw.parameters, draw.parameters.transitions
        if name == "group_weights":
            return conditionals.sample_group_weights(fit, draw, groups, components, rng)
        if name == "probs" and isinstance(fit.emission, CategoricalEmission):
            return conditionals.sample_word_probs(fit, draw, components, rng)
        if name == "share" or (name == "weights" and transitions is not None):
            return draw.sizes[components] / fit.data.num_items
        if name in ("weights", "initial"):
            return parameters.weights[:, components]
        if name == "transitions" and transitions is not None:
            return transitions[np.ix_(components, components)]
        if name == "durations" and transitions is not None:
            return sample_durations(fit.data, draw, rng)[components]
        return np.asarray(fit.emission.describe(fit.emission.to_linear(parameters.components))[name][1])[
            components
        ]

    values = np.empty((len(draws), *shape))
    for row, draw in zip(values, draws, strict=True):
        row[...] = compute_value(draw).reshape(shape)
    return values


def compute_intervals(
    fit: FitView, name: str, components: Any = None, *, groups: Any = None, probability: float = 0.9
) -> xr.Dataset:
    """Return the `mean` of a quantity with the `lower` and `upper` bounds of its central interval.

    "durations" has a `median` instead of the `mean`, which is infinite for a state that is rarely left.

    Args:
        name: "share", "weights", "group_weights" or one of the family's parameters; for sequences also
            "initial", "transitions" or "durations".
        components: one index or several; by default the sizeable components.
        groups: for "group_weights", ids or a mask; by default all.
    """
    component_indices = select_components(fit, components)
    group_indices = select_groups(fit.data, groups)
    levels = compute_interval_quantiles(probability)
    estimate = get_estimate(fit, name, component_indices, group_indices)
    bounds = compute_quantiles(fit, name, component_indices, levels, group_indices)
    centre = "median" if name == "durations" else "mean"
    return xr.Dataset(
        {centre: estimate.copy(), "lower": (estimate.dims, bounds[0]), "upper": (estimate.dims, bounds[1])},
        attrs={"quantity": name, "probability": probability},
    )


def compute_quantiles(
    fit: FitView, name: str, components: np.ndarray, levels: list[float], groups: np.ndarray | None = None
) -> np.ndarray:
    """Return the posterior quantiles [len(levels), ...] of `name`. `groups` defaults to all the groups."""
    groups, rng = select_groups(fit.data, None) if groups is None else groups, np.random.default_rng(0)
    draws = (
        conditionals.repeat_labelled_draws(fit.posterior.pooled)
        if needs_labels(fit, name)
        else fit.posterior.pooled
    )
    if name == "group_weights":
        num_batches = 1 + len(draws) * len(groups) * len(components) // _BATCH_CELLS
        batches = np.array_split(groups, min(num_batches, len(groups)))
        return np.hstack(
            [
                np.quantile(stack_draws(fit, name, draws, components, batch, rng), levels, 0)
                for batch in batches
            ]
        )
    values = stack_draws(fit, name, draws, components, groups, rng)
    if name in _WEIGHT_QUANTITIES:
        return np.quantile(values, levels, 0)
    return compute_occupied_quantiles(values, draws, components, levels)


def compute_occupied_quantiles(
    values: np.ndarray, draws: list[Draw], components: np.ndarray, levels: list[float]
) -> np.ndarray:
    """Return quantiles [len(levels), k, ...] of `values` [S, k, ...] over the draws that occupy each slot.

    An empty slot's values are draws from the prior. A slot that is always empty uses all the draws.
    """
    is_occupied = np.array([draw.sizes[components] > 0 for draw in draws])
    is_occupied |= ~is_occupied.any(0)
    return np.stack([np.quantile(values[mask, k], levels, 0) for k, mask in enumerate(is_occupied.T)], 1)
