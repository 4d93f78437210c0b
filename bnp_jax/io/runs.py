"""Encoding a run as a manifest and named arrays.

Draws and snapshots are stored leaf by leaf. The model determines their pytree structure, so the file names
none of their classes, and a user-defined family needs no special handling.
"""

import dataclasses

import jax
import numpy as np

from bnp_jax.infer.running.capacity import resize_model
from bnp_jax.infer.running.draw_storage import Draw, Parameters, get_label_dtype
from bnp_jax.infer.running.loop import cast_snapshot, compute_snapshot_shapes
from bnp_jax.infer.running.record import Run, Settings
from bnp_jax.infer.sampler import Snapshot
from bnp_jax.io import files, schema, trees
from bnp_jax.io.defaults import apply_pinned_defaults
from bnp_jax.io.files import TRACE_PREFIX, Arrays, FilePath, Manifest
from bnp_jax.io.migrations import migrate_contents
from bnp_jax.io.signatures import (
    compute_reference_log_likelihood,
    compute_signature,
    validate_reference_log_likelihood,
    validate_signature,
)
from bnp_jax.io.values import decode_value, encode_value
from bnp_jax.measures.atoms import Atoms
from bnp_jax.models import Model
from bnp_jax.models.base import validate_model

_SNAPSHOT_LABELS = "snapshots.assignments.labels"
_REFERENCE_LOG_LIKELIHOOD = "model.reference_log_likelihood"
# A draw has all its labels or a subsample of them, so the two lengths need two arrays.
_DRAW_LABELS = {True: "draws.labels", False: "draws.label_subsample"}


def write_run(path: FilePath, run: Run) -> None:
    """Save `run` to `path`. Under `jax.distributed`, only process 0 writes."""
    if jax.process_index() == 0:
        files.write_file(path, *encode_run(run))


def read_run(path: FilePath, model: Model | None = None) -> Run:
    """Return the run saved at `path`. A `model` must equal the fitted model, and replaces it."""
    if model is not None:
        validate_model(model)
    version, manifest, arrays = files.read_file(path)
    try:
        migrate_contents(version, manifest, arrays)
        if model is not None or "model" in manifest:
            return _decode_run(manifest, arrays, model)
    except (KeyError, TypeError, ValueError) as error:
        problem = "cannot be read" if model is None else "was not made by this model"
        raise ValueError(f"{path} {problem}: {'it lacks ' * isinstance(error, KeyError)}{error}") from error
    raise ValueError(
        f"{path} does not hold its model, because {manifest.get('model_omission_reason')}: "
        "build the same model again and pass it as model=..."
    )


def encode_run(run: Run) -> tuple[Manifest, Arrays]:
    """Return the manifest and arrays that store `run`."""
    arrays = {TRACE_PREFIX + name: np.asarray(trace) for name, trace in run.trace.items()}
    manifest = {
        "data": encode_value(run.data, "data", arrays),
        "settings": {schema.get_key(Settings, name): value for name, value in vars(run.settings).items()},
        "max_components": run.max_components,
        "num_warmup_completed": run.num_warmup_completed,
        "seconds": run.seconds,
    }
    try:
        manifest["model"] = encode_value(run.model, "model", arrays)
    except TypeError as error:
        manifest["model_omission_reason"] = str(error)
        manifest["model_signature"] = {
            path: encode_value(value, f"model.signature.{index}", arrays)
            for index, (path, value) in enumerate(compute_signature(run.model, run.data).items())
        }
        if (log_likelihood := compute_reference_log_likelihood(run)) is not None:
            arrays[_REFERENCE_LOG_LIKELIHOOD] = log_likelihood
    if run.reference_labels is not None:
        arrays["anchor"] = run.reference_labels
    if run.history is not None:
        arrays["history"] = run.history
    if run.snapshots:
        arrays |= trees.flatten_tree("snapshots", trees.stack_trees(run.snapshots))
        arrays[_SNAPSHOT_LABELS] = arrays[_SNAPSHOT_LABELS].astype(get_label_dtype(run.max_components))
    if run.draws:
        arrays |= _encode_draws(run.draws)
    return manifest, arrays


def _decode_run(manifest: Manifest, arrays: Arrays, model_argument: Model | None) -> Run:
    data = decode_value(manifest["data"], arrays)
    fields = {schema.get_field(Settings, key): value for key, value in manifest["settings"].items()}
    settings = Settings(**fields)
    settings = dataclasses.replace(settings, init_components=tuple(settings.init_components))

    def resolve_model(model: Model) -> Model:
        model = apply_pinned_defaults(model, settings.pinned_defaults)
        model.validate_data(data)
        return model if model.max_components else resize_model(model, data, manifest["max_components"])

    if "model" in manifest:
        model = resolve_model(decode_value(manifest["model"], arrays))
    if model_argument is not None:
        if "model" in manifest:
            expected = compute_signature(model, data)
        else:
            expected = {path: decode_value(x, arrays) for path, x in manifest["model_signature"].items()}
        model = resolve_model(model_argument)
        validate_signature(compute_signature(model, data), expected)
    run = Run(
        model,
        data,
        settings,
        trees.select_arrays(TRACE_PREFIX, arrays),
        num_warmup_completed=manifest["num_warmup_completed"],
        seconds=manifest["seconds"],
        reference_labels=arrays.get("anchor"),
        history=arrays.get("history"),
    )
    run = dataclasses.replace(run, draws=_decode_draws(run, arrays), snapshots=_decode_snapshots(run, arrays))
    if _REFERENCE_LOG_LIKELIHOOD in arrays:
        validate_reference_log_likelihood(run, arrays[_REFERENCE_LOG_LIKELIHOOD])
    return run


def _encode_draws(chains: list[list[Draw]]) -> Arrays:
    """Return the draws of all `chains` as named arrays [chain, stored draw, ...]."""
    index, sizes, parameters = trees.stack_trees(
        [
            trees.stack_trees([(draw.trace_index, draw.sizes, draw.parameters) for draw in draws])
            for draws in chains
        ]
    )
    arrays = {"draws.index": index, "draws.sizes": sizes} | trees.flatten_tree("draws.parameters", parameters)
    arrays["draws.has_all_labels"] = np.array([draw.has_all_labels for draw in chains[0]])
    for has_all_labels, name in _DRAW_LABELS.items():
        labels = np.array(
            [[draw.labels for draw in draws if draw.has_all_labels == has_all_labels] for draws in chains]
        )
        if labels.size:
            arrays[name] = labels
    return arrays


def _decode_draws(run: Run, arrays: Arrays) -> list[list[Draw]]:
    if "draws.index" not in arrays:
        return []
    stacked = arrays["draws.index"], _decode_parameters(run, arrays), arrays["draws.sizes"]
    chains = []
    for chain_index, chain in enumerate(trees.unstack_tree(stacked)):
        labels = {
            key: iter(arrays[name][chain_index]) for key, name in _DRAW_LABELS.items() if name in arrays
        }
        rows = zip(trees.unstack_tree(chain), arrays["draws.has_all_labels"].tolist(), strict=True)
        chains.append(
            [
                Draw(int(index), parameters, sizes, next(labels[has_all_labels]))
                for (index, parameters, sizes), has_all_labels in rows
            ]
        )
    return chains


def _decode_parameters(run: Run, arrays: Arrays) -> Parameters:
    """Return the parameters of all stored draws, with leaves [chain, stored draw, ...]."""
    prefix = "draws.parameters."
    stored = trees.select_arrays(prefix, arrays)
    values_by_key: dict = {key: stored.get(key) for key in schema.get_keys(Parameters).values()}
    values_by_key["hyperparameters"] = trees.select_arrays("hyperparameters.", stored)
    if trees.select_arrays("components", stored):
        template = jax.eval_shape(lambda: run.emission.blank(run.max_components))
        values_by_key["components"] = trees.restore_tree(prefix + "components", template, arrays, 2)
    if atoms := trees.select_arrays("atoms.", stored):
        values_by_key["atoms"] = Atoms._make(
            atoms.get(schema.get_key(Atoms, field)) for field in Atoms._fields
        )
    return Parameters(**{schema.get_field(Parameters, key): value for key, value in values_by_key.items()})


def _decode_snapshots(run: Run, arrays: Arrays) -> list[Snapshot]:
    if _SNAPSHOT_LABELS not in arrays:
        return []
    shapes = compute_snapshot_shapes(run)
    # Cast to the precision of this process, which may differ from that of the process that saved the file.
    return trees.unstack_tree(cast_snapshot(trees.restore_tree("snapshots", shapes, arrays, 1), shapes))
