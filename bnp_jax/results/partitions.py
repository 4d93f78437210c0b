"""Co-clustering and a representative partition, from all the chains and without an N x N matrix."""

from itertools import chain
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import entr

from bnp_jax.core.contingency import count_pairs
from bnp_jax.infer.running.draw_storage import Draw, select_labelled_draws, subsample_labels
from bnp_jax.results.alignment import subsample_evenly
from bnp_jax.results.selection import validate_result_size
from bnp_jax.results.view import FitView

_MAX_CANDIDATES, _MAX_REFERENCE_DRAWS = 24, 64


def compute_co_clustering(fit: FitView, items: Any = None, *, pairs: Any = None) -> xr.DataArray:
    """Return the probability that two items share a component. An item is an index into `fit.data.values`.

    Args:
        items: [n], for a matrix (item, item_2).
        pairs: [n, 2], for a vector (pair).
    """
    if (items is None) == (pairs is None):
        raise TypeError("pass exactly one of items and pairs")
    indices = np.asarray(pairs if items is None else items)
    if (
        indices.dtype.kind not in "iu"
        or indices.ndim == 0
        or indices.shape[1:] != ((2,) if items is None else ())
    ):
        raise ValueError(
            f"expected integers as items [n] or pairs [n, 2], got {indices.dtype} {indices.shape}"
        )
    if (is_out_of_range := (indices < 0) | (indices >= fit.data.num_items)).any():
        raise ValueError(
            f"item {indices[is_out_of_range][0]} is out of range for {fit.data.num_items:,} items"
        )
    if items is None:
        first_items, second_items = indices.T
        layout: dict[str, Any] = {
            "dims": "pair",
            "coords": {"item": ("pair", first_items), "item_2": ("pair", second_items)},
        }
    else:
        validate_result_size("the matrix", len(indices) ** 2, "pass fewer items, or pairs")
        first_items = indices[:, None]
        second_items = indices
        layout = {"coords": [("item", indices), ("item_2", indices)]}
    draws = _get_labelled_draws(fit)
    match_counts = np.zeros(np.broadcast(first_items, second_items).shape, np.int32)
    for draw in draws:
        match_counts += draw.labels[first_items] == draw.labels[second_items]
    return xr.DataArray(match_counts / len(draws), name="co_clustering", **layout)


def select_partition(fit: FitView) -> list[np.ndarray]:
    """Return a representative partition, one array per group, in the fit's numbering.

    Among `labels()` and a subsample of the draws, it has the least posterior mean variation of information.
    """
    max_components = fit.run.max_components
    references = [
        subsample_labels(draw.labels)
        for draw in subsample_evenly(_get_labelled_draws(fit), _MAX_REFERENCE_DRAWS)
    ]
    candidates = subsample_evenly(select_labelled_draws(fit.posterior.pooled), _MAX_CANDIDATES)

    def compute_loss(labels: np.ndarray) -> float:
        # The entropy of the references is the same for every candidate.
        labels = subsample_labels(labels)
        joint_entropy = np.mean(
            [
                _compute_entropy(count_pairs(labels, reference, (max_components, max_components)))
                for reference in references
            ]
        )
        return float(2 * joint_entropy - _compute_entropy(np.bincount(labels)))

    best_labels = min([fit.posterior.labels, *(draw.labels for draw in candidates)], key=compute_loss)
    return fit.data.split(best_labels.astype(np.int32))


def _get_labelled_draws(fit: FitView) -> list[Draw]:
    return select_labelled_draws(list(chain.from_iterable(fit.posterior.draws)))


def _compute_entropy(counts: np.ndarray) -> float:
    counts = counts[counts > 0]
    return float(entr(counts / counts.sum()).sum())
