"""Two processes on loopback, under `jax.distributed`."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import bnp_jax as bnp

pytestmark = pytest.mark.exact
ROOT = Path(__file__).parent.parent
POSTERIOR_SCRIPT = """
import sys
import jax

address, process_index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, process_index, coordinator_bind_address=address)
from tests.test_devices import compute_sharded_z_score

assert len({device.process_index for device in jax.devices()}) == 2
print(max(compute_sharded_z_score(case, jax.devices(), split_merge=False) for case in sys.argv[3:]))
"""


@pytest.fixture
def launch_processes():
    """A function that starts two single-device processes, with `build_arguments(address, process_index)`."""
    processes = []

    def start_processes(build_arguments):
        with socket.socket() as free_socket:
            free_socket.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free_socket.getsockname()[1]}"
        environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
        flags = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=1")
        environment |= {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
        options = {
            "env": environment,
            "cwd": ROOT,
            "text": True,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        processes.extend(
            subprocess.Popen([sys.executable, *build_arguments(address, str(i))], **options) for i in (0, 1)
        )
        return processes[-2:]

    yield start_processes
    for process in processes:
        process.kill()
        process.communicate()


def read_stdout(process):
    stdout, stderr = process.communicate(timeout=500)
    assert process.returncode == 0, stderr[-3000:]
    return stdout


@pytest.mark.parametrize("cases", [["words"], ["states", "points"]])
def test_exact_posteriors_on_two_processes(launch_processes, cases):
    from tests.replicas import MAX_Z_SCORE

    processes = launch_processes(
        lambda address, process_index: ["-c", POSTERIOR_SCRIPT, address, process_index, *cases]
    )
    z_scores = [float(read_stdout(process).split()[-1]) for process in processes]
    assert z_scores[0] == z_scores[1] < MAX_Z_SCORE


def test_a_killed_process_terminates_the_other_and_the_run_resumes(launch_processes, tmp_path):
    path = tmp_path / "run.nc"

    def build_arguments(address, process_index):
        options = ["--coordinator", address, "--processes", "2", "--process", process_index]
        return ["inference/many_devices.py", "--quick", "--checkpoint", str(path), *options]

    first, second = launch_processes(build_arguments)
    deadline = time.monotonic() + 300
    while not path.exists():
        assert time.monotonic() < deadline, "no checkpoint was written"
        assert first.poll() is None, first.stderr.read()[-3000:]
        time.sleep(0.01)
    second.kill()
    first.communicate(timeout=500)
    assert first.returncode != 0
    with pytest.raises(ValueError, match="has no draws yet"):
        bnp.load(path)

    assert all(
        "rank" in read_stdout(process) or process_index
        for process_index, process in enumerate(launch_processes(build_arguments))
    )
    fit = bnp.load(path)
    assert fit.trace["num_sizeable"].shape == (1, 50)
    assert np.median(fit.trace["num_sizeable"]) == 5


SIGTERM_SCRIPT = """
import os, signal, sys
import jax, pytest

address, process_index, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, process_index, coordinator_bind_address=address)
from tests.test_interrupts import call_at_sweep, sample_fit

if process_index == 1:
    call_at_sweep(pytest.MonkeyPatch(), 26, lambda: os.kill(os.getpid(), signal.SIGTERM))
sample_fit(checkpoint=path, devices=jax.devices())
"""


@pytest.mark.long
def test_sigterm_to_one_process_saves_a_checkpoint_and_terminates_both(launch_processes, tmp_path):
    path = tmp_path / "run.nc"
    processes = launch_processes(
        lambda address, process_index: ["-c", SIGTERM_SCRIPT, address, process_index, str(path)]
    )
    stderr_outputs = [process.communicate(timeout=500)[1] for process in processes]
    assert [process.returncode for process in processes] == [-signal.SIGTERM] * 2, stderr_outputs
    assert bnp.load(path).run.num_draws == 6
