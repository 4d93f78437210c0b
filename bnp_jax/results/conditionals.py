"""Conditional draws of the weights and topics that the sampler integrated out, given one stored draw."""

import numpy as np
from scipy.special import softmax

from bnp_jax.core.contingency import count_pairs
from bnp_jax.data import Data
from bnp_jax.families.categorical import compute_pseudo_counts
from bnp_jax.infer.running.draw_storage import Draw, select_labelled_draws
from bnp_jax.results.view import FitView

_TARGET_NUM_DRAWS = 128


def repeat_labelled_draws(draws: list[Draw]) -> list[Draw]:
    """Return the labelled `draws`, repeated if they are few, so that collapsed variables are resampled."""
    draws = select_labelled_draws(draws)
    return draws * max(_TARGET_NUM_DRAWS // len(draws), 1)


def compute_group_counts(data: Data, draw: Draw, groups: np.ndarray) -> np.ndarray:
    """Return the item counts [g, K] of `groups` [g] in each component."""
    lengths = data.lengths[groups]
    rows = np.repeat(np.arange(len(groups)), lengths)
    items = (data.offsets[groups] - lengths.cumsum() + lengths)[rows] + np.arange(len(rows))
    return count_pairs(rows, draw.labels[items], (len(groups), len(draw.sizes)))


def has_ngg_layer(draw: Draw) -> bool:
    return "group_sigma" in draw.parameters.hyperparameters


def sample_group_weights(
    fit: FitView, draw: Draw, groups: np.ndarray, components: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample the weights [g, k] of `groups` [g] on `components` [k]. For sequences, return shares of steps.

    Requires that `has_ngg_layer(draw)` is false.
    """
    parameters, counts = draw.parameters, compute_group_counts(fit.data, draw, groups)
    if parameters.transitions is not None:
        counts = np.where(counts.any(1, keepdims=True), counts, draw.sizes)
        return counts[:, components] / counts.sum(1, keepdims=True)
    base_weights = parameters.weights[fit._period_index[groups]]
    if "alpha" not in parameters.hyperparameters:
        return base_weights[:, components]
    return _sample_dirichlet_columns(
        rng, counts + parameters.hyperparameters["alpha"] * base_weights, components[None]
    )


def compute_word_counts(data: Data, draw: Draw) -> np.ndarray:
    """Return the token counts [K, V] of each word in each topic."""
    shape = len(draw.sizes), len(draw.parameters.hyperparameters["log_word_prior"])
    words = data.values.reshape(-1)
    is_observed = ~np.isnan(words)
    return count_pairs(draw.labels[is_observed], words[is_observed].astype(np.intp), shape)


def sample_word_probs(
    fit: FitView,
    draw: Draw,
    components: np.ndarray,
    rng: np.random.Generator,
    words: np.ndarray | None = None,
) -> np.ndarray:
    """Sample the probabilities of `words` [k, n], or of all words, in the topics `components` [k]."""
    if draw.parameters.components is None:
        posterior = compute_word_counts(fit.data, draw)[components] + compute_pseudo_counts(
            draw.parameters.hyperparameters, np
        )
        return _sample_dirichlet_columns(
            rng, posterior, np.arange(posterior.shape[1])[None] if words is None else words
        )
    probs = np.exp(np.asarray(draw.parameters.components)[components])
    return probs if words is None else np.take_along_axis(probs, words, 1)


def _sample_dirichlet_columns(
    rng: np.random.Generator, concentration: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Sample a Dirichlet for each row and return its `columns` [rows or 1, n]. The others are aggregated."""
    selected = np.take_along_axis(concentration, columns, 1)
    remainder = concentration.sum(1) - selected.sum(1)
    shapes = np.maximum(np.column_stack([selected, remainder]), 1e-30)
    # In log space, since gamma draws of small shape underflow.
    log_gammas = np.log(rng.standard_gamma(shapes + 1)) - rng.standard_exponential(shapes.shape) / shapes
    return softmax(log_gammas, 1)[:, :-1]
