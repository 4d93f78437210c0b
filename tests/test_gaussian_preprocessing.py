"""Preprocessing in the Gaussian families: redundant columns, outliers, resolution and duplicate rows."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bnp_jax as bnp
from bnp_jax.families import AutoRegressive, Normal, ties
from tests import oracles
from tests.replicas import MAX_Z_SCORE, compute_partition_z_scores, get_max_abs_z_score


@pytest.fixture
def values():
    return np.random.default_rng(0).normal(size=(200, 3)) * [1, 10, 100] + [5, 0, -5]


def bind_family(values, family=None):
    return (family or Normal()).bind(bnp.Groups(values))


def test_constant_and_dependent_columns_are_restored_from_the_others(values):
    matrix = np.column_stack([np.full(200, 2024), values, 3 + values[:, 0] - 2 * values[:, 2]])
    emission = bind_family(matrix)
    encoded = emission.encode(matrix)
    np.testing.assert_allclose(encoded, bind_family(values).encode(values))
    np.testing.assert_allclose(emission.decode(encoded), matrix, atol=1e-9)
    np.testing.assert_allclose(
        emission.encoding.decode_covariance(np.cov(encoded.T)), np.cov(matrix.T), atol=1e-7
    )


def test_a_column_that_is_nearly_dependent_is_modelled(values):
    assert bind_family(np.column_stack([values, values.sum(1).round(1)])).num_channels == 4


def test_outliers_do_not_move_the_other_values_and_are_restored(values):
    matrix = np.vstack([values, [[999999, -1e7, 0], [-999, -2e7, 0], [1e4, 1e9, 0]]])
    emission = bind_family(matrix)
    encoded = emission.encode(matrix)
    np.testing.assert_allclose(encoded[:200, :2], bind_family(values).encode(values)[:, :2], atol=1e-9)
    assert np.abs(encoded[200:, :2]).min() > 10
    assert np.abs(encoded).max() < 30
    np.testing.assert_allclose(emission.decode(encoded), matrix, atol=1e-6)


def test_encoding_is_linear_for_a_wide_and_a_narrow_cluster():
    rng = np.random.default_rng(0)
    column = np.append(rng.normal(0, 0.001, 120), rng.normal(0, 10, 80))
    assert np.corrcoef(column, bind_family(column).encode(column[:, None])[:, 0])[0, 1] > 1 - 1e-12


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([0, 1, 1, 0, 0], 1),
        ([0] * 99 + [1], 1),
        ([0, 1, 0, 1, -999, -999, -999], 1),
        ([1, 2, 2, 3, 3.27, 4, 5], 1),
        ([10, 15, 15, 20, 60, 65], 5),
        (np.arange(10) / 4, 0.25),
        ([0.13, 0.71, 0.92, 2.4], 0),
    ],
)
def test_resolution(column, expected):
    assert ties.estimate_resolution(*ties.find_distinct_values(np.array(column, float))) == expected


def test_only_a_point_mass_has_a_width():
    column = np.random.default_rng(0).normal(size=1000)
    assert not ties.compute_point_mass_widths(column).any()
    assert not ties.compute_point_mass_widths((3 * column).round()).any()
    column[:200] = 0
    widths = ties.compute_point_mass_widths(column)
    assert not widths[200:].any()
    assert widths[:200] == pytest.approx(2 * stats.norm.ppf(0.625), rel=0.3)  # a quarter of the other values


@pytest.mark.parametrize("num_columns", [1, 3])
def test_rows_repeated_by_a_join_are_duplicates(values, num_columns):
    rng = np.random.default_rng(1)
    original_index = rng.permutation(np.arange(200).repeat(rng.integers(1, 4, 200)))
    source_index = ties.find_source_rows(values[original_index, :num_columns])
    np.testing.assert_array_equal(original_index[source_index], original_index)
    assert len(np.unique(source_index)) == 200


def test_rows_equal_by_chance_or_at_a_point_mass_are_not_duplicates(values):
    answers = np.random.default_rng(0).integers(1, 6, (500, 3)).astype(float)
    assert ties.find_source_rows(answers) is None
    assert len(np.unique(ties.find_source_rows(answers.repeat(3, 0)))) == 500
    assert ties.find_source_rows(np.vstack([values, np.zeros((300, 3))])) is None


def test_missing_rows_are_not_duplicates(values):
    source_index = ties.find_source_rows(np.vstack([np.full((4, 3), np.nan), values.repeat(2, 0)]))
    assert source_index[:8].tolist() == [0, 1, 2, 3, 4, 4, 6, 6]


def test_a_series_as_loc_is_matched_by_name(values):
    frame = pd.DataFrame(values, columns=["a", "b", "c"])
    emission = bind_family(frame, Normal(loc=pd.Series({"c": 3.0, "a": 1.0, "b": 2.0})))
    assert emission.encoding.loc.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("family", "num_channels", "has_gaps"),
    [(Normal(), 2, True), (Normal(), 16, False), (Normal("diagonal"), 2, True), (AutoRegressive(2), 2, True)],
    ids=["full with gaps", "wide", "diagonal with gaps", "lags with gaps"],
)
def test_the_likelihood_and_the_statistics_have_the_same_rounding_term(family, num_channels, has_gaps):
    """Geweke's test covers the rest of both, so with this they are the conditionals of one posterior."""
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 9, (40, num_channels)) * (1.0 + np.arange(num_channels))
    labels = np.arange(40) % 2
    if has_gaps:
        matrix[5, 0] = matrix[9] = np.nan
    emission = family.bind(data := bnp.Sequences(matrix))
    rows, is_used = emission.build_training_rows(data), np.arange(40)[:, None] >= emission.memory
    variance = is_used * ~np.isnan(matrix) * ((1 + np.arange(num_channels)) / np.nanstd(matrix, 0)) ** 2 / 6
    roots = rng.normal(size=(2, num_channels, 2 * num_channels))
    covariance, components = roots @ roots.mT / num_channels, emission.blank(2)
    if hasattr(components, "variance"):
        covariance *= np.eye(num_channels)
        components = components._replace(variance=np.diagonal(covariance, 0, 1, 2))
    else:
        components = components._replace(covariance=covariance)

    @jax.jit
    def compute_terms(rows, components):
        index, initial_statistics = jax.numpy.arange(40), emission.init_statistics(rows, components)
        added = emission.add_statistics(initial_statistics, rows, index, labels, components)
        return (
            emission.log_likelihood(components, rows)(index),
            emission.sum_statistics(rows, labels, components)[2],
            added[2],
        )

    unrounded = rows._replace(rounding_variance=0 * rows.rounding_variance)
    log_term, *squares = map(
        np.subtract, compute_terms(rows, components), compute_terms(unrounded, components)
    )
    precision = np.diagonal(np.linalg.inv(covariance), 0, 1, 2)
    np.testing.assert_allclose(log_term, -precision @ variance.T / 2, atol=1e-4)
    for actual in squares:
        expected = np.stack([variance[labels == label].sum(0) for label in (0, 1)])
        np.testing.assert_allclose(
            actual, expected if actual.ndim == 2 else [*map(np.diag, expected)], atol=1e-4
        )


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_a_binary_column_is_reported_and_simulated_with_its_own_variance(covariance):
    rng = np.random.default_rng(0)
    matrix, labels = np.column_stack([rng.integers(0, 2, 4000), rng.normal(size=4000)]), np.zeros(4000, int)
    emission = Normal(covariance).bind(data := bnp.Groups(matrix))

    @jax.jit
    def simulate_from_posterior(rows, reference):
        posterior = emission.compute_posterior(
            emission.shared(), emission.sum_statistics(rows, labels, reference), reference
        )
        components = emission.compute_point_estimate(posterior)
        return components, emission.simulate(jax.random.key(0), components, labels, rows)

    components, simulated = jax.device_get(
        simulate_from_posterior(emission.build_training_rows(data), emission.blank(1))
    )
    reported = list(emission.describe(components).values())[1][1]
    assert reported.ravel()[0] == pytest.approx(0.25, abs=0.002)
    assert emission.decode(simulated)[:, 0].var() == pytest.approx(0.25, abs=0.023)  # four standard errors


def test_a_gap_does_not_make_a_step_an_outlier_in_large_units(values):
    matrix = values.copy()
    matrix[50] = np.nan
    densities = []
    for scale in 1, 1e4:
        emission = AutoRegressive().bind(data := bnp.Sequences(scale * matrix))
        densities.append(emission.compute_log_outlier_density(emission.rows(data)))
    np.testing.assert_allclose(densities[0] - densities[1], 3 * np.log(1e4))  # as the likelihood changes


def test_duplicates_do_not_contribute_to_the_statistics_or_the_likelihood(values):
    emission, labels = bind_family(values.repeat(2, 0)), np.arange(400) // 2 % 2
    rows, components = emission.build_training_rows(bnp.Groups(values.repeat(2, 0))), emission.blank(2)
    gram, sums, _ = emission.sum_statistics(rows, labels, components)
    assert gram.ravel().tolist() == [100, 100]
    np.testing.assert_allclose(sums[0, 0], emission.encode(values[::2]).sum(0), atol=1e-4)
    assert not np.asarray(emission.log_likelihood(components, rows)(np.arange(1, 400, 2))).any()


ROUNDED_VALUES = np.array([[0.0, 1], [1, 1], [3, 0], [0, 0], [4, 1]])
SHARED_HYPERPARAMETERS = {
    "covariance_weight": 4.0,
    "mean_weight": 0.2,
    "shared_covariance": np.array([[[0.5, 0.1], [0.1, 0.3]]]),
}


def compute_rounded_evidence(rows):
    """Return the normal-inverse-Wishart evidence, with each row's factor exp(-trace(precision) / 12)."""
    num_rows = len(rows)
    scatter = 4 * SHARED_HYPERPARAMETERS["shared_covariance"][0]
    weight = SHARED_HYPERPARAMETERS["mean_weight"]
    posterior_scatter = (
        scatter
        + rows.T @ rows
        - np.outer(rows.sum(0), rows.sum(0)) / (num_rows + weight)
        + num_rows * np.eye(2) / 6
    )
    log_normalisers = [
        special.multigammaln(degrees / 2, 2) - degrees / 2 * np.linalg.slogdet(matrix)[1]
        for degrees, matrix in ((7 + num_rows, posterior_scatter), (7, scatter))
    ]
    return weight / (num_rows + weight) * np.exp(log_normalisers[0] - log_normalisers[1])


@pytest.mark.exact
def test_rounded_values_match_the_enumerated_posterior(monkeypatch):
    model = bnp.HDP(Normal(loc=0, scale=1), 6, gamma=1.5)
    sampler = bnp.infer.BlockedGibbs(model, split_merge=False).get_sampler(bnp.Groups(ROUNDED_VALUES))
    prior_class = type(sampler.assignment_sampler.emission.component_prior)
    monkeypatch.setattr(
        prior_class, "init_shared", lambda _: jax.tree.map(jax.numpy.asarray, SHARED_HYPERPARAMETERS)
    )
    monkeypatch.setattr(prior_class, "update", lambda self, key, hypers, statistics: hypers)
    prior = oracles.build_hdp_prior([0] * 5, oracles.build_truncated_dp_eppf(1.5, 6), 1.5)
    expected, _ = oracles.compute_posterior(ROUNDED_VALUES, prior, compute_rounded_evidence)
    assert get_max_abs_z_score(compute_partition_z_scores(sampler, expected)) < MAX_Z_SCORE
    # The negative control omits the rounding term.
    rows = sampler.assignment_sampler.rows
    unrounded_sampler = sampler.assignment_sampler.replace(
        rows=rows._replace(rounding_variance=0 * rows.rounding_variance)
    )
    assert (
        get_max_abs_z_score(
            compute_partition_z_scores(sampler.replace(assignment_sampler=unrounded_sampler), expected)
        )
        > 3 * MAX_Z_SCORE
    )
