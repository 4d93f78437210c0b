"""Plots of a fit. Each draws on the matplotlib axes `ax`, or on new ones, and returns them.

matplotlib is slow to import and not needed to sample, so it is imported only when something is drawn.
"""

from bnp_jax.results.plots.components import plot_count, plot_shares, plot_topics, plot_weights
from bnp_jax.results.plots.densities import plot_density
from bnp_jax.results.plots.sequences import plot_segments, plot_transitions
from bnp_jax.results.plots.style import color

__all__ = [
    "color",
    "plot_count",
    "plot_density",
    "plot_segments",
    "plot_shares",
    "plot_topics",
    "plot_transitions",
    "plot_weights",
]
