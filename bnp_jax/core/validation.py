"""Validation of user arguments."""

import numbers
from collections.abc import Collection


def validate_count(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise unless `value` is an integer from `minimum` to `maximum`, inclusive."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum:,}, got {value}")


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
