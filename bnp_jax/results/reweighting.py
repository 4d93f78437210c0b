"""Correction of a set of groups for shrinkage towards a prior that it shares with other sets.

An ambiguous item is labelled in proportion to its group's prior weights, so a count of labels understates how
far a set lies from those weights. Given the shared parameters the groups are independent, and each group's
draws can be reweighted by importance sampling to a set-specific prior. That prior is the fitted one times a
factor for each set and component, found by EM so that it equals the set's reweighted shares.

Shapes: S draws, G groups, M sets, K slots, and C cells, which are the distinct pairs of a set and a period.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import gammaln, softmax

from bnp_jax.infer.running.draw_storage import Draw

_MAX_ITERATIONS, _TOLERANCE = 30, 2e-4
# The fitted prior counts as this many groups of each set, which regularises a set of one group.
_PRIOR_GROUPS = 1.0
_MIN_WEIGHT = 1e-12


class GroupSets(NamedTuple):
    """Non-empty groups [G], each in one of `num_sets` sets."""

    groups: np.ndarray  # indices into the data
    set_index: np.ndarray
    period_index: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray  # in the mean over a set
    num_sets: int

    def select_groups(self, index: np.ndarray) -> "GroupSets":
        return GroupSets(*(np.asarray(field)[index] for field in self[:-1]), self.num_sets)  # type: ignore[call-arg]

    def sum_by_set(self, values: np.ndarray) -> np.ndarray:
        """Return the sum [M] of `values` [G] in each set."""
        return np.bincount(self.set_index, values, self.num_sets)

    @property
    def fractions(self) -> np.ndarray:
        """`weights` [G], normalised to sum to 1 in each set."""
        return self.weights / self.sum_by_set(self.weights)[self.set_index]


def compute_reweighting_ratios(
    sets: GroupSets, draws: list[Draw], counts: list[sparse.coo_array]
) -> np.ndarray:
    """Return each set's shares under its own prior, divided by those under the fitted prior, [M, K].

    Args:
        draws: from one chain, so that their components are the same.
        counts: each draw's item counts [G, K] for the groups of `sets`.
    """
    max_components, fractions = len(draws[0].sizes), sets.fractions
    (cell_set, cell_period), group_cell = np.unique(
        np.stack([sets.set_index, sets.period_index]), axis=1, return_inverse=True
    )
    group_cell = group_cell.ravel()
    cells_to_sets = sparse.csr_array(
        (np.bincount(group_cell, fractions), (cell_set, np.arange(len(cell_set)))),
        shape=(sets.num_sets, len(cell_set)),
    )
    fitted_weights = np.maximum(
        [draw.parameters.weights[cell_period] for draw in draws], _MIN_WEIGHT
    )  # [S, C, K]
    has_layer = "alpha" in draws[0].parameters.hyperparameters
    alpha = np.array([draw.parameters.hyperparameters.get("alpha", 1.0) for draw in draws], float)[
        :, None, None
    ]

    # One entry for each non-zero count.
    draw_index = np.repeat(np.arange(len(draws)), [matrix.nnz for matrix in counts])
    group, slot, count = (
        np.concatenate([getattr(matrix, name) for matrix in counts]) for name in ("row", "col", "data")
    )
    draw_group = draw_index * len(fractions) + group
    draw_cell_slot = (draw_index * len(cell_set) + group_cell[group]) * max_components + slot
    set_slot = sets.set_index[group].astype(np.intp) * max_components + slot
    contribution = count * (fractions / sets.lengths)[group]

    def compute_log_prior(weights: np.ndarray) -> np.ndarray:
        """Return the log prior [S, G] of each group's labels under `weights` [S, C, K], up to a constant."""
        if has_layer:
            shapes = alpha * weights
            terms = gammaln(count + shapes.take(draw_cell_slot)) - gammaln(shapes).take(draw_cell_slot)
        else:
            terms = count * np.log(weights).take(draw_cell_slot)
        return np.bincount(draw_group, terms, len(draws) * len(fractions)).reshape(len(draws), -1)

    def compute_shares(log_importance: np.ndarray) -> np.ndarray:
        terms = contribution * softmax(log_importance, 0).take(draw_group)
        return np.bincount(set_slot, terms, sets.num_sets * max_components).reshape(-1, max_components)

    log_fitted, fitted_mean = compute_log_prior(fitted_weights), cells_to_sets @ fitted_weights.mean(0)
    prior_fraction = (_PRIOR_GROUPS / (_PRIOR_GROUPS + sets.sum_by_set(np.ones(len(fractions)))))[:, None]
    weights, shares = fitted_weights.copy(), compute_shares(np.zeros_like(log_fitted))
    initial_shares = shares
    for _ in range(_MAX_ITERATIONS):
        target = shares + prior_fraction * (fitted_mean - shares)
        weights *= (target / np.maximum(cells_to_sets @ weights.mean(0), _MIN_WEIGHT))[cell_set]
        weights = np.maximum(weights / weights.sum(2, keepdims=True), _MIN_WEIGHT)
        previous_shares, shares = shares, compute_shares(compute_log_prior(weights) - log_fitted)
        if np.abs(shares - previous_shares).max() < _TOLERANCE:
            break
    return np.divide(shares, initial_shares, out=np.ones_like(shares), where=initial_shares > 0)
