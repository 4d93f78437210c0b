"""A run's checkpoint file, which no other run may overwrite and which overwrites no other file."""

import hashlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from bnp_jax.data import Data
from bnp_jax.infer.running.loop import Checkpoint
from bnp_jax.infer.running.record import Run
from bnp_jax.infer.running.signals import exit_on_termination
from bnp_jax.io.files import FilePath, get_sibling_path, resolve_output_path
from bnp_jax.io.runs import read_run, write_run


@contextmanager
def open_checkpoint(path: FilePath | None, interval_seconds: float, run: Run) -> Iterator[Checkpoint | None]:
    """Lock `path` for `run`. An existing file must contain `run` itself or an earlier state of it."""
    if not interval_seconds >= 0:
        raise ValueError(f"checkpoint_seconds must be 0 or more, got {interval_seconds}")
    if path is None:
        yield None
        return
    if jax.process_index():  # only process 0 writes, and the others may not have its file system
        with exit_on_termination():
            yield Checkpoint(lambda _: None, interval_seconds)
        return
    target = resolve_output_path(path)
    with exit_on_termination(), _lock_checkpoint(target):
        save_run = _build_writer(target)
        if target.exists() and not _has_earlier_state(target, run):
            raise FileExistsError(
                f"checkpoint={str(path)!r} already exists and would be overwritten: call bnp_jax.resume "
                "on it to continue its run, choose another path, or delete the file"
            )
        yield Checkpoint(save_run, interval_seconds)


@contextmanager
def _lock_checkpoint(target: Path) -> Iterator[None]:
    """Hold an advisory lock, which the operating system releases if the process is killed."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    lock_path = get_sibling_path(target, "lock")
    while True:
        with lock_path.open("ab") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(
                    f"checkpoint={str(target)!r} is in use by another run: give each run its own path"
                ) from None
            except OSError:  # this file system has no locks; `_build_writer` still detects another writer
                pass
            if (
                os.fstat(lock_file.fileno()).st_nlink == 0
            ):  # the previous lock holder deleted the file after it was opened
                continue
            try:
                yield
                return
            finally:
                lock_path.unlink(missing_ok=True)


def _build_writer(target: Path) -> Callable[[Run], None]:
    """Return a function that saves a run to `target`. It warns if that fails or the file was modified."""
    expected_digest = _compute_digest(target)

    def save_run(run: Run) -> None:
        nonlocal expected_digest
        try:
            if _compute_digest(target) not in (None, expected_digest):
                raise FileExistsError(f"another program has written {target}")
            write_run(target, run)
            expected_digest = _compute_digest(target)
        except (OSError, MemoryError) as error:  # a full disk must not end the run
            warnings.warn(f"the checkpoint was not saved: {error}", stacklevel=2)

    return save_run


def _compute_digest(path: Path) -> bytes | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _has_earlier_state(path: Path, run: Run) -> bool:
    """Return whether `path` has the model, data and seed of `run`, and a prefix of `run.trace`."""
    if not run.snapshots:
        return False
    try:
        saved = read_run(path, run.model)
    except ValueError:
        return False
    return (
        (saved.settings.seed, saved.settings.kernel) == (run.settings.seed, run.settings.kernel)
        and saved.num_warmup_completed <= run.num_warmup_completed
        and _is_same_data(saved.data, run.data)
        and all(
            name in run.trace and np.array_equal(values, run.trace[name][:, : saved.num_draws])
            for name, values in saved.trace.items()
        )
    )


def _is_same_data(first: Data, second: Data) -> bool:
    def list_labels(data: Data) -> list[list[str]]:
        indexes = data.ids, data.vocabulary, getattr(data, "columns", None)
        return [list(map(str, index)) for index in indexes if index is not None]

    return (
        np.array_equal(first.values, second.values, equal_nan=True)
        and np.array_equal(first.lengths, second.lengths)
        and list_labels(first) == list_labels(second)
    )
