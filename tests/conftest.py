import gc
import os
from importlib.metadata import version

import pytest

# Four devices, for sharding and for NumPyro's "parallel" chains. Compilation is most of the tests' time.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=1"
os.environ["MPLBACKEND"] = "Agg"
# JAX caches millions of live objects, which every full collection traverses.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption(
        "--fast-compile",
        action="store_true",
        help="on JAX 0.10, compile in about half the time; sweeps over large data become much slower",
    )


def pytest_configure(config):
    if config.getoption("--fast-compile") and version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] += (
            " --xla_cpu_use_fusion_emitters=false --xla_backend_extra_options=-fast-isel"
        )


@pytest.fixture(autouse=True)
def _select_marked_path(request, monkeypatch):
    for device in "cpu", "gpu":
        if request.node.get_closest_marker(f"{device}_path"):
            monkeypatch.setenv("BNP_JAX_TUNE_FOR", device)


@pytest.fixture
def compilations():
    """The name of each program that compiles during a test."""
    import jax

    seen = []

    def listen(event, seconds, fun_name=None, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda: 0)()
    assert seen.pop() is not None  # the listener hears a compilation
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
