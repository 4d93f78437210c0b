"""Models, data and labels as JSON. A file can name only known classes, so reading it runs no code."""

import dataclasses
import datetime
import decimal
import inspect
import pathlib
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from bnp_jax.data import Data
from bnp_jax.io import schema
from bnp_jax.io.files import Arrays

_DISTRIBUTIONS: dict[str, type] = {
    f"dist.{name}": member
    for name, member in vars(dist).items()
    if isinstance(member, type) and issubclass(member, dist.Distribution)
}
_DISTRIBUTION_KINDS = {member: kind for kind, member in _DISTRIBUTIONS.items()}


def _get_zone_name(time: Any) -> str | None:
    """Return the time zone name if pandas can parse it. Otherwise return None: only the offset is saved."""
    try:
        return str(pd.DatetimeTZDtype(tz=str(time.tzinfo)).tz)
    except (KeyError, ValueError, TypeError, OSError):
        return None


def _parse_timestamp(text: str, zone: str | None, unit: str = "us") -> pd.Timestamp:
    time = pd.Timestamp(text).as_unit(unit)
    return time.tz_convert(zone) if zone else time


# For each kind of label: its type, an encoder to parts, and a decoder. Subclasses precede their bases.
_LABEL_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "tuple": (tuple, list, lambda *parts: parts),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "timestamp": (pd.Timestamp, lambda x: [x.isoformat(), _get_zone_name(x), x.unit], _parse_timestamp),
    "datetime": (
        datetime.datetime,
        lambda x: [x.isoformat(), _get_zone_name(x)],
        lambda *parts: _parse_timestamp(*parts).to_pydatetime(),
    ),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, lambda x: [x.isoformat()], datetime.time.fromisoformat),
    "datetime64": (np.datetime64, lambda x: [str(x)], np.datetime64),
    "timedelta64": (
        np.timedelta64,
        lambda x: [x.astype(np.int64), np.datetime_data(x.dtype)],
        np.timedelta64,
    ),
    "timedelta": (datetime.timedelta, lambda x: [str(pd.Timedelta(x))], pd.Timedelta),
    "period": (pd.Period, lambda x: [x.ordinal, x.freqstr], lambda n, freq: pd.Period(ordinal=n, freq=freq)),
    "interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
    "windows_path": (pathlib.PureWindowsPath, lambda x: [str(x)], pathlib.PureWindowsPath),
    "path": (pathlib.PurePath, lambda x: [str(x)], pathlib.Path),
    "uuid": (uuid.UUID, lambda x: [str(x)], uuid.UUID),
    "decimal": (decimal.Decimal, lambda x: [str(x)], decimal.Decimal),
}
_STORABLE_LABEL_TYPES: tuple[type, ...] = (str, int, float, np.integer, np.floating, np.bool_, type(None))
_STORABLE_LABEL_TYPES += tuple(cls for cls, _, _ in _LABEL_CODECS.values())


def encode_value(value: Any, name: str, arrays: Arrays) -> Any:
    """Return `value` as JSON, adding its arrays to `arrays` under `name`. Raise TypeError if unsupported."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [x if type(x) is str else encode_value(x, f"{name}.{i}", arrays) for i, x in enumerate(value)]
    kind, parts = _split_value(value, name, arrays)
    return {"kind": kind} | {key: encode_value(part, f"{name}.{key}", arrays) for key, part in parts.items()}


def _split_value(value: Any, name: str, arrays: Arrays) -> tuple[str, dict[str, Any]]:
    if isinstance(value, pd.RangeIndex):
        return "range", {"start": value.start, "stop": value.stop, "step": value.step, "name": value.name}
    if isinstance(value, pd.Index):
        has_numpy_dtype = isinstance(value.dtype, np.dtype)
        values = value.to_numpy() if has_numpy_dtype else value.to_numpy(object)
        return "index", {"values": values, "dtype": _get_dtype_name(value.dtype), "name": value.name}
    if isinstance(value, np.ndarray | jax.Array):
        value = np.asarray(value)
        if value.dtype.kind in "biufmM" and value.ndim and value.size:
            arrays[name] = value.astype(value.dtype.newbyteorder("="), copy=False)
            return "array", {"name": name}
        elements = _stringify_unknown_labels(value.ravel().tolist(), name)
        return "list", {"values": elements, "dtype": value.dtype.str, "shape": value.shape}
    for kind, (cls, parts, _) in _LABEL_CODECS.items():
        if isinstance(value, cls):
            return kind, {"parts": parts(value)}
    cls = type(value)
    if cls in _DISTRIBUTION_KINDS:
        return _DISTRIBUTION_KINDS[cls], _get_arguments(value, name)
    if (record_kind := schema.get_kind(cls)) is None:
        raise TypeError(f"{name} is a {cls.__name__}, which cannot be saved")
    if isinstance(value, Data):
        fields = value.__getstate__()
    else:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return record_kind, {schema.get_key(cls, field): part for field, part in fields.items()}


def _stringify_unknown_labels(labels: list[Any], name: str) -> list[Any]:
    """Return `labels` with `str(label)` for each label whose class a file cannot name."""
    unknown_types = set()

    def convert_label(label: Any) -> Any:
        if isinstance(label, tuple):
            return tuple(map(convert_label, label))
        if label is pd.NA:
            return None
        if isinstance(label, _STORABLE_LABEL_TYPES):
            return label
        unknown_types.add(type(label).__name__)
        return str(label)

    labels = list(map(convert_label, labels))
    if unknown_types:
        type_names = " and ".join(sorted(unknown_types))
        warnings.warn(f"{name} has labels of type {type_names}, which are saved as text", stacklevel=2)
    return labels


def _get_dtype_name(dtype: Any) -> str:
    try:
        return str(dtype) if pd.api.types.pandas_dtype(str(dtype)) == dtype else "object"
    except TypeError:
        return "object"


def _get_arguments(prior: dist.Distribution, name: str) -> dict[str, Any]:
    """Return the constructor arguments of `prior`, verified by rebuilding it, as attributes may differ."""
    names = [key for key in inspect.signature(type(prior).__init__).parameters if key != "self"]
    try:
        arguments = {key: getattr(prior, key) for key in names if key != "validate_args"}
        leaves, rebuilt_leaves = jax.tree.leaves(prior), jax.tree.leaves(type(prior)(**arguments))
        if len(leaves) == len(rebuilt_leaves) and all(map(np.array_equal, leaves, rebuilt_leaves)):
            return arguments
    except (AttributeError, TypeError, ValueError):
        pass
    raise TypeError(f"{name} is a {type(prior).__name__}, which cannot be rebuilt from its attributes")


def decode_value(value: Any, arrays: Arrays) -> Any:
    """Decode `value`: the inverse of `encode_value`."""
    if isinstance(value, list):
        return [decode_value(part, arrays) for part in value]
    if not isinstance(value, dict):
        return value
    parts = {key: decode_value(part, arrays) for key, part in value.items()}
    kind = parts.pop("kind")
    if kind == "array":
        return arrays[parts["name"]]
    if kind == "list":
        flat = np.fromiter(parts["values"], object)  # `np.array` would read tuples as rows
        return flat.astype(parts["dtype"]).reshape(parts["shape"])
    if kind == "index":
        return pd.Index(parts.pop("values"), tupleize_cols=False, **parts)
    if kind == "range":
        return pd.RangeIndex(**parts)
    if kind in _LABEL_CODECS:
        return _LABEL_CODECS[kind][2](*parts["parts"])
    if kind in _DISTRIBUTIONS:
        return _DISTRIBUTIONS[kind](**parts)
    cls = schema.get_class(kind)
    fields = {schema.get_field(cls, key): part for key, part in parts.items()}
    return cls._from_fields(**fields) if issubclass(cls, Data) else cls(**fields)
