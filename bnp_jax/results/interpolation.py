"""Shares at times that have no items, from those of the nearest periods and the model's weights.

Shapes: S draws, n samples, m times, K slots.
"""

import numpy as np

from bnp_jax.distributions.multipliers import Neighbours
from bnp_jax.results.set_shares import SetShares


def interpolate_shares(
    rng: np.random.Generator,
    estimate: SetShares,
    periods: np.ndarray,
    neighbours: Neighbours,
    weights: np.ndarray,
    draws: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each draw's expected shares [S, m, K], and population shares [n, m, K] for `draws` [n].

    The two nearest periods have the coefficients of an Ornstein-Uhlenbeck bridge with the draw's q_range, and
    the model's weights have the remainder. So the shares are continuous, and far from the data they are the
    model's forecast. Without a q_range the times are independent, and only `weights` is used.

    Args:
        periods: the non-empty sets of `estimate`, in time order. `neighbours` indexes these.
        weights: [S, m, K], the model's weights at the m times.
    """
    if "q_range" not in estimate.draws[0].parameters.hyperparameters:
        return weights, weights[draws]
    ranges = np.array([draw.parameters.hyperparameters["q_range"] for draw in estimate.draws], float)[
        :, None, None
    ]
    # The innovation variance across each gap, relative to the stationary variance, and the correlation.
    decays = np.stack([neighbours.left_distance, neighbours.right_distance])[:, None, :, None] / ranges
    left_variance, right_variance = -np.expm1(-2 * decays)
    left_correlation, right_correlation = np.exp(-decays)
    total_variance = -np.expm1(-2 * decays.sum(0))
    left_coefficient = left_correlation * right_variance / total_variance
    right_coefficient = right_correlation * left_variance / total_variance
    model_coefficient = 1 - left_coefficient - right_coefficient
    left_sets, right_sets = (periods[(neighbours.right_index + shift) % len(periods)] for shift in (-1, 0))
    expected = (
        left_coefficient * estimate.shares[:, left_sets]
        + right_coefficient * estimate.shares[:, right_sets]
        + model_coefficient * weights
    )

    # The weights supply only a part of the bridge's variance. The periods' own deviations supply the rest.
    means = estimate.shares[:, periods].mean(0)
    deviations = (means - means.mean(0))[rng.integers(len(periods), size=(len(draws), len(left_sets)))]
    noise_scale = np.sqrt(
        np.maximum(left_variance * right_variance / total_variance - model_coefficient**2, 0)
    )
    samples = model_coefficient[draws] * weights[draws] + noise_scale[draws] * deviations
    for coefficient, sets in (left_coefficient, left_sets), (right_coefficient, right_sets):
        samples += coefficient[draws] * estimate.sample_population(rng, sets, draws)
    return expected, samples.clip(0, 1)
