"""Ranked words of each topic, and export to pyLDAvis."""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform

from bnp_jax.core.validation import validate_count
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.results import conditionals
from bnp_jax.results.quantities import compute_occupied_quantiles
from bnp_jax.results.selection import compute_interval_quantiles, select_components
from bnp_jax.results.view import FitView

# pyLDAvis writes words unescaped into a script element and shows them as text, so HTML entities would appear
# literally. An invisible word joiner after "<" keeps the text and cannot open or close a tag.
_TAG_START, _INERT_TAG_START = re.compile(r"<(?=[A-Za-z/!?])"), "<\N{WORD JOINER}"


def compute_top_words(
    fit: FitView, count: int = 10, *, relevance: float = 1.0, components: Any = None
) -> pd.DataFrame:
    """Return the `count` top-ranked words of each component, one component a row.

    Args:
        relevance: 1 ranks words by their probability in the topic, and 0 by that over their frequency in
            the data. About 0.6 gives distinctive words that are not rare (Sievert and Shirley 2014).
        components: one index or several; by default those with at least one token on average.
    """
    component_indices, word_ids = _rank_words(fit, "top_words", count, relevance, components)
    ranks = pd.RangeIndex(1, word_ids.shape[1] + 1, name="rank")
    return pd.DataFrame(
        fit.components["word"].values[word_ids], pd.Index(component_indices, name="component"), ranks
    )


def build_word_table(
    fit: FitView, count: int = 10, *, relevance: float = 1.0, components: Any = None, probability: float = 0.9
) -> pd.DataFrame:
    """Return `top_words` with one word a row.

    Returns:
        Columns component, rank, word, its probability's mean, lower and upper, and lift.
    """
    levels = compute_interval_quantiles(probability)
    component_indices, word_ids = _rank_words(fit, "word_table", count, relevance, components)
    draws, rng = conditionals.repeat_labelled_draws(fit.posterior.pooled), np.random.default_rng(0)
    values = np.array(
        [conditionals.sample_word_probs(fit, draw, component_indices, rng, word_ids) for draw in draws]
    )
    lower, upper = compute_occupied_quantiles(values, draws, component_indices, levels)
    mean, frequency = fit.components["probs"].values[component_indices[:, None], word_ids], _count_words(fit)
    columns = {
        "component": component_indices[:, None],
        "rank": np.arange(1, word_ids.shape[1] + 1),
        "word": fit.components["word"].values[word_ids],
        "mean": mean,
        "lower": lower,
        "upper": upper,
        "lift": mean * frequency.sum() / frequency[word_ids],
    }
    return pd.DataFrame(
        {name: np.broadcast_to(column, word_ids.shape).ravel() for name, column in columns.items()}
    )


def export_to_pyldavis(fit: FitView) -> dict[str, Any]:
    """Return the arguments of `pyLDAvis.prepare`. Topic k is component k, but component 0 comes last."""
    _validate_categorical(fit, "to_pyldavis")
    # pyLDAvis numbers topics by position, so only those after the last occupied one can be dropped.
    num_topics = min(_get_occupied_components(fit).max(initial=1) + 1, fit.run.max_components)
    # Its script reads topic 0 as "no selection", and finds topic k's circle at index k - 1.
    order = np.roll(np.arange(num_topics), -1)
    probs = np.maximum(fit.components["probs"].values[order].astype(float), 1e-30)
    weights = np.maximum(fit.group_weights.values[:, order].astype(float), 1e-30)
    return {
        "topic_term_dists": probs / probs.sum(1, keepdims=True),
        "doc_topic_dists": weights / weights.sum(1, keepdims=True),
        "doc_lengths": fit.data.lengths.copy(),
        "vocab": [_TAG_START.sub(_INERT_TAG_START, str(word)) for word in fit.components["word"].values],
        "term_frequency": _count_words(fit),
        "mds": _compute_topic_coordinates,
        "plot_opts": {"xlab": "PC1", "ylab": f"PC2 (topic {num_topics} is component 0)"},
        "sort_topics": False,
        "start_index": 1,
    }


def _compute_topic_coordinates(topics: Any) -> np.ndarray:
    """Return the principal coordinates [K, 2] of `topics` [K, V] under the Jensen-Shannon divergence.

    pyLDAvis's own version calls `np.linalg.eig`, whose result is complex from NumPy 2.5.
    """
    divergences = squareform(np.nan_to_num(pdist(np.asarray(topics), "jensenshannon")) ** 2)
    centring = np.eye(len(divergences)) - 1 / len(divergences)
    variances, axes = np.linalg.eigh(-centring @ divergences**2 @ centring / 2)
    coordinates = (axes * np.sqrt(np.maximum(variances, 0)))[:, ::-1]
    return np.pad(coordinates, ((0, 0), (0, 1)))[:, :2]


def _get_occupied_components(fit: FitView) -> np.ndarray:
    """Return the components with at least one token on average, always including the largest."""
    sizes = np.mean([draw.sizes for draw in fit.posterior.pooled], 0)
    return np.flatnonzero(sizes >= min(sizes.max(), 1))


def _validate_categorical(fit: FitView, method_name: str) -> None:
    if not isinstance(fit.emission, CategoricalEmission):
        raise TypeError(f"{method_name} needs the Categorical family, not {type(fit.model.family).__name__}")


def _count_words(fit: FitView) -> np.ndarray:
    """Return the token count [V] of each word."""
    words = fit.data.values[~np.isnan(fit.data.values)]
    return np.bincount(words.astype(np.intp), minlength=fit.components.sizes["word"])


def _rank_words(
    fit: FitView, method_name: str, count: int, relevance: float, components: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the components [k], and the ids [k, count] of their top-ranked words among those that occur."""
    _validate_categorical(fit, method_name)
    validate_count("count", count, 1, 2**31)
    if not 0 <= relevance <= 1:
        raise ValueError(f"relevance must lie from 0 to 1, got {relevance}")
    component_indices = (
        _get_occupied_components(fit) if components is None else select_components(fit, components)
    )
    frequency = _count_words(fit)
    observed_words = np.flatnonzero(frequency)
    scores = fit.components["probs"].values[np.ix_(component_indices, observed_words)] / frequency[
        observed_words
    ] ** (1.0 - relevance)
    return component_indices, observed_words[np.argsort(-scores, axis=1, kind="stable")[:, :count]]
