"""Top words of topics: which topics are listed, and their export to pyLDAvis and SVG."""

import io
import json
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.spatial.distance import jensenshannon, pdist

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Parameters
from tests.results import handmade


def build_fit(words, ids=None, num_draws=4, num_singleton_draws=0):
    """Document k is topic k, with 40 - 10 k tokens of `words[k]`. Some draws put one token in a new topic."""
    lengths = 40 - 10 * np.arange(3)
    corpus = bnp.Corpus.from_tokens([[word] * n for word, n in zip(words, lengths, strict=True)], ids=ids)
    weights, labels = np.array([[0.5, 0.3, 0.19, 0.01]]), np.arange(3).repeat(lengths)
    parameters = Parameters(None, weights, handmade.build_word_hyperparameters(3, alpha=1.0))
    draws = [(parameters, np.append(3 * (n < num_singleton_draws), labels[1:])) for n in range(num_draws)]
    return handmade.build_fit_from_draws(bnp.HDP(bnp.families.Categorical(0.1), 4), corpus, [draws])


@pytest.mark.parametrize(("num_singleton_draws", "expected"), [(1, 3), (3, 3), (4, 4)])
def test_only_topics_with_at_least_one_token_on_average_are_listed(num_singleton_draws, expected):
    fit = build_fit("abc", num_singleton_draws=num_singleton_draws)
    assert fit.top_words().index.tolist() == list(range(expected))
    assert fit.word_table()["component"].nunique() == len(fit.to_pyldavis()["topic_term_dists"]) == expected
    assert fit.top_words(components=3).index.tolist() == [3]


def test_pyldavis_indexes_topics_from_one_and_keeps_component_indices():
    fit = build_fit("abc")
    arguments = fit.to_pyldavis()
    assert (arguments["start_index"], arguments["sort_topics"]) == (1, False)
    assert_allclose(arguments["topic_term_dists"], fit.components["probs"][[1, 2, 0]], rtol=1e-5)
    assert_allclose(arguments["doc_topic_dists"], fit.group_weights[:, [1, 2, 0]], atol=1e-3)
    assert "topic 3 is component 0" in arguments["plot_opts"]["ylab"]
    assert arguments["term_frequency"].sum() == arguments["doc_lengths"].sum() == 90


def test_pyldavis_coordinates_are_real_and_preserve_divergences():
    arguments = build_fit("abc").to_pyldavis()
    coordinates = arguments["mds"](arguments["topic_term_dists"])
    assert coordinates.dtype == float
    assert_allclose(pdist(coordinates), pdist(arguments["topic_term_dists"], jensenshannon) ** 2)
    assert arguments["mds"](np.ones((1, 1))).tolist() == [[0, 0]]


def test_pyldavis_words_cannot_open_or_close_a_tag():
    words = ["</script><script>alert(1)</SCRIPT >", "<!--<img src=x>", "a<3&b"]
    fit = build_fit(words)
    vocabulary = fit.to_pyldavis()["vocab"]
    assert not any(markup in json.dumps(vocabulary).lower() for markup in ("</", "<s", "<!", "<i"))
    assert [word.replace("\N{WORD JOINER}", "") for word in vocabulary] == list(fit.data.vocabulary)


@pytest.mark.parametrize("font_type", ["path", "none"])
def test_control_characters_in_labels_give_valid_svg(font_type):
    labels = ["\x1b[31mred", "bell\x07\x0c", "end\uffff\x7f"]
    word_fit, data = build_fit(labels, ids=labels), bnp.Groups(np.arange(3.0)[:, None], columns=labels[:1])
    parameters = Parameters(np.zeros((1, 1)), np.ones((1, 1)), {})
    count_fit = handmade.build_fit_from_draws(
        bnp.HDP(bnp.families.Poisson(), 1), data, [[(parameters, [0, 0, 0])]]
    )
    for plot in word_fit.plot_topics, word_fit.plot_weights, count_fit.plot_density:
        output = io.BytesIO()
        with mpl.rc_context({"svg.fonttype": font_type}):
            plot(ax=Figure().subplots()).figure.savefig(output, format="svg")
        assert ElementTree.fromstring(output.getvalue()).tag.endswith("svg")
        assert rb"\x1b[31mred" in output.getvalue()
