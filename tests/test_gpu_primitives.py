"""The GPU's loop-free primitives against reference implementations, at sizes that cover each method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bnp_jax.assignments.tokens.topic_draw import TokenBatch, sample_topics
from bnp_jax.core import backend, draws, linalg, scans
from bnp_jax.distributions import markov, tables
from bnp_jax.layers.ngg import compute_log_stirling
from tests.replicas import MAX_Z_SCORE

pytestmark = pytest.mark.gpu_path


@pytest.mark.parametrize("num_draws", [50_000, 400_000])
def test_log_gamma_has_the_log_gamma_distribution(num_draws):
    sample = jax.jit(lambda key, shape: draws.sample_log_gamma(key, jnp.full(num_draws, shape)))
    for seed, shape in enumerate([0.01, 0.7, 1.0, 30.0]):
        assert stats.kstest(sample(jax.random.key(seed), shape), stats.loggamma(shape).cdf).pvalue > 1e-4


@pytest.mark.parametrize("order", [1, 4, 9])
def test_factors_of_regular_and_singular_matrices(order):
    roots = np.random.default_rng(0).normal(size=(20, order, order + 2))
    regular, singular = roots @ roots.mT, roots[..., :1] @ roots[..., :1].mT
    factorise = jax.jit(lambda x: (lower := linalg.cholesky(x), linalg.invert_lower(lower)))
    lower, inverse = factorise(regular)
    np.testing.assert_allclose(lower, np.linalg.cholesky(regular), atol=1e-3)
    np.testing.assert_allclose(inverse, np.linalg.inv(np.asarray(lower, float)), rtol=1e-3, atol=1e-4)
    lower, inverse = map(np.asarray, factorise(singular))
    np.testing.assert_allclose(lower @ lower.mT, singular, atol=1e-3)
    assert np.isfinite(inverse).all()


@pytest.mark.parametrize("num_items", [100, 200_001])
def test_sums_and_counts_by_label(num_items):
    rng = np.random.default_rng(0)
    terms = rng.normal(size=(num_items, 3, 4))
    labels = rng.integers(10, size=num_items)
    rows = np.arange(num_items) % 3
    sums, counts = jax.jit(lambda x, z, r: (backend.sum_segments(x, z, 9), backend.count_pairs(r, z, 2, 9)))(
        terms, labels, rows
    )
    np.testing.assert_allclose(sums, [terms[labels == k].sum(0) for k in range(9)], atol=2e-3)
    np.testing.assert_array_equal(
        counts, [np.bincount(labels[rows == row], minlength=10)[:9] for row in range(2)]
    )


def test_shards_partition_the_customers():
    counts = np.array([[0, 3, 0], [5, 0, 1]])
    cells, ranks = np.hstack(
        [tables.enumerate_customers(jnp.asarray(counts), 4, offset) for offset in (0, 4, 8)]
    )
    assert cells.tolist() == [1, 1, 1, 3, 3, 3, 3, 3, 5, 6, 6, 6]
    assert ranks[:9].tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0]


@pytest.mark.parametrize("num_topics", [3, 100])
def test_topics_follow_their_weights_in_every_chunk(num_topics):
    rng, num_tokens = np.random.default_rng(0), 200_000
    topics = rng.random((2, num_topics))
    weights = rng.random((2, num_topics))
    is_active = np.arange(num_topics) != 1
    words, labels = np.arange(num_tokens) % 2, (np.arange(num_tokens) < 10).astype(np.int32)
    sample = jax.jit(lambda *arrays: sample_topics(jax.random.key(0), *arrays, max_chunk_size=70_000))
    samples = np.asarray(sample(TokenBatch(words, 1 - words, labels), topics, weights, is_active))
    assert (samples[:10] == 1).all()  # their topic is frozen
    for word in range(2):
        products = topics[word] * weights[1 - word] * is_active
        actual = np.bincount(samples[10 + word :: 2], minlength=num_topics)
        expected = actual.sum() * products / products.sum()
        assert (abs(actual - expected) <= MAX_Z_SCORE * expected**0.5).all()


@pytest.mark.parametrize("sigma", [0.0, 0.6])
def test_stirling_numbers_by_doubling(sigma, monkeypatch):
    actual = jax.jit(lambda sigma: compute_log_stirling(sigma, 45, 45))(sigma)
    monkeypatch.setenv("BNP_JAX_TUNE_FOR", "cpu")
    expected = jax.jit(lambda sigma: compute_log_stirling(sigma, 45, 45))(sigma)
    n, m = np.tril_indices(45)
    np.testing.assert_allclose(actual[n + 1, m + 1], expected[n + 1, m + 1], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_non_contracting_recursion_is_scanned_exactly(reverse):
    inputs = np.random.default_rng(0).integers(9, size=5 * scans.CHUNK_LENGTH + 7)
    actual = scans.scan_steps(lambda total, x: (total + x,) * 2, jnp.int32(3), inputs, reverse)
    np.testing.assert_array_equal(actual, 3 + (inputs[::-1].cumsum()[::-1] if reverse else inputs.cumsum()))


def test_chunked_messages_equal_sequential_messages(monkeypatch):
    rng = np.random.default_rng(0)
    log_transitions = np.log(np.vstack([0.999 * np.eye(4) + 0.00025, np.full(4, 0.25)]))
    log_likelihood = 0.3 * rng.normal(size=(2000, 4))
    log_likelihood[700:1300] = 0  # missing steps: the filter's dependence spans many chunks
    hmm_inputs = log_transitions, log_likelihood, np.isin(np.arange(2000), [0, 64, 333])

    def compute_results():
        simulated = markov.sample_prior_path(
            jax.random.key(0), jnp.asarray(log_transitions), jnp.asarray(hmm_inputs[2])
        )
        posterior_path = markov.sample_posterior_path(jax.random.key(1), *map(jnp.asarray, hmm_inputs))
        return markov.filter_states(*hmm_inputs), markov.smooth_states(*hmm_inputs), posterior_path, simulated

    actual = compute_results()
    monkeypatch.setenv("BNP_JAX_TUNE_FOR", "cpu")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, compute_results())
