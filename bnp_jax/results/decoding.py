"""State probabilities and likelihoods of sequences under fixed parameters."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.assignments.chunked_paths import ChunkLayout, sample_paths
from bnp_jax.core import draws
from bnp_jax.core.targets import jit_repeatable
from bnp_jax.data import Data
from bnp_jax.distributions import markov
from bnp_jax.families.base import Components, Emission
from bnp_jax.families.padding import pad_array, pad_rows
from bnp_jax.families.rows import Rows, has_missing_in_window
from bnp_jax.infer.running.draw_storage import Draw, Parameters
from bnp_jax.results.prediction import compute_log_likelihoods, find_observed_items

_IMPUTATION_SWEEPS, _MASKED_SWEEPS = 50, 30


def restrict_to_occupied(draw: Draw) -> Parameters:
    """Return the parameters of `draw`, conditioned on using only the occupied slots.

    An empty slot's component is a draw from the prior, unrelated to that slot's component in other draws.
    """

    def renormalise(probabilities: np.ndarray) -> np.ndarray:
        masked = np.where(draw.sizes > 0, np.maximum(probabilities, 1e-300, dtype=float), 0)
        return masked / masked.sum(-1, keepdims=True)

    parameters = draw.parameters
    transitions = None if parameters.transitions is None else renormalise(parameters.transitions)
    return parameters._replace(weights=renormalise(parameters.weights), transitions=transitions)


def get_log_transitions(parameters: Parameters) -> np.ndarray:
    """Return the log transitions [K + 1, K], with `LOG_ZERO` in each column that is all zeros.

    No likelihood can then compensate for that state's zero probability.
    """
    return np.where(np.asarray(parameters.transitions).any(0), parameters.log_transitions, markov.LOG_ZERO)


def build_hmm_inputs(
    emission: Emission, parameters: Parameters, rows: Rows
) -> tuple[np.ndarray, Array, np.ndarray]:
    """Return the arguments of the functions in `distributions.markov`: transitions, likelihoods, starts."""
    log_likelihood = compute_log_likelihoods(
        emission, parameters.components, rows, np.arange(len(rows.position))
    )
    return get_log_transitions(parameters), log_likelihood, rows.position == 0


def build_robust_hmm_inputs(
    emission: Emission, parameters: Parameters, rows: Rows, log_outlier_density: np.ndarray
) -> tuple[np.ndarray, Array, np.ndarray]:
    """Return `build_hmm_inputs` for state inference only: an outlier in every state is uninformative."""
    log_transitions, log_likelihood, starts = build_hmm_inputs(emission, parameters, rows)
    return log_transitions, _add_outlier_density(log_likelihood, log_outlier_density), starts


@jit_repeatable
def _add_outlier_density(log_likelihood: Array, log_outlier_density: Array) -> Array:
    total = jnp.maximum(jnp.logaddexp(log_likelihood, log_outlier_density[:, None]), markov.LOG_ZERO)
    # In float32, a large common term would round away the log transitions that are added to it.
    return total - total.max(1, keepdims=True)


def mask_steps(rows: Rows, mask: Array | np.ndarray) -> Rows:
    """Return `rows` with the steps in `mask` equally likely in every state, like first steps without lags."""
    return rows._replace(position=jnp.where(mask, 0, rows.position))


def compute_state_probabilities(
    emission: Emission, parameters: Sequence[Parameters], data: Data
) -> np.ndarray:
    """Return the smoothed state probabilities [N, K], averaged over `parameters`."""
    rows = pad_rows(emission.rows(data))
    log_outlier_density = emission.compute_log_outlier_density(rows)
    total = np.zeros((data.num_items, parameters[0].weights.shape[1]), np.float32)
    for index, draw in enumerate(parameters):
        imputed_rows = impute_missing_values(jax.random.key(index), emission, draw, rows)
        arguments = build_robust_hmm_inputs(emission, draw, imputed_rows, log_outlier_density)
        total += np.asarray(markov.smooth_states(*arguments))[: data.num_items]
    total /= len(parameters)
    return total


def impute_missing_values(key: Array, emission: Emission, parameters: Parameters, rows: Rows) -> Rows:
    """Return `rows` with a posterior draw of the missing values that later steps depend on."""
    if not emission.memory or rows.incomplete_indices is None:
        return rows
    return rows._replace(
        values=_sample_imputations(
            key, emission, parameters.components, get_log_transitions(parameters), rows
        )
    )


@jit_repeatable
def _sample_imputations(
    key: Array, emission: Emission, components: Components, log_transitions: Array, rows: Rows
) -> Array:
    chunk_layout = ChunkLayout.compute_chunk_layout(len(rows.position), log_transitions.shape[1])

    def run_sweep(sweep_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        keys = draws.split_key(draws.fold_in_key(key, sweep_index))
        current_rows = rows._replace(values=carry[0])
        # The first sweeps mask the gaps: their smooth initial values would favour a separate state.
        masked_rows = mask_steps(
            current_rows, rows.has_missing_item_in_window(emission.memory) & (sweep_index < _MASKED_SWEEPS)
        )
        log_likelihood = emission.log_likelihood(components, masked_rows)
        labels, _ = sample_paths(
            keys[0], log_transitions, log_likelihood, rows.position == 0, carry[1], chunk_layout
        )
        return emission.impute(keys[1], components, current_rows, labels), labels

    return lax.fori_loop(0, _IMPUTATION_SWEEPS, run_sweep, (rows.values, jnp.zeros_like(rows.position)))[0]


def compute_sequential_score(emission: Emission, parameters: Sequence[Parameters], data: Data) -> float:
    """Return the mean log probability of a step given earlier steps, averaging `parameters` at each step."""
    rows, scored_items = pad_rows(emission.rows(data)), find_observed_items(data)
    if emission.memory:
        # A step is scored if it and its lags are fully observed.
        has_gap = pad_array(has_missing_in_window(data, emission.memory), len(rows.position), True)
        scored_items = np.flatnonzero(~has_gap & (rows.position >= emission.memory))
        if not len(scored_items):
            raise ValueError(f"nothing to score: no step follows {emission.memory} fully observed step(s)")
    masked_rows = jax.device_put(mask_steps(rows, has_gap) if emission.memory else rows)
    total, starts = np.full(len(scored_items), -np.inf), jax.device_put(rows.position == 0)
    for draw in parameters:
        log_transitions, log_likelihood, _ = build_hmm_inputs(emission, draw, masked_rows)
        total = np.logaddexp(
            total, np.asarray(markov.filter_states(log_transitions, log_likelihood, starts)[1])[scored_items]
        )
    return float(total.mean() - np.log(len(parameters)))
