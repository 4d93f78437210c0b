"""The split-merge move alone, with no other move on the labels, against enumerated posteriors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaln

import bnp_jax as bnp
from bnp_jax.assignments.exchangeable import ExchangeableSampler
from bnp_jax.assignments.markov import MarkovSampler
from bnp_jax.assignments.tokens import block_step
from bnp_jax.assignments.tokens.parallel import ParallelTokenSampler
from bnp_jax.infer import BlockedGibbs, Slice
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.moves import split_merge
from bnp_jax.layers import label_prior
from bnp_jax.measures import jumps
from tests import dependent_oracles as exact
from tests import oracles
from tests.replicas import MAX_Z_SCORE, compute_partition_z_scores, get_max_abs_z_score
from tests.test_dependent_posteriors import CORPUS, build_reference_model, compute_reference_posterior
from tests.test_exact_posteriors import (
    CATEGORICAL,
    POINTS,
    build_hmm_sampler,
    compute_hdp_posterior,
    compute_hmm_posterior,
)

pytestmark = pytest.mark.usefixtures("disabled_label_updates")
gpu_path = pytest.mark.gpu_path


@pytest.fixture
def disabled_label_updates(monkeypatch):
    monkeypatch.setattr(
        block_step, "_propose_topics", lambda counts, prior, word_prior, block, *_: block.topics
    )
    monkeypatch.setattr(
        ParallelTokenSampler, "_sample_labels", lambda self, key, assignments, *_: assignments.labels
    )
    for sampler_type in ExchangeableSampler, MarkovSampler:
        monkeypatch.setattr(sampler_type, "sample_labels", lambda self, key, assignments, *_: assignments)


def compute_z_score(sampler, expected, device_group=()):
    sampler = sampler.replace(move_rate=2.0)
    return get_max_abs_z_score(
        compute_partition_z_scores(
            sampler, expected, num_chains=200, num_warmup=300, num_samples=200, device_group=device_group
        )
    )


def compute_topic_z_score(kernel, max_components, eppf, max_blocks=None):
    sampler = kernel(bnp.HDP(CATEGORICAL, max_components, alpha=1.5, gamma=1.5)).get_sampler(CORPUS)
    return compute_z_score(sampler, compute_hdp_posterior(eppf, max_blocks=max_blocks)[0])


def compute_sharded_topic_z_score():
    devices = jax.devices()[:2]
    sampler = build_sampler(
        bnp.HDP(CATEGORICAL, 5, alpha=1.5, gamma=1.5), CORPUS, "gibbs", num_shards=len(devices)
    )
    return compute_z_score(
        sampler, compute_hdp_posterior(oracles.build_truncated_dp_eppf(1.5, 5))[0], devices
    )


@pytest.mark.exact
@gpu_path
def test_tokens_on_two_shards():
    assert compute_sharded_topic_z_score() < MAX_Z_SCORE


@pytest.mark.exact
def test_tokens_in_the_truncated_process():
    assert compute_topic_z_score(BlockedGibbs, 5, oracles.build_truncated_dp_eppf(1.5, 5)) < MAX_Z_SCORE


@pytest.mark.exact
def test_tokens_in_the_untruncated_process():
    assert compute_topic_z_score(Slice, 4, oracles.build_dp_eppf(1.5), max_blocks=4) < MAX_Z_SCORE


@pytest.mark.exact
@gpu_path
def test_one_group_of_gaussians():
    model = bnp.HDP(bnp.families.Normal(spread=0.3, loc=0, scale=1), 6, gamma=1.5)
    prior = oracles.build_hdp_prior([0] * 5, oracles.build_truncated_dp_eppf(1.5, 6), 1.5)
    expected, _ = oracles.compute_posterior(POINTS, prior, oracles.build_normal_evidence(0.3))
    assert compute_z_score(BlockedGibbs(model).get_sampler(bnp.Groups(POINTS)), expected) < MAX_Z_SCORE


@pytest.mark.exact
@pytest.mark.both_paths
def test_sticky_hmm_states():
    assert (
        compute_z_score(
            build_hmm_sampler(BlockedGibbs, 5, split_merge=True),
            compute_hmm_posterior(oracles.build_truncated_dp_eppf(1.5, 5))[0],
        )
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize("kind", [pytest.param("mixed", marks=gpu_path), "thinned"])
@pytest.mark.exact
def test_finite_dependent_measures(kind):
    expected, _ = exact.compute_posterior(exact.simulate_finite_prior(kind))
    assert (
        compute_z_score(BlockedGibbs(build_reference_model(kind, 6)).get_sampler(CORPUS), expected)
        < MAX_Z_SCORE
    )


@pytest.mark.exact
@pytest.mark.parametrize("kind", ["mixed", pytest.param("thinned", marks=gpu_path)])
def test_untruncated_dependent_measures(kind):
    assert (
        compute_z_score(
            Slice(build_reference_model(kind, 4)).get_sampler(CORPUS), compute_reference_posterior(kind, 4)[0]
        )
        < MAX_Z_SCORE
    )


@pytest.mark.exact
@pytest.mark.cpu_path
def test_the_move_fails_without_the_allocation_probability(monkeypatch):
    original = split_merge.allocate_pair
    monkeypatch.setattr(split_merge, "allocate_pair", lambda *args: (*original(*args)[:2], 0.0))
    assert compute_topic_z_score(BlockedGibbs, 5, oracles.build_truncated_dp_eppf(1.5, 5)) > 2 * MAX_Z_SCORE


@pytest.mark.exact
def test_the_move_fails_without_the_prior_on_jumps(monkeypatch):
    monkeypatch.setattr(jumps.JumpPrior, "compute_log_density", lambda *_: np.zeros(2))
    assert compute_topic_z_score(BlockedGibbs, 5, oracles.build_truncated_dp_eppf(1.5, 5)) > 2 * MAX_Z_SCORE


@pytest.mark.parametrize("num_groups", [0, 20_000], ids=["flat", "layered"])
def test_the_label_ratio_of_a_small_split_is_accurate_among_50_million_items(num_groups):
    old_counts = np.zeros((max(num_groups, 1), 22))
    old_counts[:, 2:], old_counts[0, 0] = 2_500_000 // len(old_counts), 2
    new_counts = old_counts.copy()
    new_counts[0, :2] = 1
    other_weights = np.random.default_rng(0).dirichlet(np.full(20, 50.0))
    alpha = 1000.0 if num_groups else 1.0
    # The split drops the jump of the empty slot 1, so all the other weights grow by 4e-8.
    old, new = (
        np.append(pair, other_weights) / (1 + sum(pair)) * alpha for pair in ([6e-8, 4e-8], [3e-8, 3e-8])
    )

    def compute_log_probability(prior, counts):
        return gammaln(prior + counts) - gammaln(prior) if num_groups else counts * np.log(prior)

    expected = (compute_log_probability(new, new_counts) - compute_log_probability(old, old_counts)).sum()
    pair = (
        label_prior.LabelPrior(jnp.tile(jnp.array(np.log(x)), (len(old_counts), 1)), alpha, num_groups)
        for x in (old, new)
    )
    assert label_prior.compute_log_ratio(*pair, old_counts, new_counts, jnp.arange(2)) == pytest.approx(
        expected, abs=1e-3
    )
