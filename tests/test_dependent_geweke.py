"""Joint-distribution tests of mass, sigma, q, the thinning patterns and the group layers."""

import numpy as np
import numpyro.distributions as dist
import pytest

import bnp_jax as bnp
from bnp_jax.infer import BlockedGibbs, Marginal, Slice
from bnp_jax.measures import atoms
from tests.replicas import MAX_Z_SCORE, compute_geweke_z_scores, get_max_abs_z_score

DATA = bnp.Groups([np.arange(3), np.arange(2), np.arange(3)], times=[0, 1, 3])
FAMILY = bnp.families.Poisson(2.0, mean=1.0)
SMOOTH = bnp.Smooth(dist.LogNormal(0.5, 0.5), dist.Uniform(0.7, 1.7))
INDEPENDENT = {bnp.MNRM: dist.Gamma(1.0, 1.0), bnp.TNRM: dist.Beta(1.0, 1.5)}
pytestmark = pytest.mark.exact


def compute_z_scores(kernel, model_type, q, layer):
    # The untruncated kernels are compared with a finite model whose remainders have about 1% of the mass.
    is_finite = kernel is BlockedGibbs
    settings = {
        "mass": dist.Gamma(4.0, np.array([3.0, 6.0])) if is_finite else dist.Uniform(0.3, 1.2),
        "sigma": dist.Uniform(0.0, 0.7 if is_finite else 0.3),
        "q": SMOOTH if q == "smooth" else INDEPENDENT[model_type],
    }
    settings |= {} if layer == "flat" else {"alpha": dist.LogNormal(0.5, 0.5)}
    settings |= {"group_sigma": dist.Beta(3.0, 5.0)} if layer == "ngg" else {}
    # One finite TNRM has scaled remainders and the other thinned ones.
    settings |= {"remainders": "scaled"} if model_type is bnp.TNRM and layer == "ngg" else {}
    model = model_type(FAMILY, 7 if is_finite else 32, num_regions=2, layer=layer, **settings)
    max_components = 7 if is_finite else 10
    sampler = kernel(model.replace(max_components=max_components), split_merge=False).get_sampler(DATA)
    return compute_geweke_z_scores(
        model, DATA, sampler, num_chains=1000 if q == "smooth" else 1500, num_rounds=30
    )


@pytest.mark.parametrize(
    ("kernel", "model_type", "q", "layer"),
    [
        (BlockedGibbs, bnp.MNRM, "smooth", "dp"),
        (BlockedGibbs, bnp.TNRM, "independent", "ngg"),
        (BlockedGibbs, bnp.TNRM, "smooth", "flat"),
        (Slice, bnp.MNRM, "independent", "flat"),
        pytest.param(Slice, bnp.TNRM, "smooth", "dp", marks=pytest.mark.gpu_path),
        (Marginal, bnp.MNRM, "smooth", "ngg"),
    ],
)
def test_dependent_models_preserve_the_joint_distribution(kernel, model_type, q, layer):
    z_scores = compute_z_scores(kernel, model_type, q, layer)
    assert {"mass", "sigma", "first item's q"} <= set(z_scores)
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE, z_scores


def test_geweke_fails_with_patterns_that_ignore_the_exposure(monkeypatch):
    monkeypatch.setattr(atoms, "_compute_exposure", lambda log_exposure: 0 * log_exposure)
    assert (
        get_max_abs_z_score(compute_z_scores(BlockedGibbs, bnp.TNRM, "independent", "flat")) > 2 * MAX_Z_SCORE
    )
