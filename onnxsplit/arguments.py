"""Checking the arguments of public functions, and naming them in messages as the caller does."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any

from .errors import InputError, InputTypeError

_FLAGS = {
    "n_parts": "-n",
    "cut_points": "--cut",
    "dims": "--dim",
    "roles": "--role",
    "folder": "-o",
    "output": "-o",
}
"""The flags that are not simply their argument's name with dashes."""

_on_command_line = ContextVar("on_command_line", default=False)


@contextmanager
def on_command_line() -> Iterator[None]:
    """Make messages name flags rather than Python arguments, within this context."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def worded(python: str, command_line: str) -> str:
    """Return the wording for a Python caller or for the command line, whichever is in use."""
    return command_line if _on_command_line.get() else python


def option(name: str, value: object = None) -> str:
    """Name an argument, and perhaps a value for it, as the caller would type them.

    >>> option("strategy", "best")
    "`strategy='best'`"
    >>> with on_command_line():
    ...     option("strategy", "best"), option("verify", False), option("gpus", [0, 1])
    ('--strategy best', '--no-verify', '--gpus 0,1')
    """
    if not _on_command_line.get():
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if value is None or value is True:
        return flag
    if value is False:
        return flag.replace("--", "--no-")
    return f"{flag} {','.join(map(str, value)) if isinstance(value, list) else value}"


def check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        kind = InputError if isinstance(value, str) else InputTypeError
        raise kind(f"{what} must be one of {', '.join(choices)}, not {value!r}.")


def whole_number(what: str, value: object, least: int = 1, most: int = sys.maxsize) -> int:
    """Return an argument as an int. Raise unless it is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{what} must be an integer, not {value!r}.")
    if int(value) < least:
        raise InputError(f"{what} must be at least {least}, not {value}.")
    if int(value) > most:
        raise InputError(f"{what} must be at most {most:,}, not {value}.")
    return int(value)


def listed(what: str, values: object) -> list[Any]:
    """Return an iterable argument as a list, and None as an empty one. Text is refused."""
    if values is None:
        return []
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputTypeError(f"{what} must be a list, not {values!r}.")
    return list(values)
