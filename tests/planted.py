"""Synthetic data with known ground truth."""

import numpy as np
from scipy.optimize import linear_sum_assignment

import bnp_jax as bnp


def generate_topics(
    seed, num_topics=20, num_words=2000, num_documents=1000, document_length=100, eta=0.05, alpha=0.1
):
    """Return a corpus sampled from LDA, and its topics [K, V]."""
    rng = np.random.default_rng(seed)
    probs = rng.dirichlet(np.full(num_words, eta), num_topics)
    weights = rng.dirichlet(np.full(num_topics, alpha), num_documents)
    return bnp.Corpus.from_counts(rng.multinomial(document_length, weights @ probs)), probs


def generate_disjoint_topics(seed=0):
    """Return 300 documents of 80 tokens from 5 topics of 20 words each, and the topics [5, 100]."""
    rng = np.random.default_rng(seed)
    probs = np.kron(np.eye(5), np.full(20, 0.05))
    return bnp.Corpus.from_counts(rng.multinomial(80, rng.dirichlet(np.full(5, 0.3), 300) @ probs)), probs


def sample_path(rng, num_steps, num_states, duration):
    """Return a state path whose visits last `duration` steps on average."""
    return (
        np.cumsum((rng.random(num_steps) < 1 / duration) * rng.integers(1, num_states, num_steps))
        % num_states
    )


def generate_hmm_data(seed, num_steps=10_000, num_states=10, num_channels=4, duration=20):
    """Return values [num_steps, num_channels] and states of a unit-variance HMM with means over 8 apart."""
    rng = np.random.default_rng(seed)
    means = []
    while len(means) < num_states:
        candidate = rng.normal(0, 7, num_channels)
        if all(np.linalg.norm(candidate - mean) > 8 for mean in means):
            means.append(candidate)
    true_labels = sample_path(rng, num_steps, num_states, duration)
    return np.array(means)[true_labels] + rng.normal(size=(num_steps, num_channels)), true_labels


def compute_accuracy(labels, true_labels):
    """Return the fraction of correctly labelled items after one-to-one matching."""
    overlap = np.zeros((labels.max() + 1, true_labels.max() + 1))
    np.add.at(overlap, (labels, true_labels), 1)
    return overlap[linear_sum_assignment(overlap, maximize=True)].sum() / len(true_labels)


def generate_dated_topics(seed, num_periods=12, documents_per_period=60, alpha=3.0):
    """Return a dated corpus of 5 disjoint topics, and their shares [num_periods, 5]. Topic 0 is transient."""
    rng, year = np.random.default_rng(seed), np.arange(num_periods)
    burst = 2 * np.exp(-0.5 * ((year - 6) / 1.3) ** 2) * (abs(year - 6) < 4)
    masses = np.column_stack(
        [burst, np.exp(0.1 * year - 0.5), np.exp(0.5 - 0.1 * year), 1 + 0 * year, 0.5 + 0 * year]
    )
    shares = masses / masses.sum(1, keepdims=True)
    weights = np.concatenate([rng.dirichlet(alpha * row, documents_per_period) for row in shares])
    counts = rng.multinomial(80, weights @ np.kron(np.eye(5), np.full(20, 0.05)))
    return bnp.Corpus.from_counts(counts, times=2000 + year.repeat(documents_per_period)), shares


def generate_clusters(seed, num_clusters, num_groups=10, rows_per_group=200, times=None):
    """Return groups of points from `num_clusters` separated Gaussians, each with a share well over 1%."""
    rng = np.random.default_rng(seed)
    values, true_labels = generate_hmm_data(seed, 40 * num_groups * rows_per_group, num_clusters, duration=1)
    weights = rng.dirichlet(np.full(num_clusters, 3.0), num_groups)[:, true_labels]
    group_indices = [rng.choice(len(true_labels), rows_per_group, p=row / row.sum()) for row in weights]
    return bnp.Groups([values[index] for index in group_indices], times=times)
