"""Prior expected component counts and the truncation that a prior needs. In float64, on the host."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, gammaln

from bnp_jax.core.hyperparameters import is_learned, validate_hyperparameter


def _convert_sizes(sizes: ArrayLike) -> np.ndarray:
    array = np.atleast_1d(sizes)
    if array.ndim != 1 or array.dtype.kind not in "iu" or (array < 0).any() or not array.any():
        raise ValueError(f"sizes must be a number of items, or one for each group; got {sizes!r}")
    return array


def _validate_number(name: str, value: float, upper_bound: float = np.inf) -> None:
    if value is None or is_learned(value):
        raise TypeError(f"{name} must be a number here; for a prior, try its quantiles")
    validate_hyperparameter(name, value, upper_bound=upper_bound)


def expected_components(sizes: ArrayLike, gamma: float, alpha: float | None = None) -> float:
    """Return the mean number of components that groups of `sizes` occupy in an untruncated HDP.

    Without `alpha`, all the items draw from one Dirichlet process.
    """
    sizes = _convert_sizes(sizes)
    _validate_number("gamma", gamma)
    if alpha is None:
        return float(gamma * (digamma(gamma + sizes.sum()) - digamma(gamma)))
    _validate_number("alpha", alpha)
    # M tables have on average the integral of exp(-s) (1 - t ** M) / (1 - t) dishes, for t = exp(-s / gamma).
    s = np.exp(np.linspace(np.log(min(gamma / sizes.sum(), 1)) - 14, 4, 600))
    t, log_generating = np.exp(-np.minimum(s / gamma, 600)), 0
    for size, multiplicity in zip(*np.unique(sizes, return_counts=True), strict=True):
        log_rising = [gammaln(x + size) - gammaln(x) for x in (alpha * t, alpha)]
        log_generating += multiplicity * (log_rising[0] - log_rising[1])
    return float(np.trapezoid(s * np.exp(-s) * np.expm1(log_generating) / np.expm1(-s / gamma), np.log(s)))


def expected_occupied(log_weights: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """Return the mean number of slots [...] that groups of `sizes` [G] occupy.

    `log_weights` is [..., G, K], or [..., K] with one size. Average the result over prior draws of any block.
    """
    weights = np.exp(np.asarray(log_weights, float))
    group_weights = weights if np.ndim(sizes) else weights[..., None, :]
    return (1 - ((1 - group_weights).clip(0) ** _convert_sizes(sizes)[:, None]).prod(-2)).sum(-1)


def truncation_for(sizes: ArrayLike, gamma: float, error: float = 0.01) -> int:
    """Return a truncation K that changes an HDP's prior on the data by at most `error` in total variation.

    The truncated and untruncated priors can differ only if some item is assigned to the last slot, whose mean
    weight is (gamma / (1 + gamma)) ** (K - 1).
    """
    _validate_number("gamma", gamma)
    _validate_number("error", error, upper_bound=1.0)
    return 1 + math.ceil(math.log(_convert_sizes(sizes).sum() / error) / math.log1p(1 / gamma))
