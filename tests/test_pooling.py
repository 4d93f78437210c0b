"""Estimates and intervals use every chain."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Parameters
from tests.results.handmade import build_fit_from_draws, build_topic_fit, build_word_hyperparameters


def test_a_chain_that_merged_two_topics_shifts_the_means_and_widens_the_intervals():
    fit = build_topic_fit(4, 10, relabel=lambda chain, labels: labels * (chain != 2))
    assert fit.pooled_chains == [0, 1, 2, 3]
    assert fit.posterior.agreeing_chains == [0, 1, 3]
    # The second topic has 66 of 144 blocks in three chains, and none in the fourth.
    assert fit.components["share"][1] == pytest.approx(0.75 * 66 / 144)
    assert_allclose(fit.intervals("share", 1)[["lower", "upper"]].to_dataframe(), [[0, 66 / 144]])
    assert_allclose(np.bincount(np.concatenate(fit.labels())), [780, 660])


def test_distinct_components_of_different_chains_are_not_averaged():
    data = bnp.Corpus.from_tokens([list("a" * 80 + "b" * 10 + "c" * 10)] * 2)
    parameters = Parameters(None, np.full((1, 4), 0.25), build_word_hyperparameters(3, alpha=1.0))
    # Three chains have one topic. Each other chain assigns a different word to a second topic.
    labels = [np.zeros(200, int)] * 3 + [(data.values.ravel() == word).astype(int) for word in (1, 2)]
    model = bnp.HDP(bnp.families.Categorical(0.1), 4)
    fit = build_fit_from_draws(model, data, [[(parameters, chain_labels)] * 4 for chain_labels in labels])
    assert fit.reported_chain < 3
    assert_allclose(np.sort(fit.components["share"]), [0, 0.02, 0.02, 0.96])
