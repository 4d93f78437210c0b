"""Initial component counts, growth of `max_components`, and updating a fit with new data."""

import numpy as np
import pandas as pd
import pytest

import bnp_jax as bnp
from bnp_jax.data.joining import join_data
from bnp_jax.families.poisson import PoissonEmission
from bnp_jax.infer.running import capacity, update
from tests import planted

NO_PROGRESS = {"progress_bar": False}
SHORT_RUN = {"num_warmup": 100, "num_samples": 20, "num_chains": 1, "split_merge": False} | NO_PROGRESS
WORDS = [f"{'abcdef'[w // 20]}{w % 20}" for w in range(120)]  # the letter names the planted topic


@pytest.fixture(scope="module")
def many_rates():
    """Counts from 36 well-separated rates: more than the default `max_components` of 32."""
    rates = 100 * np.arange(1, 37).repeat(10) ** 2
    return bnp.Groups(np.random.default_rng(0).poisson(rates))


def test_default_init_components_are_dispersed():
    assert capacity.resolve_init_components(None, 4, 128, 512) == (90, 57, 36, 22)
    assert capacity.resolve_init_components(None, 1, 128, 512) == (90,)
    assert capacity.resolve_init_components(None, 2, 1, 1) == (1, 1)
    with pytest.raises(ValueError, match="3 entries, but there are 2 chains"):
        capacity.resolve_init_components([1, 10, 50], 2, 128, 512)


def test_growth_preserves_num_regions_and_stops_at_max_capacity(many_rates):
    model = bnp.MNRM(bnp.families.Poisson())
    assert capacity.ensure_capacity(model, many_rates, 28, 256) is model
    resized_models = [capacity.ensure_capacity(model, many_rates, count, 256) for count in (29, 256)]
    assert [(m.max_components, m.num_regions) for m in resized_models] == [(64, 8), (256, 8)]


def test_max_components_grows_until_the_fit_is_not_truncated(many_rates, tmp_path):
    model = bnp.HDP(bnp.families.Poisson())
    fit = bnp.sample(model, many_rates, init_components=28, **SHORT_RUN | {"num_warmup": 400})
    assert (fit.model.max_components, fit.run.is_truncated) == (64, False)
    assert fit.trace["num_components"].min() > 32
    fit.save(tmp_path / "fit.nc")
    assert bnp.load(tmp_path / "fit.nc", model=model).components.identical(fit.components)


def test_init_components_may_exceed_the_default_max_components(many_rates):
    fit = bnp.sample(bnp.HDP(bnp.families.Poisson()), many_rates, init_components=[50], **SHORT_RUN)
    assert (fit.run.max_components, fit.run.settings.init_components) == (64, (50,))


def test_check_size_error_limits_max_capacity(many_rates, monkeypatch):
    def check_size(self, rows, size):
        if size > 32:
            raise ValueError("too large")

    monkeypatch.setattr(PoissonEmission, "check_size", check_size)
    with pytest.warns(UserWarning, match="of the 32 slots are in use.*lower bound"):
        fit = bnp.sample(
            bnp.HDP(bnp.families.Poisson()), many_rates, init_components=28, **SHORT_RUN | {"num_warmup": 400}
        )
    assert (fit.run.settings.max_capacity, fit.run.is_truncated) == (32, True)


@pytest.mark.long
def test_three_slots_for_five_topics_are_reported_as_truncated():
    with pytest.warns(UserWarning, match="3 of the 3 slots are in use.*lower bound"):
        fit = bnp.sample(
            bnp.HDP(bnp.families.Categorical(), 3), planted.generate_disjoint_topics()[0], **SHORT_RUN
        )
    assert (fit.run.max_components, fit.run.is_truncated) == (3, True)


def join_pair(fitted, new_data):
    return join_data(fitted, new_data)[0]


def test_joined_data_keeps_old_codes_and_adds_new_words():
    first = bnp.Corpus.from_tokens([["b", "d"], []], times=pd.to_datetime(["2001", "2002"]))
    joined = join_pair(first, bnp.Corpus.from_tokens([["d", "a"]], times=pd.to_datetime(["2003"])))
    assert joined.vocabulary.tolist() == ["b", "d", "a"]
    assert (joined.values.tolist(), joined.lengths.tolist()) == ([0, 1, 1, 2], [2, 0, 2])
    assert joined.ids.tolist() == [0, 1, 2]
    assert pd.DatetimeIndex(joined.times).year.tolist() == [2001, 2002, 2003]
    assert join_pair(bnp.Sequences(["ab"]), bnp.Sequences(["ca"])).values.ravel().tolist() == [0, 1, 2, 0]
    frame = pd.DataFrame({"x": [1.0], "y": [2.0]})
    assert join_pair(bnp.Groups(frame), bnp.Groups(frame[["y", "x"]])).values.tolist() == [[1, 2], [1, 2]]

    corpus_with_ids = bnp.Corpus.from_tokens({"p": ["a"]})
    with pytest.raises(ValueError, match="document 'p' is already in the fitted data"):
        join_pair(corpus_with_ids, corpus_with_ids)
    with pytest.raises(ValueError, match=r"both.*have times"):
        join_pair(first, corpus_with_ids)
    with pytest.raises(TypeError, match="must be a Corpus too"):
        join_pair(corpus_with_ids, bnp.Groups(frame))


def test_new_items_are_matched_to_similar_old_items():
    rng = np.random.default_rng(0)
    words = bnp.Corpus.from_tokens([["b", "d", "b"], ["d", "a", "c", "b"]])
    assert update._find_similar_items(words.values, words.vocabulary, 3, rng).tolist() in (
        [1, -1, -1, 0],
        [1, -1, -1, 2],
    )
    rows = bnp.Groups(np.array([0, 1, 10, 11, 10.9, 50, 0.2, np.nan]))
    assert update._find_similar_items(rows.values, None, 4, rng).tolist() == [3, -1, 0, -1]


def test_update_preserves_component_indices(tmp_path):
    # The first data has the shape of `many_rates`, so only the update compiles.
    rng = np.random.default_rng(0)
    old_data = bnp.Groups(rng.poisson(np.repeat([100, 400, 900], [180, 120, 60])))
    old_fit = bnp.sample(bnp.HDP(bnp.families.Poisson()), old_data, init_components=3, **SHORT_RUN)
    new_data = bnp.Groups(rng.poisson(np.repeat([900, 1600], [200, 400])))
    old_fit.update(new_data, num_warmup=100, num_samples=20, **NO_PROGRESS).save(tmp_path / "fit.nc")
    new_components = bnp.load(tmp_path / "fit.nc").components
    np.testing.assert_allclose(old_fit.components["rate"].values[:3, 0], [100, 400, 900], rtol=0.03)
    np.testing.assert_allclose(new_components["rate"].values[:3, 0], [100, 400, 900], rtol=0.03)
    new_index = int(new_components["share"].argmax("component"))
    assert new_index not in old_fit.labels()[0]
    assert new_components["rate"][new_index].item() == pytest.approx(1600, rel=0.01)


@pytest.mark.defaults
def test_an_update_continues_a_sequence_and_its_forecast():
    rng = np.random.default_rng(0)
    levels = {"a": np.repeat([0.0, 5, 0, 5], [40, 20, 40, 20]), "b": np.repeat([5.0, 0, 10], [20, 80, 20])}
    data = bnp.Sequences({name: rng.normal(level, 0.3) for name, level in levels.items()})
    old_fit = bnp.sample(bnp.HDPHMM(bnp.families.Normal(), 8), data, **SHORT_RUN)
    new_fit = old_fit.update(
        bnp.Sequences({"a": rng.normal(10, 0.3, 10)}), num_warmup=100, num_samples=20, **NO_PROGRESS
    )
    assert (new_fit.data.ids.tolist(), new_fit.data.lengths.tolist()) == (["a", "b"], [130, 120])
    assert (new_fit.labels()[0][:120] == old_fit.labels()[0]).mean() > 0.95
    assert (new_fit.labels()[1] == old_fit.labels()[1]).mean() > 0.95
    assert new_fit.forecast(1)["obs"].sel(sequence="a").median().item() == pytest.approx(10, abs=0.3)


def generate_period_corpus(rng, periods, num_topics):
    """Generate 30 documents per period from `num_topics` topics, of which the last is the most frequent."""
    weights = rng.dirichlet(np.linspace(0.2, 0.6, num_topics), 30 * len(periods))
    counts = rng.multinomial(60, weights @ np.kron(np.eye(num_topics), np.full(20, 0.05)))
    return bnp.Corpus.from_counts(counts, vocabulary=WORDS[: 20 * num_topics], times=np.repeat(periods, 30))


def get_topic_indices(fit, letters):
    weighted = fit.components["probs"] * fit.components["share"]
    return [int(weighted.sel(word=f"{letter}0").argmax("component")) for letter in letters]


@pytest.mark.long
@pytest.mark.parametrize("model_class", [bnp.MNRM, bnp.TNRM, bnp.HDP])
def test_update_with_a_new_period_adds_a_topic_and_preserves_indices(model_class, tmp_path):
    rng, options = np.random.default_rng(0), {"num_warmup": 300, "num_samples": 40} | NO_PROGRESS
    old_fit = bnp.sample(
        model_class(bnp.families.Categorical(), 24),
        generate_period_corpus(rng, range(8), 5),
        num_chains=2,
        **options,
    )
    assert sorted(get_topic_indices(old_fit, "abcde")) == list(range(5))
    new_fit = old_fit.update(generate_period_corpus(rng, [8], 6), **options)
    assert get_topic_indices(new_fit, "abcde") == get_topic_indices(old_fit, "abcde")
    (new_index,) = get_topic_indices(new_fit, "f")
    assert new_index not in np.concatenate(old_fit.labels())
    assert new_fit.components["probs"][new_index, 100:].sum() > 0.9
    assert (new_fit.components["share"] > 0.01).sum() == 6
    if model_class is not bnp.HDP:
        assert (
            new_fit.weights.sel(time=8)[new_index]
            > 3 * new_fit.weights.sel(time=slice(0, 6))[:, new_index].max()
        )
    new_fit.save(tmp_path / "fit.nc")
    assert get_topic_indices(
        bnp.load(tmp_path / "fit.nc").extend(10, **NO_PROGRESS), "abcdef"
    ) == get_topic_indices(new_fit, "abcdef")


@pytest.mark.long
@pytest.mark.parametrize(("model_class", "container"), [(bnp.HDP, bnp.Groups), (bnp.HDPHMM, bnp.Sequences)])
def test_indices_are_preserved_when_a_new_component_is_the_largest(model_class, container):
    rng = np.random.default_rng(0)
    first, second = planted.sample_path(rng, 600, 3, 20), np.minimum(planted.sample_path(rng, 1200, 8, 20), 3)
    data = [container([10.0 * states + rng.normal(size=len(states))]) for states in (first, second)]
    old_fit = bnp.sample(model_class(bnp.families.Normal(), 16), data[0], num_samples=50, **NO_PROGRESS)
    new_components = old_fit.update(data[1], num_samples=50, **NO_PROGRESS).components
    np.testing.assert_allclose(new_components["mean"][:3], old_fit.components["mean"][:3], atol=0.5)
    assert new_components["mean"][int(new_components["share"].argmax("component"))].item() == pytest.approx(
        30, abs=0.5
    )
    # Any fit to this data, updated or not, retains a cluster with a share of about 1% for many sweeps.
    assert (new_components["share"] > 0.05).sum() == 4
