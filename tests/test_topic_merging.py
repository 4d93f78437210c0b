"""Merging of redundant topics during warm-up."""

import jax
import numpy as np

from bnp_jax.assignments.base import LabelledItems
from bnp_jax.families.rows import Rows
from bnp_jax.infer.running.topic_merging import merge_redundant_topics

TOPIC_0, TOPIC_1, TOPIC_2 = np.kron(np.eye(3), np.full(10, 0.1))


def merge_small_topic(small_topic, merge_mask=True):
    """Return the words and new labels of `small_topic`, and assert that two large topics are unchanged."""
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [9000, 8000, 2000])
    words = np.concatenate(
        [rng.choice(30, (labels == k).sum(), p=p) for k, p in enumerate([TOPIC_0, TOPIC_1, small_topic])]
    )
    items = LabelledItems(Rows(words[:, None], None), labels, np.arange(len(words)) // 50)
    priors = np.full(30, 0.1), np.array([0.5, 0.4, 0.1])
    new_labels = np.asarray(
        jax.jit(merge_redundant_topics, static_argnums=1)(items, 380, *priors, merge_mask)
    )
    np.testing.assert_array_equal(new_labels[labels < 2], labels[labels < 2])
    return words[labels == 2], new_labels[labels == 2]


def test_a_duplicate_topic_is_merged_into_its_original():
    assert (merge_small_topic(TOPIC_1)[1] == 1).all()


def test_a_mixture_topic_is_reassigned_by_word():
    words, labels = merge_small_topic(0.6 * TOPIC_0 + 0.4 * TOPIC_1)
    np.testing.assert_array_equal(labels, words // 10)


def test_a_topic_with_exclusive_words_is_not_merged():
    assert (merge_small_topic(0.5 * TOPIC_0 + 0.4 * TOPIC_1 + 0.1 * TOPIC_2)[1] == 2).all()


def test_merge_mask_prevents_moves_to_a_disallowed_topic():
    assert (
        merge_small_topic(0.6 * TOPIC_0 + 0.4 * TOPIC_1, np.array([[True, False, True]] * 3))[1] == 2
    ).all()


def test_a_small_duplicate_is_merged_although_distinct_topics_are_more_similar():
    # Topics 1 to 5 have disjoint words and each share half the documents of topic 0. Topic 6 duplicates it.
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(7), [20_000, *[3000] * 5, 37])
    expected = labels % 6
    words = 100 * expected + rng.integers(100, size=len(labels))
    documents = 40 * expected + rng.integers(np.where(expected == 0, 400, 200))
    items = LabelledItems(Rows(words[:, None], None), labels, documents)
    priors = (np.full(600, 0.1), np.bincount(labels) / 5000)
    np.testing.assert_array_equal(
        jax.jit(merge_redundant_topics, static_argnums=1)(items, 400, *priors, True), expected
    )
