"""Checks on the arguments of public functions."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from .errors import InputError, InputTypeError


def check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        kind = InputError if isinstance(value, str) else InputTypeError
        raise kind(f"{what} must be one of {', '.join(choices)}, not {value!r}.")


def whole_number(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{what} must be an integer, not {value!r}.")
    if int(value) < least:
        raise InputError(f"{what} must be at least {least}, not {value}.")
    return int(value)


def listed(what: str, values: object) -> list[Any]:
    if values is None:
        return []
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputTypeError(f"{what} must be a list, not {values!r}.")
    return list(values)
