"""The only mapping from Python classes and fields to the names in a saved file.

The strings on the right are the file format. Renaming a class or a field changes only the left side.
Changing a string, or the meaning or default of a field, needs a step in `migrations`.
"""

from typing import NamedTuple

from bnp_jax import families, models
from bnp_jax.assignments.base import AssignmentState
from bnp_jax.assignments.marginal import TableAssignments
from bnp_jax.assignments.tokens.base import TokenCounts
from bnp_jax.data import Corpus, Data, Groups, Sequences
from bnp_jax.distributions.multipliers import Smooth
from bnp_jax.families.diagonal import DiagonalParameters
from bnp_jax.families.regression import RegressionParameters
from bnp_jax.families.scaling import GaussianFamily
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.infer.running.record import Settings
from bnp_jax.infer.sampler import Snapshot
from bnp_jax.measures.atoms import Atoms
from bnp_jax.measures.base import PredictiveWeights, Weights
from bnp_jax.measures.truncated_nrm import TruncatedNRMState


class ClassSchema(NamedTuple):
    """How one class is stored. A subclass inherits the `keys` of its bases."""

    kind: str | None  # the class's name in the manifest; None if a file never names it
    keys: dict[str, str]  # the file key of each Python field


def _build_entry(kind: str | None = None, /, **keys: str) -> ClassSchema:
    return ClassSchema(kind, keys)


SCHEMA: dict[type, ClassSchema] = {
    # Models.
    models.Model: _build_entry(family="family", max_components="max_components"),
    models.HDP: _build_entry("HDP", alpha="alpha", gamma="gamma"),
    models.HDPHMM: _build_entry(
        "HDPHMM", alpha="alpha", gamma="gamma", kappa="kappa", expected_duration="expected_duration"
    ),
    models.DependentModel: _build_entry(
        num_regions="num_regions",
        mass="mass",
        sigma="sigma",
        q="q",
        alpha="alpha",
        group_sigma="group_sigma",
        layer="layer",
        period="period",
    ),
    models.MNRM: _build_entry("MNRM"),
    models.TNRM: _build_entry("TNRM", remainders="remainders"),
    Smooth: _build_entry("Smooth", range="range", scale="scale"),
    # Families and their component parameters.
    families.Categorical: _build_entry("Categorical", concentration="concentration", word_prior="word_prior"),
    families.Poisson: _build_entry("Poisson", shape="shape", mean="mean"),
    GaussianFamily: _build_entry(spread="spread", loc="loc", scale="scale"),
    families.Normal: _build_entry("Normal", covariance="covariance"),
    families.AutoRegressive: _build_entry("AutoRegressive", lags="lags"),
    RegressionParameters: _build_entry(coefficients="coefficients", covariance="covariance"),
    DiagonalParameters: _build_entry(mean="mean", variance="variance"),
    # Data.
    Data: _build_entry(
        values="values",
        lengths="lengths",
        ids="ids",
        times="times",
        vocabulary="vocabulary",
        columns="columns",
        _unknown_counts="num_unknown",
        _has_ids="has_ids",
        _row_labels="row_labels",
        _source_ids="source_ids",
        _has_fixed_width="has_fixed_width",
        _raw_values="raw_values",
        _raw_vocabulary="raw_vocabulary",
        _order_bounds="order_bounds",
        _has_literal_times="has_literal_times",
    ),
    Corpus: _build_entry("Corpus"),
    Groups: _build_entry("Groups"),
    Sequences: _build_entry("Sequences"),
    # The run.
    Settings: _build_entry(
        kernel="kernel",
        seed="seed",
        num_warmup="num_warmup",
        num_samples="num_samples",
        init_components="init_components",
        max_capacity="max_capacity",
        split_merge="split_merge",
        pinned_defaults="pinned_defaults",
    ),
    Parameters: _build_entry(
        components="components",
        weights="weights",
        hyperparameters="hyperparameters",
        transitions="transitions",
        atoms="atoms",
    ),
    # The state of a chain.
    Snapshot: _build_entry(
        hyperparameters="hyperparameters",
        weights="measure",
        assignments="assignments",
        key="rng_key",
        sweep_count="sweep_count",
    ),
    Weights: _build_entry(
        log_weights="log_weights",
        log_remaining_weight="log_remaining_weight",
        aux_state="state",
        atoms="atoms",
        is_active="is_active",
        predictive="predictive",
    ),
    PredictiveWeights: _build_entry(log_scale="log_scale", log_new="log_new", sigma="sigma"),
    TruncatedNRMState: _build_entry(atom_index="atom_index", arrival="arrival"),
    Atoms: _build_entry(
        field="field",
        log_u="log_u",
        log_totals="log_totals",
        log_remaining_mass="log_beyond",
        log_jumps="log_jumps",
        region="region",
        is_remainder="is_remainder",
        pattern="pattern",
        is_anchor="is_anchor",
    ),
    AssignmentState: _build_entry(
        labels="labels",
        mean_log_likelihood="mean_log_likelihood",
        components="components",
        counts="counts",
        imputed_values="imputed_values",
        log_transitions="log_transitions",
    ),
    TokenCounts: _build_entry(
        tokens="tokens", word_tables="word_tables", topic_tables="topic_tables", by_part="by_part"
    ),
    TableAssignments: _build_entry(table_index="table", log_v="log_v"),
}


def get_kind(cls: type) -> str | None:
    """Return the manifest name of exactly `cls`, or None if a file cannot name it."""
    return SCHEMA[cls].kind if cls in SCHEMA else None


def get_class(kind: str) -> type:
    """Return the class named `kind`: the inverse of `get_kind`."""
    for cls, entry in SCHEMA.items():
        if entry.kind == kind:
            return cls
    raise ValueError(f"it names {kind!r}, which is not a known model, family or prior")


def get_keys(cls: type) -> dict[str, str]:
    """Return the file key of each field of `cls` that `SCHEMA` lists."""
    bases = [base for base in reversed(cls.__mro__) if base in SCHEMA]
    return {field: key for base in bases for field, key in SCHEMA[base].keys.items()}


def get_key(cls: type, field: str) -> str:
    """Return the file key of `field`. The fields of a user-defined class keep their own names."""
    return get_keys(cls).get(field, field)


def get_field(cls: type, key: str) -> str:
    """Return the field with file key `key`: the inverse of `get_key`."""
    return {key: field for field, key in get_keys(cls).items()}.get(key, key)
