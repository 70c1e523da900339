"""Decoding in batches: one-token steps of several sequences that wait together run as one.

Sequences that have run together share a KV cache, and so stay a batch from step to step, with
nothing to copy. The scheduler takes the cache whose step has waited longest, fills it up with rows
from smaller ones, and sends it through the stages. It keeps one batch under way for each device.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...inputs.plain_steps import follows_from_size, hidden_in, plain_like
from ...inputs.proofs import LEFT, Proof
from ...inputs.roles import CACHE, MASK, POSITIONS, Role, Roles, StepSize
from ...ort.library import NO_MEMORY
from ...ort.values import Values
from ...progress import note
from ..jobs import Done, Workers
from .forward import Chunk, Forward
from .kv_cache import KVCache, Row
from .stepping import Decoder, Step

_PATIENCE_SHARE, _LEAST_PATIENCE, _MOST_PATIENCE = 0.1, 0.0005, 0.01
"""The wait for callers who were just answered: as a share of a step's time, and in seconds."""
_ROUNDS_MISSED = 2
"""The rounds, of a step for each batch, after which a sequence is no longer expected back."""
_FREE_PADDING = 256
"""The slots of padding that cost little beside the weights. More may at most double a row."""
_STEPS_ALONE = 32
"""The steps for which a sequence stays out of batches, after one ran out of memory."""


class DecodeBatch(Forward):
    """The forward pass of some one-token steps, with their rows in one KV cache."""

    def __init__(
        self,
        decoder: Decoder,
        cache: KVCache,
        steps: Sequence[Step],
        idle: Sequence[Row],
        side: str,
    ) -> None:
        """`idle` rows have no step. They are fed a made-up token, which lands behind their own."""
        self._decoder, self._cache, self._steps = decoder, cache, steps
        rows, roles, first = [*(step.row for step in steps), *idle], decoder.roles, steps[0]
        cache.hold(rows, side)
        size = StepSize(len(rows), max(row.length or 0 for row in rows), 1)
        cache.reserve(size.total)
        fed = {step.row.index: (step.feeds, step.kept) for step in steps}
        fed |= {row.index: (_idle_feeds(roles, first.feeds, row), row.kept) for row in idle}
        feeds, kept = zip(*(fed[index] for index in range(len(rows))), strict=True)
        batch = {
            name: _batch_of(roles, roles.by_name[name], feeds, size, side) for name in first.feeds
        }
        wanted = {
            name: None for step in steps for name in step.wanted if name not in decoder.presents
        }
        super().__init__(cache, kept, [Chunk(batch, size, list(wanted))], first.options)

    def commit(self) -> Values:
        """Record that all steps have run, and return the outputs of the whole batch."""
        outputs = dict(zip(self.requests[0].wanted, self.results()[0], strict=True))
        self._cache.tensors = self._cache.tensors | self.made()
        for step in self._steps:
            step.commit()
        return outputs

    def outputs_of(self, step: Step, batch: Values, axes: Mapping[str, int | None]) -> list[Any]:
        """Return a step's own copies of its outputs, given those of the `batch`."""
        own, count, index = [], self._chunks[0].size.rows, step.row.index
        for name in step.wanted:
            if name not in batch:
                own.append(self._cache.fetch(step.row, self._decoder.presents[name]))
            elif (axis := axes[name]) is None or count == 1:
                own.append(batch[name] if count == 1 else np.array(batch[name]))
            else:
                each = batch[name].shape[axis] // count
                rows = (*[slice(None)] * axis, slice(index * each, (index + 1) * each))
                own.append(batch[name][rows].copy())
        return own


def _idle_feeds(roles: Roles, like: Values, row: Row) -> Values:
    size, feeds = StepSize(1, row.length or 0, 1), dict(like)
    for role in roles.fed:
        if role.name in like and (follows_from_size(role) or role.kind == POSITIONS):
            feeds[role.name] = plain_like(role, roles, like[role.name], size)
    return feeds


def _batch_of(roles: Roles, role: Role, feeds: Sequence[Values], size: StepSize, side: str) -> Any:
    """Return one input of several rows as a batch. A mask is padded on `side`."""
    rows = [each[role.name] for each in feeds]
    if len(rows) == 1 or (role.batch is None and not follows_from_size(role)):
        return rows[0]
    if role.batch is None:
        return plain_like(role, roles, rows[0], size)
    if role.kind != MASK or role.past is None:
        return np.concatenate(rows, role.batch)
    shape, width = list(rows[0].shape), max(row.shape[role.past] for row in rows)
    shape[role.batch], shape[role.past] = len(rows) * role.per_row, width
    batch = np.full(shape, hidden_in(role, rows[0]), rows[0].dtype)
    region = [slice(None)] * batch.ndim
    for index, row in enumerate(rows):
        start = width - row.shape[role.past] if side == LEFT else 0
        region[role.batch] = slice(index * role.per_row, (index + 1) * role.per_row)
        region[role.past] = slice(start, start + row.shape[role.past])
        batch[tuple(region)] = row
    return batch


@dataclass(eq=False, slots=True)
class Decode:
    """A one-token step that waits for a batch. If it is resumed with no outputs, it runs alone."""

    scheduler: "DecodeScheduler"
    decoder: Decoder
    step: Step
    proof: Proof
    kind: Hashable
    """What steps must have in common to be rows of one batch."""
    outputs: list[Any] | None = None
    done: Done | None = None
    since: float = 0.0
    is_stopped: bool = False

    @property
    def may_run_here(self) -> bool:
        return not self.step.row.cache.is_shared

    def run_here(self) -> None:
        """Leave `outputs` None: no other job is under way, so the caller runs the step alone."""

    def start(self, workers: Workers, done: Done) -> None:
        self.done, self.since = done, time.perf_counter()
        self.scheduler.arrive(self)

    def stop(self) -> None:
        self.is_stopped = True

    def resume(self, error: BaseException | None = None) -> None:
        assert self.done
        self.done(error)


class DecodeScheduler:
    """The maker of batches. All its state belongs to the first stage's worker."""

    def __init__(self, workers: Workers, max_batch: int, devices: int) -> None:
        self._workers, self._max_batch, self._devices = workers, max_batch, devices
        self._events: deque[Callable[[], None]] = deque()
        self._is_due = False
        """Whether the worker has been told of the events."""
        self._waiting: OrderedDict[KVCache, list[Decode]] = OrderedDict()
        self._running: set[KVCache] = set()
        self._expected: WeakKeyDictionary[Row, int] = WeakKeyDictionary()
        """The rows that were answered lately, each with the batches started by then."""
        self._steps = self._batches = 0
        """The steps that wait or run, and the batches that have been started."""
        self._last_arrival = self._last_answer = self._patience = 0.0

    def arrive(self, decode: Decode) -> None:
        """Add a step. Any thread may call this."""
        self._post(partial(self._arrived, decode))

    def release(self, row: Row) -> None:
        """Give a row that has no step waiting a cache of its own."""
        cache = row.cache
        self._expected.pop(row, None)
        cache.release(row)
        self.tidy(cache)

    def tidy(self, cache: KVCache) -> None:
        """Shrink a cache that rows have left, unless its next step is about to do that."""
        if cache.is_shared and cache not in self._running and cache not in self._waiting:
            cache.tidy()

    def _post(self, event: Callable[[], None]) -> None:
        self._events.append(event)
        if not self._is_due:
            self._is_due = True
            self._workers.post(0, self._schedule)

    def _arrived(self, decode: Decode) -> None:
        self._steps += 1
        self._last_arrival = decode.since
        self._expected.pop(decode.step.row, None)
        self._enqueue(decode)

    def _enqueue(self, decode: Decode) -> None:
        self._waiting.setdefault(decode.step.row.cache, []).append(decode)

    def _schedule(self) -> None:
        """Start the next batch if a device is free, or set an alarm if more rows are expected."""
        self._is_due = False
        while self._events:
            self._events.popleft()()
        ready = (cache for cache in self._waiting if cache not in self._running)
        if len(self._running) >= self._devices or (oldest := next(ready, None)) is None:
            return
        size = self._even_size()
        cache, decodes = self._choose(oldest, size)
        lacks_rows = len(decodes) < max(size, len(cache.rows)) and self._expected
        since = max(self._last_answer, self._waiting[oldest][0].since)
        moment = min(max(since, self._last_arrival) + self._patience, since + _MOST_PATIENCE)
        if lacks_rows and time.perf_counter() < moment:
            self._workers.set_alarm(self._schedule, moment)
        else:
            self._start(cache, decodes, size)

    def _even_size(self) -> int:
        """Return the rows that each batch would have, if the active sequences were dealt evenly."""
        active = self._steps + len(self._expected)
        batches = max(self._devices, math.ceil(active / self._max_batch))
        oldest = self._batches - _ROUNDS_MISSED * batches
        for row, _ in list(takewhile(lambda each: each[1] < oldest, self._expected.items())):
            del self._expected[row]
        return min(self._max_batch, math.ceil((self._steps + len(self._expected)) / batches))

    def _choose(self, oldest: KVCache, size: int) -> tuple[KVCache, list[Decode]]:
        """Return the steps of the next batch, and the cache that is to hold their rows.

        A move copies a row, so a batch stays as it is unless it is too small, or clearly too large.
        """
        first = self._waiting[oldest][0]
        alike = {oldest: [each for each in self._waiting[oldest] if each.kind == first.kind]}
        if len(oldest.rows) >= size or (form := oldest.form()) is None:
            is_too_large = len(alike[oldest]) > size + max(size // 4, 1)
            return oldest, alike[oldest][: size if is_too_large else None]
        lengths = [each.step.size.past for each in alike[oldest]]
        is_padded = any(role.kind == CACHE for role in oldest.layout.exact)
        for cache, waiting in islice(self._waiting.items(), 4 * self._max_batch):
            if cache is oldest or cache in self._running or len(cache.rows) >= size:
                continue
            decodes = [each for each in waiting if each.kind == first.kind]
            both = lengths + [each.step.size.past for each in decodes]
            is_similar = not is_padded or max(both) <= 2 * min(both) + _FREE_PADDING
            if decodes and is_similar and cache.form() == form:
                alike[cache], lengths = decodes, both
        largest = max(alike, key=lambda cache: len(cache.rows))
        own, room = alike.pop(largest), size - len(largest.rows)
        return largest, own + [each for decodes in alike.values() for each in decodes][:room]

    def _start(self, cache: KVCache, decodes: list[Decode], size: int) -> None:
        sources = {each.step.row.cache for each in decodes}
        left = [each for source in sources for each in self._waiting[source] if each not in decodes]
        for source in sources:
            del self._waiting[source]
        self._running.add(cache)
        self._batches += 1
        began, batch = time.perf_counter(), None
        try:
            if any(each.is_stopped for each in decodes):
                raise CancelledError
            first, steps = decodes[0], [each.step for each in decodes]
            idle = self._idle_rows(cache, decodes, max(size, len(cache.rows)))
            batch = DecodeBatch(first.decoder, cache, steps, idle, first.proof.side)
        except Exception as error:
            self._failed(cache, decodes, error)
        for each in left:
            self._enqueue(each)
        for source in sources - {cache}:
            self.tidy(source)
        if self._waiting:
            self._workers.post(0, self._schedule)
        if batch:
            batch.enter(self._workers, partial(self._answer, cache, batch, decodes, began))

    def _idle_rows(self, cache: KVCache, decodes: Sequence[Decode], most: int) -> list[Row]:
        """Return the rows without a step that stay in a cache, and release the others.

        One that is expected back stays if a made-up token does it no harm, as in a buffer.
        """
        first, present, idle = decodes[0], {each.step.row for each in decodes}, list[Row]()
        for row in [row for row in cache.rows.values() if row not in present]:
            is_expected = row in self._expected and row.kind == first.kind
            is_harmless = not cache.layout.exact and not first.proof.why_not(
                (), (row.length or 0) + 1
            )
            if (
                is_expected
                and is_harmless
                and len(present) + len(idle) < min(most, self._max_batch)
            ):
                idle.append(row)
            else:
                cache.release(row)
        return idle

    def _answer(
        self,
        cache: KVCache,
        batch: DecodeBatch,
        decodes: Sequence[Decode],
        began: float,
        error: BaseException | None,
    ) -> None:
        """Hand out a batch's outputs. The last stage's worker calls this, so that nobody waits."""
        try:
            if error or any(each.is_stopped for each in decodes):
                raise error or CancelledError
            with cache.restored_on_failure():
                whole = batch.commit()
                outputs = [batch.outputs_of(each.step, whole, each.proof.axes) for each in decodes]
        except BaseException as failure:
            self._post(partial(self._failed, cache, decodes, failure))
            return
        for each, own in zip(decodes, outputs, strict=True):
            each.step.row.kind, each.outputs = each.kind, own
        rows = [each.step.row for each in decodes]
        self._post(partial(self._ended, cache, rows, time.perf_counter(), began))
        for each in decodes:
            each.resume()

    def _ended(self, cache: KVCache, rows: Sequence[Row], now: float, began: float) -> None:
        self._running.remove(cache)
        self._steps -= len(rows)
        self._expected.update(dict.fromkeys(rows, self._batches))
        self.tidy(cache)  # rows may have left while it ran
        self._last_answer = now
        self._patience = min(max(_PATIENCE_SHARE * (now - began), _LEAST_PATIENCE), _MOST_PATIENCE)

    def _failed(self, cache: KVCache, decodes: Sequence[Decode], error: BaseException) -> None:
        """Break a batch up, and let each step run alone, so that only the one at fault raises."""
        self._running.remove(cache)
        self._steps -= len(decodes)
        note(f"a batch of {len(decodes)} failed, so each of its steps runs alone: {error}")
        for each in decodes if isinstance(error, MemoryError) or NO_MEMORY in str(error) else ():
            each.step.row.single_until = each.step.size.total + _STEPS_ALONE
        for each in decodes:
            each.resume(CancelledError() if each.is_stopped else None)
