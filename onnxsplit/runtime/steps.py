"""Running one step of a sequence, whole or in chunks.

A step starts from a `Held` and returns a new one. It leaves the old one as it was, so a step that
fails changes nothing.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..arguments import option
from ..errors import InputError
from ..folder.manifest import Manifest
from ..inputs.initial import empty_shape, initial_values
from ..inputs.plain import first_not_plain, follows_from_size, plain_like
from ..inputs.proofs import LEFT, RIGHT
from ..inputs.roles import CACHE, FIXED, MASK, NEW_COUNT, Role, Roles, StepSize
from ..ort.buffers import Buffer, Extension
from ..ort.feeds import Feeds
from ..ort.ports import Port
from ..ort.values import Values, owned, with_arrays
from .blocks import Shelf, shelves_of
from .carriers import Carrier, carriers_of
from .chain import Chain
from .chunks import Chunks
from .counting import Counting, History
from .engine import Engine
from .passage import Job, through
from .routing import Request


@dataclass(frozen=True)
class Held:
    """All that a sequence holds between two steps."""

    values: Values = field(default_factory=dict)
    """Its caches and states, and the inputs that are kept once they are fed."""
    length: int | None = 0
    """Its number of tokens, or None once it was fed caches that do not show how many they hold."""
    long_steps: tuple[range, ...] = ()
    """The range of tokens of each step that had several."""
    history: History = field(default_factory=History)
    is_seated: bool = False
    """Whether its caches and states are not among `values`, but in blocks with those of others."""


class Step(NamedTuple):
    """A step that is about to run."""

    feeds: Values
    """Its inputs, without the caches and states."""
    held: Held
    """What it starts from, with the caches and states that the caller fed or that start empty."""
    size: StepSize
    not_plain: Role | None
    """The first mask or count that shows padding, or otherwise disagrees with `size`, if any."""
    given: Feeds
    """The caller's own values."""


class Stepper:
    """A runner of steps on an engine, which goes by the roles of the model's inputs."""

    def __init__(self, engine: Engine, roles: Roles) -> None:
        self._engine, self.roles = engine, roles
        self.carriers = carriers_of(roles, roles.carried)
        self._ports = engine.manifest.inputs
        self._counting = Counting(roles, self._ports)
        self._maybe_states = _maybe_states(roles, engine.manifest)
        self._kept = {each.output: each.input for each in self.carriers}
        self._carried = {each.input for each in self.carriers}
        required = {port.name for port in self._ports if not port.optional}
        self._stay_fed = {role.name for role in roles.fed if _stays_fed(role, roles)} & required
        caches = [] if engine.manifest.is_edited else engine.manifest.caches
        in_place = {cache.input: cache.output for cache in caches if cache.in_place}
        # GroupQueryAttention writes a cache at the place that it counts from a mask or a count.
        counted = any(_gives_the_total(role) for role in roles.fed)
        self._in_place = [
            each
            for each in self.carriers
            if counted and each.role.kind == CACHE and in_place.get(each.input) == each.output
        ]

    def begin(self, held: Held, given: Feeds) -> Step:
        """Prepare a step from what a sequence holds and the feeds that the caller has `given`.

        A fed value replaces a held one. An input that is kept for later steps is copied, and a
        mask, a count or the positions are filled in. Raise InputError if one contradicts `held`.
        """
        for name, output in self._maybe_states.items():
            if name in held.values and name not in given:
                raise InputError(
                    f"{name!r} may be a state, which {output!r} renews, so it is not fed again "
                    f"unasked. Feed it, or say with {option('roles')} (--role) that it is a "
                    f"'state:output={output}' or 'fixed'."
                )
        feeds = {name: held.values[name] for name in self._stay_fed if name in held.values}
        feeds |= {name: value for name, value in given.items() if name not in self._carried}
        feeds |= owned({name: given[name] for name in self._stay_fed & given.keys()}, self._ports)
        fed = {name: given[name] for name in self._carried & given.keys()}
        values = held.values | fed | {name: feeds[name] for name in self._stay_fed & feeds.keys()}
        if not (held.is_seated or values.keys() >= self._carried):
            zeros = initial_values(self.roles, self._ports, feeds | values)
            values |= {c.input: c.start(zeros[c.input]) for c in self.carriers if c.input in zeros}
        lengths = (c.length(values[c.input]) for c in self.carriers if c.input in values)
        length = next((each for each in lengths if each is not None), None)
        replaced = any(self.roles.by_name[name].kind != FIXED for name in fed)
        if length is None and not replaced:
            length = held.length
        long_steps = (range(length or 0),) if replaced else held.long_steps
        size = StepSize(self.roles.rows_in(feeds), length or 0, self.roles.tokens_in(feeds) or 0)
        not_plain, history = first_not_plain(self.roles, feeds, size), held.history
        if length is not None:
            history = self._counting.checked(feeds, size, not_plain, history, replaced)
            feeds |= self._counting.missing(feeds, values, size, history)
        held = Held(values, length, long_steps, history, held.is_seated)
        return Step(feeds, held, size, not_plain, given)

    def run(
        self, step: Step, names: Sequence[str] | None, options: Any
    ) -> Job[tuple[list[Any], Held]]:
        """Run a step whole, and return its outputs and what the sequence then holds."""
        chain, held = self._engine.chain, step.held.values
        request = self._request(step, step.feeds, step.size, names, options)
        fed = {c.input: c.feed(held[c.input], step.size, step.feeds) for c in self._holding(held)}
        request.values |= fed
        results = yield from through(chain, request)
        return results, self._after(step, held, request, step.size)

    def run_in_chunks(
        self,
        step: Step,
        lengths: Sequence[int],
        names: Sequence[str] | None,
        options: Any,
        last_tokens: Mapping[str, int] | None = None,
    ) -> Job[tuple[dict[str, list[Any]], Held]]:
        """Run a step in chunks of `lengths` tokens.

        Return each output's portions, and what the sequence then holds. Of an output in
        `last_tokens`, just the portions with that many of the last tokens are fetched.
        """
        feeds = self.as_arrays(step.feeds)
        requests, sizes = [], []
        for start, stop in pairwise([0, *accumulate(lengths)]):
            sizes.append(StepSize(step.size.rows, step.size.past + start, stop - start))
            chunk = {name: self._cut(name, each, start, sizes[-1]) for name, each in feeds.items()}
            requests.append(self._request(step, chunk, sizes[-1], names, options))
        for request, size in zip(requests, sizes, strict=True):
            later = step.size.total - size.total
            unwanted = {name for name, count in (last_tokens or {}).items() if later >= count}
            request.wanted = [name for name in request.wanted if name not in unwanted]
        chunks = Chunks(self._engine.chain, requests, sizes, self.carriers, step.held.values)
        portions: dict[str, list[Any]] = {name: [] for name in requests[-1].wanted}
        yield chunks
        for request, results in zip(requests, chunks.results(), strict=True):
            for name, value in dict(zip(request.wanted, results, strict=True)).items():
                portions[name].append(value)
        return portions, self._after(step, chunks.held_before_the_last(), requests[-1], sizes[-1])

    def rewound(self, held: Held, length: int) -> Held:
        """Return `held` cut back to `length` tokens. The caller checks that this is possible."""
        chain, values = self._engine.chain, held.values
        shorter = {
            c.input: c.rewound(values[c.input], length, chain) for c in self._holding(values)
        }
        steps = (range(each.start, min(each.stop, length)) for each in held.long_steps)
        long_steps = tuple(each for each in steps if len(each) > 1)
        return Held(values | shorter, length, long_steps, held.history)

    @property
    def chain(self) -> Chain:
        return self._engine.chain

    @property
    def sides(self) -> tuple[str, str]:
        """The sides on which the rows of a joint step might be padded, the likelier first."""
        return (RIGHT, LEFT) if self._in_place else (LEFT, RIGHT)

    def shelves(self, side: str) -> list[Shelf]:
        """Return the shelves for rows padded on `side`. Extending in place needs the right side."""
        in_place = {each.input for each in self._in_place if side == RIGHT}
        return shelves_of(self.chain, self.roles.carried, in_place)

    def as_arrays(self, feeds: Feeds) -> Values:
        return with_arrays(feeds, self._ports)

    def examples_of_caches(self, held: Held) -> Values:
        """Return the held caches and states whose empty shape is unknown.

        A trial takes its shapes from these.
        """
        fetch, values = self._engine.chain.fetch, held.values
        unknown = (c for c in self._holding(values) if empty_shape(c.role, self.roles) is None)
        return self.as_arrays({c.input: fetch(c.output, values[c.input]) for c in unknown})

    def _holding(self, values: Values) -> list[Carrier]:
        """Return the carriers whose inputs are among `values`.

        A state with a default in the model is held only once the first step has run.
        """
        return [each for each in self.carriers if each.input in values]

    def _request(
        self, step: Step, feeds: Values, size: StepSize, names: Sequence[str] | None, options: Any
    ) -> Request:
        """Return the `Request` for a step, or for a chunk of it that has `feeds` and `size`."""
        request = self._engine.chain.request(names, step.held.values | feeds, options)
        request.kept = self._kept
        if size.new and not step.not_plain:
            lengths = size.total, step.size.total
            extend = {c.input: Extension(c.output, c.axis, *lengths) for c in self._in_place}
            request.call = request.call._replace(extend=extend)
        return request

    def _cut(self, name: str, value: Any, start: int, size: StepSize) -> Any:
        """Return an input's value for the chunk of `size` from the step's token `start` on."""
        role = self.roles.by_name.get(name)
        if role is None or value is None:
            return value
        if follows_from_size(role):
            return plain_like(role, self.roles, value, size)
        if role.tokens is None:
            return value
        return value.take(range(start, start + size.new), role.tokens)

    def _after(self, step: Step, held: Mapping[str, Any], last: Request, size: StepSize) -> Held:
        """Return what the sequence holds after a step, sharing no value with the caller.

        `last` ran the step or its last chunk. It had `size`, and started from the values `held`.
        """
        fetch, values = self._engine.chain.fetch, dict(step.held.values)
        callers = {id(value) for value in step.given.values()}
        for each in self.carriers:
            made = last.values[each.output]
            kept = each.keep(held.get(each.input), made, size, fetch)
            if id(kept) in callers:
                kept = owned({each.input: kept}, self._ports)[each.input]
            elif kept is made and each.output in last.wanted and not isinstance(made, Buffer):
                kept = copy.deepcopy(fetch(each.output, made))  # the caller has it too
            values[each.input] = kept
        past, total = step.size.past, step.size.total
        long_step = (range(past, total),) if step.size.new > 1 else ()
        length = None if step.held.length is None else total
        return Held(values, length, step.held.long_steps + long_step, step.held.history)


def _maybe_states(roles: Roles, manifest: Manifest) -> dict[str, str]:
    """Return the fixed inputs that have the type and shape of an output which feeds nothing."""

    def form(port: Port) -> tuple[object, ...]:
        return port.type, *(dim if isinstance(dim, int) else None for dim in port.shape or ())

    paired = {role.output for role in roles.carried}
    per_token = {role.name for role in roles.outputs if role.tokens is not None}
    loose = {form(p): p.name for p in manifest.outputs if p.name not in paired | per_token}
    unpaired = {r.name for r in roles.fed if r.kind == FIXED and not r.given}
    return {
        p.name: loose[form(p)] for p in manifest.inputs if p.name in unpaired and form(p) in loose
    }


def _stays_fed(role: Role, roles: Roles) -> bool:
    """Tell whether an input keeps its value in later steps: a fixed one, or an encoder's mask."""
    is_the_sources_mask = role.kind == MASK and not follows_from_size(role) and roles.has_tokens
    return role.kind == FIXED or is_the_sources_mask


def _gives_the_total(role: Role) -> bool:
    """Tell whether an input is a mask or a count that depends on the number of earlier tokens."""
    return (
        follows_from_size(role)
        and role.kind != NEW_COUNT
        and (role.kind != MASK or role.past is not None)
    )
