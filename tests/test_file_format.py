"""The schema of saved files, migrations from earlier formats, and validation of the `model=` argument."""

import dataclasses
import shutil
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import bnp_jax as bnp
from bnp_jax.core.record import Record
from bnp_jax.families import Normal
from bnp_jax.families.custom import CustomEmission
from bnp_jax.io import files, migrations, read_run, schema, trees, write_run
from bnp_jax.io.defaults import pin_default
from bnp_jax.io.runs import encode_run
from bnp_jax.io.values import decode_value, encode_value
from tests.saved import make
from tests.saved.variants import LOG_NORMAL, VARIANTS, Waits

SAVED_PATHS = sorted(make.SAVED_DIRECTORY.glob("*.nc"))


def read_saved_run(path):
    name = path.name.split(".")[0]
    return read_run(path, VARIANTS[name][0] if name in VARIANTS else None)


def list_library_records(node):
    """Yield the class and field names of every instance of a library class in `node`."""
    if isinstance(node, bnp.data.Data):
        yield type(node), list(node.__getstate__())
        return
    if dataclasses.is_dataclass(node):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    elif hasattr(node, "_fields"):
        fields = node._asdict()
    else:
        fields = dict(enumerate(node)) if isinstance(node, tuple | list) else {}
    if fields and type(node).__module__.startswith("bnp_jax."):
        yield type(node), list(fields)
    for child in fields.values():
        yield from list_library_records(child)


@pytest.mark.parametrize("path", SAVED_PATHS, ids=lambda path: path.name)
def test_saved_file_loads_every_array_and_the_schema_lists_its_fields(path):
    run = read_saved_run(path)
    rewritten = {array.tobytes() for array in encode_run(run)[1].values()}
    assert [
        name for name, array in files.read_file(path)[2].items() if array.tobytes() not in rewritten
    ] == []
    parameters = [draws[0].parameters for draws in run.draws]
    for cls, fields in list_library_records([run.model, run.data, run.settings, run.snapshots, parameters]):
        assert set(fields) <= schema.get_keys(cls).keys(), f"add the fields of {cls.__name__} to SCHEMA"


def test_saved_components_match_the_data_under_the_recomputed_encoding():
    fit = bnp.load(make.SAVED_DIRECTORY / "hdp_untidy.v2.nc")
    (labels,), values = fit.labels(), fit.data.values
    for component in np.unique(labels):
        expected = values[labels == component].mean(0)  # up to the prior's shrinkage of a single row
        np.testing.assert_allclose(fit.components["mean"][component], expected, rtol=0.01, atol=2)
    assert np.count_nonzero(labels == labels[14]) == 2  # the outlier and its duplicate
    with pytest.raises(ValueError, match=r"columns \[3\] have no density"):
        fit.plot_density(3)


def test_a_format_1_gaussian_fit_keeps_the_isotropic_prior():
    fit = bnp.load(make.SAVED_DIRECTORY / "hdp_normal_marginal.v1.nc")
    assert isinstance(fit.model.family.spread, dist.LogUniform)
    np.testing.assert_allclose(fit.emission.encoding.scale, np.nanstd(fit.data.values, 0))
    assert fit.emission.shared() == {}


def test_a_format_1_checkpoint_resumes_from_warmup(tmp_path):
    path = shutil.copy(make.SAVED_DIRECTORY / "hdp_poisson_warmup.v1.nc", tmp_path)
    assert bnp.resume(path, progress_bar=False).trace["shape"].shape == (2, 8)
    assert files.read_file(path)[0] == files.FORMAT_VERSION


def test_renaming_a_class_and_its_fields_changes_only_the_schema(monkeypatch):
    class Renamed(NamedTuple):
        second: int
        first: int

    monkeypatch.setitem(schema.SCHEMA, Renamed, schema.ClassSchema(None, {"first": "a", "second": "b"}))
    assert trees.flatten_tree("x", {"y": (Renamed(2, 1), None, 3)}) == {
        "x.y.0.a": 1,
        "x.y.0.b": 2,
        "x.y.2": 3,
    }


class CustomNormal(Normal):
    pass


@pytest.mark.parametrize("name", ["hdp_normal_marginal", "hdp_normal_transformed"])
def test_a_pinned_default_persists_with_a_model_argument_and_after_resaving(name, monkeypatch, tmp_path):
    def pin_loc(manifest, arrays):
        pin_default(manifest, "Normal", "loc", [1.0, 2.0])

    monkeypatch.setitem(migrations.STEPS, 1, [*migrations.STEPS[1], pin_loc])
    model, path = VARIANTS[name][0], tmp_path / "fit.nc"
    run = read_run(make.SAVED_DIRECTORY / f"{name}.v1.nc", model)
    assert run.model.family.loc == [1.0, 2.0]
    write_run(path, run)
    assert read_run(path, model).model.family.loc == [1.0, 2.0]
    with pytest.raises(ValueError, match=r"model\.family\.loc is \[1\. 2\.\] in the file, but 3\.0"):
        read_run(path, model.replace(family=Normal(loc=3.0)))


@pytest.mark.parametrize(
    ("overrides", "entry"),
    [
        ({"family": Normal("diagonal", loc=4.5, scale=[4, 5])}, "family.loc"),
        ({"family": Normal("diagonal", loc=4.0, scale=[4, 5.001])}, "family.scale"),
        ({"family": Normal("diagonal", loc=4.0)}, "family.scale"),
        ({"family": Normal(loc=4.0, scale=[4, 5])}, "family.covariance"),
        ({"family": CustomNormal("diagonal", loc=4.0, scale=[4, 5])}, "family"),
        ({"gamma": dist.Gamma(1.0, 2.0)}, "gamma.rate"),
        ({"max_components": 33}, "max_components"),
    ],
)
def test_a_different_model_argument_is_rejected(overrides, entry):
    model = VARIANTS["hdp_diagonal_slice"][0].replace(**overrides)
    with pytest.raises(ValueError, match=rf"not made by this model: model\.{entry} is"):
        bnp.resume(make.SAVED_DIRECTORY / "hdp_diagonal_slice.v1.nc", model=model)


def test_an_equivalent_model_argument_is_accepted():
    model = bnp.HDP(Normal("diagonal", loc=4, scale=(4, 5)), 32, gamma=dist.Gamma(1, 1))
    assert bnp.load(make.SAVED_DIRECTORY / "hdp_diagonal_slice.v1.nc", model=model).run.num_draws == 8


def test_a_model_that_the_file_omits_is_compared_with_its_signature(tmp_path):
    def build_model(prior_scale=2.0, weights=(1.0, 2.0), alpha=LOG_NORMAL, unit=1.0):
        class Scaled(Waits):
            options: dict

            def parameters(self):
                return {"shape": dist.LogNormal(0, 1), "mean": dist.LogNormal(0, prior_scale)}

            def distribution(self, shape, mean):
                return dist.Gamma(shape, shape / (unit * mean))

        return bnp.HDP(Scaled({"weights": np.array(weights), "link": np.exp}), 6, alpha=alpha)

    run, path = read_saved_run(make.SAVED_DIRECTORY / "hdp_custom.v1.nc"), tmp_path / "fit.nc"
    write_run(path, dataclasses.replace(run, model=build_model()))
    assert read_run(path, build_model()).num_draws == 8
    shifted = dist.TransformedDistribution(dist.Normal(1.0), dist.transforms.ExpTransform())
    for entry, model in {
        r"parameters\(\)\.mean": build_model(prior_scale=3.0),
        r"options\.weights": build_model(weights=(1.0, 3.0)),
        r"alpha\.base_dist\.loc": build_model(alpha=shifted),
        "log likelihood": build_model(unit=1.1),
    }.items():
        with pytest.raises(ValueError, match=entry):
            read_run(path, model)


def test_a_format_1_file_without_its_model_validates_the_recorded_priors():
    path = make.SAVED_DIRECTORY / "hdp_custom.v1.nc"
    with pytest.raises(ValueError, match="does not hold its model"):
        bnp.load(path)
    with pytest.raises(ValueError, match=r"priors\.alpha is Gamma in the file, but 2\.0"):
        bnp.load(path, model=bnp.HDP(Waits(), 6, alpha=2.0))


class NestedEmission(CustomEmission):
    """An emission whose components nest a tuple, a dict, a user-defined pytree node and None."""

    def blank(self, size):
        return {"a/b": (super().blank(size), None), "c": [CustomNode(np.zeros((size, 2), np.float32))]}

    def log_likelihood(self, components, rows):
        return super().log_likelihood(components["a/b"][0], rows)


class CustomNode(Record):
    offset: np.ndarray


def test_any_pytree_of_components_is_saved(tmp_path):
    class NestedFamily(Waits):
        def bind(self, data):
            return NestedEmission(self)

    run, path = read_saved_run(make.SAVED_DIRECTORY / "hdp_custom.v1.nc"), tmp_path / "fit.nc"
    model, rng = bnp.HDP(NestedFamily(), 6), np.random.default_rng(0)
    components = jax.tree.map(lambda leaf: rng.random(leaf.shape), model.family.bind(run.data).blank(6))
    draw = run.draws[0][0]
    draw = draw._replace(parameters=draw.parameters._replace(components=components))
    write_run(path, dataclasses.replace(run, model=model, draws=[[draw]], snapshots=[]))
    jax.tree.map(np.testing.assert_array_equal, read_run(path, model).draws, [[draw]])


def test_a_missing_row_label_is_saved():
    documents = pd.Series([["a"], ["b"]], pd.Index([1, None], dtype="Int64"))
    corpus, arrays = bnp.Corpus.from_tokens(documents, ids=["x", "y"]), {}
    assert decode_value(encode_value(corpus, "data", arrays), arrays)._row_labels.equals(documents.index)
