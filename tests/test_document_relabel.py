"""The move that relabels a document's tokens together: its exactness, and mixing on short documents."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import poch

import bnp_jax as bnp
from bnp_jax.assignments.base import Grouping, LabelledItems
from bnp_jax.assignments.tokens import document_relabel
from bnp_jax.distributions.multipliers import LOG_ABSENT
from bnp_jax.families.rows import Rows
from bnp_jax.infer import BlockedGibbs, Slice
from bnp_jax.measures.base import Weights
from tests import oracles
from tests.replicas import MAX_Z_SCORE, compute_partition_z_scores, get_max_abs_z_score
from tests.test_dependent_posteriors import CORPUS
from tests.test_exact_posteriors import CATEGORICAL, compute_hdp_posterior
from tests.test_split_merge import disabled_label_updates  # noqa: F401

ALPHA = 0.4
WEIGHTS = np.array([[0.7, 0.25, 0.05], [0.2, 0.3, 0.5]])  # of each document's period


def compute_invariance_error(num_replicas=100_000):
    """Return the largest z-score of the label frequencies, after moves from exact draws at `WEIGHTS`."""
    labellings = np.array(list(itertools.product(range(3), repeat=5)))
    is_labelled = labellings[:, :, None] == np.arange(3)
    by_document = np.einsum("snk,ng->sgk", is_labelled, np.eye(2)[CORPUS.group_index])
    by_word = np.einsum("snk,nv->skv", is_labelled, np.eye(3)[CORPUS.values])
    expected = poch(ALPHA * WEIGHTS, by_document).prod((1, 2))
    expected *= (poch(0.5, by_word).prod(2) / poch(1.5, by_word.sum(2))).prod(1)
    expected /= expected.sum()

    assignment_sampler = (
        BlockedGibbs(bnp.HDP(CATEGORICAL, 3, alpha=ALPHA)).get_sampler(CORPUS).assignment_sampler
    )
    assignment_sampler = assignment_sampler.replace(
        grouping=Grouping.from_data(CORPUS, np.arange(2), 2, is_layered=True)
    )
    weights = Weights(jnp.log(WEIGHTS), None)
    hyperparameters = {"alpha": ALPHA, "concentration": 0.5} | assignment_sampler.emission.shared()
    items = LabelledItems(Rows(CORPUS.values[:, None], None), None, jnp.asarray(CORPUS.group_index))

    def update_labels(labels, key):
        arguments = assignment_sampler, items._replace(labels=labels), weights, hyperparameters
        return document_relabel.relabel_documents(key, *arguments), None

    initial_labels = labellings[np.random.default_rng(0).choice(len(labellings), num_replicas, p=expected)]
    keys = jax.random.split(jax.random.key(0), (num_replicas, 4))
    final_labels = np.asarray(
        jax.jit(jax.vmap(lambda *xs: jax.lax.scan(update_labels, *xs)[0]))(initial_labels, keys)
    )
    assert (final_labels != initial_labels).any(1).mean() > 0.3
    counts = np.bincount(np.ravel_multi_index(final_labels.T, [3] * 5), minlength=len(labellings))
    return get_max_abs_z_score((counts - num_replicas * expected) / np.sqrt(num_replicas * expected + 1))


@pytest.mark.exact
def test_the_move_alone_preserves_the_posterior():
    assert compute_invariance_error() < MAX_Z_SCORE


def compute_move_rate(word_counts, labels, times, log_weights, is_active=None):
    """Return the relabel rate of document 0, given `word_counts` [G, 3] and one label per document."""
    corpus = bnp.Corpus.from_tokens([np.repeat(np.arange(3), counts) for counts in word_counts])
    assignment_sampler = (
        BlockedGibbs(bnp.HDP(CATEGORICAL, 2, alpha=ALPHA)).get_sampler(corpus).assignment_sampler
    )
    assignment_sampler = assignment_sampler.replace(
        grouping=Grouping.from_data(corpus, np.array(times), 2, is_layered=True)
    )
    hyperparameters = {"alpha": ALPHA, "concentration": 0.5} | assignment_sampler.emission.shared()
    by_token = jnp.asarray(labels)[corpus.group_index]
    items = LabelledItems(Rows(corpus.values[:, None], None), by_token, jnp.asarray(corpus.group_index))
    weights = Weights(jnp.asarray(log_weights, float), None, is_active=is_active)

    def is_moved(items, key):
        return (
            document_relabel.relabel_documents(key, assignment_sampler, items, weights, hyperparameters)[0]
            != labels[0]
        )

    keys = jax.random.split(jax.random.key(0), 20)
    return jax.jit(lambda items: jax.lax.map(partial(is_moved, items), keys))(items).mean()


@pytest.mark.parametrize(
    ("log_weight", "is_active", "is_expected_to_move"),
    [(-1.0, None, True), (LOG_ABSENT, None, False), (-1.0, jnp.array([True, False]), False)],
    ids=["present", "absent", "inactive"],
)
def test_a_document_moves_to_a_more_probable_topic_only_if_it_is_available(
    log_weight, is_active, is_expected_to_move
):
    word_counts, log_weights = [[0, 200, 0], [2000, 0, 1], [0, 200, 0]], [[0.0, log_weight], [-1.0, -1.0]]
    rate = compute_move_rate(word_counts, [0, 0, 1], [0, 0, 1], log_weights, is_active)
    assert rate > 0.5 if is_expected_to_move else rate == 0


def test_a_long_document_never_moves_to_a_less_probable_topic():
    # Each token would lose 0.4 nats, whose sum in fixed point exceeds an int32.
    assert compute_move_rate([[100_000, 0, 0], [2000, 999, 1]], [0, 1], [0, 1], -np.ones((2, 2))) == 0


@pytest.mark.exact
@pytest.mark.parametrize("term", ["compute_lgamma_difference", "_sum_by_document"])
def test_the_move_fails_without_a_term_of_its_ratio(monkeypatch, term):
    monkeypatch.setattr(document_relabel, term, lambda *_: 0.0)
    assert compute_invariance_error() > 2 * MAX_Z_SCORE


@pytest.mark.exact
@pytest.mark.usefixtures("disabled_label_updates")
def test_the_move_preserves_the_untruncated_posterior_within_a_sweep():
    sampler = (
        Slice(bnp.HDP(CATEGORICAL, 4, alpha=ALPHA, gamma=1.5)).get_sampler(CORPUS).replace(move_rate=2.0)
    )
    expected = compute_hdp_posterior(oracles.build_dp_eppf(1.5), alpha=ALPHA, max_blocks=4)[0]
    assert (
        get_max_abs_z_score(
            compute_partition_z_scores(sampler, expected, num_chains=200, num_warmup=200, num_samples=200)
        )
        < MAX_Z_SCORE
    )


def sample_short_documents(document_length, words_per_topic, is_reordered):
    """Return 600 documents, each from one of four topics with disjoint words, and each token's topic."""
    rng, topics, vocabulary = np.random.default_rng(0), np.arange(600) % 4, np.arange(4 * words_per_topic)
    words = words_per_topic * topics[:, None] + rng.integers(words_per_topic, size=(600, document_length))
    ids = np.arange(600)
    if is_reordered:
        words, ids, vocabulary = (rng.permutation(x) for x in (words, ids, vocabulary))
    documents = [[f"w{word}" for word in row] for row in words]
    corpus = bnp.Corpus.from_tokens(documents, vocabulary=[f"w{word}" for word in vocabulary], ids=ids)
    return corpus, words.ravel() // words_per_topic


@pytest.mark.large
@pytest.mark.parametrize(
    "is_reordered", [False, True], ids=["in order", "documents, words and ids reordered"]
)
def test_every_chain_finds_the_four_topics_of_four_token_documents(is_reordered):
    assert_four_topics(*sample_short_documents(4, 10, is_reordered))


@pytest.mark.long
def test_every_chain_finds_the_four_topics_of_two_token_documents():
    assert_four_topics(*sample_short_documents(2, 10, False))


def assert_four_topics(corpus, topics):
    fit = bnp.sample(bnp.HDP(bnp.families.Categorical()), corpus, progress_bar=False)
    assert np.median(fit.trace["num_sizeable"], 1).tolist() == [4] * 4
    assert len(set(zip(np.concatenate(fit.labels()), topics, strict=True))) == 4
    # One document in a transient topic moves that much of its weight, but only in a few draws.
    assert np.abs(fit.predict(corpus) - fit.group_weights).mean("group").sum() < 0.02
