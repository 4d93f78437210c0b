"""The pointwise log likelihood against brute force, and the export as input to ArviZ's functions."""

from itertools import product

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import gammaln, logsumexp

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Parameters
from tests.results.handmade import (
    build_cluster_fit,
    build_fit_from_draws,
    build_gaussians,
    build_topic_fit,
    build_word_hyperparameters,
)

pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")
GROUPS, VALUES, ALPHA = np.array([0, 0, 0, 1, 1]), np.array([0, 2, 2, 1, 0]), 0.7
WEIGHTS, RATES = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]), np.array([0.3, 1.0, 4.0])


def compute_log_polya(rows, columns, prior):
    counts = np.zeros(prior.shape)
    np.add.at(counts, (rows, columns), 1)
    log_normalisers = gammaln(prior.sum(1)) - gammaln((prior + counts).sum(1))
    return log_normalisers.sum() + (gammaln(prior + counts) - gammaln(prior)).sum()


@pytest.mark.parametrize(
    ("is_corpus", "layer"), [(True, "dp"), (True, "flat"), (False, "dp"), (False, "flat")]
)
def test_importance_sampling_gives_the_exact_leave_one_out_density(is_corpus, layer):
    def generate_log_joints(selection):
        groups, values = GROUPS[selection], VALUES[selection]
        for z in map(np.array, product(range(3), repeat=len(groups))):
            log_prior = (
                compute_log_polya(groups, z, ALPHA * WEIGHTS)
                if layer == "dp"
                else np.log(WEIGHTS[groups, z]).sum()
            )
            log_emission = (
                compute_log_polya(z, values, np.full((3, 3), 0.1)) if is_corpus else log_pmf[values, z].sum()
            )
            yield log_prior + log_emission

    log_pmf = stats.poisson.logpmf(np.arange(3)[:, None], RATES)
    data = (bnp.Corpus.from_tokens if is_corpus else bnp.Groups)([VALUES[:3], VALUES[3:]], times=[1, 2])
    model = bnp.MNRM(bnp.families.Categorical(0.1) if is_corpus else bnp.families.Poisson(), 3, layer=layer)
    hyperparameters = (build_word_hyperparameters(3) if is_corpus else {}) | (
        {"alpha": ALPHA} if layer == "dp" else {}
    )
    parameters = Parameters(None if is_corpus else np.log(RATES)[:, None], WEIGHTS, hyperparameters)
    fit = build_fit_from_draws(model, data, [[(parameters, z) for z in product(range(3), repeat=5)]])
    terms = fit.to_arviz([], log_likelihood=True).log_likelihood["obs"].values[0]

    log_joints = np.array(list(generate_log_joints(slice(None))))
    expected = [
        logsumexp(log_joints) - logsumexp(list(generate_log_joints(np.arange(5) != i))) for i in range(5)
    ]
    assert_allclose(-logsumexp((log_joints - logsumexp(log_joints))[:, None] - terms, 0), expected, atol=1e-5)


def test_step_conditionals_match_path_enumeration_with_distant_states():
    sequences = [np.array([0.3, 60.2, np.nan, 0.5, 2.0]), np.array([59.0]), np.array([1.0, 61])]
    means = [0, 2, 60]
    transitions = np.array([[0.8, 0.2, 0], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6], [0.5, 0.3, 0.2]])

    def compute_log_marginal(x):
        paths = np.array(list(product(range(3), repeat=len(x))))
        with np.errstate(divide="ignore"):
            log_priors = np.log(transitions[np.insert(paths[:, :-1], 0, 3, 1), paths]).sum(1)
        return logsumexp(log_priors + np.nansum(stats.norm.logpdf(x, np.take(means, paths)), 1))

    data, model = bnp.Sequences(sequences), bnp.HDPHMM(bnp.families.Normal(), 3)
    components = build_gaussians(model.family.bind(data), np.array(means)[:, None])
    fit = build_fit_from_draws(
        model, data, [[(Parameters(components, transitions[-1:], {}, transitions), np.arange(8) % 3)]]
    )
    expected = [
        compute_log_marginal(x) - compute_log_marginal(np.where(np.arange(len(x)) == t, np.nan, x))
        for x in sequences
        for t in np.flatnonzero(~np.isnan(x))
    ]
    step_terms = fit.to_arviz(log_likelihood=True).log_likelihood["obs"]
    assert_allclose(step_terms.squeeze(), expected, atol=1e-3)
    assert step_terms["item"].values.tolist() == [0, 1, 3, 4, 5, 6, 7]
    assert step_terms.attrs["unit"] == "one step, given all the other steps"
    sequence_terms = fit.to_arviz(log_likelihood=True, unit="sequence").log_likelihood["obs"]
    assert_allclose(sequence_terms.squeeze(), list(map(compute_log_marginal, sequences)), atol=1e-3)


def build_autoregressive_fit(values):
    data, model = bnp.Sequences(values), bnp.HDPHMM(bnp.families.AutoRegressive(), 2)
    parameters = Parameters(model.family.bind(data).blank(2), np.full((1, 2), 0.5), {}, np.full((3, 2), 0.5))
    return build_fit_from_draws(model, data, [[(parameters, [0, 0, 1])]])


@pytest.mark.parametrize(
    ("build", "unit", "message"),
    [
        (lambda: build_topic_fit(dated=True, layer="ngg"), "item", "layer='ngg'"),
        (lambda: build_topic_fit(kernel="svi"), "item", "variational"),
        (lambda: build_topic_fit(kernel="marginal"), "item", "kernel='marginal'"),
        (
            lambda: build_topic_fit(kernel="slice", trace={"truncated_mass": np.full((2, 4), 0.1)}),
            "item",
            "outside",
        ),
        (build_topic_fit, "sequence", "unit must be"),
        (lambda: build_autoregressive_fit([1, 2, 3]), "item", "unit='sequence'"),
        (lambda: build_autoregressive_fit([1, np.nan, 3]), "sequence", "gaps"),
    ],
)
def test_an_undefined_log_likelihood_is_rejected(build, unit, message):
    with pytest.raises(ValueError, match=message):
        build().to_arviz(log_likelihood=True, unit=unit)


@pytest.mark.parametrize("layer", ["dp", "ngg"])
def test_replicated_words_follow_each_documents_topics(layer):
    fit = build_topic_fit(2, 50, dated=True, layer=layer)
    replicates = fit.to_arviz(predictive=True).posterior_predictive["obs"].values.reshape(100, 12, 120)
    dog_frequencies = 0.3 * (11 - np.arange(12)) / 12
    assert_allclose((replicates == 5).mean((0, 2)), dog_frequencies, atol=0.02)


@pytest.mark.parametrize("ordered", [False, True])
def test_replicated_numbers_have_the_datas_units_and_gaps(ordered):
    idata = build_cluster_fit(ordered).to_arviz(predictive=True)
    replicates, observed = idata.posterior_predictive["obs"], idata.observed_data["obs"]
    assert (replicates.isnull() == observed.isnull()).all()
    assert_allclose((abs(replicates - 8) < 3).mean(("chain", "draw", "item")), [0.3, 0.2], atol=0.05)


def test_components_are_aligned_for_arviz():
    idata = build_topic_fit(2, 20, dated=True).to_arviz(["share", "weights", "probs", "group_weights"])
    assert_allclose(idata.posterior["share"].std(("chain", "draw")), 0, atol=1e-12)
    assert_allclose(idata.posterior["probs"].sum("word"), 1)
    assert idata.posterior["weights"].dims == ("chain", "draw", "time", "component")
    assert az.rhat(idata, var_names=["probs"])["probs"].sel(word="the").max() < 1.2


def test_loo_compare_and_predictive_checks():
    correct, misspecified = (
        build_cluster_fit(variance=v).to_arviz(log_likelihood=True, predictive=True) for v in (1, 4)
    )
    assert az.compare({"misspecified": misspecified, "correct": correct}).index[0] == "correct"
    result = az.loo(correct)
    elpd = result.elpd if hasattr(result, "elpd") else result.elpd_loo
    assert elpd / 199 == pytest.approx(-np.log(2 * np.pi * np.e) - stats.entropy([5, 3, 2]), abs=0.25)
    plot = az.plot_ppc if hasattr(az, "plot_ppc") else az.plot_ppc_dist
    plot(correct)
    assert max(len(ax.lines) for ax in plt.gcf().axes) > 10
    plt.close("all")


def test_loo_pit_of_one_channel_matches_its_distribution_function():
    idata = build_cluster_fit().to_arviz(log_likelihood=True, predictive=True).sel(channel="$x^$")
    pit = az.loo_pit(idata, y="obs") if az.__version__ < "1" else az.loo_pit(idata)["obs"]
    values = idata.observed_data["obs"].values
    expected = 0.7 * stats.norm.cdf(values) + 0.3 * stats.norm.cdf(values - 8)
    # Each value is a weighted frequency among 120 replicates.
    assert_allclose(pit, expected, atol=4.5 * 0.5 / 120**0.5)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:up to .* slots are in use")
@pytest.mark.parametrize("is_corpus", [True, False])
def test_sampled_draws_give_the_exact_leave_one_out_density(is_corpus):
    # Two slots leave one uniform stick, which Gauss-Legendre quadrature integrates exactly.
    nodes, masses = np.polynomial.legendre.leggauss(4)
    values = VALUES if is_corpus else 3 * VALUES

    def compute_log_emission(z, x):
        if is_corpus:
            return compute_log_polya(z, x, np.full((2, 3), 0.5))
        n, total = np.bincount(z), np.bincount(z, x)
        return (gammaln(1 + total) - (1 + total) * np.log(0.5 + n) + np.log(0.5)).sum() - gammaln(x + 1).sum()

    def compute_log_evidence(selection):
        return logsumexp(
            [
                np.log(mass / 2)
                + compute_log_polya(GROUPS[selection], z, ALPHA * np.tile([1 + node, 1 - node], (2, 1)) / 2)
                + compute_log_emission(z, values[selection])
                for node, mass in zip(nodes, masses, strict=True)
                for z in map(np.array, product(range(2), repeat=selection.sum()))
            ]
        )

    data = (bnp.Corpus.from_tokens if is_corpus else bnp.Groups)([values[:3], values[3:]])
    family = bnp.families.Categorical(0.5) if is_corpus else bnp.families.Poisson(1.0, 2.0)
    model = bnp.HDP(family, 2, alpha=ALPHA, gamma=1.0)
    fit = bnp.sample(model, data, num_warmup=50, num_samples=512, num_chains=32, progress_bar=False)
    ratios = np.exp(-fit.to_arviz([], log_likelihood=True).log_likelihood["obs"].values).mean(1)
    expected = np.exp(
        [compute_log_evidence(np.arange(5) != i) - compute_log_evidence(np.ones(5, bool)) for i in range(5)]
    )
    assert (abs(ratios.mean(0) - expected) < 4 * stats.sem(ratios)).all()
    assert np.median(stats.sem(ratios) / expected) < 0.05
