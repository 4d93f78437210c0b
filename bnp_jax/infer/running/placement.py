"""Assigning chains to devices, and compiling a function of one chain for those devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpyro.distributions import Distribution

from bnp_jax.core import backend, targets
from bnp_jax.core.record import Record, static_field
from bnp_jax.core.validation import validate_count
from bnp_jax.infer.sampler import Sampler, State

Devices: TypeAlias = int | Sequence[Any] | None
# The devices that share the data of each chain that runs on them. Empty for JAX's default device.
DeviceGroup: TypeAlias = tuple[Any, ...]
# What a function of one chain returns: a state, a value replicated on every shard, or a tuple of both.
Returns: TypeAlias = Literal["state", "shared", "both"]

# XLA uses only half of an AVX-512 register by default. Higher optimisation levels
# compile longer and run no faster.
CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
# A sweep scatters only integers, so it needs none of the sorting that makes a GPU's scatters deterministic.
_XLA_OPTIONS = {"cpu": CPU_OPTIONS, "gpu": targets.NO_AUTOTUNING}


def partition_devices(devices: Devices, num_chains: int) -> list[DeviceGroup]:
    """Split `devices` into gcd(device count, `num_chains`) equal groups, or one if they span processes."""
    if devices is None:
        return [(device,) if (device := targets.get_context_device()) else ()]
    if not isinstance(devices, Sequence):
        validate_count("devices", devices, 1, 2**31)
        if devices > jax.device_count():
            raise ValueError(
                f"devices={devices}, but JAX has {jax.device_count()}. To use a CPU's cores as devices, call "
                f"jax.config.update('jax_num_cpu_devices', {devices}) before anything else uses JAX"
            )
        devices = jax.devices()[:devices]
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError(f"devices must be a number, or a list from jax.devices(); got {devices!r}")
    if len(set(devices)) < len(devices) or len({device.platform for device in devices}) > 1:
        raise ValueError(f"devices must be distinct and of one kind, got {devices!r}")
    processes = {device.process_index for device in devices}
    if len(processes) < jax.process_count():
        raise ValueError(
            "under jax.distributed, devices must include some of every process: use jax.devices()"
        )
    num_groups = math.gcd(len(devices), num_chains) if len(processes) == 1 else 1
    group_size = len(devices) // num_groups
    return [tuple(devices[offset : offset + group_size]) for offset in range(0, len(devices), group_size)]


def get_group_target(device_group: DeviceGroup) -> targets.Target:
    """Return the compilation target of `device_group`."""
    return targets.get_device_target(device_group[0]) if device_group else targets.get_target()


def shard_sampler(sampler: Sampler, device_group: DeviceGroup) -> Sampler:
    """Copy `sampler` to `device_group`. Each device receives only its own shard of the sharded arrays."""
    sampler = _sort_priors(sampler)
    if len(device_group) < 2:
        return jax.device_put(sampler, *device_group)

    def shard_leaf(spec: P, leaf: Any) -> jax.Array:
        array = np.asarray(leaf, jnp.result_type(leaf))
        return jax.make_array_from_callback(
            array.shape, NamedSharding(_build_mesh(device_group), spec), array.__getitem__
        )

    return jax.tree.map(
        lambda spec, subtree: jax.tree.map(functools.partial(shard_leaf, spec), subtree),
        _get_sampler_spec(sampler),
        sampler,
    )


def compile_for_devices(
    function: Callable[..., Any], device_group: DeviceGroup, returns: Returns, is_vectorised: bool
) -> Any:
    """Return `function(sampler, *arguments, **shared)` jitted for `device_group`.

    If `is_vectorised`, it takes a list of each chain's `arguments`, and returns a list.
    """
    return _build_program(function, device_group, returns, is_vectorised, get_group_target(device_group))


@functools.cache
def _build_program(
    function: Callable[..., Any],
    device_group: DeviceGroup,
    returns: Returns,
    is_vectorised: bool,
    target: targets.Target,
) -> Any:
    def run_on_shard(shared: dict[str, Any], sampler: Sampler, *arguments: Any) -> Any:
        return function(_unsort_priors(sampler), *arguments, **shared)

    def run_on_group(sampler: Sampler, *arguments: Any, **shared: Any) -> Any:
        if len(device_group) < 2:
            return run_on_shard(shared, sampler, *arguments)
        state_spec = State(P(), P(), P(), sampler.assignment_sampler.get_state_partition_spec(), P(), P())  # type: ignore[arg-type]
        in_specs = (
            P(),
            _get_sampler_spec(sampler),
            *(state_spec if isinstance(x, State) else P() for x in arguments),
        )
        out_specs = {"state": state_spec, "shared": P(), "both": (state_spec, P())}[returns]
        sharded = jax.shard_map(
            run_on_shard,
            mesh=_build_mesh(device_group),
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=False,
        )
        return sharded(shared, sampler, *arguments)

    def run_vectorised(sampler: Sampler, chain_arguments: list[tuple[Any, ...]], **shared: Any) -> list[Any]:
        if len(chain_arguments) == 1:  # under vmap every loop would also select between old and new values
            return [run_on_group(sampler, *chain_arguments[0], **shared)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *chain_arguments)
        results = jax.vmap(functools.partial(run_on_group, sampler, **shared))(*stacked)
        return [jax.tree.map(lambda leaf, i=i: leaf[i], results) for i in range(len(chain_arguments))]

    return targets.jit_for_target(run_vectorised if is_vectorised else run_on_group, target, _XLA_OPTIONS)


class _SortedPrior(Record):
    """A NumPyro distribution with its parameters in a fixed order.

    NumPyro's order changes with Python's hash seed. Processes would then compile different programs, which
    hang when they exchange data, and a compilation cache would miss.
    """

    parameters: dict[str, Any]
    kind: Any = static_field()
    settings: Any = static_field()


def _sort_priors(tree: Any) -> Any:
    def sort_prior(node: Any) -> Any:
        if not isinstance(node, Distribution):
            return node
        values, settings = node.tree_flatten()
        parameters = dict(zip(node.gather_pytree_data_fields(), values, strict=True))
        return _SortedPrior(_sort_priors(parameters), type(node), settings)

    return jax.tree.map(sort_prior, tree, is_leaf=lambda node: isinstance(node, Distribution))


def _unsort_priors(tree: Any) -> Any:
    def unsort_prior(node: Any) -> Any:
        if not isinstance(node, _SortedPrior):
            return node
        values = [node.parameters[name] for name in node.kind.gather_pytree_data_fields()]
        return node.kind.tree_unflatten(node.settings, _unsort_priors(values))

    return jax.tree.map(unsort_prior, tree, is_leaf=lambda node: isinstance(node, _SortedPrior))


def _build_mesh(device_group: DeviceGroup) -> Mesh:
    return Mesh(np.array(device_group), (backend.SHARD_AXIS,))


def _get_sampler_spec(sampler: Sampler) -> Any:
    return sampler.replace(
        priors=P(),
        measure=P(),
        assignment_sampler=sampler.assignment_sampler.get_partition_spec(),
        move_rate=P(),
    )
