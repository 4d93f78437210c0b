"""The results of a fitted topic model or mixture."""

import dataclasses

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Draw, Parameters
from tests import planted

WORDS = [f"{'abcde'[w // 20]}{w % 20}" for w in range(100)]  # the letter names the planted topic
IDS = [f"doc{g}" for g in range(300)]
EMPTY_INDEX, UNKNOWN_INDEX = 3, 7


@pytest.fixture(scope="module")
def topic_fit():
    source = planted.generate_disjoint_topics()[0]
    documents = [[WORDS[w] for w in row] for row in source.split(source.values)]
    documents[EMPTY_INDEX], documents[UNKNOWN_INDEX] = [], ["new", "words"]
    corpus = bnp.Corpus.from_tokens(documents, vocabulary=WORDS, ids=IDS, times=np.arange(300) % 7)
    model = bnp.HDP(bnp.families.Categorical(), 20, alpha=dist.Gamma(1.0, 0.1), gamma=1.5)
    return bnp.sample(model, corpus, num_warmup=400, num_samples=100, num_chains=2, progress_bar=False)


@pytest.fixture(scope="module")
def mixture():
    rng = np.random.default_rng(0)
    true_labels = np.concatenate([rng.random(400) < 0.1, rng.random(400) < 0.6])
    values = np.where(true_labels[:, None], [120.0, -1.0], [100.0, 1.0]) + rng.normal(size=(800, 2)) * [
        2,
        0.1,
    ]
    values[5, 0] = values[9] = np.nan
    groups = bnp.Groups({"x": values[:400], "none": values[:0], "y": values[400:]}, columns=["mass", "tilt"])
    model = bnp.HDP(bnp.families.Normal(), 8)
    return bnp.sample(
        model, groups, num_warmup=200, num_samples=50, num_chains=1, progress_bar=False
    ), true_labels


def replace_parameters(fit, components, weights, alpha):
    parameters = Parameters(components, weights[None], {} if alpha is None else {"alpha": alpha}, None, None)
    draw = Draw.from_labels(0, parameters, np.zeros(fit.data.num_items, int))
    return bnp.Fit(dataclasses.replace(fit.run, draws=[[draw] for _ in fit.run.draws]))


def test_topics_are_recovered_and_indexed_by_word(topic_fit):
    assert (topic_fit.components["share"] > 0.01).sum() == 5
    assert topic_fit.components["word"].values.tolist() == WORDS
    np.testing.assert_allclose(topic_fit.components["probs"].sum("word"), 1, rtol=1e-5)
    letters = [{word[0] for word in row} for row in topic_fit.top_words(20).values[:5]]
    assert sorted(map("".join, letters)) == list("abcde")
    assert (np.diff(topic_fit.weights) <= 0).all()


def test_all_outputs_use_the_same_component_indices(topic_fit):
    labels = np.concatenate(topic_fit.labels())
    word_topics = topic_fit.components["probs"].values[:5].argmax(0)
    assert (labels == word_topics[topic_fit.data.values]).mean() > 0.99
    np.testing.assert_allclose(
        np.bincount(labels)[:5] / len(labels), topic_fit.components["share"][:5], atol=0.005
    )
    label_shares = np.bincount(topic_fit.labels()[20], minlength=20) / 80
    np.testing.assert_allclose(topic_fit.group_weights.sel(group="doc20"), label_shares, atol=0.03)


def test_empty_and_unknown_documents_keep_their_rows(topic_fit):
    assert topic_fit.group_weights["group"].values.tolist() == IDS
    np.testing.assert_array_equal(topic_fit.group_weights["time"], np.arange(300) % 7)
    assert [g for g, labels in enumerate(topic_fit.labels()) if len(labels) != 80] == [
        EMPTY_INDEX,
        UNKNOWN_INDEX,
    ]
    np.testing.assert_allclose(
        topic_fit.group_weights[[EMPTY_INDEX, UNKNOWN_INDEX]], np.tile(topic_fit.weights, (2, 1))
    )


def test_predicting_the_training_data_matches_the_fit(topic_fit, mixture):
    # Tokens move between a topic and its transient duplicates, so their weights are summed.
    planted_topic = np.eye(5)[topic_fit.components["probs"].values.argmax(1) // 20]
    difference = topic_fit.predict(topic_fit.data) - topic_fit.group_weights
    assert np.quantile(abs(difference.values @ planted_topic), 0.99) < 2 / 80  # two tokens
    np.testing.assert_allclose(mixture[0].predict(mixture[0].data), mixture[0].group_weights, atol=0.01)


def test_new_documents_are_encoded_with_the_fitted_vocabulary(topic_fit):
    new_corpus = bnp.Corpus.from_tokens({"p": [], "q": ["zzz"] + WORDS[60:80] * 2, "r": ["zzz"]})
    with pytest.warns(UserWarning, match="2 of the 42 new items are left out"):
        predicted = topic_fit.predict(new_corpus)
    assert predicted.attrs["num_unknown"] == 2
    assert predicted["num_known"].values.tolist() == [0, 40, 0]
    topic = topic_fit.components["probs"].sel(word="d3").values[:5].argmax()
    assert predicted.sel(group="q")[topic] > 0.95
    np.testing.assert_allclose(predicted.sel(group=["p", "r"]), np.tile(topic_fit.weights, (2, 1)))


@pytest.mark.filterwarnings("ignore:1 of the 1 new items")
def test_an_out_of_vocabulary_document_predicts_the_prior_and_cannot_be_scored(topic_fit):
    new_corpus = bnp.Corpus.from_tokens([["zzz"]])
    np.testing.assert_allclose(topic_fit.predict(new_corpus)[0], topic_fit.weights)
    with pytest.raises(ValueError, match="nothing to score"):
        topic_fit.score(new_corpus)


def test_perplexity_of_uniform_topics_is_the_vocabulary_size(topic_fit):
    uniform_fit = replace_parameters(topic_fit, np.full((20, 100), -np.log(100)), np.full(20, 0.05), 1.0)
    assert np.exp(-uniform_fit.score(topic_fit.data)) == pytest.approx(100, rel=1e-5)


@pytest.mark.parametrize(
    ("document", "probability"),
    [(["a1"], 0.2), (["a1", "a2"], (0.4 + 1) / 3), (["a1", "b2"], 0.4 / 3), (["c1"] * 6, (0.4 + 3) / 5)],
)
def test_scored_tokens_never_inform_the_weights(topic_fit, document, probability):
    """With disjoint topics the predictive is (alpha * weight + topic count) / (alpha + total count) / 20."""
    log_probs = np.log(np.kron(np.eye(5), np.full(20, 0.05)) + 1e-30)
    fixed_fit = replace_parameters(topic_fit, log_probs, np.full(5, 0.2), 2.0)
    assert fixed_fit.score(bnp.Corpus.from_tokens([document])) == pytest.approx(
        np.log(probability / 20), 1e-5
    )


def test_a_number_is_fixed_and_a_prior_is_learned(topic_fit):
    assert set(topic_fit.trace) == {
        "alpha",
        "concentration",
        "num_components",
        "num_sizeable",
        "mean_log_likelihood",
    }
    assert topic_fit.hyperparameters["gamma"] == 1.5
    assert len(np.unique(topic_fit.trace["alpha"])) > 150
    assert topic_fit.hyperparameters["alpha"] == pytest.approx(5 * 0.3, rel=0.15)
    assert [line.split()[0] for line in repr(topic_fit).splitlines() if " fixed " in line] == ["gamma"]


def test_arviz_reads_the_trace(topic_fit):
    import arviz as az
    import matplotlib.pyplot as plt

    assert dict(topic_fit.idata.posterior.sizes) == {"chain": 2, "draw": 100}
    summary = az.summary(topic_fit.idata, round_to="none")
    assert set(summary.index) == set(topic_fit.trace)
    assert float(summary.loc["alpha", "mean"]) == pytest.approx(topic_fit.trace["alpha"].mean(), rel=1e-4)
    assert float(az.ess(topic_fit.idata)["alpha"]) > 5
    az.plot_trace(topic_fit.idata, var_names=["alpha", "num_components"])
    assert sum(len(axes.lines) for axes in plt.gcf().axes) >= 4
    plt.close("all")


def test_a_mixture_is_reported_in_the_units_and_names_of_the_data(mixture):
    fit, true_labels = mixture
    assert [len(labels) for labels in fit.labels()] == [400, 0, 400]
    assert planted.compute_accuracy(np.concatenate(fit.labels()), true_labels.astype(int)) > 0.99
    largest_components = fit.components.isel(component=[0, 1])
    largest_components = largest_components.sortby(largest_components["mean"].sel(channel="mass"))
    # Four standard errors, at the smaller component's 280 rows.
    np.testing.assert_allclose(largest_components["mean"].sel(channel="mass"), [100, 120], atol=0.5)
    np.testing.assert_allclose(
        largest_components["covariance"].sel(channel="tilt", channel_2="tilt"), 0.01, rtol=0.35
    )
    assert fit.group_weights.sel(group="y")[largest_components["component"][1]] == pytest.approx(
        true_labels[400:].mean(), abs=0.02
    )
    with pytest.raises(TypeError, match="top_words needs the Categorical family"):
        fit.top_words()


def test_a_mixture_scores_new_columns_by_name(mixture):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"tilt": rng.normal(1, 0.1, 600), "mass": rng.normal(100, 2, 600)})
    score = mixture[0].score(bnp.Groups(frame))
    assert score == mixture[0].score(bnp.Groups(frame[["mass", "tilt"]]))
    # Half of the rows are scored, and a row's log density has a standard deviation of 1.
    assert score == pytest.approx(stats.norm.logpdf(frame, [1, 100], [0.1, 2]).sum(1).mean(), abs=0.2)


def test_chains_that_agree_are_pooled_and_one_that_merged_two_topics_is_not(topic_fit):
    assert topic_fit.pooled_chains == [0, 1]
    assert (topic_fit.components["recurrence"][:5] > 0.95).all()
    reported_chain, rng = topic_fit.reported_chain, np.random.default_rng(0)
    draws = list(topic_fit.posterior.draws)
    draws[1 - reported_chain] = [
        Draw.from_labels(trace_index, parameters, np.where(labels == 4, 1, labels)).permute_components(
            rng.permutation(20)
        )
        for trace_index, parameters, _, labels in draws[1 - reported_chain]
    ]
    fit = bnp.Fit(dataclasses.replace(topic_fit.run, draws=draws))
    assert fit.posterior.agreeing_chains == [reported_chain]
    # The merged topic is matched with one half, at a Dice coefficient of about 2 / 3.
    np.testing.assert_allclose(np.sort(fit.components["recurrence"][:5]), [0, 2 / 3, 1, 1, 1], atol=0.06)
