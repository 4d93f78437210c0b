"""The three kernels of MNRM, TNRM and the HDP against enumerated posteriors, without split-merge."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.assignments import marginal
from bnp_jax.infer import BlockedGibbs, Marginal, Slice
from bnp_jax.measures import truncated_nrm, untruncated_nrm
from tests import dependent_oracles as exact
from tests import oracles
from tests.replicas import MAX_Z_SCORE, compute_partition_z_scores, get_max_abs_z_score, replace_block_size

CORPUS = bnp.Corpus.from_tokens(oracles.DOCUMENTS, times=[1, 2])
CATEGORICAL = bnp.families.Categorical(0.5)
MODELS = {"mixed": bnp.MNRM, "thinned": bnp.TNRM}
gpu_path = pytest.mark.gpu_path


def compute_z_score(kernel, model, expected, **options):
    sampler = replace_block_size(kernel(model, split_merge=False).get_sampler(CORPUS), CORPUS, 3)
    return get_max_abs_z_score(
        compute_partition_z_scores(
            sampler, expected, **{"num_chains": 400, "num_warmup": 60, "num_samples": 80} | options
        )
    )


def build_reference_model(kind, max_components, layer="dp", **settings):
    settings |= {} if layer == "flat" else {"alpha": 1.5}
    return MODELS[kind](
        CATEGORICAL,
        max_components,
        mass=exact.MASS,
        sigma=exact.SIGMA,
        q=exact.Q[kind],
        layer=layer,
        **settings,
    )


def compute_reference_posterior(kind, max_blocks=None, **layer_options):
    return exact.compute_posterior(
        exact.build_two_document_prior(exact.build_top_level_eppf(kind), **layer_options), max_blocks
    )


def compute_hdp_posterior(eppf, max_blocks=None):
    return exact.compute_posterior(oracles.build_hdp_prior([0, 0, 0, 1, 1], eppf, 1.5), max_blocks)[0]


@pytest.mark.parametrize(
    ("kind", "log_evidence", "blocks", "blocks_given_three", "tie_probability"),
    [("mixed", -5.905876, 3.25173, 2.67124, 0.125459), ("thinned", -5.904338, 3.25901, 2.67370, 0.105302)],
)
def test_oracles_match_reference_values(kind, log_evidence, blocks, blocks_given_three, tie_probability):
    prior = exact.build_two_document_prior(exact.build_top_level_eppf(kind))
    assert sum(map(prior, oracles.list_partitions(5))) == pytest.approx(1, abs=1e-8)
    assert exact.compute_posterior(prior)[1] == pytest.approx(log_evidence, abs=1e-6)
    assert oracles.compute_expected_blocks(exact.compute_posterior(prior)[0]) == pytest.approx(
        blocks, abs=1e-5
    )
    assert oracles.compute_expected_blocks(exact.compute_posterior(prior, 3)[0]) == pytest.approx(
        blocks_given_three, abs=1e-5
    )
    assert exact.build_top_level_eppf(kind)([[1], [1]]) == pytest.approx(tie_probability, abs=1e-6)


@pytest.mark.parametrize("kind", [pytest.param("mixed", marks=gpu_path), "thinned"])
@pytest.mark.exact
def test_gibbs_matches_the_finite_model(kind):
    assert (
        compute_z_score(
            BlockedGibbs,
            build_reference_model(kind, 6),
            exact.compute_posterior(exact.simulate_finite_prior(kind))[0],
        )
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.exact
def test_gibbs_with_many_slots_matches_the_untruncated_model(kind):
    assert (
        compute_z_score(
            BlockedGibbs,
            build_reference_model(kind, 400),
            compute_reference_posterior(kind)[0],
            num_chains=100,
            num_samples=100,
        )
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize(
    ("kernel", "kind", "max_components"),
    [
        (Slice, "mixed", 3),
        (Slice, "thinned", 3),
        (Marginal, "thinned", 5),
        (Marginal, "mixed", 3),
        pytest.param(Slice, "thinned", 8, marks=gpu_path),
    ],
)
@pytest.mark.exact
def test_untruncated_kernels_match_enumeration(kernel, kind, max_components):
    # A thinned measure under the slice kernel converges with a time constant of about 55 sweeps.
    num_warmup = 300 if (kernel, kind) == (Slice, "thinned") else 60
    expected = compute_reference_posterior(kind, max_components)[0]
    assert (
        compute_z_score(kernel, build_reference_model(kind, max_components), expected, num_warmup=num_warmup)
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize(("kernel", "max_components"), [(Slice, 3), (Marginal, 5)])
@pytest.mark.exact
def test_untruncated_hdp_matches_enumeration(kernel, max_components):
    model = bnp.HDP(CATEGORICAL, max_components, alpha=1.5, gamma=1.5)
    assert (
        compute_z_score(kernel, model, compute_hdp_posterior(oracles.build_dp_eppf(1.5), max_components))
        < MAX_Z_SCORE
    )


@pytest.mark.exact
def test_sigma_zero_with_one_region_is_the_truncated_hdp():
    model = bnp.MNRM(CATEGORICAL, 4, num_regions=1, mass=1.5, sigma=0.0, alpha=1.5)
    assert (
        compute_z_score(BlockedGibbs, model, compute_hdp_posterior(oracles.build_truncated_dp_eppf(1.5, 4)))
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize(
    ("kernel", "layer"),
    [
        pytest.param(Slice, "ngg", marks=pytest.mark.both_paths),
        (Marginal, "ngg"),
        (Slice, "flat"),
        (Marginal, "flat"),
    ],
)
@pytest.mark.exact
def test_ngg_and_flat_layers_match_enumeration(kernel, layer):
    layer_options = {"group_sigma": 0.4} if layer == "ngg" else {}
    expected, _ = compute_reference_posterior("mixed", 4, layer=layer, **layer_options)
    assert (
        compute_z_score(kernel, build_reference_model("mixed", 4, layer, **layer_options), expected)
        < MAX_Z_SCORE
    )


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.exact
def test_slice_fails_without_freezing(kind, monkeypatch):
    def activate_all_slots(*args, original=untruncated_nrm.SliceNRM._sample_unoccupied_atoms):
        weights = original(*args)
        return weights._replace(is_active=jnp.ones_like(weights.is_active))

    monkeypatch.setattr(untruncated_nrm.SliceNRM, "_sample_unoccupied_atoms", activate_all_slots)
    assert (
        compute_z_score(Slice, build_reference_model(kind, 3), compute_reference_posterior(kind, 3)[0])
        > 3 * MAX_Z_SCORE
    )


@pytest.mark.exact
def test_gibbs_fails_with_swaps_that_ignore_the_atom_indices(monkeypatch):
    monkeypatch.setattr(
        truncated_nrm.TruncatedNRM,
        "_compute_log_evidence",
        lambda self, atoms, *_: jnp.zeros(self.max_components),
    )
    expected, _ = exact.compute_posterior(exact.simulate_finite_prior("mixed"))
    assert compute_z_score(BlockedGibbs, build_reference_model("mixed", 6), expected) > 2 * MAX_Z_SCORE


def test_marginal_fails_if_each_empty_slot_gets_the_total_new_atom_weight(monkeypatch):
    def sample_with_inflated_weight(
        self, key, assignments, weights, hyperparameters, original=marginal.MarginalSampler.sample_labels
    ):
        predictive = weights.predictive._replace(
            log_new=weights.predictive.log_new
            + jnp.log(self.max_components - (self.count_slot_items(assignments) > 0).sum() + 1)
        )
        return original(self, key, assignments, weights._replace(predictive=predictive), hyperparameters)

    monkeypatch.setattr(marginal.MarginalSampler, "sample_labels", sample_with_inflated_weight)
    model = bnp.HDP(CATEGORICAL, 5, alpha=1.5, gamma=1.5)
    assert (
        compute_z_score(Marginal, model, compute_hdp_posterior(oracles.build_dp_eppf(1.5))) > 3 * MAX_Z_SCORE
    )


def test_the_unoccupied_thinned_atoms_have_the_exact_mean_mass_under_large_tilts():
    # The tilts far exceed the last sampled atom's arrival time, so most of the mass is in the gamma tail.
    q, u, mass, sigma, num_draws = np.array([0.1, 0.6]), np.array([1000.0, 300.0]), 20.0, 0.25, 4000
    patterns = np.array(list(itertools.product([0, 1], repeat=2)))
    expected = mass * (np.where(patterns, q, 1 - q).prod(1) * (1 + patterns @ u) ** (sigma - 1)) @ patterns
    model = bnp.TNRM(CATEGORICAL, 3, num_regions=1, mass=mass, sigma=sigma, q=q[None])
    measure = Slice(model).get_sampler(CORPUS).measure
    atoms = measure.init_weights().atoms._replace(log_u=jnp.log(u))

    def sample_totals(key):
        weights = measure._sample_unoccupied_atoms(key, atoms, {"mass": mass, "sigma": sigma}, jnp.zeros(3))
        return jnp.exp(weights.atoms.log_totals)

    totals = np.asarray(
        jax.jit(jax.vmap(sample_totals))(jax.random.split(jax.random.key(0), num_draws)), float
    )
    assert get_max_abs_z_score((totals.mean(0) - expected) / totals.std(0) * num_draws**0.5) < MAX_Z_SCORE
