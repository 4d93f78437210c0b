"""Stochastic variational inference on batches of groups, beside the exact sampler on the same data.

The corpus is drawn from ten topics, so both should find about ten and score held-out documents alike.
"""

import argparse

import numpy as np
import optax

import bnp_jax as bnp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small corpus, and no sampler")
    quick = parser.parse_args().quick
    num_documents, num_steps = (600, 200) if quick else (10_000, 500)

    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(500, 0.05), 10)
    corpus = bnp.Corpus.from_counts(
        rng.multinomial(100, rng.dirichlet(np.full(10, 0.2), num_documents) @ topics)
    )
    held_out, train = corpus.take(slice(100)), corpus.take(slice(100, None))
    model = bnp.HDP(bnp.families.Categorical(), max_components=32)

    fits = {
        "svi": bnp.svi(model, train, num_steps=num_steps, batch_size=4096, optimizer=optax.adam(0.1, b2=0.95))
    }
    print(fits["svi"])
    # If the last fifth is no higher than the previous one, more steps would add little.
    print("Log likelihood by fifths of the run:", fits["svi"].run.history.reshape(5, -1).mean(1).round(3))

    if not quick:
        fits["sampler"] = bnp.sample(model, train, num_warmup=200, num_samples=100, num_chains=1)
    for name, fit in fits.items():
        num_sizeable = int((fit.components["share"] > 0.01).sum())
        print(
            f"{name}: {num_sizeable} topics above 1%, held-out perplexity {np.exp(-fit.score(held_out)):.1f}"
        )


if __name__ == "__main__":
    main()
