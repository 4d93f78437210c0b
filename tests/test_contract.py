"""Invariants of every model, family and kernel. Cases outside `QUICK_CASES` are marked `long`."""

import dataclasses
import io
from itertools import product

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, Predictive
from numpyro.infer.util import log_density

import bnp_jax as bnp
from bnp_jax.infer.running.loop import KERNELS
from tests import planted

pytestmark = pytest.mark.filterwarnings("ignore:up to .* slots are in use")

CASES = [
    *product(["HDP", "MNRM", "TNRM"], ["Categorical", "Normal", "Poisson"], KERNELS),
    *product(["HDPHMM"], ["Categorical", "Normal", "Poisson", "AutoRegressive"], ["gibbs", "slice"]),
]
QUICK_CASES = ["HDP-Normal-slice", "HDPHMM-Poisson-gibbs", "MNRM-Poisson-gibbs", "TNRM-Categorical-gibbs"]
IDS = [f"<i>$g_{g}^$/" for g in range(13)]
WORDS = np.array([f"<b>$w_{w}^$/" for w in range(12)])
MAX_COMPONENTS, GROUP_SIZE, EMPTY_INDEX, NUM_DRAWS = 12, 60, 4, 40


def generate_data(model, family, seed, shift=0):
    """Return groups that each use up to two of three distinct components, and the items' true labels."""
    rng = np.random.default_rng(seed)
    # The proportions vary, because a mixture with constant proportions is indistinguishable from one topic.
    switch_indices = np.resize([45, 60, 30, 15], len(IDS))
    labels = [
        (g + (np.arange(GROUP_SIZE * (g != EMPTY_INDEX)) >= switch_index)) % 3
        for g, switch_index in enumerate(switch_indices)
    ]
    true_labels = np.concatenate(labels)
    if family == "Categorical":
        values = WORDS[(4 * true_labels + rng.integers(4 + shift, size=len(true_labels))) % 12]
    elif family == "Poisson":
        values = rng.poisson(3 + 40 * np.eye(3)[true_labels] + 5 * shift)
    else:
        values = rng.normal(12 * np.eye(3)[true_labels], 1 + shift)
    groups = np.split(values, np.cumsum(list(map(len, labels)))[:-1])
    options = {"ids": IDS, "vocabulary": WORDS if family == "Categorical" else None}
    if model == "HDPHMM":
        return bnp.Sequences(groups, **options), true_labels
    container = bnp.Corpus.from_tokens if family == "Categorical" else bnp.Groups
    return container(groups, times=2000 + np.arange(len(IDS)) // 4, **options), true_labels


def build_model(model, family):
    fixed = {"gamma" if model.startswith("HDP") else "mass": 1.0}
    return getattr(bnp, model)(
        getattr(bnp.families, family)(), MAX_COMPONENTS, alpha=dist.Gamma(2.0, 1.0), **fixed
    )


def sample_fit(model, data, kernel, num_samples=NUM_DRAWS, seed=0):
    run_lengths = {"num_warmup": 200, "num_samples": num_samples, "num_chains": 2}
    return bnp.sample(model, data, kernel=kernel, seed=seed, progress_bar=False, **run_lengths)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, marks=[] if "-".join(case) in QUICK_CASES else pytest.mark.long) for case in CASES
    ],
    ids="-".join,
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def fit(case):
    return sample_fit(build_model(*case[:2]), generate_data(*case[:2], seed=0)[0], case[2])


def assert_same_results(first, second):
    assert first.components.identical(second.components)
    assert first.group_weights.identical(second.group_weights)
    np.testing.assert_array_equal(np.concatenate(first.labels()), np.concatenate(second.labels()))


def test_no_component_mixes_the_planted_ones(case, fit):
    labels, true_labels = np.concatenate(fit.labels()), generate_data(*case[:2], seed=0)[1]
    # Transient duplicate components are valid, so each component is mapped to its majority true label.
    majority_labels = np.array(
        [np.bincount(true_labels[labels == k], minlength=1).argmax() for k in range(MAX_COMPONENTS)]
    )
    assert planted.compute_accuracy(majority_labels[labels], true_labels) > 0.95
    assert fit.components["share"][:3].sum() > 0.6


def test_results_are_indexed_by_group_id(fit):
    assert [len(labels) for labels in fit.labels()] == [
        GROUP_SIZE * (g != EMPTY_INDEX) for g in range(len(IDS))
    ]
    for weights in fit.group_weights, fit.predict(fit.data):
        assert weights.dims == ("group", "component")
        assert weights["group"].values.tolist() == IDS
        np.testing.assert_allclose(weights.sum("component"), 1, rtol=1e-5)
    np.testing.assert_allclose(fit.weights.sum("component"), 1, rtol=1e-5)
    assert (np.diff(np.atleast_2d(fit.weights).mean(0)) <= 1e-12).all()


def test_all_outputs_use_the_same_component_indices(case, fit):
    labels, true_labels = np.concatenate(fit.labels()), generate_data(*case[:2], seed=0)[1]
    assert (
        np.abs(np.bincount(labels, minlength=MAX_COMPONENTS) / len(labels) - fit.components["share"]).max()
        < 0.15
    )
    dominant_component = np.bincount(labels[true_labels == 0]).argmax()
    for weights in fit.group_weights, fit.predict(fit.data):
        # Group 0 is mostly the first planted component, and group 1 has none of it.
        assert weights[0, dominant_component] > 0.3 > 0.05 > weights[1, dominant_component]


def test_permuting_labels_in_each_draw_changes_no_summary(fit):
    rng = np.random.default_rng(0)
    draws = [
        [draw.permute_components(rng.permutation(MAX_COMPONENTS)) for draw in chain]
        for chain in fit.run.draws
    ]
    assert_same_results(type(fit)(dataclasses.replace(fit.run, draws=draws)), fit)


def test_a_number_is_fixed_and_a_prior_is_learned(fit):
    kinds = fit.diagnosis.table["kind"]
    (fixed,) = kinds.index[kinds == "fixed"]
    assert fit.hyperparameters[fixed] == 1
    assert fixed not in fit.trace
    assert kinds["alpha"] == "learned"
    assert len(np.unique(fit.trace["alpha"])) > NUM_DRAWS / 2


def test_data_from_the_training_distribution_scores_higher_than_shifted_data(case, fit):
    matching_score, shifted_score = (
        fit.score(generate_data(*case[:2], seed=1, shift=shift)[0]) for shift in (0, 4)
    )
    assert matching_score > shifted_score + 0.2


def test_the_seed_determines_the_draws_and_a_loaded_fit_continues_the_chains(
    case, fit, compilations, tmp_path
):
    half_fit, other_fit = (sample_fit(fit.model, fit.data, case[2], NUM_DRAWS // 2, seed) for seed in (0, 1))
    assert compilations == []
    assert len(np.unique([short_fit.trace["alpha"].sum(1) for short_fit in (half_fit, other_fit)])) == 4
    half_fit.save(tmp_path / "fit.nc")
    extended_fit = bnp.load(tmp_path / "fit.nc").extend(NUM_DRAWS // 2, progress_bar=False)
    np.testing.assert_equal(extended_fit.trace, fit.trace)
    assert_same_results(extended_fit, fit)


def test_arviz_export_contains_the_trace_and_the_components(fit):
    np.testing.assert_array_equal(fit.idata.posterior["num_components"], fit.trace["num_components"])
    shares = fit.to_arviz(components=range(MAX_COMPONENTS)).posterior["share"].isel(chain=fit.pooled_chains)
    np.testing.assert_allclose(shares.mean(["chain", "draw"]), fit.components["share"])


def test_every_plot_renders_and_labels_are_not_parsed_as_math(case, fit):
    names = {name for name in dir(type(fit)) if name.startswith("plot_")}
    names -= {"Categorical": {"plot_density"}, "AutoRegressive": {"plot_density", "plot_topics"}}.get(
        case[1], {"plot_topics"}
    )
    for name in names:  # "$g_0^$" is invalid mathtext, so parsing it raises
        ax = getattr(fit, name)()
        ax.figure.savefig(io.BytesIO(), dpi=30)
        assert ax.has_data()
    assert [label.get_text() for label in fit.plot_weights().get_yticklabels()] == IDS
    plt.close("all")


def test_an_unsupported_data_type_is_rejected(case):
    unsupported_data = generate_data("HDP" if case[0] == "HDPHMM" else "HDPHMM", case[1], seed=0)[0]
    with pytest.raises(TypeError, match=f"{case[0]} takes .*, got {type(unsupported_data).__name__}"):
        bnp.sample(build_model(*case[:2]), unsupported_data)


@pytest.mark.long
def test_a_model_is_a_numpyro_model(case, fit):
    key, predictive = jax.random.key(0), Predictive(fit.model, num_samples=2)
    simulated = jax.jit(lambda: predictive(key, fit.data, observed=False))()["obs"]
    assert simulated.shape == (2, *fit.data.values.shape)
    assert np.isfinite(jax.jit(lambda: log_density(handlers.seed(fit.model, 0), (fit.data,), {}, {})[0])())
    mcmc = MCMC(KERNELS[case[2]](fit.model), num_warmup=20, num_samples=20, progress_bar=False)
    mcmc.run(key, fit.data)
    assert mcmc.get_samples().keys() == fit.trace.keys()
    assert len(np.unique(mcmc.get_samples()["mean_log_likelihood"])) > 10
