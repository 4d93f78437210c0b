"""The `obs` and `group` of the likelihood blocks: types, shapes, plates, missing items and prediction."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import stats

from bnp_jax import blocks
from tests.replicas import MAX_Z_SCORE

KEY, NUM_DRAWS = jax.random.key(0), 4000
MEANS, INITIAL_PROBS = np.array([-1.0, 0.5, 3.0]), np.array([0.5, 0.3, 0.2])
TRANSITIONS = np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.05, 0.05, 0.9]])
Y, GROUP = np.array([-1.2, 0.1, 3.3, 2.4, 2.9]), np.array([0, 1, 1, 0, 1])


def build_normal(labels):
    return dist.Normal(jnp.asarray(MEANS)[labels], 1.0)


def observe_hmm(y, lengths=None, component=build_normal):
    blocks.hmm("y", np.log(INITIAL_PROBS), np.log(TRANSITIONS), component, lengths=lengths, obs=y)


def observe_mixture(y, group=GROUP, component=build_normal):
    blocks.mixture("y", np.log(TRANSITIONS[:2]), component, group=group, obs=y)


def compute_log_density(model, *args, plate_sizes=()):
    def run_in_plates():
        with numpyro.plate_stack("plate", plate_sizes):
            model(*args)

    return float(log_density(run_in_plates, (), {}, {})[0])


def enumerate_paths(y):
    """Return all state paths of one sequence and their joint densities with the non-NaN values of `y`."""
    paths = np.array(list(itertools.product(range(3), repeat=len(y))))
    prior = INITIAL_PROBS[paths[:, 0]] * TRANSITIONS[paths[:, :-1], paths[:, 1:]].prod(1)
    return paths, prior * np.nanprod(stats.norm.pdf(y, MEANS[paths]), 1)


def compute_hmm_log_evidence(*sequences):
    return sum(np.log(enumerate_paths(y)[1].sum()) for y in sequences)


def assert_mean_equals(draws, expected):
    assert np.abs(stats.ttest_1samp(np.asarray(draws, float), expected[None]).statistic).max() < MAX_Z_SCORE


@pytest.mark.parametrize(
    ("y", "plate_sizes"),
    [(Y, (5,)), (np.stack([Y, -Y]), (2, 5)), (np.stack([Y, -Y]), (2,)), (np.tile(Y, (5, 1)), (5,))],
    ids=["steps", "sequences and steps", "sequences", "as many sequences as steps"],
)
def test_an_hmm_in_plates_counts_each_step_once(y, plate_sizes):
    expected = compute_hmm_log_evidence(*np.atleast_2d(y))
    assert compute_log_density(observe_hmm, y, plate_sizes=plate_sizes) == pytest.approx(expected, 1e-5)


def test_an_hmm_in_a_plate_of_steps_simulates_one_sequence():
    def model():
        with numpyro.plate("time", 5):
            observe_hmm(None, 5)

    assert Predictive(model, num_samples=3)(KEY)["y"].shape == (3, 5)


@pytest.mark.parametrize(
    ("model", "args", "plate_sizes", "message"),
    [
        (observe_mixture, (Y[:, None],), (), "shape (5, 1), and the weights and component broadcast them to"),
        (observe_mixture, (Y, GROUP[:, None]), (), "to (5, 5)"),
        (observe_mixture, (Y, GROUP, lambda k: dist.Normal(Y[:, None] + k)), (), "to (5, 5)"),
        (
            lambda: blocks.mixture("y", np.log(INITIAL_PROBS), build_normal, obs=Y[:, None]),
            (),
            (5,),
            "sizes [5]",
        ),
        (observe_hmm, (Y[:, None],), (), "shape (5, 1), whose last axis"),
        (observe_hmm, (Y[:, None], 5), (), "to (5, 5)"),
        (observe_hmm, (Y, [3, 2]), (2,), "plates of sizes [2]"),
        (observe_mixture, (pd.Series(list("abcde")),), (), "must be numeric"),
        (observe_mixture, (Y, GROUP + 0.5), (), "group must contain integers"),
        (observe_mixture, (pd.Series(Y), pd.Series(GROUP, range(1, 6))), (), "different indexes"),
    ],
)
def test_ambiguous_observations_are_rejected(model, args, plate_sizes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        compute_log_density(model, *args, plate_sizes=plate_sizes)


@pytest.mark.parametrize(
    ("y", "group"),
    [
        (pd.Series(Y, list("edcba")), pd.Series(GROUP, list("edcba"))),
        (pd.Series(Y), pd.Series(GROUP).iloc[[1, 0, 3, 2, 4]]),
        (pd.Series(Y, dtype="Float64"), pd.Series(GROUP, dtype="Int64")),
        (pl.Series(Y), pl.Series(GROUP)),
        (Y.tolist(), GROUP == 1),
        (Y, GROUP.astype(float)),
    ],
    ids=["pandas", "reordered", "nullable", "polars", "boolean", "float"],
)
def test_series_and_indicators_are_read_as_arrays(y, group):
    expected = np.log((TRANSITIONS[GROUP] * stats.norm.pdf(Y[:, None], MEANS)).sum(1)).sum()
    assert compute_log_density(observe_mixture, y, group) == pytest.approx(expected, 1e-5)
    assert compute_log_density(observe_hmm, y) == pytest.approx(compute_hmm_log_evidence(Y), 1e-5)


def test_missing_steps_are_integrated_out_whether_nan_null_or_masked():
    is_present = np.array([1, 0, 1, 1, 0])
    y = np.where(is_present, Y, np.nan)
    series, masked = pl.Series(y).fill_nan(None), np.ma.masked_array(Y, 1 - is_present)
    for args in (y,), (series,), (masked,), (Y, None, lambda k: build_normal(k).mask(is_present)):
        assert compute_log_density(observe_hmm, *args) == pytest.approx(compute_hmm_log_evidence(y), 1e-5)


def build_independent_pair(labels):
    return dist.Normal(jnp.asarray(MEANS)[labels, None] + jnp.zeros(2), 1.0).to_event(1)


def test_missing_entries_of_independent_channels_are_integrated_out_and_predicted():
    y = np.column_stack([Y, Y + 0.5])
    y[2, 0] = y[4] = np.nan
    joint = TRANSITIONS[GROUP] * np.nanprod(stats.norm.pdf(y[..., None], MEANS), 1)
    actual = compute_log_density(observe_mixture, y, GROUP, build_independent_pair)
    assert actual == pytest.approx(np.log(joint.sum(1)).sum(), 1e-5)
    draws = Predictive(observe_mixture, num_samples=NUM_DRAWS)(KEY, y, GROUP, build_independent_pair)["y"]
    np.testing.assert_allclose(draws[:, 2, 1], y[2, 1], 1e-6)
    assert_mean_equals(draws[:, [2, 4], 0], (joint @ MEANS / joint.sum(1))[[2, 4]])


def test_missing_entries_of_a_joint_distribution_are_rejected():
    def build_joint_pair(labels):
        return dist.MultivariateNormal(jnp.asarray(MEANS)[labels, None] + jnp.zeros(2), jnp.eye(2))

    y = np.column_stack([Y, Y])
    y[2, 0] = np.nan
    with pytest.raises(ValueError, match=re.escape("obs[2] has both values and NaN")):
        compute_log_density(observe_mixture, y, GROUP, build_joint_pair)


def test_missing_categorical_items_are_integrated_out():
    y = pd.Series([0, None, 2, 1, None], dtype="Int64")
    expected = np.log((TRANSITIONS @ TRANSITIONS)[GROUP[[0, 2, 3]], [0, 2, 1]]).sum()
    actual = compute_log_density(
        observe_mixture, y, GROUP, lambda k: dist.Categorical(jnp.array(TRANSITIONS)[k])
    )
    assert actual == pytest.approx(expected, 1e-5)


def test_predictive_continues_each_sequence_from_its_data():
    sequences = np.array([3.1, 2.8, np.nan, np.nan]), np.array([-1.5, np.nan, -0.9, np.nan])
    y = np.concatenate(sequences)
    draws = Predictive(observe_hmm, num_samples=NUM_DRAWS)(KEY, y, [4, 4])
    expected = np.concatenate(
        [density @ MEANS[paths] / density.sum() for paths, density in map(enumerate_paths, sequences)]
    )
    is_missing = np.isnan(y)
    np.testing.assert_allclose(draws["y"][0, ~is_missing], y[~is_missing], 1e-6)
    assert_mean_equals(draws["y"][:, is_missing], expected[is_missing])
    assert_mean_equals(draws["y_replicate"], expected)
    assert_mean_equals(MEANS[draws["y_labels"]], expected)


def test_predictive_draws_mixture_labels_given_the_data():
    y = np.append(Y[:4], np.nan)
    draws = Predictive(observe_mixture, num_samples=NUM_DRAWS)(KEY, y)
    joint = TRANSITIONS[GROUP] * np.nan_to_num(stats.norm.pdf(y[:, None], MEANS), nan=1)
    expected = joint @ MEANS / joint.sum(1)
    assert_mean_equals(draws["y_replicate"], expected)
    assert_mean_equals(draws["y"][:, 4:], expected[4:])
