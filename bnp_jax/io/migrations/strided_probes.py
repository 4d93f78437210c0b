"""Converting the fixed-stride label subsamples of format 1 to those of `subsample_labels`."""

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bnp_jax.core.contingency import count_pairs
from bnp_jax.infer.running.draw_storage import Draw, Parameters, select_labelled_draws, subsample_labels
from bnp_jax.io.files import Arrays, Manifest
from bnp_jax.io.trees import select_arrays, unstack_tree

_FORMAT_1_SUBSAMPLE_SIZE = 1 << 15


def resample_label_subsamples(manifest: Manifest, arrays: Arrays) -> None:
    """Apply `migrate_strided_subsamples` to every chain."""
    if "draws.label_subsample" not in arrays:
        return
    has_all_labels = arrays["draws.has_all_labels"].tolist()
    components = select_arrays("draws.parameters.components", arrays)
    stacked = arrays["draws.index"], arrays["draws.parameters.weights"], components, arrays["draws.sizes"]
    subsamples = []
    for chain_index, chain in enumerate(unstack_tree(stacked)):
        labels = [iter(arrays[name][chain_index]) for name in ("draws.label_subsample", "draws.labels")]
        draws = [
            Draw(int(index), Parameters(leaves, weights, {}), sizes, next(labels[is_complete]))
            for (index, weights, leaves, sizes), is_complete in zip(
                unstack_tree(chain), has_all_labels, strict=True
            )
        ]
        subsamples.append(
            [draw.labels for draw in migrate_strided_subsamples(draws) if not draw.has_all_labels]
        )
    arrays["draws.label_subsample"] = np.array(subsamples)


def migrate_strided_subsamples(draws: list[Draw]) -> list[Draw]:
    """Return one chain's `draws`, with each strided subsample rebuilt from the nearest complete labels.

    A subsample is used only to match components, so it suffices to permute those labels to the draw's slots.
    """
    complete_draws = select_labelled_draws(draws)

    def migrate_draw(draw: Draw) -> Draw:
        reference = min(complete_draws, key=lambda other: abs(other.trace_index - draw.trace_index))
        stride, num_slots = -(-len(reference.labels) // _FORMAT_1_SUBSAMPLE_SIZE), len(draw.sizes)
        overlap = count_pairs(reference.labels[::stride], draw.labels, (num_slots, num_slots))
        # The stride may have skipped whole components, which then match by their sizes and parameters.
        distance = cdist(_compute_features(reference), _compute_features(draw))
        slots = linear_sum_assignment(overlap + 1 / (1 + np.nan_to_num(distance, nan=np.inf)), True)[1]
        return draw._replace(labels=slots.astype(draw.labels.dtype)[subsample_labels(reference.labels)])

    return [draw if draw.has_all_labels else migrate_draw(draw) for draw in draws]


def _compute_features(draw: Draw) -> np.ndarray:
    """Return each slot's log size and flattened parameters, [K, n]."""
    leaves = [np.log1p(draw.sizes), *jax.tree.leaves(draw.parameters.components)]
    return np.hstack([np.reshape(leaf, (len(draw.sizes), -1)) for leaf in leaves])
