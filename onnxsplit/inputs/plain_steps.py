"""The feeds that follow from the roles: empty caches, and a plain step's masks and counts.

A *plain* step has no padding, and its mask is causal: each token sees itself and all before it.
Samples and trials are made of plain steps, and only such a step runs in chunks or in a batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..ort.feeds import FeedSource, load_feeds
from ..ort.values import Port, Values, as_array, element_of, numpy_type, shape_of
from .roles import (
    APPENDED_CACHE,
    CACHE,
    COUNTS,
    FIXED,
    FIXED_LENGTH_CACHE,
    HAS_PAST,
    LAST_INDEX,
    MASK,
    NEW_COUNT,
    PAST_COUNT,
    POSITIONS,
    TOTAL_COUNT,
    TRIMMED_CACHE,
    WINDOWED_CACHE,
    Role,
    Roles,
    StepSize,
)

_HIDDEN = -1e4
"""The value with which an additive mask hides a token, unless the caller's has a lower one."""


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


def follows_from_size(role: Role) -> bool:
    """Tell whether a plain step's size decides an input's whole value."""
    covers_tokens = role.past is not None or role.tokens is not None
    return role.kind in COUNTS or (role.kind == MASK and covers_tokens)


def plain_value(role: Role, roles: Roles, shape: Sequence[int], step: StepSize) -> NDArray[Any]:
    """Return a plain step's mask, count or positions, in `shape`. The caller must cast it."""
    if role.kind == MASK:
        shown = _shown(role, roles, shape, step)
        return np.where(shown, 0, _HIDDEN) if role.additive else shown
    if role.kind == POSITIONS:
        axis = len(shape) - 1 if role.tokens is None else role.tokens
        return np.broadcast_to(step.past + _places(shape, axis), shape)
    counts = {
        PAST_COUNT: step.past,
        NEW_COUNT: step.new,
        TOTAL_COUNT: step.total,
        LAST_INDEX: step.total - 1,
        HAS_PAST: step.past > 0,
    }
    return np.full(shape, counts[role.kind])


def plain_like(role: Role, roles: Roles, like: NDArray[Any], step: StepSize) -> NDArray[Any]:
    """Return an input's value in a plain step, modelled on `like`, its value in another step."""
    shape = list(like.shape)
    if role.tokens is not None:
        shape[role.tokens] = step.new
    if role.past is not None:
        shape[role.past] = mask_width(role, roles, step, shape[role.past])
    value = plain_value(role, roles, shape, step)
    if role.additive:
        value = np.where(value == 0, 0, hidden_in(role, like))
    return np.array(value, like.dtype, order="C")


def plain_shape(
    role: Role, roles: Roles, step: StepSize, named: Mapping[Any, int]
) -> list[int] | None:
    """Return the shape of a plain step's mask, count or positions, or None if it is not known.

    `named` has the sizes that the step's other inputs give to the names of axes.
    """
    if role.shape is None:
        return None
    sizes = [dim if isinstance(dim, int) else named.get(dim) for dim in role.shape]
    if role.batch is not None:
        sizes[role.batch] = step.rows * role.per_row
    if role.tokens is not None:
        sizes[role.tokens] = step.new
    if role.past is not None:
        sizes[role.past] = mask_width(role, roles, step, sizes[role.past] or 0)
    if role.kind == MASK and not follows_from_size(role) and None in sizes:
        return None  # an encoder's mask, whose length nothing else shows
    return [1 if size is None else size for size in sizes]


def contradiction(role: Role, value: NDArray[Any], step: StepSize) -> str | None:
    """Say how a count or the positions disagree with the number of tokens before a step."""
    first, last = (value.min(), value.max()) if value.size else (None, None)
    if role.kind in (PAST_COUNT, POSITIONS) and first not in (None, step.past):
        return f"starts at {first}"
    if role.kind in (TOTAL_COUNT, LAST_INDEX) and last is not None:
        total = last + (role.kind == LAST_INDEX)  # some of the new tokens may be padding
        return None if step.past < total <= step.total else f"counts {total} tokens in all"
    return (
        "says that there are none"
        if role.kind == HAS_PAST and first is not None and not first
        else None
    )


def hidden_in(mask: Role, like: NDArray[Any]) -> Any:
    """Return the value with which a mask such as `like` hides a token."""
    return like.min(initial=_HIDDEN) if mask.additive else 0


def mask_width(mask: Role, roles: Roles, step: StepSize, usual: int = 0) -> int:
    """Return the size of a mask's past axis in a step. `usual` is its size in another step."""
    if mask.capacity is not None:
        return mask.capacity
    if roles.shifted_capacity is not None:
        return roles.shifted_capacity + step.new
    return max(usual, step.total) if roles.of_kind(FIXED_LENGTH_CACHE) else step.total


def first_not_plain(roles: Roles, feeds: Mapping[str, Any], step: StepSize) -> Role | None:
    """Return the role of the first mask or count that is not fed as in a plain step, if any."""
    for role in roles.fed:
        if follows_from_size(role) and feeds.get(role.name) is not None:
            value = as_array(feeds[role.name])
            fits = role.shape is None or value.ndim == len(role.shape)
            if not (fits and _is_plain(role, roles, value, step)):
                return role
    return None


def _is_plain(role: Role, roles: Roles, value: NDArray[Any], step: StepSize) -> bool:
    """Each token of each user comes through here, so the usual mask of ones is seen at a glance."""
    if _shows_all(role, roles, value.shape, step) and mask_width(role, roles, step) == step.total:
        return not np.count_nonzero(value != (not role.additive))
    return np.array_equal(value, plain_like(role, roles, value, step))


def _shows_all(role: Role, roles: Roles, shape: Sequence[int], step: StepSize) -> bool:
    """Tell whether a mask has one place for each token so far, and so hides none."""
    is_flat = role.kind == MASK and role.tokens is None and roles.shifted_capacity is None
    return is_flat and role.past is not None and shape[role.past] == step.total


def why_not_plain(role: Role) -> str:
    """Say, for a message, what is wrong with the input that `first_not_plain` returned."""
    if role.kind == MASK:
        return f"{role.name!r} has padding, or is no causal mask over the sequence's tokens"
    return f"{role.name!r} does not count the sequence's tokens"


def is_plain_batch(roles: Roles, feeds: Mapping[str, Any]) -> tuple[bool, int]:
    """Tell whether a request with its caches is a plain step, and return its tokens in all."""
    growing = roles.of_kind(CACHE, TRIMMED_CACHE, APPENDED_CACHE)
    past = max((role.size_in(feeds, role.past) or 0 for role in growing), default=0)
    step = StepSize(roles.rows_in(feeds), past, roles.tokens_in(feeds) or 0)
    positions = (
        (role, as_array(feeds[role.name]))
        for role in roles.of_kind(POSITIONS)
        if role.name in feeds
    )
    is_counted = all(
        np.array_equal(x, plain_value(role, roles, x.shape, step)) for role, x in positions
    )
    return is_counted and not first_not_plain(roles, feeds, step), step.total


def without_unwritten_rows(
    roles: Roles, feeds: Mapping[str, Any], outputs: Mapping[str, Any], most: int | None = None
) -> dict[str, Any]:
    """Return the outputs, with each windowed cache cut to the tokens that are surely written.

    onnxruntime may leave the rest unwritten, so it cannot be compared. No more tokens are kept than
    `most`, which defaults to the window.
    """
    cut = dict(outputs)
    for role in roles.of_kind(WINDOWED_CACHE):
        if role.output in cut:
            rows = min(_fewest_tokens(roles, feeds), most or role.window or 0)
            cut[role.output] = cut[role.output].take(range(rows), role.past, mode="clip")
    return cut


def _fewest_tokens(roles: Roles, feeds: Mapping[str, Any]) -> int:
    """Return the tokens that the shortest row has after a step, as far as the feeds say."""
    for role in roles.of_kind(LAST_INDEX, MASK):
        value = as_array(feeds[role.name]) if role.name in feeds else np.empty(0)
        if value.size and role.kind == LAST_INDEX:
            return int(value.min()) + 1
        if value.size and role.past is not None and role.tokens is None:
            return int(((value == 0) == role.additive).sum(role.past).min())
    return 0


def _shown(mask: Role, roles: Roles, shape: Sequence[int], step: StepSize) -> NDArray[np.bool_]:
    """Return a boolean mask that is true for the tokens which a plain step may see."""
    if mask.past is None or _shows_all(mask, roles, shape, step):
        return np.ones(shape, bool)
    unused = (roles.shifted_capacity or step.past) - step.past
    columns = _places(shape, mask.past) - unused
    newest = step.total - 1 if mask.tokens is None else step.past + _places(shape, mask.tokens)
    return np.broadcast_to((columns >= 0) & (columns <= newest), shape)


def _places(shape: Sequence[int], axis: int) -> NDArray[Any]:
    """Return the indices along one axis, in an array that broadcasts to `shape`."""
    if not shape:
        return np.array(0)
    return np.arange(shape[axis]).reshape([-1 if k == axis else 1 for k in range(len(shape))])
