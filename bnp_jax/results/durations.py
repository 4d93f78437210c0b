"""The duration of a visit to each state, estimated from the sampled state paths.

The transition matrix is not used: under a strong `kappa` it reflects the prior regardless of the paths.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from bnp_jax.data import Data
from bnp_jax.infer.running.draw_storage import Draw, select_labelled_draws
from bnp_jax.models import HDPHMM, Model
from bnp_jax.results.alignment import subsample_evenly

# With Beta(1/3, 1/3), the posterior median of a probability is close to the observed frequency (Kerman 2011).
_NEUTRAL_PRIOR = 1 / 3
# Observed over expected duration. With two states the prior's own visits last twice `expected_duration`.
_MIN_DURATION_RATIO, _MAX_DURATION_RATIO = 0.5, 4.0
_CONFLICT_P_VALUE, _NUM_CHECKED_DRAWS = 1e-3, 16


class TransitionCounts(NamedTuple):
    """Counts [K] by state. A sequence's last step has no successor, so it is in neither count."""

    stays: np.ndarray
    exits: np.ndarray


def count_transitions(data: Data, draw: Draw) -> TransitionCounts:
    """Count the steps that stay in each state and that leave it. `draw` must have all its labels."""
    has_successor = data.group_index[1:] == data.group_index[:-1]
    is_exit = draw.labels[1:] != draw.labels[:-1]
    cells = (2 * draw.labels[:-1].astype(np.intp) + is_exit)[has_successor]
    return TransitionCounts(*np.bincount(cells, minlength=2 * len(draw.sizes)).reshape(-1, 2).T)


def sample_durations(data: Data, draw: Draw, rng: np.random.Generator) -> np.ndarray:
    """Sample 1 / (the probability of leaving each state), [K], given the path of `draw`."""
    stays, exits = count_transitions(data, draw)
    # A state that is never left gets a uniform prior: under the neutral one its median would be 10 visits.
    return 1 / rng.beta(np.maximum(exits + _NEUTRAL_PRIOR, 1), stays + _NEUTRAL_PRIOR)


def describe_duration_conflict(model: Model, data: Data, draws: list[Draw]) -> str | None:
    """Describe how the paths of `draws` contradict `model.expected_duration` or `model.kappa`; else None."""
    if not isinstance(model, HDPHMM) or (model.expected_duration is None and model.kappa is None):
        return None
    draws = subsample_evenly(select_labelled_draws(draws), _NUM_CHECKED_DRAWS)
    counts = np.array([count_transitions(data, draw) for draw in draws])
    num_steps, num_exits = counts.sum((1, 2)).mean(), counts[:, 1].sum(1).mean()
    if model.expected_duration is not None:
        expected_exits = num_steps / float(model.expected_duration)
        setting = f"expected_duration is {float(model.expected_duration):,.4g}"
    else:
        exit_probabilities = [1 - np.diagonal(np.asarray(draw.parameters.transitions)) for draw in draws]
        expected_exits = max((counts.sum(1) * exit_probabilities).sum(1).mean(), 1e-12)
        setting = f"Under this kappa the transitions imply visits of {num_steps / expected_exits:,.0f} steps"
    # The Poisson tails rule out a ratio that a few exits could give by chance.
    is_shorter = expected_exits < _MIN_DURATION_RATIO * num_exits and (
        special.gammainc(num_exits, expected_exits) < _CONFLICT_P_VALUE
    )
    is_longer = expected_exits > _MAX_DURATION_RATIO * num_exits and (
        special.gammaincc(num_exits + 1, expected_exits) < _CONFLICT_P_VALUE
    )
    if not (is_shorter or is_longer):
        return None
    return f"{setting}, but the sampled visits last {num_steps / max(num_exits, 1):,.1f} steps on average."
