"""A deterministic subsample of items that no periodic order of the data can bias."""

import numpy as np


def compute_subsample_indices(num_items: int, max_count: int) -> np.ndarray:
    """Return increasing int32 indices [min(num_items, max_count)], one pseudo-random per equal stratum.

    Saved files hold labels at these indices, so changing the result needs a new format version.
    """
    count = min(num_items, max_count)
    edges = np.arange(count + 1, dtype=np.int64) * num_items // max(count, 1)
    offsets = _hash_counters(count) % np.diff(edges).astype(np.uint64)
    return (edges[:-1] + offsets.astype(np.int64)).astype(np.int32)


def _hash_counters(count: int) -> np.ndarray:
    """Return the first `count` outputs of SplitMix64. NumPy's generators may change between its versions."""
    bits = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
