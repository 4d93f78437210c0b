"""`sample` at extreme sizes, and in subprocesses."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.infer.running.executor import ChainExecutor

SCRIPT = """
import sys
import numpy as np
import bnp_jax as bnp

options = dict(num_warmup=30, num_samples=10, num_chains=2, progress_bar=False)
corpus = bnp.Corpus.from_tokens([text.split() for text in ["the cat sat on the mat", "a dog ate a bone"]])
fit = bnp.sample(bnp.HDP(bnp.families.Categorical(), 16), corpus, **options)
assert "arviz" not in sys.modules
print(list(corpus.vocabulary), fit.trace["alpha"].tolist(), fit.score(corpus))
"""
ALL_FAMILIES_SCRIPT = """
values = np.random.default_rng(0).poisson(3, (60, 2)).astype(float)
values[5, 0] = np.nan
for family in bnp.families.AutoRegressive(), bnp.families.Poisson():
    fit = bnp.sample(bnp.HDPHMM(family, 4), bnp.Sequences(values), **options)
    assert np.isfinite(fit.score(fit.data)) and np.isfinite(fit.forecast(2)["obs"]).all()
    assert len(fit.best_path()[0]) == 60
fit = bnp.sample(bnp.HDP(bnp.families.Normal(), 4), bnp.Groups([values[:9], values[9:]]), **options)
assert np.isfinite(fit.score(fit.data))
print(fit.trace["alpha"].dtype)
"""


def run_python(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def assert_counts_match_labels(corpus, max_components, num_sweeps):
    """Assert that the stored counts match the labels, and return the fraction of labels that changed."""
    executor = ChainExecutor(
        bnp.infer.BlockedGibbs(bnp.HDP(bnp.families.Categorical(), max_components)).get_sampler(corpus)
    )
    (initial_state,) = executor.init_states([jax.random.key(0)], [max_components])
    *_, ((state,), _, _) = executor.run_sweeps([initial_state], num_sweeps, "test")
    labels, stored_counts = executor.fetch_snapshot(state).assignments.labels, state.assignments.counts.tokens
    for matrix, rows in (stored_counts.words, corpus.values), (stored_counts.documents, corpus.group_index):
        expected_counts = np.bincount(
            rows * max_components + labels, minlength=(rows.max() + 1) * max_components
        )
        np.testing.assert_array_equal(
            np.asarray(matrix, np.int64).ravel()[: len(expected_counts)], expected_counts
        )
    np.testing.assert_array_equal(stored_counts.topics, np.bincount(labels, minlength=max_components))
    return (labels != executor.fetch_snapshot(initial_state).assignments.labels).mean()


@pytest.mark.parametrize(
    ("max_length", "num_sweeps"), [(70_000, 40), pytest.param(2000, 5000, marks=pytest.mark.long)]
)
def test_stored_counts_match_the_labels_with_one_long_document(max_length, num_sweeps):
    rng = np.random.default_rng(0)
    documents = [rng.zipf(1.5, length) % 200 for length in [max_length, 0, 1, 3, 20, 20]]
    assert assert_counts_match_labels(bnp.Corpus.from_tokens(documents), 8, num_sweeps) > 0.5


@pytest.mark.long
def test_a_count_of_20_million_is_exact():
    assert_counts_match_labels(bnp.Corpus.from_counts([[20_000_001, 2], [0, 3]]), 1, 1)


@pytest.mark.filterwarnings("ignore:up to 1 of the 1 slots")
@pytest.mark.parametrize(
    ("model_class", "container"),
    [(bnp.HDP, bnp.Groups), pytest.param(bnp.HDPHMM, bnp.Sequences, marks=pytest.mark.long)],
)
def test_one_slot_gives_the_conjugate_posterior(model_class, container):
    data, family = container([[3, 9, np.nan, 6]]), bnp.families.Poisson(shape=2.0, mean=1.0)
    fit = bnp.sample(
        model_class(family, 1), data, num_warmup=0, num_samples=100, num_chains=1, progress_bar=False
    )
    # Gamma(20, 5) has a standard deviation of 0.9, and the mean is over 25 independent draws.
    assert fit.components["rate"].item() == pytest.approx(4, abs=0.7)
    assert fit.group_weights.values.tolist() == fit.predict(data).values.tolist() == [[1]]
    assert fit.score(container([[4]])) == pytest.approx(-1.72, abs=0.1)


@pytest.mark.long
def test_one_slot_gives_the_word_frequencies():
    corpus, model = bnp.Corpus.from_tokens([[0, 0, 1], [0]]), bnp.HDP(bnp.families.Categorical(0.5), 1)
    with pytest.warns(UserWarning, match="raise max_components"):
        fit = bnp.sample(model, corpus, num_warmup=0, num_samples=1, num_chains=1)
    np.testing.assert_allclose(fit.components["probs"], [[0.7, 0.3]], rtol=1e-6)


@pytest.mark.long
def test_separate_processes_agree_and_do_not_import_arviz():
    assert run_python(SCRIPT, PYTHONHASHSEED="1") == run_python(SCRIPT, PYTHONHASHSEED="2")


@pytest.mark.long
def test_all_families_run_in_float64():
    assert run_python(SCRIPT + ALL_FAMILIES_SCRIPT, JAX_ENABLE_X64="1").endswith("float64\n")
