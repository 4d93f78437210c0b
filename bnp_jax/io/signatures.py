"""A model's signature: its classes and values by path, to compare a `model=` argument with a saved fit's.

Unlike `values.encode_value`, it accepts any object, and nothing can be rebuilt from it.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import Transform

from bnp_jax.data import Data
from bnp_jax.families import Custom
from bnp_jax.infer.running.record import Run
from bnp_jax.io import schema
from bnp_jax.models import Model

Signature: TypeAlias = dict[str, str | np.ndarray]

_NUM_REFERENCE_ITEMS = 32


def compute_signature(model: Model, data: Data) -> Signature:
    """Return the fields of `model`, with its default truncation and priors resolved for `data`."""
    priors = model.get_priors(data)
    family = _replace_fields(model.family, model.family.priors())
    resolved = _replace_fields(model, priors).replace(
        family=family, max_components=model.get_max_components(data)
    )
    signature = dict(_list_entries("model", resolved))
    for name, prior in priors.items():
        signature.update(_list_entries(f"priors.{name}", prior))
    if isinstance(model.family, Custom):
        signature.update(_list_entries("model.family.parameters()", model.family.parameters()))
    return signature


def validate_signature(actual: Signature, expected: Signature) -> None:
    """Raise ValueError at the first entry that differs.

    A change of structure shows in the parent's entry, so a path that only one side has comes from another
    version of this library or of NumPyro, and is skipped.
    """
    for path, value in expected.items():
        if path in actual and not _is_equal(actual[path], value):
            raise ValueError(f"{path} is {value} in the file, but {actual[path]} in the model argument")


def compute_reference_log_likelihood(run: Run) -> np.ndarray | None:
    """Return the log likelihood [n] of each of the first items, maximised over the stored components.

    It depends on the family's code, which a signature does not cover. Return None for a built-in family, or
    if no components are stored.
    """
    if schema.get_kind(type(run.model.family)) is not None:
        return None
    components = (
        run.snapshots[0].assignments.components if run.snapshots else run.draws[0][0].parameters.components
    )
    if components is None:
        return None
    rows, components = jax.device_put((run.emission.rows(run.data), components))
    indices = jnp.arange(min(run.data.num_items, _NUM_REFERENCE_ITEMS))
    return np.asarray(run.emission.log_likelihood(components, rows)(indices)).max(0)


def validate_reference_log_likelihood(run: Run, expected: np.ndarray) -> None:
    """Raise ValueError unless the run's family gives `expected`, up to the rounding of any device."""
    actual = compute_reference_log_likelihood(run)
    if actual is not None and not np.allclose(actual, expected, rtol=2e-3, atol=2e-3, equal_nan=True):
        raise ValueError(
            f"the first items have total log likelihood {expected.sum():.3f} in the file, but "
            f"{actual.sum():.3f} under the model argument's {type(run.model.family).__name__}"
        )


def _replace_fields(record: Any, priors: dict[str, Any]) -> Any:
    return record.replace(**{name: priors[name] for name in vars(record).keys() & priors.keys()})


def _list_entries(path: str, value: Any) -> Iterator[tuple[str, str | np.ndarray]]:
    children: Mapping[Any, Any] = {}
    if (array := _to_numeric_array(value)) is not None:
        yield path, array
    elif isinstance(value, Mapping):
        yield path, f"a mapping of {sorted(map(str, value))}"
        children = value
    elif isinstance(value, list | tuple):
        yield path, f"a sequence of length {len(value)}"
        children = dict(enumerate(value))
    elif isinstance(value, Distribution):
        yield path, type(value).__name__
        children = {name: vars(value).get(name) for name in sorted(value.gather_pytree_data_fields())}
        children["batch_shape"] = str(tuple(map(int, value.batch_shape)))
    elif isinstance(value, Transform):
        yield path, type(value).__name__
        parameters, (names, _) = value.tree_flatten()
        children = dict(zip(names, parameters, strict=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        cls = type(value)
        yield path, schema.get_kind(cls) or cls.__name__
        children = {schema.get_key(cls, f.name): getattr(value, f.name) for f in dataclasses.fields(value)}
    elif value is None or isinstance(value, str | bytes):
        yield path, str(value)
    else:  # a repr can hold a memory address, which differs between processes
        yield path, getattr(value, "__name__", type(value).__name__)
    for key, child in children.items():
        yield from _list_entries(f"{path}.{key}", child)


def _to_numeric_array(value: Any) -> np.ndarray | None:
    """Return a number, numeric array or rectangular nested list as a float array, and otherwise None."""
    if isinstance(value, list | tuple):
        rows = [_to_numeric_array(row) for row in value]
        is_rectangular = all(row is not None for row in rows) and len(set(map(np.shape, rows))) == 1  # type: ignore[arg-type]
        return np.array(rows) if is_rectangular else None
    if not isinstance(value, Number) and not hasattr(type(value), "__array__"):
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        return None
    return array if array.dtype == np.float32 else array.astype(np.float64)


def _is_equal(first: str | np.ndarray, second: str | np.ndarray) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return type(first) is type(second) and first == second
    # A value that JAX computed has the precision of the process that built the model.
    tolerance = 1e-6 if np.float32 in (first.dtype, second.dtype) else 1e-14
    return first.shape == second.shape and np.allclose(first, second, tolerance, 0, equal_nan=True)
