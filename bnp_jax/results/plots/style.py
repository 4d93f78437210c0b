"""Helpers for all plots: component colours, legends, and labels that are rendered literally."""

import colorsys
import re
from typing import Any

import numpy as np

from bnp_jax.data import Data
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.results.view import FitView
from bnp_jax.results.words import compute_top_words

LIGHT_GREY, DARK_GREY = "0.85", "0.15"  # neither is a component colour
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
# Characters that XML forbids, which would make an SVG file invalid, or that no font draws.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def color(component: int) -> tuple[float, float, float]:
    """Return the RGB colour of `component`, which is the same in every plot."""
    from matplotlib import colormaps

    paired = np.delete(colormaps["tab20"](np.arange(20))[:, :3], [14, 15], 0)
    palette = np.concatenate([paired[::2], paired[1::2]])
    if component < len(palette):
        return tuple(palette[component].tolist())
    return colorsys.hsv_to_rgb(component * 0.618 % 1, 0.6, 0.55 + 0.15 * (component % 3))


def ensure_axes(ax: Any, width: float = 8, height: float = 4.5) -> Any:
    """Return `ax`, or if it is None new axes in a figure of `width` by `height` inches."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(width, min(height, 40)), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_label(label: Any, width: int = 40) -> str:
    """Return `label` with its control characters escaped, truncated to `width` characters."""
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(label))
    return text if len(text) <= width else text[: width - 1] + "…"


def set_row_labels(ax: Any, labels: Any) -> None:
    """Label rows 0, 1, 2, ... from the top."""
    ax.set_yticks(range(len(labels)), list(map(format_label, labels)), **PLAIN_TEXT)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def format_group_count(data: Data, num_shown: int) -> str:
    """Return the group axis label, with the counts if only `num_shown` of the groups are plotted."""
    type_name = data._group_type_name
    return type_name if num_shown == len(data) else f"{num_shown} of {len(data):,} {type_name}s"


def set_percent_format(axis: Any) -> None:
    from matplotlib.ticker import PercentFormatter

    axis.set_major_formatter(PercentFormatter(1))


def add_legend(ax: Any, fit: FitView, components: Any, extra_handles: Any = ()) -> None:
    """Add a legend beside `ax` with each component's index and any top words, then `extra_handles`."""
    from matplotlib.patches import Patch

    names = [str(k) for k in components]
    if isinstance(fit.emission, CategoricalEmission) and names:
        words = compute_top_words(fit, 4, components=components)
        names = [format_label(f"{k}: {' '.join(map(str, row))}") for k, *row in words.itertuples()]
    handles = [Patch(color=color(k), label=name) for k, name in zip(components, names, strict=True)]
    legend = ax.legend(
        handles=[*handles, *extra_handles],
        title="component",
        alignment="left",
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + len(handles) // 16,
    )
    for text in legend.get_texts():
        text.set(**PLAIN_TEXT)


def compute_figure_height(num_rows: int, num_legend_entries: int, row_height: float) -> float:
    """Return the height in inches of a figure that fits both its rows and its legend."""
    return max(1 + row_height * num_rows, 0.9 + 0.22 * min(num_legend_entries, 16))
