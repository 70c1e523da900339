"""Taking requests through the stages' queues, and the jobs that wait for that.

A *job* is a generator for one call of a pipeline or a sequence. It yields what it waits for, and
the scheduler resumes it when that is done. Usually it waits for a *passage*, which takes one
request, or the micro-batches or chunks of one, through all stages.
"""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Protocol, TypeVar

from .chain import Chain
from .routing import Request
from .workers import Workers

T = TypeVar("T")
Done = Callable[[BaseException | None], None]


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
