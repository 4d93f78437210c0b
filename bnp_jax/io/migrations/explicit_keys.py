"""From format 1, whose keys were Python field paths, to the keys of `schema`."""

import re

from bnp_jax.io.files import Arrays, Manifest

# Applied in order. Each pattern is anchored, so the names in a user's components never match.
_ARRAY_RENAMES = {
    r"^(snapshots|draws\.parameters)\.values\.": r"\1.hyperparameters.",
    r"^snapshots\.key$": "snapshots.rng_key",
    r"^snapshots\.age$": "snapshots.sweep_count",
    r"^snapshots\.latent\.values$": "snapshots.assignments.imputed_values",
    r"^snapshots\.latent\.": "snapshots.assignments.",
    r"^snapshots\.weights\.": "snapshots.measure.",
    r"^draws\.number$": "draws.index",
    r"^draws\.probes$": "draws.label_subsample",
}
# The state of a measure nests, so these are replaced at any depth under "snapshots.measure".
_MEASURE_RENAMES = {
    "log_rest": "log_remaining_weight",
    "hidden": "state",
    "active": "is_active",
    "urn": "predictive",
    "place": "atom_index",
}


def restructure_manifest(manifest: Manifest, arrays: Arrays) -> None:
    """Rename the manifest's keys, and turn its outline of the model into a partial signature."""
    data, settings, outline = manifest["data"], manifest["settings"], manifest.pop("outline")
    data["kind"], data["num_unknown"] = manifest.pop("container"), data.pop("_unknown")
    settings["max_capacity"], settings["pinned_defaults"] = settings.pop("ceiling"), {}
    manifest["num_warmup_completed"] = manifest.pop("warmed")
    manifest["max_components"] = outline["max_components"]
    if "model" in manifest:
        return
    manifest["model_omission_reason"] = manifest.pop("model_left_out")
    signature = {"model": outline["model"], "model.family": outline["family"]}
    signature["model.max_components"] = outline["max_components"]
    signature |= {f"priors.{name}": prior for name, prior in outline["hyperparameters"].items()}
    manifest["model_signature"] = {
        path: value if isinstance(value, str) else _encode_float32(value) for path, value in signature.items()
    }


def rename_arrays(manifest: Manifest, arrays: Arrays) -> None:
    """Rename the arrays of the draws and the snapshots."""
    for old_name in list(arrays):
        name = old_name
        for pattern, replacement in _ARRAY_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.startswith("snapshots.measure."):
            name = ".".join(_MEASURE_RENAMES.get(key, key) for key in name.split("."))
        arrays[name] = arrays.pop(old_name)


def _encode_float32(value: float | list[float]) -> Manifest:
    elements, shape = (value, [len(value)]) if isinstance(value, list) else ([value], [])
    return {"kind": "list", "values": elements, "dtype": "<f4", "shape": shape}
