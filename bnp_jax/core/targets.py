"""The target of a compiled program: the platform it runs on, and the device its algorithms are tuned for."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax

TUNING_VARIABLE = "BNP_JAX_TUNE_FOR"
# XLA options by platform, so that one seed gives one result. By default a GPU selects its matrix kernels by
# timing them, which Triton's kernels require, and adds scattered floats in no fixed order.
NO_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
REPEATABLE_OPTIONS = {"gpu": NO_AUTOTUNING | {"xla_gpu_deterministic_ops": True}}


class Target(NamedTuple):
    platform: str  # as in `jax.Device.platform`
    is_tuned_for_gpu: bool


_ACTIVE_TARGET: ContextVar[Target | None] = ContextVar("bnp_jax_target", default=None)


def get_context_device() -> Any:
    """Return the device that `jax.default_device` selects in this thread, or None."""
    selected = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=selected)[0] if isinstance(selected, str) else selected


def get_host_device() -> Any:
    """Return this process's CPU device."""
    return jax.local_devices(backend="cpu")[0]


def get_device_target(device: Any) -> Target:
    """Return the target for `device`. The environment variable BNP_JAX_TUNE_FOR overrides its tuning."""
    tuning = os.environ.get(TUNING_VARIABLE, "")
    if tuning.lower() not in ("", "cpu", "gpu"):
        raise ValueError(f"the environment variable {TUNING_VARIABLE} must be 'cpu' or 'gpu', got {tuning!r}")
    return Target(device.platform, tuning.lower() == "gpu" if tuning else device.platform != "cpu")


def get_target() -> Target:
    """Return the target set by `use_target`, or else that of JAX's default device."""
    return _ACTIVE_TARGET.get() or get_device_target(get_context_device() or jax.local_devices()[0])


def is_tuned_for_gpu() -> bool:
    """Return whether to use few, large steps and no data-dependent loops, not a CPU's cache-sized steps."""
    return get_target().is_tuned_for_gpu


@contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Make `target` the result of `get_target` in this thread."""
    token = _ACTIVE_TARGET.set(target)
    try:
        yield
    finally:
        _ACTIVE_TARGET.reset(token)


def jit_for_target(
    function: Callable[..., Any],
    target: Target,
    xla_options: Mapping[str, dict[str, Any]] | None = None,
    **jit_options: Any,
) -> Any:
    """Apply `jax.jit` to `function`, traced for `target` in any thread, with its platform's `xla_options`."""

    # JAX caches traces by function identity, so each target needs its own function object.
    @functools.wraps(function)
    def call_with_target(*args: Any, **kwargs: Any) -> Any:
        with use_target(target):
            return function(*args, **kwargs)

    return jax.jit(call_with_target, compiler_options=(xla_options or {}).get(target.platform), **jit_options)


def jit_per_target(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Apply `jit_for_target` for the target that is active at each call. Use it instead of `jax.jit`."""
    get_program = functools.cache(lambda target: jit_for_target(function, target, **options))

    @functools.wraps(function)
    def call_program(*args: Any, **kwargs: Any) -> Any:
        return get_program(get_target())(*args, **kwargs)

    return call_program


def jit_repeatable(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Apply `jit_per_target` with `REPEATABLE_OPTIONS`, which JAX rejects in a nested `jax.jit`."""
    return jit_per_target(function, xla_options=REPEATABLE_OPTIONS, **jit_options)
