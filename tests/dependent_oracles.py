"""Partition probabilities under mixed and thinned measures at two times, by quadrature and by simulation."""

import functools
import itertools

import numpy as np
from scipy import integrate
from scipy.special import gamma as gamma_function
from scipy.special import poch

from tests import oracles

MASS, SIGMA = np.array([1.0, 0.5]), 0.5
Q = {"mixed": np.array([[1, 0.2], [0.5, 2]]), "thinned": np.array([[0.9, 0.3], [0.4, 0.7]])}
_STEP = 0.35
_U = np.exp(np.array(np.meshgrid(*[np.arange(-26, 26, _STEP)] * 2, indexing="ij")))


def compute_laplace_exponent(x, sigma):
    return np.expm1(sigma * np.log1p(x)) / sigma if sigma else np.log1p(x)


def list_atom_types(kind, mass=MASS, q=None):
    """Return every type of atom, as (its mass, its multiplier at each time)."""
    q = Q[kind] if q is None else q
    if kind == "mixed":
        return list(zip(mass, q, strict=True))
    patterns = np.array(list(itertools.product([0, 1], repeat=q.shape[1])))
    return [
        (a * np.prod(np.where(z, row, 1 - row)), z) for a, row in zip(mass, q, strict=True) for z in patterns
    ]


def build_top_level_eppf(kind, mass=MASS, sigma=SIGMA, q=None):
    """Return the top-level partition probability, a function of the block sizes [2, K] at the two times."""
    atoms = [(a, c, np.tensordot(c, _U, 1)) for a, c in list_atom_types(kind, mass, q)]
    survival = np.exp(-sum(a * compute_laplace_exponent(tilt, sigma) for a, _, tilt in atoms))

    @functools.cache
    def compute_block_weight(m):
        weight = poch(1 - sigma, sum(m) - 1)
        return sum(
            a * weight * np.prod(np.power(c, m)) * (1 + tilt) ** (sigma - sum(m)) for a, c, tilt in atoms
        )

    @functools.cache
    def compute_probability(blocks):
        totals = np.sum(blocks, 0)
        measure = _U[0] ** totals[0] * _U[1] ** totals[1] / gamma_function(totals).prod()
        return (measure * survival * np.prod([compute_block_weight(m) for m in blocks], 0)).sum() * _STEP**2

    return lambda m: compute_probability(tuple(sorted(map(tuple, np.transpose(m).tolist()))))


@functools.cache
def compute_stirling(n, m, sigma):
    if n == 0 or m == 0:
        return float(n == m)
    return (
        compute_stirling(n - 1, m - 1, sigma) + (n - 1 - m * sigma) * compute_stirling(n - 1, m, sigma)
        if m <= n
        else 0.0
    )


@functools.cache
def compute_ngg_weight(n, m, mass, sigma):
    """Return the coefficient of the Stirling numbers for `n` draws from an NGG at `m` tables."""

    def compute_integrand(x):
        return np.exp(
            n * x + (m * sigma - n) * np.logaddexp(0, x) - mass * compute_laplace_exponent(np.exp(x), sigma)
        )

    return mass**m / gamma_function(n) * integrate.quad(compute_integrand, -30, 60, points=[0], limit=200)[0]


def build_two_document_prior(eppf, layer="dp", alpha=1.5, group_sigma=0.0):
    """Return the label prior, with the first three items at one time and the last two at another."""

    def compute_probability(labels):
        counts = np.array(
            [np.bincount(part, minlength=labels.max() + 1) for part in (labels[:3], labels[3:])]
        )
        if layer == "flat":
            return eppf(counts)
        total = 0.0
        for table_counts in itertools.product(*(range(min(n, 1), n + 1) for n in counts.ravel())):
            m = np.reshape(table_counts, counts.shape)
            seating_weight = np.prod(
                [
                    compute_stirling(*cell, group_sigma)
                    for cell in zip(counts.ravel(), table_counts, strict=True)
                ]
            )
            total += (
                seating_weight
                * compute_ngg_weight(3, m[0].sum(), alpha, group_sigma)
                * compute_ngg_weight(2, m[1].sum(), alpha, group_sigma)
                * eppf(m)
            )
        return total

    return compute_probability


def simulate_finite_prior(kind, slots_per_region=3, alpha=1.5, num_draws=2_000_000):
    """Estimate the two-document prior under the finite model and a DP layer from `num_draws` simulations."""
    rng, q = np.random.default_rng(0), Q[kind]
    arrivals = rng.exponential(size=(num_draws, slots_per_region - 1, 2)).cumsum(1)
    rates = (1 + SIGMA * arrivals / MASS) ** (1 / SIGMA)
    remainder = rng.gamma(MASS * rates[:, -1] ** SIGMA / (1 - SIGMA)) * (1 - SIGMA) / rates[:, -1]
    jumps = rng.gamma(1 - SIGMA, size=rates.shape) / rates
    labels = []
    for time, num_items in enumerate((3, 2)):
        multipliers = q[:, time] if kind == "mixed" else rng.random(jumps.shape) < q[:, time]
        masses = np.hstack([(jumps * multipliers).reshape(num_draws, -1), remainder * q[:, time]])
        predictive = alpha * masses / masses.sum(1, keepdims=True)
        for item_index in range(num_items):
            labels.append((predictive.cumsum(1) < rng.random((num_draws, 1)) * (alpha + item_index)).sum(1))
            predictive[np.arange(num_draws), labels[-1]] += 1

    def encode_partition(labels):
        return sum(
            (labels[i] == labels[j]) * 2**n for n, (i, j) in enumerate(itertools.combinations(range(5), 2))
        )

    frequencies = np.bincount(encode_partition(labels)) / num_draws
    return lambda labels: frequencies[encode_partition(labels)]


def compute_posterior(prior, max_blocks=None):
    return oracles.compute_posterior(
        np.concatenate(oracles.DOCUMENTS), prior, oracles.build_categorical_evidence(0.5, 3), max_blocks
    )
