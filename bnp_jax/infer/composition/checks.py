"""Validation that the conjugate updates of the blocks are correct for a user's model."""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.ops.provenance import eval_provenance

from bnp_jax.core.hyperparameters import validate_hyperparameter
from bnp_jax.infer.composition.embedding import (
    BlockSites,
    Trace,
    get_block_calls,
    get_latent_values,
    raise_unsupported_site,
    unwrap_distribution,
)

# Traces the delegated model, conditioned on values of all its latent sites.
TraceFunction: TypeAlias = Callable[[dict[str, Array]], Trace]

_MAX_AXIS_SUBSETS = 256


def validate_model(
    block_sites: list[BlockSites], get_trace: TraceFunction, trace: Trace, original_trace: Trace
) -> None:
    """Raise ValueError if the Gibbs updates of `block_sites` would be incorrect.

    `trace` is of the delegated model at concrete values, and `original_trace` of the unmodified model.
    """
    for name, site in original_trace.items():
        if name not in trace and site["type"] == "sample" and site["is_observed"]:
            raise_unsupported_site(name, "is conditioned on, but is internal to a block")
    for sites in block_sites:
        _validate_sites(sites, trace)
    _validate_dependencies(block_sites, get_trace, get_latent_values(trace))
    for sites in block_sites:
        _validate_exchangeable(sites, block_sites, get_trace, get_latent_values(trace))


def _validate_sites(sites: BlockSites, trace: Trace) -> None:
    for name in sites.names:
        site, display_name = trace[name], sites.likelihood if name == sites.labels else name
        if site["scale"] is not None and np.any(site["scale"] != 1):
            raise_unsupported_site(display_name, "is scaled")
        if any(isinstance(fn, dist.MaskedDistribution) for fn in unwrap_distribution(site["fn"])):
            raise_unsupported_site(
                display_name, "is masked; for missing items, mask the distribution that `component` returns"
            )
        if name in sites.blocks and site["cond_indep_stack"]:
            raise_unsupported_site(name, "lies in a plate")
    for name, value in sites.get_arguments(trace).items():
        if name == "group_sigma":
            raise_unsupported_site(str(sites.layer), "is an NGG layer; omit its sigma")
        shape = np.shape(value) if name == "mass" and sites.field else ()
        if np.shape(value) != shape or len(shape) > 1:
            raise_unsupported_site(
                sites.measure, f"needs one {name}, but has a batch of shape {np.shape(value)}"
            )
        if name in sites.hyperparameters:
            upper_bound = 1.0 if name == "sigma" else np.inf
            site_name = f"site {sites.hyperparameters[name]!r}"
            validate_hyperparameter(
                site_name, sites.get_prior(trace, name), shape=shape, upper_bound=upper_bound
            )


def _compute_log_densities(trace: Trace) -> dict[str, Any]:
    """Return each sample site's log density: -inf outside its support, even for an improper prior."""
    sites = {name: (site["fn"], site["value"]) for name, site in trace.items() if site["type"] == "sample"}
    return {
        name: fn.log_prob(x).sum() if np.all(fn.support(x)) else -np.inf for name, (fn, x) in sites.items()
    }


def _validate_dependencies(
    block_sites: list[BlockSites], get_trace: TraceFunction, values: dict[str, Array]
) -> None:
    def compute_outputs(**values: Array) -> tuple[dict[str, Any], dict[str, Any]]:
        trace = get_trace(values)
        sample_sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
        densities = {
            name: [site["fn"].log_prob(site["value"]), site["scale"]] for name, site in sample_sites.items()
        }
        constants = {
            name: [
                call.layout,
                [x for key, x in call.hyperparameters.items() if key not in sites.hyperparameters],
            ]
            for sites in block_sites
            for name, call in get_block_calls(trace).items()
            if name in sites.names
        }
        return densities, constants

    densities, constants = (
        {name: frozenset().union(*jax.tree.leaves(sources)) for name, sources in provenance.items()}
        for provenance in eval_provenance(compute_outputs, **values)
    )
    for name, sources in constants.items():
        if sources:
            raise_unsupported_site(
                name.removesuffix("_labels"),
                f"has an argument computed from {min(sources)!r}. A hyperparameter must be a constant, "
                "a prior or a sample site's own value, and q a constant or a fixed prior",
            )
    gibbs_sites = {name for sites in block_sites for name in {*sites.names} - {sites.labels}}
    for name, sources in densities.items():
        if dependencies := (sources & gibbs_sites) - {name}:
            raise_unsupported_site(name, f"depends on {min(dependencies)!r}, whose update would ignore it")


def _validate_exchangeable(
    sites: BlockSites, block_sites: list[BlockSites], get_trace: TraceFunction, values: dict[str, Array]
) -> None:
    """Raise ValueError unless permuting some axes of other sites only renumbers the components of `sites`.

    The updates reorder the slots without moving the atoms, which is correct only for exchangeable slots.
    """
    trace = get_trace(values)
    max_components = sites.get_max_components(trace)
    gibbs_sites = {name for other in block_sites for name in other.names}
    cycle = np.random.default_rng(0).permutation(max_components)
    order = np.roll(cycle, 1)[cycle.argsort()]
    axes = [
        (name, axis)
        for name, value in values.items()
        for axis in range(jnp.ndim(value))
        if name not in gibbs_sites and value.shape[axis] == max_components
    ]

    def summarise_trace(trace: Trace) -> dict[str, Any]:
        return _compute_log_densities(trace) | {
            other.likelihood: other.compute_log_likelihoods(trace) for other in block_sites
        }

    expected = summarise_trace(trace)
    expected[sites.likelihood] = expected[sites.likelihood][order]
    subsets = (subset for count in range(len(axes), -1, -1) for subset in itertools.combinations(axes, count))
    closest_mismatches: list[str] = []
    for subset in itertools.islice(subsets, _MAX_AXIS_SUBSETS):
        permuted = dict(values)
        for name, axis in subset:
            permuted[name] = jnp.take(permuted[name], order, axis)
        actual = summarise_trace(get_trace(permuted))
        mismatches = [
            name for name in actual if not np.allclose(actual[name], expected[name], 1e-4, 1e-4, True)
        ]
        if not mismatches:
            return
        if not closest_mismatches or (
            sites.likelihood in closest_mismatches and sites.likelihood not in mismatches
        ):
            closest_mismatches = mismatches
    raise_unsupported_site(
        closest_mismatches[0],
        f"has a log density that changes when the {max_components} component indices are permuted. "
        "GibbsWithNUTS requires exchangeable components: give all of them the same prior, with no ordering "
        "constraint, or use NUTS",
    )
