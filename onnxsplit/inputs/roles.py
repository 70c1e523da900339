"""The role of each input and output, and a caller's corrections of those. See docs/roles.rst."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import InputError, InputTypeError, suggest
from ..ort.values import Port, shape_of

DATA, TOKENS, POSITIONS, MASK = "data", "tokens", "positions", "mask"
PAST_COUNT, NEW_COUNT, TOTAL_COUNT = "past_count", "new_count", "total_count"
LAST_INDEX, HAS_PAST = "last_index", "has_past"
SETTING, FIXED, STATE = "setting", "fixed", "state"
CACHE, TRIMMED_CACHE, WINDOWED_CACHE = "cache", "trimmed_cache", "windowed_cache"
FIXED_LENGTH_CACHE, APPENDED_CACHE = "fixed_length_cache", "appended_cache"

COUNTS = (PAST_COUNT, NEW_COUNT, TOTAL_COUNT, LAST_INDEX, HAS_PAST)
CACHES = (CACHE, TRIMMED_CACHE, WINDOWED_CACHE, FIXED_LENGTH_CACHE, APPENDED_CACHE)
CARRIED = (*CACHES, STATE)
KINDS = (DATA, TOKENS, POSITIONS, MASK, *COUNTS, SETTING, FIXED, *CARRIED)
AXES = ("batch", "tokens", "past")

Corrections = Mapping[str, Mapping[str, Any]]
"""For some inputs, the fields of their roles that are not to be worked out."""

_NUMBERS = (*AXES, "window", "additive")


class StepSize(NamedTuple):
    """The size of a step: its rows, the number of tokens before it, and the number of new ones."""

    rows: int
    past: int
    new: int

    @property
    def total(self) -> int:
        return self.past + self.new


@dataclass(frozen=True)
class Role:
    """What one input or output is, and what its axes carry. Only its attributes are public.

    Attributes:
        name: The port's name.
        kind: What it is, such as ``"tokens"``, ``"mask"`` or ``"cache"``.
        batch: The axis with a place for each row, or None.
        tokens: The axis with a place for each new token, or None.
        past: The axis with a place for each earlier token, or None. A mask's has the new ones too.
        output: The output that gives this input its value for the next step, or None.
        shape: The declared shape, with the sizes that the graph demands, and one name for axes that
            are always equal.
        per_row: The places that each row takes on the batch axis, which may also hold the heads.
        window: The tokens that a windowed cache must have room for.
        additive: Whether a mask is added to the scores, so that 0 and not 1 shows a token.
        limit: The rows of the table that the values index, or None.
        given: Whether the caller gave this role.
        in_place: Whether a cache can be extended in a buffer that is both the input and the output.
    """

    name: str
    kind: str = DATA
    batch: int | None = None
    tokens: int | None = None
    past: int | None = None
    output: str | None = None
    shape: list[int | str | None] | None = None
    per_row: int = 1
    window: int | None = None
    additive: bool = False
    limit: int | None = None
    given: bool = False
    in_place: bool = False

    @property
    def capacity(self) -> int | None:
        """The length of its axis for the past, if the model fixes that."""
        size = self.shape[self.past] if self.shape and self.past is not None else None
        return size if isinstance(size, int) else None

    def size_in(self, feeds: Mapping[str, Any], axis: int | None) -> int | None:
        """Return the size of an axis, if the input is fed and has it."""
        if axis is None or feeds.get(self.name) is None:
            return None
        shape = shape_of(feeds[self.name])
        return shape[axis] if axis < len(shape) else None


@dataclass(frozen=True)
class Roles:
    """The roles of all of a model's inputs and outputs. Only its attributes are public.

    Attributes:
        inputs: The `Role` of each input.
        outputs: The `Role` of each output.
        tolerance: How far the model's number types let an output move, when it is summed in another
            order.
    """

    inputs: list[Role] = field(default_factory=list)
    outputs: list[Role] = field(default_factory=list)
    tolerance: float = 1e-4

    @cached_property
    def by_name(self) -> dict[str, Role]:
        """The roles of the inputs, by name."""
        return {role.name: role for role in self.inputs}

    @cached_property
    def carried(self) -> list[Role]:
        """The inputs that are fed from an output of the previous step."""
        return [role for role in self.inputs if role.output is not None]

    @cached_property
    def fed(self) -> list[Role]:
        """The inputs that no output feeds, and which the caller gives."""
        return [role for role in self.inputs if role.output is None]

    @cached_property
    def shifted_capacity(self) -> int | None:
        """The length of the appended caches, if it is fixed. New tokens then follow that many."""
        return next((role.capacity for role in self.of_kind(APPENDED_CACHE)), None)

    @cached_property
    def has_tokens(self) -> bool:
        return any(role.tokens is not None for role in self.inputs)

    @cached_property
    def fixed_tokens(self) -> int | None:
        """The number of tokens that each step must have, if the model fixes that."""
        sizes = (r.shape[r.tokens] for r in self.fed if r.shape and r.tokens is not None)
        return next((size for size in sizes if isinstance(size, int)), None)

    @cached_property
    def has_rows(self) -> bool:
        """Whether an input that the caller feeds has a batch axis."""
        return any(role.batch is not None for role in self.fed)

    def of_kind(self, *kinds: str) -> list[Role]:
        if kinds not in self._of_kinds:
            self._of_kinds[kinds] = [role for role in self.inputs if role.kind in kinds]
        return self._of_kinds[kinds]

    @cached_property
    def _of_kinds(self) -> dict[tuple[str, ...], list[Role]]:
        return {}

    @cached_property
    def presents(self) -> set[str]:
        """The outputs that feed a cache or a state at the next step."""
        return {role.output for role in self.carried if role.output}

    def rows_in(self, feeds: Mapping[str, Any]) -> int:
        """Return the number of rows in some feeds: the largest, as one row may be broadcast."""
        for among in (self.fed, self.carried):
            rows = [
                size // role.per_row
                for role in among
                if (size := role.size_in(feeds, role.batch)) is not None
            ]
            if rows:
                return max(rows)
        return 1

    def tokens_in(self, feeds: Mapping[str, Any]) -> int | None:
        """Return the number of new tokens in some feeds: the largest, as one may be broadcast."""
        sizes = [n for role in self.fed if (n := role.size_in(feeds, role.tokens)) is not None]
        return max(sizes) if sizes else None

    def is_of_one_length(self, mask: Role) -> bool:
        """Tell whether a mask is always as long as a cache of a fixed length."""
        caches = self.of_kind(FIXED_LENGTH_CACHE)
        width = mask.shape[mask.past] if caches and mask.shape and mask.past is not None else None
        return width is not None and any(width in (cache.shape or ()) for cache in caches)

    def check(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        """Raise ValueError unless these are valid roles for the given inputs and outputs."""
        for roles, ports in (self.inputs, inputs), (self.outputs, outputs):
            if [role.name for role in roles] != [port.name for port in ports]:
                raise ValueError("the roles are not those of its inputs and outputs")
        for role in self.inputs:
            if fault := _fault(role, {port.name for port in outputs}):
                raise ValueError(f"{role.name!r} {fault}")


def _fault(role: Role, outputs: set[str]) -> str | None:
    """Say what is inconsistent in an input's role, if anything."""
    axes = [axis for name in AXES if (axis := getattr(role, name)) is not None]
    if role.kind not in KINDS:
        return f"has the unknown role {role.kind!r}"
    if any(axis < 0 or (role.shape is not None and axis >= len(role.shape)) for axis in axes):
        return f"has no axis {max(axes)}"
    if len(set(axes)) < len(axes):
        return "has one axis for two things"
    if role.output is not None and role.output not in outputs:
        return f"is fed from {role.output!r}, which is no output"
    if role.output is None and role.kind in CARRIED:
        return f"is a {role.kind} with no output"
    if role.output is not None and role.kind not in (*CARRIED, FIXED):
        return f"is a {role.kind}, which no output feeds"
    if role.past is None and role.kind in CACHES and role.kind != FIXED_LENGTH_CACHE:
        return f"is a {role.kind} with no axis for the past"
    if role.kind == WINDOWED_CACHE and not role.window:
        return f"is a {role.kind} with no window"
    if role.kind != WINDOWED_CACHE and role.window:
        return f"is a {role.kind}, which has no window"
    return "has no rows" if role.per_row < 1 else None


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
