"""Results of a fitted hidden Markov model, with Gaussian, autoregressive and categorical emissions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bnp_jax as bnp
from tests import planted

MEANS = np.array([[0.0, 50.0], [10.0, 50.0], [0.0, 60.0]])
SLOPES = np.array([[[0.9, 0.02], [-20.0, 0.7]], [[-0.5, 0.0], [30.0, 0.2]]])
INTERCEPTS, NOISE_SCALES = np.array([[-9.0, 300.0], [12.0, 100.0]]), np.array([0.1, 5.0])


def sample_fit(family, data, **options):
    options = {"num_warmup": 200, "num_samples": 40, "num_chains": 1, "progress_bar": False} | options
    return bnp.sample(bnp.HDPHMM(family, 8), data, **options)


def generate_gaussian_steps(seed, num_steps=1500):
    rng = np.random.default_rng(seed)
    true_states = planted.sample_path(rng, num_steps, 3, 10)
    return MEANS[true_states] + rng.normal(size=(num_steps, 2)), true_states


def build_ragged_sequences(values):
    parts = {"long": values[:1200], "none": values[:0], "one": values[1200:1201], "rest": values[1201:]}
    return bnp.Sequences(parts, columns=["x", "y"])


@pytest.fixture(scope="module")
def fit():
    return sample_fit(bnp.families.Normal(), build_ragged_sequences(generate_gaussian_steps(0)[0]))


@pytest.fixture(scope="module")
def component_indices(fit):
    """The fit's component index for each planted state."""
    return np.linalg.norm(fit.components["mean"].values[:3] - MEANS[:, None], axis=2).argmin(1)


@pytest.fixture(scope="module")
def dynamics():
    rng = np.random.default_rng(0)
    true_states, values = np.arange(3000) // 250 % 2, np.zeros((3000, 2))
    values[-1] = 5, 500
    for t, k in enumerate(true_states):
        values[t] = INTERCEPTS[k] + SLOPES[k] @ values[t - 1] + NOISE_SCALES * rng.normal(size=2)
    values[600:640] = values[900, 0] = np.nan
    data = bnp.Sequences(values, columns=["x", "y"])
    return sample_fit(bnp.families.AutoRegressive(), data, num_warmup=300), true_states


def test_decodings_have_the_original_lengths_and_agree(fit, component_indices):
    true_states, probabilities = component_indices[generate_gaussian_steps(0)[1]], fit.state_probabilities()
    assert [p.shape for p in probabilities] == [(1200, 8), (0, 8), (1, 8), (299, 8)]
    np.testing.assert_allclose(np.concatenate(probabilities).sum(1), 1, rtol=1e-5)
    for paths in fit.labels(), fit.best_path(), [p.values.argmax(1) for p in probabilities]:
        assert [len(path) for path in paths] == [1200, 0, 1, 299]
        assert (np.concatenate(paths) == true_states).mean() > 0.995
    np.testing.assert_allclose(fit.weights[:3], np.bincount(true_states) / 1500, atol=0.005)
    np.testing.assert_allclose(fit.predict(fit.data), fit.group_weights, atol=0.02)
    assert fit.group_weights["group"].values.tolist() == ["long", "none", "one", "rest"]


def test_segments_encode_the_best_path(fit):
    segments = fit.segments()
    assert segments["sequence"].unique().tolist() == ["long", "one", "rest"]
    for name, path in zip(fit.data.ids, fit.best_path(), strict=True):
        sequence_segments = segments[segments["sequence"] == name]
        np.testing.assert_array_equal(
            np.repeat(sequence_segments["component"], sequence_segments["length"]), path
        )
        np.testing.assert_array_equal(sequence_segments["stop"], sequence_segments["length"].cumsum())
        assert (np.diff(sequence_segments["component"]) != 0).all()


def test_transitions_and_durations_match_the_planted_path(fit, component_indices):
    true_states, counts = component_indices[generate_gaussian_steps(0)[1]], np.zeros((3, 3))
    np.add.at(counts, (true_states[:-1], true_states[1:]), 1)
    observed = counts / counts.sum(1, keepdims=True)
    np.testing.assert_allclose(fit.transitions.sum("next_component"), 1, rtol=1e-6)
    np.testing.assert_allclose(fit.transitions[:3, :3], observed, atol=0.03)
    np.testing.assert_allclose(fit.durations[:3], 1 / (1 - observed.diagonal()), rtol=0.25)
    assert float(fit.initial.sum()) == pytest.approx(1)


def test_new_sequences_use_the_same_indices_and_match_the_true_score(fit, component_indices):
    values, true_states = generate_gaussian_steps(1)
    new_data = bnp.Sequences({"new": pd.DataFrame(values[:, ::-1], columns=["y", "x"])})
    assert (fit.best_path(new_data)[0] == component_indices[true_states]).mean() > 0.995
    np.testing.assert_allclose(
        fit.predict(new_data).sel(group="new")[component_indices], np.bincount(true_states) / 1500, atol=0.005
    )
    log_transitions = np.log(np.where(np.diff(true_states) == 0, 0.9, 0.05))
    expected_score = stats.norm.logpdf(values, MEANS[true_states]).sum(1).mean() + log_transitions.mean()
    assert fit.score(new_data) == pytest.approx(expected_score, abs=0.03)


def test_a_forecast_continues_from_the_last_state(fit, component_indices):
    forecast = fit.forecast(3, num_draws=2000)
    assert dict(forecast.sizes) == {"sequence": 4, "step": 3, "component": 8, "draw": 2000, "channel": 2}
    sequence_forecast, last_state = forecast.sel(sequence="long"), fit.best_path()[0][-1]
    expected = np.linalg.matrix_power(fit.transitions.values, 3)[last_state]
    np.testing.assert_allclose(sequence_forecast["probabilities"].sel(step=3), expected, atol=0.05)
    frequencies = (forecast["states"] == forecast["component"]).mean("draw")
    assert abs(frequencies - forecast["probabilities"]).max() < 4.5 * 0.5 / 2000**0.5
    same_state_values = sequence_forecast["obs"].values[sequence_forecast["states"].values == last_state]
    np.testing.assert_allclose(same_state_values.mean(0), fit.components["mean"][last_state], atol=0.15)
    np.testing.assert_allclose(same_state_values.std(0), 1, atol=0.15)
    assert forecast["channel"].values.tolist() == ["x", "y"]


@pytest.mark.parametrize(("factor", "shift"), [(1e-4, 0), (1e4, 0), (1, 1e5)])
def test_units_do_not_change_the_segmentation(fit, factor, shift):
    rescaled_fit = sample_fit(
        bnp.families.Normal(), build_ragged_sequences(generate_gaussian_steps(0)[0] * factor + shift)
    )
    assert (
        planted.compute_accuracy(np.concatenate(rescaled_fit.best_path()), np.concatenate(fit.best_path()))
        > 0.998
    )
    assert rescaled_fit.score(rescaled_fit.data) + 2 * np.log(factor) == pytest.approx(
        fit.score(fit.data), abs=0.01
    )


def test_dynamics_are_reported_in_the_units_of_the_data(dynamics):
    fit, true_states = dynamics
    labels, values = fit.labels()[0], fit.data.values
    for k in range(2):
        component = fit.components.isel(component=np.bincount(labels[true_states == k]).argmax())
        steps = np.flatnonzero((true_states == k) & ~np.isnan(values + np.roll(values, 1, 0)).any(1))[1:]
        regressors = np.column_stack([np.ones(len(steps)), values[steps - 1]])
        standard_error = NOISE_SCALES[:, None] * np.linalg.inv(regressors.T @ regressors).diagonal() ** 0.5
        estimate = np.column_stack([component["intercept"], component["coefficients"].sel(lag=1)])
        assert (abs(estimate - np.column_stack([INTERCEPTS[k], SLOPES[k]])) < 4.5 * standard_error).all()
        np.testing.assert_allclose(component["covariance"].values.diagonal(), NOISE_SCALES**2, rtol=0.2)


def test_a_gap_does_not_create_a_spurious_state(dynamics):
    fit, true_states = dynamics
    assert (fit.weights > 0.005).sum() == 2
    for path in fit.labels()[0], fit.best_path()[0], fit.state_probabilities()[0].values.argmax(1):
        assert (path[600:640] == path[590]).all()
        assert planted.compute_accuracy(path, true_states) > 0.99


def test_dynamics_forecast_from_the_last_value_and_score_fully_observed_steps(dynamics):
    fit, true_states = dynamics
    median_forecast = fit.forecast(2)["obs"].isel(sequence=0, step=0).median("draw")
    assert (
        abs(median_forecast - INTERCEPTS[true_states[-1]] - SLOPES[true_states[-1]] @ fit.data.values[-1])
        < NOISE_SCALES / 2
    ).all()
    assert fit.score(fit.data) == pytest.approx(
        -stats.norm(0, NOISE_SCALES).entropy().sum() - 0.026, abs=0.08
    )
    with pytest.raises(ValueError, match="nothing to score"):
        fit.score(bnp.Sequences([np.ones((1, 2))], columns=["x", "y"]))


def test_the_beam_sampler_learns_symbols_from_strings():
    rng = np.random.default_rng(0)
    true_states = planted.sample_path(rng, 1500, 2, 50)
    text = "".join(np.array(list("abcxyz"))[3 * true_states + rng.integers(3, size=1500)])
    fit = sample_fit(bnp.families.Categorical(), bnp.Sequences([text]), kernel="slice", num_warmup=600)
    assert fit.components["word"].values.tolist() == list("abcxyz")
    assert planted.compute_accuracy(fit.best_path()[0], true_states) > 0.95
    assert {"".join(sorted(row)) for row in fit.top_words(3).values[:2]} == {"abc", "xyz"}
    with pytest.warns(UserWarning, match="1 of the 1,500 new items are left out"):
        assert np.exp(-fit.score(bnp.Sequences([text[:-1] + "?"]))) == pytest.approx(3.3, abs=0.15)
    assert np.isin(fit.forecast(1, bnp.Sequences(["xyzzy"]))["obs"], list("xyz")).mean() > 0.9
