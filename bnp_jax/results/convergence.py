"""Rank-normalised R-hat and effective sample size (Vehtari et al. 2021), NaN for a constant trace.

ArviZ has these too, but takes seconds to import and gives a constant trace a full sample size.
"""

import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

MIN_DRAWS = 8


def compute_r_hat(values: np.ndarray) -> float:
    """Return the R-hat of `values` [chain, draw].

    It is NaN if they are too few, constant or not finite, and infinite if the chains are constant at
    different values.
    """
    if not _is_informative(values):
        return np.nan
    folded = np.abs(values - np.median(values))
    return float(
        np.fmax(
            _compute_scale_reduction(_compute_split_scores(values)),
            _compute_scale_reduction(_compute_split_scores(folded)),
        )
    )


def compute_ess(values: np.ndarray) -> float:
    """Return the bulk effective sample size of `values` [chain, draw]; NaN as for `compute_r_hat`."""
    if not _is_informative(values) or np.ptp(scores := _compute_split_scores(values)) == 0:
        return np.nan
    with np.errstate(divide="ignore"):
        sample_size = float(effective_sample_size(scores))
    return float(values.size if sample_size < 0 else min(sample_size, values.size))


def _is_informative(values: np.ndarray) -> bool:
    return bool(values.shape[1] >= MIN_DRAWS and np.isfinite(values).all() and np.ptp(values) > 0)


def _compute_scale_reduction(scores: np.ndarray) -> float:
    if not np.ptp(scores, axis=1).any():  # rounding would leave a variance just above zero
        return np.inf if np.ptp(scores) else np.nan
    return float(gelman_rubin(scores))


def _compute_split_scores(values: np.ndarray) -> np.ndarray:
    """Return the normal scores of the ranks of `values`, with each half of a chain as a chain."""
    half = values.shape[1] // 2
    halves = np.concatenate([values[:, :half], values[:, -half:]])
    ranks = pd.Series(halves.ravel()).rank().to_numpy()
    return ndtri((ranks - 0.375) / (ranks.size + 0.25)).reshape(halves.shape)
