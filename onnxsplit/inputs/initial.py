"""Making the caches and states with which a sequence starts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..ort.feeds import FeedSource, load_feeds
from ..ort.ports import Port, element_of, numpy_type
from ..ort.values import Values, shape_of
from .roles import FIXED, FIXED_LENGTH_CACHE, HAS_PAST, Role, Roles


def initial_shape(role: Role, roles: Roles) -> list[int | str | None] | None:
    """Return a carried input's shape before the first step, for one row. Some sizes may be open.

    Return None if the shape is unknown. So it is for a cross-attention cache, unless the model
    makes that itself in its first step.
    """
    if role.shape is None or (role.kind == FIXED and not roles.of_kind(HAS_PAST)):
        return None
    shape = list(role.shape)
    if role.batch is not None:
        shape[role.batch] = role.per_row
    if role.past is not None and role.capacity is None and role.kind != FIXED_LENGTH_CACHE:
        shape[role.past] = role.window or 0
    return shape


def empty_shape(role: Role, roles: Roles) -> list[int | None] | None:
    """Return the initial shape with None for the batch, or None if another size is open."""
    shape = initial_shape(role, roles)
    if shape is None or role.per_row > 1 or not all(isinstance(dim, int) for dim in shape):
        return None
    return [None if axis == role.batch else int(dim or 0) for axis, dim in enumerate(shape)]


def initial_values(roles: Roles, ports: Sequence[Port], feeds: Mapping[str, Any]) -> Values:
    """Return zeros for the carried inputs that are neither fed nor have a default in the model."""
    missing = [role for role in roles.carried if role.name not in feeds]
    if not missing:
        return {}
    by_name = {port.name: port for port in ports}
    rows, named = roles.rows_in(feeds), named_sizes(roles, feeds)
    values = {}
    for role in (role for role in missing if not by_name[role.name].optional):
        shape = initial_shape(role, roles)
        if shape is None or not all(isinstance(dim, int) or dim in named for dim in shape):
            raise InputError(_cannot_start(role))
        dims = [dim if isinstance(dim, int) else named[dim] for dim in shape]
        if role.batch is not None:
            dims[role.batch] *= rows
        element = element_of(by_name[role.name].type) or "float"
        values[role.name] = np.zeros(dims, numpy_type(element))
    return values


def load_step(source: FeedSource, ports: Sequence[Port], roles: Roles) -> Values:
    """Load a user's feeds for one step. If they hold no cache or state, add a first step's."""
    starting = [role.name for role in roles.carried if initial_shape(role, roles) is not None]
    feeds = load_feeds(source, ports, starting)
    return feeds | initial_values(roles, ports, feeds)


def named_sizes(roles: Roles, feeds: Mapping[str, Any]) -> dict[str | None, int]:
    """Return the size that the feeds give to each named dimension."""
    return {
        dim: size
        for role in roles.inputs
        if role.shape and feeds.get(role.name) is not None
        for dim, size in zip(role.shape, shape_of(feeds[role.name]), strict=False)
        if isinstance(dim, str)
    }


def _cannot_start(role: Role) -> str:
    if role.kind == FIXED:
        return (
            f"no step makes {role.name!r}: the model only hands it on. Feed it in the first step."
        )
    return (
        f"the model does not declare the whole shape of the {role.kind.replace('_', ' ')} "
        f"{role.name!r}. Feed it in the first step."
    )
