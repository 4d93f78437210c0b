"""Matching of the components of one partition to those of another, by the items that they share.

An `order` [K] is a permutation: component `order[k]` gets index k. Nothing here depends on a slot's index, so
permuting the slots of any draw changes no result.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from scipy.optimize import linear_sum_assignment

from bnp_jax.core.contingency import count_pairs
from bnp_jax.infer.running.draw_storage import Draw, select_labelled_draws, subsample_labels

T = TypeVar("T")
_MAX_VOTING_DRAWS = 15


def subsample_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`, starting from the last, in reverse order."""
    return [items[i] for i in np.linspace(len(items) - 1, 0, min(max_count, len(items))).round().astype(int)]


def match_components(overlap: np.ndarray, rank: np.ndarray, min_overlap: float = 0.0) -> np.ndarray:
    """Return the order that pairs the columns of `overlap` [K, K] with its rows to maximise shared items.

    A pair must share over `min_overlap` of the mean of its two sizes. The unmatched columns go, in the order
    `rank` [K], to the empty rows first and then to the other unmatched rows. `rank` also breaks ties.
    """
    overlap = overlap[:, rank]
    row_sums, column_sums = overlap.sum(1), overlap.sum(0)
    rows, columns = np.flatnonzero(row_sums), np.flatnonzero(column_sums)
    i, j = linear_sum_assignment(overlap[np.ix_(rows, columns)], maximize=True)
    rows, columns = rows[i], columns[j]
    is_paired = overlap[rows, columns] > min_overlap * (row_sums[rows] + column_sums[columns]) / 2
    order, is_unmatched = np.full(len(rank), -1), np.ones(len(rank), bool)
    order[rows[is_paired]], is_unmatched[columns[is_paired]] = columns[is_paired], False
    unmatched_rows = np.flatnonzero(order < 0)
    order[unmatched_rows[np.argsort(row_sums[unmatched_rows], kind="stable")]] = np.flatnonzero(is_unmatched)
    return rank[order]


def compute_majority_labels(partitions: Iterable[np.ndarray]) -> np.ndarray:
    """Return each item's majority label [N] in `partitions`, by the Boyer-Moore vote.

    An item with no majority gets its label in one of the last partitions.
    """
    partitions = iter(partitions)
    candidates = next(partitions)
    margins = np.ones(len(candidates), np.int32)
    for labels in partitions:
        candidates = np.where(margins == 0, labels, candidates)
        margins += (labels == candidates).view(np.int8) * np.int8(2) - np.int8(1)
    return candidates


def align_chain(draws: list[Draw]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the orders that match one chain's `draws` to its majority labels, and those labels [N]."""
    max_components = len(draws[0].sizes)

    def compute_order(draw: Draw, reference: np.ndarray) -> np.ndarray:
        overlap = count_pairs(
            reference if draw.has_all_labels else subsample_labels(reference),
            draw.labels,
            (max_components, max_components),
        )
        return match_components(overlap, _rank_slots(draw))

    def permute_labels(draw: Draw, order: np.ndarray) -> np.ndarray:
        return order.argsort().astype(draw.labels.dtype).take(draw.labels)

    # One draw is a noisy reference and may be an outlier, so it is only used to align the voting draws.
    voting_draws = subsample_evenly(select_labelled_draws(draws), _MAX_VOTING_DRAWS)
    middle_draw = voting_draws[len(voting_draws) // 2]
    initial_reference = permute_labels(middle_draw, _rank_slots(middle_draw))
    majority_labels = compute_majority_labels(
        permute_labels(draw, compute_order(draw, initial_reference)) for draw in voting_draws
    )
    return [compute_order(draw, majority_labels) for draw in draws], majority_labels


def _rank_slots(draw: Draw) -> np.ndarray:
    """Return the slot indices sorted by decreasing size, then by decreasing weight."""
    return np.lexsort((-draw.parameters.weights.sum(0), -draw.sizes))


def compute_agreement(first: list[np.ndarray], second: list[np.ndarray], max_components: int) -> np.ndarray:
    """Return each component's shared items and mean size, [2, K], averaged over pairs of aligned partitions.

    The pairs are `zip(first, second)`. The ratio of the two rows is Dice's coefficient.
    """
    overlap = sum(
        count_pairs(a, b, (max_components, max_components)) for a, b in zip(first, second, strict=True)
    )
    return np.stack([np.diagonal(overlap), (np.sum(overlap, 0) + np.sum(overlap, 1)) / 2]) / len(first)
