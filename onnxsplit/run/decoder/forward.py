"""One forward pass of a KV cache through the stages, whole or in chunks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...inputs import roles as kinds
from ...inputs.roles import Role, Roles, StepSize
from ...ort.stage import Blank
from ...ort.values import Values, as_array, shape_of
from ..chain import Request
from ..jobs import Passage
from .kv_cache import Kept, KVCache


class Chunk(NamedTuple):
    """The feeds of a step, or of some of its tokens, and the outputs that are wanted of them."""

    feeds: Values
    size: StepSize
    wanted: Sequence[str]


class Forward(Passage):
    """The passage of a step's chunks, which leaves the cache's exact tensors as they were.

    Buffers are bound in their stages. An exact tensor is handed from each chunk to the next, which
    enters a stage once the tensors that it reads are made. So the chunks overlap in the stages.
    """

    def __init__(
        self,
        cache: KVCache,
        kept: Sequence[Kept],
        chunks: Sequence[Chunk],
        options: Any,
        renewed: Sequence[Role] = (),
    ) -> None:
        """`renewed` are cross-attention caches, which a first step may make."""
        chain, layout = cache.layout.chain(), cache.layout
        self._roles, self._chunks = layout.roles, chunks
        self._handed_on = [*cache.exact, *renewed]
        held = cache.tensors | kept[0].values if renewed else cache.tensors
        self._held: list[Values] = [held, *({} for _ in chunks[1:])]
        """The exact tensors that each chunk starts from, filled in as stages need them."""
        presents = {role.output or "": role.name for role in (*cache.exact, *layout.cross)}
        placed = {} if renewed else cache.placed(kept)
        requests = []
        for feeds, _, wanted in chunks:
            values = kept[0].values | feeds if renewed else dict(feeds)
            requests.append(Request(values, wanted, options, presents, placed, cache.bound()))
            requests[-1].is_repeated = chunks[0].size.new == 1
        super().__init__(chain, requests)
        self._reads = [
            [role for role in self._handed_on if role.name in names] for names in chain.reads
        ]

    def is_ready(self, number: int, stage: int) -> bool:
        needed = (role for role in self._reads[stage] if not self._is_only_measured(role, stage))
        makers = (self.chain.emitter[role.output or ""] for role in needed) if number else ()
        return all(self.passed[k] >= number for k in makers) and super().is_ready(number, stage)

    def advance(self, number: int, stage: int) -> None:
        (feeds, size, _), values = self._chunks[number], self.requests[number].values
        for role in self._reads[stage]:
            if number and self._is_only_measured(role, stage):
                dims = list(shape_of(self._held[0][role.name]))
                dims[role.past or 0] += size.past - self._chunks[0].size.past
                values[role.name] = Blank(tuple(dims))
            elif (held := self._held_before(number, role)) is not None:
                is_padded = role.kind == kinds.APPENDED_CACHE
                values[role.name] = _padded(role, self._roles, held, feeds) if is_padded else held
        if number and stage == len(self.passed) - 1:
            self._let_go(number - 1)
        super().advance(number, stage)

    def made(self) -> Values:
        """Return the exact tensors after the last chunk, and those that were `renewed`."""
        self._held.append({})
        return {role.name: self._held_before(len(self._chunks), role) for role in self._handed_on}

    def _is_only_measured(self, role: Role, stage: int) -> bool:
        """Tell whether a stage reads only a cache's shape, and so need not wait for it."""
        is_growing = role.kind == kinds.CACHE and role.name in self._held[0]
        return is_growing and stage not in self.chain.readers[role.name]

    def _let_go(self, number: int) -> None:
        """Drop a chunk's exact tensors, once every stage has those of the next chunk."""
        request = self.requests[number]
        for role in self._handed_on:
            self._held_before(number + 1, role)
        for name in request.kept.keys() - request.wanted:
            request.values.pop(name, None)
        if number:
            self._held[number] = {}

    def _held_before(self, number: int, role: Role) -> Any:
        """Return the tensor that a chunk starts from, or None for the model's own default."""
        held = self._held[number]
        if number and role.name not in held:
            made = self.requests[number - 1].values[role.output or ""]
            held[role.name] = self._next(role, number - 1, made)
        return held.get(role.name)

    def _next(self, role: Role, number: int, made: Any) -> Any:
        """Return what to hold after a chunk that has `made` a cache's or a state's output."""
        size, axis = self._chunks[number].size, role.past or 0
        if role.kind == kinds.FIXED and 0 in shape_of(made):  # a merged decoder's "unchanged"
            return self._held_before(number, role)
        if role.kind == kinds.APPENDED_CACHE:
            rows = self.chain.fetch(role.output or "", made)
            if size.new:  # a static model may give back its padded past as well
                rows = rows.take(range(-min(size.new, rows.shape[axis]), 0), axis)
            before = as_array(self._held_before(number, role)).astype(rows.dtype, copy=False)
            return np.concatenate([before, rows], axis)
        if role.kind == kinds.CACHE and size.past and shape_of(made)[axis:][:1] == (size.new,):
            raise InputError(
                f"{role.output!r} has a row for each new token, and none for the {size.past} "
                "before. Check that the mask covers those; or, if the model gives back only new "
                f"rows, give {role.name!r} the role 'appended_cache'."
            )
        return made


def _padded(role: Role, roles: Roles, cache: Any, feeds: Mapping[str, Any]) -> Any:
    """Return an appended cache, padded to its capacity if the model fixes that.

    The padding goes in front, unless the mask shows the cache's first slot.
    """
    axis, room = role.past or 0, role.capacity
    if room is None or (length := cache.shape[axis]) == room:
        return cache
    if length > room:
        raise InputError(
            f"the sequence has {length} tokens, and {role.name!r} has room for {room}. Rewind "
            "or reset it, or feed the caches with the tokens that are to stay."
        )
    padding = [(0, 0)] * cache.ndim
    is_behind = length and _is_filled_from_the_front(role, roles, feeds)
    padding[axis] = (0, room - length) if is_behind else (room - length, 0)
    return np.pad(cache, padding)


def _is_filled_from_the_front(role: Role, roles: Roles, feeds: Mapping[str, Any]) -> bool:
    for mask in roles.of_kind(kinds.MASK):
        if mask.past is not None and mask.name in feeds:
            column = as_array(feeds[mask.name]).take(0, mask.past)
            return bool(((column == 0) == mask.additive).any())
    if roles.of_kind(kinds.PAST_COUNT, kinds.TOTAL_COUNT, kinds.LAST_INDEX):
        raise InputError(
            f"no mask shows at which end of {role.name!r} the model expects the past. "
            "Feed the caches at each step."
        )
    return False
