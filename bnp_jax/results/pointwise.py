"""Each item's log likelihood with its own assignment summed out, and replicates of the data, for each draw.

An item is conditioned on the other items' labels or values. Importance sampling with these terms gives the
leave-one-out posterior, as with any likelihood, and has lower variance than with sampled weights and topics.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp
from scipy import special

from bnp_jax.core.scans import scan_steps
from bnp_jax.core.targets import jit_repeatable
from bnp_jax.core.validation import validate_choice
from bnp_jax.distributions import markov
from bnp_jax.families.categorical import compute_pseudo_counts
from bnp_jax.families.rows import Rows
from bnp_jax.infer.running.draw_storage import Draw
from bnp_jax.models import HDPHMM
from bnp_jax.results import conditionals, decoding, simulation
from bnp_jax.results.prediction import compute_log_likelihoods, find_observed_items
from bnp_jax.results.view import FitView

_BATCH_CELLS, _NEGLIGIBLE_MASS = 1 << 18, 0.01


def describe_unit(fit: FitView, unit: str) -> str:
    """Describe one term of the log likelihood. Raise `ValueError` if the draws cannot give valid terms."""
    is_markov, kernel = isinstance(fit.model, HDPHMM), fit.run.settings.kernel
    validate_choice("unit", unit, ("item", "sequence") if is_markov else ("item",))
    has_truncated_mass = kernel == "slice" and np.mean(fit.trace.get("truncated_mass", 0)) > _NEGLIGIBLE_MASS
    unsupported_cases = {
        "a variational fit has no draws from the exact posterior": not fit.run.snapshots,
        "layer='ngg' has no closed form for an item given the others": "group_sigma" in fit.hyperparameters,
        "kernel='marginal' does not draw weights jointly with its labels; kernel='gibbs' does": kernel
        == "marginal",
        "over 1% of the weight lies outside the slots; kernel='gibbs' keeps it all": has_truncated_mass,
        "with lags, later steps depend on the omitted step; unit='sequence' leaves out whole ones": (
            fit.emission.memory and unit == "item"
        ),
        "with lags, gaps cannot be summed out": fit.emission.memory and np.isnan(fit.data.values).any(),
    }
    for reason, is_applicable in unsupported_cases.items():
        if is_applicable:
            raise ValueError(f"no pointwise log likelihood: {reason}. fit.score compares on held-out data")
    if is_markov:
        return "one step, given all the other steps" if unit == "item" else "one whole sequence"
    item_name = fit.data._item_type_name
    return (
        f"one {item_name}, given all the other {item_name}s, "
        f"those of its own {fit.data._group_type_name} included"
    )


def compute_log_likelihood(fit: FitView, draw: Draw, rows: Rows, unit: str) -> np.ndarray:
    """Return the log likelihood of each observed item, or of each of `find_informative_sequences`."""
    data, parameters, items = fit.data, draw.parameters, find_observed_items(fit.data)
    if parameters.transitions is not None:
        hmm_inputs = decoding.build_hmm_inputs(fit.emission, parameters, rows)
        if unit == "sequence":
            totals = np.bincount(
                data.group_index, np.asarray(markov.filter_states(*hmm_inputs)[1]), len(data)
            )
            return totals[find_informative_sequences(fit)]
        return np.asarray(_compute_step_log_conditionals(*hmm_inputs))[items]

    # Only an item's own component is changed by leaving the item out.
    weights = parameters.weights[fit._period_index]
    assigned_weights = weights[data.group_index, draw.labels]
    if "alpha" in parameters.hyperparameters:
        alpha = float(parameters.hyperparameters["alpha"])
        counts = conditionals.compute_group_counts(data, draw, np.arange(len(data)))
        totals = np.maximum(data.lengths - 1, 0) + alpha
        weights = (counts + alpha * weights) / totals[:, None]
        assigned_weights = (counts[data.group_index, draw.labels] - 1 + alpha * assigned_weights) / totals[
            data.group_index
        ]
    if parameters.components is None:
        word_counts = np.ascontiguousarray(conditionals.compute_word_counts(data, draw).T)
        prior, sizes = compute_pseudo_counts(parameters.hyperparameters, np), word_counts.sum(0)
        topics = (word_counts + prior[:, None]) / (sizes + (prior_total := prior.sum()))

    def compute_batch(index: np.ndarray) -> np.ndarray:
        item_weights, labels = weights[data.group_index[index]], draw.labels[index]
        assigned_cells = np.arange(len(index)), labels
        item_weights[assigned_cells] = assigned_weights[index]
        if parameters.components is None:
            words = rows.values[index, 0]
            word_probs = topics[words]
            word_probs[assigned_cells] = (word_counts[words, labels] - 1 + prior[words]) / (
                sizes[labels] - 1 + prior_total
            )
            return np.log(np.einsum("nk,nk->n", item_weights, word_probs))
        terms = np.asarray(compute_log_likelihoods(fit.emission, parameters.components, rows, index), float)
        return special.logsumexp(terms, 1, item_weights)

    # Batches have equal size, so that they compile once.
    num_batches = -(-len(items) * len(draw.sizes) // _BATCH_CELLS)
    batches = np.pad(items, (0, -len(items) % num_batches), "edge").reshape(num_batches, -1)
    return np.concatenate(list(map(compute_batch, batches)))[: len(items)]


@jit_repeatable
def _compute_step_log_conditionals(log_transitions: Array, log_likelihood: Array, starts: Array) -> Array:
    """Return each step's log probability [N] given the steps on both sides.

    Dividing a smoothed probability by the step's likelihood would give 0 / 0 for distant states, so the
    forward and backward messages are combined in log space.
    """
    log_transitions = jnp.maximum(log_transitions, markov.LOG_ZERO)
    log_filtered, _ = markov.filter_states(log_transitions, log_likelihood, starts)

    def run_backward_step(backward_message: Array, item: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        previous_log_filtered, step_log_likelihood, is_start = item
        log_state_probs = jax.nn.log_softmax(
            markov.predict_state(previous_log_filtered, log_transitions, is_start) + backward_message
        )
        next_message = logsumexp(
            log_transitions[:-1] + markov.condition_state(backward_message, step_log_likelihood)[0], 1
        )
        return jnp.where(is_start, 0, next_message), logsumexp(log_state_probs + step_log_likelihood)

    items = (jnp.roll(log_filtered, 1, 0), log_likelihood, starts)
    return scan_steps(run_backward_step, jnp.zeros_like(log_filtered[0]), items, reverse=True)


def sample_replicate(fit: FitView, draw: Draw, rows: Rows, rng: np.random.Generator) -> np.ndarray:
    """Sample new values [N, C] for the same groups, from the occupied components.

    Labels are resampled, except under an NGG layer.
    """
    data, slots, key = fit.data, np.arange(len(draw.sizes)), jax.random.key(rng.integers(2**31))
    parameters = decoding.restrict_to_occupied(draw)
    if parameters.transitions is not None:
        values = simulation.sample_replicate(key, fit.emission, parameters, data, rows)
        return np.asarray(fit.emission.decode(values))
    if conditionals.has_ngg_layer(draw):
        labels = draw.labels
    else:
        weights = conditionals.sample_group_weights(fit, draw, np.arange(len(data)), slots, rng)
        labels = _sample_columns(rng, np.where(draw.sizes > 0, weights + 1e-300, 0), data.group_index)
    if parameters.components is None:
        return _sample_columns(rng, conditionals.sample_word_probs(fit, draw, slots, rng), labels)[:, None]
    values = simulation.sample_values(fit.emission, key, parameters.components, labels.astype(np.int32), rows)
    return np.asarray(fit.emission.decode(np.asarray(values)))


def find_informative_sequences(fit: FitView) -> np.ndarray:
    """Return the indices of the sequences whose likelihood depends on the parameters.

    Any other sequence has the same term in every draw, which Pareto smoothing cannot fit.
    """
    data, items = fit.data, find_observed_items(fit.data)
    sequences = data.group_index[items]
    return np.unique(sequences[items - data.offsets[sequences] >= fit.emission.memory])


def _sample_columns(rng: np.random.Generator, probabilities: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Sample a column of `probabilities` [R, n] for each of `rows` [N], by searching the flattened CDFs."""
    num_rows, num_columns = probabilities.shape
    cumulative = probabilities.cumsum(1, dtype=float)
    edges = cumulative / cumulative[:, -1:] + np.arange(num_rows)[:, None]
    flat_indices = np.searchsorted(edges.ravel(), rows + rng.random(len(rows)), side="right")
    return np.minimum(flat_indices - rows.astype(np.intp) * num_columns, num_columns - 1)
