"""tomotopy's LDA, and the training loop that its HDP shares."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tomotopy

from benchmarks.datasets import Ragged
from benchmarks.harness import Result
from benchmarks.metrics import compute_perplexity
from benchmarks.timing import time_call


def _add_documents(model: Any, documents: Ragged) -> None:
    for words in documents:
        if len(words):
            model.add_doc(words.astype(str).tolist())


def _time_training(model: Any, sweeps: int) -> float:
    return time_call(model.train, sweeps, workers=len(os.sched_getaffinity(0)))[1]


def _compute_topics(model: Any, topic_ids: np.ndarray, num_words: int) -> np.ndarray:
    """Return topics over all `num_words`. tomotopy drops words absent from training: they get its prior."""
    weights = np.full((len(topic_ids), num_words), model.eta)
    word_ids = [int(word) for word in model.used_vocabs]
    weights[:, word_ids] = [model.get_topic_word_dist(int(k), normalize=False) for k in topic_ids]
    return weights / weights.sum(axis=1, keepdims=True)


def score_checkpoints(
    model: Any,
    get_prior: Callable[[Any], np.ndarray],
    train: Ragged,
    test: Ragged,
    num_words: int,
    checkpoints: list[int],
) -> Result:
    """Score one chain's state after each sweep count in `checkpoints`. Scoring is not timed."""
    _add_documents(model, train)
    points, seconds = [], 0.0
    for previous_sweeps, sweeps in zip([0, *checkpoints], checkpoints, strict=False):
        seconds += _time_training(model, sweeps - previous_sweeps)
        prior = get_prior(model)
        active_topics = np.flatnonzero(prior)
        score = compute_perplexity(
            _compute_topics(model, active_topics, num_words), prior[active_topics], test
        )
        points.append(
            {"sweeps": sweeps, "seconds": seconds, "perplexity": score, "topics": len(active_topics)}
        )
    return {"points": points, "compile": 0.0}


def measure_topic_curve(
    train: Ragged, test: Ragged, num_words: int, slots: int, checkpoints: list[int]
) -> Result:
    model = tomotopy.LDAModel(k=slots, seed=0)
    return score_checkpoints(model, lambda lda: np.asarray(lda.alpha), train, test, num_words, checkpoints)


def score_timed_fit(train: Ragged, test: Ragged, num_words: int, slots: int, seconds: float) -> Result:
    model, elapsed = tomotopy.LDAModel(k=slots, seed=0), 0.0
    _add_documents(model, train)
    while elapsed < seconds:
        elapsed += _time_training(model, 50)
    score = compute_perplexity(
        _compute_topics(model, np.arange(slots), num_words), np.asarray(model.alpha), test
    )
    return {"sweeps": model.global_step, "seconds": elapsed, "perplexity": score}


def time_topic_sweeps(train: Ragged, num_words: int, slots: int, sweeps: int) -> Result:
    model = tomotopy.LDAModel(k=slots, seed=0)
    _add_documents(model, train)
    return {"first_sweep": _time_training(model, 0), "sampling": _time_training(model, sweeps)}
