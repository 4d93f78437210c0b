"""Running functions in threads that inherit the caller's context."""

import contextvars
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax

# JAX's thread-local options, such as `jax.enable_x64` and `jax.default_device`.
_JAX_OPTIONS = [option for option in vars(jax).values() if isinstance(option, type(jax.enable_x64))]


def map_in_threads(
    function: Callable[..., Any], argument_tuples: Iterable[tuple[Any, ...]], max_threads: int
) -> list[Any]:
    """Return `function(*arguments)` for each tuple, under this thread's JAX options and context variables."""
    option_values = [(option, option.value) for option in _JAX_OPTIONS]
    context = contextvars.copy_context()

    def call_in_context(arguments: tuple[Any, ...]) -> Any:
        with ExitStack() as stack:
            for option, value in option_values:
                if option.value != value:
                    stack.enter_context(option(value))
            return context.copy().run(function, *arguments)

    with ThreadPoolExecutor(max_threads) as pool:
        return list(pool.map(call_in_context, argument_tuples))


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
