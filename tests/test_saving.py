"""Saving, loading, extending, checkpoints and interruptions."""

import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import json
import pathlib
import re
import signal
import subprocess
import sys
import uuid

import h5py
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import bnp_jax as bnp
from bnp_jax.infer.running import draw_storage, loop
from bnp_jax.infer.running.executor import ChainExecutor
from bnp_jax.io import files, read_run, values
from tests.saved import make

NO_PROGRESS = {"progress_bar": False}
pytestmark = pytest.mark.filterwarnings("ignore:up to . of the . slots")


@pytest.fixture(scope="module", params=list(make.CASES))
def case(request):
    return request.param, make.sample_fit(request.param, num_samples=100)


@pytest.fixture(scope="module")
def fit():
    return make.sample_fit("dated_words")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def assert_same_fit(actual, expected):
    trees = [(fit.trace, fit.run.draws, fit.run.snapshots) for fit in (actual, expected)]
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), *trees)
    assert actual.components.identical(expected.components)
    assert actual.group_weights.identical(expected.group_weights)


def interrupt_at_sweep(monkeypatch, num_sweeps, error=KeyboardInterrupt):
    """Raise `error` in the chunk that reaches sweep `num_sweeps`, so that the chunk is discarded."""
    original_run_sweeps, num_completed = ChainExecutor.run_sweeps, 0

    def run_sweeps(self, *arguments):
        nonlocal num_completed
        for chunk in original_run_sweeps(self, *arguments):
            previous_count, num_completed = num_completed, num_completed + chunk[2]
            if previous_count < num_sweeps <= num_completed:
                raise error
            yield chunk

    monkeypatch.setattr(ChainExecutor, "run_sweeps", run_sweeps)


def test_a_loaded_fit_equals_the_saved_fit(case, path):
    fit = case[1]
    fit.save(path)
    loaded = bnp.load(str(path))
    assert type(loaded) is type(fit)
    assert_same_fit(loaded, fit)
    assert repr(loaded) == repr(fit)
    assert loaded.run.settings == fit.run.settings
    assert loaded.predict(fit.data).identical(fit.predict(fit.data))
    assert [child.name for child in path.parent.iterdir()] == [path.name]


def test_extending_a_loaded_fit_equals_an_uninterrupted_run(case, path):
    make.sample_fit(case[0], num_samples=50).save(path)
    assert_same_fit(bnp.load(path).extend(50, **NO_PROGRESS), case[1])


def test_thinning_bounds_stored_draws_regardless_of_run_splits(monkeypatch, path):
    # As for large data: capacity for 33 draws' labels, and a subsample of a quarter of the items.
    monkeypatch.setattr(draw_storage, "_MAX_LABELS", 33 * 240)
    monkeypatch.setattr(draw_storage, "_SUBSAMPLE_SIZE", 60)
    full_fit = make.sample_fit("dated_words", num_samples=265)
    draws = full_fit.run.draws[0]
    assert [draw.trace_index for draw in draws] == list(range(0, 265, 4))
    assert [len(draw.labels) for draw in draws] == [60 if n % 16 else 240 for n in range(0, 265, 4)]
    make.sample_fit("dated_words", num_samples=67).save(path)
    assert_same_fit(bnp.load(path).extend(197, **NO_PROGRESS).extend(1, **NO_PROGRESS), full_fit)
    # Draws aligned by their label subsamples agree with those aligned by all their labels.
    match_counts = [
        np.bincount(draw_storage.subsample_labels(full_fit.posterior.labels) == d.labels)[1]
        for d in full_fit.posterior.pooled
        if not d.has_all_labels
    ]
    assert np.median(match_counts) > 50


@pytest.mark.long
def test_device_memory_does_not_grow_with_the_draws(monkeypatch):
    original_fetch, peak_bytes = ChainExecutor.fetch_snapshot, []

    def fetch_snapshot(self, state):
        peak_bytes[-1] = max(peak_bytes[-1], sum(array.nbytes for array in jax.live_arrays()))
        return original_fetch(self, state)

    monkeypatch.setattr(ChainExecutor, "fetch_snapshot", fetch_snapshot)
    for num_samples in 100, 10_000:
        peak_bytes.append(0)
        stored_draws = make.sample_fit("dated_words", num_samples=num_samples, num_chains=1).run.draws[0]
        assert 64 <= len(stored_draws) <= 128
        del stored_draws
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


def test_keyboard_interrupt_returns_the_completed_draws(case, monkeypatch):
    interrupt_at_sweep(monkeypatch, 40 + 31)
    with pytest.warns(UserWarning, match="interrupted: the fit holds 30 of 100 draws"):
        partial_fit = make.sample_fit(case[0], num_samples=100)
    assert_same_fit(partial_fit.extend(70, **NO_PROGRESS), case[1])


@pytest.mark.parametrize(
    ("num_sweeps", "error"), [(30, KeyboardInterrupt), (30, MemoryError), (90, MemoryError)]
)
def test_a_run_resumes_from_its_checkpoint(case, monkeypatch, path, num_sweeps, error):
    with monkeypatch.context() as patch:
        interrupt_at_sweep(patch, num_sweeps, error)
        if num_sweeps > 40:  # every draw would be saved otherwise
            call_counter = itertools.count()
            patch.setattr(
                "bnp_jax.infer.running.loop.broadcast_from_root", lambda is_due: next(call_counter) % 20 == 0
            )
        with pytest.raises(error):
            make.sample_fit(
                case[0],
                num_samples=100,
                checkpoint=path,
                checkpoint_seconds=0 if error is MemoryError else 1e9,
            )
    interrupted_run = read_run(path)
    assert num_sweeps - 21 <= interrupted_run.num_warmup_completed + interrupted_run.num_draws < num_sweeps
    if num_sweeps < 40:
        with pytest.raises(ValueError, match=r"no draws yet.*resume"):
            bnp.load(path)
    with pytest.raises(FileExistsError, match="resume"):
        make.sample_fit(case[0], checkpoint=path)
    assert_same_fit(bnp.resume(path, **NO_PROGRESS), case[1])
    assert bnp.load(path).run.num_draws == 100


def test_remaining_time_is_displayed_from_the_first_sweep(monkeypatch, capsys):
    monkeypatch.setattr(loop, "ProgressBar", functools.partial(loop.ProgressBar, mininterval=0, ncols=200))
    interrupt_at_sweep(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        make.sample_fit("dated_words", num_warmup=10**6, progress_bar=True)
    assert re.search(r"warm-up.* 1/1000008 \[[\d:]+<[\d:]+,", capsys.readouterr().err)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (bnp.HDP(bnp.families.Categorical(), 8), "marginal"),
        (bnp.MNRM(bnp.families.Categorical(), 8, layer="ngg", mass=dist.Gamma(np.ones(2), 1.0)), "gibbs"),
        (bnp.TNRM(bnp.families.Categorical(), 8, period="group", layer="flat"), "slice"),
    ],
)
def test_every_state_type_extends_from_a_file(model, kernel, path):
    sample_fit = functools.partial(
        bnp.sample, model, make.build_dated_words()[1], kernel=kernel, num_warmup=20, **NO_PROGRESS
    )
    sample_fit(num_samples=10).save(path)
    assert_same_fit(bnp.load(path).extend(10, **NO_PROGRESS), sample_fit(num_samples=20))


def test_a_run_without_chains_is_saved_but_cannot_be_extended(fit, path):
    settings = dataclasses.replace(fit.run.settings, kernel="svi")
    type(fit)(dataclasses.replace(fit.run, settings=settings, snapshots=[])).save(path)
    loaded = bnp.load(path)
    assert loaded.components.identical(fit.components)
    with pytest.raises(ValueError, match="extend needs Markov chains, but this fit came from svi"):
        loaded.extend()


def test_a_failed_checkpoint_loses_no_draws(fit, monkeypatch, path):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.warns(UserWarning, match="checkpoint was not saved: No space"):
        assert_same_fit(make.sample_fit("dated_words", checkpoint=path), fit)
    assert not list(path.parent.iterdir())


def test_an_invalid_output_path_is_rejected_before_sampling(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(ChainExecutor, "init_states", lambda *_: pytest.fail("sampling began"))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        make.sample_fit("dated_words", checkpoint=tmp_path / "absent" / "fit.nc")
    with pytest.raises(ValueError, match="not a regular file"):
        fit.save(tmp_path)


SIGKILL_SCRIPT = """
import os, signal, sys
import numpy as np
from bnp_jax.io import files

os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
files.write_file(sys.argv[1], {}, {"big": np.arange(100_000.0)})
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_sigkill_during_save_leaves_the_existing_file_intact(fit, path):
    fit.save(path)
    original_contents = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", SIGKILL_SCRIPT, path]).returncode == -signal.SIGKILL
    assert len(list(path.parent.glob(".*.partial"))) == 1  # the process was killed during the write
    assert path.read_bytes() == original_contents


def test_corrupt_unrelated_and_newer_files_are_rejected(fit, path):
    with pytest.raises(FileNotFoundError):
        bnp.load(path)
    fit.save(path)
    contents = path.read_bytes()
    offset = contents.index(fit.trace["alpha"].tobytes())
    for corrupt_contents in (
        b"",
        b"text",
        contents[: len(contents) // 2],
        contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :],
    ):
        path.write_bytes(corrupt_contents)
        with pytest.raises(ValueError, match="is damaged, or is not a saved fit"):
            bnp.load(path)
    path.write_bytes(contents)
    with h5py.File(path, "r+") as file:
        file.attrs["bnp_jax_format_version"] = files.FORMAT_VERSION + 1
    with pytest.raises(ValueError, match=r"format version.*upgrade"):
        bnp.load(path)
    fit.components.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not a fit saved by bnp_jax"):
        bnp.load(path)


def test_an_unknown_class_name_in_a_file_is_rejected(fit, path):
    fit.save(path)
    _, manifest, arrays = files.read_file(path)
    manifest["model"]["alpha"]["kind"] = "dist.biject_to"
    files.write_file(path, manifest, arrays)
    with pytest.raises(ValueError, match="not a known model, family or prior"):
        bnp.load(path)


def test_arviz_opens_the_file(fit, path):
    import arviz as az

    fit.save(path)
    posterior = az.from_netcdf(path).posterior
    assert posterior["alpha"].dims == ("chain", "draw")
    np.testing.assert_array_equal(posterior["alpha"], fit.trace["alpha"])


class CustomCategorical(bnp.families.Categorical):
    pass


@pytest.mark.parametrize(
    "overrides",
    [
        {"family": CustomCategorical()},
        {"alpha": dist.TransformedDistribution(dist.Normal(), dist.transforms.ExpTransform())},
    ],
)
def test_an_unserialisable_model_requires_the_model_argument(fit, path, overrides):
    custom_model = fit.model.replace(**overrides)
    type(fit)(dataclasses.replace(fit.run, model=custom_model)).save(path)
    with pytest.raises(ValueError, match=r"does not hold its model.*model=\.\.\."):
        bnp.load(path)
    assert_same_fit(bnp.load(path, model=custom_model), fit)
    for other_model in (
        custom_model.replace(max_components=9),
        custom_model.replace(sigma=0.2),
        custom_model.replace(num_regions=3),
        fit.model,
    ):
        with pytest.raises(ValueError, match="was not made by this model"):
            bnp.load(path, model=other_model)


def round_trip_value(value, path):
    arrays = {}
    files.write_file(path, {"value": values.encode_value(value, "value", arrays)}, arrays)
    _, manifest, arrays = files.read_file(path)
    return values.decode_value(manifest["value"], arrays)


DAYS = pd.to_datetime(["2001-03-24", "2001-03-25", "2001-03-28"])


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index(make.WORDS, name="wörd"),
        pd.Index(["1", 1, 2.5, b"\xff", ("a", 1), "nul\0", "\udc80", ""], tupleize_cols=False),
        pd.Index([("a", 1), ("b", 2)], tupleize_cols=False),
        pd.Index([datetime.date(1500, 1, 2), uuid.UUID(int=5), decimal.Decimal("0.10"), 10**30]),
        pd.Index([datetime.datetime(2001, 1, 2), datetime.time(3), datetime.timedelta(1)], dtype=object),
        pd.Index([2**64 - 1, 0], dtype="uint64"),
        pd.Index([1, 2], dtype="Int32"),
        pd.Index([pathlib.Path("a/b.csv"), pathlib.PureWindowsPath("c:/d")]),
        pd.Index([np.timedelta64(3, "M"), "a"], dtype=object),
        pd.Index([True, False]),
        pd.RangeIndex(5, 0, -2),
        pd.interval_range(0, 3),
        DAYS,
        DAYS - DAYS[0],
        DAYS.tz_localize("Europe/Paris"),
        DAYS.to_period("D"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_of_any_type_round_trip(labels, path):
    pd.testing.assert_index_equal(round_trip_value(labels, path), labels, exact=True)
    times = np.asarray(labels)
    np.testing.assert_array_equal(round_trip_value(times, path), times, strict=True)


def test_labels_of_a_users_class_are_saved_as_text(path):
    site = enum.Enum("Site", ["NORTH", "SOUTH"])
    labels = pd.Index([site.NORTH, (site.SOUTH, 1), 2], tupleize_cols=False)
    with pytest.warns(UserWarning, match="labels of type Site, which are saved as text"):
        assert round_trip_value(labels, path).tolist() == ["Site.NORTH", ("Site.SOUTH", 1), 2]


def test_priors_round_trip(path):
    priors = [
        dist.LogUniform(0.1, 3.0),
        dist.InverseGamma(2.0, 3.0),
        dist.HalfCauchy(2.0),
        dist.TruncatedNormal(1.0, 2.0, low=0.5),
        dist.Gamma(np.array([1.0, 2.0]), 3.0),
        dist.Exponential(2.0).expand([2]),
    ]
    model = bnp.MNRM(bnp.families.Poisson(), q=bnp.Smooth(range=3.0), mass=[1.0, 2.0], period=2.5)
    *loaded_priors, loaded_model = round_trip_value([*priors, model], path)
    for prior, loaded_prior in zip(priors, loaded_priors, strict=True):
        assert type(loaded_prior) is type(prior)
        np.testing.assert_allclose(loaded_prior.log_prob(1.5), prior.log_prob(1.5), rtol=1e-6, strict=True)
    assert repr(loaded_model) == repr(model)


@pytest.mark.parametrize("json_path", sorted(make.SAVED_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_files_of_earlier_versions_load_and_extend(json_path):
    fit = bnp.load(json_path.with_suffix(".nc"))
    assert make.extract_invariants(fit) == json.loads(json_path.read_text())
    assert fit.extend(2, **NO_PROGRESS).components["share"].sum() == pytest.approx(1)
