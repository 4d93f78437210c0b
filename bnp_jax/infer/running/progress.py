"""The progress bar."""

from contextlib import suppress
from typing import Any

from tqdm.auto import tqdm


class ProgressBar(tqdm):
    """Ignores write errors, so that a log file on a full disk does not end the run."""

    def display(self, *args: Any, **kwargs: Any) -> Any:
        with suppress(OSError):
            return super().display(*args, **kwargs)

    def close(self) -> None:
        with suppress(OSError):
            super().close()
