"""The samplers, as kernels for `numpyro.infer.MCMC` and for `bnp_jax.sample`."""

from contextlib import AbstractContextManager
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from bnp_jax.core import targets
from bnp_jax.core.hyperparameters import is_traced
from bnp_jax.data import Data
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.sampler import Sampler, State
from bnp_jax.infer.trace_model import TraceModel
from bnp_jax.models import HDPHMM, Model
from bnp_jax.models.base import validate_model


def compute_num_init_components(max_components: int) -> int:
    """Return the default number of occupied slots in a chain's initial state."""
    return max(round(0.7 * max_components), 1)


class Kernel(MCMCKernel):
    """Adapts a `Sampler` to NumPyro. `MCMC.run` takes the data, and collects `State.z`."""

    sample_field = "z"
    default_fields = ("z",)
    name: ClassVar[str]
    is_sequential: ClassVar[bool] = False  # whether it updates one item at a time, which is faster on a CPU

    def __init__(self, model: Model, *, split_merge: bool = True) -> None:
        validate_model(model)
        self._model, self.split_merge = model, split_merge
        self._cache: tuple[Data, targets.Target, Sampler] | None = None

    @property
    def model(self) -> TraceModel:
        """The model, in a form that `arviz.from_numpyro` can evaluate on this kernel's draws."""
        return TraceModel(self._model)

    def get_sampler(self, data: Data) -> Sampler:
        """Return the sampler for `data`, built on the host and cached for the latest data and target."""
        target = targets.get_target()
        if self._cache is None or self._cache[0] is not data or self._cache[1] != target:
            with jax.ensure_compile_time_eval():
                self._cache = data, target, build_sampler(self._model, data, self.name, self.split_merge)
        return self._cache[2]

    def _get_unfolded_sampler(self, data: Data) -> Sampler:
        # NumPyro captures the data as constants. Without the barrier, XLA's constant folding takes minutes.
        sampler = self.get_sampler(data)
        return sampler.replace(
            assignment_sampler=jax.lax.optimization_barrier(
                jax.tree.map(jnp.asarray, sampler.assignment_sampler)
            )
        )

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> State:
        if init_params is not None:
            raise ValueError("this kernel takes no init_params: to resume, set MCMC.post_warmup_state")
        return _init_chains(rng_key, self._get_unfolded_sampler(*model_args, **model_kwargs))

    def sample(self, state: State, model_args: Any, model_kwargs: Any) -> State:
        sampler = self._get_unfolded_sampler(*model_args, **model_kwargs)
        return _map_over_chains(lambda state, sampler: sampler.run_sweep(state), state.rng_key)(
            state, sampler
        )

    def get_diagnostics_str(self, state: State) -> str:
        return f"{np.mean(state.z['num_components']):.0f} components"


@targets.jit_per_target
def _init_chains(key: Array, sampler: Sampler) -> State:
    num_components = compute_num_init_components(sampler.assignment_sampler.max_components)
    return _map_over_chains(lambda key, sampler: sampler.init_state(key, num_components), key)(key, sampler)


def _map_over_chains(function: Any, key: Array) -> Any:
    """Return `function`, vmapped over its first argument if `key` is a batch of keys, one per chain."""
    return function if is_prng_key(key) else jax.vmap(function, (0, None))


class BlockedGibbs(Kernel):
    """Gibbs sampling that is exact for the truncated NumPyro model."""

    name = "gibbs"


class Slice(Kernel):
    """Slice sampling of the untruncated model, given at most `max_components` occupied components.

    For an HDP-HMM, this is the beam sampler.
    """

    name = "slice"


class Marginal(Kernel):
    """A slow reference sampler for the target of `Slice`: the Chinese restaurant process, item by item."""

    name = "marginal"
    is_sequential = True

    def __init__(self, model: Model, *, split_merge: bool = False) -> None:
        super().__init__(model, split_merge=split_merge)
        if isinstance(model, HDPHMM):
            raise ValueError("an HDPHMM has no marginal kernel: use 'gibbs' or 'slice'")

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> State:
        # JAX runs a program on the device of its committed arguments, so a CPU key pins the chain there.
        if not is_traced(rng_key) and targets.get_target().platform != "cpu":
            rng_key = jax.device_put(rng_key, targets.get_host_device())
        with _use_host_target():
            return super().init(rng_key, num_warmup, init_params, model_args, model_kwargs)

    def sample(self, state: State, model_args: Any, model_kwargs: Any) -> State:
        with _use_host_target():
            return super().sample(state, model_args, model_kwargs)


def _use_host_target() -> AbstractContextManager[None]:
    return targets.use_target(targets.get_device_target(targets.get_host_device()))
