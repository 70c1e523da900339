"""Parsing the roles that a caller gives, as in `{"valid": "mask", "h": "state:output=hn"}`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import InputError, InputTypeError, suggest
from ..ort.ports import Port
from .roles import AXES, KINDS, Roles

Corrections = Mapping[str, Mapping[str, Any]]
"""For some inputs, the fields of their roles that are not to be worked out."""

_NUMBERS = (*AXES, "window", "additive")


def parse_roles(roles: Mapping[str, str] | None, inputs: Sequence[Port]) -> Corrections:
    """Parse the caller's `roles`, which map input names to text such as `mask:batch=0`.

    A `*` in an input's name stands for any text, and for the same text in its output's name.
    """
    example = "roles maps inputs to roles, as in {'valid': 'mask'}"
    found = {}
    for name, text, starred in _expanded({} if roles is None else roles, inputs, example):
        found[name] = _fields(name, text)
        if "output" in found[name]:
            found[name]["output"] = _with_star(found[name]["output"], starred)
    return found


def parse_states(states: Mapping[str, str] | None, inputs: Sequence[Port]) -> Corrections:
    """Parse the caller's `states`, which are roles that give only an output and leave the kind."""
    usage = "states maps each input's name to an output's"
    pairs = _expanded({} if states is None else states, inputs, usage)
    return {name: {"output": _with_star(output, star)} for name, output, star in pairs}


def _with_star(output: str, starred: str | None) -> str:
    return output if starred is None else output.replace("*", starred, 1)


def given_in(roles: Roles | None) -> Corrections:
    """Return the roles that the caller gave, as corrections with which to find roles again."""
    fields = ("kind", "output", *_NUMBERS)
    given = [role for role in roles.inputs if role.given] if roles else []
    return {role.name: {name: getattr(role, name) for name in fields} for role in given}


def _expanded(
    mapping: Mapping[str, str], inputs: Sequence[Port], usage: str
) -> Iterator[tuple[str, str, str | None]]:
    """Yield each input that a key matches, the key's value, and what its `*` stands for."""
    texts = [*mapping, *mapping.values()] if isinstance(mapping, Mapping) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise InputTypeError(f"{usage}, not {mapping!r}.")
    names = [port.name for port in inputs]
    for key, value in mapping.items():
        pattern = "(.*)".join(map(re.escape, key.split("*", 1)))
        matches = [match for name in names if (match := re.fullmatch(pattern, name))]
        if not matches:
            raise InputError(f"the model has no input {key!r}.{suggest(key, names)}")
        yield from ((match[0], value, match[1] if "*" in key else None) for match in matches)


def _fields(name: str, text: str) -> dict[str, Any]:
    """Parse one role, such as `mask:batch=0,past=1`, into the fields that it sets."""
    kind, _, rest = (each.strip() for each in text.partition(":"))
    if kind not in KINDS:
        near = suggest(kind, KINDS) or f" Choose one of {', '.join(KINDS)}."
        raise InputError(f"{kind!r}, given for {name!r}, is no role.{near}")
    fields: dict[str, Any] = {"kind": kind}
    # An output's name may hold a comma, so a comma divides only before a key.
    for setting in filter(None, re.split(r",\s*(?=\w+\s*=)", rest)):
        key, _, value = (each.strip() for each in setting.partition("="))
        if key == "output" and value:
            fields[key] = value
        elif key in _NUMBERS and (value.isdecimal() or value == "none"):
            number = None if value == "none" else int(value)
            fields[key] = bool(number) if key == "additive" else number
        else:
            raise InputError(
                f"cannot read {setting!r} in the role of {name!r}. Write output=NAME, or one of "
                f"{', '.join(_NUMBERS)} with a number or `none`, as in 'mask:batch=0,past=1'."
            )
    return fields
