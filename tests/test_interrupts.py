"""Signals, full disks and concurrent writers must not lose a fit or overwrite another run's file."""

import errno
import io
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.infer.running.executor import ChainExecutor
from bnp_jax.io import read_run
from tests.saved.variants import build_counts

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits"),
    pytest.mark.filterwarnings("ignore:up to . of the . slots"),
]
NUM_WARMUP, NUM_SAMPLES = 20, 30


def sample_fit(data=None, **options):
    defaults = {"num_warmup": NUM_WARMUP, "num_samples": NUM_SAMPLES, "progress_bar": False}
    model = bnp.HDP(bnp.families.Poisson(), 6)
    return bnp.sample(model, data or build_counts(), num_chains=2, split_merge=False, **defaults | options)


@pytest.fixture(scope="module")
def expected():
    return sample_fit()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def assert_same_draws(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, *((f.trace, f.run.draws) for f in (actual, expected)))


def call_at_sweep(monkeypatch, sweep, callback):
    """Call `callback` once, in the chunk of sweeps that reaches `sweep`."""
    run_sweeps, num_sweeps = ChainExecutor.run_sweeps, 0

    def run_with_callback(*arguments):
        nonlocal num_sweeps
        for chunk in run_sweeps(*arguments):
            num_sweeps += chunk[2]
            if num_sweeps - chunk[2] < sweep <= num_sweeps:
                callback()
            yield chunk

    monkeypatch.setattr(ChainExecutor, "run_sweeps", run_with_callback)


@contextmanager
def use_handler(signal_number, handler):
    previous = signal.signal(signal_number, handler)
    try:
        yield
        assert signal.getsignal(signal_number) is handler
    finally:
        signal.signal(signal_number, previous)


@pytest.fixture(autouse=True)
def _use_default_sigint_handler():
    # A test runner in the background inherits SIG_IGN.
    with use_handler(signal.SIGINT, signal.default_int_handler):
        yield


@contextmanager
def limit_file_size(num_bytes):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_repeated_sigint_returns_the_completed_draws(expected, monkeypatch):
    timers = [threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]) for delay in (0.01, 0.1, 0.6)]

    def send_sigints():
        for timer in timers:
            timer.start()
        signal.raise_signal(signal.SIGINT)

    call_at_sweep(monkeypatch, NUM_WARMUP + 11, send_sigints)
    with pytest.warns(UserWarning, match="holds 10 of 30 draws"):
        partial_fit = sample_fit()
    assert not any(timer.is_alive() for timer in timers)
    assert_same_draws(partial_fit.extend(20, progress_bar=False), expected)


def test_sigint_during_the_last_checkpoint_loses_no_draws(expected, monkeypatch, path):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
    assert_same_draws(sample_fit(checkpoint=path), expected)
    assert_same_draws(bnp.load(path), expected)


@pytest.mark.parametrize(("sweep", "name"), [(10, "SIGTERM"), (35, "SIGHUP")])
def test_a_user_signal_handler_runs_after_the_checkpoint(expected, monkeypatch, path, sweep, name):
    signal_number, saved_sweeps = getattr(signal, name), []

    def record_progress(signal_number, frame):
        run = read_run(path)
        saved_sweeps.append(run.num_warmup_completed + run.num_draws)

    call_at_sweep(monkeypatch, sweep, lambda: signal.raise_signal(signal_number))
    with use_handler(signal_number, record_progress):
        assert_same_draws(sample_fit(checkpoint=path), expected)
    assert saved_sweeps == [1 if sweep < NUM_WARMUP else sweep - 1]


def test_system_exit_from_a_signal_handler_saves_the_checkpoint(monkeypatch, path):
    call_at_sweep(monkeypatch, NUM_WARMUP + 6, lambda: signal.raise_signal(signal.SIGUSR1))
    with use_handler(signal.SIGUSR1, lambda *_: sys.exit(3)), pytest.raises(SystemExit, match="3"):
        sample_fit(checkpoint=path)
    assert read_run(path).num_draws == 5


SIGTERM_SCRIPT = """
import os, signal, sys, pytest
from tests.test_interrupts import call_at_sweep, sample_fit

call_at_sweep(pytest.MonkeyPatch(), 26, lambda: os.kill(os.getpid(), signal.SIGTERM))
sample_fit(checkpoint=sys.argv[1])
"""


@pytest.mark.defaults
def test_sigterm_saves_the_checkpoint_and_terminates_the_process(expected, path):
    assert subprocess.run([sys.executable, "-c", SIGTERM_SCRIPT, path]).returncode == -signal.SIGTERM
    assert list(path.parent.iterdir()) == [path]
    assert read_run(path).num_draws == 5
    assert_same_draws(bnp.resume(path, progress_bar=False), expected)


def test_a_run_in_another_thread_saves_its_checkpoint(expected, path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sample_fit, checkpoint=path).result()
    assert_same_draws(bnp.load(path), expected)


@pytest.mark.parametrize("num_bytes", [1000, 30_000])
def test_a_full_disk_preserves_the_existing_file_and_the_fit(expected, path, num_bytes):
    expected.save(path)
    contents = path.read_bytes()
    with pytest.raises(OSError, match=r"fit\.nc") as exc_info, limit_file_size(num_bytes):
        expected.save(path)
    assert exc_info.value.errno == errno.EFBIG
    with pytest.warns(UserWarning, match="checkpoint was not saved"), limit_file_size(num_bytes):
        extended_fit = expected.extend(2, checkpoint=path, checkpoint_seconds=0, progress_bar=False)
    assert extended_fit.run.num_draws == NUM_SAMPLES + 2
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == contents


def test_a_failed_stderr_write_does_not_abort_the_run(expected, monkeypatch):
    class FullStream(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stderr", FullStream())
    assert_same_draws(sample_fit(progress_bar=True), expected)


def test_extend_overwrites_only_an_earlier_state_of_the_same_fit(expected, path):
    expected.save(path)
    extended_fit = bnp.load(path).extend(2, checkpoint=path, progress_bar=False)
    latest_fit = extended_fit.extend(2, progress_bar=False).extend(2, checkpoint=path, progress_bar=False)
    assert_same_draws(bnp.load(path), latest_fit)
    data = expected.data
    writers = [
        latest_fit.save,  # it has draws that `expected` lacks
        sample_fit(seed=1).save,
        sample_fit(num_warmup=NUM_WARMUP - 1).save,
        sample_fit(bnp.Groups(data.split(data.values), ids=["a", "b", "c"])).save,
        lambda path: path.write_text("notes"),
    ]
    for write in writers:
        write(path)
        contents = path.read_bytes()
        with pytest.raises(FileExistsError, match="would be overwritten"):
            expected.extend(2, checkpoint=path)
        assert path.read_bytes() == contents


def test_a_second_run_on_the_same_new_path_is_rejected(expected, monkeypatch, path):
    def start_second_run():
        assert not path.exists()
        with pytest.raises(FileExistsError, match="in use by another run"):
            sample_fit(seed=1, checkpoint=path)

    call_at_sweep(monkeypatch, 1, start_second_run)
    sample_fit(checkpoint=path)
    assert_same_draws(bnp.load(path), expected)
    assert list(path.parent.iterdir()) == [path]


def test_a_file_created_during_the_run_is_not_overwritten(expected, monkeypatch, path):
    call_at_sweep(monkeypatch, 1, lambda: path.write_text("notes"))
    with pytest.warns(UserWarning, match="not saved: another program has written"):
        assert_same_draws(sample_fit(checkpoint=path), expected)
    assert path.read_text() == "notes"


OPEN_FILE_SCRIPT = "import h5py, sys; file = h5py.File(sys.argv[1], sys.argv[2]); print(flush=True); input()"


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_another_process_has_open_is_read_and_replaced(expected, path, mode):
    expected.save(path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OPEN_FILE_SCRIPT, path, mode], **pipes) as process:
        assert process.stdout.readline() == b"\n"
        bnp.load(path).extend(2, checkpoint=path, progress_bar=False)
        assert bnp.load(path).run.num_draws == NUM_SAMPLES + 2
        process.communicate(b"\n")
