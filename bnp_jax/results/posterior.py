"""A run's draws in one numbering of the components, and the agreement between its chains."""

from functools import cached_property

import numpy as np

from bnp_jax.core.contingency import count_pairs
from bnp_jax.infer.running.draw_storage import Draw, Parameters, select_labelled_draws
from bnp_jax.infer.running.record import Run
from bnp_jax.infer.sampler import SIZEABLE_FRACTION
from bnp_jax.results import alignment, averaging
from bnp_jax.results.averaging import Estimate

# Two chains agree if they reach these recurrences: for every sizeable component, and over all the items.
MIN_RECURRENCE, _MIN_OVERALL_RECURRENCE = 0.8, 0.9
_RECURRENCE_TOLERANCE = 0.05  # for a transient component, whose agreement is mostly noise
_COMPARED_ITEMS, _MIN_COMPARED_DRAWS, _MAX_COMPARED_DRAWS = 1 << 22, 8, 64
# After an update, a component keeps an old index only if it has this overlap with the old component.
_MIN_ANCHOR_OVERLAP = 0.1
_MAX_WINDOWS, _MIN_WINDOW_DRAWS = 4, 4


class Posterior:
    """A run's draws, aligned on construction and averaged on demand. It depends only on the run.

    Attributes:
        reported_chain: the chain that the components of the other chains are matched to.
        draws: every chain's stored draws, all in the fit's numbering.
        pooled_chains: the chains that estimates and intervals use: all of them.
        agreeing_chains: the reported chain, and those that agree with it on every sizeable component.
        chain_recurrence: [chain, K], each component's agreement between that chain and the reported one,
            relative to its agreement between distant draws within them: 1 if the chains are as similar as
            draws of one chain, 0 if one lacks it. NaN for the reported chain, and where the agreement within
            the chains is 0 or undefined.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.reported_chain = run, _select_typical_chain(run.trace)
        draws = _align_chains(run.draws, self.reported_chain)
        recurrence, is_agreeing = _compare_chains(draws, self.reported_chain)
        self.pooled_chains = list(range(len(draws)))
        self.agreeing_chains: list[int] = np.flatnonzero(is_agreeing).tolist()
        order = _compute_final_order(run, _concatenate_chains(draws, self.reported_chain))
        self.chain_recurrence = recurrence[:, order]
        self.draws = [[draw.permute_components(order) for draw in draws.pop(0)] for _ in run.draws]

    @cached_property
    def pooled(self) -> list[Draw]:
        """The draws of all the chains."""
        return [draw for draws in self.draws for draw in draws]

    @cached_property
    def estimate(self) -> Estimate:
        """The mean of the pooled draws."""
        return averaging.compute_estimate(self.run, self.pooled)

    @cached_property
    def chain_estimates(self) -> list[Estimate]:
        """The mean of each chain."""
        if len(self.draws) == 1:
            return [self.estimate]
        return [averaging.compute_estimate(self.run, draws) for draws in self.draws]

    @cached_property
    def group_counts(self) -> np.ndarray:
        """The mean item counts [G, K] of each group in each component."""
        return averaging.compute_mean_counts(self.run.data.group_index, self.run.data.num_groups, self.pooled)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each component's mean share [K] of the items."""
        return np.mean([draw.sizes for draw in self.pooled], 0) / self.run.data.num_items

    @cached_property
    def labels(self) -> np.ndarray:
        """Each item's majority component [N], or else its component in a late draw of the reported chain."""
        return _compute_majority_labels(_concatenate_chains(self.draws, self.reported_chain)).astype(np.int32)

    @cached_property
    def recurrence(self) -> np.ndarray:
        """The mean [K] of `chain_recurrence` over the other chains; NaN with one chain, or an empty slot."""
        is_defined = ~np.isnan(self.chain_recurrence) & (self.shares > 0)
        return _divide_or_nan(np.where(is_defined, self.chain_recurrence, 0).sum(0), is_defined.sum(0))

    def select_predictors(self, max_count: int) -> list[tuple[Estimate, Parameters]]:
        """Return up to `max_count` parameters to average predictions over, each with its chain's estimate.

        They come from all the chains. Where topics were integrated out, each chain contributes the means of a
        few windows of consecutive draws, as one mean would average over topics that change during the run.
        """
        chains, estimates = self.pooled_chains, self.chain_estimates
        if estimates[0].draws[0].components is None:
            windows = [
                (chain, window)
                for chain in chains
                for window in self._split_windows(chain, max_count // len(chains))
            ]
            return [
                (self.chain_estimates[chain], averaging.compute_estimate(self.run, window).mean)
                for chain, window in alignment.subsample_evenly(windows, max_count)
            ]
        return alignment.subsample_evenly(
            [(estimate, draw) for estimate in estimates for draw in estimate.draws], max_count
        )

    def _split_windows(self, chain: int, max_count: int) -> list[list[Draw]]:
        draws = select_labelled_draws(self.draws[chain])
        num_windows = max(min(max_count, _MAX_WINDOWS, len(draws) // _MIN_WINDOW_DRAWS), 1)
        return [
            draws[len(draws) * i // num_windows : len(draws) * (i + 1) // num_windows]
            for i in range(num_windows)
        ]


def _select_typical_chain(trace: dict[str, np.ndarray]) -> int:
    """Return the chain with the most typical number of components; ties go to the highest log likelihood."""
    counts = [np.median(trace[name], 1) for name in ("num_components", "num_sizeable") if name in trace]
    deviations = [
        np.abs(medians - np.median(medians)) // max(0.1 * np.median(medians), 1) for medians in counts
    ]
    return int(np.lexsort((-trace["mean_log_likelihood"].mean(1), *deviations))[0])


def _align_chains(chains: list[list[Draw]], reported_chain: int) -> list[list[Draw]]:
    """Match each chain's draws to its majority labels, and those to the labels of the earlier chains.

    The reported chain comes first. Matching to all the earlier chains separates two components that the
    reported chain lacks, which would otherwise be averaged in one slot.
    """
    max_components, alignments = len(chains[0][0].sizes), [alignment.align_chain(draws) for draws in chains]
    aligned, references = list(chains), list[np.ndarray]()
    for chain in sorted(range(len(chains)), key=lambda chain: chain != reported_chain):
        draws = chains[chain]
        orders, majority_labels = alignments[chain]
        chain_order = np.arange(max_components)
        if references:
            total_sizes = sum(draw.sizes[order] for draw, order in zip(draws, orders, strict=True))
            overlap = np.sum(
                [
                    count_pairs(reference, majority_labels, (max_components, max_components))
                    for reference in references
                ],
                0,
            )
            chain_order = alignment.match_components(overlap, np.argsort(-total_sizes, kind="stable"))
        references.append(chain_order.argsort().astype(majority_labels.dtype).take(majority_labels))
        aligned[chain] = [
            draw.permute_components(order[chain_order]) for draw, order in zip(draws, orders, strict=True)
        ]
    return aligned


def _concatenate_chains(chains: list[list[Draw]], reported_chain: int) -> list[Draw]:
    """Return all the draws, with `reported_chain` last so that it decides a vote with no majority."""
    order = sorted(range(len(chains)), key=lambda chain: chain == reported_chain)
    return [draw for chain in order for draw in chains[chain]]


def _compare_chains(chains: list[list[Draw]], reported_chain: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the recurrence [chain, K] of each component in each chain, and whether the chain agrees."""
    max_components, num_items = len(chains[0][0].sizes), chains[0][0].sizes.sum()
    recurrence = np.full((len(chains), max_components), np.nan)
    is_agreeing = np.arange(len(chains)) == reported_chain
    num_draws = int(np.clip(_COMPARED_ITEMS // num_items, _MIN_COMPARED_DRAWS, _MAX_COMPARED_DRAWS))
    labels = [
        alignment.subsample_evenly([draw.labels for draw in draws if draw.has_all_labels], num_draws)
        for draws in chains
    ]
    # The baseline is the agreement within a chain, between draws that are half a run apart.
    half = max(len(labels[0]) // 2, 1)
    within = [
        alignment.compute_agreement(chain_labels[:half], chain_labels[-half:], max_components)
        for chain_labels in labels
    ]
    for chain in np.flatnonzero(~is_agreeing):
        shared_counts, sizes = alignment.compute_agreement(
            labels[chain], labels[reported_chain], max_components
        )
        within_shared_counts, within_sizes = (within[chain] + within[reported_chain]) / 2
        between = _divide_or_nan(shared_counts, sizes)
        expected = _divide_or_nan(within_shared_counts, within_sizes)
        recurrence[chain] = np.minimum(_divide_or_nan(between, expected), 1)
        is_sizeable = np.maximum(within[chain][1], within[reported_chain][1]) > SIZEABLE_FRACTION * num_items
        is_recurrent = (between >= MIN_RECURRENCE * expected - _RECURRENCE_TOLERANCE)[is_sizeable].all()
        is_agreeing[chain] = (
            is_recurrent and shared_counts.sum() >= _MIN_OVERALL_RECURRENCE * within_shared_counts.sum()
        )
    return recurrence, is_agreeing


def _compute_final_order(run: Run, pooled: list[Draw]) -> np.ndarray:
    """Return the final order: largest first, except that components of an earlier fit keep their indices."""
    weight_order = np.argsort(-averaging.compute_mean_weights(pooled), kind="stable")
    if run.reference_labels is None:
        return weight_order
    old_items = np.flatnonzero(run.reference_labels >= 0)  # -1 marks an item that `update` inserted
    overlap = count_pairs(
        run.reference_labels[old_items],
        _compute_majority_labels(pooled)[old_items],
        (run.max_components, run.max_components),
    )
    return alignment.match_components(overlap, weight_order, _MIN_ANCHOR_OVERLAP)


def _compute_majority_labels(draws: list[Draw]) -> np.ndarray:
    return alignment.compute_majority_labels(draw.labels for draw in draws if draw.has_all_labels)


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=denominator > 0)
