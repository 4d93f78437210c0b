"""Selection of the measure and the assignment sampler for a model and a kernel."""

from collections.abc import Callable

import numpy as np

from bnp_jax.assignments import marginal
from bnp_jax.assignments.base import AssignmentSampler, Grouping
from bnp_jax.assignments.chunked_paths import ChunkLayout
from bnp_jax.assignments.exchangeable import ExchangeableSampler
from bnp_jax.assignments.markov import MarkovSampler
from bnp_jax.assignments.tokens.collapsed import CollapsedTokenSampler
from bnp_jax.assignments.tokens.parallel import ParallelTokenSampler
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.data import Data
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.families.conjugate import ConjugateEmission
from bnp_jax.infer.moves.parallel_split_merge import build_parallel_split_merge
from bnp_jax.infer.moves.split_merge import SEQUENTIAL_SPLIT_MERGE
from bnp_jax.infer.sampler import Sampler
from bnp_jax.layers import ngg
from bnp_jax.measures.base import Measure
from bnp_jax.measures.dirichlet import MarginalDP, SliceDP, TruncatedDP
from bnp_jax.measures.truncated_nrm import TruncatedNRM
from bnp_jax.measures.untruncated_nrm import MarginalNRM, SliceNRM
from bnp_jax.models import HDPHMM, DependentModel, Model

_DP_MEASURES: dict[str, Callable[..., Measure]] = {
    "gibbs": TruncatedDP,
    "slice": SliceDP,
    "marginal": MarginalDP,
}
_NRM_MEASURES: dict[str, Callable[..., Measure]] = {
    "gibbs": TruncatedNRM,
    "slice": SliceNRM,
    "marginal": MarginalNRM,
}


def build_sampler(
    model: Model, data: Data, kernel: str, split_merge: bool = True, num_shards: int = 1
) -> Sampler:
    """Validate `data` and build its sampler on the host, for `num_shards` devices of the current target."""
    validate_data(model, data)
    priors, max_components = model.get_priors(data), model.get_max_components(data)
    measure: Measure = _DP_MEASURES[kernel](max_components)
    grouping = Grouping.from_data(data, np.zeros(len(data)), 1, "alpha" in priors)
    if isinstance(model, DependentModel):
        timeline = model.build_timeline(data)
        measure = _NRM_MEASURES[kernel](model.build_field_prior(data), max_components)
        grouping = Grouping.from_data(data, timeline.index, len(timeline), "alpha" in priors)
    if "group_sigma" in priors and kernel != "marginal":
        max_group_size = _get_max_group_size(data, ngg.MAX_GROUP_SIZE, "layer='ngg'", "layer='dp'")
        measure = ngg.NGGLayer(measure, grouping.time_index, data.num_items, max_group_size)
        grouping = Grouping.from_data(data, np.arange(len(data)), len(data), is_layered=False)
    assignment_sampler = _build_assignment_sampler(model, data, kernel, grouping, num_shards)
    supports_split_merge = (
        kernel != "marginal"
        and "group_sigma" not in priors
        and isinstance(assignment_sampler.emission, ConjugateEmission)
    )
    if not (split_merge and supports_split_merge):
        return Sampler(priors, measure, assignment_sampler)
    move = build_parallel_split_merge(assignment_sampler) if is_tuned_for_gpu() else SEQUENTIAL_SPLIT_MERGE
    return Sampler(priors, measure, assignment_sampler, move.compute_rate(data.num_items), move)


def validate_data(model: Model, data: Data) -> None:
    """Raise if `model` does not support `data`, or if `data` has no observed values."""
    model.validate_data(data)
    if data.num_items == 0 or np.isnan(data.values).all():
        raise ValueError(f"no data: {data!r} contains no observed values")


def _build_assignment_sampler(
    model: Model, data: Data, kernel: str, grouping: Grouping, num_shards: int
) -> AssignmentSampler:
    emission, max_components = model.family.bind(data), model.get_max_components(data)
    rows = emission.build_training_rows(data)
    emission.check_size(rows, max_components)
    if isinstance(model, HDPHMM):
        return MarkovSampler(
            emission,
            max_components,
            rows,
            ChunkLayout.compute_chunk_layout(data.num_items, max_components, num_shards),
            use_beam=kernel == "slice",
        )
    if kernel == "marginal":
        max_group_size = (
            _get_max_group_size(data, marginal.MAX_GROUP_SIZE, "the marginal kernel", "another kernel")
            if grouping.is_layered
            else 1
        )
        return marginal.MarginalSampler(
            emission, max_components, rows, data.group_index, grouping, max_group_size
        )
    if isinstance(emission, CategoricalEmission) and rows.incomplete_indices is None:
        return (ParallelTokenSampler if is_tuned_for_gpu() else CollapsedTokenSampler).from_data(
            emission, max_components, data, grouping, num_shards=num_shards
        )
    return ExchangeableSampler(emission, max_components, rows, data.group_index, grouping)


def _get_max_group_size(data: Data, limit: int, option: str, alternative: str) -> int:
    """Return the size of the largest group, or raise if it exceeds the `limit` of `option`."""
    group = int(data.lengths.argmax())
    if data.lengths[group] > limit:
        raise ValueError(
            f"{option} supports groups of up to {limit:,} items, but {data.ids[group]!r} has "
            f"{data.lengths[group]:,}: split it, or use {alternative}"
        )
    return int(data.lengths[group])
