"""Message passing and path draws against a sum over every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bnp_jax.assignments import chunked_paths
from bnp_jax.core import draws
from bnp_jax.distributions import markov
from tests.oracles import compute_path_posterior

NUM_CHAINS = 4000


def build_dense_case():
    rng = np.random.default_rng(0)
    return (
        np.log(rng.dirichlet(np.full(3, 2.0), 4)),
        rng.normal(size=(8, 3)),
        np.isin(np.arange(8), [0, 1, 5]),
    )


def build_cyclic_case():
    """The chain starts in state 0 and advances cyclically. Step 1 favours state 2, which is unreachable."""
    transitions = np.vstack([0.6 * np.eye(3) + 0.4 * np.roll(np.eye(3), 1, 1), [1, 0, 0]])
    values = np.array([0.1, 102.0, 0.8, 1.4, 2.2, 1.0, 0.3, 0.5])
    with np.errstate(divide="ignore"):
        return np.log(transitions), -0.5 * (values[:, None] - np.arange(3)) ** 2, np.arange(8) == 0


def compute_marginals(paths, probabilities):
    return np.einsum("p,ptk->tk", probabilities, np.eye(3)[paths])


def sample_paths(case, chunk_length, use_beam=False):
    """Return the path after 60 updates, in `NUM_CHAINS` chains that start from the most probable path."""
    log_transitions, log_likelihood, starts = map(jnp.asarray, case)
    paths, probabilities, _ = compute_path_posterior(*case)
    chunk_layout = chunked_paths.ChunkLayout(2, -(-(8 + chunk_length) // (2 * chunk_length)), chunk_length)

    def run_chain(key):
        def update_path(step, labels):
            arguments = (
                log_transitions,
                lambda index: log_likelihood[index].T,
                starts,
                labels,
                chunk_layout,
                use_beam,
            )
            return chunked_paths.sample_paths(draws.fold_in_key(key, step), *arguments)[0]

        return jax.lax.fori_loop(0, 60, update_path, jnp.asarray(paths[probabilities.argmax()], jnp.int32))

    return np.asarray(jax.jit(jax.vmap(run_chain))(jax.random.split(jax.random.key(0), NUM_CHAINS)))


def compute_z_score(case, samples):
    """Return the largest absolute z-score of the joint frequencies of consecutive states."""
    paths, probabilities, _ = compute_path_posterior(*case)
    expected = np.einsum("p,ptk->tk", probabilities, np.eye(9)[3 * paths[:, :-1] + paths[:, 1:]])
    observed = np.eye(9)[3 * samples[:, :-1] + samples[:, 1:]].mean(0)
    return (abs(observed - expected) / np.sqrt((expected + 1 / NUM_CHAINS) / NUM_CHAINS)).max()


@pytest.mark.parametrize("build_case", [build_dense_case, build_cyclic_case])
def test_messages_match_enumeration(build_case):
    paths, probabilities, log_evidence = compute_path_posterior(*build_case())
    assert markov.filter_states(*build_case())[1].sum() == pytest.approx(log_evidence, rel=1e-6)
    np.testing.assert_allclose(
        markov.smooth_states(*build_case()), compute_marginals(paths, probabilities), atol=1e-5
    )


@pytest.mark.parametrize("build_case", [build_dense_case, build_cyclic_case])
def test_posterior_paths_match_enumeration(build_case):
    keys, hmm_inputs = jax.random.split(jax.random.key(0), NUM_CHAINS), tuple(map(jnp.asarray, build_case()))
    samples = jax.vmap(lambda key: markov.sample_posterior_path(key, *hmm_inputs))(keys)
    assert compute_z_score(build_case(), np.asarray(samples)) < 4.5


@pytest.mark.parametrize("build_case", [build_dense_case, build_cyclic_case])
def test_the_gradient_of_the_evidence_is_the_smoothed_marginal(build_case):
    log_transitions, log_likelihood, starts = build_case()
    gradient = jax.grad(lambda a, b: markov.compute_log_evidence(a, b, starts), (0, 1))
    by_transition, by_step = gradient(log_transitions, log_likelihood)
    assert by_transition.sum() == pytest.approx(8, abs=0.01)
    np.testing.assert_allclose(
        by_step, compute_marginals(*compute_path_posterior(*build_case())[:2]), atol=1e-3
    )


@pytest.mark.parametrize(
    ("build_case", "chunk_length", "use_beam"),
    [(build_dense_case, 3, False), (build_cyclic_case, 5, False), (build_cyclic_case, 5, True)],
)
def test_path_draws_match_enumeration(build_case, chunk_length, use_beam):
    samples = sample_paths(build_case(), chunk_length, use_beam)
    assert compute_z_score(build_case(), samples) < 4.5
    assert (compute_path_posterior(*build_case())[1][samples @ 3 ** np.arange(7, -1, -1)] > 0).all()


def test_the_cyclic_case_needs_resampling_in_log_space(monkeypatch):
    monkeypatch.setattr(chunked_paths, "_build_log_ops", chunked_paths._build_probability_ops)
    assert compute_z_score(build_cyclic_case(), sample_paths(build_cyclic_case(), 5)) > 20


@pytest.mark.parametrize("num_steps", [1, 2, 255, 256, 257, 2049, 5008, 33_000, 1_000_003])
@pytest.mark.parametrize("tuning", ["cpu", "gpu"])
def test_chunks_cover_the_steps_with_little_padding(num_steps, tuning, monkeypatch):
    monkeypatch.setenv("BNP_JAX_TUNE_FOR", tuning)
    chunk_layout = chunked_paths.ChunkLayout.compute_chunk_layout(num_steps, 32)
    assert num_steps + chunk_layout.chunk_length - 1 <= np.prod(chunk_layout) <= 1.01 * num_steps + 600
