"""Running one-token steps of several sequences as the rows of one batch.

The sequences differ in length, so the shorter rows are padded. Caches that are extended in place
are gathered in one block, where they can stay from step to step. The others are copied into a
padded batch whenever they are not one already.
"""

from collections.abc import Container, Hashable, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from ..inputs.plain import follows_from_size, hidden_in, plain_like
from ..inputs.proofs import LEFT
from ..inputs.roles import CACHE, CARRIED, MASK, Role, Roles, StepSize
from ..ort.buffers import Extension
from ..ort.stage import Blank, Call
from ..ort.values import Values, shape_of
from .blocks import Block, Place, Places, Shelf, copy_of, gather, padded
from .carriers import carriers_of
from .chain import Chain
from .passage import Passage
from .routing import Request

JoinedFeeds = dict[str, tuple[list[ref[Any]], Any]]
"""For each kept input, the rows' arrays in the last joint step, and the batch made of them."""


class Row(NamedTuple):
    """One sequence's step. A row with nothing `wanted` only stands in for an absent sequence."""

    feeds: Values
    past: int
    places: Places
    wanted: Sequence[str] = ()
    kept: Container[str] = ()
    """The names of the feeds that the sequence holds, and so do not change: an encoder's output."""


class Seating(NamedTuple):
    """The blocks and rows for the caches that a joint step extends in place."""

    blocks: MutableMapping[Shelf, Block]
    first_row: int
    most_rows: int
    feeds: JoinedFeeds


def apart(rows: int) -> Seating:
    """Return the seating of a joint step that belongs to no group in the lobby."""
    return Seating({}, 0, rows, {})


class JointStep(Passage):
    """The passage of several sequences' steps as one batch.

    Each stage arranges its caches as a batch when the step reaches it. What a sequence held before
    the step stays intact.
    """

    may_run_here = False

    def __init__(
        self,
        chain: Chain,
        roles: Roles,
        side: str,
        rows: Sequence[Row],
        seating: Seating,
        options: Any = None,
    ) -> None:
        """`side` is the side on which the shorter rows are padded."""
        self._roles, self._side, self._rows, self._seating = roles, side, rows, seating
        self._size = StepSize(len(rows), max(row.past for row in rows), 1)
        self._presents = {role.output: role for role in roles.of_kind(*CARRIED)}
        wanted = {name: None for row in rows for name in row.wanted if name not in self._presents}
        kept = {role.output or "": role.name for role in roles.carried}
        self._request = Request({}, list(wanted), kept, Call(options=options))
        super().__init__(chain, [self._request])
        self._fed: Values = {}
        self._made: Values = {}
        self._places = [dict(row.places) for row in rows]
        self._copies: list[Values] = [{} for _ in rows]
        """For each row, copies of the presents (cache and state outputs) that it wants."""

    def advance(self, number: int, stage: int) -> None:
        """Arrange a stage's caches and states, run the stage, and keep the finished presents."""
        shelves, values = list(self._rows[0].places), self._request.values
        if stage == 0:
            values |= self._joined_feeds() | self._blanks()
        for shelf in (shelf for shelf in shelves if shelf.stage == stage):
            fed = self._gathered(shelf) if shelf.in_place else self._padded(shelf)
            self._fed |= fed
            values |= fed
        super().advance(number, stage)
        for shelf in shelves:
            if stage == (shelf.stage if shelf.in_place else len(self.chain.stages) - 1):
                self._keep(shelf)

    @cached_property
    def outputs(self) -> Values:
        """The wanted outputs of the whole batch, other than the presents."""
        return dict(zip(self._request.wanted, self.results()[0], strict=True))

    def outputs_of(self, row: int, batch_axes: Mapping[str, int | None]) -> Values:
        """Return the outputs that one row wants, cut from the batch along `batch_axes`."""
        own = dict(self._copies[row])
        for name in (name for name in self._rows[row].wanted if name not in own):
            batch, axis = self.outputs[name], batch_axes[name] or 0
            each = batch.shape[axis] // len(self._rows)
            own[name] = batch.take(range(row * each, (row + 1) * each), axis)
        return own

    def presents_of(self, row: int) -> Values:
        return self._copies[row]

    def places_of(self, row: int) -> Places:
        """Return where a row's caches and states are after the step."""
        return self._places[row]

    @cached_property
    def state_shapes(self) -> Hashable:
        """The `row_shapes` of the states after the step."""
        return row_shapes(states_of(self._roles), self._made)

    def _joined_feeds(self) -> Values:
        """Return the rows' feeds as one batch, with the masks padded to one width."""
        feeds = {}
        for name, first in self._rows[0].feeds.items():
            role, each = self._roles.by_name[name], [row.feeds[name] for row in self._rows]
            if role.batch is None:
                is_counted = follows_from_size(role)
                feeds[name] = (
                    plain_like(role, self._roles, first, self._size) if is_counted else first
                )
                continue
            if role.kind == MASK and role.past is not None:
                width = max(mask.shape[role.past] for mask in each)
                each = [self._widened(role, mask, width) for mask in each]
            feeds[name] = self._batch_of(name, each, role.batch)
        return feeds

    def _batch_of(self, name: str, arrays: Sequence[Any], axis: int) -> Any:
        """Concatenate the rows' arrays. If all rows keep the same ones, reuse the last batch."""
        if not all(name in row.kept for row in self._rows):
            return np.concatenate(arrays, axis)
        sources, batch = self._seating.feeds.get(name, ([], None))
        if [id(source()) for source in sources] != [id(array) for array in arrays]:
            batch = np.concatenate(arrays, axis)
            self._seating.feeds[name] = [ref(array) for array in arrays], batch
        return batch

    def _widened(self, role: Role, mask: Any, width: int) -> Any:
        shape = list(mask.shape)
        shape[role.past or 0] = width - shape[role.past or 0]
        padding = np.full(shape, hidden_in(role, mask), mask.dtype)
        return np.concatenate([padding, mask] if self._side == LEFT else [mask, padding], role.past)

    def _blanks(self) -> Values:
        """Return stand-ins with the batch's shapes, for what is not extended in place.

        A stage may read a cache's shape before the stage that keeps the cache has padded it.
        """
        rows, past, _ = self._size
        return {
            role.name: _blank(role, shape_of(place.block.values[role.name]), rows, past)
            for shelf, place in self._rows[0].places.items()
            for role in (() if shelf.in_place else shelf.roles)
        }

    def _padded(self, shelf: Shelf) -> Values:
        places = [row.places[shelf] for row in self._rows]
        return padded(self.chain, places, self._size.past, self._side == LEFT)

    def _gathered(self, shelf: Shelf) -> Values:
        """Move a shelf's rows into one block, to be extended there, and return its tensors."""
        places, total = [row.places[shelf] for row in self._rows], self._size.total
        blocks, first, most_rows, _ = self._seating
        if len(places) > 1:
            seated = dict(enumerate(places, first))
            blocks[shelf] = gather(self.chain, seated, blocks.get(shelf), total, most_rows)
        elif places[0].block.width < total or self._is_wasted(places[0].block):
            gather(self.chain, {0: places[0]}, None, total, most_rows)
        for row, place in zip(self._rows, places, strict=True):
            place.tokens = range(row.past + 1) if row.wanted else place.tokens
        block = places[0].block
        rows = range(places[0].row, places[-1].row + 1) if len(places) < block.rows else None
        call = self._request.call
        extend = {
            role.name: Extension(role.output or "", role.past or 0, total, total, rows)
            for role in shelf.roles
        }
        self._request.call = call._replace(extend={**call.extend, **extend})
        return block.values

    def _is_wasted(self, block: Block) -> bool:
        return block.is_wasted_on(list(block.places.values()), width=self._size.total)

    def _keep(self, shelf: Shelf) -> None:
        """Note where a shelf's presents are, and copy those that are wanted."""
        made, size = self._request.values, self._size
        if shelf.in_place:
            values = {role.name: self._fed.pop(role.name) for role in shelf.roles}
        else:
            values = {
                c.input: c.keep(self._fed.pop(c.input), made[c.output], size, self.chain.fetch)
                for c in carriers_of(self._roles, shelf.roles)
            }
        self._made |= values
        block = None if shelf.in_place else Block(shelf, values, size.rows, size.total)
        for number, row in enumerate(self._rows):
            if block and row.wanted:
                start = size.past - row.past if self._side == LEFT else 0
                self._places[number][shelf] = Place(
                    block, number, range(start, start + row.past + 1)
                )
            if not self._presents.keys().isdisjoint(row.wanted):
                copies = copy_of(self.chain, self._places[number][shelf], row.past + 1)
                fetch = self.chain.stages[shelf.stage].fetch
                self._copies[number] |= {
                    role.output or "": fetch(copies[role.name])
                    for role in shelf.roles
                    if role.output in row.wanted and role.output in self._presents
                }


def absent_row(roles: Roles, like: Row, past: int, places: Places) -> Row:
    """Return a row that stands in for an absent sequence, with feeds modelled on `like`.

    It writes only behind the sequence's tokens, and so leaves those as they are.
    """
    size, feeds = StepSize(1, past, 1), dict(like.feeds)
    for role in roles.fed:
        if follows_from_size(role) and role.name in feeds:
            feeds[role.name] = plain_like(role, roles, feeds[role.name], size)
    return Row(feeds, past, places, kept=like.kept)


def row_shapes(roles: Sequence[Role], held: Values) -> Hashable:
    """Return the shapes of some caches or states, without their rows and a growing cache's length.

    Two sequences can be joined only if these are equal.
    """
    return tuple(_blank(role, shape_of(held[role.name]), 1, 0) for role in roles)


def states_of(roles: Roles) -> list[Role]:
    """Return the roles of all that is carried without padding, which is all but growing caches."""
    return [role for role in roles.carried if role.kind != CACHE]


def _blank(role: Role, shape: Sequence[int], rows: int, tokens: int) -> Blank:
    dims = list(shape)
    dims[role.batch or 0] = rows * role.per_row
    if role.kind == CACHE:
        dims[role.past or 0] = tokens
    return Blank(tuple(dims))
