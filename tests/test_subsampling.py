"""Subsamples of items represent data in any periodic order."""

import dataclasses

import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.core.subsampling import compute_subsample_indices
from bnp_jax.infer.running.draw_storage import Parameters, subsample_labels
from bnp_jax.io import read_run
from bnp_jax.io.files import write_file
from bnp_jax.io.migrations.strided_probes import resample_label_subsamples
from bnp_jax.io.runs import encode_run
from bnp_jax.results import build_fit
from tests.results import handmade

NUM_ITEMS, MEANS = 180_000, np.array([0.0, 20, 40, 60])


@pytest.fixture(scope="module")
def cyclic_run():
    """Rows that cycle through `MEANS`, and draws whose slots are permuted at random."""
    rng, labels = np.random.default_rng(0), np.arange(NUM_ITEMS) % 4
    data = bnp.Groups((MEANS[labels] + rng.normal(size=NUM_ITEMS))[:, None])
    model = bnp.HDP(bnp.families.Normal(), 6)
    emission, weights = model.family.bind(data), np.array([[0.24] * 4 + [0.02] * 2])

    def sample_draw():
        order = rng.permutation(6)
        means = np.append(MEANS + rng.normal(0, 0.005, 4), rng.normal(30, 30, 2))
        components = handmade.build_gaussians(emission, means[order, None])
        return Parameters(components, weights[:, order], {}), order.argsort()[labels]

    return handmade.build_fit_from_draws(model, data, [[sample_draw() for _ in range(24)]]).run


def thin_labels(draws, select_subsample):
    return [
        draw._replace(labels=select_subsample(draw.labels)) if draw.trace_index % 4 else draw
        for draw in draws
    ]


def compute_means(run, draws):
    return np.sort(build_fit(dataclasses.replace(run, draws=[draws])).components["mean"].values[:4, 0])


def test_subsamples_align_rows_that_cycle_through_components(cyclic_run):
    draws = thin_labels(cyclic_run.draws[0], subsample_labels)
    np.testing.assert_allclose(compute_means(cyclic_run, draws), MEANS, atol=0.01)


def test_format_1_subsamples_align_components_that_their_stride_skipped(cyclic_run, tmp_path):
    strided = thin_labels(cyclic_run.draws[0], lambda labels: labels[::6])
    contents = encode_run(dataclasses.replace(cyclic_run, draws=[strided], snapshots=[]))
    resample_label_subsamples(*contents)
    write_file(tmp_path / "fit.nc", *contents)
    (draws,) = read_run(tmp_path / "fit.nc").draws
    np.testing.assert_allclose(compute_means(cyclic_run, draws), MEANS, atol=0.01)


@pytest.mark.parametrize("num_items", [65_536, 98_304, 180_000, 2**31 - 1])
def test_subsample_covers_every_phase_of_every_period(num_items):
    indices = compute_subsample_indices(num_items, 32_768)
    assert (np.diff([-1, *indices.tolist(), num_items]) > 0).all()
    for period in range(2, 100):
        expected = len(indices) / period
        assert np.abs(np.bincount(indices % period, minlength=period) - expected).max() < 5 * expected**0.5


def test_subsample_indices_are_part_of_the_file_format():
    # SplitMix64 from seed 0 begins with these outputs.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    expected = [1000 * stratum + output % 1000 for stratum, output in enumerate(outputs)]
    assert compute_subsample_indices(3000, 3).tolist() == expected
    assert compute_subsample_indices(3, 10).tolist() == [0, 1, 2]


def test_density_plot_draws_points_of_every_component():
    labels = np.arange(10_002) % 3
    means = np.array([[0.0, 0], [8, 0], [0, 8]])
    data = bnp.Groups(means[labels] + np.random.default_rng(0).normal(size=(len(labels), 2)))
    model = bnp.HDP(bnp.families.Normal(), 3)
    parameters = Parameters(
        handmade.build_gaussians(model.family.bind(data), means), np.full((1, 3), 1 / 3), {}
    )
    ax = handmade.build_fit_from_draws(model, data, [[(parameters, labels)] * 2]).plot_density()
    assert sum(len(collection.get_offsets()) > 1500 for collection in ax.collections) == 3
