"""The sampler's sweep as a block of `numpyro.infer.Gibbs`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.infer import init_to_uniform
from numpyro.infer.gibbs import GIBBS_SITES_KWARG, conditioned, with_conditioning
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import identity

from bnp_jax.blocks.sites import run_delegated
from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import is_traced
from bnp_jax.core.xla_utils import apply_if
from bnp_jax.infer.composition.checks import validate_model
from bnp_jax.infer.composition.embedding import BlockSites, Trace, find_block_sites
from bnp_jax.infer.sampler import Sampler, State

# The fractions of warm-up between which duplicate components are merged.
_MERGE_INTERVAL = (0.2, 0.7)


class AssignmentsState(NamedTuple):
    z: dict[str, Array]
    chains: tuple[State, ...]  # one for each likelihood
    rng_key: Array


class Assignments(MCMCKernel):
    """Gibbs updates of the labels, weights and hyperparameters of a model that is built from `blocks`.

    `self.model` is that model with the labels as sites, for the other blocks to share:

        block = Assignments(model)
        Gibbs([(NUTS(block.model), None), (block, block.sites)])
    """

    sample_field = "z"

    def __init__(self, model: Callable[..., Any]) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model, got {type(model).__name__}")
        self._original_model, self._model = model, partial(run_delegated, model)
        self.block_sites: list[BlockSites] = []
        self._num_warmup = 0

    @property
    def model(self) -> Callable[..., Any]:
        return self._model

    @staticmethod
    def sites(trace: Trace) -> list[str]:
        """Return the names of the sites that this block updates."""
        return [name for sites in find_block_sites(trace) for name in sites.names]

    def get_trace(self, args: Any, kwargs: Any, values: dict[str, Array]) -> Trace:
        """Return the model's trace, conditioned on `values` and on the other blocks' sites."""
        model = handlers.trace(conditioned(self._model))
        return model.get_trace(*args, **with_conditioning(kwargs, values))

    def _validate_model(self, args: Any, kwargs: Any) -> None:
        """Set `block_sites`, and raise ValueError if the Gibbs updates are invalid for the model."""
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != GIBBS_SITES_KWARG}
        if is_traced((args, kwargs)):
            if not self.block_sites:
                raise ValueError(
                    "the model's arguments are traced, so it cannot be validated: "
                    "call init once with concrete arguments"
                )
            return

        def trace_model(model: Callable[..., Any]) -> Trace:
            model = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_uniform(radius=1))
            return handlers.trace(model).get_trace(*args, **kwargs)

        # Parallel chains trace `init`, and validation needs concrete values.
        with jax.core.eval_context():
            trace, original_trace = trace_model(conditioned(self._model)), {}
            jax.eval_shape(lambda: original_trace.update(trace_model(self._original_model)))
            self.block_sites = find_block_sites(trace)
            validate_model(self.block_sites, partial(self.get_trace, args, kwargs), trace, original_trace)

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> AssignmentsState:
        if init_params is None:
            raise ValueError("Assignments is a block for numpyro.infer.Gibbs: see GibbsWithNUTS")
        self._validate_model(model_args, model_kwargs)
        self._num_warmup = num_warmup

        @jax.jit
        def init_state(key: Array, z: dict[str, Array]) -> AssignmentsState:
            trace = self.get_trace(model_args, model_kwargs, z)
            return self._update_chains(key, trace, lambda index, sampler, key: _init_chain(sampler, key))

        return init_state(rng_key, init_params)

    def sample(self, state: AssignmentsState, model_args: Any, model_kwargs: Any) -> AssignmentsState:
        merge_start, merge_end = (fraction * self._num_warmup for fraction in _MERGE_INTERVAL)

        def update_chain(index: int, sampler: Sampler, key: Array) -> State:
            chain = state.chains[index]._replace(rng_key=key)
            should_merge = (chain.sweep_count >= merge_start) & (chain.sweep_count < merge_end)
            labels = apply_if(should_merge, partial(_merge_duplicate, sampler), chain.assignments.labels)
            return sampler.run_sweep(chain._replace(assignments=chain.assignments._replace(labels=labels)))

        return self._update_chains(
            state.rng_key, self.get_trace(model_args, model_kwargs, state.z), update_chain
        )

    def _update_chains(
        self, key: Array, trace: Trace, update_chain: Callable[[int, Sampler, Array], State]
    ) -> AssignmentsState:
        key, *keys = jax.random.split(key, 1 + 2 * len(self.block_sites))
        z: dict[str, Array] = {}
        chains = []
        for index, sites in enumerate(self.block_sites):
            sampler = sites.build_sampler(trace)
            chains.append(update_chain(index, sampler, keys.pop()))
            z |= sites.extract_site_values(keys.pop(), sampler, chains[-1], trace)
        return AssignmentsState(z, tuple(chains), key)

    def refresh(self, state: AssignmentsState, model_args: Any, model_kwargs: Any) -> AssignmentsState:
        return state

    def wrap_model(self, wrapper: Callable[..., Any]) -> Self:
        kernel = copy.copy(self)
        kernel._model = wrapper(self._model)
        return kernel

    def get_constrain_fn(self, model_args: Any, model_kwargs: Any) -> Callable[..., Any]:
        return identity

    def get_diagnostics_str(self, state: AssignmentsState) -> str:
        return ", ".join(f"{jnp.mean(chain.z['num_components']):.0f} components" for chain in state.chains)


def _init_chain(sampler: Sampler, key: Array) -> State:
    """Return a state with labels sampled in proportion to the likelihood, which separates the components."""
    assignment_sampler: Any = sampler.assignment_sampler
    labels = draws.sample_categorical(
        draws.fold_in_key(key, 1), jax.nn.softmax(assignment_sampler.emission.log_likelihoods, 0)
    )
    return sampler.init_state(key, jnp.asarray(assignment_sampler.max_components), labels)


def _merge_duplicate(sampler: Sampler, labels: Array) -> Array:
    """Move one component's items to a larger one, if their log likelihood loss is below Schwarz's penalty.

    Duplicates of a large component would take about as many sweeps to merge as they have items. This move
    is not reversible: it only selects the initial state of the exact sampler.
    """
    assignment_sampler: Any = sampler.assignment_sampler
    log_likelihoods = assignment_sampler.emission.log_likelihoods
    sizes = jnp.bincount(labels, length=assignment_sampler.max_components)
    current = jnp.take_along_axis(log_likelihoods, labels[None], 0)
    losses = backend.sum_segments((current - log_likelihoods).T, labels, assignment_sampler.max_components)
    rank = sizes.argsort().argsort()
    is_allowed = (rank[:, None] < rank) & (sizes[:, None] > 0) & (losses < jnp.log1p(sizes)[:, None])
    source, target = jnp.unravel_index(jnp.argmax(is_allowed * sizes[:, None]), is_allowed.shape)
    return jnp.where(is_allowed.any() & (labels == source), target.astype(labels.dtype), labels)
