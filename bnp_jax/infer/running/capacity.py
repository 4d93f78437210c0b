"""The truncation `max_components` of a run, and the initial component count of each chain."""

from typing import Any

import numpy as np

from bnp_jax.core.validation import validate_count
from bnp_jax.data import Corpus, Data
from bnp_jax.infer.kernels import compute_num_init_components
from bnp_jax.models import DependentModel, Model

# `max_components` doubles when a chain occupies this fraction of the slots.
FULL_FRACTION = 0.9


def get_max_capacity(model: Model, data: Data) -> int | None:
    """Return the limit to which `max_components` may grow, or None if `model` sets `max_components`."""
    return None if model.max_components else 512 if isinstance(data, Corpus) else 256


def resolve_init_components(
    init_components: Any, num_chains: int, max_components: int, max_count: int
) -> tuple[int, ...]:
    """Return each chain's initial component count: `init_components`, validated against `max_count`.

    If it is None, the counts decrease geometrically from 70% of `max_components` to a quarter of that.
    """
    if init_components is None:
        return tuple(
            max(round(count), 1)
            for count in compute_num_init_components(max_components) * np.geomspace(1, 0.25, num_chains)
        )
    counts = list(init_components) if np.ndim(init_components) == 1 else [init_components] * num_chains
    if len(counts) != num_chains:
        raise ValueError(f"init_components has {len(counts)} entries, but there are {num_chains} chains")
    for count in counts:
        validate_count("init_components", count, 1, max_count)
    return tuple(map(int, counts))


def ensure_capacity(model: Model, data: Data, num_components: int, max_capacity: int | None) -> Model:
    """Return `model` with `max_components` doubled until `num_components` is below `FULL_FRACTION` of it.

    It does not grow beyond `max_capacity`, or at all if that is None.
    """
    max_components = model.get_max_components(data)
    while max_capacity and max_components < max_capacity and num_components >= FULL_FRACTION * max_components:
        max_components = min(2 * max_components, max_capacity)
    return resize_model(model, data, max_components)


def resize_model(model: Model, data: Data, max_components: int) -> Model:
    """Return `model` with `max_components` slots, or `model` itself if it already has that many."""
    if max_components == model.get_max_components(data):
        return model
    if isinstance(model, DependentModel):  # the regions are part of the prior, so they must not change
        model = model.replace(num_regions=model.build_field_prior(data).shape[0])
    return model.replace(max_components=max_components)
