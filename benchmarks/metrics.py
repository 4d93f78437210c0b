"""Metrics computed only from a model's output, so that no library is scored by its own likelihood formula."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment


def infer_proportions(
    topics: np.ndarray, prior: np.ndarray, words: np.ndarray, num_iterations: int = 20
) -> np.ndarray:
    """Infer the proportions of fixed `topics` in `words` by damped zero-order collapsed variational Bayes."""
    likelihoods = topics[:, words]
    responsibilities = likelihoods * prior[:, None]
    responsibilities /= responsibilities.sum(axis=0)
    for _ in range(num_iterations):
        leave_one_out_counts = (responsibilities.sum(axis=1, keepdims=True) - responsibilities).clip(min=0)
        update = likelihoods * (prior[:, None] + leave_one_out_counts)
        responsibilities = 0.5 * (responsibilities + update / update.sum(axis=0))
    counts = prior + responsibilities.sum(axis=1)
    return counts / counts.sum()


def compute_perplexity(topics: np.ndarray, prior: np.ndarray, documents: Sequence[np.ndarray]) -> float:
    """Return the perplexity of the odd-index tokens, with proportions fitted to the even-index tokens.

    `topics` is [topic, word], each row a distribution; `prior` is the Dirichlet parameter, [topic].
    """
    topics, prior = np.asarray(topics, np.float64), np.asarray(prior, np.float64)
    probabilities = [
        infer_proportions(topics, prior, words[::2]) @ topics[:, words[1::2]] for words in documents
    ]
    return float(np.exp(-np.log(np.concatenate(probabilities)).mean()))


def compute_dated_perplexity(
    get_parameters: Callable[[int], tuple[np.ndarray, np.ndarray]],
    documents: Sequence[np.ndarray],
    times: np.ndarray,
) -> float:
    """Return the perplexity of `documents`, each under the topics and prior from `get_parameters(time)`."""
    parts = [
        (time, [documents[i] for i in np.flatnonzero(times == time)]) for time in np.unique(times).tolist()
    ]
    log_perplexities = [np.log(compute_perplexity(*get_parameters(time), part)) for time, part in parts]
    return float(
        np.exp(
            np.average(
                log_perplexities, weights=[sum(len(words) // 2 for words in part) for _, part in parts]
            )
        )
    )


def compute_hamming_distance(true_labels: np.ndarray, estimated_labels: np.ndarray) -> float:
    """Return the fraction of steps that differ under the best one-to-one matching of labels."""
    rows, columns = (np.unique(labels, return_inverse=True)[1] for labels in (true_labels, estimated_labels))
    overlap = np.zeros((rows.max() + 1, columns.max() + 1))
    np.add.at(overlap, (rows, columns), 1)
    return float(1 - overlap[linear_sum_assignment(overlap, maximize=True)].sum() / len(true_labels))


def compute_change_point_f1(annotations: Sequence[Iterable[int]], path: np.ndarray, margin: int = 5) -> float:
    """Return the F1 score of the switches in `path` against each annotator's change points.

    Precision is against the union of `annotations`, and recall is averaged over annotators. Step 0 is always
    a change point, and a switch can match only one point, at most `margin` steps away.
    """
    switches = {0, *(np.flatnonzero(np.diff(path)) + 1).tolist()}
    annotated_points = [{0, *points} for points in annotations]
    precision = _count_matches(set().union(*annotated_points), switches, margin) / len(switches)
    recall = np.mean([_count_matches(points, switches, margin) / len(points) for points in annotated_points])
    return float(2 * precision * recall / (precision + recall))


def _count_matches(points: set[int], switches: set[int], margin: int) -> int:
    is_within_margin = np.abs(np.subtract.outer(sorted(points), sorted(switches))) <= margin
    return int(is_within_margin[linear_sum_assignment(is_within_margin, maximize=True)].sum())
