"""tomotopy's HDP with `initial_k=100`: from its default of 2 topics it finds far too few."""

import numpy as np
import tomotopy

from benchmarks.datasets import Ragged
from benchmarks.harness import Result
from benchmarks.systems.tomotopy_lda import score_checkpoints


def _compute_prior(model: tomotopy.HDPModel) -> np.ndarray:
    """Approximate the top-level weights, which tomotopy does not expose, by the topics' token fractions."""
    counts = np.asarray(model.get_count_by_topics(), float) * [model.is_live_topic(k) for k in range(model.k)]
    return model.alpha * counts / counts.sum()


def measure_topic_curve(train: Ragged, test: Ragged, num_words: int, checkpoints: list[int]) -> Result:
    model = tomotopy.HDPModel(initial_k=100, alpha=1, gamma=1, seed=0)
    return score_checkpoints(model, _compute_prior, train, test, num_words, checkpoints)
