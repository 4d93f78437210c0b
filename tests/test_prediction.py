"""`predict` and `score` on fits built from fixed draws, whose expected results are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.results import prediction
from tests.results import handmade

WEIGHTS = np.array([[0.7, 0.3], [0.1, 0.9]])
RATES = np.array([2.0, 6.0])


def build_count_fit(is_dated):
    """Build a Poisson mixture without per-group weights: a flat layer if `is_dated`, else one group."""
    family, values = bnp.families.Poisson(), np.array([[1.0], [2], [7]])
    model = bnp.MNRM(family, 2, layer="flat") if is_dated else bnp.HDP(family, 2)
    data = bnp.Groups([values, values], times=[1, 2]) if is_dated else bnp.Groups([values])
    weights = WEIGHTS if is_dated else WEIGHTS[:1]
    draw = Parameters(np.log(RATES)[:, None], weights, {}), [0, 0, 1] * len(data)
    return handmade.build_fit_from_draws(model, data, [[draw]])


@pytest.mark.parametrize("is_dated", [False, True], ids=["one group", "flat layer"])
def test_predict_averages_row_posteriors_when_groups_share_weights(is_dated):
    fit = build_count_fit(is_dated)
    groups = [np.array(rows, float)[:, None] for rows in ([0, 1], [9], [4, np.nan, 12], [np.nan], [])]
    predicted = fit.predict(bnp.Groups(groups, times=[2] * 5))
    order, weights = fit.components["rate"].values[:, 0].argsort(), WEIGHTS[int(is_dated)]
    for row, counts in zip(predicted.values[:3, order], groups, strict=False):
        joint = weights * stats.poisson.pmf(counts[~np.isnan(counts)][:, None], RATES)
        assert_allclose(row, (joint / joint.sum(1, keepdims=True)).mean(0), atol=1e-5)
    assert_allclose(predicted.values[3:, order], [weights] * 2)
    assert predicted["num_known"].values.tolist() == [2, 1, 2, 0, 0]


def test_predict_counts_the_known_tokens_of_each_document():
    fit = handmade.build_topic_fit()
    with pytest.warns(UserWarning, match="3 of the 5 new items"):
        predicted = fit.predict(bnp.Corpus.from_tokens([[], ["zzz", "yyy"], ["dog", "zzz", "cat"]]))
    assert predicted["num_known"].values.tolist() == [0, 0, 2]
    assert_allclose(predicted[:2], [fit.weights] * 2)


def test_predict_weights_a_topic_by_the_draws_that_contain_it():
    # In one draw of eight, the tokens of "rare" form a separate topic.
    corpus = bnp.Corpus.from_tokens([["common", "rare"] * 20] + [["common"] * 39 + ["rare"]] * 9)
    is_rare = (corpus.values == corpus.vocabulary.get_loc("rare")).astype(int)
    hyperparameters = handmade.build_word_hyperparameters(2, alpha=1.0)
    merged = Parameters(None, np.array([[1.0, 0.0]]), hyperparameters), 0 * is_rare
    split = Parameters(None, np.array([[0.9, 0.1]]), hyperparameters), is_rare
    fit = handmade.build_fit_from_draws(
        bnp.HDP(bnp.families.Categorical(0.1), 2), corpus, [[merged] * 7 + [split]]
    )
    assert fit.group_weights[0, 1] == pytest.approx(0.5 / 8, abs=0.005)
    assert_allclose(fit.predict(corpus.take(np.arange(10))), fit.group_weights, atol=0.01)


@pytest.mark.parametrize("kind", ["words", "rows", pytest.param("ngg", marks=pytest.mark.long)])
def test_inputs_of_many_sizes_share_compiled_programs(kind, compilations):
    rng = np.random.default_rng(0)
    fit = (
        handmade.build_cluster_fit(num_draws=2)
        if kind == "rows"
        else handmade.build_topic_fit(1, 1, dated=kind == "ngg", layer="ngg")
    )

    def evaluate_new_data(num_groups):
        lengths = rng.integers(2, 20, num_groups)
        if kind == "rows":
            groups = [rng.normal(size=(length, 2)) for length in lengths]
            groups[0][0, 0] = np.nan
            new_data = bnp.Groups(groups, columns=fit.data.columns)
        else:
            documents = [rng.choice(handmade.WORDS, length).tolist() for length in lengths]
            new_data = bnp.Corpus.from_tokens(documents, times=[2001] * num_groups)
        assert fit.predict(new_data).shape[0] == num_groups
        assert np.isfinite(fit.score(new_data))

    evaluate_new_data(3)
    compilations.clear()
    for num_groups in range(1, 50, 6):
        evaluate_new_data(num_groups)
    assert compilations == []


def test_batches_and_padding_do_not_change_a_prediction(monkeypatch):
    fit = handmade.build_topic_fit()
    expected = fit.predict(fit.data)
    assert_allclose(fit.predict(fit.data.take([11, 2])), expected[[11, 2]], atol=1e-6)
    for name in "_CPU_BATCH_CELLS", "_GPU_BATCH_CELLS":
        monkeypatch.setattr(prediction, name, 1)
    assert_allclose(fit.predict(fit.data), expected, atol=1e-6)
