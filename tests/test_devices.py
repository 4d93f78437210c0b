"""Chains distributed over devices, and chains whose data is sharded over them."""

import jax
import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.assignments.tokens import collapsed
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.running import memory
from bnp_jax.infer.running.executor import ChainExecutor
from bnp_jax.infer.running.placement import partition_devices
from tests import dependent_oracles as exact
from tests import oracles, planted
from tests.replicas import MAX_Z_SCORE, compute_partition_z_scores, get_max_abs_z_score
from tests.test_dependent_posteriors import CORPUS, build_reference_model
from tests.test_exact_posteriors import (
    CATEGORICAL,
    GROUPS,
    POINTS,
    WORDS,
    compute_hdp_posterior,
    compute_hmm_posterior,
)

long = pytest.mark.long
TRUNCATED_EPPF = oracles.build_truncated_dp_eppf(1.5, 5)
CONCENTRATIONS = {"alpha": 1.5, "gamma": 1.5}
# A model, its data and its enumerated posterior.
CASES = {
    "words": lambda: (
        bnp.HDP(CATEGORICAL, 5, **CONCENTRATIONS),
        CORPUS,
        compute_hdp_posterior(TRUNCATED_EPPF),
    ),
    "states": lambda: (
        bnp.HDPHMM(CATEGORICAL, 5, kappa=2.0, **CONCENTRATIONS),
        bnp.Sequences([WORDS]),
        compute_hmm_posterior(TRUNCATED_EPPF),
    ),
    "points": lambda: (
        bnp.HDP(bnp.families.Normal("diagonal", spread=0.3, loc=0, scale=1), 5, **CONCENTRATIONS),
        bnp.Groups([POINTS[:3], POINTS[3:]]),
        oracles.compute_posterior(
            POINTS,
            oracles.build_hdp_prior(GROUPS, TRUNCATED_EPPF, 1.5),
            oracles.build_normal_evidence(0.3, True),
        ),
    ),
    "times": lambda: (
        build_reference_model("thinned", 6),
        CORPUS,
        exact.compute_posterior(exact.simulate_finite_prior("thinned")),
    ),
}


def compute_sharded_z_score(case, devices, split_merge=True, **options):
    model, data, (expected, _) = CASES[case]()
    sampler = build_sampler(model, data, "gibbs", split_merge, len(devices))
    return get_max_abs_z_score(
        compute_partition_z_scores(sampler, expected, num_samples=100, device_group=devices, **options)
    )


@pytest.mark.parametrize(
    ("case", "split_merge"),
    [
        pytest.param("words", False, marks=pytest.mark.both_paths),
        ("words", True),
        pytest.param("states", False, marks=pytest.mark.both_paths),
        pytest.param("points", False, marks=pytest.mark.gpu_path),
        ("times", False),
    ],
)
@pytest.mark.exact
def test_exact_posteriors_on_four_shards(case, split_merge):
    assert compute_sharded_z_score(case, jax.devices(), split_merge) < MAX_Z_SCORE


@pytest.mark.exact
@pytest.mark.cpu_path
def test_shards_fail_without_the_topic_mass_of_each_vocabulary_part(monkeypatch):
    original = collapsed.BlockPrior
    monkeypatch.setattr(collapsed, "BlockPrior", lambda *fields: original(*fields[:-1]))
    assert compute_sharded_z_score("words", jax.devices(), split_merge=False) > 3 * MAX_Z_SCORE


@pytest.mark.exact
@pytest.mark.gpu_path
def test_sharded_counts_equal_a_recount_and_move_between_devices():
    corpus, model = planted.generate_dated_topics(0)[0], bnp.MNRM(bnp.families.Categorical(), 16)
    device_groups = partition_devices(3, 1)
    executor = ChainExecutor(
        build_sampler(model, corpus, "gibbs", split_merge=False, num_shards=3), device_groups
    )
    *_, ((state,), _, _) = executor.run_sweeps(executor.init_states([jax.random.key(0)], [8]), 60, "test")
    (recounted,) = executor.restore_states([executor.fetch_snapshot(state)])
    jax.tree.map(
        np.testing.assert_array_equal,
        state.assignments,
        recounted.assignments._replace(labels=state.assignments.labels),
    )
    assert state.assignments.labels.addressable_shards[0].data.size < 0.4 * corpus.num_items


@long
@pytest.mark.parametrize("num_chains", [1, 2, 4])
def test_a_fit_on_four_devices_continues_on_one(num_chains):
    model, corpus = bnp.HDP(bnp.families.Categorical(), 32), planted.generate_disjoint_topics()[0]
    fit = bnp.sample(
        model, corpus, num_warmup=300, num_samples=20, num_chains=num_chains, devices=4, progress_bar=False
    )
    extended = fit.extend(20, progress_bar=False)
    assert (np.median(extended.trace["num_sizeable"], 1) == 5).all()
    assert np.ptp(extended.trace["mean_log_likelihood"]) < 0.1


@long
@pytest.mark.cpu_path
def test_distributing_chains_changes_no_draw():
    model = bnp.HDPHMM(bnp.families.Normal("diagonal"), 8)
    data = bnp.Sequences(planted.generate_hmm_data(0, 300, 2, 1)[0])
    options = {"num_warmup": 40, "num_samples": 10, "progress_bar": False}
    one_device, two_devices = (bnp.sample(model, data, devices=devices, **options) for devices in (None, 2))
    jax.tree.map(np.testing.assert_array_equal, one_device.trace, two_devices.trace)


@pytest.mark.parametrize(("num_chains", "group_sizes"), [(1, [4]), (2, [2, 2]), (3, [4]), (8, [1, 1, 1, 1])])
def test_devices_are_partitioned_into_equal_groups(num_chains, group_sizes):
    device_groups = partition_devices(jax.devices(), num_chains)
    assert [len(device_group) for device_group in device_groups] == group_sizes
    assert [device for device_group in device_groups for device in device_group] == jax.devices()


@pytest.mark.parametrize(
    ("devices", "message"),
    [(5, "JAX has 4"), (0, "between 1"), ("gpu", "list from jax.devices"), ([], "list from jax.devices")],
)
def test_invalid_devices_are_rejected(devices, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bnp.sample(bnp.HDP(CATEGORICAL), CORPUS, devices=devices)


def test_a_run_that_exceeds_the_memory_limit_is_rejected_before_compilation(monkeypatch):
    monkeypatch.setattr(memory, "read_host_limit", lambda: memory.MemoryLimit(16e9, "this machine"))
    monkeypatch.setattr(
        ChainExecutor, "init_states", lambda *_: pytest.fail("init_states was called before the memory check")
    )
    corpus = bnp.Corpus.from_tokens([[0, 1], [99_999]], vocabulary=range(100_000))
    with pytest.raises(
        MemoryError, match=r"has 16.0 GB: lower max_components from 16384 or num_chains from 4"
    ):
        bnp.sample(bnp.HDP(CATEGORICAL, 16_384), corpus)
