"""Fits built from explicit draws, so that no sampler runs and the expected results are known."""

import numpy as np

import bnp_jax as bnp
from bnp_jax.core.hyperparameters import is_learned
from bnp_jax.families.regression import RegressionParameters
from bnp_jax.infer.running.draw_storage import Draw, Parameters
from bnp_jax.infer.running.record import Run, Settings
from bnp_jax.results import build_fit

WORDS = ["the", "$x^$", "<b>", "a/b", "rare", "dog", "cat", "unused"]
IDS = [f"$d_{g}^$" for g in range(12)]


def build_fit_from_draws(model, data, chains, trace=None, kernel="gibbs", init_components=None):
    """`chains` are lists of (parameters, labels). Scalar traces are i.i.d. unless `trace` overrides them."""
    rng, shape = np.random.default_rng(0), (len(chains), len(chains[0]))
    draws = [
        [Draw.from_labels(index, parameters, np.asarray(z)) for index, (parameters, z) in enumerate(chain)]
        for chain in chains
    ]
    sizes = np.array([[draw.sizes for draw in chain] for chain in draws])
    learned_names = [name for name, prior in model.get_priors(data).items() if is_learned(prior)]
    default_trace = {name: rng.gamma(9, 0.1, shape) for name in [*learned_names, "mean_log_likelihood"]}
    default_trace |= {
        "num_components": (sizes > 0).sum(2),
        "num_sizeable": (sizes > 0.01 * data.num_items).sum(2),
    }
    settings = Settings(kernel, init_components=init_components or tuple(range(1, len(chains) + 1)))
    snapshots = [] if kernel == "svi" else [None] * len(chains)
    return build_fit(Run(model, data, settings, default_trace | (trace or {}), draws, snapshots))


def build_word_hyperparameters(num_words, **overrides):
    return {"concentration": 0.1, "log_word_prior": np.full(num_words, -np.log(num_words))} | overrides


def build_topic_fit(num_chains=2, num_draws=4, max_components=6, dated=False, relabel=None, **options):
    """Two topics that share "the". Of 12 blocks of 10 tokens in document g, g + 1 are from the first."""
    first, second = [0, 0, 0, 0, 1, 1, 1, 2, 2, 3], [0, 0, 0, 0, 4, 5, 5, 5, 6, 6]
    documents = [first * (g + 1) + second * (11 - g) for g in range(12)]
    labels = np.concatenate([np.arange(120) >= 10 * (g + 1) for g in range(12)]).astype(int)
    times = 2000 + np.arange(12) // 4 if dated else None
    data = bnp.Corpus.from_tokens(documents, vocabulary=WORDS, ids=IDS, times=times)
    family, hyperparameters = bnp.families.Categorical(0.1), build_word_hyperparameters(len(WORDS), alpha=2.0)
    layer, weights = options.pop("layer", "dp"), np.array([[0.6, 0.4]])
    model = (
        bnp.MNRM(family, max_components, layer=layer) if dated else bnp.HDP(family, max_components, gamma=1.5)
    )
    if dated:
        weights = np.array([[0.2, 0.8], [0.6, 0.4], [0.9, 0.1]])
        hyperparameters |= {"group_sigma": 0.1} if layer == "ngg" else {}
    weights, rng = np.pad(weights, ((0, 0), (0, max_components - 2))), np.random.default_rng(1)

    def sample_draw(chain):
        order = rng.permutation(max_components)
        chain_labels = labels if relabel is None else relabel(chain, labels)
        return Parameters(None, weights[:, order], hyperparameters), order.argsort()[chain_labels]

    return build_fit_from_draws(
        model,
        data,
        [[sample_draw(chain) for _ in range(num_draws)] for chain in range(num_chains)],
        **options,
    )


def build_gaussians(emission, means, variance=1.0):
    """Components with `means` [K, C] in the data's units."""
    covariance = np.tile(np.diag(variance / emission.encoding.scale**2), (len(means), 1, 1))
    return RegressionParameters(emission.encode(np.asarray(means, float))[:, None], covariance)


def build_cluster_fit(ordered=False, variance=1.0, num_draws=60):
    """Three clusters in two channels, with missing values. Means vary around `centres`; slot 3 is empty."""
    rng, centres = np.random.default_rng(2), np.array([[0.0, 0], [8, 0], [0, 8], [99, 99]])
    labels = np.tile(np.repeat([0, 1, 2], [25, 15, 10]), 4)
    values = centres[labels] + rng.normal(size=(200, 2))
    values[3], values[7, 1] = np.nan, np.nan
    data = (bnp.Sequences if ordered else bnp.Groups)(np.split(values, 4), ids=IDS[:4], columns=["$x^$", "y"])
    model = (bnp.HDPHMM if ordered else bnp.HDP)(bnp.families.Normal(), 4)
    emission, weights = model.family.bind(data), np.array([[0.5, 0.3, 0.19, 0.01]])

    def sample_draw():
        stay = rng.beta(90, 10)
        transitions = np.vstack([stay * np.eye(4) + (1 - stay) * weights, weights]) if ordered else None
        components = build_gaussians(emission, centres + rng.normal(0, 0.1, (4, 2)), variance)
        return Parameters(components, weights, {"alpha": 2.0}, transitions), labels

    return build_fit_from_draws(model, data, [[sample_draw() for _ in range(num_draws)] for _ in range(2)])
