"""Carrying each kind of cache or state from step to step, and rewinding it where possible."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..inputs import roles as kinds
from ..inputs.roles import Role, Roles, StepSize
from ..ort.buffers import Buffer, first
from ..ort.stacks import Patch
from ..ort.values import as_array, shape_of
from .chain import Chain

Fetch = Callable[[str, Any], Any]
"""A function that brings the value of a named output to the host."""


class Carrier:
    """The handling of one input that an output of the step before feeds.

    This base class is for a state, which is passed on as it is and cannot be rewound. A carrier
    stores no value: its methods are given the one that the sequence holds, as `held`.
    """

    def __init__(self, role: Role, roles: Roles) -> None:
        self.role, self.roles = role, roles
        self.input, self.output, self.axis = role.name, role.output or "", role.past or 0

    def length(self, held: Any) -> int | None:
        """Return the number of tokens so far, or None if the value does not show it."""
        return None

    def start(self, zeros: Any) -> Any:
        """Return what to hold before the first step, given the input's initial `zeros`."""
        return zeros

    def feed(self, held: Any, size: StepSize, feeds: Mapping[str, Any]) -> Any:
        """Return what to feed the model in a step that has the other inputs `feeds`."""
        return held

    def keep(self, held: Any, made: Any, size: StepSize, fetch: Fetch) -> Any:
        """Return what to hold after a step that gave `made`."""
        return made

    def lost_tokens(self, held: Any, length: int) -> bool:
        """Tell whether the model itself has dropped some of a sequence's `length` tokens."""
        return False

    def cannot_rewind(self, held: Any, length: int) -> str | None:
        """Return why the value cannot be rewound from `length` tokens, or None if it can."""
        return f"the state {self.input!r} keeps no row for each token"

    def rewound(self, held: Any, length: int, chain: Chain) -> Any:
        """Return what to hold after a rewind to `length` tokens."""
        return held

    def _first_tokens(self, held: Any, length: int, chain: Chain) -> Any:
        """Return a copy of a cache's first `length` tokens, made by the stage that keeps it.

        Only one axis is cut, so the stack treats the tokens as its rows.
        """
        rows = [Patch(held, range(length), range(0))]
        stack = chain.stack_for(self.role, self.axis, None, length, 0, rows)
        return chain.stages[chain.keeper(self.role)].stack([stack])[0]


class _Fixed(Carrier):
    """A cross-attention cache, which the first step is fed or makes."""

    def keep(self, held: Any, made: Any, size: StepSize, fetch: Fetch) -> Any:
        """Return the output, unless it is empty, by which a merged decoder means "unchanged"."""
        return held if 0 in shape_of(made) else made

    def cannot_rewind(self, held: Any, length: int) -> str | None:
        return None


class _FixedLength(Carrier):
    """A cache of a fixed length, which a rewind leaves as it is.

    The next step's mask and positions say where that step writes, and hide the rows after that.
    A windowed cache is one too, until it is full.
    """

    def cannot_rewind(self, held: Any, length: int) -> str | None:
        if length <= (room := shape_of(held)[self.axis]):
            return None
        return f"{self.input!r} holds a window of {room} tokens, and has dropped earlier ones"


class _Growing(Carrier):
    """A cache that each step gives back longer."""

    def length(self, held: Any) -> int | None:
        shape = shape_of(held)
        return shape[self.axis] if self.axis < len(shape) else None

    def keep(self, held: Any, made: Any, size: StepSize, fetch: Fetch) -> Any:
        if size.past and not isinstance(made, Buffer) and self.length(made) == size.new:
            raise InputError(
                f"{self.output!r} has a row for each new token, and none for the {size.past} "
                "before. Check that the mask covers those; or, if the model gives back only new "
                f"rows, give {self.input!r} the role 'appended_cache'."
            )
        return made

    def cannot_rewind(self, held: Any, length: int) -> str | None:
        return None

    def rewound(self, held: Any, length: int, chain: Chain) -> Any:
        if isinstance(held, Buffer):
            return held.with_length(length)
        return self._first_tokens(held, length, chain)


class _Trimmed(Carrier):
    """A cache that grows until the model slices off its oldest tokens."""

    def lost_tokens(self, held: Any, length: int) -> bool:
        return shape_of(held)[self.axis] != length

    def cannot_rewind(self, held: Any, length: int) -> str | None:
        lost = self.lost_tokens(held, length)
        return f"the model has dropped earlier tokens from {self.input!r}" if lost else None

    def rewound(self, held: Any, length: int, chain: Chain) -> Any:
        return self._first_tokens(held, length, chain)


class _Appended(_Growing):
    """A cache of which the model gives back only the new rows, which are appended on the host."""

    def start(self, zeros: Any) -> Any:
        return zeros[first(0, self.axis)]

    def feed(self, held: Any, size: StepSize, feeds: Mapping[str, Any]) -> Any:
        """Return the cache, padded to its capacity if the model fixes that.

        The padding goes in front, unless the mask shows the cache's first row.
        """
        room, length = self.role.capacity, self.length(held)
        if room is None or length is None or length == room:
            return held
        if length > room:
            raise InputError(
                f"the sequence has {length} tokens, and {self.input!r} has room for {room}. Rewind "
                "or reset it, or feed the caches with the tokens that are to stay."
            )
        padding = [(0, 0)] * held.ndim
        behind = length and self._is_filled_from_the_front(feeds)
        padding[self.axis] = (0, room - length) if behind else (room - length, 0)
        return np.pad(held, padding)

    def keep(self, held: Any, made: Any, size: StepSize, fetch: Fetch) -> Any:
        rows = fetch(self.output, made)
        if size.new:  # a static model may give back its padded past as well
            rows = rows.take(range(-min(size.new, rows.shape[self.axis]), 0), self.axis)
        return np.concatenate([as_array(held).astype(rows.dtype, copy=False), rows], self.axis)

    def rewound(self, held: Any, length: int, chain: Chain) -> Any:
        return np.array(held[first(length, self.axis)])

    def _is_filled_from_the_front(self, feeds: Mapping[str, Any]) -> bool:
        """Tell whether the mask shows the cache's first row.

        Raise InputError if the model has a count of the tokens, and no mask to tell by.
        """
        for mask in self.roles.of_kind(kinds.MASK):
            if mask.past is not None and mask.name in feeds:
                column = as_array(feeds[mask.name]).take(0, mask.past)
                return bool(((column == 0) == mask.additive).any())
        if self.roles.of_kind(kinds.PAST_COUNT, kinds.TOTAL_COUNT, kinds.LAST_INDEX):
            raise InputError(
                f"no mask shows at which end of {self.input!r} the model expects the past. "
                "Feed the caches at each step."
            )
        return False


_CARRIERS: Mapping[str, type[Carrier]] = {
    kinds.STATE: Carrier,
    kinds.FIXED: _Fixed,
    kinds.CACHE: _Growing,
    kinds.TRIMMED_CACHE: _Trimmed,
    kinds.WINDOWED_CACHE: _FixedLength,
    kinds.FIXED_LENGTH_CACHE: _FixedLength,
    kinds.APPENDED_CACHE: _Appended,
}


def carriers_of(roles: Roles, carried: Sequence[Role]) -> list[Carrier]:
    return [_CARRIERS[role.kind](role, roles) for role in carried]
