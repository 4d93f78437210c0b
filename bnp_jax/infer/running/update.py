"""Initialising a run on extended data from the final state of an earlier run."""

import dataclasses

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from bnp_jax.data import Data
from bnp_jax.data.joining import join_data
from bnp_jax.families.base import compute_channel_means
from bnp_jax.infer.kernels import compute_num_init_components
from bnp_jax.infer.running.capacity import ensure_capacity
from bnp_jax.infer.running.loop import InitialValues
from bnp_jax.infer.running.record import Run, Settings

# This fraction of the new items always starts in free slots, because a new topic may use only old words.
_FREE_SLOT_FRACTION, _MAX_NEIGHBOUR_CANDIDATES = 0.25, 2048


def build_updated_run(
    run: Run, new_data: Data, settings: Settings, reference_labels: np.ndarray
) -> tuple[Run, InitialValues]:
    """Return an unstarted run on `run.data` joined with `new_data`, and its chains' initial values.

    Old items keep their labels. Most new items take the label of a similar old item, because they would
    otherwise form duplicates of the old components. The rest are assigned to random free slots, because Gibbs
    updates rarely create a component.
    """
    run.model.validate_data(new_data)
    data, item_order = join_data(run.data, new_data)
    initial_values = InitialValues.from_snapshots(run.snapshots)
    num_added = data.num_items - run.data.num_items
    num_new_components = max(
        round(compute_num_init_components(run.max_components) * num_added / data.num_items), 2
    )
    model = ensure_capacity(run.model, data, max(initial_values.num_components) + 2, settings.max_capacity)
    max_components, rng, labels = model.get_max_components(data), np.random.default_rng(settings.seed), []
    # Labels are built with the old items first, and then permuted to the order of `data`.
    similar_items = _find_similar_items(
        data.values[item_order.argsort()], data.vocabulary, run.data.num_items, rng
    )
    for old_labels in initial_values.labels:
        free_slots = np.flatnonzero(np.bincount(old_labels, minlength=max_components) == 0)
        slots = (
            free_slots[: min(num_new_components, (len(free_slots) + 1) // 2)]
            if len(free_slots)
            else np.arange(max_components)
        )
        uses_free_slot = (similar_items < 0) | (rng.random(num_added) < _FREE_SLOT_FRACTION)
        new_labels = np.where(uses_free_slot, rng.choice(slots, num_added), old_labels[similar_items])
        labels.append(np.append(old_labels, new_labels).astype(np.int32)[item_order])
    initial_values = initial_values._replace(labels=labels)
    settings = dataclasses.replace(settings, init_components=initial_values.num_components)
    reference_labels = np.append(reference_labels, np.full(num_added, -1)).astype(np.int32)[item_order]
    reference_labels = reference_labels[: np.flatnonzero(reference_labels >= 0)[-1] + 1]
    return Run(model, data, settings, reference_labels=reference_labels), initial_values


def _find_similar_items(
    values: np.ndarray, vocabulary: pd.Index | None, num_old: int, rng: np.random.Generator
) -> np.ndarray:
    """Return, for each item after the first `num_old`, the index of a similar old item, or -1 if none.

    A similar item has the same word or, for numeric data, nearby `values`.
    """
    if vocabulary is not None:
        words = np.nan_to_num(values.ravel(), nan=len(vocabulary)).astype(np.int32)
        counts, new_words = np.bincount(words[:num_old], minlength=len(vocabulary) + 1), words[num_old:]
        sorted_index = counts.cumsum()[new_words] - 1 - rng.integers(np.maximum(counts[new_words], 1))
        return np.where(counts[new_words] > 0, np.argsort(words[:num_old], kind="stable")[sorted_index], -1)
    centred = values - compute_channel_means(values[:num_old])
    scale = np.sqrt(compute_channel_means(centred[:num_old] ** 2))
    points = np.nan_to_num(centred / np.where(scale > 0, scale, 1))
    candidates = rng.choice(num_old, min(num_old, _MAX_NEIGHBOUR_CANDIDATES), replace=False)
    tree = KDTree(points[candidates])
    distance, nearest = tree.query(points[num_old:])
    max_distance = np.quantile(tree.query(points[candidates], [min(2, len(candidates))])[0], 0.99)
    return np.where(distance <= max_distance, candidates[nearest], -1)
