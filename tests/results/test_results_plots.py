"""Plots are rendered in full. Words and ids such as "$x^$" would fail to parse as mathtext."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.results.plots import color
from tests.results.handmade import IDS, build_cluster_fit, build_fit_from_draws, build_topic_fit


def render_plot(plot, *args, **options):
    ax = Figure().subplots()
    assert plot(*args, ax=ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def get_legend_handles(ax):
    legend = ax.get_legend()
    return {text.get_text(): handle for text, handle in zip(legend.texts, legend.legend_handles, strict=True)}


def test_a_topic_has_the_same_colour_and_index_in_all_plots():
    fit = build_topic_fit(dated=True)
    ax = render_plot(fit.plot_topics, [1, 0], words=2)
    assert [text.get_text() for text in ax.texts] == ["the, dog", "the, $x^$"]
    assert [text.get_text() for text in ax.get_yticklabels()] == ["1", "0"]
    assert ax.patches[0].get_facecolor()[:3] == color(1)
    assert_allclose(ax.patches[0].get_width(), 66 / 144)

    ax = render_plot(fit.plot_weights, 1, groups=IDS[:2])
    assert [text.get_text() for text in ax.get_yticklabels()] == IDS[:2]
    assert_allclose([bar.get_width() for bar in ax.patches[:2]], fit.group_weights[:2, 1])
    assert (
        ax.patches[0].get_facecolor()[:3]
        == get_legend_handles(ax)["1: the dog cat rare"].get_facecolor()[:3]
        == color(1)
    )

    ax = render_plot(fit.plot_shares)
    assert list(get_legend_handles(ax)) == ["0: the $x^$ <b> a/b", "1: the dog cat rare"]
    assert ax.lines[1].get_color() == color(1)
    assert_allclose(ax.lines[1].get_ydata(), np.array([9.5, 5.5, 1.5]) / 12)


def test_colours_differ():
    assert len({color(k) for k in range(200)}) == 200


def test_the_count_plot_labels_a_lower_bound():
    ax = render_plot(build_topic_fit(max_components=2).plot_count)
    assert "lower bound" in ax.get_title()
    assert sum(bar.get_height() for bar in ax.patches) == 1


def test_densities_are_marginals_in_the_datas_units():
    fit = build_cluster_fit()
    ax = render_plot(fit.plot_density, "$x^$")
    x, y = ax.lines[1].get_data()
    assert (np.trapezoid(y, x), x[y.argmax()]) == pytest.approx((0.3, 8), rel=0.02)
    assert np.trapezoid(ax.lines[-1].get_ydata(), x) == pytest.approx(1, abs=0.01)
    contour = render_plot(fit.plot_density, components=2).collections[-1].get_paths()[0].vertices
    assert_allclose(np.linalg.norm(contour - [0, 8], axis=1), 2, atol=0.1)
    with pytest.raises(TypeError, match="Categorical"):
        build_topic_fit().plot_density()


def test_a_component_that_labels_no_item_has_no_curve_unless_requested():
    parameters = Parameters(np.log([[2.0], [30.0], [9.0]]), np.array([[0.5, 0.3, 0.2]]), {})
    draws = [(parameters, labels) for labels in [[0, 0, 0, 1, 1]] * 4 + [[0, 0, 2, 1, 1]]]
    fit = build_fit_from_draws(bnp.HDP(bnp.families.Poisson(), 3), bnp.Groups([0, 2, 3, 30, 31]), [draws])
    assert fit.components["share"][2] == pytest.approx(0.04)
    assert len(render_plot(fit.plot_density).lines) == 3  # the last is their total
    assert len(render_plot(fit.plot_density, components=[0, 1, 2]).lines) == 4


def test_count_densities_are_plotted_at_integers():
    parameters = Parameters(np.log([[2.0], [9.0]]), np.array([[0.5, 0.5]]), {})
    fit = build_fit_from_draws(
        bnp.HDP(bnp.families.Poisson(), 2), bnp.Groups([0, 2, 30]), [[(parameters, [0, 0, 1])]]
    )
    x, y = render_plot(fit.plot_density).lines[-1].get_data()
    assert x.tolist() == list(range(31))
    assert y.sum() == pytest.approx(1, abs=1e-4)


def test_segments_and_transitions():
    fit = build_cluster_fit(ordered=True)
    ax = render_plot(fit.plot_segments, sequences=IDS[2])
    assert ax.get_ylabel() == "1 of 4 sequences"
    assert tuple(ax.collections[1].get_facecolor()[0, :3]) == color(1)
    assert_allclose(ax.collections[1].get_paths()[0].get_extents().intervalx, [24.5, 39.5])
    assert_allclose(
        render_plot(fit.plot_transitions, [2, 0]).images[0].get_array(), fit.transitions[[2, 0], [2, 0]]
    )


@pytest.mark.long
def test_importing_the_library_loads_neither_matplotlib_nor_arviz():
    code = "import sys, bnp_jax; sys.exit(bool({'matplotlib', 'arviz'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
