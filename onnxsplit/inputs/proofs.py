"""The ways of running in pieces, and the record of which outputs each leaves unchanged.

`independence/` makes a `Proof` from the graph. A trial then checks it on a small input.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..ort.values import shape_of
from .roles import APPENDED_CACHE, CACHE, MASK, POSITIONS, STATE, TOKENS, TRIMMED_CACHE, Role, Roles

MICRO_BATCHES, CHUNKS, DECODE_BATCHES = "micro_batches", "chunks", "decode_batches"
REWINDS = REWIND, REWIND_WITHIN_A_STEP = "rewind", "rewind_within_a_step"
LEFT, RIGHT = "left", "right"
ROWS, NEW, PAST, TOTAL = "(rows)", "(new)", "(past)", "(total)"
"""The symbols of the axes for the rows, the new tokens, the earlier ones, and all tokens."""
NOT_FIRST = "does not have the batch as its first axis"


@dataclass(frozen=True)
class Proof:
    """The outputs that are the same in pieces as in the whole run, and under what conditions."""

    fault: str = ""
    """Why that is shown for no output, if so."""
    axes: dict[str, int | None] = field(default_factory=dict)
    """The axis along which each such output's pieces join; None if the last piece is the whole."""
    faults: dict[str, str] = field(default_factory=dict)
    """The cause for each other output."""
    side: str = ""
    """The side, `LEFT` or `RIGHT`, on which the shorter rows of a decode batch are padded."""
    needs_plain: bool = False
    """Whether it holds only if the positions count the tokens, and no row is padded."""
    longest: int | None = None
    """The most tokens for which it holds, as with a table of masks or with LongRoPE."""
    otherwise: str = ""
    """What stands in the way if one of those two conditions is not met."""
    cleared: list[str] = field(default_factory=list)
    """The caches whose dropped slots a rewind must set to zero."""

    def refuting(self, faults: Mapping[str, str]) -> "Proof":
        """Return a proof that no longer holds for some outputs."""
        axes = {name: axis for name, axis in self.axes.items() if name not in faults}
        return replace(self, axes=axes, faults={**faults, **self.faults})

    def why_not(self, outputs: Iterable[str], tokens: int = 0, is_plain: bool = True) -> str:
        """Say why a run that ends at `tokens` cannot give some outputs in pieces, or return ""."""
        if self.fault:
            return self.fault
        for name in (name for name in outputs if name not in self.axes):
            return f"{name!r} is not proven: {self.faults.get(name, 'it is a boundary tensor')}"
        if self.longest is not None and tokens > self.longest:
            return f"beyond {self.longest} tokens, {self.otherwise}"
        if self.needs_plain and not is_plain:
            return f"with padding or positions of your own, {self.otherwise}"
        return ""


def ruled_out(way: str, roles: Roles) -> str:
    """Return why the roles allow no such pieces, whatever the graph is like, or else ""."""
    if way == MICRO_BATCHES:
        return ""
    if not (roles.has_tokens and roles.carried):
        return "the model has no caches or states, or no axis for its tokens"
    if way in REWINDS and (states := roles.of_kind(STATE)):
        return f"the state {states[0].name!r} keeps no row for each token"
    if way != REWIND and roles.fixed_tokens and (way, roles.fixed_tokens) != (DECODE_BATCHES, 1):
        return f"the model takes {roles.fixed_tokens} tokens at a time"
    for role in roles.inputs if way == DECODE_BATCHES else ():
        if role.batch is None and (role.output or role.kind in (TOKENS, POSITIONS)):
            return f"{role.name!r} has no free axis for the batch"
        if role.kind in (TRIMMED_CACHE, APPENDED_CACHE):
            return f"the rows of the {role.kind.replace('_', ' ')} {role.name!r} cannot be padded"
    return ""


def axis_symbols(role: Role, roles: Roles) -> list[int | str | None] | None:
    """Return an input's shape as a proof takes it, in which axes with one symbol are equal."""
    if role.shape is None:
        return None
    symbols = list(role.shape)
    grows = role.kind in (CACHE, TRIMMED_CACHE, APPENDED_CACHE)
    covers_all = (
        role.kind == MASK and roles.shifted_capacity is None and not roles.is_of_one_length(role)
    )
    past = PAST if grows else TOTAL if covers_all else None
    for axis, symbol in (role.batch, ROWS), (role.tokens, NEW), (role.past, past):
        if axis is not None and symbol and not isinstance(symbols[axis], int):
            symbols[axis] = symbol
    return symbols


class OddAxis(NamedTuple):
    """An axis of a feed that is smaller than others with its symbol, as a broadcast row is."""

    input: str
    axis: int
    is_one: bool


def odd_axes(roles: Roles, feeds: Mapping[str, Any]) -> tuple[OddAxis, ...]:
    """Return the axes in which some feeds are not as a proof takes them by default."""
    sizes: dict[str, list[tuple[str, int, int, int]]] = {}
    for role in (role for role in roles.inputs if feeds.get(role.name) is not None):
        symbols = axis_symbols(role, roles) or ()
        shape = shape_of(feeds[role.name]) if symbols else ()
        for axis, (symbol, size) in enumerate(zip(symbols, shape, strict=False)):
            if isinstance(symbol, str):
                each = role.per_row if symbol == ROWS else 1
                sizes.setdefault(symbol, []).append((role.name, axis, size, each))
    odd = []
    for axes in sizes.values():
        usual = max(size // each for *_, size, each in axes)
        odd += [OddAxis(name, k, size == 1) for name, k, size, each in axes if size != usual * each]
    return tuple(odd)
