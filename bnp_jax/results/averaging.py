"""Posterior means over aligned draws."""

from typing import NamedTuple

import jax
import numpy as np

from bnp_jax.core.contingency import count_pairs
from bnp_jax.families.categorical import compute_pseudo_counts
from bnp_jax.infer.running.draw_storage import Draw, Parameters
from bnp_jax.infer.running.record import Run

_BATCH_ITEMS = 1 << 22


class Estimate(NamedTuple):
    """The posterior summary of one chain, or of all the chains."""

    mean: Parameters
    draws: list[Parameters]  # without components, if those were integrated out
    weights: np.ndarray  # [K], which orders the components


def compute_estimate(run: Run, draws: list[Draw]) -> Estimate:
    """Return the posterior means of the aligned `draws`."""
    emission, sizes = run.emission, np.array([draw.sizes for draw in draws])
    parameters = [draw.parameters for draw in draws]
    # A slot's parameters count only in the draws where it is occupied.
    draw_weights = (sizes + 1e-9) / (sizes + 1e-9).sum(0)

    def average_by_size(*values: np.ndarray) -> np.ndarray:
        return np.einsum("sk,sk...->k...", draw_weights, np.array(values, float))

    hyperparameters = jax.tree.map(
        lambda *values: np.mean(values, 0, float), *(draw.hyperparameters for draw in parameters)
    )
    if parameters[0].components is None:
        linear = _compute_mean_topics(run, draws)
    else:
        linear = jax.tree.map(average_by_size, *(emission.to_linear(draw.components) for draw in parameters))
    time_weights = sum(draw.weights for draw in parameters) / len(draws)
    mean = Parameters(
        emission.from_linear(linear), np.asarray(time_weights), hyperparameters, None, parameters[-1].atoms
    )
    if parameters[0].transitions is not None:
        rows = average_by_size(*(np.asarray(draw.transitions)[:-1] for draw in parameters))
        mean = mean._replace(transitions=np.vstack([rows, mean.weights]))
    return Estimate(mean, parameters, compute_mean_weights(draws))


def compute_mean_weights(draws: list[Draw]) -> np.ndarray:
    """Return the mean shared weights [K] over draws and periods; for a Markov model, the shares of steps."""
    if draws[0].parameters.transitions is not None:
        return np.mean([draw.sizes / draw.sizes.sum() for draw in draws], 0)
    return np.mean([draw.parameters.weights.mean(0) for draw in draws], 0)


def compute_mean_counts(rows: np.ndarray, num_rows: int, draws: list[Draw]) -> np.ndarray:
    """Return the item counts [num_rows, K] by `rows` [N] and component, averaged over the labelled draws."""
    labels = [draw.labels for draw in draws if draw.has_all_labels]
    shape = num_rows, len(draws[0].sizes)
    # Every count allocates a matrix, so draws are counted several at a time.
    batch_size, total = max(_BATCH_ITEMS // len(rows), 1), np.zeros(shape)
    for start in range(0, len(labels), batch_size):
        total += count_pairs(rows, np.stack(labels[start : start + batch_size]), shape)
    return total / len(labels)


def _compute_mean_topics(run: Run, draws: list[Draw]) -> np.ndarray:
    """Return the word probabilities [K, V] from the mean counts and the mean prior."""
    prior = np.mean(
        [compute_pseudo_counts(draw.parameters.hyperparameters, np) for draw in draws if draw.has_all_labels],
        0,
    )
    counts = compute_mean_counts(run.data.values.reshape(-1), len(prior), draws).T + prior
    return (counts / counts.sum(1, keepdims=True)).astype(np.float32)
