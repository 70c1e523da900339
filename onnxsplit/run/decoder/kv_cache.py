"""The KV cache of a batch of sequences, with a row for each. A lone sequence is a batch of one.

It has a tensor for each of the model's caches and states, on the device of the stage that reads it.
Most are *exact*: a step takes one and makes a new one. Those that GroupQueryAttention extends *in
place* are buffers with spare rows and slots, which stay bound from step to step.

Nothing is changed until a copy has succeeded, so a failure leaves every row where it can be found.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ...errors import RunError
from ...inputs import roles as kinds
from ...inputs.plain_steps import follows_from_size
from ...inputs.proofs import LEFT, RIGHT
from ...inputs.roles import Role, Roles, StepSize
from ...ort.stacks import Patch
from ...ort.stage import InPlace
from ...ort.values import Values, shape_of
from ..chain import Chain
from .counting import History

_FEWEST_SPARE_SLOTS, _SLOT_MULTIPLE = 64, 32
_RESIZING = 0, 0
"""The capacity of buffers that may differ in size. After a failure, they are all made anew."""
_FEWEST_PLACED = 1024
"""The elements from which a kept input is worth leaving on a device."""


class Layout:
    """Which caches and states a model has, and which of them its stages extend in place."""

    def __init__(self, chain: Callable[[], Chain], roles: Roles) -> None:
        self.chain, self.roles = chain, roles
        self.carried = roles.of_kind(*kinds.CARRIED)
        self.cross = [role for role in roles.carried if role.kind == kinds.FIXED]
        """The cross-attention caches, which are kept once a first step is fed or makes them."""
        manifest, stages = chain().manifest, chain().stages
        # GroupQueryAttention writes at the slot that it counts from a mask or a count.
        is_counted = any(_gives_the_total(role) for role in roles.fed)
        self.in_place = [
            role
            for role in roles.of_kind(kinds.CACHE)
            if role.in_place and is_counted and not (manifest.relay or manifest.is_edited)
            if stages[chain().keeper(role)].extends_in_place
        ]
        self.buffered = {role.name for role in self.in_place}
        self.exact = [role for role in self.carried if role.name not in self.buffered]


def _gives_the_total(role: Role) -> bool:
    covers_the_past = role.past is not None if role.kind == kinds.MASK else True
    return follows_from_size(role) and role.kind != kinds.NEW_COUNT and covers_the_past


class Kept:
    """A sequence's inputs that stay the same, such as an encoder's output, on the host."""

    def __init__(self, values: Values, roles: Roles) -> None:
        self.values, self._roles = values, roles

    @cached_property
    def form(self) -> Hashable:
        return form_of(self.values, self._roles)


def form_of(feeds: Mapping[str, Any], roles: Roles) -> Hashable:
    """Return what two sequences' feeds must have in common to be rows of one batch.

    Return None if these can be no such row.
    """
    form: list[Hashable] = []
    for name, value in feeds.items():
        role = roles.by_name[name]
        if not isinstance(value, np.ndarray) or value.dtype == object:
            return None
        if role.batch is not None and value.shape[role.batch :][:1] != (role.per_row,):
            return None
        if follows_from_size(role) and not roles.is_of_one_length(role):
            form.append((name, value.dtype))
        else:
            form.append((name, value.dtype, value.shape, role.batch is None and value.tobytes()))
    return frozenset(form)


class LongStep(NamedTuple):
    """A step of several tokens, which a rewind may end within."""

    tokens: range
    not_plain: Role | None = None


@dataclass(eq=False)
class Row:
    """All that one sequence holds between two steps. Dropping it frees its row of the cache."""

    cache: "KVCache"
    kept: Kept
    length: int | None = 0
    """Its number of tokens, or None once it was fed states that do not show that."""
    history: History = field(default_factory=History)
    long_steps: tuple[LongStep, ...] = ()
    index: int = 0
    kind: Hashable = None
    """What its last decode step had in common with the others of its batch."""
    single_until: int = 0
    """The length until which it stays out of batches, since one ran out of memory."""

    def __post_init__(self) -> None:
        self.cache.rows[self.index] = self


class KVCache:
    """The caches and states of one or more sequences.

    Only the first stage's worker may rearrange a cache that is shared, and only between its steps.
    """

    def __init__(self, layout: Layout, tensors: Values) -> None:
        """`tensors` are one sequence's, by the names of their inputs. All are exact."""
        self.layout, self.tensors = layout, tensors
        self.rows: WeakValueDictionary[int, Row] = WeakValueDictionary()
        self.side = RIGHT
        first = next((tensors.get(role.name) for role in layout.in_place), None)
        self._rows_each = 1 if first is None else next(iter(shape_of(first)), 1)
        """The rows of a buffer that one sequence takes. Only a lone sequence takes several."""
        self._rows_in_use = self._rows_each
        """The rows that are in use, including any that sequences have left."""
        self._capacity: tuple[int, int] | None = None
        """The rows and slots of the buffers, or None while all tensors are exact."""
        self._bound: dict[int, InPlace] = {}
        self._placed: tuple[Sequence[Kept], dict[int, Values]] = (), {}

    @property
    def is_shared(self) -> bool:
        return self._rows_in_use > self._rows_each

    @property
    def exact(self) -> list[Role]:
        """The caches and states that the next step is to be fed, and to make anew."""
        return self.layout.exact if self._capacity else self.layout.carried

    def form(self) -> Hashable:
        """Return what two caches must have in common to exchange rows; None if this cannot."""
        shapes, row = [], next(iter(self.rows.values()), None)
        for role in self.layout.carried:
            dims = list(shape_of(self.tensors.get(role.name, ())))
            is_a_buffer = self._capacity and role.name in self.layout.buffered
            if not row or len(dims) <= max(role.batch or 0, role.past or 0) or self._rows_each > 1:
                return None
            if not is_a_buffer and dims[role.batch or 0] != self._rows_in_use * role.per_row:
                return None
            if role.kind == kinds.CACHE:
                if not (is_a_buffer or self.is_shared or dims[role.past or 0] == row.length):
                    return None
                dims[role.past or 0] = 0
            dims[role.batch or 0] = 0
            shapes.append(tuple(dims))
        return tuple(shapes)

    def fits(self, size: StepSize) -> bool:
        """Tell whether a lone sequence's step can run in buffers. A caller may feed any shape."""
        unbuffered = () if self._capacity else self.layout.in_place
        lengths = {role.size_in(self.tensors, role.past) for role in unbuffered}
        has_its_rows = size.rows == self._rows_each or not self.layout.roles.has_rows
        return has_its_rows and lengths <= {size.past}

    def reserve(self, slots: int, rows: int = 0) -> None:
        """Make sure that the buffers have room, with about an eighth to spare.

        They are also made anew when half of them would do. One is copied at a time.
        """
        rows = max(rows, self._rows_in_use)
        roomy = rows + (rows // 8 if self._rows_each == 1 else 0), _with_spare(slots)
        has_room = self._capacity and rows <= self._capacity[0] and slots <= self._capacity[1]
        is_wasted = (
            self._capacity and self._capacity[0] * self._capacity[1] >= 2 * roomy[0] * roomy[1]
        )
        if self.layout.in_place and (is_wasted or not has_room):
            self._resize(*roomy, is_buffer=True)

    def make_exact(self) -> None:
        """Turn a lone sequence's buffers into exact tensors, for a step that is not plain."""
        if self._capacity:
            self._resize(self._rows_in_use, self._longest, is_buffer=False)

    def _resize(self, rows: int, slots: int, is_buffer: bool) -> None:
        self._capacity, self._bound = _RESIZING, {}
        used = range(self._rows_in_use), range(self._longest)
        for role in self.layout.in_place:
            patch = Patch(self.tensors[role.name], *used)
            self.tensors |= self._stacked({role.name: [patch]}, rows, slots, is_buffer)
        self._capacity = (rows, slots) if is_buffer else None

    @property
    def _longest(self) -> int:
        return max((row.length or 0 for row in self.rows.values()), default=0)

    @contextmanager
    def restored_on_failure(self) -> Iterator[None]:
        """Take back any step that is committed in the block, if the block raises."""
        tensors = self.tensors
        rows = {r: (r.length, r.long_steps, r.kept, r.history) for r in self.rows.values()}
        try:
            yield
        except BaseException:
            self.tensors = tensors
            for row, before in rows.items():
                row.length, row.long_steps, row.kept, row.history = before
            raise

    def bound(self) -> dict[int, InPlace]:
        """Return the buffers of each stage that has some."""
        if self._capacity and not self._bound:
            chain, bound = self.layout.chain(), dict[int, InPlace]()
            rows = None if self._rows_in_use == self._capacity[0] else self._rows_in_use
            for role in self.layout.in_place:
                own = bound.setdefault(chain.keeper(role), InPlace({}, {}, rows))
                own.buffers[role.name] = self.tensors[role.name]
                own.presents[role.name] = role.output or ""
            self._bound = bound
        return self._bound

    def placed(self, kept: Sequence[Kept]) -> dict[int, Values]:
        """Return the rows' kept inputs as one batch, on each stage that reads them."""
        if kept[0].values and list(self._placed[0]) != list(kept):
            chain, self._placed = self.layout.chain(), ((), {})
            batch, placed = dict(kept[0].values), dict[int, Values]()
            for name in batch if len(kept) > 1 else ():
                if (axis := self.layout.roles.by_name[name].batch) is not None:
                    batch[name] = np.concatenate([each.values[name] for each in kept], axis)
            for stage, part in enumerate(chain.manifest.parts):
                placed[stage] = {p.name: batch[p.name] for p in part.inputs if p.name in batch}
                for name, value in placed[stage].items():
                    is_large = isinstance(value, np.ndarray) and value.size >= _FEWEST_PLACED
                    if is_large and value.dtype.kind in "fV" and stage in chain.readers[name]:
                        placed[stage][name] = chain.upload(stage, name, value)
            self._placed = kept, placed
        return self._placed[1] if kept[0].values else {}

    def hold(self, rows: Sequence[Row], side: str) -> None:
        """Make this the cache of just some rows, of its own or of other caches, padded on `side`.

        Any other row must have left it. A row that stays keeps its index where it can, and its
        buffers are then not copied.
        """
        staying = {r.index: r for r in rows if r.cache is self and r.index < len(rows)}
        others = (row for row in rows if staying.get(row.index) is not row)
        order = [staying.get(index) or next(others) for index in range(len(rows))]
        moving = {index: row for index, row in enumerate(order) if index not in staying}
        if not moving and len(order) == self._rows_in_use:
            return
        width = max(row.length or 0 for row in rows)
        if self.layout.in_place and moving:
            self.reserve(width + 1, len(order))
            patches = _patches(self.layout.in_place, moving, width, RIGHT)
            self._stacked(patches, *self._capacity or (0, 0), is_buffer=True, into=self.tensors)
        patches = _patches(self.layout.exact, dict(enumerate(order)), width, side)
        self.tensors |= self._stacked(patches, len(order), width)
        for index, row in moving.items():
            del row.cache.rows[row.index]
            row.cache, row.index, self.rows[index] = self, index, row
        self._rows_in_use, self.side, self._bound = len(order), side, {}

    def release(self, row: Row) -> None:
        """Give a row a cache of its own: on its devices, or on the host if those are full."""
        if self.is_shared:
            try:
                tensors = self.copy_of(row, self.layout.carried)
            except RunError:
                tensors = self.copy_of(row, self.layout.carried, stays=False)
            own = KVCache(self.layout, tensors)
            del self.rows[row.index]
            row.cache, row.index, own.rows[0] = own, 0, row

    def tidy(self) -> None:
        """Give back the memory of the rows that have left, if those are most of a shared cache."""
        rows = list(self.rows.values())
        with suppress(RunError):  # it only would have saved memory
            if len(rows) == 1:
                self.release(rows[0])
            elif rows and 2 * len(rows) <= self._rows_in_use:
                self.hold(rows, self.side)
                self.reserve(self._longest + 1)

    def copy_of(self, row: Row, roles: Sequence[Role], stays: bool = True) -> Values:
        """Return exact copies of a row's tensors, which stay on their devices or go to the host."""
        patches = _patches(roles, {0: row}, row.length or 0, RIGHT)
        return self._stacked(patches, self._rows_each, row.length or 0, stays=stays)

    def exact_tensors(self, row: Row, roles: Sequence[Role]) -> Values:
        """Return a row's exact tensors, which are copies only where that is needed."""
        exact = set() if self.is_shared else {role.name for role in self.exact}
        copies = self.copy_of(row, [role for role in roles if role.name not in exact])
        return {r.name: self.tensors[r.name] for r in roles if r.name in self.tensors} | copies

    def fetch(self, row: Row, role: Role) -> Any:
        """Return a copy of a row's cache or state on the host."""
        chain = self.layout.chain()
        return np.array(chain.fetch(role.output or "", self.exact_tensors(row, [role])[role.name]))

    def rewind(self, row: Row, length: int, cleared: Collection[str]) -> None:
        """Drop a lone sequence's slots from `length` on. The next step hides or overwrites some."""
        chain, shorter = self.layout.chain(), {}
        for role in self.exact:
            axis, tensor = role.past or 0, self.tensors[role.name]
            if role.kind == kinds.APPENDED_CACHE:
                shorter[role.name] = tensor.take(range(length), axis)
            elif role.name in cleared:
                shorter[role.name] = self.fetch(row, role)
                np.moveaxis(shorter[role.name], axis, 0)[length:] = 0
            elif role.kind in (kinds.CACHE, kinds.TRIMMED_CACHE):  # its slots are cut as rows are
                stack = chain.stack_for(role, axis, None, length, 0, [Patch(tensor, range(length))])
                (shorter[role.name],) = chain.stages[chain.keeper(role)].stack([stack])
        steps = (
            s._replace(tokens=s.tokens[: max(length - s.tokens.start, 0)]) for s in row.long_steps
        )
        left = tuple(step for step in steps if len(step.tokens) > 1)
        self.tensors, row.length, row.long_steps = self.tensors | shorter, length, left

    def patch_of(self, row: Row, role: Role) -> Patch:
        """Return the region of a tensor that holds a row."""
        tensor, each, length = (
            self.tensors[role.name],
            role.per_row * self._rows_each,
            row.length or 0,
        )
        is_behind = self.side == LEFT and role.kind == kinds.CACHE
        stop = shape_of(tensor)[role.past or 0] if is_behind else length
        return Patch(
            tensor, range(row.index * each, (row.index + 1) * each), range(stop - length, stop)
        )

    def _stacked(
        self,
        patches: Mapping[str, Sequence[Patch]],
        rows: int,
        slots: int,
        is_buffer: bool = False,
        into: Values | None = None,
        stays: bool = True,
    ) -> Values:
        """Have the stages copy patches into tensors of one size: new ones, or those in `into`."""
        chain, by_stage = self.layout.chain(), dict[int, Values]()
        for name, own in patches.items():
            role = self.layout.roles.by_name[name]
            past = role.past if role.kind == kinds.CACHE else None
            stack = chain.stack_for(role, role.batch or 0, past, rows * role.per_row, slots, own)
            by_stage.setdefault(chain.keeper(role), {})[name] = stack._replace(
                is_buffer=is_buffer, into=into and into[name], stays=stays and stack.stays
            )
        made: Values = {}
        for stage, stacks in by_stage.items():
            made |= zip(stacks, chain.stages[stage].stack([*stacks.values()]), strict=True)
        return made


def _with_spare(slots: int) -> int:
    least = slots + max(slots // 8, _FEWEST_SPARE_SLOTS)
    return -(-least // _SLOT_MULTIPLE) * _SLOT_MULTIPLE


def _patches(
    roles: Sequence[Role], rows: Mapping[int, Row], width: int, side: str
) -> dict[str, list[Patch]]:
    """Return the patches that put each row at its key in `rows`, padded on `side` to `width`."""
    return {
        role.name: [
            row.cache.patch_of(row, role)._replace(
                row=index * role.per_row, offset=width - (row.length or 0) if side == LEFT else 0
            )
            for index, row in rows.items()
        ]
        for role in roles
    }
