"""Variational fits: agreement with exact posteriors, and recovery of planted structure."""

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from jax.scipy.special import gammaln
from scipy import stats

import bnp_jax as bnp
from bnp_jax.distributions import markov
from bnp_jax.families import AutoRegressive, Categorical, Custom, Normal, Poisson
from bnp_jax.infer.variational.batches import GroupBatches, ItemBatches
from bnp_jax.infer.variational.windows import WindowBatches
from tests import planted

long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("ignore:.*slots are in use")


class NormalLocation(Custom):
    def parameters(self):
        return {"loc": dist.Normal(0.0, 10.0)}

    def distribution(self, loc):
        return dist.Normal(loc, 1.0)


def run_svi(model, data, **options):
    return bnp.svi(model, data, progress_bar=False, **options)


def count_sizeable(fit):
    return int((fit.components["share"] > 0.01).sum())


def get_draw_parameters(fit):
    return [draw.parameters for draw in fit.run.draws[0]]


def test_one_slot_gives_the_conjugate_posterior():
    counts = np.random.default_rng(0).poisson(3.0, 40)
    model = bnp.HDP(Poisson(shape=20.0, mean=10.0), 1, gamma=1.0)
    posterior = stats.gamma(20 + counts.sum(), scale=1 / (2 + 40))
    fit = run_svi(model, bnp.Groups(counts), num_steps=400, batch_size=10, num_samples=1000)
    rates = np.exp([draw.components[0, 0] for draw in get_draw_parameters(fit)])
    assert rates.mean() == pytest.approx(posterior.mean(), abs=4 * posterior.std() / 1000**0.5)
    assert rates.std() == pytest.approx(posterior.std(), rel=4 / 2000**0.5)


def test_one_slot_of_a_custom_family_gives_the_normal_posterior():
    values = np.random.default_rng(0).normal(4.0, 1.0, 100)
    fit = run_svi(bnp.HDP(NormalLocation(), 1, gamma=1.0), bnp.Groups(values), num_steps=2000, batch_size=50)
    loc_draws = np.array([draw.components["loc"][0] for draw in get_draw_parameters(fit)])
    assert loc_draws.mean() == pytest.approx(values.sum() / 100.01, abs=4 * 0.1 / 50**0.5)
    assert loc_draws.std() == pytest.approx(0.1, rel=0.3)


@pytest.mark.parametrize("is_layered", [True, False])
def test_batch_gradients_average_to_the_exact_gradient(is_layered):
    rng = np.random.default_rng(0)
    data = bnp.Groups([np.zeros(length) for length in (0, 1, 7, 33, 90, 12, 50, 3, 64)])
    time_index, labels = np.arange(9, dtype=np.int32) % 2, rng.choice(3, data.num_items, p=[0.8, 0.18, 0.02])
    counts = np.zeros((9, 3))
    np.add.at(counts, (data.group_index, labels), 1)
    batches = (GroupBatches if is_layered else ItemBatches).from_data(rng, data, time_index, 90)
    assert batches.num_batches == 3
    assert sorted(batches.index[batches.mask]) == list(range(data.num_items))

    def compute_exact_log_prior(logits, alpha):
        weights = jax.nn.softmax(logits)[time_index]
        if not is_layered:
            return (counts * jax.numpy.log(weights)).sum()
        cell_terms = gammaln(alpha * weights + counts) - gammaln(alpha * weights)
        return cell_terms.sum() - (gammaln(alpha + counts.sum(1)) - gammaln(alpha)).sum()

    def estimate_log_prior(logits, alpha):
        def compute_batch_surrogate(batch):
            batch_labels = jax.numpy.asarray(labels)[batch.index]
            return batch.compute_surrogate(batch_labels, jax.nn.log_softmax(logits), {"alpha": alpha}, None)

        return jax.vmap(compute_batch_surrogate)(batches).mean()

    arguments = np.log([[0.2, 0.3, 0.5], [0.9, 0.099, 0.001]]), 2.0
    actual, expected = (
        jax.jit(jax.grad(function, (0, 1)))(*arguments)
        for function in (estimate_log_prior, compute_exact_log_prior)
    )
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_gradient, expected_gradient, rtol=0.01, atol=0.02
        )  # table counts use a series approximation


def test_windows_sample_states_from_the_exact_posterior():
    rng, num_draws = np.random.default_rng(0), 400
    data = bnp.Sequences([np.zeros(length) for length in (300, 1, 0, 290)])
    likelihood, weights = rng.dirichlet(np.ones(3), 591), np.array([[0.7, 0.2, 0.1]])
    rows = np.array([[0.9, 0.1, 0.0], [0.0, 0.8, 0.2], [0.3, 0.0, 0.7]]) * 0.9 + 0.1 * weights
    transition_counts = np.vstack([9 * (rows - 0.1 * weights) / 0.9, np.zeros(3)])
    hyperparameters = {"alpha": 1.0, "kappa": 0.0}
    batches = WindowBatches.from_data(rng, data, 10_000)

    @jax.jit
    def sample_labels(likelihood, weights, transition_counts):
        batch = batches.get_batch(0)
        posterior = batch.compute_local_posterior(
            likelihood[batch.index], weights, hyperparameters, transition_counts
        )
        return jax.vmap(posterior.sample_labels)(jax.random.split(jax.random.key(0), num_draws))

    mask, frequencies = batches.mask[0], np.zeros((591, 3))
    frequencies[batches.index[0][mask]] = np.eye(3)[
        np.asarray(sample_labels(likelihood, weights, transition_counts))[:, mask]
    ].mean(0)
    is_start = np.isin(np.arange(591), data.offsets)
    expected = np.asarray(
        markov.smooth_states(np.log(np.vstack([rows, weights])), np.log(likelihood), is_start)
    )
    assert (
        abs(frequencies - expected) < 4.5 * np.sqrt(expected * (1 - expected) / num_draws) + 2 / num_draws
    ).all()


@pytest.mark.parametrize("family", [Normal(covariance="diagonal"), AutoRegressive(lags=1), Poisson()])
def test_recentred_statistics_equal_recomputed_statistics(family):
    data = bnp.Sequences(np.random.default_rng(0).poisson(5.0, (30, 2)).astype(float))
    emission, labels = family.bind(data), np.arange(30) % 2

    @jax.jit
    def compute_both_statistics(rows):
        reference = emission.blank(2)
        new_reference = jax.tree.map(lambda leaf: leaf + 0.5, reference)
        return emission.recentre_statistics(
            emission.sum_statistics(rows, labels, reference), reference, new_reference
        ), emission.sum_statistics(rows, labels, new_reference)

    for actual, expected in zip(*compute_both_statistics(emission.rows(data)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0.005, atol=1e-3)


@pytest.fixture(scope="module")
def topic_fit():
    return run_svi(bnp.HDP(Categorical(), 16), planted.generate_disjoint_topics()[0], num_steps=200)


def test_topics_are_recovered(topic_fit):
    assert count_sizeable(topic_fit) == 5
    blocks = topic_fit.components["probs"].values[:5].reshape(5, 5, 20).sum(2)
    assert (blocks.max(0) > 0.95).all()
    assert topic_fit.hyperparameters["alpha"] == pytest.approx(1.5, rel=0.25)
    assert topic_fit.run.history[-10:].mean() > topic_fit.run.history[0] + 0.5


def test_the_seed_determines_the_fit(topic_fit):
    same_seed_fit, other_seed_fit = (
        run_svi(topic_fit.model, topic_fit.data, num_steps=200, seed=seed) for seed in (0, 1)
    )
    np.testing.assert_array_equal(same_seed_fit.weights, topic_fit.weights)
    assert not np.array_equal(other_seed_fit.run.history, topic_fit.run.history)


def test_the_fit_is_marked_approximate_and_is_saved_but_cannot_be_extended(topic_fit, tmp_path):
    assert "variational approximation" in str(topic_fit)
    topic_fit.save(tmp_path / "fit.nc")
    loaded = bnp.load(tmp_path / "fit.nc")
    np.testing.assert_array_equal(loaded.components["probs"], topic_fit.components["probs"])
    np.testing.assert_array_equal(loaded.run.history, topic_fit.run.history)
    with pytest.raises(ValueError, match="came from svi"):
        loaded.extend()


def test_states_are_recovered():
    values, true_labels = planted.generate_hmm_data(0, 4000, num_states=5, num_channels=2)
    fit = run_svi(bnp.HDPHMM(Normal(covariance="diagonal"), 16), bnp.Sequences(values), batch_size=1024)
    assert count_sizeable(fit) == 5
    assert planted.compute_accuracy(fit.labels()[0], true_labels) > 0.99
    switch_rate = float((fit.weights / fit.durations).sum())
    assert switch_rate == pytest.approx((np.diff(true_labels) != 0).mean(), rel=0.2)


@pytest.mark.parametrize("model_class", [bnp.MNRM, bnp.TNRM])
def test_transient_topic_is_recovered(model_class):
    corpus, true_shares = planted.generate_dated_topics(0)
    fit = run_svi(model_class(Categorical(), 24), corpus, num_steps=300, batch_size=2048)
    assert count_sizeable(fit) == 5
    component_indices = fit.components["probs"].values[:5].reshape(5, 5, 20).sum(2).argmax(0)
    weights = fit.weights.values[:, component_indices]
    np.testing.assert_array_equal(weights[:, 0] > 0.02, true_shares[:, 0] > 0)
    if model_class is bnp.MNRM:  # a thinned atom has the same jump at every time it is present
        assert abs(weights - true_shares).max() < 0.1


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (bnp.MNRM(Categorical(), layer="ngg"), {}, ValueError, "layer='ngg'"),
        (bnp.TNRM(Categorical(), layer="flat"), {}, ValueError, "own weights"),
        (bnp.HDPHMM(Categorical()), {}, TypeError, "takes Sequences"),
        (bnp.HDP(Categorical(), 5000), {}, ValueError, "up to 4,096 slots"),
        (bnp.HDP, {}, TypeError, "model must be"),
        (bnp.HDP(Categorical()), {"optimizer": optax.adam}, TypeError, "optimizer must be an optax"),
        (bnp.HDP(Categorical()), {"batch_size": 0}, ValueError, "batch_size"),
        (bnp.HDP(Categorical()), {"num_steps": 1.5}, TypeError, "num_steps"),
    ],
)
def test_invalid_arguments_are_rejected(model, options, error, message):
    with pytest.raises(error, match=message):
        run_svi(model, bnp.Corpus.from_tokens([["a", "b"], ["b"]], times=[1, 2]), **options)


@long
def test_a_diverging_optimizer_is_reported(topic_fit):
    with pytest.raises(FloatingPointError, match="smaller learning rate"):
        run_svi(topic_fit.model, topic_fit.data, optimizer=optax.sgd(1e6))


@long
@pytest.mark.parametrize(("num_items", "separation"), [(8000, 5000), (1_000_000, 3), (1_000_000, 6)])
def test_very_narrow_or_very_large_clusters_are_recovered(num_items, separation):
    rng = np.random.default_rng(0)
    shares = [0.6, 0.3, 0.098, 0.002] if separation == 6 else [1 / 3] * 3
    values = rng.normal(separation * rng.choice(len(shares), num_items, p=shares))
    fit = run_svi(bnp.HDP(Normal(covariance="diagonal"), 16), bnp.Groups(values), num_steps=2000)
    components = fit.components.isel(component=fit.components["share"].values > 0.001)
    np.testing.assert_allclose(
        np.sort(components["mean"].values.ravel()), separation * np.arange(len(shares)), atol=0.15
    )
    np.testing.assert_allclose(components["variance"], 1, rtol=0.15)


def generate_clusters(as_counts=False, has_gaps=False):
    values, true_labels = planted.generate_hmm_data(0, 6000, num_states=4, num_channels=2)
    rng = np.random.default_rng(1)
    if as_counts:
        values = rng.poisson(np.array([[2, 30], [30, 2], [30, 30], [90, 90]])[true_labels]).astype(float)
    return np.where(has_gaps & (rng.random(values.shape) < 0.1), np.nan, values), true_labels


def generate_dynamics(has_gaps):
    rng = np.random.default_rng(0)
    true_labels, values = planted.sample_path(rng, 6000, 2, 100), np.zeros(6000)
    for step, state in enumerate(true_labels):
        values[step] = (0.9, -0.9)[state] * values[step - 1] + rng.normal()
    return np.where(has_gaps & (rng.random(6000) < 0.03), np.nan, values), true_labels


def generate_symbols():
    rng = np.random.default_rng(0)
    true_labels = planted.sample_path(rng, 6000, 3, 30)
    return (3 * true_labels + rng.integers(4, size=6000)).astype(float), true_labels


def generate_1d_clusters():
    rng = np.random.default_rng(0)
    true_labels = planted.sample_path(rng, 6000, 3, 20)
    return rng.normal(7.0 * true_labels - 7), true_labels


CASES = {
    "one group": (bnp.HDP(Normal()), generate_clusters, 1),
    "groups with gaps": (bnp.HDP(Normal()), lambda: generate_clusters(has_gaps=True), 100),
    "counts": (bnp.HDP(Poisson()), lambda: generate_clusters(as_counts=True), 100),
    "custom groups": (bnp.HDP(NormalLocation(), 16), generate_1d_clusters, 100),
    "custom states": (bnp.HDPHMM(NormalLocation(), 16), generate_1d_clusters, 10),
    "states with gaps": (bnp.HDPHMM(Normal()), lambda: generate_clusters(has_gaps=True), 10),
    "dynamics with gaps": (bnp.HDPHMM(AutoRegressive(lags=1)), lambda: generate_dynamics(True), 10),
    "symbols": (bnp.HDPHMM(Categorical()), generate_symbols, 10),
    "flat mixed": (bnp.MNRM(Normal(), layer="flat"), generate_clusters, 100),
    "thinned by group": (bnp.TNRM(Normal(), layer="flat", period="group"), generate_clusters, 100),
}


@long
@pytest.mark.parametrize("case", CASES)
def test_structure_is_recovered_and_held_out_score_matches_mcmc(case):
    model, generate_data, num_parts = CASES[case]
    values, true_labels = generate_data()
    if isinstance(model, bnp.HDPHMM):
        train, test = (bnp.Sequences(np.split(half, num_parts // 2)) for half in np.split(values, 2))
    else:
        times = np.arange(max(num_parts // 2, 1)) // 5
        train, test = (bnp.Groups(np.split(half, len(times)), times=times) for half in np.split(values, 2))
    fit = run_svi(model, train, batch_size=1024)
    assert count_sizeable(fit) == true_labels.max() + 1
    assert planted.compute_accuracy(np.concatenate(fit.labels()), true_labels[:3000]) > 0.93
    mcmc_fit = bnp.sample(model, train, num_warmup=300, num_samples=200, num_chains=1, progress_bar=False)
    assert fit.score(test) > mcmc_fit.score(test) - (0.25 if case == "thinned by group" else 0.01)


@long
def test_twenty_topics_held_out_score_matches_mcmc():
    corpus, probs = planted.generate_topics(0)
    model, train, test = bnp.HDP(Categorical(), 64), corpus.take(slice(900)), corpus.take(slice(900, None))
    fit = run_svi(model, train)
    assert count_sizeable(fit) == 20
    assert (abs(fit.components["probs"].values[:, None] - probs).sum(2).min(0) / 2).max() < 0.25
    mcmc_fit = bnp.sample(model, train, num_chains=1, progress_bar=False)
    assert fit.score(test) > mcmc_fit.score(test) - 0.05


@long
@pytest.mark.parametrize("model_class", [bnp.MNRM, bnp.TNRM])
def test_zero_q_excludes_a_region_from_a_time(model_class):
    values, true_labels = generate_1d_clusters()
    data = bnp.Groups(np.split(values, 60), times=np.arange(60) // 30)
    fit = run_svi(model_class(Normal(), 16, q=[[1, 0], [0, 1]]), data, batch_size=1024)
    early, late = np.split(np.concatenate(fit.labels()), 2)
    assert not set(early) & set(late)
    assert planted.compute_accuracy(late, true_labels[3000:]) > 0.99
