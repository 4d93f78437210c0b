"""Negative controls for the GPU's token step and split-merge move, on one device and sharded.

The unpatched versions pass the same checks in `test_geweke`, `test_devices` and `test_split_merge`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bnp_jax.assignments.tokens import parallel
from bnp_jax.core import backend, draws
from bnp_jax.infer import BlockedGibbs
from bnp_jax.infer.moves import parallel_split_merge
from tests import oracles
from tests.replicas import MAX_Z_SCORE, get_max_abs_z_score
from tests.test_devices import compute_sharded_z_score
from tests.test_geweke import compute_hdp_z_scores
from tests.test_split_merge import (
    compute_sharded_topic_z_score,
    compute_topic_z_score,
    disabled_label_updates,  # noqa: F401
)

pytestmark = [pytest.mark.gpu_path, pytest.mark.exact]
needs_shards = pytest.mark.skipif(jax.device_count() < 2, reason="JAX has one device")
ONE_DEVICE, ALL_DEVICES = jax.devices()[:1], jax.devices()


def replace_topic_draw(monkeypatch, sample_log_gamma):
    """Replace the gamma sampler of the topics only."""

    class PatchedDraws:
        def __getattr__(self, name):
            return sample_log_gamma if name == "sample_log_gamma" else getattr(draws, name)

    monkeypatch.setattr(parallel, "draws", PatchedDraws())


def use_approximate_step(monkeypatch):
    sampler_type = parallel.ParallelTokenSampler
    monkeypatch.setattr(sampler_type, "_sample_labels", sampler_type._sample_labels_approximately)


def test_the_token_step_fails_with_mean_topics(monkeypatch):
    replace_topic_draw(monkeypatch, lambda key, shape: jnp.log(shape))
    assert compute_sharded_z_score("words", ONE_DEVICE, split_merge=False) > 3 * MAX_Z_SCORE


def test_the_token_step_fails_gewekes_test_with_topics_that_ignore_the_words(monkeypatch):
    replace_topic_draw(monkeypatch, lambda key, shape: draws.sample_log_gamma(key, jnp.ones_like(shape)))
    assert get_max_abs_z_score(compute_hdp_z_scores("categorical", num_chains=12_000)) > 2 * MAX_Z_SCORE


@needs_shards
def test_the_sharded_token_step_fails_if_each_shard_draws_its_own_topics(monkeypatch):
    replace_topic_draw(
        monkeypatch,
        lambda key, shape: draws.sample_log_gamma(draws.fold_in_key(key, backend.get_shard_index()), shape),
    )
    assert compute_sharded_z_score("words", ALL_DEVICES, split_merge=False, num_chains=1200) > 2 * MAX_Z_SCORE


@pytest.mark.parametrize("num_blocks", [8, 1])
def test_the_approximate_step_is_exact_only_with_one_token_in_a_block(monkeypatch, num_blocks):
    use_approximate_step(monkeypatch)
    monkeypatch.setattr(parallel, "_NUM_BLOCKS", num_blocks)
    z_score = compute_sharded_z_score("words", ONE_DEVICE, split_merge=False)
    assert z_score < MAX_Z_SCORE if num_blocks == 8 else z_score > 3 * MAX_Z_SCORE


@pytest.mark.usefixtures("disabled_label_updates")
def test_the_move_fails_without_the_number_of_empty_slots(monkeypatch):
    original = parallel_split_merge._select_pairs
    monkeypatch.setattr(
        parallel_split_merge, "_select_pairs", lambda *args: original(*args)._replace(num_empty_slots=1)
    )
    assert compute_topic_z_score(BlockedGibbs, 5, oracles.build_truncated_dp_eppf(1.5, 5)) > 2 * MAX_Z_SCORE


@pytest.mark.usefixtures("disabled_label_updates")
def test_the_sharded_move_fails_without_the_probability_of_its_allocation(monkeypatch):
    original = parallel_split_merge.allocate_pairs
    monkeypatch.setattr(
        parallel_split_merge, "allocate_pairs", lambda *args: (*original(*args)[:2], np.float32(0))
    )
    assert compute_sharded_topic_z_score() > 2 * MAX_Z_SCORE
