"""Immutable records that JAX can trace: sizes are static, values are leaves."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static_field(**options: Any) -> Any:
    """Return a dataclass field that is a compile-time constant, such as a size or a flag."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static_field,))
class Record:
    """Base class whose subclasses are frozen dataclasses and pytrees.

    `__post_init__` validates the arguments. JAX and `replace` bypass it, as their values may be tracers.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        static_names = [field.name for field in fields if field.metadata.get("static")]
        leaf_names = [field.name for field in fields if field.name not in static_names]
        jax.tree_util.register_pytree_node(
            cls,
            lambda self: (
                [vars(self)[name] for name in leaf_names],
                tuple(vars(self)[name] for name in static_names),
            ),
            lambda static_values, leaves: cls._build(
                dict(zip(static_names + leaf_names, (*static_values, *leaves), strict=True))
            ),
        )

    @classmethod
    def _build(cls, fields: dict[str, Any]) -> Self:
        record = object.__new__(cls)
        vars(record).update(fields)
        return record

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        return self._build(vars(self) | changes)
