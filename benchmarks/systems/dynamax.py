"""dynamax has no Gibbs sweep, so it is timed on part of one: the likelihoods and the state draw."""

import jax
import jax.numpy as jnp
from dynamax.hidden_markov_model import (
    GaussianHMM,
    LinearAutoregressiveHMM,
    hmm_posterior_sample,
    parallel_inference,
)

from benchmarks.datasets import Ragged, pad_sequences
from benchmarks.harness import Result
from benchmarks.timing import measure_median_milliseconds


def time_hmm_sweep(train: Ragged, family: str, slots: int, repeats: int, parallel: bool = False) -> Result:
    """Time the likelihoods and the state draw. `parallel` selects dynamax's associative scan, for GPUs."""
    sample_states = parallel_inference.hmm_posterior_sample if parallel else hmm_posterior_sample
    values, mask = map(jnp.asarray, pad_sequences(train))
    num_channels = values.shape[-1]
    # Large covariances avoid subnormal numbers in the filter, which are slow.
    covariances = jnp.tile(values[mask].var() * jnp.eye(num_channels), (slots, 1, 1))
    model = (
        LinearAutoregressiveHMM(slots, num_channels, 1)
        if family == "ar"
        else GaussianHMM(slots, num_channels)
    )
    params, _ = model.initialize(jax.random.PRNGKey(0), emission_covariances=covariances)
    lagged = jnp.pad(values, ((0, 0), (1, 0), (0, 0)))[:, :-1] if family == "ar" else None

    def sample_path(
        params: tuple, key: jax.Array, x: jax.Array, inputs: jax.Array | None, is_valid: jax.Array
    ) -> tuple:
        log_likelihoods = model.emission_component._compute_conditional_logliks(params.emissions, x, inputs)
        log_likelihoods = jnp.where(is_valid[:, None], log_likelihoods, 0)
        return sample_states(key, params.initial.probs, params.transitions.transition_matrix, log_likelihoods)

    keys = jax.random.split(jax.random.PRNGKey(1), len(train))
    batch = (keys, values, lagged, mask)
    if len(train) == 1:
        step, batch = jax.jit(sample_path), jax.tree.map(lambda array: array[0], batch)
    else:
        step = jax.jit(jax.vmap(sample_path, in_axes=(None, 0, 0, 0, 0)))
    milliseconds = measure_median_milliseconds(lambda: jax.block_until_ready(step(params, *batch)), repeats)
    return {"milliseconds": milliseconds, "finite": bool(jnp.isfinite(step(params, *batch)[0]).all())}
