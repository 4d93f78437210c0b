"""hmmlearn's finite HMMs, on its scaled (fast) forward-backward wherever speed matters."""

from typing import Any

import numpy as np
from hmmlearn import hmm

from benchmarks.datasets import ALPHABET, Ragged
from benchmarks.harness import Result
from benchmarks.timing import measure_median_milliseconds, time_call


def _concatenate_sequences(sequences: Ragged) -> tuple[np.ndarray, list[int]]:
    values = np.concatenate(sequences)
    return values.reshape(len(values), -1), [len(sequence) for sequence in sequences]


def time_hmm_sweep(train: Ragged, family: str, slots: int, repeats: int) -> Result:
    """Time the likelihoods and forward-backward, without an M step."""
    values, lengths = _concatenate_sequences(train)
    values, rng = values.astype(np.float64), np.random.default_rng(0)
    model = hmm.GaussianHMM(slots, covariance_type="full", implementation="scaling")
    model.startprob_ = np.full(slots, 1 / slots)
    model.transmat_ = 0.95 * np.eye(slots) + 0.05 / slots
    model.means_ = rng.choice(values, slots)
    # Large covariances avoid subnormal numbers in the filter, which are slow.
    model.covars_ = np.tile(np.cov(values.T), (slots, 1, 1))
    milliseconds = measure_median_milliseconds(lambda: model.score_samples(values, lengths), repeats)
    return {"milliseconds": milliseconds, "finite": bool(np.isfinite(model.score(values, lengths)))}


def _build_model(family: str, num_states: int, iterations: int, seed: int) -> Any:
    """Build an HMM with small pseudo-counts, so that EM gives no held-out event probability zero."""
    options = {"n_iter": iterations, "random_state": seed, "startprob_prior": 1.01, "transmat_prior": 1.01}
    if family == "categorical":
        categorical_options = {"n_features": len(ALPHABET), "emissionprob_prior": 1.01}
        return hmm.CategoricalHMM(num_states, implementation="scaling", **categorical_options, **options)
    return {"normal": hmm.GaussianHMM, "poisson": hmm.PoissonHMM}[family](num_states, **options)


def fit_hmms(
    train: Ragged, family: str, states: list[int], iterations: int, restarts: int, test: Ragged | None = None
) -> Result:
    """For each state count in `states`, return the EM restart with the highest training likelihood."""
    values, lengths = _concatenate_sequences(train)
    fits = []
    for num_states in states:
        runs = [
            time_call(_build_model(family, num_states, iterations, seed).fit, values, lengths)
            for seed in range(restarts)
        ]
        model = max((model for model, _ in runs), key=lambda model: model.score(values, lengths))
        fits.append(
            {
                "setting": f"{num_states} states",
                "paths": np.split(model.predict(values, lengths), np.cumsum(lengths)[:-1]),
                "score": None
                if test is None
                else model.score(*_concatenate_sequences(test)) / sum(map(len, test)),
                "bic": model.bic(values, lengths),
                "seconds": sum(seconds for _, seconds in runs),
            }
        )
    return {"fits": fits}
