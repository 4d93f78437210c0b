"""From a table of 40,000 dated texts to the topics that rose and fell, by an MNRM over quarters.

The texts are generated from six topics, so the answer is known: climate and computing rise, farming and
railways fall, and health and sport are constant.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bnp_jax as bnp

TOPICS = {
    "carbon warming flood drought emissions solar ocean ice": 1.0,
    "software chip network data cloud robot code screen": 0.6,
    "doctor clinic vaccine nurse patient drug virus ward": 0.0,
    "match goal coach league team season final stadium": 0.0,
    "wheat harvest cattle soil tractor barn seed dairy": -0.6,
    "train track station freight signal ticket tunnel carriage": -1.0,
}


def generate_texts(num_texts: int) -> pd.DataFrame:
    """Generate `num_texts` texts of 30 words, dated from 2020 to the first quarter of 2025."""
    rng, words = np.random.default_rng(0), np.array([topic.split() for topic in TOPICS])
    days = rng.integers(0, 1917, num_texts)
    masses = np.exp(np.outer(2 * days / 1827 - 1, list(TOPICS.values())))
    weights = (rng.dirichlet(2 * row / row.sum()) for row in masses)
    texts = [" ".join(words[rng.choice(6, 30, p=row), rng.integers(0, 8, 30)]) for row in weights]
    return pd.DataFrame({"date": np.datetime64("2020-01-01") + days.astype("timedelta64[D]"), "text": texts})


def build_corpus(frame: pd.DataFrame) -> bnp.Corpus:
    return bnp.Corpus.from_tokens(frame["text"].str.split(), times=frame["date"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="600 texts and a few sweeps")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    args = parser.parse_args()
    run_lengths = dict.fromkeys(["num_warmup", "num_samples"], 60 if args.quick else 500)
    args.output.mkdir(parents=True, exist_ok=True)

    frame = generate_texts(600 if args.quick else 40_000)
    latest = frame[frame["date"] >= "2025"]
    held_out = frame.drop(latest.index).sample(frac=0.05, random_state=0)
    train = frame.drop(latest.index).drop(held_out.index)
    corpus, family = build_corpus(train), bnp.families.Categorical()

    fit = bnp.sample(bnp.MNRM(family, max_components=32, period="quarter"), corpus, **run_lengths)
    print(fit)

    change = fit.compare_groups(train["date"] >= "2024", train["date"] < "2021", probability=0.99)
    change["trend"] = np.select([change["lower"] > 0, change["upper"] < 0], ["rose", "fell"], "unclear")
    change["words"] = fit.top_words(4, relevance=0.6).apply(" ".join, axis=1)
    print(f"\nShare in 2024 (first) against 2020 (second):\n{change.round(3).to_string()}")
    fit.plot_shares().figure.savefig(args.output / "dated_texts.png")
    print(f"Saved {args.output / 'dated_texts.png'}")

    static_fit = bnp.sample(bnp.HDP(family, max_components=32), corpus, **run_lengths)
    for candidate in (fit, static_fit):
        perplexity = np.exp(-candidate.score(build_corpus(held_out)))
        print(f"Held-out perplexity of the {type(candidate.model).__name__}: {perplexity:.2f}")

    fit.save(args.output / "dated_texts.nc")
    updated = bnp.load(args.output / "dated_texts.nc").update(build_corpus(latest), **run_lengths)
    shares = updated.shares("2025-01-01").set_index("component").loc[change.index]
    shares["words"] = updated.top_words(4, relevance=0.6).apply(" ".join, axis=1)
    print(f"\nThe added quarter, under the same numbers:\n{shares.to_string(float_format='%.3f')}")


if __name__ == "__main__":
    main()
