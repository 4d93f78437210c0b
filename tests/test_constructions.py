"""The constructions of the HDP agree with one another and with closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from scipy import stats

from bnp_jax import blocks
from bnp_jax import distributions as priors
from tests.replicas import MAX_Z_SCORE

NUM_DRAWS, MAX_COMPONENTS = 10_000, 40
KEYS = jax.random.split(jax.random.key(0), NUM_DRAWS)


def build_label_sampler(sample_group_weights):
    def sample_labels(key, alpha, gamma):
        keys = jax.random.split(key, 3)
        log_weights = sample_group_weights(keys[0], alpha, priors.sticks(keys[1], gamma, MAX_COMPONENTS))
        return jax.random.categorical(keys[2], log_weights[:, None], shape=(2, 4))

    return sample_labels


def sample_labels_from_blocks(key, alpha, gamma):
    keys = jax.random.split(key)
    _, log_weights = handlers.seed(blocks.hdp, keys[0])("w", alpha, gamma, 2, MAX_COMPONENTS)
    return jax.random.categorical(keys[1], log_weights[:, None], shape=(2, 4))


CONSTRUCTIONS = {
    "franchise": lambda key, alpha, gamma: priors.franchise(key, alpha, gamma, 2, 4)[1],
    "dish sticks": build_label_sampler(lambda *args: priors.dish_sticks(*args, 2)),
    "table sticks": build_label_sampler(lambda *args: priors.table_sticks(*args, 2, 30)),
    "blocks": sample_labels_from_blocks,
}


def compute_abs_z_score(values, expected):
    return abs(stats.ttest_1samp(np.asarray(values, float), expected).statistic)


def count_distinct(labels):
    return 1 + (np.diff(np.sort(np.reshape(labels, (NUM_DRAWS, -1)))) > 0).sum(1)


@pytest.mark.parametrize("name", CONSTRUCTIONS)
def test_constructions_have_the_same_partition_distribution(name):
    simulate = jax.jit(jax.vmap(CONSTRUCTIONS[name], (0, None, None)))
    for alpha, gamma in (1.5, 2.0), (1e-4, 2.0):
        labels = np.asarray(simulate(KEYS, alpha, gamma))
        tie_probability = 1 / (1 + gamma)
        assert compute_abs_z_score(labels[:, 0, 3] == labels[:, 1, 2], tie_probability) < MAX_Z_SCORE
        assert (
            compute_abs_z_score(count_distinct(labels), priors.expected_components([4, 4], gamma, alpha))
            < MAX_Z_SCORE
        )
        num_ties = int((labels[:, 1, 0] == labels[:, 1, 3]).sum())
        assert stats.binomtest(num_ties, NUM_DRAWS, (1 + alpha * tie_probability) / (1 + alpha)).pvalue > 1e-5


def test_restaurant_follows_ewens():
    tables = np.asarray(jax.jit(jax.vmap(lambda key: priors.restaurant(key, 2.0, 50)))(KEYS))
    assert (np.diff(np.maximum.accumulate(tables, 1), prepend=-1) <= 1).all()
    assert compute_abs_z_score(tables.max(1) + 1, priors.expected_components(50, 2.0)) < MAX_Z_SCORE
    assert (
        stats.chisquare(
            np.bincount((tables[:, 1:] == 0).sum(1), minlength=50),
            NUM_DRAWS * stats.betabinom(49, 1, 2).pmf(range(50)),
        ).pvalue
        > 1e-5
    )


@pytest.mark.parametrize(("gamma", "alpha"), [(1e-4, 1.0), (0.5, 1e-4), (3.0, 2.0), (500.0, 300.0)])
def test_expected_components_matches_the_table_count_distribution(gamma, alpha):
    sizes, table_count_pmf = [300, 40, 40, 0], np.ones(1)
    for rank in np.concatenate([np.arange(size) for size in sizes]):
        table_count_pmf = np.convolve(table_count_pmf, [rank / (alpha + rank), alpha / (alpha + rank)])
    expected = table_count_pmf[1:] @ np.cumsum(gamma / (gamma + np.arange(sum(sizes))))
    np.testing.assert_allclose(priors.expected_components(sizes, gamma, alpha), expected, 1e-4)


def test_occupied_slots_and_the_truncation():
    max_components = priors.truncation_for(30, 2.0, 0.05)
    assert 30 * (2 / 3) ** (max_components - 1) <= 0.05 < 30 * (2 / 3) ** (max_components - 2)
    log_weights = np.asarray(jax.jit(jax.vmap(lambda key: priors.sticks(key, 2.0, max_components)))(KEYS))
    assert 0.02 < priors.expected_occupied(log_weights[:, -1:], 30).mean() < 0.05
    assert (
        compute_abs_z_score(priors.expected_occupied(log_weights, 30), priors.expected_components(30, 2.0))
        < MAX_Z_SCORE
    )
    uniform_log_weights = np.log([[0.5, 0.5], [0.5, 0.5]])
    assert priors.expected_occupied(uniform_log_weights, [1, 2]) == 2 * (1 - 0.5**3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: priors.restaurant(KEYS[0], 0.0, 5), "alpha must be positive"),
        (lambda: priors.dish_sticks(KEYS[0], 1.0, jnp.zeros(1), 0), "num_groups"),
        (lambda: priors.expected_components([2.5], 1.0), "sizes must be"),
        (lambda: priors.truncation_for(10, 1.0, 1.0), "error must be"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
