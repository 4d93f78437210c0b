"""bnp_jax's models of dated text. `train_times` and `test_times` each contain one array."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import numpyro.distributions as dist

import bnp_jax as bnp
from benchmarks.datasets import Ragged
from benchmarks.harness import Result
from benchmarks.metrics import compute_dated_perplexity
from benchmarks.systems.ours import run_sampler
from benchmarks.timing import time_call

# Invariant to label permutations, and defined identically for both kernels.
STATISTICS = ["num_components", "alpha", "mass", "sigma", "concentration"]
_NON_RECIPE_MODELS = {
    "MNRM": bnp.MNRM,
    "TNRM": bnp.TNRM,
    "MNRM, independent q": partial(bnp.MNRM, q=dist.Gamma(1.0, 1.0)),
}


def _build_corpus(documents: Ragged, times: Ragged, num_words: int) -> bnp.Corpus:
    return bnp.Corpus.from_tokens(documents, vocabulary=range(num_words), times=times[0])


def _build_model(name: str, corpus: bnp.Corpus, slots: int) -> Any:
    warnings.filterwarnings("ignore", ".*slots are in use")
    recipe = _NON_RECIPE_MODELS.get(name) or getattr(bnp.recipes, name.lower())
    times = {"num_times": len(np.unique(corpus.times))} if name == "HSNGG" else {}
    return recipe(bnp.families.Categorical(), max_components=slots, **times)


def measure_perplexities(
    train: Ragged,
    train_times: Ragged,
    test: Ragged,
    test_times: Ragged,
    num_words: int,
    model: str,
    slots: int,
    sweeps: int,
    seeds: int,
) -> Result:
    """Return each seed's training perplexity, under the fitted group weights, and test perplexity.

    The test perplexity is from `Fit.score`.
    """
    corpus = _build_corpus(train, train_times, num_words)
    held_out = _build_corpus(test, test_times, num_words)
    fits = []
    for seed in range(seeds):
        fit = run_sampler(_build_model(model, corpus, slots), corpus, sweeps, seed)
        topics, weights = fit.components["probs"].values, fit.group_weights.values
        token_probs = np.concatenate(
            [row @ topics[:, words] for row, words in zip(weights, train, strict=True)]
        )
        metrics = {
            "train": float(np.exp(-np.log(token_probs).mean())),
            "test": float(np.exp(-fit.score(held_out))),
        }
        fits.append(metrics | {"milliseconds": 1e3 * fit.seconds["sampling"] / sweeps})
    return {"fits": fits}


def measure_mixing(
    train: Ragged, train_times: Ragged, num_words: int, model: str, slots: int, kernel: str, sweeps: int
) -> Result:
    """Return the bulk effective sample sizes over the second half of one chain, and that half's seconds."""
    import arviz

    corpus = _build_corpus(train, train_times, num_words)
    fit = run_sampler(_build_model(model, corpus, slots), corpus, sweeps, kernel=kernel)
    ess = arviz.ess(fit.idata, var_names=STATISTICS)
    # ArviZ gives a constant trace its full length.
    varying_names = [name for name in STATISTICS if np.ptp(fit.trace[name]) > 0]
    return {"ess": {name: float(ess[name]) for name in varying_names}, "seconds": fit.seconds["sampling"] / 2}


def measure_sweep_costs(
    train: Ragged, train_times: Ragged, num_words: int, models: list[str], slots: int, sweeps: int
) -> Result:
    """Return milliseconds per sweep, [array of `train_times`, model]: the minimum of 3 interleaved rounds."""
    corpora = [_build_corpus(train, [times], num_words) for times in train_times]
    cases = [(_build_model(name, corpus, slots), corpus) for corpus in corpora for name in models]
    rounds = [[run_sampler(*case, sweeps).seconds["sampling"] for case in cases] for _ in range(3)]
    return {"milliseconds": (1e3 * np.min(rounds, 0) / sweeps).reshape(len(corpora), -1)}


def measure_dated_curve(
    train: Ragged,
    train_times: Ragged,
    test: Ragged,
    test_times: Ragged,
    num_words: int,
    slots: int,
    checkpoints: list[int],
) -> Result:
    """Time one default MNRM fit per checkpoint, and score it with the same code as the peer."""
    corpus, points = _build_corpus(train, train_times, num_words), []
    model = _build_model("MNRM", corpus, slots)
    _, cold_seconds = time_call(run_sampler, model, corpus, checkpoints[0])
    for sweeps in checkpoints:
        fit, seconds = time_call(run_sampler, model, corpus, sweeps)
        topics, priors = fit.components["probs"].values, fit.hyperparameters["alpha"] * fit.weights
        score = compute_dated_perplexity(
            lambda time, t=topics, p=priors: (t, p.sel(time=time).values), test, test_times[0]
        )
        points.append({"sweeps": sweeps, "seconds": seconds, "perplexity": score})
    return {"points": points, "compile": max(cold_seconds - points[0]["seconds"], 0.0)}
