"""Each component's share of a set of groups, and its posterior in the population that the groups sample.

Shapes: S draws, G groups, M sets, K slots.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bnp_jax.infer.running.draw_storage import Draw, select_labelled_draws
from bnp_jax.results import conditionals
from bnp_jax.results.alignment import subsample_evenly
from bnp_jax.results.reweighting import GroupSets, compute_reweighting_ratios
from bnp_jax.results.selection import validate_result_size
from bnp_jax.results.view import FitView

# Fewer draws are used where their shares, or the counts that are reweighted, would exceed these sizes.
_MAX_SHARE_CELLS, _MAX_REWEIGHTED_ITEMS, _MIN_CHAIN_DRAWS = 1 << 24, 1 << 24, 4
# In degrees of freedom: the maximum weight that other sets, and other components, have in a correlation.
_OTHER_SETS_DOF, _OTHER_COMPONENTS_DOF = 10.0, 4.0
_MODEL_DOF, _KNOWN_DOF = 30.0, 1e6
_EPSILON = 1e-12


class SetShares(NamedTuple):
    """The shares of M sets in each draw, and how precisely each set's groups determine its population's."""

    draws: list[Draw]
    shares: np.ndarray  # [S, M, K]
    effective_size: np.ndarray  # [M, K], the number of independent items that would be as informative
    dof: np.ndarray  # [M, K], the degrees of freedom of that estimate

    def sample_population(self, rng: np.random.Generator, sets: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Sample the population shares [n, m, K] of `sets` [m], once for each of `draws` [n].

        Each is from the Jeffreys posterior of a proportion at the effective size (Korn and Graubard 1998).
        """
        shares, dof = self.shares[np.ix_(draws, sets)], self.dof[sets]
        effective_size = self.effective_size[sets] * rng.chisquare(dof, shares.shape) / dof
        return rng.beta(effective_size * shares + 0.5, effective_size * (1 - shares) + 0.5)


def estimate_set_shares(
    fit: FitView, set_index: np.ndarray, num_sets: int, group_weights: np.ndarray
) -> SetShares:
    """Estimate the shares of the sets that `set_index` [G] assigns the groups to. An empty set has zeros.

    Args:
        set_index: -1 for a group that is in no set.
        group_weights: [G], each group's weight in its set's mean.
    """
    data, max_components, chains = fit.data, fit.run.max_components, fit.posterior.draws
    groups = np.flatnonzero((set_index >= 0) & (data.lengths > 0))
    fields = (array[groups] for array in (set_index, fit._period_index, data.lengths, group_weights))
    sets = GroupSets(groups, *fields, num_sets)  # type: ignore[call-arg, arg-type]
    num_cells = max(num_sets, np.unique([sets.set_index, sets.period_index], axis=1).shape[1])
    num_draws = max(_MAX_SHARE_CELLS // (len(chains) * num_cells * max_components), _MIN_CHAIN_DRAWS)
    validate_result_size(
        "the draws of the shares", len(chains) * num_draws * num_cells * max_components, "use fewer sets"
    )
    chains = [subsample_evenly(select_labelled_draws(draws), num_draws) for draws in chains]
    draws = [draw for chain in chains for draw in chain]

    # Reweighting changes the shares little, so a random subset of many groups estimates it well enough.
    inclusion_probability = _MAX_REWEIGHTED_ITEMS / (len(draws) * sets.lengths.sum())
    subset = np.flatnonzero(np.random.default_rng(0).random(len(groups)) < inclusion_probability)
    is_reweighted = len(subset) > 0 and draws[0].parameters.transitions is None
    moments = _GroupMoments(sets, max_components)
    shares = []
    for chain in chains:
        chain_shares, counts = [], []
        for draw in chain:
            matrix = conditionals.compute_group_counts(data, draw, groups)
            chain_shares.append(moments.add_draw(matrix))
            counts.append(sparse.coo_array(matrix[subset]))
        ratios = compute_reweighting_ratios(sets.select_groups(subset), chain, counts) if is_reweighted else 1
        shares.append(np.array(chain_shares) * ratios)
    stacked = np.concatenate(shares)
    stacked /= np.maximum(stacked.sum(2, keepdims=True), _EPSILON)
    correlation = _compute_model_correlation(draws[-1], sets)
    return SetShares(draws, stacked, *moments.estimate_effective_size(correlation))


class _GroupMoments:
    """The variation between each set's groups, averaged over draws.

    If a group's items have intraclass correlation rho, a set's share p has the variance
    p (1 - p) (item_term + rho pair_term).
    """

    def __init__(self, sets: GroupSets, max_components: int) -> None:
        self.sets, self.num_draws, fractions = sets, 0, sets.fractions
        squares = sets.sum_by_set(fractions**2)
        self.item_term = np.maximum(sets.sum_by_set(fractions**2 / sets.lengths), _EPSILON)[:, None]
        self.pair_term = np.maximum(squares[:, None] - self.item_term, 0)
        self.group_dof = np.where(squares > 0, 1 / np.maximum(squares, _EPSILON) - 1, 0).clip(0)[:, None]
        # Dividing by 1 - fraction is the HC2 correction of a squared residual.
        self._mean_matrix, self._variance_matrix = (
            sparse.csr_array(
                (values, (sets.set_index, np.arange(len(fractions)))), shape=(sets.num_sets, len(fractions))
            )
            for values in (fractions, fractions**2 / np.maximum(1 - fractions, _EPSILON))
        )
        self._variance_sum, self._binomial_sum = np.zeros((2, sets.num_sets, max_components))

    def add_draw(self, counts: np.ndarray) -> np.ndarray:
        """Accumulate one draw's `counts` [G, K], and return its shares [M, K]."""
        group_shares = counts / self.sets.lengths[:, None]
        shares = self._mean_matrix @ group_shares
        group_shares -= shares[self.sets.set_index]
        self._variance_sum += self._variance_matrix @ np.square(group_shares, out=group_shares)
        self._binomial_sum += shares * np.maximum(1 - shares, 0)
        self.num_draws += 1
        return shares

    def estimate_effective_size(self, model_correlation: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the effective size [M, K] and its degrees of freedom [M, K].

        A set with few groups, or few that use a component, gives a noisy estimate of rho. This is shrunk
        towards that of the component in all the sets, and that towards the mean over the components.
        """
        binomial = self._binomial_sum / self.num_draws
        design_effect = self._variance_sum / np.maximum(self._binomial_sum, _EPSILON)
        raw_correlation = (design_effect - self.item_term) / np.maximum(self.pair_term, _EPSILON)
        group_dof = self.group_dof * (self.pair_term > _EPSILON)
        overall_correlation = _shrink_mean(
            raw_correlation, group_dof * binomial, model_correlation, 1e-6, axis=None
        ).clip(0, 1)
        effective_count = binomial / (self.item_term + overall_correlation * self.pair_term)
        raw_dof = group_dof * effective_count / np.maximum(group_dof + effective_count, _EPSILON)
        component_correlation = _shrink_mean(
            raw_correlation, raw_dof, overall_correlation, _OTHER_COMPONENTS_DOF, axis=0
        )
        prior_dof = np.minimum(raw_dof.sum(0) - raw_dof + _OTHER_COMPONENTS_DOF, _OTHER_SETS_DOF)
        correlation = (
            (raw_dof * raw_correlation + prior_dof * component_correlation) / (raw_dof + prior_dof)
        ).clip(0, 1)
        variance = self.item_term + correlation * self.pair_term
        dof = np.minimum(raw_dof + prior_dof, max(group_dof.sum(), 1) if group_dof.any() else _MODEL_DOF)
        # The variance of groups of one item does not depend on rho, so it is known.
        return 1 / variance, np.where(self.pair_term > _EPSILON, dof, _KNOWN_DOF)


def _shrink_mean(
    values: np.ndarray, weights: np.ndarray, prior: np.ndarray | float, prior_weight: float, axis: int | None
) -> np.ndarray:
    return ((weights * values).sum(axis) + prior_weight * prior) / (weights.sum(axis) + prior_weight)


def _compute_model_correlation(draw: Draw, sets: GroupSets) -> float:
    """Return the correlation between two labels of one group, for use when no set has two groups."""
    if draw.parameters.transitions is None:
        hyperparameters = draw.parameters.hyperparameters
        return 1 / (1 + float(hyperparameters["alpha"])) if "alpha" in hyperparameters else 0.0
    # Visits of geometric length L multiply the variance of a share by about 2 L - 1.
    visit_length = len(draw.labels) / (1 + np.count_nonzero(draw.labels[1:] != draw.labels[:-1]))
    return 2 * (visit_length - 1) / max(float(sets.lengths.mean()) - 1, 1)
