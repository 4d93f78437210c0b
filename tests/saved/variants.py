"""Small fits that cover every model, family and kernel, and so every kind of state that a file stores."""

import contextlib
from unittest import mock

import numpy as np
import numpyro.distributions as dist

import bnp_jax as bnp
from bnp_jax.families import Categorical, Custom, Normal, Poisson
from bnp_jax.infer.running.executor import ChainExecutor


def build_words():
    rng = np.random.default_rng(0)
    counts = [rng.multinomial(20, np.roll([1, 1, 1, 0, 0, 0], 3 * (g % 2)) / 3) for g in range(6)]
    return bnp.Corpus.from_counts(counts, vocabulary=list("abcdef"), times=np.arange(6) // 2)


def build_points(num_groups=3):
    values = np.random.default_rng(0).normal(size=(60, 2)) + 8 * (np.arange(60) % 2)[:, None]
    values[7, 0] = np.nan
    return bnp.Groups(list(values.reshape(num_groups, -1, 2)), times=np.arange(num_groups))


def build_untidy_table():
    """Build two clusters with binary, constant and collinear columns, an outlier, and duplicated rows."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 2)) + 8 * (np.arange(60) % 2)[:, None]
    values[7, 0] = -999
    matrix = np.column_stack([values, rng.integers(0, 2, 60), np.full(60, 2024), values[:, 1] + 1])
    return bnp.Groups([matrix.repeat(2, 0)])


def build_counts():
    return bnp.Groups(list(np.random.default_rng(0).poisson([3, 30], (30, 2)).reshape(3, 20, 1) + 1.0))


def build_steps():
    values = np.random.default_rng(0).normal(size=(60, 2)) + 8 * (np.arange(60) // 30)[:, None]
    return bnp.Sequences([values])


def build_symbols():
    return bnp.Sequences([list("aab" * 10 + "ccd" * 10)])


class Waits(Custom):
    def parameters(self):
        return {"shape": dist.LogNormal(0, 1), "mean": dist.LogNormal(0, 2)}

    def distribution(self, shape, mean):
        return dist.Gamma(shape, shape / mean)


LOG_NORMAL = dist.TransformedDistribution(dist.Normal(), dist.transforms.ExpTransform())
# The model, the function that builds the data, and the kernel or the fitting method.
VARIANTS = {
    "hdp_normal_marginal": (bnp.HDP(Normal(), 6), build_points, "marginal"),
    "hdp_diagonal_slice": (
        bnp.HDP(Normal("diagonal", loc=4.0, scale=np.array([4.0, 5.0]))),
        lambda: build_points(1),
        "slice",
    ),
    "hdp_normal_transformed": (bnp.HDP(Normal(), 6, alpha=LOG_NORMAL), build_points, "gibbs"),
    "hdp_untidy": (bnp.HDP(Normal(), 6), build_untidy_table, "gibbs"),
    "hdp_poisson_warmup": (bnp.HDP(Poisson(), 6), build_counts, "warmup"),
    "hdp_custom": (bnp.HDP(Waits(), 6), build_counts, "gibbs"),
    "hdp_words_updated": (bnp.HDP(Categorical(), 8), build_words, "update"),
    "hmm_normal_svi": (bnp.HDPHMM(Normal(), 6), build_steps, "svi"),
    "hmm_symbols_slice": (bnp.HDPHMM(Categorical(), 6, expected_duration=5.0), build_symbols, "slice"),
    "mnrm_ngg": (
        bnp.MNRM(Categorical(), 8, layer="ngg", mass=dist.Gamma(np.ones(2), 1.0)),
        build_words,
        "gibbs",
    ),
    "mnrm_marginal": (
        bnp.MNRM(Categorical(word_prior="uniform"), 8, q=bnp.Smooth(range=3.0)),
        build_words,
        "marginal",
    ),
    "tnrm_slice": (bnp.TNRM(Categorical(), 8, period="group", layer="flat"), build_words, "slice"),
    "tnrm_svi": (bnp.TNRM(Categorical(), 8), build_words, "svi"),
}


def write_variant(name, path):
    model, build_data, method = VARIANTS[name]
    data, options = build_data(), {"num_warmup": 14, "num_samples": 8, "progress_bar": False}
    if method == "svi":
        bnp.svi(model, data, num_steps=40, num_samples=8, progress_bar=False).save(path)
    elif method == "update":
        initial_fit = bnp.sample(model, data.take([0, 1, 2]), num_chains=2, **options)
        initial_fit.update(data.take([3, 4, 5]), **options).save(path)
    elif method == "warmup":
        run_sweeps = ChainExecutor.run_sweeps

        def run_one_chunk(*arguments):
            yield next(run_sweeps(*arguments))
            raise KeyboardInterrupt

        path.unlink(missing_ok=True)
        with (
            mock.patch.object(ChainExecutor, "run_sweeps", run_one_chunk),
            contextlib.suppress(KeyboardInterrupt),
        ):
            bnp.sample(model, data, num_chains=2, checkpoint=path, **options)
    else:
        bnp.sample(model, data, num_chains=2, kernel=method, **options).save(path)
