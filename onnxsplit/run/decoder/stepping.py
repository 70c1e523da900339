"""Preparing a sequence's step, and running it by itself: a prefill, or any step outside a batch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from ...arguments import option
from ...errors import InputError
from ...folder.manifest import Manifest
from ...inputs import roles as kinds
from ...inputs.plain_steps import first_not_plain, follows_from_size, initial_values, plain_like
from ...inputs.roles import Role, Roles, StepSize
from ...ort.feeds import Feeds, check_names
from ...ort.values import Port, Values, owned, shape_of, with_arrays
from ..chain import Chain
from ..jobs import Job
from .counting import Counting, History
from .forward import Chunk, Forward
from .kv_cache import Kept, KVCache, Layout, LongStep, Row

T = TypeVar("T")
Pieces = dict[str, list[Any]]
"""A step's outputs by name, each in a piece for each chunk."""


@dataclass(slots=True)
class Step:
    """A step that is about to run."""

    row: Row
    """What it starts from. If it is fed caches or is the first, this is a new row."""
    feeds: Values
    """Its inputs, without the caches, the states and the kept ones."""
    kept: Kept
    size: StepSize
    not_plain: Role | None
    """The first mask or count that shows padding, or otherwise disagrees with `size`, if any."""
    history: History
    wanted: Sequence[str]
    options: Any
    is_fed_caches: bool

    def commit(self) -> None:
        """Record in its row that the step has run."""
        row, tokens = self.row, range(self.size.past, self.size.total)
        if len(tokens) > 1:
            row.long_steps = (*row.long_steps, LongStep(tokens, self.not_plain))
        row.length = None if row.length is None else tokens.stop
        row.kept, row.history = self.kept, self.history


class Decoder:
    """The steps of one model, which go by the roles of its inputs."""

    def __init__(self, chain: Callable[[], Chain], roles: Roles) -> None:
        self.chain, self.roles, self.layout = chain, roles, Layout(chain, roles)
        self.ports = chain().manifest.inputs
        self.presents = {role.output or "": role for role in self.layout.carried}
        """The outputs that are read from the KV cache after a step."""
        for role in roles.of_kind(kinds.APPENDED_CACHE):
            del self.presents[role.output or ""]
        self._counting = Counting(roles, self.ports)
        self._maybe_states = _maybe_states(roles, chain().manifest)
        self._carried = {role.name for role in self.layout.carried}
        self._required = {port.name for port in self.ports if not port.optional}
        stay_fed = {role.name for role in roles.fed if _stays_fed(role, roles)} & self._required
        self._kept = stay_fed | {role.name for role in self.layout.cross}
        self._checked: dict[Hashable, Sequence[str]] = {}

    def empty_row(self) -> Row:
        return Row(KVCache(self.layout, {}), Kept({}, self.roles))

    def is_fed_caches(self, given: Feeds) -> bool:
        return not self._carried.isdisjoint(given)

    def prepare(self, row: Row, given: Feeds, names: Sequence[str] | None, options: Any) -> Step:
        """Complete the feeds that a caller has `given`, or raise InputError if they do not fit.

        A fed value replaces a held one. Masks, counts and positions are filled in.
        """
        given = {k: v for k, v in given.items() if v is not None or k not in self._required}
        given, roles, names = with_arrays(given, self.ports), self.roles, tuple(names or ())
        feeds = {k: v for k, v in given.items() if k not in self._carried and k not in self._kept}
        kept, is_fed = self._kept_after(row.kept, given), self.is_fed_caches(given)
        if is_fed or not row.cache.tensors:
            row, kept = self._started(row, given, kept)
        all_fed = kept.values | feeds
        size = StepSize(roles.rows_in(all_fed), row.length or 0, roles.tokens_in(feeds) or 0)
        if not (size.rows and size.new):
            _check_shapes(roles, feeds, size)
        not_plain, history = first_not_plain(roles, feeds, size), row.history
        if row.length is not None:
            history = self._counting.checked(all_fed, size, not_plain, history, is_fed)
            feeds |= self._counting.missing(all_fed, row.cache.tensors, size, history)
        key = *feeds, None, *kept.values, None, *names
        if key not in self._checked:
            present = dict.fromkeys([*feeds, *kept.values, *self._carried])
            check_names(present, self.ports)  # a step takes every stage, and no boundary tensor
            self._checked[key] = tuple(self.chain().request(names, present).wanted)
        return Step(row, feeds, kept, size, not_plain, history, self._checked[key], options, is_fed)

    def _kept_after(self, kept: Kept, given: Feeds) -> Kept:
        """Return the kept inputs, with copies of those that are fed new values."""
        for name, output in self._maybe_states.items():
            if name in kept.values and name not in given:
                raise InputError(
                    f"{name!r} may be a state, which {output!r} renews, so it is not fed again "
                    f"unasked. Feed it, or say with {option('roles')} (--role) that it is a "
                    f"'state:output={output}' or 'fixed'."
                )
        fed = (name for name in given if name in self._kept)
        changed = {
            name: given[name] for name in fed if not _is_same(given[name], kept.values.get(name))
        }
        return Kept(kept.values | owned(changed, self.ports), self.roles) if changed else kept

    def _started(self, before: Row, given: Feeds, kept: Kept) -> tuple[Row, Kept]:
        """Return a new row with the caches and states that are fed, held, or else zeros."""
        layout, fed = self.layout, {k: v for k, v in given.items() if k in self._carried}
        held = [role for role in layout.carried if role.name not in fed and before.cache.tensors]
        tensors = before.cache.exact_tensors(before, held) | fed
        zeros = initial_values(self.roles, self.ports, {**kept.values, **given, **tensors})
        for role in self.roles.of_kind(kinds.APPENDED_CACHE):
            if role.name in zeros:
                zeros[role.name] = zeros[role.name].take([], role.past or 0)
        tensors |= {name: value for name, value in zeros.items() if name in self._carried}
        if cross := {name: value for name, value in zeros.items() if name in self._kept}:
            kept = Kept(kept.values | cross, self.roles)
        growing = self.roles.of_kind(kinds.CACHE, kinds.APPENDED_CACHE)
        lengths = (role.size_in(tensors, role.past) for role in growing)
        length = next(
            (each for each in lengths if each is not None), None if fed else before.length
        )
        steps = (LongStep(range(length or 0)),) if fed else before.long_steps
        return Row(KVCache(layout, tensors), kept, length, before.history, steps), kept

    def run(
        self,
        step: Step,
        finish: Callable[[Pieces], T],
        lengths: Sequence[int] = (),
        last_tokens: dict[str, int] | None = None,
    ) -> Job[T]:
        """Run a lone sequence's step, whole or in chunks of `lengths`, and `finish` its outputs.

        The step counts only if that succeeds too. Of an output in `last_tokens`, only the pieces
        with that many of the last tokens are fetched.
        """
        row, cache, size = step.row, step.row.cache, step.size
        if size.new and not step.not_plain and cache.fits(size):
            cache.reserve(size.total)
        else:
            cache.make_exact()
        wanted = [name for name in step.wanted if name not in self.presents]
        chunks = [Chunk(step.feeds, size, wanted)]
        if lengths:
            spans = pairwise([0, *accumulate(lengths)])
            chunks = [self._chunk(step, *span, wanted, last_tokens or {}) for span in spans]
        renewed = () if size.past else self.layout.cross
        forward = Forward(cache, [step.kept], chunks, step.options, renewed)
        yield forward
        pieces: Pieces = {name: [] for name in step.wanted}
        for chunk, results in zip(chunks, forward.results(), strict=True):
            for name, value in dict(zip(chunk.wanted, results, strict=True)).items():
                pieces[name].append(value)
        with cache.restored_on_failure():
            cache.tensors = cache.tensors | self._taken_from(forward, step)
            step.commit()
            for name in pieces.keys() & self.presents.keys():
                pieces[name].append(cache.fetch(row, self.presents[name]))
            return finish(pieces)

    def _chunk(
        self, step: Step, start: int, stop: int, wanted: Sequence[str], last_tokens: dict[str, int]
    ) -> Chunk:
        size, feeds = (
            StepSize(step.size.rows, step.size.past + start, stop - start),
            dict(step.feeds),
        )
        for role in (role for role in self.roles.fed if feeds.get(role.name) is not None):
            if follows_from_size(role):
                feeds[role.name] = plain_like(role, self.roles, feeds[role.name], size)
            elif role.size_in(feeds, role.tokens) == step.size.new:
                feeds[role.name] = feeds[role.name].take(range(start, stop), role.tokens)
        later = step.size.new - stop
        return Chunk(
            feeds, size, [name for name in wanted if last_tokens.get(name, later + 1) > later]
        )

    def _taken_from(self, forward: Forward, step: Step) -> Values:
        """Return the exact tensors that a step made, and give it any new cross-attention caches.

        None is the caller's own array, as an input that the model hands straight on would be.
        """
        made = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in forward.made().items()}
        cross = {
            role.name: np.array(forward.chain.fetch(role.output or "", made.pop(role.name)))
            for role in self.layout.cross
            if role.name in made
        }
        if cross:
            step.kept = Kept(step.kept.values | cross, self.roles)
        return made


def _check_shapes(roles: Roles, feeds: Values, size: StepSize) -> None:
    """Raise InputError if a step has no rows, or a feed lacks its axis for the tokens."""
    for role in (role for role in roles.fed if feeds.get(role.name) is not None):
        shape = shape_of(feeds[role.name])
        lacks_tokens = role.tokens is not None and role.tokens >= len(shape)
        if lacks_tokens or (not size.rows and role.size_in(feeds, role.batch) == 0):
            lacked = f"axis {role.tokens} for the tokens" if lacks_tokens else "rows"
            raise InputError(f"{role.name!r} has the shape {list(shape)}, and so no {lacked}.")


def _is_same(value: Any, held: Any) -> bool:
    are_arrays = isinstance(value, np.ndarray) and isinstance(held, np.ndarray)
    return are_arrays and value.dtype == held.dtype and np.array_equal(value, held)


def _maybe_states(roles: Roles, manifest: Manifest) -> dict[str, str]:
    """Return the fixed inputs that have the type and shape of an output which feeds nothing."""

    def form(port: Port) -> tuple[object, ...]:
        return port.type, *(dim if isinstance(dim, int) else None for dim in port.shape or ())

    paired = roles.presents
    per_token = {role.name for role in roles.outputs if role.tokens is not None}
    loose = {form(p): p.name for p in manifest.outputs if p.name not in paired | per_token}
    unpaired = {r.name for r in roles.fed if r.kind == kinds.FIXED and not r.given}
    return {
        p.name: loose[form(p)] for p in manifest.inputs if p.name in unpaired and form(p) in loose
    }


def _stays_fed(role: Role, roles: Roles) -> bool:
    """Tell whether an input keeps its value in later steps: a fixed one, or an encoder's mask."""
    is_an_encoders = role.kind == kinds.MASK and not follows_from_size(role) and roles.has_tokens
    return role.kind == kinds.FIXED or is_an_encoders
