"""Forecasts and replicates of sequences under one posterior draw. Shapes: G sequences, L steps, C channels.

A state's autoregression can be explosive, as in a recession that the data shows for only a few steps. A long
simulated visit then extrapolates it without limit, so simulations are conditioned on staying within `Bounds`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.core import draws
from bnp_jax.core.scans import scan_steps
from bnp_jax.core.targets import jit_repeatable
from bnp_jax.data import Data
from bnp_jax.distributions import markov
from bnp_jax.families.base import Components, Emission
from bnp_jax.families.padding import pad_rows
from bnp_jax.families.rows import Rows
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.results import decoding

_MAX_REDRAWS, _REFERENCE_DEVIATIONS = 4, 4.0
# Beyond the 1% point of Dickey and Fuller's statistic N * (1 - the sum of the slopes).
_UNIT_ROOT_THRESHOLD = 25


class Bounds(NamedTuple):
    """Limits on encoded values, [..., C]."""

    lower: np.ndarray
    upper: np.ndarray


class Forecast(NamedTuple):
    probabilities: np.ndarray  # [G, L, K]
    states: np.ndarray  # [num_paths, G, L]
    values: np.ndarray  # [num_paths, G, L, C], in the data's units


def compute_data_bounds(rows: Rows) -> Bounds:
    """Return the range [C] of `rows`, extended on each side by its width, or by 1 if that is larger."""
    minimum, maximum = np.min(rows.values, 0), np.max(rows.values, 0)
    margin = np.maximum(maximum - minimum, 1)
    return Bounds(minimum - margin, maximum + margin)


def compute_forecast_bounds(
    emission: Emission, fitted_data: Data, data: Data, num_steps: int
) -> Bounds | None:
    """Return bounds [G, L, C] on the continuations of `data`; None if `emission` has no lags.

    They are the bounds of `fitted_data`, widened to cover a least-squares autoregression of each channel.
    That has one regime, so it grows only if the data as a whole does, as with a trend or a random walk.
    """
    if not emission.memory:
        return None
    fitted_rows = emission.rows(fitted_data)
    intercept, slopes, noise_scale = _fit_autoregression(fitted_rows, emission.memory)
    history = _get_history(emission.rows(data).values, data, emission.memory)
    impulse = np.zeros_like(history[:1])
    impulse[:, -1] = 1
    # Least squares underestimates persistence, so the spread assumes a unit root unless the data rejects one.
    reversion, persistent_slopes = np.maximum(1 - slopes.sum(0), 0), slopes.copy()
    persistent_slopes[-1] += np.where(fitted_data.num_items * reversion < _UNIT_ROOT_THRESHOLD, reversion, 0)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = _extrapolate(history, intercept, slopes, num_steps)
        response = _extrapolate(impulse, 0.0, persistent_slopes, num_steps)
        deviation = noise_scale * np.sqrt(1 + np.cumsum(response**2, 1))
        # The growth rate is uncertain too, so the predicted change may double.
        radius = _REFERENCE_DEVIATIONS * deviation + np.abs(mean - history[:, -1:])
        lower, upper = compute_data_bounds(fitted_rows)
        # A new sequence may end outside the fitted range, and gets the same margin around its last value.
        margin = (upper - lower) / 3
        lower = np.fmin(np.minimum(lower, history[:, -1:] - margin), np.fmin.accumulate(mean - radius, 1))
        upper = np.fmax(np.maximum(upper, history[:, -1:] + margin), np.fmax.accumulate(mean + radius, 1))
    limit = np.sqrt(np.finfo(np.float32).max)
    return Bounds(np.maximum(lower, -limit), np.minimum(upper, limit))


def _fit_autoregression(rows: Rows, num_lags: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each channel's intercept [C], slopes [num_lags, C] (oldest lag first) and noise scale [C]."""
    steps = np.flatnonzero(rows.position >= num_lags)
    estimates = []
    for channel in np.asarray(rows.values, float).T:
        regressors = np.column_stack([np.ones(len(steps)), channel[steps[:, None] + np.arange(-num_lags, 0)]])
        coefficients = np.linalg.lstsq(regressors, channel[steps])[0]
        estimates.append([*coefficients, np.std(channel[steps] - regressors @ coefficients)])
    by_term = np.array(estimates).T
    return by_term[0], by_term[1:-1], by_term[-1]


def _extrapolate(
    history: np.ndarray, intercept: np.ndarray | float, slopes: np.ndarray, num_steps: int
) -> np.ndarray:
    """Return the noiseless continuation [G, L, C] of `history` [G, num_lags, C]."""
    num_lags = len(slopes)
    values = np.pad(history.astype(float), ((0, 0), (0, num_steps), (0, 0)))
    for step in range(num_steps):
        values[:, num_lags + step] = intercept + (values[:, step : step + num_lags] * slopes).sum(1)
    return values[:, num_lags:]


def _get_history(values: np.ndarray, data: Data, num_lags: int) -> np.ndarray:
    """Return the last `num_lags` of `values` [N, C] in each sequence, [G, num_lags, C].

    For a shorter sequence, the leading entries are not its own and are never read.
    """
    return np.asarray(values)[np.maximum(data.offsets[1:, None] + np.arange(-num_lags, 0), 0)]


def sample_forecast(
    key: Array,
    emission: Emission,
    parameters: Parameters,
    data: Data,
    shape: tuple[int, int],
    bounds: Bounds | None,
) -> Forecast:
    """Sample continuations of each sequence of `data`. `shape` is (num_paths, L)."""
    (num_paths, num_steps), num_lags = shape, emission.memory
    imputation_key, simulation_key = jax.random.split(key)
    rows = pad_rows(emission.rows(data))
    log_outlier_density = emission.compute_log_outlier_density(rows)
    rows = decoding.impute_missing_values(imputation_key, emission, parameters, rows)
    hmm_inputs = decoding.build_robust_hmm_inputs(emission, parameters, rows, log_outlier_density)
    log_filtered, _ = markov.filter_states(*hmm_inputs)
    filtered = np.exp(np.asarray(log_filtered)[np.maximum(data.offsets[1:] - 1, 0)])
    transitions = np.asarray(parameters.transitions)
    probabilities = np.empty((data.num_groups, num_steps, transitions.shape[1]))
    probabilities[:, 0] = np.where(data.lengths[:, None] > 0, filtered @ transitions[:-1], transitions[-1])
    for step in range(1, num_steps):
        probabilities[:, step] = probabilities[:, step - 1] @ transitions[:-1]

    def tile_paths(values: np.ndarray) -> np.ndarray:
        return np.tile(values.reshape(-1, values.shape[-1]), (num_paths, 1))

    def sample_labels(key: Array) -> np.ndarray:
        states = _sample_future_states(
            key, tile_paths(probabilities[:, 0]), transitions, np.arange(num_steps)
        )
        return np.pad(states, ((0, 0), (num_lags, 0))).ravel()

    # Each path follows its sequence's last steps, whose negative positions mark them as fixed.
    offsets = np.arange(-num_lags, num_steps)
    position = np.where(offsets < 0, -1, data.lengths[:, None] + offsets)
    fixed_values = np.pad(_get_history(rows.values, data, num_lags), ((0, 0), (0, num_steps), (0, 0)))
    paths = Rows(tile_paths(fixed_values), tile_paths(position).ravel())
    if bounds is not None:
        bounds = Bounds(
            *(tile_paths(np.pad(bound, ((0, 0), (num_lags, 0), (0, 0)), "edge")) for bound in bounds)
        )
    path_index = np.arange(len(paths.position)) // len(offsets)
    labels, values = _sample_paths(
        simulation_key, emission, parameters.components, sample_labels, paths, path_index, bounds
    )
    path_shape = num_paths, data.num_groups, len(offsets)
    decoded = np.asarray(emission.decode(values)).reshape(*path_shape, -1)
    return Forecast(probabilities, labels.reshape(path_shape)[:, :, num_lags:], decoded[:, :, num_lags:])


def sample_replicate(
    key: Array, emission: Emission, parameters: Parameters, data: Data, rows: Rows
) -> np.ndarray:
    """Sample encoded values [N, C] of new sequences with the lengths of `data`. `rows` sets the bounds."""

    def sample_labels(key: Array) -> np.ndarray:
        return np.asarray(_sample_states(key, decoding.get_log_transitions(parameters), rows.position == 0))

    bounds = compute_data_bounds(rows) if emission.memory else None
    paths = _sample_paths(key, emission, parameters.components, sample_labels, rows, data.group_index, bounds)
    return paths[1]


def _sample_paths(
    key: Array,
    emission: Emission,
    components: Components,
    sample_labels: Callable[[Array], np.ndarray],
    rows: Rows,
    path_index: np.ndarray,
    bounds: Bounds | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample labels [N] and encoded values [N, C]. Paths outside `bounds` are redrawn, then clipped."""

    def sample_attempt(attempt: int) -> tuple[np.ndarray, np.ndarray]:
        label_key, value_key = jax.random.split(jax.random.fold_in(key, attempt))
        labels = sample_labels(label_key)
        if attempt < _MAX_REDRAWS:
            return labels, np.asarray(sample_values(emission, value_key, components, labels, rows))
        return labels, np.asarray(
            _sample_clipped_values(emission, value_key, components, labels, rows, bounds)
        )

    labels, values = sample_attempt(0)
    if bounds is None:
        return labels, values
    for attempt in range(1, _MAX_REDRAWS + 1):
        is_inside = ((values >= bounds.lower) & (values <= bounds.upper)).all(1) | (rows.position < 0)
        if is_inside.all():
            break
        is_rejected = np.isin(path_index, path_index[~is_inside])
        new_labels, new_values = sample_attempt(attempt)
        labels = np.where(is_rejected, new_labels, labels)
        values = np.where(is_rejected[:, None], new_values, values)
    return labels, values


@jit_repeatable
def _sample_clipped_values(
    emission: Emission, key: Array, components: Components, labels: Array, rows: Rows, bounds: Bounds
) -> Array:
    """Sample as `Emission.simulate` does, with each step clipped to `bounds` before later steps read it."""

    def sample_step(history: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
        index, label, position, fixed_value, lower, upper = item
        window = Rows(jnp.vstack([history, fixed_value]), jnp.append(jnp.full(emission.memory, -1), position))
        component = jax.tree.map(lambda leaf: leaf[label][None], components)
        values = emission.simulate(draws.fold_in_key(key, index), component, 0 * window.position, window)
        value = jnp.where(position < 0, fixed_value, jnp.clip(values[-1], lower, upper))
        return jnp.vstack([history[1:], value]), value

    limits = (jnp.broadcast_to(limit, rows.values.shape) for limit in bounds)
    items = jnp.arange(len(labels)), labels, rows.position, rows.values, *limits
    return scan_steps(sample_step, jnp.zeros((emission.memory, rows.values.shape[1])), items)


@jit_repeatable
def _sample_future_states(key: Array, initial_probs: Array, transitions: Array, steps: Array) -> Array:
    """Sample states [n, L] at `steps` = 0 to L - 1, for n Markov chains with `initial_probs` [n, K]."""

    def sample_states(previous_states: Array, step: Array) -> tuple[Array, Array]:
        states = draws.sample_categorical(
            key, jnp.where(step == 0, initial_probs, transitions[previous_states]).T, step
        )
        return states, states

    return scan_steps(sample_states, jnp.zeros(len(initial_probs), jnp.int32), steps).T


sample_values = jit_repeatable(lambda emission, *arguments: emission.simulate(*arguments))
_sample_states = jit_repeatable(markov.sample_prior_path)
