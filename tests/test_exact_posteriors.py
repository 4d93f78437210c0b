"""Each kernel against the enumerated posterior over the 52 partitions of five items.

Split-merge is off here: `test_split_merge` checks it alone, and it is most of a sweep's
compile time and run time.
"""

import jax.numpy as jnp
import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.assignments import markov
from bnp_jax.assignments.chunked_paths import ChunkLayout
from bnp_jax.assignments.tokens import block_step
from bnp_jax.measures import dirichlet
from tests import oracles
from tests.replicas import MAX_Z_SCORE, compute_partition_z_scores, get_max_abs_z_score, replace_block_size

WORDS = np.concatenate(oracles.DOCUMENTS)
GROUPS = [0, 0, 0, 1, 1]
IS_START = [True, False, False, False, False]
CATEGORICAL = bnp.families.Categorical(0.5)
EVIDENCE = oracles.build_categorical_evidence(0.5, 3)
DP = oracles.build_dp_eppf(1.5)
POINTS = np.array([[0.1, 0.2], [0.5, 0.3], [-1.2, 0.8], [0.3, -0.1], [-0.9, 1.5]])
INCOMPLETE_POINTS = np.where([[0, 0], [1, 0], [0, 0], [1, 1], [0, 1]], np.nan, POINTS)
COUNTS = np.array([[0, 3], [1, np.nan], [6, 0], [0, 2], [4, 1]])


def compute_hdp_posterior(eppf=DP, groups=GROUPS, alpha=1.5, max_blocks=None):
    return oracles.compute_posterior(
        WORDS, oracles.build_hdp_prior(groups, eppf, alpha), EVIDENCE, max_blocks
    )


def compute_hmm_posterior(eppf=DP, is_start=IS_START, kappa=2.0, max_blocks=None):
    return oracles.compute_posterior(
        WORDS, oracles.build_hmm_prior(is_start, eppf, 1.5, kappa), EVIDENCE, max_blocks
    )


def build_token_sampler(max_components, block_size, documents=oracles.DOCUMENTS, alpha=1.5):
    model = bnp.HDP(CATEGORICAL, max_components, alpha=alpha, gamma=1.5)
    corpus = bnp.Corpus.from_tokens(documents)
    sampler = bnp.infer.BlockedGibbs(model, split_merge=False).get_sampler(corpus)
    return replace_block_size(sampler, corpus, block_size)


def build_hmm_sampler(kernel, max_components, sequences=(WORDS,), kappa=2.0, split_merge=False):
    model = bnp.HDPHMM(CATEGORICAL, max_components, alpha=1.5, gamma=1.5, kappa=kappa)
    return kernel(model, split_merge=split_merge).get_sampler(bnp.Sequences(list(sequences)))


@pytest.mark.parametrize(
    ("compute_posterior", "log_evidence", "blocks", "blocks_given_three"),
    [
        (compute_hdp_posterior, -6.196775, 2.53770, 2.34456),
        (compute_hmm_posterior, -6.228057, 2.14003, 2.05984),
    ],
)
def test_oracles_match_reference_values(compute_posterior, log_evidence, blocks, blocks_given_three):
    assert compute_posterior()[1] == pytest.approx(log_evidence, abs=1e-6)
    assert oracles.compute_expected_blocks(compute_posterior()[0]) == pytest.approx(blocks, abs=1e-5)
    assert oracles.compute_expected_blocks(compute_posterior(max_blocks=3)[0]) == pytest.approx(
        blocks_given_three, abs=1e-5
    )


@pytest.mark.parametrize(
    "block_size",
    [
        pytest.param(None, marks=pytest.mark.both_paths),
        pytest.param(3, marks=pytest.mark.cpu_path),
        pytest.param(5, marks=pytest.mark.cpu_path),
    ],
)
@pytest.mark.exact
def test_token_sampler_matches_enumeration(block_size):
    sampler = build_token_sampler(24, block_size)
    assert get_max_abs_z_score(compute_partition_z_scores(sampler, compute_hdp_posterior()[0])) < MAX_Z_SCORE


def test_token_sampler_under_a_binding_truncation():
    expected, _ = compute_hdp_posterior(oracles.build_truncated_dp_eppf(1.5, 3))
    assert get_max_abs_z_score(compute_partition_z_scores(build_token_sampler(3, 4), expected)) < MAX_Z_SCORE


@pytest.mark.exact
def test_one_document_is_a_dirichlet_process():
    sampler = build_token_sampler(24, 5, [WORDS.tolist()])
    assert (
        get_max_abs_z_score(compute_partition_z_scores(sampler, compute_hdp_posterior(groups=[0] * 5)[0]))
        < MAX_Z_SCORE
    )


@pytest.mark.cpu_path
def test_token_sampler_fails_without_the_metropolis_correction(monkeypatch):
    original = block_step._compute_log_correction
    monkeypatch.setattr(block_step, "_compute_log_correction", lambda *args: (0.0, original(*args)[1]))
    assert (
        get_max_abs_z_score(
            compute_partition_z_scores(build_token_sampler(24, 5), compute_hdp_posterior()[0])
        )
        > 3 * MAX_Z_SCORE
    )


@pytest.mark.exact
@pytest.mark.cpu_path
def test_token_sampler_fails_with_an_unconditional_stick_permutation(monkeypatch):
    monkeypatch.setattr(dirichlet, "update_stick_order", lambda key, order, *_: jnp.roll(order, 1))
    assert (
        get_max_abs_z_score(
            compute_partition_z_scores(build_token_sampler(24, 5), compute_hdp_posterior()[0])
        )
        > 3 * MAX_Z_SCORE
    )


@pytest.mark.parametrize(
    ("family", "values", "evidence", "groups"),
    [
        (
            bnp.families.Normal(spread=0.3, loc=0, scale=1),
            POINTS,
            oracles.build_normal_evidence(0.3),
            [0] * 5,
        ),
        pytest.param(
            bnp.families.Normal(spread=0.3, loc=0, scale=1),
            INCOMPLETE_POINTS,
            oracles.build_normal_evidence(0.3),
            GROUPS,
            marks=pytest.mark.gpu_path,
        ),
        (
            bnp.families.Normal("diagonal", spread=0.3, loc=0, scale=1),
            INCOMPLETE_POINTS,
            oracles.build_normal_evidence(0.3, True),
            GROUPS,
        ),
        (bnp.families.Poisson(1.5, mean=2.0), COUNTS, oracles.build_poisson_evidence(1.5, 2.0), GROUPS),
        pytest.param(
            CATEGORICAL, np.array([0, 0, np.nan, 1, 2]), EVIDENCE, GROUPS, marks=pytest.mark.gpu_path
        ),
    ],
    ids=[
        "normal, one group",
        "normal, missing values",
        "diagonal, missing values",
        "poisson, missing values",
        "symbols, missing values",
    ],
)
@pytest.mark.exact
def test_mixture_matches_enumeration(family, values, evidence, groups):
    data = bnp.Groups([values[np.equal(groups, g)] for g in set(groups)])
    sampler = bnp.infer.BlockedGibbs(bnp.HDP(family, 6, alpha=1.5, gamma=1.5), split_merge=False).get_sampler(
        data
    )
    expected, _ = oracles.compute_posterior(
        values, oracles.build_hdp_prior(groups, oracles.build_truncated_dp_eppf(1.5, 6), 1.5), evidence
    )
    assert get_max_abs_z_score(compute_partition_z_scores(sampler, expected)) < MAX_Z_SCORE


@pytest.mark.exact
def test_sticky_hmm_matches_enumeration():
    z_scores = compute_partition_z_scores(
        build_hmm_sampler(bnp.infer.BlockedGibbs, 20), compute_hmm_posterior()[0], num_chains=200
    )
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE


@pytest.mark.exact
@pytest.mark.both_paths
def test_non_sticky_hmm_on_two_sequences_in_several_tiles():
    sampler = build_hmm_sampler(bnp.infer.BlockedGibbs, 4, oracles.DOCUMENTS, kappa=0)
    sampler = sampler.replace(
        assignment_sampler=sampler.assignment_sampler.replace(chunk_layout=ChunkLayout(2, 2, 2))
    )
    expected, _ = compute_hmm_posterior(
        oracles.build_truncated_dp_eppf(1.5, 4), [True, False, False, True, False], kappa=0.0
    )
    assert get_max_abs_z_score(compute_partition_z_scores(sampler, expected)) < MAX_Z_SCORE


@pytest.mark.parametrize("max_components", [3, pytest.param(6, marks=pytest.mark.gpu_path)])
@pytest.mark.exact
def test_beam_sampler_matches_enumeration(max_components):
    assert (
        get_max_abs_z_score(
            compute_partition_z_scores(
                build_hmm_sampler(bnp.infer.Slice, max_components),
                compute_hmm_posterior(max_blocks=max_components)[0],
            )
        )
        < MAX_Z_SCORE
    )


@pytest.mark.exact
@pytest.mark.cpu_path
def test_beam_sampler_fails_without_freezing(monkeypatch):
    def activate_all_slots(*args, original=dirichlet.SliceDP.update_weights):
        weights, hyperparameters = original(*args)
        return weights._replace(is_active=jnp.ones_like(weights.is_active)), hyperparameters

    monkeypatch.setattr(dirichlet.SliceDP, "update_weights", activate_all_slots)
    assert (
        get_max_abs_z_score(
            compute_partition_z_scores(
                build_hmm_sampler(bnp.infer.Slice, 3), compute_hmm_posterior(max_blocks=3)[0]
            )
        )
        > 3 * MAX_Z_SCORE
    )


@pytest.mark.exact
@pytest.mark.cpu_path
def test_hmm_fails_with_table_counts_that_omit_kappa(monkeypatch):
    original = markov.sample_crp_table_counts
    monkeypatch.setattr(
        markov,
        "sample_crp_table_counts",
        lambda key, n, weight, capacity, _: original(key, n, weight, capacity),
    )
    expected, _ = compute_hmm_posterior(oracles.build_truncated_dp_eppf(1.5, 6))
    assert (
        get_max_abs_z_score(
            compute_partition_z_scores(build_hmm_sampler(bnp.infer.BlockedGibbs, 6), expected)
        )
        > 3 * MAX_Z_SCORE
    )
