"""Joint-distribution tests that simulate from the NumPyro models, with every hyperparameter learned."""

import numpy as np
import numpyro.distributions as dist
import pytest

import bnp_jax as bnp
from bnp_jax.assignments import base as assignments_base
from bnp_jax.assignments import markov
from bnp_jax.families import regression
from tests.replicas import MAX_Z_SCORE, compute_geweke_z_scores, get_max_abs_z_score, replace_block_size

pytestmark = pytest.mark.exact
CONCENTRATIONS = {"alpha": dist.LogNormal(0.5, 0.7), "gamma": dist.Gamma(3.0, 2.0)}
GAUSSIAN = {"spread": dist.Uniform(0.1, 1.0), "loc": 0.0, "scale": 1.0}


class LargeSpread:
    """The default, hierarchical prior, with values of `spread` at which the test's statistics vary."""

    def priors(self):
        return {"spread": GAUSSIAN["spread"]}


class HierarchicalNormal(LargeSpread, bnp.families.Normal):
    pass


class HierarchicalAutoRegressive(LargeSpread, bnp.families.AutoRegressive):
    pass


FAMILIES = {
    "categorical": bnp.families.Categorical(dist.Gamma(3.0, 4.0), "learned"),
    "normal": bnp.families.Normal(**GAUSSIAN),
    "diagonal": bnp.families.Normal("diagonal", **GAUSSIAN),
    "poisson": bnp.families.Poisson(dist.Gamma(4.0, 2.0), mean=3.0),
    "autoregressive": bnp.families.AutoRegressive(2, **GAUSSIAN),
    "hierarchical normal": HierarchicalNormal(loc=0.0, scale=1.0),
    "hierarchical diagonal": HierarchicalNormal("diagonal", loc=0.0, scale=1.0),
    "hierarchical autoregressive": HierarchicalAutoRegressive(1, loc=0.0, scale=1.0),
}


def build_template_data(name, has_missing=False):
    """Return data that specifies only the shape and the indices of the missing values."""
    values = np.arange(9.0)[:, None] % 3 + np.zeros(1 if name == "categorical" else 2)
    if name.startswith("hierarchical"):  # continuous, so that there is no rounding term
        values = np.random.default_rng(0).normal(size=values.shape)
    if has_missing:
        values[1, 0] = values[3] = values[8, -1] = np.nan
    return [values[:5], values[5:]]


def compute_hdp_z_scores(name, has_missing=False, split_merge=False, **options):
    model = bnp.HDP(FAMILIES[name], 5, **CONCENTRATIONS)
    data = bnp.Groups(build_template_data(name, has_missing))
    sampler = bnp.infer.BlockedGibbs(model, split_merge=split_merge).get_sampler(data)
    return compute_geweke_z_scores(model, data, replace_block_size(sampler, data, 4), **options)


def compute_hmm_z_scores(
    name,
    has_missing=False,
    kernel=bnp.infer.BlockedGibbs,
    max_components=4,
    gamma=CONCENTRATIONS["gamma"],
):
    priors = CONCENTRATIONS | {"kappa": dist.Gamma(2.0, 0.7), "gamma": gamma}
    model = bnp.HDPHMM(FAMILIES[name], max_components, **priors)
    data = bnp.Sequences(build_template_data(name, has_missing))
    return compute_geweke_z_scores(model, data, kernel(model, split_merge=False).get_sampler(data))


# Split-merge reads a family's marginal likelihood, so one case per implementation enables it.
@pytest.mark.parametrize(
    ("name", "has_missing", "split_merge"),
    [
        pytest.param("categorical", False, True, marks=pytest.mark.both_paths),
        ("normal", True, False),
        ("diagonal", False, False),
        ("hierarchical normal", False, True),
        pytest.param("hierarchical normal", True, False, marks=pytest.mark.gpu_path),
        ("hierarchical diagonal", True, True),
    ],
)
def test_hdp_preserves_the_joint_distribution(name, has_missing, split_merge):
    z_scores = compute_hdp_z_scores(name, has_missing, split_merge)
    assert {"alpha", "gamma", *FAMILIES[name].priors()} <= set(z_scores)
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE, z_scores


@pytest.mark.parametrize(
    ("name", "has_missing"),
    [
        ("categorical", False),
        ("autoregressive", True),
        ("hierarchical autoregressive", False),
    ],
)
def test_hmm_preserves_the_joint_distribution(name, has_missing):
    z_scores = compute_hmm_z_scores(name, has_missing)
    assert {"alpha", "gamma", "kappa", *FAMILIES[name].priors()} <= set(z_scores)
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE, z_scores


@pytest.mark.gpu_path
def test_beam_sampler_preserves_the_joint_distribution():
    # Nine steps cannot overflow 14 slots, and at this gamma the model's truncation loses under 1e-3.
    z_scores = compute_hmm_z_scores(
        "poisson", kernel=bnp.infer.Slice, max_components=14, gamma=dist.Uniform(0.3, 1.5)
    )
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE, z_scores


@pytest.mark.cpu_path
def test_hdp_fails_with_a_miscounted_alpha_update(monkeypatch):
    original = assignments_base.build_crp_log_ratio
    monkeypatch.setattr(
        assignments_base, "build_crp_log_ratio", lambda num_tables, *args: original(num_tables - 1, *args)
    )
    assert get_max_abs_z_score(compute_hdp_z_scores("categorical")) > 3 * MAX_Z_SCORE


@pytest.mark.cpu_path
def test_the_hierarchical_prior_fails_with_miscounted_components(monkeypatch):
    original = regression.ComponentStatistics
    monkeypatch.setattr(regression, "ComponentStatistics", lambda count, *rest: original(1.05 * count, *rest))
    assert get_max_abs_z_score(compute_hdp_z_scores("hierarchical normal", num_chains=1000)) > 2 * MAX_Z_SCORE


@pytest.mark.cpu_path
def test_hmm_fails_with_table_counts_that_omit_kappa(monkeypatch):
    original = markov.sample_crp_table_counts
    monkeypatch.setattr(
        markov,
        "sample_crp_table_counts",
        lambda key, n, weight, capacity, _: original(key, n, weight, capacity),
    )
    assert get_max_abs_z_score(compute_hmm_z_scores("categorical")) > 2 * MAX_Z_SCORE
