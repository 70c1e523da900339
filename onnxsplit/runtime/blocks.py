"""Storing the caches and states of several sequences together, in a row each, for joint steps.

A *shelf* is a set of caches and states that one stage handles alike. A *block* has a tensor for
each of them, and a *place* says in which block and row one sequence's data is now.

A place is changed only once a copy has succeeded, so a step that fails halfway leaves every row
where it can be found. Only the worker of the shelf's stage moves a place.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from ..inputs.roles import CACHE, Role
from ..ort.buffers import capacity_for, power_of_two
from ..ort.stacks import Patch
from ..ort.values import Values
from .chain import Chain

_WASTE = 4
"""The factor by which a block must be larger than its rows need, to be given up."""


@dataclass(frozen=True)
class Shelf:
    """The caches and states of one stage that are extended in place, or all of its others."""

    stage: int
    in_place: bool
    roles: Sequence[Role] = field(compare=False)


@dataclass(eq=False)
class Block:
    """A tensor for each role of a shelf. It lives for as long as a place is in it."""

    shelf: Shelf
    values: Values
    rows: int
    width: int
    """The number of tokens that each row of a cache has room for."""
    places: WeakValueDictionary[int, "Place"] = field(default_factory=WeakValueDictionary)

    def is_wasted_on(self, places: Sequence["Place"], rows: int = 0, width: int = 0) -> bool:
        """Tell whether a much smaller block could hold `places`.

        That block must also have at least `rows` rows, and room for `width` tokens.
        """
        rows = power_of_two(max(rows, len(places)))
        width = capacity_for(max([width, *(len(place.tokens) for place in places)]))
        return self.rows * capacity_for(self.width) >= _WASTE * rows * width


class Place:
    """The block, row and tokens that hold one sequence's caches and states of a shelf."""

    def __init__(self, block: Block, row: int, tokens: range) -> None:
        self.block, self.row, self.tokens = block, row, tokens
        block.places[row] = self

    def move_to(self, block: Block, row: int) -> None:
        self.block.places.pop(self.row, None)
        self.block, self.row, self.tokens = block, row, range(len(self.tokens))
        block.places[row] = self


Places = Mapping[Shelf, Place]


def shelves_of(chain: Chain, roles: Sequence[Role], in_place: Container[str]) -> list[Shelf]:
    """Sort caches and states into shelves.

    `in_place` names those to extend in place, if their stage can do that.
    """
    sorted_out: dict[tuple[int, bool], list[Role]] = {}
    for role in roles:
        stage = chain.keeper(role)
        is_in_place = role.name in in_place and chain.stages[stage].extends_in_place
        sorted_out.setdefault((stage, is_in_place), []).append(role)
    return [Shelf(*key, each) for key, each in sorted_out.items()]


def own_places(shelves: Iterable[Shelf], values: Values, length: int) -> Places:
    """Return the places of a sequence that holds its caches and states by itself."""
    return {shelf: Place(Block(shelf, values, 1, length), 0, range(length)) for shelf in shelves}


def copy_of(chain: Chain, place: Place, length: int) -> Values:
    """Return a copy of a place's first `length` tokens, for a sequence to hold by itself."""
    shelf = place.block.shelf
    patch = Patch(place.block, range(place.row, place.row + 1), place.tokens[:length])
    return _stacked(chain, shelf, [patch], 1, _own_width(shelf, length))


def _own_width(shelf: Shelf, length: int) -> int:
    """Return the tokens that a block of one row has room for, if it holds `length` of them."""
    return capacity_for(length + 1) if shelf.in_place else length


def padded(chain: Chain, places: Sequence[Place], width: int, on_the_left: bool) -> Values:
    """Return the rows at `places` as one batch, padded to `width` tokens.

    They are copied, unless their block is exactly that batch already.
    """
    block = places[0].block
    patches = [
        _patch(place, row, width - len(place.tokens) if on_the_left else 0)
        for row, place in enumerate(places)
    ]
    is_whole = (block.rows, block.width) == (len(places), width)
    if is_whole and all(
        (patch.value, patch.rows.start, patch.tokens.start) == (block, patch.row, patch.offset)
        for patch in patches
    ):
        return block.values
    values = _stacked(chain, block.shelf, patches, len(places), width)
    for source in {place.block for place in places}:
        thin_out(chain, source, leaving=places)
    return values


def gather(
    chain: Chain, places: Mapping[int, Place], block: Block | None, width: int, most_rows: int
) -> Block:
    """Move each place to the row that is its key in `places`, and return the block they are in.

    That is `block`, or a new one if `block` is None, too small or much too large. A sequence that
    is in the way gets a copy of its row.
    """
    shelf, rows = next(iter(places.values())).block.shelf, max(places) + 1
    sources = {place.block for place in places.values()} | ({block} if block else set())
    if block and (block.rows < rows or block.width < width):
        block = None
    if block and block.is_wasted_on(list(block.places.values()), rows, width):
        block = None
    moving = {row: each for row, each in places.items() if (each.block, each.row) != (block, row)}
    for row in moving:
        if block and (other := block.places.get(row)):
            _move_out(chain, other)
    patches = [_patch(place, row) for row, place in moving.items()]
    if block is None:
        size = min(power_of_two(rows), most_rows), capacity_for(width)
        block = Block(shelf, _stacked(chain, shelf, patches, *size), *size)
    elif patches:
        _stacked(chain, shelf, patches, block.rows, block.width, into=block.values)
    for row, place in moving.items():
        place.move_to(block, row)
    for source in sources - {block}:
        thin_out(chain, source)
    return block


def thin_out(chain: Chain, block: Block, leaving: Sequence[Place] = ()) -> None:
    """Free a block that is mostly unused, by giving each sequence in it a copy of its row.

    The places in `leaving` are neither counted nor copied.
    """
    staying = [place for place in block.places.values() if place not in leaving]
    if block.rows > 1 and block.is_wasted_on(staying):
        for place in staying:
            _move_out(chain, place)


def _move_out(chain: Chain, place: Place) -> None:
    """Copy a place's row into a block of its own."""
    shelf, length = place.block.shelf, len(place.tokens)
    place.move_to(Block(shelf, copy_of(chain, place, length), 1, _own_width(shelf, length)), 0)


def _patch(place: Place, row: int, offset: int = 0) -> Patch:
    return Patch(place.block, range(place.row, place.row + 1), place.tokens, row, offset)


def _stacked(
    chain: Chain,
    shelf: Shelf,
    patches: Sequence[Patch],
    rows: int,
    width: int,
    into: Values | None = None,
) -> Values:
    """Copy patches into a tensor for each role of a shelf: a new one, or the one in `into`.

    Each patch's value is a block, which stands for that block's tensor of each role.
    """
    stacks = []
    for role in shelf.roles:
        each = role.per_row
        own = [
            Patch(
                block.values[role.name], range(at[0] * each, at.stop * each), tokens, row * each, k
            )
            for block, at, tokens, row, k in patches
        ]
        past = role.past if role.kind == CACHE else None
        stack = chain.stack_for(role, role.batch or 0, past, rows * each, width, own)
        stacks.append(stack._replace(is_buffer=shelf.in_place, into=into and into[role.name]))
    made = chain.stages[shelf.stage].stack(stacks)
    return {role.name: value for role, value in zip(shelf.roles, made, strict=True)}
