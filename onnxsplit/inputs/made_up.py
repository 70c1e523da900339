"""Making seeded feeds for trials, from the roles and from feeds that the model should accept."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ort.difference import is_float
from ..ort.values import Values
from .plain_steps import follows_from_size, initial_shape, plain_like
from .roles import (
    CARRIED,
    DATA,
    FIXED,
    FIXED_LENGTH_CACHE,
    MASK,
    POSITIONS,
    TOKENS,
    Role,
    Roles,
    StepSize,
)


class MadeUpText:
    """A seeded text of random tokens, any stretch of which can be fed as a plain step."""

    def __init__(
        self, roles: Roles, example: Mapping[str, Any], rows: int | None = None, seed: int = 0
    ) -> None:
        """`example` is a set of feeds, as arrays, and `rows` defaults to its number of rows.

        Inputs that are neither carried nor per token are based on the example.
        """
        self.roles, self.rows = roles, rows or roles.rows_in(example)
        self._example = take_rows(roles, example, list(range(self.rows))) if rows else example
        self._seed = seed
        self._unlike_from: int | None = None

    def step(self, start: int, stop: int) -> Values:
        """Return the feeds for the tokens from `start` to `stop`, without caches and states."""
        size, feeds = StepSize(self.rows, start, stop - start), {}
        for role in self.roles.inputs:
            value = self._example.get(role.name)
            if value is None or self._starts_empty(role):
                continue
            if follows_from_size(role) or role.kind == POSITIONS:
                feeds[role.name] = plain_like(role, self.roles, value, size)
            elif role.tokens is not None:
                places = [self._token(role, value, place) for place in range(start, stop)]
                feeds[role.name] = np.concatenate(places, role.tokens)
            elif role.kind == DATA and isinstance(value, np.ndarray):
                feeds[role.name] = varied(role, value, np.random.default_rng([self._seed, start]))
            elif role.kind == FIXED and _is_uniform(value):  # a warm-up's zeros would hide its use
                feeds[role.name] = varied(role, value, np.random.default_rng(self._seed))
            else:
                feeds[role.name] = value
        return feeds

    def has_room(self, start: int, stop: int) -> bool:
        """Tell whether the caches of a fixed length can take a step from `start` to `stop`."""
        in_place = (role.capacity for role in self.roles.of_kind(FIXED_LENGTH_CACHE))
        limits = [(stop, room) for room in in_place] + [(start, self.roles.shifted_capacity)]
        return all(room is None or tokens <= room for tokens, room in limits)

    def empty_caches(self) -> Values:
        """Return initial zeros for the caches and states whose shapes only the example shows.

        The others are left out, and start as in any sequence.
        """
        caches = {}
        for role in self.roles.of_kind(*CARRIED):
            shape = initial_shape(role, self.roles)
            known = shape is not None and all(isinstance(dim, int) for dim in shape)
            if not known and isinstance(value := self._example.get(role.name), np.ndarray):
                dims = list(value.shape)
                if shape and role.past is not None and isinstance(shape[role.past], int):
                    dims[role.past] = shape[role.past]
                caches[role.name] = np.zeros(dims, value.dtype)
        return caches

    def unlike_from(self, place: int) -> "MadeUpText":
        """Return a text with the same tokens before `place`, and other tokens from there on."""
        other = MadeUpText(self.roles, self._example, seed=self._seed)
        other._unlike_from = place
        return other

    def _starts_empty(self, role: Role) -> bool:
        made_by_the_model = role.output is not None and initial_shape(role, self.roles) is not None
        return role.kind in CARRIED or made_by_the_model

    def _token(self, role: Role, example: NDArray[Any], place: int) -> NDArray[Any]:
        """Return an input's value for the token at `place`, whichever step it falls in."""
        shape = [1 if axis == role.tokens else size for axis, size in enumerate(example.shape)]
        is_other = self._unlike_from is not None and place >= self._unlike_from
        random = np.random.default_rng([self._seed, place, self.roles.inputs.index(role)])
        if is_float(example):
            noise = random.standard_normal(shape) / 4
            return np.array(-2 * noise if is_other else noise, example.dtype)
        if example.dtype.kind not in "biu":
            return random.choice(example.ravel(), shape)
        limit = _limit(role, example)
        drawn = random.integers(0, limit, shape)
        if place in (2, 4):  # padding, which a model may treat apart, is usually 0 or 1
            drawn[...] = place // 4
        return np.array((drawn + is_other) % limit, example.dtype)


def take_rows(roles: Roles, feeds: Mapping[str, Any], rows: list[int]) -> Values:
    """Return some rows of a batch, in any order. A row that it lacks repeats an earlier one."""
    taken, count = dict(feeds), roles.rows_in(feeds)
    for role in roles.inputs:
        if role.size_in(feeds, role.batch) == count * role.per_row:
            places = [row * role.per_row + k for row in rows for k in range(role.per_row)]
            taken[role.name] = feeds[role.name].take(places, role.batch, mode="wrap")
    return taken


def varied(role: Role, value: NDArray[Any], random: np.random.Generator) -> NDArray[Any]:
    """Return a feed like `value`, with noise added or integers redrawn so that its rows differ.

    Values that steer the model are kept: masks, lengths and integer settings.
    """
    if role.kind == MASK or not value.size:
        return value
    if is_float(value):
        numbers = np.nan_to_num(value.astype(np.float64), nan=0, posinf=1, neginf=-1)
        noise = random.random(value.shape) * (np.abs(numbers).mean() or 1)
        return np.array(numbers + noise, value.dtype)
    if value.dtype.kind not in "iu" or role.kind not in (DATA, TOKENS, FIXED):
        return value
    if role.limit:
        drawn = random.integers(0, _limit(role, value), value.shape)
    else:
        drawn = value if _may_be_lengths(role, value) else random.choice(value.ravel(), value.shape)
    return np.array(drawn, value.dtype)


def _may_be_lengths(role: Role, value: Any) -> bool:
    """Tell whether a feed may hold lengths: one integer for each row, indexing no table."""
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "iu" and not role.limit
    return is_whole and role.size_in({role.name: value}, role.batch) == value.size


def _limit(role: Role, example: NDArray[Any]) -> int:
    """Return the exclusive upper bound for the integers that are drawn for an input."""
    most = 1 if example.dtype == bool else np.iinfo(example.dtype).max
    return int(min(role.limit or max(int(example.max(initial=0)), 1) + 1, int(most) + 1))


def _is_uniform(value: Any) -> bool:
    """Tell whether a value is an array of several floats that are all equal, or none finite."""
    if not (isinstance(value, np.ndarray) and is_float(value) and value.size > 1):
        return False
    return bool((value == value.flat[0]).all() or not np.isfinite(value).any())
