"""The inputs that follow from a sequence's length: masks, positions and counts.

A sequence fills in those that the caller leaves out, and refuses those that contradict it. It can
do so while all its steps have been plain. After padding, or positions of the caller's own, only the
caller knows what comes next.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...inputs.plain_steps import contradiction, mask_width, named_sizes, plain_shape, plain_value
from ...inputs.roles import (
    CACHE,
    COUNTS,
    FIXED_LENGTH_CACHE,
    MASK,
    POSITIONS,
    STATE,
    Role,
    Roles,
    StepSize,
)
from ...ort.values import Port, Values, as_array, element_of, numpy_type


class History(NamedTuple):
    """How far a sequence's earlier steps were unlike plain ones."""

    unlike: str | None = None
    """The first input that was fed otherwise than a sequence would have filled it in."""
    masks_cover_caches: bool = True
    """False if the caller fed caches that have room to spare, which its masks leave out."""


class Counting:
    """The masks, positions and counts of one model."""

    def __init__(self, roles: Roles, ports: Sequence[Port]) -> None:
        self._roles = roles
        counted = roles.of_kind(MASK, POSITIONS, *COUNTS) if roles.has_tokens else []
        required = {port.name: element_of(port.type) for port in ports if not port.optional}
        self._counted = counted
        self._types = {
            role.name: numpy_type(element)
            for role in counted
            if (element := required.get(role.name))
        }
        self._positions = [role for role in counted if role.kind == POSITIONS]
        self._is_fixed = bool(roles.of_kind(FIXED_LENGTH_CACHE, STATE))
        # Other kinds of cache leave open how long a mask is.
        is_growing = bool(roles.of_kind(CACHE))
        self._masks = [r for r in counted if is_growing and r.past is not None and not r.capacity]

    def missing(
        self, feeds: Mapping[str, Any], held: Mapping[str, Any], size: StepSize, history: History
    ) -> Values:
        """Return the values of a plain step for the inputs that `feeds` lacks."""
        lacking = [r for r in self._counted if r.name in self._types and r.name not in feeds]
        if not (lacking and size.new):
            return {}
        if history.unlike:
            raise InputError(
                f"{lacking[0].name!r} cannot be filled in, since {history.unlike!r} has had "
                "padding or values of your own in this sequence. Feed it at each step."
            )
        named, values = named_sizes(self._roles, {**held, **feeds} if self._is_fixed else feeds), {}
        for role in lacking:
            if (shape := plain_shape(role, self._roles, size, named)) is not None:
                value = plain_value(role, self._roles, shape, size)
                values[role.name] = np.array(value, self._types[role.name], order="C")
        return values

    def checked(
        self,
        feeds: Mapping[str, Any],
        size: StepSize,
        not_plain: Role | None,
        before: History,
        is_fed_caches: bool,
    ) -> History:
        """Return the history with one more step, or raise InputError if that contradicts it.

        Caches that the caller feeds start a history of their own, which the other feeds describe.
        """
        history = History() if is_fed_caches else before
        odd = not_plain or next((r for r in self._positions if self._is_own(r, feeds, size)), None)
        if not (odd and size.new):
            return history
        for role in self._masks if history.masks_cover_caches else ():
            if (width := role.size_in(feeds, role.past)) not in (
                None,
                mask_width(role, self._roles, size),
            ):
                if not is_fed_caches:
                    raise _refusal(role, f"covers {width} tokens", size)
                history = history._replace(masks_cover_caches=False)
        has_padding = not_plain is not None and not_plain.kind == MASK
        if size.past and not (history.unlike or has_padding or is_fed_caches):
            for role in (role for role in self._counted if feeds.get(role.name) is not None):
                if fault := contradiction(role, as_array(feeds[role.name]), size):
                    raise _refusal(role, fault, size)
        return history._replace(unlike=history.unlike or odd.name)

    def _is_own(self, role: Role, feeds: Mapping[str, Any], size: StepSize) -> bool:
        """Tell whether positions are fed, and are not those of a plain step."""
        if feeds.get(role.name) is None:
            return False
        value = as_array(feeds[role.name])
        fits = role.tokens is None or role.tokens < value.ndim
        return not (
            fits and np.array_equal(value, plain_value(role, self._roles, value.shape, size))
        )


def _refusal(role: Role, fault: str, size: StepSize) -> InputError:
    return InputError(
        f"{role.name!r} {fault}, but the sequence has {size.past} tokens before the {size.new} of "
        "this step. Leave it out, and the sequence fills it in."
    )
