"""The order in which a split-merge move visits a pair's items, up to `MAX_ITEMS` items."""

import jax.numpy as jnp
import numpy as np
import pytest

from bnp_jax.data.limits import MAX_ITEMS
from bnp_jax.infer.moves.allocation import compute_ranks, count_scan_steps


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("num_members", [0, 1, 2, 1000, 1024])
def test_every_member_is_visited_once(num_members, is_ordered):
    steps = jnp.arange(count_scan_steps(jnp.int32(num_members), is_ordered), dtype=jnp.uint32)
    ranks = np.asarray(compute_ranks(steps, jnp.int32(num_members), is_ordered))
    assert sorted(ranks[ranks < num_members]) == list(range(num_members))


@pytest.mark.parametrize(
    ("num_members", "expected"), [(2**30 - 1, 2**30), (2**30, 2**31), (MAX_ITEMS, 2**31)]
)
def test_the_scan_of_a_large_pair_reaches_its_last_members(num_members, expected):
    assert int(count_scan_steps(jnp.int32(num_members), False)) == expected
    # The order multiplies by an odd number modulo `expected`, so its inverse gives a member's scan step.
    multiplier = int(compute_ranks(jnp.uint32(1), jnp.int32(num_members), False))
    ranks = range(num_members - 100, num_members)
    steps = np.array([rank * pow(multiplier, -1, expected) % expected for rank in ranks], np.uint32)
    assert compute_ranks(jnp.asarray(steps), jnp.int32(num_members), False).tolist() == list(ranks)
