"""User-defined families, under the library's models and kernels."""

import numpy as np
import numpyro.distributions as dist
import pytest

import bnp_jax as bnp
from bnp_jax.families import custom
from tests.replicas import MAX_Z_SCORE, compute_geweke_z_scores, get_max_abs_z_score

CONCENTRATIONS = {"alpha": dist.LogNormal(0.5, 0.7), "gamma": dist.Gamma(3.0, 2.0)}


class GammaFamily(bnp.families.Custom):
    prior_median: float = 1.0

    def parameters(self):
        return {"alpha": dist.LogNormal(2.0, 1.0), "mean": dist.LogNormal(np.log(self.prior_median), 2.0)}

    def distribution(self, alpha, mean):
        return dist.Gamma(alpha, alpha / mean)


class LaplaceFamily(bnp.families.Custom):
    def parameters(self):
        return {"loc": dist.Normal().expand([2]), "scale": dist.Gamma(3.0, 4.0)}

    def distribution(self, loc, scale):
        return dist.Laplace(loc, scale)


class VectorNormalFamily(LaplaceFamily):
    def distribution(self, loc, scale):
        return dist.Normal(loc, scale).to_event(1)


class CategoricalFamily(bnp.families.Custom):
    def parameters(self):
        return {"probs": dist.Dirichlet(np.ones(3))}

    def distribution(self, probs):
        return dist.Categorical(probs)


def compute_z_scores(model, container, has_partial_items=True):
    values = np.arange(9.0)[:, None] % 3 + np.zeros(2)
    values[1, : 1 if has_partial_items else 2] = values[3] = np.nan
    data = container([values[:5], values[5:]])
    return compute_geweke_z_scores(
        model, data, bnp.infer.BlockedGibbs(model).get_sampler(data), num_chains=2000
    )


@pytest.mark.exact
def test_geweke_in_an_hdp():
    z_scores = compute_z_scores(bnp.HDP(LaplaceFamily(), 4, **CONCENTRATIONS), bnp.Groups)
    assert "parameter 1, last" in z_scores
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE, z_scores


@pytest.mark.exact
@pytest.mark.parametrize("family", [VectorNormalFamily(), CategoricalFamily()], ids=["vector", "discrete"])
def test_geweke_in_an_hmm(family):
    z_scores = compute_z_scores(
        bnp.HDPHMM(family, 4, kappa=2.0, **CONCENTRATIONS), bnp.Sequences, has_partial_items=False
    )
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE, z_scores


@pytest.mark.exact
def test_geweke_fails_without_the_jacobian(monkeypatch):
    class ExpWithoutJacobian(dist.transforms.ExpTransform):
        def log_abs_det_jacobian(self, x, y, intermediates=None):
            return 0 * x

    original = custom.biject_to
    positive = dist.constraints.positive
    monkeypatch.setattr(
        custom,
        "biject_to",
        lambda support: ExpWithoutJacobian() if support == positive else original(support),
    )
    monkeypatch.setattr(
        LaplaceFamily, "parameters", lambda _: {"loc": dist.Normal().expand([2]), "scale": dist.LogNormal()}
    )
    assert (
        get_max_abs_z_score(compute_z_scores(bnp.HDP(LaplaceFamily(), 4, **CONCENTRATIONS), bnp.Groups))
        > 2 * MAX_Z_SCORE
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (bnp.HDP, "gibbs"),
        (bnp.HDPHMM, "slice"),
        (bnp.MNRM, "gibbs"),
        (bnp.TNRM, "gibbs"),
        (bnp.HDP, "marginal"),
    ],
)
def test_every_model_recovers_the_components(model, kernel, tmp_path):
    rng, means = np.random.default_rng(0), np.array([100.0, 1000.0])
    durations = [rng.gamma(20, np.repeat(means, counts) / 20) for counts in ([100, 20], [60, 60], [80, 40])]
    data = bnp.Sequences(durations) if model is bnp.HDPHMM else bnp.Groups(durations, times=[1, 2, 3])
    fit = bnp.sample(
        model(GammaFamily(300.0), 12),
        data,
        kernel=kernel,
        num_warmup=300,
        num_samples=100,
        num_chains=1,
        progress_bar=False,
    )
    np.testing.assert_allclose(fit.components["mean"][:2], means, 0.1)
    assert fit.components["share"][:2].sum() > 0.9
    assert np.isfinite(fit.score(data))
    fit.save(tmp_path / "fit.nc")
    assert bnp.load(tmp_path / "fit.nc", model=model(GammaFamily(300.0), 12)).components.equals(
        fit.components
    )


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        (GammaFamily(), [1.0, np.nan, -2.0], "support, but .* is -2"),
        (LaplaceFamily(), np.zeros((4, 3)), r"shape \(2,\), but the data has 3 channels"),
        (VectorNormalFamily(), [[0.0, np.nan], [1.0, 2.0]], "all its channels or none"),
    ],
)
def test_invalid_data_is_rejected(family, values, message):
    with pytest.raises(ValueError, match=message):
        bnp.sample(bnp.HDP(family), bnp.Groups([np.array(values)]))


class BetaFamily(bnp.families.Custom):
    def parameters(self):
        return {"first": dist.LogNormal(), "second": dist.LogNormal()}

    def distribution(self, first, second):
        return dist.Beta(first, second)


class DirichletFamily(bnp.families.Custom):
    def parameters(self):
        return {"concentration": dist.LogNormal().expand([2])}

    def distribution(self, concentration):
        return dist.Dirichlet(concentration)


@pytest.mark.parametrize(
    ("family", "row"),
    [
        (BetaFamily(), [0.0, 0.5]),
        (BetaFamily(), [1.0, 0.5]),
        (BetaFamily(), [1 - 1e-12, 0.5]),
        (DirichletFamily(), [0.0, 1.0]),
    ],
    ids=["zero", "one", "one in float32", "multivariate"],
)
def test_a_value_without_a_finite_density_is_rejected(family, row):
    values = np.full((40_000, 2), 0.5)
    values[3], values[39_000] = np.nan, row
    with pytest.raises(ValueError, match=f"log density is finite, but .*row 39,?000, .* is {row[0]:g}$"):
        bnp.sample(bnp.HDP(family), bnp.Groups([values]))


def test_a_constant_channel_of_a_continuous_family_has_no_effect_on_the_likelihood():
    def compute_log_likelihood(family, values):
        emission = family.bind(data := bnp.Groups(values))
        return emission.log_likelihood(emission.blank(3), emission.rows(data))(np.arange(len(values)))

    values = np.array([[1.0], [2], [2]])
    extended = np.hstack([values, np.full((3, 1), 2.0)])
    np.testing.assert_allclose(
        compute_log_likelihood(GammaFamily(), extended),
        compute_log_likelihood(GammaFamily(), values),
        rtol=1e-6,
    )
    # A discrete distribution gives a constant channel a finite probability, so that channel still counts.
    assert (
        compute_log_likelihood(CategoricalFamily(), extended)
        < compute_log_likelihood(CategoricalFamily(), values)
    ).all()
