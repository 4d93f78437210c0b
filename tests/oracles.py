"""Posteriors by enumeration, in float64 and sharing no code with the library."""

import functools
import itertools
import math

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, poch

DOCUMENTS = [[0, 0, 1], [1, 2]]


def list_partitions(n):
    """Return every partition of `n` items, as labels in order of first appearance."""
    partitions = [(0,)]
    for _ in range(n - 1):
        partitions = [(*labels, new) for labels in partitions for new in range(max(labels) + 2)]
    return np.array(partitions)


@functools.cache
def compute_stirling(n, m):
    """Return the unsigned Stirling number of the first kind."""
    if n == 0 or m == 0:
        return int(n == m)
    return compute_stirling(n - 1, m - 1) + (n - 1) * compute_stirling(n - 1, m)


def build_dp_eppf(gamma):
    """Return the DP's exchangeable partition probability function (EPPF), of the block sizes `m`."""
    return lambda m: gamma ** len(m) * np.prod([math.factorial(k - 1) for k in m]) / poch(gamma, sum(m))


def build_truncated_dp_eppf(gamma, num_sticks):
    """Return the EPPF of a DP truncated at `num_sticks`, summed over all assignments of blocks to slots."""

    def compute_probability(m):
        total = 0.0
        for slots in itertools.permutations(range(num_sticks), len(m)):
            counts = np.bincount(slots, m, num_sticks)
            tail_counts = counts.sum() - counts.cumsum()
            total += np.exp(np.sum(np.log(gamma) + betaln(1 + counts, gamma + tail_counts)[:-1]))
        return total

    return compute_probability


def compute_franchise_probability(counts, eppf, alpha, kappa=0.0, direct_counts=0):
    """Return the probability of `counts` [R, K], and of `direct_counts` [K] draws from the top level."""
    options = []
    for (row, column), n in np.ndenumerate(counts):
        extra_weight = kappa if row == column else 0.0
        weights = [
            sum(
                compute_stirling(n, m) * math.comb(m, s) * alpha**s * extra_weight ** (m - s)
                for m in range(s, n + 1)
            )
            for s in range(n + 1)
        ]
        options.append([(column, s, weight) for s, weight in enumerate(weights) if weight])
    total = 0.0
    for choice in itertools.product(*options):
        columns, table_counts, weights = zip(*choice, strict=True)
        m = (np.bincount(columns, table_counts) + direct_counts).astype(int)
        total += np.prod(weights) * eppf(m) if m.all() else 0.0
    return total / np.prod(poch(alpha + kappa, counts.sum(1)))


def build_hdp_prior(groups, eppf, alpha):
    def compute_probability(labels):
        counts = np.zeros((max(groups) + 1, labels.max() + 1), int)
        np.add.at(counts, (groups, labels), 1)
        return compute_franchise_probability(counts, eppf, alpha) if len(counts) > 1 else eppf(counts[0])

    return compute_probability


def build_hmm_prior(is_start, eppf, alpha, kappa):
    def compute_probability(labels):
        num_states, next_steps = labels.max() + 1, np.flatnonzero(~np.array(is_start))
        counts = np.zeros((num_states, num_states), int)
        np.add.at(counts, (labels[next_steps - 1], labels[next_steps]), 1)
        return compute_franchise_probability(
            counts, eppf, alpha, kappa, np.bincount(labels[is_start], minlength=num_states)
        )

    return compute_probability


def build_categorical_evidence(eta, num_words):
    def compute_evidence(words):
        words = words[~np.isnan(words)].astype(int)
        return np.prod(poch(eta, np.bincount(words))) / poch(eta * num_words, len(words))

    return compute_evidence


def build_poisson_evidence(shape, mean):
    def compute_evidence(x):
        n, total, rate = (~np.isnan(x)).sum(0), np.nansum(x, 0), shape / mean
        log_evidence = (
            gammaln(shape + total)
            - gammaln(shape)
            + shape * np.log(rate)
            - (shape + total) * np.log(rate + n)
        )
        return np.exp(log_evidence.sum() - np.nansum(gammaln(x + 1)))

    return compute_evidence


def build_normal_evidence(spread, is_diagonal=False, num_draws=100_000):
    """The evidence has a closed form for complete rows, and otherwise averages over prior covariances."""

    def compute_complete_evidence(x):
        (n, c), rows = x.shape, np.eye(len(x)) + 1 / spread
        return stats.matrix_t.pdf(x, np.zeros((n, c)), rows, spread * np.eye(c), 3) if n else 1.0

    def compute_incomplete_evidence(x):
        (n, c), is_observed = x.shape, ~np.isnan(x).ravel()
        covariances = stats.invwishart.rvs(c + 2, spread * np.eye(c), num_draws, random_state=0)
        joint = np.einsum("ij,sab->siajb", np.eye(n) + 1 / spread, covariances).reshape(num_draws, n * c, -1)
        joint, value = joint[:, is_observed][:, :, is_observed], x.ravel()[is_observed]
        distance = np.linalg.solve(joint, value[:, None])[..., 0] @ value
        return np.mean(np.exp(-distance / 2) / np.sqrt(np.linalg.det(2 * np.pi * joint)))

    def compute_evidence(x):
        if is_diagonal:
            return np.prod([compute_complete_evidence(column[~np.isnan(column)][:, None]) for column in x.T])
        return compute_incomplete_evidence(x) if np.isnan(x).any() else compute_complete_evidence(x)

    return compute_evidence


def compute_posterior(values, prior, compute_evidence, max_blocks=None):
    """Return the probability of each partition given at most `max_blocks` blocks, and the log evidence."""
    values = np.asarray(values, float)
    compute_block_evidence = functools.cache(lambda members: compute_evidence(values[list(members)]))
    joint = np.array(
        [
            prior(labels)
            * np.prod([compute_block_evidence(tuple(np.flatnonzero(labels == k))) for k in set(labels)])
            for labels in list_partitions(len(values))
        ]
    ) * (list_partitions(len(values)).max(1) < (max_blocks or len(values)))
    return joint / joint.sum(), np.log(joint.sum())


def compute_expected_blocks(probabilities, n=5):
    return probabilities @ (list_partitions(n).max(1) + 1)


def compute_path_posterior(log_transitions, log_likelihood, is_start):
    """Return every state path, its posterior probability, and the log evidence."""
    num_steps, num_states = log_likelihood.shape
    paths = np.array(list(itertools.product(range(num_states), repeat=num_steps)))
    sources = np.where(is_start, num_states, np.roll(paths, 1, axis=1))
    joint = (log_transitions[sources, paths] + log_likelihood[np.arange(num_steps), paths]).sum(1)
    log_evidence = np.logaddexp.reduce(joint)
    return paths, np.exp(joint - log_evidence), log_evidence
