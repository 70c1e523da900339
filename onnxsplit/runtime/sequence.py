"""Steps of one sequence, in order, with its caches and states left where they are made."""

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ..arguments import option, whole_number
from ..errors import InputError, RunError
from ..ort.buffers import Buffer, Extension, first
from ..ort.feeds import Feeds
from ..ort.ports import is_an_encoders
from ..ort.values import Values, owned, shape_of
from .chain import Chain
from .chunks import Chunks
from .engine import Engine
from .prompts import Prompt
from .routing import Request
from .scheduler import Turns, refused
from .states import empty_cache, named_states, zero_state

OutputNames = Sequence[str] | None

_MOST_WAITING_STEPS = 8


class CachedSequence:
    """One sequence's caches and states, from step to step. A step that fails changes nothing."""

    def __init__(self, engine: Engine, states: Mapping[str, str] | None, chunk: int | None) -> None:
        self._engine, self._scheduler, self._manifest = engine, engine.scheduler, engine.manifest
        self._states = named_states(self._manifest, {} if states is None else states)
        caches = self._manifest.caches
        self._known = [c for c in caches if self._states.get(c.input, c.output) == c.output]
        self._outputs = {cache.input: cache.output for cache in self._known} | self._states
        self._growing = {c.input: c.axis for c in self._known if c.axis is not None}
        self._chunk = None if chunk is None else whole_number(option("chunk"), chunk)
        if chunk and not self._holds_only_tokens:
            raise InputError(
                "only a decoder whose states are key-value caches can take a prompt in chunks. "
                f"Leave out {option('chunk')}."
            )
        self._caches: Values = {}
        self._order = Turns()

    def run(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one step. States need no feed: they start empty or at zero. One that is fed wins."""
        with self._engine.scheduler.call():
            return self._step_in_turn(None, output_names, input_feed, run_options)

    def submit(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> Future[list[Any]]:
        """Start a step, after those before it. This waits while eight of them are unfinished."""
        return self._submit(output_names, input_feed, run_options, _MOST_WAITING_STEPS)

    async def arun(
        self, output_names: OutputNames, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Run one step without blocking the event loop."""
        return await asyncio.wrap_future(self._submit(output_names, input_feed, run_options, None))

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens, once the steps under way are done."""
        if not whole_number("the length", length, least=0):
            return self.reset()
        if not self._holds_only_tokens:
            raise InputError("only key-value caches can be rewound. Use `reset`, or rewind to 0.")
        with self._engine.scheduler.call(), self._line().take():
            if length > (held := self._length(self._caches)):
                raise InputError(f"cannot rewind to {length} tokens: the sequence has {held}.")
            shorter = {
                name: self._shortened(name, axis, length) for name, axis in self._growing.items()
            }
            self._caches = self._caches | shorter
        return None

    def reset(self) -> None:
        """Drop the caches and states, to start anew, once the steps under way are done."""
        with self._line().take():
            self._caches = {}

    def __enter__(self) -> "CachedSequence":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Like `reset`, but it never waits: with steps under way, that is left to the collector."""
        if not len(self._order):
            self._caches = {}

    @property
    def _holds_only_tokens(self) -> bool:
        others = self._outputs.keys() - self._growing.keys()
        fixed = {name for name in others if is_an_encoders(name) and name not in self._states}
        return bool(self._growing) and others == fixed

    def _line(self) -> Turns:
        if self._scheduler is not self._engine.scheduler:  # this process was forked
            if len(self._order):
                raise RunError("a step of this sequence was under way at the fork. Open a new one.")
            self._scheduler, self._order = self._engine.scheduler, Turns()
        return self._order

    def _submit(
        self, names: OutputNames, feeds: Feeds, options: Any, most: int | None
    ) -> Future[list[Any]]:
        try:
            copies = owned(feeds, self._manifest.inputs)
        except InputError as error:
            return refused(error)
        ticket, line = object(), self._line()
        try:
            line.join(ticket, most)
            step = partial(self._step_in_turn, ticket, names and list(names), copies, options)
            future = self._scheduler.start(step)
        except BaseException:
            line.leave(ticket)
            raise
        future.add_done_callback(lambda _: line.leave(ticket))  # should it be cancelled
        return future

    def _step_in_turn(
        self, ticket: object, names: OutputNames, given: Feeds, options: Any
    ) -> list[Any]:
        with self._line().take(ticket):
            chain, feeds = self._engine.chain, self._with_states(given)
            new = {name: value for name, value in given.items() if name not in self._outputs}
            prompt = Prompt(self._manifest, new, self._length(feeds))
            request = partial(self._request, chain, names, feeds, options, prompt)
            if self._chunk and prompt.length > self._chunk and prompt.is_divisible:
                try:
                    return self._in_chunks(chain, prompt, self._chunk, request, feeds)
                except RunError:
                    if prompt.batch == 1:  # GroupQueryAttention takes chunks only for one row
                        raise
            whole = request(prompt.length)
            results = chain.run(whole, self._scheduler.turns)
            self._keep(whole, feeds)
            return results

    def _in_chunks(
        self,
        chain: Chain,
        prompt: Prompt,
        size: int,
        request: Callable[[int], Request],
        feeds: Values,
    ) -> list[Any]:
        spans = list(pairwise([*range(0, prompt.length, size), prompt.length]))
        requests = [request(stop) for _, stop in spans]
        last = requests[-1]
        for each, span in zip(requests, spans, strict=True):
            each.values.update(prompt.chunk(*span))
            each.wanted = [name for name in each.wanted if each is last or name not in each.kept]
        pasts = [prompt.past + start for start, _ in spans]
        results = Chunks(chain, requests, pasts).run(self._scheduler.turns)
        made = [
            dict(zip(r.wanted, values, strict=True))
            for r, values in zip(requests, results, strict=True)
        ]
        lengths, outputs = [stop - start for start, stop in spans], made[-1]
        for port in self._manifest.outputs:
            if port.name in made[0]:
                pieces = [each[port.name] for each in made]
                stage = chain.stages[chain.emitter[port.name]]
                outputs[port.name] = prompt.joined(port, pieces, lengths, stage)
        self._keep(last, feeds)
        return [outputs[name] for name in last.wanted]

    def _request(
        self,
        chain: Chain,
        names: OutputNames,
        feeds: Values,
        options: Any,
        prompt: Prompt,
        stop: int,
    ) -> Request:
        """Return a request that ends after `stop` of the prompt's tokens."""
        request = chain.request(names, feeds, options)
        request.kept = {made: fed for fed, made in self._outputs.items()}
        if prompt.length and prompt.is_unpadded:
            lengths = prompt.past + stop, prompt.past + prompt.length
            extend = {
                cache.input: Extension(cache.output, self._growing[cache.input], *lengths)
                for cache in self._known
                if cache.in_place and cache.input in self._growing
            }
            request.call = request.call._replace(extend=extend)
        return request

    def _with_states(self, given: Feeds) -> Values:
        feeds = {**self._caches, **given}
        for cache in self._known:
            if cache.input not in feeds and (cache.empty_shape or cache.input not in self._states):
                feeds[cache.input] = empty_cache(self._manifest, cache, given)
        for name in self._states.keys() - feeds.keys():
            feeds[name] = zero_state(self._manifest, name, given)
        return feeds

    def _keep(self, request: Request, feeds: Values) -> None:
        held = {name: request.values[output] for name, output in self._outputs.items()}
        for name, value in held.items():
            if isinstance(value, Buffer):
                continue
            output = self._outputs[name]
            if name not in self._states and 0 in shape_of(value):
                # A merged decoder returns an empty tensor for an unchanged one.
                held[name] = feeds[name]
            elif output in request.wanted:  # the caller has it too
                held[name] = copy.deepcopy(self._engine.chain.fetch(output, value))
        self._caches = held

    def _length(self, caches: Values) -> int:
        shapes = ((shape_of(caches[n]), axis) for n, axis in self._growing.items() if n in caches)
        return next((shape[axis] for shape, axis in shapes if len(shape) > axis), 0)

    def _shortened(self, name: str, axis: int, length: int) -> Any:
        if isinstance(value := self._caches[name], Buffer):
            return value.with_length(length)
        whole = self._engine.chain.fetch(self._outputs[name], value)
        return np.array(whole[first(length, axis)])
