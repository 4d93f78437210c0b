"""Deferring Ctrl-C and termination signals until the run's state is consistent and saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

# Sent by a scheduler or a container runtime, by a closing terminal, and at a limit on CPU time.
TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGXCPU") if hasattr(signal, name)
]
_DEBOUNCE_SECONDS = 1.0  # Ctrl-Cs closer together than this are one request to stop
_DEBOUNCE_TIMEOUT_SECONDS = 5.0


class Termination(BaseException):
    """Raised in the main thread on one of `TERMINATION_SIGNALS`."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Catch `Termination` and terminate the process with its signal, as the sender expects."""
    try:
        yield
    except Termination as termination:
        if threading.current_thread() is threading.main_thread():
            signal.signal(termination.signal_number, signal.SIG_DFL)
            signal.raise_signal(termination.signal_number)
        # A container's process 1 has no default action.
        raise SystemExit(128 + termination.signal_number) from None


class SignalGuard:
    """A context in which signals are recorded, and raise only inside `allow_interruption`.

    On exit the previous handlers are restored, and a recorded termination signal is passed to its handler.
    Python runs handlers in the main thread only, so in any other thread this does nothing.
    """

    def __init__(self, handles_termination: bool) -> None:
        self._signals = [signal.SIGINT] if callable(signal.getsignal(signal.SIGINT)) else []
        self._signals += TERMINATION_SIGNALS if handles_termination else []
        self._is_distributed = jax.process_count() > 1
        self._previous_handlers: dict[int, Any] = {}
        self._termination_signal: int | None = None
        self._keyboard_interrupt: BaseException | None = None
        self._is_interruptible = False
        self._last_signal_time = -np.inf

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in self._signals:
                if (handler := signal.getsignal(signal_number)) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signal_number] = handler
                    signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._is_interruptible = False
        if self._keyboard_interrupt and self._termination_signal is None:
            # A second Ctrl-C just after the return would discard the fit before the caller stores it.
            deadline = time.monotonic() + _DEBOUNCE_TIMEOUT_SECONDS
            while time.monotonic() < min(self._last_signal_time + _DEBOUNCE_SECONDS, deadline):
                time.sleep(0.02)
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        self.deliver_termination()

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Let signals raise immediately in this context. The caller's state must always be consistent."""
        try:
            self._is_interruptible = True
            yield
        finally:
            self._is_interruptible = False

    def raise_if_signalled(self) -> None:
        """Raise for a recorded signal. Under `jax.distributed` every process must call this together."""
        if self._keyboard_interrupt:
            raise self._keyboard_interrupt
        signal_number = self._termination_signal or 0
        if self._is_distributed:
            signal_number = int(multihost_utils.process_allgather(np.int32(signal_number)).max())
        if signal_number:
            self._termination_signal = signal_number
            raise Termination(signal_number)

    def deliver_termination(self) -> None:
        """Pass a recorded termination signal to its previous handler, or raise for `exit_on_termination`."""
        signal_number, self._termination_signal = self._termination_signal, None
        if signal_number is None:
            return
        if not callable(handler := self._previous_handlers.get(signal_number)):
            raise Termination(signal_number)
        handler(signal_number, None)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        error: BaseException
        if signal_number == signal.SIGINT:
            try:
                self._previous_handlers[signal_number](signal_number, frame)
                return
            except KeyboardInterrupt as interrupt:
                error = self._keyboard_interrupt = interrupt
        else:
            self._termination_signal = self._termination_signal or signal_number
            error = Termination(signal_number)
            if self._is_distributed:  # the processes must stop after the same sweep
                return
        self._last_signal_time = time.monotonic()
        if self._is_interruptible:
            self._is_interruptible = False
            raise error
