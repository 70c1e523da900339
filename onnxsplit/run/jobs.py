"""The stages' workers, and the jobs that take requests through their queues.

A *job* is a generator for one call of a pipeline or a sequence. It yields what it waits for, and
the scheduler resumes it when that is done. Usually it waits for a *passage*, which takes one
request, or the micro-batches or chunks of one, through all stages.
"""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from ..errors import RunError
from .chain import Chain, Request

Item = Callable[[], None]
"""Some work for a stage, as a function that must not raise."""

_LINGER = 0.05
"""The seconds for which a worker outlasts its work, so that a caller's next step finds it there."""

T = TypeVar("T")
Done = Callable[[BaseException | None], None]


class Workers:
    """A thread for each stage, which works through its queue and ends when the pipeline is idle."""

    def __init__(self, stages: int, is_idle: Callable[[], bool]) -> None:
        self.queues: list[SimpleQueue[Item | None]] = [SimpleQueue() for _ in range(stages)]
        self._is_idle = is_idle
        self.lock = threading.RLock()
        """The lock, shared with the scheduler: a finalizer could take two in the wrong order."""
        self._threads: dict[int, threading.Thread] = {}
        self._alarms: dict[Item, float] = {}
        self.stay = False
        """Whether idle workers wait for more work, until they are released or the program ends."""

    def start(self) -> None:
        """Start every worker that is not running.

        They start together, since none may be able to start later, while the interpreter exits.
        """
        with self.lock:
            for stage in range(len(self.queues)):
                if stage not in self._threads:
                    thread = threading.Thread(
                        target=self._work, args=(stage,), name="onnxsplit", daemon=False
                    )
                    try:
                        thread.start()
                    except RuntimeError as error:
                        raise RunError(f"cannot start the request: {error}.") from error
                    self._threads[stage] = thread

    def post(self, stage: int, item: Item) -> None:
        self.queues[stage].put(item)

    def post_behind(self, stage: int, item: Item) -> None:
        """Queue an item behind those that wait, and also behind the items that they post."""
        self.post(stage, lambda: self.post(stage, item))

    def set_alarm(self, item: Item, moment: float) -> None:
        """Queue an item for the first stage at `moment`, a time of `time.perf_counter`.

        Only that stage's worker may call this.
        """
        self._alarms[item] = moment

    def release(self) -> None:
        self.stay = False

    def dismiss(self, patience: float | None) -> None:
        """End the workers now, unless there is work or they are to stay.

        Wait up to `patience` seconds for each to end, or without a limit if that is None.
        """
        threads = {} if self.stay else dict(self._threads)
        for stage in threads:
            self.queues[stage].put(None)
        for thread in threads.values():
            deadline = None if patience is None else time.monotonic() + patience
            while thread.is_alive() and thread is not threading.current_thread():
                if not self._is_idle() or (deadline and time.monotonic() > deadline):
                    return
                thread.join(_LINGER)

    def _work(self, stage: int) -> None:
        with self.lock:  # Ctrl-C may have kept `start` from recording this thread
            if self._threads.get(stage) is not threading.current_thread():
                return
        while True:
            if item := self._next(stage):
                item()
                del item  # to free the request's values
                continue
            if self.stay and threading.main_thread().is_alive():
                continue
            with self.lock:
                if self._is_idle() and self.queues[stage].empty():
                    del self._threads[stage]
                    return

    def _next(self, stage: int) -> Item | None:
        """Queue any alarm that is due, and return a stage's next item, or None after a wait."""
        timeout = _LINGER
        if stage == 0 and self._alarms:
            soonest = min(self._alarms, key=self._alarms.__getitem__)
            timeout = min(timeout, self._alarms[soonest] - time.perf_counter())
            if timeout <= 0:
                del self._alarms[soonest]
                self.post(0, soonest)
        try:
            return self.queues[stage].get(timeout=max(timeout, 0))
        except Empty:
            return None


class Awaited(Protocol):
    """What a job can wait for."""

    @property
    def may_run_here(self) -> bool:
        """Whether a job that has the stages to itself may call `run_here`, and not `start`."""

    def run_here(self) -> None: ...

    def start(self, workers: Workers, done: Done) -> None:
        """Queue the work. A worker calls `done` when none of it is left, with any error."""

    def stop(self) -> None:
        """Make the work fail as soon as possible."""


Job = Generator[Awaited, None, T]
"""A call of a pipeline or a sequence. It yields what it waits for, and so needs no thread."""


class Passage:
    """A request, or the micro-batches or chunks of one, each a stage behind the one before it.

    A passage has at most one item in each stage's queue, so that no other job waits behind two.
    """

    def __init__(self, chain: Chain, requests: Sequence[Request]) -> None:
        self.chain, self.requests = chain, requests
        self.passed = [0] * len(chain.stages)
        """The number of `requests` that each stage has finished."""
        self._lock = threading.Lock()
        self._queued: set[int] = set()
        self._error: BaseException | None = None

    @property
    def may_run_here(self) -> bool:
        return len(self.requests) == 1

    def advance(self, number: int, stage: int) -> None:
        """Run a stage on `requests[number]`."""
        self.chain.advance(stage, self.requests[number])

    def is_ready(self, number: int, stage: int) -> bool:
        """Tell whether `requests[number]` may enter a stage now."""
        if stage:
            return self.passed[stage - 1] > number
        return number - self.passed[-1] <= len(self.passed)  # further ahead would only take memory

    def results(self) -> list[list[Any]]:
        return [self.chain.results(request) for request in self.requests]

    def run_here(self) -> None:
        for number in range(len(self.requests)):
            for stage in range(len(self.passed)):
                self.advance(number, stage)

    def start(self, workers: Workers, done: Done) -> None:
        workers.post(0, partial(self.enter, workers, done))

    def enter(self, workers: Workers, done: Done) -> None:
        """Run the first stage at once, without queueing. Only that stage's worker may call this."""
        self._queued.add(0)
        self._work(workers, done, 0)

    def stop(self) -> None:
        self._error = self._error or CancelledError()

    def _work(self, workers: Workers, done: Done, stage: int) -> None:
        """Run a stage's next item, and queue all that is then ready.

        Call `done` once no stage has an item of this passage left.
        """
        try:
            if self._error is None:
                self.advance(self.passed[stage], stage)
        except BaseException as error:
            self._error = self._error or error
        with self._lock:
            self.passed[stage] += 1
            self._queued.remove(stage)
            for each, number in enumerate(self.passed if self._error is None else ()):
                is_due = number < len(self.requests) and each not in self._queued
                if is_due and self.is_ready(number, each):
                    self._queued.add(each)
                    post = workers.post_behind if each == stage else workers.post
                    post(each, partial(self._work, workers, done, each))
            if self._queued:
                return
        done(self._error)


class Errand:
    """Some work for the first stage's worker, which runs no model."""

    may_run_here = False

    def __init__(self, work: Callable[[], None]) -> None:
        self.run_here = work

    def start(self, workers: Workers, done: Done) -> None:
        workers.post(0, lambda: done(error_of(self)))

    def stop(self) -> None:
        """Do nothing, since the work is short."""


class Finished:
    """The end of some work on another thread."""

    may_run_here = True

    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def run_here(self) -> None:
        self._future.exception()

    def start(self, workers: Workers, done: Done) -> None:
        self._future.add_done_callback(lambda _: workers.post(0, partial(done, None)))

    def stop(self) -> None:
        """Do nothing, since others may need the result."""


def error_of(awaited: Awaited) -> Exception | None:
    """Do the work in this thread, and return its error, if any."""
    try:
        awaited.run_here()
    except Exception as error:
        return error
    return None


def through(chain: Chain, request: Request) -> Job[list[Any]]:
    """Run one request, and return its results."""
    yield Passage(chain, [request])
    return chain.results(request)


def run_here(job: Job[T]) -> T:
    """Run a job in this thread, bypassing the queues, as trials do.

    The job may wait only for passages.
    """
    try:
        passage = next(job)
        while True:
            assert isinstance(passage, Passage)
            try:
                passage.run_here()
            except Exception as error:
                passage = job.throw(error)
            else:
                passage = next(job)
    except StopIteration as end:
        result: T = end.value
        return result
