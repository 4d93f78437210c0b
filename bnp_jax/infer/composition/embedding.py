"""The blocks of a user's model, read from its trace and rebuilt as one `Sampler` for each likelihood."""

from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from bnp_jax.assignments.base import Grouping
from bnp_jax.assignments.chunked_paths import ChunkLayout
from bnp_jax.assignments.exchangeable import ExchangeableSampler
from bnp_jax.assignments.markov import MarkovSampler
from bnp_jax.blocks.likelihoods import compute_log_likelihoods
from bnp_jax.blocks.sites import BlockCall, Delegated
from bnp_jax.core.hyperparameters import HyperparameterState
from bnp_jax.distributions.markov import LOG_ZERO
from bnp_jax.families.base import Emission, LogLikelihood
from bnp_jax.families.rows import Rows, take_rows
from bnp_jax.infer.sampler import Sampler, State
from bnp_jax.measures.dirichlet import TruncatedDP
from bnp_jax.measures.truncated_nrm import TruncatedNRM

Trace: TypeAlias = dict[str, dict[str, Any]]

_MEASURE_KINDS = ("sticks", "measure")


def raise_unsupported_site(site: str, reason: str) -> NoReturn:
    raise ValueError(f"cannot make Gibbs updates in this model: site {site!r} {reason}")


def unwrap_distribution(fn: dist.Distribution) -> list[dist.Distribution]:
    """Return `fn`, followed by each base distribution that it only reshapes or masks."""
    is_wrapper = isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution)
    return [fn, *(unwrap_distribution(fn.base_dist) if is_wrapper else [])]


def get_latent_values(trace: Trace) -> dict[str, Array]:
    return {
        name: site["value"]
        for name, site in trace.items()
        if site["type"] == "sample" and not site["is_observed"]
    }


def get_block_calls(trace: Trace) -> dict[str, BlockCall]:
    """Return the `BlockCall` of each delegated site in `trace`, by site name."""
    bases = {
        name: unwrap_distribution(site["fn"])[-1] for name, site in trace.items() if site["type"] == "sample"
    }
    return {name: base.call for name, base in bases.items() if isinstance(base, Delegated)}


class PrecomputedEmission(Emission):
    """Components that another kernel updates. A sweep reads only their `log_likelihoods` [K, N]."""

    log_likelihoods: Array

    def blank(self, size: int) -> None:
        return None

    def log_likelihood(self, components: None, rows: Rows) -> LogLikelihood:
        return lambda index: take_rows(self.log_likelihoods.T, index).T

    def update(
        self, key: Array, components: None, hypers: HyperparameterState, rows: Rows, labels: Array
    ) -> Any:
        return components, hypers

    def _raise_unsupported(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("PrecomputedEmission has no components: they are sites of the user's model")

    prior = simulate = describe = _raise_unsupported


class BlockSites(NamedTuple):
    """The site names of one likelihood, and of the blocks that it depends on."""

    labels: str
    layer: str | None  # group weights or transitions
    measure: str
    field: str | None
    hyperparameters: dict[str, str]  # the site of each learned hyperparameter

    @property
    def likelihood(self) -> str:
        return self.labels.removesuffix("_labels")

    @property
    def blocks(self) -> list[str]:
        return [name for name in (self.field, self.measure, self.layer) if name]

    @property
    def names(self) -> list[str]:
        return [*self.hyperparameters.values(), *self.blocks, self.labels]

    def get_max_components(self, trace: Trace) -> int:
        return trace[self.measure]["value"].shape[-1]

    def get_arguments(self, trace: Trace) -> dict[str, Any]:
        """Return the argument that the blocks received for each hyperparameter."""
        calls = get_block_calls(trace)
        return {name: value for block in self.blocks for name, value in calls[block].hyperparameters.items()}

    def get_prior(self, trace: Trace, name: str) -> dist.Distribution:
        """Return the elementwise prior of the learned hyperparameter `name`."""
        return next(
            fn
            for fn in unwrap_distribution(trace[self.hyperparameters[name]]["fn"])
            if not isinstance(fn, dist.Independent)
        )

    def compute_log_likelihoods(self, trace: Trace) -> Array:
        """Return the log likelihood [K, N] of each item under each component."""
        max_components = self.get_max_components(trace)
        component = get_block_calls(trace)[self.labels].component
        log_likelihoods = compute_log_likelihoods(component, max_components, trace[self.likelihood]["value"])
        flattened = jax.vmap(lambda row: jnp.broadcast_to(row, trace[self.labels]["value"].shape).ravel())(
            log_likelihoods
        )
        return jnp.where(flattened > LOG_ZERO, flattened, LOG_ZERO)

    def build_sampler(self, trace: Trace) -> Sampler:
        """Return a `Sampler` for these sites, given the values of all other sites in `trace`."""
        calls, max_components = get_block_calls(trace), self.get_max_components(trace)
        priors = self.get_arguments(trace) | {
            name: self.get_prior(trace, name) for name in self.hyperparameters
        }
        measure_call, labels_call = calls[self.measure], calls[self.labels]
        measure = (
            TruncatedDP(max_components)
            if measure_call.kind == "sticks"
            else TruncatedNRM(measure_call.layout, max_components)
        )
        emission = PrecomputedEmission(self.compute_log_likelihoods(trace))
        layout = jnp.broadcast_to(labels_call.layout, trace[self.labels]["value"].shape).ravel()
        # A sweep uses an item's position only to test whether it is a first step.
        rows = Rows(jnp.zeros((len(layout), 1)), (layout == 0).astype(jnp.int32))
        if labels_call.kind == "hmm":
            return Sampler(
                priors,
                measure,
                MarkovSampler(
                    emission,
                    max_components,
                    rows,
                    ChunkLayout.compute_chunk_layout(len(layout), max_components),
                    False,
                ),
            )
        num_times = trace[self.measure]["value"].size // max_components
        time = jnp.asarray(calls[self.layer].layout if self.layer else jnp.arange(num_times), jnp.int32)
        sizes = jnp.bincount(layout, length=len(time)).astype(float)
        grouping = Grouping(time, num_times, self.layer is not None, sizes, jnp.ones_like(sizes))
        return Sampler(
            priors,
            measure,
            ExchangeableSampler(emission, max_components, rows, layout.astype(jnp.int32), grouping),
        )

    def extract_site_values(
        self, key: Array, sampler: Sampler, state: State, trace: Trace
    ) -> dict[str, Array]:
        """Return the sites' values in `state`, shaped as in `trace`. Group weights are sampled with `key`."""
        assignment_sampler, assignments = sampler.assignment_sampler, state.assignments
        values = {site: state.hyperparameters[name] for name, site in self.hyperparameters.items()}
        values |= {self.labels: assignments.labels, self.measure: state.weights.log_weights}
        if self.field:
            values[self.field] = state.weights.atoms.field
        if self.layer and isinstance(assignment_sampler, ExchangeableSampler):
            values[self.layer] = assignment_sampler.sample_group_log_weights(
                key, assignments, state.weights, HyperparameterState(sampler.priors, state.hyperparameters)
            )
        elif self.layer:
            values[self.layer] = jnp.asarray(assignments.log_transitions)[:-1]
        return {name: value.reshape(jnp.shape(trace[name]["value"])) for name, value in values.items()}


def find_block_sites(trace: Trace) -> list[BlockSites]:
    """Return the `BlockSites` of each likelihood in the `trace` of a delegated model."""
    calls, latent_values = get_block_calls(trace), get_latent_values(trace)

    def find_site(value: Any) -> str | None:
        return next((name for name in latent_values if latent_values[name] is value), None)

    def find_parent(name: str, *kinds: str) -> str:
        site = find_site(calls[name].inputs[0])
        if site not in calls or calls[site].kind not in kinds:
            raise_unsupported_site(
                name.removesuffix("_labels"),
                "must be given a suitable block's weights unmodified; select rows with `group` or `time`",
            )
        return site

    def collect_sites(labels: str) -> BlockSites:
        is_hmm = calls[labels].kind == "hmm"
        parent = (
            find_parent(labels, "transitions") if is_hmm else find_parent(labels, "groups", *_MEASURE_KINDS)
        )
        layer, measure = (
            (None, parent)
            if calls[parent].kind in _MEASURE_KINDS
            else (parent, find_parent(parent, *_MEASURE_KINDS))
        )
        field = find_parent(measure, "field") if calls[measure].inputs else None
        sites = BlockSites(labels, layer, measure, field, {})
        if is_hmm and find_site(calls[labels].inputs[1]) != measure:
            raise_unsupported_site(sites.likelihood, f"must take its first state from {measure!r}")
        argument_sites = {name: find_site(value) for name, value in sites.get_arguments(trace).items()}
        return sites._replace(hyperparameters={name: site for name, site in argument_sites.items() if site})

    for name in calls.keys() - latent_values.keys():
        raise_unsupported_site(name, "is conditioned on")
    block_sites = [collect_sites(name) for name, call in calls.items() if call.component]
    if not block_sites:
        raise ValueError("this model has no blocks.mixture or blocks.hmm: use NUTS as its kernel")
    gibbs_sites = [name for sites in block_sites for name in sites.names]
    for name in [*calls, *gibbs_sites]:
        if gibbs_sites.count(name) != 1:
            raise_unsupported_site(
                name,
                "is used more than once"
                if name in gibbs_sites
                else "leads to no blocks.mixture or blocks.hmm",
            )
    return block_sites
