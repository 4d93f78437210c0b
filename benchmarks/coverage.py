"""How often the 90% intervals of `shares` and `compare_groups` cover the planted population shares.

Each data set has 8 periods of independent groups. A comparison is of two periods, and each period enters one.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import bnp_jax as bnp

NUM_PERIODS = 8
MODELS = {"HDP": bnp.HDP, "MNRM": bnp.MNRM, "TNRM": bnp.TNRM}


class PlantedData(NamedTuple):
    data: bnp.Corpus | bnp.Groups
    labels: np.ndarray  # [N]
    shares: np.ndarray  # [T, K], of the population


def compute_planted_shares(curve: str, num_components: int) -> np.ndarray:
    """Return shares [T, K]. `curve="spikes"` multiplies one period's mass by 8; "smooth" is a sinusoid."""
    period, component = np.ogrid[:NUM_PERIODS, :num_components]
    if curve == "spikes":
        masses = 1.0 + 7 * (period == component * NUM_PERIODS // num_components)
    else:
        masses = np.exp(np.sin(2 * np.pi * (period / 12 + component / num_components)))
    return masses / masses.sum(1, keepdims=True)


def generate_topics(seed: int, curve: str, num_topics: int = 16) -> PlantedData:
    """Generate 40 documents per period, with 30 to 90 tokens and Dirichlet(4 * shares) weights.

    The topics have words in common.
    """
    rng, shares = np.random.default_rng(seed), compute_planted_shares(curve, num_topics)
    times, num_words = np.arange(NUM_PERIODS).repeat(40), 400
    probs = rng.dirichlet(np.full(num_words, 0.03), num_topics)
    lengths = np.resize([30, 60, 90, 60], len(times))
    labels = [
        rng.choice(num_topics, length, p=rng.dirichlet(4 * shares[time]))
        for time, length in zip(times, lengths, strict=True)
    ]
    documents = [
        (probs[document_labels].cumsum(1) < rng.random((len(document_labels), 1))).sum(1)
        for document_labels in labels
    ]
    vocabulary = np.array([f"w{word}" for word in range(num_words)])
    corpus = bnp.Corpus.from_tokens(
        [vocabulary[words].tolist() for words in documents], vocabulary=vocabulary, times=times
    )
    return PlantedData(corpus, np.concatenate(labels), shares)


def generate_clusters(seed: int, curve: str) -> PlantedData:
    """Generate 50 groups per period, of 5 independent rows from 4 Gaussians on a square of side 3 sd."""
    rng, shares = np.random.default_rng(seed), compute_planted_shares(curve, 4)
    times, means = np.arange(NUM_PERIODS).repeat(50), 3.0 * np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    labels = np.array([rng.choice(4, 5, p=shares[time]) for time in times])
    return PlantedData(bnp.Groups(list(rng.normal(means[labels])), times=times), labels.ravel(), shares)


GENERATORS = {"topics": generate_topics, "clusters": generate_clusters}


def fit_model(name: str, data: bnp.Corpus | bnp.Groups, **settings: int) -> bnp.Fit:
    """Fit `MODELS[name]` to `data` with `max_components=32` and default priors."""
    family = bnp.families.Categorical() if isinstance(data, bnp.Corpus) else bnp.families.Normal()
    return bnp.sample(MODELS[name](family, 32), data, progress_bar=False, **settings)  # type: ignore[arg-type]


def evaluate_intervals(fit: bnp.Fit, planted: PlantedData) -> dict[str, np.ndarray]:
    """Return whether each interval covers its planted value: "shares" [T, K], "compare_groups" [T / 2, K]."""
    overlap = np.zeros((planted.shares.shape[1], fit.run.max_components))
    np.add.at(overlap, (planted.labels, np.concatenate(fit.labels())), 1)
    components = linear_sum_assignment(overlap, maximize=True)[1]
    table, times, half = fit.shares(), np.asarray(fit.data.times), NUM_PERIODS // 2
    lower, upper = (
        table[bound].to_numpy().reshape(NUM_PERIODS, -1)[:, components] for bound in ("lower", "upper")
    )
    comparisons = []
    for period in range(half):
        comparison = fit.compare_groups(times == period, times == period + half, components=components)
        expected = planted.shares[period] - planted.shares[period + half]
        comparisons.append((comparison["lower"] <= expected) & (expected <= comparison["upper"]))
    is_covered = (lower <= planted.shares) & (planted.shares <= upper)
    return {"shares": is_covered, "compare_groups": np.array(comparisons)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=GENERATORS, default=list(GENERATORS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=4, help="data sets for each row")
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--sweeps", type=int, default=500, help="of warm-up, and again of sampling")
    args = parser.parse_args()
    settings = {"num_chains": args.chains, "num_warmup": args.sweeps, "num_samples": args.sweeps}

    rows = []
    for kind, name, curve in itertools.product(args.data, args.models, ("spikes", "smooth")):
        results = []
        for seed in range(args.seeds):
            planted = GENERATORS[kind](seed, curve)
            results.append(evaluate_intervals(fit_model(name, planted.data, seed=seed, **settings), planted))
        row = {"data": kind, "model": name, "curve": curve}
        for method in results[0]:
            is_covered = np.array([result[method] for result in results])
            row[method] = f"{is_covered.mean():.1%} of {is_covered.size}"
        rows.append(row)
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
