"""tomotopy's dynamic topic model, with its default settings."""

import os

import numpy as np
import tomotopy
from scipy.special import softmax

from benchmarks.datasets import Ragged
from benchmarks.harness import Result
from benchmarks.metrics import compute_dated_perplexity
from benchmarks.timing import time_call

# Its proportions are logistic-normal, so it is scored under the best of these Dirichlet concentrations.
_CONCENTRATIONS = (1.0, 3.0, 10.0, 30.0)


def measure_dated_curve(
    train: Ragged,
    train_times: Ragged,
    test: Ragged,
    test_times: Ragged,
    num_words: int,
    slots: int,
    seconds: float,
) -> Result:
    periods = np.unique(train_times[0]).tolist()
    model = tomotopy.DTModel(k=slots, t=len(periods), seed=0)
    for words, time in zip(train, train_times[0], strict=True):
        model.add_doc(words.astype(str).tolist(), periods.index(time))
    elapsed = 0.0
    while elapsed < seconds:
        elapsed += time_call(model.train, 10, workers=len(os.sched_getaffinity(0)))[1]

    word_ids, parameters = [int(word) for word in model.used_vocabs], {}
    for index, time in enumerate(periods):
        word_probs = np.array([model.get_topic_word_dist(k, index) for k in range(slots)])
        topics = np.tile(word_probs.min(1, keepdims=True), num_words)  # for words absent from training
        topics[:, word_ids] = word_probs
        parameters[time] = topics / topics.sum(1, keepdims=True), softmax(model.alpha[index])
    score = min(
        compute_dated_perplexity(
            lambda time, c=concentration: (parameters[time][0], c * parameters[time][1]), test, test_times[0]
        )
        for concentration in _CONCENTRATIONS
    )
    return {
        "points": [{"sweeps": model.global_step, "seconds": elapsed, "perplexity": score}],
        "compile": 0.0,
    }
