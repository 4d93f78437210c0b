"""Write the saved fits that later versions must load: `python -m tests.saved.make`.

When `FORMAT_VERSION` increases, keep the files of earlier versions.
"""

import json
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import bnp_jax as bnp
from bnp_jax.io.files import FORMAT_VERSION
from tests.saved.variants import VARIANTS, write_variant

SAVED_DIRECTORY = Path(__file__).parent
WORDS = ["$x$", "<b>", "a/b", "café", "naïve", "日本"]


def build_dated_words():
    rng = np.random.default_rng(0)
    counts = [rng.multinomial(20, np.roll([1, 1, 1, 0, 0, 0], 3 * (g % 2)) / 3) for g in range(12)]
    times, ids = pd.date_range("2001-01-01", periods=12, freq="QS"), [f"é/{g}" for g in range(12)]
    model = bnp.TNRM(bnp.families.Categorical(), 8, alpha=dist.Gamma(2.0, 1.0), sigma=0.1, period="year")
    return model, bnp.Corpus.from_counts(counts, vocabulary=WORDS, times=times, ids=ids)


def build_gapped_steps():
    values = np.random.default_rng(0).normal(size=(60, 2)) + 8 * (np.arange(60) // 30)[:, None]
    values[7, 0] = np.nan
    data = bnp.Sequences({"a": values[:45], "b": values[45:]}, columns=["$ / day", "<size>"])
    return bnp.HDPHMM(bnp.families.AutoRegressive(scale=[4.0, 4.0]), 6), data


CASES = {"dated_words": build_dated_words, "gapped_steps": build_gapped_steps}


def sample_fit(name, **options):
    settings = {"num_warmup": 40, "num_samples": 8, "num_chains": 2, "progress_bar": False}
    return bnp.sample(*CASES[name](), **settings | options)


def extract_invariants(fit):
    """Return the values of `fit` that every version must load identically, however it aligns draws."""
    last_draw = fit.run.draws[-1][-1]
    return {
        "alpha": fit.trace["alpha"].tolist(),
        "ids": fit.data.ids.tolist(),
        "labels": last_draw.labels.tolist(),
        "weights": last_draw.parameters.weights.tolist(),
    }


if __name__ == "__main__":
    for name in CASES:
        fit, path = sample_fit(name), SAVED_DIRECTORY / f"{name}.v{FORMAT_VERSION}.nc"
        fit.save(path)
        path.with_suffix(".json").write_text(json.dumps(extract_invariants(fit)) + "\n")
    for name in VARIANTS:
        write_variant(name, SAVED_DIRECTORY / f"{name}.v{FORMAT_VERSION}.nc")
