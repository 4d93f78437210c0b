"""Timers for the tasks in benchmarks/systems."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """Call `function` and return its result and its wall time in seconds."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start_time


def measure_median_milliseconds(step: Callable[[], object], num_repeats: int) -> float:
    """Return the median time of `num_repeats` calls of the blocking `step`, after two warm-up calls."""
    seconds = [time_call(step)[1] for _ in range(2 + num_repeats)]
    return 1e3 * statistics.median(seconds[2:])
