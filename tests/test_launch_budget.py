"""A GPU sweep's launches and host waits, counted in the traced program, which needs no GPU compiler.

Wait counts are exact. Launch counts are estimates:
`python -m benchmarks.launches` gives the compiler's count,
for every model, family and size.
"""

import pytest

from benchmarks import launches
from benchmarks.launch_counts import count_traced

# The thinned measure has the most steps of the exchangeable models, and the slice kernel adds more.
CASES = [case for case in launches.CASES if case[0] in ("TNRM", "TNRM-ngg", "HDPHMM")]


def assert_within_budget(model, family, kernel, num_items, num_chains):
    cost = count_traced(launches.build_sampler(model, family, kernel, num_items), num_chains)
    assert 50 < cost.launches <= launches.get_max_launches(model)
    assert cost.host_waits <= launches.MAX_HOST_WAITS


@pytest.mark.exact
@pytest.mark.parametrize(("model", "family"), CASES)
def test_four_slice_chains_on_100_thousand_items(model, family):
    assert_within_budget(model, family, "slice", 100_000, 4)


@pytest.mark.exact
@pytest.mark.parametrize("model", ["HDP", "MNRM", "TNRM-flat"])
def test_one_gibbs_chain_on_100_thousand_items(model):
    assert_within_budget(model, "Categorical", "gibbs", 100_000, 1)


@pytest.mark.exact
@pytest.mark.parametrize("model", ["TNRM", "HDPHMM"])
def test_four_slice_chains_on_50_million_items(model):
    assert_within_budget(model, "Categorical", "slice", 50_000_000, 4)
    launches.generate_data.cache_clear()


def test_the_block_step_exceeds_the_budget(monkeypatch):
    monkeypatch.setattr(launches, "GPU_TARGET", launches.GPU_TARGET._replace(is_tuned_for_gpu=False))
    sampler = launches.build_sampler("HDP", "Categorical", "gibbs", 100_000)
    assert count_traced(sampler, 1).launches > 10 * launches.get_max_launches("HDP")
