"""bnp_jax, through its public API and with its default priors."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import bnp_jax as bnp
from benchmarks.datasets import ALPHABET, Ragged
from benchmarks.harness import Result
from benchmarks.metrics import compute_perplexity
from benchmarks.timing import time_call
from bnp_jax.results.prediction import split_heldout_items

FAMILIES = {
    "normal": bnp.families.Normal,
    "ar": partial(bnp.families.AutoRegressive, lags=1),
    "categorical": bnp.families.Categorical,
    "poisson": bnp.families.Poisson,
}


def run_sampler(model: Any, data: Any, sweeps: int, seed: int = 0, chains: int = 1, **options: Any) -> Any:
    run_lengths = {"num_warmup": sweeps // 2, "num_samples": sweeps - sweeps // 2}
    return bnp.sample(model, data, seed=seed, num_chains=chains, progress_bar=False, **run_lengths, **options)


def _build_topic_problem(train: Ragged, num_words: int, slots: int) -> tuple[Any, Any]:
    corpus = bnp.Corpus.from_tokens(train, vocabulary=range(num_words))
    return bnp.HDP(bnp.families.Categorical(), max_components=slots), corpus


def measure_topic_curve(
    train: Ragged, test: Ragged, num_words: int, slots: int, checkpoints: list[int]
) -> Result:
    """Time and score one `bnp.sample` call per checkpoint, including the extraction of the topics."""
    return _measure_curve(
        partial(run_sampler, *_build_topic_problem(train, num_words, slots)), test, checkpoints
    )


def measure_svi_curve(
    train: Ragged, test: Ragged, num_words: int, slots: int, checkpoints: list[int]
) -> Result:
    """Like `measure_topic_curve`, for `bnp.svi`. `checkpoints` are numbers of steps."""
    model, corpus = _build_topic_problem(train, num_words, slots)
    return _measure_curve(
        lambda steps: bnp.svi(model, corpus, num_steps=steps, progress_bar=False), test, checkpoints
    )


def _measure_curve(fit_model: Callable[[int], Any], test: Ragged, checkpoints: list[int]) -> Result:
    def fit_topics(sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        fit = fit_model(sweeps)
        return fit.components["probs"].values, fit.hyperparameters["alpha"] * fit.weights.values

    _, cold_seconds = time_call(fit_topics, checkpoints[0])
    points = []
    for sweeps in checkpoints:
        (topics, prior), seconds = time_call(fit_topics, sweeps)
        score = compute_perplexity(topics, prior, test)
        points.append({"sweeps": sweeps, "seconds": seconds, "perplexity": score, "topics": len(topics)})
    # "compile" is the first call's time minus an identical second call's, so it includes all compilation.
    return {"points": points, "compile": max(cold_seconds - points[0]["seconds"], 0.0)}


def score_default_fit(train: Ragged, test: Ragged, num_words: int, slots: int) -> Result:
    """Score a default fit. "halved" is `test` with the tokens that `score` conditions on at even indices."""
    model, corpus = _build_topic_problem(train, num_words, slots)
    test_corpus = bnp.Corpus.from_tokens(test, vocabulary=range(num_words))
    score, seconds = time_call(lambda: bnp.sample(model, corpus, progress_bar=False).score(test_corpus))
    interleaved = test_corpus.split(
        test_corpus.values[np.stack(split_heldout_items(test_corpus, seed=0), 1).ravel()]
    )
    return {"sweeps": "4 x 1,000", "seconds": seconds, "perplexity": np.exp(-score), "halved": interleaved}


def time_topic_sweeps(train: Ragged, num_words: int, slots: int, sweeps: int, chains: int = 1) -> Result:
    return dict(run_sampler(*_build_topic_problem(train, num_words, slots), sweeps, chains=chains).seconds)


def measure_density(
    train: Ragged, test: Ragged, seeds: int, method: Callable[..., Any] = bnp.sample
) -> Result:
    """Return each seed's fit time in seconds, held-out log density and number of sizeable components."""
    model, data, fits = bnp.HDP(bnp.families.Normal()), bnp.Groups(train), []
    for seed in range(seeds):
        fit, seconds = time_call(method, model, data, seed=seed, progress_bar=False)
        fits.append((seconds, fit.score(bnp.Groups(test)), int((fit.components["share"] > 0.01).sum())))
    return {"fits": fits}


measure_svi_density = partial(measure_density, method=bnp.svi)


def time_hmm_sweep(train: Ragged, family: str, slots: int, repeats: int, sweeps: int = 20) -> Result:
    """Return the median, over `repeats` runs, of the mean time of a sweep."""
    model, data = bnp.HDPHMM(FAMILIES[family](), max_components=slots), bnp.Sequences(train)
    first_timings, *later_timings = (
        run_sampler(model, data, sweeps, seed).seconds for seed in range(1 + repeats)
    )
    seconds = statistics.median(timings["sampling"] for timings in later_timings)
    return {"milliseconds": 1e3 * seconds / sweeps, "compile": first_timings["compile"]}


def fit_hmms(
    train: Ragged, family: str, slots: int, sweeps: int, seeds: int, test: Ragged | None = None
) -> Result:
    """Fit once per seed, and return each fit's best path and held-out log likelihood per step."""

    def build_sequences(parts: Ragged) -> Any:
        if family != "categorical":
            return bnp.Sequences(parts)
        texts = ["".join(ALPHABET[index] for index in part) for part in parts]
        return bnp.Sequences(texts, vocabulary=sorted(ALPHABET))

    model, fits = bnp.HDPHMM(FAMILIES[family](), max_components=slots), []
    for seed in range(seeds):
        fit, seconds = time_call(run_sampler, model, build_sequences(train), sweeps, seed)
        score = None if test is None else float(fit.score(build_sequences(test)))
        fits.append({"setting": "defaults", "paths": fit.best_path(), "score": score, "seconds": seconds})
    return {"fits": fits}
