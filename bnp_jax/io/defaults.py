"""Pinned defaults: the values that a model's default arguments had in the version that made a fit."""

import dataclasses
from typing import Any

from bnp_jax.core.record import Record
from bnp_jax.io import schema, values
from bnp_jax.io.files import Manifest


def pin_default(manifest: Manifest, kind: str, key: str, value: Any) -> None:
    """Set the default of field `key` of class `kind` and its subclasses to `value`, in a migration step.

    `value` is anything that `values.encode_value` accepts, with lists instead of arrays.
    """
    pinned_defaults = manifest["settings"]["pinned_defaults"]
    pinned_defaults.setdefault(kind, {}).setdefault(key, values.encode_value(value, key, {}))


def apply_pinned_defaults(record: Any, pinned_defaults: dict[str, dict[str, Any]]) -> Any:
    """Return `record` with the pinned value in each pinned field that is at its default, at any depth."""
    if not isinstance(record, Record):
        return record
    pinned = {
        schema.get_field(type(record), key): value
        for kind, defaults_by_key in pinned_defaults.items()
        if isinstance(record, schema.get_class(kind))
        for key, value in defaults_by_key.items()
    }
    changes = {}
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        value = getattr(record, field.name)
        if field.name in pinned and type(value) is type(field.default) and value == field.default:
            value = values.decode_value(pinned[field.name], {})
        changes[field.name] = apply_pinned_defaults(value, pinned_defaults)
    return record.replace(**changes)
