"""The benchmarks' metrics and train/test split, which need no peer library."""

import numpy as np
import pytest

from benchmarks.datasets import pad_sequences, split_train_test
from benchmarks.harness import get_system
from benchmarks.metrics import compute_change_point_f1, compute_hamming_distance, compute_perplexity


def test_uniform_topics_have_the_vocabulary_size_as_perplexity() -> None:
    documents = [np.random.default_rng(0).integers(50, size=size) for size in (0, 1, 2, 31)]
    assert compute_perplexity(np.full((3, 50), 1 / 50), np.array([0.1, 1, 2]), documents) == pytest.approx(50)


def test_proportions_are_inferred_from_even_index_tokens() -> None:
    # Each topic emits one word, so two occurrences of word 0 update the prior (1, 1) to (3, 1) / 4.
    assert compute_perplexity(np.eye(2), np.ones(2), [np.array([0, 0, 0, 0])]) == pytest.approx(4 / 3)
    assert compute_perplexity(np.eye(2), np.ones(2), [np.array([0, 1, 0, 1])]) == pytest.approx(4)


def test_proportions_do_not_depend_on_scored_tokens() -> None:
    # If the proportions depended on the scored token, its probabilities would sum to more than 1.
    topics = np.random.default_rng(0).dirichlet(np.full(6, 0.3), size=4)
    scores = [compute_perplexity(topics, np.full(4, 0.1), [np.array([2, word, 5])]) for word in range(6)]
    assert sum(1 / score for score in scores) == pytest.approx(1)


def test_split_partitions_the_documents() -> None:
    documents = [10 * index + np.arange(10) for index in range(30)]
    train, test = split_train_test(documents)
    assert (len(train), len(test)) == (27, 3)
    assert sorted(sorted(words) for words in train + test) == [list(words) for words in documents]


@pytest.mark.parametrize(
    ("true_labels", "estimated_labels", "expected"),
    [
        ("aabbcc", "ccaabb", 0),
        ("aaaa", "xxyy", 1 / 2),
        ("aabb", "xxxx", 1 / 2),
        ("aaaaabb", "xxxyyxx", 3 / 7),  # Matching the largest overlap first would give 4 / 7.
    ],
)
def test_hamming_distance_matches_one_to_one(
    true_labels: str, estimated_labels: str, expected: float
) -> None:
    assert compute_hamming_distance(
        np.array(list(true_labels)), np.array(list(estimated_labels))
    ) == pytest.approx(expected)


def test_change_points_match_once_and_within_the_margin() -> None:
    assert compute_change_point_f1([[20]], np.repeat([0, 1], [25, 15])) == 1
    assert compute_change_point_f1([[20]], np.repeat([0, 1], [26, 14])) == pytest.approx(1 / 2)
    assert compute_change_point_f1([[20]], np.repeat([0, 1, 2], [19, 2, 19])) == pytest.approx(4 / 5)


def test_padding_mask_marks_the_original_steps() -> None:
    values, mask = pad_sequences([np.full((1, 2), 7.0), np.full((3, 2), 8.0)])
    assert mask.tolist() == [[True, False, False], [True, True, True]]
    assert values[..., 0].tolist() == [[7, 0, 0], [8, 8, 8]]


def test_label_with_suffix_maps_to_the_same_system() -> None:
    labels = ["ours", "ours-old", "jax-moseq-old", "jax"]
    assert [get_system(label) for label in labels] == ["ours", "ours", "jax-moseq", None]
